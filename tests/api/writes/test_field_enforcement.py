"""Field definitions constrain the values that each kind of write changes."""

import asyncio

import pytest

from salesgraph.storage.records import operations
from tests.support.backups import back_up, restore_copy
from tests.support.feed_runner import Feeder

OPTIONS = [{"value": "gold"}, {"value": "silver"}, {"value": "tin", "isRetired": True}]
INVALID_TIER_MESSAGE = "'bronze' is not valid for 'Tier'. Expected one of 'gold', 'silver'."
INVALID_INPUT = '{attributes: {tier: "bronze"}}'
STATE_QUERY = "{ customers { nodes { id version attributes } } initiatives { nodes { id version attributes } } }"


def define_tier(org, record_type="CUSTOMER", **fields):
    defaults = {"name": "Tier", "recordType": record_type, "key": "tier", "type": "CHOICE", "options": OPTIONS}
    return org.admin.create("FieldDefinition", **defaults | fields)


def get_error_message(write, *arguments, **fields):
    with pytest.raises(AssertionError, match="BAD_USER_INPUT") as raised:
        write(*arguments, **fields)
    return str(raised.value)


def get_attributes(org, record_id):
    return org.admin("query($id: ID!) { node(id: $id) { attributes } }", id=record_id)["node"]["attributes"]


@pytest.mark.parametrize(
    ("field_type", "valid_values", "invalid_values"),
    [
        ("TEXT", ["a", "", "1"], [1, True, ["a"], [], {"a": "b"}]),
        ("NUMBER", [0, -1.5, 2**60], ["1", "", True, [1], {}]),
        ("BOOLEAN", [True, False], [1, 0, "true"]),
        ("DATE", ["2028-02-29"], ["2026-02-29", "20260301", "2026-03-01T00:00:00Z", 20260301, ["2026-03-01"]]),
        ("CHOICE", ["gold"], ["Gold", "tin", "", ["gold"], {"a": 1}]),
        ("MULTI_CHOICE", [[], ["silver", "gold"]], ["gold", ["gold", "gold"], ["tin"], [None], [["gold"]], ["x"]]),
    ],
)
def test_value_must_have_the_defined_type(org, field_type, valid_values, invalid_values):
    define_tier(org, type=field_type, options=OPTIONS if "CHOICE" in field_type else [])
    for value in [*valid_values, None]:
        customer_id = org.admin.create("Customer", attributes={"tier": value, "other": 1})
        assert get_attributes(org, customer_id)["tier"] == value
    for value in invalid_values:
        assert "attributes.tier" in get_error_message(org.admin.create, "Customer", attributes={"tier": value})
    org.admin.create("Contact", attributes={"tier": invalid_values[0]})


@pytest.mark.cache_matrix
def test_every_mutation_rejects_an_invalid_value(org):
    org.admin.create("Customer", id="customer:a", externalId="a")
    org.admin.create("Customer", id="customer:b")
    org.admin.create("Customer", id="customer:invalid", attributes={"tier": "bronze"})
    org.admin.create("Initiative", id="initiative:a")
    milestone = {"name": "Invalid", "attributes": {"tier": "bronze"}}
    org.admin.create("Initiative", id="initiative:invalid", projects=[{"name": "A", "milestones": [milestone]}])
    for record_type in "ORG", "CUSTOMER", "INITIATIVE", "MILESTONE":
        define_tier(org, record_type)
    expected_state = org.admin(STATE_QUERY)
    new_record = '{name: "New", attributes: {tier: "bronze"}}'
    for field in [
        f"createCustomer(input: {new_record})",
        f'createInitiative(input: {{name: "A", projects: [{{name: "B", milestones: [{new_record}]}}]}})',
        f'updateCustomer(id: "customer:a", input: {INVALID_INPUT})',
        f"updateOrg(input: {INVALID_INPUT})",
        f'updateCustomers(filter: {{externalId: {{eq: "a"}}}}, input: {INVALID_INPUT}, atMost: 5)',
        f'applyBatch(operations: [{{updateCustomer: {{id: "customer:a", input: {INVALID_INPUT}}}}}])',
        'upsertCustomers(inputs: [{externalId: "a", attributes: {tier: "bronze"}}])',
        'upsertCustomers(inputs: [{externalId: "new", name: "New", attributes: {tier: "bronze"}}])',
        f'mergeCustomers(targetId: "customer:a", sourceIds: ["customer:b"], input: {INVALID_INPUT})',
        'mergeCustomers(targetId: "customer:a", sourceIds: ["customer:invalid"])',
        f'copyInitiative(id: "initiative:a", input: {INVALID_INPUT})',
        'copyInitiative(id: "initiative:invalid")',
    ]:
        error = org.admin.get_error(f"mutation {{ {field} {{ __typename }} }}")
        assert error["code"] == "BAD_USER_INPUT", field
        assert error["field"].endswith("attributes.tier"), field
        assert INVALID_TIER_MESSAGE in error["message"], field
    assert org.admin(STATE_QUERY) == expected_state


