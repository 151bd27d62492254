"""The record type `FieldDefinition`: who can write it, its validation, and its transfer."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.backups import back_up, restore_copy
from tests.support.feed_runner import Feeder

CREATE = "mutation($input: FieldDefinitionCreate!) { createFieldDefinition(input: $input) { __typename } }"
UPDATE = """mutation($input: FieldDefinitionUpdate!) {
  updateFieldDefinition(id: "fieldDefinition:tier", input: $input) { __typename } }"""
LIST = """{ fieldDefinitions { nodes {
  name recordType key type options { value label isRetired } isRequired requiredFromStage } } }"""
CREATE_INVALID_CUSTOMER = 'mutation { createCustomer(input: {name: "A", attributes: {tier: 1}}) { __typename } }'
OPTIONS = [{"value": "gold", "label": "Gold"}, {"value": "tin", "isRetired": True}]
TIER = {"name": "Tier", "recordType": "CUSTOMER", "key": "tier", "type": "CHOICE", "options": OPTIONS}


@pytest.fixture
def tier(org):
    org.admin(CREATE, input=TIER | {"id": "fieldDefinition:tier"})


def test_everyone_reads_and_only_admins_write(org, tier):
    manager = org.add_rep("lead", "MANAGER")
    expected_options = [
        {"value": "gold", "label": "Gold", "isRetired": False},
        {"value": "tin", "label": "tin", "isRetired": True},
    ]
    assert manager(LIST)["fieldDefinitions"]["nodes"] == [
        TIER | {"options": expected_options, "isRequired": False, "requiredFromStage": None}
    ]
    assert manager.get_error(CREATE, input=TIER | {"key": "other"})["code"] == "FORBIDDEN"
    assert manager.get_error(UPDATE, input={"name": "Level"})["code"] == "FORBIDDEN"
    delete = 'mutation { deleteFieldDefinition(id: "fieldDefinition:tier") { __typename } }'
    assert manager.get_error(delete)["code"] == "FORBIDDEN"


def test_filters_orders_groups_and_history(org, tier):
    org.admin(CREATE, input=TIER | {"recordType": "REP"})
    org.admin(UPDATE, input={"options": [{"value": "gold"}]})
    data = org.admin("""{
      filtered: fieldDefinitions(filter: {recordType: {eq: REP}, type: {eq: CHOICE}}) { nodes { recordType } }
      sorted: fieldDefinitions(orderBy: [RECORD_TYPE_ASC]) { nodes { recordType } }
      fieldDefinition(id: "fieldDefinition:tier") { history(first: 1) { nodes { changes { field to } } } }
    }""")
    assert data["filtered"]["nodes"] == [{"recordType": "REP"}]
    assert data["sorted"]["nodes"] == [{"recordType": "REP"}, {"recordType": "CUSTOMER"}]
    assert data["fieldDefinition"]["history"]["nodes"][0]["changes"] == [
        {"field": "options", "to": [{"value": "gold", "label": "gold", "isRetired": False}]}
    ]
    org.run_check()


def test_identifying_fields_are_immutable(org, tier):
    for name, value in ("recordType", "REP"), ("key", "level"), ("type", "MULTI_CHOICE"):
        error = org.admin.get_error(UPDATE, input={name: value})
        assert error["code"] == "BAD_USER_INPUT"
        assert error["field"].endswith(name)
    org.admin(UPDATE, input=TIER | {"name": "Level"})


def test_invalid_definitions_are_rejected(org):
    for fields, expected_field in [
        ({"options": []}, "options"),
        ({"type": "TEXT"}, "options"),
        ({"options": [{"value": " "}]}, "options.0.value"),
        ({"options": [{"value": "a", "label": "x" * 256}]}, "options.0.label"),
        ({"options": [{"value": "a"}, {"value": "a", "label": "b"}]}, "options.1.value"),
        ({"options": [{"value": "a"}, {"value": "b", "label": "a"}]}, "options.1.label"),
        ({"options": [{"value": str(number)} for number in range(1001)]}, "options"),
        ({"key": "roof.color"}, "key"),
        ({"key": "tier "}, "key"),
        ({"requiredFromStage": "WON"}, "requiredFromStage"),
        ({"recordType": "INITIATIVE", "requiredFromStage": "LOST"}, "requiredFromStage"),
    ]:
        error = org.admin.get_error(CREATE, input=TIER | fields)
        assert (error["code"], error["field"].removeprefix("input.")) == ("BAD_USER_INPUT", expected_field)


def test_key_is_unique_under_concurrent_creates(org):
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda _: org.admin.post(CREATE, {"input": TIER}).json(), range(6)))
    codes = [response["errors"][0]["extensions"]["code"] for response in responses if "errors" in response]
    assert codes == ["ALREADY_EXISTS"] * 5


def test_restore_from_the_trash_requires_an_unused_key(org, tier):
    restore = 'mutation { restore(id: "fieldDefinition:tier") { __typename } }'
    org.admin.delete("fieldDefinition:tier")
    org.admin(CREATE_INVALID_CUSTOMER)
    org.admin(CREATE, input=TIER | {"id": "fieldDefinition:other"})
    assert org.admin.get_error(restore)["code"] == "ALREADY_EXISTS"
    org.admin.delete("fieldDefinition:other")
    org.admin(restore)
    assert org.admin.get_error(CREATE_INVALID_CUSTOMER)["code"] == "BAD_USER_INPUT"


def test_restored_backup_enforces_its_definitions(org, tier, tmp_path):
    restored_org = restore_copy(org, back_up(org, tmp_path))
    assert restored_org.admin(LIST) == org.admin(LIST)
    assert restored_org.admin.get_error(CREATE_INVALID_CUSTOMER)["code"] == "BAD_USER_INPUT"


def test_feed_creates_definitions(org, tmp_path):
    content = "Name,Record Type,Key,Type,Options\nTier,CUSTOMER,tier,CHOICE,gold;tin\nBad,CUSTOMER,tier,TEXT,\n"
    report = Feeder(org, tmp_path)("fieldDefinitions", content)
    assert "already has a definition" in report.pop(3)
    assert report == {"created": 1}
    (definition,) = org.admin(LIST)["fieldDefinitions"]["nodes"]
    assert [option["value"] for option in definition["options"]] == ["gold", "tin"]


def test_check_reports_a_duplicate_key(org, tier, shared_redis):
    org.admin(CREATE, input=TIER | {"id": "fieldDefinition:other", "key": "other"})
    shared_redis.hset(org.build_key("fieldDefinition:other"), "key", "tier")
    result = org.run_cli_in_process("check", check=False)
    assert result.exit_code == 1
    assert "already has a definition for 'tier'" in result.stdout + result.stderr


def test_import_reports_invalid_definitions_and_writes_nothing(org, tier, tmp_path):
    lines = [
        TIER | {"id": "fieldDefinition:1"},
        TIER | {"id": "fieldDefinition:2", "key": "level"},
        TIER | {"id": "fieldDefinition:3", "key": "level"},
        TIER | {"id": "fieldDefinition:4", "key": "note", "type": "TEXT"},
        {"id": "customer:1", "name": "Valid"},
    ]
    path = tmp_path / "definitions.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    result = org.run_cli("import", path, check=False)
    assert result.returncode == 1
    for expected_text in "definition for 'tier'", "definition for 'level'", "A TEXT field has no options":
        assert expected_text in result.stderr
    assert org.admin("{ customers { totalCount } }")["customers"] == {"totalCount": 0}
    for _ in range(2):
        org.import_records([lines[1], TIER | {"id": "fieldDefinition:tier"}])
    assert len(org.admin(LIST)["fieldDefinitions"]["nodes"]) == 2
