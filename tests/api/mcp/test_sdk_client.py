"""The SDK's own client, with each protocol version."""

import asyncio
import json
import logging
import re

import httpx2
import pytest
import strawberry
from starlette.applications import Starlette
from starlette.routing import Mount

from salesgraph import Context, SalesGraph, Settings
from tests.support.graphs import create_org
from tests.support.mcp_client import CLIENT_MODES, connect_sdk_client

pytestmark = pytest.mark.parametrize("protocol_version", CLIENT_MODES)


async def get_text(client, name, is_error=False, **arguments):
    result = await client.call_tool(name, arguments)
    assert result.is_error is is_error, result
    return result.content[0].text


def test_rep_learns_the_schema_runs_a_report_and_logs_a_call(org, protocol_version, caplog):
    ana, bob = org.add_rep("ana"), org.add_rep("bob")
    deal_id = ana.create("Initiative", name="Harbour renewal", value={"amount": "1200.50"})
    hidden_id = bob.create("Initiative", name="Harbour confidential", value={"amount": "777777"})
    bob.create("Activity", name="Harbour confidential call", kind="CALL", initiativeId=hidden_id)

    async def run_session():
        async with connect_sdk_client(f"{org.server.base_url}/mcp", ana.token, protocol_version) as client:
            tool_names = [tool.name for tool in (await client.list_tools()).tools]
            assert tool_names == ["describe_schema", "search_records", "run_query", "run_mutation"]
            # Every operation in this session comes from the overview.
            overview = await get_text(client, "describe_schema")
            examples = {match[2]: match[1] for match in re.finditer(r"```graphql\n(\w+ (\w+).*?)```", overview, re.S)}
            assert "id rep:ana, role REP" in overview
            assert "  CALL\n" in await get_text(client, "describe_schema", type_names=["ActivityKind"])

            report = json.loads(await get_text(client, "run_query", query=examples["OpenPipeline"]))
            assert report["data"]["initiatives"]["groups"] == [
                {"key": ["PROSPECT"], "count": 1, "total": {"amount": "1200.50", "currency": "USD"}}
            ]
            (record,) = json.loads(await get_text(client, "search_records", text="harbour"))["data"]["search"]
            assert (record["__typename"], record["id"]) == ("Initiative", deal_id)
            variables = {"id": record["id"], "notes": "Wants two options."}
            await get_text(client, "run_mutation", query=examples["LogCall"], variables=variables)

            hidden = {"id": hidden_id}
            response = await get_text(client, "run_query", query=examples["Deal"], variables=hidden)
            assert json.loads(response) == {"data": {"initiative": None}}
            for name in "LogCall", "AdvanceDeal":
                response = await get_text(client, "run_mutation", True, query=examples[name], variables=hidden)
                assert json.loads(response)["errors"][0]["extensions"]["code"] == "NOT_FOUND"
            assert "confidential" not in overview

    with caplog.at_level(logging.DEBUG):
        asyncio.run(run_session())
    assert any(record.name.startswith("mcp.server") for record in caplog.records)
    assert ana.token not in caplog.text
    assert ana("{ activities { nodes { kind body history { nodes { via actor { id } } } } } }")["activities"] == {
        "nodes": [
            {
                "kind": "CALL",
                "body": "Wants two options.",
                "history": {"nodes": [{"via": "mcp", "actor": {"id": "rep:ana"}}]},
            }
        ]
    }


@strawberry.type
class ForwardingMutation:
    @strawberry.mutation
    async def forward(self, info: strawberry.Info[Context], document: str) -> str:
        await info.context.execute(document)
        return info.context.request.url.path


@pytest.fixture(scope="module")
def graph(redis_url):
    return SalesGraph(mutation=ForwardingMutation, settings=Settings(redis_url=redis_url))


def test_mounted_graph_restricts_operations_of_user_mutations(graph, redis_url, protocol_version):
    token = create_org(redis_url)
    app = Starlette(routes=[Mount("/crm", graph)], lifespan=graph.lifespan)
    query = "mutation($document: String!) { forward(document: $document) }"
    create_customer = 'mutation { createCustomer(input: { id: "customer:a", name: "A" }) { __typename } }'
    forbidden_documents = [
        'mutation { erase(id: "customer:a") { deletedIds } }',
        'mutation { createToken(repId: "rep:admin") { token } }',
        'mutation { deleteWebhook(webhookId: "1") }',
    ]

    async def run_session():
        transport = httpx2.ASGITransport(app)
        async with (
            app.router.lifespan_context(app),
            connect_sdk_client("http://crm.test/crm/mcp", token, protocol_version, transport) as client,
        ):
            response = await get_text(client, "run_mutation", query=query, variables={"document": create_customer})
            assert json.loads(response) == {"data": {"forward": "/crm/mcp"}}
            for document in forbidden_documents:
                response = await get_text(client, "run_mutation", True, query=query, variables={"document": document})
                assert "An MCP client may not" in response
            return await graph.execute('{ customer(id: "customer:a") { history { nodes { via } } } }', token=token)

    assert asyncio.run(run_session()) == {"data": {"customer": {"history": {"nodes": [{"via": "mcp"}]}}}}
