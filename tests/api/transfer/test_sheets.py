"""`salesgraph export --type`."""

import csv
import io
import json
import re
import zipfile
from datetime import date, datetime

import pytest

from salesgraph.errors import ApiError, BadInputError
from salesgraph.spreadsheets import workbook
from tests.support.exporter import Exporter, read_rows
from tests.support.harness import Org, RedisServer, run_cli
from tests.support.in_process_server import InProcessServer
from tests.support.proxy import Proxy

TIMESTAMPS = {"createdAt": "2026-03-01T09:30:00.250Z", "updatedAt": "2026-03-02T10:00:00.000Z"}
DEAL = {
    "id": "initiative:1",
    "name": "Søl 太陽",
    "externalId": "007",
    "dueDate": "2026-05-01",
    "tags": ["solar", "big deal"],
    "value": {"amount": "-1200.50", "currency": "EUR"},
    "repId": "rep:admin",
    "probability": 40,
    "attributes": {"roof": {"color": "red", "m.2": 1.5}, "ok": True, "parts": [1, "a"], "none": {}},
    "version": 2,
    **TIMESTAMPS,
}
FORMULAS = ["=1+1", "+1", "-1", "@A1", " =1", "{=1+1}", "<r><t>x</t></r>", "http://example.com", "_x0041_"]


@pytest.fixture
def exporter(org, tmp_path):
    return Exporter(org, tmp_path)


def test_csv_has_input_path_headers_and_utf_8_bom(org):
    org.import_records([DEAL])
    assert org.run_cli("export", "--type", "initiatives").stdout.splitlines() == [
        '\ufeff"salesgraphId","name","externalId","description","stage","startDate","dueDate","closeDate","tags",'
        '"value.amount","value.currency","repId","repName","customerId","customerName","stepId","stepName",'
        '"probability","attributes.none","attributes.ok","attributes.parts","attributes.roof.color",'
        '"attributes.roof.m\\.2","createdAt","updatedAt","version"',
        '"initiative:1","Søl 太陽","007","","PROSPECT","","2026-05-01","","solar; big deal",'
        '"-1200.50","EUR","rep:admin","Admin","","","","","40","{}","true","[1,""a""]","red","1.5",'
        '"2026-03-01T09:30:00.250Z","2026-03-02T10:00:00.000Z","2"',
    ]


def test_workbook_has_typed_numbers_and_dates(org, exporter):
    org.import_records([DEAL])
    (row,) = exporter("initiatives", "xlsx")
    assert (row["value.amount"], row["probability"], row["externalId"]) == (-1200.5, 40, "007")
    assert (row["dueDate"], row["createdAt"]) == (date(2026, 5, 1), datetime(2026, 3, 1, 9, 30, 0, 250_000))
    assert row["attributes.ok"] is True


def test_values_that_excel_would_alter_are_written_as_text(org, exporter):
    amounts = ["123456789012345", "1234567890123456", "0.1234567890123456", "9" * 40, "0." + "0" * 39 + "1"]
    org.import_records(
        {"id": f"customer:{n}", "name": "A", "revenue": {"amount": amount}} for n, amount in enumerate(amounts)
    )
    org.admin.create("Contact", birthDate="1899-12-31", attributes={"n": 2**60, "x": 0.1 + 0.2})
    assert [row["revenue.amount"] for row in exporter("customers", "xlsx")] == [123456789012345, *amounts[1:]]
    (row,) = exporter("contacts", "xlsx")
    assert (row["birthDate"], row["attributes.n"], row["attributes.x"]) == ("1899-12-31", str(2**60), str(0.1 + 0.2))


