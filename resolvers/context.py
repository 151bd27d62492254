"""The public interface through which user resolvers and extensions access a request."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

from starlette.requests import HTTPConnection
from strawberry.dataloader import DataLoader

from salesgraph.annotations import patch_strawberry
from salesgraph.resolvers.records import look_up_records
from salesgraph.resolvers.request_state import RequestState
from salesgraph.resolvers.user_values import hydrate_records, hydrate_structs

# `Context` may be the only name that a user's module of resolvers imports from this package.
patch_strawberry()


class Context:
    """A user resolver's `info.context`. It has the caller's permissions and the request's limits.

    A query resolver can run more than once, because the query is retried if a concurrent write
    invalidates data that it has read. In a mutation, each resolver runs once.

    A GraphQLError raised by a resolver is sent to the client, as is an uncaught error from
    `execute`. Any other exception is logged and reported to the client only as INTERNAL.
    """

    def __init__(self, state: RequestState) -> None:
        self._state = state

    @property
    def org(self) -> str:
        """The slug of the caller's org."""
        return self._state.org

    @property
    def rep_id(self) -> str | None:
        """The caller's ID, or None after a mutation has revoked the caller's own access."""
        return self._state.rep_id

    @property
    def is_admin(self) -> bool:
        """Whether the caller has the ADMIN role."""
        return self._state.access.is_admin

    @property
    def read_only(self) -> bool:
        """Whether the caller's token forbids mutations."""
        return self._state.read_only

    @property
    def request(self) -> HTTPConnection | None:
        """The headers and state of the HTTP request or WebSocket. None under `graph.execute`."""
        if self._state.scope is None:
            return None
        return HTTPConnection(self._state.scope)

    async def execute(
        self, document: str, variables: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Execute `document` as the caller and return its `data`, or raise its first error.

        Within a query, the operation reads the request's snapshot and cannot be a mutation.
        """
        state = self._state
        if state.in_query:
            return await state.executor.execute_nested(state, document, variables)
        nested_state = state.create_nested_state()
        # The copy retains any attributes that user code has set on this object.
        nested_context = copy(self)
        nested_context._state = nested_state
        nested_state.user_context = nested_context
        try:
            return await state.executor.execute_nested(nested_state, document, variables)
        finally:
            nested_state.user_context = None
            if nested_state.resolver_results is not None:
                # The operation was a mutation, so the data loaders may have stale values.
                state.loaders = None

    async def record(self, record_id: str | None) -> Any:
        """Return the record with `record_id`, or None if it is missing or not readable."""
        state = self._state
        if not state.in_query:
            (record,) = await self.records([record_id])
            return record
        # A resolver may call this for each of many parents, so it avoids the overhead of a batch.
        (record,) = await look_up_records(state, [record_id])
        if record is not None:
            snapshot = state.snapshot
            (record,) = await hydrate_structs(
                snapshot, snapshot.model.get_type(record.id), [record]
            )
        return record

    async def records(self, ids: Sequence[str | None]) -> list[Any]:
        """Return the result of `record` for each of `ids`, in one round trip."""
        state = self._state.create_nested_state()

        async def load_records() -> list[Any]:
            records = await look_up_records(state, list(ids))
            return await hydrate_records(state.snapshot, records)

        return await state.read(load_records)

    def loader[K, T](
        self, load: Callable[[Context, list[K]], Awaitable[Sequence[T | BaseException]]]
    ) -> DataLoader[K, T]:
        """Return this request's DataLoader for the batch function `load(context, keys)`.

        The loader is replaced when a query is retried and after a write, so it is never stale.
        """
        state = self._state
        if state.loaders is None:
            state.loaders = {}
        if load not in state.loaders:
            state.loaders[load] = DataLoader(partial(load, self))
        return state.loaders[load]
