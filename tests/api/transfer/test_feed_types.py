"""Feeds of initiatives and their descendant types."""

import io
import shlex

import pytest
import xlsxwriter

from salesgraph.errors import ApiError
from tests.support.crm_exports import make_usd

WON_DEAL = {
    "externalId": "9",
    "name": "Roof",
    "stage": "WON",
    "closeDate": "2026-03-25",
    "value": {"amount": "1200.50", "currency": "EUR"},
    "rep": {"name": "Ann Lee"},
    "customer": {"name": "Acme"},
}
DEALS = {
    "salesforce": "Id,AccountId,Name,StageName,Amount,CloseDate,OwnerId,CurrencyIsoCode,IsWon\n"
    "9,a1,Roof,Closed Won,1200.50,2026-03-25,u1,EUR,true",
    "salesforce report": "Opportunity ID,Opportunity Owner,Account Name,Opportunity Name,Stage,"
    "Amount Currency,Amount,Close Date\n"
    '9,Ann Lee,Acme,Roof,Closed Won,EUR,"1,200.50",3/25/2026',
    "hubspot": "Record ID,Deal Name,Deal Stage,Close Date,Deal owner,Amount,Currency,"
    "Deal probability,Associated Company IDs\n"
    "9,Roof,Closed won,2026-03-25 14:02,Ann Lee,1200.50,EUR,1.0,a1",
    "pipedrive": "Deal - ID,Deal - Title,Deal - Owner,Deal - Organization,Deal - Value,Deal - Currency of Value,"
    "Deal - Stage,Deal - Status,Deal - Won time,Deal - Lost time\n"
    "9,Roof,Ann Lee,Acme,1200.50,EUR,Proposal Made,Won,2026-03-25 14:02:11,",
    "salesgraph field names": "externalId,name,stage,closeDate,value.amount,value.currency,repEmail,"
    "customerExternalId\n"
    "9,Roof,WON,2026-03-25,1200.50,EUR,ANN@x.example,a1",
}


@pytest.fixture
def company(feed):
    feed.run("reps", "Id,Name,Email,Active\nu1,Ann Lee,ann@x.example,no\nu2,Bo Ek,bo@x.example,yes")
    feed.run("customers", "Id,Name\na1,Acme\na2,Bolt")


pytestmark = pytest.mark.usefixtures("company")


@pytest.mark.parametrize("content", DEALS.values(), ids=DEALS)
def test_crm_deal_export_needs_no_options(feed, content):
    assert feed("initiatives", content) == {"created": 1}
    assert feed.query_records("initiatives") == [WON_DEAL]
    assert feed("initiatives", content) == {"unchanged": 1}


def test_update_stores_only_supplied_values(feed):
    feed("initiatives", "Id,Name,Owner,Stage\n1,A,Ann Lee,Needs Analysis\n2,B,Ann Lee,\n3,C,Ann Lee,contractsent")
    assert feed("initiatives", "Id,Stage,Owner\n1,Ｌｏｓｔ,bo@x.example\n3,,") == {"updated": 1, "unchanged": 1}
    assert feed.query_records("initiatives", "stage") == ["LOST", "PROSPECT", "PROPOSAL"]
    assert feed.query_records("initiatives", "closeDate") == [None] * 3
    assert feed.query_records("initiatives", "rep")[0] == {"name": "Bo Ek"}
    feed.org.run_check()


def test_unknown_stages_are_reported_once_with_resolving_options(feed):
    stages = ["Engaging", "Won", "It's on hold", "engaging"]
    content = "Id,Name,Owner,Stage\n" + "".join(f"{n},A,Ann Lee,{stage}\n" for n, stage in enumerate(stages))
    (message,) = [line for line in feed.run("initiatives", content).stdout.splitlines() if "Rejected" in line]
    assert message.startswith(
        "Rejected, lines 2, 4, 5: Stage: Expected one of PROSPECT, QUALIFIED, PROPOSAL, WON, LOST"
    )
    options = shlex.split(message.partition(" Add ")[2].partition(", with")[0].replace("VALUE", "QUALIFIED"))
    assert feed("initiatives", content, *options) == {"created": 3, "unchanged": 1}
    assert feed.query_records("initiatives", "stage") == ["WON", "QUALIFIED", "QUALIFIED", "QUALIFIED"]


