"""Purges expired deletions from each org's trash, and recovers its abandoned link jobs.

Every worker runs this task, so no cron job is needed.
"""

import asyncio
import logging
from functools import partial

from salesgraph.errors import ApiError, IncompleteOrgError
from salesgraph.limits import RequestUsage
from salesgraph.storage.history import trashed_records
from salesgraph.storage.model import keys
from salesgraph.storage.model.access_policy import OPERATOR
from salesgraph.storage.records import aliases
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.batching import BatchSizer
from salesgraph.storage.transactions.org_store import OrgStore
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import erasure_digests, link_jobs, listing, store

logger = logging.getLogger("salesgraph.trash")

EXPIRY_INTERVAL_SECONDS = 600
RECORDS_PER_COMMIT = 200


async def run_trash_expiry(database: OrgStore) -> None:
    """Purge every org's expired trash each `EXPIRY_INTERVAL_SECONDS`, until cancelled."""
    while True:
        try:
            slugs = await database.list_slugs()
        except ApiError:
            slugs = []
        for slug in slugs:
            await _expire_org_trash(database, slug)
        await asyncio.sleep(EXPIRY_INTERVAL_SECONDS)


async def _expire_org_trash(database: OrgStore, slug: str) -> None:
    async def purge_batch(batch_size: int, usage: RequestUsage) -> bool:
        return await database.write(
            slug, partial(purge_expired_batch, max_records=batch_size), usage
        )

    try:
        origin = WriteTransaction(await database.begin_read(slug), OPERATOR)
        await link_jobs.recover_jobs(database.committer, origin)
        sizer = BatchSizer(RECORDS_PER_COMMIT)
        while await sizer.run_batch(purge_batch):
            pass
    except IncompleteOrgError:
        return
    except Exception as error:
        logger.warning("Could not purge the expired trash of %s: %s", slug, error)


async def purge_expired_batch(transaction: WriteTransaction, max_records: int) -> bool:
    """Purge the oldest expired deletions, about `max_records` records. Return False if none."""
    members = await loading.load_member_range(
        transaction.snapshot, keys.TRASH, high=_get_expiry_bound(transaction), limit=max_records
    )
    purged_count = 0
    purged_records = []
    records_deleted_by_people = []
    for member in members[:max_records]:
        root_key = trashed_records.parse_root_key(member)
        (root,) = await trashed_records.load_trashed(transaction.snapshot, [root_key])
        transaction.commands.add("ZREM", keys.TRASH, member)
        if root is None:
            continue
        record_type = transaction.model.get_type(root.record_key.id)
        if record_type.supports_as_of:
            # Point-in-time reads need its last state and its history. Release 0.2.0 listed only
            # the deletions of initiatives.
            transaction.commands.add("ZADD", keys.get_deletions_key(record_type), "0", member)
            store.delete_pending_links(transaction, root.record_key)
        else:
            store.purge_trashed(transaction, root)
        descendants = await listing.load_descendants(
            transaction.snapshot, [root.record_key], root.root_member
        )
        for trashed in descendants:
            store.purge_trashed(transaction, trashed)
        purged_records += [trashed.record for trashed in (root, *descendants)]
        if root.is_deleted_by_person and not root.merge:
            records_deleted_by_people += [trashed.record for trashed in (root, *descendants)]
        purged_count += root.record_count
        if purged_count >= max_records:
            break
    await aliases.remove_incoming_aliases(transaction, purged_records)
    await erasure_digests.store_deletion_digests(transaction, records_deleted_by_people)
    return bool(members)


def _get_expiry_bound(transaction: WriteTransaction) -> str:
    """Return the exclusive upper bound of the expired members of `keys.TRASH`."""
    return "(" + keys.encode_member(transaction.now - trashed_records.RETENTION_MICROSECONDS, "")
