"""Selects the commits that Redis must accept at `maxmemory`.

Deletes are how memory is freed, and a full database must not prevent the removal of access.
"""

from salesgraph.storage.access.tokens import DeletedTokens
from salesgraph.storage.history.recording import get_pending_events
from salesgraph.storage.model import records
from salesgraph.storage.model.records import COLLABORATORS, FEED_STATE, UPDATED_BY, Document, Role
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions.commands import RecordChange
from salesgraph.storage.transactions.write_transaction import WriteTransaction

ROLE_RANKS = {Role.REP: 0, Role.MANAGER: 1, Role.ADMIN: 2}
# The fields that an update sets besides those of its input.
_UPDATE_METADATA = frozenset(("version", "updatedAt", UPDATED_BY, FEED_STATE))


class _Exemption:
    """The transaction state that `allow_at_maxmemory` and `reject_at_maxmemory` set."""

    is_allowed = True


def allow_at_maxmemory(transaction: WriteTransaction) -> None:
    """Accept `transaction` at `maxmemory` regardless of its changes."""
    transaction.get_state(_Exemption)


def reject_at_maxmemory(transaction: WriteTransaction) -> None:
    """Reject `transaction` at `maxmemory`, because its commands add data without changes."""
    transaction.get_state(_Exemption).is_allowed = False


def is_allowed_at_maxmemory(transaction: WriteTransaction) -> bool:
    """Return whether every change in `transaction` is a deletion or only reduces access."""
    if _Exemption in transaction.states:
        return transaction.get_state(_Exemption).is_allowed
    # The entries that accompany a token deletion belong to its relinked children.
    if transaction.new.entries and DeletedTokens not in transaction.states:
        return False
    events = get_pending_events(transaction)
    for change in transaction.changes:
        before = change.before
        after = change.after
        if after is None:
            continue
        if before is None or after["seq"] != before["seq"]:
            return False
        # A delete may end a share or clear a weak reference, which creates no new version.
        if (events.deletions or events.erasures) and after["version"] == before["version"]:
            continue
        if not _only_reduces_access(change, before, after):
            return False
    return True


def _only_reduces_access(change: RecordChange, before: Document, after: Document) -> bool:
    has_reduction = False
    for field_name in change.changed_fields or ():
        if field_name in _UPDATE_METADATA or before.get(field_name) == after.get(field_name):
            continue
        if not _is_access_reduction(change.record_type, field_name, before, after):
            return False
        has_reduction = True
    return has_reduction


def _is_access_reduction(
    record_type: RecordType, field_name: str, before: Document, after: Document
) -> bool:
    """Return whether the change of `field_name` from `before` to `after` reduces access."""
    if field_name == COLLABORATORS:
        return set(after.get(field_name, ())) <= set(before.get(field_name, ()))
    if record_type is record_type.model.rep:
        match field_name:
            case "active":
                return not after["active"]
            case "role":
                return ROLE_RANKS[after["role"]] < ROLE_RANKS[before["role"]]
            case records.MANAGER_ID:
                return field_name not in after
    return field_name not in after and any(
        reference.refers.adds_collaborator or reference.kind is ReferenceKind.PUBLIC_OWNER
        for reference in record_type.references.values()
        if reference.field.name == field_name
    )
