"""Optimistic commits: plan a write on a snapshot, commit it, and retry after a conflict."""

from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

import msgspec

from salesgraph.errors import UnavailableError, UnknownOrgError
from salesgraph.storage.cache.org_cache import STORAGE_FORMAT, Commit
from salesgraph.storage.model import keys
from salesgraph.storage.model.access_policy import OPERATOR
from salesgraph.storage.redis import errors
from salesgraph.storage.redis.server import Script
from salesgraph.storage.transactions.commit_groups import CommitArguments, CommitReply, send_commit
from salesgraph.storage.transactions.hashes import Hashes
from salesgraph.storage.transactions.lease import WriteLease
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction

COMMIT_SCRIPT = Script("commit")
# For the commits that `is_allowed_at_maxmemory` accepts.
ALLOW_OOM_COMMIT_SCRIPT = Script("commit", "allow-oom")
# Sync cursors are guaranteed to stay valid for 30 days.
TOMBSTONE_MICROSECONDS = 35 * 86_400 * 10**6
# A commit that writes more hashes than this caches none of them. Readers cache what they need.
MAX_CACHED_HASHES = 64

_encode = msgspec.json.Encoder().encode


class PreCommitStep(NamedTuple):
    """Completes a planned transaction. `storage/commit_steps.py` lists the steps in order."""

    run: Callable[[WriteTransaction], Awaitable[None] | None]
    # If set, the step runs only for a transaction that has a state of this class.
    state_type: type | None = None


class _CommitPlan(msgspec.Struct, omit_defaults=True, gc=False):
    """The plan that `commit.lua` receives and documents."""

    format: int
    record_count: int
    last_seq: int
    retention_us: int
    event_references: str
    commands: list[list[str]]
    sync_changes: list[tuple[str, list[str], list[str]]]
    scrubs_log: bool = False
    revoked_partitions: dict[str, bool] = {}
    incomplete_marker: str | None = None


class CommitHooks:
    """The transaction state by which a step adds work that needs commits of its own."""

    # Replaces the commit of a valid transaction. Its second argument plans and commits the write
    # again, and it returns that result.
    instead_of_commit: Callable[[Committer, Callable[[], Awaitable[Any]]], Awaitable[Any]] | None
    after_commit: Callable[[Committer], Awaitable[None]] | None

    def __init__(self) -> None:
        self.instead_of_commit = None
        self.after_commit = None


_NO_HOOKS = CommitHooks()


class Committer:
    """Runs `steps` on each planned transaction, and commits it."""

    def __init__(
        self,
        steps: Sequence[PreCommitStep],
        is_allowed_at_maxmemory: Callable[[WriteTransaction], bool],
    ) -> None:
        # Python unpacks a plain tuple faster than a `NamedTuple`.
        self._steps = [(step.run, step.state_type) for step in steps]
        self._is_allowed_at_maxmemory = is_allowed_at_maxmemory

    async def write_as_operator[T](
        self, snapshot: ReadTransaction, plan: Callable[[WriteTransaction], Awaitable[T]]
    ) -> T:
        """Run `plan` in a transaction with `OPERATOR` access, commit it and return its result."""

        async def plan_attempt() -> tuple[WriteTransaction, T]:
            transaction = WriteTransaction(snapshot, OPERATOR)
            return transaction, await plan(transaction)

        return await self.run_transaction(snapshot, plan_attempt)

    async def run_transaction[T](
        self, snapshot: ReadTransaction, plan: Callable[[], Awaitable[tuple[WriteTransaction, T]]]
    ) -> T:
        """Commit the transaction that `plan` returns, calling `plan` again after each conflict.

        Return the result of the last call. Afterwards, `snapshot` is at the new commit.
        """
        org_cache = snapshot.org_cache
        usage = snapshot.usage
        if org_cache.clock.needs_sync:
            await org_cache.clock.synchronize()
        lease = WriteLease(snapshot)
        initial_usage = usage.examined_count, usage.bytes_read
        try:
            while True:
                started_at = monotonic()
                try:
                    transaction, result = await plan()
                    await self._run_steps(transaction)
                    usage.check_commit_size(transaction.commands.queued)
                except UnavailableError:
                    raise
                except Exception:
                    # An error caused by outdated values may not recur, so a stale snapshot retries.
                    await snapshot.ensure_current()
                    if not snapshot.is_stale:
                        raise
                else:
                    lease.planning_seconds = monotonic() - started_at
                    hooks: CommitHooks = transaction.states.get(CommitHooks, _NO_HOOKS)
                    if hooks.instead_of_commit:
                        await snapshot.ensure_current()
                        if not snapshot.is_stale:
                            break
                    elif await _try_commit(transaction, lease, self._is_allowed_at_maxmemory):
                        break
                await lease.handle_conflict()
                usage.examined_count, usage.bytes_read = initial_usage
                snapshot.prepare_retry()
        finally:
            if lease.has_conflicted:
                await lease.release()
        if hooks.instead_of_commit:
            usage.examined_count, usage.bytes_read = initial_usage
            result = await hooks.instead_of_commit(
                self, lambda: self.run_transaction(snapshot, plan)
            )
        elif hooks.after_commit:
            await hooks.after_commit(self)
        return result

    async def _run_steps(self, transaction: WriteTransaction) -> None:
        states = transaction.states
        for run, state_type in self._steps:
            if (state_type is None or state_type in states) and (awaitable := run(transaction)):
                await awaitable


