"""Per-line validation of one part (a range of consecutive lines) of an import file.

A part is independent of the rest of its file, so the parts of a large file are validated in
separate processes. `import_file.py` then runs the validations that span lines.
"""

import pickle
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec

from salesgraph.errors import ApiError, BadInputError, quote_value
from salesgraph.jsonl import line_history
from salesgraph.jsonl.line_aliases import ALIASES_KEY, parse_sources
from salesgraph.jsonl.line_history import HISTORY_KEY, ParsedHistory
from salesgraph.limits import Limits
from salesgraph.storage.model import keys, validation
from salesgraph.storage.model.documents import get_defaults
from salesgraph.storage.model.rate_validation import complete_imported_rates
from salesgraph.storage.model.records import ORG, STAGE_ENTERED_AT, Document
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.scalars import decode_json
from salesgraph.storage.model.types import Field, RecordType

# (line number, validated fields including `id`, history, is_complete). `is_complete` means that
# the fields already form a full document, with no null to remove and no default to add.
type NumberedRecord = tuple[int, Document, ParsedHistory | None, bool]
# (line number, field name, record ID). This is a plain tuple, because named tuples pickle slowly.
type FieldOccurrence = tuple[int, str, str]


# The key of the `ExportSummary` on the org's line.
EXPORT_KEY = "export"


class ExportSummary(msgspec.Struct, rename="camel"):
    """What an export states about itself, so that an import can detect its truncation."""

    # The number of lines that follow the org's.
    record_count: Annotated[int, msgspec.Meta(ge=0)]


class Part(NamedTuple):
    """Consecutive lines of an import file."""

    first_line_number: int
    lines: list[str]


@dataclass
class ValidatedPart:
    """The result of validating one `Part`."""

    # An invalid line still reserves its ID, if the ID is well formed.
    ids_by_line: dict[int, str] = field(default_factory=dict)
    errors_by_line: dict[int, str] = field(default_factory=dict)
    # The latest timestamp in each line's history, by line number.
    latest_timestamps: dict[int, int] = field(default_factory=dict)
    # The `_aliases` of each line that has them.
    sources_by_line: dict[int, list[Document]] = field(default_factory=dict)
    has_history: bool = False
    export_summary: ExportSummary | None = None
    # References whose target is not on an earlier line of the part. The ID is the target's.
    references: list[FieldOccurrence] = field(default_factory=list)
    # (unique-index key, value, occurrence). The ID is that of the record with the value.
    unique_entries: list[tuple[str, str, FieldOccurrence]] = field(default_factory=list)
    # A pickled list of `NumberedRecord` per type key.
    pickled_records: dict[str, bytes] = field(default_factory=dict)
    # Instead of there, the records that have a parent in their type's hierarchy.
    dependent_records: dict[str, list[NumberedRecord]] = field(default_factory=dict)


