"""The `serve` command, which runs the API under uvicorn."""

import json
import os
import signal
import socket
import time
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Annotated
lazy import logging.config

import typer
lazy import uvicorn

from salesgraph.cli.console import exit_with_error, print_message
from salesgraph.cli.import_ import import_lines
from salesgraph.cli.runtime import (
    DEMO_SLUG,
    REDIS_SETTINGS,
    load_demo_settings,
    load_graph_settings,
    provide_redis,
    run_with_database,
)
from salesgraph.errors import (
    IncompleteOrgError,
    NewerFormatError,
    UnavailableError,
    UnknownOrgError,
)
lazy from salesgraph import logs
lazy from salesgraph.app_loader import SERVED_REDIS_ENV_VAR
lazy from salesgraph.demo import generate_demo_lines
lazy from salesgraph.settings import Settings
lazy from salesgraph.storage.access import tokens
lazy from salesgraph.storage.access.reps import load_all_rep_ids
lazy from salesgraph.storage.database import Database
lazy from salesgraph.storage.model.records import Role
lazy from salesgraph.storage.transactions import loading
lazy from salesgraph.storage.transactions.write_transaction import WriteTransaction

SHUTDOWN_TIMEOUT_SECONDS = 20
POLL_INTERVAL_SECONDS = 0.05


def serve_api(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="The number of worker processes.")] = 1,
    demo: Annotated[
        bool, typer.Option("--demo", help="Serve a sample org from a separate database.")
    ] = False,
) -> None:
    """Serve the API and GraphiQL."""
    # Configure logging first, because starting the embedded server may log.
    logging.config.dictConfig(logs.LOGGING_CONFIG)
    if demo:
        settings = load_demo_settings()
    else:
        settings = load_graph_settings()
    _check_port_available(host, port)
    with ExitStack() as stack:
        settings = stack.enter_context(provide_redis(settings))
        run_with_database(_check_storage_formats, settings)
        url = _build_graphiql_url(host, port)
        if demo:
            token = run_with_database(lambda database: _prepare_demo(database, settings), settings)
            url += f"#token={token}"
        announcer = Thread(
            target=_print_url_when_listening, args=(host, port, url), name="announcer", daemon=True
        )
        announcer.start()
        # Workers are separate processes, which load the graph again.
        worker_setting_names = REDIS_SETTINGS | {"allow_delayed_persistence"}
        os.environ[SERVED_REDIS_ENV_VAR] = settings.model_dump_json(include=worker_setting_names)
        if workers > 1:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(TemporaryDirectory())
        # uvicorn re-raises the signal after its requests finish. Turn that into a clean exit.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        uvicorn.run(
            "salesgraph.cli.worker:create_worker_app",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            loop="salesgraph.web.listener:BatchAcceptLoop",
            http="salesgraph.web.protocol:HttpProtocol",
            log_config=logs.LOGGING_CONFIG,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws_max_size=settings.max_body_bytes,
            # Compression state would dominate the memory use of each idle subscriber.
            ws_per_message_deflate=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )


def _build_graphiql_url(host: str, port: int) -> str:
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}/graphql"


def _print_url_when_listening(host: str, port: int, url: str) -> None:
    """Print `url` once the port accepts connections. uvicorn has no hook for that event."""
    while not _is_listening(host, port):
        time.sleep(POLL_INTERVAL_SECONDS)
    # Write the line and its newline together, so that no log line is interleaved between them.
    print(f"GraphiQL: {url}\n", end="", flush=True)


def _is_listening(host: str, port: int) -> bool:
    with socket.socket(_get_address_family(host)) as probe:
        return probe.connect_ex((host, port)) == 0


def _get_address_family(host: str) -> socket.AddressFamily:
    if ":" in host:
        return socket.AF_INET6
    return socket.AF_INET


def _check_port_available(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=_get_address_family(host)).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        exit_with_error(
            f"Cannot listen on {host}:{port} ({reason}). Choose another --host or --port."
        )


async def _check_storage_formats(database: Database) -> None:
    """Raise if an org has a newer storage format than this release supports.

    Skipping the check while Redis is loading is safe, because each request checks its org's format.
    """
    try:
        for slug in await database.list_slugs():
            await database.get_org_cache(slug).catch_up()
    except NewerFormatError:
        raise
    except UnavailableError:
        print_message("Redis is not ready yet. Requests fail with UNAVAILABLE until it is.")


async def _prepare_demo(database: Database, settings: Settings) -> str:
    """Import the demo org if necessary, and return an admin token.

    The token file also marks the import as complete.
    """
    token_path = settings.data_dir / "token"
    if token_path.exists() and DEMO_SLUG in await database.list_slugs():
        token = token_path.read_text()
        if tokens.parse_org_slug(token):
            snapshot = await database.begin_read(DEMO_SLUG)
            if await tokens.find_token(snapshot, token):
                return token
    else:
        token_path.unlink(missing_ok=True)
        await _delete_incomplete_demo(database)
        lines = (json.dumps(line) + "\n" for line in generate_demo_lines())
        await import_lines(database, DEMO_SLUG, lines, create=True)
    token = await database.write(DEMO_SLUG, _issue_admin_token)
    token_path.touch(0o600)
    token_path.write_text(token)
    return token


async def _delete_incomplete_demo(database: Database) -> None:
    """An interrupted import of the demo cannot be resumed, because its lines depend on the date."""
    try:
        await database.begin_read(DEMO_SLUG)
    except IncompleteOrgError:
        await database.delete_org(DEMO_SLUG)
    except UnknownOrgError:
        pass


async def _issue_admin_token(transaction: WriteTransaction) -> str:
    snapshot = transaction.snapshot
    rep_ids = await load_all_rep_ids(snapshot)
    reps = await loading.load_records(snapshot, snapshot.model.rep, rep_ids)
    admin = next(rep for rep in reps if rep.role is Role.ADMIN and rep.active)
    _, token = await tokens.issue_token(transaction, admin.id, "The demo's link")
    return token
