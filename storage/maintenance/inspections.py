"""The inspections that `check` runs on a batch. Each also adds its repairs to the transaction."""

from collections.abc import Sequence
from itertools import batched, chain
from typing import NamedTuple

from salesgraph.concurrency import gather_eagerly
from salesgraph.errors import AlreadyExistsError, BadInputError, LimitExceededError
from salesgraph.storage.access import tokens
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.history import trashed_records
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.model import indexes, keys
from salesgraph.storage.model.indexes import Entry, Index
from salesgraph.storage.model.keys import KeyKind
from salesgraph.storage.model.records import COLLABORATORS, ORG, PARTITION, SHARE, Document
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import HashType, RecordType
from salesgraph.storage.query.indexes import ranges
from salesgraph.storage.records import aliases, operations, subtree_sizes
from salesgraph.storage.records.rules import RECORD_RULES
from salesgraph.storage.sharing.collaborators import set_collaborators
from salesgraph.storage.sync.cursors import add_cursor_secret
from salesgraph.storage.transactions import alias_lookups, hierarchies, loading, prefetch
from salesgraph.storage.transactions.catalog import Catalog
from salesgraph.storage.transactions.hashes import Hashes, add_hashes
from salesgraph.storage.transactions.write_transaction import StoredData, WriteTransaction

# With tags and attributes, one batch of records can have any number of index entries.
ENTRIES_PER_READ = 2000


class Finding(NamedTuple):
    """An inconsistency at the Redis key `key`."""

    key: str
    description: str
    is_repairable: bool = True


class Inspection:
    """Collects the findings and the repairs of one batch."""

    def __init__(self, transaction: WriteTransaction, catalog: Catalog) -> None:
        self.transaction = transaction
        self.catalog = catalog
        self.model = transaction.model
        self.findings: list[Finding] = []
        # What the records account for: the index key of each of their entries, and their hashes.
        self.verified_index_keys: list[str] = []
        self.expected_hash_keys: list[str] = []

    def add_finding(self, key: str, description: str, is_repairable: bool = True) -> None:
        self.findings.append(Finding(key, description, is_repairable))

    def delete_key(self, key: str, description: str) -> None:
        self.add_finding(key, description)
        self.transaction.commands.add("DEL", key)

    def get_complete_indexes(self, record_type: RecordType) -> list[Index]:
        maintained_indexes = self.catalog.maintained_indexes[record_type]
        return [
            index
            for index in maintained_indexes
            if self.catalog.is_complete(record_type, index.name)
        ]

    def is_unfinished_index(self, key: str) -> bool:
        """Return whether the index of `key` is being built or deleted, or is not in this model."""
        kind, name = keys.classify_key(key, self.model.types)
        if kind is not KeyKind.INDEX or not self.catalog.has_index(name):
            return False
        index = self.model.indexes.get(name)
        return index is None or not self.catalog.is_complete(index.record_type, index.name)

    async def find_missing_entries(self, entries: list[Entry]) -> list[Entry]:
        # The read needs no keys: an entry changes only with its record, which is in the read set.
        batches = list(batched(entries, ENTRIES_PER_READ, strict=False))
        reads = [
            IndexRead("missing", (), tuple(chain.from_iterable(batch)), 4 * len(batch))
            for batch in batches
        ]
        offset_lists = await self.transaction.snapshot.load(readers.MISSING, reads)
        return [
            batch[offset]
            for batch, offsets in zip(batches, offset_lists)
            for offset in offsets or ()
        ]

    async def ensure_entries(self, entries: list[Entry]) -> set[Entry]:
        """Report and add those of `entries` that are missing in Redis, and return them."""
        missing = set(await self.find_missing_entries(entries))
        for _, key, member in sorted(missing):
            self.add_finding(key, f"is missing the member {member!r}")
        self.transaction.new.entries += missing
        self.verified_index_keys += [key for _, key, _ in set(entries) - missing]
        return missing

    async def load_redis_types(self, redis_keys: Sequence[str]) -> list[str]:
        """Return the actual Redis type of each of `redis_keys`."""
        return await self.transaction.snapshot.load(
            readers.TYPE, [IndexRead("type", (key,)) for key in redis_keys]
        )


