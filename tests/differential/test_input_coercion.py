"""Compares the executor's variable coercion with graphql-core's."""

from collections import Counter

import pytest
from graphql import (
    GraphQLError,
    GraphQLList,
    GraphQLNonNull,
    Undefined,
    coerce_input_value,
    get_argument_values,
    get_variable_values,
    is_input_type,
    parse,
    validate,
)

from salesgraph.errors import BadInputError
from salesgraph.execution.errors import RequestError
from salesgraph.execution.plans import Planner
from salesgraph.execution.variants import Operation
from salesgraph.resolvers.user_fields import UserFieldResolver
from tests.support.random_operations import INVALID_VALUES, SCHEMA, UPDATES_BY_FILTER, OperationGenerator

PLANNER = Planner(SCHEMA, UserFieldResolver)
INPUT_TYPES = [type_ for type_ in SCHEMA.type_map.values() if is_input_type(type_) and not type_.name.startswith("__")]


def tag_with_types(value):
    """Pair each scalar in `value` with its type, since Python treats 1, 1.0 and True as equal."""
    if isinstance(value, dict):
        return {name: tag_with_types(member) for name, member in value.items()}
    return list(map(tag_with_types, value)) if isinstance(value, list) else (type(value), value)


def compare_coercion(value, type_):
    """Assert that both implementations coerce `value` identically, and return whether it is valid."""
    try:
        actual = PLANNER.coercer_factory.build_coercer(type_)(value)
    except BadInputError:
        actual = Undefined
    assert tag_with_types(actual) == tag_with_types(coerce_input_value(value, type_)), (type_, value)
    return actual is not Undefined


def test_generated_value_coercion_matches_graphql_core():
    generator, valid = OperationGenerator(0, invalid_rate=0.08), Counter()
    for named_type in INPUT_TYPES * 8:
        for type_ in (
            named_type,
            GraphQLNonNull(named_type),
            GraphQLList(named_type),
            GraphQLList(GraphQLNonNull(named_type)),
        ):
            valid[compare_coercion(generator.generate_value(type_, 3), type_)] += 1
    assert valid[True] > 1000 and valid[False] > 500, valid


def test_mistyped_value_coercion_matches_graphql_core():
    assert {
        compare_coercion(value, type_) for type_ in INPUT_TYPES for value in [*INVALID_VALUES, 1.0, 1.5, "WON"]
    } == {
        True,
        False,
    }


@pytest.mark.parametrize(
    ("value", "valid"),
    [
        ({"deleteTeam": {"id": 1}}, True),
        ({"deleteTeam": {"id": 1, "cascade": None}}, False),
        ({"deleteTeam": None}, False),
        ({"deleteTeam": {"id": 1}, "deleteRep": None}, False),
        ({}, False),
    ],
)
def test_operation_requires_exactly_one_field(value, valid):
    assert compare_coercion(value, SCHEMA.get_type("Operation")) is valid


def test_invalid_variable_error_includes_name_and_field_path(org):
    query = "mutation($input: InitiativeCreate!) { createInitiative(input: $input) { __typename } }"
    error = org.admin.get_error(query, input={"name": "A", "projects": [{"name": "B"}, {"name": "C", "status": 1}]})
    assert (error["code"], error["field"]) == ("BAD_USER_INPUT", "projects.1.status")
    assert "$input" in error["message"]


def test_null_overriding_default_is_rejected_as_operation(org):
    query = """mutation($delete: DeleteTeamOperation = { id: "team:1" }) {
      applyBatch(operations: [{ deleteTeam: $delete }]) { __typename } }"""
    assert "must be non-nullable" in org.admin.get_error(query, delete=None)["message"]
    non_null_query = query.replace("DeleteTeamOperation", "DeleteTeamOperation!")
    assert org.admin.get_error(non_null_query)["code"] == "NOT_FOUND"
    assert org.admin.get_error(non_null_query, delete=None)["code"] == "BAD_USER_INPUT"


class NullableVariableGenerator(OperationGenerator):
    """Declares variables nullable wherever possible, omits their values, and nests them in JSON literals."""

    def generate_variable(self, type_, depth, name, parent_name):
        text = super().generate_variable(type_, depth, name, parent_name)
        if parent_name == "Operation" and self.draw_bool(0.6):
            self.declarations[-1] = self.declarations[-1].removesuffix("!")
        if not self.declarations[-1].endswith("!") and self.draw_bool(0.3):
            self.variables.pop(text[1:], None)
        return text

    def generate_source(self, type_, depth, name="", parent_name=""):
        if str(type_) != "JSON":
            return super().generate_source(type_, depth, name, parent_name)
        inner = SCHEMA.get_type(self.choice(["JSON", "ID", "Float", "Stage", "Decimal", "MoneyInput"]))
        variable = self.generate_variable(self.choice([inner, GraphQLList(inner)]), 1, "", "")
        return self.choice(["{a: X}", "[X, 1.5]", "{a: {b: [X]}, c: null}"]).replace("X", variable)


