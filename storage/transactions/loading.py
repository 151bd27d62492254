"""Batched loading of records, their nested objects and their lists."""

from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, Protocol

from salesgraph.accessors import compile_column_reader
from salesgraph.concurrency import gather_eagerly
from salesgraph.limits import RequestUsage
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead, Key, NestedHashKey, Reader
from salesgraph.storage.model import keys
from salesgraph.storage.model.attribute_paths import get_value_at_path
from salesgraph.storage.model.documents import to_shallow_document
from salesgraph.storage.model.records import Document, Record
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.types import Field, HashType, RecordType

type LoadCoroutine = Coroutine[Any, Any, list[Any]]

# The size charged for each member of a free-form object, against the limit on bytes read.
_BYTES_PER_MEMBER = 64


class ValueSource(Protocol):
    """A source of stored values: a `ReadTransaction`, or an export's `OrgCopy`."""

    @property
    def model(self) -> Model: ...

    @property
    def usage(self) -> RequestUsage: ...

    async def load(self, reader: Reader, keys: Sequence[Key]) -> list[Any]:
        """Return the value of each key, in order."""


def load_optional(
    source: ValueSource, reader: Reader, links: Sequence[str | None]
) -> LoadCoroutine:
    """Like `source.load`, but return None for each of `links` that is None."""
    if all(links):
        return source.load(reader, links)  # type: ignore[arg-type]
    return _load_skipping_nulls(source, reader, links)


async def _load_skipping_nulls(
    source: ValueSource, reader: Reader, links: Sequence[str | None]
) -> list[Any]:
    loaded = iter(await source.load(reader, [link for link in links if link]))
    return [next(loaded) if link else None for link in links]


def load_records(
    source: ValueSource, record_type: RecordType, ids: Sequence[str | None]
) -> LoadCoroutine:
    """Load records of one type, with None for a missing one. They count toward request limits."""
    source.usage.count_records(len(ids))
    return load_optional(source, readers.get_reader(record_type), ids)


async def load_mixed_records(source: ValueSource, ids: Sequence[str]) -> list[Record | None]:
    """Like `load_records`, for `ids` of any types."""
    get_type = source.model.get_type
    ids_by_type: dict[RecordType, list[str]] = {}
    for record_id in ids:
        ids_by_type.setdefault(get_type(record_id), []).append(record_id)
    type_loads = [
        load_records(source, record_type, type_ids) for record_type, type_ids in ids_by_type.items()
    ]
    batches = await gather_eagerly(type_loads)
    records_by_id: dict[str, Record | None] = {}
    for type_ids, batch in zip(ids_by_type.values(), batches):
        records_by_id.update(zip(type_ids, batch))
    return [records_by_id[record_id] for record_id in ids]


async def find_ids_by_unique_value(
    source: ValueSource, record_type: RecordType, field: Field, values: Iterable[str]
) -> list[str | None]:
    """Return the id of the record that has each of `values` in the unique `field`, or None."""
    unique_keys = [keys.get_unique_key(record_type, field, value) for value in values]
    unique_entries = await source.load(readers.FIELDS, unique_keys)
    return [unique_entry and unique_entry["id"] for unique_entry in unique_entries]


async def load_field_values(
    source: ValueSource, owners: Sequence[Any], path: Sequence[Field]
) -> list[Any]:
    """Return the value at `path` in each of `owners`, loading nested objects as needed."""
    values: Any = owners
    for field in path:
        if values is owners:
            values = compile_column_reader(field, field.attribute)(values)
        else:
            # A nested object may be missing.
            get_value = field.get
            values = [value and get_value(value) for value in values]
        if field.hash_type:
            values = await load_optional(source, readers.get_reader(field.hash_type), values)
    return values  # type: ignore[no-any-return]


async def load_attribute_values(
    source: ValueSource, owners: Sequence[Record], path: Sequence[str]
) -> list[Any]:
    """Return the attribute at `path` in each of `owners`, with a `NestedHashKey` for an object.

    The innermost hash is read directly. Its ancestors are loaded only if it does not exist.
    """
    if not path:
        return [owner.attributes and NestedHashKey(owner.attributes) for owner in owners]
    suffix = "".join(keys.get_nested_key("", segment) for segment in path[:-1])
    links = [owner.attributes and owner.attributes + suffix for owner in owners]
    objects = await load_optional(source, readers.FREE_FORM, links)
    values = [members.get(path[-1]) if members else None for members in objects]
    if len(path) > 1 and not all(objects):
        missing_indexes = [
            index for index, members in enumerate(objects) if links[index] and not members
        ]
        array_values = await _load_values_in_arrays(
            source, [owners[index] for index in missing_indexes], path
        )
        for index, value in zip(missing_indexes, array_values):
            values[index] = value
    return values


