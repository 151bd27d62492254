"""A worker's index of the events in one initiative's subtree. No write maintains it.

An index is built outside the snapshot, from the subtree's lists, trash and histories. Each read
then patches it with the records that the owner's sync sets list as changed, as for a table. A patch
sets those records to their current state, so it is idempotent, and also corrects a build that
overlapped writes. An index has positions and no values, and so serves every caller.
"""

import asyncio
from bisect import bisect_left, insort
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain
from typing import NamedTuple

from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.history import entries, trashed_records
from salesgraph.storage.history.entries import HistoryEntry, HistoryRange, RecordKey
from salesgraph.storage.history.events import CREATION_TIMESTAMP
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction

RECORDS_PER_BATCH = 500
# An index is rebuilt if it has fewer records than there are changes, clamped to this range.
MIN_CHANGE_LIMIT = 16
MAX_CHANGE_LIMIT = 2000
# With more changed positions than this, sorting is faster than inserting each one.
MAX_INSERTED_POSITIONS = 1000
# Deletions expire from sync sets, so an index that was not patched for this long is rebuilt.
MAX_IDLE_MICROSECONDS = 86_400 * 10**6
# The memory of an entry in `records`, and of one in `positions` or `recent_deletions`.
_BYTES_PER_RECORD = 300
_BYTES_PER_ITEM = 200

# An event's time, a tie-breaker, its record's index member, and its entry's logical timestamp.
type EventPosition = tuple[int, int, str, int]
type Location = Record | TrashedRecord


class IndexedRecord(NamedTuple):
    """A live or trashed record of the subtree."""

    # None for the initiative.
    parent_member: str | None
    is_trashed: bool
    # Oldest first, starting with the creation.
    positions: list[EventPosition]


@dataclass(frozen=True)
class TimelineIndex:
    """An immutable index. It may include records that have since been purged from the trash."""

    # It includes every change up to this commit timestamp.
    commit_timestamp: int
    cache_epoch: object
    updated_at_us: int
    # The result of `_load_recent_deletions` that it includes.
    recent_deletions: frozenset[str]
    # By index member.
    records: dict[str, IndexedRecord]
    # Sorted, oldest first.
    positions: list[EventPosition]

    @property
    def size_bytes(self) -> int:
        item_count = len(self.positions) + len(self.recent_deletions)
        return _BYTES_PER_RECORD * len(self.records) + _BYTES_PER_ITEM * item_count


async def load_timeline_index(snapshot: ReadTransaction, initiative: Record) -> TimelineIndex:
    """Return an index with every event in `snapshot`, and add its sources to the read set."""
    org_cache = snapshot.org_cache
    table_cache = org_cache.cache_memory.tables
    (meta,) = await snapshot.load(readers.FIELDS, [keys.META])
    restore_id = (meta or {}).get(keys.RESTORE_ID)
    member = _get_member(initiative)
    cache_key = "timeline", org_cache.slug, restore_id, initiative.partition, member
    # The lock prevents concurrent requests from building the same index.
    async with org_cache.table_locks.setdefault(cache_key, asyncio.Lock()):
        # A retry starts from the same index, whose changes the snapshot's refresh has fetched.
        index: TimelineIndex | None = snapshot.retry_state.get(cache_key)
        index = index or table_cache.get(cache_key)
        min_change_limit = MIN_CHANGE_LIMIT
        while True:
            if index is None or _is_expired(snapshot, index):
                index = await _build_index(snapshot, initiative)
                table_cache.put(cache_key, index, index.size_bytes)
            snapshot.retry_state[cache_key] = index
            change_limit = max(min_change_limit, min(len(index.records), MAX_CHANGE_LIMIT))
            patched_index = await _patch_index(snapshot, initiative, index, change_limit)
            if patched_index and not _is_expired(snapshot, index):
                break
            index = None
            # During an import, many records change even between a build and its patch.
            min_change_limit *= 4
        if patched_index is not index and not snapshot.is_stale:
            table_cache.put(cache_key, patched_index, patched_index.size_bytes)
        return patched_index


