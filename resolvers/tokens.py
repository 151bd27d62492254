"""Resolvers that list, create, adopt and revoke API tokens."""

from msgspec import Struct

from salesgraph.errors import BadInputError
from salesgraph.resolvers.history import get_type_keys
from salesgraph.resolvers.records import Column
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.access import tokens
from salesgraph.storage.model.scalars import format_instant, parse_instant_argument
from salesgraph.storage.model.traits import Instant
from salesgraph.storage.model.types import to_constant_case
from salesgraph.storage.transactions.write_transaction import WriteTransaction


class CreatedToken(Struct):
    """The value of the `createToken` payload. `token` is the secret."""

    token_id: str
    token: str


async def resolve_tokens(state: RequestState, _: Column, rep_id: str | None = None) -> Column:
    access = state.access
    rep_ids = [
        candidate_id
        for candidate_id in access.rep_ids
        if access.can_manage_tokens(candidate_id) and rep_id in (None, candidate_id)
    ]
    return [await tokens.load_rep_tokens(state.snapshot, rep_ids)]


async def resolve_created_by(state: RequestState, parents: list[tokens.Token]) -> Column:
    return await tokens.load_creators(state.snapshot, parents)


async def resolve_is_suspended(state: RequestState, parents: list[tokens.Token]) -> Column:
    creators = await tokens.load_creators(state.snapshot, parents)
    return [token.is_suspended(creator) for token, creator in zip(parents, creators)]


def resolve_write_types(state: RequestState, parents: list[tokens.Token]) -> Column:
    """Return each token's `RecordType` values. A type that the model no longer has is omitted."""
    return [
        None
        if (write_types := token.write_types) is None
        else [to_constant_case(key) for key in state.snapshot.model.types if key in write_types]
        for token in parents
    ]


async def resolve_create_token(
    state: RequestState,
    _: Column,
    rep_id: str,
    read_only: bool,
    name: str | None = None,
    expires_at: object = None,
    write_types: list[str] | None = None,
) -> Column:
    requested_expiry = parse_instant_argument(expires_at, "expiresAt")

    async def plan(transaction: WriteTransaction) -> tuple[str, str]:
        state.authorize_administration("manage tokens")
        expiry = _compute_expiry(state, requested_expiry)
        type_keys = get_type_keys(transaction.model, write_types)
        return await tokens.issue_token(
            transaction, rep_id, name, expiry, read_only, state.credential.token_id, type_keys
        )

    token_id, secret = await state.write(plan)
    return [CreatedToken(token_id, secret)]


def _compute_expiry(state: RequestState, requested_expiry: Instant | None) -> Instant | None:
    """Return the new token's expiry, which cannot be later than the calling token's.

    OIDC callers are exempt: their ID tokens are short-lived, and are how a device obtains a
    long-lived API token.
    """
    if not state.credential.token or state.expires_at is None:
        return requested_expiry
    max_expiry = Instant(state.expires_at)
    if requested_expiry is None:
        return max_expiry
    if requested_expiry > max_expiry:
        message = (
            f"`expiresAt` is {format_instant(requested_expiry)}, but a token cannot expire later "
            f"than the calling token, which expires at {format_instant(max_expiry)}."
        )
        raise BadInputError(message, field="expiresAt")
    return requested_expiry


async def resolve_revoke_token(
    state: RequestState, _: Column, token_id: str, keep_descendants: bool
) -> Column:
    calling_token_id = state.credential.token_id

    async def plan(transaction: WriteTransaction) -> None:
        state.authorize_administration("manage tokens")
        await tokens.revoke_token(transaction, token_id, calling_token_id, keep_descendants)

    await state.write(plan)
    return [True]


async def resolve_adopt_tokens(state: RequestState, _: Column, creator_id: str) -> Column:
    async def plan(transaction: WriteTransaction) -> int:
        state.authorize_administration("manage tokens")
        return await tokens.adopt_tokens(transaction, creator_id)

    return [await state.write(plan)]
