"""The conditions `within`, `isMe` and `inMyTeam`, and the `Period` input."""

import asyncio
import csv
import json
from datetime import date

import pytest
from strawberry.exceptions import DuplicatedTypeName

from salesgraph import Node, Rep, SalesGraph, extend, record, stored
from salesgraph.errors import BadInputError
from salesgraph.storage.query import periods
from tests.support.harness import Org, _get_model, _get_settings, open_database

NAMES_QUERY = "query($filter: InitiativeFilter) { initiatives(filter: $filter) { nodes { name } } }"
UPDATE_WHERE = """mutation($filter: InitiativeFilter!) {
  result: updateInitiatives(filter: $filter, input: { probability: 40 }, atMost: 10) { updated }
}"""
TODAY = {"within": {"unit": "DAY", "from": 0, "to": 0}}


def query_names(client, **conditions):
    return [node["name"] for node in client(NAMES_QUERY, filter=conditions)["initiatives"]["nodes"]]


def update_org(org, **fields):
    org.admin("mutation($input: OrgUpdate!) { updateOrg(input: $input) { org { id } } }", input=fields)


def resolve_period(org, period):
    async def resolve():
        async with open_database(_get_settings(redis_url=org.redis_url), model=_get_model(())) as database:
            return await periods.resolve_period(await database.begin_read(org.slug), period)

    return asyncio.run(resolve())


def test_each_unit_selects_its_periods(org, clock):
    update_org(org, fiscalYearStart=2)
    clock.set_time("2040-03-01T12:00Z")
    cases = [
        ("DAY", -29, 0, "2040-02-01", "2040-03-01"),
        ("WEEK", 0, 1, "2040-02-27", "2040-03-11"),
        ("MONTH", -1, -1, "2040-02-01", "2040-02-29"),
        ("QUARTER", -1, 0, "2039-10-01", "2040-03-31"),
        ("YEAR", 1, 1, "2041-01-01", "2041-12-31"),
        ("FISCAL_QUARTER", 0, 0, "2040-02-01", "2040-04-30"),
        ("FISCAL_YEAR", -1, -1, "2039-02-01", "2040-01-31"),
    ]
    ordinals = {date.fromisoformat(day).toordinal() + step for case in cases for day in case[3:] for step in (-1, 0, 1)}
    days = [str(date.fromordinal(ordinal)) for ordinal in sorted(ordinals)]
    for day in days:
        org.admin.create("Initiative", name=day, dueDate=day)
    org.admin.create("Initiative", name="No date")
    for unit, first_offset, last_offset, first_date, last_date in cases:
        for bounds, expected_days in [
            ({"from": first_offset, "to": last_offset}, [day for day in days if first_date <= day <= last_date]),
            ({"from": first_offset}, [day for day in days if first_date <= day]),
            ({"to": last_offset}, [day for day in days if day <= last_date]),
            ({}, days),
        ]:
            assert query_names(org.admin, dueDate={"within": {"unit": unit} | bounds}) == expected_days
        period = {"within": {"unit": periods.PeriodUnit[unit], "from": first_offset, "to": last_offset}}
        assert [str(day) for day in resolve_period(org, period)] == [first_date, last_date]


def test_timestamps_and_writes_use_day_of_org(org, clock):
    update_org(org, timeZone="Asia/Tokyo")
    times = ["2040-03-01T14:59:59.999Z", "2040-03-01T15:00Z", "2040-03-02T14:59:59.999Z", "2040-03-02T15:00Z"]
    for time in times:
        clock.set_time(time)
        org.admin.update(org.admin.create("Initiative", name=time), stage="WON")
    yesterday = {"within": {"unit": "DAY", "from": -1, "to": -1}}
    assert query_names(org.admin, createdAt=yesterday) == query_names(org.admin, closeDate=yesterday) == times[1:3]


@pytest.mark.parametrize(
    ("relative_range", "expected_field", "expected_message"),
    [
        ({"unit": "DAY", "from": 1, "to": 0}, "", "`from` (1) is after `to` (0)"),
        ({"unit": "YEAR", "from": -3000}, ".from", "`from` is out of range: the YEAR at offset -3000"),
        ({"unit": "WEEK", "to": 2**31 - 1}, ".to", "`to` is out of range"),
        ({"unit": "FISCAL_YEAR", "to": 2**31 - 1}, ".to", "`to` is out of range"),
        ({"unit": "DAY", "from": None}, ".from", "`from` cannot be null"),
    ],
)
def test_invalid_range_is_named(org, relative_range, expected_field, expected_message):
    for query in NAMES_QUERY, UPDATE_WHERE:
        error = org.admin.get_error(query, filter={"or": [{"dueDate": {"within": relative_range}}]})
        assert (error["code"], error["field"]) == ("BAD_USER_INPUT", "filter.or.0.dueDate.within" + expected_field)
        assert expected_message in error["message"]


