"""Custom self-references, references from built-in types to custom ones, and declaration errors."""

import json

import pytest

from salesgraph import Initiative, Node, extend, record, reference
from tests.process.test_custom_type_commands import Commands
from tests.support.graphs import RunningGraph

HEADER = """
import strawberry
from salesgraph import Customer, Initiative, Node, Rep, SalesGraph, extend, owner, record, reference, stored
"""
APP_SOURCE = """
@extend(Rep)
class RepAdditions:
    region: Region | None = reference("The rep's region.")

@extend(Initiative)
class InitiativeAdditions:
    region: Region | None = reference("The initiative's region.")

@record(description="A sales region.", public=True)
class Region(Node):
    parent: Region | None = reference("The enclosing region.", listed_as="subregions")

graph = SalesGraph(types=[RepAdditions, InitiativeAdditions, Region])
"""
RECORDS = [
    {"id": "initiative:1", "name": "Roof", "repId": "rep:ann", "regionId": "region:paris"},
    {"id": "rep:ann", "name": "Ann", "email": "ann@example.com", "role": "ADMIN", "regionId": "region:paris"},
    {"id": "region:paris", "name": "Paris", "parentId": "region:france"},
    {"id": "region:france", "name": "France"},
]


@pytest.fixture
def commands(tmp_path, redis_url):
    commands = Commands(tmp_path, redis_url)
    (tmp_path / "shop.py").write_text(HEADER + APP_SOURCE)
    return commands


def test_references_survive_import_feed_backup_and_export(commands):
    commands.import_records(RECORDS)
    (commands.directory / "regions.csv").write_text("Name,parentName\nFrance,Europe\nEurope,\n")
    commands("feed", "regions", "regions.csv")
    commands("backup", "--output", "org.backup")
    exported = commands("export").stdout.splitlines()[1:]
    lines = [json.loads(line) for line in exported]
    assert [line["name"] for line in lines] == ["Paris", "France", "Europe", "Ann", "Roof"]
    assert lines[1]["parentId"] == lines[2]["id"]
    commands.slug += "-copy"
    commands("restore", "org.backup")
    assert commands("export").stdout.splitlines()[1:] == exported
    assert "is clean" in commands("check").stdout


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        (
            "@extend(Customer)\nclass More:\n    parent: str | None = stored('A.')\ngraph = SalesGraph(types=[More])",
            "More.parent collides with the built-in field Customer.parent",
        ),
        (
            "@record(description='A.', public=True)\nclass Group(Node): ...\ngraph = SalesGraph(types=[Group])",
            "Group is defined multiple times",
        ),
        (
            "@extend(Customer)\nclass More:\n    site: Absent = reference('A.')\ngraph = SalesGraph(types=[More])",
            "Absent",
        ),
        ("@record(public=True)\nclass Risk(Node): ...", "'description' (shop.py, line 4)"),
    ],
)
def test_declaration_error_is_one_line(commands, source, expected_message):
    (commands.directory / "shop.py").write_text(HEADER + source)
    (line,) = commands.run("schema", status=1).stderr.splitlines()
    assert expected_message in line


@record(description="A product.", public=True)
class Product(Node):
    pass


@extend(Initiative)
class InitiativeProduct:
    product: Product | None = reference("The initiative's product.")


@pytest.mark.parametrize("types", [None, ["INITIATIVE", "PRODUCT"]])
def test_sync_in_progress_misses_nothing_when_a_reference_reorders_types(redis_url, types):
    query = """query($after: String, $first: Int, $types: [RecordType!]) {
      changes(after: $after, first: $first, types: $types) { cursor changes { recordId } }
    }"""
    with RunningGraph(redis_url, types=[Product]) as graph:
        graph.create("Product", id="product:1")
        for number in range(3):
            graph.create("Initiative", id=f"initiative:{number}")
        page = graph.get_data(query, first=2 if types else 4, types=types)["changes"]
        assert page["changes"][-1] == {"recordId": "initiative:1"}
    with RunningGraph(redis_url, types=[Product, InitiativeProduct]) as upgraded:
        page = upgraded.get_data(query, after=page["cursor"], types=types, token=graph.token)["changes"]
    record_ids = [change["recordId"] for change in page["changes"]]
    assert record_ids.index("product:1") < record_ids.index("initiative:2")
