"""Records which reps gain or lose access to each partition.

Sync cursors and the invalidation of cached authentication results depend on these changes.
"""

from collections.abc import Awaitable, Iterable, Sequence
from typing import NamedTuple

from salesgraph.storage.access.reps import load_all_rep_ids
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import (
    COLLABORATORS,
    MANAGER_ID,
    ORG,
    PARTITION,
    SHARE,
    Document,
    Role,
)
from salesgraph.storage.sharing.shares import load_rep_shares
from salesgraph.storage.transactions.commands import RecordChange
from salesgraph.storage.transactions.hierarchies import iter_path_to_root
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# Longer than the lifetime of a sync cursor.
ENTRY_TIMES_TTL_MILLISECONDS = 40 * 86_400 * 1000


class ShareParticipants(NamedTuple):
    """The owner and the collaborators of one shared initiative."""

    owner_id: str
    collaborator_ids: list[str]


class ReportingHierarchy:
    """Some or all of an org's reps and shares, either before or after a commit."""

    def __init__(self) -> None:
        # Every added rep has a key. The value is None for a rep without a manager.
        self.manager_ids: dict[str, str | None] = {}
        self.admin_ids: set[str] = set()
        self.shares: dict[str, ShareParticipants] = {}

    def add_rep(self, rep: Document | None) -> None:
        if rep:
            self.manager_ids[rep["id"]] = rep.get(MANAGER_ID)
            if rep["role"] == Role.ADMIN:
                self.admin_ids.add(rep["id"])

    def add_share(self, initiative: Document | None) -> None:
        if initiative and COLLABORATORS in initiative:
            participants = ShareParticipants(initiative[PARTITION], list(initiative[COLLABORATORS]))
            self.shares[initiative[SHARE]] = participants

    def get_rep_viewers(self, rep_id: str) -> set[str]:
        """Return the ids of the reps who can read the partition of `rep_id`."""
        if rep_id not in self.manager_ids:
            return set()
        return {*self.admin_ids, *iter_path_to_root(self.manager_ids, rep_id)}

    def get_share_viewers(self, share: str) -> set[str]:
        """Return the ids of the reps who need `share` because they cannot read its owner's data."""
        if share not in self.shares:
            return set()
        owner_id, collaborator_ids = self.shares[share]
        viewers = {
            viewer_id
            for collaborator_id in collaborator_ids
            for viewer_id in iter_path_to_root(self.manager_ids, collaborator_id)
        }
        return viewers - self.get_rep_viewers(owner_id)


def record_visibility_changes(transaction: WriteTransaction) -> Awaitable[None] | None:
    """Update the visibility sets if access or a shared initiative changed. A pre-commit step."""
    if keys.ACCESS in transaction.commands.written_keys:
        return _update_visibility_sets(transaction, transaction.changes)
    initiative_type = transaction.model.initiative
    for change in transaction.changes:
        if change.record_type is not initiative_type:
            continue
        if COLLABORATORS in (change.before or ()) or COLLABORATORS in (change.after or ()):
            return _update_visibility_sets(transaction, transaction.changes)
    return None


