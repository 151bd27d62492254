"""The application object.

Strawberry and the web layer are imported lazily, so that commands that need only the model and
the settings start quickly.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import cached_property
from typing import Any

lazy import strawberry
lazy from starlette.types import ASGIApp, Receive, Scope, Send
lazy from strawberry.extensions import SchemaExtension

from salesgraph.bootstrap import open_database
from salesgraph.embedded import run_embedded_server
from salesgraph.settings import Settings
from salesgraph.storage.model.registry import Model
lazy from salesgraph.mcp.endpoint import McpEndpoint
lazy from salesgraph.schema.api import build_schema
lazy from salesgraph.schema.declarations.decorators import build_model
lazy from salesgraph.web.app import create_app
lazy from salesgraph.web.service import Service


class SalesGraph:
    """The API, as an ASGI application to serve or to mount in Starlette or FastAPI.

    Args:
        query: A Strawberry type whose fields are added to `Query`.
        mutation: A Strawberry type whose fields are added to `Mutation`.
        extensions: Strawberry `SchemaExtension` classes, or factory functions that return one.
        settings: The configuration. By default it is read from the environment.
        types: Custom record types, and extensions of the built-in types.
    """

    def __init__(
        self,
        *,
        query: type | None = None,
        mutation: type | None = None,
        extensions: Iterable[Callable[[], SchemaExtension] | SchemaExtension] = (),
        settings: Settings | None = None,
        types: Iterable[type] = (),
    ) -> None:
        self.settings = settings or Settings()
        self._query = query
        self._mutation = mutation
        self._extensions = tuple(extensions)
        self._types = tuple(types)
        self._in_lifespan = False
        self.model = _build_model(self._types)
        if query or mutation or self._types:
            # Build the schema now, so that an invalid declaration raises from the constructor.
            _ = self.schema

    @cached_property
    def schema(self) -> strawberry.Schema:
        """The schema, for printing and inspection. To run an operation, use `execute`."""
        return build_schema(self.model, self._query, self._mutation, self._types)

    @cached_property
    def service(self) -> Service:
        return Service(self.schema, self._extensions, self.settings)

    @cached_property
    def _app(self) -> ASGIApp:
        return create_app(self.service, self.lifespan, McpEndpoint(self.service))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Connect to Redis, first starting the embedded server if `settings.redis_url` is unset.

        Starlette does not run the lifespans of mounted apps, so pass this to the host application.
        """
        if self._in_lifespan:
            raise RuntimeError("This SalesGraph's lifespan has started already.")
        self._in_lifespan = True
        try:
            async with AsyncExitStack() as stack:
                settings = self.settings
                if not settings.redis_url:
                    url = await stack.enter_async_context(_run_embedded_server(settings))
                    settings = settings.copy_for_embedded_server(url)
                database_context = open_database(settings, cached=True, model=self.model)
                database = await stack.enter_async_context(database_context)
                await stack.enter_async_context(self.service.attach_database(database))
                yield
        finally:
            self._in_lifespan = False

    async def execute(
        self,
        query: str,
        variables: Mapping[str, Any] | None = None,
        *,
        token: str | None = None,
        operation_name: str | None = None,
    ) -> dict[str, Any]:
        """Run a query or a mutation as the rep of `token`, and return the same response as HTTP."""
        if not self._in_lifespan:
            raise RuntimeError(
                "This SalesGraph is outside its lifespan. Call `execute` inside "
                "`async with graph.lifespan():`, or pass `lifespan=graph.lifespan` to the host app."
            )
        return await self.service.execute_query(query, variables, token, operation_name)


def _build_model(types: tuple[type, ...]) -> Model:
    if not types:
        return Model()
    return build_model(types)


@asynccontextmanager
async def _run_embedded_server(settings: Settings) -> AsyncIterator[str]:
    """Run the embedded server and yield its URL. Startup and shutdown block, so use a thread."""
    stack = ExitStack()
    server = run_embedded_server(settings.data_dir)
    start_task = asyncio.create_task(asyncio.to_thread(stack.enter_context, server))
    try:
        yield await asyncio.shield(start_task)
    finally:
        # A thread cannot be cancelled. Wait for it, so that the server it starts is stopped.
        await asyncio.wait([start_task])
        await asyncio.to_thread(stack.close)
