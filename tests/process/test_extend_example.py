"""`examples/extend`, run from the installed wheel as a user would run it."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace
from uuid import uuid4

import httpx
import pytest

from tests.support import REPOSITORY_ROOT
from tests.support.devices import Device
from tests.support.fork_server import enable_forking
from tests.support.harness import Client, build_environment, connect_redis, find_free_port, run_cli, wait_until
from tests.support.wheels import build_wheel, copy_source

APP = "host:graph"
RECORDS = [
    {"id": "rep:ana", "name": "Ana", "email": "ana@example.com"},
    {"id": "rep:bob", "name": "Bob", "email": "bob@example.com"},
    {"id": "customer:1", "name": "Best", "tier": 1, "website": "best.example"},
    {"id": "customer:2", "name": "Usual"},
    {"id": "initiative:ana", "name": "Roof", "repId": "rep:ana", "productId": "product:tile"},
    *(
        {
            "id": f"lineItem:{key}",
            "name": key,
            "initiativeId": f"initiative:{rep_key}",
            "productId": f"product:{key}",
            "subtotal": {"amount": amount},
        }
        for key, rep_key, amount in [("tile", "ana", "300"), ("kit", "ana", "45"), ("nail", "bob", "2")]
    ),
    {"id": "product:tile", "name": "Roof tile", "sku": "T-100", "bundleId": "product:kit"},
    {"id": "product:nail", "name": "Nail", "bundleId": "product:kit"},
    {"id": "product:kit", "name": "Roof kit"},
    {"id": "initiative:bob", "name": "Wall", "repId": "rep:bob"},
    {"id": "project:ana", "name": "Roof", "initiativeId": "initiative:ana"},
    {"id": "project:bob", "name": "Wall", "initiativeId": "initiative:bob"},
    # Bob inspects both of Ana's warranties, and may see neither.
    {
        "id": "warranty:tiles",
        "name": "Tiles",
        "cover": "FULL",
        "expiresOn": "2020-01-31",
        "serial": "T-1",
        "price": {"amount": "100.50"},
        "projectId": "project:ana",
        "inspectorId": "rep:bob",
    },
    {
        "id": "warranty:gutter",
        "name": "Gutter",
        "expiresOn": "2999-01-31",
        "price": {"amount": "20"},
        "projectId": "project:ana",
        "inspectorId": "rep:bob",
    },
    {
        "id": "warranty:paint",
        "name": "Paint",
        "expiresOn": "2998-01-31",
        "projectId": "project:bob",
        "inspectorId": "rep:ana",
    },
]


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    """Make new processes import the installed wheel and a copy of the example."""
    wheel = build_wheel(copy_source(tmp_path_factory.mktemp("source")))
    site_directory = tmp_path_factory.mktemp("site")
    pip_arguments = ["install", "--quiet", "--no-index", "--no-deps", "--target", site_directory, wheel]
    subprocess.run([sys.executable, "-m", "pip", *pip_arguments], check=True)
    directory = tmp_path_factory.mktemp("example")
    shutil.copy(REPOSITORY_ROOT / "examples/extend/host.py", directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site_directory))
        patch.chdir(directory)
        enable_forking()
        yield SimpleNamespace(site_directory=site_directory, directory=directory)


@pytest.fixture(scope="module")
def host(installation, redis_url):
    port = find_free_port()
    base_url = f"http://127.0.0.1:{port}"
    log = installation.directory / "host.log"
    command = [sys.executable, "-m", "uvicorn", "host:app", "--port", str(port)]
    with log.open("w") as output, httpx.Client(timeout=60, trust_env=False) as http:
        process = subprocess.Popen(command, env=build_environment(redis_url=redis_url), stdout=output, stderr=output)

        def is_ready():
            assert process.poll() is None, log.read_text()
            return http.get(base_url).json() == {"graphql": "/sales/graphql"}

        def post_json(body, headers):
            return http.post(f"{base_url}/sales/graphql", json=body, headers=headers)

        try:
            wait_until(is_ready, "the host")
            yield SimpleNamespace(post_json=post_json, log_path=log)
        finally:
            process.terminate()
            process.wait(30)
    assert "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture(scope="module")
def org(host, installation, redis_url):
    """An org shared by the module. Each test must restore what it changes."""
    slug = f"t{uuid4().hex[:10]}"

    def run_command(*arguments, app=APP, org=slug, **options):
        return run_cli(*arguments, "--org", org, redis_url=redis_url, app=app, **options)

    create_arguments = ["org", "create", slug, "--name", "Acme", "--admin-email", "admin@example.com"]
    admin = Client(host, run_cli(*create_arguments, redis_url=redis_url, app=APP).stdout.strip())
    records_path = installation.directory / "records.jsonl"
    records_path.write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    run_command("import", records_path)

    def create_client(rep_id):
        data = admin("mutation($rep: ID!) { createToken(repId: $rep) { token } }", rep=rep_id)
        return Client(host, data["createToken"]["token"], rep_id)

    return SimpleNamespace(
        slug=slug, run=run_command, admin=admin, ana=create_client("rep:ana"), bob=create_client("rep:bob")
    )


def get_names(connection):
    return [node["name"] for node in connection["nodes"]]


def test_example_imports_only_installed_wheel(installation):
    script = """import host, sys
