"""The resolver of `mergeCustomers` and `mergeContacts`."""

from functools import partial

from salesgraph.resolvers.mutations import MutationResult
from salesgraph.resolvers.records import Column, Resolver
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.records.operations import RecordInput
from salesgraph.storage.trash.merge import merge_records


class MergeResult(MutationResult):
    """The value of a merge payload."""

    moved_count: int = 0


def build_merge_resolver(record_type: RecordType) -> Resolver:
    async def resolve_merge(
        state: RequestState,
        _: Column,
        target_id: str,
        source_ids: list[str],
        dry_run: bool,
        input: RecordInput | None = None,
        idempotency_key: str | None = None,
    ) -> Column:
        plan = partial(
            merge_records,
            record_type=record_type,
            target_id=target_id,
            source_ids=source_ids,
            data=input or {},
        )
        if dry_run:
            record_id, moved_count = await state.dry_run_write(plan)
        else:
            request = "merge", record_type.key, target_id, source_ids, input or {}
            record_id, moved_count = await state.write(plan, idempotency_key, request)
        return [MergeResult(record_id, [], moved_count=moved_count)]

    return resolve_merge


def resolve_moved_count(_state: RequestState, results: list[MergeResult]) -> Column:
    return [result.moved_count for result in results]
