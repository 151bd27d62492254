"""Request handling for every transport. Start at `Service.handle_request`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import msgspec
import strawberry
from graphql import GraphQLError

from salesgraph.auth.authentication import INVALID_TOKEN_MESSAGE
from salesgraph.auth.bearer import CredentialParser
from salesgraph.errors import (
    ApiError,
    BadInputError,
    LimitExceededError,
    RequestLimitExceededError,
    UnauthenticatedError,
    UnavailableError,
    UnknownOrgError,
)
from salesgraph.execution import request_size
from salesgraph.execution.documents import BoundOperation, DocumentCompiler
from salesgraph.execution.errors import (
    PUBLIC_ERROR_TYPES,
    RequestError,
    convert_to_client_error,
    format_error,
    log_internal_errors,
)
from salesgraph.execution.inputs import Variables
from salesgraph.execution.operations import Response, execute_operation
from salesgraph.execution.plans import Planner
from salesgraph.limits import RequestUsage
from salesgraph.resolvers.context import Context
from salesgraph.resolvers.request_state import AnonymousState, RequestState
from salesgraph.resolvers.user_fields import UserFieldResolver
from salesgraph.schema.api import get_graphql_schema
from salesgraph.settings import Settings
from salesgraph.storage.cache.org_cache import OrgCache
from salesgraph.storage.database import Database
from salesgraph.storage.model.scalars import ExactNumber
from salesgraph.storage.redis.timeouts import request_started_at
from salesgraph.web.compression import compress_body
from salesgraph.web.live_queries import LiveQueryRunner
from salesgraph.web.metrics import Metrics
from salesgraph.web.persisted_queries import PersistedQueryCache
from salesgraph.web.rate_limit import RateLimiter
from salesgraph.web.requests import (
    GraphQLParameters,
    Request,
    ResponseCacheKey,
    convert_to_builtins,
    encode_variables,
)
from salesgraph.web.response_cache import ResponseCache
from salesgraph.web.schema_extensions import ExtensionPipeline
from salesgraph.web.subscriptions import SubscriberGroup, stream_change_events

_decode_optional_object = msgspec.json.Decoder(dict[str, Any] | None, float_hook=ExactNumber).decode
# The number of nested `Context.execute` calls that the current task is in.
_nesting_depth: ContextVar[int] = ContextVar("nesting", default=0)


class PersistedQuery(msgspec.Struct, rename="camel"):
    """The value of `extensions.persistedQuery` in a request."""

    sha256_hash: str


class RequestExtensions(msgspec.Struct, rename="camel"):
    """The entries of a request's `extensions` that the service itself interprets."""

    persisted_query: PersistedQuery | None = None
    explain: bool = False


class MutationOverGetError(BadInputError):
    """A mutation was sent with GET. The HTTP status is 405."""


