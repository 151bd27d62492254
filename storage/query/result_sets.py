"""Result sets: the records that match a list query, for each of many parents.

Most are small, and all those of one field are loaded, filtered and sorted together in memory.
A large one is a `LazyResultSet`, which computes only the requested page or count.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Coroutine, Sequence
from itertools import chain, islice
from typing import Any

from msgspec import Struct

from salesgraph.concurrency import MaybePending, gather_eagerly
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.model import keys, sort_keys
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.types import Reference
from salesgraph.storage.query.columnar import load_array_libraries
from salesgraph.storage.query.expressions import FieldExpression, StoredField
from salesgraph.storage.query.filters import evaluation
from salesgraph.storage.query.filters.tree import MATCH_ALL, Comparison, Operator, build_and_filter
from salesgraph.storage.query.indexes import ranges
from salesgraph.storage.query.indexes.planner import IndexPlanner
from salesgraph.storage.query.list_query import ListQuery, ListSource
from salesgraph.storage.query.ordering import sort_order
from salesgraph.storage.query.ordering.sort_order import PageWindow
from salesgraph.storage.transactions.catalog import load_catalog
from salesgraph.storage.transactions.read_transaction import ReadTransaction
lazy from salesgraph.storage.query.columnar.columns import NumericArray
lazy from salesgraph.storage.query.columnar.frames import PartitionFrame
lazy from salesgraph.storage.query.filters import column_evaluation
lazy from salesgraph.storage.query.ordering import column_sort

# With more partitions than this, the records are counted before any list is loaded: each list may
# be short while their total is large.
MAX_UNCOUNTED_PARTITIONS = 16
# Merging reads a full page from each partition's index. Above this total, a scan is cheaper.
MAX_MERGED_ENTRIES = 15_000
_BYTES_PER_ID = 30


class InMemoryResultSet(Struct, gc=False):
    """The sorted ids of all matching records. `page_ids` is `ids[start:end]`."""

    query: ListQuery
    ids: list[str]
    page_ids: list[str]
    start: int
    end: int

    def get_page_ids(self) -> list[str]:
        return self.page_ids

    def count_records(self) -> int:
        return len(self.ids)

    def has_previous_page(self) -> bool:
        return self.start > 0

    def has_next_page(self) -> bool:
        return self.end < len(self.ids)


class LazyResultSet:
    """A result set that is too large to load. It uses the first of these strategies that applies.

    1. With no filter, in the order of a list or an index, the page is a range of that sorted set.
    2. If an index yields few candidates, they are loaded as an `InMemoryResultSet`.
    3. Otherwise the columns are scanned.
    """

    def __init__(
        self, snapshot: ReadTransaction, access: Access, query: ListQuery, source: ListSource
    ) -> None:
        self.snapshot = snapshot
        self.access = access
        self.query = query
        self.source = source
        reference = source.reference
        needs_access_check = reference and reference.needs_access_check
        # Whether every record in the source's stored lists belongs to the result set.
        self._is_unfiltered = query.filter is MATCH_ALL and not needs_access_check
        self._filter = query.filter
        if reference:
            parent_filter = Comparison(
                StoredField((reference.field,)), Operator.IN, frozenset([source.parent_id])
            )
            self._filter = build_and_filter([parent_filter, query.filter])
        self._planner = IndexPlanner(snapshot, access, query.record_type, source.partitions)

        # The page and the count are resolved concurrently and share intermediate results.
        self._match_lock = asyncio.Lock()
        self._page_lock = asyncio.Lock()
        self._has_tried_indexes = False
        self._matching_ids: list[str] | None = None
        self._scan_result: tuple[PartitionFrame, NumericArray] | None = None
        self._page_ids: list[str] | None = None

    async def count_records(self) -> int:
        if self._is_unfiltered:
            return self.source.record_count
        count = await self._planner.count_matches(self._filter)
        if count is not None:
            return count
        ids = await self.find_ids_by_index()
        if ids is not None:
            return len(ids)
        _, rows = await self.scan_columns()
        return len(rows)

    async def load_page_ids(self) -> list[str]:
        window = self.query.window
        ids = (await self._load_page_with_lookahead())[: window.size]
        if window.backwards:
            return ids[::-1]
        return ids

    async def has_previous_page(self) -> bool:
        window = self.query.window
        if window.backwards and len(await self._load_page_with_lookahead()) > window.size:
            return True
        if window.low is None:
            return False
        return bool(await self._read_window(PageWindow(0, backwards=True, high=window.low)))

    async def has_next_page(self) -> bool:
        window = self.query.window
        if not window.backwards and len(await self._load_page_with_lookahead()) > window.size:
            return True
        if window.high is None:
            return False
        return bool(await self._read_window(PageWindow(0, low=window.high)))

    async def find_ids_by_index(self) -> list[str] | None:
        """Return all matching ids, unsorted, or None if no index yields few enough candidates."""
        async with self._match_lock:
            if not self._has_tried_indexes:
                ids = await self._find_candidate_ids()
                if ids is not None:
                    self._matching_ids = await self._filter_candidate_ids(ids)
                self._has_tried_indexes = True
        return self._matching_ids

    async def scan_columns(
        self, expressions: tuple[FieldExpression, ...] = ()
    ) -> tuple[PartitionFrame, NumericArray]:
        """Return a frame with `expressions` prefetched, and the indexes of its matching rows."""
        await load_array_libraries()
        async with self._match_lock:
            if self._scan_result is None:
                self._scan_result = await column_evaluation.scan_partitions(
                    self.snapshot,
                    self.access,
                    self.query.record_type,
                    self.source.partitions,
                    self._filter,
                    expressions,
                )
        return self._scan_result

    async def _find_candidate_ids(self) -> list[str] | None:
        source = self.source
        ids = None
        if source.reference:
            ids = await self._planner.find_referrer_ids(source.reference, [source.parent_id])
        if ids is None:
            ids = await self._planner.find_candidate_ids(self.query.filter)
        return ids

    async def _filter_candidate_ids(self, ids: list[str]) -> list[str]:
        partitions = set(self.source.partitions)
        records = await evaluation.load_readable_records(
            self.snapshot, self.access, self.query.record_type, ids
        )
        records = [
            record
            for record in records
            if record.partition in partitions or record.share_key in partitions
        ]
        records = await evaluation.filter_records(self.snapshot, self.access, records, self._filter)
        return [record.id for record in records]

    async def _load_page_with_lookahead(self) -> list[str]:
        """Return the page's ids and one more, which shows whether another page follows."""
        async with self._page_lock:
            if self._page_ids is None:
                self._page_ids = await self._read_window(self.query.window)
            return self._page_ids

    async def _read_window(self, window: PageWindow) -> list[str]:
        """Return the first `window.size + 1` ids in `window`, in the pagination direction."""
        index_keys = await self._find_ordered_index_keys()
        if index_keys and len(index_keys) * (window.size + 1) <= MAX_MERGED_ENTRIES:
            return await self._read_window_from_indexes(index_keys, window)
        ids = await self.find_ids_by_index()
        if ids is not None:
            return await self._read_window_from_ids(ids, window)

        order = self.query.order
        frame, rows = await self.scan_columns(tuple(sort.expression for sort in order))
        return await column_sort.select_page_ids(frame, rows, order, window)

    async def _find_ordered_index_keys(self) -> Sequence[str]:
        """Return the keys of the sorted sets that contain the result in order, if there are any."""
        record_type = self.query.record_type
        order = self.query.order
        if not self._is_unfiltered:
            return []
        if not order:
            self.snapshot.usage.used_indexes.add(f"{record_type.key}.created")
            return self.source.get_list_keys(record_type)
        expression = order[0].expression
        # An index breaks ties in creation order, so its reverse is not the descending order.
        if self.source.reference or len(order) > 1 or order[0].descending:
            return []
        if not isinstance(expression, StoredField) or expression.field.scalar.has_low_cardinality:
            return []
        if not self._planner.is_exact:
            return []
        if not (await load_catalog(self.snapshot)).is_complete(record_type, expression.name):
            return []
        self.snapshot.usage.used_indexes.add(f"{record_type.key}.{expression.name}")
        return [
            keys.get_index_key(partition, record_type, expression.name)
            for partition in self.source.partitions
        ]

    async def _read_window_from_indexes(
        self, index_keys: Sequence[str], window: PageWindow
    ) -> list[str]:
        low = "-"
        high = "+"
        if window.low:
            low = "[" + self._convert_to_index_entry(window.low)
        if window.high:
            high = "(" + self._convert_to_index_entry(window.high)
        bounds = (high, low, "REV") if window.backwards else (low, high)
        limit = window.size + 1

        async def merge_entries() -> list[str]:
            reads = [IndexRead("entries", (key,), bounds, limit) for key in index_keys]
            entries = chain.from_iterable(await self.snapshot.load(readers.ENTRIES, reads))
            first_entries = sorted(entries, reverse=window.backwards)[:limit]
            return [ranges.parse_record_id(entry) for entry in first_entries]

        cache_key = IndexRead("merged", tuple(index_keys), bounds, limit)
        return await self.snapshot.get_or_compute(
            cache_key, merge_entries, lambda ids: _BYTES_PER_ID * len(ids)
        )

    def _convert_to_index_entry(self, position: bytes) -> str:
        """Return `position` as an index entry. In ascending order, only nulls differ in format."""
        order = self.query.order
        components, member = sort_order.split_position(order, position)
        if order and components[0] == order[0].encode_sort_key(None):
            return f"{sort_keys.NULL}\t{member}"
        return position.decode(errors="ignore")

    async def _read_window_from_ids(self, ids: list[str], window: PageWindow) -> list[str]:
        lookahead_window = PageWindow(window.size + 1, window.backwards, window.low, window.high)
        query = ListQuery(self.query.record_type, MATCH_ALL, self.query.order, lookahead_window)
        (result_set,) = await build_in_memory_result_sets(
            self.snapshot, self.access, query, [ids], merged=True
        )
        if window.backwards:
            return result_set.get_page_ids()[::-1]
        return result_set.get_page_ids()


