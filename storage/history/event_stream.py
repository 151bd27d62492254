"""Reads an org's events in commit order, restricted to those that the caller may see."""

from collections import deque
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from salesgraph.errors import CursorExpiredError
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.history import entries, event_references, trashed_records
from salesgraph.storage.history.entries import HistoryEntry
from salesgraph.storage.history.event_references import EventReference
from salesgraph.storage.history.events import CREATION_TIMESTAMP, Event, build_creation_event
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.transactions.commands import CommandBuffer
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# A page ends early, with `has_more`, after scanning this many references or empty commit batches.
MAX_SCANNED_REFERENCES = 10_000
# A page also ends early after reading this many bytes, or a quarter of `max_read_bytes`.
MAX_PAGE_BYTES = 16 * 2**20
# Commits and references are loaded in batches of about one page, clamped to this range.
MIN_BATCH_SIZE = 100
MAX_BATCH_SIZE = 500
# A reader that starts at the oldest events has this long to read them before they expire.
EXPIRY_MARGIN_MICROSECONDS = 1800 * 10**6
# The `event_count` of a position after all events of its commit.
ALL_EVENTS = -1

_GAP_MESSAGE = (
    "Some events after that position are no longer available. Restart without `after` or `since`."
)


class StreamPosition(NamedTuple):
    """The position after the first `event_count` events of the commit at `commit_timestamp`."""

    commit_timestamp: int
    event_count: int = ALL_EVENTS


@dataclass(frozen=True)
class EventFilter:
    """Selects events by record type key and by field path prefix. None selects all."""

    types: Collection[str] | None = None
    fields: Collection[str] | None = None

    def could_match(self, reference: EventReference) -> bool:
        """Return False if `reference` rules out a match, so that its event need not be loaded."""
        is_creation = reference.logical_timestamp == CREATION_TIMESTAMP
        if self.fields is not None and (is_creation or reference.is_cascade):
            return False
        return reference.is_cascade or self._has_type(reference.record_id)

    def matches(self, event: Event) -> bool:
        if not any(self._has_type(record_id) for record_id in event.record_ids):
            return False
        if self.fields is None:
            return True
        prefixes = tuple(f"{path_prefix}." for path_prefix in self.fields)
        return any(f"{path}.".startswith(prefixes) for path, _, _ in event.changes)

    def _has_type(self, record_id: str) -> bool:
        return self.types is None or record_id.partition(":")[0] in self.types


class EventPage(Struct):
    """One page of the event stream."""

    # Each event with the position directly after it.
    events: list[tuple[Event, StreamPosition]]
    # The start position of the next page.
    end: StreamPosition
    has_more: bool


def append_commit(
    commands: CommandBuffer,
    stream_key: str,
    commit_timestamp: int,
    previous_timestamp: int,
    encoded_references: str | None,
) -> None:
    """Append an entry as `commit.lua` does, but with no commit id that a sync cursor can match."""
    fields = ["after", f"{previous_timestamp} -"]
    if encoded_references is not None:
        fields += ["notices", encoded_references]
    commands.add("XADD", stream_key, str(commit_timestamp), *fields)


def get_end_position(snapshot: ReadTransaction) -> StreamPosition:
    """Return the end of the stream. It is fixed across retries, so a retry has no more to read."""
    end: StreamPosition = snapshot.retry_state.setdefault(
        "event_stream_end", StreamPosition(snapshot.at_commit.timestamp)
    )
    return end


