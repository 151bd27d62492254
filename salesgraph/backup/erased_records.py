"""Omits the records that were erased after the backup was made.

Such a record is first written as a **stub**, which has its id and its position in the tree but no
values, so that the erased values never reach Redis. Ordinary commits then remove each stub on which
no record depends, which also updates collaborators and clears weak references.
"""

from contextlib import suppress
from datetime import date
from enum import EnumType
from functools import partial
from typing import Any

import msgspec

from salesgraph.backup.file_format import Header
from salesgraph.backup.restore_session import RestoreSession
from salesgraph.errors import HasDependentsError
from salesgraph.storage.history import entries, trashed_records
from salesgraph.storage.history.entries import HistoryEntry, RecordKey
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model import keys
from salesgraph.storage.model.documents import to_json
from salesgraph.storage.model.records import (
    COLLABORATORS,
    EMAIL,
    RESTORED,
    SHARE,
    Document,
    Role,
)
from salesgraph.storage.model.traits import Instant, ReferenceKind
from salesgraph.storage.model.types import Field, HashType, RecordType
from salesgraph.storage.records import aliases, operations
from salesgraph.storage.transactions.alias_lookups import Alias
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import erase, erasure_digests, listing, store
from salesgraph.transfer.batches import split_into_batches

TARGETS_PER_COMMIT = 200
_RETAINED_FIELDS = (SHARE, COLLABORATORS, RESTORED)


class ErasedRecords:
    """Finds the erased records among those of a backup, and remembers them."""

    def __init__(self, session: RestoreSession, header: Header, is_same_org: bool) -> None:
        self._session = session
        self._header = header
        # False if the org was created separately, as by an import, and so has other `seq` values.
        self._is_same_org = is_same_org
        self._has_digests = True
        self.record_keys: set[RecordKey] = set()
        self.history_keys: set[str] = set()
        self.links_keys: set[str] = set()
        # The identifiers of the erased sources of merges, whose aliases were omitted.
        self._erased_sources: list[Document] = []

    async def detect_erased(self, records: list[Document]) -> None:
        """Add those of `records` that were erased after the backup to `record_keys`."""
        for record in await self._find_erased(records):
            record_key = RecordKey.from_document(record)
            self.record_keys.add(record_key)
            self.history_keys.add(keys.get_history_key(*record_key))
            self.links_keys.add(keys.get_pending_links_key(*record_key))

    async def omit_erased_aliases(self, backup_aliases: list[Alias]) -> list[Alias]:
        """Return those of `backup_aliases` whose source was not erased after the backup."""
        sources = await self._find_erased(list(map(aliases.build_source_stub, backup_aliases)))
        self._erased_sources += sources
        erased_ids = {source["id"] for source in sources}
        return [alias for alias in backup_aliases if alias.id not in erased_ids]

    async def _find_erased(self, records: list[Document]) -> list[Document]:
        if not (records and self._has_digests):
            return []
        snapshot = self._session.begin_read().begin_scan()
        self._has_digests = bool(await erasure_digests.load_secrets(snapshot))
        ids = [record["id"] for record in records]
        return [
            record
            for record, erasures in zip(records, await erasure_digests.find_erasures(snapshot, ids))
            if any(self._is_later_erasure(record, erasure) for erasure in erasures)
        ]

    def _is_later_erasure(self, record: Document, erasure: erasure_digests.Erasure) -> bool:
        if erasure.seq == record["seq"]:
            # Otherwise the record is a stub from an earlier restore, and may have new values.
            return erasure.timestamp_us > self._header.last_erasure_timestamp
        return not self._is_same_org and erasure.timestamp_us > self._header.commit_timestamp

    async def remove_stubs(self) -> list[str]:
        """Remove the stubs on which no record depends. Return the ids of the others."""
        # An alias can still lead to an erased record if its merge was undone before the erase.
        targets = [*self._erased_sources, *(key._asdict() for key in self.record_keys)]
        for batch in split_into_batches(targets, TARGETS_PER_COMMIT):
            await self._session.write(partial(aliases.remove_incoming_aliases, targets=batch))
        type_keys = list(self._session.model.types)
        # A type refers only to earlier types, and a stub has no reference to its own type.
        record_keys = sorted(
            self.record_keys, key=lambda key: (-type_keys.index(key.id.partition(":")[0]), key)
        )
        return [
            record_key.id
            for record_key in record_keys
            if not await self._session.write(partial(_remove_stub, record_key))
        ]


async def _remove_stub(record_key: RecordKey, transaction: WriteTransaction) -> bool:
    """Remove the live or trashed stub `record_key`. Return False if a record depends on it."""
    if await listing.load_children(transaction.snapshot, [record_key]):
        return False
    (trashed,) = await trashed_records.load_trashed(transaction.snapshot, [record_key])
    if trashed:
        await erase.update_deletion_counts(transaction, [trashed])
        store.purge_trashed(transaction, trashed)
        return True
    record_type = transaction.model.get_type(record_key.id)
    with suppress(HasDependentsError):
        await operations.remove_subtree(transaction, record_type, record_key.id, cascade=False)
        store.delete_history(transaction, record_key)
        return True
    return False


def build_stub(record_type: RecordType, record: Document) -> Document:
    """Return `record` without its values. A required field gets its default or a placeholder."""
    stub = _build_required_fields(record_type, record, record)
    for reference in record_type.references.values():
        name = reference.field.name
        is_structural = reference.kind is ReferenceKind.PARENT or reference.refers.adds_collaborator
        if is_structural and name in record:
            stub[name] = record[name]
    stub |= {name: record[name] for name in _RETAINED_FIELDS if name in record}
    if record_type is record_type.model.rep:
        stub["active"] = False
        # The rep may have reports, whose manager cannot have the role REP.
        stub["role"] = Role.REP if record["role"] == Role.REP else Role.MANAGER
    return stub


def _build_required_fields(hash_type: HashType, document: Document, record: Document) -> Document:
    return {
        name: _build_placeholder(field, document[name], record)
        for name, field in hash_type.fields.items()
        if not field.nullable and name in document
    }


def _build_placeholder(field: Field, value: Any, record: Document) -> Any:
    if field.managed or field.refers or field.org_default:
        return value
    if field.default is not None:
        return field.default
    if field.nested:
        return _build_required_fields(field.hash_type, value, record) if field.hash_type else {}
    if isinstance(field.type, EnumType):
        # No member means "unknown", and other records may depend on it, as on a step's stage.
        return value
    if field.type is Instant:
        return record["createdAt"]
    if field.type is date:
        return date(1970, 1, 1)
    if field.matches is EMAIL:
        return f"erased-{record['seq']}@erased.invalid"
    if field.type is str:
        return record["id"]
    return field.type(field.between.low) if field.between else field.type()


def build_trashed_stub(record_type: RecordType, trashed: TrashedRecord) -> TrashedRecord:
    stub = build_stub(record_type, trashed_records.parse_document(record_type, trashed.record))
    has_owner = record_type.owner and record_type.owner.field.name in stub
    return msgspec.structs.replace(
        trashed,
        owner_seq=trashed.owner_seq if has_owner else None,
        record=to_json(record_type, stub, include_hidden=True),
        references={name: member for name, member in trashed.references.items() if name in stub},
    )


def remove_entry_values(encoded_entry: str) -> str:
    """Return a history entry without field values. Events and versions still need the entry."""
    entry = msgspec.json.decode(encoded_entry, type=HistoryEntry)
    entry.changes = []
    entry.previous_stage_time = None
    return entries.encode_entry(entry)
