"""`FieldDefinition.invalidCount`."""

import pytest

OPTIONS = [{"value": "a"}, {"value": "b"}, {"value": "old", "isRetired": True}]


def define_field(org, field_type="TEXT", record_type="INITIATIVE", **fields):
    return org.admin.create("FieldDefinition", recordType=record_type, key="extra", type=field_type, **fields)


def query_counts(client):
    return [
        node["invalidCount"]
        for node in client("{ fieldDefinitions { nodes { invalidCount } } }")["fieldDefinitions"]["nodes"]
    ]


@pytest.mark.parametrize(
    ("field_type", "valid_values", "invalid_values"),
    [
        ("TEXT", ["a", "3"], [3, True, ["a"], {"a": "a"}, {}]),
        ("NUMBER", [0, 1.5], ["3", True, ""]),
        ("BOOLEAN", [True, False], [1, "true"]),
        ("DATE", ["2026-03-01"], ["2026-02-30", "1 Feb 1980", 20260301]),
        ("CHOICE", ["a", "old"], ["A", "c", "c", ["a"], 1]),
        ("MULTI_CHOICE", [[], ["b", "old"]], ["a", ["a", "c"], ["a", "a"], [["a"]], [{}]]),
    ],
)
def test_count_agrees_with_write_validation(org, field_type, valid_values, invalid_values):
    for value in [None, *valid_values, *invalid_values]:
        org.admin.create("Initiative", attributes={"extra": value})
    define_field(org, field_type, options=OPTIONS if "CHOICE" in field_type else [])
    assert query_counts(org.admin) == [len(invalid_values)]
    mutation = 'mutation($value: JSON) { createInitiative(input: {name: "A", attributes: $value}) { __typename } }'
    for value in invalid_values:
        assert org.admin.get_error(mutation, value={"extra": value})["code"] == "BAD_USER_INPUT"


@pytest.mark.cache_matrix
def test_count_follows_records_and_options(org):
    ids = [org.admin.create("Initiative", attributes={"extra": value}) for value in "abcd"]
    definition_id = define_field(org, "CHOICE", options=OPTIONS)
    assert query_counts(org.admin) == [2]
    org.admin.update(definition_id, options=[*OPTIONS, {"value": "c"}])
    assert query_counts(org.admin) == [1]
    org.admin.update(ids[3], attributes={"extra": "a"})
    assert query_counts(org.admin) == [0]
    org.admin.update(definition_id, options=[{"value": "b"}])
    assert query_counts(org.admin) == [3]


def test_missing_values_count_where_they_are_required(org):
    for stage in ["PROSPECT", "QUALIFIED", "PROPOSAL", "WON", "LOST"]:
        org.admin.create("Initiative", stage=stage)
    for value in [" ", "text", []]:
        org.admin.create("Initiative", stage="WON", attributes={"extra": value})
    definition_id = define_field(org)
    assert query_counts(org.admin) == [1]
    for fields, expected_count in [
        ({"requiredFromStage": "PROPOSAL"}, 4),
        ({"requiredFromStage": "QUALIFIED"}, 5),
        ({"isRequired": True}, 7),
    ]:
        org.admin.update(definition_id, **fields)
        assert query_counts(org.admin) == [expected_count]


def test_only_readable_records_count(org):
    manager = org.add_rep("lead", "MANAGER")
    ann, bob = org.add_rep("ann", manager=manager), org.add_rep("bob")
    for client in (ann, ann, bob, manager, org.admin):
        client.create("Initiative", attributes={"extra": 1})
    define_field(org)
    assert [query_counts(client) for client in (ann, bob, manager, org.admin)] == [[2], [1], [3], [5]]


def test_each_record_type_has_its_own_count(org):
    org.admin.create("Customer")
    org.admin.create("Customer")
    type_names = [
        value["name"]
        for value in org.admin('{ __type(name: "RecordType") { enumValues { name } } }')["__type"]["enumValues"]
    ]
    type_names.remove("FIELD_DEFINITION")
    for type_name in type_names:
        define_field(org, record_type=type_name, isRequired=True)
    counts = {type_name: count for type_name, count in zip(type_names, query_counts(org.admin), strict=True) if count}
    assert counts == {"ORG": 1, "REP": 1, "CUSTOMER": 2}