def _is_expired(snapshot: ReadTransaction, index: TimelineIndex) -> bool:
    """Return whether `index` is too old to patch, or precedes an erase or a gap in the log."""
    org_cache = snapshot.org_cache
    is_idle = org_cache.clock.now() - index.updated_at_us > MAX_IDLE_MICROSECONDS
    return is_idle or index.cache_epoch is not org_cache.cache_epoch


async def _build_index(snapshot: ReadTransaction, initiative: Record) -> TimelineIndex:
    org_cache = snapshot.org_cache
    commit_timestamp, cache_epoch = org_cache.latest_commit.timestamp, org_cache.cache_epoch
    deletions = await _load_recent_deletions(snapshot.begin_scan(), commit_timestamp)
    index = TimelineIndex(commit_timestamp, cache_epoch, org_cache.clock.now(), deletions, {}, [])
    editor = _IndexEditor(snapshot, index)
    await editor.add_records([(initiative, None)])
    return editor.build_index()


async def _patch_index(
    snapshot: ReadTransaction, initiative: Record, index: TimelineIndex, change_limit: int
) -> TimelineIndex | None:
    """Return `index` with the later changes, or None if there are `change_limit` or more."""
    record_types = {
        record_type.key: record_type
        for record_type in snapshot.model.types.values()
        if record_type.is_shareable
    }
    sync_keys = tuple(
        keys.get_sync_key(initiative.partition, record_type)
        for record_type in record_types.values()
    )
    start_timestamps = (str(index.commit_timestamp),) * len(sync_keys)
    read = IndexRead("changed", sync_keys, start_timestamps, change_limit)
    attempt = snapshot.read_set.attempt
    deletions = await _load_recent_deletions(snapshot, index.commit_timestamp)
    (changes,) = await snapshot.load(readers.CHANGED, [read])
    commit_timestamp = index.commit_timestamp
    if snapshot.read_set.is_valid(attempt):
        commit_timestamp = max(commit_timestamp, snapshot.at_commit.timestamp)
    # Otherwise any later write to the owner's records would restart the request.
    snapshot.pin_snapshot()
    changed_ids = {change.id for change in changes}
    for deletion in deletions - index.recent_deletions:
        record_id = trashed_records.parse_root_key(deletion).id
        if record_id.partition(":")[0] in record_types:
            changed_ids.add(record_id)
    if max(len(changes), len(changed_ids)) >= change_limit:
        return None
    if not changed_ids:
        return index
    editor = _IndexEditor(snapshot, index)
    await editor.apply_changes(sorted(changed_ids), _get_member(initiative))
    return replace(
        editor.build_index(),
        commit_timestamp=commit_timestamp,
        updated_at_us=snapshot.org_cache.clock.now(),
        recent_deletions=deletions,
    )


async def _load_recent_deletions(
    snapshot: ReadTransaction, commit_timestamp: int
) -> frozenset[str]:
    """Return the trash's deletion members, from shortly before `commit_timestamp`.

    No sync set lists a record that one batch created and deleted. A deletion is ordered by the time
    of its planning, which precedes its commit by up to the request timeout.
    """
    margin_us = int(2 * snapshot.org_cache.limits.request_seconds * 10**6)
    low = "[" + keys.encode_member(max(0, commit_timestamp - margin_us), "")
    return frozenset(await loading.load_member_range(snapshot, keys.TRASH, low))


