"""Dated exchange rates: updating them, and their effect on totals and converted orders."""

import json
from collections import defaultdict
from datetime import date, timedelta
from decimal import Decimal, localcontext
from random import Random

import pytest

from salesgraph.storage.model import scalars
from salesgraph.storage.query.aggregation.measures import Measures
from tests.support.harness import Org
from tests.support.model.exchange_rates import get_record_rate

RATE_FIELDS = "exchangeRates { currency rate } exchangeRateHistory { currency rate validFrom }"
UPDATE = f"mutation($input: OrgUpdate!) {{ updateOrg(input: $input) {{ org {{ version {RATE_FIELDS} }} }} }}"
TOTALS = "{ initiatives { groups(by: NAME) { key total { amount } } } }"
ORDER = "{ initiatives(orderBy: VALUE_CONVERTED_ASC) { nodes { name } } }"
TODAY = "2040-06-15"


@pytest.fixture(params=[{"cache_mb": 256}, {"short_list": 0}], ids=["records", "columns"])
def report_org(request, serve):
    return Org(serve(**request.param))


@pytest.fixture
def fixed_clock(clock):
    clock.set_time(f"{TODAY}T12:00:00Z")
    return clock


def build_history(*entries):
    """Convert entries such as "EUR 1.1 2020-01-01", with "-" for null, to API values."""
    rows = [[None if text == "-" else text for text in entry.split()] for entry in entries]
    return [dict(zip(("currency", "rate", "validFrom"), row, strict=True)) for row in rows]


def build_rates(**rates):
    return [{"currency": currency, "rate": rate} for currency, rate in rates.items()]


def update_org(org, **fields):
    return org.admin(UPDATE, input=fields)["updateOrg"]["org"]


def set_rates(org, **rates):
    return update_org(org, exchangeRates=build_rates(**rates))["exchangeRateHistory"]


def set_history(org, *entries):
    return update_org(org, exchangeRateHistory=build_history(*entries))


def query_rates(org):
    return org.admin(f"{{ org {{ {RATE_FIELDS} }} }}")["org"]


def create_deal(org, name, amount="100", currency="EUR", **fields):
    return org.admin.create("Initiative", name=name, value={"amount": amount, "currency": currency}, **fields)


def query_totals(org):
    return {group["key"][0]: group["total"]["amount"] for group in org.admin(TOTALS)["initiatives"]["groups"]}


def query_order(org):
    return [node["name"] for node in org.admin(ORDER)["initiatives"]["nodes"]]


def test_changed_rate_applies_from_today(fixed_clock, org):
    first_rates = build_history("EUR 1.1 -", "GBP 1.3 -")
    assert set_rates(org, GBP="1.3", EUR="1.1") == first_rates
    assert "exchangeRateHistory" not in org.export_jsonl()
    assert set_rates(org, EUR="1.2", GBP="1.3") == build_history("EUR 1.1 -", f"EUR 1.2 {TODAY}", "GBP 1.3 -")
    assert set_rates(org, EUR="1.25", GBP="1.3") == build_history("EUR 1.1 -", f"EUR 1.25 {TODAY}", "GBP 1.3 -")
    assert set_rates(org, EUR="1.1", GBP="1.3") == first_rates
    set_rates(org, EUR="1.2", GBP="1.3")
    fixed_clock.advance(days=1)
    version = update_org(org, exchangeRates=build_rates(EUR="1.20", GBP="1.3"))["version"]
    assert version == 6
    expected = build_history("EUR 1.1 -", f"EUR 1.2 {TODAY}", "EUR 1.1 2040-06-16", "GBP 1.3 -")
    assert set_rates(org, EUR="1.1", GBP="1.3") == expected


def test_today_is_in_the_time_zone_that_the_update_sets(fixed_clock, org):
    set_rates(org, EUR="1")
    updated = update_org(org, timeZone="Pacific/Kiritimati", exchangeRates=build_rates(EUR="2"))
    assert updated["exchangeRateHistory"] == build_history("EUR 1 -", "EUR 2 2040-06-16")
    assert updated["exchangeRates"] == build_rates(EUR="2")


@pytest.mark.parametrize(("first_date", "later_entries"), [(TODAY, ()), ("2041-01-01", ("EUR 1 2041-01-01",))])
def test_change_preserves_a_first_rate_that_is_not_in_the_past(fixed_clock, org, first_date, later_entries):
    set_history(org, f"EUR 1 {first_date}")
    assert set_rates(org, EUR="2") == build_history("EUR 1 -", f"EUR 2 {TODAY}", *later_entries)


