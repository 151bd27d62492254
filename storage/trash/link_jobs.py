"""Clears or sets the references to a record in batches, when they do not fit in one commit.

A delete unlinks first and deletes its target last. A restore inserts its target first and
relinks afterwards. So no commit leaves a reference to a missing record. Each cleared reference is
stored as a pending link in the commit that clears it, and `keys.LINK_JOBS` lists the targets with
a job in progress. Relinking a live target therefore both rolls back an unfinished delete and
completes an unfinished restore.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import batched
from time import monotonic

from salesgraph.errors import UnavailableError
from salesgraph.limits import RequestUsage
from salesgraph.storage.cache import readers
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.model import keys
from salesgraph.storage.model.types import Reference
from salesgraph.storage.records import weak_references
from salesgraph.storage.records.maxmemory import allow_at_maxmemory
from salesgraph.storage.records.pending_links import store_links
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.batching import BatchSizer
from salesgraph.storage.transactions.commit import CommitHooks, Committer
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import relinking

LINKS_PER_COMMIT = 500
# A job without a commit for this long is presumed abandoned by a crashed process.
JOB_TIMEOUT_SECONDS = 5


@contextmanager
def suspend_deadline(usage: RequestUsage) -> Iterator[None]:
    """Exclude the block from the request's timeout, since its duration depends on stored data."""
    started_at = monotonic()
    try:
        yield
    finally:
        usage.deadline += monotonic() - started_at


def schedule_unlinks(transaction: WriteTransaction) -> None:
    """Defer the commit until the deferred unlinks have run. A pre-commit step."""
    transaction.get_state(CommitHooks).instead_of_commit = partial(_unlink_and_retry, transaction)


def schedule_relinks(transaction: WriteTransaction) -> None:
    """Schedule the remaining links of a restore to be set after its commit. A pre-commit step."""
    targets = transaction.get_state(relinking.DeferredRelinks).targets
    transaction.get_state(CommitHooks).after_commit = partial(
        run_relink_jobs, origin=transaction, targets=targets
    )


async def _unlink_and_retry[T](
    planned: WriteTransaction, committer: Committer, retry_write: Callable[[], Awaitable[T]]
) -> T:
    """Run the deferred unlinks of the valid but uncommitted `planned`, then retry its write.

    If the retry fails, as after a concurrent update, the links are set again.
    """
    snapshot = planned.snapshot
    deferred_unlinks = planned.get_state(weak_references.DeferredUnlinks).targets_by_reference
    try:
        with suspend_deadline(snapshot.usage):
            for reference, targets in deferred_unlinks:
                await _unlink_all(committer, planned, reference, targets)
        snapshot.prepare_retry()
        return await retry_write()
    finally:
        # If Redis is unavailable, `recover_jobs` completes the relinking later.
        with suppress(UnavailableError):
            for _, targets in deferred_unlinks:
                await run_relink_jobs(committer, planned, targets)


async def _unlink_all(
    committer: Committer, planned: WriteTransaction, reference: Reference, targets: list[RecordKey]
) -> None:
    list_keys = [keys.get_referrers_key(reference, target.id) for target in targets]
    snapshot = ReadTransaction(planned.snapshot.org_cache, RequestUsage(None))
    referrer_id_lists = await loading.load_list_ids(snapshot, list_keys)
    # Skip the records that the write itself changes: its retry must find them unmodified.
    pairs = [
        (referrer_id, target)
        for target, referrer_ids in zip(targets, referrer_id_lists)
        for referrer_id in referrer_ids
        if referrer_id not in planned.before
    ]

    async def commit_unlinks(batch: list[tuple[str, RecordKey]], usage: RequestUsage) -> None:
        await commit_batch(committer, planned, partial(_unlink_batch, reference, batch), usage)

    sizer = BatchSizer(min(LINKS_PER_COMMIT, planned.limits.max_write_records))
    async for _ in sizer.process_items(pairs, commit_unlinks):
        pass


