"""The arguments, results and restrictions of each tool."""

import json
import re

import pytest
from graphql import parse

from salesgraph.mcp.overview import GUIDE, MAX_ORG_TOKENS, estimate_token_count
from tests.support.mcp_client import ACCEPT_HEADERS, call_tool, get_tool_error, post_message

CREATE_CUSTOMER = 'mutation { createCustomer(input: { name: "A" }) { __typename } }'
ADMINISTRATION_FIELDS = [
    'erase(id: "customer:a") { deletedIds }',
    'createToken(repId: "rep:admin") { token }',
    'revokeToken(tokenId: "1")',
    'adoptTokens(creatorId: "rep:admin")',
    'createWebhook(url: "https://receiver.invalid/") { __typename }',
    'updateWebhook(webhookId: "1", input: { isPaused: true }) { __typename }',
    'rotateWebhookSecret(webhookId: "1") { __typename }',
    'skipWebhookEvent(webhookId: "1", eventId: "1") { __typename }',
    'deleteWebhook(webhookId: "1")',
]


def count_customers(org):
    return org.admin("{ customers { totalCount } }")["customers"]["totalCount"]


def test_every_example_and_name_in_the_overview_is_valid(org):
    ana = org.add_rep("ana")
    variables = {"id": ana.create("Initiative")}
    overview = call_tool(ana, "describe_schema")
    examples = re.findall(r"```graphql\n(.*?)```", overview, re.S)
    assert len(examples) == 8
    for example in examples:
        call_tool(ana, f"run_{example.split()[0]}", query=example, variables=variables)
    names = re.findall(r"`([A-Z][\w.]*)`", GUIDE)
    assert len(names) > 20
    for name in names:
        assert parse(call_tool(ana, "describe_schema", type_names=[name])).definitions


def test_overview_lists_steps_and_field_definitions(org):
    step_id = org.admin.create("PipelineStep", name='Demo\n## "x"', stage="QUALIFIED", probability=40, position=1)
    options = [{"value": "gold", "label": "Top tier"}, {"value": "tin", "label": "Tin", "isRetired": True}]
    definition = {"recordType": "CUSTOMER", "key": "tier", "type": "CHOICE", "options": options, "isRequired": True}
    org.admin.create("FieldDefinition", name="Tier", **definition)
    lines = call_tool(org.add_rep("ana"), "describe_schema").splitlines()
    assert f'{step_id} "Demo\\n## \\"x\\"" QUALIFIED 40%' in lines
    assert 'CUSTOMER tier "Tier" CHOICE required: "gold" ("Top tier")' in lines


@pytest.mark.parametrize("label", ["Commercial approval", "商談の承認" * 20], ids=["english", "japanese"])
def test_overview_of_a_large_org_is_bounded(org, label):
    options = [{"value": f"v{index}", "label": f"{label} {index}"} for index in range(20)]
    for index in range(40):
        org.admin.create("PipelineStep", name=f"{index} {label}", stage="PROSPECT", position=index)
        definition = {"recordType": "INITIATIVE", "key": f"key{index}", "type": "CHOICE", "options": options}
        org.admin.create("FieldDefinition", name=f"{index} {label}", **definition)
    overview = call_tool(org.admin, "describe_schema")
    assert len(GUIDE) < 4_500
    assert estimate_token_count(overview.removeprefix(GUIDE)) < MAX_ORG_TOKENS + 150
    queries = re.findall(r"more are omitted. Query `(.*)`", overview)
    assert [next(iter(org.admin(query).values()))["totalCount"] for query in queries] == [40, 40]


def test_type_names_select_types_and_fields(org):
    sdl = call_tool(org.admin, "describe_schema", type_names=["Money", "Query.funnel", "Money"])
    money, query = parse(sdl).definitions
    assert [field.name.value for field in (*money.fields, *query.fields)] == ["amount", "currency", "funnel"]
    assert query.fields[0].description
    sdl = call_tool(org.admin, "describe_schema", type_names=["Query", "Mutation"])
    assert "Descriptions are omitted" in sdl and '"""' not in sdl
    assert len(parse(sdl).definitions[0].fields) > 20


