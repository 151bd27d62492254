"""Role rules for a feed of reps: protect admins and promote managers."""

from collections.abc import Awaitable, Callable

from salesgraph.errors import quote_value
from salesgraph.ingest.mapping.fields import DELETED
from salesgraph.ingest.mapping.inputs import Change
from salesgraph.ingest.matching.self_references import get_record_id
from salesgraph.ingest.report import FeedReport
from salesgraph.storage.model.emails import is_same_address
from salesgraph.storage.model.records import MANAGER_ID, Document, Role
from salesgraph.storage.records import operations
from salesgraph.storage.transactions.write_transaction import WriteTransaction


def protect_admins(changes: list[Change], report: FeedReport) -> list[Change]:
    """Keep each active admin's role, and reject changes that revoke their access. Return the rest.

    The source CRM has no information about who administers this org.
    """
    accepted = []
    for change in changes:
        if change.stored.get("role") == Role.ADMIN and change.stored["active"]:
            admin_email = quote_value(change.stored["email"])
            if change.data.get("role", Role.ADMIN) != Role.ADMIN:
                change.data["role"] = Role.ADMIN.value
                change.warnings.append(
                    f"{admin_email} stays an ADMIN. `updateRep` can change that."
                )
            if _revokes_access(change):
                reason = (
                    f"{admin_email} is an admin. A feed cannot deactivate or delete an admin, or "
                    "change their email. Use `updateRep` or `deleteRep`."
                )
                report.reject_row(change.line, reason)
                continue
        accepted.append(change)
    return accepted


def _revokes_access(change: Change) -> bool:
    data = change.data
    if data.get(DELETED) or data.get("active") is False:
        return True
    return "email" in data and not is_same_address(data["email"], change.stored["email"])


async def promote_managers(
    transaction: WriteTransaction,
    changes: list[Change],
    report: FeedReport,
    has_edited_role: Callable[[Document], Awaitable[bool]],
) -> None:
    """Promote to MANAGER each REP whom `changes` reference as a manager without setting a role.

    A rep whom a person has demoted stays a REP.
    """
    changes_by_id = {get_record_id(change): change for change in changes}
    for change in changes:
        manager_id = change.data.get(MANAGER_ID)
        if not manager_id or manager_id == get_record_id(change):
            continue
        manager_change = changes_by_id.get(manager_id)
        if manager_change:
            stored_role = manager_change.stored.get("role", Role.REP)
            if (
                "role" not in manager_change.data
                and stored_role == Role.REP
                and not await has_edited_role(manager_change.stored)
            ):
                manager_change.data["role"] = Role.MANAGER.value
                manager_change.warnings.append(
                    "This rep is named as a manager, and so is made a MANAGER."
                )
            continue
        manager = await transaction.get(manager_id)
        if manager and manager["role"] == Role.REP and not await has_edited_role(manager):
            await operations.update_record(
                transaction, transaction.model.rep, manager_id, {"role": "MANAGER"}
            )
            name = quote_value(manager["name"])
            report.add_warning(
                change.line, f"{name} is named as a manager, and so is made a MANAGER."
            )
