"""`Customer.parent`, `subsidiaries` and `root`: reads, cycles, deletes and restores."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from salesgraph.storage.query.indexes import planner

SET_PARENT = "mutation($id: ID!, $parent: ID) { updateCustomer(id: $id, input: {parentId: $parent}) { __typename } }"
RESTORE = "mutation($id: ID!) { restore(id: $id) { __typename } }"
# In the file, each subsidiary precedes its parent.
PARENTS = {"plant": "europe", "europe": "group", "asia": "group", "group": None, "solo": None}
AMOUNTS = {"plant": 100, "europe": 20, "group": 3, "solo": 110, None: 7}


@pytest.fixture
def admin(org):
    customers = [
        {"id": f"customer:{key}", "name": key, "parentId": parent and f"customer:{parent}"}
        for key, parent in PARENTS.items()
    ]
    deals = [
        {
            "id": f"initiative:{key}",
            "name": str(key),
            "repId": "rep:admin",
            "customerId": key and f"customer:{key}",
            "value": {"amount": str(amount)},
        }
        for key, amount in AMOUNTS.items()
    ]
    org.import_records([*deals, *customers])
    return org.admin


@pytest.fixture(params=["records", "indexes", "columns"])
def planned_client(request, org, serve, monkeypatch):
    """The admin, on a server that evaluates lists by one of the three query plans."""
    if request.param == "records":
        return org.admin
    if request.param == "columns":
        monkeypatch.setattr(planner, "MAX_INDEX_CANDIDATES", 0)
    return org.admin.with_server(serve(short_list=0))


def get_roots(client):
    nodes = client("{ customers { nodes { name root { name } } } }")["customers"]["nodes"]
    return {node["name"]: node["root"]["name"] for node in nodes}


def get_names(client, plural, record_filter):
    data = client(f"{{ {plural}(filter: {record_filter}) {{ nodes {{ name }} }} }}")
    return {node["name"] for node in data[plural]["nodes"]}


def get_totals(groups):
    return [(group["records"][0] and group["records"][0]["name"], group["total"]["amount"]) for group in groups]


def test_root_and_subsidiaries_follow_a_move(admin):
    assert get_roots(admin) == dict.fromkeys(PARENTS, "group") | {"solo": "solo"}
    admin.update("customer:europe", parentId="customer:solo")
    assert get_roots(admin) == dict.fromkeys(PARENTS, "solo") | {"group": "group", "asia": "group"}
    data = admin('{ customer(id: "customer:group") { parent { id } subsidiaries { nodes { name } } } }')
    assert data["customer"] == {"parent": None, "subsidiaries": {"nodes": [{"name": "asia"}]}}


@pytest.mark.parametrize(
    ("root_filter", "expected_names"),
    [
        ('{id: {eq: "customer:group"}}', {"plant", "europe", "group"}),
        ('{id: {eq: "customer:europe"}}', set()),
        ('{name: {neq: "group"}}', {"solo", "None"}),
        ("{isNull: true}", {"None"}),
        ('{subsidiaries: {some: {name: {eq: "asia"}}}}', {"plant", "europe", "group"}),
    ],
)
def test_root_filter_through_a_reference(admin, planned_client, root_filter, expected_names):
    assert get_names(planned_client, "initiatives", f"{{customer: {{root: {root_filter}}}}}") == expected_names


def test_groups_by_root_follow_a_move(admin, planned_client):
    query = """{ initiatives {
      groups(by: [CUSTOMER_ROOT], orderBy: TOTAL_DESC) { records { name } total { amount } }
    } }"""
    assert get_totals(planned_client(query)["initiatives"]["groups"]) == [
        ("group", "123"),
        ("solo", "110"),
        (None, "7"),
    ]
    admin.update("customer:europe", parentId="customer:solo")
    assert get_totals(planned_client(query)["initiatives"]["groups"]) == [("solo", "230"), (None, "7"), ("group", "3")]


def test_past_pipeline_filters_and_groups_by_root(admin):
    query = """query($time: DateTime!) {
      pipeline(asOf: $time, by: [CUSTOMER_ROOT], filter: {customer: {root: {name: {eq: "group"}}}}) {
        records { name } total { amount }
      }
    }"""
    assert get_totals(admin(query, time=datetime.now(UTC).isoformat())["pipeline"]) == [("group", "123")]


def test_root_of_a_deep_chain(org, planned_client):
    depth = 70
    chain = [{"id": f"customer:{n}", "name": str(n), "parentId": f"customer:{n - 1}"} for n in range(depth, 1, -1)]
    org.import_records([*chain, {"id": "customer:1", "name": "1"}])
    data = planned_client("""{
      customers(filter: {root: {id: {eq: "customer:1"}}}) { groups(by: [ROOT]) { key count } }
    }""")
    assert data["customers"]["groups"] == [{"key": ["customer:1"], "count": depth}]


@pytest.mark.parametrize("parent_id", ["customer:group", "customer:europe", "customer:plant"])
def test_cycle_is_rejected(admin, parent_id):
    error = admin.get_error(SET_PARENT, id="customer:group", parent=parent_id)
    assert (error["code"], error["field"]) == ("BAD_USER_INPUT", "parentId")


def test_concurrent_updates_cannot_form_a_cycle(org):
    for _ in range(5):
        ids = [org.admin.create("Customer") for _ in range(3)]
        variables = [{"id": ids[index], "parent": ids[index - 1]} for index in range(3)]
        with ThreadPoolExecutor(3) as pool:
            responses = list(pool.map(org.admin.post, [SET_PARENT] * 3, variables))
        errors = [error for response in responses for error in response.json().get("errors", ())]
        assert [error["extensions"]["code"] for error in errors] == ["BAD_USER_INPUT"]
    org.run_check()


def test_parent_cannot_be_deleted_before_its_subsidiaries(org):
    parent_id = org.admin.create("Customer", name="parent")
    child_id = org.admin.create("Customer", name="child", parentId=parent_id)
    error = org.admin.get_error(
        "mutation($id: ID!) { deleteCustomer(id: $id, cascade: true) { deletedIds } }", id=parent_id
    )
    assert error["code"] == "HAS_DEPENDENTS"
    org.admin.delete(child_id)
    org.admin.delete(parent_id)
    org.admin(RESTORE, id=child_id)
    assert get_roots(org.admin) == {"child": "child"}
    org.admin(RESTORE, id=parent_id)
    assert get_roots(org.admin) == {"child": "parent", "parent": "parent"}
    org.run_check()


def test_exported_sheet_can_be_filtered_by_root(org, admin, tmp_path):
    path = tmp_path / "deals.csv"
    root_filter = '{"customer": {"root": {"subsidiaries": {"some": {"name": {"eq": "asia"}}}}}}'
    org.run_cli_in_process("export", "--type", "initiatives", "--filter", root_filter, "--output", path)
    rows = path.read_text("utf-8").splitlines()[1:]
    assert {row.split('"')[1] for row in rows} == {"initiative:plant", "initiative:europe", "initiative:group"}
