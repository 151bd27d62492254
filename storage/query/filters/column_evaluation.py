"""Evaluates a filter on columns, with the same results as `evaluation.py` on loaded records."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.storage.model import sort_keys
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.attribute_paths import to_value_list
from salesgraph.storage.model.types import RecordType, Reference
from salesgraph.storage.query.columnar.bulk_conversions import (
    get_folding_converter,
    get_sort_key_converter,
)
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    BooleanArray,
    BulkConverter,
    NumericArray,
    build_string_array,
    convert_to_mask,
)
from salesgraph.storage.query.columnar.frames import Frame, PartitionFrame, build_string_converter
from salesgraph.storage.query.columnar.root_rows import compute_root_rows
from salesgraph.storage.query.expressions import FieldExpression, StoredField
from salesgraph.storage.query.filters import conditions, tree
from salesgraph.storage.query.filters.tree import (
    MATCH_ALL,
    AndFilter,
    Comparison,
    ExistsFilter,
    Filter,
    NotFilter,
    Operator,
    ReferenceFilter,
    RootFilter,
    TeamFilter,
)
from salesgraph.storage.transactions.hierarchies import get_hierarchy
from salesgraph.storage.transactions.read_transaction import ReadTransaction

_RANGE_OPERATORS = {"lt": pc.less, "lte": pc.less_equal, "gt": pc.greater, "gte": pc.greater_equal}


def collect_expressions(node: Filter) -> list[FieldExpression]:
    """Return the expressions that `node` needs from its own record type, to read in one batch."""
    expressions: list[FieldExpression] = []
    for descendant in tree.walk_filter(node, follow_references=False):
        if isinstance(descendant, Comparison) and not _is_id_comparison(descendant):
            expressions.append(descendant.expression)
        elif isinstance(descendant, ReferenceFilter):
            expressions.append(StoredField((descendant.reference.field,)))
        elif isinstance(descendant, RootFilter):
            expressions.append(StoredField((descendant.hierarchy.field,)))
    return list(dict.fromkeys(expressions))


def _is_id_comparison(comparison: Comparison) -> bool:
    """Return whether `comparison` can be evaluated on the frame's ids, without a column."""
    is_id = comparison.expression.name == "id"
    return is_id and comparison.operator in (Operator.IN, Operator.PRESENT)


async def scan_partitions(
    snapshot: ReadTransaction,
    access: Access,
    record_type: RecordType,
    partitions: Sequence[str],
    node: Filter,
    prefetch_expressions: Sequence[FieldExpression] = (),
) -> tuple[PartitionFrame, NumericArray]:
    """Return a frame of the records in `partitions`, and the indexes of the rows that match."""
    expressions = [*collect_expressions(node), *prefetch_expressions]
    frame = await PartitionFrame.open_frame(snapshot, access, record_type, partitions, expressions)
    if node is MATCH_ALL:
        return frame, np.arange(len(frame))
    return frame, np.flatnonzero(await evaluate_filter(frame, node))


async def evaluate_filter(frame: PartitionFrame, node: Filter) -> BooleanArray:
    """Return a mask of the rows of `frame` that match `node`."""
    match node:
        case AndFilter(subfilters):
            mask = np.ones(len(frame), bool)
            for subfilter in subfilters:
                mask = mask & await evaluate_filter(frame, subfilter)
                if not mask.any():
                    break
            return mask
        case NotFilter(subfilter):
            return ~await evaluate_filter(frame, subfilter)
        case Comparison(_, Operator.IN, operand) if _is_id_comparison(node):
            allowed_ids = build_string_array(list(operand))
            return await _compute_membership_mask(frame, frame.ids, allowed_ids)
        case Comparison() if _is_id_comparison(node):
            return np.ones(len(frame), bool)
        case Comparison(expression):
            value_mask = await _evaluate_on_dictionary(frame, node)
            column = await frame.load_column(expression)
            return await frame.run_computation(len(frame), value_mask.take, column.codes)
        case ReferenceFilter(reference, subfilter):
            targets = await frame.load_related_frame(
                reference, reference.target, collect_expressions(subfilter)
            )
            target_ids = targets.ids.filter(await evaluate_filter(targets, subfilter))
            codes, dictionary = await frame.load_column(StoredField((reference.field,)))
            value_mask = await _compute_membership_mask(frame, dictionary.strings, target_ids)
            return await frame.run_computation(len(frame), value_mask.take, codes)
        case ExistsFilter(reference, subfilter):
            reference_field = StoredField((reference.field,))
            referrers = await frame.load_related_frame(
                reference, reference.source, [reference_field, *collect_expressions(subfilter)]
            )
            target_ids = await _collect_target_ids(referrers, reference, subfilter)
            return await _compute_membership_mask(frame, frame.ids, target_ids)
        case RootFilter(hierarchy, subfilter):
            mask = await evaluate_filter(frame, subfilter)
            parents = await frame.load_column(StoredField((hierarchy.field,)))
            root_rows = await compute_root_rows(frame.snapshot.usage, frame.ids, parents)
            return await frame.run_computation(len(frame), mask.take, root_rows)
        case TeamFilter(subfilter):
            return await _include_managers(frame, await evaluate_filter(frame, subfilter))