async def _try_commit(
    transaction: WriteTransaction,
    lease: WriteLease,
    is_allowed_at_maxmemory: Callable[[WriteTransaction], bool],
) -> bool:
    """Commit `transaction`. Return False if it was not applied and never will be."""
    snapshot = transaction.snapshot
    org_cache = snapshot.org_cache
    if not transaction.commands.written_keys:
        await snapshot.ensure_current()
        if snapshot.is_stale:
            return False
        if org_cache.redis.waits_for_replicas(org_cache.head_key):
            # It may be the retry of a write that no replica has yet.
            await org_cache.redis.call(org_cache.head_key, durable=True)
        return True

    script = ALLOW_OOM_COMMIT_SCRIPT if is_allowed_at_maxmemory(transaction) else COMMIT_SCRIPT
    arguments = _build_script_arguments(transaction, lease.commit_id)
    read_set = snapshot.read_set
    while True:
        read_set.advance(org_cache.latest_commit)
        if read_set.is_stale:
            return False
        since = read_set.at_commit
        org_cache.require_complete(since)
        if not since.position and keys.META not in transaction.commands.written_keys:
            # The org is being deleted, and a commit would make its remaining keys readable again.
            raise UnknownOrgError(org_cache.slug)
        snapshot.usage.round_trip_count += 1
        reply = await send_commit(org_cache, script, since, arguments)
        if reply.status == b"behind":
            await org_cache.catch_up()
        if commit := _find_commit(since, lease.commit_id):
            lease.is_held = False
            _restart_at_commit(snapshot, commit, transaction.new.hashes)
            return True
        if await _resolve_missing_commit(snapshot, lease, since, reply):
            return True


def _build_script_arguments(transaction: WriteTransaction, commit_id: str) -> CommitArguments:
    commands = transaction.commands
    plan = _CommitPlan(
        STORAGE_FORMAT,
        len(transaction.before) or 1,
        transaction.last_seq,
        TOMBSTONE_MICROSECONDS,
        commands.event_references,
        commands.queued,
        [(key, changed, removed) for key, (changed, removed) in commands.sync_changes.items()],
        commands.scrubs_log,
        commands.revoked_partitions,
        commands.incomplete_marker,
    )
    read_keys = transaction.snapshot.read_set.get_source_keys()
    return commit_id, _encode(plan), "\n".join(read_keys), "\n".join(commands.written_keys)


def _find_commit(since: Commit, commit_id: str) -> Commit | None:
    """Return the commit after `since` that has `commit_id`, if this worker has seen it."""
    commit = since.next
    while commit is not None and not commit.position.endswith(commit_id):
        commit = commit.next
    return commit


async def _resolve_missing_commit(
    snapshot: ReadTransaction, lease: WriteLease, since: Commit, reply: CommitReply
) -> bool:
    """Return whether a commit that is not in the worker's log was nevertheless applied.

    If it was not, wait until it can be sent again.
    """
    org_cache = snapshot.org_cache
    commit_id = lease.commit_id.encode()
    rejection = reply.rejections.get(commit_id)
    if isinstance(rejection, Exception):
        raise errors.report_denial(rejection) if errors.is_denial(rejection) else rejection
    if rejection == b"leased":
        await lease.back_off()
        return False
    if reply.status != b"current" and not reply.may_be_resent:
        # It was sent only once and rejected, so it cannot have been applied.
        if reply.status == b"lost":
            await org_cache.catch_up()
        return False
    if reply.status == b"lost" and not reply.head:
        raise UnknownOrgError(org_cache.slug)
    if any(position.endswith(commit_id) for position in reply.log[::2]):
        # It is in a range of the log that this worker has skipped.
        await org_cache.catch_up()
        snapshot.restart_at_commit(org_cache.latest_commit, [], [], 0)
        return True
    log_has_gap = any(commit.keys is None for commit in since.iter_until(org_cache.latest_commit))
    if reply.status == b"lost" or (reply.status == b"behind" and log_has_gap):
        # The outcome cannot be determined, and a retry here could apply the write twice.
        raise UnavailableError(
            "The outcome of this write is unknown, because the commit log has a gap. "
            "Try again with the same idempotencyKey."
        )
    return False


def _restart_at_commit(snapshot: ReadTransaction, commit: Commit, hashes: Hashes) -> None:
    """Restart `snapshot` at `commit` with `hashes` cached, as a mutation's payload reads them."""
    if len(hashes) > MAX_CACHED_HASHES:
        hashes = {}
    values: list[Any] = []
    size = 0
    for fields, reader in hashes.values():
        encoded_hash = _encode([fields or None])
        values += reader.decode(encoded_hash)
        size += reader.estimate_size(encoded_hash)
    written_keys = list(hashes)
    if commit.next and not snapshot.org_cache.has_written(written_keys, commit.sequence):
        # The payload's first read would otherwise advance through each later commit.
        commit = snapshot.org_cache.latest_commit
    snapshot.restart_at_commit(commit, written_keys, values, size)