async def _unlink_batch(
    reference: Reference, pairs: Sequence[tuple[str, RecordKey]], transaction: WriteTransaction
) -> None:
    await transaction.load([referrer_id for referrer_id, _ in pairs], include_nested=True)
    live_targets = await _filter_live(transaction, [target for _, target in pairs])
    pending_links = []
    for referrer_id, target in pairs:
        referrer = transaction.records[referrer_id]
        if target in live_targets and referrer and referrer.get(reference.field.name) == target.id:
            link = weak_references.unlink_referrer(transaction, reference, referrer, target)
            pending_links.append(link)
    store_links(transaction, pending_links)
    relinking.mark_link_jobs(transaction, live_targets)


async def run_relink_jobs(
    committer: Committer, origin: WriteTransaction, targets: Sequence[RecordKey]
) -> None:
    """Apply every pending link of the live `targets` as the actor of `origin`, and end the jobs."""

    async def commit_relinks(
        batch: list[RecordKey], max_count: int, usage: RequestUsage
    ) -> list[RecordKey]:
        return await commit_batch(
            committer, origin, partial(_relink_batch, batch, max_count), usage
        )

    sizer = BatchSizer(max(1, min(LINKS_PER_COMMIT, origin.limits.max_write_records // 2)))
    with suspend_deadline(origin.snapshot.usage):
        for batch in batched(targets, LINKS_PER_COMMIT, strict=False):
            unfinished_targets = list(batch)
            while unfinished_targets:
                unfinished_targets = await sizer.run_batch(
                    partial(commit_relinks, unfinished_targets)
                )


async def _relink_batch(
    targets: list[RecordKey], max_count: int, transaction: WriteTransaction
) -> list[RecordKey]:
    """Set up to `max_count` links to `targets`. Return those that still have pending links."""
    live_targets = sorted(await _filter_live(transaction, targets))
    unfinished_targets = await relinking.relink_targets(transaction, live_targets, max_count)
    finished_members = [target.member for target in set(targets).difference(unfinished_targets)]
    transaction.commands.add_variadic("HDEL", keys.LINK_JOBS, finished_members)
    relinking.mark_link_jobs(transaction, unfinished_targets)
    return unfinished_targets


async def _filter_live(
    transaction: WriteTransaction, record_keys: Sequence[RecordKey]
) -> set[RecordKey]:
    await transaction.load(record_key.id for record_key in record_keys)
    return {
        record_key
        for record_key in record_keys
        if (record := transaction.records[record_key.id]) and record["seq"] == record_key.seq
    }


async def commit_batch[T](
    committer: Committer,
    origin: WriteTransaction,
    plan: Callable[[WriteTransaction], Awaitable[T]],
    usage: RequestUsage,
) -> T:
    """Commit `plan` as the actor of `origin`, outside the read limits of its request."""
    snapshot = ReadTransaction(origin.snapshot.org_cache, usage)

    async def run_attempt() -> tuple[WriteTransaction, T]:
        transaction = WriteTransaction(snapshot, origin.access, origin.via)
        allow_at_maxmemory(transaction)
        return transaction, await plan(transaction)

    return await committer.run_transaction(snapshot, run_attempt)


async def recover_jobs(committer: Committer, origin: WriteTransaction) -> None:
    """Relink the targets of the jobs whose process crashed, as the actor of `origin`."""
    org_cache = origin.snapshot.org_cache
    jobs = await _load_jobs(origin.snapshot)
    if not jobs:
        return
    await asyncio.sleep(JOB_TIMEOUT_SECONDS)
    await org_cache.catch_up()
    current_jobs = await _load_jobs(ReadTransaction(org_cache, RequestUsage(None)))
    abandoned_jobs = jobs.items() & current_jobs.items()
    targets = [RecordKey.parse_member(member) for member, _ in abandoned_jobs]
    await run_relink_jobs(
        committer, origin, [target for target in targets if origin.model.find_type(target.id)]
    )


async def _load_jobs(snapshot: ReadTransaction) -> dict[str, str]:
    (jobs,) = await snapshot.load(readers.FIELDS, [keys.LINK_JOBS])
    return jobs or {}
