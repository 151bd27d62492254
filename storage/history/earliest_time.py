"""Rejects a point-in-time read from before the start of the org's known history."""

from collections.abc import AsyncIterator
from itertools import batched
from typing import NoReturn

from salesgraph.concurrency import gather_eagerly
from salesgraph.errors import BadInputError
from salesgraph.limits import RequestUsage
from salesgraph.storage.access.reps import load_all_rep_ids
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.history import entries, trashed_records
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.history.events import build_creation_event
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import Record, Via
from salesgraph.storage.model.scalars import format_instant
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction

BATCH_SIZE = 240


async def require_known_history(
    snapshot: ReadTransaction, record_type: RecordType, timestamp_us: int, argument_name: str
) -> None:
    """Raise `BadInputError` if `timestamp_us` is before the org's stored `knownFrom`."""
    (meta,) = await snapshot.load(readers.FIELDS, [keys.META])
    earliest = int(meta.get(keys.KNOWN_FROM, 0))
    if earliest and timestamp_us < earliest:
        feed_bound = await _find_feed_lower_bound(snapshot, record_type, earliest)
        _raise_too_early(feed_bound or earliest, argument_name)


async def reject_time_before_feed(
    snapshot: ReadTransaction, record_type: RecordType, timestamp_us: int, argument_name: str
) -> None:
    """Raise `BadInputError` if a feed created a record and none was stored by `timestamp_us`."""
    if lower_bound := await _find_feed_lower_bound(snapshot, record_type, timestamp_us):
        _raise_too_early(lower_bound, argument_name)


def _raise_too_early(earliest: int, argument_name: str) -> NoReturn:
    message = f"History is not available that far back. The earliest is {format_instant(earliest)}."
    raise BadInputError(message, field=argument_name, earliest=format_instant(earliest))


async def _find_feed_lower_bound(
    snapshot: ReadTransaction, record_type: RecordType, timestamp_us: int
) -> int | None:
    """Return the earliest `createdAt` if it is after `timestamp_us` and a feed created any record.

    Such an org's pipeline was not empty at `timestamp_us`: it was in another system. The bound is
    derived and not stored, so it also applies to imported orgs and those of earlier releases.
    """
    list_keys = [
        keys.get_partition_list_key(rep_id, record_type)
        for rep_id in await load_all_rep_ids(snapshot)
    ]
    list_keys.append(keys.get_deletions_key(record_type))
    # The first member of each list usually suffices to return None. Reading it through `snapshot`
    # also invalidates a cached response when the list changes.
    reads = [IndexRead("entries", (key,), ("-", "+"), 1) for key in list_keys]
    first_members = await snapshot.load(readers.ENTRIES, reads)
    earliest = entries.MAX_TIMESTAMP
    has_feed_record = False
    async for record in _iter_listed_records(snapshot, list_keys, first_members):
        creation = build_creation_event(record)
        if creation.at <= timestamp_us:
            return None
        earliest = min(earliest, creation.at)
        has_feed_record |= creation.via == Via.FEED
    return earliest if has_feed_record else None


async def _iter_listed_records(
    snapshot: ReadTransaction, list_keys: list[str], first_members: list[list[str]]
) -> AsyncIterator[Record | TrashedRecord]:
    """Yield the first record of each list, then all records. The last key lists deletions."""
    # The caller may not see these records, so they do not count towards the request's limits.
    unlimited_snapshot = ReadTransaction(snapshot.org_cache, RequestUsage(None))
    member_lists = first_members
    for is_full_scan in False, True:
        if is_full_scan:
            range_loads = [
                loading.load_member_range(unlimited_snapshot.begin_scan(), key) for key in list_keys
            ]
            member_lists = await gather_eagerly(range_loads)
        *partitions, deletions = member_lists
        record_keys = [
            RecordKey.parse_member(member) for members in partitions for member in members
        ]
        record_keys += map(trashed_records.parse_root_key, deletions)
        for batch in batched(record_keys, BATCH_SIZE, strict=False):
            await snapshot.usage.yield_to_event_loop()
            records = await trashed_records.locate_records(unlimited_snapshot.begin_scan(), batch)
            for record in records:
                if record:
                    yield record
