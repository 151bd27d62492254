"""The authenticated caller of one MCP request, as whom the tools run GraphQL operations."""

from dataclasses import dataclass
from time import monotonic, perf_counter

from msgspec.structs import replace
from starlette.types import Scope

from salesgraph.auth.authentication import Credential
from salesgraph.errors import BadInputError
from salesgraph.execution.operations import Response
from salesgraph.storage.model.records import Via
from salesgraph.storage.redis.timeouts import request_started_at
from salesgraph.web.http import record_request
from salesgraph.web.requests import GraphQLParameters, Request
from salesgraph.web.service import MutationOverGetError, Service


@dataclass(frozen=True, repr=False)
class McpCaller:
    service: Service
    scope: Scope
    credential: Credential
    is_read_only: bool

    async def execute_operation(
        self, parameters: GraphQLParameters, *, allows_mutation: bool = False
    ) -> Response:
        """Return the GraphQL response. `authenticate_caller` has applied the rate limit."""
        started_at = perf_counter()
        request = Request(
            self.scope,
            parameters,
            self.credential,
            allows_mutation=allows_mutation,
            is_rate_limited=False,
        )
        response = await self.service.handle_request(request)
        record_request(self.service, request, response, 200, perf_counter() - started_at)
        if isinstance(request.failure, MutationOverGetError):
            raise BadInputError("`run_query` does not run mutations. Use `run_mutation`.")
        return response


async def authenticate_caller(service: Service, scope: Scope, authorization: str) -> McpCaller:
    """Authenticate the `authorization` header, and count one request toward the rate limit."""
    with request_started_at.set(monotonic()):
        state = await service.open_request_state(Request(scope, authorization=authorization))
        await state.authenticate_in_snapshot()
    return McpCaller(service, scope, replace(state.credential, via=Via.MCP), state.read_only)
