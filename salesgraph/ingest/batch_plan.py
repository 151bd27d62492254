"""Upsert a batch of rows in one transaction. A rejected row does not affect the other rows."""

from collections.abc import Container, Hashable

from salesgraph.errors import ApiError, BadInputError
from salesgraph.ingest.mapping import deals
from salesgraph.ingest.mapping.fields import DELETED
from salesgraph.ingest.mapping.inputs import NAME_IF_NEW, REVISION, Change, clear_empty_objects
from salesgraph.ingest.mapping.table import Table
from salesgraph.ingest.matching import lookups, reporting_hierarchy, self_references
from salesgraph.ingest.matching.merged_records import MERGED_ROW_NOTE, find_merged_lines
from salesgraph.ingest.matching.record_matcher import RecordMatcher, Row
from salesgraph.ingest.matching.references import ReferenceResolver
from salesgraph.ingest.merge.batch_merge import BatchMerge, load_record_histories
from salesgraph.ingest.merge.deletions import DeletionIndex
from salesgraph.ingest.merge.record_history import Writer
from salesgraph.ingest.merge.row_merge import RowMerge
from salesgraph.ingest.parsers import amounts
from salesgraph.ingest.report import Conflict, FeedReport
from salesgraph.spreadsheets.columns import ID_HEADER
from salesgraph.storage.model.records import STEP_ID, Document, Stage
from salesgraph.storage.model.types import Field, Reference
from salesgraph.storage.records import upserts
from salesgraph.storage.records.operations import complete_patch
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import erasure_digests


def _select_creations(changes: list[Change]) -> list[Change]:
    return [change for change in changes if not (change.record_id or change.data.get(DELETED))]