def test_history_is_replaced_before_todays_rates_apply(fixed_clock, org):
    set_rates(org, JPY="0.007")
    updated = set_history(org, "GBP 1.3 2020-01-01", "EUR 1.20 2021-01-01", "EUR 1.1 2020-01-01")
    assert updated["exchangeRates"] == build_rates(EUR="1.20", GBP="1.3")
    assert updated["exchangeRateHistory"] == build_history(
        "EUR 1.1 2020-01-01", "EUR 1.20 2021-01-01", "GBP 1.3 2020-01-01"
    )
    updated = update_org(
        org, exchangeRateHistory=build_history("EUR 1.1 2020-01-01"), exchangeRates=build_rates(EUR="2")
    )
    assert updated["exchangeRateHistory"] == build_history("EUR 1.1 2020-01-01", f"EUR 2 {TODAY}")
    update_org(org, exchangeRateHistory=None)
    assert query_rates(org) == {"exchangeRates": [], "exchangeRateHistory": []}


def test_currency_change_starts_a_new_history(org):
    set_history(org, "EUR 1.1 -", "EUR - 2020-01-01")
    assert "rates are in USD" in org.admin.get_error(UPDATE, input={"currency": "GBP"})["message"]
    updated = update_org(org, currency="GBP", exchangeRates=build_rates(EUR="0.8"))
    assert updated["exchangeRateHistory"] == build_history("EUR 0.8 -")
    history = build_history("USD 0.9 2020-01-01")
    assert update_org(org, currency="EUR", exchangeRateHistory=history)["exchangeRates"] == build_rates(USD="0.9")


@pytest.mark.parametrize(
    ("entries", "path", "expected_message"),
    [
        (
            ["EUR 1.1 2020-01-01", "EUR 1.2 2020-01-01"],
            ".1.validFrom",
            "EUR has two rates from 2020-01-01: 1.1 and 1.2",
        ),
        (["EUR 1.1 -", "EUR 1.2 -"], ".1.validFrom", "EUR has two rates without `validFrom`"),
        (["EUR 0 2020-01-01"], ".0.rate", "above 0"),
        (["eur 1 2020-01-01"], ".0.currency", "three capitals"),
        (["EUR - 2020-01-01", "EUR 1 2021-01-01"], "", "first rate of EUR cannot be null"),
        (["USD 2 -", "USD 1 2020-01-01"], "", "USD is the org's currency"),
    ],
)
def test_invalid_history_is_rejected(org, entries, path, expected_message):
    error = org.admin.get_error(UPDATE, input={"exchangeRateHistory": build_history(*entries)})
    assert (error["code"], error["field"]) == ("BAD_USER_INPUT", "exchangeRateHistory" + path)
    assert expected_message in error["message"]
    assert query_rates(org)["exchangeRateHistory"] == []


def test_omitted_rate_is_not_a_removal(org):
    history = [*build_history("EUR 1 -"), {"currency": "EUR", "validFrom": "2020-01-01"}]
    assert org.admin.get_error(UPDATE, input={"exchangeRateHistory": history})["field"] == "exchangeRateHistory.1"


def test_history_size_is_limited(org, monkeypatch):
    monkeypatch.setattr(scalars, "MAX_RATE_HISTORY_ENTRIES", 2)
    set_history(org, "EUR 1 -", "EUR 2 2020-01-01")
    for fields in (
        {"exchangeRates": build_rates(EUR="3")},
        {"exchangeRateHistory": build_history("EUR 1 -", "GBP 1 -", "JPY 1 -")},
    ):
        assert "3 rates, and the limit is 2" in org.admin.get_error(UPDATE, input=fields)["message"]


def test_only_closed_initiatives_convert_at_their_close_date(fixed_clock, report_org):
    org = report_org
    set_history(org, "EUR 1 2020-01-01", "EUR 2.0 2021-01-01", "EUR 4 2030-01-01", "EUR 8 2050-01-01")
    create_deal(org, "before first", "101", stage="WON", closeDate="2017-01-01")
    create_deal(org, "last day", stage="WON", closeDate="2020-12-31")
    create_deal(org, "first day", stage="LOST", closeDate="2021-01-01")
    create_deal(org, "future", stage="WON", closeDate="2050-01-01")
    create_deal(org, "open", closeDate="2020-01-01")
    project = {"name": "Roof", "budget": {"amount": "10", "currency": "EUR"}}
    create_deal(org, "own currency", "450", "USD", stage="WON", closeDate="2020-01-01", projects=[project])
    org.admin.update(create_deal(org, "no date", "99", stage="WON"), closeDate=None)
    totals = {"last day": "100", "before first": "101", "first day": "200.0", "no date": "396", "open": "400"}
    totals |= {"own currency": "450", "future": "800"}
    assert query_totals(org) == totals
    assert query_order(org) == list(totals)
    set_rates(org, EUR="5")
    assert query_totals(org) == totals | {"no date": "495", "open": "500"}
    groups = org.admin("{ projects { groups(by: []) { total { amount } } } }")["projects"]["groups"]
    assert groups == [{"total": {"amount": "50"}}]