def test_merge_input_overrides_an_invalid_source_value(org):
    org.admin.create("Customer", id="customer:a")
    org.admin.create("Customer", id="customer:b", attributes={"tier": "bronze"})
    define_tier(org, isRequired=True)
    org.admin("""mutation {
      mergeCustomers(targetId: "customer:a", sourceIds: ["customer:b"], input: {attributes: {tier: "gold"}}) {
        __typename } }""")
    assert get_attributes(org, "customer:a") == {"tier": "gold"}


def test_unchanged_values_are_not_validated(org):
    invalid_id = org.admin.create("Customer", attributes={"tier": "bronze"})
    retired_id = org.admin.create("Customer", attributes={"tier": "tin"})
    missing_id = org.admin.create("Customer")
    define_tier(org, isRequired=True)
    for customer_id, tier in (invalid_id, "bronze"), (retired_id, "tin"), (missing_id, None):
        org.admin.update(customer_id, name="Renamed", attributes={"tier": tier, "other": 1})
        assert get_attributes(org, customer_id).get("tier") == tier
    assert "'tin' is a retired option" in get_error_message(org.admin.update, invalid_id, attributes={"tier": "tin"})


def test_list_keeps_its_retired_options(org):
    customer_id = org.admin.create("Customer", attributes={"tier": ["tin"]})
    define_tier(org, type="MULTI_CHOICE")
    org.admin.update(customer_id, attributes={"tier": ["gold", "tin"]})
    org.admin.update(customer_id, attributes={"tier": ["gold"]})
    assert "retired" in get_error_message(org.admin.update, customer_id, attributes={"tier": ["gold", "tin"]})


def test_required_value_applies_on_create_and_on_clearing(org):
    define_tier(org, type="TEXT", options=[], isRequired=True)
    customer_id = org.admin.create("Customer", attributes={"tier": "a"})
    assert "'Tier' is required" in get_error_message(org.admin.create, "Customer")
    for attributes in None, {"tier": None}, {"tier": " "}:
        assert "is required" in get_error_message(org.admin.create, "Customer", attributes=attributes)
        assert "is required" in get_error_message(org.admin.update, customer_id, attributes=attributes)


def test_required_from_stage(org):
    create, update = org.admin.create, org.admin.update
    step_id = create("PipelineStep", stage="PROPOSAL", position=1)
    existing_id = create("Initiative", stage="PROPOSAL")
    define_tier(org, "INITIATIVE", requiredFromStage="PROPOSAL")
    initiative_id = create("Initiative", stage="QUALIFIED")
    for fields in {"stage": "PROPOSAL"}, {"stage": "WON"}, {"stepId": step_id}:
        assert "required from stage PROPOSAL" in get_error_message(create, "Initiative", **fields)
        assert "required from stage PROPOSAL" in get_error_message(update, initiative_id, **fields)
    create("Initiative", stage="LOST")
    update(initiative_id, stage="LOST")
    assert "in stage WON" in get_error_message(update, initiative_id, stage="WON")
    update(initiative_id, stepId=step_id, attributes={"tier": "gold"})
    assert "in stage PROPOSAL" in get_error_message(update, initiative_id, attributes=None)
    update(initiative_id, stage="QUALIFIED", attributes=None)
    update(existing_id, stepId=step_id, attributes={"other": 1})
    assert "in stage WON" in get_error_message(update, existing_id, stage="WON")


