"""A record's history: a Redis list with one entry for each update, delete and restore.

Creation has no entry, because the record stores its creation time and creator. A history is keyed
by id and creation sequence number (`seq`), so a reused id starts with an empty history.
"""

import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from types import NoneType
from typing import Any, NamedTuple

import msgspec

from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.model import keys
from salesgraph.storage.model.documents import value_to_json
from salesgraph.storage.model.rate_history import RateHistory
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# Greater than every logical timestamp.
MAX_TIMESTAMP = 2**53
# Most histories are short, so the first read of each requests few entries.
INITIAL_READ_SIZE = 64
SUBSEQUENT_READ_SIZE = 1000
_SEGMENT_PATTERN = re.compile(r"((?:[^.\\]|\\.)*)\.", re.DOTALL)
_ESCAPE_PATTERN = re.compile(r"\\(.)", re.DOTALL)
_OBJECT_OR_NULL = dict, NoneType

# (field path, old value, new value). The values are JSON values.
type FieldChange = tuple[str, Any, Any]


class Action(StrEnum):
    """The kind of change that a history entry or an event records."""

    CREATED = "CREATED"
    UPDATED = "UPDATED"
    DELETED = "DELETED"
    RESTORED = "RESTORED"


class RecordKey(NamedTuple):
    """Identifies one record among all the records that have had the same id."""

    id: str
    seq: int

    @classmethod
    def from_document(cls, record: Document) -> RecordKey:
        return cls(record["id"], record["seq"])

    @classmethod
    def parse_member(cls, member: str) -> RecordKey:
        return cls(member[keys.MEMBER_ID_OFFSET :], keys.parse_member_seq(member))

    @property
    def member(self) -> str:
        return keys.encode_member(self.seq, self.id)


