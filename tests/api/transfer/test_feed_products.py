"""The default headers and stages of other products, as defined in `mapping/products`."""

import pytest

from salesgraph.app_loader import load_graph
from salesgraph.ingest.mapping.fields import FeedFields
from salesgraph.ingest.mapping.synonyms import Synonyms, load_product_profiles

DYNAMICS_DEALS = """\
Topic,Owner,Potential Customer,Status,Sales Stage,Est. revenue,Est. close date,Actual Revenue,Actual Close Date,Currency
Bean grinders,admin,Lark Cafe,Won,Close,900,6/20/2026,950,6/26/2026,US Dollar
Milk coolers,admin,Lark Cafe,Open,Propose,400,9/30/2026,,,US Dollar
Urns,admin,Lark Cafe,Lost,Develop,300,5/20/2026,0,5/21/2026,US Dollar
Cups,admin,Lark Cafe,Open,Close,200,9/30/2026,0,,US Dollar
"""
ZOHO_DEALS = """\
Record Id,Deal Owner,Deal Name,Account Name,Account Name.id,Amount,Closing Date,Stage,Expected Revenue,Tag
z1,admin,Saws,Renamed,z7,100,2026-09-30,Identify Decision Makers,60,north
z2,admin,Belts,Renamed,z7,200,2026-05-30,Closed-Lost to Competition,0,
"""


def summarize_initiatives(feed):
    return [
        (deal["stage"], deal["value"]["amount"], deal.get("dueDate"), deal.get("closeDate"), deal["customer"]["name"])
        for deal in feed.query_records("initiatives")
    ]


def test_dynamics_deal_has_actual_revenue_only_if_won(feed):
    feed("customers", "Name\nLark Cafe\n")
    assert feed("initiatives", DYNAMICS_DEALS) == {"created": 4}
    assert "Not stored" not in feed.stderr
    assert summarize_initiatives(feed) == [
        ("WON", "950", "2026-06-20", "2026-06-26", "Lark Cafe"),
        ("PROPOSAL", "400", "2026-09-30", None, "Lark Cafe"),
        ("LOST", "300", "2026-05-20", "2026-05-21", "Lark Cafe"),
        ("PROPOSAL", "200", "2026-09-30", None, "Lark Cafe"),
    ]


def test_zoho_accounts_and_deals(feed):
    assert feed("customers", "Record Id,Account Name,Billing Code\nz7,Cedar Mills,00501\n") == {"created": 1}
    assert feed.query_records("customers", "address") == [{"postalCode": "00501"}]
    assert feed("initiatives", ZOHO_DEALS) == {"created": 2}
    assert summarize_initiatives(feed) == [
        ("QUALIFIED", "100", "2026-09-30", None, "Cedar Mills"),
        ("LOST", "200", None, "2026-05-30", "Cedar Mills"),
    ]


@pytest.mark.parametrize(
    "headers, cells",
    [
        ("Position,Address 1,City", "Buyer,1 Mill Lane,Leeds"),
        ("Job Title,Address 1,Address 1: Street 1,Address 1: City", 'Buyer,"1 Mill Lane, Leeds",1 Mill Lane,Leeds'),
    ],
)
def test_contact_position_and_numbered_address_line(feed, headers, cells):
    assert feed("contacts", f"First Name,Last Name,{headers}\nAnn,Lee,{cells}\n") == {"created": 1}
    assert feed.query_records("contacts") == [
        {"name": "Ann Lee", "title": "Buyer", "address": {"street": "1 Mill Lane", "city": "Leeds"}}
    ]


@pytest.mark.parametrize(
    "header, cell",
    [("ParentId", "2"), ("Parent Account.id", "2"), ("Parent Account", "Group"), ("Parent Company", "Group")],
)
def test_parent_account_headers(feed, header, cell):
    assert feed("customers", f"Id,Name,{header}\n1,Branch,{cell}\n2,Group,\n") == {"created": 2}
    nodes = feed.org.admin("{ customers { nodes { name parent { name } } } }")["customers"]["nodes"]
    assert {"name": "Branch", "parent": {"name": "Group"}} in nodes


def test_packaged_profiles_pass_the_validation_of_user_profiles():
    for record_type in load_graph().model.listable_types:
        synonyms = Synonyms(FeedFields(record_type), load_product_profiles(record_type.plural))
        assert "recordid" in synonyms.headers_by_field["externalId"]
