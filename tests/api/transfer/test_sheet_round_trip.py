"""Feeding an exported sheet back changes nothing, for any field values."""

import csv
import json
import random
from datetime import date
from decimal import Decimal

import pytest

from salesgraph import Settings
from salesgraph.storage.model.traits import FieldOptions, Instant, Tags
from tests.support.crm_exports import encode_csv, encode_xlsx
from tests.support.custom_types import graph
from tests.support.exporter import Exporter, read_rows
from tests.support.harness import Org, connect_redis

RECORDS_PER_TYPE = 40
# fmt: off
TEXTS = [
    "Ann", "Søl 太陽 😀", "=1+1", "+44 20", "-", "@A1", "'=1", "''+1", "'", '="007"', " lead", "trail ", "\tx", "NULL",
    "null", "\\N", "n/a", "a ::: b", ":::", "a\nb", "a\r\nb", "a\rb", "x\n", "a\u200bb", "\ufeffx", "e\u0301", "a\xa0b",
    "\u2028x", "a\x00b", "\x1ax", "007", "1.0", "1.2E+15", "3.00", "true", "2026-03-01", "#N/A", "a,b", "a;b", 'a "b"',
    "[1]", '["a"]', "{}", "Total", "Dr", "Ann <a@b.c>", "_x000D_", "Ã©", "rep:1", "001x0000002xLCV", "salesgraphId",
]
DECIMALS = ["0", "3", "3.0", "3.00", "-1.234", "1234.5", "0.1", "1" + "0" * 20, "9" * 40, "0." + "7" * 40, "-0.00"]
FLOATS = [0.0, 1.0, 1.234, -48.137, 0.1 + 0.2, 1e-20]
DATES = ["2026-03-01", "2026-01-02", "1900-01-01", "1900-03-01", "0001-01-01", "9999-12-31"]
TIMESTAMPS = [
    "2026-03-01T00:00:00Z", "2026-10-25T01:30:00.001+01:00", "2026-03-01T23:59:59.999Z",
    "2026-03-01T09:30:00.123456Z", "1850-01-01T00:00:00Z", "9000-01-01T12:00:00.007Z",
]
KEYS = ["a", "A", "b", "a.b", "a\\", " a ", "", "=x", "x:number", "name", "é\n"]
# fmt: on


class RecordGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choose = self.random.choice

    def generate_lines(self):
        for record_type in graph.model.listable_types:
            for number in range(RECORDS_PER_TYPE):
                line = self.generate_fields(record_type, number) | {"id": f"{record_type.key}:{number}"}
                if record_type.key == "rep":
                    line |= {"role": "MANAGER", "managerId": f"rep:{number // 2}" if number else None}
                if record_type.key == "customer":
                    line["parentId"] = f"customer:{number // 2}" if number else None
                if line.get("stepId"):
                    line["stage"] = "PROPOSAL"
                if record_type.key == "pipelineStep":
                    line["stage"] = "PROPOSAL"
                if record_type.key == "salesQuota":
                    line |= {"startDate": f"{2000 + number}-01-02", "endDate": f"{2000 + number}-03-01"}
                if record_type.key == "fieldDefinition":
                    options = [{"value": text, "isRetired": True} for text in self.random.sample(TEXTS, number % 3)]
                    line |= {"recordType": "INITIATIVE", "key": f"defined {number}", "options": options}
                    line |= {"type": "CHOICE" if options else "TEXT", "isRequired": False, "requiredFromStage": None}
                yield line

    def generate_fields(self, hash_type, number):
        fields = [
            field for field in hash_type.input_fields.values() if not field.nullable or self.random.random() < 0.7
        ]
        return {field.name: self.generate_value(field, number) for field in fields}

    def generate_value(self, field, number):
        choose = self.choose
        if field.hash_type:
            return self.generate_fields(field.hash_type, number)
        if field.nested:
            return self.generate_object(2)
        if field.refers:
            return f"{graph.model.types_by_name[field.refers.target].key}:{self.random.randrange(RECORDS_PER_TYPE)}"
        if field.name == "currency":
            return choose(["USD", "EUR", "JPY"])
        if field.name == "code":
            return "x" * (number + 1)
        if field.unique and field.name == "email":
            return f"{choose(['a', 'A', '=', 'mailto:', 'ß'])}{number}@example.com"
        if field.unique:
            return TEXTS[(number + len(field.name)) % len(TEXTS)]
        if field.type is str:
            return choose(TEXTS if field.matches else [*TEXTS, "", " "])
        if field.type is FieldOptions:
            return []
        if field.type is Tags:
            return self.random.sample([*TEXTS, "", " "], self.random.randrange(3))
        choices = {Decimal: DECIMALS, float: FLOATS, date: DATES, Instant: TIMESTAMPS, int: [0, 7], bool: [True, False]}
        return choose(choices.get(field.type) or list(field.type))

    def generate_object(self, depth):
        return {key: self.generate_json(depth) for key in self.random.sample(KEYS, self.random.randrange(4))}

    def generate_json(self, depth):
        choices = [
            self.choose(TEXTS),
            self.choose(FLOATS),
            self.choose([None, True, False, "", 3, 2**62, 1e300, DATES[0]]),
        ]
        if depth:
            choices += [
                self.generate_object(depth - 1),
                [self.generate_json(depth - 1) for _ in range(self.random.randrange(3))],
            ]
        return self.choose(choices)


