"""The resolver of `Query.funnel`."""

from typing import Any

from salesgraph.resolvers.records import Column
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.query.columnar import load_array_libraries
from salesgraph.storage.query.filters.resolution import resolve_filter
from salesgraph.storage.query.periods import resolve_period
lazy from salesgraph.storage.history.funnel import compute_funnel


async def resolve_funnel(
    state: RequestState, _: Column, period: dict[str, Any], filter: dict[str, Any] | None = None
) -> Column:
    await load_array_libraries()
    snapshot, access = state.snapshot, state.access
    first_date, last_date = await resolve_period(snapshot, period)
    record_filter = await resolve_filter(snapshot, access, snapshot.model.initiative, filter)
    return [await compute_funnel(snapshot, access, first_date, last_date, record_filter)]
