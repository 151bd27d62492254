"""Resolvers for record connections, whose value is a result set that loads its page on demand."""

from collections.abc import Callable, Coroutine, Hashable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

from msgspec import structs

from salesgraph.concurrency import MaybePending, await_if_pending, gather_eagerly
from salesgraph.list_column import ListColumn
from salesgraph.resolvers.pages import Edge, Page
from salesgraph.resolvers.records import Column, Resolver
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.scalars import encode_json
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import RecordType, Reference
from salesgraph.storage.query import list_query, result_sets
from salesgraph.storage.query.filters.parser import MissingContextError
from salesgraph.storage.query.filters.resolution import resolve_filter
from salesgraph.storage.query.list_query import ListQuery
from salesgraph.storage.query.ordering import sort_order
from salesgraph.storage.query.ordering.option_order import apply_option_order
from salesgraph.storage.query.ordering.sort_order import Order, Sort
from salesgraph.storage.query.result_sets import InMemoryResultSet, LazyResultSet, ResultSet
from salesgraph.storage.sharing.shares import load_rep_shares
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.hierarchies import load_subtree_ids
from salesgraph.storage.transactions.loading import LoadCoroutine

type ResultSetCoroutine = Coroutine[Any, Any, list[ResultSet]]
# Returns one result set per parent, such as the teams of each project.
type ResultSetLoader = Callable[[RequestState, ListQuery, Column], MaybePending[Any]]

# Bounds on each connection field's cache of parsed queries. The key is the arguments as JSON.
MAX_CACHED_QUERIES = 64
MAX_CACHE_KEY_BYTES = 500


def build_connection_resolver(
    record_type: RecordType, sorts: Mapping[str, Sort], load_result_sets: ResultSetLoader
) -> Resolver:
    """Build a resolver that parses the connection arguments and calls `load_result_sets`."""
    # Clients repeat their arguments, and parsing a filter costs as much as filtering a short list.
    query_cache: dict[Hashable, ListQuery] = {}

    def resolve(state: RequestState, parents: Column, **arguments: Any) -> MaybePending[Column]:
        cache_key = encode_json(arguments) if arguments else b""
        query = query_cache.get(cache_key)
        if query is not None:
            return load_result_sets(state, query, parents)
        if attribute_orders := arguments.pop("order_by_attributes", None):
            return resolve_attribute_order(state, parents, attribute_orders, cache_key, arguments)
        return resolve_query(state, parents, (), cache_key, arguments)

    async def resolve_attribute_order(
        state: RequestState,
        parents: Column,
        attribute_orders: list[dict[str, Any]],
        encoded_arguments: bytes,
        arguments: dict[str, Any],
    ) -> Column:
        """Resolve a query with `orderByAttributes`, whose order depends on field definitions."""
        attribute_sorts = list_query.parse_attribute_sorts(attribute_orders, state.limits)
        order = await apply_option_order(state.snapshot, record_type, attribute_sorts)
        column: Column = await await_if_pending(
            resolve_query(state, parents, tuple(order), encoded_arguments, arguments)
        )
        return column

    def resolve_query(
        state: RequestState,
        parents: Column,
        attribute_order: Order,
        encoded_arguments: bytes,
        arguments: dict[str, Any],
    ) -> MaybePending[Column]:
        # All orgs share the cache, so the key includes the options in `attribute_order`.
        cache_key = (encoded_arguments, attribute_order) if attribute_order else encoded_arguments
        query = query_cache.get(cache_key)
        if query is None:
            order = list(attribute_order)
            order += [sorts[name] for name in arguments.pop("order_by", None) or ()]
            try:
                query = list_query.parse_list_query(
                    record_type, state.limits, order=order, **arguments
                )
            except MissingContextError:
                return resolve_relative_query(state, parents, order, **arguments)
            if len(encoded_arguments) <= MAX_CACHE_KEY_BYTES:
                if len(query_cache) == MAX_CACHED_QUERIES:
                    query_cache.clear()
                query_cache[cache_key] = query
        return load_result_sets(state, query, parents)

    async def resolve_relative_query(
        state: RequestState,
        parents: Column,
        order: list[Sort],
        filter: dict[str, Any],
        **pagination: Any,
    ) -> Column:
        """Resolve a query that is not cached, since its filter depends on the caller or date."""
        query = list_query.parse_list_query(record_type, state.limits, order=order, **pagination)
        record_filter = await resolve_filter(state.snapshot, state.access, record_type, filter)
        query = structs.replace(query, filter=record_filter)
        column: Column = await await_if_pending(load_result_sets(state, query, parents))
        return column

    return resolve


def load_all_records(state: RequestState, query: ListQuery, parents: Column) -> ResultSetCoroutine:
    """Return, for each parent, all records of the queried type that the caller can read."""
    partitions = state.access.get_partitions(query.record_type)
    return result_sets.load_partition_result_sets(
        state.snapshot, state.access, query, [partitions] * len(parents)
    )


async def load_team_records(state: RequestState, query: ListQuery, reps: Column) -> list[ResultSet]:
    """Return, for each rep, the readable records owned by the rep or any transitive report."""
    snapshot = state.snapshot
    access = state.access
    snapshot.usage.count_records(len(reps))
    rep_ids = list(dict.fromkeys(rep.id for rep in reps))
    teams = await gather_eagerly(
        [load_subtree_ids(snapshot, snapshot.model.rep, rep_id) for rep_id in rep_ids]
    )
    partitions_by_rep = {
        rep_id: tuple(access.get_owned_partitions(member_ids, query.record_type))
        for rep_id, member_ids in zip(rep_ids, teams)
    }
    return await result_sets.load_partition_result_sets(
        snapshot, access, query, [partitions_by_rep[rep.id] for rep in reps]
    )


