"""GraphQL over HTTP: parses an ASGI request, calls the service and sends the response."""

import logging
from pathlib import Path
from time import perf_counter
from typing import Any

import msgspec
from graphql import GraphQLError
from starlette.datastructures import QueryParams
from starlette.responses import HTMLResponse
from starlette.types import Receive, Scope, Send

from salesgraph import logs
from salesgraph.errors import (
    ApiError,
    BadInputError,
    RateLimitedError,
    UnauthenticatedError,
    UnavailableError,
)
from salesgraph.execution.errors import INTERNAL_ERROR_CODE, PUBLIC_ERROR_TYPES, RequestError
from salesgraph.execution.operations import Response
from salesgraph.limits import create_limit_error
from salesgraph.web import compression
from salesgraph.web.negotiation import (
    GRAPHQL_MEDIA_TYPE,
    GZIP_THRESHOLDS,
    IS_JSON_CONTENT_TYPE,
    JSON_MEDIA_TYPE,
    MEDIA_PREFERENCES,
    combine_headers,
)
from salesgraph.web.requests import GraphQLParameters, Request, decode_parameters, encode_message
from salesgraph.web.service import MutationOverGetError, Service

logger = logging.getLogger("salesgraph.http")

SLOW_REQUEST_SECONDS = 1.0
_SERVER_ERROR_CODES = frozenset({INTERNAL_ERROR_CODE, UnavailableError.code})

type Headers = dict[bytes, bytes]
# All of GraphiQL's files come from this package, so it works without internet access.
GRAPHIQL_DIRECTORY = Path(__file__).with_name("assets")
_GRAPHIQL_HTML = (GRAPHIQL_DIRECTORY / "graphiql.html").read_bytes()

# The page stores a token, so it may load scripts from and connect to only this origin, and may
# not be framed.
_GRAPHIQL_SECURITY_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; font-src data:; img-src data:; "
    "frame-ancestors 'none'"
)


class HttpError(Exception):
    """An HTTP request from which no GraphQL parameters can be parsed."""

    def __init__(self, status: int, api_error: ApiError) -> None:
        self.status = status
        self.api_error = api_error


class GraphQLEndpoint:
    """A raw ASGI app, because Starlette's Request and Response cost as much as a small query."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._max_body_bytes = service.limits.max_body_bytes
        self._request_ids = logs.RequestIdGenerator()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_at = perf_counter()
        headers = combine_headers(scope["headers"])
        request_body: bytes | None = b""
        if scope["method"] == "POST":
            request_body = await self._read_body(headers, receive)
        elif scope["method"] == "GET":
            prefers_html = MEDIA_PREFERENCES[headers.get(b"accept", b"")].prefers_html
            if prefers_html and not _has_graphql_parameters(scope):
                return await _create_graphiql_response()(scope, receive, send)
        status, response_headers, body = await self.create_response(
            scope, headers, request_body, started_at
        )
        await send({"type": "http.response.start", "status": status, "headers": response_headers})
        await send({"type": "http.response.body", "body": body})

    async def create_response(
        self,
        scope: Scope,
        headers: Headers,
        request_body: bytes | None,
        started_at: float,
    ) -> tuple[int, list[tuple[bytes, bytes]], bytes]:
        """Run a GraphQL request, and return the status, headers and body of its response.

        Parameters:
            request_body: None if it was not read because it exceeds `max_body_bytes`.
            started_at: The `perf_counter` time from which the request's latency is measured.
        """
        media_type = MEDIA_PREFERENCES[headers.get(b"accept", b"")].media_type
        is_get = scope["method"] == "GET"
        request_id = self._request_ids.assign_id(headers.get(b"x-request-id"))

        authorization = headers.get(b"authorization", b"").decode("latin-1")
        request = Request(scope, authorization=authorization, allows_mutation=not is_get)
        try:
            if media_type is None:
                message = (
                    "`Accept` must allow application/json or application/graphql-response+json."
                )
                raise HttpError(406, BadInputError(message))
            request.parameters = self._parse_parameters(scope, headers, request_body)
        except (HttpError, RequestError) as error:
            response = self._handle_invalid_request(request, error)
        else:
            response = await self._service.handle_request(request)

        media_type = media_type or JSON_MEDIA_TYPE
        body = encode_message(response)
        response_headers = [
            (b"content-type", media_type + b"; charset=utf-8"),
            (b"x-request-id", request_id.encode()),
        ]
        if len(body) >= GZIP_THRESHOLDS[headers.get(b"accept-encoding", b"")]:
            body = await self._service.compress_response(request, response, body)
            response_headers += compression.GZIP_HEADERS
        response_headers.append((b"content-length", b"%d" % len(body)))
        if is_get:
            response_headers.append((b"cache-control", b"no-store"))
        status = 200
        if request.failure:
            status = get_error_status(request.failure, media_type)
            response_headers += get_error_headers(request.failure)
        record_request(self._service, request, response, status, perf_counter() - started_at)
        return status, response_headers, body

    def _parse_parameters(
        self, scope: Scope, headers: Headers, body: bytes | None
    ) -> GraphQLParameters:
        try:
            if scope["method"] == "POST":
                if not IS_JSON_CONTENT_TYPE[headers.get(b"content-type", b"")]:
                    api_error = BadInputError("Send the body as `Content-Type: application/json`.")
                    raise HttpError(415, api_error)
                if body is None or len(body) > self._max_body_bytes:
                    description = f"The body is over {self._max_body_bytes:,} bytes"
                    hint = "Send less data in each request."
                    raise HttpError(413, create_limit_error(description, "max_body_bytes", hint))
                return decode_parameters(body)
            if scope["method"] == "GET":
                query_parameters: dict[str, Any] = dict(QueryParams(scope["query_string"]))
                for name in query_parameters.keys() & ("variables", "extensions"):
                    raw_json = query_parameters[name] or "null"
                    query_parameters[name] = msgspec.json.decode(raw_json, type=msgspec.Raw)
                return decode_parameters(encode_message(query_parameters))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            api_error = BadInputError(
                f"The request does not contain valid JSON parameters: {error}"
            )
            raise HttpError(400, api_error) from None
        except RecursionError:
            raise RequestError([self._service.limits.create_error("max_depth")]) from None
        raise HttpError(405, BadInputError("Use GET or POST."))

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """Return the request's body, or None as soon as it is known to exceed `max_body_bytes`."""
        max_bytes = self._max_body_bytes
        content_length = int(headers.get(b"content-length", 0))
        chunks = []
        received_bytes = 0
        while max(received_bytes, content_length) <= max_bytes:
            message = await receive()
            chunks.append(message.get("body", b""))
            received_bytes += len(chunks[-1])
            if not message.get("more_body") and received_bytes <= max_bytes:
                return b"".join(chunks)
        return None

    def _handle_invalid_request(
        self, request: Request, error: HttpError | RequestError
    ) -> Response:
        cause: Exception = error
        if isinstance(error, HttpError):
            cause = error.api_error
        response = self._service.handle_failure(request, cause)
        request.failure = error.with_traceback(None)
        return self._service.format_errors(response)


