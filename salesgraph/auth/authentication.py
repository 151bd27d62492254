"""Resolves a credential to its rep, and to that rep's read and write access."""

from functools import cached_property, partial

from msgspec import Struct
from msgspec.structs import replace

from salesgraph.errors import UnauthenticatedError
from salesgraph.storage.access import tokens
from salesgraph.storage.access.reps import load_all_rep_ids
from salesgraph.storage.cache.readers import IndexRead, get_reader
from salesgraph.storage.history import events
from salesgraph.storage.model import keys
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.emails import is_same_address
from salesgraph.storage.model.records import Rep, Role, Via
from salesgraph.storage.model.scalars import get_current_instant
from salesgraph.storage.sharing.shares import load_rep_shares
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.hierarchies import load_subtree_ids
from salesgraph.storage.transactions.read_transaction import ReadTransaction

INVALID_TOKEN_MESSAGE = (
    "The token is unknown, revoked or expired, or its rep is not active. Sign in again."
)
_SUSPENDED_TOKEN_MESSAGE = (
    "The token is suspended because its creator, {0}, is inactive or deleted."
    ' Ask an admin for a new token, or to call adoptTokens(creatorId: "{0}").'
)
_UNKNOWN_EMAIL_MESSAGE = (
    "The sign-on token is valid, but no active rep has its email. Ask an admin to add you."
)


class Credential(Struct, frozen=True, dict=True):
    """A salesgraph API token, or an email address that the OIDC issuer has verified."""

    org: str
    token: str = ""
    email: str = ""
    expires_at: int | None = None
    # The channel of its writes, if that is not implied by the kind of credential.
    via: Via | None = None

    @property
    def token_id(self) -> str | None:
        """The id of the API token, or None for an OIDC credential."""
        return tokens.parse_token_id(self.token) if self.token else None

    @cached_property
    def caller_cache_key(self) -> IndexRead:
        """The key under which `authenticate` caches the `Caller` of this credential."""
        return IndexRead("caller", (keys.ACCESS,), (self.token, self.email, self.expires_at or 0))

    def __repr__(self) -> str:
        return f"<Credential for {self.org}>"


class Caller(Struct, frozen=True):
    """The result of authentication."""

    access: Access
    expires_at: int | None
    read_only: bool
    # The cache key of this caller with their shares added. None for an admin, who needs no shares.
    shares_cache_key: IndexRead | None = None


async def authenticate(snapshot: ReadTransaction, credential: Credential) -> Caller:
    """Return the caller that `credential` identifies, or raise UnauthenticatedError.

    The result is cached until a commit changes who may authenticate or this caller's visibility.
    """
    cache_key = credential.caller_cache_key
    caller: Caller = snapshot.find_computed(cache_key) or await snapshot.get_or_compute(
        cache_key, partial(_load_caller, snapshot, credential), _estimate_size_bytes
    )
    if caller.expires_at is not None and caller.expires_at <= get_current_instant():
        raise UnauthenticatedError(INVALID_TOKEN_MESSAGE)
    if caller.shares_cache_key is None:
        return caller
    # Shares are cached separately: they change far more often than the reporting hierarchy, and
    # each change affects only a few callers.
    return snapshot.find_computed(caller.shares_cache_key) or await snapshot.get_or_compute(
        caller.shares_cache_key, partial(_add_shares, snapshot, caller), _estimate_size_bytes
    )


def get_access_keys(access: Access) -> tuple[str, str]:
    """Return keys of which at least one is written by any commit that changes `access`."""
    return keys.ACCESS, keys.get_visibility_key(str(access.rep_id))


def _estimate_size_bytes(caller: Caller) -> int:
    return 200 + 50 * len(caller.access.rep_ids) + 80 * len(caller.access.shares)


async def _load_caller(snapshot: ReadTransaction, credential: Credential) -> Caller:
    if credential.token:
        caller = await _load_caller_by_token(snapshot, credential.token)
    else:
        caller = await _load_caller_by_email(snapshot, credential)
    if caller.access.is_admin:
        return caller
    # All of a rep's credentials share the cache entry, unless these arguments differ.
    write_types = caller.access.write_types
    scope = "*" if write_types is None else tuple(sorted(write_types))
    cache_arguments = caller.expires_at or 0, caller.read_only, scope
    shares_cache_key = IndexRead("shares", get_access_keys(caller.access), cache_arguments)
    return replace(caller, shares_cache_key=shares_cache_key)


async def _add_shares(snapshot: ReadTransaction, caller: Caller) -> Caller:
    own_access = caller.access
    shares = {
        entry.share: entry.owner_id
        for entries in await load_rep_shares(snapshot, own_access.rep_ids)
        for entry in entries
        if not own_access.has_partition(entry.owner_id)
    }
    return replace(caller, access=own_access.replace_shares(shares))


async def _load_caller_by_token(snapshot: ReadTransaction, token_string: str) -> Caller:
    token = await tokens.find_token(snapshot, token_string)
    if token is None:
        raise UnauthenticatedError(INVALID_TOKEN_MESSAGE)
    rep = await _load_active_rep(snapshot, token.rep_id)
    if rep is None:
        raise UnauthenticatedError(INVALID_TOKEN_MESSAGE)
    (creator,) = await tokens.load_creators(snapshot, [token])
    if token.is_suspended(creator):
        # Adoption would not help an expired token.
        has_expired = token.expires_at is not None and token.expires_at <= get_current_instant()
        if has_expired:
            raise UnauthenticatedError(INVALID_TOKEN_MESSAGE)
        raise UnauthenticatedError(_SUSPENDED_TOKEN_MESSAGE.format(token.creator_id))
    access = await _load_access(snapshot, rep, token.write_types)
    return Caller(access, token.expires_at, token.read_only)


async def _load_caller_by_email(snapshot: ReadTransaction, credential: Credential) -> Caller:
    rep_type = snapshot.model.rep
    (rep_id,) = await loading.find_ids_by_unique_value(
        snapshot, rep_type, rep_type.fields["email"], [credential.email]
    )
    rep = await _load_active_rep(snapshot, rep_id)
    if rep is None or not is_same_address(rep.email, credential.email):
        raise UnauthenticatedError(_UNKNOWN_EMAIL_MESSAGE)
    access = await _load_access(snapshot, rep, write_types=None)
    return Caller(access, credential.expires_at, read_only=False)


async def _load_active_rep(snapshot: ReadTransaction, rep_id: str | None) -> Rep | None:
    reader = get_reader(snapshot.model.rep)
    reps: list[Rep | None] = await loading.load_optional(snapshot, reader, [rep_id])
    (rep,) = reps
    if rep is not None and rep.active:
        return rep
    return None


async def _load_access(
    snapshot: ReadTransaction, rep: Rep, write_types: frozenset[str] | None
) -> Access:
    if rep.role is Role.ADMIN:
        rep_ids = await load_all_rep_ids(snapshot)
        return Access(rep.id, rep_ids, is_admin=True, write_types=write_types)
    visible_rep_ids = [rep.id]
    if rep.role is Role.MANAGER:
        visible_rep_ids = await load_subtree_ids(snapshot, snapshot.model.rep, rep.id)
    joined_at = events.get_join_time(rep)
    return Access(rep.id, visible_rep_ids, joined_at=joined_at, write_types=write_types)
