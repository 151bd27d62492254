"""Column snapshots save a new worker from reading hashes, and never affect results or retain erased values."""

import secrets
from functools import partial
from random import Random
from types import SimpleNamespace

import pytest

from salesgraph.storage.maintenance import column_snapshots
from salesgraph.storage.query.columnar import hash_scans, snapshot_store, table_loading
from salesgraph.storage.query.columnar.snapshot_encoding import get_field_sources
from salesgraph.storage.query.columnar.tables import TableKey
from tests.support.column_snapshots import (
    connect_binary,
    count_snapshot_loads,
    read_manifest,
    read_snapshot_contents,
    refresh_snapshots,
    run_with_database,
)
from tests.support.harness import Org, run_cli_in_process, wait_until
from tests.support.in_process_server import InProcessServer

CONTACT_COUNT = 400
BY_TITLE = "{ contacts { groups(by: [TITLE]) { key count } } }"
EXPECTED_COUNTS = {"T0": 200, "T1": 200}
ERASE = "mutation($id: ID!) { erase(id: $id, cascade: true) { deletedIds } }"


@pytest.fixture(scope="module")
def uncached_server(redis):
    """A worker to which every scan is cold."""
    with InProcessServer(redis.directory, redis_url=redis.url, cache_mb=0) as server:
        yield server


@pytest.fixture
def org(uncached_server, monkeypatch):
    monkeypatch.setattr(snapshot_store, "MIN_SNAPSHOT_ROWS", CONTACT_COUNT - 10)
    org = Org(uncached_server)
    contacts = [
        {"id": f"contact:{n}", "name": f"Person {n}.", "title": f"T{n % 2}", "customerId": "customer:a"}
        for n in range(CONTACT_COUNT)
    ]
    contacts[0]["customerId"] = "customer:secret"
    for contact in contacts[:100]:
        contact["attributes"] = {"tier": "gold"}
    org.import_records([{"id": "customer:a", "name": "A"}, {"id": "customer:secret", "name": "B"}, *contacts])
    return org


def count_by_title(client):
    return {group["key"][0]: group["count"] for group in client(BY_TITLE)["contacts"]["groups"]}


def forbid_hash_scans(monkeypatch):
    monkeypatch.setattr(hash_scans, "read_rows", None)
    monkeypatch.setattr(hash_scans, "_read_hash_fields", None)


def test_first_scan_after_import_reads_no_hashes_and_includes_later_writes(org, monkeypatch):
    forbid_hash_scans(monkeypatch)
    assert count_by_title(org.admin) == EXPECTED_COUNTS
    org.admin.update("contact:0", title="New")
    org.admin.delete("contact:1")
    org.admin.create("Contact", title="New")
    assert count_by_title(org.admin) == {"T0": 199, "T1": 199, "New": 2}
    groups = org.admin('{ contacts { groups(byAttributes: ["tier"]) { key count } } }')["contacts"]["groups"]
    assert groups == [{"key": ["gold"], "count": 99}, {"key": [None], "count": 301}]
    org.run_check()


@pytest.mark.parametrize("has_collaborators", [False, True])
def test_import_of_new_org_builds_the_same_snapshots_as_the_hashes(org, has_collaborators, tmp_path, monkeypatch):
    """The first collaborator of an initiative changes its records in earlier batches."""
    org.add_rep("ann")
    records = [
        {"id": "initiative:1", "name": "Deal", "repId": org.admin.id},
        {"id": "project:1", "name": "Project", "initiativeId": "initiative:1"},
    ]
    for n in range(CONTACT_COUNT):
        records.append({"id": f"milestone:{n}", "name": f"M{n}", "projectId": "project:1"})
        records.append({"id": f"resource:{n}", "name": "R", "projectId": "project:1", "kind": "PERSON"})
        if n % 3:
            records[-1]["cost"] = {"amount": f"{n}.5"}
    if has_collaborators:
        records[-2]["assigneeId"] = "rep:ann"
    org.import_records(records)
    (tmp_path / "export.jsonl").write_text(org.export_jsonl())
    copy = SimpleNamespace(slug=org.slug + "-copy", redis_url=org.redis_url)
    scanned_types = []
    read_rows = hash_scans.read_rows

    def record_and_read_rows(snapshot, table_key, lengths):
        scanned_types.append(table_key.record_type.key)
        return read_rows(snapshot, table_key, lengths)

    monkeypatch.setattr(hash_scans, "read_rows", record_and_read_rows)
    monkeypatch.setattr("salesgraph.transfer.batches.CONCURRENT_WRITERS", 1)
    run_cli_in_process("import", tmp_path / "export.jsonl", "--create", "--org", copy.slug, redis_url=org.redis_url)
    assert scanned_types == []

    async def load_rows_by_id(database, type_key):
        record_type = database.model.types[type_key]
        table_key = TableKey(copy.slug, record_type, ("rep:admin",) if record_type.is_private else ("org:1",))
        sources = [*table_loading.get_partition_sources(record_type), *get_field_sources(record_type)]
        table = await table_loading.load_table(await database.begin_read(copy.slug), table_key, sources)
        values = [table.columns[source].dictionary.strings.take(table.columns[source].codes) for source in sources]
        return sorted(zip(table.ids.to_pylist(), table.seqs.tolist(), *(array.to_pylist() for array in values)))

    for type_key in "contact", "milestone", "resource":
        outcomes = count_snapshot_loads(monkeypatch)
        snapshot_rows = run_with_database(copy, partial(load_rows_by_id, type_key=type_key))
        with monkeypatch.context() as context:
            context.setattr(snapshot_store, "MIN_SNAPSHOT_ROWS", 10**6)
            assert snapshot_rows == run_with_database(copy, partial(load_rows_by_id, type_key=type_key))
        assert outcomes == {"loaded": 1}


