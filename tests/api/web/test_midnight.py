"""Cached responses and live queries that use `within` change at the org's midnight, and not before."""

from datetime import UTC, date, datetime, timedelta

import pytest

from salesgraph.execution.executor import LevelExecutor
from salesgraph.storage.redis import clock as clock_module
from tests.support.websocket_client import Socket

DUE_TODAY = "{ initiatives(filter: { dueDate: { within: { unit: DAY, from: 0, to: 0 } } }) { nodes { dueDate } } }"
LIVE_DUE_TODAY = f"subscription {{ live {DUE_TODAY} }}"
# Several times the interval at which a live query reads the controlled clock.
SILENCE_SECONDS = 0.05
# A time zone, a date, and the start of that date and of the next one.
DAY_BOUNDS = {
    "no-transition": ("Asia/Kolkata", "2040-01-01", "2039-12-31T18:30Z", "2040-01-01T18:30Z"),
    "23-hours": ("America/New_York", "2026-03-08", "2026-03-08T05:00Z", "2026-03-09T04:00Z"),
    "25-hours": ("America/New_York", "2026-11-01", "2026-11-01T04:00Z", "2026-11-02T05:00Z"),
    "skipped-midnight": ("America/Havana", "2024-03-10", "2024-03-10T05:00Z", "2024-03-11T04:00Z"),
    "repeated-midnight": ("America/Havana", "2024-11-03", "2024-11-03T04:00Z", "2024-11-04T05:00Z"),
    "repeated-last-hour": ("America/Santiago", "2024-04-06", "2024-04-06T03:00Z", "2024-04-07T04:00Z"),
}


@pytest.fixture
def executions(monkeypatch):
    """Return a list that gets one item per call of `LevelExecutor.run`."""
    calls = []
    original_run = LevelExecutor.run
    monkeypatch.setattr(LevelExecutor, "run", lambda *arguments: calls.append(1) or original_run(*arguments))
    return calls


def set_time_zone(org, zone):
    org.admin("mutation($zone: String) { updateOrg(input: { timeZone: $zone }) { org { id } } }", zone=zone)


def create_initiatives_around(org, day):
    """Create initiatives that are due before, on and after `day`, and return the three dates."""
    due_dates = [str(date.fromisoformat(day) + timedelta(days=offset)) for offset in (-1, 0, 1)]
    for due_date in due_dates:
        org.admin.create("Initiative", dueDate=due_date)
    return due_dates


def get_due_date(data):
    (node,) = data.get("live", data)["initiatives"]["nodes"]
    return node["dueDate"]


@pytest.mark.parametrize(("zone", "day", "day_start", "day_end"), DAY_BOUNDS.values(), ids=DAY_BOUNDS)
def test_responses_change_exactly_at_midnight(org, clock, executions, zone, day, day_start, day_end):
    set_time_zone(org, zone)
    previous_day, _, next_day = create_initiatives_around(org, day)
    clock.set_time(datetime.fromisoformat(day_start) - timedelta(hours=3))
    with Socket.from_client(org.admin).subscribe(LIVE_DUE_TODAY) as socket:
        assert get_due_date(socket.receive_data()) == get_due_date(org.admin(DUE_TODAY)) == previous_day
        for midnight, old_date, new_date in (day_start, previous_day, day), (day_end, day, next_day):
            executions.clear()
            clock.set_time(datetime.fromisoformat(midnight) - timedelta(microseconds=1))
            with pytest.raises(TimeoutError):
                socket.receive(SILENCE_SECONDS)
            assert get_due_date(org.admin(DUE_TODAY)) == old_date
            assert not executions
            clock.set_time(midnight)
            assert get_due_date(socket.receive_data()) == get_due_date(org.admin(DUE_TODAY)) == new_date
            assert len(executions) == 2


def test_time_zone_change_moves_today_and_midnight(org, clock):
    create_initiatives_around(org, "2040-06-15")
    clock.set_time("2040-06-15T02:00Z")
    with Socket.from_client(org.admin).subscribe(LIVE_DUE_TODAY) as socket:

        def assert_new_date(expected_date):
            assert get_due_date(socket.receive_data()) == get_due_date(org.admin(DUE_TODAY)) == expected_date

        assert_new_date("2040-06-15")
        set_time_zone(org, "Etc/GMT+8")
        assert_new_date("2040-06-14")
        clock.set_time("2040-06-15T08:00Z")
        assert_new_date("2040-06-15")
        # This change leaves the result unchanged, and moves the next midnight 17 hours earlier.
        set_time_zone(org, "Etc/GMT-9")
        clock.set_time("2040-06-15T14:59:59.999999Z")
        with pytest.raises(TimeoutError):
            socket.receive(SILENCE_SECONDS)
        assert get_due_date(org.admin(DUE_TODAY)) == "2040-06-15"
        clock.set_time("2040-06-15T15:00Z")
        assert_new_date("2040-06-16")


def test_response_without_within_stays_cached_after_midnight(org, clock, executions):
    query = "{ initiatives(filter: { rep: { isMe: true, inMyTeam: true } }) { totalCount } }"
    org.admin(query)
    clock.advance(days=2)
    org.admin(query)
    assert len(executions) == 1


def test_live_query_ends_at_token_expiry_before_midnight(org, clock):
    clock.set_time("2040-06-15T02:00Z")
    mutation = 'mutation { createToken(repId: "rep:admin", expiresAt: "2040-06-15T03:00:00Z") { token } }'
    client = org.server.client(org.admin(mutation)["createToken"]["token"])
    with Socket.from_client(client).subscribe(LIVE_DUE_TODAY) as socket:
        socket.receive_data()
        clock.advance(hours=1)
        assert socket.get_error()["code"] == "UNAUTHENTICATED"


@pytest.mark.parametrize("is_live", [False, True])
def test_step_of_redis_clock_is_detected(org, monkeypatch, is_live):
    """The worker extrapolates Redis's clock, so it must sample it again to detect a step past midnight."""
    _, today, tomorrow = create_initiatives_around(org, "2040-06-15")
    redis_time = datetime(2040, 6, 15, 12, tzinfo=UTC)

    async def synchronize(clock):
        clock._redis_time_us = int(redis_time.timestamp() * 10**6)
        clock._synchronized_at = clock_module.monotonic()

    monkeypatch.setattr(clock_module.Clock, "synchronize", synchronize)
    monkeypatch.setattr(clock_module, "SYNC_INTERVAL_SECONDS", -1)
    monkeypatch.setattr("salesgraph.web.live_queries.CLOCK_CHECK_SECONDS", 0.01)
    with Socket.from_client(org.admin) as socket:
        load_data = socket.subscribe(LIVE_DUE_TODAY).receive_data if is_live else lambda: org.admin(DUE_TODAY)
        assert get_due_date(load_data()) == today
        redis_time += timedelta(days=1)
        assert get_due_date(load_data()) == tomorrow