async def load_event_page(
    snapshot: ReadTransaction,
    access: Access,
    start: StreamPosition | None,
    event_filter: EventFilter,
    page_size: int,
) -> EventPage:
    """Return the matching events after `start`, or from the oldest retained event if it is None.

    Raise `CursorExpiredError` if events after `start` are no longer available.
    """
    end = get_end_position(snapshot)
    events: list[tuple[Event, StreamPosition]] = []
    last_position = start or StreamPosition(0)
    scanned_count = 0
    usage = snapshot.usage
    byte_budget = min(MAX_PAGE_BYTES, snapshot.org_cache.limits.max_read_bytes // 4)
    max_bytes_read = usage.bytes_read + byte_budget
    batch_size = min(max(page_size + 1, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
    async for batch, last_position in _iter_reference_batches(snapshot, start, end, batch_size):
        scanned_count += max(1, len(batch))
        candidates = [
            (reference, position)
            for reference, position in batch
            if event_filter.could_match(reference)
        ]
        async for loaded_events in iter_event_batches(snapshot, access, candidates):
            events += [
                (event, position)
                for event, position in loaded_events
                if event and event_filter.matches(event)
            ]
            if len(events) > page_size:
                page_end = events[page_size - 1][1] if page_size else start or StreamPosition(0)
                return EventPage(events[:page_size], page_end, has_more=True)
            if usage.bytes_read >= max_bytes_read:
                return EventPage(events, loaded_events[-1][1], has_more=True)
        if scanned_count >= MAX_SCANNED_REFERENCES:
            return EventPage(events, last_position, has_more=True)
    page_end = max(end, StreamPosition(last_position.commit_timestamp))
    return EventPage(events, page_end, has_more=False)


async def require_retained_events(snapshot: ReadTransaction, start: StreamPosition) -> None:
    """Raise `CursorExpiredError` if the first event after `start` is no longer available."""
    end = get_end_position(snapshot)
    async for batch, _ in _iter_reference_batches(snapshot, start, end, MIN_BATCH_SIZE):
        if batch:
            return


async def _iter_reference_batches(
    snapshot: ReadTransaction, start: StreamPosition | None, end: StreamPosition, batch_size: int
) -> AsyncIterator[tuple[list[tuple[EventReference, StreamPosition]], StreamPosition]]:
    """Yield each batch of (reference, position after it) with the position after the batch."""
    retention_start = snapshot.org_cache.clock.now() - trashed_records.RETENTION_MICROSECONDS
    position = start or StreamPosition(retention_start + EXPIRY_MARGIN_MICROSECONDS)
    allow_gaps = start is None
    while position.commit_timestamp < end.commit_timestamp or position.event_count != ALL_EVENTS:
        first_timestamp = max(0, position.commit_timestamp + (position.event_count == ALL_EVENTS))
        index_read = IndexRead(
            "commits", (), (str(first_timestamp), str(end.commit_timestamp)), batch_size
        )
        # Commits are immutable, so they need not be in the read set of `snapshot`.
        (commits,) = await snapshot.begin_scan().load(readers.COMMITS, [index_read])
        if not commits:
            return
        references = []
        for commit_timestamp, previous_timestamp, encoded_references in commits:
            is_partly_read = commit_timestamp == position.commit_timestamp
            is_contiguous = is_partly_read or (
                previous_timestamp <= max(0, position.commit_timestamp)
                and position.event_count == ALL_EVENTS
            )
            # Commits of storage format 1 have no event references.
            commit_references = event_references.decode_references(encoded_references or "")
            is_lost = encoded_references is None or (
                commit_timestamp < retention_start and commit_references
            )
            if not allow_gaps and (is_lost or not is_contiguous):
                raise CursorExpiredError(_GAP_MESSAGE)
            skip_count = position.event_count if is_partly_read else 0
            for event_count, reference in enumerate(commit_references[skip_count:], skip_count + 1):
                is_last = event_count == len(commit_references)
                next_position = StreamPosition(
                    commit_timestamp, ALL_EVENTS if is_last else event_count
                )
                references.append((reference, next_position))
            position = StreamPosition(commit_timestamp)
        for offset in range(0, len(references), batch_size):
            batch = references[offset : offset + batch_size]
            yield batch, batch[-1][1]
        yield [], position


async def iter_event_batches[Position](
    snapshot: ReadTransaction,
    access: Access,
    candidates: list[tuple[EventReference, Position]],
) -> AsyncIterator[list[tuple[Event | None, Position]]]:
    """Yield the event of each candidate, in non-empty batches that need one round trip each.

    An event is None if the caller may not see it or it was erased.
    """
    records = await trashed_records.locate_records(
        snapshot, [reference.record_key for reference, _ in candidates]
    )
    visibility = await trashed_records.compute_visibility(snapshot, access, records)
    entry_keys = [
        (reference.record_key, reference.logical_timestamp)
        for (reference, _), is_visible in zip(candidates, visibility)
        if is_visible
        and not reference.erasure
        and reference.logical_timestamp != CREATION_TIMESTAMP
    ]
    loaded_entries: deque[HistoryEntry | None] = deque()
    loaded_count = 0
    batch: list[tuple[Event | None, Position]] = []
    for (reference, position), record, is_visible in zip(candidates, records, visibility):
        event = None
        if reference.erasure:
            # The erased record's visibility is unknown, so only admins see the event.
            event = Event(reference.record_key, reference.erasure) if access.is_admin else None
        elif record and is_visible and reference.logical_timestamp == CREATION_TIMESTAMP:
            event = build_creation_event(record)
        elif is_visible:
            if not loaded_entries:
                if loaded_count:
                    yield batch
                    batch = []
                loaded_entries += await entries.load_leading_entries(
                    snapshot.begin_scan(), entry_keys[loaded_count:]
                )
                loaded_count += len(loaded_entries)
            if entry := loaded_entries.popleft():
                event = Event(reference.record_key, entry)
        batch.append((event, position))
    if batch:
        yield batch
