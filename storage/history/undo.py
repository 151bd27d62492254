"""Derives a record's earlier state from its history entries."""

from collections.abc import Sequence
from typing import Any

from salesgraph.errors import BadInputError
from salesgraph.storage.history import entries
from salesgraph.storage.history.entries import Action, HistoryEntry
from salesgraph.storage.model.records import (
    CREATED_BY,
    CREATED_VIA,
    STAGE_ENTERED_AT,
    Document,
    Via,
    get_default_via,
)
from salesgraph.storage.model.types import HashType, RecordType


def undo_entries(
    record_type: RecordType, record: Document, later_entries: list[HistoryEntry]
) -> Document:
    """Return `record` as it was before `later_entries`. A field that was unset then is None."""
    # Only the earliest change of each path determines its old value.
    old_values_by_path: dict[str, Any] = {}
    for entry in later_entries:
        for path, old_value, _ in reversed(entry.changes):
            if path not in old_values_by_path:
                old_values_by_path[path] = old_value
    past_record = record | {"version": later_entries[0].version}
    for path, old_value in reversed(old_values_by_path.items()):
        segments = entries.split_path(path)
        name = segments[0]
        # A process with a different model may have written a field that is unknown here.
        if name in record_type.fields:
            past_value = _parse_path_value(record_type, segments, old_value)
            past_record[name] = _replace_at_path(past_record.get(name), segments[1:], past_value)
    return past_record


def _parse_path_value(hash_type: HashType, segments: Sequence[str], value: Any) -> Any:
    """Parse the JSON `value` at the path `segments` into its representation in a document."""
    field = hash_type.fields[segments[0]]
    if field.hash_type and len(segments) > 1:
        return _parse_path_value(field.hash_type, segments[1:], value)
    if value is None or field.nested:
        return value
    return field.scalar.parse(value)


def _replace_at_path(members: Any, segments: Sequence[str], value: Any) -> Any:
    """Return a copy of `members` with `value` at the path `segments`.

    None removes the member, and also every object that becomes empty.
    """
    if not segments:
        return value
    if not isinstance(members, dict):
        members = {}
    name = segments[0]
    updated_members = members | {name: _replace_at_path(members.get(name), segments[1:], value)}
    return {key: member for key, member in updated_members.items() if member is not None} or None


def count_entries_until(history: list[HistoryEntry], timestamp_us: int) -> int:
    """Return the number of entries before the first one that is later than `timestamp_us`."""
    for index, entry in enumerate(history):
        if entry.timestamp_us > timestamp_us:
            return index
    return len(history)


def reconstruct_stage_time(
    initiative: Document, earlier_entries: list[HistoryEntry], later_entries: list[HistoryEntry]
) -> int | None:
    """Return `stageEnteredAt` before `later_entries`. `initiative` has the current value.

    For an initiative that a feed created, `createdAt` means that the caller must derive the value.
    """
    for entry in later_entries:
        if entry.previous_stage_time is not None:
            return entry.previous_stage_time
        if _changes_stage(entry):
            return derive_stage_entered_at(initiative, earlier_entries)
    return initiative.get(STAGE_ENTERED_AT)


def derive_updated_at(record: Document, earlier_entries: list[HistoryEntry]) -> int:
    """Derive `updatedAt` from `earlier_entries`, since an entry does not store the old value."""
    for entry in reversed(earlier_entries):
        if entry.action is Action.UPDATED:
            return entry.truncated_timestamp_us
    if _has_full_history(record, earlier_entries):
        return int(record["createdAt"])
    raise BadInputError(
        f"The history of {record['id']} does not include its last update before that time. "
        "Omit updatedAt.",
        field="asOf",
    )


def derive_stage_entered_at(
    initiative: Document, earlier_entries: list[HistoryEntry]
) -> int | None:
    """Return `stageEnteredAt` after `earlier_entries`, or None if they do not determine it."""
    for entry in reversed(earlier_entries):
        if _changes_stage(entry):
            return entry.truncated_timestamp_us
    if _has_full_history(initiative, earlier_entries):
        return int(initiative["createdAt"])
    return None


def _changes_stage(entry: HistoryEntry) -> bool:
    return any(path == "stage" for path, _, _ in entry.changes)


def _has_full_history(record: Document, history: list[HistoryEntry]) -> bool:
    """Return whether `history` contains every update since `record` was created.

    A batch can create and update a record, so a full history need not start at version 1.
    """
    created_via = record.get(CREATED_VIA, get_default_via(record.get(CREATED_BY)))
    first_version = history[0].version if history else record["version"]
    return created_via != Via.IMPORT or first_version == 1
