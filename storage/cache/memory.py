"""In-memory caches of decoded values, and the memory limit that all of a worker's orgs share."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from salesgraph.storage.cache.readers import IndexRead, Key

# The memory of a decoded value: a fixed overhead, plus a multiple of its JSON length.
# Both were measured on sales records.
_BYTES_PER_VALUE = 240
_BYTES_PER_JSON_BYTE = 3
_TABLE_MEMORY_RATIO = 0.75
_RESPONSE_MEMORY_RATIO = 0.2
# The overhead of a table in addition to its arrays, and of a response in addition to its strings.
_BYTES_PER_TABLE = 4000
_BYTES_PER_RESPONSE = 600


class ValueCache:
    """Decoded values, each of which is invalidated by a write to a Redis key that it depends on."""

    __slots__ = ("_index_reads", "by_key")

    def __init__(self) -> None:
        self.by_key: dict[Key, Any] = {}
        # For each Redis key, the index reads that depend on it.
        self._index_reads: dict[str, set[IndexRead]] = {}

    def add(self, keys: Sequence[Key], values: Iterable[Any]) -> None:
        """Store `values`. `keys` must be either all Redis keys or all index reads."""
        self.by_key.update(zip(keys, values))
        if keys and type(keys[0]) is IndexRead:
            for read in keys:
                assert isinstance(read, IndexRead)
                for key in read.keys:
                    self._index_reads.setdefault(key, set()).add(read)

    def get_source_keys(self) -> list[str]:
        """Return the Redis keys that the values depend on."""
        return [key for key in self.by_key if isinstance(key, str)] + list(self._index_reads)

    def invalidate_keys(self, keys: Sequence[str]) -> list[Key]:
        """Remove the values that depend on the Redis `keys`, and return their cache keys."""
        # A large commit writes few cached keys, and `&` runs no Python code.
        invalidated_keys = list(self.by_key.keys() & keys)
        for key in self._index_reads.keys() & keys:
            invalidated_keys += self._index_reads[key]
        self.remove(invalidated_keys)
        return invalidated_keys

    def remove(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if key not in self.by_key:
                continue
            del self.by_key[key]
            if isinstance(key, IndexRead):
                for source_key in set(key.keys):
                    self._index_reads[source_key].remove(key)
                    if not self._index_reads[source_key]:
                        del self._index_reads[source_key]

    def clear(self) -> None:
        self.by_key.clear()
        self._index_reads.clear()


class SizedLruCache:
    """An LRU cache of large items that may use up to `ratio` of the memory limit."""

    def __init__(self, cache_memory: CacheMemoryLimit, ratio: float, bytes_per_item: int) -> None:
        self.capacity_bytes = int(cache_memory.capacity_bytes * ratio)
        self._cache_memory = cache_memory
        self._bytes_per_item = bytes_per_item
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._used_bytes = 0

    def get(self, key: Hashable) -> Any:
        entry = self._items.get(key)
        if entry is None:
            return None
        self._items.move_to_end(key)
        return entry[0]

    def put(self, key: Hashable, item: object, size_bytes: int) -> None:
        self.discard(key)
        cost_bytes = size_bytes + self._bytes_per_item
        if cost_bytes > self.capacity_bytes:
            return
        self._items[key] = item, cost_bytes
        self._used_bytes += cost_bytes
        self._cache_memory.used_bytes += cost_bytes
        while self._used_bytes > self.capacity_bytes:
            self.discard(next(iter(self._items)))
        self._cache_memory.evict_fetches()

    def discard(self, key: Hashable) -> None:
        _, cost_bytes = self._items.pop(key, (None, 0))
        self._used_bytes -= cost_bytes
        self._cache_memory.used_bytes -= cost_bytes


class CacheMemoryLimit:
    """Limits a worker's caches to `capacity_bytes` by evicting entire fetches, oldest first.

    With FIFO eviction, a cache hit needs no bookkeeping. The cost is that a hot key is refetched
    each time the whole cache has been replaced. Tables and responses can also evict fetches.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._fetches: deque[tuple[ValueCache, Sequence[Key], int]] = deque()
        self.tables = SizedLruCache(self, _TABLE_MEMORY_RATIO, _BYTES_PER_TABLE)
        self.responses = SizedLruCache(self, _RESPONSE_MEMORY_RATIO, _BYTES_PER_RESPONSE)

    def cache_values(
        self, cache: ValueCache, keys: Sequence[Key], values: Sequence[Any], json_bytes: int
    ) -> None:
        """Add `values` to `cache`, and evict older fetches as needed."""
        cost_bytes = _estimate_memory(keys, json_bytes)
        if cost_bytes > self.capacity_bytes:
            return
        cache.add(keys, values)
        self._fetches.append((cache, keys, cost_bytes))
        self.used_bytes += cost_bytes
        self.evict_fetches()

    def evict_fetches(self) -> None:
        """Evict the oldest fetches until `used_bytes` is within `capacity_bytes`."""
        while self.used_bytes > self.capacity_bytes:
            old_cache, old_keys, old_cost = self._fetches.popleft()
            old_cache.remove(old_keys)
            self.used_bytes -= old_cost


def _estimate_memory(keys: Sequence[Key], json_bytes: int) -> int:
    value_count = 1 + len(keys)
    if keys and isinstance(keys[0], IndexRead):
        # An index read also stores its arguments, and is registered under each of its Redis keys.
        for read in keys:
            assert isinstance(read, IndexRead)
            value_count += 2 * len(read.keys)
            json_bytes += sum(len(str(argument)) for argument in read.arguments)
    return value_count * _BYTES_PER_VALUE + json_bytes * _BYTES_PER_JSON_BYTE