def test_formula_like_text_is_exported_as_text(org, exporter):
    for text in FORMULAS:
        customer = org.admin.create("Customer", name=text)
        org.admin.create("Contact", name=text, customerId=customer, attributes={"a": text, text: 1})
    headers = ("name", "customerName", "attributes.a")
    for row, text in zip(exporter("contacts", "xlsx"), FORMULAS, strict=True):
        assert [row[header] for header in headers] == [text] * 3
    with zipfile.ZipFile(exporter.directory / "contacts.xlsx") as book:
        assert not re.search(b"<f[ >]|<hyperlink", book.read("xl/worksheets/sheet1.xml"))
    rows = read_rows(exporter.export_file("contacts", "csv"))
    assert not [cell for row in rows for cell in row if cell.strip().startswith(tuple("=+-@"))]
    assert [row[1] for row in rows[1:6]] == [*("'" + text for text in FORMULAS[:4]), "' '=1"]


def test_type_without_records_exports_only_headers(exporter):
    for format in ("csv", "xlsx"):
        assert read_rows(exporter.export_file("teams", format)) == [
            ["salesgraphId", "name", "externalId", "projectId", "projectName", "createdAt", "updatedAt", "version"]
        ]


def test_filters_and_order_agree_with_the_api(org, exporter):
    lines = [{"id": "customer:1", "name": "Acme", "industry": "Energy"}, {"id": "customer:2", "name": "Bolt"}]
    for n, manager in enumerate([None, "rep:0", "rep:1", None]):
        lines.append(
            {"id": f"rep:{n}", "name": f"R{n}", "email": f"r{n}@x.example", "role": "MANAGER", "managerId": manager}
        )
    for n in reversed(range(12)):
        deal = {"repId": f"rep:{n % 4}", "customerId": [None, "customer:1", "customer:2"][n % 3]}
        lines += [
            {"id": f"initiative:{n}", "name": f"I{n}", "value": {"amount": f"{n}.10"}, "attributes": {"n": n}, **deal},
            {"id": f"project:{n}", "name": f"P{n}", "initiativeId": f"initiative:{n}"},
            {"id": f"milestone:{n}", "name": "M", "projectId": f"project:{n // 2}", "assigneeId": f"rep:{n // 4}"},
        ]
    org.import_records(lines)
    has_i6 = {"some": {"name": {"eq": "I6"}}}
    for type_name, conditions in [
        ("Initiative", {"value": {"amount": {"gt": 3.10}}}),
        ("Initiative", {"or": [{"attributes": {"path": "n", "lt": 2}}, {"customer": {"isNull": True}}]}),
        ("Initiative", {"projects": {"every": {"milestones": {"none": {}}}}}),
        ("Initiative", {"collaborators": {"some": {"name": {"eq": "R1"}}}}),
        ("Milestone", {"project": {"initiative": {"customer": {"industry": {"eq": "Energy"}}}}}),
        ("Project", {"initiative": {"rep": {"reports": {"some": {}}}}}),
        ("Rep", {"teamInitiatives": has_i6}),
        ("Rep", {"not": {"initiatives": has_i6}}),
        ("Rep", {"sharedInitiatives": {"some": {"name": {"eq": "I2"}}}}),
    ]:
        plural = type_name.lower() + "s"
        nodes = "{ nodes { id } }"
        query = f"query($filter: {type_name}Filter) {{ all: {plural} {nodes} some: {plural}(filter: $filter) {nodes} }}"
        ids_by_alias = {
            name: [node["id"] for node in page["nodes"]] for name, page in org.admin(query, filter=conditions).items()
        }
        assert 0 < len(ids_by_alias["some"]) < len(ids_by_alias["all"])
        assert [row["salesgraphId"] for row in exporter(plural)] == ids_by_alias["all"]
        assert [
            row["salesgraphId"] for row in exporter(plural, "csv", "--filter", json.dumps(conditions))
        ] == ids_by_alias["some"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--filter", "{stage: WON}"], "filter: Expected JSON such as"),
        (["--filter", "[]"], "filter: Expected an object of type 'InitiativeFilter'."),
        (["--filter", '{"stag": {}}'], "filter.stag: 'InitiativeFilter' has no such field."),
        (["--filter", '{"stage": {"eq": "WIN"}}'], "filter.stage.eq: Value 'WIN' does not exist"),
        (["--filter", '{"dueDate": {"lt": "May"}}'], "filter.dueDate.lt: Expected a date such as"),
        (["--filter", '{"name": null}'], "filter.name: A condition cannot be null."),
        (["--filter", '{"not":' * 2000 + "{}" + "}" * 2000], "SALESGRAPH_MAX_DEPTH"),
    ],
    ids=range(7),
)
def test_invalid_filter_is_reported_and_output_file_is_unchanged(exporter, options, message):
    path = exporter.directory / "deals.csv"
    path.write_text("kept")
    with pytest.raises(ApiError) as raised:
        exporter.run("export", "--type", "initiatives", "--output", path, *options)
    assert message in str(raised.value)
    assert [file.read_text() for file in exporter.directory.iterdir()] == ["kept"]


