"""Identifies the record that a trashed record referred to, since ids can be reused."""

from collections.abc import Sequence

from salesgraph.concurrency import gather_eagerly
from salesgraph.storage.history import entries
from salesgraph.storage.history.entries import Action, HistoryEntry, RecordKey
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model.documents import to_shallow_document
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.trash import listing

# None means that the target no longer exists or cannot be identified.
type TargetsByField = dict[str, RecordKey | None]


async def resolve_targets(
    snapshot: ReadTransaction, trashed_records: Sequence[TrashedRecord]
) -> list[TargetsByField]:
    """Return the targets of the records of one deletion, except parents deleted with them."""
    resolved: list[TargetsByField] = []
    unrecorded: list[tuple[TargetsByField, str, str]] = []
    for trashed in trashed_records:
        record_type = snapshot.model.get_type(trashed.record_key.id)
        targets: TargetsByField = {}
        for reference in record_type.references.values():
            name = reference.field.name
            if name in trashed.references:
                targets[name] = RecordKey.parse_member(trashed.references[name])
            elif name not in trashed.record or (
                reference.kind is ReferenceKind.PARENT and not trashed.is_root
            ):
                continue
            elif reference is record_type.owner:
                targets[name] = trashed.get_owner_key(record_type)
            else:
                unrecorded.append((targets, name, trashed.record[name]))
        resolved.append(targets)
    target_ids = list({target_id for _, _, target_id in unrecorded})
    inferred_keys = await gather_eagerly(
        [_infer_target(snapshot, trashed_records[0], target_id) for target_id in target_ids]
    )
    keys_by_id = dict(zip(target_ids, inferred_keys))
    for targets, name, target_id in unrecorded:
        targets[name] = keys_by_id[target_id]
    return resolved


async def _infer_target(
    snapshot: ReadTransaction, deletion: TrashedRecord, target_id: str
) -> RecordKey | None:
    """Return the record that had `target_id` at the time of `deletion`, unless that is ambiguous.

    Release 0.2.0 stored only the ids of a trashed record's targets. A target was live when its
    referrer was deleted, so it was created earlier and was not in the trash then.
    """
    deleted_at = deletion.logical_timestamp
    candidates = []
    for record, history in await _load_copies(snapshot, target_id, deleted_at):
        # One batch can delete the referrer and the target and reuse the id, all before the logical
        # timestamp of the deletion.
        may_be_from_same_commit = (
            record["seq"] > deletion.timestamp_us
            and record["createdAt"] == deletion.timestamp_us // 1000 * 1000
        )
        if record["seq"] > deleted_at or may_be_from_same_commit:
            continue
        if not await _was_in_trash(snapshot, target_id, record, history, deleted_at):
            candidates.append(RecordKey.from_document(record))
    return candidates[0] if len(candidates) == 1 else None


async def _load_copies(
    snapshot: ReadTransaction, record_id: str, logical_timestamp: int
) -> list[tuple[Document, list[HistoryEntry]]]:
    """Return the records with `record_id` that are live or were deleted after `logical_timestamp`.

    Each is paired with its history entries after `logical_timestamp`.
    """
    (live_record,) = await loading.load_mixed_records(snapshot, [record_id])
    records = [
        trashed.record | {"createdAt": trashed.created_at}
        for trashed in await listing.load_by_id(snapshot, record_id)
        if trashed.logical_timestamp > logical_timestamp
    ]
    if live_record:
        records.append(to_shallow_document(live_record))
    histories = await entries.load_histories(
        snapshot, [RecordKey.from_document(record) for record in records], logical_timestamp
    )
    return list(zip(records, histories))


async def _was_in_trash(
    snapshot: ReadTransaction,
    target_id: str,
    record: Document,
    history: list[HistoryEntry],
    logical_timestamp: int,
) -> bool:
    """Return whether `target_id` was in the trash at `logical_timestamp`.

    It was if the first later entry of `record`, or of an ancestor, is a restore that includes it.
    """
    if history and history[0].action is Action.RESTORED:
        return target_id in (record["id"], *history[0].other_ids)
    parent = snapshot.model.get_type(record["id"]).parent
    if parent is None:
        return False
    name = parent.field.name
    former_ids = (
        old_value for entry in history for path, old_value, _ in entry.changes if path == name
    )
    parent_id = next(former_ids, record.get(name))
    if parent_id:
        parent_copies = await _load_copies(snapshot, parent_id, logical_timestamp)
        for copy, copy_history in parent_copies:
            if await _was_in_trash(snapshot, target_id, copy, copy_history, logical_timestamp):
                return True
    return False
