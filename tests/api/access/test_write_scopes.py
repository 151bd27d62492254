"""Tokens with `writeTypes`."""

import json
from unittest.mock import patch

import pytest
import strawberry
from graphql import get_named_type, is_leaf_type

from salesgraph import Context, Settings
from salesgraph.errors import BadInputError
from salesgraph.resolvers.records import to_constant_case
from salesgraph.schema.api import get_graphql_schema
from tests.support.all_types import (
    APP,
    CREATE_TOKEN,
    build_create_input,
    create_client,
    create_populated_org,
    get_error_code,
)
from tests.support.backups import back_up, restore_in_place
from tests.support.custom_types import graph
from tests.support.graphs import RunningGraph
from tests.support.harness import Org
from tests.support.history import RESTORE_MUTATION, downgrade_trash
from tests.support.merges import merge_into

MUTATION_FIELDS = get_graphql_schema(graph.schema).mutation_type.fields
WEBHOOK_URL = "http://127.0.0.1:9/events"


def call_mutation(client, name, /, **arguments):
    """Run the mutation `name`, and return its error code or None."""
    field = MUTATION_FIELDS[name]
    definitions = ", ".join(f"${argument}: {field.args[argument].type}" for argument in arguments)
    values = ", ".join(f"{argument}: ${argument}" for argument in arguments)
    selection = "" if is_leaf_type(get_named_type(field.type)) else "{ __typename }"
    return get_error_code(client, f"mutation({definitions}) {{ {name}({values}) {selection} }}", **arguments)


def build_record_calls():
    """Return (name, arguments, the keys of the types that it changes) for an org with the numbers 1 and 2."""
    calls = [("updateOrg", {"input": {"name": "Updated"}}, {"org"})]
    for record_type in graph.model.listable_types:
        key, name = record_type.key, record_type.name
        plural = record_type.plural[0].upper() + record_type.plural[1:]
        # The new record refers to the existing ones, and has unique values of its own.
        references = {field: value for field, value in build_create_input(key, 1).items() if field.endswith("Id")}
        new_record = build_create_input(key, 3) | references | {"externalId": "x3"}
        upsert = build_create_input(key, 1) | {"name": "Upserted"}
        del upsert["id"]
        record_filter = {"id": {"eq": f"{key}:1"}}
        calls += [
            (mutation_name, arguments, {key})
            for mutation_name, arguments in [
                (f"create{name}", {"input": new_record}),
                (f"update{name}", {"id": f"{key}:1", "input": {"name": "Updated"}}),
                (f"upsert{plural}", {"inputs": [upsert]}),
                (f"update{plural}", {"filter": record_filter, "input": {"name": "Filtered"}, "atMost": 1}),
                ("applyBatch", {"operations": [{f"update{name}": {"id": f"{key}:1", "input": {"name": "Batch"}}}]}),
                (f"delete{name}", {"id": f"{key}:3"}),
            ]
        ]
    project_types = {"project", "team", "member", "milestone", "deliverable", "resource"}
    calls += [
        ("createInitiative", {"input": {"name": "A", "projects": [{"name": "B"}]}}, {"initiative", "project"}),
        ("copyInitiative", {"id": "initiative:1"}, {"initiative", *project_types}),
        ("restore", {"id": "serviceContract:2"}, {"serviceContract", "siteVisit"}),
        ("deleteContact", {"id": "contact:2"}, {"contact", "activity"}),
        ("deleteCustomer", {"id": "customer:1", "cascade": True}, {"customer", "contact", "activity"}),
        ("deleteProject", {"id": "project:2", "cascade": True}, project_types),
        ("deleteInitiative", {"id": "initiative:1", "cascade": True}, {"initiative", "activity", *project_types}),
    ]
    return [call for call in calls if call[0] in MUTATION_FIELDS]


