"""Conversion between a record's history entries and the `history` key of its JSON line."""

from typing import Any, NamedTuple

import msgspec

from salesgraph.errors import BadInputError, prefix_error_path, quote_value
from salesgraph.limits import Limits
from salesgraph.storage.history import entries, undo
from salesgraph.storage.history.entries import Action, FieldChange, HistoryEntry
from salesgraph.storage.history.feed_state import FeedState
from salesgraph.storage.model import validation
from salesgraph.storage.model.documents import get_defaults, to_json
from salesgraph.storage.model.records import (
    CREATED_BY,
    CREATED_VIA,
    FEED_STATE,
    RESTORED,
    STAGE_ENTERED_AT,
    UPDATED_BY,
    Document,
    Via,
    get_default_via,
)
from salesgraph.storage.model.scalars import SCALARS, format_instant
from salesgraph.storage.model.traits import Instant
from salesgraph.storage.model.types import RecordType

HISTORY_KEY = "history"


class ChangeItem(msgspec.Struct, forbid_unknown_fields=True):
    """One changed field in an UPDATED event."""

    field: str
    old: Any = msgspec.field(name="from")
    new: Any = msgspec.field(name="to")


class HistoryItem(
    msgspec.Struct, kw_only=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True
):
    """One event in a line's `history`. The first is the creation, at the line's `createdAt`."""

    action: Action
    at: str | None = None
    actor_id: str | None = None
    via: Via
    # The record's version before the event. For a creation, its version at the end of that commit.
    version: int = 1
    changes: list[ChangeItem] = []
    other_ids: list[str] = []
    # True if `at` precedes that of the previous item because of clock skew.
    out_of_order: bool = False
    # Only on the org's creation: the time from which the history of initiatives is complete.
    known_from: str | None = None
    # Only for an initiative that a feed created. On an update: the previous value.
    # On the creation: the current value, if it cannot be derived from a change of `stage`.
    stage_entered_at: str | None = None
    # Only on the creation: the bases of feeds that the events do not show.
    feed_state: FeedState | None = None


class ParsedHistory(NamedTuple):
    """The validated content of a line's `history`."""

    entries: list[HistoryEntry]
    # True if no event is missing between the creation and the first entry.
    is_complete: bool
    known_from: int | None


def build_history_items(record: Document, history: list[HistoryEntry]) -> list[HistoryItem]:
    """Return the `history` items for `record`: its creation, then one item per entry."""
    actor_id = record.get(CREATED_BY)
    via = Via(record.get(CREATED_VIA) or get_default_via(actor_id))
    creation = HistoryItem(action=Action.CREATED, actor_id=actor_id, via=via)
    # A batch that creates and updates a record leaves it above version 1, with no entry.
    if via is not Via.IMPORT and (history or record["updatedAt"] == record["createdAt"]):
        creation.version = _get_first_version(record, history)
    stage_time = record.get(STAGE_ENTERED_AT)
    has_feed_stage_time = via is Via.FEED and stage_time is not None
    if has_feed_stage_time and stage_time != undo.derive_stage_entered_at(record, history):
        creation.stage_entered_at = format_instant(record[STAGE_ENTERED_AT])
    if FEED_STATE in record:
        creation.feed_state = FeedState.from_record(record)
    items = [creation]
    previous_timestamp_us = record["createdAt"]
    for entry in history:
        item = HistoryItem(
            action=entry.action,
            at=format_instant(entry.timestamp_us),
            actor_id=entry.actor_id,
            via=Via(entry.via),
            version=entry.version,
            changes=[ChangeItem(*change) for change in entry.changes],
            other_ids=entry.other_ids,
            out_of_order=entry.timestamp_us < previous_timestamp_us,
        )
        if entry.previous_stage_time is not None:
            item.stage_entered_at = format_instant(entry.previous_stage_time)
        items.append(item)
        previous_timestamp_us = entry.timestamp_us
    return items


