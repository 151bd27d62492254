"""After a merge, a source's id and `externalId` resolve to the target."""

import pytest
import strawberry

from salesgraph.storage.trash.erasure_digests import ERASED_RECORD_MESSAGE
from tests.support.aliases import (
    A,
    B,
    C,
    create_customers,
    expire_trash,
    find_keys,
    merge_records,
    resolve_id,
    undo_merge,
)
from tests.support.feed_runner import Feeder
from tests.support.graphs import RunningGraph
from tests.support.harness import connect_redis
from tests.support.history import ERASE_MUTATION, RESTORE_MUTATION, get_trashed_ids
from tests.support.merges import merge_into
from tests.support.websocket_client import Socket

CREATE_MUTATION = "mutation($input: CustomerCreate!) { createCustomer(input: $input) { customer { id } } }"


@pytest.fixture
def org(org):
    create_customers(org)
    yield org
    org.run_check()


@pytest.mark.cache_matrix
@pytest.mark.parametrize(("undone_id", "expected_ids"), [(A, [A, C]), (B, [B, B])])
def test_chain_resolves_after_either_merge_is_undone(org, undone_id, expected_ids):
    merge_records(org, A, B)
    assert resolve_id(org, A) == B
    merge_records(org, B, C)
    assert [resolve_id(org, A), resolve_id(org, B)] == [C, C]
    org.run_check()
    undo_merge(org, undone_id)
    assert [resolve_id(org, A), resolve_id(org, B)] == expected_ids
    undo_merge(org, B if undone_id == A else A)
    assert [resolve_id(org, A), resolve_id(org, B)] == [A, B]
    assert find_keys(org) == []


def test_alias_follows_its_target_through_the_trash_and_ignores_a_reused_id(org):
    merge_records(org, A, B)
    org.admin.delete(B)
    assert resolve_id(org, A) is None
    org.admin(RESTORE_MUTATION, id=B)
    assert resolve_id(org, A) == B
    org.admin.delete(B)
    org.admin.create("Customer", id=B)
    assert resolve_id(org, A) is None
    merge_records(org, B, C)
    assert resolve_id(org, A) is None


def test_references_and_updates_follow_an_alias(org):
    merge_records(org, A, B)
    contact_id = org.admin.create("Contact", customerId=A)
    # The alias resolves to the current target, so this changes nothing.
    org.admin.update(contact_id, customerId=A)
    operations = [
        {"updateCustomer": {"id": A, "input": {"industry": "Mining", "externalId": "xa"}}},
        {"createInitiative": {"input": {"id": "initiative:1", "name": "Deal", "customerId": A}}},
    ]
    mutation = (
        "mutation($operations: [Operation!]!) { applyBatch(operations: $operations) { results { node { id } } } }"
    )
    results = org.admin(mutation, operations=operations)["applyBatch"]["results"]
    assert [result["node"]["id"] for result in results] == [B, "initiative:1"]
    query = """query($id: ID!) {
      customer(id: $id) { externalId industry contacts { nodes { version } } initiatives { totalCount } }
    }"""
    assert org.admin(query, id=B)["customer"] == {
        "externalId": "xb",
        "industry": "Mining",
        "contacts": {"nodes": [{"version": 1}]},
        "initiatives": {"totalCount": 1},
    }


@pytest.mark.parametrize("identifier", [{"id": A}, {"externalId": "xa"}])
def test_create_cannot_take_an_alias(org, identifier):
    merge_records(org, A, B)
    error = org.admin.get_error(CREATE_MUTATION, input={"name": "New"} | identifier)
    assert error["code"] == "ALREADY_EXISTS"
    assert f"{A} was merged into {B}" in error["message"]


@pytest.mark.parametrize("is_expired", [False, True])
def test_delete_and_erase_do_not_follow_an_alias(org, is_expired):
    merge_records(org, A, B)
    if is_expired:
        expire_trash(org)
    error = org.admin.get_error("mutation($id: ID!) { deleteCustomer(id: $id) { deletedIds } }", id=A)
    assert error["code"] == "NOT_FOUND"
    assert org.admin(ERASE_MUTATION, id=A)["erase"]["deletedIds"] == [A]
    assert [resolve_id(org, A), resolve_id(org, B)] == [None, B]
    assert find_keys(org) == []
    org.admin.create("Customer", id=A, externalId="xa")


