"""Conversion of decoded hashes to documents and of documents to JSON, and document comparison."""

from datetime import date
from typing import Any, cast

import msgspec

from salesgraph.storage.model.records import Document, Stored
from salesgraph.storage.model.types import Field, HashType, RecordType


def to_shallow_document(stored: Stored) -> Document:
    """Convert one decoded hash to a document. Its nested objects remain links."""
    pairs = zip(stored.__struct_encode_fields__, msgspec.structs.astuple(stored))
    return {name: value for name, value in pairs if value is not None}


def to_json(
    hash_type: HashType, document: Document, include_hidden: bool = False
) -> dict[str, Any]:
    """Convert `document` to the JSON form that a line of an import file uses."""
    fields = hash_type.fields.values() if include_hidden else hash_type.public_fields
    return {
        field.name: value_to_json(field, document[field.name])
        for field in fields
        if document.get(field.name) is not None
    }


def value_to_json(field: Field, value: Any) -> Any:
    if value is None:
        return None
    if field.hash_type:
        return to_json(field.hash_type, value)
    if field.scalar.to_json:
        return field.scalar.to_json(value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, tuple):
        return list(value)
    return value


def find_changed_fields(before: Document, after: Document) -> list[str]:
    """Return the names of the fields that may differ between `before` and `after`.

    Values are compared by identity, because `1 == True` in Python but not in Redis. An update
    copies the other values by reference.
    """
    field_names = [name for name, value in after.items() if before.get(name) is not value]
    if len(before | after) > len(after):
        field_names += [name for name in before if name not in after]
    return field_names


def are_values_equal(first: Any, second: Any) -> bool:
    """Compare numbers by value (3.0 equals 3.00). Unlike with `==`, true does not equal 1."""
    if first != second:
        return False
    if isinstance(first, dict):
        return all(are_values_equal(value, second[name]) for name, value in first.items())
    if isinstance(first, list):
        return all(map(are_values_equal, first, second))
    return isinstance(first, bool) == isinstance(second, bool)


def reuse_equal_values[T](old: T, new: T) -> T:
    """Return `old` if `new` equals it, otherwise `new` with its equal members taken from `old`.

    An equal number thus keeps its stored scale, and history does not list it as a change.
    """
    if type(new) is str:
        return old if old == new else new
    if old is new or are_values_equal(old, new):
        return old
    if isinstance(old, dict) and isinstance(new, dict):
        members = {name: reuse_equal_values(old.get(name), value) for name, value in new.items()}
        return cast(T, members)
    return new


def get_defaults(record_type: RecordType) -> Document:
    """Return the default of each required field, or None for a field that has no default."""
    return {field.name: field.default for field in record_type.required_fields}


def get_input_values(record_type: RecordType, record: Document) -> Document:
    """Return `record` without the fields that the server manages."""
    return {name: value for name, value in record.items() if name in record_type.input_fields}