def test_missing_columns_are_reported_once_and_can_be_supplied_by_options(feed):
    content = "opportunity_id,product\nA,GTX\nB,GTX\n"
    stdout = feed.run("initiatives", content).stdout
    assert stdout.count("Rejected") == 1
    assert "--map COLUMN=name" in stdout and "--map COLUMN=repName" in stdout
    assert feed("initiatives", content, "--map", "product=name", "--value", "repEmail:=bo@x.example") == {"created": 2}
    assert feed.query_records("initiatives", "rep") == [{"name": "Bo Ek"}] * 2


@pytest.mark.parametrize(
    "option, message",
    [("stage", "FIELD:TEXT=VALUE"), ("nope:a=b", "no field 'nope'"), ("stage:a=WON", "no column is mapped to stage")],
)
def test_invalid_value_option_writes_nothing(feed, option, message):
    with pytest.raises(ApiError, match=message):
        feed.run("initiatives", "Name,Owner\nA,Ann Lee", "--value", option)
    assert feed.query_records("initiatives") == []


def test_unknown_rep_rejects_deal_but_only_warns_for_customer(feed):
    assert "No rep is named 'Cy'. Feed reps first." in feed("initiatives", "Name,Owner\nA,Cy")[2]
    assert feed("customers", "Id,OwnerId,Account Owner\na1,u9,\na2,u9,Bo Ek") == {"unchanged": 1, "updated": 1}
    assert "line 2: No rep" in feed.stderr


def test_step_is_resolved_by_name_and_sets_stage(feed):
    assert feed("pipelineSteps", "Name,Stage,Position,Probability (%)\nDemo,Qualified,1,40%") == {"created": 1}
    feed("initiatives", "Name,Owner,Step\nA,Ann Lee,demo")
    assert feed.query_records("initiatives") == [
        {"name": "A", "stage": "QUALIFIED", "rep": {"name": "Ann Lee"}, "step": {"name": "Demo"}}
    ]


def test_name_matching_is_scoped_to_customer_or_parent(feed):
    deals = "Name,Owner,Account,Amount\nRenewal,Ann Lee,Acme,1\nRenewal,Bo Ek,Cog,2\nRoof,Bo Ek,,3\n"
    assert feed("initiatives", deals) == {"created": 3}
    feed("customers", "Name\nCog")
    assert feed("initiatives", deals) == {"unchanged": 2, "updated": 1}
    feed("initiatives", "Name,Owner\nWall,Ann Lee")
    header = "Project,Deal,Budget,Site City\n"
    assert feed("projects", header + "Survey,Roof,5,Leeds") == {"created": 1}
    assert feed("projects", header + "Survey,Wall,6,\nsurvey,Roof,7,Leeds") == {"created": 1, "updated": 1}
    assert feed.query_records("projects", "budget") == [make_usd("7"), make_usd("6")]
    assert feed("projects", "Name,Deal,Deleted\nSurvey,Wall,true") == {"deleted": 1}
    assert feed.query_records("projects", "initiative") == [{"name": "Roof"}]
    feed.org.run_check()


def test_deal_attribute_keeps_its_stored_type(feed):
    feed("initiatives", "Id,Name,Owner,attributes.depot\n1,A,Ann Lee,007")
    feed("initiatives", "Id,Name,Owner,attributes.depot\n2,B,Bo Ek,12")
    assert feed.query_records("initiatives", "attributes") == [{"depot": "007"}, {"depot": "12"}]


