"""Start the servers in benchmarks/peers, and import the data set into their databases."""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache

from benchmarks.harness import tools
from benchmarks.harness.client import Client, WriteCounts
from benchmarks.harness.dataset import MANAGER_ID
from benchmarks.harness.environment import BenchmarkEnvironment, disable_aof_rewrites, run_command
from benchmarks.harness.postgres import PostgresServer
from benchmarks.harness.tools import PEERS_DIRECTORY

NODE_DIRECTORY = tools.TOOLS_DIRECTORY / "peers"


def start_peers(
    environment: BenchmarkEnvironment, names: list[str]
) -> Iterator[tuple[str, Client]]:
    """Yield the name and a client of each peer in `names`."""
    if {"mercurius", "mercurius-cache", "strawberry"}.intersection(names):
        yield from _start_redis_peers(environment, names)
    if {"postgraphile", "postgraphile-secured"}.intersection(names):
        yield from _start_postgres_peers(environment, names)


def _start_postgres_peers(
    environment: BenchmarkEnvironment, names: list[str]
) -> Iterator[tuple[str, Client]]:
    postgres = PostgresServer(environment)
    postgres.import_dataset()
    operations_path = PEERS_DIRECTORY / "postgraphile.graphql"
    write_counts: WriteCounts = Counter()
    if "postgraphile" in names:
        port = _start_node_server(environment, "postgraphile.mjs", postgres.get_url())
        yield "postgraphile", Client(port, operations_path, write_counts=write_counts)
    if "postgraphile-secured" in names:
        postgres.execute_sql((PEERS_DIRECTORY / "secured.sql").read_text())
        port = _start_node_server(environment, "postgraphile.mjs", postgres.get_url(), MANAGER_ID)
        yield "postgraphile-secured", Client(port, operations_path, write_counts=write_counts)


def _start_redis_peers(
    environment: BenchmarkEnvironment, names: list[str]
) -> Iterator[tuple[str, Client]]:
    redis_port = environment.start_redis()
    loader_path = PEERS_DIRECTORY / "load_redis.py"
    with environment.measure_redis_memory("plain Redis", redis_port):
        environment.run_timed_import(
            "plain Redis", sys.executable, loader_path, redis_port, environment.dataset_path
        )
    disable_aof_rewrites(redis_port)
    write_counts: WriteCounts = Counter()
    if "mercurius" in names:
        port = _start_node_server(environment, "mercurius.mjs", redis_port)
        yield "mercurius", Client(port, write_counts=write_counts)
    if "mercurius-cache" in names:
        # It has its own database, because other servers' writes would not invalidate its cache.
        copy_port = environment.start_redis(redis_port)
        port = _start_node_server(environment, "mercurius.mjs", copy_port, "cache")
        yield "mercurius-cache", Client(port)
    if "strawberry" in names:
        port = environment.start_server(
            sys.executable, "-m", "uvicorn", "--app-dir", PEERS_DIRECTORY, "strawberry_app:app",
            "--port", "PORT", "--log-level", "error",
            env=os.environ | {"REDIS_PORT": str(redis_port)},
        )  # fmt: skip
        yield "strawberry", Client(port, write_counts=write_counts)


def _start_node_server(
    environment: BenchmarkEnvironment, script_name: str, *arguments: object
) -> int:
    env = _install_node_packages()
    script_path = shutil.copyfile(PEERS_DIRECTORY / script_name, NODE_DIRECTORY / script_name)
    return environment.start_server("node", script_path, "PORT", *arguments, env=env)


@cache
def _install_node_packages() -> dict[str, str]:
    """Return the environment variables for running `node`."""
    search_path = f"{tools.ensure_node()}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": search_path, "NODE_ENV": "production"}
    NODE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(PEERS_DIRECTORY / "package.json", NODE_DIRECTORY / "package.json")
    run_command(
        "npm", "install", "--loglevel=error", "--no-audit", "--no-fund", cwd=NODE_DIRECTORY, env=env
    )
    return env
