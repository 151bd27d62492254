"""Builds an org's missing indexes and deletes its stale ones, while the org is in use.

Every change is an ordinary commit that reads the catalog. So a build resumes after a crash, and is
correct even if two processes run it concurrently.
"""

import asyncio
import logging
import secrets
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic

from salesgraph.errors import (
    IncompleteOrgError,
    NewerFormatError,
    UnavailableError,
    UnknownModelError,
    UnknownOrgError,
)
from salesgraph.limits import RequestUsage
from salesgraph.storage.access.reps import load_all_rep_ids
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.maintenance.stage_time_backfill import backfill_stage_times
from salesgraph.storage.model import indexes, keys
from salesgraph.storage.model.records import ORG
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.redis.server import build_allow_oom_command
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.batching import BatchSizer
from salesgraph.storage.transactions.catalog import (
    Catalog,
    IndexState,
    build_cleared_changes,
    build_stale_changes,
    build_state_changes,
    load_catalog,
)
from salesgraph.storage.transactions.org_store import OrgStore
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction

logger = logging.getLogger("salesgraph.indexes")

RECORDS_PER_COMMIT = 500
# Another process replaces a crashed builder after this long.
LEASE_SECONDS = 3
POLL_SECONDS = 0.2
RETRY_SECONDS = 5


async def run_index_builder(database: OrgStore) -> None:
    """Check every org at startup, then each org in which a request finds an unbuilt index."""
    pending_slugs: set[str] = set()
    with suppress(UnavailableError):
        pending_slugs.update(await database.list_slugs())
    while True:
        delay_seconds = POLL_SECONDS
        for slug in sorted(pending_slugs):
            try:
                if await _try_build_indexes(database, slug):
                    await backfill_stage_times(database, slug)
                    pending_slugs.remove(slug)
            except UnknownOrgError, NewerFormatError, IncompleteOrgError:
                pending_slugs.remove(slug)
            except UnknownModelError as error:
                pending_slugs.remove(slug)
                logger.warning("The org %s is unavailable: %s", slug, error)
            except Exception as error:
                delay_seconds = RETRY_SECONDS
                logger.warning("Could not build the indexes of %s: %s", slug, error)
        await asyncio.sleep(delay_seconds)
        pending_slugs.update(database.pop_orgs_needing_maintenance())


async def build_indexes(database: OrgStore, slug: str) -> None:
    """Return once the org has every index of the model, whichever process builds them."""
    while not await _try_build_indexes(database, slug):
        await asyncio.sleep(POLL_SECONDS)


async def _try_build_indexes(database: OrgStore, slug: str) -> bool:
    """Build the org's indexes. Return False if another process holds the lease."""
    builder = IndexBuilder(database, slug)
    if not (await builder.load_current_catalog()).needs_maintenance:
        return True
    if not await builder.acquire_lease():
        return False
    logger.info("Building the indexes of %s.", slug)
    while await builder.run_step():
        if not await builder.acquire_lease():
            return False
    await builder.release_lease()
    logger.info("The indexes of %s are built.", slug)
    return True


class IndexBuilder:
    """Builds the indexes of one org in steps, under a lease."""

    def __init__(self, database: OrgStore, slug: str) -> None:
        self._database = database
        self._slug = slug
        self._lease_key = database.get_org_cache(slug).prefix + keys.BUILDER
        self._builder_id = secrets.token_hex(8)
        self._lease_renewed_at = -inf
        self._sizer = BatchSizer(RECORDS_PER_COMMIT)

    async def load_current_catalog(self) -> Catalog:
        return await load_catalog(await self._database.begin_read(self._slug))

    async def acquire_lease(self) -> bool:
        """Acquire or renew the lease. It prevents duplicate work; correctness does not need it."""
        if monotonic() - self._lease_renewed_at < LEASE_SECONDS / 3:
            return True
        key = self._lease_key
        call_redis = self._database.redis.call
        ttl_ms = str(LEASE_SECONDS * 1000)
        command = build_allow_oom_command("SET", key, self._builder_id, "NX", "GET", "PX", ttl_ms)
        (lease_holder,) = await call_redis(key, command)
        if lease_holder not in (None, self._builder_id.encode()):
            return False
        await call_redis(key, build_allow_oom_command("PEXPIRE", key, ttl_ms))
        self._lease_renewed_at = monotonic()
        return True

    async def release_lease(self) -> None:
        await self._database.redis.call(self._lease_key, ("DEL", self._lease_key))

    async def run_step(self) -> bool:
        """Run the next step of the build. Return False if no work remains."""
        catalog = await self.load_current_catalog()
        if not catalog.needs_maintenance:
            return False
        if catalog.stale_index_names:
            await self._delete_stale_indexes(catalog)
        elif catalog.outdated_index_names or catalog.missing_indexes:
            await self._database.write(self._slug, _start_build)
        else:
            await self._sizer.run_batch(self._index_batch)
        return True

    async def _index_batch(self, batch_size: int, usage: RequestUsage) -> None:
        # Each record is read only once, so a scan snapshot keeps it out of the cache.
        snapshot = ReadTransaction(self._database.get_org_cache(self._slug), usage).begin_scan()
        await self._database.committer.write_as_operator(
            snapshot, partial(_index_next_records, batch_size)
        )

    async def _delete_stale_indexes(self, catalog: Catalog) -> None:
        database = self._database
        async for scanned_keys in database.scan_keys(self._slug):
            index_names_by_key = {}
            for key in scanned_keys:
                kind, index_name = keys.classify_key(key, database.model.types)
                if kind is keys.KeyKind.INDEX and index_name in catalog.stale_index_names:
                    index_names_by_key[key] = index_name
            if index_names_by_key:
                await database.write(
                    self._slug, partial(_delete_stale_keys, catalog, index_names_by_key)
                )
            await self.acquire_lease()
        await database.write(self._slug, partial(_mark_cleared, catalog))