def test_refresh_includes_records_that_only_entered_a_share(org, monkeypatch):
    ann = org.add_rep("ann")
    teams = [{"name": "Team"}] * CONTACT_COUNT
    org.admin.create("Initiative", projects=[{"id": "project:1", "name": "Project", "teams": teams}])
    refresh_snapshots(org)
    earlier_manifest = read_manifest(org, "team")
    org.admin.create("Milestone", projectId="project:1", assigneeId=ann.id)
    forbid_hash_scans(monkeypatch)
    query = "{ teams { groups(by: [NAME]) { count } } }"
    assert ann(query)["teams"]["groups"] == [{"count": CONTACT_COUNT}]
    monkeypatch.undo()
    monkeypatch.setattr(snapshot_store, "MIN_SNAPSHOT_ROWS", CONTACT_COUNT)
    monkeypatch.setattr(column_snapshots, "REFRESH_CHANGE_COUNT", 10)
    refresh_snapshots(org)
    assert read_manifest(org, "team").commit_timestamp > earlier_manifest.commit_timestamp
    forbid_hash_scans(monkeypatch)
    assert ann(query)["teams"]["groups"] == [{"count": CONTACT_COUNT}]


def test_repair_discards_snapshot_of_damaged_data(org, redis):
    redis.client.delete(org.build_key("columns:contact"))
    redis.client.zpopmin(org.build_key("in:org:1:contact"))
    refresh_snapshots(org)
    assert read_manifest(org, "contact").row_count == CONTACT_COUNT - 1
    org.run_cli_in_process("check", "--repair")
    assert count_by_title(org.admin) == EXPECTED_COUNTS


def test_backup_omits_snapshots_and_restore_builds_them(org, tmp_path, monkeypatch):
    org.run_cli_in_process("backup", "--output", tmp_path / "backup")
    org.admin.update("contact:0", title="Later")
    earlier_manifest = read_manifest(org, "contact")
    org.run_cli_in_process("restore", tmp_path / "backup", "--replace")
    assert read_manifest(org, "contact").commit_timestamp > earlier_manifest.commit_timestamp
    forbid_hash_scans(monkeypatch)
    assert count_by_title(org.admin) == EXPECTED_COUNTS


@pytest.mark.parametrize("damage", ["chunk", "missing chunk", "manifest", "type", "format", "other org"])
def test_unusable_snapshot_is_ignored_and_rebuilt(org, damage, monkeypatch):
    key = org.build_key("columns:contact")
    with connect_binary(org) as redis:
        match damage:
            case "chunk":
                redis.hset(key, "0", redis.hget(key, "0")[::-1])
            case "missing chunk":
                redis.hdel(key, "1")
            case "manifest":
                redis.hset(key, "manifest", redis.hget(key, "manifest")[:-1])
            case "type":
                redis.set(key, "text")
            case "format":
                monkeypatch.setattr(snapshot_store, "SNAPSHOT_FORMAT", snapshot_store.SNAPSHOT_FORMAT + 1)
            case "other org":
                other_org = Org(org.server)
                other_org.import_records([{"id": f"contact:{n}", "name": "Other"} for n in range(CONTACT_COUNT)])
                redis.copy(other_org.build_key("columns:contact"), key, replace=True)
    assert count_by_title(org.admin) == EXPECTED_COUNTS
    refresh_snapshots(org)
    forbid_hash_scans(monkeypatch)
    assert count_by_title(org.admin) == EXPECTED_COUNTS


def test_snapshot_older_than_the_retained_deletions_is_ignored(org, monkeypatch):
    outcomes = count_snapshot_loads(monkeypatch)
    org.admin.delete("contact:0")
    monkeypatch.setattr(snapshot_store, "MAX_SNAPSHOT_AGE_MICROSECONDS", 0)
    assert count_by_title(org.admin) == {"T0": 199, "T1": 200}
    assert not outcomes


