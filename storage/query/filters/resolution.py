"""Parses a filter for one request, with the values that `within`, `isMe` and `inMyTeam` need."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from salesgraph.errors import BadInputError
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query import periods
from salesgraph.storage.query.filters import parser
from salesgraph.storage.query.filters.parser import FilterContext, MissingContextError
from salesgraph.storage.query.filters.tree import Filter
from salesgraph.storage.transactions.hierarchies import load_subtree_ids
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# Returns the ids of a rep and all reps under them.
type TeamLoader = Callable[[str], Awaitable[Collection[str]]]


async def resolve_filter(
    snapshot: ReadTransaction,
    access: Access,
    record_type: RecordType,
    data: dict[str, Any] | None,
    load_team_ids: TeamLoader | None = None,
) -> Filter:
    """Return the filter tree for the `filter` argument `data`. It is valid only for this request.

    A value is loaded only if a condition uses it, so that the response depends on nothing else.
    `load_team_ids` replaces today's reporting lines for `inMyTeam`.
    """
    context = FilterContext()
    while True:
        try:
            return parser.parse_filter(record_type, data, snapshot.org_cache.limits, context)
        except MissingContextError as error:
            condition_name = error.condition_name
        context = await _extend_context(snapshot, access, context, condition_name, load_team_ids)


async def _extend_context(
    snapshot: ReadTransaction,
    access: Access,
    context: FilterContext,
    condition_name: str,
    load_team_ids: TeamLoader | None,
) -> FilterContext:
    if condition_name == parser.WITHIN:
        today = await periods.load_today(snapshot)
        return replace(context, today=today, calendar=await periods.load_calendar(snapshot))
    if access.rep_id is None:
        raise BadInputError(
            f"`{condition_name}` needs a calling rep, and there is none. "
            "Filter by the rep's `id` or `email` instead.",
            field="filter",
        )
    if condition_name == parser.IS_ME:
        return replace(context, caller_ids=frozenset([access.rep_id]))
    load_team_ids = load_team_ids or partial(load_subtree_ids, snapshot, snapshot.model.rep)
    team_ids = await load_team_ids(access.rep_id)
    return replace(context, team_ids=frozenset(team_ids))
