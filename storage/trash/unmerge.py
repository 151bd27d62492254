"""The steps that a restore adds to undo a merge. `relinking.py` moves the references back."""

from salesgraph.storage.history import trashed_records
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.documents import are_values_equal
from salesgraph.storage.model.records import Document, Record
from salesgraph.storage.model.types import TypeRegistry
from salesgraph.storage.records import operations
from salesgraph.storage.records.pending_links import load_links
from salesgraph.storage.transactions.alias_lookups import MERGEABLE_TYPE_KEYS
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import link_jobs, merge_values, relinking


def can_undo_merge(model: TypeRegistry, access: Access, record_id: str) -> bool:
    """Return whether the caller may undo merges, and `record_id` has a mergeable type."""
    record_type = model.find_type(record_id)
    is_mergeable = record_type is not None and record_type.key in MERGEABLE_TYPE_KEYS
    return is_mergeable and access.is_admin and access.write_types is None


async def resume_undo(transaction: WriteTransaction, record_id: str) -> bool:
    """Schedule the remaining moved links of the live `record_id`. Return whether it has any.

    This completes an interrupted undo, and rolls back an interrupted merge.
    """
    if not can_undo_merge(transaction.model, transaction.access, record_id):
        return False
    record = await transaction.get(record_id)
    if record is None:
        return False
    record_key = RecordKey.from_document(record)
    links, _ = await load_links(transaction.snapshot, [record_key], link_jobs.LINKS_PER_COMMIT)
    if not any(link.is_moved for link in links):
        return False
    transaction.get_state(relinking.DeferredRelinks).targets.append(record_key)
    relinking.mark_link_jobs(transaction, [record_key])
    return True


async def revert_target(
    transaction: WriteTransaction, trashed: TrashedRecord, source: Document
) -> None:
    """Remove the values of the merged `source` from its target, including its unique values."""
    target_keys, location = await trashed_records.follow_merges(transaction.snapshot, trashed)
    if not (trashed.merge and isinstance(location, Record)):
        return
    record_type = transaction.model.get_type(location.id)
    old_target = await transaction.get(location.id, include_nested=True) or {}
    target = dict(old_target)
    if len(target_keys) == 1:
        merge_values.remove_filled_values(target, source, trashed.merge)
    for field in record_type.unique_fields:
        if field.nullable and field.name in source:
            value = source[field.name]
            if await transaction.get_unique_value_owner(record_type, field, value) == location.id:
                target.pop(field.name, None)
    if not are_values_equal(target, old_target):
        operations.mark_updated(transaction, target)
        await relinking.replace_record(transaction, old_target, target)
