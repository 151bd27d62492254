"""Snapshot reads. The consistency rule: a result is valid if no key that it read has since changed.

Each commit lists the keys that it wrote in the org's log. A transaction is positioned at one
commit, and records every value that it reads, including absent keys, in its read set. All of those
values are valid at that commit.

Redis serves only its current state, so each fetch also returns the commits made in the meantime,
and the transaction advances to the last of them. If none of them wrote a key in the read set, the
earlier values remain valid. Otherwise the transaction is stale, and its work is retried:

- A read is retried by `run_in_snapshot`. First, one call refetches all the written keys. The retry
  is then pinned to that commit for as long as possible, so that continuous writes cannot starve it.
- A write sends the keys of its read set with its commit. Redis rejects the commit if any of them
  has been written, and the write is planned again.

Several tasks may read through one transaction concurrently, and any of them may be cancelled. It
supports one write at a time.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from datetime import date
from typing import Any

from aiodataloader import DataLoader

from salesgraph.errors import UnavailableError
from salesgraph.limits import RequestUsage
from salesgraph.storage.cache.org_cache import Commit, OrgCache
from salesgraph.storage.cache.readers import IndexRead, Key, Reader
from salesgraph.storage.transactions.fetch import Fetcher, ReadRequest, refresh_read_set
from salesgraph.storage.transactions.read_set import ReadSet

MAX_ATTEMPTS = 12


class ReadTransaction:
    """A snapshot of one org. It reads from its read set, then the worker's cache, then Redis."""

    # False until it is known to include every write that was acknowledged before its request.
    # A commit validates that itself, so a write can skip the initial round trip.
    is_current = True
    # The date of the exchange rates for all but closed initiatives. None means today.
    conversion_date: date | None = None
    # Set by `periods.load_today`: the time that determines today's date for this transaction, and
    # the org's next midnight, when results that depend on that date expire.
    read_time_us: int | None = None
    valid_until_us: int | None = None

    def __init__(self, org_cache: OrgCache, usage: RequestUsage, is_scan: bool = False) -> None:
        self.org_cache = org_cache
        self.model = org_cache.model
        self.usage = usage
        # A scan does not cache what it reads, and reads from a Redis replica if possible.
        self.is_scan = is_scan
        self.read_set = ReadSet(org_cache.latest_commit)
        # State that persists across attempts, such as the tables that the first attempt loaded.
        self.retry_state: dict[Any, Any] = {}
        self._loader: DataLoader[ReadRequest, list[Any]] | None = None

    @property
    def at_commit(self) -> Commit:
        """The commit at which the read set is valid."""
        return self.read_set.at_commit

    @property
    def is_stale(self) -> bool:
        """Whether the current attempt has read a value that has since been invalidated."""
        return self.read_set.is_stale

    def begin_scan(self) -> ReadTransaction:
        """Return a transaction for one batch of a long scan. Its reads cannot invalidate `self`."""
        return ReadTransaction(self.org_cache, self.usage, is_scan=True)

    async def run_in_snapshot[T](self, callback: Callable[[], Awaitable[T]]) -> T:
        """Run the read-only `callback` on a consistent snapshot and return its result.

        Retry when a concurrent commit invalidates the read set. Raise `UnavailableError` after
        `MAX_ATTEMPTS` attempts.
        """
        read_set = self.read_set
        initial_examined = self.usage.examined_count
        initial_bytes = self.usage.bytes_read
        initial_scanned = self.usage.scan_cost
        for _ in range(MAX_ATTEMPTS):
            attempt = read_set.attempt
            try:
                result = await callback()
            except Exception:
                # Inconsistent values can cause an error that does not recur in the retry.
                if read_set.is_valid(attempt):
                    raise
            else:
                if read_set.is_valid(attempt):
                    return result
            if not self.is_scan:
                # Only the last attempt counts against the request's limits.
                self.usage.examined_count = initial_examined
                self.usage.bytes_read = initial_bytes
                self.usage.scan_cost = initial_scanned
            # Another task may have refreshed the read set already.
            if read_set.is_stale:
                await refresh_read_set(self._create_fetcher())
        raise UnavailableError(
            f"Could not read a consistent snapshot after {MAX_ATTEMPTS} attempts because of "
            "concurrent writes. Try again, or request fewer records."
        )

    def get_cached(self, keys: Sequence[Any]) -> list[Any] | None:
        """Return the result of `load` if the worker's cache has all `keys`, and otherwise None."""
        read_set = self.read_set
        if read_set.is_pinned:
            return None
        if read_set.at_commit.next is not None:
            read_set.advance(self.org_cache.latest_commit)
        values_by_key = self.org_cache.values.by_key
        try:
            values = [values_by_key[key] for key in keys]
        except KeyError:
            return None
        read_set.pending_reads.append((keys, values))
        return values

    async def load(self, reader: Reader, keys: Sequence[Key]) -> list[Any]:
        """Return the value of each key, in order. The caller must not modify the list."""
        cached_values = self.get_cached(keys)
        if cached_values is not None:
            return cached_values

        distinct_keys = dict.fromkeys(keys)
        values_by_key = self._find_in_memory(reader, distinct_keys)
        if len(values_by_key) < len(distinct_keys):
            missing_keys = [key for key in distinct_keys if key not in values_by_key]
            if self._loader is None:
                # The loader fetches in its own task and returns a separate future to each caller,
                # so cancelling one caller does not affect the others.
                self._loader = DataLoader(self._create_fetcher().fetch, cache=False)
            values = await self._loader.load((reader, missing_keys))
            if len(missing_keys) == len(keys):
                return values
            values_by_key.update(zip(missing_keys, values))
        return [values_by_key[key] for key in keys]

    async def load_resident(self, reader: Reader, key: str) -> Any:
        """Load a `key` that every write reads, and cache it regardless of the memory limit."""
        attempt = self.read_set.attempt
        (value,) = await self.load(reader, [key])
        cached_values = self.org_cache.values
        if (
            key not in cached_values.by_key
            and self.at_commit is self.org_cache.latest_commit
            and self.read_set.is_valid(attempt)
        ):
            cached_values.add([key], [value])
        return value

    async def load_prefix(self, reader: Reader, keys: Sequence[Key]) -> list[Any]:
        """Return the values of as many leading `keys` as one round trip reads, at least one."""
        if not keys:
            return []
        (values,) = await self._create_fetcher().fetch([(reader, keys)], allow_partial=True)
        return values

    async def get_or_compute[T](
        self,
        cache_key: IndexRead,
        compute: Callable[[], Awaitable[T]],
        get_size: Callable[[T], int],
    ) -> T:
        """Return the result of `compute`, cached until one of `cache_key.keys` is written."""
        value: T | None = self.find_computed(cache_key)
        if value is not None:
            return value
        read_set = self.read_set
        attempt = read_set.attempt
        computed = await compute()
        if read_set.is_valid(attempt):
            read_set.add(read_set.at_commit, [cache_key], [computed])
            size = get_size(computed)
            self.org_cache.cache_values(read_set.at_commit, [cache_key], [computed], size)
        return computed

    def find_computed(self, cache_key: IndexRead) -> Any:
        """Read the result that `get_or_compute` has cached for `cache_key`, or return None."""
        read_set = self.read_set
        if read_set.is_pinned:
            cached_values = read_set.by_key
        else:
            if read_set.at_commit.next is not None:
                read_set.advance(self.org_cache.latest_commit)
            cached_values = self.org_cache.values.by_key
        value = cached_values.get(cache_key)
        if value is not None:
            read_set.pending_reads.append(((cache_key,), (value,)))
        return value

    async def ensure_current(self) -> None:
        """Advance to the log's head if that was deferred. This can make the transaction stale."""
        if not self.is_current:
            self.usage.round_trip_count += 1
            await self.org_cache.catch_up()
            self.advance(self.org_cache.latest_commit)
            self.is_current = True

    def pin_snapshot(self) -> None:
        """Remain at the current commit for as long as possible, as a retry does."""
        self.read_set.is_pinned = True

    def advance(self, target_commit: Commit) -> None:
        """Advance to `target_commit`. This can make the transaction stale."""
        self.read_set.advance(target_commit)

    def restart_at_commit(
        self, commit: Commit, written_keys: Sequence[Key], values: Sequence[Any], size: int
    ) -> None:
        """Restart at the `commit` that this transaction has just made, with its values cached."""
        self.is_current = True
        self.read_set.reset(commit)
        self.read_set.add(commit, written_keys, values)
        self.org_cache.cache_values(commit, written_keys, values, size)

    def prepare_retry(self) -> None:
        """Prepare to plan a write again, at the latest commit.

        Nothing is prefetched, because each extra key in the read set can cause another conflict.
        """
        self.read_set.advance(self.org_cache.latest_commit)
        self.read_set.clear_invalidations()
        self.read_set.start_attempt(is_pinned=False)

    async def fetch_with_written_keys(self, read_requests: list[ReadRequest]) -> None:
        """Fetch `read_requests`, and also, undecoded, the keys that were written meanwhile."""
        await self._create_fetcher().fetch(read_requests, include_written=True)

    def _create_fetcher(self) -> Fetcher:
        return Fetcher(self.org_cache, self.read_set, self.usage, self.is_scan)

    def _find_in_memory(self, reader: Reader, keys: Collection[Key]) -> dict[Key, Any]:
        values_by_key = self.read_set.find_values(reader, keys)
        if len(values_by_key) < len(keys):
            cache = self.org_cache.values.by_key
            cached_keys = [key for key in keys if key in cache and key not in values_by_key]
            values = [cache[key] for key in cached_keys]
            self.read_set.add(self.org_cache.latest_commit, cached_keys, values)
            values_by_key.update(zip(cached_keys, values))
        return values_by_key