type ResultSet = InMemoryResultSet | LazyResultSet
type ResultSets = Sequence[ResultSet]


def has_lazy_result_set(result_sets: ResultSets) -> bool:
    for result_set in result_sets:  # noqa: SIM110 (`any` is slower)
        if type(result_set) is LazyResultSet:
            return True
    return False


async def map_result_sets[T](
    result_sets: ResultSets,
    in_memory_function: Callable[[InMemoryResultSet], T],
    lazy_function: Callable[[LazyResultSet], Coroutine[Any, Any, T]],
) -> list[T]:
    """Call `in_memory_function` or await `lazy_function` for each result set, by its class."""
    if not has_lazy_result_set(result_sets):
        return list(map(in_memory_function, result_sets))  # type: ignore[arg-type]
    pending_results = [
        lazy_function(result_set)
        for result_set in result_sets
        if isinstance(result_set, LazyResultSet)
    ]
    lazy_results = iter(await gather_eagerly(pending_results))
    return [
        next(lazy_results)
        if isinstance(result_set, LazyResultSet)
        else in_memory_function(result_set)
        for result_set in result_sets
    ]


async def load_all_ids(result_set: ResultSet) -> list[str]:
    """Return the ids of all the records in `result_set`, in no particular order."""
    if isinstance(result_set, InMemoryResultSet):
        return result_set.ids
    ids = await result_set.find_ids_by_index()
    if ids is not None:
        return ids
    frame, rows = await result_set.scan_columns()
    return list(frame.ids.take(rows).to_pylist())


