"""Permanently removes a record, its copies in the trash, and their histories."""

from collections import Counter
from collections.abc import Callable, Container

from msgspec.structs import replace

from salesgraph.errors import ForbiddenError, LimitExceededError, NotFoundError, quote_value
from salesgraph.limits import create_limit_error
from salesgraph.storage.history import recording, trashed_records
from salesgraph.storage.history.entries import Action, RecordKey
from salesgraph.storage.history.event_references import EventReference
from salesgraph.storage.history.recording import PendingEvents
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import Document
from salesgraph.storage.query.columnar.snapshot_store import erase_snapshots
from salesgraph.storage.records import aliases, operations
from salesgraph.storage.transactions import alias_lookups, loading
from salesgraph.storage.transactions.alias_lookups import Alias
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import erasure_digests, listing, store, unlinked_records

# Returns the alternate form of an `externalId`, if it has one.
type GetAlternateForm = Callable[[str], str | None]


async def erase_record(
    transaction: WriteTransaction,
    record_id: str,
    cascade: bool,
    get_alternate_form: GetAlternateForm,
) -> tuple[list[str], list[RecordKey]]:
    """Remove a record with its descendants, their copies in the trash, and all their histories.

    Return the erased ids, and the records whose reference to one of them was cleared.
    """
    if not transaction.access.is_admin:
        raise ForbiddenError("Only an admin may erase a record.")
    try:
        return await _erase_subtree(transaction, record_id, cascade, get_alternate_form)
    except LimitExceededError as error:
        if error.details.get("limit") != "max_write_records":
            raise
        max_records = transaction.limits.max_write_records
        description = (
            f"{record_id} and its live and trashed descendants exceed {max_records:,} records"
        )
        hint = "Erase its descendants first, each by its own id."
        raise create_limit_error(description, "max_write_records", hint) from None


async def _erase_subtree(
    transaction: WriteTransaction,
    record_id: str,
    cascade: bool,
    get_alternate_form: GetAlternateForm,
) -> tuple[list[str], list[RecordKey]]:
    record_type = transaction.model.find_type(record_id)
    live_records: list[Document] = []
    trashed_copies: list[TrashedRecord] = []
    if record_type in transaction.model.listable_types and record_type:
        if await transaction.get(record_id):
            live_records = await operations.remove_subtree(
                transaction, record_type, record_id, cascade
            )
        else:
            trashed_copies = (await listing.load_by_id(transaction.snapshot, record_id))[:1]
    records = [*live_records, *(trashed.record for trashed in trashed_copies)]
    if not records:
        # An alias outlives its source's copy in the trash.
        own_aliases = await alias_lookups.load_aliases(transaction.snapshot, [record_id])
        records = [aliases.build_source_stub(alias) for alias in own_aliases.values()]
    if not records:
        raise NotFoundError(
            f"No record, live or deleted, has the id {quote_value(record_id)}.", field="id"
        )
    trashed_copies, erased_aliases = await _find_trashed_copies(
        transaction, records, len(live_records), get_alternate_form
    )
    await update_deletion_counts(transaction, trashed_copies)

    for record in live_records:
        store.delete_history(transaction, RecordKey.from_document(record))
    for trashed in trashed_copies:
        store.purge_trashed(transaction, trashed)
    erased_records = [*live_records, *(trashed.record for trashed in trashed_copies)]
    await aliases.delete_aliases(transaction, erased_aliases)
    trashed_keys = {trashed.record_key for trashed in trashed_copies}
    erased_records += [
        aliases.build_source_stub(alias)
        for alias in erased_aliases
        if (alias.id, alias.seq) not in trashed_keys
    ]
    await erasure_digests.store_digests(transaction, erased_records)
    erase_snapshots(
        transaction, {transaction.model.get_type(record["id"]) for record in erased_records}
    )
    erased_ids = [
        *(record["id"] for record in records),
        *(record["id"] for record in erased_records),
    ]
    await transaction.load(erased_ids)
    # Omit the ids that live records have reused, or a consumer of the event would drop those.
    erased_ids = [
        erased_id
        for erased_id in dict.fromkeys(erased_ids)
        if transaction.records[erased_id] is None
    ]
    entry = recording.build_entry(transaction, Action.DELETED, records[0])
    entry.other_ids = erased_ids[1:]
    reference = EventReference(
        record_id, records[0]["seq"], entry.logical_timestamp, len(erased_ids) > 1, entry
    )
    transaction.get_state(PendingEvents).erasures.append(reference)
    transaction.commands.scrubs_log = True
    transaction.commands.add("SET", keys.ERASED, str(entry.logical_timestamp))
    return erased_ids, await _find_unlinked_records(transaction, erased_records)