@pytest.mark.parametrize(("later_entries", "open_total"), [((), "50.5"), (("EUR 3 2020-01-01",), "75.75")])
def test_weighted_totals_use_the_same_rates(report_org, monkeypatch, later_entries, open_total):
    monkeypatch.setattr(Measures, "compute_totals", Measures.compute_weighted_totals)
    set_history(report_org, "EUR 2 -", *later_entries)
    create_deal(report_org, "open", "101", stage="QUALIFIED")
    create_deal(report_org, "won", stage="WON", closeDate="2019-12-31")
    create_deal(report_org, "lost", stage="LOST", closeDate="2019-12-31")
    assert query_totals(report_org) == {"open": open_total, "won": "200", "lost": "0"}


def test_pipeline_converts_open_initiatives_at_as_of(fixed_clock, org):
    set_history(org, "EUR 1 -", "EUR 2 2040-01-01")
    create_deal(org, "open")
    create_deal(org, "won", stage="WON", closeDate="2039-01-01")
    fixed_clock.advance(days=2)
    set_rates(org, EUR="3")
    query = "query($at: DateTime!) { pipeline(asOf: $at, by: NAME) { total { amount } } }"
    for timestamp, expected in [("2040-06-16T23:59:59Z", "200"), ("2040-06-17T00:00:00Z", "300")]:
        assert [group["total"]["amount"] for group in org.admin(query, at=timestamp)["pipeline"]] == [expected, "100"]


def test_scheduled_rate_applies_to_cached_responses_at_the_orgs_midnight(fixed_clock, report_org):
    org = report_org
    update_org(org, timeZone="America/Chicago")
    set_history(org, "EUR 1 -", "EUR 3 2040-06-16")
    create_deal(org, "euro")
    create_deal(org, "dollar", "200", "USD")
    for timestamp, rate, order in [
        ("2040-06-16T04:59:59Z", "1", ["euro", "dollar"]),
        ("2040-06-16T05:00:00Z", "3", ["dollar", "euro"]),
    ]:
        fixed_clock.set_time(timestamp)
        for _ in range(2):
            assert query_totals(org)["euro"] == f"{rate}00"
            assert query_order(org) == order
            assert query_rates(org)["exchangeRates"] == build_rates(EUR=rate)


def test_removed_currency_keeps_its_past_and_is_missing_afterwards(fixed_clock, report_org):
    org = report_org
    set_history(org, "EUR 2 -", "EUR 9 2050-01-01")
    create_deal(org, "won", stage="WON", closeDate="2040-06-14")
    assert set_rates(org) == build_history("EUR 2 -", f"EUR - {TODAY}")
    assert query_rates(org)["exchangeRates"] == []
    assert query_totals(org) == {"won": "200"}
    create_deal(org, "gap", stage="WON", closeDate=TODAY)
    fixed_clock.advance(days=1)
    set_rates(org, EUR="3")
    create_deal(org, "open")
    response = org.admin.post(TOTALS).json()
    totals = [group["total"] for group in response["data"]["initiatives"]["groups"]]
    assert totals == [None, {"amount": "300"}, {"amount": "200"}]
    expected_message = f"no exchange rate from EUR to USD for the period that starts on {TODAY}"
    assert expected_message in response["errors"][0]["message"]
    assert expected_message in org.admin.get_error(ORDER)["message"]
    top_query = "{ initiatives { groups(by: NAME, orderBy: TOTAL_DESC, first: 1) { key } } }"
    assert expected_message in org.admin.get_error(top_query)["message"]


def test_currency_without_rates_is_an_error_in_an_org_with_history(report_org):
    org = report_org
    set_history(org, "EUR 1 -", "EUR 2 2020-01-01", "JPY 1 -")
    create_deal(org, "euro")
    assert query_totals(org) == {"euro": "200"}
    create_deal(org, "pound", currency="GBP")
    assert org.admin.get_error(ORDER)["currency"] == "GBP"
    assert [error["extensions"]["currency"] for error in org.admin.post(TOTALS).json()["errors"]] == ["GBP"]


