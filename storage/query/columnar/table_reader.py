"""Reads a table through the worker's cache, and makes it consistent with a snapshot.

A table is read in slices during concurrent writes, so by itself it is consistent with no commit.
It stores the commit timestamp at which the read began, and the sync sets list the records that have
changed since then. One read in the snapshot loads the current values of those records. Patched with
them, the table is consistent with the snapshot's commit, and a later write to any of its records
invalidates the snapshot through the read set, as for any other read.

The patched table replaces the old one in the worker's cache, so a write costs the next scan only
one patch.
"""

import asyncio
import weakref
from collections.abc import Collection
from time import monotonic

from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import ChangedRecord, ColumnSource, IndexRead
from salesgraph.storage.query.columnar.table_loading import add_columns, load_table
from salesgraph.storage.query.columnar.tables import (
    Table,
    TableKey,
    apply_change_backlog,
    apply_changes,
    build_changes_read,
)
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# A snapshot reads fewer changes than this in one read. A larger backlog is first applied outside
# the snapshot.
MAX_CHANGES_PER_READ = 200
# During an import, that many records change between any two reads. A reader that has to catch up
# repeatedly therefore doubles its limit each time, up to this multiple.
MAX_CHANGES_MULTIPLIER = 16
# A patch reads every column of each changed record, so the number of cached columns is limited.
MAX_CACHED_COLUMNS = 32
# Deletions expire from sync sets after some weeks, so a table unpatched for this long is evicted.
MAX_TABLE_IDLE_SECONDS = 86_400


