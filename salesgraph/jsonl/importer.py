"""Writes a validated import file. It skips existing records, and the lines of earlier runs."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from salesgraph.errors import ApiError, UnknownOrgError
from salesgraph.jsonl import history_coverage, import_aliases
from salesgraph.jsonl.import_file import ImportFile
from salesgraph.jsonl.import_parts import NumberedRecord
from salesgraph.jsonl.import_progress import ImportProgress
from salesgraph.jsonl.line_history import ParsedHistory
from salesgraph.storage.cache import readers
from salesgraph.storage.database import Database
from salesgraph.storage.history.bulk_append import add_history
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.history.recording import PendingEvents
from salesgraph.storage.maintenance.column_snapshots import refresh_snapshot
from salesgraph.storage.model import validation
from salesgraph.storage.model.documents import are_values_equal, get_input_values
from salesgraph.storage.model.records import ORG, UPDATED_BY, Document
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.columnar import snapshot_store
from salesgraph.storage.records import operations, subtree_sizes
from salesgraph.storage.transactions import alias_lookups, incomplete_orgs, prefetch
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import erasure_digests, listing
from salesgraph.transfer.batches import BatchWriter
lazy from salesgraph.storage.query.columnar.table_collector import TableCollector

# Stored subtree sizes are suspended for this long, and the import renews that in time.
SIZE_SUSPENSION_SECONDS = 60
SIZE_RENEWAL_SECONDS = 15
# The fields that the org keeps when the file's org line replaces the others.
_PRESERVED_ORG_FIELDS = ("id", "slug", "seq", "holder", "version", "createdAt", "updatedAt")


async def create_incomplete_org(database: Database, slug: str, progress: ImportProgress) -> None:
    """Create an empty org that is unavailable until `write_records` finishes the same file."""

    async def mark_org(transaction: WriteTransaction) -> None:
        incomplete_orgs.mark_incomplete(transaction, "import")
        progress.store_org_creation(transaction)

    await database.create_org(slug, {"name": slug}, mark_org)


async def write_records(
    database: Database,
    slug: str,
    import_file: ImportFile,
    progress: ImportProgress,
    advance_progress: Callable[[int], None],
) -> Counter[str]:
    """Write the records of `import_file`, and return the number of records per outcome.

    The outcomes are "created", "present", "different" (present with different values),
    "merged" (its ID is an alias), and "deleted" (it or its parent was deleted or erased after the
    first run began).
    """
    import_id = progress.run_id

    async def suspend_sizes(transaction: WriteTransaction) -> None:
        # A commit that writes `meta` may create an org, so it must not follow the org's deletion.
        if await transaction.load_org():
            subtree_sizes.suspend_stored_sizes(transaction, import_id, SIZE_SUSPENSION_SECONDS)

    async def renew_size_suspension() -> None:
        while True:
            await asyncio.sleep(SIZE_RENEWAL_SECONDS)
            # The batches fail with the same error, and report it.
            with suppress(ApiError):
                await database.write(slug, suspend_sizes)

    async def begin_import(transaction: WriteTransaction) -> tuple[int, bool]:
        first_sequence, is_resumed = await progress.reserve_sequences(
            transaction, import_file.line_count
        )
        if import_file.org is not None and not is_resumed:
            await _replace_org(transaction, import_file, import_file.org)
        await suspend_sizes(transaction)
        return first_sequence, is_resumed

    async def finish_import(transaction: WriteTransaction) -> None:
        if not await transaction.load_org():
            raise UnknownOrgError(slug)
        progress.store_completion(transaction)
        subtree_sizes.resume_stored_sizes(transaction, import_id)
        if transaction.snapshot.at_commit.unfinished_command:
            incomplete_orgs.mark_complete(transaction)

    if progress.is_finished and not progress.recreated_lines:
        return await _write_each_type(database, slug, import_file, progress, advance_progress)
    progress.first_sequence, progress.is_resumed = await database.write(slug, begin_import)
    renewal_task = asyncio.create_task(renew_size_suspension())
    try:
        counts = await _write_each_type(database, slug, import_file, progress, advance_progress)
    finally:
        renewal_task.cancel()
    await database.write(slug, finish_import)
    return counts


async def _write_each_type(
    database: Database,
    slug: str,
    import_file: ImportFile,
    progress: ImportProgress,
    advance_progress: Callable[[int], None],
) -> Counter[str]:
    counts: Counter[str] = Counter()
    for record_type in database.model.listable_types:
        writer = _RecordWriter(database, slug, import_file, record_type, progress, advance_progress)
        # Concurrent batches of reps would conflict on the keys that determine access.
        is_rep = record_type is database.model.rep
        await writer.write_items(
            import_file.iter_independent_records(record_type), sequential=is_rep
        )
        if dependent_records := import_file.get_dependent_records(record_type):
            # Each of these may reference a parent in an earlier batch.
            await writer.write_items(dependent_records, sequential=True)
        counts += writer.counts
        if writer.collector:
            await refresh_snapshot(database, slug, record_type, writer.collector)
    return counts


async def _replace_org(
    transaction: WriteTransaction, import_file: ImportFile, fields: Document
) -> None:
    """Replace the org's fields with `fields` from the file's org line."""
    org_type = transaction.model.org
    old_org = await transaction.get(ORG, include_nested=True) or {}
    new_org = {field_name: old_org[field_name] for field_name in _PRESERVED_ORG_FIELDS}
    new_org |= validation.build_document(org_type, fields, {})
    # An equal `createdAt` identifies the source org, which still has the deleted records.
    if import_file.known_from is not None and fields.get("createdAt") != old_org["createdAt"]:
        await history_coverage.advance_known_from(
            transaction, import_file.known_from, is_stated=True
        )
    if old_org["version"] == 1:
        if not are_values_equal(old_org, new_org):
            transaction.put(org_type, ORG, new_org)
            transaction.get_state(PendingEvents).is_history_imported = True
            if import_file.org_history:
                await add_history(
                    transaction, RecordKey.from_document(new_org), import_file.org_history.entries
                )
    elif not are_values_equal(
        get_input_values(org_type, old_org), get_input_values(org_type, new_org)
    ):
        # An org that was updated after its creation must not revert to an earlier version.
        new_org["version"] = max(new_org["version"], old_org["version"] + 1)
        new_org["updatedAt"] = max(transaction.now, old_org["updatedAt"])
        # The org keeps its own history, in which the import is the last writer.
        new_org.pop(UPDATED_BY, None)
        transaction.put(org_type, ORG, new_org)


def _omit_missing_targets(
    transaction: WriteTransaction, record_type: RecordType, fields: Document
) -> Document | None:
    """Return `fields` without its references to missing records, or None if it requires one."""
    fields = dict(fields)
    for reference in record_type.references.values():
        target_id = fields.get(reference.field.name)
        if target_id and transaction.records[target_id] is None:
            if reference.kind is ReferenceKind.PARENT or not reference.field.nullable:
                return None
            del fields[reference.field.name]
    return fields


class _RecordWriter(BatchWriter[NumberedRecord, Counter[str]]):
    """Inserts the file's records of one type."""

    def __init__(
        self,
        database: Database,
        slug: str,
        import_file: ImportFile,
        record_type: RecordType,
        progress: ImportProgress,
        advance_progress: Callable[[int], None],
    ) -> None:
        super().__init__(database, slug)
        self.import_file = import_file
        self.record_type = record_type
        self.progress = progress
        self.advance_progress = advance_progress
        self.counts: Counter[str] = Counter()
        self.collector: TableCollector | None = None
        # No request can write to an incomplete org.
        is_incomplete = database.get_org_cache(slug).latest_commit.unfinished_command
        if is_incomplete and import_file.record_count >= snapshot_store.MIN_SNAPSHOT_ROWS:
            self.collector = TableCollector(record_type)

    async def plan_batch(
        self, transaction: WriteTransaction, batch: list[NumberedRecord]
    ) -> Counter[str]:
        progress = self.progress
        counts: Counter[str] = Counter()
        if progress.is_resumed:
            applied = [record for record in batch if progress.is_applied(record[0])]
            batch = [record for record in batch if not progress.is_applied(record[0])]
            counts = await self._count_applied(transaction, applied)
            if not batch:
                return counts
        progress.store_applied_lines(transaction, [line_number for line_number, _, _, _ in batch])
        inputs = [fields for _, fields, _, _ in batch]
        aliased_ids = await self._prefetch_batch(transaction, inputs)
        if aliased_ids:
            counts["merged"] += len(aliased_ids)
            batch = [record for record in batch if record[1]["id"] not in aliased_ids]
        deleted_ids = await self._find_deleted_ids(transaction, inputs)
        async with self.acquire_compute_lock(transaction):
            return counts + await self._insert_batch(transaction, batch, deleted_ids)

    async def _prefetch_batch(
        self, transaction: WriteTransaction, inputs: list[Document]
    ) -> set[str]:
        """Load the org, and the records, reference targets and unique values of `inputs`.

        Return the IDs in `inputs` that are aliases in the org.
        """
        record_ids = [fields["id"] for fields in inputs]
        target_ids = prefetch.collect_target_ids(self.record_type, inputs)
        unique_keys = prefetch.collect_unique_keys(self.record_type, inputs)
        if await self.progress.is_sole_writer(transaction):
            # Validation has shown that no other line has one of these IDs or unique values.
            transaction.assume_absent(record_ids, unique_keys)
            await transaction.load([ORG, *target_ids])
            return set()
        await transaction.load([ORG, *record_ids, *target_ids])
        await transaction.load_unique_entries(unique_keys)
        # An existing record is compared with its line, including nested objects.
        await transaction.load(filter(transaction.records.get, record_ids), include_nested=True)
        if not await alias_lookups.has_aliases(transaction.snapshot, self.record_type):
            return set()
        return set(await alias_lookups.load_aliases(transaction.snapshot, record_ids))

    async def _insert_batch(
        self, transaction: WriteTransaction, batch: list[NumberedRecord], deleted_ids: set[str]
    ) -> Counter[str]:
        """Insert the records of `batch` that do not exist, and count each outcome."""
        record_type = self.record_type
        org = await transaction.load_org()
        counts: Counter[str] = Counter()
        known_from = 0
        may_lack_targets = self.progress.is_resumed or self._has_erase_since_validation(transaction)
        if redirected := await import_aliases.redirect_references(transaction, record_type, batch):
            batch = redirected
            may_lack_targets = True
        sources_by_line = self.import_file.sources_by_line
        sources_by_target_id = {}
        for line_number, fields, history, is_complete in batch:
            if may_lack_targets:
                is_deleted = fields["id"] in deleted_ids and not transaction.records[fields["id"]]
                remaining_fields = _omit_missing_targets(transaction, record_type, fields)
                if is_deleted or remaining_fields is None:
                    counts["different" if transaction.records[fields["id"]] else "deleted"] += 1
                    continue
                fields = remaining_fields
            await operations.complete_patch(transaction, record_type, {}, fields)
            if is_complete:
                # The transaction may be retried, so the line's fields must not be mutated.
                record = fields.copy()
            else:
                record = validation.build_document(record_type, fields, org)
            stored_record = transaction.records[fields["id"]]
            if stored_record is None:
                record["seq"] = self.progress.first_sequence + line_number
                if line_number in self.progress.recreated_lines:
                    # The reserved sequence number may identify the erased record in its digest.
                    record["seq"] = transaction.allocate_seq()
                await operations.insert_record(transaction, record_type, record)
                if history:
                    await add_history(transaction, RecordKey.from_document(record), history.entries)
                if record_type is transaction.model.initiative:
                    known_from = max(known_from, self._compute_known_from(fields, history))
                if line_number in sources_by_line:
                    sources_by_target_id[record["id"]] = sources_by_line[line_number]
                counts["created"] += 1
            elif are_values_equal(
                get_input_values(record_type, stored_record), get_input_values(record_type, record)
            ):
                counts["present"] += 1
            else:
                counts["different"] += 1
        if sources_by_target_id:
            await import_aliases.store_sources(transaction, sources_by_target_id)
        if known_from:
            await history_coverage.advance_known_from(
                transaction, known_from, self.import_file.known_from is not None
            )
        return counts

    async def _count_applied(
        self, transaction: WriteTransaction, applied: list[NumberedRecord]
    ) -> Counter[str]:
        record_ids = [fields["id"] for _, fields, _, _ in applied]
        # The counts are only reported, so they need not be in the commit's read set.
        records = await transaction.snapshot.begin_scan().load(readers.FIELDS, record_ids)
        return Counter("present" if record else "deleted" for record in records)

    async def _find_deleted_ids(
        self, transaction: WriteTransaction, inputs: list[Document]
    ) -> set[str]:
        """Return the IDs in `inputs` that were deleted or erased after the first run began."""
        began_at = self.progress.first_sequence
        deleted_ids = set()
        if self.progress.is_resumed:
            copies = await listing.load_by_ids(
                transaction.snapshot, [fields["id"] for fields in inputs]
            )
            deleted_ids = {
                trashed.record_key.id for trashed in copies if trashed.logical_timestamp > began_at
            }
        if self._has_erase_since_validation(transaction):
            erase_times = await erasure_digests.find_erase_times(
                transaction.snapshot, self.record_type, inputs
            )
            deleted_ids.update(
                fields["id"]
                for fields, erased_at in zip(inputs, erase_times)
                if erased_at > self.import_file.validated_at
            )
        return deleted_ids

    def _has_erase_since_validation(self, transaction: WriteTransaction) -> bool:
        """Return False only if nothing was erased after the file was validated."""
        snapshot = transaction.snapshot
        if snapshot.at_commit.unfinished_command:
            return False
        return snapshot.org_cache.cache_epoch is not self.import_file.validated_epoch

    def _compute_known_from(self, fields: Document, history: ParsedHistory | None) -> int:
        """Return the time from which the line's history is complete, or 0 for all time."""
        import_file = self.import_file
        # Every exported line has a version, so this detects an export without histories.
        if "version" in fields and not import_file.has_history:
            return import_file.validated_at
        record_known_from = history_coverage.compute_record_known_from(
            fields, history, import_file.known_from
        )
        return max(min(record_known_from, import_file.validated_at), import_file.known_from or 0)

    def get_item_size(self, item: NumberedRecord) -> int:
        return self.import_file.line_lengths[item[0] - 1]

    def on_commit(self, transaction: WriteTransaction) -> None:
        if self.collector:
            self.collector.add_commit(transaction)

    def on_batch_written(self, batch: list[NumberedRecord], result: Counter[str]) -> None:
        self.counts += result
        self.advance_progress(len(batch))
