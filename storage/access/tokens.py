"""Bearer tokens of the form `sg_<org>_<id>_<secret>`. Redis stores only their digests.

Tokens form a forest by `parent_token_id`, which revocation follows. Suspension depends only on
`creator_id` and `creator_seq`.
"""

import hmac
import re
import secrets
from collections.abc import Collection, Sequence
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from salesgraph.errors import (
    BadInputError,
    ForbiddenError,
    NotFoundError,
    prefix_error_path,
    quote_value,
)
from salesgraph.limits import check_text_size
from salesgraph.storage.access.authentication_cache import invalidate_authentication
from salesgraph.storage.cache import readers
from salesgraph.storage.model import indexes, keys
from salesgraph.storage.model.documents import to_shallow_document
from salesgraph.storage.model.records import Rep, Stored
from salesgraph.storage.model.scalars import format_instant
from salesgraph.storage.model.traits import Instant
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import StoredData, WriteTransaction

_TOKEN_PATTERN = re.compile(r"sg_([a-z0-9][a-z0-9-]{0,62})_([0-9a-f]{16})_[0-9a-f]{48}")
_TOKEN_ID_PATTERN = re.compile(r"token:[0-9a-f]{16}")


class Token(Stored, frozen=True):
    """The stored metadata of a bearer token."""

    token_id: str = msgspec.field(name="tokenId")
    rep_id: str = msgspec.field(name="repId")
    digest: str = msgspec.field(name="digest")
    seq: int = msgspec.field(name="seq")
    created_at: Instant = msgspec.field(name="createdAt")
    name: str | None = msgspec.field(default=None, name="name")
    expires_at: Instant | None = msgspec.field(default=None, name="expiresAt")
    # Also set for a scoped token, so that a release that ignores `scope` rejects all its writes.
    is_restricted: bool = msgspec.field(default=False, name="readOnly")
    # The token whose revocation also revokes this one: initially, the one that created it.
    parent_token_id: str | None = msgspec.field(default=None, name="parentTokenId")
    # The rep who created or adopted it. `creator_seq` distinguishes reps that have had that id.
    creator_id: str | None = msgspec.field(default=None, name="creatorId")
    creator_seq: int | None = msgspec.field(default=None, name="creatorSeq")
    # The space-separated keys of the types that a scoped token may write.
    scope: str | None = msgspec.field(default=None, name="writeTypes")

    @property
    def read_only(self) -> bool:
        return self.is_restricted and not self.scope

    @property
    def write_types(self) -> frozenset[str] | None:
        """The keys of the types that the token may write, or None if it is not scoped."""
        return None if self.scope is None else frozenset(self.scope.split())

    def is_suspended(self, creator: Rep | None) -> bool:
        """Return whether `creator`, as returned by `load_creators`, is deleted or inactive."""
        return self.creator_id is not None and (creator is None or not creator.active)


class DeletedTokens:
    """The transaction state for `relink_orphans`."""

    def __init__(self) -> None:
        self.by_id: dict[str, Token] = {}


_TOKEN_READER = readers.Reader("hash", Token | None)


def parse_org_slug(bearer_token: str) -> str | None:
    """Return the org slug in `bearer_token`, or None if it is not a salesgraph token."""
    match = _TOKEN_PATTERN.fullmatch(bearer_token)
    return match and match[1]


def _compute_digest(bearer_token: str) -> str:
    # The secret is 192 random bits, so a slow hash would add nothing.
    return sha256(bearer_token.encode()).hexdigest()


async def load_token(snapshot: ReadTransaction, token_id: str) -> Token | None:
    if not _TOKEN_ID_PATTERN.fullmatch(token_id):
        return None
    token: Token | None = (await snapshot.load(_TOKEN_READER, [token_id]))[0]
    return token


def parse_token_id(bearer_token: str) -> str:
    """Return the id in `bearer_token`, which `parse_org_slug` must have accepted."""
    return "token:" + bearer_token.split("_")[2]


async def find_token(snapshot: ReadTransaction, bearer_token: str) -> Token | None:
    """Return the stored token whose id and digest match `bearer_token`, or None."""
    token = await load_token(snapshot, parse_token_id(bearer_token))
    if token and hmac.compare_digest(token.digest, _compute_digest(bearer_token)):
        return token
    return None


async def load_rep_tokens(snapshot: ReadTransaction, rep_ids: list[str]) -> list[Token]:
    """Return the tokens of `rep_ids` in creation order."""
    tokens = await _load_tokens(
        snapshot, [keys.get_list_key(rep_id, keys.TOKENS) for rep_id in rep_ids]
    )
    snapshot.usage.count_records(len(tokens))
    return sorted(tokens, key=lambda token: token.seq)


