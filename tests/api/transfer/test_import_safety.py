"""Truncated exports, repeated imports, erased records and stored sizes."""

import asyncio
import json
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from salesgraph.errors import BadInputError, IncompleteOrgError, UnknownOrgError
from salesgraph.jsonl import importer
from salesgraph.storage.transactions.fetch import Fetcher
from tests.support.concurrent_writers import export_records
from tests.support.harness import Org, run_cli_in_process
from tests.support.history import ERASE_MUTATION

SHORT_ID, LONG_ID = "001A0000006Vm9r", "001A0000006Vm9rIAC"
LINES = [
    {"id": "org:1", "name": "Acme"},
    {"id": "customer:1", "name": "Zoë", "externalId": SHORT_ID},
    {"id": "customer:2", "name": "B"},
    {"id": "customer:3", "name": "C"},
    {"id": "initiative:1", "name": "D", "repId": "rep:admin", "customerId": "customer:2"},
    {"id": "initiative:2", "name": "E", "repId": "rep:admin"},
    {"id": "project:1", "name": "F", "initiativeId": "initiative:1"},
    {"id": "project:2", "name": "G", "initiativeId": "initiative:2"},
    {"id": "team:1", "name": "H", "projectId": "project:1"},
]


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "import.jsonl"
    write_lines(path, LINES)
    return path


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def get_ids(org):
    return [line["id"] for line in export_records(org)[2:]]


def erase_record(org, record_id):
    org.admin(ERASE_MUTATION, id=record_id, cascade=True)


@contextmanager
def run_before_type(type_key, action):
    """Call `action` before an import in this process writes the records of `type_key`."""
    write_items = importer._RecordWriter.write_items

    async def call_action_and_write(writer, *arguments, **options):
        if writer.record_type.key == type_key:
            action()
        await write_items(writer, *arguments, **options)

    with patch.object(importer._RecordWriter, "write_items", call_action_and_write):
        yield


def interrupt_import(type_key, *arguments, **settings):
    def raise_error():
        raise InterruptedError

    with run_before_type(type_key, raise_error), pytest.raises(InterruptedError):
        run_cli_in_process("import", *arguments, **settings)


def test_truncated_export_is_rejected_unless_partial_is_allowed(org, file):
    org.run_cli_in_process("import", file)
    content = org.export_jsonl().encode()
    assert json.loads(content.splitlines()[0])["export"] == {"recordCount": 9}
    options = ("--org", org.slug + "-copy", "--create")
    inside_character = content.index("ë".encode()) + 1
    line_end = content.index(b"\n", inside_character)
    messages_by_length = {
        0: "The file is empty",
        content.index(b"\n") - 1: "Invalid lines: 1",
        content.index(b"\n") + 1: "0 of its 9 records",
        inside_character: "1 of its 9 records",
        line_end: "2 of its 9 records",
        line_end + 1: "2 of its 9 records",
        len(content) - 2: "8 of its 9 records.*--allow-partial",
    }
    for length, message in messages_by_length.items():
        file.write_bytes(content[:length])
        with pytest.raises(BadInputError, match=message):
            run_cli_in_process("import", file, *options, redis_url=org.redis_url)
    with pytest.raises(UnknownOrgError):
        run_cli_in_process("check", *options[:2], redis_url=org.redis_url)

    file.write_bytes(content[:inside_character])
    stderr = run_cli_in_process("import", file, *options, "--allow-partial", redis_url=org.redis_url).stderr
    assert "1 of its 9 records" in stderr and "Imported 1 records" in stderr


def test_corrupt_line_is_reported_and_not_skipped_by_allow_partial(org, file):
    for org_line, message in (
        ('{"id": "org:1", "export": {"recordCount": 2}}', "line 2: Each line must be one JSON object"),
        ('{"id": "org:1", "export": {"recordCount": "2"}}', "line 1: export: Expected an object such as"),
    ):
        file.write_text(f'{org_line}\n\0\0\0\n{{"id": "customer:1", "name": "A"}}\n')
        process = org.run_cli("import", file, "--allow-partial", check=False)
        assert process.returncode == 1 and message in process.stderr
    assert get_ids(org) == []


