"""Random feeds, sheets and API edits, compared with a model of the merge table in docs/feeds.md."""

import json
import random
from collections import Counter
from copy import deepcopy

import pytest

from tests.support.crm_exports import encode_csv
from tests.support.exporter import Exporter
from tests.support.feed_runner import Feeder
from tests.support.history import RESTORE_MUTATION

# The cells of each column. An empty cell is null.
CELLS = {
    "description": ["", "a", "b"],
    "stage": ["PROSPECT", "QUALIFIED", "PROPOSAL"],
    "tags": ["", "x", "x; y"],
    "value.amount": ["", "10", "20.5"],
    "attributes.roof.color": ["", "red", "blue"],
    "repId": ["rep:admin", "rep:ann", "rep:bob"],
}
DEFAULTS = dict.fromkeys(CELLS, "") | {"stage": "PROSPECT"}
RECORD_COUNT = 9
QUERY = """{ initiatives { nodes {
  id externalId description stage tags value { amount } attributes rep { id }
} } }"""


def build_input(cells):
    converters = {
        "tags": lambda cell: {"tags": cell.split("; ") if cell else []},
        "value.amount": lambda cell: {"value": {"amount": cell} if cell else None},
        "attributes.roof.color": lambda cell: {"attributes": {"roof": {"color": cell} if cell else None}},
    }
    data = {}
    for name, cell in cells.items():
        data |= converters[name](cell) if name in converters else {name: cell or None}
    return data


def format_node(node):
    return {
        "description": node["description"] or "",
        "stage": node["stage"],
        "tags": "; ".join(node["tags"]),
        "value.amount": (node["value"] or {}).get("amount", ""),
        "attributes.roof.color": ((node["attributes"] or {}).get("roof") or {}).get("color", ""),
        "repId": node["rep"]["id"],
    }


class ModelRecord:
    def __init__(self, cells, is_person):
        self.cells = dict(cells)
        self.feed_base = {}
        self.person_fields = set(cells) if is_person else set()
        self.is_deleted = False

    def write_cells(self, cells, is_person):
        changed_names = {name for name in cells if cells[name] != self.cells[name]}
        self.person_fields = self.person_fields | changed_names if is_person else self.person_fields - changed_names
        self.cells |= cells

    def merge_row(self, row, base, coverage):
        """Return the cells to store and the conflicting fields, by the rows of the table."""
        changes, conflicts = {}, set()
        for name, cell in row.items():
            stored = self.cells[name]
            if name not in base:
                is_conflict = name in self.person_fields and stored not in (DEFAULTS[name], cell)
                coverage["no base", is_conflict] += stored != cell
            elif cell == base[name]:
                coverage["equals base"] += stored != cell
                continue
            else:
                is_conflict = stored not in (base[name], cell)
                coverage["differs from base", is_conflict] += 1
            changes[name] = cell
            if is_conflict:
                conflicts.add(name)
        return changes, conflicts


