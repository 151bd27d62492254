"""The ASGI application of one graph: its routes and middleware."""

from collections.abc import Awaitable, Sequence

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send, StatelessLifespan
from starlette.websockets import WebSocket

from salesgraph.errors import UnavailableError
from salesgraph.web import compression
from salesgraph.web.http import GRAPHIQL_DIRECTORY, GraphQLEndpoint
from salesgraph.web.service import Service
from salesgraph.web.websocket import WebSocketConnection

GRAPHQL_PATH = "/graphql"


class Application:
    """Sends `POST /graphql` to `endpoint`, and every other request to `starlette_app`."""

    def __init__(
        self, endpoint: GraphQLEndpoint, starlette_app: Starlette, cors_origins: Sequence[str]
    ) -> None:
        self.endpoint = endpoint
        self.uses_cors = bool(cors_origins)
        self._starlette_app = starlette_app
        self._handle_request: ASGIApp = self._dispatch_request
        if cors_origins:
            self._handle_request = CORSMiddleware(
                self._dispatch_request,
                allow_origins=cors_origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After", "X-Request-Id"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handle_request(scope, receive, send)

    def _dispatch_request(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        # The endpoint handles its own errors and compression, so a POST bypasses the middleware.
        path = scope.get("root_path", "") + GRAPHQL_PATH
        if scope.get("method") == "POST" and scope["path"] == path:
            return self.endpoint(scope, receive, send)
        return self._starlette_app(scope, receive, send)


def create_app(
    service: Service, lifespan: StatelessLifespan[Starlette], mcp_endpoint: ASGIApp
) -> Application:
    async def serve_websocket(websocket: WebSocket) -> None:
        await WebSocketConnection(service, websocket).serve()

    async def check_readiness(_: Request) -> Response:
        try:
            await service.database.ping()
        except UnavailableError:
            return PlainTextResponse("Redis is not responding\n", 503)
        return PlainTextResponse("ok\n")

    def get_metrics(_: Request) -> Response:
        return Response(service.metrics.render_exposition(), media_type=CONTENT_TYPE_LATEST)

    endpoint = GraphQLEndpoint(service)
    routes = [
        Route(GRAPHQL_PATH, endpoint),
        WebSocketRoute(GRAPHQL_PATH, serve_websocket),
        Route("/mcp", mcp_endpoint),
        Route("/healthz", lambda _: PlainTextResponse("ok\n")),
        Route("/readyz", check_readiness),
        Route("/metrics", get_metrics),
        Route("/", lambda _: RedirectResponse("graphql")),
        Mount("/graphiql", StaticFiles(directory=GRAPHIQL_DIRECTORY)),
    ]
    middleware = [Middleware(compression.create_middleware)]
    starlette_app = Starlette(routes=routes, middleware=middleware, lifespan=lifespan)
    return Application(endpoint, starlette_app, service.settings.cors_origins)