class HistoryEntry(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """One history entry, stored as a JSON array. `fetch.lua` depends on the field order."""

    # Microseconds since the Unix epoch, advanced as needed to increase with each entry of a record.
    logical_timestamp: int
    # `logical_timestamp` minus the wall-clock time.
    clock_offset: int
    action: Action
    actor_id: str | None
    via: str
    # The record's version before this entry.
    version: int
    changes: list[FieldChange] = []
    # The ids of the descendants that were deleted or restored with the record.
    other_ids: list[str] = []
    # `stageEnteredAt` before an update that changed it. Set only if a feed created the initiative,
    # since the value then does not follow from the earlier entries. `createdAt` encodes null.
    previous_stage_time: int | None = None

    @property
    def timestamp_us(self) -> int:
        return self.logical_timestamp - self.clock_offset

    @property
    def truncated_timestamp_us(self) -> int:
        """`timestamp_us` truncated to a millisecond, like the `updatedAt` of the same write."""
        return self.timestamp_us // 1000 * 1000


_encode_json = msgspec.json.Encoder().encode
_decode_entries = msgspec.json.Decoder(list[HistoryEntry]).decode


def encode_entry(entry: HistoryEntry) -> str:
    values = msgspec.structs.astuple(entry)
    # msgspec encodes the trailing defaults of an array, and `fetch.lua` expects `other_ids` last.
    return _encode_json(values[:-1] if entry.previous_stage_time is None else values).decode()


class HistoryRange(NamedTuple):
    """A request for the entries with a logical timestamp strictly between `after` and `before`.

    It selects the oldest `limit` of them, or the newest if `from_end` is set.
    """

    record_key: RecordKey
    after: int = 0
    before: int = MAX_TIMESTAMP
    limit: int = INITIAL_READ_SIZE
    from_end: bool = False

    def skip_entries(self, entries: list[HistoryEntry]) -> HistoryRange:
        """Return the rest of the range after `entries`, which are newest first if `from_end`."""
        limit = self.limit - len(entries)
        if self.from_end:
            return self._replace(before=entries[-1].logical_timestamp, limit=limit)
        return self._replace(after=entries[-1].logical_timestamp, limit=limit)


async def load_ranges(
    snapshot: ReadTransaction, history_ranges: Sequence[HistoryRange]
) -> list[tuple[int, list[HistoryEntry]]]:
    """Return, for each range, the total length of the history and its entries, oldest first."""
    results: list[tuple[int, list[HistoryEntry]]] = [(0, []) for _ in history_ranges]
    unfinished = dict(enumerate(history_ranges))
    while unfinished:
        replies = await snapshot.load(readers.HISTORY, list(map(_build_read, unfinished.values())))
        pending_ranges = unfinished
        unfinished = {}
        for (index, history_range), reply in zip(pending_ranges.items(), replies):
            history_length, encoded_entries, is_truncated = reply
            entries = _parse_entries(encoded_entries)
            if is_truncated:
                unfinished[index] = history_range.skip_entries(entries)
            if history_range.from_end:
                results[index] = history_length, entries[::-1] + results[index][1]
            else:
                results[index] = history_length, results[index][1] + entries
    return results


async def load_leading_entries(
    snapshot: ReadTransaction, entry_keys: Sequence[tuple[RecordKey, int]]
) -> list[HistoryEntry | None]:
    """Return the entry for each (record key, logical timestamp), or None if it does not exist.

    Large entries make the result shorter than `entry_keys`, but not empty.
    """
    reads = [
        _build_read(HistoryRange(record_key, timestamp - 1, timestamp + 1, limit=1))
        for record_key, timestamp in entry_keys
    ]
    replies = await snapshot.load_prefix(readers.HISTORY, reads)
    return [_parse_entries(encoded)[0] if encoded else None for _, encoded, _ in replies]


def _build_read(history_range: HistoryRange) -> IndexRead:
    record_key, after, before, limit, from_end = history_range
    arguments = after, before, int(from_end)
    return IndexRead("history", (keys.get_history_key(*record_key),), arguments, limit)


def _parse_entries(encoded_entries: list[str] | None) -> list[HistoryEntry]:
    return _decode_entries(f"[{','.join(encoded_entries or ())}]")


async def load_undo_entries(
    snapshot: ReadTransaction, record_keys: Sequence[RecordKey], timestamp_us: int
) -> list[list[HistoryEntry]]:
    """Return the entries needed to undo each record's changes after `timestamp_us`.

    Redis omits most entries that only change a path that an earlier entry already changed.
    """
    histories: list[list[HistoryEntry]] = [[] for _ in record_keys]
    unfinished = dict.fromkeys(range(len(record_keys)), timestamp_us)
    limit = INITIAL_READ_SIZE
    while unfinished:
        reads = [
            IndexRead(
                "undo_entries",
                (keys.get_history_key(*record_keys[index]),),
                (after, timestamp_us),
                limit,
            )
            for index, after in unfinished.items()
        ]
        replies = zip(unfinished, await snapshot.load(readers.UNDO_ENTRIES, reads))
        unfinished = {}
        for index, (resume_after, encoded_entries) in replies:
            histories[index] += _parse_entries(encoded_entries)
            if resume_after:
                unfinished[index] = resume_after
        limit = SUBSEQUENT_READ_SIZE
    return histories


async def load_histories(
    snapshot: ReadTransaction,
    record_keys: Sequence[RecordKey],
    after: int = 0,
    before: int = MAX_TIMESTAMP,
) -> list[list[HistoryEntry]]:
    """Return all of each record's entries between the logical timestamps `after` and `before`."""
    histories: list[list[HistoryEntry]] = [[] for _ in record_keys]
    unfinished = {
        index: HistoryRange(record_key, after, before)
        for index, record_key in enumerate(record_keys)
    }
    while unfinished:
        history_ranges = unfinished
        unfinished = {}
        replies = await load_ranges(snapshot, list(history_ranges.values()))
        for (index, history_range), (_, entries) in zip(history_ranges.items(), replies):
            histories[index] += entries
            if len(entries) == history_range.limit:
                unfinished[index] = history_range._replace(
                    after=entries[-1].logical_timestamp, limit=SUBSEQUENT_READ_SIZE
                )
    return histories


def compute_field_changes(
    record_type: RecordType, before: Document, after: Document
) -> list[FieldChange]:
    """Return the changes from `before` to `after` in the writable fields of `record_type`."""
    changes: list[FieldChange] = []
    for name, field in record_type.input_fields.items():
        if before.get(name) is after.get(name):
            continue
        old_value, new_value = before.get(name), after.get(name)
        if field.type is RateHistory and old_value and new_value:
            # With complete lists, daily updates would make the org's history grow quadratically.
            old_value, new_value = old_value.subtract(new_value), new_value.subtract(old_value)
        old_value = value_to_json(field, old_value)
        new_value = value_to_json(field, new_value)
        if field.nested:
            changes += _diff_values(name, old_value, new_value)
        elif old_value != new_value or _encode_json(old_value) != _encode_json(new_value):
            changes.append((name, old_value, new_value))
    return changes


def split_path(path: str) -> list[str]:
    """Split the `path` of a change at its dots. A backslash escapes the next character."""
    if "\\" not in path:
        return path.split(".")
    return [_ESCAPE_PATTERN.sub(r"\1", segment) for segment in _SEGMENT_PATTERN.findall(path + ".")]


def _diff_values(path: str, old_value: Any, new_value: Any) -> Iterator[FieldChange]:
    """Yield the changes between two JSON values, with one change for each member of an object.

    That also applies to an added or removed object. Undoing all member changes removes the object,
    so an empty object also gets a change of its own.
    """
    are_objects = isinstance(old_value, _OBJECT_OR_NULL) and isinstance(new_value, _OBJECT_OR_NULL)
    if are_objects:
        for name in (old_value or {}) | (new_value or {}):
            segment = name.replace("\\", "\\\\").replace(".", "\\.")
            yield from _diff_values(
                f"{path}.{segment}", (old_value or {}).get(name), (new_value or {}).get(name)
            )
    is_replaced = (
        not are_objects or _is_empty(old_value) or (old_value is None and _is_empty(new_value))
    )
    # Compare the JSON encodings, because `1 == True` in Python.
    if is_replaced and _encode_json(old_value) != _encode_json(new_value):
        yield path, old_value, new_value


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict) and all(member is None for member in value.values())
