"""Evaluates the write policy for stored records in batches, without a write transaction."""

from collections import Counter
from collections.abc import Sequence

from salesgraph.storage.cache import readers
from salesgraph.storage.model import indexes, keys
from salesgraph.storage.model.access_policy import Access, RecordOwnership, WriteAction
from salesgraph.storage.model.documents import to_shallow_document
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.indexes import ranges
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction


async def filter_updatable(
    snapshot: ReadTransaction, access: Access, record_type: RecordType, records: Sequence[Record]
) -> list[Record]:
    """Return those of `records` that the caller may update."""
    return await _filter_by_policy(snapshot, access, WriteAction.WRITE, record_type, records)


async def filter_deletable(
    snapshot: ReadTransaction, access: Access, record_type: RecordType, records: Sequence[Record]
) -> list[Record]:
    """Return those of `records` that the caller may delete, regardless of their children."""
    if record_type is snapshot.model.org:
        return []
    records = await _filter_by_policy(snapshot, access, WriteAction.DELETE, record_type, records)
    for reference in record_type.lists.values():
        if reference.refers.weak and not access.is_in_scope(reference.source):
            # The delete would clear this reference in each referrer.
            list_keys = [keys.get_referrers_key(reference, record.id) for record in records]
            referrer_lists = await snapshot.load(readers.LIST, list_keys)
            records = [record for record, found in zip(records, referrer_lists) if not found]
    if record_type.collaborator_references:
        records = await _filter_by_collaborator_changes(snapshot, access, record_type, records)
    return records


async def _filter_by_policy(
    snapshot: ReadTransaction,
    access: Access,
    action: WriteAction,
    record_type: RecordType,
    records: Sequence[Record],
) -> list[Record]:
    if not access.is_in_scope(record_type):
        return []
    records = access.filter_readable(records)
    if access.is_admin:
        return records
    allowed_records = []
    for record, owner_id in zip(records, await _load_owner_ids(snapshot, record_type, records)):
        ownership = RecordOwnership(
            record_type, owner_id, record.share_key, record.created_by_id, record.created_at
        )
        if access.get_denial_reason(action, ownership) is None:
            allowed_records.append(record)
    return allowed_records


async def _load_owner_ids(
    snapshot: ReadTransaction, record_type: RecordType, records: Sequence[Record | None]
) -> list[str | None]:
    """Return the id of the rep who owns each record or its root ancestor."""
    if record_type.is_private:
        return [record.partition if record else None for record in records]
    owner = record_type.owner
    if owner is None:
        return [None] * len(records)
    target_ids = [owner.field.get(record) if record else None for record in records]
    if owner.kind is not ReferenceKind.PARENT:
        return target_ids
    parents = await loading.load_optional(snapshot, readers.get_reader(owner.target), target_ids)
    return await _load_owner_ids(snapshot, owner.target, parents)


async def _filter_by_collaborator_changes(
    snapshot: ReadTransaction, access: Access, record_type: RecordType, records: list[Record]
) -> list[Record]:
    """Exclude the records whose deletion would remove a collaborator without permission."""
    references = [
        (record, rep_id, reference_count)
        for record in records
        if not access.has_owner_rights(record.partition)
        for rep_id, reference_count in Counter(
            indexes.get_collaborator_ids(record_type, to_shallow_document(record))
        ).items()
    ]
    reference_ranges = [
        ranges.build_equality_range(keys.get_collaborators_key(str(record.share_key)), rep_id)
        for record, rep_id, _ in references
    ]
    total_counts = await ranges.count_range_members(snapshot, reference_ranges)
    removed_ids: dict[str, set[str]] = {}
    for (record, rep_id, reference_count), total_count in zip(references, total_counts):
        if total_count <= reference_count:
            removed_ids.setdefault(record.id, set()).add(rep_id)
    return [
        record
        for record in records
        if record.id not in removed_ids
        or access.can_change_collaborators([record.partition], set(), removed_ids[record.id])
    ]
