"""Custom resolvers behave as they do in plain Strawberry."""

import asyncio
import enum
import logging
from contextvars import ContextVar
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated
from uuid import UUID

import pytest
import strawberry
from graphql import GraphQLError
from strawberry.extensions import FieldExtension
from strawberry.permission import BasePermission
from strawberry.scalars import JSON

from salesgraph import Context, Initiative, Node, Stage, extend
from tests.support.graphs import RunningGraph

Info = strawberry.Info[Context]
# The calls that resolvers have recorded, and state shared between tests and resolvers.
calls, shared_state = [], {}


@strawberry.enum
class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


@strawberry.interface
class Pet:
    name: str


@strawberry.type
class Cat(Pet):
    size: Size = Size.SMALL

    @strawberry.field
    def lives(self) -> int:
        if self.name == "Bad":
            raise GraphQLError("No lives.")
        return 9


@strawberry.type
class Dog(Pet):
    @strawberry.field
    async def path(self, info: strawberry.Info) -> str:
        return ".".join(map(str, info.path.as_list()))


@strawberry.input
class Sizes:
    first_size: Size
    more_sizes: list[Size] = strawberry.field(default_factory=list)
    note: str | None = strawberry.UNSET


class UppercaseExtension(FieldExtension):
    def resolve(self, next_, source, info, **arguments):
        return next_(source, info, **arguments).upper()


class DenyAll(BasePermission):
    message = "Not for you."

    async def has_permission(self, source, info, **arguments):
        return False


async def resolve_later(value):
    await asyncio.sleep(0)
    if isinstance(value, Exception):
        raise value
    return value


@strawberry.type
class Plain:
    """Fields that Strawberry can execute on its own, so that it can serve as the test oracle."""

    @strawberry.field
    def pets(self) -> list[Pet | None]:
        return [Cat(name="Tom"), None, Dog(name="Rex"), Cat(name="Bad")]

    @strawberry.field
    async def grid(self) -> list[list[Annotated[Cat | Dog, strawberry.union("Animal")]] | None]:
        return [[Dog(name="A"), Cat(name="B")], None, [], (pet for pet in [Cat(name="Bad"), Dog(name="C")])]

    @strawberry.field
    def numbers(self) -> list[list[int | None]]:
        return [[1, resolve_later(2), None], [GraphQLError("Not this one."), resolve_later(GraphQLError("Nor this."))]]

    @strawberry.field
    def sizes(self, options: Sizes, step_size: int = 3) -> str:
        options.more_sizes.append(Size.LARGE)
        return f"{options.first_size} {options.more_sizes} {options.note is strawberry.UNSET} {step_size}"

    @strawberry.field(extensions=[UppercaseExtension()])
    def uppercase(self) -> str:
        return "hello"

    @strawberry.field(permission_classes=[DenyAll])
    async def secret(self) -> str | None:
        return "secret"

    @strawberry.field
    def selected(self, info: strawberry.Info, text: str) -> Cat:
        (field,) = info.selected_fields
        return Cat(name=f"{field.arguments} {[child.name for child in field.selections]} {info.variable_values}")

    @strawberry.field
    def required(self) -> int:
        raise GraphQLError("Nothing.", extensions={"code": "MINE"})

    @strawberry.field
    def dog(self) -> Dog:
        return Dog(name="Rex")


current_id = ContextVar("current_id", default=None)


async def load_customer_names(context, ids):
    calls.append(sorted(ids))
    return [record and record.name for record in await context.records(ids)]


@extend(Initiative)
class InitiativeExtension:
    @strawberry.field
    async def customer_name(self, info: Info) -> str | None:
        return await info.context.loader(load_customer_names).load(self.customer_id)

    @strawberry.field
    async def previous_id(self) -> str | None:
        previous_id = current_id.get()
        current_id.set(self.id)
        return previous_id

    @strawberry.field
    def where(self, info: Info) -> str:
        return f"{self.name} at {info.path.as_list()}"

    @strawberry.field
    async def version_after_write(self, info: Info) -> int:
        """Update the parent record on the first call, if a concurrent write is scheduled."""
        calls.append(self.id)
        await shared_state.pop("concurrent_write", asyncio.sleep)(0)
        return (await info.context.record(self.id)).version