class Scenario:
    def __init__(self, org, redis, directory, seed):
        self.org, self.redis, self.random = org, redis, random.Random(seed)
        self.feeder, self.exporter = Feeder(org, directory), Exporter(org, directory)
        self.records, self.record_ids, self.sheets, self.coverage = {}, {}, [], Counter()
        org.add_rep("ann"), org.add_rep("bob")
        self.source = {f"d{index}": self.generate_cells(CELLS) for index in range(RECORD_COUNT)}
        lines = []
        # The first feed creates the other records.
        for index, external_id in enumerate(list(self.source)[:6]):
            cells = self.generate_cells(CELLS)
            data = {"id": f"initiative:{external_id}", "externalId": external_id, "name": "Deal"} | build_input(cells)
            self.records[external_id] = ModelRecord(cells, is_person=index < 3)
            if index < 3:
                org.admin.create("Initiative", **data)
            else:
                lines.append(data)
        org.import_records(lines)

    def generate_cells(self, names):
        return {name: self.random.choice(CELLS[name]) for name in names}

    def generate_edit(self):
        return self.generate_cells(self.random.sample(list(CELLS), self.random.choice([0, 1, 1, 2])))

    def choose_records(self, is_deleted, count):
        external_ids = [key for key, record in self.records.items() if record.is_deleted == is_deleted]
        return self.random.sample(external_ids, min(count, len(external_ids)))

    def edit_records(self):
        for external_id in self.choose_records(False, 3):
            cells = self.generate_edit()
            self.org.admin.update(self.record_ids[external_id], **build_input(cells))
            self.records[external_id].write_cells(cells, is_person=True)

    def delete_record(self):
        for external_id in self.choose_records(False, 1):
            self.org.admin.delete(self.record_ids[external_id])
            self.records[external_id].is_deleted = True

    def restore_record(self):
        for external_id in self.choose_records(True, 1):
            self.org.admin(RESTORE_MUTATION, id=self.record_ids[external_id])
            self.records[external_id].is_deleted = False

    def feed_file(self):
        overwrite = self.random.random() < 0.15
        names = [name for name in CELLS if name in ("repId", "stage") or self.random.random() < 0.7]
        rows, expected = [["externalId", "name", *names]], set()
        for line, (external_id, cells) in enumerate(self.source.items(), 2):
            cells |= self.generate_edit()
            row = {name: cells[name] for name in names}
            rows.append([external_id, "Deal", *row.values()])
            record = self.records.get(external_id)
            if record is None or (record.is_deleted and overwrite):
                record = self.records[external_id] = ModelRecord(DEFAULTS | row, is_person=False)
                # The row that creates a record gives the fields without a column their defaults.
                record.feed_base = DEFAULTS | row
                continue
            conflicts = self.apply_row(record, row, record.feed_base, overwrite, is_person=False)
            expected |= {(line, name) for name in conflicts}
            if not conflicts:
                record.feed_base |= row
        self.run_feed(rows, overwrite, expected)

    def export_sheet(self):
        rows = self.exporter("initiatives")
        self.sheets.append((rows, deepcopy(self.records)))

    def feed_sheet(self):
        if not self.sheets:
            self.export_sheet()
        exported_rows, exported_records = self.random.choice(self.sheets)
        header = list(exported_rows[0])
        rows, expected = [header], set()
        for exported_row in exported_rows:
            cells = dict(exported_row)
            external_id = cells["externalId"]
            if cells["salesgraphId"] != self.record_ids[external_id]:
                continue
            cells |= {name: cell for name, cell in self.generate_edit().items() if name in header}
            rows.append(list(cells.values()))
            row = {name: cells[name] for name in CELLS if name in header}
            base = exported_records[external_id].cells
            conflicts = self.apply_row(self.records[external_id], row, base, overwrite=False, is_person=True)
            expected |= {(len(rows), name) for name in conflicts}
        self.run_feed(rows, False, expected)

    def apply_row(self, record, row, base, overwrite, is_person):
        if record.is_deleted:
            self.coverage["deleted"] += 1
            return {"deleted"}
        changes, conflicts = (row, set()) if overwrite else record.merge_row(row, base, self.coverage)
        if not conflicts:
            record.write_cells(changes, is_person)
        return conflicts

    def run_feed(self, rows, overwrite, expected_conflicts):
        options = ["--json", *(["--overwrite"] if overwrite else [])]
        result = self.feeder.run("initiatives", encode_csv(rows), *options)
        report = json.loads(result.stdout)
        assert report["rejected"] == []
        conflicts = {(conflict["line"], conflict["field"]) for conflict in report["conflicts"]}
        # A conflict in an amount may also list its currency.
        assert {(line, name.replace(".currency", ".amount")) for line, name in conflicts} == expected_conflicts
        assert result.exit_code == bool(expected_conflicts)
        head = self.redis.get(self.org.build_key("head"))
        repeated = self.feeder.run("initiatives", encode_csv(rows), *options)
        assert json.loads(repeated.stdout)["conflicts"] == report["conflicts"]
        assert self.redis.get(self.org.build_key("head")) == head

    def compare_records(self):
        nodes = self.org.admin(QUERY)["initiatives"]["nodes"]
        self.record_ids |= {node["externalId"]: node["id"] for node in nodes}
        expected = {key: record.cells for key, record in self.records.items() if not record.is_deleted}
        assert {node["externalId"]: format_node(node) for node in nodes} == expected


@pytest.mark.parametrize("seed", range(2))
def test_feeds_sheets_and_edits_follow_the_merge_table(org, shared_redis, tmp_path, seed):
    scenario = Scenario(org, shared_redis, tmp_path, seed)
    step_counts = {
        scenario.edit_records: 12,
        scenario.feed_file: 10,
        scenario.feed_sheet: 6,
        scenario.export_sheet: 2,
        scenario.delete_record: 3,
        scenario.restore_record: 2,
    }
    steps = list(Counter(step_counts).elements())
    scenario.random.shuffle(steps)
    for run_step in steps:
        scenario.compare_records()
        run_step()
    scenario.compare_records()
    org.run_check()
    assert len(+scenario.coverage) == 6, scenario.coverage
