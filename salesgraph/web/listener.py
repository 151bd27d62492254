"""An event loop whose servers accept several connections in each iteration.

libuv accepts one connection per iteration. An iteration of a busy worker takes tens of
milliseconds, so a burst of new connections would wait in the listen queue for seconds.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import Any

import uvloop

logger = logging.getLogger("salesgraph.http")

# How long a listener pauses after `accept` fails, as it does when file descriptors are exhausted.
ACCEPT_RETRY_SECONDS = 0.1

type ProtocolFactory = Callable[[], asyncio.BaseProtocol]


class Listener:
    """Accepts connections on the listening socket `sock`, in batches.

    The batch size starts at one, and doubles in each iteration until the listen queue is empty.
    So a queue of n connections takes log2(n) iterations, and the other workers that share the
    socket can accept part of it. Draining it at once would give a whole burst to one worker.
    """

    def __init__(self, sock: socket.socket, protocol_factory: ProtocolFactory) -> None:
        self.socket = sock
        self._protocol_factory = protocol_factory
        self._loop = asyncio.get_running_loop()
        self._batch_size = 1
        self._retry_timer: asyncio.TimerHandle | None = None
        self._has_logged_failure = False
        # The event loop keeps only weak references to tasks.
        self._setup_tasks: set[asyncio.Task[None]] = set()
        sock.setblocking(False)
        self._start_accepting()

    def close(self) -> None:
        if self._retry_timer:
            self._retry_timer.cancel()
        self._loop.remove_reader(self.socket.fileno())
        self.socket.close()

    def _start_accepting(self) -> None:
        self._loop.add_reader(self.socket.fileno(), self._accept_batch)

    def _accept_batch(self) -> None:
        batch_size, self._batch_size = self._batch_size, 1
        for _ in range(batch_size):
            try:
                connection, _address = self.socket.accept()
            except BlockingIOError:
                return
            except ConnectionAbortedError:
                continue
            except OSError as error:
                self._pause_accepting(error)
                return
            task = self._loop.create_task(self._set_up_connection(connection))
            self._setup_tasks.add(task)
            task.add_done_callback(self._setup_tasks.discard)
        self._batch_size = 2 * batch_size
        self._has_logged_failure = False

    async def _set_up_connection(self, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._protocol_factory, connection)
        except OSError:
            # The client has already reset the connection.
            connection.close()

    def _pause_accepting(self, error: OSError) -> None:
        """The socket remains readable, so retrying immediately would be a busy loop."""
        if not self._has_logged_failure:
            self._has_logged_failure = True
            logger.warning("Cannot accept a connection: %s", error)
        self._loop.remove_reader(self.socket.fileno())
        self._retry_timer = self._loop.call_later(ACCEPT_RETRY_SECONDS, self._start_accepting)


class ListenerGroup:
    """The part of the `asyncio.Server` interface that uvicorn uses."""

    def __init__(self, listeners: list[Listener]) -> None:
        self._listeners = listeners
        self.sockets = [listener.socket for listener in listeners]

    def close(self) -> None:
        while self._listeners:
            self._listeners.pop().close()

    async def wait_closed(self) -> None:
        """Return immediately, because uvicorn itself waits for the open connections."""


class BatchAcceptLoop(uvloop.Loop):
    """uvloop, with a `Listener` for each server socket. Its servers do not support TLS."""

    async def create_server(  # type: ignore[override]
        self, protocol_factory: ProtocolFactory, *, backlog: int, ssl: None = None, **address: Any
    ) -> ListenerGroup:
        """Listen on `address`, which is either `host` and `port`, or a bound `sock`."""
        if ssl is not None:
            raise ValueError("BatchAcceptLoop does not support `ssl`.")
        # uvloop resolves the host and binds a socket to each of its addresses.
        server: Any = await super().create_server(protocol_factory, start_serving=False, **address)
        sockets = [sock.dup() for sock in server.sockets]
        server.close()
        for sock in sockets:
            sock.listen(backlog)
        return ListenerGroup([Listener(sock, protocol_factory) for sock in sockets])
