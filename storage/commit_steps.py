"""Assembles the features' pre-commit steps into the `Committer` that every write uses.

The order of the steps is the order of their commands in a commit.
"""

from collections.abc import Awaitable

from salesgraph.storage import write_scopes
from salesgraph.storage.access import authentication_cache, tokens
from salesgraph.storage.history import recording as history
from salesgraph.storage.records import maxmemory, subtree_sizes, weak_references
from salesgraph.storage.sharing import collaborators, visibility
from salesgraph.storage.sync import recording as sync
from salesgraph.storage.transactions import record_steps
from salesgraph.storage.transactions.commit import Committer, PreCommitStep
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import link_jobs, relinking, store


def _update_catalog(transaction: WriteTransaction) -> Awaitable[None] | None:
    if history.has_events(transaction):
        return record_steps.update_catalog(transaction)
    return None


def _write_history_and_trash(transaction: WriteTransaction) -> None:
    """One step for both, because a trashed record stores its deletion entry's logical timestamp."""
    history.write_history(transaction, on_deletion=store.add_to_trash)


PRE_COMMIT_STEPS = (
    # These steps may still change records and tokens.
    PreCommitStep(subtree_sizes.update_subtree_sizes, subtree_sizes.SizeChanges),
    PreCommitStep(collaborators.update_collaborators),
    PreCommitStep(tokens.relink_orphans, tokens.DeletedTokens),
    PreCommitStep(record_steps.collect_changes),
    PreCommitStep(write_scopes.enforce_scope),
    # These derive commands from `transaction.changes`.
    PreCommitStep(_update_catalog),
    PreCommitStep(_write_history_and_trash),
    PreCommitStep(record_steps.write_records),
    PreCommitStep(authentication_cache.invalidate_on_access_change),
    PreCommitStep(visibility.record_visibility_changes),
    PreCommitStep(sync.update_sync_sets),
    PreCommitStep(record_steps.write_expirations),
    # These set `CommitHooks` for the references that do not fit in one commit.
    PreCommitStep(link_jobs.schedule_unlinks, weak_references.DeferredUnlinks),
    PreCommitStep(link_jobs.schedule_relinks, relinking.DeferredRelinks),
)

COMMITTER = Committer(PRE_COMMIT_STEPS, maxmemory.is_allowed_at_maxmemory)
