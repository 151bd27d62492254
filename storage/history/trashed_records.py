"""Reads trashed records and their visibility, for events and point-in-time reads.

A trashed record is stored under its id, together with any earlier records that had that id. The
records of one cascading delete have the same root. Each is also indexed by its parent, so that a
restore or erase of the parent finds it. `trash/` implements the operations on the trash.
"""

import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from salesgraph.concurrency import gather_eagerly
from salesgraph.limits import Limits
from salesgraph.storage.cache.readers import Reader
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.history.feed_state import FeedState
from salesgraph.storage.model import keys, validation
from salesgraph.storage.model.access_policy import Access, RecordOwnership, WriteAction
from salesgraph.storage.model.records import CREATED_BY, Document, Record
from salesgraph.storage.model.scalars import get_scalar
from salesgraph.storage.model.traits import Instant, ReferenceKind
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# How long a deletion can be restored, and how far back `events` reads. The extra hour guarantees 30
# days to a client whose clock differs from the server's.
RETENTION_MICROSECONDS = (30 * 24 + 1) * 3600 * 10**6
# A stored record must remain parsable even if the limits have been lowered since.
_NO_LIMITS = Limits(
    max_text_bytes=sys.maxsize, max_attributes_bytes=sys.maxsize, max_attributes_depth=sys.maxsize
)


class Merge(msgspec.Struct, omit_defaults=True, rename="camel"):
    """The target of a merged record, and which of its values the target received."""

    target_member: str
    # The names of the fields, and the keys in `attributes`, that were null in the target.
    filled_fields: list[str] = []
    filled_attributes: list[str] = []
    # By list field: the indexes of the items that the target did not have.
    added_item_indexes: dict[str, list[int]] = {}

    @property
    def target_key(self) -> RecordKey:
        return RecordKey.parse_member(self.target_member)


class TrashedRecord(msgspec.Struct, omit_defaults=True):
    """A deleted record with the metadata of its deletion."""

    # All fields of the record, as JSON values.
    record: dict[str, Any] = msgspec.field(name="record")
    # The `seq` of its parent or owner, because that id can be reused by another record.
    owner_seq: int | None = msgspec.field(name="ownerSeq")
    # The index member of the root of the deletion, which is this record or an ancestor.
    root_member: str = msgspec.field(name="top")
    logical_timestamp: int = msgspec.field(name="tick")
    timestamp_us: int = msgspec.field(name="moment")
    actor_id: str | None = msgspec.field(name="actorId")
    # Set only on the root: the number of records in the deletion, including the root.
    record_count: int = msgspec.field(default=0, name="count")
    # The index members of its other reference targets, by field name. A field that is missing
    # from `record`, or differs from it, is a pending link whose target has been restored.
    references: dict[str, str] = msgspec.field(default_factory=dict, name="references")
    # Set if a merge removed the record.
    merge: Merge | None = msgspec.field(default=None, name="merge")

    @property
    def record_key(self) -> RecordKey:
        return RecordKey.from_document(self.record)

    @property
    def created_at(self) -> int:
        return int(get_scalar(Instant).parse(self.record["createdAt"]))

    @property
    def is_deleted_by_person(self) -> bool:
        """Whether it was deleted through the API or an exported sheet, and not by a feed."""
        return self.actor_id is not None or FeedState.from_record(self.record).is_deleted_by_sheet

    @property
    def is_root(self) -> bool:
        return self.root_member == self.record_key.member

    @property
    def deletion_member(self) -> str:
        """The member for this deletion in the deletion indexes, which sort by time."""
        return keys.encode_member(self.logical_timestamp, self.root_member)

    def is_expired(self, now: int) -> bool:
        return self.timestamp_us < now - RETENTION_MICROSECONDS

    def get_owner_key(self, record_type: RecordType) -> RecordKey | None:
        if record_type.owner is None or self.owner_seq is None:
            return None
        return RecordKey(self.record[record_type.owner.field.name], self.owner_seq)

    def get_restore_owner_key(self, record_type: RecordType) -> RecordKey | None:
        """Like `get_owner_key`, unless the undo of a merge has moved the record since."""
        owner_key = self.get_owner_key(record_type)
        if owner_key and record_type.owner and record_type.owner.field.name in self.references:
            return RecordKey.parse_member(self.references[record_type.owner.field.name])
        return owner_key


def parse_document(record_type: RecordType, json_record: dict[str, Any]) -> Document:
    """Parse `json_record` with the current fields of `record_type`. New fields get defaults."""
    known_values = {
        name: value for name, value in json_record.items() if name in record_type.fields
    }
    patch = validation.parse_input(record_type.fields, known_values, _NO_LIMITS)
    return validation.build_document(record_type, patch, {})


_decode_trashed = msgspec.json.Decoder(TrashedRecord).decode


def _parse_trashed_hash(fields: dict[str, str] | None) -> dict[int, TrashedRecord]:
    return {int(seq): _decode_trashed(encoded) for seq, encoded in (fields or {}).items()}


