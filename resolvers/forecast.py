"""Resolvers for `Query.forecast` and the fields of its totals."""

from operator import attrgetter
from typing import Any

from salesgraph.resolvers.records import Column, Resolver
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.query.columnar import load_array_libraries
from salesgraph.storage.query.periods import resolve_period
lazy from salesgraph.storage.query.aggregation.forecast import compute_forecast


async def resolve_forecast(state: RequestState, _: Column, period: dict[str, Any]) -> Column:
    first_date, last_date = await resolve_period(state.snapshot, period)
    await load_array_libraries()
    return [await compute_forecast(state.snapshot, state.access, first_date, last_date)]


def build_total_resolver(name: str) -> Resolver:
    """Build the resolver of the `ForecastTotals` attribute `name`, whose value may be an error."""
    get_value = attrgetter(name)

    async def resolve(state: RequestState, parents: Column) -> Column:
        await state.snapshot.usage.yield_periodically(len(parents))
        return list(map(get_value, parents))

    return resolve