class _IndexEditor:
    """Builds a modified copy of an index."""

    def __init__(self, snapshot: ReadTransaction, index: TimelineIndex) -> None:
        self._snapshot = snapshot
        self._index = index
        self._records = index.records.copy()
        self._changed_members: set[str] = set()

    async def apply_changes(self, changed_ids: list[str], root_member: str) -> None:
        """Add, update or remove each live and trashed record that has one of `changed_ids`."""
        subtree_records: list[tuple[Location, str | None]] = []
        has_removals = False
        for location, parent_member in await _locate_ids(self._snapshot, changed_ids):
            member = _get_member(location)
            if member == root_member or parent_member in self._records:
                subtree_records.append((location, parent_member))
            elif member in self._records:
                self._remove_record(member)
                has_removals = True
        await self.add_records(subtree_records)
        while has_removals:
            orphans = [
                member
                for member, record in self._records.items()
                if record.parent_member and record.parent_member not in self._records
            ]
            for member in orphans:
                self._remove_record(member)
            has_removals = bool(orphans)

    def _remove_record(self, member: str) -> None:
        del self._records[member]
        self._changed_members.add(member)

    async def add_records(self, level: list[tuple[Location, str | None]]) -> None:
        """Add or update each (record, parent member), and add the descendants that are missing."""
        while level:
            children: list[tuple[Location, str | None]] = []
            for batch in batched(level, RECORDS_PER_BATCH, strict=False):
                scan = self._snapshot.begin_scan()
                locations = {_get_member(location): location for location, _ in batch}
                parent_members = {_get_member(location): parent for location, parent in batch}
                # A record that enters a parent already in the index is itself listed as changed.
                new_parents = {
                    member: location
                    for member, location in locations.items()
                    if member not in self._records and isinstance(location, Record)
                }
                positions = await self._load_positions(scan, locations)
                for member, location in locations.items():
                    self._records[member] = IndexedRecord(
                        parent_members[member],
                        isinstance(location, TrashedRecord),
                        positions[member],
                    )
                self._changed_members.update(locations)
                children += await self._load_live_children(scan, new_parents)
                children += await self._load_trashed_children(scan, locations)
                await scan.usage.yield_to_event_loop()
            level = children

    async def _load_live_children(
        self, scan: ReadTransaction, parents: dict[str, Record]
    ) -> list[tuple[Location, str]]:
        parent_members = {
            keys.get_referrers_key(reference, parent.id): member
            for member, parent in parents.items()
            for reference in scan.model.get_type(parent.id).children.values()
        }
        parents_by_id = await _load_list_parents(scan, parent_members)
        children = await loading.load_mixed_records(scan, list(parents_by_id))
        return [
            (child, parents_by_id[child.id])
            for child in children
            if child and _get_member(child) not in self._records
        ]

    async def _load_trashed_children(
        self, scan: ReadTransaction, parents: Collection[str]
    ) -> list[tuple[Location, str]]:
        parent_members = {
            keys.get_trashed_children_key(*key): member
            for member, key in zip(parents, map(RecordKey.parse_member, parents))
            if scan.model.get_type(key.id).children
        }
        parents_by_member = await _load_list_parents(scan, parent_members)
        members = [member for member in parents_by_member if member not in self._records]
        record_keys = list(map(RecordKey.parse_member, members))
        children = await trashed_records.load_trashed(scan, record_keys)
        return [
            (child, parents_by_member[member]) for member, child in zip(members, children) if child
        ]

    async def _load_positions(
        self, scan: ReadTransaction, locations: dict[str, Location]
    ) -> dict[str, list[EventPosition]]:
        """Return the positions of all of each record's events."""
        positions: dict[str, list[EventPosition]] = {}
        unread_keys = {}
        tail_ranges = {}
        for member, location in locations.items():
            key = _get_record_key(location)
            positions[member] = [(location.created_at, key.seq, member, CREATION_TIMESTAMP)]
            if isinstance(location, Record) and location.version == 1 and not location.restored:
                continue
            unread_keys[member] = key
            indexed = self._records.get(member)
            if indexed and len(indexed.positions) > 1 and indexed.positions[0] in positions[member]:
                tail_ranges[member] = HistoryRange(key, after=indexed.positions[-1][3] - 1)
        tails = await entries.load_ranges(scan, list(tail_ranges.values()))
        for member, (entry_count, tail) in zip(tail_ranges, tails):
            indexed_positions = self._records[member].positions
            # A tail starts with the last indexed entry, unless an import has replaced the history.
            is_contiguous = tail and tail[0].logical_timestamp == indexed_positions[-1][3]
            if is_contiguous and entry_count == len(indexed_positions) + len(tail) - 2:
                new_positions = _iter_positions(indexed_positions[-1], tail[1:])
                positions[member] = [*indexed_positions, *new_positions]
                del unread_keys[member]
        histories = await entries.load_histories(scan, list(unread_keys.values()))
        for member, history in zip(unread_keys, histories):
            positions[member] += _iter_positions(positions[member][0], history)
            await scan.usage.yield_periodically(len(history))
        return positions

    def build_index(self) -> TimelineIndex:
        old_positions = _collect_positions(self._index.records, self._changed_members)
        new_positions = _collect_positions(self._records, self._changed_members)
        if len(old_positions ^ new_positions) > MAX_INSERTED_POSITIONS:
            positions = sorted(
                chain.from_iterable(record.positions for record in self._records.values())
            )
        else:
            positions = self._index.positions.copy()
            for position in old_positions - new_positions:
                del positions[bisect_left(positions, position)]
            for position in new_positions - old_positions:
                insort(positions, position)
        return replace(self._index, records=self._records, positions=positions)


