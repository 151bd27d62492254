"""The bounds of calendar periods and of days."""

from datetime import date, datetime, timedelta
from random import Random
from zoneinfo import ZoneInfo

import pytest

from salesgraph.storage.model.scalars import EPOCH, MICROSECOND
from salesgraph.storage.query.calendars import PERIOD_KINDS, Calendar
from salesgraph.storage.query.periods import PeriodUnit
from tests.support.model.periods import get_period_number

DAY = timedelta(days=1)


def to_timestamp(text):
    return (datetime.fromisoformat(text) - EPOCH) // MICROSECOND


@pytest.mark.parametrize("unit", PeriodUnit)
def test_bounds_enclose_exactly_one_group_period(unit):
    rng, kind = Random(1), PERIOD_KINDS[unit]
    for _ in range(500):
        calendar = Calendar(ZoneInfo("UTC"), rng.randint(1, 12))
        today, offset = date(2023, 1, 1) + rng.randrange(1500) * DAY, rng.randint(-30, 30)
        first_date, last_date = kind.get_bounds(today, offset, calendar)
        days = first_date - DAY, first_date, last_date, last_date + DAY
        previous_name, first_name, last_name, next_name = (kind.format_name(day, calendar) for day in days)
        assert previous_name != first_name == last_name != next_name
        today_number = get_period_number(today, unit.name, calendar.fiscal_year_start)
        assert get_period_number(first_date, unit.name, calendar.fiscal_year_start) == today_number + offset


@pytest.mark.parametrize(
    ("zone", "day", "expected_start", "expected_end"),
    [
        pytest.param("America/New_York", "2026-03-08", "2026-03-08T05:00Z", "2026-03-09T04:00Z", id="23-hours"),
        pytest.param("America/New_York", "2026-11-01", "2026-11-01T04:00Z", "2026-11-02T05:00Z", id="25-hours"),
        pytest.param("America/Havana", "2024-03-10", "2024-03-10T05:00Z", "2024-03-11T04:00Z", id="skipped-midnight"),
        pytest.param("America/Havana", "2024-11-03", "2024-11-03T04:00Z", "2024-11-04T05:00Z", id="repeated-midnight"),
        pytest.param("America/Toronto", "1919-03-31", "1919-03-31T04:30Z", "1919-04-01T04:00Z", id="gap-from-23:30"),
        pytest.param("Pacific/Apia", "2011-12-30", "2011-12-30T10:00Z", "2011-12-30T10:00Z", id="skipped-day"),
        pytest.param("Etc/GMT-14", "9999-12-31", "9999-12-30T10:00Z", "9999-12-31T10:00Z", id="last-date"),
        pytest.param("Etc/GMT-14", "0001-01-01", "0001-01-01T00:00+14:00", "0001-01-01T10:00Z", id="first-date"),
    ],
)
def test_day_bounds_follow_offset_transitions(zone, day, expected_start, expected_end):
    calendar, day = Calendar(ZoneInfo(zone), 1), date.fromisoformat(day)
    assert calendar.get_day_start(day) == to_timestamp(expected_start)
    assert calendar.get_day_end(day) == to_timestamp(expected_end)


def test_next_midnight_is_in_future_after_transition_to_previous_date():
    # At 00:01 on 2010-11-07, this zone returned to 23:01 on 2010-11-06.
    calendar = Calendar(ZoneInfo("America/St_Johns"), 1)
    assert calendar.get_next_midnight(to_timestamp("2010-11-07T03:00Z")) == to_timestamp("2010-11-07T03:30Z")
