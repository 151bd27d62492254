"""Finds the records whose reference a delete or an erase cleared, for `unlinkedIds`.

Their number depends on stored data, so these reads are exempt from the request's limits.
"""

import sys
from collections.abc import Sequence
from itertools import batched

from salesgraph.limits import RequestUsage
from salesgraph.storage.cache.org_cache import OrgCache
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.records.pending_links import can_have_links, load_links
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.trash import listing

RECORDS_PER_READ = 2000


async def load_referrers(org_cache: OrgCache, targets: Sequence[RecordKey]) -> list[RecordKey]:
    """Return the referrer of each cleared reference to `targets`."""
    snapshot = _begin_unlimited_read(org_cache)
    links, _ = await load_links(snapshot, targets, sys.maxsize)
    return [link.referrer for link in links if not link.is_moved]


async def load_referrers_of_deleted(
    org_cache: OrgCache, deleted_ids: Sequence[str]
) -> list[RecordKey]:
    """Return the referrers of the most recently deleted record with each of `deleted_ids`."""
    get_type = org_cache.model.get_type
    target_ids = [record_id for record_id in deleted_ids if can_have_links(get_type(record_id))]
    copies = await listing.load_by_ids(_begin_unlimited_read(org_cache), target_ids)
    copies.sort(key=lambda trashed: trashed.logical_timestamp)
    latest_keys = {trashed.record_key.id: trashed.record_key for trashed in copies}
    return await load_referrers(org_cache, list(latest_keys.values()))


async def filter_readable_ids(
    org_cache: OrgCache, access: Access, referrers: Sequence[RecordKey]
) -> list[str]:
    """Return the ids of the `referrers` that are live and readable, in creation order."""
    referrer_keys = {key for key in referrers if org_cache.model.find_type(key.id)}
    readable_ids = []
    for batch in batched(
        sorted(referrer_keys, key=lambda key: key.seq), RECORDS_PER_READ, strict=False
    ):
        snapshot = _begin_unlimited_read(org_cache).begin_scan()
        records = await loading.load_mixed_records(snapshot, [key.id for key in batch])
        readable_ids += [
            record.id
            for record in access.filter_readable(records)
            if RecordKey(record.id, record.seq) in referrer_keys
        ]
    return readable_ids


def _begin_unlimited_read(org_cache: OrgCache) -> ReadTransaction:
    return ReadTransaction(org_cache, RequestUsage(None))
