"""Converts between internal values and the Python values that user resolvers receive and return.

The built-in scalars leave inputs as JSON, which storage parses, and serialize a DateTime from
microseconds. A stored record contains links for its Money, Address and attributes, and microseconds
for its timestamps. User code works with the Python types that the schema declares.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cache
from typing import Any

import msgspec
from graphql import get_nullable_type, is_input_object_type, is_list_type
from msgspec.structs import force_setattr

from salesgraph.storage.cache.readers import get_reader
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.scalars import EPOCH, MICROSECOND, ExactNumber, get_scalar
from salesgraph.storage.model.traits import Instant, Tags
from salesgraph.storage.model.types import Field, HashType
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# Below this, in the year 2106, a float of seconds has an error of less than 0.25 microseconds.
_MAX_FLOAT_TIMESTAMP_US = 2**32 * 10**6


def parse_arguments(values: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Convert field arguments or an input object to a Python copy that the resolver may mutate."""
    return {name: _parse_value(value, fields[name].type) for name, value in values.items()}


def _parse_value(value: Any, type_: Any) -> Any:
    type_ = get_nullable_type(type_)
    if is_list_type(type_) and isinstance(value, list):
        return [_parse_value(item, type_.of_type) for item in value]
    if is_input_object_type(type_) and isinstance(value, dict):
        return parse_arguments(value, type_.fields)
    # A default is already a Python value and needs no parsing.
    if isinstance(value, str | int | float):
        match str(type_):
            case "Date":
                return get_scalar(date).parse(value)
            case "DateTime":
                return datetime.fromisoformat(str(value))
            case "Decimal":
                return get_scalar(Decimal).parse(value)
    return _to_builtin_json(value)


def _to_builtin_json(value: Any) -> Any:
    if isinstance(value, ExactNumber):
        return float(value)
    if type(value) is list:
        return [_to_builtin_json(item) for item in value]
    if type(value) is dict:
        return {name: _to_builtin_json(member) for name, member in value.items()}
    return value


def serialize_leaf(value: Any, type_: Any) -> Any:
    """Serialize a value of the scalar or enum `type_` to JSON. Raise an error if it is invalid."""
    if type_.name == "DateTime" and isinstance(value, datetime):
        value = get_scalar(Instant).parse(value.isoformat())
    elif type_.name == "Date":
        value = get_scalar(date).parse(str(value))
    elif type_.name == "Decimal":
        value = Decimal(str(value))
    return msgspec.to_builtins(type_.coerce_output_value(value))


async def hydrate_records(snapshot: ReadTransaction, objects: Sequence[Any]) -> list[Any]:
    """Return `objects` with each record replaced by a copy with loaded, user-facing values."""
    records_by_class: dict[type, dict[str, Record]] = {}
    for cls in set(map(type, objects)):
        if issubclass(cls, Record):
            records_by_class[cls] = {item.id: item for item in objects if type(item) is cls}
    copies: dict[str, Record] = {}
    for records in records_by_class.values():
        record_type = snapshot.model.get_type(next(iter(records)))
        copies.update(zip(records, await hydrate_structs(snapshot, record_type, records.values())))
    return [copies[item.id] if type(item) in records_by_class else item for item in objects]


@cache
def _find_converted_attributes(hash_type: HashType) -> tuple[list[str], list[str], list[Field]]:
    """Return the names of the timestamp attributes, those of the tags, and the nested fields."""
    fields = hash_type.public_fields
    return (
        [field.attribute for field in fields if field.type is Instant],
        [field.attribute for field in fields if field.type is Tags],
        [field for field in fields if field.nested],
    )


async def hydrate_structs(
    snapshot: ReadTransaction, hash_type: HashType, structs: Iterable[Any]
) -> list[Any]:
    """Return a copy of each of `structs` with loaded, user-facing values."""
    timestamp_names, tag_names, nested_fields = _find_converted_attributes(hash_type)
    copies = []
    for struct in structs:
        struct = struct.__copy__()
        for name in timestamp_names:
            timestamp_us = getattr(struct, name)
            if timestamp_us is not None:
                force_setattr(struct, name, convert_timestamp(timestamp_us))
        for name in tag_names:
            force_setattr(struct, name, list(getattr(struct, name)))
        copies.append(struct)
    for field in nested_fields:
        if any(map(field.get, copies)):
            for struct, value in zip(copies, await _load_nested_values(snapshot, field, copies)):
                force_setattr(struct, field.attribute, value)
    return copies


def convert_timestamp(timestamp_us: int) -> datetime:
    # The conversion from a float is several times faster, and rounds to the exact microsecond.
    if 0 <= timestamp_us < _MAX_FLOAT_TIMESTAMP_US:
        return datetime.fromtimestamp(timestamp_us / 1e6, UTC)
    return EPOCH + timestamp_us * MICROSECOND


async def _load_nested_values(
    snapshot: ReadTransaction, field: Field, structs: list[Any]
) -> list[Any]:
    if not field.hash_type:
        attribute_values = await loading.load_attribute_values(snapshot, structs, ())
        return await loading.expand_links(snapshot, attribute_values)
    links = [field.get(struct) for struct in structs]
    nested_structs = await loading.load_optional(snapshot, get_reader(field.hash_type), links)
    copies = iter(await hydrate_structs(snapshot, field.hash_type, filter(None, nested_structs)))
    return [struct and next(copies) for struct in nested_structs]
