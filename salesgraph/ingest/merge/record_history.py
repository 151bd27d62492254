"""Derive the base of each field, and its last writer, from a record's history."""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

from salesgraph.ingest.merge import paths
from salesgraph.ingest.merge.paths import Path
from salesgraph.spreadsheets.revisions import SheetRevision
from salesgraph.storage.history import undo
from salesgraph.storage.history.entries import Action, HistoryEntry, split_path
from salesgraph.storage.history.feed_state import FeedState
from salesgraph.storage.history.stage_times import is_created_by_feed
from salesgraph.storage.model.documents import are_values_equal, to_json
from salesgraph.storage.model.records import CREATED_BY, Document, Via
from salesgraph.storage.model.types import RecordType

# The base of a field to which no feed or export has given a value.
NO_BASE: Any = object()


class Writer(Enum):
    """The source of a write. An exported sheet counts as a person."""

    FEED = "feed"
    PERSON = "person"
    COMMAND = "command"


class Write(NamedTuple):
    """One write of a field. `entry` is None for the record's creation."""

    writer: Writer
    value: Any
    entry: HistoryEntry | None


class RecordHistory:
    """A stored record with its history `entries`, oldest first."""

    def __init__(
        self, record_type: RecordType, record: Document, entries: list[HistoryEntry]
    ) -> None:
        self.record_type = record_type
        self.record = record
        self.entries = entries
        self.values = to_json(record_type, record)
        self.state = FeedState.from_record(record)

    def get_writer(self, entry: HistoryEntry | None) -> Writer:
        """Return the writer of `entry`, or of the record's creation if it is None."""
        if entry is None:
            is_feed = is_created_by_feed(self.record)
            is_person = self.state.is_created_by_sheet or CREATED_BY in self.record
        else:
            is_feed = entry.via == Via.FEED
            is_person = entry.actor_id is not None or self.state.is_sheet_entry(entry)
        if is_person:
            return Writer.PERSON
        return Writer.FEED if is_feed else Writer.COMMAND

    def iter_writes(self, path: Path) -> Iterator[Write]:
        """Yield the writes that changed `path`, newest first, and lastly the creation."""
        name = path[0]
        field_value = self.values.get(name)
        value = paths.get_value(field_value, path[1:])
        for entry in reversed(self.entries):
            for changed_path, old_value, _ in reversed(entry.changes):
                if changed_path.partition(".")[0] == name:
                    member_path = tuple(split_path(changed_path)[1:])
                    field_value = paths.replace_value(field_value, member_path, old_value)
            previous_value = paths.get_value(field_value, path[1:])
            if not are_values_equal(previous_value, value):
                yield Write(self.get_writer(entry), value, entry)
                value = previous_value
        yield Write(self.get_writer(None), value, None)

    def get_last_write(self, path: Path) -> Write:
        return next(self.iter_writes(path))

    def derive_feed_base(self, path: Path) -> Any:
        """Return the last value that a feed stored at `path`, or `NO_BASE`."""
        writes = self.iter_writes(path)
        return next((write.value for write in writes if write.writer is Writer.FEED), NO_BASE)

    def get_feed_base(self, path: Path) -> Any:
        """Return the last value that a feed gave for `path`, stored or not, or `NO_BASE`."""
        name = paths.format_path(path)
        if name in self.state.base_values:
            return self.state.base_values[name]
        return self.derive_feed_base(path)

    def count_feed_deletions(self) -> int:
        return sum(
            entry.action is Action.DELETED and self.get_writer(entry) is Writer.FEED
            for entry in self.entries
        )

    def find_exported_record(self, revision: SheetRevision) -> Document | None:
        """Return the record as it was at `revision`, or None if history does not show that."""
        if revision.is_current(self.record):
            return self.record
        updates = [entry for entry in self.entries if entry.action is Action.UPDATED]
        version = revision.parse_version()
        if version is None:
            # A sheet of release 0.2.0 has no `version` column.
            target = revision.parse_updated_at()
            is_first_version = bool(updates) and updates[0].version == 1
            revisions = [self.record["createdAt"] if is_first_version else -1]
            revisions += [entry.truncated_timestamp_us for entry in updates[:-1]]
        else:
            target = version
            revisions = [entry.version for entry in updates]
        if target is None or target not in revisions:
            return None
        later_entries = updates[revisions.index(target) :]
        return undo.undo_entries(self.record_type, self.record, later_entries)
