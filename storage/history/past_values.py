"""Computes the past strings of one column, for the rows in which they may differ from today's."""

from collections.abc import Callable, Sequence
from datetime import date
from decimal import Decimal
from itertools import batched
from typing import Any

import numpy as np

from salesgraph.storage.cache.readers import LINK_MARK, ColumnSource
from salesgraph.storage.history import entries, stage_times, trashed_records, undo
from salesgraph.storage.history.entries import Action, HistoryEntry
from salesgraph.storage.history.past_rows import PastRows
from salesgraph.storage.model.attribute_paths import get_value_at_path
from salesgraph.storage.model.documents import to_shallow_document
from salesgraph.storage.model.records import CREATED_BY, CREATED_VIA, STAGE_ENTERED_AT, Document
from salesgraph.storage.model.types import Field, RecordType
from salesgraph.storage.query.columnar.columns import PYTHON_COST, STRINGS_PER_YIELD
from salesgraph.storage.query.expressions import Attribute, StoredField
from salesgraph.storage.query.org_settings import load_org_settings
from salesgraph.storage.transactions import loading

# By source row.
type StringsByRow = dict[int, str | None]

# A history entry does not store the old values of these fields.
_TIME_FIELDS = ("updatedAt", STAGE_ENTERED_AT)
# The fields from which `undo` derives them.
_TIME_INPUT_FIELDS = ("id", "version", "createdAt", CREATED_BY, CREATED_VIA)


async def compute_past_strings(rows: PastRows, source: ColumnSource) -> StringsByRow:
    """Return the past string at `source` for each deleted row and each row where it has changed."""
    path = _get_source_path(source)
    values = {
        row: get_value_at_path(trashed.record, path)
        for row, trashed in enumerate(rows.deleted_records, len(rows.current))
    }
    if path == ("version",):
        values |= rows.past_versions
    values |= await _find_old_values(rows, path)
    encode_value = _build_encoder(rows.current.record_type, source)
    usage = rows.current.snapshot.usage
    usage.add_scan_cost(PYTHON_COST * len(values))
    strings: StringsByRow = {}
    for batch in batched(values.items(), STRINGS_PER_YIELD, strict=False):
        for row, value in batch:
            strings[row] = source.default if value is None else encode_value(value)
        await usage.yield_to_event_loop()
    if path[0] in _TIME_FIELDS:
        strings |= await _derive_times(rows, path[0])
    return strings


def _get_source_path(source: ColumnSource) -> tuple[str, ...]:
    leaf_path = source.field if isinstance(source.field, tuple) else (source.field,)
    return (*source.suffix.split(":")[1:], *leaf_path)


def _build_encoder(record_type: RecordType, source: ColumnSource) -> Callable[[Any], str]:
    """Return a function from a non-null JSON value to its string in the column of `source`.

    An object is encoded as a link without a key, because a column only shows that it is present.
    """
    if isinstance(source.field, tuple):
        attribute = Attribute(source.field)
        return lambda value: LINK_MARK if type(value) is dict else attribute.encode_value(value)
    name, *nested_names = _get_source_path(source)
    field: Field = record_type.fields[name]
    for nested_name in nested_names:
        assert field.hash_type is not None
        field = field.hash_type.fields[nested_name]
    if field.nested:
        return lambda _: LINK_MARK
    if field.type in (str, Decimal, date):
        # Their JSON values are the stored strings.
        return str
    return lambda value: field.scalar.to_text(field.scalar.parse(value))


async def _find_old_values(rows: PastRows, path: tuple[str, ...]) -> dict[int, Any]:
    """Return the JSON value at `path` before each row's first later change that affects it."""
    usage = rows.current.snapshot.usage
    ordinals: dict[int, int] = {}
    values: dict[int, Any] = {}
    # A member was added to the object at `path`, which may or may not have existed before.
    undetermined = object()
    for changed_path, changes in rows.first_changes.items():
        segments = tuple(entries.split_path(changed_path))
        await usage.yield_periodically(PYTHON_COST)
        if segments[: len(path)] != path[: len(segments)]:
            continue
        is_member_change = len(segments) > len(path)
        remaining_path = path[len(segments) :]
        for batch in batched(changes.items(), STRINGS_PER_YIELD, strict=False):
            for row, (ordinal, old_value) in batch:
                if ordinals.get(row, ordinal) < ordinal:
                    continue
                ordinals[row] = ordinal
                if is_member_change:
                    values[row] = undetermined if old_value is None else {}
                elif remaining_path:
                    values[row] = get_value_at_path(old_value, remaining_path)
                else:
                    values[row] = old_value
            await usage.yield_periodically(10 * len(batch))
    undetermined_rows = [row for row, value in values.items() if value is undetermined]
    async for histories in rows.iter_history_batches(np.array(undetermined_rows, np.intp)):
        documents = await _load_last_documents(rows, [row for row, _ in histories])
        for (row, history), document in zip(histories, documents):
            _, later_entries = _split_history(history, rows.timestamp_us)
            past_document = undo.undo_entries(rows.current.record_type, document, later_entries)
            values[row] = get_value_at_path(past_document, path)
    return values


