"""Feeds map and parse the columns of field definitions."""

import json

import pytest

from tests.support.crm_exports import encode_csv
from tests.support.exporter import Exporter, read_rows
from tests.support.feed_runner import Feeder, build_column_csv
from tests.support.harness import Org

OPTIONS = [
    {"value": "pv", "label": "Solar panels"},
    {"value": "oil", "label": "Oil, gas"},
    {"value": "1", "label": "None"},
    {"value": "old", "label": "Solar panels (old)", "isRetired": True},
]


def define_field(org, key, field_type, label=None):
    options = {"options": OPTIONS} if "CHOICE" in field_type else {}
    org.admin.create("FieldDefinition", recordType="CUSTOMER", key=key, name=label or key, type=field_type, **options)


def query_attributes(org):
    return [node["attributes"] for node in org.admin("{ customers { nodes { attributes } } }")["customers"]["nodes"]]


@pytest.mark.parametrize("header", ["mainProduct", "Best seller", "BEST_SELLER", "attributes.mainProduct"])
def test_header_is_key_or_label(org, feed, header):
    define_field(org, "mainProduct", "CHOICE", "Best seller")
    assert feed("customers", build_column_csv(header, "Solar panels")) == {"created": 1}
    assert query_attributes(org) == [{"mainProduct": "pv"}]
    assert f"{header} -> attributes.mainProduct" in feed.stderr


@pytest.mark.parametrize(
    ("field_type", "values_by_cell"),
    [
        ("TEXT", {"12": "12", "007": "007"}),
        ("NUMBER", {"1,234.5": 1234.5, "007": 7}),
        ("BOOLEAN", {"yes": True, "0": False}),
        ("DATE", {"25/12/1980": "1980-12-25", "1 Feb 1980": "1980-02-01"}),
        ("CHOICE", {"pv": "pv", "SOLAR PANELS": "pv", "Oil, gas": "oil", "1": "1", "None": "1"}),
        (
            "MULTI_CHOICE",
            {
                "oil; Solar panels, pv": ["oil", "pv"],
                "Oil, gas": ["oil"],
                "pv ::: 1": ["pv", "1"],
                '["Oil, gas","pv"]': ["oil", "pv"],
            },
        ),
    ],
)
def test_cells_are_parsed_by_the_defined_type(org, feed, field_type, values_by_cell):
    define_field(org, "extra", field_type)
    content = build_column_csv("Extra", *values_by_cell)
    assert feed("customers", content) == {"created": len(values_by_cell)}
    assert query_attributes(org) == [{"extra": value} for value in values_by_cell.values()]
    assert f"attributes.extra is {field_type}, by its field definition" in feed.stderr
    assert feed("customers", content) == {"unchanged": len(values_by_cell)}


@pytest.mark.parametrize("field_type", ["CHOICE", "MULTI_CHOICE"])
def test_unknown_and_retired_options_reject_rows_and_placeholders_warn(org, feed, field_type):
    define_field(org, "extra", field_type)
    report = feed("customers", build_column_csv("extra", "Wind", "Solar panels (old)", "n/a", ""))
    assert report.keys() == {"created", 2, 3}
    assert "Wind" in report[2]
    assert "old" in report[3]
    assert "stands for no value" in feed.stderr
    assert query_attributes(org) == [None, None]


def test_json_lines_accept_lists_of_labels(org, feed):
    define_field(org, "products", "MULTI_CHOICE")
    feed.path = feed.path.with_suffix(".jsonl")
    assert feed("customers", json.dumps({"name": "A", "products": ["Oil, gas", "pv"]}) + "\n") == {"created": 1}
    assert query_attributes(org) == [{"products": ["oil", "pv"]}]


def test_built_in_header_wins_unless_mapped(org, feed):
    define_field(org, "sector", "CHOICE", "Industry")
    content = build_column_csv("Industry", "Sun")
    assert feed("customers", content) == {"created": 1}
    assert (
        "is a built-in header, so it is mapped to industry and not to the defined field attributes.sector"
        in feed.stderr
    )
    assert (feed.query_records("customers", "industry"), query_attributes(org)) == (["Sun"], [None])
    options = "--map", "Industry=attributes.sector", "--value", "attributes.sector:Sun=pv"
    assert feed("customers", content, *options) == {"updated": 1}
    assert query_attributes(org) == [{"sector": "pv"}]
    assert "built-in header" not in feed.stderr


def test_options_apply_to_automatically_mapped_columns(org, feed):
    define_field(org, "extra", "CHOICE")
    content = build_column_csv("Extra", "Sun")
    assert feed("customers", content, "--map", "Extra=") == {"created": 1}
    assert query_attributes(org) == [None]
    assert feed("customers", content, "--value", "extra:Sun=pv") == {"updated": 1}
    assert query_attributes(org) == [{"extra": "pv"}]


def test_header_that_matches_two_definitions_is_not_mapped(org, feed):
    define_field(org, "first", "TEXT", "Depot code")
    define_field(org, "second", "TEXT", "Depot-code")
    assert feed("customers", build_column_csv("DEPOT CODE", "x")) == {"created": 1}
    assert query_attributes(org) == [None]
    assert "Not stored" in feed.stderr


@pytest.mark.parametrize("file_format", ["csv", "xlsx"])
def test_exported_sheet_round_trips(org, feed, tmp_path, file_format):
    valid_rows = [
        {"note": "[1]", "size": 1.5, "flag": False, "day": "2026-03-01", "kind": "1", "kinds": ["oil", "1"]},
        {"note": "007", "kinds": []},
    ]
    invalid_row = {"note": 3, "size": "large", "flag": "yes", "day": "soon", "kind": "Solar panels", "kinds": "old"}
    ids = [org.admin.create("Customer", attributes=attributes) for attributes in [*valid_rows, invalid_row]]
    other_org = Org(org.server)
    field_types = dict(zip(valid_rows[0], ["TEXT", "NUMBER", "BOOLEAN", "DATE", "CHOICE", "MULTI_CHOICE"]))
    # The sheet's own `version` column is not this field.
    for key, field_type in (field_types | {"release": "NUMBER"}).items():
        for current_org in (org, other_org):
            define_field(current_org, key, field_type, "Version" if key == "release" else key)
    exporter = Exporter(org, tmp_path)
    feed.path = exporter.export_file("customers", file_format)
    assert feed("customers", feed.path.read_bytes()) == {"unchanged": 3}
    assert query_attributes(org) == [*valid_rows, invalid_row]

    org.admin.delete(ids[2])
    other_feed = Feeder(other_org, tmp_path)
    other_feed.path = exporter.export_file("customers", file_format)
    assert other_feed("customers", other_feed.path.read_bytes()) == {"created": 2}
    assert query_attributes(other_org) == valid_rows


def test_edited_sheet_cell_accepts_labels(org, feed, tmp_path):
    define_field(org, "kinds", "MULTI_CHOICE")
    org.admin.create("Customer", attributes={"kinds": ["oil"]})
    headers, row = read_rows(Exporter(org, tmp_path).export_file("customers", "csv"))
    row[headers.index("attributes.kinds")] = "Solar panels; oil"
    assert feed("customers", encode_csv([headers, row])) == {"updated": 1}
    assert query_attributes(org) == [{"kinds": ["pv", "oil"]}]