def get_expected_redis_type(key: str, model: Model) -> str:
    """Return the Redis type that `key` should have according to its name."""
    kind, name = keys.classify_key(key, model.types)
    is_known_index = kind is KeyKind.INDEX and name in model.indexes
    if is_known_index and model.indexes[name].structure == indexes.SET:
        return "set"
    if kind in (KeyKind.INDEX, KeyKind.LIST, KeyKind.SYNC):
        return "zset"
    return "hash"


async def inspect_cursor_secret(inspection: Inspection, meta_keys: Sequence[str]) -> None:
    """Check that the org has a secret for signing sync cursors, and generate one if not."""
    (meta,) = await inspection.transaction.snapshot.load(readers.FIELDS, meta_keys)
    if "secret" not in (meta or {}):
        inspection.add_finding(keys.META, "is missing the secret that signs sync cursors")
        add_cursor_secret(inspection.transaction)


async def inspect_redis_types(inspection: Inspection, redis_keys: Sequence[str]) -> None:
    """Delete each of `redis_keys` whose Redis type does not match its name."""
    for key, actual in zip(redis_keys, await inspection.load_redis_types(redis_keys)):
        expected = get_expected_redis_type(key, inspection.model)
        if actual not in ("none", expected) and not inspection.is_unfinished_index(key):
            inspection.delete_key(key, f"is a {actual}, not a {expected}")


async def inspect_records(
    record_type: RecordType, inspection: Inspection, record_ids: Sequence[str]
) -> None:
    """Check that each record is valid and is in all of its lists, indexes and sync sets."""
    transaction = inspection.transaction
    live_records = await _load_records(inspection, record_type, record_ids)
    complete_indexes = inspection.get_complete_indexes(record_type)
    hashes: Hashes = {}
    entries: list[Entry] = []
    sync_entries: list[Entry] = []
    unique_entries: list[tuple[str, str]] = []
    for record in live_records:
        record_id = record["id"]
        _check_links(inspection, record_type, record_id, record)
        await _check_rules(inspection, record_type, record)
        corrected = _check_references(inspection, record_type, record)
        if corrected != record:
            actual = " and ".join(_get_partitions(record))
            expected = " and ".join(_get_partitions(corrected))
            inspection.add_finding(record_id, f"is in the partition {actual}, expected {expected}")
            transaction.put(record_type, record_id, corrected)
            continue
        add_hashes(hashes, record_type, record)
        entries += indexes.build_entries(record_type, record, complete_indexes)
        for partition in _get_partitions(record):
            sync_key = keys.get_sync_key(partition, record_type)
            sync_entries.append((indexes.SORTED, sync_key, record_id))
        for field in record_type.unique_fields:
            if field.name in record:
                unique_key = keys.get_unique_key(record_type, field, record[field.name])
                unique_entries.append((unique_key, record_id))
    inspection.expected_hash_keys += hashes.keys() - record_ids
    for _, key, member in await inspection.ensure_entries(entries):
        if keys.classify_key(key, transaction.model.types).kind is KeyKind.LIST:
            # The workers' column tables omit the record too. A sync entry makes them load it.
            record_id = ranges.parse_record_id(member)
            for partition in _get_partitions(transaction.records[record_id] or {}):
                sync_key = keys.get_sync_key(partition, record_type)
                transaction.commands.record_change(sync_key, record_id, removed=False)
    for _, key, record_id in await inspection.find_missing_entries(sync_entries):
        inspection.add_finding(key, f"is missing the member {record_id!r}")
        transaction.commands.record_change(key, record_id, removed=False)
    await _check_unique_entries(inspection, unique_entries)


def _get_partitions(record: Document) -> list[str]:
    return [record[name] for name in (PARTITION, SHARE) if name in record]


