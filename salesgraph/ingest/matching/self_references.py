"""Support for rows of a `Hierarchy` type that reference each other in any order."""

import re

from salesgraph.ingest.mapping.fields import DELETED, ReferenceLookup
from salesgraph.ingest.mapping.inputs import NAME_IF_NEW, Change
from salesgraph.ingest.mapping.table import Table
from salesgraph.ingest.matching.references import ReferenceResolver
from salesgraph.ingest.report import FeedReport
from salesgraph.storage.model.types import Reference
from salesgraph.storage.records import operations
from salesgraph.storage.transactions import prefetch
from salesgraph.storage.transactions.write_transaction import WriteTransaction


def get_parent_lookups(table: Table) -> list[ReferenceLookup]:
    """Return the columns of `table` that identify a parent in its type's hierarchy."""
    hierarchy = table.fields.record_type.hierarchy
    if hierarchy is None:
        return []
    lookups = table.fields.lookups_by_reference[hierarchy]
    return [lookup for lookup in lookups if lookup.name in table.columns]


async def register_targets(
    transaction: WriteTransaction,
    hierarchy: Reference,
    changes: list[Change],
    resolver: ReferenceResolver,
) -> None:
    """Assign ids to new records and register all rows, so a row can reference a later one."""
    for change in changes:
        if change.data.get(DELETED):
            continue
        lookup_values = {"name": change.data.get(NAME_IF_NEW)} | change.data
        # A record that was matched on a unique field may have a different id in the sheet.
        lookup_values["id"] = change.provided_id
        if not change.record_id:
            change.data.setdefault("id", operations.generate_id(hierarchy.source))
        resolver.add_target(hierarchy, get_record_id(change), lookup_values)
    await prefetch.prefetch_records(transaction, [get_record_id(change) for change in changes])


def rewrite_rejection_reasons(
    transaction: WriteTransaction, hierarchy: Reference, changes: list[Change], report: FeedReport
) -> None:
    """Replace new records' ids in rejection reasons with line numbers.

    A generated id does not occur in the file, so the user could not find its row.
    """
    type_key = hierarchy.source.key
    id_pattern = re.compile(rf"{type_key}:[\w-]+")
    labels_by_id = {
        change.data["id"]: f"the {type_key} on line {change.line}"
        for change in changes
        if "id" in change.data
    }
    for change in changes:
        if change.line not in report.rejected:
            continue
        reason = report.rejected[change.line]
        parent_id = change.data.get(hierarchy.field.name, "")
        is_parent_missing = parent_id in labels_by_id and not transaction.records[parent_id]
        if is_parent_missing and parent_id != get_record_id(change) and parent_id in reason:
            reason = (
                f"The {hierarchy.name}, {parent_id}, is rejected too, "
                f"or the {hierarchy.name}s form a cycle."
            )
        reason = id_pattern.sub(lambda match: labels_by_id.get(match[0], match[0]), reason)
        report.reject_row(change.line, reason)


def get_record_id(change: Change) -> str:
    """Return the id of the matched record, or else the new record's id, or "" if it has none."""
    return change.record_id or change.data.get("id", "")