async def _update_visibility_sets(
    transaction: WriteTransaction, changes: Sequence[RecordChange]
) -> None:
    """Compare the viewers of each affected partition before and after `changes`.

    A new rep has no records and no device yet, so creating one is not a visibility change.
    """
    before = ReportingHierarchy()
    after = ReportingHierarchy()
    stored_rep_ids: list[str] = []
    if any(_changes_hierarchy(transaction, change) for change in changes):
        stored_rep_ids = await load_all_rep_ids(transaction.snapshot)
        before.shares = await _load_shares(transaction, stored_rep_ids)
        after.shares = dict(before.shares)
    for change in changes:
        if change.record_type is transaction.model.initiative and _changes_sharing(change):
            before.add_share(change.before)
            after.shares.pop((change.before or {}).get(SHARE, ""), None)
            after.add_share(change.after)
    all_participants = [*before.shares.values(), *after.shares.values()]
    participant_ids = [
        participant_id
        for owner_id, rep_ids in all_participants
        for participant_id in (owner_id, *rep_ids)
    ]
    await _add_reps(transaction, before, after, [*stored_rep_ids, *participant_ids])

    retained_rep_ids = before.manager_ids.keys() & after.manager_ids.keys()
    for rep_id in stored_rep_ids:
        _record_viewer_changes(
            transaction,
            rep_id,
            before.get_rep_viewers(rep_id),
            after.get_rep_viewers(rep_id),
            retained_rep_ids,
        )
    for share in before.shares | after.shares:
        old_viewers = before.get_share_viewers(share)
        new_viewers = after.get_share_viewers(share)
        _record_viewer_changes(transaction, share, old_viewers, new_viewers, retained_rep_ids)
        retained_viewers = old_viewers & new_viewers
        if retained_viewers and before.shares[share].owner_id != after.shares[share].owner_id:
            # Sync is unaffected, but these reps' cached authentication contains the share's owner.
            transaction.commands.written_keys |= dict.fromkeys(
                keys.get_visibility_key(viewer_id) for viewer_id in retained_viewers
            )


def _changes_hierarchy(transaction: WriteTransaction, change: RecordChange) -> bool:
    is_existing_rep = change.record_type is transaction.model.rep and change.before is not None
    return is_existing_rep and (change.changes_field(MANAGER_ID) or change.changes_field("role"))


def _changes_sharing(change: RecordChange) -> bool:
    return any(change.changes_field(name) for name in (SHARE, PARTITION, COLLABORATORS))


async def _load_shares(
    transaction: WriteTransaction, rep_ids: list[str]
) -> dict[str, ShareParticipants]:
    shares: dict[str, ShareParticipants] = {}
    rep_shares = await load_rep_shares(transaction.snapshot, rep_ids)
    for rep_id, shared_initiatives in zip(rep_ids, rep_shares):
        for share, owner_id, _ in shared_initiatives:
            participants = shares.setdefault(share, ShareParticipants(owner_id, []))
            participants.collaborator_ids.append(rep_id)
    return shares


async def _add_reps(
    transaction: WriteTransaction,
    before: ReportingHierarchy,
    after: ReportingHierarchy,
    rep_ids: Iterable[str],
) -> None:
    """Add `rep_ids` and all their old and new managers, transitively, to `before` and `after`."""
    visited_ids: set[str] = set()
    level = set(rep_ids)
    while level:
        await transaction.load(level)
        visited_ids |= level
        manager_ids = set()
        for rep_id in level:
            new_rep = transaction.records[rep_id]
            old_rep = transaction.before.get(rep_id, new_rep)
            before.add_rep(old_rep)
            after.add_rep(new_rep)
            manager_ids |= {
                rep[MANAGER_ID] for rep in (old_rep, new_rep) if rep and MANAGER_ID in rep
            }
        level = manager_ids - visited_ids


def _record_viewer_changes(
    transaction: WriteTransaction,
    partition: str,
    old_viewers: set[str],
    new_viewers: set[str],
    retained_rep_ids: set[str],
) -> None:
    """Add `partition` to the visibility set of each rep who gained or lost access to it."""
    commands = transaction.commands
    for viewer_id in (old_viewers ^ new_viewers) & retained_rep_ids:
        commands.record_change(
            keys.get_visibility_key(viewer_id), partition, removed=viewer_id in old_viewers
        )
    if old_viewers - new_viewers:
        # While this key exists, `commit.lua` stores in it when each record first enters the
        # partition. The member `ORG`, which never enters one, stores when the tracking started.
        key = keys.get_entry_times_key(partition)
        commands.add("ZADD", key, "NX", str(transaction.last_seq), ORG)
        commands.add("PEXPIRE", key, str(ENTRY_TIMES_TTL_MILLISECONDS))
        commands.revoked_partitions[partition] = True