async def inspect_collaborators(inspection: Inspection, record_ids: Sequence[str]) -> None:
    """Check that each initiative's collaborators are the reps that its share's records refer to."""
    transaction = inspection.transaction
    await transaction.load(record_ids)
    shared_ids = [
        record_id for record_id in record_ids if SHARE in (transaction.records[record_id] or {})
    ]
    await transaction.load(shared_ids, include_nested=True)
    initiatives = [transaction.records[record_id] or {} for record_id in shared_ids]
    reference_keys = [keys.get_collaborators_key(initiative[SHARE]) for initiative in initiatives]
    entry_lists = await gather_eagerly(
        [loading.load_member_range(transaction.snapshot, key) for key in reference_keys]
    )
    for initiative, entries in zip(initiatives, entry_lists):
        referenced_rep_ids = {entry.partition("\t")[0] for entry in entries}
        if referenced_rep_ids != set(initiative.get(COLLABORATORS, ())):
            inspection.add_finding(
                initiative["id"], f"has wrong collaborators, expected {sorted(referenced_rep_ids)}"
            )
            set_collaborators(transaction, initiative, referenced_rep_ids)


async def inspect_subtree_sizes(inspection: Inspection, size_keys: Sequence[str]) -> None:
    """Delete each stored size that is wrong. The next write that grows its subtree computes it."""
    transaction = inspection.transaction
    redis_types = await inspection.load_redis_types(size_keys)
    size_keys = [key for key, redis_type in zip(size_keys, redis_types) if redis_type == "hash"]
    meta, *stored_sizes = await transaction.snapshot.load(readers.FIELDS, [keys.META, *size_keys])
    valid_from = subtree_sizes.get_valid_from(meta)
    await gather_eagerly(
        [
            _check_subtree_size(inspection, key, fields, valid_from)
            for key, fields in zip(size_keys, stored_sizes)
            if fields
        ]
    )


async def _check_subtree_size(
    inspection: Inspection, key: str, fields: dict[str, str], valid_from: int
) -> None:
    try:
        stored_size, stored_at = int(fields["size"]), int(fields["at"])
    except KeyError, ValueError:
        inspection.delete_key(key, "is not a valid size")
        return
    if stored_at < valid_from:
        return
    root_id = key.removeprefix(keys.SIZE_PREFIX)
    root = (
        await inspection.transaction.get(root_id) if inspection.model.find_type(root_id) else None
    )
    if root is None:
        inspection.delete_key(key, "belongs to no record")
        return
    try:
        size = await subtree_sizes.compute_subtree_size(inspection.transaction, root)
    except LimitExceededError:
        # The subtree is too large to load, and its exact size makes no difference to any write.
        max_size = inspection.transaction.limits.max_write_records
        if stored_size <= max_size:
            inspection.delete_key(key, f"has the size {stored_size:,}, expected over {max_size:,}")
        return
    if stored_size != size:
        inspection.delete_key(key, f"has the size {stored_size:,}, expected {size:,}")


async def _load_records(
    inspection: Inspection, record_type: RecordType, record_ids: Sequence[str]
) -> list[Document]:
    """Return the records that still exist, and prefetch their reference targets.

    Also check that each record's id and links to nested objects match its key.
    """
    transaction = inspection.transaction
    await transaction.load(record_ids, include_nested=True)
    stored_records = await loading.load_records(transaction.snapshot, record_type, record_ids)
    live_records = []
    for record_id, stored in zip(record_ids, stored_records):
        record = transaction.records[record_id]
        if record is None:
            continue
        live_records.append(record)
        if record["id"] != record_id:
            inspection.add_finding(
                record_id, f"has the id {record['id']!r}, expected {record_id!r}"
            )
            record["id"] = record_id
            transaction.commands.add("HSET", record_id, "id", record_id)
        for field in record_type.nested_fields:
            link = field.get(stored)
            if link not in (None, f"{record_id}:{field.name}"):
                inspection.add_finding(record_id, f"its {field.name} links to {link!r}", False)
    reference_fields = [reference.field.name for reference in record_type.references.values()]
    await prefetch.prefetch_records(
        transaction, [record.get(name) for record in live_records for name in reference_fields]
    )
    return live_records


