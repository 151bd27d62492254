"""Currencies, close dates, statuses, time zones, defaults and two-digit years in a feed."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.crm_exports import encode_csv
from tests.support.exporter import Exporter, read_rows
from tests.support.feed_runner import build_column_csv


def get_amounts(feed, plural="initiatives", field="value"):
    return [" ".join(money.values()) for money in feed.query_records(plural, field)]


def get_deal_dates(feed):
    return [(deal["stage"], deal.get("dueDate"), deal.get("closeDate")) for deal in feed.query_records("initiatives")]


def set_time_zone(feed, zone):
    feed.org.admin("mutation($zone: String) { updateOrg(input: { timeZone: $zone }) { __typename } }", zone=zone)


@pytest.mark.parametrize(
    "content",
    ["Id,Amount\nd1,1500", "Id,Amount,Currency\nd1,1500,", '{"externalId": "d1", "value": {"amount": 1500}}'],
    ids=["no column", "empty cell", "json"],
)
def test_file_without_currency_keeps_stored_currency(feed, content):
    feed("initiatives", "Id,Name,Owner,Stage,Amount,Currency\nd1,Quay lights,admin,Proposal,1000000,JPY")
    assert feed("initiatives", content) == {"updated": 1}
    assert get_amounts(feed) == ["1500 JPY"]
    feed.org.admin('mutation { upsertInitiatives(inputs: [{ externalId: "d1", value: { amount: "7" } }]) { updated } }')
    assert get_amounts(feed) == ["7 JPY"]


def test_sheet_without_currency_column_keeps_stored_currency(feed):
    record_id = feed.org.admin.create("Customer", revenue={"amount": "5", "currency": "JPY"})
    assert feed("customers", f"salesgraphId,revenue.amount\n{record_id},6", "--overwrite") == {"updated": 1}
    assert get_amounts(feed, "customers", "revenue") == ["6 JPY"]


def test_ambiguous_symbol_prefers_stored_currency(feed):
    feed("customers", build_column_csv("Revenue", "CAD 1", "CNY 1", "EUR 1", "CAD 1"))
    feed("customers", build_column_csv("Revenue", "$2", "¥2", "$2", "US$2"))
    assert get_amounts(feed, "customers", "revenue") == ["2 CAD", "2 CNY", "2 USD", "2 USD"]


def test_currency_in_header_applies(feed):
    currencies_by_header = {
        "Amount (€)": "EUR",
        "Amount (GBP)": "GBP",
        "amount_chf": "CHF",
        "Deal Value in Euros": "EUR",
        "£ Amount": "GBP",
        "Amount [CA$]": "CAD",
        "Amount ($ AUD)": "AUD",
        "Amount (Canadian Dollars)": "CAD",
    }
    for index, header in enumerate(currencies_by_header):
        feed.run("initiatives", f"Name,Owner,Stage,{header}\nDeal {index},admin,Won,2500")
    assert get_amounts(feed) == [f"2500 {code}" for code in currencies_by_header.values()]


def test_currency_in_mapped_header_applies_but_a_word_does_not(feed):
    feed("customers", "Name,Umsatz (€)\nA,5", "--map", "Umsatz (€)=revenue")
    feed("customers", "Name,TOP sales (all)\nB,5", "--map", "TOP sales (all)=revenue")
    assert get_amounts(feed, "customers", "revenue") == ["5 EUR", "5 USD"]


def test_conflicting_or_unknown_currency_rejects_row(feed):
    report = feed("customers", "Name,Revenue (€),Currency\nA,£5,\nB,5,USD\nC,5,Doubloon")
    assert report[2] == "Revenue (€): '£5' is in GBP, but the header says EUR."
    assert report[3] == "Revenue (€): '5' is in EUR, but the currency column says USD."
    assert "--value revenue.currency:Doubloon=CODE" in report[4]
    content = "Name,Revenue (₺)\nA,5"
    assert "--value revenue.currency:=CODE" in feed("customers", content)[2]
    feed("customers", content, "--value", "revenue.currency:=TRY")
    assert get_amounts(feed, "customers", "revenue") == ["5 TRY"]


def test_currency_column_applies_to_every_type(feed):
    feed("customers", "Name,Revenue,Currency\nA,1,EUR\nB,1,US Dollar\nC,1,Pound Sterling\nD,1,€\nE,1,Yen (JPY)")
    assert get_amounts(feed, "customers", "revenue") == ["1 EUR", "1 USD", "1 GBP", "1 EUR", "1 JPY"]
    feed("initiatives", "Name,Owner\nRoof,admin")
    feed("projects", "Name,Deal,Budget,Currency\nSurvey,Roof,5,Euro")
    feed("projects", "Name,Deal,Budget\nSurvey,Roof,6")
    assert get_amounts(feed, "projects", "budget") == ["6 EUR"]


def test_close_date_is_due_date_while_deal_is_open(feed):
    content = "Id,Name,Owner,StageName,Amount,CloseDate\nd1,Depot roof,admin,Prospecting,900,2029-09-30"
    assert feed("initiatives", content) == {"created": 1}
    assert feed("initiatives", content) == {"unchanged": 1}
    assert get_deal_dates(feed) == [("PROSPECT", "2029-09-30", None)]
    feed("initiatives", "Id,Close Date\nd1,2029-10-31")
    assert feed("initiatives", "Id,Close Date\nd1,") == {"unchanged": 1}
    assert get_deal_dates(feed) == [("PROSPECT", "2029-10-31", None)]
    feed("initiatives", "Id,Stage,Close Date,Probability\nd1,Closed Won,2026-05-04,100")
    assert get_deal_dates(feed) == [("WON", "2029-10-31", "2026-05-04")]
    feed("initiatives", "Id,Close Date\nd1,2026-05-05")
    assert get_deal_dates(feed) == [("WON", "2029-10-31", "2026-05-05")]
    feed("initiatives", "Id,Stage\nd1,Proposal")
    assert get_deal_dates(feed) == [("PROPOSAL", "2029-10-31", None)]
    assert feed.query_records("initiatives", "probability") == [None]


def test_close_date_follows_step_and_yields_to_due_date_column(feed):
    feed("pipelineSteps", "Name,Stage,Position\nDemo,Qualified,1\nSigned,Won,2")
    header = "Name,Owner,Step,Expected close date,Close Date\n"
    feed(
        "initiatives",
        header + "A,admin,Demo,,2029-01-01\nB,admin,Signed,,2026-01-01\nC,admin,Demo,2028-01-01,2029-01-01",
    )
    feed("initiatives", "Name,Owner,Stage,Lost time\nD,admin,Proposal,2025-01-01")
    assert "The initiative is open" in feed.stderr
    assert get_deal_dates(feed) == [
        ("QUALIFIED", "2029-01-01", None),
        ("WON", None, "2026-01-01"),
        ("QUALIFIED", "2028-01-01", None),
        ("PROPOSAL", None, None),
    ]


def test_stored_close_date_of_open_deal_round_trips_and_is_not_used_on_closing(feed, tmp_path):
    feed("initiatives", "salesgraphId,name,repId,stage,closeDate\ninitiative:a,A,rep:admin,PROPOSAL,2029-09-30")
    headers, row = read_rows(Exporter(feed.org, tmp_path).export_file("initiatives", "csv"))
    assert feed("initiatives", encode_csv([headers, row])) == {"unchanged": 1}
    assert get_deal_dates(feed) == [("PROPOSAL", None, "2029-09-30")]
    feed("initiatives", "Name,Stage\nA,Won")
    assert "gives no close date" in feed.stderr
    assert get_deal_dates(feed) == [("WON", "2029-09-30", None)]


def test_status_overrides_stage_and_unknown_status_rejects_row(feed):
    statuses = ["Closed Won", "Closed - Lost", "Open", "", "Abandoned", "On hold", "Closed"]
    rows = [f"Deal {index},admin,{status},Negotiation" for index, status in enumerate(statuses)]
    content = "\n".join(["Name,Owner,Status,Stage", *rows, "Last,admin,Closed,Closed Lost"])
    report = feed("initiatives", content)
    assert report.keys() == {"created", 6, 7, 8}
    assert report[6] == (
        "Status: Expected one of OPEN, WON, LOST, not 'Abandoned'. "
        "Add --value stage:Abandoned=VALUE, with one of those for VALUE."
    )
    options = ["--value=stage:Abandoned=LOST", "--value=stage:On hold=OPEN", "--value=stage:Closed=WON"]
    assert feed("initiatives", content, *options) == {"created": 3, "unchanged": 5}
    expected = ["WON", "LOST", "PROPOSAL", "PROPOSAL", "LOST", "LOST", "PROPOSAL", "WON"]
    assert feed.query_records("initiatives", "stage") == expected
    assert feed("initiatives", "Name,Status,Stage,Deleted\nLast,Purged,Won,true") == {"deleted": 1}


def test_time_with_offset_becomes_date_in_org_time_zone(feed):
    set_time_zone(feed, "America/Los_Angeles")
    dates_by_cell = {
        "2026-04-01T02:30:00Z": "2026-03-31",
        "2026-04-01 02:30:00": "2026-04-01",
        "2026-04-01 02:30:00 UTC": "2026-03-31",
        "3/31/26 11:30 PM -10:00": "2026-04-01",
        "1 Apr 2026 08:00 GMT+0200": "2026-03-31",
    }
    rows = [f"Deal {index},admin,Won,{cell},{cell}" for index, cell in enumerate(dates_by_cell)]
    feed("initiatives", "\n".join(["Name,Owner,Stage,Won time,Paid", *rows]), "--map", "Paid=attributes.paid:date")
    assert feed.query_records("initiatives", "closeDate") == list(dates_by_cell.values())
    assert feed.query_records("initiatives", "attributes") == [{"paid": day} for day in dates_by_cell.values()]
    feed("contacts", build_column_csv("Birthdate", "1980-02-01T00:00:00Z"))
    assert feed.query_records("contacts", "birthDate") == ["1980-02-01"]


def test_activity_is_not_silently_dated_today(feed):
    feed("initiatives", "Id,Name,Owner,Stage\nd1,Dock survey,admin,Won")
    assert feed("activities", "Id,Subject,Type,ActivityDate,WhatId\nt1,Intro call,Call,2022-01-10,d1") == {"created": 1}
    content = "Id,Subject,Type,When,WhatId\nt1,Intro call,Call,2022-01-10,d1\nt2,Demo,Call,2022-01-11,d1"
    report = feed("activities", content)
    assert "Unmapped columns: 'When'. Add --map COLUMN=occurredAt" in report.pop(3)
    assert report == {"unchanged": 1}
    feed("activities", content, "--map", "When=occurredAt")
    assert [time[:10] for time in feed.query_records("activities", "occurredAt")] == ["2022-01-10", "2022-01-11"]
    report = feed("activities", "Id,Subject,Type,Date,WhatId\nt3,A,Call,last week,d1\nt4,B,Call,,d1")
    assert report.keys() == {"created", 2}
    assert "line 3: Date is empty, so occurredAt is the time of the feed." in feed.stderr


@pytest.mark.parametrize(
    "option, expected_stage",
    [("--map=Phase=stage", "WON"), ("--value=stage:=LOST", "LOST"), ("--map=Phase=", "PROSPECT")],
)
def test_new_deal_needs_stage_if_columns_are_unmapped(feed, option, expected_stage):
    content = "Name,Owner,Phase\nRoof,admin,Won"
    assert "--map COLUMN=stage, or --value stage:=VALUE" in feed("initiatives", content)[2]
    assert feed("initiatives", content, option) == {"created": 1}
    assert feed.query_records("initiatives", "stage") == [expected_stage]


def test_two_digit_years_are_expanded(feed):
    dates_by_cell = {
        "03/31/26": "2026-03-31",
        "02/14/25": "2025-02-14",
        "1/2/99 9:30": "1999-01-02",
        "31-Mar-30": "2030-03-31",
        "Feb 29, 24": "2024-02-29",
        "2/29/25": None,
        "31 Mar 10:30": None,
    }
    rows = ([cell, "admin", "Won", cell] for cell in dates_by_cell)
    feed("initiatives", encode_csv([["Name", "Owner", "Stage", "CloseDate"], *rows]))
    assert feed.query_records("initiatives", "closeDate") == list(dates_by_cell.values())
    assert "--date-order" in feed("contacts", build_column_csv("Birthdate", "1/2/80"))[2]


def test_two_digit_birth_year_is_never_in_the_future(feed):
    today = datetime.now(UTC).date()
    future = today + timedelta(days=400)
    feed("contacts", build_column_csv("Birthdate", f"{today:%d-%b-%y}", f"{future:%d-%b-%y}", "5/25/71"))
    expected = [today, future.replace(year=future.year - 100), "1971-05-25"]
    assert feed.query_records("contacts", "birthDate") == [str(day) for day in expected]
    feed("contacts", "Id,Birth Year,Birth Month,Birth Day\nr0,25,1,12")
    assert feed.query_records("contacts", "birthDate")[0] == "2025-01-12"


def test_hyphenated_date_that_may_start_with_its_year_is_ambiguous(feed):
    content = "Name,Owner,Stage,CloseDate\nA,admin,Won,26-03-31"
    assert "dmy for 2031-03-26 or --date-order ymd for 2026-03-31" in feed("initiatives", content)[2]
    assert feed("initiatives", content, "--date-order", "ymd") == {"created": 1}
    assert feed.query_records("initiatives", "closeDate") == ["2026-03-31"]
