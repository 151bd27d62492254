"""Calendar periods in an org's time zone and fiscal year: their names and their bounds."""

from bisect import bisect_left
from calendar import monthrange
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from salesgraph.storage.model.scalars import EPOCH, MICROSECOND
from salesgraph.storage.model.traits import Instant

_DAY = timedelta(days=1)


class Calendar(NamedTuple):
    """The org's settings that assign a date or a timestamp to a period."""

    zone: ZoneInfo
    fiscal_year_start: int

    def get_local_date(self, value: date | int) -> date:
        """Return the date in `zone` of a Date, or of a DateTime in microseconds."""
        if isinstance(value, date):
            return value
        instant = EPOCH + value * MICROSECOND
        try:
            return instant.astimezone(self.zone).date()
        except OverflowError:
            # The local date is outside the years 1 to 9999. The UTC date is the nearest valid one.
            return instant.date()

    def get_day_start(self, day: date) -> Instant:
        """Return the first timestamp whose local date is `day` or later."""
        midnight_us, other_midnight_us = self._get_midnights(day)
        if midnight_us <= other_midnight_us:
            return Instant(midnight_us)
        # An offset transition skips midnight, so the day starts at that transition.
        timestamps = range(other_midnight_us, midnight_us + 1)
        return Instant(timestamps[bisect_left(timestamps, day, key=self.get_local_date)])

    def get_day_end(self, day: date) -> Instant:
        """Return the exclusive end of `day`, which is the start of the next day."""
        if day == date.max:
            return Instant(self.get_day_start(day) + _DAY // MICROSECOND)
        return self.get_day_start(day + _DAY)

    def get_next_midnight(self, timestamp_us: int) -> Instant:
        """Return the first timestamp after `timestamp_us` that has a later local date."""
        day = self.get_local_date(timestamp_us)
        day_end_us = self.get_day_end(day)
        if day_end_us > timestamp_us:
            return day_end_us
        # An offset transition shortly after midnight has returned to the previous date.
        return Instant(self._get_midnights(day + _DAY)[1])

    def _get_midnights(self, day: date) -> list[int]:
        """Return midnight at the UTC offsets before and after a transition that includes it."""
        return [
            (datetime.combine(day, time(fold=fold), self.zone) - EPOCH) // MICROSECOND
            for fold in (0, 1)
        ]


def _format_day(day: date, _: Calendar) -> str:
    return day.isoformat()


def _format_week(day: date, _: Calendar) -> str:
    iso_date = day.isocalendar()
    return f"{iso_date.year:04}-W{iso_date.week:02}"


def _format_month(day: date, _: Calendar) -> str:
    return f"{day.year:04}-{day.month:02}"


def _format_quarter(day: date, _: Calendar) -> str:
    return f"{day.year:04}-Q{(day.month + 2) // 3}"


def _format_year(day: date, _: Calendar) -> str:
    return f"{day.year:04}"


def _format_fiscal_quarter(day: date, calendar: Calendar) -> str:
    elapsed_months = (day.month - calendar.fiscal_year_start) % 12
    return f"{_format_fiscal_year(day, calendar)}-Q{elapsed_months // 3 + 1}"


def _format_fiscal_year(day: date, calendar: Calendar) -> str:
    """Format the fiscal year of `day`, which is named after the calendar year in which it ends."""
    year = day.year
    if 1 < calendar.fiscal_year_start <= day.month:
        year += 1
    return f"FY{year:04}"


class PeriodKind(NamedTuple):
    """A partition of the calendar into periods of `day_count` days or `month_count` months."""

    # Returns the name of the period that contains a date.
    format_name: Callable[[date, Calendar], str]
    day_count: int = 0
    month_count: int = 0
    # Whether the periods are aligned with the fiscal year instead of the calendar year.
    is_fiscal: bool = False

    def get_bounds(self, day: date, offset: int, calendar: Calendar) -> tuple[date, date]:
        """Return the first and last date of the period `offset` periods after that of `day`.

        Raise ValueError or OverflowError if that period is not within the years 1 to 9999.
        """
        if self.day_count:
            # Ordinal 1 is a Monday, so periods of seven days are ISO weeks.
            first_ordinal = ((day.toordinal() - 1) // self.day_count + offset) * self.day_count + 1
            last_ordinal = first_ordinal + self.day_count - 1
            return date.fromordinal(first_ordinal), date.fromordinal(last_ordinal)
        origin_month = calendar.fiscal_year_start if self.is_fiscal else 1
        month_index = 12 * day.year + day.month - 1
        month_index += offset * self.month_count - (day.month - origin_month) % self.month_count
        first_year, first_month_index = divmod(month_index, 12)
        last_year, last_month_index = divmod(month_index + self.month_count - 1, 12)
        first_date = date(first_year, first_month_index + 1, 1)
        _, last_day = monthrange(last_year, last_month_index + 1)
        return first_date, date(last_year, last_month_index + 1, last_day)


PERIOD_KINDS = {
    "day": PeriodKind(_format_day, day_count=1),
    "week": PeriodKind(_format_week, day_count=7),
    "month": PeriodKind(_format_month, month_count=1),
    "quarter": PeriodKind(_format_quarter, month_count=3),
    "year": PeriodKind(_format_year, month_count=12),
    "fiscalQuarter": PeriodKind(_format_fiscal_quarter, month_count=3, is_fiscal=True),
    "fiscalYear": PeriodKind(_format_fiscal_year, month_count=12, is_fiscal=True),
}