RENAME = "mutation($id: ID!, $name: String) { updateInitiative(id: $id, input: {name: $name}) { __typename } }"


@strawberry.type
class Query(Plain):
    @strawberry.field
    def scalars(self, day: date, at: datetime, amounts: list[Decimal], stage: Stage, json: JSON) -> str:
        return repr((day, at.astimezone(UTC), amounts, stage.name, json))

    @strawberry.field
    def same(self, id: UUID, at: time) -> list[UUID]:
        return [id, UUID(int=at.hour)]

    @strawberry.field
    def after(self, at: datetime) -> datetime:
        return at + timedelta(days=1)

    @strawberry.field
    def broken(self, mode: str) -> int | None:
        if mode == "raise":
            raise KeyError("hunter2")
        return "hunter2"

    @strawberry.field
    async def timed_out(self) -> str:
        try:
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        except TimeoutError:
            return "timed out"

    @strawberry.field
    async def blocked(self) -> str:
        await asyncio.Event().wait()

    @strawberry.field
    async def run(self, info: Info, document: str) -> JSON | None:
        return await info.context.execute(document)

    @strawberry.field
    async def recursive(self, info: Info) -> int | None:
        return (await info.context.execute("{ recursive }"))["recursive"]

    @strawberry.field
    async def deals(self, info: Info, ids: list[strawberry.ID]) -> list[Initiative | None]:
        shared_state["deals"] = await info.context.records(ids)
        return shared_state["deals"]

    @strawberry.field
    def retained_deals(self) -> list[Node | None]:
        return shared_state["deals"]

    @strawberry.field
    async def twice(self, info: Info) -> list[str]:
        query = "{ initiatives { nodes { name } } }"
        first = await info.context.execute(query)
        await shared_state.pop("concurrent_write", asyncio.sleep)(0)
        second = await info.context.execute(query)
        return [data["initiatives"]["nodes"][0]["name"] for data in (first, second)]


@strawberry.type
class Mutation:
    @strawberry.mutation
    async def rename(self, info: Info, ids: list[strawberry.ID], name: str) -> list[Initiative]:
        calls.append(name)
        before = await info.context.records(ids)
        await asyncio.gather(*(info.context.execute(RENAME, {"id": record_id, "name": name}) for record_id in ids))
        return before

    @strawberry.mutation
    def note(self) -> bool | None:
        calls.append("note")
        return True


@pytest.fixture(scope="module", params=[256, 0], ids=["cached", "uncached"])
def module_graph(redis_url, request):
    with RunningGraph(redis_url, Query, Mutation, types=[InitiativeExtension], cache_mb=request.param) as running:
        running.ana = running.add_rep("ana")
        for key, rep in [("a", "rep:ana"), ("b", "rep:admin")]:
            running.create("Customer", id=f"customer:{key}", name=key.upper())
            running.create("Initiative", id=f"initiative:{key}", repId=rep, customerId=f"customer:{key}")
        yield running


@pytest.fixture
def app(module_graph):
    calls.clear()
    shared_state.clear()
    for key in "ab":
        module_graph.get_data(RENAME, id=f"initiative:{key}", name=key)
    return module_graph


def schedule_concurrent_write(app):
    async def rename(_):
        response = await app.graph.execute(RENAME, {"id": "initiative:a", "name": "changed"}, token=app.token)
        assert "errors" not in response

    shared_state["concurrent_write"] = rename


@pytest.mark.parametrize(
    "query",
    [
        "{ pets { __typename name ... on Cat { size lives } ... on Dog { path } } }",
        "{ grid { ... on Cat { lives } ... on Dog { at: path } } numbers }",
        "{ grid { ... on Pet { name } } uppercase secret }",
        "{ a: sizes(options: {firstSize: SMALL}) b: sizes(options: {firstSize: LARGE, note: null}, stepSize: 1) }",
        'query($on: Boolean = true) { selected(text: "x") { name size @include(if: $on) } }',
        "{ uppercase required }",
    ],
)
def test_responses_match_strawberry(app, query, caplog):
    caplog.set_level(logging.CRITICAL, "strawberry.execution")
    expected_result = asyncio.run(strawberry.Schema(Plain).execute(query))
    # The later runs use a cached plan.
    for _ in range(3):
        response = app.execute(query)
        assert response["data"] == expected_result.data
        errors = [{key: error[key] for key in ("message", "locations", "path")} for error in response.get("errors", ())]
        expected = [{key: error.formatted[key] for key in errors[0]} for error in expected_result.errors or ()]
        assert sorted(errors, key=str) == sorted(expected, key=str)


