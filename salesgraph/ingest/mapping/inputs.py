"""Build an upsert input from the parsed values of one row."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import compress, repeat
from types import NoneType

from salesgraph.ingest.mapping.fields import NAME_PARTS, FeedFields, ReferenceLookup
from salesgraph.spreadsheets.revisions import SheetRevision
from salesgraph.storage.model.records import Document
from salesgraph.storage.records.operations import RecordInput

# The input key for a partial or fallback name. It names a new record, but never renames one.
NAME_IF_NEW = "nameIfNew"
# The input key for the `SheetRevision` of an exported row.
REVISION = "_revision"
# The fields whose value is used as the name of a record that has none, in priority order.
_FALLBACK_NAME_FIELDS = ("email", "website", "phone")
NAME_SOURCES = ("name", *NAME_PARTS, *_FALLBACK_NAME_FIELDS)
# The types of the values that are null, or that `clear_empty_objects` may replace with null.
_NULLABLE_TYPES = frozenset([NoneType, dict])
_POSTCODE_SUFFIX = ".postalCode"
# Salesforce exports these ids for an empty reference.
NULL_IDS = {"000000000000000", "000000000000000AAA"}
_FIVE_DIGIT_POSTCODE_COUNTRIES = {
    "us",
    "usa",
    "united states",
    "de",
    "germany",
    "fr",
    "france",
    "it",
    "italy",
    "es",
    "spain",
}


@dataclass(slots=True)
class Change:
    """A pending upsert: a row's input and the stored record that it matched."""

    line: int
    data: RecordInput
    # The row's `salesgraphId` value.
    provided_id: str | None = None
    # The id of the matched record, or None for a new record.
    record_id: str | None = None
    stored: Document = field(default_factory=dict)
    # Reported only if the row is accepted.
    warnings: list[str] = field(default_factory=list)
    # Set if the row is from an exported sheet.
    revision: SheetRevision | None = None


class InputBuilder:
    """Builds upsert inputs. `paths` maps each column's field to its key path in the input."""

    def __init__(self, fields: FeedFields, paths: dict[str, tuple[str, ...]]) -> None:
        self._fields = fields
        # Sorted, so that an object precedes its nested fields.
        self._nested_paths = {name: paths[name] for name in sorted(paths) if len(paths[name]) > 1}
        self._lookups = [
            lookup for lookup in fields.lookups_by_name.values() if lookup.name in paths
        ]
        self._required_names = _get_required_names(fields, paths)
        self._postcode_fields = [
            name for name in paths if name in fields.stored and _POSTCODE_SUFFIX in name
        ]

    def build_input(self, values: RecordInput, warn: Callable[[str], None]) -> RecordInput:
        """Convert the flat `values` to a nested upsert input in place, and return it."""
        if not values.get("name"):
            _set_derived_name(values)
        for part in self._fields.name_parts:
            values.pop(part, None)
        for name in self._required_names:
            if values.get(name) is None:
                values.pop(name, None)
        for lookup in self._lookups:
            if values.get(lookup.name):
                self._normalize_reference(lookup, values, warn)
        for name in self._postcode_fields:
            country = values.get(name.replace(_POSTCODE_SUFFIX, ".country"))
            if _is_postcode_too_short(values.get(name), country):
                warn(
                    "The postcode is too short for its country. "
                    "A spreadsheet may have dropped a leading zero."
                )
        for name, path in self._nested_paths.items():
            if name in values:
                _set_nested_value(values, path, values.pop(name))
        return values

    def _normalize_reference(
        self, lookup: ReferenceLookup, values: RecordInput, warn: Callable[[str], None]
    ) -> None:
        """Clean the value of `lookup`, and move an email or a salesgraph id to its own lookup."""
        text = values[lookup.name]
        reference = lookup.reference
        if lookup.target_field.name == "name" and "@" in text:
            email_lookup = reference.name + "Email"
            if email_lookup in self._fields.lookups_by_name and not values.get(email_lookup):
                values[email_lookup] = values.pop(lookup.name)
        elif lookup.target_field.name == "externalId":
            first_id, _, other_ids = text.partition(";")
            values[lookup.name] = first_id.strip()
            if first_id in NULL_IDS:
                values[lookup.name] = None
            elif ":" in first_id and reference.target.model.find_type(first_id) is reference.target:
                # The value is a salesgraph id, under a header such as `Rep ID`.
                values[reference.field.name] = values.pop(lookup.name)
            if other_ids:
                warn(f"The row names several {reference.target.plural}, and the first is taken.")


def clear_empty_objects(patch: RecordInput, stored: Document) -> None:
    """Replace each nested object in `patch` whose values would all be null with null, or omit it.

    If all address cells are empty, the record has no address, rather than an empty one.
    """
    for name in list(compress(patch, map(isinstance, patch.values(), repeat(dict)))):
        nested = patch[name]
        if _NULLABLE_TYPES.isdisjoint(map(type, nested.values())):
            continue
        stored_nested = stored.get(name)
        if not isinstance(stored_nested, dict):
            stored_nested = {}
        nested = dict(nested)
        clear_empty_objects(nested, stored_nested)
        if any(value is not None for value in (stored_nested | nested).values()):
            patch[name] = nested
        elif stored_nested:
            patch[name] = None
        else:
            del patch[name]


def _get_required_names(fields: FeedFields, columns: Collection[str]) -> list[str]:
    """Return the required fields in `columns`.

    An empty cell for one keeps the stored value, or sets the default on a new record.
    """
    return [field.name for field in fields.record_type.required_fields if field.name in columns]


def derive_name(values: RecordInput) -> str | None:
    """Return the name that a new record with `values` would get."""
    return values.get("name") or _join_name_parts(values) or _get_fallback_name(values)


def _join_name_parts(values: RecordInput) -> str:
    return f"{values.get('firstName') or ''} {values.get('lastName') or ''}".strip()


def _get_fallback_name(values: RecordInput) -> str | None:
    return next((values[name] for name in _FALLBACK_NAME_FIELDS if values.get(name)), None)


def _set_derived_name(values: RecordInput) -> None:
    """Derive the name from other `values`. It is required, so an empty cell does not clear it."""
    values.pop("name", None)
    full_name = _join_name_parts(values)
    if full_name and "firstName" in values and "lastName" in values:
        values["name"] = full_name
    else:
        values[NAME_IF_NEW] = full_name or _get_fallback_name(values)


def _is_postcode_too_short(postcode: str | None, country: str | None) -> bool:
    if not postcode or len(postcode) >= 5 or not postcode.isdigit():
        return False
    return (country or "").lower() in _FIVE_DIGIT_POSTCODE_COUNTRIES


def _set_nested_value(values: RecordInput, path: tuple[str, ...], value: object) -> None:
    """Set `value` at `path` in `values`. None does not overwrite an ancestor's non-object value."""
    parent = values
    for key in path[:-1]:
        if not isinstance(parent.get(key), dict):
            if value is None and parent.get(key) is not None:
                return
            parent[key] = {}
        parent = parent[key]
    parent[path[-1]] = value
