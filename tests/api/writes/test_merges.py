"""Merging customers and contacts, and undoing it."""

import pytest

from salesgraph import Customer, Node, Unique, extend, parent, record, reference, stored
from salesgraph.errors import UnavailableError
from salesgraph.storage.trash import link_jobs
from tests.support.aliases import expire_trash
from tests.support.backups import back_up, restore_copy
from tests.support.graphs import RunningGraph
from tests.support.harness import get_type_name
from tests.support.history import ERASE_MUTATION, RESTORE_MUTATION, get_trashed_ids
from tests.support.merges import MERGE_CUSTOMERS_MUTATION, count_referrers, merge_into

A, B, C, D = (f"customer:{key}" for key in "abcd")
VALUES = "name externalId phone website industry tags attributes address { city country } owner { id }"


@pytest.fixture
def org(org):
    for customer_id in A, B, C, D:
        org.admin.create("Customer", id=customer_id, name=customer_id)
    yield org
    org.run_check()


@pytest.fixture(params=[500, 1], ids=["one-commit", "batches"])
def batch_size(request, monkeypatch):
    monkeypatch.setattr(link_jobs, "LINKS_PER_COMMIT", request.param)


def read_fields(org, record_id, selection):
    query = f"query($id: ID!) {{ node(id: $id) {{ ... on {get_type_name(record_id)} {{ {selection} }} }} }}"
    return org.admin(query, id=record_id)["node"]


def get_target_id(org, record_id, name="customer"):
    return (read_fields(org, record_id, f"{name} {{ id }}")[name] or {}).get("id")


def get_parent_ids(org):
    nodes = org.admin("{ customers { nodes { id parent { id } } } }")["customers"]["nodes"]
    return {node["id"]: node["parent"]["id"] for node in nodes if node["parent"]}


