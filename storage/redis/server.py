"""The connection pool for one Redis server, and the Lua scripts that it loads on demand."""

import asyncio
import re
from collections.abc import Sequence
from hashlib import sha1
from importlib.resources import files
from time import monotonic
from typing import Any

from redis import exceptions

from salesgraph.storage.redis.connection import Command, RespConnection
from salesgraph.storage.redis.errors import TIMEOUT_ERRORS
from salesgraph.storage.redis.timeouts import TimeoutTracker, request_started_at
from salesgraph.storage.redis.topology import Address, Topology

# Acquired before a connection is taken, to limit how many are in use.
type Limiter = asyncio.Semaphore

CONNECTIONS_PER_SERVER = 32
# The maximum number of commands from different requests in one pipeline.
MAX_BATCH_COMMANDS = 16


def build_allow_oom_command(command: str, key: str, *arguments: str) -> Command:
    """Wrap a small write in a script that Redis accepts even at `maxmemory`."""
    source = "#!lua flags=allow-oom\nreturn redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))"
    return ("EVAL", source, 1, key, command, *arguments)


class ScriptSha(str):
    """A script's digest for EVALSHA. It carries the source, for loading after a NOSCRIPT error."""

    source: str


class Script:
    """The script that consists of `log.lua` followed by `{name}.lua`.

    redis-py's own script class works only with its client.
    """

    def __init__(self, name: str, flags: str = "") -> None:
        source = "#!lua\n"
        if flags:
            source = f"#!lua flags={flags}\n"
        for filename in ("log", name):
            source += (files(__package__) / "lua" / f"{filename}.lua").read_text("utf-8")
        self.sha = ScriptSha(sha1(source.encode(), usedforsecurity=False).hexdigest())
        self.sha.source = source


