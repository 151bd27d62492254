"""The schema that clients see."""

from collections import defaultdict

import pytest
from graphql import build_client_schema, get_introspection_query, print_schema

from tests.support import REPOSITORY_ROOT


@pytest.fixture(scope="module")
def schema(serve):
    anonymous_client = serve(cache_mb=256).client(None)
    return build_client_schema(anonymous_client(get_introspection_query(descriptions=True, one_of=True)))


def list_non_introspection_types(schema):
    return [type_ for name, type_ in schema.type_map.items() if not name.startswith("__")]


def test_every_schema_element_has_a_description(schema):
    elements = {}
    for type_ in list_non_introspection_types(schema):
        elements[type_.name] = type_
        for name, member in (getattr(type_, "fields", None) or getattr(type_, "values", {})).items():
            elements[f"{type_.name}.{name}"] = member
            elements |= {
                f"{type_.name}.{name}({key})": argument for key, argument in getattr(member, "args", {}).items()
            }
    assert {"Project", "Project.name", "Project.teams(first)", "ProjectCreate.name", "Stage.WON"} <= elements.keys()
    assert [name for name, element in elements.items() if element.description in (None, "", "None")] == []


def test_committed_schema_matches_served_schema(schema):
    committed = (REPOSITORY_ROOT / "schema.graphql").read_text(encoding="utf-8")
    assert print_schema(schema) + "\n" == committed, "Run `make schema`."


def test_is_one_of_is_null_except_on_input_types(serve):
    query = """{ operation: __type(name: "Operation") { isOneOf }
        money: __type(name: "Money") { isOneOf fields { type { isOneOf } } } }"""
    assert serve(cache_mb=256).client(None)(query) == {
        "operation": {"isOneOf": True},
        "money": {"isOneOf": None, "fields": [{"type": {"isOneOf": None}}] * 2},
    }


def test_client_caches_can_rely_on_ids_and_field_types(schema):
    node = schema.type_map["Node"]
    records = schema.get_possible_types(node)
    outputs = [type_ for type_ in list_non_introspection_types(schema) if hasattr(type_, "interfaces")]
    assert {type_ for type_ in outputs if "id" in type_.fields} == {node, *records}
    types = defaultdict(set)
    for record in records:
        for name, field in record.fields.items():
            types[name].add(str(field.type))
    # Selecting both variants of one of these fields requires an alias; see docs/sync.md.
    assert {name: field_types for name, field_types in types.items() if len(field_types) > 1} == {
        "kind": {"ActivityKind!", "ResourceKind!"},
        "rep": {"Rep!", "Rep"},
        "startDate": {"Date!", "Date"},
    }
