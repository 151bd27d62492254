"""Computes `knownFrom`, the earliest time for which `pipeline(asOf:)` is exact after an import.

An import file omits deleted initiatives, and may omit the start of a history. `knownFrom` on the
org's line is the time from which nothing is missing. An export in which no record has a history
omits it, as exports of storage format 1 do, so the state before such an import is unknown.
"""

from salesgraph.jsonl.line_history import ParsedHistory
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.org_cache import Commit
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.history.entries import Action
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import Document
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# The `meta` field that is set once an import file specifies `knownFrom`. Exports then include it.
_KNOWN_FROM_STATED = "knownFromStated"


async def compute_export_known_from(
    snapshot: ReadTransaction, export_commit: Commit
) -> tuple[int, bool]:
    """Return `knownFrom` for an export of `export_commit`, and whether it is required.

    The timestamp is 0 if no history is missing. A required one is exported even if no record has a
    history.
    """
    (meta,) = await snapshot.load(readers.FIELDS, [keys.META])
    meta = meta or {}
    trash_keys = [keys.get_deletions_key(snapshot.model.initiative)]
    reads = [IndexRead("entries", (key,), ("+", "-", "REV"), 1) for key in trash_keys]
    newest_members = await snapshot.load(readers.ENTRIES, reads)
    logical_timestamps = [
        keys.parse_member_seq(member) for members in newest_members for member in members
    ]
    for commit in export_commit.iter_until(snapshot.at_commit):
        # A record that was in the trash at `export_commit` may have been removed from it since.
        if commit.keys is None or not set(trash_keys).isdisjoint(commit.keys):
            logical_timestamps.append(export_commit.timestamp)
    # Timestamps are exported in milliseconds, so round up to the next millisecond.
    timestamps_us = [
        logical_timestamp // 1000 * 1000 + 1000 for logical_timestamp in logical_timestamps
    ]
    known_from = max([int(meta.get(keys.KNOWN_FROM, 0)), *timestamps_us])
    is_required = bool(logical_timestamps) or _KNOWN_FROM_STATED in meta
    return known_from, is_required


def compute_record_known_from(
    record: Document, history: ParsedHistory | None, stated_known_from: int | None
) -> int:
    """Return the time from which a line describes every state of `record`, or 0 for all time."""
    if record.get("createdAt") is None:
        return 0
    created_at: int = record["createdAt"]
    updated_at: int = record.get("updatedAt") or created_at
    if history is None or not history.entries:
        is_complete = history.is_complete if history else (record.get("version") or 1) == 1
        if is_complete and updated_at <= created_at:
            return 0
        return max(created_at, updated_at)
    update_times = [
        entry.timestamp_us for entry in history.entries if entry.action is Action.UPDATED
    ]
    if updated_at > max([created_at, *update_times]):
        return updated_at
    if history.is_complete or (stated_known_from is not None and stated_known_from >= created_at):
        return 0
    return history.entries[0].truncated_timestamp_us


async def advance_known_from(
    transaction: WriteTransaction, timestamp_us: int, is_stated: bool
) -> None:
    """Set the org's `knownFrom` to `timestamp_us`, unless the stored value is later.

    `is_stated` means that the import file specified `knownFrom` explicitly.
    """
    (meta,) = await transaction.snapshot.load(readers.FIELDS, [keys.META])
    meta = meta or {}
    if timestamp_us > int(meta.get(keys.KNOWN_FROM, 0)):
        transaction.commands.add("HSET", keys.META, keys.KNOWN_FROM, str(timestamp_us))
    if is_stated and _KNOWN_FROM_STATED not in meta:
        transaction.commands.add("HSET", keys.META, _KNOWN_FROM_STATED, "1")
