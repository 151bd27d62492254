"""Compares the level executor, over HTTP, with Strawberry running the same resolvers one parent at a time."""

import asyncio
import json
import logging
import re
from collections import Counter
from contextlib import AsyncExitStack
from random import Random

import msgspec
import pytest
from graphql import GraphQLObjectType, get_introspection_query, introspection_types
from graphql.type.introspection import TypeFields

from salesgraph import SalesGraph, Settings
from salesgraph.concurrency import await_if_pending
from salesgraph.execution.plans import ATTRIBUTE_KEY, BATCH_RESOLVER_KEY
from salesgraph.schema.api import build_schema
from salesgraph.web.requests import Request
from tests.support.harness import Org
from tests.support.random_operations import NONDETERMINISTIC_NAMES, UPDATES_BY_FILTER, OperationGenerator, populate_org

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))]


class Oracle:
    """Executes with Strawberry. Resolvers run sequentially, so that errors are in document order."""

    def __init__(self, runner, service):
        self.run, self.service, self.schema = runner.run, service, build_schema(service.database.model)
        for type_ in self.schema._schema.type_map.values():
            if isinstance(type_, GraphQLObjectType) and not type_.name.startswith("__"):
                for field in type_.fields.values():
                    field.resolve = self.build_resolver(field.extensions, is_mutation=type_.name == "Mutation")

    def build_resolver(self, extensions, is_mutation):
        def resolve(parent, info, **arguments):
            if ATTRIBUTE_KEY in extensions:
                return getattr(parent, extensions[ATTRIBUTE_KEY])

            def resolve_batch():
                return await_if_pending(extensions[BATCH_RESOLVER_KEY](info.context, [parent], **arguments))

            (value,) = self.run(resolve_batch() if is_mutation else info.context.read(resolve_batch))
            return value

        return resolve

    def execute(self, client, query, variables):
        request = Request(authorization=client.headers["Authorization"])
        request.is_rate_limited = False
        context = self.run(self.service.open_request_state(request))
        # Each schema that this process builds makes Strawberry install a resolver that violates the spec.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(introspection_types["__Type"].fields["isOneOf"], "resolve", TypeFields.is_one_of)
            result = self.schema.execute_sync(query, variables, context)
        return result.data, [error.formatted for error in result.errors or ()]

    def compare(self, client, query, variables=None, mirror=None):
        """Assert that the server and Strawberry agree, and return the kind of outcome."""
        data, errors = self.execute(mirror or client, query, variables)
        response = client.post(query, variables)
        body, request = response.json(), f"{query}\n{json.dumps(variables)}"
        if "data" not in body:
            assert data is None and errors and not any("path" in error for error in errors), (body, request)
            return "rejected"
        sent = msgspec.json.decode(response.content, type=dict[str, msgspec.Raw])["data"]
        assert bytes(sent) == msgspec.json.encode(data), f"{errors}\n{request}"
        assert get_error_locations(body.get("errors", [])) == get_error_locations(errors[:100]), request
        return "partial" if errors else "succeeded"


def get_error_locations(errors):
    return [(error.get("path"), error["locations"]) for error in errors]


@pytest.fixture(scope="module")
def oracle(redis_url):
    graph = SalesGraph(settings=Settings(redis_url=redis_url))
    stack, logger = AsyncExitStack(), logging.getLogger("strawberry.execution")
    with asyncio.Runner() as runner, pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "disabled", True)
        runner.run(stack.enter_async_context(graph.lifespan()))
        oracle = Oracle(runner, graph.service)
        yield oracle
        runner.run(stack.aclose())


@pytest.fixture
def ana(org):
    return populate_org(org)["ana"]


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_queries_match_strawberry(oracle, org, ana, seed):
    generator = OperationGenerator(seed)
    outcomes = Counter(oracle.compare(client, *generator.generate_operation()) for client in [ana, org.admin] * 125)
    assert outcomes["succeeded"] > 80 and outcomes["partial"] > 20, outcomes


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_mutations_match_strawberry(oracle, org, ana, seed):
    mirror = Org(org.server)
    pairs = [(ana, populate_org(mirror)["ana"]), (org.admin, mirror.admin)]
    generator = OperationGenerator(
        seed,
        reps=["ana", "bob", "nobody"],
        excluded_names=NONDETERMINISTIC_NAMES | UPDATES_BY_FILTER | {"active", "deleteRep", "copyInitiative"},
    )
    outcomes = Counter()
    # Few generated mutations succeed, and how many depends on the schema, so more run if needed.
    while outcomes.total() < 100 or (outcomes["succeeded"] <= 5 and outcomes.total() < 400):
        for client, other in pairs:
            outcomes[oracle.compare(client, *generator.generate_operation("mutation"), other)] += 1
    assert outcomes["succeeded"] > 5 and outcomes["partial"] > 20, outcomes