async def _find_unlinked_records(
    transaction: WriteTransaction, erased_records: list[Document]
) -> list[RecordKey]:
    """Return the referrers that `transaction` unlinks, and those that earlier commits unlinked."""
    changed_records = [transaction.records[record_id] for record_id in transaction.before]
    targets = [RecordKey.from_document(record) for record in erased_records]
    return [
        *(RecordKey.from_document(record) for record in changed_records if record),
        *await unlinked_records.load_referrers(transaction.snapshot.org_cache, targets),
    ]


async def _find_trashed_copies(
    transaction: WriteTransaction,
    records: list[Document],
    live_count: int,
    get_alternate_form: GetAlternateForm,
) -> tuple[list[TrashedRecord], list[Alias]]:
    """Return the trashed records and the aliases that an erase of `records` removes.

    Those are, transitively, their descendants, the records with the same id, the records of the
    same type with the same `externalId`, and the records that were merged into them.
    """
    snapshot = transaction.snapshot
    trashed_by_key: dict[RecordKey, TrashedRecord] = {}
    aliases_by_id: dict[str, Alias] = {}
    while records:
        own_aliases = await aliases.load_own_aliases(transaction, records)
        incoming_aliases = await aliases.load_incoming_aliases(transaction, records)
        aliases_by_id |= {alias.id: alias for alias in (*own_aliases, *incoming_aliases)}
        records = [*records, *map(aliases.build_source_stub, incoming_aliases)]
        external_ids = [
            (transaction.model.get_type(record["id"]), form)
            for record in records
            if "externalId" in record
            for form in (record["externalId"], get_alternate_form(record["externalId"]))
            if form
        ]
        record_keys = [RecordKey.from_document(record) for record in records]
        related = [
            *await listing.load_by_ids(snapshot, [record["id"] for record in records]),
            *await listing.load_children(snapshot, record_keys),
            *await listing.load_by_external_ids(snapshot, external_ids),
        ]
        related += await _find_expired_merge_sources(transaction, related, trashed_by_key)
        added = {
            trashed.record_key: trashed
            for trashed in related
            if trashed.record_key not in trashed_by_key
        }
        trashed_by_key |= added
        transaction.check_record_count(live_count + len(trashed_by_key))
        records = [trashed.record for trashed in added.values()]
    return list(trashed_by_key.values()), list(aliases_by_id.values())


async def _find_expired_merge_sources(
    transaction: WriteTransaction, targets: list[TrashedRecord], known_keys: Container[RecordKey]
) -> list[TrashedRecord]:
    """Return the records that were merged into those of `targets` whose deletion has expired.

    Their aliases have been removed, so only the list of their type's deletions leads to them.
    """
    snapshot = transaction.snapshot
    target_keys = {
        target.record_key
        for target in targets
        if target.record_key not in known_keys and target.is_expired(transaction.now)
    }
    sources: list[TrashedRecord] = []
    for record_type in {transaction.model.get_type(key.id) for key in target_keys}:
        if record_type.supports_as_of and await alias_lookups.has_aliases(snapshot, record_type):
            members = await loading.load_member_range(snapshot, keys.get_deletions_key(record_type))
            root_keys = list(map(trashed_records.parse_root_key, members))
            sources += [
                root
                for root in await trashed_records.load_trashed(snapshot, root_keys)
                if root and root.merge and root.merge.target_key in target_keys
            ]
    return sources


async def update_deletion_counts(
    transaction: WriteTransaction, erased: list[TrashedRecord]
) -> None:
    """Decrease the record count of each deletion that is only partly erased."""
    erased_counts = Counter(trashed.root_member for trashed in erased)
    root_members = erased_counts.keys() - {trashed.record_key.member for trashed in erased}
    root_keys = [RecordKey.parse_member(member) for member in root_members]
    for root in await trashed_records.load_trashed(transaction.snapshot, root_keys):
        if root:
            remaining_count = root.record_count - erased_counts[root.root_member]
            store.store_trashed(transaction, replace(root, record_count=remaining_count))