def _get_first_version(record: Document, history: list[HistoryEntry]) -> int:
    if history:
        return history[0].version
    return int(record.get("version") or 1)


def parse_history(
    record_type: RecordType, fields: Document, raw_history: object, limits: Limits
) -> ParsedHistory:
    """Validate a line's `history`, and add the fields derived from it to `fields`."""
    with prefix_error_path(HISTORY_KEY):
        if not isinstance(raw_history, list):
            raise BadInputError(
                f"Expected a list of events, oldest first, not {quote_value(raw_history)}."
            )
        items = []
        for index, raw_item in enumerate(raw_history):
            with prefix_error_path(index):
                items.append(_parse_item(record_type, raw_item))
                _validate_feed_state(record_type, items[-1], limits)
        creation = HistoryItem(action=Action.CREATED, via=Via.IMPORT)
        first_entry_index = 0
        known_from = None
        if items and items[0].action is Action.CREATED:
            creation = items[0]
            first_entry_index = 1
            with prefix_error_path(0):
                known_from = _validate_creation(fields, creation)
        history: list[HistoryEntry] = []
        for index in range(first_entry_index, len(items)):
            with prefix_error_path(index):
                history.append(_build_entry(record_type, fields, items[index], history, limits))
        if history:
            _validate_last_entry(fields, history[-1])
            if record_type is record_type.model.initiative:
                _validate_earlier_states(record_type, fields, history, first_entry_index)
    is_complete = creation.version == _get_first_version(fields, history)
    _add_derived_fields(record_type, fields, creation, history, is_complete)
    return ParsedHistory(history, is_complete, known_from)


def _parse_item(record_type: RecordType, raw_item: object) -> HistoryItem:
    try:
        item = msgspec.convert(raw_item, HistoryItem)
    except msgspec.ValidationError as error:
        raise BadInputError(f"{error}.") from None
    model = record_type.model
    if item.actor_id is not None:
        with prefix_error_path("actorId"):
            validation.validate_id(model.rep, item.actor_id)
    for other_id in item.other_ids:
        if model.find_type(other_id) is None:
            raise BadInputError(f"{quote_value(other_id)} is not a record id.", field="otherIds")
    if item.version < 1:
        raise BadInputError(f"Expected at least 1, not {item.version}.", field="version")
    if item.changes and item.action is not Action.UPDATED:
        raise BadInputError(
            f"Allowed only on an UPDATED event, not {item.action}.", field="changes"
        )
    if item.other_ids and item.action in (Action.CREATED, Action.UPDATED):
        raise BadInputError(
            f"Allowed only on a DELETED or RESTORED event, not {item.action}.", field="otherIds"
        )
    is_org_creation = record_type is model.org and item.action is Action.CREATED
    if item.known_from is not None and not is_org_creation:
        raise BadInputError("Allowed only on the org's CREATED event.", field="knownFrom")
    if item.stage_entered_at is not None:
        is_feed_creation = item.action is Action.CREATED and item.via is Via.FEED
        is_allowed = is_feed_creation or item.action is Action.UPDATED
        if not is_allowed or STAGE_ENTERED_AT not in record_type.fields:
            message = "Allowed only on an initiative's UPDATED event, or CREATED with `via: feed`."
            raise BadInputError(message, field=STAGE_ENTERED_AT)
        _parse_instant(item.stage_entered_at, STAGE_ENTERED_AT)
    if record_type is model.org and item.action in (Action.DELETED, Action.RESTORED):
        raise BadInputError(f"An org cannot have a {item.action} event.", field="action")
    return item


def _validate_feed_state(record_type: RecordType, item: HistoryItem, limits: Limits) -> None:
    if item.feed_state is None:
        return
    with prefix_error_path("feedState"):
        if item.action is not Action.CREATED:
            raise BadInputError(f"Allowed only on a CREATED event, not {item.action}.")
        for path, value in item.feed_state.base_values.items():
            _parse_change(record_type, ChangeItem(path, None, value), limits)


