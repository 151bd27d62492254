"""One worker's cache of one org, and the chain of commits by which it is invalidated."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from random import Random
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

from salesgraph.errors import IncompleteOrgError, NewerFormatError
from salesgraph.limits import Limits
from salesgraph.storage.cache.memory import CacheMemoryLimit, ValueCache
from salesgraph.storage.cache.readers import IndexRead, Key
from salesgraph.storage.model.registry import Model
from salesgraph.storage.redis.client import RedisClient
from salesgraph.storage.redis.clock import Clock
from salesgraph.storage.redis.connection import Command
from salesgraph.storage.redis.server import Script
from salesgraph.storage.redis.timeouts import request_started_at

# The storage format that this release reads and writes. It is the first part of a log position.
STORAGE_FORMAT = 2
MAX_RECENT_POSITIONS = 4096
# Beyond this many tracked keys, `OrgCache` resets its tracking, which expires cached responses.
MAX_RECENT_KEYS = 20_000

FETCH_SCRIPT = Script("fetch", "no-writes")


class Commit:
    """One commit of an org, linked to the next commit that the worker has seen.

    There are no backward links, so a commit is freed once every snapshot has advanced past it.
    """

    __slots__ = (
        "format",
        "keys",
        "next",
        "position",
        "sequence",
        "timestamp",
        "unfinished_command",
    )

    def __init__(self, position: str, keys: Sequence[str] | None, commit_sequence: int) -> None:
        # The log position, "format number timestamp id", or empty if the org does not exist.
        self.position = position
        # The keys that it wrote. None marks a gap in the log, in which any key may have changed.
        self.keys = keys
        # The worker-local ordinal: the number of commits that this worker had seen before it.
        self.sequence = commit_sequence
        self.next: Commit | None = None
        self.format = STORAGE_FORMAT
        self.timestamp = 0
        # The command that has yet to finish the org, or empty. See `incomplete_orgs.py`.
        self.unfinished_command = ""
        if position:
            parts = position.split()
            self.format = int(parts[0])
            self.timestamp = int(parts[2])
            self.unfinished_command = parts[3].rpartition(":")[0]

    def iter_until(self, last: Commit) -> Iterator[Commit]:
        """Yield the commits after this one, up to and including `last`."""
        commit = self
        while commit.next is not None and commit.sequence < last.sequence:
            commit = commit.next
            yield commit


def filter_valid_entries(
    first: Commit, last: Commit, keys: Sequence[Key], values: Sequence[Any]
) -> tuple[Sequence[Key], Sequence[Any]]:
    """Return the `keys` and `values`, valid at commit `first`, that are still valid at `last`."""
    if first.sequence >= last.sequence:
        return keys, values
    written_keys: set[str] = set()
    for commit in first.iter_until(last):
        if commit.keys is None:
            return (), ()
        written_keys.update(commit.keys)
    valid_entries: dict[Key, Any] = {}
    for key, value in zip(keys, values):
        if isinstance(key, IndexRead):
            if written_keys.isdisjoint(key.keys):
                valid_entries[key] = value
        elif key not in written_keys:
            valid_entries[key] = value
    return list(valid_entries), list(valid_entries.values())


class OrgCache:
    """The cached values and commit log of one org. All `values` are valid at `latest_commit`."""

    def __init__(
        self,
        slug: str,
        redis: RedisClient,
        cache_memory: CacheMemoryLimit,
        limits: Limits,
        model: Model,
    ) -> None:
        self.model = model
        self.slug = slug
        self.redis = redis
        self.cache_memory = cache_memory
        self.limits = limits
        self.prefix = f"{{{slug}}}:"
        self.head_key = self.prefix + "head"
        self.clock = Clock(redis, self.head_key)
        # Seeded by the system once, which avoids a system call for each commit id.
        self._random = Random()
        self.values = ValueCache()
        # Whether a request has found an index that must be built or cleared.
        self.needs_maintenance = False
        # Whether the org is known to store no custom data under a built-in name.
        self.is_catalog_checked = False
        # This process may read and write the org while one of these commands is unfinished.
        self.allowed_unfinished_commands: Collection[str] = ()
        self.latest_commit = Commit("", None, 0)
        # A sync cursor at one of these positions is valid without a lookup in the history stream.
        self.recent_positions: OrderedDict[str, None] = OrderedDict()
        # The last commit sequence to write each key, for commits after `_tracked_after_sequence`.
        self._last_write_sequences: dict[str, int] = {}
        self._tracked_after_sequence = 0
        self.on_commit: Callable[[Commit], None] | None = None
        # The calls of `commit.lua` in flight, and those not yet sent. See `commit_groups.py`.
        self.commit_call_count = 0
        self.open_commit_groups: dict[tuple[Script, Commit], Any] = {}
        # One lock per contended key, which serializes the writers that had a conflict on it.
        self.conflict_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # Identifies a range of the log without gaps. A counter could repeat in another `OrgCache`,
        # such as that of a new org that reuses a deleted org's slug.
        self.cache_epoch = object()
        # One lock per table that is being read or patched. It is freed when no task references it.
        self.table_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()
        self._waiters: list[asyncio.Future[None]] = []
        self._first_waiter_arrived_at = 0.0
        self._had_new_commits = True
        self._catch_up_task: asyncio.Task[None] | None = None

    def build_script_command(
        self, script: Script, since: Commit, *arguments: str | bytes | int
    ) -> Command:
        """Return a call of `script` whose reply lists the commits after `since`. See `log.lua`."""
        redis_keys = self.head_key, self.prefix + "never"
        return ("EVALSHA", script.sha, 2, *redis_keys, since.position, *arguments)

    def require_complete(self, commit: Commit) -> None:
        """Raise `IncompleteOrgError` if the org is incomplete at `commit`, unless allowed."""
        command = commit.unfinished_command
        if command and command not in self.allowed_unfinished_commands:
            raise IncompleteOrgError(self.slug, command)

    def generate_commit_id(self) -> str:
        return f"{self._random.getrandbits(64):016x}"

    def cache_values(
        self, commit: Commit, keys: Sequence[Key], values: Sequence[Any], json_bytes: int
    ) -> None:
        """Cache `values`, which were valid at `commit`, except those that were written since."""
        if self.cache_memory.capacity_bytes:
            keys, values = filter_valid_entries(commit, self.latest_commit, keys, values)
            self.cache_memory.cache_values(self.values, keys, values, json_bytes)

    def has_written(self, keys: Sequence[str], commit_sequence: int) -> bool:
        """Return whether a commit after `commit_sequence` may have written any of `keys`."""
        if commit_sequence == self.latest_commit.sequence:
            return False
        if commit_sequence < self._tracked_after_sequence:
            return True
        # Few of a large response's keys have been written at all, and `&` runs no Python code.
        written_keys = self._last_write_sequences.keys() & keys
        return (
            bool(written_keys)
            and max(map(self._last_write_sequences.__getitem__, written_keys)) > commit_sequence
        )

    def catch_up(self) -> asyncio.Future[None]:
        """Return a future that resolves once every previously acknowledged commit is applied."""
        self.redis.raise_if_timed_out(self.head_key)
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        if not self._waiters:
            self._first_waiter_arrived_at = monotonic()
        self._waiters.append(future)
        if self._catch_up_task is None:
            self._catch_up_task = loop.create_task(self._serve_waiters())
        return future

    async def _serve_waiters(self) -> None:
        """Resolve the waiters in batches. A Redis call serves those that arrived before it."""
        try:
            while self._waiters:
                # Let requests that have arrived but not yet started share this call.
                await asyncio.sleep(0)
                waiters = self._waiters
                self._waiters = []
                # If the previous call timed out while these waiters were queued, they fail too.
                request_started_at.set(self._first_waiter_arrived_at)
                try:
                    await self._fetch_head()
                except Exception as error:
                    for future in waiters:
                        if not future.done():
                            future.set_exception(error)
                else:
                    for future in waiters:
                        if not future.done():
                            future.set_result(None)
        finally:
            self._catch_up_task = None

    async def _fetch_head(self) -> None:
        """Apply all commits up to the head. If there were none last time, try a GET first."""
        if not self._had_new_commits:
            (head,) = await self.redis.call(self.head_key, ("GET", self.head_key))
            if head and head.decode() == self.latest_commit.position:
                return
        while True:
            since = self.latest_commit
            (reply,) = await self.redis.call(
                self.head_key, self.build_script_command(FETCH_SCRIPT, since)
            )
            self._had_new_commits = reply[1].decode() != self.latest_commit.position
            if self.apply_log(since, reply):
                return

    def apply_log(self, since: Commit, reply: list[Any]) -> Commit | None:
        """Apply the commits in a script's `reply`, and return the commit at which the script ran.

        Return None if the script must be called again: either the reply ends before the head, or a
        failover has since replaced the commits that it lists.
        """
        status, head, commits = reply[:3]
        if status == b"lost":
            return self._skip_to_head(since, head.decode())
        commit = since
        for index in range(0, len(commits), 2):
            position = commits[index].decode()
            # Another reply may have delivered this commit already.
            commit = commit.next or self._append_commit(
                position, _parse_written_keys(commits[index + 1])
            )
            if commit.position != position:
                return None
        if status == b"behind":
            return None
        return commit

    def _skip_to_head(self, since: Commit, head: str) -> Commit | None:
        """Skip to `head` and clear the cache, because the log no longer contains `since`."""
        if since is self.latest_commit:
            return self._append_commit(head, None)
        # Another reply has advanced the cache, so this one is usable only if the two agree.
        for commit in since.iter_until(self.latest_commit):
            if commit.position == head:
                return commit
        return None

    def _append_commit(self, position: str, keys: list[str] | None) -> Commit:
        # Checked first, because a later format may change the layout of the rest of a position.
        storage_format = int(position.partition(" ")[0] or STORAGE_FORMAT)
        if storage_format > STORAGE_FORMAT:
            raise NewerFormatError(
                f"The org {self.slug!r} is in storage format {storage_format}, and this release"
                f" reads up to {STORAGE_FORMAT}. Upgrade salesgraph."
            )
        commit = Commit(position, keys, self.latest_commit.sequence + 1)
        self.latest_commit.next = commit
        self.latest_commit = commit
        if keys is None:
            self.values.clear()
            self.recent_positions.clear()
            self.cache_epoch = object()
        else:
            self.values.invalidate_keys(keys)
        if keys is None or len(self._last_write_sequences) + len(keys) > MAX_RECENT_KEYS:
            self._last_write_sequences.clear()
            self._tracked_after_sequence = commit.sequence
        else:
            self._last_write_sequences |= dict.fromkeys(keys, commit.sequence)
        self.recent_positions[position] = None
        if len(self.recent_positions) > MAX_RECENT_POSITIONS:
            self.recent_positions.popitem(last=False)
        if self.on_commit:
            self.on_commit(commit)
        return commit


def _parse_written_keys(encoded_keys: bytes) -> list[str] | None:
    """Return the keys of a log entry, or None if an erasure has removed them from the log."""
    if encoded_keys == b"*":
        return None
    return encoded_keys.decode().split("\n")