ADMINISTRATIVE_CALLS = {
    "erase": {"id": "contact:2"},
    "mergeCustomers": {"targetId": "customer:1", "sourceIds": ["customer:2"]},
    "mergeContacts": {"targetId": "contact:1", "sourceIds": ["contact:2"], "dryRun": True},
    "createToken": {"repId": "rep:admin", "writeTypes": ["CONTACT"]},
    "revokeToken": {"tokenId": "token:0000000000000000"},
    "adoptTokens": {"creatorId": "rep:owner"},
    "createWebhook": {"url": WEBHOOK_URL},
    "updateWebhook": {"webhookId": "webhook:1", "input": {"isPaused": True}},
    "rotateWebhookSecret": {"webhookId": "webhook:1"},
    "skipWebhookEvent": {"webhookId": "webhook:1", "eventId": "event:1"},
    "deleteWebhook": {"webhookId": "webhook:1"},
}


def export_records(org, directory):
    """Return the exported lines, with their histories, by id."""
    path = directory / "export.jsonl"
    # The graph read its settings when it was imported, so they have no Redis URL.
    with patch.object(graph, "settings", Settings(redis_url=org.redis_url)):
        org.run_cli_in_process("export", "--output", path, app=APP)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    return {line["id"]: line | {"export": None} for line in lines}


def test_every_mutation_has_a_call():
    assert {name for name, _, _ in build_record_calls()} | ADMINISTRATIVE_CALLS.keys() == MUTATION_FIELDS.keys()


@pytest.mark.parametrize(
    "scope",
    [
        {"org", "customer", "initiative", "team", "salesQuota", "serviceContract", "product"},
        {"rep", "contact", "project", "pipelineStep", "siteVisit", "fieldDefinition"},
        {"customer", "contact", "member", "milestone", "deliverable", "resource", "tip"},
        {"activity"},
        set(graph.model.types),
    ],
    ids=lambda scope: ",".join(sorted(scope)),
)
def test_no_mutation_changes_a_type_outside_the_scope(serve, tmp_path, scope):
    scope &= graph.model.types.keys()
    org = create_populated_org(serve(app=APP), graph.model, [1, 2])
    org.admin.delete("serviceContract:2", cascade=True)
    client = create_client(org, "rep:admin", [to_constant_case(key) for key in scope])
    records_before = export_records(org, tmp_path)
    for name, arguments in ADMINISTRATIVE_CALLS.items():
        assert call_mutation(client, name, **arguments) == "FORBIDDEN", name
    assert export_records(org, tmp_path) == records_before
    for name, arguments, changed_types in build_record_calls():
        if arguments.get("id", "").endswith(":3") and not changed_types <= scope:
            # The token could not create this record.
            arguments = {"id": arguments["id"].replace(":3", ":1")}
        expected_code = None if changed_types <= scope else "FORBIDDEN"
        assert call_mutation(client, name, **arguments) == expected_code, (name, arguments)
    records_after = export_records(org, tmp_path)
    changed_ids = [id for id in records_before | records_after if records_before.get(id) != records_after.get(id)]
    assert {id.partition(":")[0] for id in changed_ids} == scope


def test_partitions_shares_and_collaborators_are_not_changes(org):
    ann, bob = org.add_rep("ann"), org.add_rep("bob")
    for number in 1, 2:
        project = {"id": f"project:{number}", "name": "P", "teams": [{"name": "T"}], "budget": {"amount": "1"}}
        ann.create("Initiative", id=f"initiative:{number}", projects=[project])
    create_client(org, ann.id, ["MILESTONE"]).create("Milestone", projectId="project:1", assigneeId=bob.id)
    create_client(org, ann.id, ["PROJECT"]).update("project:1", initiativeId="initiative:2")
    create_client(org, ann.id, ["INITIATIVE"]).update("initiative:2", repId=bob.id)
    assert bob("{ teams { totalCount } }")["teams"]["totalCount"] == 2
    org.run_check()


