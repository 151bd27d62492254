"""Limits the size of each initiative's subtree, so that one commit can move or delete it.

The same applies to any privately owned record type that has children. A subtree's size is computed
when it first grows, and is updated incrementally from then on. An import or a restore may exceed
the limit, and only invalidates stored sizes.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from salesgraph.storage.cache import readers
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import (
    COLLABORATORS,
    FEED_STATE,
    PARTITION,
    SHARE,
    UPDATED_BY,
    Document,
)
from salesgraph.storage.model.traits import Tags
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import trees
from salesgraph.storage.transactions.index_entries import KEY_BYTES_PER_ENTRY
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# This many tags and attribute values, or characters of text, count as one additional record.
VALUES_PER_RECORD = 10
CHARACTERS_PER_RECORD = 10_000
# The field of `meta` that stores the logical timestamp of the last import.
_LAST_IMPORT_FIELD = "imported"
# Starts each field of `meta` that stores until when a running import may add records.
_RUNNING_IMPORT_PREFIX = "importing:"
# Feeds, and writes to other records, change these fields without recomputing this record's size.
_UNCOUNTED_FIELDS = frozenset([PARTITION, SHARE, COLLABORATORS, FEED_STATE])


class SizeChanges:
    """The transaction state for `update_subtree_sizes`."""

    def __init__(self) -> None:
        self.deltas_by_root: dict[RecordKey, int] = defaultdict(int)
        # Each changed record with its size delta, until `resolve_delta_roots` finds its root.
        self.pending_deltas: list[tuple[Document, int]] = []


def compute_record_size(record: Document) -> int:
    """Return the number of records that `record` counts as against `max_write_records`."""
    value_count, character_count = _measure_fields(record, record)
    return 1 + value_count // VALUES_PER_RECORD + character_count // CHARACTERS_PER_RECORD


def compute_size_delta(old_record: Document, record: Document) -> int:
    return compute_record_size(record) - compute_record_size(old_record)


def compute_patch_size_delta(old_record: Document, record: Document, patch: Document) -> int:
    """Like `compute_size_delta`, for the result of applying `patch`. Most leave the size equal."""
    field_names = *patch, UPDATED_BY
    if _measure_fields(old_record, field_names) == _measure_fields(record, field_names):
        return 0
    return compute_size_delta(old_record, record)


def _measure_fields(record: Document, field_names: Iterable[str]) -> tuple[int, int]:
    """Return the number of tags and attribute values, and of characters, in `field_names`."""
    value_count = 0
    character_count = 0
    for name in field_names:
        value = record.get(name)
        if type(value) is str and name not in _UNCOUNTED_FIELDS:
            character_count += len(value)
        elif type(value) is Tags and name not in _UNCOUNTED_FIELDS:
            value_count += len(value)
        elif name == "attributes" and value is not None:
            value_count += _count_values(value, 0)
    return value_count, character_count


def _count_values(value: Any, path_length: int) -> int:
    """Count the attribute values in `value`.

    As in the limit on a write's index entries, one with a long path or string counts as several.
    """
    weight = 1 + path_length // KEY_BYTES_PER_ENTRY
    if type(value) is dict:
        member_counts = [
            _count_values(member_value, path_length + len(name) + 1)
            for name, member_value in value.items()
        ]
        return sum(member_counts) + (weight if path_length else 0)
    if type(value) is list:
        return weight + sum(_count_values(item, path_length) for item in value)
    if type(value) is str:
        return weight + len(value) * VALUES_PER_RECORD // CHARACTERS_PER_RECORD
    return weight


def add_size_delta(transaction: WriteTransaction, record: Document, delta: int) -> None:
    """Add `delta` to the subtree size of the root of `record`. The root is resolved later."""
    if delta:
        transaction.get_state(SizeChanges).pending_deltas.append((record, delta))


async def resolve_delta_roots(transaction: WriteTransaction) -> None:
    """Resolve the root of each entry in `pending_deltas` in one batch.

    Call this before moving or deleting a record, because both change the chain of parents.
    """
    size_changes: SizeChanges | None = transaction.states.get(SizeChanges)
    if size_changes is None:
        return
    records = [record for record, _ in size_changes.pending_deltas]
    roots = await trees.find_root_records(transaction, records)
    for root, (_, delta) in zip(roots, size_changes.pending_deltas):
        size_changes.deltas_by_root[RecordKey.from_document(root)] += delta
    size_changes.pending_deltas.clear()


async def load_descendants_within_limit(
    transaction: WriteTransaction, record_type: RecordType, record: Document
) -> list[Document]:
    """Return the descendants of `record` with their nested objects, parents first.

    Raise `LimitExceededError` if the subtree is too large for one write.
    """
    descendants = await _load_descendants(
        transaction, record_type, record["id"], include_nested=True
    )
    if descendants:
        subtree_size = sum(map(compute_record_size, [record, *descendants]))
        if subtree_size > _get_max_size(transaction):
            raise trees.build_subtree_limit_error(transaction, record_type, record["id"])
    return descendants


async def invalidate_size(transaction: WriteTransaction, record: Document) -> None:
    """Delete the stored size of the subtree that contains `record`."""
    (root,) = await trees.find_root_records(transaction, [record])
    transaction.commands.add("DEL", keys.get_size_key(root["id"]))


def suspend_stored_sizes(transaction: WriteTransaction, import_id: str, seconds: int) -> None:
    """Invalidate all sizes, and store none for `seconds`, while an import adds records.

    The suspension expires so that a killed import does not slow later writes.
    """
    deadline = transaction.last_seq + seconds * 10**6
    transaction.commands.add("HSET", keys.META, _RUNNING_IMPORT_PREFIX + import_id, str(deadline))


def resume_stored_sizes(transaction: WriteTransaction, import_id: str) -> None:
    """End the suspension by `import_id`. The sizes that were stored earlier remain invalid."""
    transaction.commands.add("HDEL", keys.META, _RUNNING_IMPORT_PREFIX + import_id)
    transaction.commands.add("HSET", keys.META, _LAST_IMPORT_FIELD, str(transaction.allocate_seq()))


def get_valid_from(meta: dict[str, str] | None) -> int:
    """Return the logical timestamp before which a stored size is invalid."""
    timestamps = [
        int(value)
        for name, value in (meta or {}).items()
        if name == _LAST_IMPORT_FIELD or name.startswith(_RUNNING_IMPORT_PREFIX)
    ]
    return max(timestamps, default=0)


async def update_subtree_sizes(transaction: WriteTransaction) -> None:
    """Apply the size deltas, and reject growth beyond the limit. A pre-commit step."""
    await resolve_delta_roots(transaction)
    deltas_by_root = transaction.get_state(SizeChanges).deltas_by_root
    existing_roots = []
    for root, delta in deltas_by_root.items():
        before = transaction.before.get(root.id, transaction.records[root.id])
        if before and before["seq"] == root.seq:
            existing_roots.append(root)
        elif delta > 1:
            _store_size(transaction, root, delta, delta)
    if not existing_roots:
        return
    size_keys = [keys.get_size_key(root.id) for root in existing_roots]
    meta, *stored_sizes = await transaction.snapshot.load(readers.FIELDS, [keys.META, *size_keys])
    valid_from = get_valid_from(meta)
    for root, key, stored_size in zip(existing_roots, size_keys, stored_sizes):
        delta = deltas_by_root[root]
        record = transaction.records[root.id]
        if record is None or record["seq"] != root.seq:
            transaction.commands.add("DEL", key)
        elif delta and stored_size and int(stored_size["at"]) >= valid_from:
            _store_size(transaction, root, int(stored_size["size"]) + delta, delta)
        elif delta > 0:
            _store_size(transaction, root, await compute_subtree_size(transaction, record), delta)
            if transaction.last_seq < valid_from:
                # The suspension may end before this commit, which would validate the size.
                del transaction.new.hashes[key]


async def compute_subtree_size(transaction: WriteTransaction, root: Document) -> int:
    """Load the subtree of `root`, and return the sum of its records' sizes."""
    record_type = transaction.model.get_type(root["id"])
    descendants = await _load_descendants(
        transaction, record_type, root["id"], include_nested=False
    )
    records = [root, *descendants]
    # `attributes` is the only nested object that contributes to a size. The links to the others
    # would count as text, which matters only for a record with much text.
    large_ids = [
        record["id"]
        for record in records
        if "attributes" in record or compute_record_size(record) > 1
    ]
    await transaction.load(large_ids, include_nested=True)
    return sum(compute_record_size(transaction.records[record["id"]] or {}) for record in records)


async def _load_descendants(
    transaction: WriteTransaction, record_type: RecordType, record_id: str, include_nested: bool
) -> list[Document]:
    descendant_ids = await trees.load_descendant_ids(transaction, record_type, record_id)
    await transaction.load(descendant_ids, include_nested)
    records = [transaction.records[descendant_id] for descendant_id in descendant_ids]
    return [record for record in records if record]


def _store_size(transaction: WriteTransaction, root: RecordKey, size: int, delta: int) -> None:
    if delta > 0 and size > _get_max_size(transaction):
        root_type = transaction.model.get_type(root.id)
        raise trees.build_subtree_limit_error(transaction, root_type, root.id)
    fields = {"size": str(size), "at": str(transaction.last_seq)}
    transaction.new.hashes[keys.get_size_key(root.id)] = fields, readers.FIELDS


def _get_max_size(transaction: WriteTransaction) -> int:
    return transaction.limits.max_write_records
