"""Evaluate a filter on an `OrgCopy`, so that it sees the same snapshot as the exported rows.

The copy contains records, but not the indexes of to-many relations. Each condition on such a list
is therefore evaluated first, by scanning all possible members, and replaced with a filter on ids.
"""

from collections.abc import AsyncIterator, Iterator

from salesgraph.storage.model.access_policy import OPERATOR
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.types import RecordType, TypeRegistry
from salesgraph.storage.query.expressions import ChildMaximum, StoredField
from salesgraph.storage.query.filters import conditions, evaluation, tree
from salesgraph.storage.query.filters.tree import (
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
from salesgraph.storage.transactions import hierarchies
from salesgraph.transfer.org_copy import OrgCopy


def iter_filter_types(model: TypeRegistry, record_filter: Filter) -> Iterator[RecordType]:
    """Yield the record types that `record_filter` reads through references."""
    for node in tree.walk_filter(record_filter):
        if isinstance(node, ReferenceFilter | ExistsFilter):
            yield node.reference.source
            yield node.reference.target
        elif isinstance(node, Comparison) and isinstance(node.expression, ChildMaximum):
            reference, _ = node.expression.get_child_field(model.initiative)
            yield reference.source


async def resolve_list_filters(org_copy: OrgCopy, record_filter: Filter) -> Filter:
    """Return an equivalent filter without list conditions, for `iter_matching_records`."""
    match record_filter:
        case AndFilter(subfilters):
            resolved = [await resolve_list_filters(org_copy, subfilter) for subfilter in subfilters]
            return AndFilter(tuple(resolved))
        case NotFilter(subfilter):
            return NotFilter(await resolve_list_filters(org_copy, subfilter))
        case ReferenceFilter(reference, subfilter):
            return ReferenceFilter(reference, await resolve_list_filters(org_copy, subfilter))
        case RootFilter(hierarchy, subfilter):
            return RootFilter(hierarchy, await resolve_list_filters(org_copy, subfilter))
        case ExistsFilter(reference, subfilter):
            target_ids: set[str] = set()
            subfilter = await resolve_list_filters(org_copy, subfilter)
            async for children in iter_matching_records(org_copy, reference.source, subfilter):
                target_ids.update(reference.field.get(child) for child in children)
            return _build_id_filter(reference.target, target_ids)
        case TeamFilter(subfilter):
            subfilter = await resolve_list_filters(org_copy, subfilter)
            rep_ids = await _find_reps_and_managers(org_copy, subfilter)
            return _build_id_filter(org_copy.model.rep, rep_ids)
        case Comparison(ChildMaximum() as expression):
            matches_value = conditions.build_predicate(record_filter)
            maximums = _compute_child_maximums(org_copy, expression)
            ids = {parent_id for parent_id, value in maximums.items() if matches_value(value)}
            return _build_id_filter(org_copy.model.initiative, ids)
    return record_filter


def _compute_child_maximums(org_copy: OrgCopy, expression: ChildMaximum) -> dict[str, int]:
    """Return the value of `expression` by id, for each initiative that has children."""
    reference, field = expression.get_child_field(org_copy.model.initiative)
    maximums: dict[str, int] = {}
    for children in org_copy.iter_record_batches(reference.source):
        for child in children:
            parent_id, value = reference.field.get(child), field.get(child)
            maximums[parent_id] = max(value, maximums.get(parent_id, value))
    return maximums


async def iter_matching_records(
    org_copy: OrgCopy, record_type: RecordType, record_filter: Filter
) -> AsyncIterator[list[Record]]:
    """Yield batches of the records that match `record_filter`, in creation order."""
    for records in org_copy.iter_record_batches(record_type):
        org_copy.usage.reset_read_counters()
        yield await evaluation.filter_records(org_copy, OPERATOR, records, record_filter)


async def _find_reps_and_managers(org_copy: OrgCopy, record_filter: Filter) -> set[str]:
    """Return the ids of the reps that match `record_filter`, and of their transitive managers."""
    rep_type = org_copy.model.rep
    get_manager_id = hierarchies.get_hierarchy(rep_type).field.get
    manager_ids = {
        rep.id: get_manager_id(rep)
        for reps in org_copy.iter_record_batches(rep_type)
        for rep in reps
    }
    rep_ids: set[str] = set()
    async for reps in iter_matching_records(org_copy, rep_type, record_filter):
        for rep in reps:
            for rep_id in hierarchies.iter_path_to_root(manager_ids, rep.id):
                if rep_id in rep_ids:
                    break
                rep_ids.add(rep_id)
    return rep_ids


def _build_id_filter(record_type: RecordType, ids: set[str]) -> Comparison:
    return Comparison(StoredField((record_type.fields["id"],)), Operator.IN, frozenset(ids))
