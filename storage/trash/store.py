"""Adds trashed records to the trash and its indexes, and removes them."""

from collections.abc import Iterator

import msgspec

from salesgraph.storage.history.entries import HistoryEntry, RecordKey
from salesgraph.storage.history.recording import Deletion
from salesgraph.storage.history.trashed_records import Merge, TrashedRecord
from salesgraph.storage.model import keys
from salesgraph.storage.model.documents import to_json
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.records import pending_links
from salesgraph.storage.transactions.write_transaction import WriteTransaction


class PendingMerges:
    """The transaction state that marks deletions as merges."""

    def __init__(self) -> None:
        self.merges_by_source: dict[RecordKey, Merge] = {}


def add_to_trash(transaction: WriteTransaction, deletion: Deletion, entry: HistoryEntry) -> None:
    """Store and index the records of `deletion`. `entry` is the deletion's history entry."""
    records = deletion.records
    root_key = RecordKey.from_document(records[0])
    seqs_by_id = {record["id"]: record["seq"] for record in records}
    for record in records:
        record_type = transaction.model.get_type(record["id"])
        fields = to_json(record_type, record, include_hidden=True)
        trashed = TrashedRecord(
            fields,
            deletion.owner_seq,
            root_key.member,
            entry.logical_timestamp,
            entry.timestamp_us,
            entry.actor_id,
        )
        if record is records[0]:
            trashed.record_count = len(records)
            trashed.merge = transaction.get_state(PendingMerges).merges_by_source.get(root_key)
        elif record_type.owner:
            trashed.owner_seq = seqs_by_id[record[record_type.owner.field.name]]
        for reference in record_type.references.values():
            target_id = record.get(reference.field.name)
            if reference.kind is ReferenceKind.NON_OWNING and target_id in deletion.target_seqs:
                target_member = keys.encode_member(deletion.target_seqs[target_id], target_id)
                trashed.references[reference.field.name] = target_member
        store_and_index(transaction, record_type, trashed)


def store_and_index(
    transaction: WriteTransaction, record_type: RecordType, trashed: TrashedRecord
) -> None:
    store_trashed(transaction, trashed)
    for key, member in _iter_index_entries(record_type, trashed):
        transaction.commands.add("ZADD", key, "0", member)


def store_trashed(transaction: WriteTransaction, trashed: TrashedRecord) -> None:
    record_id, seq = trashed.record_key
    transaction.commands.add(
        "HSET", keys.get_trashed_key(record_id), str(seq), msgspec.json.encode(trashed).decode()
    )


def remove_from_trash(transaction: WriteTransaction, trashed: TrashedRecord) -> None:
    record_id, seq = trashed.record_key
    transaction.commands.add("HDEL", keys.get_trashed_key(record_id), str(seq))
    for key, member in _iter_index_entries(transaction.model.get_type(record_id), trashed):
        transaction.commands.add("ZREM", key, member)


def index_external_id(transaction: WriteTransaction, trashed: TrashedRecord) -> None:
    record_type = transaction.model.get_type(trashed.record_key.id)
    for key, member in _iter_external_id_entries(record_type, trashed):
        transaction.commands.add("ZADD", key, "0", member)


def _iter_external_id_entries(
    record_type: RecordType, trashed: TrashedRecord
) -> Iterator[tuple[str, str]]:
    if external_id := trashed.record.get("externalId"):
        member = keys.encode_member(trashed.logical_timestamp, trashed.record_key.member)
        yield keys.get_trashed_external_id_key(record_type, external_id), member


def _iter_index_entries(
    record_type: RecordType, trashed: TrashedRecord
) -> Iterator[tuple[str, str]]:
    """Yield the key and member of each sorted set entry of `trashed`."""
    yield from _iter_external_id_entries(record_type, trashed)
    if trashed.is_root:
        yield keys.TRASH, trashed.deletion_member
        if record_type.supports_as_of:
            yield keys.get_deletions_key(record_type), trashed.deletion_member
    parent = trashed.get_owner_key(record_type)
    if parent and record_type.owner and record_type.owner.kind is ReferenceKind.PARENT:
        member = keys.encode_member(trashed.logical_timestamp, trashed.record_key.member)
        yield keys.get_trashed_children_key(*parent), member


def purge_trashed(transaction: WriteTransaction, trashed: TrashedRecord) -> None:
    """Remove `trashed` and its history permanently."""
    remove_from_trash(transaction, trashed)
    delete_history(transaction, trashed.record_key)


def delete_history(transaction: WriteTransaction, record_key: RecordKey) -> None:
    """Delete the history of `record_key` and the pending links to it."""
    transaction.commands.add("UNLINK", keys.get_history_key(*record_key))
    delete_pending_links(transaction, record_key)


def delete_pending_links(transaction: WriteTransaction, record_key: RecordKey) -> None:
    if pending_links.can_have_links(transaction.model.get_type(record_key.id)):
        transaction.commands.add("UNLINK", keys.get_pending_links_key(*record_key))
