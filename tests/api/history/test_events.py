"""A record's history, and the org's `events` connection."""

import pytest

from tests.support.history import (
    EVENTS_QUERY,
    HISTORY_QUERY,
    get_actions,
    get_event_cursor,
    get_events,
    get_field_changes,
    get_history,
    get_last_event_time,
)

AUDIT_FIELDS = "query($id: ID!) { node(id: $id) { createdBy { id } updatedBy { id } createdAt updatedAt } }"
BATCH = "mutation($operations: [Operation!]!) { applyBatch(operations: $operations) { __typename } }"


def test_history_records_actor_and_changed_fields(org):
    ann = org.add_rep("ann")
    deal = ann.create("Initiative", value={"amount": "100"}, attributes={"roof": {"color": "red"}})
    org.admin.update(deal, stage="PROPOSAL", value={"amount": "250.50"}, attributes={"roof": {"color": "blue"}})
    updated, created = get_history(ann, deal)
    assert get_field_changes(updated) == {
        "stage": ("PROSPECT", "PROPOSAL"),
        "value.amount": ("100", "250.50"),
        "attributes.roof.color": ("red", "blue"),
    }
    assert (updated["action"], updated["actor"], updated["via"]) == ("UPDATED", {"id": "rep:admin"}, "api")
    assert (created["action"], created["actor"], created["changes"]) == ("CREATED", {"id": "rep:ann"}, [])
    assert ann(AUDIT_FIELDS, id=deal)["node"] == {
        "createdBy": {"id": "rep:ann"},
        "updatedBy": {"id": "rep:admin"},
        "createdAt": created["at"],
        "updatedAt": updated["at"],
    }
    assert get_events(ann, types=["INITIATIVE"]) == [created, updated]


def test_no_op_write_creates_no_event(org):
    deal = org.admin.create("Initiative", name="Same")
    org.admin.update(deal, name="Same")
    assert get_actions(get_history(org.admin, deal)) == [("CREATED", deal)]


def test_batch_creates_one_event_per_record(org):
    deal = org.admin.create("Initiative", name="a")
    after = get_event_cursor(org.admin)
    operations = [{"updateInitiative": {"id": deal, "input": {"name": name}}} for name in "bc"]
    operations.append({"createCustomer": {"input": {"id": "customer:c", "name": "C"}}})
    org.admin(BATCH, operations=operations)
    actual_events = get_events(org.admin, after=after)
    assert get_actions(actual_events) == [("UPDATED", deal), ("CREATED", "customer:c")]
    assert get_field_changes(actual_events[0]) == {"name": ("a", "c")}


def test_upsert_feed_and_import_create_events(org, tmp_path):
    org.import_records([{"id": "customer:i", "name": "Imported", "externalId": "1"}])
    org.admin('mutation { upsertCustomers(inputs: [{ externalId: "1", name: "Upserted" }]) { updated } }')
    csv_path = tmp_path / "customers.csv"
    csv_path.write_text("externalId,name\n1,Fed\n2,New\n")
    org.run_cli_in_process("feed", "customers", csv_path, "--overwrite")
    summaries = [(event["action"], event["via"], event["actor"]) for event in get_events(org.admin, types=["CUSTOMER"])]
    assert summaries == [
        ("CREATED", "import", None),
        ("UPDATED", "api", {"id": "rep:admin"}),
        ("UPDATED", "feed", None),
        ("CREATED", "feed", None),
    ]


def test_stage_entered_at_changes_only_with_stage(org):
    query = "query($id: ID!) { initiative(id: $id) { stageEnteredAt } }"
    deal = org.admin.create("Initiative")
    assert org.admin(query, id=deal)["initiative"]["stageEnteredAt"] == get_last_event_time(org.admin)
    org.admin.update(deal, stage="WON")
    won_at = get_last_event_time(org.admin)
    org.admin.update(deal, name="Later")
    operations = [{"updateInitiative": {"id": deal, "input": {"stage": stage}}} for stage in ("LOST", "WON")]
    org.admin(BATCH, operations=operations)
    assert org.admin(query, id=deal)["initiative"]["stageEnteredAt"] == won_at


def test_history_paginates_forward_and_backward(org):
    deal = org.admin.create("Initiative", name="0")
    for number in range(1, 8):
        org.admin.update(deal, name=str(number))
    all_events = get_history(org.admin, deal)
    assert len(all_events) == 8

    def fetch_pages(size_argument, cursor_argument, has_more_field, cursor_field):
        page_nodes, arguments = [], {size_argument: 3}
        while True:
            page = org.admin(HISTORY_QUERY, id=deal, **arguments)["node"]["history"]
            assert page["totalCount"] == 8
            page_nodes.append(page["nodes"])
            if not page["pageInfo"][has_more_field]:
                return page_nodes
            arguments[cursor_argument] = page["pageInfo"][cursor_field]

    assert fetch_pages("first", "after", "hasNextPage", "endCursor") == [
        all_events[:3],
        all_events[3:6],
        all_events[6:],
    ]
    assert fetch_pages("last", "before", "hasPreviousPage", "startCursor") == [
        all_events[5:],
        all_events[2:5],
        all_events[:2],
    ]