def test_org_line_without_fields_leaves_the_org_unchanged(org):
    org.import_records([{"id": "org:1", "export": {"recordCount": 1}}, {"id": "customer:1", "name": "A"}])
    assert org.admin("{ org { name } }") == {"org": {"name": "Test org"}}


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_second_run_changes_nothing_that_the_first_applied(org, file, is_interrupted):
    if is_interrupted:
        interrupt_import("project", file, "--org", org.slug, redis_url=org.redis_url)
    else:
        org.run_cli_in_process("import", file)
    org.admin(
        'mutation { updateOrg(input: {timeZone: "Asia/Tokyo", exchangeRates: [{currency: "EUR", rate: "2"}]}) '
        "{ __typename } }"
    )
    org_line = export_records(org)[0]
    erase_record(org, "customer:1")
    org.admin.delete("customer:3")
    org.admin.delete("initiative:1", cascade=True)
    replacement_id = org.admin.create("Customer", externalId=SHORT_ID)

    stderr = org.run_cli_in_process("import", file).stderr

    assert f"Imported {int(is_interrupted)} records" in stderr and "5 were deleted or erased" in stderr
    assert get_ids(org) == ["customer:2", replacement_id, "initiative:2", "project:2"]
    assert export_records(org)[0].keys() >= {"timeZone", "exchangeRates"}
    assert export_records(org)[0]["version"] == org_line["version"]
    org.run_check()


def test_resumed_import_omits_an_optional_reference_to_a_deleted_record(org, file):
    interrupt_import("initiative", file, "--org", org.slug, redis_url=org.redis_url)
    org.admin.delete("customer:2")
    org.run_cli_in_process("import", file)
    assert org.admin('{ initiative(id: "initiative:1") { customer { id } } }') == {"initiative": {"customer": None}}
    org.run_check()


def test_record_erased_during_an_import_is_not_recreated(org, file):
    org.admin.create("Initiative", id="initiative:1")
    with run_before_type("customer", lambda: erase_record(org, "initiative:1")):
        org.run_cli_in_process("import", file)
    assert get_ids(org) == ["customer:1", "customer:2", "customer:3", "initiative:2", "project:2"]


def test_import_rejects_erased_ids_and_external_ids_unless_allowed(org, file):
    erase_record(org, org.admin.create("Customer", externalId=LONG_ID))
    erase_record(org, org.admin.create("Customer", id="customer:3"))
    # An id that a live record has reused is not recreated, and other types have their own external ids.
    erase_record(org, org.admin.create("Customer", id="customer:2"))
    org.admin.create("Customer", id="customer:2")
    org.import_records([{"id": "contact:1", "name": "A", "externalId": SHORT_ID}])

    process = org.run_cli("import", file, check=False)

    error_lines = [line for line in process.stderr.splitlines() if "--allow-erased" in line]
    assert (process.returncode, [line.partition(":")[0] for line in error_lines]) == (1, ["line 2", "line 4"])
    assert "Imported 7 records" in org.run_cli_in_process("import", file, "--allow-erased").stderr
    erase_record(org, "customer:1")
    assert "Imported 0 records" in org.run_cli_in_process("import", file).stderr
    assert "Imported 1 records" in org.run_cli_in_process("import", file, "--allow-erased").stderr
    org.run_check()


def test_feed_rejects_erased_records_unless_allowed(org, feed):
    content = f"Id,Name\n{LONG_ID},A\nother,B\n"
    erase_record(org, org.admin.create("Customer", externalId=SHORT_ID))
    report = feed("customers", content)
    assert report.pop("created") == 1 and "--allow-erased" in report.pop(2) and not report
    assert feed("customers", content, "--allow-erased") == {"created": 1, "unchanged": 1}
    assert feed("customers", content) == {"unchanged": 2}


