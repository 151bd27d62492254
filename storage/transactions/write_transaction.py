"""A write transaction: the buffered changes of one commit. Its reads include its own changes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from salesgraph.concurrency import gather_eagerly
from salesgraph.limits import create_limit_error
from salesgraph.storage.cache import readers
from salesgraph.storage.model import keys
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.documents import to_shallow_document
from salesgraph.storage.model.emails import is_same_address
from salesgraph.storage.model.indexes import Entry
from salesgraph.storage.model.records import ORG, Document, Via
from salesgraph.storage.model.traits import Instant
from salesgraph.storage.model.types import Field, RecordType, Reference
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.catalog import Catalog, get_catalog_reader, load_catalog
from salesgraph.storage.transactions.commands import CommandBuffer, RecordChange
from salesgraph.storage.transactions.hashes import Hashes
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# A large write yields to the event loop after this many steps.
STEPS_PER_YIELD = 500


class StoredData:
    """Hashes and index entries, as they are before a commit or after it."""

    __slots__ = ("entries", "hashes")

    def __init__(self) -> None:
        self.hashes: Hashes = {}
        self.entries: list[Entry] = []


class WriteTransaction:
    """Buffers changed records and Redis commands. A feature keeps its own data in `states`."""

    # The catalog before this transaction, once `load_stored_catalog` has read it.
    stored_catalog: Catalog | None = None

    def __init__(self, snapshot: ReadTransaction, access: Access, via: Via = Via.IMPORT) -> None:
        self.via = via
        self.snapshot = snapshot
        self.access = access
        self.model = snapshot.model
        self.limits = snapshot.org_cache.limits
        self.timestamp_us = snapshot.org_cache.clock.now()
        # Record timestamps are truncated to milliseconds.
        self.now = Instant(self.timestamp_us // 1000 * 1000)
        # The last creation sequence number. The commit timestamp keeps it monotonic despite skew.
        self.last_seq = max(self.timestamp_us, snapshot.at_commit.timestamp)

        # The current records. One that is not in `_fully_loaded_ids` has links for nested objects.
        self.records: dict[str, Document | None] = {}
        # The original state of each changed record.
        self.before: dict[str, Document | None] = {}
        self._fully_loaded_ids: set[str] = set()
        # By Redis key: the owner of each unique value, and the ids added to each list.
        self._unique_entries: dict[str, str | None] = {}
        self._added_list_ids: dict[str, dict[str, None]] = {}
        # The stored records that are not in `_added_list_ids` yet. Few writes read that index.
        self._unlisted_records: list[Document] = []

        # Data other than records: tokens, idempotency records, the catalog and repairs.
        self.old = StoredData()
        self.new = StoredData()
        self.ttls_ms: dict[str, int] = {}
        self.commands = CommandBuffer()
        # The catalog after this transaction. `apply_catalog_changes` and `update_catalog` set it.
        self.catalog: Catalog | None = None
        # One entry for each changed record. It is empty until the step `collect_changes` has run.
        self.changes: Sequence[RecordChange] = ()
        # The state of each feature that this transaction has used, by its class.
        self.states: dict[type, Any] = {}

    def get_state[State](self, state_type: type[State]) -> State:
        """Return this transaction's instance of `state_type`, creating it on first use."""
        state: State | None = self.states.get(state_type)
        if state is None:
            state = self.states[state_type] = state_type()
        return state

    async def synchronize_seq(self) -> None:
        """Ensure that new sequence numbers follow all earlier commits, despite clock skew."""
        if not self.snapshot.is_current:
            await self.snapshot.ensure_current()
            self.last_seq = max(self.last_seq, self.snapshot.at_commit.timestamp)

    def allocate_seq(self) -> int:
        """Return the creation sequence number for a new record."""
        self.last_seq += 1
        return self.last_seq

    async def load_stored_catalog(self) -> Catalog:
        self.stored_catalog = await load_catalog(self.snapshot)
        return self.stored_catalog

    async def load_org(self) -> Document:
        return await self.get(ORG) or {}

    async def get(self, record_id: str, include_nested: bool = False) -> Document | None:
        """Return a record, including this transaction's changes, or None if it does not exist."""
        if record_id not in (self._fully_loaded_ids if include_nested else self.records):
            await self._load_records(self.model.get_type(record_id), [record_id], include_nested)
        return self.records[record_id]

    async def load(self, ids: Iterable[str], include_nested: bool = False) -> None:
        """Load many records in one batch, so that `get` needs no round trip for each."""
        ids_by_type = defaultdict(list)
        loaded_ids = self._fully_loaded_ids if include_nested else self.records
        for record_id in dict.fromkeys(ids):
            if record_id not in loaded_ids:
                ids_by_type[self.model.get_type(record_id)].append(record_id)
        type_loads = [
            self._load_records(record_type, type_ids, include_nested)
            for record_type, type_ids in ids_by_type.items()
        ]
        await gather_eagerly(type_loads)

    async def _load_records(
        self, record_type: RecordType, ids: list[str], include_nested: bool
    ) -> None:
        if include_nested:
            documents = await loading.load_documents(self.snapshot, record_type, ids)
            self._fully_loaded_ids.update(ids)
        else:
            stored = await loading.load_records(self.snapshot, record_type, ids)
            documents = [record and to_shallow_document(record) for record in stored]
        self.records.update(zip(ids, documents))

    async def load_unique_entries(self, unique_keys: Iterable[str]) -> None:
        missing_keys = [key for key in unique_keys if key not in self._unique_entries]
        unique_entries = await self.snapshot.load(readers.FIELDS, missing_keys)
        for key, unique_entry in zip(missing_keys, unique_entries):
            self._unique_entries[key] = unique_entry and unique_entry["id"]

    def assume_absent(self, record_ids: Iterable[str], unique_keys: Iterable[str]) -> None:
        """Treat `record_ids` and `unique_keys` as missing, without reading them.

        They do not enter the read set, so the caller must have read a key that proves this.
        """
        self.records |= dict.fromkeys(record_ids)
        self._unique_entries |= dict.fromkeys(unique_keys)

    async def get_unique_value_owner(
        self, record_type: RecordType, field: Field, value: str
    ) -> str | None:
        """Return the id of the record whose unique key equals that of `value`, or None."""
        key = keys.get_unique_key(record_type, field, value)
        if key not in self._unique_entries:
            await self.load_unique_entries([key])
        return self._unique_entries[key]

    async def find_by_unique_value(
        self, record_type: RecordType, field: Field, value: str
    ) -> str | None:
        """Return the id of the record whose unique `field` is `value`, or None.

        Unlike `get_unique_value_owner`, ignore a different address that has the same folded key.
        """
        record_id = await self.get_unique_value_owner(record_type, field, value)
        if record_id is None or not (field.unique and field.unique.any_case):
            return record_id
        record = await self.get(record_id)
        if record and is_same_address(record[field.name], value):
            return record_id
        return None

    async def load_referrer_ids(
        self, reference: Reference, parent_ids: Sequence[str], unlimited: bool = False
    ) -> list[str]:
        """Return the ids of the records whose `reference` is now one of `parent_ids`.

        Unless `unlimited`, a long list may be truncated once it exceeds `max_write_records`.
        """
        list_keys = [keys.get_referrers_key(reference, parent_id) for parent_id in parent_ids]
        limit = None if unlimited else self.limits.max_write_records
        stored_id_lists = await loading.load_list_ids(self.snapshot, list_keys, limit)
        self._update_added_list_ids()
        referrer_ids = []
        for parent_id, key, ids in zip(parent_ids, list_keys, stored_id_lists):
            for child_id in dict.fromkeys(ids) | self._added_list_ids.get(key, {}):
                is_unchanged = child_id not in self.before
                if is_unchanged or self._has_reference(child_id, reference, parent_id):
                    referrer_ids.append(child_id)
        return referrer_ids

    def _update_added_list_ids(self) -> None:
        for record in self._unlisted_records:
            for reference in self.model.get_type(record["id"]).references.values():
                if target_id := record.get(reference.field.name):
                    list_key = keys.get_referrers_key(reference, target_id)
                    self._added_list_ids.setdefault(list_key, {})[record["id"]] = None
        self._unlisted_records.clear()

    def _has_reference(self, record_id: str, reference: Reference, target_id: str) -> bool:
        record = self.records[record_id]
        return record is not None and record.get(reference.field.name) == target_id

    def put(self, record_type: RecordType, record_id: str, record: Document | None) -> None:
        """Store `record`, or delete it if None. An existing one must have been fully loaded."""
        old = self.records.get(record_id)
        self.before.setdefault(record_id, old)
        self.check_record_count(len(self.before))
        self.records[record_id] = record
        self._fully_loaded_ids.add(record_id)
        for field in record_type.unique_fields:
            if old and field.name in old:
                old_key = keys.get_unique_key(record_type, field, old[field.name])
                self._unique_entries[old_key] = None
            if record and field.name in record:
                new_key = keys.get_unique_key(record_type, field, record[field.name])
                self._unique_entries[new_key] = record_id
        if record:
            self._unlisted_records.append(record)

    def rollback_to_savepoint(self, savepoint: int) -> None:
        """Undo the changes to all but the first `savepoint` changed records."""
        while len(self.before) > savepoint:
            record_id = next(reversed(self.before))
            self.put(self.model.get_type(record_id), record_id, self.before[record_id])
            del self.before[record_id]

    def apply_catalog_changes(
        self, stored_catalog: Catalog, changes: Mapping[str, str | None]
    ) -> None:
        """Apply `changes` to the catalog, read as `stored_catalog`. None removes a field."""
        if not changes:
            return
        merged_fields = {**(self.catalog or stored_catalog).stored, **changes}
        fields = {name: text for name, text in merged_fields.items() if text is not None}
        self.catalog = Catalog(self.model, fields)
        if self.catalog.needs_maintenance:
            self.snapshot.org_cache.needs_maintenance = True
        reader = get_catalog_reader(self.model)
        self.old.hashes[keys.CATALOG] = stored_catalog.stored, reader
        self.new.hashes[keys.CATALOG] = fields, reader

    async def yield_periodically(self, step_index: int) -> None:
        """Yield to the event loop once per `STEPS_PER_YIELD` values of `step_index`."""
        if step_index % STEPS_PER_YIELD == STEPS_PER_YIELD - 1:
            await self.snapshot.usage.yield_to_event_loop()

    def check_record_count(self, record_count: int) -> None:
        """Raise `LimitExceededError` if `record_count` exceeds `max_write_records`."""
        limit = self.limits.max_write_records
        if record_count > limit:
            description = (
                f"This write changes over {limit:,} records, including moved and deleted ones"
            )
            raise create_limit_error(
                description, "max_write_records", "Split it into several writes."
            )
