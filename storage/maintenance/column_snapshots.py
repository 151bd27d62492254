"""Builds and refreshes column snapshots, after bulk loads and in the background of each worker."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress
from math import inf
from time import monotonic

from salesgraph.errors import (
    IncompleteOrgError,
    NewerFormatError,
    UnavailableError,
    UnknownModelError,
    UnknownOrgError,
)
from salesgraph.storage.access.reps import load_full_access
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import MAX_MEMBERS_PER_READ, IndexRead
from salesgraph.storage.model import keys
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.columnar import load_array_libraries, snapshot_store
from salesgraph.storage.query.columnar.snapshot_store import (
    LeaseLostError,
    Manifest,
    SnapshotWriter,
)
from salesgraph.storage.redis.topology import Address
from salesgraph.storage.transactions.org_store import OrgStore
from salesgraph.storage.transactions.read_transaction import ReadTransaction
lazy from salesgraph.storage.query.columnar import hash_scans
lazy from salesgraph.storage.query.columnar.snapshot_encoding import encode_table
lazy from salesgraph.storage.query.columnar.table_collector import TableCollector
lazy from salesgraph.storage.query.columnar.table_loading import load_snapshot_table
lazy from salesgraph.storage.query.columnar.tables import Table, TableKey

logger = logging.getLogger("salesgraph.columns")

STARTUP_DELAY_SECONDS = 2.0
POLL_SECONDS = 60.0
LEASE_RENEWAL_SECONDS = 5.0
EVICTION_INTERVAL_SECONDS = 1.0
# A snapshot is refreshed once this many of its records have changed, or at this age after any
# commit. The first bounds a cold scan's patch, the second how long an old value remains.
REFRESH_CHANGE_COUNT = 1000
REFRESH_AGE_MICROSECONDS = 86_400 * 10**6

_SCAN_MODULES = (
    "salesgraph.storage.query.aggregation.groups",
    "salesgraph.storage.query.filters.column_evaluation",
    "salesgraph.storage.query.ordering.column_sort",
)


async def run_snapshot_builder(database: OrgStore) -> None:
    """Keep every org's snapshots current. A lease prevents two workers from building the same."""
    await asyncio.sleep(STARTUP_DELAY_SECONDS)
    while True:
        with suppress(UnavailableError):
            for slug in await database.list_slugs():
                await refresh_snapshots(database, slug)
        await asyncio.sleep(POLL_SECONDS)


async def preload_array_libraries(database: OrgStore) -> None:
    """Import the array libraries if any org is large enough to have snapshots.

    The import takes longer than most reports, so such a worker does it before its first request.
    """
    with suppress(UnavailableError):
        for slug in await database.list_slugs():
            org_cache = database.get_org_cache(slug)
            if await snapshot_store.has_snapshots(org_cache, database.model.listable_types):
                await load_array_libraries(*_SCAN_MODULES)
                return


class SnapshotEvictor:
    """Deletes the snapshots on a server that is at `maxmemory`, to make room for primary data."""

    def __init__(self, database: OrgStore) -> None:
        self._database = database
        self._lock = asyncio.Lock()
        self._evicted_at: dict[Address, float] = {}

    async def evict_snapshots(self, key: str) -> None:
        """Delete the snapshots of every org on the primary that owns `key`."""
        database = self._database
        get_primary = database.redis.topology.get_primary
        address = get_primary(key)
        async with self._lock:
            if monotonic() - self._evicted_at.get(address, -inf) < EVICTION_INTERVAL_SECONDS:
                return
            for slug in await database.list_slugs():
                org_cache = database.get_org_cache(slug)
                if get_primary(org_cache.head_key) == address:
                    await snapshot_store.delete_snapshots(org_cache, database.model.listable_types)
            self._evicted_at[address] = monotonic()


async def refresh_snapshots(database: OrgStore, slug: str) -> None:
    for record_type in database.model.listable_types:
        await refresh_snapshot(database, slug, record_type)


async def refresh_snapshot(
    database: OrgStore, slug: str, record_type: RecordType, collector: TableCollector | None = None
) -> None:
    """Build the snapshot if it is missing or outdated. A failure is logged and not raised.

    `collector` has the records that this process has just written.
    """
    try:
        if await _needs_build(await database.begin_read(slug), record_type):
            await build_snapshot(database, slug, record_type, collector)
    except LeaseLostError, UnknownOrgError, NewerFormatError, IncompleteOrgError, UnknownModelError:
        pass
    except Exception as error:
        logger.warning("Could not snapshot the %s of %s: %s", record_type.plural, slug, error)


async def _load_partitions(snapshot: ReadTransaction, record_type: RecordType) -> tuple[str, ...]:
    return (await load_full_access(snapshot, record_type)).get_partitions(record_type)


async def _find_changed_shares(
    snapshot: ReadTransaction, record_type: RecordType, commit_timestamp: int
) -> tuple[str, ...] | None:
    """Return the shares whose records changed after `commit_timestamp`, or None if too many did.

    A record that only enters a share is not listed in its owner's sync set.
    """
    if not record_type.is_shareable:
        return ()
    read = IndexRead("stamped", (keys.CHANGED,), (str(commit_timestamp),), MAX_MEMBERS_PER_READ)
    (items,) = await snapshot.begin_scan().load(readers.SYNC_ENTRIES, [read])
    sync_keys = items[1::3]
    if len(sync_keys) == MAX_MEMBERS_PER_READ:
        return None
    return tuple(
        partition
        for partition, type_key in map(keys.parse_sync_key, sync_keys)
        if type_key == record_type.key and keys.is_share_key(partition)
    )