def _check_links(inspection: Inspection, hash_type: HashType, key: str, document: Document) -> None:
    """Report each nested object of `document` whose hash is missing."""
    for field in hash_type.nested_fields:
        if field.hash_type and field.name in document:
            nested_document = document[field.name]
            if field.hash_type.required_fields and not nested_document:
                inspection.add_finding(key, f"its {field.name} links to a missing hash", False)
            _check_links(inspection, field.hash_type, f"{key}:{field.name}", nested_document)


async def _check_rules(inspection: Inspection, record_type: RecordType, record: Document) -> None:
    try:
        if record_type.hierarchy:
            await hierarchies.check_acyclic(inspection.transaction, record_type.hierarchy, record)
        if record_type.name in RECORD_RULES:
            await RECORD_RULES[record_type.name](inspection.transaction, None, record)
    except (AlreadyExistsError, BadInputError) as error:
        inspection.add_finding(record["id"], str(error), False)


def _check_references(
    inspection: Inspection, record_type: RecordType, record: Document
) -> Document:
    """Report dangling references. Return a copy of `record` with its correct partitions."""
    corrected = dict(record)
    if not record_type.is_private:
        corrected[PARTITION] = ORG
    for reference in record_type.references.values():
        target_id = record.get(reference.field.name)
        if target_id is None:
            continue
        target = inspection.transaction.records.get(target_id)
        if target is None or inspection.model.find_type(target_id) is not reference.target:
            description = f"its {reference.name} {target_id!r} does not exist"
            inspection.add_finding(record["id"], description, False)
        elif reference.kind is ReferenceKind.PRIVATE_OWNER:
            corrected[PARTITION] = target_id
        elif reference.kind is ReferenceKind.PARENT:
            operations.inherit_partition(corrected, target)
    return corrected


async def _check_unique_entries(
    inspection: Inspection, unique_entries: list[tuple[str, str]]
) -> None:
    """Check that each (key, record id) in `unique_entries` is stored in the unique index."""
    transaction = inspection.transaction
    stored_entries = await transaction.snapshot.load(
        readers.FIELDS, [key for key, _ in unique_entries]
    )
    for (key, record_id), unique_entry in zip(unique_entries, stored_entries):
        indexed_id = unique_entry and unique_entry.get("id")
        if indexed_id == record_id:
            continue
        if indexed_id and key in (await _load_expected_contents(inspection, indexed_id)).hashes:
            inspection.add_finding(record_id, f"has the same unique value as {indexed_id}", False)
        else:
            inspection.add_finding(key, f"does not refer to {record_id}")
            transaction.new.hashes[key] = {"id": record_id}, readers.FIELDS


async def _load_expected_contents(inspection: Inspection, owner_id: str) -> StoredData:
    """Return the hashes and index entries that the record or token `owner_id` should have."""
    transaction = inspection.transaction
    contents = StoredData()
    record_type = transaction.model.find_type(owner_id)
    if record_type:
        record = await transaction.get(owner_id, include_nested=True)
        if record:
            add_hashes(contents.hashes, record_type, record)
            contents.entries += indexes.build_entries(
                record_type, record, inspection.catalog.maintained_indexes[record_type]
            )
        elif alias := await _load_alias(inspection, owner_id):
            aliases.add_alias_contents(contents, transaction.model, alias)
        return contents
    token = await tokens.load_token(transaction.snapshot, owner_id)
    if token and await transaction.get(token.rep_id):
        tokens.add_token_contents(contents, token)
    return contents


async def _load_alias(inspection: Inspection, source_id: str) -> alias_lookups.Alias | None:
    """Load the alias of `source_id`, even if the catalog does not list its type."""
    stored: list[alias_lookups.Alias | None] = await inspection.transaction.snapshot.load(
        alias_lookups.ALIAS_READER, [keys.get_alias_key(source_id)]
    )
    return stored[0]