async def _load_values_in_arrays(
    source: ValueSource, owners: Sequence[Record], path: Sequence[str]
) -> list[Any]:
    """Return the value at `path` in each of `owners`, if an array precedes the last segment."""
    values: list[Any] = [None] * len(owners)
    links = {index: str(owner.attributes) for index, owner in enumerate(owners)}
    for depth, segment in enumerate(path[:-1], start=1):
        objects = await source.load(readers.FREE_FORM, list(links.values()))
        members = {
            index: nested_object.get(segment) for index, nested_object in zip(links, objects)
        }
        links = {
            index: str(member) for index, member in members.items() if type(member) is NestedHashKey
        }
        for index, member in members.items():
            if type(member) is list:
                values[index] = get_value_at_path(member, path[depth:])
                await source.usage.yield_periodically(len(member))
    return values


async def expand_links(source: ValueSource, values: Sequence[Any]) -> list[Any]:
    """Return `values` with each `NestedHashKey` recursively replaced by its object."""
    links = [str(value) for value in values if type(value) is NestedHashKey]
    if not links:
        return list(values)
    objects = await source.load(readers.FREE_FORM, links)
    members = [member for nested_object in objects for member in nested_object.values()]
    # Cached objects count too, because a cyclic query can request a large one many times.
    source.usage.count_bytes_read(_BYTES_PER_MEMBER * len(members))
    expanded_members = iter(await expand_links(source, members))
    expanded_objects = iter(
        [{name: next(expanded_members) for name in nested_object} for nested_object in objects]
    )
    return [next(expanded_objects) if type(value) is NestedHashKey else value for value in values]


async def load_nested_objects(
    source: ValueSource, hash_type: HashType, documents: Sequence[Document]
) -> None:
    """Replace the links in the shallow `documents` with their nested objects, in place."""
    field_loads = []
    for field in hash_type.nested_fields:
        owners = [document for document in documents if field.name in document]
        if owners:
            field_loads.append(_load_nested_field(source, field, owners))
    if field_loads:
        await gather_eagerly(field_loads)


async def _load_nested_field(source: ValueSource, field: Field, owners: list[Document]) -> None:
    links = [owner[field.name] for owner in owners]
    if field.hash_type:
        stored = await source.load(readers.get_reader(field.hash_type), links)
        nested_objects = [
            to_shallow_document(nested_hash) if nested_hash else {} for nested_hash in stored
        ]
        await load_nested_objects(source, field.hash_type, nested_objects)
    else:
        nested_objects = await expand_links(source, [NestedHashKey(link) for link in links])
    for owner, nested_object in zip(owners, nested_objects):
        owner[field.name] = nested_object


async def load_documents(
    source: ValueSource, record_type: RecordType, ids: Sequence[str]
) -> list[Document | None]:
    """Load records as documents that include their nested objects, with None for a missing one."""
    documents = [
        record and to_shallow_document(record)
        for record in await load_records(source, record_type, ids)
    ]
    await load_nested_objects(source, record_type, [document for document in documents if document])
    return documents


async def load_member_range(
    source: ValueSource, key: str, low: str = "-", high: str = "+", limit: int | None = None
) -> list[str]:
    """Load a sorted set's members from `low` to `high` in pages. Stop once they exceed `limit`."""
    members: list[str] = []
    while True:
        read = IndexRead("entries", (key,), (low, high), readers.MAX_MEMBERS_PER_READ)
        (entries,) = await source.load(readers.ENTRIES, [read])
        members += entries
        is_over_limit = limit is not None and len(members) > limit
        if len(entries) < readers.MAX_MEMBERS_PER_READ or is_over_limit:
            return members
        low = "(" + entries[-1]


async def load_list_ids(
    source: ValueSource, list_keys: Sequence[str], limit: int | None = None
) -> list[list[str]]:
    """Return the record ids in each list. A long list may be truncated once it exceeds `limit`."""
    lists = list(await source.load(readers.LIST, list_keys))
    # For a long list, the first read returns only the length.
    long_indexes = [index for index, ids in enumerate(lists) if isinstance(ids, int)]
    long_lists = await gather_eagerly(
        [load_member_range(source, list_keys[index], limit=limit) for index in long_indexes]
    )
    for index, members in zip(long_indexes, long_lists):
        lists[index] = [member[keys.MEMBER_ID_OFFSET :] for member in members]
    return lists
