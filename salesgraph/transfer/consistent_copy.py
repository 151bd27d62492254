"""Copies a live org's records to an `OrgCopy` as of one commit, without blocking its writers.

First, every hash of every record is copied while writes continue. Then the keys listed in the
commit log are copied again, until one atomic read returns all outstanding keys.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable
from functools import partial
from typing import Any, Protocol

from salesgraph.concurrency import gather_eagerly
from salesgraph.errors import UnavailableError
from salesgraph.limits import RequestUsage
from salesgraph.storage.access.reps import load_all_rep_ids
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.org_cache import Commit
from salesgraph.storage.database import Database
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import ORG
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import alias_lookups, loading
from salesgraph.storage.transactions.batching import BatchSizer
from salesgraph.storage.transactions.catalog import load_catalog
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.transfer.batches import split_into_batches
from salesgraph.transfer.org_copy import OrgCopy

KEYS_PER_READ = 2000
HASHES_PER_YIELD = 100
MAX_CATCH_UP_ROUNDS = 200

# (key, JSON-encoded hash) pairs.
type EncodedHashes = list[tuple[str, bytes]]


class HashStore(Protocol):
    """The destination of a copy."""

    def store_hashes(self, hashes: Iterable[tuple[str, bytes]]) -> list[str]:
        """Store (key, JSON) pairs, and return the linked keys that are not yet in the copy."""


class InterruptedCopyError(UnavailableError):
    """A concurrent write invalidated the copy. Another attempt may succeed."""


async def copy_org(
    org_copy: OrgCopy,
    database: Database,
    slug: str,
    record_types: Collection[RecordType],
    advance_progress: Callable[[int], None],
) -> Commit:
    """Copy all records of `record_types`, and return the commit at which the copy is consistent."""
    snapshot = await database.begin_read(slug)
    start_commit = snapshot.at_commit
    (await load_catalog(snapshot)).require_compatible_model()
    await _copy_all_records(snapshot, org_copy, record_types, advance_progress)
    await _copy_aliases(snapshot, org_copy, record_types)
    types_by_key = {record_type.key: record_type for record_type in record_types}

    def is_record_hash(key: str) -> bool:
        kind = keys.classify_key(key, types_by_key).kind
        return kind in (keys.KeyKind.RECORD, keys.KeyKind.NESTED, keys.KeyKind.ALIAS)

    final_commit = await catch_up(snapshot, org_copy, is_record_hash, start_commit)
    # Another process may have stored a new type or field in the meantime.
    (await load_catalog(await database.begin_read(slug))).require_compatible_model()
    return final_commit


async def _copy_all_records(
    snapshot: ReadTransaction,
    org_copy: OrgCopy,
    record_types: Collection[RecordType],
    advance_progress: Callable[[int], None],
) -> None:
    """Copy each record once. Redis reads a batch while Python stores the previous one."""
    batches = _iter_hash_batches(snapshot, record_types)

    async def read_next_batch() -> EncodedHashes:
        return await anext(batches, [])

    hashes = await read_next_batch()
    while hashes:
        advance_progress(len(hashes))
        coroutines: list[Coroutine[Any, Any, Any]] = [
            read_next_batch(),
            _store_hashes(snapshot, org_copy, hashes),
        ]
        hashes, _ = await gather_eagerly(coroutines)


async def _copy_aliases(
    snapshot: ReadTransaction, org_copy: OrgCopy, record_types: Collection[RecordType]
) -> None:
    list_keys = [
        keys.get_alias_list_key(record_type)
        for record_type in record_types
        if await alias_lookups.has_aliases(snapshot, record_type)
    ]
    for ids in await loading.load_list_ids(snapshot.begin_scan(), list_keys):
        await _copy_hashes(snapshot, org_copy, [keys.get_alias_key(source_id) for source_id in ids])


async def _iter_hash_batches(
    snapshot: ReadTransaction, record_types: Collection[RecordType]
) -> AsyncIterator[EncodedHashes]:
    sizer = BatchSizer(KEYS_PER_READ)
    rep_ids = await load_all_rep_ids(snapshot)
    for record_type in record_types:
        partitions = [ORG]
        if record_type.is_private:
            partitions = rep_ids
        for partition in partitions:
            list_key = keys.get_partition_list_key(partition, record_type)
            (ids,) = await loading.load_list_ids(snapshot.begin_scan(), [list_key])
            async for hashes in sizer.process_items(ids, partial(_read_hashes, snapshot)):
                yield hashes


async def _copy_hashes(
    snapshot: ReadTransaction, org_copy: HashStore, hash_keys: list[str]
) -> None:
    """Copy the current values of `hash_keys`."""
    sizer = BatchSizer(KEYS_PER_READ)
    async for hashes in sizer.process_items(hash_keys, partial(_read_hashes, snapshot)):
        await _store_hashes(snapshot, org_copy, hashes)


async def _read_hashes(
    snapshot: ReadTransaction, hash_keys: list[str], usage: RequestUsage
) -> EncodedHashes:
    # A read transaction retains everything that it reads, so use a new one for each read.
    batch_snapshot = ReadTransaction(snapshot.org_cache, usage)
    encoded_hashes = await batch_snapshot.load(readers.ANY, hash_keys)
    return list(zip(hash_keys, encoded_hashes))


async def _store_hashes(
    snapshot: ReadTransaction, org_copy: HashStore, hashes: EncodedHashes
) -> None:
    """Store `hashes`, then copy the nested hashes that they link to and `org_copy` lacks."""
    linked_keys = []
    for batch in split_into_batches(hashes, HASHES_PER_YIELD):
        # A concurrent read needs several event loop iterations before it is sent to Redis.
        await asyncio.sleep(0)
        linked_keys += org_copy.store_hashes(batch)
    await _copy_hashes(snapshot, org_copy, linked_keys)


async def catch_up(
    snapshot: ReadTransaction,
    org_copy: HashStore,
    is_copied: Callable[[str], bool],
    copied_until: Commit,
) -> Commit:
    """Recopy the keys written after `copied_until` until the copy is consistent at one commit.

    Return that commit.
    """
    org_cache = snapshot.org_cache
    for _ in range(MAX_CATCH_UP_ROUNDS):
        await org_cache.catch_up()
        newest_commit = org_cache.latest_commit
        outstanding_keys = collect_written_keys(is_copied, copied_until, newest_commit)
        if len(outstanding_keys) > KEYS_PER_READ:
            await _copy_hashes(snapshot, org_copy, list(outstanding_keys))
            copied_until = newest_commit
            continue

        # This atomic read also returns the keys written since `newest_commit`, if they are few.
        final_snapshot = ReadTransaction(org_cache, snapshot.usage)
        await final_snapshot.fetch_with_written_keys([(readers.ANY, list(outstanding_keys))])
        final_commit = final_snapshot.at_commit
        outstanding_keys = collect_written_keys(is_copied, copied_until, final_commit)
        fetched_hashes = final_snapshot.read_set.by_key
        linked_keys = org_copy.store_hashes(
            (key, fetched_hashes[key]) for key in outstanding_keys if key in fetched_hashes
        )
        if outstanding_keys <= fetched_hashes.keys():
            if not linked_keys:
                return final_commit
            copied_until = final_commit
        await _copy_hashes(snapshot, org_copy, linked_keys)
    raise UnavailableError(
        f"Found no consistent snapshot in {MAX_CATCH_UP_ROUNDS} attempts "
        "because of concurrent writes. Retry when the write rate is lower."
    )


def collect_written_keys(
    is_copied: Callable[[str], bool], after: Commit, until: Commit
) -> set[str]:
    """Return the keys that match `is_copied` and that the commits in (`after`, `until`] wrote."""
    written_keys: set[str] = set()
    for commit in after.iter_until(until):
        if commit.keys is None:
            raise InterruptedCopyError(
                "The commit log has a gap, as after a failover or an erasure."
                " Run the command again."
            )
        written_keys.update(commit.keys)
    return set(filter(is_copied, written_keys))
