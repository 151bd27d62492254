"""Determines which of the references that a merge moved have changed since.

A later merge of the target, its undo, and the target's deletion also change those references. They
do not count, so a chain of merges can be undone in any order.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from salesgraph.storage.history import entries, trashed_records
from salesgraph.storage.history.entries import Action, RecordKey
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model.records import Document
from salesgraph.storage.records.pending_links import PendingLink
from salesgraph.storage.transactions.read_transaction import ReadTransaction


class _ReferenceChange(NamedTuple):
    logical_timestamp: int
    old_id: Any
    new_id: Any


async def find_changed_links(
    snapshot: ReadTransaction,
    links: Sequence[PendingLink],
    referrers: Mapping[RecordKey, Document],
    trashed_referrers: Mapping[RecordKey, TrashedRecord],
) -> set[PendingLink]:
    """Return those of the moved `links` that an undo must not move back."""
    updated_keys = [
        link.referrer for link in links if referrers[link.referrer]["version"] > link.version
    ]
    histories = dict(zip(updated_keys, await entries.load_histories(snapshot, updated_keys)))
    successor_ids = {
        target: await _load_successor_ids(snapshot, target)
        for target in {link.moved_to for link in links}
    }
    restore_timestamps: dict[RecordKey, list[int]] = {}
    changed_links = set()
    for link in links:
        target = link.moved_to
        changes = [
            _ReferenceChange(entry.logical_timestamp, old_id, new_id)
            for entry in histories.get(link.referrer, ())
            for path, old_id, new_id in entry.changes
            if entry.version >= link.version and path == link.field_name
        ]
        current_id = referrers[link.referrer].get(link.field_name)
        trashed = trashed_referrers.get(link.referrer)
        if trashed and link.field_name in trashed.references:
            # An undo changes the target of a trashed referrer without a history entry.
            stored_id = current_id
            current_id = RecordKey.parse_member(trashed.references[link.field_name]).id
            if stored_id not in (None, current_id):
                changes.append(_ReferenceChange(entries.MAX_TIMESTAMP, stored_id, current_id))
        if target and changes:
            if target not in restore_timestamps:
                restore_timestamps[target] = await _load_restore_timestamps(snapshot, target)
            changes = _remove_undone_changes(changes, target.id, restore_timestamps[target])
        # A null without a history entry is a weak reference that the target's deletion cleared.
        is_expected_value = current_id in (None, target and target.id, *successor_ids[target])
        if not is_expected_value or any(
            change.new_id not in successor_ids[target] for change in changes
        ):
            changed_links.add(link)
    return changed_links


async def _load_successor_ids(snapshot: ReadTransaction, target: RecordKey | None) -> list[str]:
    """Return the ids of the records into which `target` has been merged, transitively."""
    if target is None:
        return []
    (location,) = await trashed_records.locate_records(snapshot, [target])
    successors, _ = await trashed_records.follow_merges(snapshot, location)
    return [successor.id for successor in successors]


async def _load_restore_timestamps(snapshot: ReadTransaction, target: RecordKey) -> list[int]:
    (history,) = await entries.load_histories(snapshot, [target])
    return [entry.logical_timestamp for entry in history if entry.action is Action.RESTORED]


def _remove_undone_changes(
    changes: list[_ReferenceChange], target_id: str, restore_timestamps: list[int]
) -> list[_ReferenceChange]:
    """Remove the leading changes that leave `target_id` before its restore and return after it."""
    start_index = 0
    for index, change in enumerate(changes):
        if change.new_id != target_id:
            continue
        first_change = changes[start_index]
        start = first_change.logical_timestamp if first_change.old_id == target_id else 0
        end = change.logical_timestamp
        if not any(start < timestamp < end for timestamp in restore_timestamps):
            break
        start_index = index + 1
    return changes[start_index:]