def test_scalars_are_python_values(app):
    query = """query($at: DateTime!, $json: JSON!) {
      scalars(day: "2026-03-01", at: $at, amounts: [1.10, "2"], stage: WON, json: $json) after(at: $at) }"""
    data = app.get_data(query, at="2026-03-01T10:00:00+01:00", json={"a": [1.5]})
    utc_time = datetime(2026, 3, 1, 9, tzinfo=UTC)
    assert data["scalars"] == repr((date(2026, 3, 1), utc_time, [Decimal("1.10"), Decimal(2)], "WON", {"a": [1.5]}))
    assert data["after"] == "2026-03-02T09:00:00.000Z"


def test_strawberry_builtin_scalars_are_supported(app):
    query = 'query($id: UUID!) { same(id: $id, at: "02:00") again: same(id: $id, at: "03:00") }'
    assert app.get_data(query, id=UUID(int=1))["same"] == [str(UUID(int=1)), str(UUID(int=2))]
    assert app.get_error_codes(query, id="junk") == app.get_error_codes(query, id=5) == ["BAD_USER_INPUT"]


@pytest.mark.parametrize("mode", ["raise", "return"])
def test_unexpected_error_is_logged_and_masked(app, caplog, mode):
    response = app.execute("query($mode: String!) { broken(mode: $mode) uppercase }", mode=mode)
    assert response["data"] == {"broken": None, "uppercase": "HELLO"}
    assert response["errors"][0]["extensions"] == {"code": "INTERNAL"}
    assert "hunter2" not in str(response) and "hunter2" in caplog.text


def test_errors_have_codes(app):
    assert app.get_error_codes("{ secret }") == ["FORBIDDEN"]
    assert app.get_error_codes("{ required }") == ["MINE"]


def test_each_resolver_runs_in_own_task(app):
    data = app.get_data("{ timedOut again: timedOut viewer { id } }")
    assert data == {"timedOut": "timed out", "again": "timed out", "viewer": {"id": "rep:admin"}}


def test_record_fields_have_correct_path_and_share_loader(app):
    data = app.get_data("{ list: initiatives { nodes { where customerName } } }")
    assert data["list"]["nodes"] == [
        {"where": "a at ['list', 'nodes', 0, 'where']", "customerName": "A"},
        {"where": "b at ['list', 'nodes', 1, 'where']", "customerName": "B"},
    ]
    assert calls == [["customer:a", "customer:b"]]


def test_paths_skip_nulls_and_other_types_and_restart_in_each_list(app):
    query = """{
      nodes(ids: ["junk", "customer:a", "initiative:b"]) { ... on Initiative { where } }
      customers { edges { node { initiatives { nodes { where } } } } }
    }"""
    # The second run uses a cached plan and cached records.
    for _ in range(2):
        data = app.get_data(query)
        assert data["nodes"] == [None, {}, {"where": "b at ['nodes', 2, 'where']"}]
        assert [edge["node"]["initiatives"]["nodes"] for edge in data["customers"]["edges"]] == [
            [{"where": f"{name} at ['customers', 'edges', {index}, 'node', 'initiatives', 'nodes', 0, 'where']"}]
            for index, name in enumerate("ab")
        ]


def test_async_resolver_does_not_see_context_variables_of_another_parent(app):
    nodes = app.get_data("{ initiatives { nodes { previousId } } }")["initiatives"]["nodes"]
    assert nodes == [{"previousId": None}] * 2


