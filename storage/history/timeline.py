"""Reads the events of an initiative and its descendants that the caller may see, newest first."""

from bisect import bisect_left

from salesgraph.storage.history import event_stream, trashed_records
from salesgraph.storage.history.entries import Action, HistoryEntry, RecordKey
from salesgraph.storage.history.event_references import EventReference
from salesgraph.storage.history.events import Event
from salesgraph.storage.history.timeline_index import EventPosition, Location, TimelineIndex
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.records import Record
from salesgraph.storage.transactions.read_transaction import ReadTransaction


async def load_timeline_events(
    snapshot: ReadTransaction,
    access: Access,
    index: TimelineIndex,
    older_than: EventPosition | None,
    limit: int,
) -> list[tuple[Event, EventPosition]]:
    """Return the newest `limit` visible events before `older_than`, each with its position."""
    end = len(index.positions) if older_than is None else bisect_left(index.positions, older_than)
    events: list[tuple[Event, EventPosition]] = []
    batch_size = limit
    while end and len(events) < limit:
        start = max(0, end - batch_size)
        candidates = [
            (EventReference(*RecordKey.parse_member(position[2]), position[3]), position)
            for position in reversed(index.positions[start:end])
        ]
        async for batch in event_stream.iter_event_batches(snapshot, access, candidates):
            visible = [(event, position) for event, position in batch if event]
            record_keys = [event.record_key for event, _ in visible]
            locations = await trashed_records.locate_records(snapshot, record_keys)
            events += [
                (event, position)
                for (event, position), location in zip(visible, locations)
                if not _is_after_snapshot(snapshot, event.entry, location)
            ]
        end = start
        batch_size = min(2 * batch_size, event_stream.MAX_BATCH_SIZE)
    return events[:limit]


def _is_after_snapshot(
    snapshot: ReadTransaction, entry: HistoryEntry, location: Location | None
) -> bool:
    """Return whether `entry` follows the state `location`. An index can be ahead of `snapshot`."""
    if not isinstance(location, Record) or entry.version < location.version:
        return False
    return entry.action is Action.UPDATED or entry.logical_timestamp > snapshot.at_commit.timestamp


async def count_timeline_events(
    snapshot: ReadTransaction, access: Access, index: TimelineIndex
) -> int:
    """Count the visible events. A reader of an initiative can read all its live descendants."""
    trashed_members = [member for member, record in index.records.items() if record.is_trashed]
    record_keys = list(map(RecordKey.parse_member, trashed_members))
    locations = await trashed_records.locate_records(snapshot, record_keys)
    visibility = await trashed_records.compute_visibility(snapshot, access, locations)
    hidden_count = sum(
        len(index.records[member].positions)
        for member, is_visible in zip(trashed_members, visibility)
        if not is_visible
    )
    return len(index.positions) - hidden_count
