"""An asyncio connection to Redis that executes one pipeline at a time.

redis-py opens the socket, including TLS and authentication, and hiredis implements the protocol.
redis-py's streams take several times as long as Redis takes to respond, so the socket's bytes are
passed directly to hiredis.
"""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio.connection import AbstractConnection, DefaultParser

type Command = tuple[str | bytes | int, ...]

# The error codes of a server that serves reads but not writes: it cannot save to its disk, or has
# fewer replicas than its min-replicas-to-write.
WRITE_REJECTION_CODES = ("MISCONF", "NOREPLICAS")

_pack_command: Callable[[Any], bytes] = hiredis.pack_command


class WaitRejectedError(exceptions.ResponseError):
    """Redis rejected WAIT. The preceding commands of the pipeline have run."""


class RespConnection(asyncio.Protocol):
    """Takes over the socket of a connected redis-py `connection`. `timeout` is in seconds."""

    def __init__(self, connection: AbstractConnection, timeout: float) -> None:
        self.is_open = True
        self._timeout = timeout
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        # redis-py has no public accessor for its transport.
        assert connection._writer is not None
        self._transport = connection._writer.transport
        self._transport.set_protocol(self)
        self._reader = hiredis.Reader(exceptions.InvalidResponse, DefaultParser.parse_error)
        self._commands: Sequence[Command] = ()
        self._replies: list[Any] = []
        self._replies_future: asyncio.Future[list[Any]] | None = None
        self._block_seconds = 0.0
        # The `monotonic` time when the pipeline was sent, or of its latest reply. uvloop's `time`
        # does not advance within an iteration, so a long computation would shorten the timeout.
        self._progressed_at = 0.0
        # One timer serves consecutive pipelines, which is cheaper than one for each.
        self._timer: asyncio.TimerHandle | None = None

    async def execute_pipeline(
        self, commands: Sequence[Command], block_seconds: float = 0
    ) -> list[Any]:
        """Send `commands` and return their replies, with error replies as exception objects.

        Each reply must arrive within `timeout` of the previous one, and the last may take
        `block_seconds` longer.

        If this raises an exception, the caller must close the connection.
        """
        if not commands:
            return []
        self._commands = commands
        self._replies = []
        self._replies_future = self._loop.create_future()
        self._block_seconds = block_seconds
        self._progressed_at = monotonic()
        if self._timer is None:
            self._timer = self._loop.call_later(self._timeout, self._check_progress)
        try:
            self._transport.write(b"".join(map(_pack_command, commands)))
            return await self._replies_future
        finally:
            self._commands = ()
            self._replies = []
            self._replies_future = None

    async def close(self) -> None:
        self.is_open = False
        if self._timer:
            self._timer.cancel()
        await self._connection.disconnect(nowait=True)

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        while self._replies_future and not self._replies_future.done():
            reply = self._reader.gets()
            if reply is False:
                return
            if isinstance(reply, Exception):
                reply = self._handle_error_reply(reply)
            self._replies.append(reply)
            if len(self._replies) < len(self._commands):
                self._progressed_at = monotonic()
            elif not self._replies_future.done():
                self._replies_future.set_result(self._replies)

    def connection_lost(self, error: Exception | None) -> None:
        self._fail(exceptions.ConnectionError(f"The connection was lost: {error or 'closed'}"))

    def _handle_error_reply(self, error: Exception) -> Exception:
        if not isinstance(error, exceptions.ResponseError):
            self._fail(error)
        elif self._commands[len(self._replies)][0] == "WAIT":
            return WaitRejectedError(str(error), status_code=error.status_code)
        elif self._commands[-1][0] == "WAIT" and error.status_code in WRITE_REJECTION_CODES:
            # With no replica, WAIT would delay this error until it timed out.
            self._fail(error)
        return error

    def _check_progress(self) -> None:
        """Time out unless replies are still arriving, so that a long pipeline can complete."""
        self._timer = None
        if self._replies_future is None:
            return
        deadline = self._progressed_at + self._timeout
        if len(self._replies) == len(self._commands) - 1:
            deadline += self._block_seconds
        remaining_seconds = deadline - monotonic()
        if remaining_seconds > 0:
            # The next pipeline reuses this timer, so it must expire within that pipeline's timeout.
            delay = min(remaining_seconds, self._timeout)
            self._timer = self._loop.call_later(delay, self._check_progress)
        else:
            self._fail(TimeoutError())

    def _fail(self, error: Exception) -> None:
        self.is_open = False
        if self._replies_future and not self._replies_future.done():
            self._replies_future.set_exception(error)