for name, module in sys.modules.items():
    if name.startswith("salesgraph"):
        print(module.__file__)"""
    files = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert files
    assert [file for file in files if not file.startswith(str(installation.site_directory))] == []


def test_custom_type_supports_filter_order_group_and_search(org):
    data = org.ana("""{
      full: warranties(filter: {cover: {eq: FULL}}) { nodes { name expired inspector { name } } }
      warranties(orderBy: EXPIRES_ON_DESC) {
        nodes { name }
        groups(by: COVER) { key count sum { amount currency } }
      }
      projects(filter: {warranties: {some: {serial: {eq: "T-1"}}}}) { nodes { name } }
      search(text: "gut", types: WARRANTY) { id }
    }""")
    assert data["full"]["nodes"] == [{"name": "Tiles", "expired": True, "inspector": {"name": "Bob"}}]
    assert get_names(data["warranties"]) == ["Gutter", "Tiles"]
    assert sorted(data["warranties"]["groups"], key=lambda group: group["key"]) == [
        {"key": ["FULL"], "count": 1, "sum": [{"amount": "100.50", "currency": "USD"}]},
        {"key": ["PARTS"], "count": 1, "sum": [{"amount": "20", "currency": "USD"}]},
    ]
    assert get_names(data["projects"]) == ["Roof"]
    assert data["search"] == [{"id": "warranty:gutter"}]


def test_line_items_are_grouped_by_the_root_of_their_product(org):
    data = org.ana("""{
      lineItems { groups(by: PRODUCT_ROOT) { key total { amount } } }
      initiatives(filter: {product: {root: {name: {eq: "Roof kit"}}}}) { nodes { product { sku root { name } } } }
      product(id: "product:kit") { components { nodes { name } } }
    }""")
    assert data["lineItems"]["groups"] == [{"key": ["product:kit"], "total": {"amount": "345"}}]
    assert data["initiatives"]["nodes"] == [{"product": {"sku": "T-100", "root": {"name": "Roof kit"}}}]
    assert get_names(data["product"]["components"]) == ["Roof tile", "Nail"]
    cycle = 'mutation { updateProduct(id: "product:kit", input: {bundleId: "product:tile"}) { __typename } }'
    assert org.admin.get_error(cycle)["code"] == "BAD_USER_INPUT"


def test_added_field_has_default_range_and_filter(org):
    data = org.ana("""{
      customers(orderBy: TIER_DESC) { nodes { tier } }
      best: customers(filter: {tier: {lt: 2}, website: {eq: "best.example"}}) { nodes { name } }
    }""")
    assert data["customers"]["nodes"] == [{"tier": 3}, {"tier": 1}]
    assert get_names(data["best"]) == ["Best"]
    error = org.admin.get_error('mutation { updateCustomer(id: "customer:1", input: {tier: 4}) { __typename } }')
    assert (error["code"], error["field"]) == ("BAD_USER_INPUT", "tier")


def test_host_resolvers_run_as_caller_and_are_traced(org, host):
    query = 'query Ending { warrantiesEnding(before: "3000-01-01") }'
    assert org.ana(query) == {"warrantiesEnding": 2}
    assert org.bob(query) == {"warrantiesEnding": 1}
    renew_mutation = 'mutation($days: Int!) { renewWarranty(id: "warranty:tiles", days: $days) }'
    assert org.bob(renew_mutation, days=1) == {"renewWarranty": None}
    assert org.ana(renew_mutation, days=1) == {"renewWarranty": "2020-02-01"}
    assert org.ana(renew_mutation, days=-1) == {"renewWarranty": "2020-01-31"}
    spans = host.log_path.read_text()
    assert '"name": "GraphQL Query: Ending"' in spans
    assert '"name": "GraphQL Resolving: warrantiesEnding"' in spans


INSPECTOR_QUERY = """{
  rep(id: "rep:bob") {
    inspectedWarranties { totalCount nodes { name } groups(by: []) { count } }
    initiatives { totalCount }
  }
  some: reps(filter: {inspectedWarranties: {some: {cover: {eq: FULL}}}}) { nodes { name } }
  none: reps(filter: {id: {eq: "rep:bob"}, inspectedWarranties: {none: {}}}) { totalCount }
  warranties(filter: {inspector: {id: {eq: "rep:bob"}}}) { totalCount }
  warranty(id: "warranty:tiles") { name }
  node(id: "warranty:tiles") { name }
  search(text: "tiles") { name }
}"""


def test_reference_to_rep_grants_no_visibility(org):
    owner_data = org.ana(INSPECTOR_QUERY)
    assert get_names(owner_data["rep"]["inspectedWarranties"]) == ["Tiles", "Gutter"]
    assert get_names(owner_data["some"]) == ["Bob"]
    assert owner_data["none"] == {"totalCount": 0}
    assert owner_data["warranties"] == {"totalCount": 2}
    assert [owner_data["warranty"], owner_data["node"], *owner_data["search"]] == [{"name": "Tiles"}] * 3

    inspector_data = org.bob(INSPECTOR_QUERY)
    inspected = inspector_data["rep"].pop("inspectedWarranties")
    assert (inspected["totalCount"], inspected["nodes"]) == (0, [])
    assert sum(group["count"] for group in inspected["groups"]) == 0
    assert inspector_data == {
        "rep": {"initiatives": {"totalCount": 1}},
        "some": {"nodes": []},
        "none": {"totalCount": 1},
        "warranties": {"totalCount": 0},
        "warranty": None,
        "node": None,
        "search": [],
    }
    assert get_names(org.bob("{ warranties { nodes { name } } }")["warranties"]) == ["Paint"]
    mutation = 'mutation { updateWarranty(id: "warranty:tiles", input: {name: "x"}) { __typename } }'
    assert org.bob.get_error(mutation)["code"] == "NOT_FOUND"


def test_devices_sync_warranties_that_move_with_their_project(org):
    ana = Device(org.ana, types=["WARRANTY"])
    bob = Device(org.bob, types=["WARRANTY"])
    assert ana.sync() == {"warranty:tiles": False, "warranty:gutter": False}
    assert bob.sync() == {"warranty:paint": False}
    warranty = {"id": "warranty:new", "name": "New", "expiresOn": "2030-01-01"}
    project = org.ana.create(
        "Project", initiativeId="initiative:ana", warranties=[warranty | {"inspectorId": "rep:bob"}]
    )
    assert (ana.sync(), bob.sync()) == ({"warranty:new": False}, {})
    org.admin.update(project, initiativeId="initiative:bob")
    assert (ana.sync(), bob.sync()) == ({"warranty:new": True}, {"warranty:new": False})
    assert set(org.bob.delete(project, cascade=True)) == {project, "warranty:new"}
    assert bob.sync() == {"warranty:new": True}


def test_custom_type_round_trips_through_export_and_import(org, tmp_path):
    exported = org.run("export").stdout
    records = {line["id"]: line for line in map(json.loads, exported.splitlines())}
    assert records["warranty:tiles"]["price"] == {"amount": "100.50", "currency": "USD"}
    assert records["warranty:tiles"]["inspectorId"] == "rep:bob"
    assert records["customer:1"]["tier"] == 1
    file = tmp_path / "export.jsonl"
    file.write_text(exported)
    copy_slug = f"{org.slug}-copy"
    org.run("import", file, "--create", org=copy_slug)
    # The first line is the org record, which contains the slug.
    assert org.run("export", org=copy_slug).stdout.splitlines()[1:] == exported.splitlines()[1:]


def test_check_detects_and_repairs_missing_list_of_custom_type(org, redis_url):
    org.run("check")
    with connect_redis(redis_url) as client:
        assert client.delete(f"{{{org.slug}}}:project:ana:warranties") == 1
    result = org.run("check", check=False)
    assert result.returncode == 1
    assert "project:ana:warranties" in result.stdout + result.stderr
    org.run("check", "--repair")
    data = org.ana('{ project(id: "project:ana") { warranties { nodes { name } } } }')
    assert get_names(data["project"]["warranties"]) == ["Tiles", "Gutter"]


def test_command_without_app_fails_and_names_missing_declarations(org, tmp_path):
    file = tmp_path / "one.jsonl"
    file.write_text('{"id": "customer:3", "name": "Third"}\n')
    for command in (["import", file], ["export"], ["check", "--repair"]):
        result = org.run(*command, app=None, check=False)
        assert result.returncode == 1, command
        assert "Warranty" in result.stderr
        assert "Customer.tier" in result.stderr
    assert org.admin("{ customers { totalCount } }")["customers"]["totalCount"] == 2


def test_schema_command_prints_app_schema(installation):
    assert "type Warranty implements Node" in run_cli("schema", new_interpreter=True, app=APP).stdout