def test_batch_applies_its_own_definition_changes(org):
    batch = "mutation($operations: [Operation!]!) { applyBatch(operations: $operations) { __typename } }"
    definition = {"id": "fieldDefinition:a", "name": "Tier", "recordType": "CUSTOMER", "key": "tier", "type": "NUMBER"}
    define = {"createFieldDefinition": {"input": definition}}
    create = {"createCustomer": {"input": {"name": "A", "attributes": {"tier": "gold"}}}}
    error = org.admin.get_error(batch, operations=[create, define, create])
    assert error["field"] == "operations.2.createCustomer.input.attributes.tier"
    org.admin(batch, operations=[define])
    org.admin(batch, operations=[{"deleteFieldDefinition": {"id": "fieldDefinition:a"}}, create])


def test_feed_and_sheet_reject_only_the_invalid_rows(org, tmp_path):
    define_tier(org, isRequired=True)
    feed = Feeder(org, tmp_path)
    report = feed("customers", "externalId,name,attributes.tier\na,A,gold\nb,B,bronze\nc,C,\nd,D,tin\n")
    assert "bronze" in report.pop(3)
    assert "is required" in report.pop(4)
    assert "retired" in report.pop(5)
    assert report == {"created": 1}
    assert "bronze" in feed("customers", "externalId,name,attributes.tier\na,A,bronze\n")[2]
    sheet_path = tmp_path / "sheet.csv"
    org.run_cli_in_process("export", "--type", "customers", "--output", sheet_path)
    assert "bronze" in feed("customers", sheet_path.read_bytes().replace(b"gold", b"bronze"))[2]
    assert [node["attributes"] for node in org.admin(STATE_QUERY)["customers"]["nodes"]] == [{"tier": "gold"}]


def test_import_and_restores_keep_invalid_values(org, tmp_path):
    define_tier(org, isRequired=True)
    org.import_records(
        [{"id": "customer:a", "name": "A", "attributes": {"tier": "bronze"}}, {"id": "customer:b", "name": "B"}]
    )
    org.admin.delete("customer:a")
    org.admin('mutation { restore(id: "customer:a") { __typename } }')
    org.run_check()
    for each_org in org, restore_copy(org, back_up(org, tmp_path)):
        assert get_attributes(each_org, "customer:a") == {"tier": "bronze"}
        assert get_attributes(each_org, "customer:b") is None


@pytest.mark.parametrize("change", ["first definition", "second definition", "retired option"])
@pytest.mark.parametrize("verb", ["create", "update"])
def test_concurrent_definition_change_on_another_worker_is_enforced(org, serve, monkeypatch, change, verb):
    other_admin = org.admin.with_server(serve(cache_mb=255))
    customer_id = org.admin.create("Customer")
    if change != "first definition":
        definition_id = define_tier(org, key="tier" if change == "retired option" else "other")
    enforce_definitions = operations.enforce_definitions
    options = [{"value": "gold", "isRetired": True}]
    validated_records = []

    def change_definition():
        if change == "retired option":
            other_admin.update(definition_id, options=options)
        else:
            other_admin.create("FieldDefinition", recordType="CUSTOMER", key="tier", type="CHOICE", options=options)

    async def enforce_then_change_definition(transaction, record_type, old_record, record):
        await enforce_definitions(transaction, record_type, old_record, record)
        if record_type.key == "customer":
            validated_records.append(record)
            await asyncio.to_thread(change_definition)

    monkeypatch.setattr(operations, "enforce_definitions", enforce_then_change_definition)
    write, target = (org.admin.create, "Customer") if verb == "create" else (org.admin.update, customer_id)
    assert "'gold' is a retired option" in get_error_message(write, target, attributes={"tier": "gold"})
    assert len(validated_records) == 1
    assert [node["attributes"] for node in org.admin(STATE_QUERY)["customers"]["nodes"]] == [None]