def test_daily_rates_match_python(report_org):
    rng = Random(1)
    days = [(date(2020, 1, 1) + timedelta(offset)).isoformat() for offset in range(400)]
    rates = ["0.000000000000000000006712", "12345678901.5", "1"]
    history = [
        {"currency": currency, "rate": rng.choice([*rates, f"1.{rng.randrange(10**6)}"]), "validFrom": day}
        for currency in ("EUR", "GBP", "JPY")
        for day in days[10:]
    ]
    update_org(report_org, exchangeRateHistory=history)
    amounts = ["9" * 40, "-0." + "0" * 39 + "1", "-5.5", "1200.50", "7"]
    deals = [
        {"id": f"initiative:{index}", "name": f"group {index % 7}", "repId": "rep:admin"}
        | {"stage": rng.choice(["WON", "LOST", "PROPOSAL"]), "closeDate": rng.choice(days)}
        | {"value": {"amount": rng.choice(amounts), "currency": rng.choice(["EUR", "GBP", "JPY", "USD"])}}
        for index in range(90)
    ]
    report_org.import_records([*deals, {"id": "initiative:empty", "name": "no value", "repId": "rep:admin"}])
    settings = {"currency": "USD", "timeZone": "UTC", "exchangeRateHistory": history}
    converted, totals = {}, defaultdict(Decimal, {"no value": Decimal(0)})
    with localcontext(prec=200):
        for deal in deals:
            money = deal["value"]
            converted[deal["id"]] = Decimal(money["amount"]) * get_record_rate(settings, deal, money["currency"])
            totals[deal["name"]] += converted[deal["id"]]
    assert query_totals(report_org) == {name: f"{total:f}" for name, total in totals.items()}
    data = report_org.admin(
        "{ initiatives(orderBy: VALUE_CONVERTED_DESC, first: 40) "
        "{ nodes { id } groups(by: NAME, orderBy: TOTAL_ASC) { key } } }"
    )["initiatives"]
    assert [node["id"] for node in data["nodes"]] == sorted(converted, key=converted.get, reverse=True)[:40]
    assert [group["key"][0] for group in data["groups"]] == sorted(totals, key=totals.get)


def test_org_history_lists_only_changed_rates_and_survives_export(org):
    set_history(org, "EUR 1 -", "EUR 2 2020-01-01", "GBP 1 -", "GBP - 2021-01-01")
    set_history(org, "EUR 1 -", "EUR 3 2020-01-01", "GBP 1 -", "GBP - 2021-01-01")
    set_rates(org, EUR="4")
    line = json.loads(org.export_jsonl().splitlines()[0])
    changes = [change for item in line["history"] for change in item.get("changes", [])]
    history_changes = [change for change in changes if "exchangeRateHistory" in str(change)]
    assert [str(change).count("validFrom") for change in history_changes] == [4, 2, 1]
    other_org = Org(org.server)
    del line["export"]
    other_org.import_records([line])
    assert query_rates(other_org) == query_rates(org)
    other_org.run_check()


def test_import_derives_todays_rates_and_rejects_inconsistent_ones(org, tmp_path):
    line = {"id": "org:1", "name": "Acme", "exchangeRateHistory": build_history("EUR 1 -", "EUR 2 2020-01-01")}
    org.import_records([line])
    assert query_rates(org)["exchangeRates"] == build_rates(EUR="2")
    path = tmp_path / "org.jsonl"
    path.write_text(json.dumps(line | {"exchangeRates": build_rates(EUR="3")}) + "\n")
    process = org.run_cli("import", path, check=False)
    assert process.returncode == 1
    assert "rate 3 for EUR is not in `exchangeRateHistory`" in " ".join((process.stdout + process.stderr).split())


def test_sync_returns_the_org_after_a_correction_of_the_past(org):
    set_history(org, "EUR 1 -", "EUR 2 2020-01-01")
    selection = f"cursor changes {{ node {{ ... on Org {{ {RATE_FIELDS} }} }} }}"
    query = f"query($after: String) {{ changes(after: $after) {{ {selection} }} }}"
    cursor = org.admin(query)["changes"]["cursor"]
    set_history(org, "EUR 1.5 -", "EUR 2 2020-01-01")
    assert org.admin(query, after=cursor)["changes"]["changes"] == [{"node": query_rates(org)}]


def test_restore_recovers_the_history(org, tmp_path):
    set_history(org, "EUR 1 -", "EUR 2 2020-01-01", "EUR - 2021-01-01")
    expected = query_rates(org)
    path = tmp_path / "backup.zst"
    org.run_cli("backup", "--output", path)
    set_history(org, "GBP 1 -")
    org.run_cli("restore", path, "--replace")
    assert query_rates(org) == expected
