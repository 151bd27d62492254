"""Resolvers for `viewerCanUpdate` and `viewerCanDelete`."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

from salesgraph.resolvers.records import Column
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.sharing import capabilities
from salesgraph.storage.transactions.read_transaction import ReadTransaction

type _RecordFilter = Callable[
    [ReadTransaction, Access, RecordType, Sequence[Record]], Awaitable[list[Record]]
]


async def resolve_viewer_can_update(state: RequestState, records: list[Record]) -> Column:
    return await _resolve_capability(state, records, capabilities.filter_updatable)


async def resolve_viewer_can_delete(state: RequestState, records: list[Record]) -> Column:
    return await _resolve_capability(state, records, capabilities.filter_deletable)


async def _resolve_capability(
    state: RequestState, records: list[Record], filter_allowed: _RecordFilter
) -> Column:
    if state.read_only:
        return [False] * len(records)
    records_by_type = defaultdict(list)
    for record in records:
        records_by_type[state.snapshot.model.get_type(record.id)].append(record)
    allowed_ids = {
        record.id
        for record_type, type_records in records_by_type.items()
        for record in await filter_allowed(state.snapshot, state.access, record_type, type_records)
    }
    return [record.id in allowed_ids for record in records]