async def _load_tokens(snapshot: ReadTransaction, index_keys: list[str]) -> list[Token]:
    id_lists = await loading.load_list_ids(snapshot, index_keys)
    tokens = await snapshot.load(_TOKEN_READER, [token_id for ids in id_lists for token_id in ids])
    return [token for token in tokens if token]


async def _load_children(snapshot: ReadTransaction, parents: Sequence[Token]) -> list[Token]:
    index_keys = [keys.get_list_key(parent.token_id, keys.CHILD_TOKENS) for parent in parents]
    return await _load_tokens(snapshot, index_keys)


async def load_creators(snapshot: ReadTransaction, tokens: Sequence[Token]) -> list[Rep | None]:
    """Return each token's creator, or None if it has none or the creator is deleted."""
    creator_ids = [token.creator_id for token in tokens]
    reps = await loading.load_optional(
        snapshot, readers.get_reader(snapshot.model.rep), creator_ids
    )
    return [
        rep if rep and rep.seq == token.creator_seq else None for rep, token in zip(reps, tokens)
    ]


async def issue_token(
    transaction: WriteTransaction,
    rep_id: str,
    name: str | None = None,
    expires_at: Instant | None = None,
    read_only: bool = False,
    parent_token_id: str | None = None,
    write_types: Collection[str] | None = None,
) -> tuple[str, str]:
    """Create a token. Return its id and the bearer token, which cannot be retrieved later.

    `write_types` contains type keys. If it is None, the token is not scoped.
    """
    if read_only and write_types:
        message = "A read-only token cannot have write types. Set only one of the two options."
        raise BadInputError(message, field="writeTypes")
    rep = None
    if transaction.model.find_type(rep_id) is transaction.model.rep:
        rep = await transaction.get(rep_id)
    if rep is None:
        raise NotFoundError(f"There is no rep with the id {quote_value(rep_id)}.", field="repId")
    if not transaction.access.can_manage_tokens(rep_id):
        raise ForbiddenError("Only an admin may create a token for another rep.")
    if not rep["active"]:
        raise BadInputError(f"{rep_id} is not active, so it cannot authenticate.", field="repId")
    if expires_at is not None and expires_at <= transaction.now:
        message = f"Expected a time in the future, got {format_instant(expires_at)}."
        raise BadInputError(message, field="expiresAt")
    with prefix_error_path("name"):
        check_text_size(name or "", transaction.limits)
    await transaction.synchronize_seq()
    id_suffix = secrets.token_hex(8)
    bearer_token = f"sg_{transaction.snapshot.org_cache.slug}_{id_suffix}_{secrets.token_hex(24)}"
    token = Token(
        f"token:{id_suffix}",
        rep_id,
        _compute_digest(bearer_token),
        transaction.allocate_seq(),
        transaction.now,
        name,
        expires_at,
        read_only or write_types is not None,
        parent_token_id,
        scope=None if write_types is None else " ".join(sorted(write_types)),
    )
    if transaction.access.rep_id:
        token = await _assign_to_caller(transaction, token)
    add_token_contents(transaction.new, token)
    return token.token_id, bearer_token


async def _assign_to_caller(transaction: WriteTransaction, token: Token) -> Token:
    """Return a copy of `token` whose creator is the caller."""
    caller = await transaction.get(str(transaction.access.rep_id)) or {}
    return replace(token, creator_id=caller["id"], creator_seq=caller["seq"])


async def adopt_tokens(transaction: WriteTransaction, creator_id: str) -> int:
    """Make the caller the creator of the tokens that `creator_id` created. Return their count."""
    if not transaction.access.is_admin:
        raise ForbiddenError("Only an admin may adopt tokens.")
    if transaction.model.find_type(creator_id) is not transaction.model.rep:
        message = "creatorId must be a rep id, as in `Token.creatorId`."
        raise BadInputError(message, field="creatorId")
    adopted_count = 0
    index_key = keys.get_list_key(creator_id, keys.CREATED_TOKENS)
    for token in await _load_tokens(transaction.snapshot, [index_key]):
        adopted = await _assign_to_caller(transaction, token)
        if adopted != token:
            _update_token(transaction, token, adopted)
            adopted_count += 1
    # Suspended tokens are never in the authentication cache, so there is nothing to invalidate.
    return adopted_count