class Service:
    """Handles one graph's requests, and owns the caches and other state that they share."""

    def __init__(
        self, schema: strawberry.Schema, extensions: Sequence[Any], settings: Settings
    ) -> None:
        self.schema = schema
        self.extensions = extensions
        self.settings = settings
        self.limits = settings.create_limits()
        planner = Planner(get_graphql_schema(schema), UserFieldResolver)
        self.compiler = DocumentCompiler(planner, self.limits)
        self.credential_parser = CredentialParser(settings)
        self.metrics = Metrics()
        self.check_rate_limit = RateLimiter(settings.rate_limit).check_rate_limit
        self._persisted_queries = PersistedQueryCache()
        self._response_cache: ResponseCache | None = None
        self._live_query_runner = LiveQueryRunner()
        self._subscriber_groups = WeakValueDictionary[OrgCache, SubscriberGroup]()
        self._database: Database | None = None

    @asynccontextmanager
    async def attach_database(self, database: Database) -> AsyncIterator[None]:
        """Serve requests from `database` until the context exits."""
        self._database = database
        if self.settings.cache_answers and database.cache_memory.capacity_bytes:
            self._response_cache = ResponseCache(database.cache_memory.responses)
        gauge_task = asyncio.create_task(self.metrics.monitor_cache_size(database.cache_memory))
        try:
            yield
        finally:
            self._database = None
            self._response_cache = None
            gauge_task.cancel()

    @property
    def database(self) -> Database:
        if self._database is None:
            raise UnavailableError(
                "This SalesGraph is outside its lifespan. "
                "The application that mounts it needs `lifespan=graph.lifespan`."
            )
        return self._database

    async def handle_request(self, request: Request) -> Response:
        """Process `request` and return its response, ready to encode.

        An error is not raised: it is reported in the response and stored in `request.failure`.
        """
        parameters = request.parameters
        started_at_token = request_started_at.set(monotonic())
        try:
            query_source = parameters.query
            extensions = None
            if parameters.extensions:
                extensions = self._decode_json_object(parameters.extensions, "extensions")
                query_source, request.explain = self._process_extensions(extensions, query_source)
            if query_source is None:
                raise BadInputError("The request has no `query`.")
            if self._response_cache and not self.extensions:
                cached_response = await self.get_cached_response(
                    request, query_source, bytes(parameters.variables)
                )
                if cached_response:
                    return cached_response
            variables = self._decode_json_object(parameters.variables, "variables")
            if self.extensions:
                await self._authenticate_for_hooks(request)
                pipeline = ExtensionPipeline(self, request, query_source, variables, extensions)
                response = await pipeline.run_request()
            else:
                operation_name = parameters.operation_name or None
                operation = await self.compiler.prepare_operation(
                    query_source, operation_name, variables
                )
                response = await self.run_operation(request, operation, extensions)
            if request.explain and request.state:
                explanation = _build_explanation(request.state.usage)
                response.setdefault("extensions", {})["explain"] = explanation
        except Exception as error:
            response = self.handle_failure(request, error)
        finally:
            request_started_at.reset(started_at_token)
            if request.state:
                request.state.user_context = None
        if "errors" in response:
            return self.format_errors(response)
        return response

    async def get_cached_response(
        self, request: Request, query_source: str, variables: bytes
    ) -> Response | None:
        """Return the cached response, or None on a miss. A hit counts toward the rate limit."""
        if self._response_cache is None or request.explain:
            return None
        credential = request.credential or request.authorization
        cache_key = ResponseCacheKey(
            credential, query_source, request.parameters.operation_name, variables
        )
        request.cache_key = cache_key
        cached = await self._response_cache.get_valid_response(cache_key)
        if cached is None:
            return None
        request.operation_type = "query"
        if cached.credential.email and request.credential is None:
            # Verify the ID token again, because the issuer may have withdrawn its signing key.
            await self.credential_parser.parse_header(request.authorization)
        if request.state is None:
            request.org = cached.org_cache.slug
            if request.is_rate_limited:
                self.check_rate_limit(cached.org_cache.slug, cached.rep_id)
        return cached.response

    async def compress_response(self, request: Request, response: Response, body: bytes) -> bytes:
        """Return the gzipped `body`, which is the JSON encoding of `response`."""
        if self._response_cache and request.cache_key:
            return await self._response_cache.compress_response(request.cache_key, response, body)
        return await compress_body(body)

    async def run_operation(
        self, request: Request, operation: BoundOperation, extensions: dict[str, Any] | None
    ) -> Response:
        """Execute `operation`. An unauthenticated caller is rejected before any field resolves."""
        request.operation_type = operation.type
        if operation.type == "subscription" and request.send_event is None:
            raise BadInputError("Subscriptions need a WebSocket, with `graphql-transport-ws`.")
        if operation.type == "mutation" and not request.allows_mutation:
            raise MutationOverGetError("A mutation must be sent with POST.")
        if operation.variant.is_introspection:
            return await execute_operation(operation, AnonymousState(self.limits))
        if request.authentication_error:
            raise request.authentication_error
        if request.state is None:
            starts_with_write = operation.variant.is_single_write
            request.state = await self.open_request_state(
                request, starts_with_write=starts_with_write
            )
        state = request.state
        state.input_extensions = extensions
        if operation.variant.has_user_fields and state.user_context is None:
            state.user_context = Context(state)
        if operation.type == "subscription":
            await self._run_subscription(request, operation, state)
        if operation.type == "mutation":
            await state.begin_mutation()
            response = await execute_operation(operation, state)
            if not state.snapshot.is_current:
                await state.authenticate_at_head()
        elif self._response_cache and request.cache_key and not operation.variant.has_user_fields:
            response = await self._response_cache.execute_query(request.cache_key, operation, state)
        else:
            response = await execute_operation(operation, state)
        if "errors" in response:
            log_internal_errors(response["errors"])
        return response

    async def open_request_state(
        self, request: Request, starts_with_write: bool = False
    ) -> RequestState:
        """Parse the request's credential and open a read transaction on its org.

        The transaction reflects every acknowledged write, unless `starts_with_write` is set.
        """
        database = self.database
        credential = request.credential
        if credential is None:
            credential = await self.credential_parser.parse_header(request.authorization)
        usage = RequestUsage(self.limits)
        snapshot = None
        if starts_with_write:
            snapshot = database.begin_stale_read(credential.org, usage)
        try:
            snapshot = snapshot or await database.begin_read(credential.org, usage)
        except UnknownOrgError:
            raise UnauthenticatedError(INVALID_TOKEN_MESSAGE) from None
        return RequestState(self, snapshot, credential, request.scope, request.is_rate_limited)

    async def _authenticate_for_hooks(self, request: Request) -> None:
        """Authenticate before the extension hooks run. `run_operation` raises any error later."""
        try:
            state = await self.open_request_state(request)
            await state.authenticate_in_snapshot()
            state.user_context = Context(state)
            request.state = state
        except ApiError as error:
            request.authentication_error = error

    async def _run_subscription(
        self, request: Request, operation: BoundOperation, state: RequestState
    ) -> NoReturn:
        """Send the subscription's events until it fails or is cancelled."""
        assert request.send_event is not None
        with self.metrics.subscriptions.track_inprogress():
            async with aclosing(self._create_event_stream(request, operation, state)) as events:
                while True:
                    response = await anext(events)
                    if response["data"] is None:
                        raise RequestError(response["errors"])
                    log_internal_errors(response.get("errors", ()))
                    await request.send_event(response)
                    # Release the last page, so that an idle subscriber does not retain it.
                    del response

    def _create_event_stream(
        self, request: Request, operation: BoundOperation, state: RequestState
    ) -> AsyncGenerator[Response]:
        org_cache = state.snapshot.org_cache
        subscribers = self._subscriber_groups.setdefault(org_cache, SubscriberGroup(org_cache))
        if not any(field_plan.name == "live" for field_plan in operation.variant.root.field_plans):
            return stream_change_events(subscribers, operation, state)
        if request.explain:
            raise BadInputError("A live query cannot be explained. Explain it as a query.")
        return self._live_query_runner.stream_responses(subscribers, operation, state)

    def handle_failure(self, request: Request, error: Exception) -> Response:
        """Store `error` in `request.failure`, and return the response for the failed operation."""
        request.failure = error
        errors = [convert_to_client_error(error)]
        if isinstance(error, RequestError):
            errors = error.errors
        log_internal_errors(errors)
        if isinstance(error, (RequestError, *PUBLIC_ERROR_TYPES)):
            # The traceback references the request, and that cycle would retain all the data read.
            error.__traceback__ = None
        if isinstance(error, RequestLimitExceededError):
            # Execution had started, so the response must contain `data`.
            return {"errors": errors, "data": None}
        return {"errors": errors}

    def format_errors(self, response: Response) -> Response:
        """Return a copy of `response` with JSON-ready errors, and count it in the metrics."""
        errors = [format_error(error) for error in response["errors"]]
        self.metrics.errors.labels(errors[0]["extensions"]["code"]).inc()
        return response | {"errors": errors}

    async def execute_query(
        self,
        query: str,
        variables: Mapping[str, Any] | None,
        token: str | None,
        operation_name: str | None,
    ) -> dict[str, Any]:
        """Implement `SalesGraph.execute`."""
        parameters = GraphQLParameters(query, operation_name, encode_variables(variables))
        request = Request(parameters=parameters)
        if token is not None:
            request.authorization = f"Bearer {token}"
        response: dict[str, Any] = convert_to_builtins(await self.handle_request(request))
        return response

    async def execute_nested(
        self, state: RequestState, document: str, variables: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        """Implement `Context.execute`. The enclosing request has already been rate limited."""
        self.limits.check_limit("max_depth", _nesting_depth.get() + 1)
        state.usage.check_deadline()
        try:
            decoded_variables = self._decode_json_object(encode_variables(variables), "variables")
            operation = await self.compiler.prepare_operation(document, None, decoded_variables)
        except RequestError as request_error:
            raise _unwrap_error(request_error.errors[0]) from None
        if operation.type == "subscription":
            raise RuntimeError("`context.execute` cannot run a subscription.")
        if operation.type == "mutation":
            if state.in_query:
                raise RuntimeError("A query's resolver may run twice, so it cannot run a mutation.")
            await state.begin_mutation()
        depth_token = _nesting_depth.set(_nesting_depth.get() + 1)
        try:
            response = await execute_operation(operation, state)
        finally:
            _nesting_depth.reset(depth_token)
        if "errors" in response:
            raise _unwrap_error(response["errors"][0])
        data: dict[str, Any] = convert_to_builtins(response["data"])
        return data

    def _decode_json_object(self, json: msgspec.Raw, parameter_name: str) -> Variables:
        if not json:
            return {}
        try:
            request_size.check_json_size(json, self.limits)
            return _decode_optional_object(json) or {}
        except LimitExceededError as error:
            raise RequestError([error]) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BadInputError(f"The {parameter_name} are not a JSON object: {error}") from None

    def _process_extensions(
        self, extensions: dict[str, Any], query_source: str | None
    ) -> tuple[str | None, bool]:
        """Return the query, resolving a persisted query hash if present, and the `explain` flag."""
        try:
            request_extensions = msgspec.convert(extensions, RequestExtensions)
        except msgspec.ValidationError as error:
            raise BadInputError(f"The `extensions` parameter is invalid: {error}") from None
        if request_extensions.persisted_query:
            query_source = self._persisted_queries.resolve_query(
                request_extensions.persisted_query.sha256_hash, query_source
            )
        return query_source, request_extensions.explain


def _unwrap_error(error: GraphQLError) -> Exception:
    """Return the exception that `Context.execute` raises for `error`.

    Source locations are removed, because they refer to a document that the client did not send.
    """
    cause = error.original_error or error
    if isinstance(cause, GraphQLError):
        cause.nodes = None
        cause.source = None
        cause.positions = None
        cause.locations = None
    return cause


def _build_explanation(usage: RequestUsage) -> dict[str, Any]:
    return {
        "indexes": sorted(usage.used_indexes),
        "recordsExamined": usage.examined_count,
        "roundTrips": usage.round_trip_count,
    }
