"""Sets the pending links of live records again, as many as fit in one commit."""

import sys
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from salesgraph.errors import BadInputError
from salesgraph.storage.history import entries, trashed_records
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import STEP_ID, UNLINKED, Document
from salesgraph.storage.records import operations, rules, subtree_sizes
from salesgraph.storage.records.pending_links import PendingLink, load_links, store_links
from salesgraph.storage.transactions import hierarchies
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import moved_links, store


class DeferredRelinks:
    """The transaction state for `link_jobs.py`."""

    def __init__(self) -> None:
        # The restored targets with more referrers than this commit can relink.
        self.targets: list[RecordKey] = []


async def relink_restored(
    transaction: WriteTransaction, records: list[Document], max_links: int = sys.maxsize
) -> None:
    """Relink the referrers of the restored `records`. Defer those that do not fit in the commit."""
    # Each link changes its referrer, and possibly the collaborators of the referrer's initiative.
    max_count = (transaction.limits.max_write_records - len(transaction.before)) // 2
    max_count = min(max_count, max_links)
    inline_links = _get_inline_links(transaction, records)
    deferred_links = inline_links[max_count:]
    del inline_links[max_count:]
    await _apply_links(transaction, inline_links)
    store_links(transaction, deferred_links)
    record_keys = [RecordKey.from_document(record) for record in records]
    unfinished_targets = await relink_targets(
        transaction, record_keys, max_count - len(inline_links)
    )
    deferred_targets = list({*unfinished_targets, *(link.target for link in deferred_links)})
    if deferred_targets:
        transaction.get_state(DeferredRelinks).targets += deferred_targets
        mark_link_jobs(transaction, deferred_targets)


def mark_link_jobs(transaction: WriteTransaction, targets: Iterable[RecordKey]) -> None:
    """Record that the link jobs of `targets` are unfinished, and made progress in this commit."""
    hset_arguments = [
        argument
        for target in targets
        for argument in (target.member, str(transaction.timestamp_us))
    ]
    transaction.commands.add_variadic("HSET", keys.LINK_JOBS, hset_arguments)


def _get_inline_links(transaction: WriteTransaction, records: list[Document]) -> list[PendingLink]:
    """Return the links that release 0.2.0 stored inline, in the trashed contact itself."""
    return [
        PendingLink(
            RecordKey.from_document(record), RecordKey.parse_member(member), reference.field.name, 0
        )
        for record in records
        for member in record.get(UNLINKED, ())
        for reference in transaction.model.get_type(record["id"]).lists.values()
        if reference.refers.weak
    ]


async def relink_targets(
    transaction: WriteTransaction, targets: Sequence[RecordKey], max_count: int
) -> list[RecordKey]:
    """Apply at most `max_count` pending links of live `targets`. Return those that have more."""
    pending_links, unfinished_targets = await load_links(transaction.snapshot, targets, max_count)
    await _apply_links(transaction, pending_links)
    members_by_key: dict[str, list[str]] = {}
    for link in pending_links:
        members_by_key.setdefault(link.key, []).append(link.member)
    for key, members in members_by_key.items():
        transaction.commands.add_variadic("ZREM", key, members)
    return unfinished_targets


async def _apply_links(transaction: WriteTransaction, pending_links: list[PendingLink]) -> None:
    """Set `pending_links`, except where the referrer no longer exists or had another target."""
    record_keys = dict.fromkeys(link.referrer for link in pending_links)
    await transaction.load([record_key.id for record_key in record_keys], include_nested=True)
    records = {
        record_key: record
        for record_key in record_keys
        if (record := transaction.records[record_key.id]) and record["seq"] == record_key.seq
    }
    deleted = await trashed_records.load_trashed(
        transaction.snapshot, [key for key in record_keys if key not in records]
    )
    trashed_by_key = {trashed.record_key: trashed for trashed in deleted if trashed}
    records |= {record_key: trashed.record for record_key, trashed in trashed_by_key.items()}
    pending_links = [link for link in pending_links if link.referrer in records]
    cleared_links = [link for link in pending_links if not link.is_moved]
    superseded_links = await _find_superseded_links(transaction, cleared_links, records)
    superseded_links |= await moved_links.find_changed_links(
        transaction.snapshot,
        [link for link in pending_links if link.is_moved],
        records,
        trashed_by_key,
    )
    for index, link in enumerate(pending_links):
        await transaction.yield_periodically(index)
        if link in superseded_links:
            continue
        if trashed := trashed_by_key.get(link.referrer):
            trashed_by_key[link.referrer] = _relink_trashed(transaction, link, trashed)
        else:
            await _relink_live(transaction, link)


async def _find_superseded_links(
    transaction: WriteTransaction,
    pending_links: list[PendingLink],
    records: dict[RecordKey, Document],
) -> set[PendingLink]:
    """Return the links whose field was set after it was cleared, even if it is null again."""
    candidate_links = [
        link for link in pending_links if 0 < link.version < records[link.referrer]["version"]
    ]
    histories = await entries.load_histories(
        transaction.snapshot, [link.referrer for link in candidate_links]
    )
    return {
        link
        for link, referrer_history in zip(candidate_links, histories)
        for entry in referrer_history
        for path, _, new_value in entry.changes
        if entry.version >= link.version and path == link.field_name and new_value is not None
    }


def _relink_trashed(
    transaction: WriteTransaction, link: PendingLink, trashed: TrashedRecord
) -> TrashedRecord:
    """Store the target in `references`, for the referrer's own restore.

    `trashed.record` is not modified, because it must match the referrer's history.
    """
    has_target = link.field_name in trashed.record or link.field_name in trashed.references
    if has_target and not link.is_moved:
        return trashed
    references = trashed.references | {link.field_name: link.target.member}
    trashed = replace(trashed, references=references)
    store.store_trashed(transaction, trashed)
    return trashed


async def _relink_live(transaction: WriteTransaction, link: PendingLink) -> None:
    old_record = transaction.records[link.referrer.id] or {}
    record_type = transaction.model.get_type(link.referrer.id)
    field = record_type.fields.get(link.field_name)
    if field is None or field.refers is None or (field.name in old_record and not link.is_moved):
        return
    record = old_record | {field.name: link.target.id}
    if not await is_valid_link(transaction, record, field.name):
        return
    if link.is_moved or not field.refers.weak:
        operations.mark_updated(transaction, record)
    await replace_record(transaction, old_record, record)


async def replace_record(
    transaction: WriteTransaction, old_record: Document, record: Document
) -> None:
    """Store `record` without validation. Its partition must be that of `old_record`."""
    record_type = transaction.model.get_type(record["id"])
    transaction.put(record_type, record["id"], record)
    if record_type.tracks_size and subtree_sizes.compute_size_delta(old_record, record):
        await subtree_sizes.invalidate_size(transaction, record)


async def is_valid_link(transaction: WriteTransaction, record: Document, field_name: str) -> bool:
    """Return whether the reference `field_name` of `record` is still valid.

    A stage or the reporting hierarchy may have changed since the field was cleared.
    """
    record_type = transaction.model.get_type(record["id"])
    if field_name == STEP_ID and record_type is transaction.model.initiative:
        step = await transaction.get(record[STEP_ID])
        return step is not None and step["stage"] == record["stage"]
    hierarchy = record_type.hierarchy
    if hierarchy and field_name == hierarchy.field.name:
        try:
            await hierarchies.check_acyclic(transaction, hierarchy, record)
            if record_type is transaction.model.rep:
                await rules.check_manager_role(transaction, record)
        except BadInputError:
            return False
    return True
