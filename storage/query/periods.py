"""Today's date in the org's time zone, and the date ranges that are relative to it."""

from collections.abc import Mapping
from datetime import date
from enum import StrEnum
from typing import Any
from zoneinfo import ZoneInfo

from salesgraph.errors import BadInputError, prefix_error_path
from salesgraph.storage.cache.readers import get_reader
from salesgraph.storage.model.records import ORG
from salesgraph.storage.model.scalars import SCALARS
from salesgraph.storage.model.traits import Instant
from salesgraph.storage.query.calendars import PERIOD_KINDS, Calendar
from salesgraph.storage.transactions.loading import ValueSource
from salesgraph.storage.transactions.read_transaction import ReadTransaction


class PeriodUnit(StrEnum):
    """The unit of a `RelativeDateRange`. Each value is a key of `PERIOD_KINDS`."""

    DAY = "day"
    WEEK = "week"
    MONTH = "month"
    QUARTER = "quarter"
    YEAR = "year"
    FISCAL_QUARTER = "fiscalQuarter"
    FISCAL_YEAR = "fiscalYear"


async def load_calendar(source: ValueSource) -> Calendar:
    """Load the org's time zone and fiscal year."""
    (org,) = await source.load(get_reader(source.model.org), [ORG])
    return Calendar(ZoneInfo(org.time_zone), org.fiscal_year_start)


async def load_today(snapshot: ReadTransaction) -> date:
    """Return the org's date, and make the results of `snapshot` expire at the org's next midnight.

    All calls with one `snapshot` use the same time, so a response never mixes two dates.
    """
    calendar = await load_calendar(snapshot)
    if snapshot.read_time_us is None:
        now_us = await snapshot.org_cache.clock.load_time()
        # A concurrent call may have set the time while this one was waiting.
        snapshot.read_time_us = snapshot.read_time_us or now_us
    snapshot.valid_until_us = calendar.get_next_midnight(snapshot.read_time_us)
    return calendar.get_local_date(snapshot.read_time_us)


async def resolve_period(
    snapshot: ReadTransaction, period: Mapping[str, Any], argument_name: str = "period"
) -> tuple[date, date]:
    """Return the first and last date of the `Period` input `period`. Both are inclusive."""
    if dates := period.get("dates"):
        with prefix_error_path(argument_name, "dates"):
            bounds = {}
            for name, text in dates.items():
                with prefix_error_path(name):
                    bounds[name] = SCALARS[date].parse(text)
            _validate_bound_order(bounds)
        return bounds["from"], bounds["to"]
    relative_range = period["within"]
    with prefix_error_path(argument_name, "within"):
        for name in ("from", "to"):
            if relative_range.get(name) is None:
                message = f"`{name}` is required in a `Period`. Use 0 for the current period."
                raise BadInputError(message, field=name)
        today = await load_today(snapshot)
        calendar = await load_calendar(snapshot)
        first_date, last_date = resolve_relative_range(relative_range, today, calendar)
    assert first_date and last_date
    return first_date, last_date


async def load_timestamp_bounds(
    source: ValueSource, first_date: date, last_date: date
) -> tuple[Instant, Instant]:
    """Return the inclusive start of `first_date` and the exclusive end of `last_date`.

    Both are in microseconds, and follow the org's time zone.
    """
    calendar = await load_calendar(source)
    return calendar.get_day_start(first_date), calendar.get_day_end(last_date)


def resolve_relative_range(
    relative_range: Mapping[str, Any], today: date, calendar: Calendar
) -> tuple[date | None, date | None]:
    """Return the first and last date of a `RelativeDateRange`, with None for an omitted offset."""
    unit = PeriodUnit(relative_range["unit"])

    def get_bounds(name: str) -> tuple[date, date] | tuple[None, None]:
        if name not in relative_range:
            return None, None
        offset = relative_range[name]
        if offset is None:
            message = f"`{name}` cannot be null. Omit it for an unbounded range."
            raise BadInputError(message, field=name)
        try:
            return PERIOD_KINDS[unit].get_bounds(today, offset, calendar)
        except ValueError, OverflowError:
            message = (
                f"`{name}` is out of range: the {unit.name} at offset {offset} is not within "
                "the years 1 to 9999."
            )
            raise BadInputError(message, field=name) from None

    first_date, _ = get_bounds("from")
    _, last_date = get_bounds("to")
    if first_date and last_date:
        _validate_bound_order(relative_range)
    return first_date, last_date


def _validate_bound_order(bounds: Mapping[str, Any]) -> None:
    if bounds["from"] > bounds["to"]:
        raise BadInputError(
            f"The range is reversed: `from` ({bounds['from']}) is after `to` ({bounds['to']})."
        )
