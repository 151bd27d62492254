"""Run a feed: analyze the file, then commit its rows in batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from zoneinfo import ZoneInfo

from salesgraph.errors import LimitExceededError
from salesgraph.ingest.batch_plan import BatchPlan
from salesgraph.ingest.mapping.columns import ColumnMapper
from salesgraph.ingest.mapping.defined_columns import DefinedFields
from salesgraph.ingest.mapping.fields import ATTRIBUTE_PREFIX, DELETED, FeedFields
from salesgraph.ingest.mapping.table import Table
from salesgraph.ingest.matching.record_matcher import Row
from salesgraph.ingest.matching.self_references import get_parent_lookups
from salesgraph.ingest.merge.deletions import DeletionIndex
from salesgraph.ingest.options import AttributeType, DecimalMark, FeedOptions
from salesgraph.ingest.parsers.attributes import AttributeParser, infer_stored_type
from salesgraph.ingest.parsers.defined_attributes import DefinedAttributeParser
from salesgraph.ingest.readers import files
from salesgraph.ingest.report import FeedReport
from salesgraph.ingest.row_families import RowFamilies
from salesgraph.ingest.row_reader import RowReader
from salesgraph.storage.database import Database
from salesgraph.storage.maintenance.index_builder import build_indexes
from salesgraph.storage.model.access_policy import OPERATOR
from salesgraph.storage.model.records import Via
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.filters.parser import parse_attribute_path
from salesgraph.storage.transactions.catalog import load_catalog
from salesgraph.storage.transactions.field_definitions import load_field_definitions
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.transfer.batches import BatchWriter, split_into_batches

FAMILIES_PER_BATCH = 200

type ProgressCallback = Callable[[int], None]


async def analyze_file(
    database: Database,
    slug: str,
    record_type: RecordType,
    file_copy: files.FileCopy,
    options: FeedOptions,
    advance_progress: ProgressCallback,
) -> RowReader:
    """Return a reader of the rows in `file_copy`. Raise file-level errors, before any write."""
    snapshot = await database.begin_read(slug)
    # A commit also checks this, but a dry run does not commit.
    (await load_catalog(snapshot)).require_compatible_model()
    org = await WriteTransaction(snapshot, OPERATOR).load_org()
    report = FeedReport()
    definitions = await load_field_definitions(snapshot, record_type)
    mapper = ColumnMapper(FeedFields(record_type), DefinedFields(definitions), options)
    file = files.read_file(file_copy, options, mapper.score_header, report.notes)
    table = Table(file, mapper, report.notes)
    if table.is_export and file.separator == "," and not options.decimal_mark:
        # A program that saves the file with decimal commas also changes the separator.
        options = replace(options, decimal_mark=DecimalMark.POINT)
    # Attribute types are inferred from the indexes. Without indexes, matching would also need a
    # scan for each batch.
    await build_indexes(database, slug)
    snapshot = await database.begin_read(slug)
    org_zone = ZoneInfo(org["timeZone"])
    attribute_parsers = await _create_attribute_parsers(snapshot, table, mapper, options, org_zone)
    row_reader = RowReader(table, options, org, attribute_parsers, report)
    row_reader.analyze_rows(advance_progress)
    report.notes.extend(_describe_attribute_types(attribute_parsers))
    return row_reader


async def _create_attribute_parsers(
    snapshot: ReadTransaction,
    table: Table,
    mapper: ColumnMapper,
    options: FeedOptions,
    org_zone: ZoneInfo,
) -> dict[str, AttributeParser]:
    limits = snapshot.org_cache.limits
    record_type = table.fields.record_type
    parsers: dict[str, AttributeParser] = {}
    for field in table.columns:
        if definition := mapper.defined_fields.definitions.get(field):
            parsers[field] = DefinedAttributeParser(definition, table.is_json, options, org_zone)
        elif field.startswith(ATTRIBUTE_PREFIX):
            path = parse_attribute_path(field.removeprefix(ATTRIBUTE_PREFIX), limits)
            stored_type = await infer_stored_type(snapshot.begin_scan(), record_type, path)
            explicit_type = mapper.explicit_types.get(field)
            parsers[field] = AttributeParser(
                path, explicit_type, stored_type, table.is_json, options, org_zone
            )
    return parsers


def _describe_attribute_types(attribute_parsers: dict[str, AttributeParser]) -> Iterator[str]:
    descriptions = [
        f"{field} is {parser.describe_type()}"
        for field, parser in attribute_parsers.items()
        if parser.type
    ]
    if descriptions:
        choices = "|".join(AttributeType)
        yield f"Types: {'; '.join(descriptions)}. --map COLUMN=attributes.KEY:{choices} sets one."


async def write_rows(
    database: Database,
    slug: str,
    row_reader: RowReader,
    dry_run: bool,
    advance_progress: ProgressCallback,
) -> FeedReport:
    """Upsert the rows of `row_reader` and return the report. If `dry_run`, commit nothing."""
    writer = _RowWriter(database, slug, row_reader, dry_run, advance_progress)
    record_type = row_reader.table.fields.record_type
    # Concurrent batches would conflict on the index used for matching, or on initiative sizes.
    is_inside_initiative = record_type.is_private and record_type.parent
    is_sequential = not row_reader.table.has_ids or bool(is_inside_initiative)
    if record_type is database.model.rep:
        # The rules for roles depend on all rows, so they are planned in one batch.
        await writer.write_together(row_reader)
    elif parent_lookups := get_parent_lookups(row_reader.table):
        families = RowFamilies(row_reader, parent_lookups)
        await writer.write_items(families.iter_unrelated_rows(), is_sequential)
        await writer.write_families(families.build_families())
    else:
        await writer.write_items(row_reader, is_sequential)
    await writer.retry_deletions()
    writer.update_progress()
    return row_reader.report


class _RowWriter(BatchWriter[Row, FeedReport]):
    """Upserts batches of rows and accumulates their reports."""

    def __init__(
        self,
        database: Database,
        slug: str,
        row_reader: RowReader,
        dry_run: bool,
        advance_progress: ProgressCallback,
    ) -> None:
        super().__init__(database, slug, dry_run)
        self.row_reader = row_reader
        self.report = row_reader.report
        self.advance_progress = advance_progress
        self._reported_row_count = 0
        self._base_sequence = 0
        self._deletion_index = DeletionIndex(row_reader.table)
        # The rejected deletions in a hierarchy, which a row of a later batch may have unblocked.
        self._blocked_deletions: list[Row] = []

    async def write_together(self, rows: Iterable[Row]) -> None:
        """Write `rows` after all earlier batches, in as few commits as the write limit allows."""
        self.batch_size = self.database.limits.max_write_records
        self.is_bounded_by_bytes = False
        await self.write_items(rows, sequential=True)

    async def write_families(self, families: list[list[Row]]) -> None:
        def get_family_size(rows: list[Row]) -> int:
            return sum(map(self.get_item_size, rows))

        for batch in split_into_batches(families, FAMILIES_PER_BATCH, get_family_size):
            await self.write_together(chain.from_iterable(batch))

    async def retry_deletions(self) -> None:
        """Repeat the blocked deletions for as long as any of them succeeds."""
        while rows := self._blocked_deletions:
            self._blocked_deletions = []
            for row in rows:
                del self.report.rejected[row.line]
            await self.write_together(rows)
            if len(self._blocked_deletions) == len(rows):
                return

    async def plan_batch(self, transaction: WriteTransaction, batch: list[Row]) -> FeedReport:
        transaction.via = Via.FEED
        # Derive creation sequences from line numbers, because batches are planned in any order.
        # The batches of `write_together` are sequential, and their lines are not consecutive.
        if self.is_bounded_by_bytes:
            self._base_sequence = self._base_sequence or transaction.last_seq
            transaction.last_seq = self._base_sequence + batch[0].line
        report = FeedReport()
        batch = await self.row_reader.parse_edited_rows(transaction, batch, report)
        options = self.row_reader.options
        batch_plan = BatchPlan(
            transaction, self.row_reader.table, self.row_reader.key_hashes, options.overwrite
        )
        changes = await batch_plan.prepare_changes(batch)
        if not options.allow_erased:
            changes = await batch_plan.reject_erased(changes)
        if not options.overwrite:
            changes = await batch_plan.exclude_deleted(changes, batch, self._deletion_index)
        async with self.acquire_compute_lock(transaction):
            report.merge(await batch_plan.apply_changes(changes))
        return report

    def get_item_size(self, item: Row) -> int:
        return len(repr(item.unparsed_cells or item.data))

    def on_batch_written(self, batch: list[Row], result: FeedReport) -> None:
        self.report.merge(result)
        if result.rejected and self.row_reader.table.fields.record_type.hierarchy:
            self._blocked_deletions += [
                row for row in batch if row.line in result.rejected and self._is_deletion(row)
            ]
        self.update_progress()

    def _is_deletion(self, row: Row) -> bool:
        if row.unparsed_cells:
            return bool(self.row_reader.try_parse_cell(DELETED, row.unparsed_cells))
        return bool(row.data.get(DELETED))

    def on_item_too_large(self, item: Row, error: LimitExceededError) -> None:
        self.report.reject_row(item.line, error)

    def update_progress(self) -> None:
        """Advance the progress from the report, which also counts rows rejected before batching."""
        report = self.report
        processed_count = report.counts.total() + len(report.rejected) + len(report.conflicts)
        self.advance_progress(processed_count - self._reported_row_count)
        self._reported_row_count = processed_count