def resolve_child_result_sets(
    snapshot: ReadTransaction,
    access: Access,
    query: ListQuery,
    reference: Reference,
    parents: Sequence[Record],
) -> MaybePending[list[Any]]:
    """Return, for each of `parents`, the result set of the records whose `reference` is its id."""
    suffix = keys.get_list_key("", reference.list_name)
    list_keys = [parent.id + suffix for parent in parents]
    if not query.needs_records and not reference.needs_access_check:
        stored_lists = snapshot.get_cached(list_keys)
        if stored_lists is not None and int not in map(type, stored_lists):
            return _paginate_unsorted(query, stored_lists)
    return _load_child_result_sets(snapshot, access, query, reference, parents, list_keys)


async def _load_child_result_sets(
    snapshot: ReadTransaction,
    access: Access,
    query: ListQuery,
    reference: Reference,
    parents: Sequence[Record],
    list_keys: list[str],
) -> list[Any]:
    stored_lists = await snapshot.load(readers.LIST, list_keys)
    if int not in map(type, stored_lists):
        return await build_in_memory_result_sets(
            snapshot, access, query, stored_lists, reference.needs_access_check
        )
    id_lists = [ids for ids in stored_lists if not isinstance(ids, int)]
    in_memory_sets = await build_in_memory_result_sets(
        snapshot, access, query, id_lists, reference.needs_access_check
    )
    remaining_sets = iter(in_memory_sets)
    result_sets: list[ResultSet] = []
    for parent, ids in zip(parents, stored_lists):
        if isinstance(ids, int):
            source = ListSource(access.get_partitions(query.record_type), ids, reference, parent.id)
            result_sets.append(LazyResultSet(snapshot, access, query, source))
        else:
            result_sets.append(next(remaining_sets))
    return result_sets


