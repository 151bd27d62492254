"""The internal state of one request: its caller, its transaction and its resource usage."""

from collections.abc import Awaitable, Callable, Mapping
from copy import copy
from functools import partial
from typing import Any, Protocol

from graphql import MiddlewareManager
from starlette.types import Scope
from strawberry.dataloader import DataLoader

from salesgraph.auth.authentication import (
    INVALID_TOKEN_MESSAGE,
    Credential,
    authenticate,
    get_access_keys,
)
from salesgraph.errors import BadInputError, ForbiddenError, UnauthenticatedError
from salesgraph.limits import Limits, RequestUsage
from salesgraph.storage.access.permissions import check_unscoped
from salesgraph.storage.cache.org_cache import Commit, OrgCache
from salesgraph.storage.commit_steps import COMMITTER
from salesgraph.storage.model.access_policy import NOBODY
from salesgraph.storage.model.records import Via
from salesgraph.storage.transactions import idempotency
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction


class OperationExecutor(Protocol):
    """The interface of the service that executes the request."""

    def check_rate_limit(self, org: str, rep_id: str) -> None:
        """Count a request toward the rep's rate limit. Raise an error if the limit is exceeded."""

    async def execute_nested(
        self, state: RequestState, document: str, variables: Mapping[str, Any] | None
    ) -> dict[str, Any]: ...


