"""Resolvers for `duplicates` and `duplicateGroups`."""

from itertools import islice

from salesgraph.errors import BadInputError
from salesgraph.resolvers.pages import Edge, Page, decode_cursor, encode_cursor
from salesgraph.resolvers.records import Column, get_record_types
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.cache.readers import get_reader
from salesgraph.storage.model.records import Record
from salesgraph.storage.query.columnar import load_array_libraries
from salesgraph.storage.query.duplicates.rules import RULES_BY_TYPE_NAME
from salesgraph.storage.query.list_query import resolve_page_size
lazy from salesgraph.storage.query.duplicates.groups import DuplicateGroup, compute_groups
lazy from salesgraph.storage.query.duplicates.match_table import load_match_table
lazy from salesgraph.storage.query.duplicates.matches import DuplicateMatch, find_matches

# The groups of a page have at most this fraction of `max_records`, to allow for nested fields.
MAX_PAGE_RECORDS_RATIO = 0.25


async def resolve_duplicates(
    state: RequestState, parents: list[Record], first: int | None = None
) -> Column:
    limit = None if first is None else resolve_page_size(first, state.limits)
    await load_array_libraries()
    snapshot = state.snapshot
    table = await load_match_table(snapshot, state.access, snapshot.model.get_type(parents[0].id))
    return await find_matches(snapshot.usage, table, [parent.id for parent in parents], limit)


async def resolve_match_node(state: RequestState, matches: list[DuplicateMatch]) -> Column:
    return await _load_counted_records(state, [match.record_id for match in matches])


async def resolve_duplicate_groups(
    state: RequestState, _: Column, type: str, first: int | None = None, after: str | None = None
) -> Column:
    snapshot = state.snapshot
    (record_type,) = get_record_types(snapshot.model, [type])
    if record_type.name not in RULES_BY_TYPE_NAME:
        supported_types = " or ".join(name.upper() for name in RULES_BY_TYPE_NAME)
        raise BadInputError(f"Expected {supported_types}, got {type}.", field="type")
    page_size = resolve_page_size(first, state.limits)
    list_name = f"duplicateGroups(type: {type})"
    position = None if after is None else decode_cursor(list_name, tuple[int, str], after)
    await load_array_libraries()
    table = await load_match_table(snapshot, state.access, record_type)
    groups = await compute_groups(snapshot.usage, table)
    start_index = 0 if position is None else groups.find_index_after(position)
    max_records = int(MAX_PAGE_RECORDS_RATIO * state.limits.max_records)
    edges = [
        Edge(group, encode_cursor(list_name, group.position))
        for group in groups.get_page(start_index, page_size, max_records)
    ]

    async def count_groups() -> int:
        return len(groups)

    return [Page(edges, start_index + len(edges) < len(groups), start_index > 0, count_groups)]


async def resolve_group_records(
    state: RequestState, groups: list[DuplicateGroup], first: int | None = None
) -> Column:
    limit = None if first is None else resolve_page_size(first, state.limits)
    id_arrays = [group.ids[:limit] for group in groups]
    state.snapshot.usage.count_records(sum(map(len, id_arrays)), "Pass `first` to `records`.")
    ids = [record_id for id_array in id_arrays for record_id in id_array.to_pylist()]
    records = iter(await _load_counted_records(state, ids))
    return [list(islice(records, len(id_array))) for id_array in id_arrays]


async def _load_counted_records(state: RequestState, ids: list[str]) -> Column:
    """Load readable records of one type that already count toward `max_records`."""
    if not ids:
        return []
    return await state.snapshot.load(get_reader(state.snapshot.model.get_type(ids[0])), ids)
