"""The inputs that specify a range of dates. `storage/query/periods.py` resolves their values."""

from datetime import date

from salesgraph.schema.types.builder import create_input_type
from salesgraph.schema.types.fields import Argument, register_enum
from salesgraph.storage.query.periods import PeriodUnit

register_enum(
    PeriodUnit,
    "A kind of calendar period, as in `groups`. Periods are in the org's time zone.",
    DAY="A calendar day.",
    WEEK="An ISO week, from Monday to Sunday.",
    MONTH="A calendar month.",
    QUARTER="A calendar quarter.",
    YEAR="A calendar year.",
    FISCAL_QUARTER="A quarter of the org's fiscal year.",
    FISCAL_YEAR="A fiscal year, which starts in the org's `fiscalYearStart` month.",
)

DateRange = create_input_type(
    "DateRange",
    "A range of dates. Both bounds are inclusive.",
    [Argument("from", date, "The first date."), Argument("to", date, "The last date.")],
)

RelativeDateRange = create_input_type(
    "RelativeDateRange",
    "An inclusive range of periods, as offsets from the current one: 0 contains today, and -1 "
    "precedes it. The last 30 days are `{ unit: DAY, from: -29, to: 0 }`. "
    "A filter may omit either offset. A `Period` requires both.",
    [
        Argument("unit", PeriodUnit, "The kind of period that the offsets count."),
        Argument("from", int | None, "The offset of the first period. Omit it for no lower bound."),
        Argument("to", int | None, "The offset of the last period. Omit it for no upper bound."),
    ],
)

Period = create_input_type(
    "Period",
    "The dates that a report covers. Specify exactly one field.",
    [
        Argument("dates", DateRange | None, "Fixed dates."),
        Argument("within", RelativeDateRange | None, "Periods relative to today."),
    ],
    one_of=True,
)