def _collect_positions(records: dict[str, IndexedRecord], members: set[str]) -> set[EventPosition]:
    return set().union(*(records[member].positions for member in members if member in records))


def _iter_positions(
    previous: EventPosition, history: Sequence[HistoryEntry]
) -> Iterator[EventPosition]:
    """Yield the position of each entry. It exceeds the previous one despite any clock skew."""
    timestamp_us, tie_breaker, member, _ = previous
    for entry in history:
        timestamp_us, tie_breaker = max(
            (entry.truncated_timestamp_us, entry.logical_timestamp), (timestamp_us, tie_breaker + 1)
        )
        yield timestamp_us, tie_breaker, member, entry.logical_timestamp


async def _load_list_parents(
    scan: ReadTransaction, parent_members: dict[str, str]
) -> dict[str, str]:
    """Map each item of the lists to its parent. `parent_members` is keyed by list key."""
    item_lists = await loading.load_list_ids(scan, list(parent_members))
    return {
        item: parent_member
        for parent_member, items in zip(parent_members.values(), item_lists)
        for item in items
    }


async def _locate_ids(
    snapshot: ReadTransaction, record_ids: list[str]
) -> list[tuple[Location, str | None]]:
    """Return each live and trashed record with one of `record_ids`, and its parent's member."""
    get_type = snapshot.model.get_type
    live_records = [
        record for record in await loading.load_mixed_records(snapshot, record_ids) if record
    ]
    parent_ids = [_get_parent_id(get_type(record.id), record) for record in live_records]
    parents = await loading.load_mixed_records(snapshot, list(set(filter(None, parent_ids))))
    members_by_id = {parent.id: _get_member(parent) for parent in parents if parent}
    locations: list[tuple[Location, str | None]] = [
        (record, members_by_id.get(parent_id or ""))
        for record, parent_id in zip(live_records, parent_ids)
    ]
    trashed_keys = list(map(keys.get_trashed_key, record_ids))
    trashed_hashes = await snapshot.load(trashed_records.TRASHED_READER, trashed_keys)
    for record_id, trashed_by_seq in zip(record_ids, trashed_hashes):
        record_type = get_type(record_id)
        for trashed in trashed_by_seq.values():
            parent_key = trashed.get_owner_key(record_type) if record_type.parent else None
            locations.append((trashed, parent_key.member if parent_key else None))
    return locations


def _get_parent_id(record_type: RecordType, record: Record) -> str | None:
    return record_type.parent.field.get(record) if record_type.parent else None


def _get_record_key(location: Location) -> RecordKey:
    if isinstance(location, TrashedRecord):
        return location.record_key
    return RecordKey(location.id, location.seq)


def _get_member(location: Location) -> str:
    return _get_record_key(location).member
