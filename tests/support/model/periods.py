"""The `within` operator, computed from period numbers instead of period bounds."""

from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo


def get_period_number(day, unit, fiscal_year_start):
    """Return a number that is one greater for each successive period of `unit`."""
    if unit == "DAY":
        return day.toordinal()
    if unit == "WEEK":
        return (day.toordinal() - day.weekday()) // 7
    first_month = fiscal_year_start if unit.startswith("FISCAL") else 1
    month_count = {"MONTH": 1, "QUARTER": 3, "YEAR": 12}[unit.removeprefix("FISCAL_")]
    return (12 * day.year + day.month - first_month) // month_count


def get_period_offset(model, value, unit):
    """Return the number of periods from today to `value`, the text of a Date or a DateTime."""
    org = model.records.get("org:1", {})
    zone, fiscal_year_start = ZoneInfo(org.get("timeZone", "UTC")), org.get("fiscalYearStart", 1)
    day = datetime.fromisoformat(value).astimezone(zone).date() if "T" in value else date.fromisoformat(value)
    today = datetime.now(UTC).astimezone(zone).date()
    return get_period_number(day, unit, fiscal_year_start) - get_period_number(today, unit, fiscal_year_start)


def is_within(model, value, relative_range):
    if value is None:
        return False
    offset = get_period_offset(model, value, relative_range["unit"])
    return relative_range.get("from", offset) <= offset <= relative_range.get("to", offset)