def _find_still_stale(earlier_catalog: Catalog, catalog: Catalog) -> set[str]:
    """Return the stale indexes of `earlier_catalog` whose entries are the same in `catalog`."""
    return {
        name
        for name in earlier_catalog.stale_index_names
        if catalog.get_index_entry(name) == earlier_catalog.get_index_entry(name)
    }


async def _delete_stale_keys(
    earlier_catalog: Catalog, index_names_by_key: dict[str, str], transaction: WriteTransaction
) -> None:
    stale_names = _find_still_stale(earlier_catalog, await load_catalog(transaction.snapshot))
    for key, index_name in index_names_by_key.items():
        if index_name in stale_names:
            transaction.commands.add("UNLINK", key)


async def _mark_cleared(earlier_catalog: Catalog, transaction: WriteTransaction) -> None:
    catalog = await load_catalog(transaction.snapshot)
    transaction.apply_catalog_changes(
        catalog, build_cleared_changes(_find_still_stale(earlier_catalog, catalog))
    )


async def _start_build(transaction: WriteTransaction) -> None:
    """Mark the missing indexes as building, so that every later write maintains them.

    The build of each affected record type restarts at its first record.
    """
    catalog = await load_catalog(transaction.snapshot)
    transaction.apply_catalog_changes(catalog, build_stale_changes(catalog.outdated_index_names))
    transaction.apply_catalog_changes(
        catalog, build_state_changes(IndexState.BUILDING, catalog.missing_indexes)
    )
    for record_type in {index.record_type for index in catalog.missing_indexes}:
        transaction.commands.add("HDEL", keys.BUILD_PROGRESS, record_type.key)


async def _index_next_records(batch_size: int, transaction: WriteTransaction) -> None:
    """Index the next batch of the first type with unbuilt indexes, or mark those as complete."""
    snapshot = transaction.snapshot
    catalog = await load_catalog(snapshot)
    if not catalog.building_indexes:
        return
    record_type = catalog.building_indexes[0].record_type
    building_indexes = [
        index for index in catalog.building_indexes if index.record_type is record_type
    ]
    (progress,) = await snapshot.load(readers.FIELDS, [keys.BUILD_PROGRESS])
    checkpoint = (progress or {}).get(record_type.key, "")
    partition, members = await _load_next_batch(
        snapshot.begin_scan(), record_type, checkpoint, batch_size
    )
    if not members:
        transaction.apply_catalog_changes(
            catalog, build_state_changes(IndexState.COMPLETE, building_indexes)
        )
        transaction.commands.add("HDEL", keys.BUILD_PROGRESS, record_type.key)
        return
    record_ids = [member[keys.MEMBER_ID_OFFSET :] for member in members]
    for record in await loading.load_documents(snapshot, record_type, record_ids):
        if record:
            transaction.new.entries += indexes.build_entries(
                record_type, record, building_indexes, include_lists=False
            )
    transaction.commands.add(
        "HSET", keys.BUILD_PROGRESS, record_type.key, f"{partition} {members[-1]}"
    )


async def _load_next_batch(
    snapshot: ReadTransaction, record_type: RecordType, checkpoint: str, batch_size: int
) -> tuple[str, list[str]]:
    """Return the next partition with records after `checkpoint`, and a batch of its list members.

    The commit does not depend on these lists. A record that is created in or moved to a partition
    later is indexed by that write.
    """
    last_partition, _, last_member = checkpoint.partition(" ")
    partitions = [ORG]
    if record_type.is_private:
        partitions = await load_all_rep_ids(snapshot)
    for partition in sorted(partitions):
        if partition < last_partition:
            continue
        start = f"({last_member}" if partition == last_partition else "-"
        key = keys.get_partition_list_key(partition, record_type)
        index_read = IndexRead("entries", (key,), (start, "+"), batch_size)
        (members,) = await snapshot.load(readers.ENTRIES, [index_read])
        if members:
            return partition, members
    return "", []