def test_refresh_follows_many_changes_or_age_and_drops_old_values(org, monkeypatch):
    monkeypatch.setattr(column_snapshots, "REFRESH_CHANGE_COUNT", 2)
    org.admin.update("contact:1", name="Renamed")
    refresh_snapshots(org)
    assert b"Person 1." in read_snapshot_contents(org)
    org.admin.update("contact:2", name="Renamed")
    refresh_snapshots(org)
    assert b"Person 1." not in read_snapshot_contents(org)

    monkeypatch.setattr(column_snapshots, "REFRESH_AGE_MICROSECONDS", 0)
    org.admin.delete("contact:3")
    refresh_snapshots(org)
    contents = read_snapshot_contents(org)
    assert b"Person 3." not in contents and b"Person 4." in contents

    monkeypatch.setattr(snapshot_store, "MIN_SNAPSHOT_ROWS", CONTACT_COUNT)
    refresh_snapshots(org)
    assert read_manifest(org, "contact") is None


def test_worker_builds_missing_snapshots_in_the_background(org, redis, monkeypatch):
    redis.client.delete(org.build_key("columns:contact"))
    monkeypatch.setattr(column_snapshots, "STARTUP_DELAY_SECONDS", 0)
    with InProcessServer(redis.directory, redis_url=redis.url):
        wait_until(lambda: read_manifest(org, "contact"), "the snapshot is built")
    assert read_manifest(org, "contact").row_count == CONTACT_COUNT


@pytest.mark.parametrize("case", ["live", "deleted", "formerly referenced"])
def test_erase_removes_the_snapshots_that_contain_its_values(org, case):
    erased_id, erased_value = "contact:7", b"Person 7."
    if case == "deleted":
        org.admin.delete(erased_id)
    elif case == "formerly referenced":
        erased_id, erased_value = "customer:secret", b"customer:secret"
        org.admin.update("contact:0", customerId="customer:a")
    assert erased_value in read_snapshot_contents(org)
    org.admin(ERASE, id=erased_id)
    assert erased_value not in read_snapshot_contents(org)
    refresh_snapshots(org)
    contents = read_snapshot_contents(org)
    assert erased_value not in contents and b"Person 8." in contents


@pytest.mark.parametrize("step", ["write_segment", "publish_manifest"])
def test_builder_that_started_before_an_erase_stores_nothing(org, step, monkeypatch):
    run_step = getattr(snapshot_store.SnapshotWriter, step)

    async def erase_and_run_step(*arguments):
        org.admin(ERASE, id="contact:7")
        return await run_step(*arguments)

    monkeypatch.setattr(snapshot_store.SnapshotWriter, step, erase_and_run_step)
    with pytest.raises(snapshot_store.LeaseLostError):
        run_with_database(
            org, lambda database: column_snapshots.build_snapshot(database, org.slug, database.model.types["contact"])
        )
    assert read_snapshot_contents(org) == b""


def test_full_redis_drops_snapshots_to_accept_a_write_and_builds_none(org, redis):
    with connect_binary(org) as client:
        client.hset(org.build_key("columns:contact"), "padding", bytes(2_000_000))
    org.admin.update("contact:0", title="T0")
    redis.client.config_set("maxmemory", redis.client.info("memory")["used_memory"] - 1_000_000)
    try:
        org.admin.update("contact:0", title="T1")
        assert read_manifest(org, "contact") is None
        redis.client.config_set("maxmemory", int(redis.client.info("memory")["used_memory"] * 1.1))
        refresh_snapshots(org)
        assert read_manifest(org, "contact") is None
    finally:
        redis.client.config_set("maxmemory", 0)
    assert count_by_title(org.admin) == {"T0": 199, "T1": 201}


def test_snapshot_of_incompressible_values_stays_within_a_tenth_of_the_memory(uncached_server, redis):
    rng = Random(1)
    org = Org(uncached_server)
    contacts = [
        {
            "id": f"contact:{secrets.token_urlsafe(12)}",
            "name": rng.randbytes(30).hex(),
            "email": f"{rng.randbytes(20).hex()}@example.com",
            "phone": rng.randbytes(200).hex(),
            "title": f"T{n % 2}",
        }
        for n in range(snapshot_store.MIN_SNAPSHOT_ROWS)
    ]
    org.import_records(contacts)
    assert {source.field for source in read_manifest(org, "contact").omitted_sources} >= {"name", "phone"}
    record_key_count = 3
    record_bytes = redis.client.memory_usage(org.build_key(contacts[0]["id"])) + 60 * record_key_count
    assert redis.client.memory_usage(org.build_key("columns:contact"), samples=0) < 0.1 * record_bytes * len(contacts)
    query = "query($text: String!) { contacts(filter: {phone: {contains: $text}}) { groups(by: [TITLE]) { key } } }"
    assert org.admin(query, text=contacts[1]["phone"][5:40])["contacts"]["groups"] == [{"key": ["T1"]}]
