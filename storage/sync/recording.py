"""Records each changed record in the sync sets that the change feed reads."""

from collections import defaultdict

from salesgraph.storage.model import keys
from salesgraph.storage.model.records import PARTITION, SHARE
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions.write_transaction import WriteTransaction


def update_sync_sets(transaction: WriteTransaction) -> None:
    """Add each changed record to its sync sets, and add a tombstone to each set that it left."""
    # By partition, record type, and whether the records left the partition.
    record_ids: dict[tuple[str, RecordType, bool], list[str]] = defaultdict(list)
    for change in transaction.changes:
        before = change.before or {}
        after = change.after or {}
        for field_name in PARTITION, SHARE:
            if field_name in after:
                record_ids[after[field_name], change.record_type, False].append(change.record_id)
            if field_name in before and before[field_name] != after.get(field_name):
                record_ids[before[field_name], change.record_type, True].append(change.record_id)
    for (partition, record_type, removed), ids in record_ids.items():
        sync_key = keys.get_sync_key(partition, record_type)
        transaction.commands.record_change(sync_key, *ids, removed=removed)