@pytest.mark.parametrize("seed", SEEDS)
def test_queries_differing_only_in_literals_match_strawberry(oracle, ana, seed):
    generator, random, outcomes = OperationGenerator(seed), Random(seed), Counter()
    replacements = [
        "0",
        "2",
        "1001",
        "999999999",
        "2147483648",
        "-1",
        "1.5",
        '""',
        '"WON"',
        '"project:ana1"',
        '"2026-03-01"',
    ]
    literals = re.compile(r'"(?:[^"\\]|\\.)*"|(?<=: )\d+\b(?!\.)')
    while outcomes.total() < 120:
        query, variables = generator.generate_operation()
        for probability in (0, 0.2, 0.2, 0.5) if literals.search(query) else ():
            text = literals.sub(
                lambda match, p=probability: random.choice(replacements) if random.random() < p else match[0], query
            )
            outcomes[oracle.compare(ana, text, variables)] += 1
    assert min(outcomes[outcome] for outcome in ("succeeded", "partial", "rejected")) > 5, outcomes


SHAPES = [
    "{ initiatives(first: X) { totalCount } }",
    "{ a: node(id: X) { id }\r\n  b: node(id: X) { id } rep(id: X, externalId: X) { id } }",
    '{ a: node(id: X) { id } a: node(id: "project:ana1") { name } }',
    "{ initiatives(filter: { stage: { eq: X } }) { totalCount } }",
    "{ initiatives(filter: { tags: { hasAny: X } }) { totalCount } }",
    '{ projects(filter: { startDate: { eq: X }, dueDate: { eq: "\\u0078" } }) { totalCount } }',
    "{ projects(filter: { site: { geo: { lat: { gte: X } } }, budget: { amount: { lt: X } } }) { totalCount } }",
    '{ projects(filter: { attributes: { path: "sizes", has: X } }) { totalCount } }',
    '{ projects(filter: { attributes: { path: "sizes", eq: { a: [X] } } }) { totalCount } }',
    "{ viewer { id @skip(if: X) } } # X",
    "query($n: Int = X) { projects(first: $n) { nodes { id } } }",
    "query(X: Int) { viewer { id } }",
    "{ __type(name: X) { name } }",
]
LITERALS = ["1", "2", "0", "1001", "2147483648", "01", "1x", '"WON"', '"Rep"', '""', '"project:ana1"', '"é # 5"', '"a']


@pytest.mark.parametrize("shape", SHAPES)
def test_cached_query_shape_returns_same_response_as_fresh_parse(oracle, ana, shape):
    for index, value in enumerate(LITERALS):
        text = "\n" + shape.replace("X", value)
        oracle.compare(ana, text)
        # A comment is part of the shape, so the second request misses the cache.
        assert ana.post(text).content == ana.post(f"#{index}{text}").content, text


@pytest.mark.parametrize(
    "query",
    [
        "query($b: Boolean = true) { projects { nodes { name id @skip(if: $b) } } viewer { id } }",
        'query($b: Boolean = true) { nodes(ids: [1, "rep:ana", "org:1"]) { ... on Rep { id @include(if: $b) } } }',
        "query($b: ID = 1) { node(id: $b) { id } viewer { id } }",
    ],
)
def test_null_overriding_default_fails_field_with_non_null_argument(oracle, ana, query):
    assert oracle.compare(ana, query, {"b": None}) == "partial"


def test_full_introspection_matches_strawberry(oracle, ana):
    options = [
        "specified_by_url",
        "directive_is_repeatable",
        "schema_description",
        "input_value_deprecation",
        "one_of",
    ]
    assert oracle.compare(ana, get_introspection_query(**dict.fromkeys(options, True))) == "succeeded"


def test_is_one_of_is_null_except_for_input_types(ana):
    query = """{
      one: __type(name: "Operation") { isOneOf }
      plain: __type(name: "RepCreate") { isOneOf }
      object: __type(name: "PageInfo") { isOneOf fields { type { isOneOf } } }
    }"""
    assert ana(query) == {
        "one": {"isOneOf": True},
        "plain": {"isOneOf": False},
        "object": {"isOneOf": None, "fields": [{"type": {"isOneOf": None}}] * 4},
    }


def test_only_skip_and_include_are_executable_directives(ana):
    directives = ana("{ __schema { directives { name locations } } }")["__schema"]["directives"]
    operation_locations = {"QUERY", "MUTATION", "SUBSCRIPTION", "FIELD", "FRAGMENT_SPREAD", "INLINE_FRAGMENT"}
    assert {directive["name"] for directive in directives if operation_locations & set(directive["locations"])} == {
        "skip",
        "include",
    }
    assert "Unknown directive" in ana.get_error("{ viewer { ... @defer { id } } }")["message"]
