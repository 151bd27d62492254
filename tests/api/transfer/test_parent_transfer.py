"""Parent companies in feeds, upserts and imports."""

import json

import pytest

from salesgraph.ingest import runner
from salesgraph.transfer import batches


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_SIZE", 2)
    monkeypatch.setattr(batches, "INITIAL_BATCH_SIZE", 2)
    monkeypatch.setattr(runner, "FAMILIES_PER_BATCH", 1)


def get_parents(org):
    nodes = org.admin("{ customers { nodes { name parent { name } } } }")["customers"]["nodes"]
    return {node["name"]: node["parent"] and node["parent"]["name"] for node in nodes}


@pytest.mark.parametrize("header", ["parentExternalId", "ParentId", "parentName", "Parent Account"])
def test_feed_finds_a_parent_in_a_later_batch(org, feed, header):
    parents = {"c": "b", "x": "", "e": "d", "y": "", "b": "a", "z": "", "d": "", "a": ""}
    content = f"Id,Name,{header}\n" + "".join(f"{key},{key},{parent}\n" for key, parent in parents.items())
    assert feed("customers", content) == {"created": 8}
    assert get_parents(org) == {key: parent or None for key, parent in parents.items()}
    assert feed("customers", content) == {"unchanged": 8}
    org.run_check()


def test_feed_finds_a_later_parent_with_an_id_prefix(org, feed):
    content = "Id,Name,ParentId\nb,b,a\nx,x,\ny,y,\na,a,\n"
    assert feed("customers", content, "--id-prefix", "crm-") == {"created": 4}
    assert get_parents(org) == {"a": None, "b": "a", "x": None, "y": None}


def test_feed_inverts_a_hierarchy(org, feed):
    assert feed("customers", "Id,Name,ParentId\na,a,000000000000000AAA\nb,b,a\nc,c,b\n") == {"created": 3}
    assert feed("customers", "Id,Name,ParentId\na,a,b\nb,b,c\nc,c,\n") == {"updated": 3}
    assert get_parents(org) == {"a": "b", "b": "c", "c": None}


def test_feed_rejects_only_the_rows_of_a_cycle_or_an_ambiguous_name(org, feed):
    content = "Id,Name,parentName\n1,a,b\n2,twin,\n3,c,twin\n4,d,absent\n5,b,a\n6,twin,\n"
    report = feed("customers", content)
    assert report.keys() == {"created", 2, 4, 6}
    assert "cycle" in report[2] and "cycle" in report[6]
    assert "2 customers have the name" in report[4]
    assert get_parents(org) == {"twin": None, "d": None}


def test_feed_warns_about_an_unknown_parent_id(org, feed):
    assert feed("customers", "Id,Name,ParentId\na,a,absent\n") == {"created": 1}
    assert "so the parent is not set" in feed.stderr


def test_feed_deletes_a_parent_before_its_subsidiaries_in_the_file(org, feed):
    feed("customers", "Id,Name,ParentId\na,a,\nb,b,a\nc,c,b\nx,x,\ny,y,x\n")
    result = feed.run("customers", "Id,IsDeleted\na,true\nx,true\nb,true\nq,true\nc,true\n", "--json")
    report = json.loads(result.stdout)
    assert (report["deleted"], [row["line"] for row in report["rejected"]]) == (3, [3])
    assert get_parents(org) == {"x": None, "y": "x"}


def test_exported_sheet_recreates_the_hierarchy(org, feed, tmp_path):
    ids = [org.admin.create("Customer", name=name) for name in "abcde"]
    org.admin.update(ids[0], parentId=ids[4])
    path = tmp_path / "sheet.csv"
    org.run_cli_in_process("export", "--type", "customers", "--output", path)
    other_org = type(org)(org.server)
    assert type(feed)(other_org, tmp_path)("customers", path.read_bytes()) == {"created": 5}
    assert get_parents(other_org) == get_parents(org) == dict.fromkeys("bcde") | {"a": "e"}


def test_upsert_sets_a_parent_by_external_id(org):
    inputs = [{"externalId": "a", "name": "a"}, {"externalId": "b", "name": "b", "parentExternalId": "a"}]
    query = "mutation($inputs: [CustomerUpsert!]!) { upsertCustomers(inputs: $inputs) { __typename } }"
    org.admin(query, inputs=inputs)
    assert get_parents(org) == {"a": None, "b": "a"}
    error = org.admin.get_error(query, inputs=[{"externalId": "a", "parentExternalId": "b"}])
    assert error["code"] == "BAD_USER_INPUT"


def test_import_reports_each_line_of_a_cycle(org, tmp_path):
    parents = {"tail": "a", "a": "b", "b": "a", "self": "self"}
    lines = [{"id": f"customer:{key}", "name": key, "parentId": f"customer:{parents[key]}"} for key in parents]
    path = tmp_path / "cycle.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    result = org.run_cli("import", path, check=False)
    assert result.returncode == 1
    assert [key for key in parents if f"customer:{key} would be its own ancestor" in result.stderr] == [
        "a",
        "b",
        "self",
    ]
    assert get_parents(org) == {}