def test_times_without_offset_use_org_time_zone(feed):
    feed.org.admin('mutation { updateOrg(input: { timeZone: "Asia/Tokyo" }) { __typename } }')
    feed("initiatives", "Id,Name,Owner\n1,A,Ann Lee")
    times = ["25/03/2026 9:30 PM", "2026-03-25T09:30:00Z", "1/2/2026", "2026-03-25 09:30 CST"]
    rows = "".join(f"{n},call,1,{time}\n" for n, time in enumerate(times))
    report = feed("activities", "Subject,Type,Deal ID,Occurred At\n" + rows)
    assert report.pop(5).startswith("Occurred At: Expected a date and time")
    assert report == {"created": 3}
    stored = [time[:16] for time in feed.query_records("activities", "occurredAt")]
    assert stored == ["2026-03-25T12:30", "2026-03-25T09:30", "2026-01-31T15:00"]


def test_workbook_percentage_is_read_as_displayed(feed):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content) as book:
        sheet, percent = book.add_worksheet(), book.add_format({"num_format": 9})
        sheet.write_row(0, 0, ["Name", "Owner", "Probability"])
        for row, (number, style) in enumerate([(0.29, percent), (1, percent), (1, None)], 1):
            sheet.write_row(row, 0, [f"Deal {row}", "Ann Lee", number], style)
    feed("initiatives", content.getvalue())
    assert feed.query_records("initiatives", "probability") == [29, 100, 1]


def test_salesgraph_id_is_matched_first_and_escaped_text_is_restored(feed):
    record_id = feed.org.admin.create("Initiative", name="Old", externalId="1")
    content = (
        "salesgraphId,name,externalId,value.amount,value.currency,repId,tags,attributes.roof.color\n"
        f"{record_id},'=1+1,2,1.250,KWD,rep:admin,a; b,'-red\n"
        "initiative:moved,''@home,,,,rep:admin,,\n"
        ",'=1+1,,,,rep:admin,,NULL\n"
        "customer:1,Wrong,,,,rep:admin,,\n"
    )
    report = feed("initiatives", content, "--overwrite")
    assert "is not `initiative:`" in report.pop(5)
    assert report == {"updated": 1, "created": 2}
    assert feed.query_records("initiatives", "name") == ["=1+1", "'@home", "=1+1"]
    assert feed.query_records("initiatives", "externalId") == ["2", None, None]
    assert feed.query_records("initiatives", "value")[0] == {"amount": "1.250", "currency": "KWD"}
    assert feed.query_records("initiatives", "attributes") == [
        {"roof": {"color": "-red"}},
        None,
        {"roof": {"color": "NULL"}},
    ]
    assert feed.org.admin('{ node(id: "initiative:moved") { name } }')["node"] == {"name": "'@home"}
    assert feed("initiatives", content)["unchanged"] == 3


def test_name_overridden_by_id_produces_warning(feed):
    feed("initiatives", "Name,repId,repName\nA,rep:admin,Bo Ek")
    assert "repId refers to 'Admin', so 'Bo Ek' is ignored" in feed.stderr


@pytest.mark.parametrize("number", ["1e999999999", "1e99999999999999999999", "1e-99999999999999999999"])
def test_json_number_with_huge_exponent_does_not_affect_other_rows(feed, number):
    def build_lines(field):
        return "".join(
            f'{{"name": "{literal}", "owner": "Bo Ek", "{field}": {literal}}}\n' for literal in (number, "4e1")
        )

    assert feed("initiatives", build_lines("probability")) == {"created": 2}
    assert "line 1: probability: The exponent of" in feed.stderr
    assert feed.query_records("initiatives", "probability") == [None, 40]
    assert feed("initiatives", build_lines("value")).keys() == {"updated", 1}
    feed("initiatives", build_lines("x"), "--map", "x=attributes.x:number")
    assert feed.query_records("initiatives", "attributes")[1] == {"x": 40}
    feed.org.run_check()
