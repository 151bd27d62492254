"""The output types and the root field of the forecast."""

from decimal import Decimal
from typing import Any

import strawberry

from salesgraph.execution.batches import allow_partial_failure
from salesgraph.resolvers.forecast import build_total_resolver, resolve_forecast
from salesgraph.schema.types.builder import create_field
from salesgraph.schema.types.fields import Argument, resolved_field, stored
from salesgraph.schema.types.periods import Period
from salesgraph.schema.types.records import Money, Rep


def _create_total_field(name: str, description: str) -> Any:
    """Declare a field that fails only for the reps whose value needs a missing exchange rate."""
    return resolved_field(description, allow_partial_failure(build_total_resolver(name)))


@strawberry.type(
    description="The totals of a rep or a team for a period, in the org's currency. Ratios have "
    "four decimal places. A field that depends on a missing exchange rate is null, with an error."
)
class ForecastTotals:
    quota: Money | None = _create_total_field(
        "quota",
        "The sum of the quotas, or 0 without any. A quota that overlaps the period in part counts "
        "by its share of days, rounded to two decimal places.",
    )
    won: Money | None = _create_total_field(
        "won", "The value of the `WON` initiatives whose `closeDate` is in the period."
    )
    open: Money | None = _create_total_field(
        "open", "The value of the open initiatives whose `dueDate` is in the period."
    )
    weighted: Money | None = _create_total_field(
        "weighted",
        "`open`, with each initiative weighted by its win probability, as in `weightedSum`.",
    )
    attainment: Decimal | None = _create_total_field(
        "attainment", "`won` divided by `quota`. Null unless `quota` is positive."
    )
    coverage: Decimal | None = _create_total_field(
        "coverage",
        "`open` divided by the remaining quota, `quota` minus `won`. Null unless that is positive.",
    )
    win_rate: Decimal | None = stored(
        "The number of won initiatives divided by the number of won and lost initiatives, of those "
        "whose `closeDate` is in the period. Null if there are none."
    )


@strawberry.type(description="The forecast of one rep and of their team.")
class RepForecast:
    rep: Rep = stored("The rep.")
    own: ForecastTotals = stored("The totals of the rep's own initiatives and quotas.")
    team: ForecastTotals = stored(
        "The totals of the rep and all their current direct and indirect reports."
    )


FORECAST_FIELD = create_field(
    "forecast",
    list[RepForecast],
    "Compares won and open initiatives with quotas, for the caller and each of their direct and "
    "indirect reports. An admin gets every rep. The caller is first, and the other reps follow in "
    "depth-first order of the hierarchy.",
    resolve_forecast,
    [Argument("period", Period, "The dates that the forecast covers.")],
)
