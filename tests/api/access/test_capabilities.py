"""`viewerCanUpdate` and `viewerCanDelete`, compared with the outcomes of the mutations."""

from itertools import product

import pytest

from tests.support.all_types import APP, create_client, create_populated_org, get_error_code
from tests.support.custom_types import graph
from tests.support.harness import get_type_name
from tests.support.history import RESTORE_MUTATION
from tests.support.websocket_client import Socket

CAPABILITIES = "query($ids: [ID!]!) { nodes(ids: $ids) { viewerCanUpdate viewerCanDelete } }"
SCOPE = ["ORG", "CONTACT", "MILESTONE", "SALES_QUOTA", "TIP"]
REP_KEYS = ["admin", "owner", "manager", "collaborator", "lead", "assignee", "author", "outsider"]


@pytest.fixture(scope="module")
def populated_org(serve):
    """Return an org with every kind of caller, and the ids of the records to test."""
    org = create_populated_org(serve(app=APP), graph.model, [1])
    admin = org.admin
    manager = org.add_rep("manager", "MANAGER")
    admin.update("rep:owner", managerId=manager.id)
    collaborator = org.add_rep("collaborator", manager=org.add_rep("lead", "MANAGER"))
    org.add_rep("assignee")
    org.add_rep("outsider")
    project = {"projectId": "project:1"}
    record_ids = ["org:1", *(f"{record_type.key}:1" for record_type in graph.model.listable_types)]
    record_ids += [
        admin.create("Member", teamId="team:1", repId=collaborator.id),
        # The assignee has only this reference, and `rep:1` has two.
        admin.create("Milestone", assigneeId="rep:assignee", **project),
        admin.create("Deliverable", assigneeId="rep:1", **project),
        admin.create("Deliverable", assigneeId="rep:1", **project),
        admin.create("Rep", email="unreferenced@example.com"),
        admin.create("Customer", ownerId=None),
        admin.create("Contact"),
        admin.create(
            "SalesQuota", repId=manager.id, startDate="2030-01-01", endDate="2030-01-31", amount={"amount": "1"}
        ),
        org.add_rep("author").create("Contact", customerId="customer:1"),
        collaborator.create("Activity", initiativeId="initiative:1", kind="NOTE"),
        org.client("rep:owner").create("Activity", initiativeId="initiative:1", kind="NOTE"),
    ]
    return org, record_ids


def try_update(client, record_id):
    type_name = get_type_name(record_id)
    id_argument = "" if type_name == "Org" else f'id: "{record_id}",'
    query = f"mutation($name: String) {{ update{type_name}({id_argument} input: {{name: $name}}) {{ __typename }} }}"
    return get_error_code(client, query, name=client.token[-8:])


def try_delete(org, client, record_id):
    type_name = get_type_name(record_id)
    if type_name == "Org":
        # The schema has no `deleteOrg`.
        return "FORBIDDEN"
    error_code = get_error_code(
        client, f"mutation($id: ID!) {{ delete{type_name}(id: $id) {{ __typename }} }}", id=record_id
    )
    if error_code is None:
        org.admin(RESTORE_MUTATION, id=record_id)
    return error_code


@pytest.mark.parametrize(
    ("rep_key", "token_options"),
    [
        *product(REP_KEYS, [{}]),
        *product(["admin", "owner", "collaborator"], [{"write_types": SCOPE}, {"read_only": True}]),
    ],
    ids=str,
)
def test_capabilities_match_mutation_outcomes(populated_org, rep_key, token_options):
    org, record_ids = populated_org
    client = create_client(org, f"rep:{rep_key}", **token_options)
    for record_id, node in zip(record_ids, client(CAPABILITIES, ids=record_ids)["nodes"]):
        outcomes = try_update(client, record_id), try_delete(org, client, record_id)
        if node is None:
            assert set(outcomes) <= {"NOT_FOUND", "FORBIDDEN"}, record_id
            continue
        assert outcomes[0] == (None if node["viewerCanUpdate"] else "FORBIDDEN"), record_id
        assert outcomes[1] in ({None, "HAS_DEPENDENTS"} if node["viewerCanDelete"] else {"FORBIDDEN"}), record_id


def read_capabilities(client, record_id):
    return tuple(client(CAPABILITIES, ids=[record_id])["nodes"][0].values())


@pytest.mark.cache_matrix
def test_cached_response_follows_owner_of_parent_and_role(org):
    ann = org.add_rep("ann")
    org.admin.create("Customer", id="customer:1")
    org.admin.create("Contact", id="contact:1", customerId="customer:1")
    for record_id, fields, expected in [
        ("customer:1", {"ownerId": ann.id}, True),
        ("customer:1", {"ownerId": None}, False),
        (ann.id, {"role": "ADMIN"}, True),
    ]:
        assert read_capabilities(ann, "contact:1") == (not expected, not expected)
        org.admin.update(record_id, **fields)
        assert read_capabilities(ann, "contact:1") == (expected, expected)


def test_live_result_is_per_token_and_follows_referrers(org):
    ann = org.add_rep("ann")
    ann.create("Contact", id="contact:1")
    query = 'subscription { live { node(id: "contact:1") { viewerCanUpdate viewerCanDelete } } }'

    def receive_capabilities(socket):
        return tuple(socket.receive_data()["live"]["node"].values())

    with Socket.from_client(ann).subscribe(query) as unscoped_socket:
        assert receive_capabilities(unscoped_socket) == (True, True)
        for token_options in {"read_only": True}, {"write_types": ["CUSTOMER"]}:
            with Socket.from_client(create_client(org, ann.id, **token_options)).subscribe(query) as socket:
                assert receive_capabilities(socket) == (False, False)
        with Socket.from_client(create_client(org, ann.id, ["CONTACT"])).subscribe(query) as socket:
            assert receive_capabilities(socket) == (True, True)
            org.admin.create("Initiative", activities=[{"name": "Call", "kind": "CALL", "contactId": "contact:1"}])
            assert receive_capabilities(socket) == (True, False)


def test_round_trip_count_is_independent_of_record_count(org, serve):
    ann = org.add_rep("ann")
    query = "query($first: Int) { contacts(first: $first) { nodes { viewerCanUpdate viewerCanDelete } } }"
    for _ in range(20):
        org.admin.create("Contact", customerId=org.admin.create("Customer"))
    uncached_ann = ann.with_server(serve(cache_mb=0))
    counts = [uncached_ann.explain(query, first=first)["roundTrips"] for first in (2, 20)]
    assert counts[1] <= counts[0]