async def find_referenced_ids(
    snapshot: ReadTransaction,
    access: Access,
    reference: Reference,
    subfilter: Filter,
    ids: list[str],
) -> set[str]:
    """Return those of `ids` that a readable record matching `subfilter` has as its `reference`."""
    source_type = reference.source
    expressions = [StoredField((reference.field,)), *collect_expressions(subfilter)]
    referrers = await PartitionFrame.open_frame(
        snapshot, access, source_type, access.get_partitions(source_type), expressions
    )
    referenced_ids = await _collect_target_ids(referrers, reference, subfilter)
    mask = await _compute_membership_mask(referrers, referenced_ids, build_string_array(ids))
    return set(referenced_ids.filter(mask).to_pylist())


async def _collect_target_ids(
    referrers: PartitionFrame, reference: Reference, subfilter: Filter
) -> pa.Array:
    """Return the distinct values of `reference` in the rows that match `subfilter`."""
    mask = await evaluate_filter(referrers, subfilter)
    codes, dictionary = await referrers.load_column(StoredField((reference.field,)))

    def select_distinct_ids() -> pa.Array:
        is_used = np.zeros(len(dictionary), bool)
        is_used[codes[mask]] = True
        return dictionary.strings.filter(is_used).drop_null()

    return await referrers.run_computation(len(referrers), select_distinct_ids)


async def _include_managers(reps: Frame, mask: BooleanArray) -> BooleanArray:
    """Return `mask` extended to the direct and indirect managers of the reps that it selects."""
    manager = get_hierarchy(reps.record_type)
    codes, managers = await reps.load_column(StoredField((manager.field,)))
    while True:
        manager_ids = managers.strings.take(codes[mask]).drop_null()
        expanded_mask = mask | await _compute_membership_mask(reps, reps.ids, manager_ids)
        if np.array_equal(expanded_mask, mask):
            return mask
        mask = expanded_mask


async def _compute_membership_mask(
    frame: Frame, strings: pa.Array, allowed_strings: pa.Array
) -> BooleanArray:
    """Return a mask of the `strings` that are in `allowed_strings`."""
    cost = HASHING_COST * (len(strings) + 2 * len(allowed_strings))
    return convert_to_mask(await frame.run_computation(cost, pc.is_in, strings, allowed_strings))


async def _evaluate_on_dictionary(frame: Frame, comparison: Comparison) -> BooleanArray:
    """Return a mask of the strings in the column's dictionary that satisfy `comparison`."""
    expression = comparison.expression
    _, dictionary = await frame.load_column(expression)
    if comparison.operator is Operator.HAS:
        predicate = build_string_converter(expression, conditions.build_predicate(comparison))
        matches = await dictionary.convert_strings(frame.snapshot.usage, predicate, pa.bool_())
        return convert_to_mask(matches)

    normalizer = conditions.get_normalizer(comparison)
    if normalizer is None:
        return await _evaluate_on_strings(frame, comparison, dictionary.strings)
    if not conditions.is_multivalued(expression):
        _, normalized = await frame.load_derived_array(
            expression,
            normalizer.name,
            normalizer.normalize,
            pa.string(),
            _get_bulk_normalizer(comparison),
        )
        return await _evaluate_on_strings(frame, comparison, normalized)

    def normalize_values(multi_value: object) -> list[str | None]:
        return [normalizer.normalize(value) for value in to_value_list(multi_value)]

    _, value_lists = await frame.load_derived_array(
        expression, ("elements", normalizer.name), normalize_values, pa.list_(pa.string())
    )
    value_mask = await _evaluate_on_strings(frame, comparison, value_lists.values)
    mask = np.zeros(len(value_lists), bool)
    mask[pc.list_parent_indices(value_lists).to_numpy()[value_mask]] = True
    return mask


def _get_bulk_normalizer(comparison: Comparison) -> BulkConverter | None:
    """Mirror `conditions.get_normalizer`."""
    match comparison.operator:
        case Operator.CONTAINS | Operator.STARTS_WITH | Operator.IN_FOLDED:
            return get_folding_converter(comparison.expression, sort_keys.fold_text)
        case Operator.IN_IGNORE_CASE:
            return get_folding_converter(comparison.expression, sort_keys.fold_case)
    return get_sort_key_converter(comparison.expression)


async def _evaluate_on_strings(
    frame: Frame, comparison: Comparison, normalized: pa.Array
) -> BooleanArray:
    """Return a mask of the `normalized` strings that satisfy `comparison`."""
    operand = comparison.operand
    cost = HASHING_COST * len(normalized)
    match comparison.operator:
        case Operator.IN | Operator.IN_IGNORE_CASE | Operator.IN_FOLDED:
            operands = build_string_array(conditions.normalize_operands(comparison))
            return await _compute_membership_mask(frame, normalized, operands)
        case Operator.CONTAINS:
            matches = await frame.run_computation(2 * cost, pc.match_substring, normalized, operand)
            return convert_to_mask(matches)
        case Operator.STARTS_WITH:
            matches = await frame.run_computation(cost, pc.starts_with, normalized, operand)
            return convert_to_mask(matches)
        case Operator.RANGE:
            mask = np.ones(len(normalized), bool)
            for operator_name, sort_key in conditions.get_sort_key_bounds(comparison):
                compare = _RANGE_OPERATORS[operator_name]
                matches = await frame.run_computation(cost, compare, normalized, sort_key)
                mask &= convert_to_mask(matches)
            return mask
    return convert_to_mask(normalized.is_valid())
