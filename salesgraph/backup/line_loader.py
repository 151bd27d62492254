"""Converts batches of backup lines to Redis commands, including those for all derived data."""

from salesgraph.backup import documents, erased_records
from salesgraph.backup.erased_records import ErasedRecords
from salesgraph.backup.file_format import CommitsLine, HashLine, HistoryLine, Line, LinksLine
from salesgraph.backup.restore_session import RestoreSession
from salesgraph.storage.cache import readers
from salesgraph.storage.history import event_stream
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.model import keys
from salesgraph.storage.model.access_policy import OPERATOR
from salesgraph.storage.model.records import ORG
from salesgraph.storage.records import aliases
from salesgraph.storage.sync import recording as sync
from salesgraph.storage.transactions import record_steps
from salesgraph.storage.transactions.catalog import Catalog
from salesgraph.storage.transactions.commands import CommandBuffer, RecordChange
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import store


async def build_commands(
    session: RestoreSession, catalog: Catalog, erased: ErasedRecords, lines: list[Line]
) -> CommandBuffer:
    """Return the commands that store `lines`, other than tokens and webhooks, without events."""
    model = session.model
    records = await documents.decode_records(model, lines)
    trashed_list = list(documents.iter_trashed(lines))
    await erased.detect_erased(
        [*(record for _, record in records), *(trashed.record for trashed in trashed_list)]
    )

    transaction = WriteTransaction(session.begin_read(), OPERATOR)
    transaction.catalog = catalog
    changes = []
    for record_type, record in records:
        if record["id"] == ORG:
            record["slug"] = session.slug
        elif erased.record_keys and RecordKey.from_document(record) in erased.record_keys:
            record = erased_records.build_stub(record_type, record)
        changes.append(RecordChange(record_type, record["id"], None, record, None))
    transaction.changes = changes
    for alias in await erased.omit_erased_aliases(documents.decode_aliases(lines)):
        aliases.add_alias_contents(transaction.new, model, alias)
    await record_steps.write_records(transaction)
    sync.update_sync_sets(transaction)

    for trashed in trashed_list:
        record_type = model.get_type(trashed.record_key.id)
        if trashed.record_key in erased.record_keys:
            trashed = erased_records.build_trashed_stub(record_type, trashed)
        store.store_and_index(transaction, record_type, trashed)
    await _retain_later_erasures(session, lines)
    for line in lines:
        _add_line_commands(transaction.commands, erased, line)
    return transaction.commands


async def _retain_later_erasures(session: RestoreSession, lines: list[Line]) -> None:
    """Remove from `lines` each erasure time that the org has replaced with a later one.

    That happens when a stub is given new values and then erased again.
    """
    prefix = keys.get_erasure_key("")
    erasure_lines = [
        line for line in lines if type(line) is HashLine and line.key.startswith(prefix)
    ]
    snapshot = session.begin_read().begin_scan()
    stored_hashes = await snapshot.load(readers.FIELDS, [line.key for line in erasure_lines])
    for line, stored_fields in zip(erasure_lines, stored_hashes):
        for name, timestamp in (stored_fields or {}).items():
            if int(timestamp) > int(line.fields.get(name, timestamp)):
                del line.fields[name]


def _add_line_commands(commands: CommandBuffer, erased: ErasedRecords, line: Line) -> None:
    match line:
        case HistoryLine(key, encoded_entries):
            if key in erased.history_keys:
                encoded_entries = list(map(erased_records.remove_entry_values, encoded_entries))
            commands.add_variadic("RPUSH", key, encoded_entries)
        case LinksLine(key, members) if key not in erased.links_keys:
            commands.add_variadic("ZADD", key, [text for item in members for text in ("0", item)])
        case HashLine(key, fields) if not documents.is_alias_line(line):
            commands.add_variadic("HSET", key, [text for pair in fields.items() for text in pair])
        case CommitsLine(_, commits):
            for commit in commits:
                event_stream.append_commit(commands, keys.RESTORE_EVENTS, *commit)
