"""Authentication, Origin validation, limits and the optional import of `/mcp`."""

import subprocess
import sys

import pytest

from salesgraph.web import rate_limit
from tests.support.harness import Org, Server
from tests.support.in_process_server import InProcessServer
from tests.support.issuer import Issuer
from tests.support.mcp_client import ACCEPT_HEADERS, call_tool, get_tool_error, post_message


def test_every_method_requires_a_valid_token(org):
    ana = org.add_rep("ana")
    assert post_message(ana).status_code == 200
    org.admin.update(ana.id, active=False)
    for client in ana, org.server.client(None), org.server.client("invalid"):
        for method in "initialize", "tools/list", "tools/call":
            response = post_message(client, method)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_sign_on_token_writes_via_mcp(tmp_path, redis_url):
    with Issuer() as issuer:
        settings = {"oidc_issuer": issuer.url, "oidc_audience": issuer.audience, "oidc_org": "mcp-sign-on"}
        with InProcessServer(tmp_path, redis_url=redis_url, **settings) as server:
            ana = Org(server, "mcp-sign-on").add_rep("ana")
            query = 'mutation { createInitiative(input: { name: "A" }) { __typename } }'
            call_tool(server.client(issuer.issue_token(email="ana@example.com")), "run_mutation", query=query)
            data = ana("{ initiatives { nodes { history { nodes { via } } } } }")
            assert data["initiatives"]["nodes"] == [{"history": {"nodes": [{"via": "mcp"}]}}]


@pytest.mark.parametrize(
    ("host", "origin", "expected_status"),
    [
        ("crm.example.com", None, 200),
        ("crm.example.com", "https://app.example.com", 200),
        ("localhost:8000", "http://localhost:8000", 200),
        ("localhost:8000", "http://localhost:9000", 403),
        ("localhost:8000", "null", 403),
        ("other.example.com", "http://other.example.com", 403),
        ("localhost.example.com", "http://localhost.example.com", 403),
    ],
)
def test_origin_is_validated(org, serve, host, origin, expected_status):
    client = org.admin.with_server(serve(cors_origins="https://app.example.com"))
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    assert post_message(client, headers=headers).status_code == expected_status


def test_get_opens_no_stream(org):
    response = org.server.http.get(f"{org.server.base_url}/mcp", headers=ACCEPT_HEADERS | org.admin.headers)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


def test_each_request_counts_once_toward_the_shared_rate_limit(org, serve, monkeypatch):
    client = org.admin.with_server(serve(rate_limit=1))
    monkeypatch.setattr(rate_limit, "monotonic", lambda: 1000.0)
    for _ in range(rate_limit.BURST_SECONDS + 1):
        call_tool(client, "run_query", query="{ viewer { id } }")
    response = post_message(client)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert client.get_error("{ viewer { id } }")["code"] == "RATE_LIMITED"


def test_request_limits_apply(org, serve):
    client = org.admin.with_server(serve(max_body_bytes=2000, max_page=5))
    assert post_message(client, parameters={"cursor": "x" * 2000}).status_code == 413
    error = get_tool_error(client, "run_query", query="{ reps(first: 6) { nodes { id } } }")
    assert error["extensions"]["code"] == "LIMIT_EXCEEDED"
    assert "rep:admin" in call_tool(client, "search_records", text="admin")
    assert "rep:admin" in call_tool(client, "describe_schema")


def test_without_the_extra_the_response_says_what_to_install(org, tmp_path, redis_url):
    setup_code = "import sys; sys.modules['mcp'] = None; sys.modules.pop('salesgraph.mcp.server', None)"
    with Server(tmp_path, redis_url=redis_url, setup_code=setup_code) as server:
        response = post_message(server.client(None))
        assert response.status_code == 501
        assert "pip install 'salesgraph[mcp]'" in response.json()["error"]["message"]
        assert org.admin.with_server(server)("{ viewer { id } }") == {"viewer": {"id": "rep:admin"}}


def test_creating_the_app_does_not_import_the_sdk():
    code = "import sys, salesgraph; salesgraph.SalesGraph()._app; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "salesgraph.mcp.endpoint" in module_names
    assert {"mcp", "mcp_types"}.isdisjoint(module_names)
