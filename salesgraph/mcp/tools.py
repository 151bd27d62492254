"""The four tools: their descriptions, arguments and implementations."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from salesgraph.errors import BadInputError
from salesgraph.execution.operations import Response
from salesgraph.mcp.caller import McpCaller
from salesgraph.mcp.overview import ORG_QUERY, render_overview
from salesgraph.mcp.sdl import print_definitions
from salesgraph.schema.api import get_graphql_schema
from salesgraph.web.requests import (
    GraphQLParameters,
    convert_to_builtins,
    encode_message,
    encode_variables,
)

MAX_RESPONSE_BYTES = 40_000
MAX_SEARCH_RESULTS = 25

_SEARCH_QUERY = """query ($text: String!, $first: Int!) {
  search(text: $text, first: $first) {
    __typename id name
    ... on Contact { email employer: customer { id name } }
    ... on Initiative { stage customer { id name } }
  }
}"""
_NARROWING_HINT = (
    "Narrow the query: select fewer fields, add a `filter`, page with a smaller `first` and "
    "`after`, or aggregate with `totalCount` or `groups` instead of listing `nodes`."
)


class ToolResult(NamedTuple):
    text: str
    is_error: bool = False


class DescribeArguments(msgspec.Struct, forbid_unknown_fields=True):
    type_names: list[str] | None = None


class SearchArguments(msgspec.Struct, forbid_unknown_fields=True):
    text: str


class OperationArguments(msgspec.Struct, forbid_unknown_fields=True):
    query: str
    variables: msgspec.Raw = msgspec.Raw()


class Tool(NamedTuple):
    description: str
    input_schema: dict[str, Any]
    arguments_type: type[msgspec.Struct]
    handler: Callable[[McpCaller, Any], Awaitable[ToolResult]]
    is_read_only: bool = True


async def call_tool(caller: McpCaller, tool_name: str, arguments_json: bytes) -> ToolResult:
    """Run a tool. Invalid input raises BadInputError or msgspec.DecodeError."""
    if tool_name not in TOOLS:
        raise BadInputError(f"Unknown tool {tool_name[:100]!r}. Use one of: {', '.join(TOOLS)}.")
    tool = TOOLS[tool_name]
    return await tool.handler(caller, msgspec.json.decode(arguments_json, type=tool.arguments_type))


async def _describe_schema(caller: McpCaller, arguments: DescribeArguments) -> ToolResult:
    schema = get_graphql_schema(caller.service.schema)
    if arguments.type_names:
        return ToolResult(print_definitions(schema, arguments.type_names, MAX_RESPONSE_BYTES))
    response = await caller.execute_operation(GraphQLParameters(ORG_QUERY))
    if "errors" in response:
        return _encode_response(response)
    return ToolResult(render_overview(schema, convert_to_builtins(response)["data"]))


async def _search_records(caller: McpCaller, arguments: SearchArguments) -> ToolResult:
    page_size = min(MAX_SEARCH_RESULTS, caller.service.limits.max_page)
    variables = encode_variables({"text": arguments.text, "first": page_size})
    response = await caller.execute_operation(GraphQLParameters(_SEARCH_QUERY, variables=variables))
    return _encode_response(response, "Search for more specific `text`.")


async def _run_operation(
    caller: McpCaller, arguments: OperationArguments, *, allows_mutation: bool
) -> ToolResult:
    parameters = GraphQLParameters(arguments.query, variables=arguments.variables)
    response = await caller.execute_operation(parameters, allows_mutation=allows_mutation)
    if not allows_mutation or "data" not in response:
        return _encode_response(response)
    outcome = "with errors, so it may be partly applied" if "errors" in response else "successfully"
    hint = f"The operation ran {outcome}. Do not repeat it: read the result with `run_query`. "
    return _encode_response(response, hint + _NARROWING_HINT)


def _encode_response(response: Response, size_hint: str = _NARROWING_HINT) -> ToolResult:
    """Return `response` as JSON, or an error with `size_hint` if it is too large."""
    body = encode_message(response)
    if len(body) <= MAX_RESPONSE_BYTES:
        return ToolResult(body.decode(), is_error="errors" in response)
    message = f"The response is {len(body):,} bytes, over the limit of {MAX_RESPONSE_BYTES:,}."
    size_error = {"message": f"{message} {size_hint}", "extensions": {"code": "LIMIT_EXCEEDED"}}
    error_messages = [{"message": error["message"]} for error in response.get("errors", [])[:3]]
    body = encode_message({"errors": [size_error, *error_messages]})
    return ToolResult(body.decode(), is_error=True)


def _build_input_schema(*required_names: str, **properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(required_names),
        "additionalProperties": False,
    }


_OPERATION_SCHEMA = _build_input_schema(
    "query",
    query={"type": "string", "description": "A GraphQL document with one operation."},
    variables={"type": "object", "description": "The values of the operation's variables."},
)

TOOLS = {
    "describe_schema": Tool(
        "Describes the GraphQL API. Call it first without arguments, for an overview with examples "
        "and the org's pipeline steps and custom fields. With `type_names`, it returns their SDL.",
        _build_input_schema(
            type_names={
                "type": "array",
                "items": {"type": "string"},
                "description": "Names such as `InitiativeFilter`, or `Query.funnel` for one field.",
            }
        ),
        DescribeArguments,
        _describe_schema,
    ),
    "search_records": Tool(
        "Finds records of any type by name, email, phone or external id. Returns the type, id and "
        f"name of up to {MAX_SEARCH_RESULTS} records.",
        _build_input_schema(
            "text",
            text={"type": "string", "description": "Terms that must each match a word's start."},
        ),
        SearchArguments,
        _search_records,
    ),
    "run_query": Tool(
        "Runs a GraphQL query as the user, and returns the response as JSON. "
        f"A response over {MAX_RESPONSE_BYTES:,} bytes is an error.",
        _OPERATION_SCHEMA,
        OperationArguments,
        partial(_run_operation, allows_mutation=False),
    ),
    "run_mutation": Tool(
        "Runs a GraphQL mutation as the user, and returns the response as JSON. "
        "It refuses `erase`, and the management of tokens and webhooks.",
        _OPERATION_SCHEMA,
        OperationArguments,
        partial(_run_operation, allows_mutation=True),
        is_read_only=False,
    ),
}
