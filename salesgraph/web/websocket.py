"""GraphQL over WebSocket, using the `graphql-transport-ws` protocol."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from salesgraph import logs
from salesgraph.auth.authentication import Credential
from salesgraph.errors import ApiError, UnauthenticatedError
from salesgraph.execution.errors import convert_to_client_error, format_error, log_internal_errors
from salesgraph.execution.operations import Response
from salesgraph.limits import create_limit_error
from salesgraph.web.requests import GraphQLParameters, Request, decode_parameters, encode_message
from salesgraph.web.service import Service

SUBPROTOCOL = "graphql-transport-ws"
# How long a connection may stay open without a valid token, and the timeout for closing it.
GRACE_PERIOD_SECONDS = 10
MAX_INIT_PAYLOAD_BYTES = 64 * 1024

# uvicorn raises RuntimeError for a socket that it has closed itself after a ping timeout.
_DISCONNECT_ERRORS = WebSocketDisconnect, RuntimeError


class ClientMessage(msgspec.Struct):
    """A `graphql-transport-ws` message from the client, with its payload still encoded."""

    type: str
    id: str | None = None
    payload: msgspec.Raw = msgspec.Raw(b"null")


class CloseConnectionError(Exception):
    """Raised to close the connection with a WebSocket close `code` and `reason`."""

    def __init__(self, code: int, reason: str) -> None:
        self.code = code
        self.reason = reason


class WebSocketConnection:
    """One client's connection, which can run several operations concurrently."""

    def __init__(self, service: Service, websocket: WebSocket) -> None:
        self.service = service
        self.websocket = websocket
        self.is_acknowledged = False
        self.credential: Credential | None = None
        self.operation_tasks: dict[str, asyncio.Task[None]] = {}
        self.authentication_timeout = asyncio.timeout(GRACE_PERIOD_SECONDS)

    async def serve(self) -> None:
        scope = self.websocket.scope
        logs.RequestIdGenerator().assign_id(dict(scope["headers"]).get(b"x-request-id"))
        if SUBPROTOCOL not in scope["subprotocols"]:
            await self.websocket.accept()
            await self._close_connection(4406, f"The subprotocol must be {SUBPROTOCOL}")
            return
        await self.websocket.accept(SUBPROTOCOL)
        try:
            await self._receive_messages()
        except CloseConnectionError as close:
            await self._close_connection(close.code, close.reason)
        except WebSocketDisconnect:
            pass
        except Exception as error:
            client_error = convert_to_client_error(error)
            log_internal_errors([client_error])
            await self._close_connection(4500, client_error.message)
        finally:
            self._cancel_operations()

    def _cancel_operations(self) -> None:
        for task in self.operation_tasks.values():
            task.cancel()

    async def _close_connection(self, code: int, reason: str) -> None:
        self._cancel_operations()
        with suppress(*_DISCONNECT_ERRORS, TimeoutError):
            async with asyncio.timeout(GRACE_PERIOD_SECONDS):
                await self.websocket.close(code, reason)

    async def _receive_messages(self) -> None:
        try:
            async with self.authentication_timeout:
                while True:
                    await self._receive_message()
        except TimeoutError:
            if self.is_acknowledged:
                raise CloseConnectionError(4403, "Forbidden") from None
            raise CloseConnectionError(4408, "Connection initialisation timeout") from None

    async def _receive_message(self) -> None:
        frame = await self.websocket.receive()
        if frame["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        try:
            message = msgspec.json.decode(frame.get("text") or "", type=ClientMessage)
            await self._handle_message(message)
        except msgspec.DecodeError, RecursionError:
            raise CloseConnectionError(4400, "Invalid message") from None

    async def _handle_message(self, message: ClientMessage) -> None:
        match message.type, message.id:
            case "connection_init", _ if len(message.payload) <= MAX_INIT_PAYLOAD_BYTES:
                payload = msgspec.json.decode(message.payload, type=dict[str, Any] | None)
                await self._initialize_connection(payload or {})
            case "ping", _:
                await self._send_message({"type": "pong"})
            case "pong", _:
                pass
            case "subscribe", str(operation_id):
                await self._start_operation(operation_id, message.payload)
            case "complete", str(operation_id):
                if operation_id in self.operation_tasks:
                    self.operation_tasks.pop(operation_id).cancel()
            case _:
                raise CloseConnectionError(4400, "Invalid message")

    async def _initialize_connection(self, payload: dict[str, Any]) -> None:
        """Handle `connection_init`. An invalid token closes the connection.

        Without a token, the client may only introspect, and only for `GRACE_PERIOD_SECONDS`.
        """
        if self.is_acknowledged:
            raise CloseConnectionError(4429, "Too many initialisation requests")
        if isinstance(payload.get("headers"), dict):
            payload |= payload["headers"]
        parameters = {name.lower(): value for name, value in payload.items()}
        if parameters.get("authorization"):
            await self._authenticate_connection(str(parameters["authorization"]))
            self.authentication_timeout.reschedule(None)
        self.is_acknowledged = True
        await self._send_message({"type": "connection_ack"})

    async def _authenticate_connection(self, authorization: str) -> None:
        try:
            request = Request(authorization=authorization, is_rate_limited=False)
            state = await self.service.open_request_state(request)
            await state.authenticate_in_snapshot()
        except UnauthenticatedError:
            raise CloseConnectionError(4403, "Forbidden") from None
        except ApiError:
            raise CloseConnectionError(1013, "Try again later") from None
        self.credential = state.credential

    async def _start_operation(self, operation_id: str, payload: msgspec.Raw) -> None:
        if not self.is_acknowledged:
            raise CloseConnectionError(4401, "Unauthorized")
        if operation_id in self.operation_tasks:
            raise CloseConnectionError(4409, "Subscriber already exists")
        parameters = decode_parameters(payload)
        max_operations = self.service.limits.max_subscriptions
        if self.credential is None:
            # Limit an unauthenticated client to one operation: read no message until it finishes.
            await self._run_operation(operation_id, parameters)
        elif len(self.operation_tasks) < max_operations:
            task = asyncio.create_task(self._run_operation(operation_id, parameters))
            self.operation_tasks[operation_id] = task
        else:
            description = f"This socket has {max_operations} operations running"
            hint = "Complete one of them first."
            limit_error = create_limit_error(description, "max_subscriptions", hint)
            errors = [format_error(convert_to_client_error(limit_error))]
            await self._send_message({"type": "error", "id": operation_id, "payload": errors})

    async def _run_operation(self, operation_id: str, parameters: GraphQLParameters) -> None:
        send_event = partial(self._send_event, operation_id)
        request = Request(self.websocket.scope, parameters, self.credential, send_event=send_event)
        response = await self.service.handle_request(request)
        if request.failure:
            is_unauthenticated = isinstance(request.failure, UnauthenticatedError)
            if is_unauthenticated and self.authentication_timeout.when() is None:
                deadline = asyncio.get_running_loop().time() + GRACE_PERIOD_SECONDS
                self.authentication_timeout.reschedule(deadline)
            errors = response.get("errors", [])
            await self._send_message({"type": "error", "id": operation_id, "payload": errors})
        else:
            await self._send_message({"type": "next", "id": operation_id, "payload": response})
            await self._send_message({"type": "complete", "id": operation_id})
        # The operation counts toward `max_subscriptions` until its last message has been sent.
        self.operation_tasks.pop(operation_id, None)

    async def _send_event(self, operation_id: str, response: Response) -> None:
        if "errors" in response:
            response = self.service.format_errors(response)
        await self._send_message({"type": "next", "id": operation_id, "payload": response})

    async def _send_message(self, message: dict[str, Any]) -> None:
        """Send `message`, waiting while the client is not reading.

        A disconnection is ignored here, because `serve` detects it and cancels the operations.
        """
        if self.websocket.application_state is WebSocketState.CONNECTED:
            with suppress(*_DISCONNECT_ERRORS):
                await self.websocket.send_text(encode_message(message).decode())
