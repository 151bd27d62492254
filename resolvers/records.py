"""Resolvers for record lookups, references, nested objects, attributes and search."""

from collections.abc import Callable, Sequence
from typing import Any

from salesgraph.accessors import compile_column_reader
from salesgraph.concurrency import MaybePending
from salesgraph.errors import BadInputError
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.cache.readers import get_reader
from salesgraph.storage.model.records import ORG, Record
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.types import Field, RecordType, Reference, to_constant_case
from salesgraph.storage.query import list_query
from salesgraph.storage.query.expressions import StoredField
from salesgraph.storage.query.filters.parser import parse_attribute_path
from salesgraph.storage.query.search.searcher import search_records
from salesgraph.storage.transactions import alias_lookups, hierarchies, loading

# The values of one field, one per parent object.
type Column = list[Any]
# (state, parents, **arguments) -> one value per parent. A root field has a single parent.
type Resolver = Callable[..., MaybePending[Any]]


async def load_visible_records(
    state: RequestState, ids: Sequence[str | None]
) -> list[Record | None]:
    """Load the record for each ID, or None if the ID is malformed, unknown or not readable."""
    snapshot = state.snapshot
    if len(ids) == 1:
        # Fast path for the most common case, which needs no grouping by type.
        record_type = snapshot.model.find_type(ids[0])
        if record_type is None:
            return [None]
        (record,) = await loading.load_records(snapshot, record_type, ids)
        return [state.access.get_if_readable(record)]
    valid_ids = [
        record_id for record_id in ids if record_id and snapshot.model.find_type(record_id)
    ]
    records_by_id = dict(zip(valid_ids, await loading.load_mixed_records(snapshot, valid_ids)))
    return [state.access.get_if_readable(records_by_id.get(record_id or "")) for record_id in ids]


async def look_up_records(state: RequestState, ids: Sequence[str | None]) -> list[Record | None]:
    """Like `load_visible_records`, but the ID of a merged record resolves to its target."""
    records = await load_visible_records(state, ids)
    if all(records):
        return records
    missing_ids = [record_id for record_id, record in zip(ids, records) if record is None]
    targets = await alias_lookups.resolve_aliases(state.snapshot, missing_ids)
    return [
        record or state.access.get_if_readable(targets.get(record_id or ""))
        for record_id, record in zip(ids, records)
    ]


async def resolve_live(state: RequestState, _: Column) -> Column:
    """Return a non-null placeholder, because Query resolvers ignore their parent value."""
    return [True]


async def resolve_viewer(state: RequestState, _: Column) -> Column:
    return await load_visible_records(state, [state.access.rep_id])


async def resolve_org(state: RequestState, _: Column) -> Column:
    return await load_visible_records(state, [ORG])


def resolve_node(state: RequestState, _: Column, id: str) -> MaybePending[Column]:
    return look_up_records(state, [id])


async def resolve_nodes(state: RequestState, _: Column, ids: list[str]) -> Column:
    state.snapshot.usage.check_record_count(len(ids), "Pass fewer `ids`.")
    return [await look_up_records(state, ids)]


def build_lookup_resolver(record_type: RecordType) -> Resolver:
    """Build the resolver of a root field that looks up one record by `id` or `externalId`."""

    def resolve(
        state: RequestState, _: Column, id: str | None = None, external_id: str | None = None
    ) -> MaybePending[Column]:
        if (id is None) == (external_id is None):
            raise BadInputError("Specify exactly one of `id` and `externalId`.")
        if external_id is not None:
            return load_by_external_id(state, external_id)
        if record_type.model.find_type(id) is not record_type:
            return [None]
        records = state.snapshot.get_cached([id])
        if records is None or records[0] is None:
            return look_up_records(state, [id])
        state.snapshot.usage.count_records(1)
        return [state.access.get_if_readable(records[0])]

    async def load_by_external_id(state: RequestState, external_id: str) -> Column:
        field = record_type.fields["externalId"]
        ids = await loading.find_ids_by_unique_value(
            state.snapshot, record_type, field, [external_id]
        )
        return await look_up_records(state, ids)

    return resolve


def build_reference_resolver(reference: Reference) -> Resolver:
    """Build a resolver for the target of `reference`.

    It needs no access check: the model guarantees that a readable record's targets are readable.
    """
    read_ids = compile_column_reader(reference.field, reference.field.attribute)
    reader = get_reader(reference.target)

    def resolve(state: RequestState, parents: Column) -> MaybePending[Column]:
        ids = read_ids(parents)
        snapshot = state.snapshot
        snapshot.usage.count_records(len(ids))
        return snapshot.get_cached(ids) or loading.load_optional(snapshot, reader, ids)

    return resolve


def build_root_resolver(hierarchy: Reference) -> Resolver:
    """Build the resolver of `root`. A type with a hierarchy is public, so it checks no access."""

    async def resolve(state: RequestState, parents: Column) -> Column:
        state.snapshot.usage.count_records(len(parents))
        return await hierarchies.load_roots(state.snapshot, hierarchy, parents)

    return resolve


def build_nested_resolver(field: Field) -> Resolver:
    """Build a resolver for a nested object such as Money, which is stored in a separate hash."""
    assert field.hash_type is not None
    read_links = compile_column_reader(field, field.attribute)
    reader = get_reader(field.hash_type)

    def resolve(state: RequestState, parents: Column) -> MaybePending[Column]:
        links = read_links(parents)
        snapshot = state.snapshot
        return snapshot.get_cached(links) or loading.load_optional(snapshot, reader, links)

    return resolve


def build_link_or_value_resolver(field: Field) -> Resolver:
    """Build a resolver for a field such as `Address.geo`, which can be a link or a loaded value.

    It is a loaded value if a user resolver returned the parent.
    """
    resolve_links = build_nested_resolver(field)

    def resolve(state: RequestState, parents: Column) -> MaybePending[Column]:
        values = list(map(field.get, parents))
        if str in map(type, values):
            return resolve_links(state, parents)
        return values

    return resolve


async def resolve_last_activity_at(state: RequestState, parents: Column) -> Column:
    path = state.snapshot.model.initiative.field_paths["lastActivityAt"]
    return await StoredField.from_field_path(path).load_values(state.snapshot, parents)


async def resolve_attributes(
    state: RequestState, parents: Column, path: str | None = None
) -> Column:
    path_segments: Sequence[str] = ()
    if path is not None:
        path_segments = parse_attribute_path(path, state.limits)
    values = await loading.load_attribute_values(state.snapshot, parents, path_segments)
    return await loading.expand_links(state.snapshot, values)


def get_record_types(model: Model, names: Sequence[str] | None) -> tuple[RecordType, ...]:
    """Return the types for the `RecordType` values `names` (all if None), in model order."""
    if names is None:
        return tuple(model.types.values())
    return tuple(
        record_type
        for record_type in model.types.values()
        if to_constant_case(record_type.key) in names
    )


async def resolve_search(
    state: RequestState,
    _: Column,
    text: str,
    types: list[str] | None = None,
    first: int | None = None,
) -> Column:
    limit = list_query.resolve_page_size(first, state.limits)
    record_types = get_record_types(state.snapshot.model, types)
    return [await search_records(state.snapshot, state.access, text, record_types, limit)]