class BatchPlan:
    """Matches a batch of rows to stored records and buffers their upserts in `transaction`.

    Call `prepare_changes`, then `apply_changes`. `file_keys` contains the match keys of all rows in
    the file, including those in other batches. With `overwrite`, the file's values always win.
    """

    def __init__(
        self,
        transaction: WriteTransaction,
        table: Table,
        file_keys: Container[Hashable],
        overwrite: bool,
    ) -> None:
        self._transaction = transaction
        self._table = table
        self._fields = table.fields
        self._record_type = table.fields.record_type
        self._resolver = ReferenceResolver(transaction, table.fields)
        self._matcher = RecordMatcher(transaction, table, file_keys, self._resolver)
        self._report = FeedReport()
        self._overwrite = overwrite
        self._merge = BatchMerge(transaction, self._record_type, table.is_sheet)
        self._is_initiative = self._record_type.key == "initiative"
        self._has_actual_close_date = table.synonyms.is_actual_close_date(
            table.get_header("closeDate")
        )
        self._missing_column_error = _get_missing_column_error(table)

    async def prepare_changes(self, rows: list[Row]) -> list[Change]:
        """Load the records that `rows` match or reference, and return a change per valid row."""
        await self._resolver.load_targets([row.data for row in rows])
        return await self._match_rows(rows)

    async def reject_erased(self, changes: list[Change]) -> list[Change]:
        """Reject the `changes` that would recreate an erased record, and return the others."""
        creations = _select_creations(changes)
        erase_times = await erasure_digests.find_erase_times(
            self._transaction.snapshot, self._record_type, [change.data for change in creations]
        )
        erased_lines = {change.line for change, time in zip(creations, erase_times) if time}
        for line in sorted(erased_lines):
            self._report.reject_row(line, erasure_digests.ERASED_RECORD_MESSAGE)
        return [change for change in changes if change.line not in erased_lines]

    async def exclude_deleted(
        self, changes: list[Change], rows: list[Row], deletion_index: DeletionIndex
    ) -> list[Change]:
        """Report the `changes` that would undo a person's deletion, and return the others."""
        if all(change.record_id for change in changes):
            return changes
        snapshot = self._transaction.snapshot
        await deletion_index.load_new_deletions(snapshot.org_cache)
        creations = _select_creations(changes)
        conflicts = self._report.conflicts
        external_ids = [
            change.data["externalId"] for change in creations if change.data.get("externalId")
        ]
        expired_ids = await erasure_digests.find_expired_deletions(
            snapshot, self._record_type, external_ids
        )
        if deletion_index.is_empty and not expired_ids:
            return changes
        rows_by_line = {row.line: row for row in rows}
        for change in creations:
            line = change.line
            record_id = deletion_index.find_conflicting_id(rows_by_line[line], self._resolver)
            if record_id or change.data.get("externalId") in expired_ids:
                conflicts[line] = [Conflict(line, record_id, DELETED, True, False)]
        return [change for change in changes if change.line not in conflicts]

    async def apply_changes(self, changes: list[Change]) -> FeedReport:
        """Upsert `changes` and return the report for this batch."""
        if self._record_type.hierarchy:
            await self._apply_hierarchy_changes(self._record_type.hierarchy, changes)
        else:
            await self._write_changes(await self._complete_changes(changes))
        self._merge.restrict_at_maxmemory()
        return self._report

    async def _match_rows(self, rows: list[Row]) -> list[Change]:
        """Return a change per row, rejecting ambiguous matches and repeated matches of a record."""
        changes = []
        lines_by_id: dict[str, int] = {}
        matches = await self._matcher.match_rows(rows)
        merged_lines = await find_merged_lines(self._transaction, self._table, rows, matches)
        for row, record_ids in zip(rows, matches):
            if row.line in merged_lines:
                self._report.counts["unchanged"] += 1
                self._report.add_warning(row.line, MERGED_ROW_NOTE)
                continue
            # Copy `row.data`, because a retry of the transaction reads the row again.
            change = Change(row.line, dict(row.data))
            change.provided_id = change.data.pop(ID_HEADER, None)
            change.revision = change.data.pop(REVISION, None)
            if len(record_ids) > 1:
                error = lookups.build_ambiguous_match_error(
                    self._record_type, row.key.field, row.key.value, record_ids
                )
                self._report.reject_row(row.line, error)
                continue
            if record_ids:
                change.record_id = record_ids[0]
                first_line = lines_by_id.setdefault(record_ids[0], row.line)
                if first_line != row.line:
                    reason = f"Line {first_line} also matches the record {record_ids[0]}."
                    self._report.reject_row(row.line, reason)
                    continue
            elif change.provided_id:
                # Keep the id, because the other sheets of the same export reference it.
                change.data["id"] = change.provided_id
            changes.append(change)
        inputs = [change.data for change in changes]
        matched_ids = [change.record_id for change in changes]
        await upserts.prefetch_matched(self._transaction, self._record_type, inputs, matched_ids)
        for change in changes:
            if change.record_id:
                change.stored = self._transaction.records[change.record_id] or {}
        return changes

    async def _apply_hierarchy_changes(self, hierarchy: Reference, changes: list[Change]) -> None:
        """Write `changes`, retrying failures while any succeed: a row may depend on a later one."""
        if self_references.get_parent_lookups(self._table):
            await self_references.register_targets(
                self._transaction, hierarchy, changes, self._resolver
            )
        pending = await self._complete_changes(changes)
        if self._record_type is self._transaction.model.rep:
            pending = reporting_hierarchy.protect_admins(pending, self._report)
            await reporting_hierarchy.promote_managers(
                self._transaction, pending, self._report, self._has_edited_role
            )
        while True:
            failed = await self._write_changes(pending)
            if len(failed) in (0, len(pending)):
                break
            pending = failed
            for change in failed:
                del self._report.rejected[change.line]
        self_references.rewrite_rejection_reasons(
            self._transaction, hierarchy, changes, self._report
        )

    async def _has_edited_role(self, rep: Document) -> bool:
        """Return whether a person has changed the role of the stored `rep`, and so it must stay."""
        if self._overwrite or not rep:
            return False
        (history,) = await load_record_histories(self._transaction, self._record_type, [rep])
        write = history.get_last_write(("role",))
        return write.writer is Writer.PERSON and write.entry is not None

    async def _complete_changes(self, changes: list[Change]) -> list[Change]:
        """Complete each input using stored data. Reject invalid changes and return the others."""
        completed = []
        for change in changes:
            try:
                self._complete_change(change)
            except ApiError as error:
                self._report.reject_row(change.line, error)
            else:
                completed.append(change)
        await self._merge.load_merges(completed)
        row_merges = self._merge.row_merges
        merged = []
        for change in completed:
            if change.line not in row_merges:
                stored_stage = self._is_initiative and change.stored.get("stage")
                if stored_stage and change.data.get("stage") != stored_stage:
                    self._clear_stale_close_date(change)
            elif not await self._merge_change(change, row_merges[change.line]):
                continue
            clear_empty_objects(change.data, change.stored)
            merged.append(change)
        return merged

    async def _merge_change(self, change: Change, row_merge: RowMerge) -> bool:
        """Reduce `change` to the values to store, and return whether to apply it."""
        if not change.data.get(DELETED):
            try:
                await self._merge_values(change, row_merge)
            except ApiError as error:
                if error.is_fatal:
                    raise
                self._report.reject_row(change.line, error)
                return False
        elif not self._overwrite and not row_merge.merge_deletion():
            self._report.counts["unchanged"] += 1
            return False
        if row_merge.conflicts:
            self._report.conflicts[change.line] = row_merge.conflicts
        return not row_merge.conflicts

    async def _merge_values(self, change: Change, row_merge: RowMerge) -> None:
        row_merge.set_file_values(self._merge.parse_patch(change.data, change.stored))
        if not self._overwrite:
            row_merge.merge_values(change.data)
        given_names = set(change.data)
        if self._is_initiative:
            self._clear_stale_close_date(change)
        if not (self._overwrite or row_merge.conflicts):
            patch = self._merge.parse_patch(change.data, change.stored)
            await complete_patch(self._transaction, self._record_type, change.stored, patch)
            row_merge.check_derived_values(
                {name: value for name, value in patch.items() if name not in given_names}
            )

    def _complete_change(self, change: Change) -> None:
        data = change.data
        if data.get(DELETED):
            return
        change.warnings += self._resolver.resolve_references(data, change.stored)
        if change.stored:
            for name in self._fields.create_only:
                data.pop(name, None)
        name_if_new = data.pop(NAME_IF_NEW, None)
        if not change.stored:
            data.setdefault("name", name_if_new)
            required_fields = self._fields.required
            missing_fields = [field for field in required_fields if data.get(field.name) is None]
            if missing_fields:
                raise BadInputError(" ".join(map(self._describe_missing_field, missing_fields)))
            self._check_defaults(change)
        amounts.resolve_ambiguous_symbols(self._fields.amounts, data, change.stored)
        if self._is_initiative and data.get("closeDate") and not self._table.is_export:
            change.warnings += deals.move_expected_close_date(
                data, self._get_stage(change), self._has_actual_close_date
            )

    def _check_defaults(self, change: Change) -> None:
        """Reject or warn about a new record whose default stage or timestamp may be wrong."""
        if self._missing_column_error:
            raise BadInputError(self._missing_column_error)
        for name in self._fields.default_to_now:
            if name in self._table.columns and name not in change.data:
                header = self._table.get_header(name)
                change.warnings.append(f"{header} is empty, so {name} is the time of the feed.")

    def _get_stage(self, change: Change) -> str:
        """Return the stage that the initiative will have."""
        data = change.data
        step = self._transaction.records.get(data.get(STEP_ID) or "") or {}
        stage: str = data.get("stage") or step.get("stage") or change.stored.get("stage", "")
        return stage or Stage.PROSPECT

    def _clear_stale_close_date(self, change: Change) -> None:
        stage = self._get_stage(change)
        if stage != change.stored["stage"]:
            change.warnings += deals.clear_stale_close_date(change.data, change.stored, stage)

    def _describe_missing_field(self, field: Field) -> str:
        """Return the error message for a new record that lacks the required `field`."""
        label = field.name
        column_names = [field.name]
        for reference, reference_lookups in self._fields.lookups_by_reference.items():
            if reference.field is field:
                label = reference.name
                column_names = [lookup.name for lookup in reversed(reference_lookups)]
        article = "a"
        if label[0] in "aeiou":
            article = "an"
        requirement = f"A new {self._record_type.key} needs {article} {label}"
        headers = [
            self._table.get_header(name) for name in column_names if name in self._table.columns
        ]
        if headers:
            return f"{requirement}, and {headers[0]} has none."
        return (
            f"{requirement}, and no column was recognised as that. "
            f"Add one headed {' or '.join(column_names)}, "
            f"or name it with --map COLUMN={column_names[0]}."
        )

    async def _write_changes(self, changes: list[Change]) -> list[Change]:
        """Upsert each of `changes`, and return those that were rejected."""
        failed = []
        has_states = self._table.is_sheet or bool(self._merge.row_merges)
        for change in changes:
            savepoint = len(self._transaction.before)
            try:
                if DELETED in change.data:
                    self._merge.prepare_deletion(change)
                outcome = await upserts.apply_upsert(
                    self._transaction, self._record_type, change.data, change.record_id
                )
            except ApiError as error:
                if error.is_fatal or _is_write_limit_error(error):
                    raise
                # A type's rules run only after the record is in the transaction, so roll it back.
                self._transaction.rollback_to_savepoint(savepoint)
                self._report.reject_row(change.line, error)
                failed.append(change)
                continue
            if has_states:
                self._merge.store_state(change, savepoint)
            self._report.counts[outcome] += 1
            for warning in change.warnings:
                self._report.add_warning(change.line, warning)
        return failed


def _get_missing_column_error(table: Table) -> str | None:
    """Return an error for new records if an unmapped column may be their stage or timestamp."""
    if not table.unmapped_headers:
        return None
    fields = table.fields
    names = list(fields.default_to_now)
    if fields.record_type.key == "initiative":
        step_lookups = fields.lookups_by_reference[fields.record_type.references["step"]]
        if not any(lookup.name in table.columns for lookup in step_lookups):
            names.append("stage")
    for name in names:
        if name not in table.columns:
            return (
                f"No column is mapped to {name}, which a new {fields.record_type.key} needs. "
                f"Unmapped columns: {', '.join(table.unmapped_headers)}. "
                f"Add --map COLUMN={name}, or --value {name}:=VALUE to set it in every row, "
                "also for stored records. To use the default, skip each with --map COLUMN=."
            )
    return None


def _is_write_limit_error(error: ApiError) -> bool:
    """Return whether the transaction grew too large, the only error that leaves a partial write."""
    return error.details.get("limit") == "max_write_records"
