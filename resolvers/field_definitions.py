"""Resolvers for the computed fields of `FieldDefinition`."""

from salesgraph.resolvers.records import Column
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.query.columnar import load_array_libraries
lazy from salesgraph.storage.query.invalid_values import count_invalid_records


async def resolve_invalid_count(state: RequestState, definitions: Column) -> Column:
    await load_array_libraries()
    return await count_invalid_records(state.snapshot, state.access, definitions)