def _parse_instant(iso_string: str | None, field_name: str) -> int:
    with prefix_error_path(field_name):
        return int(SCALARS[Instant].parse(iso_string))


def _validate_creation(fields: Document, creation: HistoryItem) -> int | None:
    """Validate the CREATED event, and return its `knownFrom` in microseconds, if any."""
    if creation.at is not None and _parse_instant(creation.at, "at") != fields.get("createdAt"):
        raise BadInputError(
            f"Expected the line's createdAt, not {quote_value(creation.at)}. Omit this field.",
            field="at",
        )
    if creation.known_from is None:
        return None
    return _parse_instant(creation.known_from, "knownFrom")


def _build_entry(
    record_type: RecordType,
    fields: Document,
    item: HistoryItem,
    earlier_entries: list[HistoryEntry],
    limits: Limits,
) -> HistoryEntry:
    """Validate `item` against the preceding entries, and convert it to a `HistoryEntry`."""
    for field_name in ("version", "createdAt", "updatedAt"):
        if fields.get(field_name) is None:
            raise BadInputError(f"{field_name} is required on a line whose history has changes.")
    timestamp_us = _parse_instant(item.at, "at")
    # A placeholder for the creation, with logical timestamp 0 and the wall time `createdAt`.
    previous_entry = HistoryEntry(0, -fields["createdAt"], Action.CREATED, None, Via.IMPORT, 1)
    if earlier_entries:
        previous_entry = earlier_entries[-1]
    _validate_event_order(item, timestamp_us, previous_entry)
    changes = []
    for index, change in enumerate(item.changes):
        with prefix_error_path("changes", index):
            changes.append(_parse_change(record_type, change, limits))
    logical_timestamp = max(timestamp_us, previous_entry.logical_timestamp + 1)
    entry = HistoryEntry(
        logical_timestamp,
        logical_timestamp - timestamp_us,
        item.action,
        item.actor_id,
        item.via.value,
        item.version,
    )
    entry.changes = changes
    entry.other_ids = item.other_ids
    if item.stage_entered_at is not None:
        entry.previous_stage_time = _parse_instant(item.stage_entered_at, STAGE_ENTERED_AT)
    if item.action is Action.UPDATED and entry.truncated_timestamp_us > fields["updatedAt"]:
        raise BadInputError(f"{quote_value(item.at)} is after the line's updatedAt.", field="at")
    return entry


def _validate_event_order(
    item: HistoryItem, timestamp_us: int, previous_entry: HistoryEntry
) -> None:
    """Raise unless the action, time and version of `item` can follow `previous_entry`."""
    allowed_actions = [Action.UPDATED, Action.DELETED]
    if previous_entry.action is Action.DELETED:
        allowed_actions = [Action.RESTORED]
    if item.action not in allowed_actions:
        raise BadInputError(f"{item.action} cannot follow {previous_entry.action}.", field="action")
    if timestamp_us < previous_entry.timestamp_us and not item.out_of_order:
        message = (
            f"Out of order: {quote_value(item.at)} is before the {previous_entry.action} event. "
            "List events oldest first."
        )
        raise BadInputError(message, field="at")
    min_version = _get_min_version_after(previous_entry)
    if item.version < min_version:
        message = f"Expected at least {min_version} after the previous event, not {item.version}."
        raise BadInputError(message, field="version")


def _get_min_version_after(entry: HistoryEntry) -> int:
    return entry.version + (entry.action is Action.UPDATED)


def _validate_last_entry(fields: Document, last_entry: HistoryEntry) -> None:
    """Raise unless the history ends in a live record, at or below the line's version."""
    if last_entry.action is Action.DELETED:
        raise BadInputError("The history ends with DELETED, but only live records can be imported.")
    if fields["version"] < _get_min_version_after(last_entry):
        raise BadInputError(
            f"The history reaches version {_get_min_version_after(last_entry)}, "
            f"but the line's version is {fields['version']}."
        )


