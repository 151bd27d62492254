"""The resolver of `copyInitiative`."""

from functools import partial

from salesgraph.resolvers.mutations import MutationResult
from salesgraph.resolvers.records import Column
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.records.copies import copy_initiative
from salesgraph.storage.records.operations import RecordInput


async def resolve_copy_initiative(
    state: RequestState,
    _: Column,
    id: str,
    shift_days: int,
    input: RecordInput | None = None,
    idempotency_key: str | None = None,
) -> Column:
    patch = input or {}
    plan = partial(copy_initiative, source_id=id, patch=patch, shift_days=shift_days)
    copy_id = await state.write(plan, idempotency_key, ("copy", id, patch, shift_days))
    return [MutationResult(copy_id, [])]
