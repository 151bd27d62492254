"""The output types and the root field of the funnel report."""

from decimal import Decimal

import strawberry
from strawberry.types.field import StrawberryField

from salesgraph.resolvers.funnel import resolve_funnel
from salesgraph.schema.types.builder import create_field
from salesgraph.schema.types.fields import Argument, stored
from salesgraph.schema.types.periods import Period
from salesgraph.schema.types.records import Stage


@strawberry.type(description="The results of one stage of a funnel.")
class FunnelStage:
    stage: Stage = stored("The stage.")
    entered_count: int = stored(
        "The number of initiatives that have ever been in this stage or a later one other than "
        "`LOST`. Each counts once, even if it returned to an earlier stage or was reopened."
    )
    advanced_count: int = stored(
        "The number of initiatives that entered the next stage. Always 0 for `WON`."
    )
    conversion_rate: Decimal | None = stored(
        "`advancedCount` divided by `enteredCount`, to four decimal places. "
        "Null if `enteredCount` is 0, and for `WON`."
    )
    median_days: Decimal | None = stored(
        "The median duration of the completed stays in this stage whose start is known, in days "
        "of 24 hours, to four decimal places. Null if there are none, and for `WON`."
    )


@strawberry.type(description="The progress of a period's initiatives through the stages.")
class Funnel:
    excluded_count: int = stored(
        "The number of initiatives that were already closed when first stored. "
        "Their path is unknown, so they count in no stage."
    )
    stages: list[FunnelStage] = stored("`PROSPECT`, `QUALIFIED`, `PROPOSAL` and `WON`, in order.")


def build_funnel_field(filter_argument: Argument) -> StrawberryField:
    """Build `Query.funnel` with one graph's initiative filter."""
    period_description = "Selects the initiatives whose `startDate`, or else `createdAt`, is in it."
    return create_field(
        "funnel",
        Funnel,
        "Follows the visible initiatives that started in a period through the stages, until now. "
        "`filter` applies to their current values.",
        resolve_funnel,
        [Argument("period", Period, period_description), filter_argument],
    )
