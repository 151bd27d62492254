"""Expiry after the 30-day retention period. Workers run in-process so that tests can advance the clock."""

import asyncio
from datetime import UTC, datetime

import pytest

from salesgraph.storage.redis.clock import Clock
from salesgraph.storage.trash import expiry
from tests.support.graphs import RunningGraph
from tests.support.harness import RedisServer, wait_until
from tests.support.history import ERASE_MUTATION, EVENTS_QUERY, RESTORE_MUTATION, TRASH_QUERY

PIPELINE = "query($at: DateTime!) { pipeline(asOf: $at, by: [STAGE]) { key count } }"
DELETE = """mutation {
  deleteInitiative(id: "initiative:a", cascade: true) { deletedIds }
  deleteCustomer(id: "customer:a") { deletedIds }
}"""


@pytest.fixture
def redis(tmp_path):
    """A dedicated Redis, because a worker expires the trash of every org."""
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def running(redis, monkeypatch):
    monkeypatch.setattr(expiry, "EXPIRY_INTERVAL_SECONDS", 0.01)
    with RunningGraph(redis.url) as running:
        yield running


@pytest.fixture
def set_day(monkeypatch):
    original_now = Clock.now
    return lambda day: monkeypatch.setattr(Clock, "now", lambda clock: original_now(clock) + day * 86_400 * 10**6)


def get_end_cursor(running, **arguments):
    return running.get_data(EVENTS_QUERY, **arguments)["events"]["pageInfo"]["endCursor"]


def test_trash_expires_and_past_pipeline_is_retained(redis, running, set_day):
    def get_retained_types():
        running.runner.run(asyncio.sleep(0.05))
        keys = [*redis.client.scan_iter("*:history:*"), *redis.client.scan_iter("*:trash*")]
        return {
            type_name
            for type_name in ("initiative", "project", "customer")
            for key in keys
            if f"}}:{type_name}:" in key
        }

    running.create("Initiative", id="initiative:a", stage="WON", projects=[{"name": "Roof"}])
    running.create("Customer", id="customer:a")
    timestamp = datetime.now(UTC).isoformat()
    running.get_data(DELETE)
    set_day(30)
    assert get_retained_types() == {"initiative", "project", "customer"}
    assert running.get_data(TRASH_QUERY)["trash"]["totalCount"] == 2

    set_day(31)
    wait_until(lambda: get_retained_types() == {"initiative", "customer"}, "the trash to be emptied", 20)
    assert running.get_data(TRASH_QUERY)["trash"]["totalCount"] == 0
    for id in ("initiative:a", "customer:a"):
        assert running.get_error_codes(RESTORE_MUTATION, id=id) == ["NOT_FOUND"]
    assert running.get_data(PIPELINE, at=timestamp)["pipeline"] == [{"key": ["WON"], "count": 1}]

    running.get_data(ERASE_MUTATION, id="initiative:a")
    assert running.get_data(PIPELINE, at=timestamp)["pipeline"] == []
    assert get_retained_types() == {"customer"}
    running.get_data(ERASE_MUTATION, id="customer:a")
    assert get_retained_types() == set()


def test_cursor_expires_only_if_later_events_expired(running, set_day):
    early_cursor = get_end_cursor(running)
    running.create("Customer", id="customer:old")
    latest_cursor = get_end_cursor(running)
    set_day(30)
    assert len(running.get_data(EVENTS_QUERY, after=early_cursor)["events"]["nodes"]) == 1

    set_day(40)
    assert running.get_data(EVENTS_QUERY, after=latest_cursor)["events"]["nodes"] == []
    running.create("Customer", id="customer:new")
    assert running.get_error_codes(EVENTS_QUERY, after=early_cursor) == ["CURSOR_EXPIRED"]
    assert running.get_error_codes(EVENTS_QUERY, since="2001-01-01T00:00:00Z") == ["CURSOR_EXPIRED"]
    for after in (latest_cursor, None):
        assert [event["recordId"] for event in running.get_data(EVENTS_QUERY, after=after)["events"]["nodes"]] == [
            "customer:new"
        ]


def test_cursor_expires_when_next_commit_is_trimmed(redis, running):
    early_cursor = get_end_cursor(running)
    running.create("Customer")
    later_cursor = get_end_cursor(running)
    running.create("Customer", id="customer:kept")
    (stream,) = redis.client.scan_iter("{*}:history", _type="stream")
    redis.client.xtrim(stream, maxlen=1, approximate=False)
    assert running.get_error_codes(EVENTS_QUERY, after=early_cursor) == ["CURSOR_EXPIRED"]
    assert [event["recordId"] for event in running.get_data(EVENTS_QUERY, after=later_cursor)["events"]["nodes"]] == [
        "customer:kept"
    ]
