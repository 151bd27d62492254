"""The pre-commit steps that store records. They depend on no feature."""

from salesgraph.storage.model.documents import find_changed_fields
from salesgraph.storage.transactions.catalog import load_catalog
from salesgraph.storage.transactions.commands import RecordChange
from salesgraph.storage.transactions.hashes import add_change_hashes, write_hashes
from salesgraph.storage.transactions.index_entries import EntryChanges
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# A large write yields to the event loop after deriving the commands for this many records.
CHANGES_PER_YIELD = 100


def collect_changes(transaction: WriteTransaction) -> None:
    """Set `transaction.changes`. No later step may change a record."""
    get_type = transaction.model.get_type
    actor_id = transaction.access.rep_id
    changes = []
    for record_id, before in transaction.before.items():
        after = transaction.records[record_id]
        changed_fields = find_changed_fields(before, after) if before and after else None
        changes.append(
            RecordChange(get_type(record_id), record_id, before, after, actor_id, changed_fields)
        )
    transaction.changes = changes


async def update_catalog(transaction: WriteTransaction) -> None:
    """Check the model against the org's catalog. Set `transaction.catalog` for `write_records`."""
    catalog = transaction.stored_catalog or await load_catalog(transaction.snapshot)
    catalog.require_compatible_model()
    record_types = (change.record_type for change in transaction.changes)
    if catalog_changes := catalog.get_changes_for_write(record_types):
        transaction.apply_catalog_changes(catalog, catalog_changes)
    transaction.catalog = transaction.catalog or catalog


async def write_records(transaction: WriteTransaction) -> None:
    """Add the commands for hashes and index entries, including `transaction.old` and `.new`."""
    changes = transaction.changes
    commands = transaction.commands
    old = transaction.old
    new = transaction.new
    entry_changes = EntryChanges(transaction.snapshot.usage)
    for start in range(0, len(changes), CHANGES_PER_YIELD):
        assert transaction.catalog is not None
        if start:
            await transaction.snapshot.usage.yield_to_event_loop()
        for change in changes[start : start + CHANGES_PER_YIELD]:
            entry_changes.add_change(change, transaction.catalog)
            add_change_hashes(commands, change, old.hashes, new.hashes)
    write_hashes(commands, old.hashes, new.hashes)
    if old.entries or new.entries:
        entry_changes.add_difference(old.entries, new.entries)
    entry_changes.write_commands(commands)


def write_expirations(transaction: WriteTransaction) -> None:
    for key, ttl_ms in transaction.ttls_ms.items():
        transaction.commands.add("PEXPIRE", key, str(ttl_ms))