class ConnectionPool:
    """The connections to one address.

    In its methods, `block_seconds` is how long a blocking command may block, in addition to the
    timeout. `limiter` replaces the pool's default connection limit.
    """

    def __init__(self, topology: Topology, address: Address, timeout: float) -> None:
        self.topology = topology
        self.address = address
        self.timeout = timeout
        self.timeout_tracker = TimeoutTracker(timeout)
        self._idle_connections: list[RespConnection] = []
        self._in_flight_count = 0
        self._limiter = asyncio.Semaphore(CONNECTIONS_PER_SERVER)
        # Writes that wait for a slow replica have a separate limit, so they do not block reads.
        self.wait_limiter = asyncio.Semaphore(CONNECTIONS_PER_SERVER)
        # None until `detect_replicas` runs. It stays true when the replica disconnects, so that a
        # primary that a failover has isolated acknowledges no write.
        self.had_replica: bool | None = None
        # Whether the server accepted the most recent WAIT.
        self.accepts_wait = False
        # When to recheck which server is the primary, and whether it has replicas.
        self.recheck_at = 0.0
        self._promoted_from: list[bytes] = []
        # The commands of the next batch, by the future of each reply.
        self._pending: dict[asyncio.Future[Any], Command] = {}
        # The event loop keeps only weak references to tasks.
        self._flush_tasks: set[asyncio.Task[None]] = set()

    async def send(
        self, commands: Sequence[Command], block_seconds: float = 0, limiter: Limiter | None = None
    ) -> list[Any]:
        """Execute a pipeline and raise its first error reply. Load missing scripts and retry."""
        replies = await self.execute_pipeline(commands, block_seconds, limiter)
        try:
            return _raise_error_reply(replies)
        except exceptions.NoScriptError:
            await self._load_scripts(commands)
        return _raise_error_reply(await self.execute_pipeline(commands, block_seconds, limiter))

    async def send_batched(self, commands: Sequence[Command]) -> list[Any]:
        """Like `send`, but batch a single command with others of the same event loop iteration.

        This lets commits share a round trip and an fsync. Reads do not benefit: their replies would
        arrive together, so Python and Redis would alternate being idle. For the same reason, a
        commit is sent immediately if no other command is in flight.
        """
        if len(commands) > 1 or not self._in_flight_count:
            return await self.send(commands)
        loop = asyncio.get_running_loop()
        if not self._pending or len(self._pending) == MAX_BATCH_COMMANDS:
            self._pending = {}
            flush_task = loop.create_task(self._flush_batch(self._pending))
            self._flush_tasks.add(flush_task)
            flush_task.add_done_callback(self._flush_tasks.discard)
        future = loop.create_future()
        self._pending[future] = commands[0]
        try:
            return _raise_error_reply([await future])
        except exceptions.NoScriptError:
            return await self.send(commands)

    async def _flush_batch(self, pending: dict[asyncio.Future[Any], Command]) -> None:
        if pending is self._pending:
            self._pending = {}
        try:
            replies = await self.execute_pipeline(list(pending.values()))
        except Exception as error:
            replies = [error] * len(pending)
        for future, reply in zip(pending, replies):
            if not future.done():
                future.set_result(reply)

    async def _load_scripts(self, commands: Sequence[Command]) -> None:
        sources = {
            argument.source
            for command in commands
            for argument in command
            if isinstance(argument, ScriptSha)
        }
        load_commands = [("SCRIPT", "LOAD", source) for source in sources]
        _raise_error_reply(await self.execute_pipeline(load_commands))

    async def execute_pipeline(
        self, commands: Sequence[Command], block_seconds: float = 0, limiter: Limiter | None = None
    ) -> list[Any]:
        """Send `commands` in one round trip. Error replies are returned as exception objects."""
        limiter = limiter or self._limiter
        started_at = request_started_at.get()
        if limiter.locked():
            started_at = min(started_at, monotonic())
            try:
                async with asyncio.timeout(self.timeout):
                    await limiter.acquire()
            except TimeoutError:
                self.timeout_tracker.record_timeout()
                raise
        else:
            await limiter.acquire()
        if self.timeout_tracker.has_timed_out_since(started_at):
            limiter.release()
            raise TimeoutError("An earlier call timed out.")
        try:
            if self._idle_connections and self._idle_connections[-1].is_open:
                connection = self._idle_connections.pop()
            else:
                connection = await self._connect()
            # A blocking command leaves Redis idle, so it does not count as in flight.
            is_active = not block_seconds
            self._in_flight_count += is_active
            try:
                replies = await connection.execute_pipeline(commands, block_seconds)
            except BaseException:
                # A reply may still arrive, and would be mistaken for that of the next command.
                await connection.close()
                raise
            finally:
                self._in_flight_count -= is_active
            self._idle_connections.append(connection)
            self.timeout_tracker.replied_at = monotonic()
            return replies
        except TIMEOUT_ERRORS:
            self.timeout_tracker.record_timeout()
            raise
        finally:
            limiter.release()

    async def _connect(self) -> RespConnection:
        """Open a connection. Close the idle ones first, as they are probably broken too."""
        await self.close()
        async with asyncio.timeout(self.timeout):
            return RespConnection(await self.topology.connect(self.address), self.timeout)

    async def detect_replicas(self) -> None:
        """Update `had_replica` from the server's replication status."""
        (info,) = await self.send([("INFO", "replication")])
        # A promoted server keeps its old primary's replication id here. Otherwise it is all zeros.
        promoted_from = re.findall(rb"master_replid2:(?!0{40})\w+", info)
        if promoted_from and promoted_from != self._promoted_from:
            # Its previous replica may be the primary that it has just replaced.
            self.had_replica = None
            self._promoted_from = promoted_from
        self.had_replica = self.had_replica or b"state=online" in info

    async def close(self) -> None:
        """Close the idle connections. The pool can still be used."""
        while self._idle_connections:
            await self._idle_connections.pop().close()


def _raise_error_reply(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies
