"""Resolvers that list and change webhooks.

They require an admin, because a webhook receives all events of the org.
"""

from typing import Any

from msgspec import Struct

from salesgraph.errors import BadInputError, ForbiddenError
from salesgraph.resolvers.history import get_type_keys
from salesgraph.resolvers.records import Column
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.history.field_paths import validate_field_paths
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.types import to_constant_case
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.webhooks import management, registry
from salesgraph.storage.webhooks.management import WebhookChanges
from salesgraph.storage.webhooks.registry import Webhook, WebhookPauseReason, WebhookState
from salesgraph.webhooks.urls import validate_url

MAX_FIELD_PATHS = 50
MAX_FIELD_PATH_LENGTH = 200


class WebhookInfo(Struct):
    """The value of the Webhook type: the configuration without the secret, and delivery status."""

    webhook_id: str
    url: str
    types: list[str] | None
    fields: list[str] | None
    owner_id: str | None
    state: WebhookState
    pause_reason: WebhookPauseReason | None
    last_error: str | None
    failing_event_id: str | None


async def resolve_webhooks(state: RequestState, _: Column) -> Column:
    state.mark_untracked("webhooks")
    _require_admin(state)
    if state.read_only:
        raise ForbiddenError(
            "A read-only token may not list webhooks, whose URLs can hold secrets."
        )
    webhooks = await registry.load_webhooks(state.snapshot)
    return [await _load_webhook_infos(state.snapshot, webhooks)]


async def resolve_create_webhook(
    state: RequestState,
    _: Column,
    url: str,
    types: list[str] | None = None,
    fields: list[str] | None = None,
) -> Column:
    async def plan(transaction: WriteTransaction) -> Webhook:
        _require_admin(state)
        validate_url(url, state.limits.webhook_networks)
        _validate_event_filter(types, fields)
        selected_type_keys = get_type_keys(transaction.model, types)
        validate_field_paths(transaction.model, selected_type_keys, fields)
        return await management.create_webhook(transaction, url, selected_type_keys, fields)

    return [await state.write(plan)]


async def resolve_update_webhook(
    state: RequestState, _: Column, webhook_id: str, input: dict[str, Any]
) -> Column:
    async def plan(transaction: WriteTransaction) -> Column:
        _require_admin(state)
        webhook = await management.require_webhook(transaction, webhook_id)
        changes = _parse_changes(state, transaction.model, webhook, input)
        updated = await management.update_webhook(transaction, webhook, changes)
        return await _load_webhook_infos(transaction.snapshot, [updated])

    return await state.write(plan)


async def resolve_rotate_webhook_secret(state: RequestState, _: Column, webhook_id: str) -> Column:
    async def plan(transaction: WriteTransaction) -> Webhook:
        _require_admin(state)
        webhook = await management.require_webhook(transaction, webhook_id)
        return management.rotate_secret(transaction, webhook)

    return [await state.write(plan)]


async def resolve_skip_webhook_event(
    state: RequestState, _: Column, webhook_id: str, event_id: str
) -> Column:
    async def plan(transaction: WriteTransaction) -> Column:
        _require_admin(state)
        webhook = await management.require_webhook(transaction, webhook_id)
        updated = await management.skip_event(transaction, webhook, event_id)
        return await _load_webhook_infos(transaction.snapshot, [updated])

    return await state.write(plan)


async def resolve_delete_webhook(state: RequestState, _: Column, webhook_id: str) -> Column:
    async def plan(transaction: WriteTransaction) -> None:
        _require_admin(state)
        webhook = await management.require_webhook(transaction, webhook_id)
        management.delete_webhook(transaction, webhook)

    await state.write(plan)
    return [True]


async def _load_webhook_infos(
    snapshot: ReadTransaction, webhooks: list[Webhook]
) -> list[WebhookInfo]:
    progress_entries = await registry.load_delivery_progress(snapshot.org_cache, webhooks)
    webhook_infos = []
    for webhook, progress in zip(webhooks, progress_entries):
        pause_reason = None
        if progress.state is not WebhookState.EXPIRED:
            pause_reason = await registry.load_pause_reason(snapshot, webhook)
        webhook_infos.append(
            WebhookInfo(
                webhook_id=webhook.webhook_id,
                url=webhook.url,
                types=webhook.types and [to_constant_case(key) for key in webhook.types],
                fields=webhook.fields,
                owner_id=webhook.owner.id if webhook.owner else None,
                state=WebhookState.PAUSED if pause_reason else progress.state,
                pause_reason=pause_reason,
                last_error=progress.last_error,
                failing_event_id=progress.failing_event_id,
            )
        )
    return webhook_infos


def _parse_changes(
    state: RequestState, model: Model, webhook: Webhook, input: dict[str, Any]
) -> WebhookChanges:
    """Validate only the settings that `input` affects, so that any webhook can be paused."""
    for name in "url", "isPaused":
        if name in input and input[name] is None:
            raise BadInputError(f"`{name}` cannot be null. Omit it to keep its value.", field=name)
    changes = WebhookChanges()
    if "isPaused" in input:
        changes["is_paused"] = input["isPaused"]
    if "url" in input:
        validate_url(input["url"], state.limits.webhook_networks)
        changes["url"] = input["url"]
    if "types" in input or "fields" in input:
        _validate_event_filter(input.get("types"), input.get("fields"))
        type_keys = get_type_keys(model, input["types"]) if "types" in input else webhook.types
        changes["types"] = type_keys
        changes["fields"] = input.get("fields", webhook.fields)
        validate_field_paths(model, type_keys, changes["fields"])
    return changes


def _require_admin(state: RequestState) -> None:
    if not state.access.is_admin:
        raise ForbiddenError("Only an admin may see or change webhooks.")
    state.authorize_administration("see or change webhooks")


def _validate_event_filter(types: list[str] | None, fields: list[str] | None) -> None:
    for name, values in ("types", types), ("fields", fields):
        if values == []:
            message = f"`{name}` must not be empty. Use null to receive all events."
            raise BadInputError(message, field=name)
    if fields is None:
        return
    has_valid_lengths = all(0 < len(path) <= MAX_FIELD_PATH_LENGTH for path in fields)
    if len(fields) > MAX_FIELD_PATHS or not has_valid_lengths:
        message = (
            f"`fields` accepts at most {MAX_FIELD_PATHS} paths, each of 1 to "
            f"{MAX_FIELD_PATH_LENGTH} characters."
        )
        raise BadInputError(message, field="fields")
