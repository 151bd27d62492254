"""uvicorn's HTTP/1.1 protocol, with a direct path from `POST /graphql` to the endpoint.

For a small query, ASGI under uvicorn costs as much as the application: three messages, an event, a
timer, and separate system calls for the response's headers and body. uvicorn still parses every
request, and handles all those that `on_headers_complete` does not select. This subclass uses its
internals, so `pyproject.toml` pins its minor version.
"""

import asyncio
from time import monotonic, perf_counter
from typing import Any

from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from salesgraph.web.app import GRAPHQL_PATH, Application
from salesgraph.web.http import Headers

_RAW_GRAPHQL_PATH = GRAPHQL_PATH.encode()
_DIRECT_SCOPE_ITEMS = {
    "method": "POST",
    "path": GRAPHQL_PATH,
    "raw_path": _RAW_GRAPHQL_PATH,
    "query_string": b"",
}
_INTERNAL_ERROR_RESPONSE = STATUS_LINE[500] + b"content-length: 0\r\nconnection: close\r\n\r\n"


class DirectCycle:
    """One request on the direct path. uvicorn's protocol treats it as a `RequestResponseCycle`."""

    # uvicorn reads or sets these on a disconnection, a shutdown, or a pipelined or invalid request.
    keep_alive = True
    disconnected = False
    response_started = False
    response_complete = False
    more_body = False
    # uvicorn sets this event, and nothing waits for it.
    message_event = asyncio.Event()

    def __init__(self, headers: Headers) -> None:
        self.headers = headers
        self.body = b""


class HttpProtocol(HttpToolsProtocol):
    """The protocol of `serve`, which sets no `root_path`, access log or connection limits."""

    # With over 30 attributes in its `__dict__`, CPython would not optimize access to any of them.
    __slots__ = (
        "_allows_direct_path",
        "_base_scope",
        "_direct_scope",
        "_endpoint",
        "_idle_since",
        "_idle_timer",
        "_receiving_cycle",
        "cycle",
        "headers",
        "scope",
        "url",
    )

    cycle: Any
    app: Any
    scope: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        app: Application = self.app
        self._endpoint = app.endpoint
        self._allows_direct_path = not app.uses_cors
        # The direct request whose body is being received.
        self._receiving_cycle: DirectCycle | None = None
        # The `monotonic` time of the last response, or None if data has been received since.
        self._idle_since: float | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # uvicorn builds each request's scope from scratch. Copying a template is cheaper.
        super().on_message_begin()
        self._base_scope = self.scope
        self._direct_scope = self.scope | _DIRECT_SCOPE_ITEMS

    def on_message_begin(self) -> None:
        self.url = b""
        self.expect_100_continue = False
        self.headers = []
        # `on_header` reads only whether the scope has a method yet.
        self.scope = self._base_scope

    def on_headers_complete(self) -> None:
        parser = self.parser
        headers = dict(self.headers)
        is_direct = (
            self.url == _RAW_GRAPHQL_PATH
            and self._allows_direct_path
            and parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
            and not parser.should_upgrade()
            and not self.expect_100_continue
            # A missing or repeated Host must be rejected, and other repeated headers combined.
            and b"host" in headers
            and len(headers) == len(self.headers)
            # A large or chunked body needs flow control.
            and int(headers.get(b"content-length", HIGH_WATER_LIMIT)) < HIGH_WATER_LIMIT
            # A pipelined request must be queued, even if its predecessor finished eagerly.
            and (self.cycle is None or self.cycle.response_complete)
            and self._idle_since is None
        )
        self.scope = (self._direct_scope if is_direct else self._base_scope).copy()
        self.scope["headers"] = self.headers
        self.scope["state"] = self.app_state.copy()
        if is_direct:
            self.incomplete_size = 0
            self.cycle = self._receiving_cycle = DirectCycle(headers)
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._receiving_cycle is None:
            return super().on_body(body)
        self.incomplete_size = 0
        self._receiving_cycle.body += body

    def on_message_complete(self) -> None:
        cycle = self._receiving_cycle
        if cycle is None:
            return super().on_message_complete()
        self._receiving_cycle = None
        asyncio.Task(self._serve_request(cycle, self.scope), loop=self.loop, eager_start=True)

    async def _serve_request(self, cycle: DirectCycle, scope: Any) -> None:
        # uvicorn waits for these tasks on shutdown. A done callback would cost a loop iteration.
        task: Any = asyncio.current_task()
        self.tasks.add(task)
        try:
            status, headers, body = await self._endpoint.create_response(
                scope, cycle.headers, cycle.body, perf_counter()
            )
            if self.flow.write_paused:
                await self.flow.drain()
            if self.transport.is_closing():
                return
            if not cycle.keep_alive:
                headers.append((b"connection", b"close"))
            # The endpoint's headers contain no unescaped input, so they need no validation.
            lines = b"\r\n".join(map(b": ".join, self.server_state.default_headers + headers))
            self.transport.writelines((STATUS_LINE[status], lines, b"\r\n\r\n", body))
            cycle.response_started = cycle.response_complete = True
            if not cycle.keep_alive:
                self.transport.close()
            self.on_response_complete()
        except (Exception, asyncio.CancelledError) as error:
            self.logger.error("Exception in the GraphQL endpoint", exc_info=error)
            if not self.transport.is_closing():
                self.transport.write(_INTERNAL_ERROR_RESPONSE)
                self.transport.close()
        finally:
            self.tasks.discard(task)

    def on_response_complete(self) -> None:
        if self.pipeline or self.transport.is_closing():
            return super().on_response_complete()
        self.server_state.total_requests += 1
        self.flow.resume_reading()
        self._idle_since = monotonic()
        if self._idle_timer is None:
            self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _unset_keepalive_if_required(self) -> None:
        """uvicorn calls this when it receives data. The timer continues, to be reused."""
        self._idle_since = None

    def _close_if_idle(self) -> None:
        """Apply the keep-alive timeout. One timer covers all the requests until it expires."""
        self._idle_timer = None
        if self._idle_since is None or not self.cycle.response_complete:
            return
        remaining_seconds = self._idle_since + self.timeout_keep_alive - monotonic()
        if remaining_seconds > 0:
            self._idle_timer = self.loop.call_later(remaining_seconds, self._close_if_idle)
        else:
            self.timeout_keep_alive_handler()

    def handle_websocket_upgrade(self) -> None:
        self._cancel_idle_timer()
        super().handle_websocket_upgrade()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_idle_timer()
        super().connection_lost(exc)

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
