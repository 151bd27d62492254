"""Resolvers for the org's exchange rates."""

from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.model.rate_history import RateHistory
from salesgraph.storage.model.records import Org
from salesgraph.storage.model.traits import ExchangeRates
from salesgraph.storage.query.periods import load_today


async def resolve_current_rates(state: RequestState, orgs: list[Org]) -> list[ExchangeRates]:
    """Return today's rates. They differ from the stored ones once a scheduled rate applies."""
    return [
        org.exchange_rate_history.get_rates(await load_today(state.snapshot), org.exchange_rates)
        if org.exchange_rate_history
        else org.exchange_rates
        for org in orgs
    ]


async def resolve_rate_history(_: RequestState, orgs: list[Org]) -> list[RateHistory]:
    return [
        org.exchange_rate_history or RateHistory.from_first_rates(org.exchange_rates)
        for org in orgs
    ]
