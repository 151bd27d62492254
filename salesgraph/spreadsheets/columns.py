"""The columns of a record type's sheet, derived from the model, and their cell values."""

from collections.abc import Collection, Iterator
from typing import Any

from salesgraph.spreadsheets import cells
from salesgraph.spreadsheets.cells import Cell, Timestamp
from salesgraph.storage.model.documents import value_to_json
from salesgraph.storage.model.indexes import ATTRIBUTES
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.traits import FieldOptions, Instant, Tags
from salesgraph.storage.model.types import Field, FieldPath, HashType, RecordType, Reference
from salesgraph.storage.query.expressions import Attribute

# The key path of one value in a record's attributes.
type AttributePath = tuple[str, ...]

ID_HEADER = "salesgraphId"
# The last columns. A feed stores none of them.
METADATA_FIELDS = ("createdAt", "updatedAt", "version")


class FieldColumn:
    """The column of the model field at `path`, such as `address.city`."""

    def __init__(self, header: str, *path: Field) -> None:
        self.header = header
        self.path = path

    def get_cells(self, records: list[Document]) -> list[Cell]:
        values: list[Any] = records
        for field in self.path:
            name = field.name
            values = [parent.get(name) if parent else None for parent in values]
        if field.type is Instant:
            return [None if value is None else Timestamp(value) for value in values]
        if field.type is Tags:
            return [(value and cells.format_tags(value)) or None for value in values]
        if field.type is FieldOptions:
            return [
                cells.format_json(value_to_json(field, value)) if value else None
                for value in values
            ]
        return values


class AttributeColumn:
    """The column of the attribute at `path`. A list or an unexpanded object is written as JSON."""

    def __init__(self, path: AttributePath) -> None:
        self.header = Attribute(path).name
        self.path = path

    def get_cells(self, records: list[Document]) -> list[Cell]:
        return [self._get_cell(record) for record in records]

    def _get_cell(self, record: Document) -> Cell:
        value: Any = record.get(ATTRIBUTES)
        for key in self.path:
            if not isinstance(value, dict):
                return None
            value = value.get(key)
        if _has_nested_columns(self.path, value):
            return None
        if isinstance(value, dict | list):
            return cells.format_json(value)
        return value  # type: ignore[no-any-return]


class NameColumn:
    """The column with the name of a reference's target, included for readability."""

    def __init__(self, reference: Reference) -> None:
        self.header = reference.name + "Name"
        self.reference = reference

    def get_target_ids(self, records: list[Document]) -> list[str | None]:
        name = self.reference.field.name
        return [record.get(name) for record in records]


type Column = FieldColumn | AttributeColumn | NameColumn


def build_columns(
    record_type: RecordType, attributes: Collection[AttributePath] = ()
) -> list[Column]:
    """Return the columns for `record_type`, including one for each path in `attributes`."""
    fields = record_type.fields
    references = {reference.field: reference for reference in record_type.references.values()}
    columns: list[Column] = [FieldColumn(ID_HEADER, fields["id"])]
    for path in _iter_input_paths(record_type):
        columns.append(FieldColumn(FieldPath(*path).name, *path))
        if path[0] in references:
            name_column = NameColumn(references[path[0]])
            # A custom type may have a field with the same name.
            if name_column.header not in fields:
                columns.append(name_column)
    columns += [AttributeColumn(path) for path in sorted(attributes)]
    columns += [FieldColumn(name, fields[name]) for name in METADATA_FIELDS]
    return columns


def _iter_input_paths(hash_type: HashType, *prefix: Field) -> Iterator[tuple[Field, ...]]:
    for field in hash_type.input_fields.values():
        if field.hash_type:
            yield from _iter_input_paths(field.hash_type, *prefix, field)
        elif not field.nested:
            yield (*prefix, field)


def iter_attribute_paths(attributes: dict[str, Any], *prefix: str) -> Iterator[AttributePath]:
    """Yield the path of each column that `attributes` requires."""
    for key, value in attributes.items():
        path = (*prefix, key)
        if _has_nested_columns(path, value):
            yield from iter_attribute_paths(value, *path)
        else:
            yield path


def _has_nested_columns(path: AttributePath, value: object) -> bool:
    """Return whether `value` is an object that is expanded into one column per key.

    It is not if its key ends with a backslash, which would escape the dot in the nested headers.
    """
    return isinstance(value, dict) and bool(value) and not path[-1].endswith("\\")