async def load_partition_result_sets(
    snapshot: ReadTransaction,
    access: Access,
    query: ListQuery,
    partition_sets: Sequence[tuple[str, ...]],
) -> list[ResultSet]:
    """Return one result set for each of `partition_sets`, which the caller must be able to read."""
    max_in_memory_count = snapshot.org_cache.limits.short_list
    lazy_sets = {}
    list_keys = []
    for index, partitions in enumerate(partition_sets):
        if len(partitions) > MAX_UNCOUNTED_PARTITIONS:
            partition_keys = keys.get_partition_list_keys(partitions, query.record_type)
            record_count = await ranges.sum_list_lengths(snapshot, partition_keys)
            if record_count > max_in_memory_count:
                source = ListSource(partitions, record_count)
                lazy_sets[index] = LazyResultSet(snapshot, access, query, source)
                continue
        list_keys += [
            keys.get_partition_list_key(partition, query.record_type) for partition in partitions
        ]
    stored_lists = iter(await snapshot.load(readers.LIST, list_keys))
    id_lists = []
    for index, partitions in enumerate(partition_sets):
        if index in lazy_sets:
            continue
        partition_lists = list(islice(stored_lists, len(partitions)))
        record_count = sum(ids if isinstance(ids, int) else len(ids) for ids in partition_lists)
        if record_count > max_in_memory_count:
            source = ListSource(partitions, record_count)
            lazy_sets[index] = LazyResultSet(snapshot, access, query, source)
        elif len(partition_lists) == 1:
            id_lists.append(partition_lists[0])
        else:
            id_lists.append(list(chain.from_iterable(partition_lists)))
    merged = any(len(partitions) > 1 for partitions in partition_sets)
    in_memory_sets = iter(
        await build_in_memory_result_sets(snapshot, access, query, id_lists, merged=merged)
    )
    return [lazy_sets.get(index) or next(in_memory_sets) for index in range(len(partition_sets))]


async def build_in_memory_result_sets(
    snapshot: ReadTransaction,
    access: Access,
    query: ListQuery,
    id_lists: list[list[str]],
    needs_access_check: bool = False,
    merged: bool = False,
) -> list[InMemoryResultSet]:
    """Apply `query` to each of `id_lists`.

    `needs_access_check` means that the lists may contain records that the caller may not read, and
    `merged` that they are not in creation order. If no filtering or sorting is needed, no record
    is loaded.
    """
    window = query.window
    needs_positions = bool(merged or window.low or window.high)
    if merged or needs_access_check or query.needs_records:
        if len(id_lists) == 1:
            ids = id_lists[0]
        else:
            ids = list(dict.fromkeys(chain.from_iterable(id_lists)))
        # A record that is in several lists counts once per list toward the request's limit.
        snapshot.usage.count_records(sum(len(id_list) for id_list in id_lists) - len(ids))
        records = await evaluation.load_readable_records(
            snapshot, access if needs_access_check else None, query.record_type, ids
        )
        records = await evaluation.filter_records(snapshot, access, records, query.filter)
        id_lists = _restrict_to_records(id_lists, records)
        if needs_positions or query.order:
            positions = await sort_order.compute_positions(
                snapshot, records, query.order, needs_positions
            )
            positions_by_id = {record.id: position for record, position in zip(records, positions)}
            get_position = positions_by_id.__getitem__
            return [
                _paginate_ids(query, sorted(ids, key=get_position), get_position)
                for ids in id_lists
            ]
    return _paginate_unsorted(query, id_lists)


def _paginate_unsorted(query: ListQuery, id_lists: list[list[str]]) -> list[InMemoryResultSet]:
    """Return the first or last page of each of `id_lists`, for a `query` that has no cursor."""
    size = query.window.size
    if query.window.backwards:
        return [
            InMemoryResultSet(
                query, ids, ids[(start := max(0, len(ids) - size)) :], start, len(ids)
            )
            for ids in id_lists
        ]
    return [
        InMemoryResultSet(query, ids, ids if len(ids) <= size else ids[:size], 0, size)
        for ids in id_lists
    ]


def _restrict_to_records(id_lists: list[list[str]], records: list[Record]) -> list[list[str]]:
    """Return `id_lists` with only the ids of `records`, which were loaded from those lists."""
    record_ids = [record.id for record in records]
    if len(id_lists) == 1:
        return [record_ids]
    matching_ids = set(record_ids)
    return [[record_id for record_id in ids if record_id in matching_ids] for ids in id_lists]


def _paginate_ids(
    query: ListQuery, ids: list[str], get_position: Callable[[str], bytes]
) -> InMemoryResultSet:
    """Locate the page of `query.window` in `ids`, which must be sorted by `get_position`."""
    window = query.window
    start = 0
    end = len(ids)
    if window.low:
        start = bisect_left(ids, window.low, key=get_position)
    if window.high:
        end = bisect_left(ids, window.high, key=get_position)
    if window.backwards:
        start = max(start, end - window.size)
    else:
        end = min(end, start + window.size)
    return InMemoryResultSet(query, ids, ids[start:end], start, end)