def _is_aged(snapshot: ReadTransaction, manifest: Manifest) -> bool:
    age = snapshot.org_cache.latest_commit.timestamp - manifest.commit_timestamp
    return age > REFRESH_AGE_MICROSECONDS


async def _needs_build(snapshot: ReadTransaction, record_type: RecordType) -> bool:
    """Return whether the snapshot is missing or outdated. Delete it if few records remain."""
    partitions = await _load_partitions(snapshot, record_type)
    row_count = sum(await snapshot_store.count_rows(snapshot, record_type, partitions))
    if row_count < snapshot_store.MIN_SNAPSHOT_ROWS:
        if await snapshot_store.has_snapshots(snapshot.org_cache, [record_type]):
            await snapshot_store.delete_snapshots(snapshot.org_cache, [record_type])
        return False
    manifest = await snapshot_store.load_manifest(snapshot, record_type)
    if manifest and not await _is_outdated(snapshot, record_type, partitions, manifest):
        return False
    return await snapshot_store.has_free_memory(snapshot.org_cache)


async def _is_outdated(
    snapshot: ReadTransaction,
    record_type: RecordType,
    partitions: tuple[str, ...],
    manifest: Manifest,
) -> bool:
    shares = await _find_changed_shares(snapshot, record_type, manifest.commit_timestamp)
    if shares is None or _is_aged(snapshot, manifest):
        return True
    sync_keys = keys.get_sync_keys(partitions + shares, record_type)
    commit_timestamps = (str(manifest.commit_timestamp),) * len(sync_keys)
    read = IndexRead("stamped", sync_keys, commit_timestamps, REFRESH_CHANGE_COUNT)
    (items,) = await snapshot.begin_scan().load(readers.SYNC_ENTRIES, [read])
    return len(items[1::3]) == REFRESH_CHANGE_COUNT


async def build_snapshot(
    database: OrgStore, slug: str, record_type: RecordType, collector: TableCollector | None = None
) -> None:
    """Replace the snapshot of `record_type`, or raise `LeaseLostError`."""
    writer = SnapshotWriter(database.get_org_cache(slug), record_type)
    await writer.acquire_lease()
    try:
        await _run_with_lease(
            writer, _write_snapshot(database, slug, record_type, writer, collector)
        )
    finally:
        await writer.release_lease()


async def _run_with_lease(writer: SnapshotWriter, work: Awaitable[None]) -> None:
    """Await `work` while renewing the lease. Cancel it if the lease is lost."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=LEASE_RENEWAL_SECONDS))[0]:
            await writer.renew_lease()
        task.result()
    finally:
        task.cancel()


async def _write_snapshot(
    database: OrgStore,
    slug: str,
    record_type: RecordType,
    writer: SnapshotWriter,
    collector: TableCollector | None,
) -> None:
    await load_array_libraries()
    snapshot = await database.begin_read(slug)
    org_cache = snapshot.org_cache
    # Everything is read after this commit, so the snapshot has at least its changes.
    commit_timestamp, cache_epoch = org_cache.latest_commit.timestamp, org_cache.cache_epoch
    earlier_manifest = await snapshot_store.load_manifest(snapshot, record_type)
    omitted_sources = []
    if earlier_manifest and not _is_aged(snapshot, earlier_manifest):
        omitted_sources = earlier_manifest.omitted_sources
    table_key = TableKey(slug, record_type, await _load_partitions(snapshot, record_type))
    base_table = await _load_base_table(snapshot, table_key, earlier_manifest, collector)
    table = await encode_table(snapshot, record_type, base_table, omitted_sources)
    if org_cache.cache_epoch is not cache_epoch:
        # A failover may have lost writes that were read.
        return
    manifest = Manifest(
        commit_timestamp,
        org_cache.latest_commit.position,
        table.row_count,
        await writer.write_segment(table.ids),
        await writer.write_segment(table.seqs),
        [(source, await writer.write_segment(data)) for source, data in table.columns.items()],
        table.omitted_sources,
    )
    await writer.publish_manifest(manifest)


async def _load_base_table(
    snapshot: ReadTransaction,
    table_key: TableKey,
    manifest: Manifest | None,
    collector: TableCollector | None,
) -> Table:
    """Return all rows, with the columns that the earlier snapshot or `collector` provides."""
    record_type = table_key.record_type
    commit_timestamp = manifest.commit_timestamp if manifest else 0
    shares = await _find_changed_shares(snapshot, record_type, commit_timestamp)
    table = None
    if manifest and shares is not None:
        sources = [source for source, _ in manifest.columns]
        table = await load_snapshot_table(
            snapshot, table_key.add_partitions(shares), manifest, sources
        )
    elif collector and shares is not None:
        table = await collector.build_table(snapshot, table_key, shares)
    if table is None:
        lengths = await snapshot_store.count_rows(snapshot, record_type, table_key.partitions)
        table = await hash_scans.read_rows(snapshot, table_key, lengths)
    return table