def test_only_the_same_file_finishes_an_incomplete_org(redis_url, org, file):
    options = ("--org", org.slug + "-new")
    write_lines(file, [{"id": "rep:admin", "name": "A", "email": "a@example.com"}, *LINES])
    interrupt_import("project", file, *options, "--create", redis_url=redis_url)
    with pytest.raises(IncompleteOrgError, match=f"import FILE --org {org.slug}-new --create"):
        run_cli_in_process("import", file, *options, redis_url=redis_url)
    write_lines(other_file := file.with_name("other.jsonl"), LINES[:2])
    with pytest.raises(BadInputError, match="a different file"):
        run_cli_in_process("import", other_file, *options, "--create", redis_url=redis_url)
    run_cli_in_process("import", file, *options, "--create", redis_url=redis_url)
    assert "is clean: 10 records" in run_cli_in_process("check", *options, redis_url=redis_url).stdout


def test_size_limit_counts_the_records_of_an_interrupted_import(serve, file):
    org = Org(serve(max_write_records=30))
    org.admin.create("Initiative", id="initiative:1", projects=[{"id": "project:1", "name": "A"}])
    teams = [{"id": f"team:{number}", "name": "A", "projectId": "project:1"} for number in range(27)]
    write_lines(file, teams)
    with run_before_type("team", lambda: org.admin.create("Milestone", projectId="project:1")):
        interrupt_import("member", file, "--org", org.slug, redis_url=org.redis_url)
    org.run_check()
    mutation = 'mutation { createTeam(input: {name: "A", projectId: "project:1"}) { __typename } }'
    assert org.admin.get_error(mutation)["code"] == "LIMIT_EXCEEDED"


def test_check_finds_and_repairs_wrong_sizes(org, shared_redis):
    for number in 1, 2, 3:
        org.admin.create("Initiative", id=f"initiative:{number}", projects=[{"name": "A"}, {"name": "B"}])
    shared_redis.hset(org.build_key("size:initiative:1"), "size", 2)
    shared_redis.hdel(org.build_key("size:initiative:2"), "at")
    shared_redis.hset(org.build_key("size:initiative:4"), mapping={"size": 2, "at": 1})
    shared_redis.set(org.build_key("size:initiative:5"), "2")

    assert sorted(org.run_cli_in_process("check", check=False).stdout.splitlines()) == [
        "size:initiative:1: has the size 2, expected 3",
        "size:initiative:2: is not a valid size",
        "size:initiative:4: belongs to no record",
        "size:initiative:5: is a string, not a hash",
    ]
    org.run_cli_in_process("check", "--repair")
    org.run_check()


NEW_ORG_LINES = [{"id": "rep:admin", "name": "A", "email": "a@example.com", "role": "ADMIN"}, *LINES]


def test_first_import_into_a_new_org_does_not_read_the_records_that_it_creates(org, file, monkeypatch):
    write_lines(file, NEW_ORG_LINES)
    fetched_keys = set()
    fetch = Fetcher.fetch

    async def record_keys(fetcher, read_requests, **options):
        fetched_keys.update(key for _, keys in read_requests for key in keys)
        return await fetch(fetcher, read_requests, **options)

    monkeypatch.setattr(Fetcher, "fetch", record_keys)
    options = ("--org", org.slug + "-copy")
    run_cli_in_process("import", file, *options, "--create", redis_url=org.redis_url)
    assert "org:1" in fetched_keys and "team:1" not in fetched_keys
    run_cli_in_process("check", *options, redis_url=org.redis_url)


def test_batch_of_a_new_org_is_planned_again_if_a_second_run_writes_its_records(org, file, monkeypatch):
    write_lines(file, NEW_ORG_LINES)
    options = ("--org", org.slug + "-copy")
    insert_batch = importer._RecordWriter._insert_batch
    outcomes = []

    async def insert_after_second_run(writer, *arguments):
        if writer.record_type.key != "project" or writer.progress.is_resumed:
            return await insert_batch(writer, *arguments)
        if not outcomes:
            await asyncio.to_thread(interrupt_import, "team", file, *options, "--create", redis_url=org.redis_url)
        outcomes.append(await insert_batch(writer, *arguments))
        return outcomes[-1]

    monkeypatch.setattr(importer._RecordWriter, "_insert_batch", insert_after_second_run)
    run_cli_in_process("import", file, *options, "--create", redis_url=org.redis_url)
    assert outcomes == [{"created": 2}, {"present": 2}]
    run_cli_in_process("check", *options, redis_url=org.redis_url)
