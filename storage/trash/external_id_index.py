"""Adds the records that release 0.2.0 put in the trash to the index by `externalId`.

It runs once for each org, before its first erase. Each later delete maintains the index itself.
"""

from functools import partial

from salesgraph.limits import RequestUsage
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.org_cache import OrgCache
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.history import trashed_records
from salesgraph.storage.model import keys
from salesgraph.storage.transactions.batching import BatchSizer
from salesgraph.storage.transactions.catalog import load_catalog
from salesgraph.storage.transactions.commit import Committer
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import listing, store

RECORDS_PER_COMMIT = 500


async def ensure_trash_index(committer: Committer, org_cache: OrgCache) -> None:
    """Index the org's trashed records by `externalId`, unless that is already complete."""
    snapshot = ReadTransaction(org_cache, RequestUsage(None))
    (marker,) = await snapshot.load(readers.FIELDS, [keys.TRASH_INDEXED])
    if marker:
        return
    await org_cache.catch_up()
    snapshot = ReadTransaction(org_cache, RequestUsage(None))
    # Otherwise the trashed records of a type that is not in this model would be skipped.
    (await load_catalog(snapshot)).require_compatible_model()
    # An expired record with `supports_as_of` is only in the list of its type.
    type_keys = [
        keys.get_deletions_key(record_type)
        for record_type in snapshot.model.listable_types
        if record_type.supports_as_of
    ]

    async def commit_batch(
        key: str, start: str, batch_size: int, usage: RequestUsage
    ) -> str | None:
        return await committer.write_as_operator(
            ReadTransaction(org_cache, usage), partial(_index_batch, key, start, batch_size)
        )

    sizer = BatchSizer(RECORDS_PER_COMMIT)
    for key in keys.TRASH, *type_keys:
        start: str | None = "-"
        while start:
            start = await sizer.run_batch(partial(commit_batch, key, start))
    snapshot = ReadTransaction(org_cache, RequestUsage(None))
    await committer.write_as_operator(snapshot, _mark_complete)


async def _index_batch(
    key: str, start: str, batch_size: int, transaction: WriteTransaction
) -> str | None:
    """Index the next deletions in the list `key`. Return the next `start`, or None at its end."""
    # Concurrent deletes index themselves, so the commit does not depend on the list.
    index_read = IndexRead("entries", (key,), (start, "+"), batch_size)
    list_snapshot = ReadTransaction(transaction.snapshot.org_cache, transaction.snapshot.usage)
    (members,) = await list_snapshot.load(readers.ENTRIES, [index_read])
    roots = await trashed_records.load_trashed(
        transaction.snapshot, [trashed_records.parse_root_key(member) for member in members]
    )
    next_start = None
    record_count = 0
    for member, root in zip(members, roots):
        next_start = "(" + member
        if root is None:
            continue
        records = [root]
        if root.record_count > 1:
            records += await listing.load_descendants(
                transaction.snapshot, [root.record_key], root.root_member
            )
        for trashed in records:
            store.index_external_id(transaction, trashed)
        record_count += len(records)
        if record_count >= batch_size:
            break
    return next_start


async def _mark_complete(transaction: WriteTransaction) -> None:
    transaction.commands.add("HSET", keys.TRASH_INDEXED, "at", str(transaction.timestamp_us))