def _parse_change(record_type: RecordType, change: ChangeItem, limits: Limits) -> FieldChange:
    path_segments = entries.split_path(change.field)
    escaped_segments = [
        segment.replace("\\", "\\\\").replace(".", "\\.") for segment in path_segments
    ]
    # A typed path such as `site.geo.lat` has three segments, regardless of the attribute limit.
    is_too_deep = len(path_segments) > limits.max_attributes_depth + 3
    if not path_segments or is_too_deep or ".".join(escaped_segments) != change.field:
        message = f"Expected a path such as `value.amount`, not {quote_value(change.field)}."
        raise BadInputError(message, field="field")
    with prefix_error_path("from"):
        old_value = _parse_change_value(record_type, path_segments, change.old, limits)
    with prefix_error_path("to"):
        new_value = _parse_change_value(record_type, path_segments, change.new, limits)
    return change.field, old_value, new_value


def _parse_change_value(
    record_type: RecordType, path_segments: list[str], value: Any, limits: Limits
) -> Any:
    """Validate `value` as the input at `path_segments`, and return it in export format."""
    nested_input = value
    for segment in reversed(path_segments):
        nested_input = {segment: nested_input}
    patch = validation.parse_input(record_type.input_fields, nested_input, limits)
    if value is None:
        return None
    for reference in record_type.references.values():
        if reference.field.name in patch:
            validation.validate_target_id(reference, value)
    normalized_value: Any = to_json(record_type, patch)
    for segment in path_segments:
        normalized_value = normalized_value[segment]
    return normalized_value


def _validate_earlier_states(
    record_type: RecordType, fields: Document, history: list[HistoryEntry], first_entry_index: int
) -> None:
    """Raise unless every earlier state is a valid record.

    `pipeline(asOf:)` reconstructs those states by reverting the changes, newest first.
    """
    org_defaults = get_defaults(record_type.model.org)
    null_defaults = dict.fromkeys(org_defaults)
    record = validation.build_document(record_type, fields, org_defaults)
    for index in reversed(range(len(history))):
        with prefix_error_path(first_entry_index + index, "changes"):
            earlier_state = undo.undo_entries(record_type, record, [history[index]])
            # Neither the type's defaults nor the org's apply to an earlier state.
            for field in record_type.required_fields:
                if earlier_state[field.name] is None:
                    raise BadInputError("A value is required.", field=field.name)
            record = validation.build_document(record_type, earlier_state, null_defaults)


def _add_derived_fields(
    record_type: RecordType,
    fields: Document,
    creation: HistoryItem,
    history: list[HistoryEntry],
    is_complete: bool,
) -> None:
    """Set the `fields` that are derived from the history. A null value counts as omitted."""
    fields[CREATED_BY] = creation.actor_id
    if creation.feed_state is not None:
        fields[FEED_STATE] = creation.feed_state.encode()
    # `pipeline(asOf:)` assumes a complete history for any record whose `via` is not IMPORT.
    via = Via.IMPORT
    if is_complete:
        via = creation.via
    if via is not get_default_via(creation.actor_id):
        fields[CREATED_VIA] = via.value
    if is_complete and creation.version > 1:
        fields[UPDATED_BY] = creation.actor_id
    for entry in history:
        if entry.action is Action.UPDATED:
            fields[UPDATED_BY] = entry.actor_id
        elif entry.action is Action.RESTORED:
            fields[RESTORED] = True
    if creation.stage_entered_at is not None:
        fields[STAGE_ENTERED_AT] = _parse_instant(creation.stage_entered_at, STAGE_ENTERED_AT)
    elif STAGE_ENTERED_AT in record_type.fields and fields.get("createdAt") is not None:
        record = fields | {"version": fields.get("version") or 1}
        fields[STAGE_ENTERED_AT] = undo.derive_stage_entered_at(record, history)
