"""Writes the aliases of imported records, and applies the org's aliases to imported references."""

from salesgraph.jsonl.import_parts import NumberedRecord
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.records import aliases
from salesgraph.storage.transactions import alias_lookups, prefetch
from salesgraph.storage.transactions.write_transaction import WriteTransaction


async def store_sources(
    transaction: WriteTransaction, sources_by_target_id: dict[str, list[Document]]
) -> None:
    """Add the aliases of the new records, except those whose id the org already uses."""
    ids = [source["id"] for sources in sources_by_target_id.values() for source in sources]
    await transaction.load(ids)
    await transaction.load_unique_entries(
        key
        for target_id, sources in sources_by_target_id.items()
        for key in prefetch.collect_unique_keys(transaction.model.get_type(target_id), sources)
    )
    stored_aliases = await alias_lookups.load_aliases(transaction.snapshot, ids)
    for target_id, sources in sources_by_target_id.items():
        for source in sources:
            if not (transaction.records[source["id"]] or source["id"] in stored_aliases):
                numbered_source = source | {"seq": transaction.allocate_seq()}
                await aliases.add_aliases(transaction, numbered_source, target_id)


async def redirect_references(
    transaction: WriteTransaction, record_type: RecordType, batch: list[NumberedRecord]
) -> list[NumberedRecord] | None:
    """Return `batch` with each aliased reference replaced by its target, or None if it has none.

    A reference is not replaced if the alias has no live target.
    """
    inputs = [fields for _, fields, _, _ in batch]
    missing_ids = [
        target_id
        for target_id in prefetch.collect_target_ids(record_type, inputs)
        if transaction.records[target_id] is None
    ]
    if not await alias_lookups.load_aliases(transaction.snapshot, missing_ids):
        return None
    targets = await alias_lookups.resolve_aliases(transaction.snapshot, missing_ids)
    await transaction.load(target.id for target in targets.values())
    names = [reference.field.name for reference in record_type.references.values()]
    redirected_batch = []
    for line_number, fields, history, is_complete in batch:
        patch = {name: targets[fields[name]].id for name in names if fields.get(name) in targets}
        redirected_batch.append((line_number, fields | patch, history, is_complete))
    return redirected_batch
