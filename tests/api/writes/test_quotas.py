"""Sales quotas: who can read and write them, and the validation of their ranges."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.backups import back_up, restore_copy
from tests.support.devices import Device
from tests.support.feed_runner import Feeder

CREATE = "mutation($input: SalesQuotaCreate!) { createSalesQuota(input: $input) { salesQuota { id name } } }"
UPDATE = 'mutation($input: SalesQuotaUpdate!) { updateSalesQuota(id: "salesQuota:q1", input: $input) { __typename } }'
RESTORE = 'mutation { restore(id: "salesQuota:q1") { __typename } }'
BATCH = "mutation($operations: [Operation!]!) { applyBatch(operations: $operations) { __typename } }"
LIST = "{ salesQuotas { nodes { name startDate endDate amount { amount currency } rep { id } } } }"


def build_input(start_date="2026-04-01", end_date="2026-06-30", rep_id="rep:ann", **fields):
    return {"repId": rep_id, "startDate": start_date, "endDate": end_date, "amount": {"amount": "900"}} | fields


@pytest.fixture
def team(org):
    """vp manages lead and cy, and lead manages ann and bob. ann has a quota for the first quarter of 2026."""
    vp = org.add_rep("vp", "MANAGER")
    lead = org.add_rep("lead", "MANAGER", vp)
    reps = {name: org.add_rep(name, manager=manager) for name, manager in [("ann", lead), ("bob", lead), ("cy", vp)]}
    created = lead(CREATE, input=build_input("2026-01-01", "2026-03-31", id="salesQuota:q1", externalId="q1"))
    assert created["createSalesQuota"]["salesQuota"]["name"] == "Quota"
    return SimpleNamespace(admin=org.admin, vp=vp, lead=lead, **reps)


def test_quota_is_visible_to_its_rep_and_their_managers(team):
    readers = {name for name, client in vars(team).items() if client(LIST)["salesQuotas"]["nodes"]}
    assert readers == {"admin", "vp", "lead", "ann"}
    query = '{ rep(id: "rep:lead") { salesQuotas { totalCount } teamSalesQuotas { totalCount } } }'
    assert team.vp(query)["rep"] == {"salesQuotas": {"totalCount": 0}, "teamSalesQuotas": {"totalCount": 1}}
    assert team.cy(query)["rep"]["teamSalesQuotas"] == {"totalCount": 0}


def test_rep_cannot_write_their_own_quota_by_any_route(team):
    before = team.ann(LIST)
    assert team.ann.get_error(CREATE, input=build_input())["code"] == "FORBIDDEN"
    patch = '{amount: {amount: "1"}}'
    for field in [
        f'updateSalesQuota(id: "salesQuota:q1", input: {patch})',
        'updateSalesQuota(id: "salesQuota:q1", input: {repId: "rep:bob"})',
        'deleteSalesQuota(id: "salesQuota:q1")',
        f'updateSalesQuotas(filter: {{externalId: {{eq: "q1"}}}}, input: {patch}, atMost: 5)',
        f'applyBatch(operations: [{{updateSalesQuota: {{id: "salesQuota:q1", input: {patch}}}}}])',
    ]:
        assert team.ann.get_error(f"mutation {{ {field} {{ __typename }} }}")["code"] == "FORBIDDEN", field
    for row in '{externalId: "q1", amount: {amount: "1"}}', '{externalId: "q1", deleted: true}':
        response = team.ann.post(f"mutation {{ upsertSalesQuotas(inputs: [{row}]) {{ __typename }} }}").json()
        assert response["errors"][0]["extensions"]["code"] == "FORBIDDEN", response
    assert team.ann(LIST) == before
    team.lead.delete("salesQuota:q1")
    assert team.ann.get_error(RESTORE)["code"] == "NOT_FOUND"
    team.vp(RESTORE)
    assert team.ann(LIST) == before


def test_manager_writes_quotas_only_for_their_reports(team):
    for rep_id in "rep:lead", "rep:vp", "rep:cy":
        assert team.lead.get_error(CREATE, input=build_input(rep_id=rep_id))["code"] == "FORBIDDEN"
        assert team.lead.get_error(UPDATE, input={"repId": rep_id})["code"] == "FORBIDDEN"
    device = Device(team.ann)
    device.sync()
    assert "salesQuota:q1" in device.records
    team.lead(UPDATE, input={"repId": "rep:bob"})
    device.sync()
    assert "salesQuota:q1" not in device.records
    team.admin(CREATE, input=build_input(rep_id="rep:admin"))


@pytest.mark.parametrize(
    ("start_date", "end_date", "expected_field", "expected_text"),
    [
        ("2026-03-31", "2026-06-30", "startDate", "overlaps salesQuota:q1"),
        ("2025-10-01", "2026-01-01", "endDate", "overlaps salesQuota:q1"),
        ("2026-02-01", "2026-02-01", "startDate", "overlaps salesQuota:q1"),
        ("2025-01-01", "2027-01-01", "endDate", "overlaps salesQuota:q1"),
        ("2026-05-02", "2026-05-01", "endDate", "endDate 2026-05-01 is before startDate 2026-05-02"),
    ],
)
def test_invalid_range_is_rejected(team, start_date, end_date, expected_field, expected_text):
    error = team.lead.get_error(CREATE, input=build_input(start_date, end_date))
    assert (error["code"], error["field"].removeprefix("input.")) == ("BAD_USER_INPUT", expected_field)
    assert expected_text in error["message"]


def test_overlap_is_rejected_in_an_update_a_move_a_batch_and_a_restore(team):
    lead = team.lead
    lead(CREATE, input=build_input(id="salesQuota:q2"))
    lead(CREATE, input=build_input("2026-01-01", "2026-12-31", "rep:bob", id="salesQuota:bob"))
    assert "overlaps salesQuota:q2" in lead.get_error(UPDATE, input={"endDate": "2026-04-01"})["message"]
    assert "overlaps salesQuota:bob" in lead.get_error(UPDATE, input={"repId": "rep:bob"})["message"]
    operations = [{"createSalesQuota": {"input": build_input("2027-01-01", "2027-01-01")}}] * 2
    assert "overlaps" in lead.get_error(BATCH, operations=operations)["message"]
    lead.delete("salesQuota:q1")
    lead.update("salesQuota:q2", startDate="2026-03-01")
    assert "overlaps salesQuota:q2" in lead.get_error(RESTORE)["message"]


@pytest.mark.cache_matrix
def test_one_of_several_concurrent_overlapping_quotas_is_stored(org, team):
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda _: team.lead.post(CREATE, {"input": build_input()}).json(), range(6)))
    messages = [response["errors"][0]["message"] for response in responses if "errors" in response]
    assert ["overlaps" in message for message in messages] == [True] * 5
    org.run_check()


def test_feed_matches_a_name_within_one_rep_and_rejects_an_overlap(org, team, tmp_path):
    feed = Feeder(org, tmp_path)
    content = (
        "Name,Rep Email,Start Date,End Date,Amount,Currency\n"
        "Q2,ann@example.com,2026-04-01,2026-06-30,100,EUR\n"
        "Q2,bob@example.com,2026-04-01,2026-06-30,200,USD\n"
        "June,bob@example.com,2026-06-01,2026-06-30,300,USD\n"
    )
    report = feed("salesQuotas", content)
    assert "overlaps" in report.pop(4)
    assert report == {"created": 2}
    assert feed("salesQuotas", content)["unchanged"] == 2
    assert team.ann(LIST)["salesQuotas"]["nodes"][1]["amount"] == {"amount": "100", "currency": "EUR"}


def test_import_reports_invalid_ranges_and_writes_nothing(org, team, tmp_path):
    lines = [
        build_input("2025-12-01", "2026-01-01", id="salesQuota:1"),
        build_input("2026-03-01", id="salesQuota:2"),
        build_input(rep_id="rep:bob", id="salesQuota:3"),
        build_input("2026-06-30", rep_id="rep:bob", id="salesQuota:4"),
        build_input("2026-07-01", rep_id="rep:cy", id="salesQuota:5"),
        {"id": "customer:1", "name": "Valid"},
    ]
    path = tmp_path / "quotas.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    result = org.run_cli("import", path, check=False)
    assert result.returncode == 1
    assert re.findall(r"overlaps salesQuota:\w+|reversed", result.stderr) == [
        "overlaps salesQuota:q1",
        "overlaps salesQuota:q1",
        "overlaps salesQuota:3",
        "reversed",
    ]
    assert org.admin("{ customers { totalCount } }")["customers"] == {"totalCount": 0}
    for _ in range(2):
        org.import_records([lines[2], build_input("2026-01-01", "2026-03-31", id="salesQuota:q1")])
    assert len(org.admin(LIST)["salesQuotas"]["nodes"]) == 2


def test_check_reports_an_overlap(org, team, shared_redis):
    team.lead(CREATE, input=build_input(id="salesQuota:q2"))
    shared_redis.hset(org.build_key("salesQuota:q2"), "startDate", "2026-03-01")
    result = org.run_cli_in_process("check", check=False)
    assert result.exit_code == 1
    assert "overlaps salesQuota:q1" in result.stdout + result.stderr


def test_backup_restores_quotas(org, team, tmp_path):
    assert restore_copy(org, back_up(org, tmp_path)).admin(LIST) == team.ann(LIST)