@pytest.mark.parametrize("page_size", [1, 2, 100])
def test_events_paginate_within_one_commit(org, page_size):
    ids = [f"customer:{number}" for number in range(5)]
    org.admin(BATCH, operations=[{"createCustomer": {"input": {"id": id, "name": id}}} for id in ids])
    assert [event["recordId"] for event in get_events(org.admin, types=["CUSTOMER"], first=page_size)] == ids


def test_events_filter_by_time_type_and_field(org):
    deal = org.admin.create("Initiative")
    project = org.admin.create("Project", initiativeId=deal)
    get_last_event_time(org.admin)
    org.admin.update(deal, value={"amount": "5"})
    since = get_last_event_time(org.admin)
    org.admin.update(deal, attributes={"valued": True})
    org.admin.delete(deal, cascade=True)
    assert [event["action"] for event in get_events(org.admin, since=since)] == ["UPDATED", "UPDATED", "DELETED"]
    assert [set(get_field_changes(event)) for event in get_events(org.admin, fields=["value"])] == [
        {"value.amount", "value.currency"}
    ]
    assert get_events(org.admin, fields=["attributes.value"]) == []
    created, deleted = get_events(org.admin, types=["PROJECT"])
    assert (created["recordId"], created["node"]) == (project, None)
    assert (deleted["recordId"], deleted["recordIds"]) == (deal, [deal, project])


def test_events_use_current_visibility(org):
    ann, bob = org.add_rep("ann"), org.add_rep("bob")
    deal = ann.create("Initiative")
    assert get_events(bob, types=["INITIATIVE"]) == []
    org.admin.update(deal, repId=bob.id)
    assert get_events(ann, types=["INITIATIVE"]) == []
    assert [event["action"] for event in get_events(bob, types=["INITIATIVE"])] == ["CREATED", "UPDATED"]


def test_deleted_actor_is_null_even_after_id_reuse(org):
    ann = org.add_rep("ann")
    deal = ann.create("Initiative")
    org.admin.update(deal, repId="rep:admin")
    get_last_event_time(org.admin)
    org.admin.delete(ann.id)
    assert org.admin(AUDIT_FIELDS, id=deal)["node"]["createdBy"] is None
    org.add_rep("ann")
    assert org.admin(AUDIT_FIELDS, id=deal)["node"]["createdBy"] is None
    assert get_history(org.admin, deal)[-1]["actor"] is None


def test_reused_id_starts_with_empty_history(org):
    org.admin.create("Customer", id="customer:x")
    org.admin.update("customer:x", name="Old")
    org.admin.delete("customer:x")
    org.admin.create("Customer", id="customer:x")
    assert get_actions(get_history(org.admin, "customer:x")) == [("CREATED", "customer:x")]
    assert [bool(event["node"]) for event in get_events(org.admin, types=["CUSTOMER"])] == [False, False, False, True]


@pytest.mark.parametrize("cursor", ["", "nonsense", "é", "W10=", "WyJldmVudHMiLCAieCJd"])
def test_malformed_cursor_is_rejected(org, cursor):
    for document in (EVENTS_QUERY, HISTORY_QUERY):
        error = org.admin.get_error(document, id="rep:admin", after=cursor)
        assert (error["code"], error["field"]) == ("BAD_USER_INPUT", "after")


def test_batch_that_reuses_id_reports_deletion_before_creation(org):
    id = org.admin.create("Customer")
    delete, create = {"deleteCustomer": {"id": id}}, {"createCustomer": {"input": {"id": id, "name": "Next"}}}
    org.admin(BATCH, operations=[delete, create, delete, create])
    actual_events = get_events(org.admin, types=["CUSTOMER"])
    assert [event["action"] for event in actual_events] == ["CREATED", "DELETED", "CREATED", "DELETED", "CREATED"]


@pytest.mark.parametrize(
    ("old", "patch", "expected"),
    [
        ({"a": {}}, {"b": 1}, {"attributes.a.b": (None, 1), "attributes.a": ({}, {"b": 1})}),
        ({"a": {"b": None}}, None, {"attributes.a": ({"b": None}, None)}),
        ({"a": {"b": 1}}, {"b": None}, {"attributes.a.b": (1, None)}),
        ({"z": 1}, {}, {"attributes.a": (None, {})}),
        ({"z": 1}, {"b.c": []}, {"attributes.a.b\\.c": (None, [])}),
    ],
)
def test_changes_distinguish_empty_object_from_null(org, old, patch, expected):
    id = org.admin.create("Customer", attributes=old)
    org.admin.update(id, attributes={"a": patch})
    assert get_field_changes(get_history(org.admin, id)[0]) == expected