@pytest.mark.parametrize("options", [["--format", "csv"], ["--filter", "{}"], ["--output", "all.xlsx"]])
def test_sheet_options_require_type_option(exporter, options, monkeypatch):
    monkeypatch.chdir(exporter.directory)
    result = exporter.run("export", *options)
    assert result.exit_code == 2 and "--type initiatives" in result.output


def test_unknown_type_is_a_usage_error(exporter):
    result = exporter.run("export", "--type", "deal")
    assert result.exit_code == 2 and "'deal' is not one of reps, customers," in result.output


def test_data_exceeding_excel_limits_is_rejected(org, exporter, monkeypatch):
    org.admin.create("Customer", id="customer:long", website="😀" * 8000 + "x" * 16_768)
    org.admin.create("Contact", attributes={"a": 1})
    assert len(exporter("customers")[0]["website"]) == 24_768
    with pytest.raises(BadInputError, match="'website' of 'customer:long' is longer than the 32,767"):
        exporter.export_file("customers", "xlsx")
    for limit, message in [("MAX_COLUMNS", "columns"), ("MAX_ROWS", "1 rows")]:
        monkeypatch.setattr(workbook, limit, 0)
        with pytest.raises(BadInputError, match=f"{message}, and Excel allows"):
            exporter.export_file("contacts", "xlsx")
    assert [file.name for file in exporter.directory.iterdir()] == ["customers.csv"]


def test_output_preserves_symlink_and_mode_and_infers_format_from_name(org, exporter):
    private, link = exporter.directory / "private", exporter.directory / "reps.xlsx"
    private.touch(0o600)
    link.symlink_to(private)
    exporter.run("export", "--type", "reps", "--output", link)
    assert link.is_symlink() and zipfile.is_zipfile(private) and private.stat().st_mode & 0o777 == 0o600
    exporter.run("export", "--output", private)
    assert private.read_text() == org.run_cli("export", "--output", "/dev/stdout").stdout != ""
    with pytest.raises(BadInputError, match="Cannot create a file in"):
        exporter.run("export", "--output", exporter.directory / "missing" / "all.jsonl")


def test_sheet_and_filter_use_one_snapshot(tmp_path):
    options = ["export", "--type", "initiatives", "--filter", '{"customer": {"name": {"eq": "After"}}}']
    with (
        RedisServer(tmp_path) as redis,
        Proxy(redis.port) as proxy,
        InProcessServer(tmp_path, redis_url=redis.url) as server,
    ):
        org = Org(server)
        late = org.add_rep("late")
        customer = org.admin.create("Customer", name="Before")
        deleted = org.admin.create("Initiative", customerId=customer)
        moved = org.admin.create("Initiative", repId=late.id, customerId=customer)

        with proxy.hold_request("in:rep:late:initiative") as trap:
            export_future = trap.trigger(
                lambda: run_cli(*options, "--org", org.slug, redis_url=proxy.url, redis_timeout=60)
            )
            org.admin.update(moved, repId="rep:admin", attributes={"a": {"b": 1}})
            org.admin.update(customer, name="After")
            org.admin.create("Project", initiativeId=moved, budget={"amount": "1"})
            org.admin.delete(deleted)

        (row,) = csv.DictReader(io.StringIO(export_future.result().stdout))
        assert (row["repName"], row["customerName"], row["attributes.a.b"]) == ("Admin", "After", "1")
