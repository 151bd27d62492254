"""MCP clients: the SDK's own, and plain JSON-RPC over HTTP."""

import json
from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

CLIENT_MODES = {"2025-11-25": "legacy", "2026-07-28": "auto"}
ACCEPT_HEADERS = {"Accept": "application/json, text/event-stream"}


@asynccontextmanager
async def connect_sdk_client(url, token, protocol_version="2026-07-28", transport=None):
    headers = {"Authorization": f"Bearer {token}"}
    async with (
        httpx2.AsyncClient(headers=headers, transport=transport, trust_env=False, verify=False, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), mode=CLIENT_MODES[protocol_version]) as client,
    ):
        assert client.protocol_version == protocol_version
        yield client


def post_message(client, method="tools/list", parameters=None, headers=None):
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters or {}}
    all_headers = ACCEPT_HEADERS | client.headers | (headers or {})
    return client.server.http.post(f"{client.server.base_url}/mcp", json=message, headers=all_headers)


def call_tool(client, name, /, *, is_error=False, **arguments):
    """Assert that the result's `isError` equals `is_error`, and return its text."""
    result = post_message(client, "tools/call", {"name": name, "arguments": arguments}).json()["result"]
    (content,) = result["content"]
    assert result["isError"] is is_error, content
    return content["text"]


def get_tool_error(client, name, /, **arguments):
    """Return the first GraphQL error of a tool call that fails."""
    return json.loads(call_tool(client, name, is_error=True, **arguments))["errors"][0]
