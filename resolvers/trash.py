"""Resolvers for `trash`, `restore` and `erase`."""

from functools import partial

from msgspec import Struct

from salesgraph.resolvers.history import load_actors
from salesgraph.resolvers.mutations import MutationResult
from salesgraph.resolvers.pages import Edge, Page, decode_cursor, encode_cursor
from salesgraph.resolvers.records import Column
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.commit_steps import COMMITTER
from salesgraph.storage.history import trashed_records
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.model import salesforce_ids
from salesgraph.storage.query.list_query import resolve_page_size
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import listing, unlinked_records
from salesgraph.storage.trash.erase import erase_record
from salesgraph.storage.trash.external_id_index import ensure_trash_index
from salesgraph.storage.trash.link_jobs import suspend_deadline
from salesgraph.storage.trash.restore import restore_record
from salesgraph.storage.trash.unmerge import can_undo_merge, resume_undo

# The number of deletions per read when computing `totalCount`.
COUNT_BATCH_SIZE = 5000


class Deletion(Struct):
    """An item in the trash: a deleted record and the descendants deleted with it."""

    record_id: str
    name: str
    deleted_at: int
    actor_id: str | None
    record_count: int

    @classmethod
    def from_trash_entry(cls, entry: trashed_records.TrashedRecord) -> Deletion:
        deleted_at = entry.timestamp_us // 1000 * 1000
        return cls(
            entry.record_key.id,
            entry.record["name"],
            deleted_at,
            entry.actor_id,
            entry.record_count,
        )


class RestoreResult(Struct):
    """The value of the `restore` payload."""

    record_id: str
    restored_ids: list[str]


async def resolve_trash(
    state: RequestState, _: Column, first: int | None = None, after: str | None = None
) -> Column:
    state.mark_untracked("trash")
    limit = resolve_page_size(first, state.limits)
    before = None if after is None else decode_cursor("trash", str, after)
    entries, next_position = await listing.load_restorable_page(
        state.snapshot, state.access, before, limit
    )
    edges = [
        Edge(Deletion.from_trash_entry(entry), encode_cursor("trash", entry.deletion_member))
        for entry in entries
    ]
    resume_cursor = encode_cursor("trash", next_position) if next_position else None
    has_next_page = next_position is not None
    has_previous_page = after is not None
    count_deletions = partial(_count_deletions, state)
    return [Page(edges, has_next_page, has_previous_page, count_deletions, resume_cursor)]


async def _count_deletions(state: RequestState) -> int:
    deletion_count = 0
    next_position = None
    while True:
        entries, next_position = await listing.load_restorable_page(
            state.snapshot, state.access, next_position, COUNT_BATCH_SIZE
        )
        deletion_count += len(entries)
        if next_position is None:
            return deletion_count


async def resolve_deleted_by(state: RequestState, deletions: list[Deletion]) -> Column:
    actions = [(deletion.actor_id, deletion.deleted_at) for deletion in deletions]
    return await load_actors(state, actions)


async def resolve_restore(
    state: RequestState, _: Column, id: str, idempotency_key: str | None = None
) -> Column:
    plan = partial(restore_record, record_id=id)
    restored_ids = await state.write(plan, idempotency_key, ("restore", id))
    if idempotency_key is not None and can_undo_merge(state.snapshot.model, state.access, id):
        # The first commit of an undo stores the result, so a retry does not run `plan`.
        await state.write(partial(resume_undo, record_id=id))
    return [RestoreResult(id, restored_ids)]


async def resolve_erase(state: RequestState, _: Column, id: str, cascade: bool) -> Column:
    with suspend_deadline(state.usage):
        await ensure_trash_index(COMMITTER, state.snapshot.org_cache)

    async def plan(transaction: WriteTransaction) -> tuple[list[str], list[RecordKey]]:
        state.authorize_administration("erase records")
        return await erase_record(transaction, id, cascade, salesforce_ids.get_alternate_form)

    return [MutationResult(None, *await state.write(plan))]


async def resolve_unlinked_ids(state: RequestState, results: list[MutationResult]) -> Column:
    org_cache = state.snapshot.org_cache
    column: Column = []
    with suspend_deadline(state.usage):
        for result in results:
            referrers = result.unlinked_keys
            if referrers is None:
                referrers = await unlinked_records.load_referrers_of_deleted(
                    org_cache, result.deleted_ids
                )
            column.append(
                await unlinked_records.filter_readable_ids(org_cache, state.access, referrers)
            )
    return column