def test_scope_is_kept_after_an_ownership_transfer_and_is_not_shared_between_tokens(org):
    ann, bob = org.add_rep("ann"), org.add_rep("bob")
    project = {"id": "project:1", "name": "P", "milestones": [{"name": "M", "assigneeId": ann.id}]}
    ann.create("Initiative", id="initiative:1", projects=[project])
    scoped_ann = create_client(org, ann.id, ["INITIATIVE"])
    ann.update("project:1", name="Unscoped")
    operations = [
        {"updateInitiative": {"id": "initiative:1", "input": {"repId": bob.id}}},
        {"updateProject": {"id": "project:1", "input": {"name": "Scoped"}}},
    ]
    assert call_mutation(scoped_ann, "applyBatch", operations=operations) == "FORBIDDEN"
    assert call_mutation(ann, "applyBatch", operations=operations) is None


def test_scope_does_not_extend_the_rights_of_the_rep(org):
    org.admin.create("Customer", id="customer:1")
    client = create_client(org, org.add_rep("ann").id, ["CUSTOMER"])
    assert call_mutation(client, "updateCustomer", id="customer:1", input={"name": "B"}) == "FORBIDDEN"


@pytest.mark.parametrize("activity_count", [2, 40], ids=["one-commit", "link-job"])
@pytest.mark.parametrize("is_old_format", [False, True])
def test_unlinks_and_relinks_are_refused_before_any_commit(serve, shared_redis, activity_count, is_old_format):
    org = Org(serve(max_write_records=30))
    org.admin.create("Contact", id="contact:1")
    for _ in range(2):
        activities = [{"name": "A", "kind": "CALL", "contactId": "contact:1"}] * (activity_count // 2)
        org.admin.create("Initiative", activities=activities)
    narrow_client = create_client(org, "rep:admin", ["CONTACT"])
    wide_client = create_client(org, "rep:admin", ["CONTACT", "ACTIVITY"])
    for name in "deleteContact", "restore":
        if name == "restore" and is_old_format:
            downgrade_trash(org, shared_redis)
        head = shared_redis.get(org.build_key("head"))
        assert call_mutation(narrow_client, name, id="contact:1") == "FORBIDDEN"
        assert shared_redis.get(org.build_key("head")) == head
        assert call_mutation(wide_client, name, id="contact:1") is None
    contact = org.admin('{ contact(id: "contact:1") { activities { totalCount } } }')["contact"]
    assert contact["activities"]["totalCount"] == activity_count


def test_deferred_relinks_of_a_later_type_are_refused_before_any_commit(serve, shared_redis):
    """The restore's own commit relinks only subsidiaries, which are in the scope."""
    org = Org(serve(max_write_records=30))
    org.admin.create("Customer", id="customer:1")
    referrer_ids = [org.admin.create("Customer", parentId="customer:1") for _ in range(20)]
    referrer_ids.append(org.admin.create("Initiative", customerId="customer:1"))
    for record_id in [*referrer_ids, "customer:1"]:
        org.admin.delete(record_id)
    for record_id in referrer_ids:
        org.admin(RESTORE_MUTATION, id=record_id)
    client = create_client(org, "rep:admin", ["CUSTOMER"])
    head = shared_redis.get(org.build_key("head"))
    assert call_mutation(client, "restore", id="customer:1") == "FORBIDDEN"
    assert shared_redis.get(org.build_key("head")) == head


def test_scoped_token_cannot_undo_a_merge_or_list_webhooks(org):
    target_id, source_id = org.admin.create("Customer"), org.admin.create("Customer")
    merge_into(org.admin, target_id, source_id)
    client = create_client(org, "rep:admin", ["CUSTOMER", "CONTACT", "INITIATIVE"])
    assert call_mutation(client, "restore", id=source_id, idempotencyKey="key") == "FORBIDDEN"
    assert get_error_code(client, "{ webhooks { url } }") == "FORBIDDEN"
    assert call_mutation(org.admin, "restore", id=source_id) is None


def test_scoped_token_cannot_grant_admin_access(org):
    client = create_client(org, "rep:admin", ["REP"])
    rep_id = client.create("Rep", email="ann@example.com", role="MANAGER")
    inactive_id = org.admin.create("Rep", email="bob@example.com", role="ADMIN")
    client.update(inactive_id, active=False, name="Bob")
    deleted_id = org.admin.create("Rep", email="cy@example.com", role="ADMIN")
    client.delete(deleted_id)
    for name, arguments in [
        ("createRep", {"input": {"name": "A", "email": "new@example.com", "role": "ADMIN"}}),
        ("updateRep", {"id": rep_id, "input": {"role": "ADMIN"}}),
        ("updateRep", {"id": "rep:admin", "input": {"email": "other@example.com"}}),
        ("updateRep", {"id": inactive_id, "input": {"active": True}}),
        ("restore", {"id": deleted_id}),
    ]:
        assert call_mutation(client, name, **arguments) == "FORBIDDEN", arguments


def test_user_mutation_writes_with_the_scope(redis_url):
    @strawberry.type
    class Mutation:
        @strawberry.mutation
        async def add_customer(self, info: strawberry.Info[Context]) -> bool:
            await info.context.execute('mutation { createCustomer(input: {name: "A"}) { __typename } }')
            return True

    with RunningGraph(redis_url, mutation=Mutation) as running:
        for write_type, expected_codes in ("CONTACT", ["FORBIDDEN"]), ("CUSTOMER", []):
            token = running.get_data(CREATE_TOKEN, rep="rep:admin", types=[write_type])["createToken"]["token"]
            assert running.get_error_codes("mutation { addCustomer }", token=token) == expected_codes
        assert running.get_data("{ customers { totalCount } }")["customers"]["totalCount"] == 1


def test_scopes_are_listed_stored_as_read_only_and_restored(org, shared_redis, tmp_path):
    payload = org.admin(CREATE_TOKEN, rep="rep:admin", types=["CONTACT", "CUSTOMER", "CONTACT"])["createToken"]
    empty_client = create_client(org, "rep:admin", [])
    # Release 0.2.0 reads only this field.
    assert shared_redis.hget(org.build_key(payload["tokenId"]), "readOnly") == b"True"
    path = back_up(org, tmp_path)
    assert call_mutation(org.admin, "revokeToken", tokenId=payload["tokenId"]) is None
    restore_in_place(org, path, "--with-tokens")
    assert org.admin("{ tokens { readOnly writeTypes } }")["tokens"] == [
        {"readOnly": False, "writeTypes": None},
        {"readOnly": False, "writeTypes": ["CUSTOMER", "CONTACT"]},
        {"readOnly": True, "writeTypes": []},
    ]
    client = org.server.client(payload["token"])
    client.create("Contact")
    assert call_mutation(client, "createInitiative", input={"name": "A"}) == "FORBIDDEN"
    assert call_mutation(empty_client, "createContact", input={"name": "A"}) == "FORBIDDEN"


def test_read_only_and_write_types_are_exclusive(org):
    error = org.admin.get_error(CREATE_TOKEN, rep="rep:admin", types=["CONTACT"], readOnly=True)
    assert (error["code"], error["field"]) == ("BAD_USER_INPUT", "writeTypes")


def test_command_creates_scoped_token(org):
    command = "token", "create", "--rep", "rep:admin", "--write-types"
    org.run_cli_in_process(*command, "customers, contacts", "--write-types", "SALES_QUOTA,org")
    write_types = org.admin("{ tokens { writeTypes } }")["tokens"][-1]["writeTypes"]
    assert set(write_types) == {"ORG", "CUSTOMER", "CONTACT", "SALES_QUOTA"}
    for value in "widgets", "":
        with pytest.raises(BadInputError, match=f"unknown type '{value}'.*customers"):
            org.run_cli_in_process(*command, value)
