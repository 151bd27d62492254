"""Starvation prevention for write transactions that have repeated conflicts.

After one conflict, a transaction waits for a worker-local lock on the contended key. After two,
or after one if it is slow to plan, it acquires a Redis lease on its read set, which delays other
writers of those keys. The older of two leases has priority. A lease is only an optimization: the
correctness of a commit never depends on it.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from salesgraph.errors import UnavailableError
from salesgraph.storage.cache.org_cache import OrgCache
from salesgraph.storage.redis.server import Script
from salesgraph.storage.transactions.read_transaction import ReadTransaction

LEASE_SCRIPT = Script("lease", "allow-oom")
POLL_SECONDS = 0.002
# Most leases end within this many doublings of the poll interval.
MAX_BACKOFF_EXPONENT = 4
# A write that takes longer to plan skips the local lock, so that no other write waits behind it.
MAX_QUEUED_PLANNING_SECONDS = 0.02
# A lease of `hold_lease` outlives a crashed process by at most this long.
HELD_LEASE_SECONDS = 10


class WriteLease:
    """The conflict handling state of one write, across all of its attempts."""

    # Most writes have no conflict, so the initial values are class attributes.
    # How long the last attempt took to plan.
    planning_seconds = 0.0
    # Whether it may hold a lease or a lock, and so needs `release`.
    has_conflicted = False
    is_held = False
    _conflict_lock: asyncio.Lock | None = None
    _rejection_count = 0
    _conflict_count = 0

    def __init__(self, snapshot: ReadTransaction) -> None:
        self.commit_id = snapshot.org_cache.generate_commit_id()
        self._snapshot = snapshot

    async def back_off(self) -> None:
        """Sleep, because an older lease covers a key that the commit writes."""
        self.has_conflicted = True
        self._rejection_count += 1
        if self._rejection_count % MAX_BACKOFF_EXPONENT == 0:
            # Acquire a lease too, so that newer leases do not take priority.
            await self._acquire()
        await asyncio.sleep(POLL_SECONDS * 2 ** min(self._rejection_count, MAX_BACKOFF_EXPONENT))
        self._snapshot.usage.check_deadline()

    async def handle_conflict(self) -> None:
        """Escalate: acquire the local lock after the first conflict, and then the lease."""
        self.has_conflicted = True
        snapshot = self._snapshot
        snapshot.advance(snapshot.org_cache.latest_commit)
        if (
            self._conflict_lock is None
            and not self.is_held
            and self.planning_seconds < MAX_QUEUED_PLANNING_SECONDS
        ):
            contended_key = min(snapshot.read_set.get_invalidated_source_keys(), default="")
            conflict_locks = snapshot.org_cache.conflict_locks
            conflict_lock = conflict_locks.setdefault(contended_key, asyncio.Lock())
            await conflict_lock.acquire()
            self._conflict_lock = conflict_lock
        else:
            await self._acquire()
            self._conflict_count += 1
        snapshot.usage.check_deadline()

    async def release(self) -> None:
        try:
            if self.is_held:
                with suppress(UnavailableError):
                    await self._run_script(0, [])
        finally:
            if self._conflict_lock:
                self._conflict_lock.release()

    async def _acquire(self) -> None:
        # The lease expires in case its worker dies. Its duration doubles after each conflict.
        exponent = min(self._conflict_count, MAX_BACKOFF_EXPONENT)
        ttl_ms = int(100 + 3000 * self.planning_seconds) << exponent
        read_set = self._snapshot.read_set
        self.is_held = True
        await self._run_script(
            ttl_ms, [*read_set.get_source_keys(), *read_set.get_invalidated_source_keys()]
        )

    async def _run_script(self, ttl_ms: int, keys: list[str]) -> None:
        await _run_lease_script(self._snapshot.org_cache, self.commit_id, ttl_ms, keys)


@asynccontextmanager
async def hold_lease(org_cache: OrgCache, key: str) -> AsyncIterator[None]:
    """Delay every commit that writes `key` until the block ends."""
    run_script = partial(_run_lease_script, org_cache, org_cache.generate_commit_id())

    async def renew_periodically() -> None:
        while True:
            await asyncio.sleep(HELD_LEASE_SECONDS / 5)
            with suppress(UnavailableError):
                await run_script(HELD_LEASE_SECONDS * 1000, [key])

    await run_script(HELD_LEASE_SECONDS * 1000, [key])
    renewal = asyncio.create_task(renew_periodically())
    try:
        yield
    finally:
        renewal.cancel()
        with suppress(UnavailableError):
            await run_script(0, [])


async def _run_lease_script(
    org_cache: OrgCache, owner_id: str, ttl_ms: int, keys: list[str]
) -> None:
    since = org_cache.latest_commit
    command = org_cache.build_script_command(LEASE_SCRIPT, since, owner_id, ttl_ms, "\n".join(keys))
    (reply,) = await org_cache.redis.call(org_cache.head_key, command)
    org_cache.apply_log(since, reply)
