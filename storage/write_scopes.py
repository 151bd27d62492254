"""Enforces a scoped token's `writeTypes` on all the changes of a transaction."""

import sys
from collections.abc import Awaitable

from salesgraph.errors import ForbiddenError
from salesgraph.limits import RequestUsage
from salesgraph.storage.access.permissions import check_type_in_scope
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.history.recording import get_pending_events
from salesgraph.storage.model.documents import are_values_equal
from salesgraph.storage.model.records import UNLINKED, Role
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.records.pending_links import load_links
from salesgraph.storage.records.weak_references import DeferredUnlinks
from salesgraph.storage.transactions.commands import RecordChange
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash.relinking import DeferredRelinks


def enforce_scope(transaction: WriteTransaction) -> Awaitable[None] | None:
    """Raise `ForbiddenError` if this commit or a follow-up exceeds the scope. A pre-commit step."""
    if transaction.access.write_types is None:
        return None
    return _check_changes(transaction)


async def _check_changes(transaction: WriteTransaction) -> None:
    access = transaction.access
    for change in transaction.changes:
        if not access.is_in_scope(change.record_type) and _is_visible_change(change):
            check_type_in_scope(access, change.record_type)
        if change.record_type is transaction.model.rep and _grants_admin_access(change):
            raise ForbiddenError(
                "A token with writeTypes may not create, restore, promote or reactivate an admin, "
                "or change an admin's email."
            )
    for record_type in await _load_deferred_types(transaction):
        check_type_in_scope(access, record_type)


def _is_visible_change(change: RecordChange) -> bool:
    """Return False if only hidden fields differ, such as the partition or the share."""
    before, after = change.before, change.after
    if before is None or after is None:
        return True
    return not all(
        are_values_equal(before.get(field.name), after.get(field.name))
        for field in change.record_type.public_fields
    )


def _grants_admin_access(change: RecordChange) -> bool:
    """Return whether a rep's change lets another identity authenticate as an unscoped admin."""
    before, after = change.before, change.after
    if after is None or after["role"] != Role.ADMIN:
        return False
    if before is None or any(map(change.changes_field, ("seq", "role", "email"))):
        return True
    return bool(after["active"] and not before["active"])


async def _load_deferred_types(transaction: WriteTransaction) -> list[RecordType]:
    """Return the types that the link jobs of `transaction` would change in other commits."""
    record_types = []
    if unlinks := transaction.states.get(DeferredUnlinks):
        record_types += [reference.source for reference, _ in unlinks.targets_by_reference]
    if relinks := transaction.states.get(DeferredRelinks):
        # Like the job itself, this read is exempt from the request's limits.
        snapshot = ReadTransaction(transaction.snapshot.org_cache, RequestUsage(None))
        links, _ = await load_links(snapshot, relinks.targets, sys.maxsize)
        referrers = [link.referrer for link in links]
        # Release 0.2.0 stored a contact's links inline, so they are not pending links yet.
        referrers += [
            RecordKey.parse_member(member)
            for records in get_pending_events(transaction).restorations
            for record in records
            for member in record.get(UNLINKED, ())
        ]
        record_types += dict.fromkeys(transaction.model.get_type(key.id) for key in referrers)
    return record_types