@pytest.mark.parametrize(
    ("name", "arguments", "expected_message"),
    [
        ("describe_schema", {"type_names": ["Initative"]}, "Similar names: Initiative"),
        ("describe_schema", {"type_names": ["Query.funel"]}, "Similar names: Query.funnel"),
        ("describe_schema", {"type_names": ["Stage.WON"]}, "not in the schema"),
        ("describe_schema", {"type_names": ["Money"] * 21}, "at most 20"),
        ("describe_schema", {"type_names": "Money"}, "`$.type_names`"),
        ("search_records", {}, "missing required field `text`"),
        ("run_query", {"query": "{ viewer { id } }", "vars": {}}, "unknown field `vars`"),
        ("run_query", {"query": "{ viewer { id } }", "variables": "{}"}, "not a JSON object"),
        ("run_query", {"query": "{ viewer { nam } }"}, "Did you mean 'name'"),
        ("run_query", {"query": CREATE_CUSTOMER}, "Use `run_mutation`"),
        ("run_sql", {}, "Use one of: describe_schema"),
    ],
)
def test_invalid_call_names_the_cause(org, name, arguments, expected_message):
    assert expected_message in call_tool(org.admin, name, is_error=True, **arguments)
    assert count_customers(org) == 0


def test_read_only_token_neither_lists_nor_runs_mutations(org):
    data = org.admin('mutation { createToken(repId: "rep:admin", readOnly: true) { token } }')
    client = org.server.client(data["createToken"]["token"])
    tools = post_message(client).json()["result"]["tools"]
    assert [tool["name"] for tool in tools] == ["describe_schema", "search_records", "run_query"]
    assert get_tool_error(client, "run_mutation", query=CREATE_CUSTOMER)["extensions"]["code"] == "FORBIDDEN"
    assert count_customers(org) == 0


def test_administration_is_refused_also_through_aliases_and_fragments(org):
    org.admin.create("Customer", id="customer:a")
    mutation_fields = org.admin('{ __type(name: "Mutation") { fields { name } } }')["__type"]["fields"]
    expected_names = {field["name"] for field in mutation_fields if re.search("^erase|Token|Webhook", field["name"])}
    assert {field.partition("(")[0] for field in ADMINISTRATION_FIELDS} == expected_names
    for field in ADMINISTRATION_FIELDS:
        for query in f"mutation {{ {field} }}", f"mutation {{ ...F }} fragment F on Mutation {{ alias: {field} }}":
            error = get_tool_error(org.admin, "run_mutation", query=query)
            assert error["extensions"]["code"] == "FORBIDDEN"
            assert "An MCP client may not" in error["message"]
    assert count_customers(org) == 1


def test_large_response_is_an_error_that_says_how_to_narrow_it(org):
    deal_id = org.admin.create("Initiative", description="x" * 1000)
    selection = " ".join(f"copy{index}: description" for index in range(39))
    assert len(call_tool(org.admin, "run_query", query=f"{{ initiatives {{ nodes {{ {selection} }} }} }}")) > 39_000
    selection += " description"
    error = get_tool_error(org.admin, "run_query", query=f"{{ initiatives {{ nodes {{ {selection} }} }} }}")
    assert "over the limit of 40,000. Narrow the query" in error["message"]
    query = (
        f'mutation {{ updateInitiative(id: "{deal_id}", input: {{ name: "B" }}) {{ initiative {{ {selection} }} }} }}'
    )
    assert "ran successfully. Do not repeat it" in get_tool_error(org.admin, "run_mutation", query=query)["message"]
    assert org.admin("{ initiatives { nodes { name } } }")["initiatives"]["nodes"] == [{"name": "B"}]


def test_number_in_variables_keeps_every_digit(org):
    query = 'mutation($amount: Decimal!) { createInitiative(input: { name: "A", value: { amount: $amount } }) '
    query += "{ initiative { value { amount } } } }"
    parameters = {"name": "run_mutation", "arguments": {"query": query, "variables": {"amount": "AMOUNT"}}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": parameters})
    headers = ACCEPT_HEADERS | org.admin.headers | {"Content-Type": "application/json"}
    body = body.replace('"AMOUNT"', "900719925474099.37")
    response = org.server.http.post(f"{org.server.base_url}/mcp", content=body, headers=headers)
    assert '"amount":"900719925474099.37"' in response.json()["result"]["content"][0]["text"]