def evaluate_outcome(evaluate, *arguments):
    try:
        return tag_with_types(evaluate(*arguments))
    except GraphQLError:
        return "failed"


def compare_arguments(text, inputs):
    """Assert that both implementations agree on the root field's arguments, and return the outcome."""
    document = parse(text)
    if validate(SCHEMA, document):
        return "invalid"
    node = document.definitions[0]
    operation = Operation(PLANNER, document, node)
    expected_variables = get_variable_values(SCHEMA, node.variable_definitions or (), inputs)
    try:
        variables = operation.coerce_variables(inputs)
    except RequestError:
        assert isinstance(expected_variables, list), (text, inputs)
        return "rejected"
    (field_plan,) = operation.get_variant(variables).root.field_plans
    field_node = field_plan.details[0].node
    field = SCHEMA.get_root_type(node.operation).fields[field_node.name.value]
    actual = evaluate_outcome(field_plan.evaluate_arguments, variables)
    assert actual == evaluate_outcome(get_argument_values, field, field_node, expected_variables), (text, inputs)
    return "failed" if actual == "failed" else "coerced"


def test_generated_argument_coercion_matches_graphql_core():
    generator, outcomes = NullableVariableGenerator(0, invalid_rate=0.01), Counter()
    # An update by filter is stricter than graphql-core about variables that are omitted.
    mutations = [name for name in SCHEMA.mutation_type.fields if name not in UPDATES_BY_FILTER]
    fields = [("mutation", "applyBatch")] * 20 + [("mutation", name) for name in mutations]
    fields += [("query", name) for name in ("initiatives", "contacts", "projects")] * 5
    # Execution failures are rare, and their rate depends on the schema, so the rounds continue until some occur.
    for index, (root, name) in enumerate(fields * 100):
        if index >= 10 * len(fields) and outcomes["failed"] > 3:
            break
        generator.declarations, generator.variables = [], {}
        field = SCHEMA.get_type(root.title()).fields[name]
        inputs = [
            f"{key}: {generator.generate_source(field.args[key].type, 4, key)}"
            for key in generator.choose_members(field.args)
        ]
        if generator.declarations and name != "revokeToken":
            text = f"{root}({', '.join(generator.declarations)}) {{ {name}({', '.join(inputs)}) {{ __typename }} }}"
            outcomes[compare_arguments(text, generator.variables)] += 1
    assert outcomes["coerced"] > 100 and outcomes["failed"] > 3 and outcomes["rejected"] > 3, outcomes


def test_omitted_operation_variable_fails_batch(org):
    query = """mutation($o: CreateCustomerOperation) { applyBatch(
      operations: [{ createCustomer: $o }, { createCustomer: { input: { name: "B" } } }]) { __typename } }"""
    assert "must be non-nullable" in org.admin.get_error(query)["message"]
    assert org.admin("{ customers { totalCount } }") == {"customers": {"totalCount": 0}}


@pytest.mark.parametrize(
    ("declared", "patch", "value", "field"),
    [
        ("($x: Date)", "dueDate: $x", "2026-02-30", "dueDate"),
        ("($x: Decimal!)", "value: {amount: $x}", "1,5", "value.amount"),
        ("($x: MoneyInput)", "value: $x", {"amount": "NaN"}, "value.amount"),
        ("", 'projects: [{name: "P", dueDate: "soon"}]', None, "projects.0.dueDate"),
    ],
)
def test_invalid_date_or_decimal_fails_request_before_execution(org, declared, patch, value, field):
    query = f"""mutation{declared} {{ createCustomer(input: {{name: "A"}}) {{ __typename }}
      createInitiative(input: {{name: "B", {patch}}}) {{ __typename }} }}"""
    response = org.admin.post(query, {"x": value}).json()
    assert "data" not in response
    assert response["errors"][0]["extensions"] == {"code": "BAD_USER_INPUT", "field": field}
    assert org.admin("{ customers { totalCount } }") == {"customers": {"totalCount": 0}}
