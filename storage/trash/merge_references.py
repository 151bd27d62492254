"""Moves the references to a merge's sources, in the merge's commit or in batches before it.

The commit that moves a reference also stores a moved link for its source. A source stays live until
nothing refers to it, so an interrupted merge leaves valid data and resumes with what remains.
"""

import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from salesgraph.errors import NotFoundError
from salesgraph.limits import RequestUsage
from salesgraph.storage.cache import readers
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.types import Reference
from salesgraph.storage.records import operations
from salesgraph.storage.records.maxmemory import reject_at_maxmemory
from salesgraph.storage.records.pending_links import PendingLink, load_links, store_links
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.batching import BatchSizer
from salesgraph.storage.transactions.commit import CommitHooks, Committer
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import link_jobs, relinking

# A reference to a source, and the id of the record that has it.
type Referrer = tuple[Reference, str]


class ReferenceMover:
    """Moves the references of one merge. It keeps no state of a transaction."""

    def __init__(
        self, transaction: WriteTransaction, target: Document, sources: Sequence[Document]
    ) -> None:
        self._record_type = transaction.model.get_type(target["id"])
        self._target = RecordKey.from_document(target)
        self._sources = {source["id"]: RecordKey.from_document(source) for source in sources}
        self._lists = [
            (reference, keys.get_referrers_key(reference, source_id))
            for source_id in self._sources
            for reference in self._record_type.lists.values()
        ]

    async def move_all(self, transaction: WriteTransaction) -> int:
        """Move every reference, or defer the commit until batches have. Return their number.

        The number includes the references that earlier commits of this merge moved.
        """
        lists = await transaction.snapshot.load(readers.LIST, [key for _, key in self._lists])
        # For a long list, the reader returns only its length.
        referrer_count = sum(ids if isinstance(ids, int) else len(ids) for ids in lists)
        referrer_count -= len(self._find_referrers(transaction, list(self._sources)))
        ancestor_ids = await self._load_ancestor_ids(transaction, self._target.id)
        await transaction.load(ancestor_ids, include_nested=True)
        ancestor_referrers = self._find_referrers(
            transaction, [record_id for record_id in ancestor_ids if record_id not in self._sources]
        )
        max_count = transaction.limits.max_write_records - len(self._sources) - 1
        max_count = max(min(max_count, link_jobs.LINKS_PER_COMMIT), len(ancestor_referrers))
        if referrer_count <= max_count:
            await self._move_batch(await self._load_referrers(transaction.snapshot), transaction)
        else:
            await self._move_batch(ancestor_referrers, transaction)
            hooks = transaction.get_state(CommitHooks)
            hooks.instead_of_commit = partial(self._move_and_retry, transaction, set(ancestor_ids))
        links, _ = await load_links(
            _begin_unlimited_read(transaction), list(self._sources.values()), sys.maxsize
        )
        return referrer_count + sum(link.moved_to == self._target for link in links)

    async def is_in_merged_subtree(self, transaction: WriteTransaction, record_id: str) -> bool:
        """Return whether `record_id` is the target, a source, or a descendant of one of them."""
        ancestor_ids = await self._load_ancestor_ids(transaction, record_id)
        return self._target.id in ancestor_ids or not self._sources.keys().isdisjoint(ancestor_ids)

    async def _load_ancestor_ids(self, transaction: WriteTransaction, record_id: str) -> list[str]:
        """Return `record_id` followed by its ancestors in the type's hierarchy, if it has one."""
        ancestor_ids = {record_id: None}
        while hierarchy := self._record_type.hierarchy:
            record_id = (await transaction.get(record_id) or {}).get(hierarchy.field.name, "")
            if not record_id or record_id in ancestor_ids:
                break
            ancestor_ids[record_id] = None
        return list(ancestor_ids)

    def _find_referrers(
        self, transaction: WriteTransaction, record_ids: Sequence[str]
    ) -> list[Referrer]:
        """Return the references to a source among the loaded `record_ids` of the merged type."""
        return [
            (reference, record_id)
            for record_id in record_ids
            for reference in self._record_type.references.values()
            if (transaction.records[record_id] or {}).get(reference.field.name) in self._sources
        ]

    async def _load_referrers(self, snapshot: ReadTransaction) -> list[Referrer]:
        """Return the references to the sources. Those between sources go to the trash unchanged."""
        id_lists = await loading.load_list_ids(snapshot, [key for _, key in self._lists])
        return [
            (reference, referrer_id)
            for (reference, _), referrer_ids in zip(self._lists, id_lists)
            for referrer_id in referrer_ids
            if referrer_id not in self._sources
        ]

    async def _move_and_retry[T](
        self,
        planned: WriteTransaction,
        excluded_ids: set[str],
        committer: Committer,
        retry_write: Callable[[], Awaitable[T]],
    ) -> T:
        """Move the references in batches, then retry the valid but uncommitted `planned`."""

        async def plan_batch(batch: list[Referrer], transaction: WriteTransaction) -> None:
            reject_at_maxmemory(transaction)
            await self._move_batch(batch, transaction)

        async def commit_moves(batch: list[Referrer], usage: RequestUsage) -> None:
            await link_jobs.commit_batch(committer, planned, partial(plan_batch, batch), usage)

        with link_jobs.suspend_deadline(planned.snapshot.usage):
            referrers = await self._load_referrers(_begin_unlimited_read(planned))
            referrers = [referrer for referrer in referrers if referrer[1] not in excluded_ids]
            sizer = BatchSizer(min(link_jobs.LINKS_PER_COMMIT, planned.limits.max_write_records))
            async for _ in sizer.process_items(referrers, commit_moves):
                pass
        planned.snapshot.prepare_retry()
        return await retry_write()

    async def _move_batch(
        self, referrers: Sequence[Referrer], transaction: WriteTransaction
    ) -> None:
        """Move those of `referrers` that still refer to a source."""
        merged_keys = [self._target, *self._sources.values()]
        await transaction.load([key.id for key in merged_keys])
        for key in merged_keys:
            if (transaction.records[key.id] or {}).get("seq") != key.seq:
                raise NotFoundError(f"{key.id} was deleted or merged during this merge.")
        await transaction.load([referrer_id for _, referrer_id in referrers], include_nested=True)
        new_parents = await self._find_new_parents(transaction)
        links = []
        for reference, referrer_id in referrers:
            name = reference.field.name
            old_record = transaction.records[referrer_id] or {}
            source = self._sources.get(old_record.get(name, ""))
            if source is None:
                continue
            moved_to: RecordKey | None = self._target
            if reference is self._record_type.hierarchy:
                moved_to = new_parents.get(referrer_id, moved_to)
            record = dict(old_record)
            if moved_to:
                record[name] = moved_to.id
            else:
                del record[name]
            if referrer_id not in transaction.before:
                operations.mark_updated(transaction, record)
            await relinking.replace_record(transaction, old_record, record)
            referrer = RecordKey.from_document(record)
            links.append(PendingLink(source, referrer, name, record["version"], True, moved_to))
        store_links(transaction, links)

    async def _find_new_parents(self, transaction: WriteTransaction) -> dict[str, RecordKey | None]:
        """Return, for the target and each of its ancestors, the nearest ancestor that remains.

        Moving one of them from a source to the target would create a cycle.
        """
        new_parents: dict[str, RecordKey | None] = {}
        parent: RecordKey | None = None
        for record_id in reversed(await self._load_ancestor_ids(transaction, self._target.id)):
            record = transaction.records[record_id]
            if record and record_id not in self._sources:
                new_parents[record_id] = parent
                parent = RecordKey.from_document(record)
        return new_parents


def _begin_unlimited_read(transaction: WriteTransaction) -> ReadTransaction:
    """Begin a read outside the request's limits, for values whose size depends on stored data."""
    return ReadTransaction(transaction.snapshot.org_cache, RequestUsage(None))
