"""Restores a verified backup. The org is unavailable from the first commit until the last.

Every attempt deletes the org's data and loads the whole file, so it can follow a crash at any
point. What survives from the replaced org is either never deleted, or saved first.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from salesgraph.backup import current_access, line_loader
from salesgraph.backup.current_access import SavedRep
from salesgraph.backup.erased_records import ErasedRecords
from salesgraph.backup.file_format import BackupReader, Header, RecordLine, WebhookLine
from salesgraph.backup.restore_session import RestoreSession
from salesgraph.backup.verification import BackupVerifier
from salesgraph.storage.history import event_stream
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.model import keys
from salesgraph.storage.model.keys import KeyKind
from salesgraph.storage.model.records import Document, Role
from salesgraph.storage.sync.cursors import add_cursor_secret
from salesgraph.storage.transactions import alias_lookups, incomplete_orgs
from salesgraph.storage.transactions.catalog import (
    DEFINITIONS_PREFIX,
    Catalog,
    IndexState,
    build_state_changes,
)
from salesgraph.storage.transactions.commands import CommandBuffer
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.webhooks import registry
from salesgraph.transfer.batches import COMMIT_SEND_DELAY_SECONDS

CONCURRENT_WRITES = 3
_RETAINED_KEYS = {"head", keys.LOG, keys.ERASED, keys.RESTORE_STATE, keys.RESTORE_REPS}
_TOKEN_LIST_SUFFIXES = tuple(
    f":{name}" for name in (keys.TOKENS, keys.CREATED_TOKENS, keys.CHILD_TOKENS)
)


@dataclass
class RestoreReport:
    """The ways in which the restored org differs from the backup."""

    erased_count: int = 0
    # The erased records that were restored without values, because others depend on them.
    stub_ids: list[str] = field(default_factory=list)
    deactivated_ids: list[str] = field(default_factory=list)
    lowered_ids: list[str] = field(default_factory=list)
    # The reps who got another manager, because the role of theirs was lowered to REP.
    reassigned_ids: list[str] = field(default_factory=list)
    token_counts: Counter[str] = field(default_factory=Counter)
    has_active_admin: bool = False


async def restore_org(
    session: RestoreSession,
    reader: BackupReader,
    contents: BackupVerifier,
    *,
    replace: bool,
    with_tokens: bool,
    advance_progress: Callable[[int], None],
) -> RestoreReport:
    """Replace the org of `session` with the backup of `reader`, which `contents` has verified."""
    header = reader.header
    await session.begin(replace)
    saved_reps, org_seq = await current_access.save_current_reps(session, contents.reps.values())
    await _delete_data(session)
    erased = ErasedRecords(session, header, is_same_org=org_seq == contents.org["seq"])
    await _load_lines(session, reader, erased, advance_progress)
    await session.write(partial(_install_event_stream, header))

    report = RestoreReport(len(erased.record_keys), await erased.remove_stubs())
    reps = {
        rep_id: rep
        for rep_id, rep in contents.reps.items()
        if RecordKey.from_document(rep) not in erased.record_keys
    }
    await _restrict_reps(session, saved_reps, reps, report)

    async def finish_restore(transaction: WriteTransaction) -> Counter[str]:
        for line in contents.webhook_lines:
            await _restore_webhook(transaction, line)
        for key in keys.RESTORE_STATE, keys.RESTORE_REPS:
            transaction.commands.add("UNLINK", key)
        incomplete_orgs.mark_complete(transaction)
        backup_tokens = contents.tokens if with_tokens else []
        return await current_access.merge_tokens(transaction, saved_reps, reps, backup_tokens)

    report.token_counts = await session.write(finish_restore)
    return report


async def _delete_data(session: RestoreSession) -> None:
    """Delete the org's keys, except for its commit log, tokens and erasure digests."""

    def is_retained(key: str) -> bool:
        kind = keys.classify_key(key, session.model.types).kind
        if kind is KeyKind.LIST:
            return key.count(":") == 2 and key.endswith(_TOKEN_LIST_SUFFIXES)
        return kind in (KeyKind.TOKEN, KeyKind.ERASURE) or key in _RETAINED_KEYS

    async for scanned_keys in session.database.scan_keys(session.slug):
        commands = CommandBuffer()
        for key in scanned_keys:
            if not is_retained(key):
                commands.add("UNLINK", key)
        await session.write_unlogged(commands)


