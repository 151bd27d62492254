"""Read, compare and edit the JSON values of a record by path."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from salesgraph.storage.model.documents import are_values_equal, value_to_json
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.types import Field, HashType

# The keys from a record to one of its values, such as ("value", "amount").
type Path = tuple[str, ...]


def format_path(path: Path) -> str:
    """Return `path` as history spells it, with the dots and backslashes in a key escaped."""
    return ".".join(key.replace("\\", "\\\\").replace(".", "\\.") for key in path)


def find_field(hash_type: HashType, path: Path) -> Field:
    """Return the field at `path`, or `attributes` for a path inside it."""
    field = hash_type.fields[path[0]]
    if field.hash_type and len(path) > 1:
        return find_field(field.hash_type, path[1:])
    return field


def iter_patch_values(hash_type: HashType, patch: Document) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf of the parsed `patch` as JSON. A null typed object yields null members."""
    for name, value in patch.items():
        field = hash_type.fields[name]
        if field.hash_type:
            members = dict.fromkeys(field.hash_type.input_fields) if value is None else value
            for path, member in iter_patch_values(field.hash_type, members):
                yield (name, *path), member
        else:
            yield from _iter_leaves((name,), value_to_json(field, value))


def _iter_leaves(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _iter_leaves((*path, key), member)
    else:
        yield path, value


def get_value(value: Any, path: Path) -> Any:
    """Return the member of `value` at `path`, or the non-object that setting it would replace."""
    for key in path:
        if not isinstance(value, dict):
            break
        value = value.get(key)
    return value


def replace_value(value: Any, path: Path, member: Any) -> Any:
    """Return a copy of `value` with `member` at `path`. An object without members becomes None."""
    if not path:
        return member
    members = dict(value) if isinstance(value, dict) else {}
    members[path[0]] = replace_value(members.get(path[0]), path[1:], member)
    return {key: item for key, item in members.items() if item is not None} or None


def remove_path(hash_type: HashType | None, data: dict[str, Any], path: Path) -> None:
    """Remove `path` from the input `data`. Nested objects are copied, since retries reuse them."""
    name = path[0]
    if name not in data:
        return
    members = data.pop(name)
    nested_type = hash_type.fields[name].hash_type if hash_type else None
    if len(path) > 1:
        if members is None and nested_type:
            members = dict.fromkeys(nested_type.input_fields)
        members = dict(members)
        remove_path(nested_type, members, path[1:])
        if members:
            data[name] = members


def are_equal(field: Field, first: Any, second: Any) -> bool:
    """Compare two JSON values of `field`. Decimals compare by value, and no tags equals null."""
    if field.type is Decimal and first is not None and second is not None:
        return Decimal(first) == Decimal(second)
    if not field.nested and first in (None, []) and second in (None, []):
        return True
    return are_values_equal(first, second)
