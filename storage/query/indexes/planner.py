"""Index selection: uses indexes to count a filter's matches or to find a few candidate ids."""

from salesgraph.concurrency import gather_eagerly
from salesgraph.storage.model import keys
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import RecordType, Reference
from salesgraph.storage.query.expressions import StoredField
from salesgraph.storage.query.filters.tree import (
    AndFilter,
    Comparison,
    Filter,
    Operator,
    ReferenceFilter,
    RootFilter,
)
from salesgraph.storage.query.indexes import ranges
from salesgraph.storage.query.indexes.ranges import IndexRange
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.catalog import load_catalog
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# Loading this many records costs about as much as scanning a cached column of a year's data.
MAX_INDEX_CANDIDATES = 1000
# A comparison with many values may exceed `MAX_INDEX_CANDIDATES`, up to this many for each value.
MAX_CANDIDATES_PER_VALUE = 4
# A comparison that needs more index ranges than this, over all partitions, uses a scan instead.
MAX_INDEX_RANGES = 2000
# Each level of a hierarchy takes two round trips, so a deeper one uses a scan instead.
MAX_INDEXED_DEPTH = 10


class IndexPlanner:
    """Chooses and reads indexes for the records of `record_type` in `partitions`."""

    def __init__(
        self,
        snapshot: ReadTransaction,
        access: Access,
        record_type: RecordType,
        partitions: tuple[str, ...],
    ) -> None:
        self.snapshot = snapshot
        self.access = access
        self.record_type = record_type
        self.partitions = partitions
        self._index_partitions = access.get_index_partitions(partitions)
        # Whether the indexes contain only the records of `partitions`.
        self.is_exact = self._index_partitions == partitions

    async def count_matches(self, node: Filter) -> int | None:
        """Return the number of records that match `node`, or None if no index can count them."""
        if not (isinstance(node, Comparison) and self.is_exact):
            return None
        lookup = ranges.plan_lookup(node)
        if lookup is None or not lookup.is_exact:
            return None
        index_ranges = await self._find_index_ranges(node)
        if index_ranges is None:
            return None
        counts = await ranges.count_range_members(self.snapshot, index_ranges)
        if any(counts[len(lookup.ranges) * len(self.partitions) :]):
            return None
        self._record_index_use(node)
        return sum(counts)

    async def find_candidate_ids(self, node: Filter) -> list[str] | None:
        """Return a small superset of the ids that match `node`, or None if no index provides one.

        The result may include records of other partitions.
        """
        subfilters = node.subfilters if isinstance(node, AndFilter) else (node,)
        comparisons = [subfilter for subfilter in subfilters if isinstance(subfilter, Comparison)]
        for comparison in comparisons:
            ids = await self._find_ids_by_key(comparison)
            if ids is not None:
                return ids
        ids = await self._find_ids_by_smallest_index(comparisons)
        for subfilter in subfilters:
            if ids is None and isinstance(subfilter, ReferenceFilter):
                ids = await self._find_ids_by_reference(subfilter.reference, subfilter.subfilter)
            elif ids is None and isinstance(subfilter, RootFilter):
                ids = await self._find_ids_by_root(subfilter.hierarchy, subfilter.subfilter)
        return ids

    async def _find_ids_by_key(self, comparison: Comparison) -> list[str] | None:
        """Return the ids that an IN comparison on `id` or a unique field selects, else None."""
        expression = comparison.expression
        if comparison.operator is not Operator.IN or not isinstance(expression, StoredField):
            return None
        if expression.name == "id":
            get_id_type = self.snapshot.model.find_type
            return [
                record_id
                for record_id in comparison.operand
                if get_id_type(record_id) is self.record_type
            ]
        if expression.field.unique and expression.field.type is str:
            ids = await loading.find_ids_by_unique_value(
                self.snapshot, self.record_type, expression.field, comparison.operand
            )
            return [record_id for record_id in dict.fromkeys(ids) if record_id]
        return None

    async def _find_ids_by_smallest_index(self, comparisons: list[Comparison]) -> list[str] | None:
        """Return the candidates of the most selective indexed comparison, if they are few."""
        indexed_comparisons = []
        for comparison in comparisons:
            index_ranges = await self._find_index_ranges(comparison)
            if index_ranges is not None:
                indexed_comparisons.append((comparison, index_ranges))
        if not indexed_comparisons:
            return None
        pending_counts = [
            ranges.count_range_members(self.snapshot, index_ranges)
            for _, index_ranges in indexed_comparisons
        ]
        counts = await gather_eagerly(pending_counts)
        smallest_index = min(range(len(indexed_comparisons)), key=lambda index: sum(counts[index]))
        comparison, index_ranges = indexed_comparisons[smallest_index]
        value_count = len(index_ranges) // max(1, len(self._index_partitions))
        max_candidates = max(MAX_INDEX_CANDIDATES, MAX_CANDIDATES_PER_VALUE * value_count)
        if sum(counts[smallest_index]) > max_candidates:
            return None
        self._record_index_use(comparison)
        return await ranges.load_record_ids(self.snapshot, index_ranges, counts[smallest_index])

    async def _find_ids_by_reference(
        self, reference: Reference, subfilter: Filter
    ) -> list[str] | None:
        """Find the candidate targets for `subfilter`, and return the ids of their referrers."""
        partitions = self.partitions
        if reference.kind is not ReferenceKind.PARENT:
            partitions = self.access.get_partitions(reference.target)
        target_planner = IndexPlanner(self.snapshot, self.access, reference.target, partitions)
        target_ids = await target_planner.find_candidate_ids(subfilter)
        if target_ids is None:
            return None
        return await self.find_referrer_ids(reference, target_ids)

    async def _find_ids_by_root(self, hierarchy: Reference, subfilter: Filter) -> list[str] | None:
        """Return the candidates for `subfilter` and all their descendants, if they are few."""
        subtree_ids: dict[str, None] = {}
        level = await self.find_candidate_ids(subfilter)
        for _ in range(MAX_INDEXED_DEPTH):
            if level is None:
                break
            new_ids = [record_id for record_id in level if record_id not in subtree_ids]
            if not new_ids:
                return list(subtree_ids)
            subtree_ids |= dict.fromkeys(new_ids)
            if len(subtree_ids) > MAX_INDEX_CANDIDATES:
                break
            level = await self.find_referrer_ids(hierarchy, new_ids)
        return None

    async def find_referrer_ids(
        self, reference: Reference, target_ids: list[str]
    ) -> list[str] | None:
        """Return the ids of the records that refer to `target_ids`, or None if too many do."""
        if len(target_ids) > MAX_INDEX_CANDIDATES:
            return None
        list_ranges = [
            IndexRange(keys.get_referrers_key(reference, target_id)) for target_id in target_ids
        ]
        counts = await ranges.count_range_members(self.snapshot, list_ranges)
        if sum(counts) > MAX_INDEX_CANDIDATES:
            return None
        # These lists contain every rep's records. Unreadable ones must not determine the cost.
        if reference.needs_access_check and sum(counts) > await self._count_all_records():
            return None
        self.snapshot.usage.used_indexes.add(f"{reference.target.key}.{reference.list_name}")
        return await ranges.load_record_ids(self.snapshot, list_ranges, counts)

    async def _count_all_records(self) -> int:
        list_keys = keys.get_partition_list_keys(self.partitions, self.record_type)
        return await ranges.sum_list_lengths(self.snapshot, list_keys)

    async def _find_index_ranges(self, comparison: Comparison) -> list[IndexRange] | None:
        """Return the index ranges of `comparison` in all partitions, with uncertain ones last."""
        catalog = await load_catalog(self.snapshot)
        if not catalog.is_complete(self.record_type, comparison.expression.index_name):
            return None
        lookup = ranges.plan_lookup(comparison)
        if lookup is None:
            return None
        lookup_ranges = [*lookup.ranges, *lookup.uncertain_ranges]
        if len(lookup_ranges) * len(self._index_partitions) > MAX_INDEX_RANGES:
            return None
        return [
            IndexRange(keys.get_index_key(partition, self.record_type, index_name), low, high)
            for index_name, low, high in lookup_ranges
            for partition in self._index_partitions
        ]

    def _record_index_use(self, comparison: Comparison) -> None:
        self.snapshot.usage.used_indexes.add(f"{self.record_type.key}.{comparison.expression.name}")
