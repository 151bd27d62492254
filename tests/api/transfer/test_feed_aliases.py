"""Feeds and upserts after a merge."""

import pytest

from salesgraph.ingest.matching.merged_records import MERGED_ROW_NOTE
from tests.support.aliases import A, B, merge_records, undo_merge
from tests.support.feed_runner import Feeder

SHORT_ID, LONG_ID = "001A0000006Vm9r", "001A0000006Vm9rIAC"


@pytest.fixture
def feed(org, tmp_path):
    """A feeder for an org in which the customer A is merged into B."""
    org.admin.create("Customer", id=A, name="Acme Inc", externalId=SHORT_ID)
    org.admin.create("Customer", id=B, name="Acme", externalId="xb")
    merge_records(org, A, B)
    yield Feeder(org, tmp_path)
    org.run_check()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (f"externalId,name\n{SHORT_ID},Acme Inc\nxc,Other\n", ()),
        (f"externalId,name\n{LONG_ID},Renamed\nxc,Other\n", ("--overwrite",)),
        (f"key,name\n{A},Renamed\ncustomer:c,Other\n", ("--map", "key=salesgraphId")),
        ("name,industry\nACME INC,Mining\nOther,Mining\n", ()),
    ],
)
def test_feed_skips_the_row_of_a_source(feed, content, options):
    assert feed("customers", content, *options) == {"created": 1, "unchanged": 1}
    assert f"line 2: {MERGED_ROW_NOTE}" in feed.stderr
    assert feed.query_records("customers", "name") == ["Acme", "Other"]


def test_feed_matches_a_source_again_after_the_undo(org, feed):
    undo_merge(org, A)
    assert feed("customers", "name,industry\nAcme Inc,Mining\n") == {"updated": 1}


@pytest.mark.parametrize(
    ("header", "value"), [("customerExternalId", LONG_ID), ("customerId", A), ("customerName", "acme inc")]
)
def test_feed_reference_follows_an_alias(feed, header, value):
    content = f"externalId,name,{header}\nc1,Ann,{value}\n"
    assert feed("contacts", content) == {"created": 1}
    assert feed.query_records("contacts", "customer") == [{"externalId": "xb"}]
    assert feed("contacts", content) == {"unchanged": 1}


def test_feed_without_ids_matches_a_source_contact_by_email_or_name(org, feed):
    target_id = org.admin.create("Contact", name="Ann Lee", email="ann@example.com")
    for fields in {"name": "A. Lee", "email": "lee@example.com"}, {"name": "Annie"}:
        merge_records(org, org.admin.create("Contact", **fields), target_id)
    # A person who has an email is matched only by email, so the last row is another person.
    content = "name,email\nRenamed,LEE@example.com\nAnnie,\nA. Lee,\n"
    assert feed("contacts", content) == {"created": 1, "unchanged": 2}
    assert f"lines 2, 3: {MERGED_ROW_NOTE}" in feed.stderr


def test_upsert_updates_the_target_but_does_not_delete_it(org, feed):
    def upsert(type_name, **data):
        mutation = (
            f"mutation($inputs: [{type_name}Upsert!]!) "
            f"{{ result: upsert{type_name}s(inputs: $inputs) {{ created updated unchanged deleted }} }}"
        )
        counts = org.admin(mutation, inputs=[data])["result"]
        return [outcome for outcome, count in counts.items() if count]

    assert upsert("Customer", externalId=LONG_ID, industry="Mining") == ["updated"]
    assert upsert("Customer", externalId=SHORT_ID, deleted=True) == ["unchanged"]
    assert [(node["externalId"], node["industry"]) for node in feed.query_records("customers")] == [("xb", "Mining")]
    assert upsert("Contact", externalId="c1", name="Ann", customerExternalId=SHORT_ID) == ["created"]
    assert feed.query_records("contacts", "customer") == [{"externalId": "xb"}]