def _split_history(
    history: list[HistoryEntry], timestamp_us: int
) -> tuple[list[HistoryEntry], list[HistoryEntry]]:
    earlier_count = undo.count_entries_until(history, timestamp_us)
    return history[:earlier_count], history[earlier_count:]


async def _load_last_documents(rows: PastRows, source_rows: list[int]) -> list[Document]:
    """Return the whole current document of each row, or the last one of a deleted record."""
    snapshot, record_type = rows.current.snapshot, rows.current.record_type
    live_rows = [row for row in source_rows if row < len(rows.current)]
    live_ids = [key.id for key in rows.get_record_keys(live_rows)]
    records = await loading.load_records(snapshot, record_type, live_ids)
    documents = dict(zip(live_rows, map(to_shallow_document, records)))
    await loading.load_nested_objects(snapshot, record_type, list(documents.values()))
    return [documents.get(row) or _parse_deleted_document(rows, row) for row in source_rows]


def _parse_deleted_document(rows: PastRows, source_row: int) -> Document:
    trashed = rows.deleted_records[source_row - len(rows.current)]
    return trashed_records.parse_document(rows.current.record_type, trashed.record)


async def _load_partial_documents(
    rows: PastRows, source_rows: list[int], field_names: Sequence[str]
) -> list[Document]:
    """Like `_load_last_documents`, but read only `field_names` of a live record, from columns."""
    current = rows.current
    live_rows = [row for row in source_rows if row < len(current)]
    documents: dict[int, Document] = {row: {} for row in live_rows}
    expressions = [StoredField((current.record_type.fields[name],)) for name in field_names]
    for expression, column in zip(expressions, await current.load_columns(expressions)):
        strings = column.dictionary.strings.take(column.codes[live_rows]).to_pylist()
        for document, string in zip(documents.values(), strings):
            if string is not None:
                document[expression.name] = expression.decode_value(string)
    return [documents.get(row) or _parse_deleted_document(rows, row) for row in source_rows]


async def _derive_times(rows: PastRows, field_name: str) -> StringsByRow:
    """Derive `updatedAt` or `stageEnteredAt` from the full history of each changed row."""
    snapshot, record_type = rows.current.snapshot, rows.current.record_type
    input_names = [*_TIME_INPUT_FIELDS, field_name]
    if field_name == STAGE_ENTERED_AT:
        input_names += "stage", "closeDate"
    time_zone = (await load_org_settings(snapshot)).zone.key
    changed_rows = np.fromiter(rows.past_versions, np.intp)
    changed_rows = changed_rows[~(rows.is_created_later | rows.was_trashed)[changed_rows]]
    strings: StringsByRow = {}
    async for histories in rows.iter_history_batches(changed_rows, is_full=True):
        documents = await _load_partial_documents(rows, [row for row, _ in histories], input_names)
        for (row, history), document in zip(histories, documents):
            earlier_entries, later_entries = _split_history(history, rows.timestamp_us)
            document = undo.undo_entries(record_type, document, later_entries)
            if field_name == STAGE_ENTERED_AT:
                document[field_name] = undo.reconstruct_stage_time(
                    document, earlier_entries, later_entries
                )
                if stage_times.has_default_stage_time(document):
                    stage_times.set_derived_stage_time(document, time_zone)
            elif any(entry.action is Action.UPDATED for entry in later_entries):
                document[field_name] = undo.derive_updated_at(document, earlier_entries)
            time_us = document.get(field_name)
            strings[row] = None if time_us is None else str(time_us)
            await snapshot.usage.yield_periodically(2 * PYTHON_COST)
    return strings
