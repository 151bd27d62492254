"""The HTTP protocol of `serve`, driven through a fake transport."""

import asyncio
import re
from unittest.mock import Mock

import pytest
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from salesgraph.web import protocol
from salesgraph.web.app import Application
from salesgraph.web.http import GraphQLEndpoint
from salesgraph.web.protocol import HttpProtocol

KEEP_ALIVE_SECONDS = 75


class EchoEndpoint(GraphQLEndpoint):
    """Responds with the request's body, once `is_ready` is set."""

    def __init__(self):
        self._max_body_bytes = 2**20
        self.is_ready = asyncio.Event()
        self.is_ready.set()
        self.scopes = []

    async def create_response(self, scope, headers, request_body, started_at):
        self.scopes.append(scope)
        await self.is_ready.wait()
        if request_body == b"raise":
            raise RuntimeError("The endpoint failed.")
        return 200, [(b"content-length", b"%d" % len(request_body))], bytes(request_body)


class FakeTransport(asyncio.Transport):
    def __init__(self):
        super().__init__()
        self.writes = []
        self.is_closed = False
        self.is_paused = False

    def write(self, data):
        assert not self.is_closed
        self.writes.append(data)

    def close(self):
        self.is_closed = True

    def is_closing(self):
        return self.is_closed

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False


class Connection:
    def __init__(self, loop, cors_origins=(), protocol_class=HttpProtocol):
        self.loop = loop
        self.endpoint = EchoEndpoint()
        self.transport = FakeTransport()
        self.server_state = ServerState()
        app = Application(self.endpoint, None, cors_origins)
        config = uvicorn.Config(
            app, log_config=None, access_log=False, proxy_headers=False, timeout_keep_alive=KEEP_ALIVE_SECONDS
        )
        self.protocol = protocol_class(config, self.server_state, {}, loop)
        self.protocol.connection_made(self.transport)

    def run_callback(self, callback, *arguments):
        """Run `callback` in the loop, followed by everything that it makes runnable."""

        async def run_iterations():
            for _ in range(20):
                await asyncio.sleep(0)

        self.loop.call_soon(callback, *arguments)
        self.loop.run_until_complete(run_iterations())

    def receive_data(self, data):
        self.run_callback(self.protocol.data_received, data)

    @property
    def output(self):
        return b"".join(self.transport.writes)

    @property
    def statuses(self):
        return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", self.output)]


@pytest.fixture
def loop():
    with asyncio.Runner() as runner:
        yield runner.get_loop()


@pytest.fixture
def connection(loop):
    return Connection(loop)


def build_request(body=b"a", headers=b"Host: test\r\n", version=b"1.1"):
    return b"POST /graphql HTTP/%b\r\n%bContent-Length: %d\r\n\r\n%b" % (version, headers, len(body), body)


def build_response(body=b"a", headers=b""):
    return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n%b\r\n%b" % (len(body), headers, body)


def test_each_response_is_one_write_wherever_its_request_is_split(connection):
    request = build_request(b"body")
    for offset in range(1, len(request) + 1):
        connection.receive_data(request[:offset])
        connection.receive_data(request[offset:])
    assert connection.transport.writes == [build_response(b"body")] * len(request)
    assert not connection.server_state.tasks


def test_direct_path_has_the_same_scope_as_asgi(loop):
    direct, asgi = Connection(loop), Connection(loop, cors_origins=["https://app.example.com"])
    plain = Connection(loop, protocol_class=HttpToolsProtocol)
    for connection in direct, asgi, plain:
        connection.receive_data(build_request(headers=b"Host: a\r\nX-First: 1\r\n"))
        connection.receive_data(build_request())
    assert [len(connection.transport.writes) for connection in (direct, asgi, plain)] == [2, 4, 4]
    assert direct.endpoint.scopes == asgi.endpoint.scopes == plain.endpoint.scopes
    first_scope, second_scope = direct.endpoint.scopes
    assert first_scope["state"] is not second_scope["state"]


