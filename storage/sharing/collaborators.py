"""Recomputes each initiative's collaborators before a commit.

A collaborator is a rep that a record in the initiative refers to, such as a milestone's assignee.
With its first collaborator, an initiative gets a **share**: a secondary partition that is stored
in the initiative and all its descendants, and that has its own lists and sync sets. A record
therefore determines its own visibility, and adding or removing a collaborator later writes only
the initiative, regardless of its size and its number of collaborators.
"""

from collections import Counter, defaultdict
from collections.abc import Awaitable

from salesgraph.errors import ForbiddenError
from salesgraph.storage.history.recording import get_pending_events
from salesgraph.storage.model import indexes, keys
from salesgraph.storage.model.records import COLLABORATORS, PARTITION, SHARE, Document, Via
from salesgraph.storage.model.traits import Tags
from salesgraph.storage.model.types import Reference
from salesgraph.storage.query.indexes import ranges
from salesgraph.storage.transactions import trees
from salesgraph.storage.transactions.write_transaction import WriteTransaction


def update_collaborators(transaction: WriteTransaction) -> Awaitable[None] | None:
    """Update the collaborators of each initiative whose references to reps changed.

    Raise `ForbiddenError` if the caller may not make that change. This is a pre-commit step.
    """
    old_referrers, new_referrers = _find_changed_referrers(transaction)
    if old_referrers or new_referrers:
        return _apply_referrer_changes(transaction, old_referrers, new_referrers)
    return None


async def _apply_referrer_changes(
    transaction: WriteTransaction, old_referrers: list[Document], new_referrers: list[Document]
) -> None:
    deltas_by_initiative = await _compute_reference_deltas(
        transaction, old_referrers, new_referrers
    )
    if not deltas_by_initiative:
        return
    await transaction.load(deltas_by_initiative, include_nested=True)
    for initiative_id, deltas in deltas_by_initiative.items():
        initiative = transaction.records[initiative_id] or {}
        old_ids = set(initiative.get(COLLABORATORS, ()))
        added_ids = {rep_id for rep_id, delta in deltas.items() if delta > 0} - old_ids
        removed_ids = await _find_unreferenced_reps(transaction, initiative, deltas)
        if not (added_ids or removed_ids):
            continue
        owner_ids = [
            state[PARTITION]
            for state in (transaction.before.get(initiative_id), initiative)
            if state
        ]
        if not transaction.access.can_change_collaborators(owner_ids, added_ids, removed_ids):
            raise ForbiddenError(
                f"Only {owner_ids[0]}, their managers and admins may change the collaborators"
                f" of {initiative_id}."
            )
        if SHARE not in initiative:
            initiative = initiative | {SHARE: keys.generate_share_key()}
            await _share_descendants(transaction, initiative)
        set_collaborators(transaction, initiative, (old_ids | added_ids) - removed_ids)


def set_collaborators(
    transaction: WriteTransaction, initiative: Document, rep_ids: set[str]
) -> None:
    updated_initiative = initiative | {COLLABORATORS: Tags(sorted(rep_ids))}
    if not rep_ids:
        del updated_initiative[COLLABORATORS]
    transaction.put(transaction.model.initiative, initiative["id"], updated_initiative)


def _find_changed_referrers(transaction: WriteTransaction) -> tuple[list[Document], list[Document]]:
    """Return the old and the new states of the records whose collaborator references changed."""
    old_referrers = []
    new_referrers = []
    for record_id, before in transaction.before.items():
        references = transaction.model.get_type(record_id).collaborator_references
        after = transaction.records[record_id]
        if not references or (before and after and _has_same_targets(references, before, after)):
            continue
        if before and _get_collaborator_ids(transaction, before):
            old_referrers.append(before)
        if after and _get_collaborator_ids(transaction, after):
            new_referrers.append(after)
    return old_referrers, new_referrers


def _has_same_targets(references: list[Reference], before: Document, after: Document) -> bool:
    for reference in references:
        if before.get(reference.field.name) != after.get(reference.field.name):
            return False
    return before.get(SHARE) == after.get(SHARE)


async def _compute_reference_deltas(
    transaction: WriteTransaction, old_referrers: list[Document], new_referrers: list[Document]
) -> dict[str, Counter[str]]:
    """Return the change in the number of references to each rep, by id of live initiative."""
    deltas_by_initiative: dict[str, Counter[str]] = defaultdict(Counter)
    old_roots = await trees.find_root_records(transaction, old_referrers, use_original=True)
    for record, root in zip(old_referrers, old_roots):
        initiative = transaction.records[root["id"]]
        if initiative and initiative.get(SHARE, "") == record.get(SHARE):
            deltas_by_initiative[root["id"]].subtract(_get_collaborator_ids(transaction, record))
    new_roots = await trees.find_root_records(transaction, new_referrers)
    for record, root in zip(new_referrers, new_roots):
        deltas_by_initiative[root["id"]].update(_get_collaborator_ids(transaction, record))
    return deltas_by_initiative


def _get_collaborator_ids(transaction: WriteTransaction, record: Document) -> list[str]:
    return indexes.get_collaborator_ids(transaction.model.get_type(record["id"]), record)


async def _find_unreferenced_reps(
    transaction: WriteTransaction, initiative: Document, deltas: Counter[str]
) -> set[str]:
    """Return the ids of the reps to whom `initiative` has no references after `deltas`."""
    decreased_rep_ids = [rep_id for rep_id, delta in deltas.items() if delta < 0]
    reference_ranges = [
        ranges.build_equality_range(keys.get_collaborators_key(initiative[SHARE]), rep_id)
        for rep_id in decreased_rep_ids
    ]
    stored_counts = await ranges.count_range_members(transaction.snapshot, reference_ranges)
    return {
        rep_id
        for rep_id, stored_count in zip(decreased_rep_ids, stored_counts)
        if stored_count + deltas[rep_id] <= 0
    }


async def _share_descendants(transaction: WriteTransaction, initiative: Document) -> None:
    """Copy the new share of `initiative` to its descendants."""
    share = initiative[SHARE]
    is_restore = bool(get_pending_events(transaction).restorations)
    is_import_or_restore = transaction.via is Via.IMPORT or is_restore
    descendant_ids = await trees.load_descendant_ids(
        transaction, transaction.model.initiative, initiative["id"], is_import_or_restore
    )
    await transaction.load(descendant_ids)
    for record_id in descendant_ids:
        record = (transaction.records[record_id] or {}) | {SHARE: share}
        record_type = transaction.model.get_type(record_id)
        if record_id in transaction.before:
            transaction.put(record_type, record_id, record)
        else:
            # Only the share changes, so its nested objects and its owner's sync set are skipped.
            transaction.commands.add("HSET", record_id, SHARE, share)
            transaction.new.entries += indexes.build_share_entries(record_type, record)
            sync_key = keys.get_sync_key(share, record_type)
            transaction.commands.record_change(sync_key, record_id, removed=False)
