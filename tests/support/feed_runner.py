"""Load files with `salesgraph feed`, and read the resulting records through the API."""

import json

from tests.support.crm_exports import encode_csv

ADDRESS_SELECTION = "address { street city region postalCode country geo { lat lng } } attributes"
SELECTIONS = {
    "customers": (
        f"externalId name industry website phone tags revenue {{ amount currency }} owner {{ id }} {ADDRESS_SELECTION}"
    ),
    "contacts": f"externalId name title email phone birthDate customer {{ externalId }} {ADDRESS_SELECTION}",
    "reps": "externalId name email role active manager { name }",
    "initiatives": (
        "externalId name stage startDate dueDate closeDate probability tags attributes "
        "value { amount currency } rep { name } customer { name } step { name }"
    ),
    "projects": "name status budget { amount currency } site { city postalCode } initiative { name }",
    "resources": "name kind quantity",
    "activities": "name kind occurredAt",
}


def drop_nulls(record):
    if not isinstance(record, dict):
        return record
    return {name: drop_nulls(value) for name, value in record.items() if value not in (None, [])}


class Feeder:
    def __init__(self, org, directory):
        self.org, self.path = org, directory / "export.csv"

    def run(self, plural, content, *options, **settings):
        self.path.write_bytes(content.encode() if isinstance(content, str) else content)
        return self.org.run_cli_in_process("feed", plural, self.path, *options, check=False, **settings)

    def __call__(self, plural, content, *options, **settings):
        """Feed `content`, and return the nonzero counts and the reason for each rejected line.

        A dry run comes first. It must write nothing and print the same report.
        """
        cursor = self.org.admin("{ changeCursor }")["changeCursor"]
        dry_result = self.run(plural, content, "--json", "--dry-run", *options, **settings)
        assert self.get_changes_after(cursor) == []
        result = self.run(plural, content, "--json", *options, **settings)
        assert (dry_result.stdout, dry_result.exit_code) == (result.stdout, result.exit_code)
        report, self.stderr = json.loads(result.stdout), result.stderr
        rejected = {row["line"]: row["reason"] for row in report.pop("rejected")}
        assert result.exit_code == bool(rejected or report["conflicts"])
        return {outcome: count for outcome, count in report.items() if count} | rejected

    def get_changes_after(self, cursor):
        query = "query($after: String) { changes(after: $after) { changes { recordId } } }"
        return self.org.admin(query, after=cursor)["changes"]["changes"]

    def query_records(self, plural, field=None):
        nodes = self.org.admin(f"{{ {plural} {{ nodes {{ {SELECTIONS[plural]} }} }} }}")[plural]["nodes"]
        return [drop_nulls(node[field] if field else node) for node in nodes]


def build_column_csv(header, *cells):
    return encode_csv([["Id", "Name", header], *([f"r{index}", "A", cell] for index, cell in enumerate(cells))])