def create_referrers(org, customer_id, count=2):
    return [
        org.admin.create(type_name, customerId=customer_id) for type_name in ["Contact", "Initiative"] * (count // 2)
    ]


def restore_record(org, record_id, **variables):
    return org.admin(RESTORE_MUTATION, id=record_id, **variables)["restore"]["restoredIds"]


def test_merge_fills_the_target_and_undo_removes_the_unchanged_values(org):
    org.admin.update(A, phone="1", tags=["a"], attributes={"x": 1}, ownerId=None)
    org.admin.update(B, phone="2", website="b.com", tags=["b", "a"], attributes={"x": 2, "y": 2}, externalId="b")
    org.admin.update(C, website="c.com", industry="C", tags=["c"], address={"city": "Oslo"})
    source_values = read_fields(org, B, VALUES)
    merge_into(org.admin, A, B, C, input={"name": "Merged", "industry": None, "address": {"country": "NO"}})
    expected = {
        "name": "Merged",
        "externalId": None,
        "phone": "1",
        "website": "b.com",
        "industry": None,
        "tags": ["a", "b", "c"],
        "attributes": {"x": 1, "y": 2},
        "address": {"city": "Oslo", "country": "NO"},
        "owner": {"id": "rep:admin"},
    }
    assert read_fields(org, A, VALUES) == expected
    assert read_fields(org, B, "id version") == {"id": A, "version": 3}
    org.admin.update(A, website="new.com")
    assert restore_record(org, B) == [B]
    assert read_fields(org, B, VALUES) == source_values
    reverted = {"website": "new.com", "tags": ["a", "c"], "attributes": {"x": 1}, "owner": None}
    assert read_fields(org, A, VALUES) == expected | reverted


def test_undo_takes_back_an_external_id_that_the_target_received(org):
    org.admin.update(B, externalId="b")
    merge_into(org.admin, A, B, input={"externalId": "b"})
    org.run_check()
    restore_record(org, B)
    assert [read_fields(org, id, "externalId")["externalId"] for id in (A, B)] == [None, "b"]


def test_undo_moves_back_only_unchanged_references(org, batch_size):
    renamed, moved, returned, cleared = referrer_ids = create_referrers(org, B, 4)
    assert merge_into(org.admin, A, B) == 4
    assert read_fields(org, A, "version") == {"version": 1}
    org.admin.update(renamed, name="New")
    org.admin.update(moved, customerId=C)
    org.admin.update(returned, customerId=C)
    org.admin.update(returned, customerId=A)
    org.admin.update(cleared, customerId=None)
    added = org.admin.create("Contact", customerId=B)
    restore_record(org, B)
    assert [get_target_id(org, id) for id in [*referrer_ids, added]] == [B, C, A, None, A]


@pytest.mark.parametrize(("undo_order", "intermediate_id"), [([A, B], A), ([B, A], B)])
@pytest.mark.parametrize("trashed_during", [None, "merges", "undos"])
def test_chain_is_undone_in_either_order(org, undo_order, intermediate_id, trashed_during):
    referrer_ids = create_referrers(org, A)

    def run_phase(phase, action):
        for id in referrer_ids * (trashed_during == phase):
            org.admin.delete(id)
        action()
        for id in referrer_ids * (trashed_during == phase):
            restore_record(org, id)

    def undo_merges():
        restore_record(org, undo_order[0])
        assert trashed_during == "undos" or count_referrers(org.admin, intermediate_id) == 2
        restore_record(org, undo_order[1])

    run_phase("merges", lambda: [merge_into(org.admin, B, A), merge_into(org.admin, C, B)])
    assert count_referrers(org.admin, C) == 2
    run_phase("undos", undo_merges)
    assert count_referrers(org.admin, A) == 2


@pytest.mark.parametrize(
    ("parent_ids", "source_ids", "expected"),
    [
        ({C: B}, [B], {C: A}),
        ({B: A}, [B], {}),
        ({A: B}, [B], {}),
        ({B: C}, [B], {A: C}),
        ({A: B, B: C, D: B}, [B], {A: C, D: A}),
        ({A: C, C: B, B: D}, [B], {A: C, C: D}),
        ({B: C, C: A}, [B], {C: A}),
        ({B: D, D: C}, [B, C], {D: A}),
        ({B: C, C: D}, [B, C], {A: D}),
    ],
)
def test_merge_creates_no_cycle_and_undo_restores_the_hierarchy(org, batch_size, parent_ids, source_ids, expected):
    create_referrers(org, B)
    for child_id, parent_id in parent_ids.items():
        org.admin.update(child_id, parentId=parent_id)
    merge_into(org.admin, A, *source_ids)
    assert get_parent_ids(org) == expected
    for source_id in source_ids:
        restore_record(org, source_id)
    assert get_parent_ids(org) == parent_ids


def test_contact_merge_is_undone_while_the_target_is_in_the_trash(org):
    target_id, source_id = org.admin.create("Contact"), org.admin.create("Contact", customerId=A)
    activity = {"id": "activity:1", "name": "Call", "kind": "CALL", "contactId": source_id}
    org.admin.create("Initiative", activities=[activity])
    assert merge_into(org.admin, target_id, source_id) == 1
    assert [get_target_id(org, "activity:1", "contact"), get_target_id(org, target_id)] == [target_id, A]
    org.admin.delete(target_id)
    restore_record(org, source_id)
    restore_record(org, target_id)
    assert get_target_id(org, "activity:1", "contact") == source_id


@pytest.mark.parametrize(
    ("variables", "code", "field"),
    [
        ({"sources": []}, "BAD_USER_INPUT", "sourceIds"),
        ({"sources": [B] * 101}, "BAD_USER_INPUT", "sourceIds"),
        ({"sources": [B, A]}, "BAD_USER_INPUT", "sourceIds.1"),
        ({"sources": [B, B]}, "BAD_USER_INPUT", "sourceIds.1"),
        ({"sources": [B, "rep:admin"]}, "NOT_FOUND", "sourceIds.1"),
        ({"target": "nothing"}, "NOT_FOUND", "targetId"),
        ({"input": {"name": " "}}, "BAD_USER_INPUT", "name"),
        ({"input": {"parentId": C}}, "BAD_USER_INPUT", "parentId"),
    ],
)
def test_invalid_merge_writes_nothing(org, batch_size, variables, code, field):
    create_referrers(org, B)
    org.admin.update(C, parentId=B)
    error = org.admin.get_error(MERGE_CUSTOMERS_MUTATION, **{"target": A, "sources": [B]} | variables)
    assert (error["code"], error["field"]) == (code, field)
    assert count_referrers(org.admin, B) == 2


def test_merge_rejects_united_attributes_over_the_size_limit(serve, org):
    org.admin.update(A, attributes={"a": "x" * 60})
    org.admin.update(B, attributes={"b": "x" * 60})
    admin = org.admin.with_server(serve(max_attributes_bytes=100))
    assert admin.get_error(MERGE_CUSTOMERS_MUTATION, target=A, sources=[B])["code"] == "LIMIT_EXCEEDED"
    merge_into(admin, A, B, input={"attributes": {"b": None}})


def test_dry_run_and_repeated_calls(org, batch_size):
    create_referrers(org, B)
    assert merge_into(org.admin, A, B, dryRun=True, key="key") == 2
    assert count_referrers(org.admin, B) == 2
    assert [merge_into(org.admin, A, B, key=key) for key in ("key", "key", None)] == [2, 2, 0]
    assert org.admin.get_error(MERGE_CUSTOMERS_MUTATION, target=A, sources=[C], key="key")["code"] == "BAD_USER_INPUT"
    assert org.admin.get_error(MERGE_CUSTOMERS_MUTATION, target=C, sources=[B])["code"] == "NOT_FOUND"


def test_only_admins_merge_and_undo(org):
    ann = org.add_rep("ann")
    for customer_id in A, B:
        org.admin.update(customer_id, ownerId=ann.id)
    assert ann.get_error(MERGE_CUSTOMERS_MUTATION, target=A, sources=[B], dryRun=True)["code"] == "FORBIDDEN"
    merge_into(org.admin, A, B)
    assert ann.get_error(RESTORE_MUTATION, id=B)["code"] == "FORBIDDEN"
    assert [get_trashed_ids(ann), get_trashed_ids(org.admin)] == [[], [B]]


def fail_after_first_batch(monkeypatch):
    commit_batch, calls = link_jobs.commit_batch, []

    async def commit_once(*arguments):
        calls.append(arguments)
        if len(calls) > 1:
            raise UnavailableError("Simulated outage.")
        return await commit_batch(*arguments)

    monkeypatch.setattr(link_jobs, "commit_batch", commit_once)


@pytest.mark.parametrize("key", [None, "key"])
def test_interrupted_merge_is_rolled_back_and_interrupted_undo_is_resumed(org, monkeypatch, key):
    monkeypatch.setattr(link_jobs, "LINKS_PER_COMMIT", 2)
    create_referrers(org, B, 6)
    with monkeypatch.context() as outage:
        fail_after_first_batch(outage)
        assert org.admin.get_error(MERGE_CUSTOMERS_MUTATION, target=A, sources=[B])["code"] == "UNAVAILABLE"
    assert count_referrers(org.admin, B) == 4
    restore_record(org, B)
    assert count_referrers(org.admin, B) == 6
    merge_into(org.admin, A, B)
    with monkeypatch.context() as outage:
        fail_after_first_batch(outage)
        assert org.admin.get_error(RESTORE_MUTATION, id=B, key=key)["code"] == "UNAVAILABLE"
    assert count_referrers(org.admin, B) == 4
    assert restore_record(org, B, key=key) == [B]
    assert count_referrers(org.admin, B) == 6


def test_reference_that_is_added_during_the_batches_is_moved(redis_url, monkeypatch):
    monkeypatch.setattr(link_jobs, "LINKS_PER_COMMIT", 1)
    commit_batch = link_jobs.commit_batch

    async def add_contact_and_commit(*arguments):
        monkeypatch.setattr(link_jobs, "commit_batch", commit_batch)
        mutation = f'mutation {{ createContact(input: {{name: "New", customerId: "{B}"}}) {{ __typename }} }}'
        await running.graph.execute(mutation, token=running.token)
        return await commit_batch(*arguments)

    monkeypatch.setattr(link_jobs, "commit_batch", add_contact_and_commit)
    with RunningGraph(redis_url) as running:
        running.create("Customer", id=A)
        running.create("Customer", id=B, contacts=[{"name": "First"}, {"name": "Second"}])
        assert merge_into(running.get_data, A, B) == 3
        assert count_referrers(running.get_data, A) == 3


def test_merge_is_undone_after_backup_and_restore(org, tmp_path):
    create_referrers(org, B)
    org.admin.update(B, phone="2")
    merge_into(org.admin, A, B)
    restored = restore_copy(org, back_up(org, tmp_path))
    restore_record(restored, B)
    assert count_referrers(restored.admin, B) == 2
    assert read_fields(restored, A, "phone") == {"phone": None}
    restored.run_check()


@pytest.mark.parametrize("erased_id", [None, A, B])
def test_expiry_and_erase_remove_the_undo_information(org, shared_redis, clock, erased_id):
    org.admin.create("Contact", customerId=B)
    merge_into(org.admin, A, B)
    pattern = org.build_key(f"{B}:trash*")
    assert len([*shared_redis.scan_iter(pattern, count=10_000)]) == 2
    if erased_id:
        org.admin(ERASE_MUTATION, id=erased_id, cascade=True)
    else:
        clock.advance(days=31)
        expire_trash(org)
    # `pipeline` needs the last state of an expired customer.
    expected_keys = [] if erased_id else [org.build_key(f"{B}:trashed").encode()]
    assert [*shared_redis.scan_iter(pattern, count=10_000)] == expected_keys
    assert org.admin.get_error(RESTORE_MUTATION, id=B)["code"] == "NOT_FOUND"


def test_erasing_an_expired_target_erases_its_retained_sources(org, shared_redis, clock):
    merge_into(org.admin, A, B)
    org.admin.delete(A)
    clock.advance(days=31)
    expire_trash(org)
    pattern = org.build_key("customer:*:trashed")
    assert len([*shared_redis.scan_iter(pattern, count=10_000)]) == 2
    org.admin(ERASE_MUTATION, id=A)
    assert [*shared_redis.scan_iter(pattern, count=10_000)] == []


@record(description="A site of a customer.")
class Site(Node):
    customer: Customer = parent("Its customer.")
    payer: Customer | None = reference("The customer that pays for it.", listed_as="paidSites")


@extend(Customer)
class CustomerAdditions:
    tax_code: str | None = stored("Its tax code.", Unique())


def test_merge_and_undo_cover_user_types_and_unique_fields(redis_url, batch_size):
    query = "{ customers { nodes { taxCode } } sites { nodes { customer { id } payer { id } } } }"
    with RunningGraph(redis_url, types=[Site, CustomerAdditions]) as running:
        running.create("Customer", id=A)
        running.create("Customer", id=B, taxCode="42")
        running.create("Site", customerId=B, payerId=B)
        original = running.get_data(query)
        assert merge_into(running.get_data, A, B) == 2
        assert running.get_data(query) == {
            "customers": {"nodes": [{"taxCode": "42"}]},
            "sites": {"nodes": [{"customer": {"id": A}, "payer": {"id": A}}]},
        }
        running.get_data(RESTORE_MUTATION, id=B)
        assert running.get_data(query) == original
