"""Reads the latest entries of many histories in bulk, and caches them in the worker.

A history is append-only, so a cached tail stays valid until its record's version increases. It
serves every time from the entry that precedes it. Tails are read outside the snapshot: the record's
version in the snapshot determines which of their entries apply.
"""

from collections.abc import Sequence
from itertools import batched

import msgspec

from salesgraph.concurrency import gather_eagerly
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.org_cache import OrgCache
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.history.entries import HistoryEntry
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# One read takes Redis about 3 ms.
HISTORIES_PER_READ = 200
CONCURRENT_READS = 3
# A longer tail is not read in bulk.
MAX_TAIL_ENTRIES = 64
LOOKUPS_PER_YIELD = 2000
# The memory of a cached tail in addition to its JSON: its key, its tuple and a dictionary slot.
_BYTES_PER_TAIL = 320
# One org's tails may use this fraction of the table cache, so that they do not evict its columns.
_TABLE_CACHE_RATIO = 0.4

_CACHE_NAME = "history tails"

_decode_entries = msgspec.json.Decoder(list[HistoryEntry]).decode


class _TailCache:
    """One org's cached tails. It is a single item of the worker's table cache."""

    def __init__(self, org_cache: OrgCache) -> None:
        self.cache_epoch = org_cache.cache_epoch
        # By history key: the record's version, the preceding entry's logical timestamp, and JSON.
        self.tails: dict[str, tuple[int, int, str]] = {}
        self.size_bytes = 0

    @classmethod
    def get_or_create(cls, org_cache: OrgCache) -> _TailCache:
        table_cache = org_cache.cache_memory.tables
        cache: _TailCache | None = table_cache.get((_CACHE_NAME, org_cache.slug))
        if cache is None or cache.cache_epoch is not org_cache.cache_epoch:
            cache = cls(org_cache)
            table_cache.put((_CACHE_NAME, org_cache.slug), cache, 0)
        return cache

    def add_tails(self, org_cache: OrgCache, tails: dict[str, tuple[int, int, str]]) -> None:
        """Add `tails`, and evict the oldest ones if the cache exceeds its memory limit."""
        if self.cache_epoch is not org_cache.cache_epoch:
            return
        for key, tail in tails.items():
            self._remove_tail(key)
            self.tails[key] = tail
            self.size_bytes += _BYTES_PER_TAIL + len(tail[2])
        table_cache = org_cache.cache_memory.tables
        evicted_keys = []
        excess_bytes = self.size_bytes - _TABLE_CACHE_RATIO * table_cache.capacity_bytes
        for key, tail in self.tails.items():
            if excess_bytes <= 0:
                break
            evicted_keys.append(key)
            excess_bytes -= _BYTES_PER_TAIL + len(tail[2])
        for key in evicted_keys:
            self._remove_tail(key)
        table_cache.put((_CACHE_NAME, org_cache.slug), self, self.size_bytes)

    def _remove_tail(self, key: str) -> None:
        if tail := self.tails.pop(key, None):
            self.size_bytes -= _BYTES_PER_TAIL + len(tail[2])


async def load_encoded_tails(
    snapshot: ReadTransaction, history_keys: Sequence[str], versions: Sequence[int], after: int
) -> list[str | None]:
    """Return, for each history, JSON with at least its entries after the logical timestamp `after`.

    `versions` has each record's version in `snapshot`. The records must never have been deleted,
    because that adds entries without changing the version. A tail that is too long is None.
    """
    org_cache = snapshot.org_cache
    cache = _TailCache.get_or_create(org_cache)
    encoded_tails: list[str | None] = [None] * len(history_keys)
    missing_indexes = []
    for start in range(0, len(history_keys), LOOKUPS_PER_YIELD):
        for index, key in enumerate(history_keys[start : start + LOOKUPS_PER_YIELD], start):
            tail = cache.tails.get(key)
            if tail and tail[0] >= versions[index] and tail[1] <= after:
                encoded_tails[index] = tail[2]
            else:
                missing_indexes.append(index)
        await snapshot.usage.yield_to_event_loop()
    batches = batched(missing_indexes, HISTORIES_PER_READ, strict=False)

    async def read_batches() -> None:
        for indexes in batches:
            while indexes:
                batch_keys = [history_keys[index] for index in indexes]
                read = IndexRead("history_tails", (), (after, MAX_TAIL_ENTRIES, *batch_keys))
                (replies,) = await snapshot.begin_scan().load(readers.HISTORY_TAILS, [read])
                new_tails = {}
                for index, reply in zip(indexes, replies):
                    if reply:
                        encoded_tails[index] = reply[1]
                        new_tails[history_keys[index]] = versions[index], reply[0], reply[1]
                cache.add_tails(org_cache, new_tails)
                indexes = indexes[len(replies) :]

    if missing_indexes:
        await gather_eagerly([read_batches() for _ in range(CONCURRENT_READS)])
        if any(
            commit.keys is None for commit in snapshot.at_commit.iter_until(org_cache.latest_commit)
        ):
            # An erase may have deleted one of the histories, so `snapshot` must be retried.
            snapshot.advance(org_cache.latest_commit)
    return encoded_tails


def decode_tail(encoded_tail: str, version: int) -> list[HistoryEntry]:
    """Return the entries of `encoded_tail` that precede the record's `version`, oldest first."""
    history = _decode_entries(encoded_tail)
    history.reverse()
    while history and history[-1].version >= version:
        history.pop()
    return history