@pytest.mark.parametrize(
    ("request_data", "expected_statuses", "is_closed"),
    [
        (build_request(headers=b""), [400], True),
        (build_request(headers=b"Host: a\r\nHost: b\r\n"), [400], True),
        (build_request(headers=b"Host: a\r\nTransfer-Encoding: chunked\r\n"), [400], True),
        (build_request(headers=b"Host: a\r\nConnection: close\r\n"), [200], True),
        (build_request(headers=b"Host: a\r\nConnection: keep-alive\r\n", version=b"1.0"), [200], True),
        (build_request(headers=b"Host: a\r\nExpect: 100-continue\r\n")[:-1], [100], False),
        (b"POST /graphql HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n", [200], False),
        (build_request(b"raise"), [500], True),
    ],
)
def test_http_semantics(connection, request_data, expected_statuses, is_closed):
    connection.receive_data(request_data)
    assert (connection.statuses, connection.transport.is_closed) == (expected_statuses, is_closed)


def test_pipelined_requests_run_one_at_a_time_in_order(connection):
    bodies = [b"1", b"2", b"3"]
    connection.endpoint.is_ready.clear()
    connection.receive_data(b"".join(map(build_request, bodies)))
    assert (len(connection.endpoint.scopes), connection.transport.is_paused) == (1, True)
    connection.run_callback(connection.endpoint.is_ready.set)
    assert connection.output == b"".join(map(build_response, bodies))
    assert not connection.transport.is_paused


def test_pipelined_requests_that_never_suspend_yield_to_the_event_loop(connection):
    started_counts = []

    def receive_requests():
        connection.protocol.data_received(build_request() * 5)
        started_counts.append(len(connection.endpoint.scopes))

    connection.run_callback(receive_requests)
    assert (started_counts, connection.statuses) == ([1], [200] * 5)


def test_response_waits_while_the_write_buffer_is_full(connection):
    connection.protocol.pause_writing()
    connection.receive_data(build_request())
    assert not connection.output
    connection.run_callback(connection.protocol.resume_writing)
    assert connection.output == build_response()


def test_shutdown_waits_for_the_response_and_then_closes(connection):
    connection.endpoint.is_ready.clear()
    connection.receive_data(build_request())
    connection.protocol.shutdown()
    assert (len(connection.server_state.tasks), connection.transport.is_closed) == (1, False)
    connection.run_callback(connection.endpoint.is_ready.set)
    assert connection.output == build_response(headers=b"connection: close\r\n")
    assert (len(connection.server_state.tasks), connection.transport.is_closed) == (0, True)


def test_disconnection_discards_the_response_without_an_error(connection, caplog):
    connection.endpoint.is_ready.clear()
    connection.receive_data(build_request())
    connection.protocol.connection_lost(None)
    connection.run_callback(connection.endpoint.is_ready.set)
    assert (connection.output, connection.server_state.tasks, caplog.messages) == (b"", set(), [])


def test_keep_alive_timeout_counts_from_the_last_response_with_one_timer(connection, loop, monkeypatch):
    clock, call_later = Mock(), Mock()
    monkeypatch.setattr(protocol, "monotonic", clock)
    monkeypatch.setattr(loop, "call_later", call_later)

    def expire_timer(now):
        clock.return_value = now
        call_later.call_args.args[1]()

    for clock.return_value in 0, 10:
        connection.receive_data(build_request())
    expire_timer(75)
    # A request that is in progress when the timer expires is not interrupted.
    connection.endpoint.is_ready.clear()
    connection.receive_data(build_request())
    expire_timer(85)
    connection.run_callback(connection.endpoint.is_ready.set)
    assert not connection.transport.is_closed
    expire_timer(160)
    assert connection.transport.is_closed
    assert [call.args[0] for call in call_later.call_args_list] == [75, 10, 75]
