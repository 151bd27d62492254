"""The Redis client, which routes commands by key, retries them, and waits for replication.

Every command sent through it is idempotent: a commit has an id by which its script detects a retry.
It does not use redis-py's retries, which can neither rediscover the primary between attempts nor
send WAIT on the connection that made the write.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

from redis import exceptions

from salesgraph.errors import UnavailableError
from salesgraph.storage.redis import errors
from salesgraph.storage.redis.connection import Command
from salesgraph.storage.redis.server import ConnectionPool
from salesgraph.storage.redis.timeouts import request_started_at
from salesgraph.storage.redis.topology import Address, Topology
from salesgraph.tls import explain_strict_failure

logger = logging.getLogger("salesgraph.redis")

# The delay after each failed attempt, in seconds.
RETRY_DELAYS = (0, 0.05, 0.15, 0.3)
# The interval at which an active worker rechecks which server is the primary, and its replicas.
RECHECK_SECONDS = 1.0
# How long replicas are not used after a failure.
REPLICA_COOLDOWN_SECONDS = 5.0

# Returns immediately if the server accepts WAIT.
WAIT_PROBE = ("WAIT", 0, 0)
_NO_RESPONSE_MESSAGE = "The database did not respond. Try again with the same idempotencyKey."
_BARRIER_SCRIPT = "#!lua flags=allow-oom\nredis.call('SET', KEYS[1], '') redis.call('DEL', KEYS[1])"


class RedisClient:
    """Sends commands to the servers of `topology`, with one connection pool per server."""

    def __init__(self, topology: Topology, timeout: float, write_replicas: int | None) -> None:
        self.topology = topology
        self.timeout = timeout
        self.write_replicas = write_replicas
        self._pools: dict[Address, ConnectionPool] = {}
        self._replica_cooldown_until = 0.0
        # When a call to any primary last timed out.
        self._timed_out_at = -inf
        # If this count is unchanged after a call, that call's commands were sent exactly once.
        self.failed_attempts = 0
        # Deletes derived data from the full server that owns a key. The write is then retried.
        self.free_memory: Callable[[str], Awaitable[None]] | None = None
        # These flags log an outage once instead of once per request.
        self._has_logged_outage = False
        self._has_logged_write_rejection = False

    def get_pool(self, address: Address) -> ConnectionPool:
        if address not in self._pools:
            self._pools[address] = ConnectionPool(self.topology, address, self.timeout)
        return self._pools[address]

    async def call(
        self, key: str, *commands: Command, durable: bool = False, block_seconds: float = 0
    ) -> list[Any]:
        """Run `commands` on the primary that owns `key`, and return their replies.

        Parameters:
            durable: Wait until the primary's replicas have acknowledged the writes.
            block_seconds: How long a blocking command, such as XREAD, may block.
        """
        self.raise_if_timed_out(key)
        has_freed_memory = False
        for retry_delay in RETRY_DELAYS:
            pool = None
            try:
                pool = self.get_pool(self.topology.get_primary(key))
                if monotonic() > pool.recheck_at:
                    pool = await self._recheck_topology(pool, key)
                if block_seconds:
                    # A private semaphore exempts it from the pool's connection limit.
                    replies = await pool.send(commands, block_seconds, limiter=asyncio.Semaphore())
                elif durable:
                    replies = await self._write_durably(pool, key, commands)
                    self._has_logged_write_rejection = False
                else:
                    replies = await pool.send(commands)
                self._has_logged_outage = False
                return replies
            except exceptions.OutOfMemoryError:
                if self.free_memory and not has_freed_memory:
                    has_freed_memory = True
                    await self.free_memory(key)
                    continue
                raise UnavailableError(
                    "The database is full. Reads, deletes and writes"
                    " that only reduce access still work."
                ) from None
            except errors.COMMAND_ERRORS as error:
                if errors.is_denial(error):
                    raise errors.report_denial(error) from error
                if not errors.is_temporary(error):
                    raise
                failure = error
                self.failed_attempts += 1

            if pool and errors.is_write_rejection(failure):
                await self._raise_unless_replaced(pool, failure)
                continue
            if pool:
                await pool.close()
            if isinstance(failure, errors.TIMEOUT_ERRORS):
                # The caller has waited for the full timeout, so it awaits no discovery or retry.
                self._timed_out_at = monotonic()
                self.topology.start_refresh()
                break
            await self.topology.refresh()
            await asyncio.sleep(retry_delay)

        explanation = explain_strict_failure(failure)
        if not self._has_logged_outage:
            self._has_logged_outage = True
            reason = explanation or failure
            logger.warning("Redis is unavailable: %s: %s", type(failure).__name__, reason)
        if explanation:
            raise UnavailableError(f"Cannot connect to the database. {explanation}") from failure
        raise UnavailableError(_NO_RESPONSE_MESSAGE) from failure

    def raise_if_timed_out(self, key: str) -> None:
        """Raise `UnavailableError` if the primary of `key` timed out during the current request."""
        started_at = request_started_at.get()
        if started_at <= self._timed_out_at:
            # If no primary serves the slot, `call` handles that error.
            with suppress(*errors.COMMAND_ERRORS):
                pool = self.get_pool(self.topology.get_primary(key))
                if pool.timeout_tracker.has_timed_out_since(started_at):
                    raise UnavailableError(_NO_RESPONSE_MESSAGE)

    async def call_replica(self, key: str, *commands: Command) -> list[Any] | None:
        """Run `commands` on a replica. Return None if there is no replica or the call fails."""
        if monotonic() < self._replica_cooldown_until:
            return None
        try:
            address = self.topology.get_replica(key)
            if address is None:
                return None
            return await self.get_pool(address).send(commands)
        except errors.COMMAND_ERRORS as error:
            if errors.is_denial(error):
                logger.warning("A replica denied a command, so the primary runs it: %s", error)
            elif explanation := explain_strict_failure(error):
                logger.warning("Cannot connect to a replica. %s", explanation)
            self._replica_cooldown_until = monotonic() + REPLICA_COOLDOWN_SECONDS
            return None

    async def ping_primaries(self) -> None:
        """Raise `UnavailableError` unless every primary responds."""
        try:
            await asyncio.gather(
                *[self._ping_server(address) for address in self.topology.get_primaries()]
            )
        except errors.COMMAND_ERRORS as error:
            self.topology.start_refresh()
            if explanation := explain_strict_failure(error):
                raise UnavailableError(f"Cannot connect to a shard. {explanation}") from error
            raise UnavailableError("A shard did not respond.") from error

    def waits_for_replicas(self, key: str) -> bool:
        """Return whether a durable write of `key` must be acknowledged by a replica."""
        pool = self.get_pool(self.topology.get_primary(key))
        return self._get_required_replica_count(pool, key) > 0

    async def close(self) -> None:
        for pool in self._pools.values():
            await pool.close()
        await self.topology.cancel_refresh()
        await self.topology.close()

    async def _ping_server(self, address: Address) -> None:
        try:
            await self.get_pool(address).send([("PING",)])
        except exceptions.ResponseError as error:
            # A server that cannot persist rejects PING as well as writes, but still serves reads.
            if not errors.is_write_rejection(error):
                raise

    async def _recheck_topology(self, pool: ConnectionPool, key: str) -> ConnectionPool:
        pool.recheck_at = monotonic() + RECHECK_SECONDS
        await self.topology.follow_failover()
        pool = self.get_pool(self.topology.get_primary(key))
        await pool.detect_replicas()
        return pool

    async def _raise_unless_replaced(self, pool: ConnectionPool, error: Exception) -> None:
        """Allow the retry of a rejected write only if a failover has replaced the server."""
        await self.topology.refresh()
        if pool.address not in self.topology.get_primaries():
            return
        if not self._has_logged_write_rejection:
            self._has_logged_write_rejection = True
            logger.warning("Redis is refusing writes: %s", error)
        raise UnavailableError(
            "The database is refusing writes, as it does when its disk is full or replicas are"
            " missing. Reads still work. Try again later, with the same idempotencyKey."
        ) from error

    def _get_required_replica_count(self, pool: ConnectionPool, key: str) -> int:
        if self.write_replicas is not None:
            return self.write_replicas
        if pool.had_replica is False and self.topology.get_replica(key) is None:
            return 0
        return 1

    async def _write_durably(
        self, pool: ConnectionPool, key: str, commands: Sequence[Command]
    ) -> list[Any]:
        """Send `commands`, and wait until the required number of replicas acknowledge them."""
        if pool.had_replica is None:
            await pool.detect_replicas()
        required_count = self._get_required_replica_count(pool, key)
        if not required_count:
            if not commands:
                return []
            return await pool.send_batched(commands)

        # WAIT covers only its own connection's writes, and a script that rejects its commit or
        # detects a retry writes nothing. A dummy write in the same slot is the replication barrier.
        barrier = ("EVAL", _BARRIER_SCRIPT, 1, get_barrier_key(key))
        wait = ("WAIT", required_count, int(self.timeout * 1000))
        if not pool.accepts_wait:
            # If WAIT is denied, fail before making a write that could never be confirmed.
            await pool.send([barrier, WAIT_PROBE])
            pool.accepts_wait = True
        try:
            *replies, _, acknowledged_count = await pool.send(
                [*commands, barrier, wait], block_seconds=1, limiter=pool.wait_limiter
            )
        except exceptions.ResponseError:
            pool.accepts_wait = False
            raise
        if acknowledged_count < required_count:
            raise TimeoutError(
                f"{acknowledged_count} of {required_count} replicas confirmed a write"
                " (SALESGRAPH_WRITE_REPLICAS)"
            )
        return replies


def get_barrier_key(key: str) -> str:
    """Return the key of the replication barrier, which is in the same cluster slot as `key`."""
    if key.startswith("{"):
        return f"{key}:wait"
    return f"{{{key}}}:wait"