@pytest.mark.parametrize("is_expired", [False, True])
def test_erasing_a_target_erases_its_sources(org, tmp_path, is_expired):
    merge_records(org, A, B)
    merge_records(org, B, C)
    if is_expired:
        expire_trash(org)
    assert sorted(org.admin(ERASE_MUTATION, id=C)["erase"]["deletedIds"]) == [A, B, C]
    assert get_trashed_ids(org.admin) == find_keys(org) == []
    assert find_keys(org, "*customer:[abcx]*") == []
    report = Feeder(org, tmp_path)("customers", "externalId,name\nxa,A\nxb,B\n")
    assert report == {2: ERASED_RECORD_MESSAGE, 3: ERASED_RECORD_MESSAGE}


def test_aliases_outlive_the_trash_until_their_target_expires(org):
    merge_records(org, A, B)
    merge_records(org, B, C)
    expire_trash(org)
    assert get_trashed_ids(org.admin) == []
    assert [resolve_id(org, A), resolve_id(org, B)] == [C, C]
    org.run_check()
    org.admin.delete(C)
    expire_trash(org)
    assert find_keys(org) == []
    org.admin.create("Customer", id=A, externalId="xa")


def test_restore_cannot_take_an_aliased_id(org):
    source_id = org.admin.create("Contact", id="contact:1", customerId=A)
    org.admin.delete(A, cascade=True)
    merge_records(org, org.admin.create("Contact", id=source_id), org.admin.create("Contact"))
    assert org.admin.get_error(RESTORE_MUTATION, id=A)["code"] == "ALREADY_EXISTS"


def test_target_can_take_the_external_id_of_its_source(org):
    merge_into(org.admin, B, A, input={"externalId": "xa"})
    assert resolve_id(org, A) == B
    org.run_check()
    org.admin(ERASE_MUTATION, id=A)
    assert org.admin('{ customer(externalId: "xa") { id } }') == {"customer": {"id": B}}


def test_filter_on_an_aliased_external_id_matches_nothing(org):
    merge_records(org, A, B)
    data = org.admin('{ customers(filter: {externalId: {in: ["xa", "xc"]}}) { totalCount nodes { id } } }')
    assert data["customers"] == {"totalCount": 1, "nodes": [{"id": C}]}


def test_aliases_add_no_round_trip_to_a_create(org):
    def count_round_trips(key):
        data = {"id": f"customer:{key}", "externalId": key, "name": key}
        return org.admin.explain(CREATE_MUTATION, input=data)["roundTrips"]

    count_round_trips("first")
    expected_count = count_round_trips("second")
    merge_records(org, A, B)
    count_round_trips("third")
    assert count_round_trips("fourth") == expected_count


@pytest.mark.parametrize(
    "pattern", ["merge-aliases:customer", "merge-aliases:*:sources", "merge-aliases:*:name:*", "unique:customer:*:xa"]
)
def test_check_repairs_the_entries_of_an_alias(org, pattern):
    merge_records(org, A, B)
    (key,) = find_keys(org, pattern)
    with connect_redis(org.redis_url) as client:
        client.delete(key)
    assert org.run_cli_in_process("check", check=False).exit_code == 1
    org.run_cli_in_process("check", "--repair")
    assert find_keys(org, pattern) == [key]


def test_check_removes_an_alias_without_a_target(org):
    merge_records(org, A, B)
    with connect_redis(org.redis_url) as client:
        client.hset(org.build_key(f"merge-alias:{A}"), "targetSeq", 1)
    assert "its target 'customer:b' does not exist" in org.run_cli_in_process("check", check=False).output
    org.run_cli_in_process("check", "--repair")
    assert find_keys(org) == []


def test_live_query_follows_a_merge_and_its_undo(org):
    merge_records(org, A, B)
    with Socket.from_client(org.admin) as socket:
        socket.subscribe("subscription($source: ID!) { live { customer(id: $source) { id } } }", source=A)
        assert socket.receive_data() == {"live": {"customer": {"id": B}}}
        merge_records(org, B, C)
        assert socket.receive_data() == {"live": {"customer": {"id": C}}}
        undo_merge(org, A)
        assert socket.receive_data() == {"live": {"customer": {"id": A}}}


@strawberry.type
class Query:
    @strawberry.field
    async def resolved_ids(self, info: strawberry.Info, id: str) -> list[str]:
        return [record.id for record in (await info.context.record(id), *await info.context.records([id]))]


def test_context_follows_an_alias(org):
    merge_records(org, A, B)
    with RunningGraph(org.redis_url, query=Query) as running:
        data = running.get_data("query($id: String!) { resolvedIds(id: $id) }", id=A, token=org.admin.token)
    assert data == {"resolvedIds": [B, B]}