def test_records_are_hidden_from_unauthorized_caller(app):
    query = '{ deals(ids: ["initiative:a", "initiative:b", "junk"]) { name rep { id } } }'
    visible_record = {"name": "a", "rep": {"id": "rep:ana"}}
    assert app.get_data(query, token=app.ana)["deals"] == [visible_record, None, None]
    assert app.get_data(query)["deals"][1]["name"] == "b"
    # The resolver now returns the records that the admin's request loaded.
    assert app.get_data("{ retainedDeals { id } }", token=app.ana)["retainedDeals"] == [
        {"id": "initiative:a"},
        None,
        None,
    ]


def test_execute_runs_as_caller_and_raises_first_error(app, caplog):
    query = "query($text: String!) { run(document: $text) }"
    count_query = "{ initiatives { totalCount } }"
    assert app.get_data(query, text=count_query, token=app.ana)["run"] == {"initiatives": {"totalCount": 1}}
    assert app.get_error_codes(query, text="{ secret }") == ["FORBIDDEN"]
    (error,) = app.execute(query, text="{ nope }")["errors"]
    assert error["extensions"]["code"] == "BAD_USER_INPUT"
    assert error["locations"] == [{"line": 1, "column": query.index("run") + 1}]
    assert app.get_error_codes(query, text="mutation { note }") == ["INTERNAL"]
    assert calls == [] and "cannot run a mutation" in caplog.text
    assert app.execute("{ recursive }")["errors"][0]["extensions"]["limit"] == "max_depth"


def test_execute_reads_from_snapshot_of_outer_query(app):
    schedule_concurrent_write(app)
    data = app.get_data('{ initiative(id: "initiative:a") { name } twice }')
    assert data["twice"] == [data["initiative"]["name"]] * 2
    assert "concurrent_write" not in shared_state


def test_mutation_runs_once_and_returned_records_reflect_its_writes(app):
    query = """mutation { rename(ids: ["initiative:a", "initiative:b"], name: "new") { name }
      note updateInitiative(id: "initiative:a", input: {description: "d"}) { initiative { name } } }"""
    data = app.get_data(query)
    assert data["rename"] == [{"name": "new"}] * 2
    assert data["updateInitiative"] == {"initiative": {"name": "new"}}
    assert calls == ["new", "note"]


@pytest.mark.parametrize(
    ("mutation", "expected_calls"),
    [
        ('rename(ids: ["initiative:a"], name: "new") { ...Deal }', ["new"]),
        ('updateInitiative(id: "initiative:a", input: {name: "new"}) { initiative { ...Deal } }', []),
    ],
)
def test_retried_payload_read_does_not_rerun_resolver(app, mutation, expected_calls):
    schedule_concurrent_write(app)
    data = app.get_data(
        f"mutation {{ {mutation} }} fragment Deal on Initiative {{ name versionAfterWrite rep {{ manager {{ id }} }} }}"
    )
    assert "'name': 'changed'" in str(data)
    assert calls == [*expected_calls, "initiative:a"]


def test_failed_non_null_mutation_skips_remaining_fields(app):
    response = app.execute('mutation { rename(ids: ["initiative:b"], name: "x") { id } note }', token=app.ana)
    assert response["data"] is None
    assert [(error["path"], error["extensions"]["code"]) for error in response["errors"]] == [(["rename"], "NOT_FOUND")]
    assert calls == ["x"]


def test_read_only_token_cannot_run_custom_mutation(app):
    assert app.get_error_codes("mutation { note }", token=app.create_token("rep:ana", read_only=True)) == ["FORBIDDEN"]
    assert app.get_error_codes("mutation { note }", token=None) == ["UNAUTHENTICATED"]
    assert calls == []


def test_resolvers_share_request_limits(redis_url):
    def get_limit(response):
        assert response["data"] is None
        return response["errors"][0]["extensions"]["limit"]

    with RunningGraph(redis_url, Query, max_records=3, request_seconds=1, max_response_bytes=2000) as app:
        fields = [f'a{number}: run(document: "{{ viewer {{ id }} }}")' for number in range(4)]
        app.get_data(f"{{ {' '.join(fields[:3])} }}")
        assert get_limit(app.execute(f"{{ {' '.join(fields)} }}")) == "max_records"
        assert get_limit(app.execute(f'{{ selected(text: "{"x" * 2000}") {{ name }} }}')) == "max_response_bytes"
        assert get_limit(app.execute("{ blocked }")) == "request_seconds"