class PartValidator:
    """Validates lines against the model, without access to the database."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self._model = model
        self._limits = limits
        self._fields_by_type = {
            record_type: _get_importable_fields(record_type) for record_type in model.types.values()
        }
        # A placeholder for the org, whose actual defaults are applied when a record is written.
        self._org_defaults = get_defaults(model.org)

    def validate(self, part: Part) -> ValidatedPart:
        validated_part = ValidatedPart()
        records_by_type: dict[str, list[NumberedRecord]] = defaultdict(list)
        types_by_id: dict[str, RecordType] = {}
        for line_number, line in enumerate(part.lines, part.first_line_number):
            if line.isspace():
                continue
            try:
                raw_fields = _decode_json_object(line)
                record_id = raw_fields.pop("id", None)
                record_type = self._resolve_record_type(record_id)
                validated_part.ids_by_line[line_number] = record_id
                types_by_id[record_id] = record_type
                if record_id == ORG and EXPORT_KEY in raw_fields:
                    validated_part.export_summary = _parse_summary(raw_fields.pop(EXPORT_KEY))
                    if not raw_fields:
                        continue
                if ALIASES_KEY in raw_fields:
                    sources = parse_sources(record_type, raw_fields.pop(ALIASES_KEY), self._limits)
                    validated_part.sources_by_line[line_number] = sources
                fields, history, is_complete = self._parse_record(
                    record_type, record_id, raw_fields
                )
                _collect_references(validated_part, line_number, record_type, fields, types_by_id)
            except ApiError as error:
                validated_part.errors_by_line[line_number] = str(error)
                continue
            if history:
                _collect_history(validated_part, line_number, history)
            _collect_unique_entries(validated_part, line_number, record_type, fields)
            record = line_number, fields, history, is_complete
            if record_type.hierarchy and fields.get(record_type.hierarchy.field.name):
                validated_part.dependent_records.setdefault(record_type.key, []).append(record)
            else:
                records_by_type[record_type.key].append(record)
        validated_part.pickled_records = {
            type_key: pickle.dumps(type_records)
            for type_key, type_records in records_by_type.items()
        }
        return validated_part

    def _resolve_record_type(self, record_id: Any) -> RecordType:
        record_type = self._model.find_type(record_id)
        if record_type is None or (record_type is self._model.org and record_id != ORG):
            raise BadInputError(
                f"Expected a type and a key, such as `project:42`, not {quote_value(record_id)}.",
                field="id",
            )
        return record_type

    def _parse_record(
        self, record_type: RecordType, record_id: str, raw_fields: dict[str, Any]
    ) -> tuple[Document, ParsedHistory | None, bool]:
        """Return the line's validated fields, its history, and whether the fields are complete."""
        raw_history = raw_fields.pop(HISTORY_KEY, None)
        fields = validation.parse_input(self._fields_by_type[record_type], raw_fields, self._limits)
        if record_type is self._model.org:
            complete_imported_rates(fields, self._org_defaults)
        # This raises if a required field is missing.
        is_complete = validation.build_document(record_type, fields, self._org_defaults) == fields
        fields["id"] = record_id
        if raw_history is None:
            return fields, None, is_complete
        history = line_history.parse_history(record_type, fields, raw_history, self._limits)
        # A history adds fields, and some of them are null.
        return fields, history, False


def _get_importable_fields(record_type: RecordType) -> dict[str, Field]:
    excluded_names = ("id", STAGE_ENTERED_AT)
    return {
        type_field.name: type_field
        for type_field in record_type.public_fields
        if type_field.name not in excluded_names
    }


def _decode_json_object(line: str) -> dict[str, Any]:
    try:
        raw_fields = decode_json(line)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInputError(f"Each line must be one JSON object ({error}).") from None
    if not isinstance(raw_fields, dict):
        raise BadInputError(f"Each line must be one JSON object, not {quote_value(raw_fields)}.")
    return raw_fields


def _parse_summary(raw_summary: Any) -> ExportSummary:
    try:
        return msgspec.convert(raw_summary, ExportSummary)
    except msgspec.ValidationError as error:
        message = f'Expected an object such as {{"recordCount": 42}} ({error}).'
        raise BadInputError(message, field=EXPORT_KEY) from None


def _collect_references(
    validated_part: ValidatedPart,
    line_number: int,
    record_type: RecordType,
    fields: Document,
    types_by_id: dict[str, RecordType],
) -> None:
    for reference in record_type.references.values():
        target_id = fields.get(reference.field.name)
        if target_id is not None and types_by_id.get(target_id) is not reference.target:
            validation.validate_target_id(reference, target_id)
            validated_part.references.append((line_number, reference.field.name, target_id))


def _collect_history(
    validated_part: ValidatedPart, line_number: int, history: ParsedHistory
) -> None:
    validated_part.has_history = True
    timestamps = [entry.timestamp_us for entry in history.entries]
    if history.known_from is not None:
        timestamps.append(history.known_from)
    if timestamps:
        validated_part.latest_timestamps[line_number] = max(timestamps)


def _collect_unique_entries(
    validated_part: ValidatedPart, line_number: int, record_type: RecordType, fields: Document
) -> None:
    for unique_field in record_type.unique_fields:
        value = fields.get(unique_field.name)
        if value:
            unique_key = keys.get_unique_key(record_type, unique_field, value)
            occurrence = (line_number, unique_field.name, fields["id"])
            validated_part.unique_entries.append((unique_key, value, occurrence))