class RequestState:
    """The first argument of every built-in resolver. User code receives a `Context` instead."""

    # Most requests never assign these attributes, so their defaults are class attributes.
    access = NOBODY
    expires_at: int | None = None
    read_only = True
    # The `Context` that user code receives, or None if the request runs no user code. It refers
    # to this state, so its creator resets this attribute to break the reference cycle.
    user_context: object | None = None
    # The `resolve` hooks of the graph's extensions, and the `extensions` that the client sent.
    middleware: MiddlewareManager | None = None
    input_extensions: dict[str, Any] | None = None
    # In a mutation, the memoized results of user resolvers. Otherwise None.
    resolver_results: dict[Any, Any] | None = None
    # Whether a query is running, in which case all reads must use its snapshot.
    in_query = False
    is_live = False
    # Whether the response remains valid until a commit writes a key in `get_dependencies`.
    is_cacheable = True
    # A commit sequence, and the keys that the response has depended on since that commit without
    # reading them through the snapshot.
    _extra_dependencies: tuple[int, tuple[str, ...]] | None = None
    loaders: dict[Any, DataLoader[Any, Any]] | None = None
    _authenticated_at: Commit | None = None
    _is_authenticated_for_write = False

    def __init__(
        self,
        executor: OperationExecutor,
        snapshot: ReadTransaction,
        credential: Credential,
        scope: Scope | None,
        is_rate_limited: bool,
    ) -> None:
        """If `is_rate_limited`, the first authentication also checks the rate limit."""
        self.snapshot = snapshot
        self.usage = snapshot.usage
        self.credential = credential
        self.limits = snapshot.org_cache.limits
        self._org_cache: OrgCache = snapshot.org_cache
        self.executor = executor
        self.scope = scope
        self._needs_rate_limit_check = is_rate_limited

    @property
    def org(self) -> str:
        """The slug of the caller's org."""
        return self.credential.org

    @property
    def rep_id(self) -> str | None:
        """The caller's ID, or None after a mutation has revoked the caller's own access."""
        return self.access.rep_id

    def create_nested_state(self) -> RequestState:
        """Return the state for a read or an operation that user code requests.

        Outside a query, each nested state has its own snapshot, so several can run concurrently.
        """
        if self.in_query:
            return self
        nested_state = copy(self)
        nested_state.snapshot = ReadTransaction(self._org_cache, self.usage)
        nested_state.resolver_results = None
        nested_state.loaders = None
        nested_state._authenticated_at = None
        nested_state._is_authenticated_for_write = False
        return nested_state

    async def authenticate_caller(self) -> None:
        """Authenticate through the snapshot, so that a change of permissions invalidates it."""
        caller = await authenticate(self.snapshot, self.credential)
        self._authenticated_at = self.snapshot.at_commit
        if not self._authenticated_at.position:
            # The org is being deleted, but its tokens still exist.
            raise UnauthenticatedError(INVALID_TOKEN_MESSAGE)
        self.access = caller.access
        self.expires_at = caller.expires_at
        self.read_only = caller.read_only
        if self._needs_rate_limit_check:
            self.executor.check_rate_limit(self.credential.org, str(caller.access.rep_id))
            self._needs_rate_limit_check = False

    async def read[T](self, callback: Callable[[], Awaitable[T]]) -> T:
        """Authenticate and run `callback` on one consistent snapshot, retrying on conflicts."""
        if self.in_query:
            return await callback()

        async def run_attempt() -> T:
            self.loaders = None
            await self.authenticate_caller()
            return await callback()

        self.in_query = True
        try:
            return await self.snapshot.run_in_snapshot(run_attempt)
        finally:
            self.in_query = False
            self.loaders = None

    def authenticate_in_snapshot(self) -> Awaitable[None]:
        return self.snapshot.run_in_snapshot(self.authenticate_caller)

    def mark_untracked(self, field_name: str) -> None:
        """Disable caching and reject live queries for a field whose dependencies are not tracked.

        Such a field can change without a commit, or with any commit.
        """
        if self.is_live:
            raise BadInputError(
                f"`{field_name}` is not supported in `live`. Select it in a query instead."
            )
        self.is_cacheable = False

    def add_dependencies(self, extra_keys: tuple[str, ...]) -> None:
        """Add keys that a resolver is about to read outside the snapshot's read set."""
        dependencies = self._extra_dependencies or (self.snapshot.at_commit.sequence, ())
        commit_sequence, existing_keys = dependencies
        self._extra_dependencies = commit_sequence, (*existing_keys, *extra_keys)

    def get_dependencies(self) -> tuple[int, tuple[str, ...]]:
        """Return a commit sequence and the keys whose later writes invalidate the response."""
        dependencies = self._extra_dependencies or (self.snapshot.at_commit.sequence, ())
        commit_sequence, extra_keys = dependencies
        return commit_sequence, (*self.snapshot.read_set.get_source_keys(), *extra_keys)

    async def begin_mutation(self) -> None:
        """Authenticate before any mutation field runs. The first write reuses the result."""
        try:
            await self.authenticate_in_snapshot()
        except UnauthenticatedError:
            if self.snapshot.is_current:
                raise
            await self.authenticate_at_head()
        self._is_authenticated_for_write = True
        self.resolver_results = {}

    async def authenticate_at_head(self) -> None:
        """Advance the snapshot to the latest commit and authenticate.

        A mutation needs this when none of its own commits has advanced the snapshot.
        """
        await self.snapshot.ensure_current()
        await self.authenticate_in_snapshot()

    async def write[T](
        self,
        plan: Callable[[WriteTransaction], Awaitable[T]],
        idempotency_key: str | None = None,
        arguments: object = None,
    ) -> T:
        """Run `plan` in a write transaction, commit it and return the result of `plan`.

        `idempotency_key` can be reused only with the same `arguments`.
        """

        async def run_attempt() -> tuple[WriteTransaction, T]:
            transaction = await self._begin_write()
            if idempotency_key is None:
                return transaction, await plan(transaction)
            apply_plan = partial(plan, transaction)
            result = await idempotency.run_idempotent(
                transaction, idempotency_key, arguments, apply_plan
            )
            return transaction, result

        result = await COMMITTER.run_transaction(self.snapshot, run_attempt)
        self.loaders = None
        return result

    async def dry_run_write[T](self, plan: Callable[[WriteTransaction], Awaitable[T]]) -> T:
        """Run `plan` on a new consistent snapshot and return its result without committing."""

        async def run_attempt() -> T:
            return await plan(await self._begin_write())

        await self.snapshot.ensure_current()
        self.snapshot = ReadTransaction(self._org_cache, self.usage)
        self._is_authenticated_for_write = False
        try:
            return await self.snapshot.run_in_snapshot(run_attempt)
        finally:
            self.snapshot = ReadTransaction(self._org_cache, self.usage)

    async def _begin_write(self) -> WriteTransaction:
        await self._authorize_write(self.authenticate_caller)
        via = self.credential.via or (Via.API if self.credential.token else Via.SIGN_ON)
        return WriteTransaction(self.snapshot, self.access, via)

    async def authorize_user_mutation(self) -> None:
        """Raise ForbiddenError unless the caller may run a user-defined mutation."""
        await self._authorize_write(self.authenticate_in_snapshot)
        # The resolver writes through separate snapshots, and its payload must see those writes.
        self.snapshot = ReadTransaction(self._org_cache, self.usage)

    async def _authorize_write(self, authenticate_caller: Callable[[], Awaitable[None]]) -> None:
        if not self._is_authenticated_for_write:
            await authenticate_caller()
        self._is_authenticated_for_write = False
        if self.read_only:
            raise ForbiddenError("This token is read-only. Use one that may write.")

    def authorize_administration(self, action: str) -> None:
        """Raise ForbiddenError if MCP or a scoped token excludes administration.

        That is `erase`, and token and webhook management. `action` is a verb phrase.
        """
        if self.credential.via is Via.MCP:
            raise ForbiddenError(f"An MCP client may not {action}. Use the GraphQL endpoint.")
        check_unscoped(self.access, action)

    async def read_payload[T](self, callback: Callable[[], Awaitable[T]]) -> T:
        """Resolve a mutation's payload. Authenticate again only if a commit changed permissions."""
        if self._is_access_unchanged():
            result = await self.snapshot.run_in_snapshot(callback)
            if self._is_access_unchanged():
                return result

        async def run_attempt() -> T:
            try:
                await self.authenticate_caller()
            except UnauthenticatedError:
                # The write is committed even if it revoked the caller's own access.
                self.access = NOBODY
            return await callback()

        return await self.snapshot.run_in_snapshot(run_attempt)

    def _is_access_unchanged(self) -> bool:
        assert self._authenticated_at is not None
        return not self._org_cache.has_written(
            get_access_keys(self.access), self._authenticated_at.sequence
        )

    def end_event(self) -> None:
        """Release the snapshot while a subscription is idle, since it retains all later commits."""
        del self.snapshot
        self._authenticated_at = None
        self.loaders = None

    def begin_event(self) -> None:
        """Start a subscription event with a new snapshot and a new usage budget."""
        self._extra_dependencies = None
        self.usage = RequestUsage(self.limits)
        self.snapshot = ReadTransaction(self._org_cache, self.usage)


class AnonymousState:
    """The request state for introspection, which requires no token and reads no data."""

    def __init__(self, limits: Limits) -> None:
        self.usage = RequestUsage(limits)

    async def read[T](self, callback: Callable[[], Awaitable[T]]) -> T:
        return await callback()

    read_payload = read

    async def authorize_user_mutation(self) -> None:
        raise ForbiddenError("Introspection cannot write.")
