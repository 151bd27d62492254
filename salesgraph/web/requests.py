"""The transport-independent request object, and the JSON encoding of requests and responses."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from starlette.types import Scope

from salesgraph.auth.authentication import Credential
from salesgraph.errors import ApiError
from salesgraph.execution.operations import Response
from salesgraph.resolvers.request_state import RequestState


class GraphQLParameters(msgspec.Struct, rename="camel", frozen=True):
    """The JSON parameters of a GraphQL request."""

    query: str | None = None
    operation_name: str | None = None
    # These are decoded only after their size has been checked. They are empty if omitted.
    variables: msgspec.Raw = msgspec.Raw()
    extensions: msgspec.Raw = msgspec.Raw()


class ResponseCacheKey(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    """The key of a query's response in the response cache."""

    credential: Credential | str
    query_source: str
    operation_name: str | None
    variables: bytes

    def __repr__(self) -> str:
        return "<ResponseCacheKey>"


class Request(msgspec.Struct):
    """One GraphQL request, which a transport creates and passes to `Service.handle_request`."""

    # Set by the transport.
    scope: Scope | None = None
    parameters: GraphQLParameters = GraphQLParameters()
    # WebSocket and MCP set `credential`, which they have verified. Others set `authorization`.
    credential: Credential | None = None
    authorization: str = ""
    allows_mutation: bool = True
    # False if the request does not count toward the rate limit, or has already been counted.
    is_rate_limited: bool = True
    # Sends one subscription event to the client. Only the WebSocket transport sets it.
    send_event: Callable[[Response], Awaitable[None]] | None = None

    # Set by the service.
    operation_type: str = "none"
    explain: bool = False
    cache_key: ResponseCacheKey | None = None
    # The caller's org on a response cache hit, for which no `state` is created.
    org: str | None = None
    state: RequestState | None = None
    # The error from authenticating before the extension hooks. It does not block introspection.
    authentication_error: ApiError | None = None
    # The error that prevented the whole operation from starting or finishing.
    failure: Exception | None = None


decode_parameters = msgspec.json.Decoder(GraphQLParameters).decode
encode_message = msgspec.json.Encoder().encode


def encode_variables(variables: Mapping[str, Any] | None) -> msgspec.Raw:
    """Encode Python `variables` as JSON, so that they are processed like those of a client.

    Dates and Decimals become strings.
    """
    return msgspec.Raw(encode_message(dict(variables or {})))


def convert_to_builtins(value: Any) -> Any:
    """Return `value` as the dicts, lists and scalars that a client would decode from its JSON."""
    return msgspec.json.decode(encode_message(value))
