"""The resolver for `Query.pipelineChange`."""

from typing import Any

from salesgraph.errors import BadInputError
from salesgraph.resolvers.records import Column
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.model.scalars import format_instant, parse_instant_argument
from salesgraph.storage.query.columnar import load_array_libraries
lazy from salesgraph.storage.history import pipeline_change


async def resolve_pipeline_change(state: RequestState, _: Column, **arguments: Any) -> Column:
    await load_array_libraries()
    start_us = parse_instant_argument(arguments["from"], "from")
    end_us = parse_instant_argument(arguments.get("to"), "to")
    assert start_us is not None
    latest_start_us: int | None = end_us
    if latest_start_us is None:
        now_us = await state.snapshot.org_cache.clock.load_time()
        # The time of the last commit can be ahead of this worker's estimate of the clock.
        latest_start_us = max(now_us, state.snapshot.at_commit.timestamp)
    if start_us > latest_start_us:
        raise BadInputError(
            f"The range is reversed: `from` ({format_instant(start_us)}) is after "
            f"{'the current time' if end_us is None else '`to`'} "
            f"({format_instant(latest_start_us)}).",
            field="from",
        )
    change = await pipeline_change.compute_pipeline_change(
        state.snapshot, state.access, start_us, end_us, arguments.get("filter")
    )
    return [change]
