"""Copies the values of a merge's source to its target, and removes them again on undo."""

from collections.abc import Container

from salesgraph.storage.history.trashed_records import Merge
from salesgraph.storage.model.documents import are_values_equal
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.traits import Tags
from salesgraph.storage.model.types import RecordType

ATTRIBUTES = "attributes"


def fill_values(
    record_type: RecordType,
    target: Document,
    source: Document,
    excluded_fields: Container[str],
    merge: Merge,
) -> None:
    """Fill the null fields and attributes of `target`, and unite lists. Record that in `merge`."""
    for name, field in record_type.input_fields.items():
        if name not in source or name == "externalId" or name in excluded_fields:
            continue
        value = source[name]
        if field.type is Tags:
            items = dict.fromkeys(target.get(name, ()))
            if indexes := [index for index, item in enumerate(value) if item not in items]:
                target[name] = Tags([*target.get(name, ()), *(value[index] for index in indexes)])
                merge.added_item_indexes[name] = indexes
        elif name == ATTRIBUTES:
            attributes = target.get(name, {})
            merge.filled_attributes = [
                key for key in value if value[key] is not None and attributes.get(key) is None
            ]
            if merge.filled_attributes:
                target[name] = attributes | {key: value[key] for key in merge.filled_attributes}
        elif name not in target:
            target[name] = value
            merge.filled_fields.append(name)


def remove_filled_values(target: Document, source: Document, merge: Merge) -> None:
    """Remove from `target` each value that `merge` copied, if it still equals that of `source`."""
    _remove_equal_members(target, source, merge.filled_fields)
    if attributes := dict(target.get(ATTRIBUTES, {})):
        _remove_equal_members(attributes, source.get(ATTRIBUTES, {}), merge.filled_attributes)
        target[ATTRIBUTES] = attributes
        if not attributes:
            del target[ATTRIBUTES]
    for name, indexes in merge.added_item_indexes.items():
        if name in target:
            index_set = set(indexes)
            added = {item for index, item in enumerate(source.get(name, ())) if index in index_set}
            target[name] = Tags(item for item in target[name] if item not in added)


def _remove_equal_members(target: Document, source: Document, names: list[str]) -> None:
    for name in names:
        if name in target and are_values_equal(target[name], source.get(name)):
            del target[name]
