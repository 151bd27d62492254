"""How the event loop of `serve` accepts connections, measured in loop iterations."""

import asyncio
import errno
import socket
from contextlib import ExitStack, closing

import pytest

from salesgraph.web import listener
from salesgraph.web.listener import BatchAcceptLoop, Listener

HOST = "127.0.0.1"


class RecordingProtocol(asyncio.Protocol):
    def __init__(self, transports):
        self.transports = transports

    def connection_made(self, transport):
        self.transports.append(transport)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def create_worker(stack):
    """A function that returns a new loop, its server, and the transports that it has accepted."""

    def create(**address):
        loop, transports = stack.enter_context(closing(BatchAcceptLoop())), []
        server = loop.run_until_complete(
            loop.create_server(lambda: RecordingProtocol(transports), backlog=2048, ssl=None, **address)
        )

        @stack.callback
        def close_worker():
            server.close()
            for transport in transports:
                transport.close()
            run_iteration(loop)

        return loop, server, transports

    return create


def run_iteration(loop):
    loop.call_soon(loop.stop)
    loop.run_forever()


def open_connections(stack, address, connection_count):
    for _ in range(connection_count):
        stack.enter_context(socket.create_connection(address))


def test_burst_is_accepted_in_a_logarithmic_number_of_iterations(stack, create_worker):
    loop, server, transports = create_worker(host=HOST, port=0)
    open_connections(stack, server.sockets[0].getsockname(), 120)
    # Seven batches, and the iterations that set up the last one.
    for _ in range(10):
        run_iteration(loop)
    assert len(transports) == 120
    assert transports[0].get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_workers_that_share_a_socket_divide_each_burst(stack, create_worker):
    shared_socket = stack.enter_context(socket.create_server((HOST, 0)))
    workers = [create_worker(sock=shared_socket.dup()) for _ in range(2)]
    for burst_count in 1, 2:
        open_connections(stack, shared_socket.getsockname(), 60)
        for _ in range(10):
            for loop, _, _ in workers:
                run_iteration(loop)
        connection_counts = [len(transports) for _, _, transports in workers]
        assert sum(connection_counts) == 60 * burst_count
        assert min(connection_counts) >= 15 * burst_count


def test_closed_server_refuses_connections(create_worker):
    _, server, _ = create_worker(host=HOST, port=0)
    address = server.sockets[0].getsockname()
    server.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_accepting_resumes_after_file_descriptors_were_exhausted(stack, monkeypatch, caplog):
    class ExhaustedSocket(socket.socket):
        failure_count = 0

        def accept(self):
            if self.failure_count == 3:
                return super().accept()
            self.failure_count += 1
            raise OSError(errno.EMFILE, "Too many open files")

    async def accept_connection():
        sock, transports = ExhaustedSocket(fileno=socket.create_server((HOST, 0)).detach()), []
        open_connections(stack, sock.getsockname(), 1)
        with closing(Listener(sock, lambda: RecordingProtocol(transports))):
            async with asyncio.timeout(30):
                while not transports:
                    await asyncio.sleep(0.001)
        transports[0].close()

    monkeypatch.setattr(listener, "ACCEPT_RETRY_SECONDS", 0.001)
    asyncio.run(accept_connection(), loop_factory=BatchAcceptLoop)
    assert caplog.messages == ["Cannot accept a connection: [Errno 24] Too many open files"]
