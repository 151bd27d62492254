"""Builds the pages of the change feed: the ids from a scan, with the records' current state.

A scan that spans several pages misses writes to the sets that it has already read, so another scan
follows it. The device is up to date once a complete scan fits in one request, which reads from a
single snapshot.
"""

import msgspec
from msgspec.structs import replace

from salesgraph.errors import CursorExpiredError
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.model import keys
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.sync.change_scan import ChangeScan, has_many_sets
from salesgraph.storage.sync.cursors import (
    RESYNC_HINT,
    RecordTypes,
    ResumePosition,
    SyncCursor,
    compute_scope_digest,
    decode_cursor,
    encode_cursor,
)
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction


class Change(msgspec.Struct):
    """One item of the change feed. `node` is None if the record was deleted or is not visible."""

    record_id: str
    removed: bool
    node: Record | None


class ChangePage(msgspec.Struct):
    """One page of the change feed, with the encoded cursor of the next page."""

    changes: list[Change]
    cursor: str
    has_more: bool


class _ScanResult(msgspec.Struct):
    record_ids: list[str]
    # The device's cursor after it has received these records.
    cursor: SyncCursor
    has_more: bool


async def build_current_cursor(
    snapshot: ReadTransaction, access: Access, record_types: RecordTypes
) -> str:
    """Return a cursor that yields only the changes after the current commit."""
    (meta,) = await snapshot.load(readers.FIELDS, [keys.META])
    scope_digest = compute_scope_digest(access.rep_id, record_types)
    cursor = _build_initial_cursor(snapshot, scope_digest, snapshot.at_commit.timestamp)
    return encode_cursor(meta["secret"], cursor)


async def load_change_page(
    snapshot: ReadTransaction,
    access: Access,
    record_types: RecordTypes,
    page_size: int,
    after: str | None = None,
    since: int | None = None,
) -> ChangePage:
    """Return the changes after the cursor `after`, since the time `since`, or from the start."""
    (meta,) = await snapshot.load(readers.FIELDS, [keys.META])
    scope_digest = compute_scope_digest(access.rep_id, record_types)
    if after is not None:
        cursor = await decode_cursor(snapshot, meta["secret"], scope_digest, after)
    elif since is not None:
        start = max(0, min(since - 1, snapshot.at_commit.timestamp))
        cursor = _build_initial_cursor(snapshot, scope_digest, start)
        cursor = replace(cursor, visibility_since=start, tombstones_after=start)
    else:
        cursor = _build_initial_cursor(snapshot, scope_digest, 0)
    if cursor.tombstones_after < int(meta.get("horizon", 0)):
        raise CursorExpiredError(
            f"Deletions from that far back are no longer retained. {RESYNC_HINT}"
        )

    # A page other than the last reuses its ids when the request is retried. Otherwise each write
    # would shift other records into the page, and concurrent writes could invalidate those too.
    # This entry depends on no Redis key, so no commit removes it from the read set.
    read_set_key = IndexRead(
        "sync_page", (), (page_size, scope_digest.hex(), str(after), str(since))
    )
    read_set = snapshot.read_set
    if read_set.is_pinned and read_set_key in read_set.by_key:
        scan_result = read_set.by_key[read_set_key]
    else:
        attempt = read_set.attempt
        if record_types is None:
            record_types = tuple(snapshot.model.types.values())
        scan_result = await _scan_page(snapshot, access, record_types, cursor, page_size)
        if scan_result.has_more and read_set.is_valid(attempt):
            read_set.add(read_set.at_commit, [read_set_key], [scan_result])

    nodes = [
        access.get_if_readable(record)
        for record in await loading.load_mixed_records(snapshot, scan_result.record_ids)
    ]
    changes = [
        Change(record_id, node is None, node)
        for record_id, node in zip(scan_result.record_ids, nodes)
    ]
    next_cursor = replace(scan_result.cursor, commit_position=snapshot.at_commit.position)
    return ChangePage(changes, encode_cursor(meta["secret"], next_cursor), scan_result.has_more)


def _build_initial_cursor(snapshot: ReadTransaction, scope_digest: bytes, since: int) -> SyncCursor:
    """Build the cursor of a device with current visibility and every change up to `since`."""
    commit = snapshot.at_commit
    return SyncCursor(
        scope_digest, since, commit.timestamp, None, commit.position, commit.timestamp
    )


async def _scan_page(
    snapshot: ReadTransaction,
    access: Access,
    record_types: tuple[RecordType, ...],
    cursor: SyncCursor,
    page_size: int,
) -> _ScanResult:
    """Collect up to `page_size` ids after `cursor`. Start a new scan when a resumed one ends."""
    record_ids: list[str] = []
    while True:
        resume_position = cursor.resume_position
        scan_started_at = (
            resume_position.scan_started_at if resume_position else snapshot.at_commit.timestamp
        )
        scan = ChangeScan(snapshot, access, record_types, cursor)
        remaining_count = page_size - len(record_ids)
        entries = await scan.load_entries(remaining_count + 1)
        record_ids += [entry.record_id for entry in entries[:remaining_count]]
        if len(entries) > remaining_count:
            if remaining_count:
                sync_set, _, commit_timestamp = entries[remaining_count - 1]
                resume_position = ResumePosition(
                    scan_started_at,
                    sync_set.record_type.key,
                    sync_set.partition,
                    commit_timestamp,
                    snapshot.model.type_order_checksum,
                )
            cursor = replace(cursor, resume_position=resume_position)
            return _ScanResult(record_ids, cursor, has_more=True)

        synced_until = scan_started_at if resume_position else snapshot.at_commit.timestamp
        # Timestamps advance only when necessary, so that the next request can hit the cache.
        if scan.changed_partitions:
            cursor = replace(cursor, visibility_since=synced_until)
        if resume_position or entries or has_many_sets(access, record_types):
            cursor = replace(cursor, since=synced_until, resume_position=None)
        if not resume_position:
            cursor = replace(cursor, tombstones_after=synced_until)
            return _ScanResult(record_ids, cursor, has_more=False)
