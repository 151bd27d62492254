"""The real ASGI application, served from a thread of the test process."""

import asyncio
import json
import logging
import socket
from concurrent.futures import Future
from contextvars import ContextVar
from copy import copy
from functools import cache
from threading import Thread

import httpx
import uvicorn
import uvloop

from salesgraph import Settings, logs
from salesgraph.app_loader import load_graph
from salesgraph.web.protocol import HttpProtocol
from tests.support.harness import REQUEST_TIMEOUT_SECONDS, BaseServer

# The log file of the server whose task is running.
_log_path = ContextVar("log_path", default=None)


@cache
def _build_template_graph(app, limit_values):
    """A schema caches list arguments that it has checked against the limits, so `limit_values` is part of the key."""
    graph = copy(load_graph(Settings(app=app)))
    for cached_property_name in "schema", "service", "_app":
        vars(graph).pop(cached_property_name, None)
    _ = graph.schema
    return graph


def create_graph(settings):
    """Return a new graph of `settings.app`, or a default one, that reuses an already built model and schema."""
    graph = copy(_build_template_graph(settings.app, tuple(settings.create_limits())))
    graph.settings = settings
    return graph


class _ServerLogHandler(logging.Handler):
    def emit(self, record):
        if path := _log_path.get():
            with path.open("a") as file:
                file.write(self.format(record) + "\n")


@cache
def _configure_logging():
    handler = _ServerLogHandler()
    handler.setFormatter(logs.JsonFormatter())
    logging.getLogger().addHandler(handler)
    for name, options in logs.LOGGING_CONFIG["loggers"].items():
        logging.getLogger(name).setLevel(options["level"])


class _Uvicorn(uvicorn.Server):
    def __init__(self, config):
        super().__init__(config)
        self.running_loop = Future()
        self.stop_requested = asyncio.Event()

    async def main_loop(self):
        """Wait for an event. The base class polls ten times a second, which adds up over many idle servers."""
        self.running_loop.set_result(asyncio.get_running_loop())
        await self.stop_requested.wait()


class InProcessServer(BaseServer):
    """A worker with its own event loop, cache, Redis connections and log file.

    It listens on a loopback port for `http` and for WebSockets. `Client` calls the application directly,
    which halves the cost of a request. Monkeypatches in the test process apply to it. Use `Server` to test
    signals, memory, or what `salesgraph serve` configures.
    """

    def __init__(self, log_directory, **settings):
        listener = socket.create_server(("127.0.0.1", 0))
        super().__init__(log_directory, listener.getsockname()[1], settings)
        self.log_path.touch()
        _configure_logging()
        self._graph = create_graph(Settings(**self.settings))
        config = uvicorn.Config(
            self._graph._app,
            http=HttpProtocol,
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            ws_max_size=self._graph.settings.max_body_bytes,
            ws_per_message_deflate=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=20,
        )
        self._uvicorn = _Uvicorn(config)
        self._thread = Thread(target=self._run_event_loop, args=(listener,), name=f"serve-{self.port}", daemon=True)
        self._thread.start()
        self._loop = self._uvicorn.running_loop.result(REQUEST_TIMEOUT_SECONDS)

    def _run_event_loop(self, listener):
        _log_path.set(self.log_path)
        try:
            with listener:
                uvloop.run(self._uvicorn.serve([listener]))
        finally:
            if not self._uvicorn.running_loop.done():
                error = RuntimeError(f"The server did not start. Its log is:\n{self.log_path.read_text()}")
                self._uvicorn.running_loop.set_exception(error)

    def post_json(self, body, headers):
        content = json.dumps(body, ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode()
        return self.post_content(content, headers)

    def post_content(self, content, headers):
        """Send `content` as a JSON request body, whether or not it is valid JSON."""
        headers = httpx.Headers(headers)
        for name, value in ("host", f"127.0.0.1:{self.port}"), ("accept", "*/*"), ("accept-encoding", "gzip"):
            headers.setdefault(name, value)
        headers.update({"content-type": "application/json", "content-length": str(len(content))})
        call = self._call_application([(name.lower(), value) for name, value in headers.raw], content)
        start, *chunks = asyncio.run_coroutine_threadsafe(call, self._loop).result(REQUEST_TIMEOUT_SECONDS)
        content = b"".join(chunk.get("body", b"") for chunk in chunks)
        return httpx.Response(start["status"], headers=start["headers"], content=content)

    async def _call_application(self, headers, content):
        """Return the ASGI messages of the response."""
        _log_path.set(self.log_path)
        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "method": "POST",
            "scheme": "http",
            "path": "/graphql",
            "query_string": b"",
            "headers": headers,
        }
        request_messages, response_messages = asyncio.Queue(), asyncio.Queue()
        request_messages.put_nowait({"type": "http.request", "body": content})
        await self._graph(scope, request_messages.get, response_messages.put)
        return [response_messages.get_nowait() for _ in range(response_messages.qsize())]

    def __exit__(self, *_):
        self.http.close()
        self._loop.call_soon_threadsafe(self._uvicorn.stop_requested.set)
        self._thread.join()
