"""Validation rules and derived fields that are specific to one record type."""

from collections.abc import Awaitable, Callable
from zoneinfo import ZoneInfo

from salesgraph.errors import BadInputError, HasDependentsError
from salesgraph.storage.access import tokens
from salesgraph.storage.access.reps import load_all_rep_ids
from salesgraph.storage.history import stage_times
from salesgraph.storage.model.rate_validation import complete_rate_patch
from salesgraph.storage.model.records import (
    EXCHANGE_RATE_HISTORY,
    EXCHANGE_RATES,
    MANAGER_ID,
    STAGE_ENTERED_AT,
    STEP_ID,
    Document,
    Role,
    Stage,
)
from salesgraph.storage.model.scalars import EPOCH, MICROSECOND
from salesgraph.storage.records.definition_rules import check_definition
from salesgraph.storage.records.quota_rules import check_quota
from salesgraph.storage.transactions.hierarchies import get_hierarchy
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# Runs after a change is added to the transaction. It receives the old and the new record.
type Rule = Callable[[WriteTransaction, Document | None, Document | None], Awaitable[None]]
# Adds derived fields to a patch. It receives the old record, empty for a create, and the patch.
type PatchRule = Callable[[WriteTransaction, Document, Document], Awaitable[None]]

_CLOSED_STAGES = (Stage.WON, Stage.LOST)


async def _check_rep(
    transaction: WriteTransaction, old_rep: Document | None, rep: Document | None
) -> None:
    """Validate a change of a rep's manager, role or status. Revoke a deleted rep's tokens."""
    if rep and rep.get(MANAGER_ID) != (old_rep or {}).get(MANAGER_ID):
        await check_manager_role(transaction, rep)
    if old_rep is None:
        return
    is_demoted = rep and rep["role"] == Role.REP and old_rep["role"] != Role.REP
    hierarchy = get_hierarchy(transaction.model.rep)
    if is_demoted and await transaction.load_referrer_ids(hierarchy, [old_rep["id"]]):
        raise HasDependentsError(
            f"{old_rep['id']} has reports. Change their managerId first.", field="role"
        )
    is_admin_removed = _is_active_admin(old_rep) and not _is_active_admin(rep)
    if is_admin_removed and not await _has_active_admin(transaction):
        message = f"{old_rep['id']} is the org's only active admin. Add another admin first."
        raise BadInputError(message)
    if rep is None:
        await tokens.revoke_rep_tokens(transaction, old_rep["id"])


async def _has_active_admin(transaction: WriteTransaction) -> bool:
    await transaction.load(await load_all_rep_ids(transaction.snapshot))
    reps = [
        transaction.records[record_id]
        for record_id in transaction.records
        if record_id.startswith("rep:")
    ]
    return any(_is_active_admin(rep) for rep in reps)


def _is_active_admin(rep: Document | None) -> bool:
    return rep is not None and rep["role"] == Role.ADMIN and rep["active"]


async def check_manager_role(transaction: WriteTransaction, rep: Document) -> None:
    """Raise `BadInputError` if the manager of `rep` has the role REP."""
    if MANAGER_ID not in rep:
        return
    manager = await transaction.get(rep[MANAGER_ID])
    if manager and manager["role"] == Role.REP:
        message = f"A manager must be a MANAGER or ADMIN, and {manager['id']} is a REP."
        raise BadInputError(message, field=MANAGER_ID)


async def _update_stage_time(
    transaction: WriteTransaction, old_initiative: Document | None, initiative: Document | None
) -> None:
    """Set `stageEnteredAt`. An imported or restored initiative keeps its value, even if unset."""
    if initiative is None:
        return
    if old_initiative and old_initiative["stage"] != initiative["stage"]:
        initiative[STAGE_ENTERED_AT] = initiative["updatedAt"]
        original = transaction.before.get(initiative["id"])
        if (
            original
            and original["seq"] == old_initiative["seq"]
            and original["stage"] == initiative["stage"]
        ):
            # A batch changed the stage and then reverted it, which history does not record.
            del initiative[STAGE_ENTERED_AT]
            if STAGE_ENTERED_AT in original:
                initiative[STAGE_ENTERED_AT] = original[STAGE_ENTERED_AT]
    elif initiative["version"] == 1:
        initiative.setdefault(STAGE_ENTERED_AT, initiative["createdAt"])
    if stage_times.is_created_by_feed(initiative):
        await _update_derived_stage_time(transaction, old_initiative, initiative)


