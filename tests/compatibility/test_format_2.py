"""Data written by release 0.2.0 produces the same responses and accepts the same writes.

A failure here means that a stored name or encoding changed. Fix the source, not the fixture.
The data is dated 2100 so that none of it expires; see `generate_format_2.py`.
"""

import gzip
import json
import tarfile
from copy import deepcopy
from pathlib import Path
from queue import Queue

import pytest
from redis import Redis

from salesgraph.embedded.lifecycle import shorten_socket_path
from tests.support.exporter import add_record_count
from tests.support.harness import RedisServer, Server, run_cli, wait_until
from tests.support.receiver import Receiver

FIXTURE_DIRECTORY = Path(__file__).parent
EXPECTED = json.loads(gzip.decompress((FIXTURE_DIRECTORY / "format-2.json.gz").read_bytes()))
APP = "tests.compatibility.format_2_app:graph"


def extract_archive(data_directory):
    with tarfile.open(FIXTURE_DIRECTORY / "format-2.tar.gz") as archive:
        archive.extractall(data_directory, filter="data")


def start_server(data_directory):
    """Without `webhook_networks`, the server never connects to the webhook's stored loopback URL."""
    extract_archive(data_directory)
    # With short_list=0, queries use indexes even on lists as short as these.
    return Server(data_directory, data_dir=data_directory, app=APP, short_list=0)


def omit_log_cursors(data):
    """A new sync or event cursor contains the latest commit, and the rebuild of the word indexes makes commits."""
    data = deepcopy(data) or {}
    data.get("changes", {}).pop("cursor", None)
    data.get("events", {}).get("pageInfo", {}).pop("endCursor", None)
    return data


def assert_responses_match(server, requests):
    for request in requests:
        client = server.client(EXPECTED["tokens"][request["caller"]])
        body = client.post(request["query"], request["variables"]).json()
        error_codes = [error["extensions"]["code"] for error in body.get("errors", [])]
        context = request["caller"], request["query"], request["variables"], body.get("errors")
        assert error_codes == request["errorCodes"], context
        assert omit_log_cursors(body.get("data")) == omit_log_cursors(request["data"]), context


def read_catalog(server):
    with (
        shorten_socket_path(server.settings["data_dir"] / "redis/redis.sock") as path,
        Redis(unix_socket_path=str(path), decode_responses=True) as redis,
    ):
        return redis.hgetall("{acme}:catalog")


def run_command(server, *arguments):
    return run_cli(*arguments, "--org", "acme", **server.settings).stdout


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Shared by the tests that change no record."""
    with start_server(tmp_path_factory.mktemp("format-2")) as server:
        yield server


@pytest.mark.parametrize("subject", EXPECTED["reads"])
def test_responses_are_unchanged(server, subject):
    assert_responses_match(server, EXPECTED["reads"][subject])


def test_export_is_unchanged(server, tmp_path):
    export_file = tmp_path / "export.jsonl"
    run_command(server, "export", "--output", export_file)
    assert export_file.read_text("utf-8").splitlines() == add_record_count(EXPECTED["export"])


def test_timelines_contain_the_stored_events(server):
    admin = server.client(EXPECTED["tokens"]["admin"])
    query = """{
      initiatives(first: 100) { nodes {
        timeline(first: 1000) { nodes { eventId recordId } }
        history(first: 100) { nodes { eventId } }
        projects { nodes { history(first: 100) { nodes { eventId } } } }
      } }
    }"""
    initiatives = admin(query)["initiatives"]["nodes"]
    assert any(initiative["projects"]["nodes"] for initiative in initiatives)
    for initiative in initiatives:
        event_ids = [event["eventId"] for event in initiative["timeline"]["nodes"]]
        for record in initiative, *initiative["projects"]["nodes"]:
            expected_ids = [event["eventId"] for event in record["history"]["nodes"]]
            assert [id for id in event_ids if id in expected_ids] == expected_ids


def test_check_is_clean(server):
    assert "is clean" in run_command(server, "check")


def test_restores_and_writes_preserve_catalog_entries(tmp_path):
    with start_server(tmp_path) as server:
        assert_responses_match(server, EXPECTED["writes"])
        assert "is clean" in run_command(server, "check")
        # The catalog has each index's state and fingerprint, so a rebuild would change it.
        # Only the word indexes are rebuilt, because their terms have changed.
        catalog = read_catalog(server)
        for name, stored_entry in EXPECTED["catalog"].items():
            if name.startswith("type:"):
                # A later release adds fields to a type, but changes none.
                assert set(stored_entry.split()) <= set(catalog[name].split())
            elif "/terms" not in stored_entry:
                assert catalog[name] == stored_entry


def test_stored_exchange_rates_become_first_rates(tmp_path):
    mutation = """mutation { updateOrg(input: { exchangeRates: [{ currency: "EUR", rate: "2" }] }) {
        org { exchangeRateHistory { rate validFrom } } } }"""
    with start_server(tmp_path) as server:
        org = server.client(EXPECTED["tokens"]["admin"])(mutation)["updateOrg"]["org"]
    first_rate, new_rate = org["exchangeRateHistory"]
    assert (first_rate, new_rate["rate"]) == ({"rate": "1.0825", "validFrom": None}, "2")


def test_webhook_resumes_from_its_stored_progress(tmp_path):
    extract_archive(tmp_path)
    expected = EXPECTED["webhook"]
    statuses = Queue()
    with RedisServer(tmp_path / "redis") as redis, Receiver(lambda: statuses.get(timeout=60)) as receiver:
        receiver.secret = expected["secret"]
        ((webhook_id, webhook_json),) = redis.client.hgetall("{acme}:webhooks").items()
        redis.client.hset("{acme}:webhooks", webhook_id, json.dumps(json.loads(webhook_json) | {"url": receiver.url}))

        def read_progress():
            return json.loads(redis.client.hget("{acme}:webhook-progress", webhook_id))

        stored_progress = read_progress()
        with Server(tmp_path, redis_url=redis.url, app=APP, webhook_networks="127.0.0.1/32") as server:
            # The receiver has not responded yet, so `state` and `lastError` are the stored values.
            assert server.client(EXPECTED["tokens"]["admin"])(expected["query"]) == expected["data"]

            statuses.put(503)
            wait_until(lambda: read_progress() != stored_progress, "the failure to be stored")
            progress = read_progress()
            assert progress.keys() >= stored_progress.keys()
            assert progress["failures"] == stored_progress["failures"] + 1

            for _ in expected["backlog"]:
                statuses.put(204)
            assert receiver.wait_for_events(len(expected["backlog"])) == expected["backlog"]


def test_feed_finds_its_base_in_stored_history(tmp_path):
    feed_file = tmp_path / "customers.csv"

    def feed_industry(industry):
        feed_file.write_text(f"externalId,name,industry,tier\nCRM 2,Fed Ltd,{industry},2\n", "utf-8")
        arguments = "feed", "customers", feed_file, "--org", "acme", "--json"
        return json.loads(run_cli(*arguments, check=False, **server.settings).stdout)

    (customer_id,) = [line["id"] for line in map(json.loads, EXPECTED["export"]) if line.get("externalId") == "CRM 2"]
    with start_server(tmp_path) as server:
        server.client(EXPECTED["tokens"]["admin"]).update(customer_id, industry="Mining")
        assert feed_industry("Energy")["unchanged"] == 1
        (conflict,) = feed_industry("Retail")["conflicts"]
        assert (conflict["storedValue"], conflict["fileValue"]) == ("Mining", "Retail")