async def _load_lines(
    session: RestoreSession,
    reader: BackupReader,
    erased: ErasedRecords,
    advance_progress: Callable[[int], None],
) -> None:
    """Commit the lines. Redis applies a batch while Python prepares the next one."""
    catalog = await session.write(partial(_write_metadata, reader.header, session.restore_id))
    pending_writes: deque[asyncio.Task[None]] = deque()
    try:
        for lines in reader.iter_batches():
            commands = await line_loader.build_commands(session, catalog, erased, lines)
            record_count = sum(type(line) is RecordLine for line in lines)
            # Records are independent, but histories and events must be appended in order.
            max_pending_count = CONCURRENT_WRITES - 1 if record_count == len(lines) else 0
            while len(pending_writes) > max_pending_count:
                await pending_writes.popleft()
            pending_writes.append(asyncio.create_task(session.write_unlogged(commands)))
            await asyncio.sleep(COMMIT_SEND_DELAY_SECONDS)
            advance_progress(record_count)
        while pending_writes:
            await pending_writes.popleft()
    finally:
        for task in pending_writes:
            task.cancel()
        await asyncio.gather(*pending_writes, return_exceptions=True)


async def _write_metadata(
    header: Header, restore_id: str, transaction: WriteTransaction
) -> Catalog:
    """Write `meta` and the catalog. A new secret and `restore_id` expire all earlier cursors."""
    add_cursor_secret(transaction)
    for name, value in (header.meta | {keys.RESTORE_ID: restore_id}).items():
        transaction.commands.add("HSET", keys.META, name, value)
    empty_catalog = Catalog(transaction.model, None)
    index_states = build_state_changes(IndexState.COMPLETE, transaction.model.indexes.values())
    changes = empty_catalog.get_changes_for_write([]) | index_states
    changes |= {
        name: value
        for name, value in header.catalog.items()
        if name.startswith((alias_lookups.CATALOG_PREFIX, DEFINITIONS_PREFIX))
    }
    transaction.apply_catalog_changes(empty_catalog, changes)
    return Catalog(transaction.model, changes)


async def _install_event_stream(header: Header, transaction: WriteTransaction) -> None:
    """Replace the event stream with the backup's, whose ids are older than every new commit."""
    commands = transaction.commands
    # This commit's entry names the current head as its predecessor. Without an entry for the head,
    # readers would find a gap after the backup's last commit.
    head_timestamp = transaction.snapshot.at_commit.timestamp
    event_stream.append_commit(
        commands, keys.RESTORE_EVENTS, head_timestamp, header.commit_timestamp, ""
    )
    commands.add("UNLINK", keys.EVENT_STREAM)
    commands.rename(keys.RESTORE_EVENTS, keys.EVENT_STREAM)
    # The earlier commits did not log their keys, so this process's cache is outdated.
    commands.scrubs_log = True


async def _restore_webhook(transaction: WriteTransaction, line: WebhookLine) -> None:
    await registry.register_org(transaction.snapshot.org_cache, transaction.timestamp_us)
    webhook = msgspec.structs.replace(
        line.webhook, pause_reason=registry.WebhookPauseReason.RESTORED
    )
    for key, value in (keys.WEBHOOKS, webhook), (keys.WEBHOOK_PROGRESS, line.progress):
        transaction.commands.add("HSET", key, line.key, msgspec.json.encode(value).decode())


async def _restrict_reps(
    session: RestoreSession,
    saved_reps: list[SavedRep],
    reps: dict[str, Document],
    report: RestoreReport,
) -> None:
    """Apply the later deactivations and lowered roles to the org and to `reps`."""
    for saved_rep in saved_reps:
        if not saved_rep.is_same_person(reps.get(saved_rep.id)):
            continue
        restrictions = current_access.find_restrictions(saved_rep, reps[saved_rep.id])
        if not restrictions:
            continue
        plan = partial(current_access.restrict_rep, saved_rep.id, restrictions)
        report.reassigned_ids += await session.write(plan)
        reps[saved_rep.id] = reps[saved_rep.id] | restrictions
        if "active" in restrictions:
            report.deactivated_ids.append(saved_rep.id)
        if "role" in restrictions:
            report.lowered_ids.append(saved_rep.id)
    report.has_active_admin = any(
        rep["active"] and rep["role"] == Role.ADMIN for rep in reps.values()
    )
