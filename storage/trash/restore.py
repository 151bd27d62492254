"""Restores a deletion: moves its records from the trash back into the org."""

from itertools import pairwise

from salesgraph.errors import AlreadyExistsError, ForbiddenError, NotFoundError, quote_value
from salesgraph.storage.access.permissions import check_unscoped
from salesgraph.storage.history import trashed_records
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.history.recording import PendingEvents
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model.records import (
    COLLABORATORS,
    PARTITION,
    RESTORED,
    SHARE,
    STEP_ID,
    UNLINKED,
    Document,
    Record,
)
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import RecordType, Reference
from salesgraph.storage.records import aliases, operations, subtree_sizes
from salesgraph.storage.records.pending_links import PendingLink, store_links
from salesgraph.storage.transactions import prefetch
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import link_jobs, listing, relinking, store, unmerge
from salesgraph.storage.trash.reference_targets import TargetsByField, resolve_targets

type Locations = dict[RecordKey, Record | TrashedRecord | None]


async def restore_record(transaction: WriteTransaction, record_id: str) -> list[str]:
    """Restore the latest deletion of `record_id` that the caller may undo. Return the ids."""
    if await unmerge.resume_undo(transaction, record_id):
        return [record_id]
    root = await _find_latest_restorable(transaction, record_id)
    await _check_owner_is_live(transaction, root)
    trashed_subtree = [
        root,
        *await listing.load_descendants(transaction.snapshot, [root.record_key], root.root_member),
    ]
    transaction.check_record_count(len(trashed_subtree))
    get_type = transaction.model.get_type
    records = [
        trashed_records.parse_document(get_type(trashed.record_key.id), trashed.record)
        for trashed in trashed_subtree
    ]
    if root.merge:
        await unmerge.revert_target(transaction, root, records[0])
    inputs = [(get_type(record["id"]), record) for record in records]
    await prefetch.prefetch_references(transaction, inputs)
    all_targets = await resolve_targets(transaction.snapshot, trashed_subtree)
    target_keys = list({target for targets in all_targets for target in targets.values() if target})
    target_records = await trashed_records.locate_records(transaction.snapshot, target_keys)
    locations = dict(zip(target_keys, target_records))
    for trashed, record, targets in zip(trashed_subtree, records, all_targets):
        await _reinsert_record(transaction, record, trashed.is_root, targets, locations)
        store.remove_from_trash(transaction, trashed)
        await transaction.yield_periodically(len(transaction.before))
    transaction.get_state(PendingEvents).restorations.append(records)
    if root.merge:
        await aliases.remove_aliases(transaction, records[0])
        await relinking.relink_restored(transaction, records, link_jobs.LINKS_PER_COMMIT)
    else:
        await relinking.relink_restored(transaction, records)
    if get_type(record_id).tracks_size:
        await subtree_sizes.invalidate_size(transaction, records[0])
    return [record["id"] for record in records]


async def _find_latest_restorable(transaction: WriteTransaction, record_id: str) -> TrashedRecord:
    if transaction.model.find_type(record_id):
        for trashed in await listing.load_by_id(transaction.snapshot, record_id):
            if trashed.is_expired(transaction.now):
                continue
            if trashed.merge and not transaction.access.is_admin:
                raise ForbiddenError(f"{record_id} was merged. Only an admin may undo a merge.")
            if trashed.merge:
                check_unscoped(transaction.access, "undo a merge")
            if await trashed_records.can_restore(transaction.snapshot, transaction.access, trashed):
                return trashed
    raise NotFoundError(
        f"The trash has no record with the id {quote_value(record_id)}.", field="id"
    )


async def _check_owner_is_live(transaction: WriteTransaction, trashed: TrashedRecord) -> None:
    """Raise `NotFoundError` if the required parent or owner of `trashed` is not live."""
    record_type = transaction.model.get_type(trashed.record_key.id)
    owner_key = trashed.get_restore_owner_key(record_type)
    reference = record_type.owner
    if owner_key is None or reference is None:
        return
    if reference.kind is ReferenceKind.PUBLIC_OWNER and reference.field.nullable:
        return
    (owner,) = await trashed_records.locate_records(transaction.snapshot, [owner_key])
    _, owner = await trashed_records.follow_merges(transaction.snapshot, owner)
    if not isinstance(owner, Record):
        raise _create_missing_target_error(trashed.record_key.id, reference, owner_key.id, owner)


def _create_missing_target_error(
    record_id: str, reference: Reference, target_id: str, target: TrashedRecord | None
) -> NotFoundError:
    description = f"{record_id} cannot be restored without its {reference.name} {target_id}"
    if target is None:
        return NotFoundError(f"{description}, which was permanently deleted.")
    root_id = RecordKey.parse_member(target.root_member).id
    return NotFoundError(f"{description}. Restore {root_id} first.", restoreFirst=root_id)


async def _reinsert_record(
    transaction: WriteTransaction,
    deleted_record: Document,
    is_root: bool,
    targets: TargetsByField,
    locations: Locations,
) -> None:
    record_type = transaction.model.get_type(deleted_record["id"])
    if await transaction.get(deleted_record["id"]):
        raise AlreadyExistsError(
            f"Another record now has the id {deleted_record['id']}. Delete it first."
        )
    await aliases.check_id_is_unaliased(transaction, deleted_record["id"], deleted_record["seq"])
    record = dict(deleted_record)
    if is_root:
        record[RESTORED] = True
    # These fields are recomputed from the record's parent and its remaining references.
    for name in PARTITION, SHARE, COLLABORATORS, UNLINKED:
        record.pop(name, None)
    await _restore_references(transaction, record_type, record, targets, locations)
    await operations.insert_record(transaction, record_type, record)


async def _restore_references(
    transaction: WriteTransaction,
    record_type: RecordType,
    record: Document,
    targets: TargetsByField,
    locations: Locations,
) -> None:
    """Set each reference whose target is live, and clear the others.

    A reference whose target is in the trash becomes a pending link. One whose target was merged
    moves, as the merge would have moved it.
    """
    is_updated = False
    trashed_targets = {}
    moves = []
    for reference in record_type.references.values():
        name = reference.field.name
        if name not in targets:
            continue
        target = targets[name]
        merge_targets, location = await trashed_records.follow_merges(
            transaction.snapshot, target and locations[target]
        )
        if target:
            moves += [(name, *pair) for pair in pairwise([target, *merge_targets])]
        old_id = record.get(name)
        if isinstance(location, Record):
            record[name] = location.id
            # If the manager at the time of deletion is now invalid, the restore fails instead.
            is_optional = old_id != location.id or name == STEP_ID
            if is_optional and not await relinking.is_valid_link(transaction, record, name):
                del record[name]
        elif reference.field.nullable:
            record.pop(name, None)
        else:
            raise _create_missing_target_error(record["id"], reference, record[name], location)
        if isinstance(location, TrashedRecord):
            trashed_targets[name] = location.record_key
        is_moved = old_id is not None and name in record
        is_versioned = location is None or is_moved or not reference.refers.weak
        is_updated |= is_versioned and record.get(name) != old_id
    if is_updated:
        operations.mark_updated(transaction, record)
    for name, target in trashed_targets.items():
        link = PendingLink(target, RecordKey.from_document(record), name, record["version"])
        store_links(transaction, [link])
    for name, source, merge_target in moves:
        referrer = RecordKey.from_document(record)
        link = PendingLink(source, referrer, name, record["version"], True, merge_target)
        store_links(transaction, [link])
