"""The output types and the field of `Query.pipelineChange`."""

from datetime import datetime

import strawberry
from strawberry import ID
from strawberry.types.field import StrawberryField

from salesgraph.resolvers.pipeline_change import resolve_pipeline_change
from salesgraph.schema.types.builder import create_field
from salesgraph.schema.types.fields import Argument, register_enum, stored
from salesgraph.schema.types.records import Money
from salesgraph.storage.history.change_kinds import PipelineChangeKind

register_enum(
    PipelineChangeKind,
    "A cause of a change in the open pipeline. Only the states at `from` and `to` are compared.",
    CREATED="It entered the pipeline, and did not exist or was in the trash at `from`.",
    REOPENED="It entered the pipeline, and was won or lost at `from`.",
    ENTERED_FILTER="It entered the pipeline, and was open at `from` but did not match `filter`.",
    INCREASED="It is in the pipeline at both times, and its value rose, at the rates of `to`.",
    DECREASED="It is in the pipeline at both times, and its value fell, at the rates of `to`.",
    WON="It left the pipeline, and is won at `to`.",
    LOST="It left the pipeline, and is lost at `to`.",
    DELETED="It left the pipeline, and is deleted at `to`.",
    LEFT_FILTER="It left the pipeline, and is open at `to` but does not match `filter`.",
    EXCHANGE_RATE="It is in the pipeline at both times, and a new exchange rate changed the "
    "converted amount of its value at `from`. It can also be INCREASED or DECREASED.",
)


@strawberry.type(description="The initiatives that changed the open pipeline for one cause.")
class PipelineChangeBucket:
    kind: PipelineChangeKind = stored("The cause of the change.")
    count: int = stored("The number of initiatives.")
    amount: Money = stored("Their signed contribution to the change, in the org's currency.")
    initiative_ids: list[ID] = stored("The IDs of the initiatives, in creation order.")


@strawberry.type(
    description="The open pipeline at two times. `start` plus all `buckets` equals `end` exactly."
)
class PipelineChange:
    start: Money = stored("The total at `from`, in the org's currency at that date's rates.")
    end: Money = stored("The total at `to`, in the org's currency at that date's rates.")
    buckets: list[PipelineChangeBucket] = stored("One bucket for each kind, even if it is empty.")


def build_pipeline_change_field(filter_argument: Argument) -> StrawberryField:
    """Build `Query.pipelineChange` with one graph's initiative filter."""
    return create_field(
        "pipeline_change",
        PipelineChange,
        "Compares the open initiatives that match `filter` at two times, and attributes the "
        "difference to causes. Visibility is the caller's current one.",
        resolve_pipeline_change,
        [
            Argument("from", datetime, "The earlier time."),
            Argument("to", datetime | None, "The later time. Defaults to now."),
            filter_argument,
        ],
    )
