"""Name normalization in matching, and date order inference across columns."""

import pytest


@pytest.mark.parametrize("other_customer_count", [0, 320], ids=["in-memory", "indexed"])
def test_name_matching_ignores_punctuation_variants_but_not_accents(feed, other_customer_count):
    feed.org.import_records([{"id": f"customer:{n}", "name": f"Other {n}"} for n in range(other_customer_count + 1)])
    assert feed("customers", "Name\nMiller's Yard\nNord–Süd\n«Alder»\nMüller\nSøren\n") == {"created": 5}
    assert feed("customers", 'Name\nMiller’s Yard\nNORD-SÜD\n"""Alder"""\n') == {"updated": 3}
    assert feed("customers", "Name\nMuller\nSoren\n") == {"created": 2}
    assert feed("contacts", "Id,Name,Company\n1,Ann,Miller´s Yard\n") == {"created": 1}
    assert feed.org.admin("{ contacts { nodes { customer { name } } } }")["contacts"]["nodes"] == [
        {"customer": {"name": "Miller’s Yard"}}
    ]


def test_resaved_sheet_takes_date_order_from_another_column(feed):
    feed.org.import_records([{"id": "initiative:a", "name": "Pumps", "repId": "rep:admin"}])
    content = "salesgraphId,name,startDate,closeDate\ninitiative:a,Pumps v2,1/2/2026,3/18/2026\n"
    assert feed("initiatives", content) == {"updated": 1}
    (initiative,) = feed.query_records("initiatives")
    assert (initiative["startDate"], initiative["closeDate"]) == ("2026-01-02", "2026-03-18")


def test_date_attribute_shares_date_order_with_fields(feed):
    content = "Id,Name,Birthday,attributes.since\n1,Ann,1/2/1980,25/12/2020\n"
    assert feed("contacts", content) == {"created": 1}
    assert feed.query_records("contacts", "birthDate") == ["1980-02-01"]


def test_contradicting_date_columns_apply_only_to_their_own_cells(feed):
    content = (
        "Id,Name,Owner,Stage,startDate,dueDate,closeDate\n"
        "1,A,admin,Won,25/1/2026,1/25/2026,\n"
        "2,B,admin,Won,1/2/2026,1/2/2026,\n"
        "3,C,admin,Won,,,1/2/2026\n"
    )
    report = feed("initiatives", content)
    assert report["created"] == 2 and "other columns have both formats. Pass --date-order" in report[4]
    initiative = feed.query_records("initiatives")[1]
    assert (initiative["startDate"], initiative["dueDate"]) == ("2026-02-01", "2026-01-02")