@pytest.mark.parametrize(
    ("period", "expected_field", "expected_message"),
    [
        ({"dates": {"from": "2040-01-02", "to": "2040-01-01"}}, "period.dates", "`from` (2040-01-02) is after"),
        ({"dates": {"from": "2040-01-02", "to": "2040-02-30"}}, "period.dates.to", "Expected a date"),
        ({"within": {"unit": "DAY", "from": 0}}, "period.within.to", "`to` is required"),
        ({"within": {"unit": "DAY", "from": None, "to": 0}}, "period.within.from", "`from` is required"),
        ({"within": {"unit": "YEAR", "from": 0, "to": 9999}}, "period.within.to", "`to` is out of range"),
    ],
)
def test_invalid_period_is_named(org, period, expected_field, expected_message):
    error = org.admin.get_error("query($period: Period!) { funnel(period: $period) { excludedCount } }", period=period)
    assert (error["code"], error["field"]) == ("BAD_USER_INPUT", expected_field)
    assert expected_message in error["message"]


def test_caller_conditions_follow_caller_and_hierarchy(org):
    ana = org.add_rep("ana", role="MANAGER")
    bob = org.add_rep("bob", role="MANAGER", manager=ana)
    cyd = org.add_rep("cyd", manager=bob)
    for client in org.admin, ana, bob, cyd:
        client.create("Initiative", name=client.id.removeprefix("rep:"))
    assert [query_names(client, rep={"isMe": True}) for client in (ana, bob)] == [["ana"], ["bob"]]
    assert query_names(ana, rep={"isMe": False}) == ["bob", "cyd"]
    assert query_names(ana, rep={"manager": {"isMe": True}}) == ["bob"]
    assert query_names(ana, rep={"inMyTeam": True}) == ["ana", "bob", "cyd"]
    assert query_names(org.admin, rep={"inMyTeam": True}) == ["admin"]
    org.admin.update(bob.id, managerId=org.admin.id)
    assert query_names(org.admin, rep={"inMyTeam": True}) == ["admin", "bob", "cyd"]
    assert query_names(org.admin, rep={"inMyTeam": False}) == ["ana"]


def test_relative_conditions_in_groups_pipeline_and_update(org, clock):
    clock.set_time("2040-03-01T12:00Z")
    for client in org.admin, org.add_rep("ana"):
        for day in "2040-03-01", "2040-03-02":
            client.create("Initiative", name=f"{client.id} {day}", dueDate=day)
    conditions = {"dueDate": TODAY, "rep": {"isMe": True}}
    query = """query($filter: InitiativeFilter) {
      initiatives(filter: $filter) { groups(by: [DUE_DATE_DAY]) { key count } }
      pipeline(asOf: "2040-03-01T12:30:00Z", filter: $filter, by: [DUE_DATE_DAY]) { key count }
    }"""
    for day in "2040-03-01", "2040-03-02":
        clock.set_time(f"{day}T13:00Z")
        data = org.admin(query, filter=conditions)
        assert data["initiatives"]["groups"] == data["pipeline"] == [{"key": [day], "count": 1}]
    assert org.admin(UPDATE_WHERE, filter=conditions)["result"] == {"updated": 1}
    assert query_names(org.admin, probability={"eq": 40}) == ["rep:admin 2040-03-02"]
    error = org.admin.get_error(UPDATE_WHERE, filter={"createdAt": {"within": {"unit": "DAY"}}})
    assert "matches every record" in error["message"]


def test_export_accepts_within_and_rejects_caller_conditions(org, clock, tmp_path):
    clock.set_time("2040-03-01T12:00Z")
    for day in "2040-03-01", "2040-03-02":
        org.admin.create("Initiative", name=f"Due {day}", dueDate=day)
    path = tmp_path / "initiatives.csv"
    arguments = "export", "--type", "initiatives", "--output", path, "--filter"
    org.run_cli_in_process(*arguments, json.dumps({"dueDate": TODAY}))
    assert [row["name"] for row in csv.DictReader(path.read_text("utf-8-sig").splitlines())] == ["Due 2040-03-01"]
    for name in "isMe", "inMyTeam":
        with pytest.raises(BadInputError, match=f"`{name}` needs a calling rep"):
            org.run_cli_in_process(*arguments, json.dumps({"rep": {name: True}}))


def test_custom_date_fields_accept_within(serve, clock):
    admin = Org(serve(app="tests.support.custom_types:graph")).admin
    clock.set_time("2040-03-01T12:00Z")
    for day in "2040-03-01", "2040-03-02":
        admin.create("ServiceContract", name=day, startsOn=day, signedAt=f"{day}T00:00:00Z")
    query = "query($filter: ServiceContractFilter) { serviceContracts(filter: $filter) { nodes { name } } }"
    for name in "startsOn", "signedAt":
        assert admin(query, filter={name: TODAY})["serviceContracts"]["nodes"] == [{"name": "2040-03-01"}]


def test_stored_rep_field_cannot_use_name_of_caller_condition():
    @extend(Rep)
    class RepAdditions:
        in_my_team: bool | None = stored("A custom flag.")

    with pytest.raises(TypeError, match="inMyTeam"):
        _ = SalesGraph(types=[RepAdditions]).schema


def test_custom_type_cannot_use_name_of_period_input():
    @record(description="A custom type.", public=True)
    class RelativeDateRange(Node):
        pass

    with pytest.raises(DuplicatedTypeName, match="RelativeDateRange"):
        _ = SalesGraph(types=[RelativeDateRange]).schema