class TableReader:
    """Reads one table for one `ReadTransaction`, across its retries.

    It retains the base table that it started with. Row indexes are therefore stable while the
    snapshot is valid, and a retry requests the same patch that the snapshot's refresh has fetched.
    """

    def __init__(self, table_key: TableKey) -> None:
        self.table_key = table_key
        self._base_table: Table | None = None
        # Keeps the last patched table alive for the request's other fields, even without a cache.
        self._patched_table: Table | None = None
        self._last_read: IndexRead | None = None
        self._max_changes = MAX_CHANGES_PER_READ
        self._catch_up_count = 0
        self._read_lock = asyncio.Lock()

    async def read_table(
        self, snapshot: ReadTransaction, sources: Collection[ColumnSource]
    ) -> Table:
        """Return the table at the commit of `snapshot`, with at least the columns of `sources`."""
        async with self._read_lock:
            while True:
                table = await self._load_base_table(snapshot, sources)
                # Another request may add a column meanwhile, which this patch would not cover.
                covered_sources = list(table.columns)
                changes = await self._load_changes(snapshot, table, covered_sources)
                if table.cache_epoch is not snapshot.org_cache.cache_epoch:
                    self._base_table = None
                    # A snapshot pinned before the gap would patch lost writes into the new table.
                    snapshot.advance(snapshot.org_cache.latest_commit)
                elif len(changes) == self._max_changes:
                    self._base_table = await self._catch_up_base_table(snapshot, table)
                    multiplier = min(2**self._catch_up_count, MAX_CHANGES_MULTIPLIER)
                    self._max_changes = MAX_CHANGES_PER_READ * multiplier
                    self._catch_up_count += 1
                else:
                    break
            # Pin the snapshot, or any later write to these records would restart the scan.
            snapshot.pin_snapshot()
            self._patched_table = await self._get_patched_table(
                snapshot, table, covered_sources, changes
            )
            self._cache_table(snapshot, self._patched_table, replacing=table)
            return self._patched_table.select_columns(covered_sources)

    def update_cached_size(self, snapshot: ReadTransaction) -> None:
        """Update the table's size in the cache to include its columns' derived arrays."""
        cached_table = self._get_cached_table(snapshot)
        if cached_table is not None:
            self._cache_table(snapshot, cached_table, replacing=cached_table)

    async def _load_base_table(
        self, snapshot: ReadTransaction, sources: Collection[ColumnSource]
    ) -> Table:
        """Return the unpatched table, reading any uncached rows and columns from Redis."""
        table = self._get_base_table(snapshot)
        if table is None or any(source not in table.columns for source in sources):
            # The lock prevents concurrent requests from reading the same data.
            async with snapshot.org_cache.table_locks.setdefault(self.table_key, asyncio.Lock()):
                table = self._get_base_table(snapshot)
                if table is None:
                    table = await load_table(snapshot, self.table_key, sources)
                else:
                    await add_columns(snapshot, self.table_key, table, sources)
                self._cache_table(snapshot, table, replacing=table)
        for source in sources:
            table.columns[source] = table.columns.pop(source)
        self._base_table = table
        return table

    def _get_base_table(self, snapshot: ReadTransaction) -> Table | None:
        return self._base_table or self._get_cached_table(snapshot)

    def _get_cached_table(self, snapshot: ReadTransaction) -> Table | None:
        table: Table | None = snapshot.org_cache.cache_memory.tables.get(self.table_key)
        if table is None:
            return None
        is_expired = monotonic() - table.patched_at > MAX_TABLE_IDLE_SECONDS
        if is_expired or table.cache_epoch is not snapshot.org_cache.cache_epoch:
            snapshot.org_cache.cache_memory.tables.discard(self.table_key)
            return None
        return table

    def _cache_table(self, snapshot: ReadTransaction, table: Table, replacing: Table) -> None:
        """Cache `table`, unless another request has cached one with all of its columns."""
        if table.cache_epoch is not snapshot.org_cache.cache_epoch:
            return
        cached_table = self._get_cached_table(snapshot)
        is_other_table = cached_table is not table and cached_table is not replacing
        if (
            cached_table is not None
            and is_other_table
            and table.columns.keys() <= cached_table.columns.keys()
        ):
            return
        table_cache = snapshot.org_cache.cache_memory.tables
        retained_sources = []
        size_bytes = table.size_bytes
        excess_count = len(table.columns) - MAX_CACHED_COLUMNS
        for index, (source, column) in enumerate(table.columns.items()):
            if (
                index < excess_count
                or column.needs_compaction
                or size_bytes > table_cache.capacity_bytes
            ):
                size_bytes -= column.size_bytes
            else:
                retained_sources.append(source)
        if len(retained_sources) < len(table.columns):
            table = table.select_columns(retained_sources)
        table_cache.put(self.table_key, table, size_bytes)

    async def _load_changes(
        self, snapshot: ReadTransaction, table: Table, sources: list[ColumnSource]
    ) -> list[ChangedRecord]:
        read = build_changes_read(
            self.table_key, table.commit_timestamps, sources, self._max_changes
        )
        changes: list[ChangedRecord] = (await snapshot.load(readers.CHANGED, [read]))[0]
        # The new read depends on the same keys, so the previous one is redundant in the read set.
        if self._last_read and self._last_read != read:
            snapshot.read_set.discard_key(self._last_read)
        self._last_read = read
        return changes

    async def _catch_up_base_table(self, snapshot: ReadTransaction, table: Table) -> Table | None:
        """Apply a backlog of changes outside `snapshot`. Return None if reloading is faster."""
        patched_table = await apply_change_backlog(snapshot, self.table_key, table)
        if patched_table is None:
            snapshot.org_cache.cache_memory.tables.discard(self.table_key)
        else:
            self._cache_table(snapshot, patched_table, replacing=table)
        return patched_table

    async def _get_patched_table(
        self,
        snapshot: ReadTransaction,
        table: Table,
        sources: list[ColumnSource],
        changes: list[ChangedRecord],
    ) -> Table:
        """Return `table` with `changes` applied, reusing its last patch if that was the same."""
        if not changes:
            table.patched_at = monotonic()
            return table
        async with snapshot.org_cache.table_locks.setdefault(table, asyncio.Lock()):
            patched_table = None
            if table.last_patch and table.last_patch[0] == changes:
                patched_table = table.last_patch[1]()
            if patched_table is None:
                patched_table = await apply_changes(
                    snapshot.usage, self.table_key, table.select_columns(sources), changes
                )
                table.last_patch = changes, weakref.ref(patched_table)
            return patched_table
