"""Sorts groups, and selects the first ones without sorting all of them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.storage.query.aggregation.converted_totals import ConvertedTotals
from salesgraph.storage.query.aggregation.dimensions import Grouping, GroupOrder
from salesgraph.storage.query.aggregation.group_assignment import GroupAssignment
from salesgraph.storage.query.aggregation.labels import NULL_LABEL, Labels
from salesgraph.storage.query.aggregation.measures import Measures
from salesgraph.storage.query.columnar.columns import HASHING_COST, NumericArray

# Sorting takes about this many times as long as hashing.
SORTING_COST = 10 * HASHING_COST
TOO_MANY_GROUPS_HINT = "Ask for fewer groups, with `first`."

# One sort key of the groups, and its direction. The next level breaks its ties.
type RankLevel = tuple[pa.Array | NumericArray, str]


async def rank_groups(
    assignment: GroupAssignment,
    labels: Sequence[Labels],
    sizes: NumericArray,
    measures: Measures,
    grouping: Grouping,
) -> NumericArray:
    """Return the indexes of the groups to output, by result set and then by `grouping.order`."""
    frame = assignment.frame
    first = grouping.first
    group_indexes = await frame.run_computation(len(sizes), np.flatnonzero, sizes)
    if first is None:
        frame.snapshot.usage.check_record_count(len(group_indexes), TOO_MANY_GROUPS_HINT)
    totals = None
    if grouping.order.is_by_total:
        totals = await measures.compute_converted_totals()

    def build_sort_levels() -> tuple[NumericArray, list[RankLevel]]:
        result_set_indexes, label_indexes = assignment.decode_group_indexes(group_indexes)
        direction = "ascending"
        if grouping.order.endswith("_DESC"):
            direction = "descending"
        levels: list[RankLevel] = []
        if totals:
            levels += _build_total_levels(totals, group_indexes, direction)
        elif grouping.order in (GroupOrder.COUNT_ASC, GroupOrder.COUNT_DESC):
            levels.append((sizes.take(group_indexes), direction))
        for dimension_labels, indexes in zip(labels, label_indexes):
            levels += _build_key_levels(dimension_labels.distinct.take(indexes), grouping.order)
        return result_set_indexes, levels

    cost = HASHING_COST * len(group_indexes) * (1 + len(labels))
    result_set_indexes, levels = await frame.run_computation(cost, build_sort_levels)
    if first is None:
        selected_count = len(group_indexes)
    else:
        result_set_count = int(result_set_indexes.max(initial=0)) + 1
        selected_count = min(len(group_indexes), first * result_set_count)
    cost = 2 * HASHING_COST * len(group_indexes) * len(levels) + SORTING_COST * selected_count
    selection = await frame.run_computation(
        cost, _select_first_groups, result_set_indexes, levels, first
    )
    selected_groups = group_indexes[selection]
    if totals and len(selected_groups) < len(group_indexes):
        await frame.run_computation(len(sizes), _check_omitted_totals, totals, selected_groups)
    return selected_groups


def _build_total_levels(
    totals: ConvertedTotals, group_indexes: NumericArray, direction: str
) -> list[RankLevel]:
    """Return the levels that sort by total. Groups without a total are tied and sort last."""
    is_unknown = totals.missing_rate_indexes.take(group_indexes) >= 0
    levels: list[RankLevel] = [(is_unknown, "ascending")]
    for limbs in totals.units[::-1]:
        if limbs.any():
            levels.append((np.where(is_unknown, 0, limbs.take(group_indexes)), direction))
    return levels


def _build_key_levels(labels: pa.Array, order: GroupOrder) -> list[RankLevel]:
    """Return the levels that sort by `labels`. Nulls sort last in both directions."""
    if order is GroupOrder.KEY_DESC:
        return [(pc.equal(labels, NULL_LABEL), "ascending"), (labels, "descending")]
    return [(labels, "ascending")]


def _select_first_groups(
    result_set_indexes: NumericArray, levels: list[RankLevel], first: int | None
) -> NumericArray:
    """Return the indexes of the `first` groups of each result set, in sorted order."""
    is_single_result_set = not result_set_indexes.any()
    if not (is_single_result_set and levels):
        levels = [(result_set_indexes, "ascending"), *levels]
    table = pa.table({str(index): values for index, (values, _) in enumerate(levels)})
    sort_keys = [(str(index), direction) for index, (_, direction) in enumerate(levels)]
    if is_single_result_set and first is not None and first < len(result_set_indexes):
        top_indexes = pc.select_k_unstable(table, first, sort_keys)
        top_order = pc.sort_indices(table.take(top_indexes), sort_keys)
        sorted_indexes: NumericArray = top_indexes.take(top_order).to_numpy()
        return sorted_indexes
    sorted_indexes = pc.sort_indices(table, sort_keys).to_numpy()
    if first is None:
        return sorted_indexes
    result_set_indexes = result_set_indexes[sorted_indexes]
    start_offsets = np.searchsorted(result_set_indexes, result_set_indexes)
    return sorted_indexes[np.arange(len(result_set_indexes)) - start_offsets < first]


def _check_omitted_totals(totals: ConvertedTotals, selected_groups: NumericArray) -> None:
    """Raise if an omitted group has no total: it might belong among the selected groups."""
    missing_rate_indexes = totals.missing_rate_indexes.copy()
    missing_rate_indexes[selected_groups] = -1
    missing_rate_index = missing_rate_indexes.max()
    if missing_rate_index >= 0:
        raise totals.build_error(missing_rate_index)