async def inspect_aliases(inspection: Inspection, alias_keys: Sequence[str]) -> None:
    """Check that each alias has a target and all of its entries, and that its id is not live."""
    transaction = inspection.transaction
    model = inspection.model
    stored_aliases = await transaction.snapshot.load(alias_lookups.ALIAS_READER, alias_keys)
    valid_aliases = []
    for key, alias in zip(alias_keys, stored_aliases):
        if alias is None:
            continue
        record_type = model.find_type(alias.id)
        is_same_type = record_type and record_type is model.find_type(alias.target_id)
        if is_same_type and key == keys.get_alias_key(alias.id):
            valid_aliases.append(alias)
        else:
            inspection.delete_key(key, "is not a valid alias")
    await transaction.load(alias.id for alias in valid_aliases)
    target_keys = [RecordKey(alias.target_id, alias.target_seq) for alias in valid_aliases]
    targets = await trashed_records.locate_records(transaction.snapshot, target_keys)
    contents = StoredData()
    for alias, target in zip(valid_aliases, targets):
        key = keys.get_alias_key(alias.id)
        # A target that was itself merged has only its alias after its trash entry expires.
        next_alias = None if target else await _load_alias(inspection, alias.target_id)
        if transaction.records[alias.id]:
            inspection.delete_key(key, "is the alias of a live record")
        elif not (target or (next_alias and next_alias.seq == alias.target_seq)):
            inspection.delete_key(key, f"its target {alias.target_id!r} does not exist")
        else:
            aliases.add_alias_contents(contents, model, alias)
    for record_type in {model.get_type(alias.id) for alias in valid_aliases}:
        if not await alias_lookups.has_aliases(transaction.snapshot, record_type):
            inspection.add_finding(keys.CATALOG, f"omits that {record_type.plural} have aliases")
            await aliases.enable_lookups(transaction, record_type)
    inspection.expected_hash_keys += contents.hashes
    await inspection.ensure_entries(contents.entries)
    unique_entries = [
        (key, fields["id"])
        for key, (fields, reader) in contents.hashes.items()
        if reader is readers.FIELDS
    ]
    await _check_unique_entries(inspection, unique_entries)


async def inspect_other_hashes(inspection: Inspection, redis_keys: Sequence[str]) -> None:
    """Check the tokens, and the hashes that no inspected record accounts for."""
    for key, redis_type in zip(redis_keys, await inspection.load_redis_types(redis_keys)):
        kind, owner_id = keys.classify_key(key, inspection.model.types)
        if redis_type != "hash":
            continue
        if kind is KeyKind.UNIQUE_ENTRY:
            (unique_entry,) = await inspection.transaction.snapshot.load(readers.FIELDS, [key])
            owner_id = (unique_entry or {}).get("id", "")
        contents = await _load_expected_contents(inspection, owner_id)
        if key not in contents.hashes:
            inspection.delete_key(key, "belongs to no record")
            if token := await tokens.load_token(inspection.transaction.snapshot, key):
                tokens.delete_token(inspection.transaction, token)
        elif key == owner_id:
            await inspection.ensure_entries(contents.entries)


async def inspect_index_members(
    structure: str, key: str, inspection: Inspection, members: Sequence[str]
) -> None:
    """Remove the `members` of the index `key` that no record or token accounts for."""
    if inspection.is_unfinished_index(key):
        return
    owner_ids = [ranges.parse_record_id(member) for member in members]
    await prefetch.prefetch_records(inspection.transaction, owner_ids, include_nested=True)
    orphaned_entries = []
    for member, owner_id in zip(members, owner_ids):
        entry = (structure, key, member)
        if entry not in (await _load_expected_contents(inspection, owner_id)).entries:
            orphaned_entries.append(entry)
    already_removed = await inspection.find_missing_entries(orphaned_entries)
    for entry in orphaned_entries:
        if entry not in already_removed:
            inspection.add_finding(key, f"has {entry[2]!r}, which no record accounts for")
            inspection.transaction.old.entries.append(entry)
