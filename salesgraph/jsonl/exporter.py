"""Export of a live org as JSON Lines, consistent as of one commit."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import closing
from operator import itemgetter
from typing import Any

import msgspec

from salesgraph.jsonl import history_coverage, line_aliases, line_history
from salesgraph.jsonl.import_parts import EXPORT_KEY, ExportSummary
from salesgraph.jsonl.line_history import HISTORY_KEY
from salesgraph.limits import RequestUsage
from salesgraph.storage.cache.org_cache import Commit
from salesgraph.storage.database import Database
from salesgraph.storage.history import entries
from salesgraph.storage.history.entries import Action, HistoryEntry, RecordKey
from salesgraph.storage.model.documents import get_defaults, get_input_values, to_json
from salesgraph.storage.model.records import (
    CREATED_BY,
    CREATED_VIA,
    FEED_STATE,
    ORG,
    RESTORED,
    STAGE_ENTERED_AT,
    Document,
)
from salesgraph.storage.model.scalars import format_instant
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.batching import BatchSizer
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.transfer import consistent_copy
from salesgraph.transfer.batches import split_into_batches
from salesgraph.transfer.org_copy import RECORDS_PER_BATCH, OrgCopy, SizedId

HISTORIES_PER_READ = 250

_encode_lines = msgspec.json.Encoder().encode_lines


async def export_org(
    database: Database, slug: str, advance_progress: Callable[[int], None]
) -> AsyncIterator[bytes]:
    """Yield encoded lines in the import format: parents first, each type in creation order."""
    with closing(OrgCopy(database.model)) as org_copy:
        commit = await consistent_copy.copy_org(
            org_copy, database, slug, database.model.types.values(), advance_progress
        )
        snapshot = await database.begin_read(slug)
        yield await _encode_org_line(snapshot, org_copy, commit)
        sources = await line_aliases.load_sources(org_copy)
        for record_type in snapshot.model.listable_types:
            ids = org_copy.iter_sized_ids(record_type)
            batches = _iter_line_batches(snapshot, org_copy, commit, record_type, ids, sources)
            async for lines in batches:
                yield _encode_lines(lines)


def _iter_line_batches(
    snapshot: ReadTransaction,
    org_copy: OrgCopy,
    commit: Commit,
    record_type: RecordType,
    sized_ids: Iterable[SizedId],
    sources: line_aliases.SourcesByTarget | None = None,
) -> AsyncIterator[list[dict[str, Any]]]:
    """Yield the lines of `sized_ids` in batches, with each record's history as of `commit`."""

    async def build_lines(batch: list[SizedId], usage: RequestUsage) -> list[dict[str, Any]]:
        batch_ids = [record_id for record_id, _ in batch]
        documents = await loading.load_documents(org_copy, record_type, batch_ids)
        records = [record for record in documents if record]
        histories = await _load_histories(
            ReadTransaction(snapshot.org_cache, usage), records, commit
        )
        lines = []
        for record in records:
            line = to_json(record_type, record)
            # An import derives this field from the history.
            line.pop(STAGE_ENTERED_AT, None)
            history = histories.get(record["id"])
            if history or CREATED_BY in record or CREATED_VIA in record or FEED_STATE in record:
                line[HISTORY_KEY] = line_history.build_history_items(record, history or [])
            if sources and (record_sources := sources.get((record["id"], record["seq"]))):
                line[line_aliases.ALIASES_KEY] = record_sources
            lines.append(line)
        return lines

    return BatchSizer(RECORDS_PER_BATCH).process_items(sized_ids, build_lines, itemgetter(1))


async def _load_histories(
    snapshot: ReadTransaction, records: list[Document], commit: Commit
) -> dict[str, list[HistoryEntry]]:
    """Return the history entries that `records` had at `commit`, by record ID."""
    changed_records = [record for record in records if record["version"] > 1 or RESTORED in record]
    histories = {}
    for batch in split_into_batches(changed_records, HISTORIES_PER_READ):
        record_keys = [RecordKey.from_document(record) for record in batch]
        batch_snapshot = ReadTransaction(snapshot.org_cache, snapshot.usage)
        batch_histories = await entries.load_histories(
            batch_snapshot, record_keys, 0, commit.timestamp + 1
        )
        for record, history in zip(batch, batch_histories):
            # A write planned before `commit` but applied after it has an earlier logical timestamp.
            while history and _is_newer_than_record(history[-1], record):
                history.pop()
            histories[record["id"]] = history
    return histories


def _is_newer_than_record(last_entry: HistoryEntry, record: Document) -> bool:
    """Return whether `last_entry` was written after this copy of `record`."""
    if last_entry.action is Action.UPDATED:
        return bool(last_entry.version >= record["version"])
    return last_entry.action is Action.DELETED


async def _compute_known_from(snapshot: ReadTransaction, org_copy: OrgCopy, commit: Commit) -> int:
    """Return the `knownFrom` of the org's line in microseconds, or 0 to omit it."""
    known_from, is_required = await history_coverage.compute_export_known_from(
        ReadTransaction(snapshot.org_cache, snapshot.usage), commit
    )
    if is_required or not known_from:
        return known_from
    for record_type in snapshot.model.types.values():
        ids = org_copy.find_ids_with_possible_history(record_type)
        async for lines in _iter_line_batches(snapshot, org_copy, commit, record_type, ids):
            if any(HISTORY_KEY in line for line in lines):
                return known_from
    return 0


async def _encode_org_line(snapshot: ReadTransaction, org_copy: OrgCopy, commit: Commit) -> bytes:
    """Return the org's line. It has no fields if the org is unchanged since `import --create`."""
    org_type = snapshot.model.org
    (org,) = await loading.load_documents(org_copy, org_type, [ORG])
    assert org is not None
    ((line,),) = [
        lines
        async for lines in _iter_line_batches(snapshot, org_copy, commit, org_type, [(ORG, 0)])
    ]
    known_from = await _compute_known_from(snapshot, org_copy, commit)
    if known_from:
        items = line.setdefault(HISTORY_KEY, line_history.build_history_items(org, []))
        items[0].known_from = format_instant(known_from)
    record_count = sum(map(org_copy.count_records, snapshot.model.listable_types))
    summary: dict[str, Any] = {EXPORT_KEY: ExportSummary(record_count)}
    slug = line.pop("slug")
    defaults = get_defaults(org_type)
    inputs = get_input_values(org_type, org)
    if HISTORY_KEY not in line and org["version"] == 1 and inputs == defaults | {"name": slug}:
        return _encode_lines([{"id": ORG} | summary])
    # Omit these fields at their defaults, so that an upgrade does not change an org's export.
    for field_name in ("timeZone", "fiscalYearStart", "exchangeRates"):
        if org[field_name] == defaults[field_name]:
            del line[field_name]
    return _encode_lines([line | summary])
