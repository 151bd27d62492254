"""Groups the records of result sets by their labels in one or more dimensions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from msgspec import Struct

from salesgraph.concurrency import gather_eagerly
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.query.aggregation.dimensions import Dimension, Grouping, GroupOrder
from salesgraph.storage.query.aggregation.group_assignment import (
    GroupAssignment,
    require_single_labels,
)
from salesgraph.storage.query.aggregation.labels import compute_labels, get_group_keys
from salesgraph.storage.query.aggregation.measures import Measures, iter_batches
from salesgraph.storage.query.aggregation.ranking import TOO_MANY_GROUPS_HINT, rank_groups
from salesgraph.storage.query.columnar.columns import NumericArray
from salesgraph.storage.query.columnar.frames import Frame, RecordFrame
from salesgraph.storage.query.expressions import Attribute
from salesgraph.storage.query.filters import evaluation
from salesgraph.storage.query.ordering.option_order import load_choice_attribute
from salesgraph.storage.query.result_sets import LazyResultSet, ResultSet
from salesgraph.storage.transactions.read_transaction import ReadTransaction


class Group(Struct):
    """One group in a response. The schema's `Group` type reads `key` and `count` by name."""

    key: list[str | None]
    dimensions: Sequence[Dimension]
    count: int
    # The aggregates shared by all groups of a frame, and this group's index in their results.
    measures: Measures
    group_index: int


async def group_result_sets(
    snapshot: ReadTransaction, access: Access, result_sets: Sequence[ResultSet], grouping: Grouping
) -> list[list[Group]]:
    """Return the groups of each of `result_sets`. The small result sets share one frame."""
    id_lists: dict[int, list[str]] = {}
    lazy_sets: dict[int, LazyResultSet] = {}
    for index, result_set in enumerate(result_sets):
        if not isinstance(result_set, LazyResultSet):
            id_lists[index] = result_set.ids
            continue
        ids = await result_set.find_ids_by_index()
        if ids is None:
            lazy_sets[index] = result_set
        else:
            id_lists[index] = ids

    pending_groups = [_group_lazy_result_set(lazy_set, grouping) for lazy_set in lazy_sets.values()]
    groups_by_index = dict(zip(lazy_sets, await gather_eagerly(pending_groups)))
    if id_lists:
        ids = list(chain.from_iterable(id_lists.values()))
        record_type = result_sets[0].query.record_type
        records = await evaluation.load_readable_records(snapshot, access, record_type, ids)
        frame = RecordFrame(snapshot, access, record_type, records)
        lengths = [len(id_list) for id_list in id_lists.values()]
        group_indexes = np.repeat(np.arange(len(id_lists)), lengths)
        assignment = GroupAssignment(frame, None, group_indexes, len(id_lists))
        groups_by_index |= zip(id_lists, await _build_groups(assignment, grouping))
    return [groups_by_index[index] for index in range(len(result_sets))]


async def group_rows(frame: Frame, rows: NumericArray, grouping: Grouping) -> list[Group]:
    """Return the groups of `rows`, which must be distinct row indexes of `frame`."""
    if len(rows) == len(frame):
        assignment = GroupAssignment(frame, None, None, 1)
    else:
        assignment = GroupAssignment(frame, rows, None, 1)
    (groups,) = await _build_groups(assignment, grouping)
    return groups


async def _group_lazy_result_set(result_set: LazyResultSet, grouping: Grouping) -> list[Group]:
    frame, rows = await result_set.scan_columns(grouping.expressions)
    return await group_rows(frame, rows, grouping)


async def _apply_option_order(frame: Frame, grouping: Grouping) -> Grouping:
    """Return `grouping` with the current options of each choice attribute in its dimensions."""
    descending = grouping.order is GroupOrder.KEY_DESC
    dimensions = list(grouping.dimensions)
    for index, dimension in enumerate(grouping.dimensions):
        record_type = dimension.reference.target if dimension.reference else frame.record_type
        attribute = await load_choice_attribute(
            frame.snapshot, record_type, dimension.expression, descending
        )
        if attribute:
            dimensions[index] = replace(
                dimension, expression=attribute, is_tags=attribute.is_multi_choice
            )
    return replace(grouping, dimensions=dimensions)


async def _build_groups(assignment: GroupAssignment, grouping: Grouping) -> list[list[Group]]:
    """Return each result set's groups. `assignment` must have one group for each result set."""
    frame = assignment.frame
    usage = frame.snapshot.usage
    groups: list[list[Group]] = [[] for _ in range(assignment.group_count)]
    if not len(assignment):
        return groups
    if any(isinstance(dimension.expression, Attribute) for dimension in grouping.dimensions):
        grouping = await _apply_option_order(frame, grouping)
    await frame.load_columns(grouping.expressions)
    for dimension in grouping.dimensions:
        await require_single_labels(assignment, dimension)
    labels = [await compute_labels(frame, dimension) for dimension in grouping.dimensions]
    for dimension_labels in labels:
        assignment = await assignment.split_by_labels(dimension_labels)
    sizes = await assignment.count_group_rows()
    measures = Measures(assignment)
    selected_groups = await rank_groups(assignment, labels, sizes, measures, grouping)
    measures.selected_groups = selected_groups
    usage.count_records(len(selected_groups), TOO_MANY_GROUPS_HINT)

    for batch in iter_batches(len(selected_groups)):
        if batch.start:
            await usage.yield_to_event_loop()
        result_set_indexes, label_indexes = assignment.decode_group_indexes(selected_groups[batch])
        key_columns = [
            get_group_keys(dimension_labels.distinct.take(indexes))
            for dimension_labels, indexes in zip(labels, label_indexes)
        ]
        group_values = zip(
            result_set_indexes.tolist(), sizes[selected_groups[batch]].tolist(), *key_columns
        )
        for index, (result_set_index, size, *key) in enumerate(group_values, batch.start):
            groups[result_set_index].append(Group(key, grouping.dimensions, size, measures, index))
    return groups
