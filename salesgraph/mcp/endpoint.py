"""The ASGI app of `/mcp`: validates the origin, authenticates, and calls the SDK."""

import asyncio
import re
from importlib import import_module

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from salesgraph import logs
from salesgraph.errors import ApiError
from salesgraph.mcp.caller import McpCaller, authenticate_caller
from salesgraph.web.http import Headers, get_error_headers, get_error_status
from salesgraph.web.negotiation import JSON_MEDIA_TYPE, combine_headers
from salesgraph.web.service import Service
lazy from salesgraph.mcp.server import McpServer

# The first of the codes that JSON-RPC reserves for implementation-defined server errors.
_SERVER_ERROR_CODE = -32000
_LOOPBACK_HOST_PATTERN = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_MISSING_SDK_MESSAGE = (
    "/mcp requires the extra salesgraph[mcp]. Run `pip install 'salesgraph[mcp]'`, or "
    "`pip install '.[mcp]'` in the source directory, and restart the server."
)


class McpEndpoint:
    """Imports the SDK on the first request, so that other deployments do not pay for it."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._server: McpServer | None = None
        self._request_ids = logs.RequestIdGenerator()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = combine_headers(scope["headers"])
        self._request_ids.assign_id(headers.get(b"x-request-id"))
        result = await self._admit_request(scope, headers)
        if isinstance(result, Response):
            return await result(scope, receive, send)
        server, caller = result
        await server.handle_request(caller, receive, send)

    async def _admit_request(
        self, scope: Scope, headers: Headers
    ) -> tuple[McpServer, McpCaller] | Response:
        """Return the server and the authenticated caller, or the response that rejects them."""
        if not self._is_origin_allowed(headers):
            message = "The request's Origin is not listed in SALESGRAPH_CORS_ORIGINS."
            return _create_error_response(403, message)
        try:
            server = await self._load_server()
        except ImportError as error:
            return _create_error_response(501, f"{_MISSING_SDK_MESSAGE} ({error.name} is missing.)")
        authorization = headers.get(b"authorization", b"").decode("latin-1")
        try:
            return server, await authenticate_caller(self._service, scope, authorization)
        except ApiError as error:
            self._service.metrics.errors.labels(error.code).inc()
            response = _create_error_response(get_error_status(error, JSON_MEDIA_TYPE), str(error))
            response.raw_headers += get_error_headers(error)
            return response

    async def _load_server(self) -> McpServer:
        if self._server is None:
            # The import is slow enough to delay the worker's other requests.
            await asyncio.to_thread(import_module, "salesgraph.mcp.server")
            self._server = McpServer(self._service.limits.max_body_bytes)
        return self._server

    def _is_origin_allowed(self, headers: Headers) -> bool:
        """Return whether the request has no Origin, a listed one, or this loopback server's own.

        Any Host is accepted, because a proxy may set it. An Origin that equals another Host is
        not trusted, because the two are also equal under DNS rebinding.
        """
        if b"origin" not in headers:
            return True
        origin = headers[b"origin"].decode("latin-1")
        allowed_origins = self._service.settings.cors_origins
        if origin in allowed_origins or "*" in allowed_origins:
            return True
        host = headers.get(b"host", b"").decode("latin-1")
        is_same_origin = origin in (f"http://{host}", f"https://{host}")
        return is_same_origin and _LOOPBACK_HOST_PATTERN.fullmatch(host) is not None


def _create_error_response(status: int, message: str) -> Response:
    error = {"code": _SERVER_ERROR_CODE, "message": message}
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status)