def record_request(
    service: Service, request: Request, response: Response, status: int, duration_seconds: float
) -> None:
    """Record the latency. Log slow requests and server errors, or all under `log_requests`."""
    histogram = service.metrics.get_request_histogram(request.operation_type, status)
    histogram.observe(duration_seconds)
    code = None
    if "errors" in response:
        code = response["errors"][0]["extensions"]["code"]
    is_slow = duration_seconds > SLOW_REQUEST_SECONDS
    if is_slow or code in _SERVER_ERROR_CODES or service.settings.log_requests:
        details = {
            "operation": request.operation_type,
            "status": status,
            "code": code,
            "org": _get_authenticated_org(request),
            "ms": round(duration_seconds * 1000, 1),
        }
        logger.info("request", extra={"details": details})


def _get_authenticated_org(request: Request) -> str | None:
    """Return the org to log, or None if unauthenticated, since a forged token can name any org."""
    if request.state and request.state.rep_id:
        return request.state.org
    return request.org


def _has_graphql_parameters(scope: Scope) -> bool:
    return not QueryParams(scope["query_string"]).keys().isdisjoint(("query", "extensions"))


def get_error_status(failure: Exception, media_type: bytes) -> int:
    match failure:
        case HttpError():
            return failure.status
        case MutationOverGetError():
            return 405
        case BadInputError():
            return 400
        case UnauthenticatedError():
            return 401
        case RateLimitedError():
            return 429
        case UnavailableError():
            return 503
        case RequestError() | GraphQLError() if media_type == GRAPHQL_MEDIA_TYPE:
            return 400
    # Clients that accept `application/json` read GraphQL errors only from a 200 response.
    if isinstance(failure, (RequestError, *PUBLIC_ERROR_TYPES)):
        return 200
    return 500


def get_error_headers(failure: Exception) -> list[tuple[bytes, bytes]]:
    match failure:
        case MutationOverGetError():
            return [(b"allow", b"POST")]
        case HttpError(status=405):
            return [(b"allow", b"GET, POST")]
        case UnauthenticatedError():
            return [(b"www-authenticate", b"Bearer")]
        case RateLimitedError() | UnavailableError():
            return [(b"retry-after", b"%d" % failure.details.get("retryAfter", 1))]
    return []


def _create_graphiql_response() -> HTMLResponse:
    """Return a new response for each request, because middleware modifies headers in place."""
    return HTMLResponse(
        _GRAPHIQL_HTML,
        headers={"Content-Security-Policy": _GRAPHIQL_SECURITY_POLICY, "Vary": "Accept"},
    )