async def _update_derived_stage_time(
    transaction: WriteTransaction, old_initiative: Document | None, initiative: Document
) -> None:
    """Replace the default `stageEnteredAt`, and keep a derived one equal to `closeDate`."""
    if stage_times.has_default_stage_time(initiative):
        stage_times.set_derived_stage_time(initiative, (await transaction.load_org())["timeZone"])
    elif old_initiative and old_initiative.get("closeDate") != initiative.get("closeDate"):
        time_zone = (await transaction.load_org())["timeZone"]
        old_derived_time = stage_times.derive_stage_time(old_initiative, time_zone)
        if initiative.get(STAGE_ENTERED_AT) == old_derived_time:
            stage_times.set_derived_stage_time(initiative, time_zone)


async def _set_close_date(
    transaction: WriteTransaction, old_initiative: Document, patch: Document
) -> None:
    """Default `closeDate` to today. A change between WON and LOST keeps the stored date."""
    stage = patch.get("stage")
    if stage not in _CLOSED_STAGES or stage == old_initiative["stage"] or "closeDate" in patch:
        return
    if old_initiative["stage"] not in _CLOSED_STAGES or "closeDate" not in old_initiative:
        time_zone = ZoneInfo((await transaction.load_org())["timeZone"])
        patch["closeDate"] = (EPOCH + transaction.now * MICROSECOND).astimezone(time_zone).date()


async def _complete_initiative_patch(
    transaction: WriteTransaction, old_initiative: Document, patch: Document
) -> None:
    await _sync_stage_with_step(transaction, old_initiative, patch)
    was_closed = old_initiative.get("stage") in _CLOSED_STAGES
    is_reopened = was_closed and patch.get("stage") not in (None, *_CLOSED_STAGES)
    if is_reopened:
        # These values describe the outcome, so they are invalid for an open initiative.
        patch.setdefault("closeDate", None)
        if old_initiative.get("probability") in (0, 100):
            patch.setdefault("probability", None)


async def _sync_stage_with_step(
    transaction: WriteTransaction, old_initiative: Document, patch: Document
) -> None:
    """Adjust `patch` so that the initiative's stage equals the stage of its pipeline step."""
    stage = patch.get("stage")
    if STEP_ID not in patch:
        if STEP_ID in old_initiative and stage not in (None, old_initiative["stage"]):
            patch[STEP_ID] = None
        return
    model = transaction.model
    if model.find_type(patch[STEP_ID]) is not model.types_by_name["PipelineStep"]:
        return
    step = await transaction.get(patch[STEP_ID])
    if step is None:
        return
    if stage not in (None, step["stage"]):
        message = f"{step['id']} is a step of {step['stage']}, not of {stage}. Omit `stage`."
        raise BadInputError(message, field=STEP_ID)
    patch.setdefault("stage", step["stage"])
    if not old_initiative:
        patch["stage"] = step["stage"]


async def _check_step(
    transaction: WriteTransaction, old_step: Document | None, step: Document | None
) -> None:
    """Reject a change of stage for a pipeline step that has initiatives."""
    if old_step and step and old_step["stage"] != step["stage"]:
        reference = transaction.model.types_by_name["Initiative"].references["step"]
        if await transaction.load_referrer_ids(reference, [step["id"]]):
            message = f"{step['id']} has initiatives. Change their {STEP_ID} first."
            raise HasDependentsError(message, field="stage")


async def _complete_org_patch(
    transaction: WriteTransaction, old_org: Document, patch: Document
) -> None:
    """Derive the rate history from new exchange rates, or today's rates from a new history."""
    if EXCHANGE_RATES in patch or EXCHANGE_RATE_HISTORY in patch:
        time_zone = ZoneInfo(patch.get("timeZone") or old_org["timeZone"])
        # Reads use the same clock, so a changed rate applies to the very next one.
        now_us = await transaction.snapshot.org_cache.clock.load_time()
        today = (EPOCH + now_us * MICROSECOND).astimezone(time_zone).date()
        complete_rate_patch(old_org, patch, today)


# Each table is keyed by the name of the record type.
RECORD_RULES: dict[str, Rule] = {
    "Rep": _check_rep,
    "PipelineStep": _check_step,
    "Initiative": _update_stage_time,
    "SalesQuota": check_quota,
    "FieldDefinition": check_definition,
}
# These apply to every create and update.
COMPLETION_RULES: dict[str, PatchRule] = {
    "Org": _complete_org_patch,
    "Initiative": _complete_initiative_patch,
}
# These apply to a client's update, but not to data from an external system, such as an upsert.
PATCH_RULES: dict[str, PatchRule] = {"Initiative": _set_close_date}
