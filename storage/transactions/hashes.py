"""Encoding of a record as linked Redis hashes, and the commands that apply their difference."""

from collections.abc import Container
from itertools import chain
from typing import Any

import msgspec

from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import Reader
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import ORG, PARTITION, Document
from salesgraph.storage.model.types import HashType, RecordType
from salesgraph.storage.transactions.commands import CommandBuffer, RecordChange

# For each key, its fields and the reader that decodes them.
type Hashes = dict[str, tuple[dict[str, str], Reader]]


def add_change_hashes(
    commands: CommandBuffer, change: RecordChange, old_hashes: Hashes, new_hashes: Hashes
) -> None:
    """Add the hashes of the record before `change` to `old_hashes`, and after to `new_hashes`.

    For an update, add the commands for the record's own hash, whose changed fields are known.
    """
    record_type = change.record_type
    changed_fields = change.changed_fields
    if change.before and (
        changed_fields is None or not record_type.linked_field_names.isdisjoint(changed_fields)
    ):
        add_hashes(old_hashes, record_type, change.before, changed_fields)
    if change.after:
        add_hashes(new_hashes, record_type, change.after, changed_fields)
    if changed_fields is None:
        return
    key = change.record_id
    fields, _ = old_hashes[key] = new_hashes[key]
    arguments: list[str] = []
    for name in changed_fields:
        if name in fields:
            arguments += name, fields[name]
        else:
            commands.add("HDEL", key, name)
    commands.add_variadic("HSET", key, arguments)


def write_hashes(commands: CommandBuffer, old_hashes: Hashes, new_hashes: Hashes) -> None:
    """Add the DEL, HDEL and HSET commands that turn `old_hashes` into `new_hashes`."""
    for key in old_hashes:
        if key not in new_hashes:
            commands.add("DEL", key)
    for key, (fields, _) in new_hashes.items():
        if key in old_hashes:
            old_fields = old_hashes[key][0]
            if old_fields is fields:
                continue
            commands.add_variadic("HDEL", key, list(old_fields.keys() - fields.keys()))
            fields = {
                name: encoded_value
                for name, encoded_value in fields.items()
                if old_fields.get(name) != encoded_value
            }
        commands.add_variadic("HSET", key, list(chain.from_iterable(fields.items())))


def add_hashes(
    hashes: Hashes,
    record_type: RecordType,
    record: Document,
    field_names: Container[str] | None = None,
) -> None:
    """Add the record's own hash, one for each nested object, and one for each unique value.

    If `field_names` is set, omit the nested objects and unique values of all other fields.
    """
    if field_names is None:
        field_names = record
    record_id = record["id"]
    fields = _add_typed_hash(hashes, record_type, record_id, record, field_names)
    if fields[PARTITION] == ORG:
        del fields[PARTITION]
    for field in record_type.unique_fields:
        if field.name in field_names and field.name in record:
            unique_key = keys.get_unique_key(record_type, field, record[field.name])
            hashes[unique_key] = {"id": record_id}, readers.FIELDS


def _add_typed_hash(
    hashes: Hashes, hash_type: HashType, key: str, document: Document, field_names: Container[str]
) -> dict[str, str]:
    fields = document.copy()
    for name, encode_value in hash_type.text_encoders:
        if name in fields:
            fields[name] = encode_value(fields[name])
    for field in hash_type.nested_fields:
        value = fields.get(field.name)
        # A shallow document already has a link.
        if type(value) is not dict:
            continue
        link = fields[field.name] = f"{key}:{field.name}"
        if field.name not in field_names:
            continue
        if field.hash_type:
            _add_typed_hash(hashes, field.hash_type, link, value, value)
        else:
            _add_free_form_hash(hashes, link, value)
    hashes[key] = fields, readers.get_reader(hash_type)
    return fields


def _add_free_form_hash(hashes: Hashes, key: str, members: dict[str, Any]) -> None:
    fields = {}
    for name, value in members.items():
        if isinstance(value, dict):
            link = keys.get_nested_key(key, name)
            fields[name] = readers.LINK_MARK + link
            _add_free_form_hash(hashes, link, value)
        else:
            fields[name] = msgspec.json.encode(value).decode()
    hashes[key] = fields, readers.FREE_FORM
