"""Evaluates a filter on loaded records. `column_evaluation.py` evaluates it on columns."""

from collections.abc import Sequence
from itertools import chain, compress, repeat
from typing import Any

from salesgraph.accessors import compile_filter
from salesgraph.concurrency import gather_eagerly
from salesgraph.storage.cache import readers
from salesgraph.storage.model import keys
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.types import RecordType, Reference
from salesgraph.storage.query.columnar import load_array_libraries
from salesgraph.storage.query.expressions import StoredField
from salesgraph.storage.query.filters import conditions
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
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.hierarchies import load_roots, load_subtree_ids
from salesgraph.storage.transactions.read_transaction import ReadTransaction
lazy from salesgraph.storage.query.filters import column_evaluation

# A filter on more child records than this scans their columns instead of loading them.
MAX_LOADED_CHILDREN = 2000


async def load_readable_records(
    source: loading.ValueSource, access: Access | None, record_type: RecordType, ids: Sequence[str]
) -> list[Record]:
    """Return the records of `ids` that exist and are readable. Only those count toward limits.

    The caller must not modify the list.
    `access` can be None if `source` read `ids` from a list in which every record is readable.
    """
    records = await source.load(readers.get_reader(record_type), ids)
    if access:
        records = access.filter_readable(records)
    elif not all(records):
        records = [record for record in records if record is not None]
    if len(records) < len(ids):
        ids = [record.id for record in records]
    source.usage.count_distinct_records(ids)
    return records


async def filter_records(
    source: loading.ValueSource, access: Access, records: list[Record], node: Filter
) -> list[Record]:
    """Return the `records` that match `node`, in their original order."""
    if not records:
        return records
    if type(node) is Comparison and (matches := _compare_own_field(records, node)) is not None:
        return matches
    match node:
        case AndFilter(subfilters):
            for subfilter in subfilters:
                records = await filter_records(source, access, records, subfilter)
            return records
        case NotFilter(subfilter):
            # Point-in-time records may share an id, so they are compared by object identity.
            matching_records = await filter_records(source, access, records, subfilter)
            matching_object_ids = {id(record) for record in matching_records}
            return [record for record in records if id(record) not in matching_object_ids]
        case Comparison(expression):
            return _apply_comparison(records, await expression.load_values(source, records), node)
        case ReferenceFilter(reference, subfilter):
            target_ids = [reference.field.get(record) for record in records]
            matching_ids = await _find_matching_ids(
                source, access, reference.target, target_ids, subfilter
            )
            return [
                record
                for record, target_id in zip(records, target_ids)
                if target_id in matching_ids
            ]
        case ExistsFilter(reference, subfilter):
            matching_ids = await _find_matching_parent_ids(
                source, access, records, reference, subfilter
            )
            return [record for record in records if record.id in matching_ids]
        case RootFilter(hierarchy, subfilter):
            roots = await load_roots(source, hierarchy, records)
            distinct_roots = list({root.id: root for root in roots}.values())
            matching_roots = await filter_records(source, access, distinct_roots, subfilter)
            matching_ids = {root.id for root in matching_roots}
            return [record for record, root in zip(records, roots) if root.id in matching_ids]
        case TeamFilter(subfilter):
            teams = await gather_eagerly(
                [load_subtree_ids(source, source.model.rep, rep.id) for rep in records]
            )
            rep_ids = list(chain.from_iterable(teams))
            matching_ids = await _find_matching_ids(
                source, access, source.model.rep, rep_ids, subfilter
            )
            return [rep for rep, team in zip(records, teams) if not matching_ids.isdisjoint(team)]


async def _find_matching_ids(
    source: loading.ValueSource,
    access: Access,
    record_type: RecordType,
    ids: list[Any],
    node: Filter,
) -> set[str]:
    distinct_ids = [record_id for record_id in dict.fromkeys(ids) if record_id]
    records = await load_readable_records(source, access, record_type, distinct_ids)
    return {record.id for record in await filter_records(source, access, records, node)}


def _compare_own_field(records: list[Record], comparison: Comparison) -> list[Record] | None:
    """Apply an IN or RANGE `comparison` on a field of the records themselves, else return None."""
    expression = comparison.expression
    if type(expression) is not StoredField or len(expression.path) > 1:
        return None
    (field,) = expression.path
    if comparison.operator is Operator.IN:
        return compile_filter(field, field.attribute, ("in",))(records, comparison.operand)
    if comparison.operator is Operator.RANGE:
        operator_names, bounds = zip(*comparison.operand)
        return compile_filter(field, field.attribute, operator_names)(records, *bounds)
    return None


def _apply_comparison(
    records: list[Record], values: list[Any], comparison: Comparison
) -> list[Record]:
    # These loops, for the fields of nested objects, execute no Python bytecode.
    if isinstance(comparison.expression, StoredField):
        if comparison.operator is Operator.IN:
            return list(compress(records, map(comparison.operand.__contains__, values)))
        if comparison.operator is Operator.RANGE and all(values):
            for operator_name, bound in comparison.operand:
                mask = list(map(conditions.RANGE_OPERATORS[operator_name], values, repeat(bound)))
                records = list(compress(records, mask))
                values = list(compress(values, mask))
            return records
    predicate = conditions.build_predicate(comparison)
    return [record for record, value in zip(records, values) if predicate(value)]


async def _find_matching_parent_ids(
    source: loading.ValueSource,
    access: Access,
    parents: list[Record],
    reference: Reference,
    subfilter: Filter,
) -> set[str]:
    """Return the ids of the `parents` with a matching child. Other ids may be included."""
    list_keys = [keys.get_referrers_key(reference, parent.id) for parent in parents]
    child_lists = await source.load(readers.LIST, list_keys)
    if subfilter == MATCH_ALL and not reference.needs_access_check:
        return {parent.id for parent, children in zip(parents, child_lists) if children}
    if sum(ids if isinstance(ids, int) else len(ids) for ids in child_lists) > MAX_LOADED_CHILDREN:
        # Only a `ReadTransaction` has child lists and columns to scan.
        assert isinstance(source, ReadTransaction)
        return await _scan_matching_parent_ids(source, access, parents, reference, subfilter)
    child_ids = list(chain.from_iterable(await loading.load_list_ids(source, list_keys)))
    children = await load_readable_records(source, access, reference.source, child_ids)
    matching_children = await filter_records(source, access, children, subfilter)
    return {reference.field.get(child) for child in matching_children}


async def _scan_matching_parent_ids(
    snapshot: ReadTransaction,
    access: Access,
    parents: list[Record],
    reference: Reference,
    subfilter: Filter,
) -> set[str]:
    await load_array_libraries()
    parent_ids = [parent.id for parent in parents]
    return await column_evaluation.find_referenced_ids(
        snapshot, access, reference, subfilter, parent_ids
    )