TRASHED_READER = Reader("hash", dict[str, str] | None, _parse_trashed_hash)


async def load_trashed(
    snapshot: ReadTransaction, record_keys: Sequence[RecordKey]
) -> list[TrashedRecord | None]:
    """Return each trashed record, or None if it is not in the trash or its type is unknown."""
    snapshot.usage.count_records(len(record_keys))
    known_keys = [key for key in record_keys if snapshot.model.find_type(key.id)]
    trashed_hashes = await snapshot.load(
        TRASHED_READER, [keys.get_trashed_key(key.id) for key in known_keys]
    )
    trashed_by_key = {key: by_seq.get(key.seq) for key, by_seq in zip(known_keys, trashed_hashes)}
    return [trashed_by_key.get(key) for key in record_keys]


async def locate_records(
    snapshot: ReadTransaction, record_keys: Sequence[RecordKey]
) -> list[Record | TrashedRecord | None]:
    """Return each live or trashed record, or None if it was erased or purged from the trash."""
    record_ids = [key.id for key in record_keys if snapshot.model.find_type(key.id)]
    live_by_id = dict(zip(record_ids, await loading.load_mixed_records(snapshot, record_ids)))
    located: list[Any] = [live_by_id.get(key.id) for key in record_keys]
    missing_indexes = [
        index
        for index, live_record in enumerate(located)
        if not live_record or live_record.seq != record_keys[index].seq
    ]
    missing_keys = [record_keys[index] for index in missing_indexes]
    for index, trashed in zip(missing_indexes, await load_trashed(snapshot, missing_keys)):
        located[index] = trashed
    return located


async def follow_merges(
    snapshot: ReadTransaction, location: Record | TrashedRecord | None
) -> tuple[list[RecordKey], Record | TrashedRecord | None]:
    """Return the successive targets into which `location` was merged, and the last one's location.

    For a record that was not merged, return no targets and `location` itself.
    """
    target_keys: list[RecordKey] = []
    while isinstance(location, TrashedRecord) and location.merge:
        target_key = location.merge.target_key
        if target_key in target_keys:
            # Only a stale snapshot can contain a cycle.
            return target_keys, None
        target_keys.append(target_key)
        (location,) = await locate_records(snapshot, [target_key])
    return target_keys, location


async def can_restore(snapshot: ReadTransaction, access: Access, trashed: TrashedRecord) -> bool:
    """Return whether the caller could delete `trashed` now if it were live under its parent."""
    if access.is_admin:
        return True
    record_type = snapshot.model.get_type(trashed.record_key.id)
    owner_key = trashed.get_restore_owner_key(record_type)
    owner_id = None
    share = None
    if owner_key and record_type.owner:
        (owner,) = await locate_records(snapshot, [owner_key])
        _, owner = await follow_merges(snapshot, owner)
        if record_type.owner.kind is not ReferenceKind.PARENT:
            owner_id = owner.id if isinstance(owner, Record) else None
        elif isinstance(owner, TrashedRecord):
            if await can_restore(snapshot, access, owner):
                if not trashed.is_root:
                    return True
                # After restoring the parent, the caller may write its children.
                owner_id = access.rep_id
        elif owner:
            owner_id = await _find_owner_id(snapshot, owner)
            share = owner.share_key
    author_id = trashed.record.get(CREATED_BY)
    ownership = RecordOwnership(record_type, owner_id, share, author_id, trashed.created_at)
    return access.get_denial_reason(WriteAction.DELETE, ownership) is None


async def _find_owner_id(snapshot: ReadTransaction, record: Record) -> str | None:
    """Return the id of the rep who owns the live `record` or its root ancestor."""
    record_type = snapshot.model.get_type(record.id)
    if record_type.is_private:
        return record.partition
    if record_type.owner is None:
        return None
    target_id: str | None = record_type.owner.field.get(record)
    if target_id is None or record_type.owner.kind is not ReferenceKind.PARENT:
        return target_id
    (parent,) = await loading.load_records(snapshot, record_type.owner.target, [target_id])
    return await _find_owner_id(snapshot, parent)


async def compute_visibility(
    snapshot: ReadTransaction, access: Access, records: Sequence[Record | TrashedRecord | None]
) -> list[bool]:
    """Return, for each result of `locate_records`, whether the caller may see its events."""
    trashed_records = [record for record in records if isinstance(record, TrashedRecord)]
    checks = [can_restore(snapshot, access, trashed) for trashed in trashed_records]
    restorable = iter(await gather_eagerly(checks))
    return [
        next(restorable)
        if isinstance(record, TrashedRecord)
        else access.get_if_readable(record) is not None
        for record in records
    ]


def parse_root_key(member: str) -> RecordKey:
    """Return the key of the root record in `member`, a `TrashedRecord.deletion_member`."""
    return RecordKey.parse_member(member[keys.MEMBER_ID_OFFSET :])
