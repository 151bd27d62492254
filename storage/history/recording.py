"""Writes a commit's history entries and its references in the event stream."""

from collections.abc import Callable, Sequence

import msgspec

from salesgraph.storage.history import entries, event_references
from salesgraph.storage.history.entries import Action, FieldChange, HistoryEntry
from salesgraph.storage.history.event_references import EventReference
from salesgraph.storage.history.stage_times import is_created_by_feed
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import STAGE_ENTERED_AT, Document
from salesgraph.storage.transactions.commands import RecordChange
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# By id and `seq`.
type OriginalRecords = dict[tuple[str, int], Document]


class Deletion(msgspec.Struct, frozen=True):
    """A record and its descendants, which one delete moves to the trash."""

    # Their last states, parents first.
    records: list[Document]
    # The `seq` of the first record's parent or owner.
    owner_seq: int | None
    # The `seq` of each target of their non-owning references, by id.
    target_seqs: dict[str, int]


class PendingEvents:
    """The transaction state for the events that `transaction.changes` does not identify."""

    def __init__(self) -> None:
        self.deletions: list[Deletion] = []
        # The records of each restore, as they were in the trash.
        self.restorations: list[list[Document]] = []
        self.erasures: list[EventReference] = []
        # Set by an import that replaces a record together with its history.
        self.is_history_imported = False


_NO_EVENTS = PendingEvents()


def get_pending_events(transaction: WriteTransaction) -> PendingEvents:
    """Return the state for reading only. To modify it, call `get_state(PendingEvents)`."""
    events: PendingEvents = transaction.states.get(PendingEvents, _NO_EVENTS)
    return events


def has_events(transaction: WriteTransaction) -> bool:
    return bool(transaction.changes or get_pending_events(transaction).erasures)


def write_history(
    transaction: WriteTransaction,
    on_deletion: Callable[[WriteTransaction, Deletion, HistoryEntry], None],
) -> None:
    """Write one event for each changed record. Call `on_deletion` after each deletion's entry."""
    changes = transaction.changes
    events = get_pending_events(transaction)
    if not (changes or events.erasures):
        return
    # Logical timestamps must exceed those of earlier entries, whichever worker's clock set those.
    transaction.last_seq = max(transaction.last_seq, transaction.snapshot.at_commit.timestamp)
    references = []
    for records in events.restorations:
        entry = _build_cascade_entry(transaction, Action.RESTORED, records)
        references.append(_append_entry(transaction, entry, records[0]))
    originals = _get_original_records(events, changes)
    live_records = [change.after for change in changes if change.after]
    recreated_records = []
    if events.deletions:
        deleted_ids = {record["id"] for deletion in events.deletions for record in deletion.records}
        recreated_records = [record for record in live_records if record["id"] in deleted_ids]
        live_records = [record for record in live_records if record["id"] not in deleted_ids]
    references += _record_writes(transaction, originals, live_records)
    for deletion in events.deletions:
        references += _record_writes(transaction, originals, deletion.records)
        entry = _build_cascade_entry(transaction, Action.DELETED, deletion.records)
        references.append(_append_entry(transaction, entry, deletion.records[0]))
        on_deletion(transaction, deletion, entry)
    if recreated_records:
        # A batch can reuse a deleted record's id. That creation event must follow the deletion.
        references += _record_writes(transaction, originals, recreated_records)
    transaction.commands.event_references = event_references.encode_references(
        references + events.erasures
    )


def _get_original_records(
    events: PendingEvents, changes: Sequence[RecordChange]
) -> OriginalRecords:
    """Return the changed records, live or trashed, as they were before the transaction."""
    originals = {
        (record["id"], record["seq"]): record
        for records in events.restorations
        for record in records
    }
    for change in changes:
        if change.before:
            originals[change.record_id, change.before["seq"]] = change.before
    return originals


def _record_writes(
    transaction: WriteTransaction, originals: OriginalRecords, records: list[Document]
) -> list[EventReference]:
    """Append an entry for each updated record. Return the references of creations and updates."""
    is_history_imported = get_pending_events(transaction).is_history_imported
    references = []
    for record in records:
        original = originals.get((record["id"], record["seq"]))
        if original is None:
            references.append(EventReference(record["id"], record["seq"]))
        elif original["version"] != record["version"] and not is_history_imported:
            field_changes = entries.compute_field_changes(
                transaction.model.get_type(record["id"]), original, record
            )
            entry = build_entry(transaction, Action.UPDATED, original, field_changes)
            changes_stage_time = original.get(STAGE_ENTERED_AT) != record.get(STAGE_ENTERED_AT)
            if changes_stage_time and is_created_by_feed(original):
                entry.previous_stage_time = original.get(STAGE_ENTERED_AT, original["createdAt"])
            references.append(_append_entry(transaction, entry, record))
    return references


def build_entry(
    transaction: WriteTransaction,
    action: Action,
    record: Document,
    changes: Sequence[FieldChange] = (),
) -> HistoryEntry:
    """Build the next history entry of `record`, which has the version from before `action`."""
    logical_timestamp = transaction.allocate_seq()
    clock_offset = logical_timestamp - transaction.timestamp_us
    return HistoryEntry(
        logical_timestamp,
        clock_offset,
        action,
        transaction.access.rep_id,
        transaction.via,
        record["version"],
        list(changes),
    )


def _build_cascade_entry(
    transaction: WriteTransaction, action: Action, records: list[Document]
) -> HistoryEntry:
    entry = build_entry(transaction, action, records[0])
    entry.other_ids = [record["id"] for record in records[1:]]
    return entry


def _append_entry(
    transaction: WriteTransaction, entry: HistoryEntry, record: Document
) -> EventReference:
    transaction.commands.add(
        "RPUSH", keys.get_history_key(record["id"], record["seq"]), entries.encode_entry(entry)
    )
    return EventReference(
        record["id"], record["seq"], entry.logical_timestamp, is_cascade=bool(entry.other_ids)
    )