@pytest.fixture(scope="module")
def exporter(serve, tmp_path_factory):
    org, directory = Org(serve(cache_mb=256)), tmp_path_factory.mktemp("sheets")
    org.admin('mutation { updateOrg(input: {timeZone: "Europe/London"}) { __typename } }')
    exporter = Exporter(org, directory, app="tests.support.custom_types:graph")
    (directory / "lines").write_text(
        "".join(json.dumps(line) + "\n" for line in RecordGenerator(seed=1).generate_lines())
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph, "settings", Settings(redis_url=org.redis_url))
        result = exporter.run("import", directory / "lines")
        assert result.exit_code == 0, result.output
        # A feed first builds the indexes that the org lacks, in commits that change no record.
        exporter.run("feed", "reps", exporter.export_file("reps", "csv"), "--dry-run")
        yield exporter


@pytest.mark.parametrize("format", ["csv", "xlsx"])
@pytest.mark.parametrize("plural", [record_type.plural for record_type in graph.model.listable_types])
def test_feeding_an_exported_sheet_makes_no_commit(exporter, plural, format):
    path = exporter.export_file(plural, format)
    count = len(read_rows(path)) - 1
    with connect_redis(exporter.org.redis_url) as redis:
        head = redis.get(exporter.org.build_key("head"))
        result = exporter.run("feed", plural, path, "--json")
        report = {name: value for name, value in json.loads(result.stdout).items() if value}
        assert report == {"unchanged": count} and count >= RECORDS_PER_TYPE
        assert redis.get(exporter.org.build_key("head")) == head
    assert "Warning" not in result.stderr and "Not stored" not in result.stderr


@pytest.mark.parametrize(("format", "save"), [("csv", encode_csv), ("xlsx", encode_xlsx)])
def test_only_edited_cells_are_applied(org, tmp_path, format, save):
    attributes = {"code": "3", "none": "", "parts": [1], "on": True}
    unedited_fields = {"name": " Acme\r\n", "website": "", "revenue": {"amount": "3.00"}, "attributes": attributes}
    for _ in range(5):
        org.admin.create("Customer", phone="1", ownerId="rep:admin", **unedited_fields)
    query = "{ customers { nodes { name website phone revenue { amount currency } owner { id } attributes } } }"
    expected = org.admin(query)["customers"]["nodes"]
    exporter = Exporter(org, tmp_path)
    path = exporter.export_file("customers", format)
    headers, *rows = read_rows(path)
    edits = [
        ({"phone": ""}, {"phone": None}),
        ({"revenue.amount": "4.5"}, {"revenue": {"amount": "4.5", "currency": "USD"}}),
        ({"ownerId": "", "ownerName": ""}, {"owner": None}),
        ({"attributes.parts": "[1, 2]"}, {"attributes": attributes | {"parts": [1, 2]}}),
        ({"attributes.on": False}, {"attributes": attributes | {"on": False}}),
    ]
    for row, record, (cells, change) in zip(rows, expected, edits, strict=True):
        record |= change
        for header, cell in cells.items():
            row[headers.index(header)] = cell
    path.write_bytes(save([headers, *rows]))
    assert json.loads(exporter.run("feed", "customers", path, "--json").stdout)["updated"] == 5
    assert org.admin(query)["customers"]["nodes"] == expected


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " "])
def test_no_separator_exposes_a_formula_and_the_export_round_trips(org, tmp_path, separator):
    formulas = ["=1+2", "+A1", "-A1", "@SUM(A1)", " =1", '"=1"', "'=1", "\n=1", "\r=1"]
    for formula in formulas:
        text = f"x{separator}{formula}{separator}y"
        tags = [f"x{separator}-A1{separator}y"]
        org.admin.create("Customer", name=text, tags=tags, attributes={text: text, "list": [text]})
    exporter = Exporter(org, tmp_path)
    path = exporter.export_file("customers", "csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
    assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))] == []
    report = json.loads(exporter.run("feed", "customers", path, "--json").stdout)
    assert {name: count for name, count in report.items() if count} == {"unchanged": len(formulas)}