def build_reference_loader(reference: Reference) -> ResultSetLoader:
    """Build a loader for the records whose `reference` points to the parent."""
    if reference.kind is ReferenceKind.PRIVATE_OWNER:
        return _load_owned_records

    def load_result_sets(
        state: RequestState, query: ListQuery, parents: Column
    ) -> MaybePending[Column]:
        return result_sets.resolve_child_result_sets(
            state.snapshot, state.access, query, reference, parents
        )

    return load_result_sets


def _load_owned_records(state: RequestState, query: ListQuery, reps: Column) -> ResultSetCoroutine:
    """Return each rep's privately owned records: those of the type in the rep's partition."""
    get_owned_partitions = state.access.get_owned_partitions
    partitions = [tuple(get_owned_partitions([rep.id], query.record_type)) for rep in reps]
    return result_sets.load_partition_result_sets(state.snapshot, state.access, query, partitions)


async def load_collaborators(
    state: RequestState, query: ListQuery, initiatives: Column
) -> list[ResultSet]:
    id_lists = [list(initiative.collaborator_ids or ()) for initiative in initiatives]
    results = await result_sets.build_in_memory_result_sets(
        state.snapshot, state.access, query, id_lists, merged=True
    )
    return list(results)


async def load_shared_initiatives(
    state: RequestState, query: ListQuery, reps: Column
) -> list[ResultSet]:
    shares_by_rep = await load_rep_shares(state.snapshot, [rep.id for rep in reps])
    can_read = state.access.can_read
    id_lists = [
        [share.initiative_id for share in shares if can_read(share.owner_id, share.share)]
        for shares in shares_by_rep
    ]
    results = await result_sets.build_in_memory_result_sets(
        state.snapshot, state.access, query, id_lists
    )
    return list(results)


def resolve_nodes(state: RequestState, parents: Column) -> MaybePending[ListColumn]:
    """Return the page of each result set. All have the same query, so one batch loads them."""
    ids: list[str] = []
    offsets = [0]
    for result_set in parents:
        if type(result_set) is LazyResultSet:
            return _load_nodes(state, parents)
        ids += result_set.page_ids
        offsets.append(len(ids))
    records = state.snapshot.get_cached(ids)
    if records is None:
        return _load_nodes(state, parents)
    state.snapshot.usage.count_records(len(ids))
    return ListColumn(records, offsets)


async def _load_nodes(state: RequestState, parents: Column) -> ListColumn:
    id_pages = await result_sets.map_result_sets(
        parents, InMemoryResultSet.get_page_ids, LazyResultSet.load_page_ids
    )
    ids = list(chain.from_iterable(id_pages))
    records = await loading.load_records(state.snapshot, parents[0].query.record_type, ids)
    return ListColumn(records, [0, *accumulate(map(len, id_pages))])


async def _build_cursors(
    state: RequestState, query: ListQuery, records: Sequence[Record]
) -> list[str]:
    positions = await sort_order.compute_positions(state.snapshot, records, query.order)
    return sort_order.encode_cursors(query.record_type, query.order, positions)


async def resolve_edges(state: RequestState, parents: Column) -> Column:
    loaded_pages = await await_if_pending(resolve_nodes(state, parents))
    pages = [[record for record in page if record] for page in loaded_pages]
    records = list(chain.from_iterable(pages))
    cursors = iter(await _build_cursors(state, parents[0].query, records))
    # Each page consumes one cursor per record from the shared iterator.
    return [list(map(Edge, page, cursors)) for page in pages]


def resolve_total_count(state: RequestState, parents: Column) -> MaybePending[Column]:
    if not result_sets.has_lazy_result_set(parents):
        return [len(result_set.ids) for result_set in parents]
    return result_sets.map_result_sets(
        parents, InMemoryResultSet.count_records, LazyResultSet.count_records
    )


def resolve_page_info(state: RequestState, parents: Column) -> Column:
    """Return each result set as its own PageInfo, so that only selected fields are computed."""
    return parents


def build_page_info_resolver(name: str, result_set_resolver: Resolver) -> Resolver:
    """Build the resolver of a PageInfo field, whose parent is a result set or a `Page`.

    A `Page` already has the value in its attribute `name`.
    """

    def resolve(state: RequestState, parents: Column) -> MaybePending[Column]:
        if isinstance(parents[0], Page):
            return [getattr(page, name) for page in parents]
        return result_set_resolver(state, parents)

    return resolve


def resolve_has_next_page(state: RequestState, parents: Column) -> LoadCoroutine:
    return result_sets.map_result_sets(
        parents, InMemoryResultSet.has_next_page, LazyResultSet.has_next_page
    )


def resolve_has_previous_page(state: RequestState, parents: Column) -> LoadCoroutine:
    return result_sets.map_result_sets(
        parents, InMemoryResultSet.has_previous_page, LazyResultSet.has_previous_page
    )


def build_cursor_resolver(index: int) -> Resolver:
    """Build a resolver for the cursor of each page's first (`index` 0) or last (-1) record."""

    async def resolve(state: RequestState, parents: Column) -> Column:
        query = parents[0].query
        pages = await result_sets.map_result_sets(
            parents, InMemoryResultSet.get_page_ids, LazyResultSet.load_page_ids
        )
        ids = [page[index] if page else None for page in pages]
        records = await loading.load_records(state.snapshot, query.record_type, ids)
        cursors = iter(await _build_cursors(state, query, [record for record in records if record]))
        return [record and next(cursors) for record in records]

    return resolve