async def revoke_token(
    transaction: WriteTransaction,
    token_id: str,
    calling_token_id: str | None,
    keep_descendants: bool,
) -> None:
    """Revoke `token_id`. `calling_token_id` is None for a caller who authenticated with OIDC."""
    token = await load_token(transaction.snapshot, token_id)
    if token is None or not transaction.access.can_manage_tokens(token.rep_id):
        # The message omits `token_id`, which may be a complete bearer token passed by mistake.
        raise NotFoundError("There is no token with that id. `tokens` lists them.", field="tokenId")
    descendants = await _load_descendants(transaction.snapshot, token)
    if keep_descendants:
        _reassign_children(transaction, token, descendants, calling_token_id)
    else:
        for descendant in descendants.values():
            if descendant.token_id != calling_token_id:
                delete_token(transaction, descendant)
    delete_token(transaction, token)


async def _load_descendants(snapshot: ReadTransaction, root: Token) -> dict[str, Token]:
    """Return the descendants of `root` by id, expired and suspended ones included."""
    visited = {root.token_id: root}
    level = [root]
    while level:
        # A stale snapshot can contain a cycle.
        children = await _load_children(snapshot, level)
        level = [child for child in children if child.token_id not in visited]
        visited |= {child.token_id: child for child in level}
    del visited[root.token_id]
    return visited


def _reassign_children(
    transaction: WriteTransaction,
    token: Token,
    descendants: dict[str, Token],
    calling_token_id: str | None,
) -> None:
    """Make the calling token the parent of the children of `token`.

    `relink_orphans` handles a child that is the calling token or its ancestor, and every child if
    there is no calling token. So no cycle forms, and no token loses an ancestor by its own call.
    """
    if token.token_id == calling_token_id:
        raise BadInputError(
            "keepDescendants reassigns the descendants to the calling token, so tokenId must be"
            " another token. Send this request with the replacement token.",
            field="keepDescendants",
        )
    access = transaction.access
    if not all(access.can_manage_tokens(child.rep_id) for child in descendants.values()):
        raise ForbiddenError(
            f"{token.token_id} has descendants that belong to other reps."
            " Only an admin may revoke it with keepDescendants."
        )
    if calling_token_id is None:
        return
    caller_lineage = set()
    ancestor_id: str | None = calling_token_id
    while ancestor_id in descendants and ancestor_id not in caller_lineage:
        caller_lineage.add(ancestor_id)
        ancestor_id = descendants[ancestor_id].parent_token_id
    for child in descendants.values():
        if child.parent_token_id == token.token_id and child.token_id not in caller_lineage:
            _update_token(transaction, child, replace(child, parent_token_id=calling_token_id))


async def revoke_rep_tokens(transaction: WriteTransaction, rep_id: str) -> None:
    """Delete the tokens of a deleted rep. Those that the rep created for others are suspended."""
    for token in await load_rep_tokens(transaction.snapshot, [rep_id]):
        delete_token(transaction, token)
    invalidate_authentication(transaction)


def delete_token(transaction: WriteTransaction, token: Token) -> None:
    add_token_contents(transaction.old, token)
    transaction.get_state(DeletedTokens).by_id[token.token_id] = token
    invalidate_authentication(transaction)


async def relink_orphans(transaction: WriteTransaction) -> None:
    """Attach each surviving child of a deleted token to its nearest surviving ancestor.

    This runs once per commit, because one commit can delete several tokens of a chain.
    """
    deleted_tokens = transaction.get_state(DeletedTokens).by_id
    for child in await _load_children(transaction.snapshot, list(deleted_tokens.values())):
        if child.token_id in deleted_tokens or child.token_id in transaction.new.hashes:
            continue
        parent_id = child.parent_token_id
        # The loop is bounded because a stale snapshot can contain a cycle.
        for _ in deleted_tokens:
            if parent_id not in deleted_tokens:
                break
            parent_id = deleted_tokens[parent_id].parent_token_id
        _update_token(transaction, child, replace(child, parent_token_id=parent_id))


def _update_token(transaction: WriteTransaction, before: Token, after: Token) -> None:
    add_token_contents(transaction.old, before)
    add_token_contents(transaction.new, after)


def add_token_contents(contents: StoredData, token: Token) -> None:
    """Add the hash and the index entries of `token` to `contents`."""
    fields = {name: str(value) for name, value in to_shallow_document(token).items()}
    contents.hashes[token.token_id] = fields, _TOKEN_READER
    member = keys.encode_member(token.seq, token.token_id)
    for owner_id, list_name in (
        (token.rep_id, keys.TOKENS),
        (token.creator_id, keys.CREATED_TOKENS),
        (token.parent_token_id, keys.CHILD_TOKENS),
    ):
        if owner_id:
            list_key = keys.get_list_key(owner_id, list_name)
            contents.entries.append((indexes.SORTED, list_key, member))
