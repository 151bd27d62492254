"""Convert a table's rows to upsert inputs, one per record."""

from collections.abc import Callable, Hashable, Iterator, Sized
from datetime import UTC, tzinfo
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from salesgraph.errors import BadInputError
from salesgraph.ingest.mapping.edit_detector import EditDetector
from salesgraph.ingest.mapping.field_parsers import FieldParser, create_field_parser
from salesgraph.ingest.mapping.fields import DELETED
from salesgraph.ingest.mapping.inputs import REVISION, InputBuilder
from salesgraph.ingest.mapping.table import Table
from salesgraph.ingest.matching.match_keys import KeyHashes, MatchKey, MatchKeyReader
from salesgraph.ingest.matching.record_matcher import Row
from salesgraph.ingest.merge.batch_merge import load_exported_records
from salesgraph.ingest.options import FeedOptions
from salesgraph.ingest.parsers import cells
from salesgraph.ingest.parsers.amounts import AmountParser
from salesgraph.ingest.parsers.attributes import AttributeParser
from salesgraph.ingest.readers.files import ABSENT
from salesgraph.ingest.report import FeedReport
from salesgraph.spreadsheets.columns import ID_HEADER
from salesgraph.storage.model.records import Document
from salesgraph.storage.records.operations import RecordInput
from salesgraph.storage.transactions.write_transaction import WriteTransaction

PROGRESS_INTERVAL_ROWS = 1000
# The size of each column's parse cache. Values such as stages, dates and names repeat often.
MAX_CACHED_CELLS = 4096
MAX_CACHED_CELL_LENGTH = 200


class RowReader:
    """Iterates over a table's parsed rows, merging the rows that have the same match key.

    No two yielded rows have the same key, so a dry run is exact without tracking earlier batches.
    Call `analyze_rows` before iterating.
    """

    def __init__(
        self,
        table: Table,
        options: FeedOptions,
        org: Document,
        attribute_parsers: dict[str, AttributeParser],
        report: FeedReport,
    ) -> None:
        self.table = table
        self.options = options
        self.report = report
        self._amount_parsers = {
            field: AmountParser(
                field, table.get_header(field), options.decimal_mark, org["currency"]
            )
            for field in table.fields.amounts
            if field in table.columns
        }
        org_zone = ZoneInfo(org["timeZone"])
        zone: tzinfo = org_zone
        if table.is_export:
            zone = UTC
            if options.id_prefix:
                report.notes.append(
                    f"The file has a {ID_HEADER} column, so --id-prefix is not applied."
                )
        self._parsers: dict[str, FieldParser] = {}
        paths = {field: tuple(field.split(".")) for field in table.columns}
        for field in table.columns:
            if field in attribute_parsers:
                parser = attribute_parsers[field]
                self._parsers[field] = FieldParser(
                    parser.parse_cell, parser.observe_cell, parser.date_detector
                )
                paths[field] = ("attributes", *parser.path)
            elif field in self._amount_parsers:
                # An amount also depends on the currency cell, so `_parse_amount` parses it last.
                observe_cell = self._amount_parsers[field].format_detector.observe_cell
                self._parsers[field] = FieldParser(lambda cell: cell, observe_cell)
            else:
                self._parsers[field] = create_field_parser(field, table, options, zone, org_zone)
        date_detectors = [
            parser.date_detector for parser in self._parsers.values() if parser.date_detector
        ]
        for detector in date_detectors:
            detector.related_detectors = date_detectors
        self._columns: list[tuple[str, int, FieldParser, dict[str, str | None]]] = [
            (field, index, self._parsers[field], {}) for field, index in table.columns.items()
        ]
        self._input_builder = InputBuilder(table.fields, paths)
        self._key_reader = MatchKeyReader(table, self._parsers)
        inferred_paths = {
            field: parser.path
            for field, parser in attribute_parsers.items()
            if not parser.has_explicit_type
        }
        self._edit_detector = EditDetector(table, inferred_paths)
        self.row_count = 0
        self.key_hashes = KeyHashes()

    def analyze_rows(self, advance_progress: Callable[[int], None]) -> None:
        """Detect column formats and duplicate keys, in a first pass that precedes any write."""
        observers: list[tuple[int, Callable[[Any], None], set[str]]] = [
            (index, parser.observe_cell, set())
            for _, index, parser, _ in self._columns
            if parser.observe_cell
        ]
        for _, row_cells in self.table.iter_rows():
            self.row_count += 1
            if self.row_count % PROGRESS_INTERVAL_ROWS == 0:
                advance_progress(PROGRESS_INTERVAL_ROWS)
            if isinstance(row_cells, BadInputError):
                continue
            # An invalid key or cell is reported in the second pass.
            try:
                self.key_hashes.add(self._key_reader.read_key(row_cells).normalize())
            except BadInputError:
                continue
            for index, observe_cell, seen_cells in observers:
                cell = row_cells[index]
                if type(cell) is str:
                    if cell in seen_cells:
                        continue
                    if _can_cache(seen_cells, cell):
                        seen_cells.add(cell)
                try:
                    if cell is not ABSENT:
                        observe_cell(cell)
                except BadInputError:
                    continue
        advance_progress(self.row_count % PROGRESS_INTERVAL_ROWS)

    def __iter__(self) -> Iterator[Row]:
        """Yield valid rows and reject the others. Buffer duplicates until the last one is read."""
        remaining_counts = self.key_hashes.count_duplicates()
        duplicates: dict[int | None, dict[Hashable, list[Row]]] = {}
        for line, row_cells in self.table.iter_rows(self.report.add_warning):
            key_hash = None
            try:
                if isinstance(row_cells, BadInputError):
                    raise row_cells
                key = self._key_reader.read_key(row_cells)
                normalized_key = key.normalize()
                key_hash = hash(normalized_key)
                is_duplicate = key_hash in remaining_counts
                if key.field == ID_HEADER and not (self.table.is_json or is_duplicate):
                    row = Row(line, key, {}, row_cells)
                else:
                    row = Row(line, key, self._build_input(line, key, row_cells, self.report))
            except BadInputError as error:
                self.report.reject_row(line, error)
            else:
                if key_hash in remaining_counts:
                    duplicates.setdefault(key_hash, {}).setdefault(normalized_key, []).append(row)
                else:
                    yield row
            if key_hash in remaining_counts:
                remaining_counts[key_hash] -= 1
                if remaining_counts[key_hash] == 0:
                    for rows in duplicates.pop(key_hash, {}).values():
                        yield self._merge_rows(rows)

    async def parse_edited_rows(
        self, transaction: WriteTransaction, batch: list[Row], report: FeedReport
    ) -> list[Row]:
        """Parse the edited cells of the unparsed rows in `batch`, and return all accepted rows."""
        unparsed_rows = [row for row in batch if row.unparsed_cells]
        if not unparsed_rows:
            return batch
        record_ids = [row.key.value for row in unparsed_rows]
        await transaction.load(record_ids, include_nested=True)
        records = [transaction.records[record_id] or {} for record_id in record_ids]
        edited_cells = await self._edit_detector.mask_unedited_cells(
            transaction, records, [row.unparsed_cells or [] for row in unparsed_rows]
        )
        if self.table.is_sheet and not self.options.overwrite:
            exported = await load_exported_records(transaction, self.table, records, edited_cells)
            if any(exported):
                edited_cells = await self._edit_detector.mask_unedited_cells(
                    transaction, exported, edited_cells
                )
        rows = [row for row in batch if not row.unparsed_cells]
        for row, row_cells in zip(unparsed_rows, edited_cells):
            try:
                data = self._build_input(row.line, row.key, row_cells, report)
            except BadInputError as error:
                report.reject_row(row.line, error)
            else:
                rows.append(Row(row.line, row.key, data))
        return sorted(rows, key=lambda row: row.line)

    def try_parse_cell(self, field: str, row_cells: list[Any]) -> str | None:
        """Return the value of the text `field` in `row_cells`, or None if absent or invalid."""
        index = self.table.columns.get(field)
        if index is None or row_cells[index] is ABSENT:
            return None
        try:
            value: str | None = self._parsers[field].parse_cell(row_cells[index])
        except BadInputError:
            return None
        return value

    def _merge_rows(self, rows: list[Row]) -> Row:
        """Merge `rows`, which share a key, into the last one. Reject earlier rows that conflict."""
        line, key, data, _ = rows.pop()
        for earlier_row in reversed(rows):
            shared_fields = (earlier_row.data.keys() & data.keys()) - {key.field}
            if all(earlier_row.data[name] == data[name] for name in shared_fields):
                data = earlier_row.data | data
                self.report.counts["unchanged"] += 1
            else:
                header = self.table.get_header(key.field)
                reason = f"Line {line} has the same {header} with other values, and replaces it."
                self.report.reject_row(earlier_row.line, reason)
        return Row(line, key, data)

    def _build_input(
        self, line: int, key: MatchKey, row_cells: list[Any], report: FeedReport
    ) -> RecordInput:
        """Parse `row_cells` into an upsert input. Raise `BadInputError` to reject the row."""
        values: RecordInput = {}
        cell_errors: dict[str, BadInputError] = {}
        for field, index, parser, cache in self._columns:
            cell = row_cells[index]
            is_text = type(cell) is str
            if is_text and cell in cache:
                values[field] = cache[cell]
                continue
            if cell is ABSENT:
                continue
            try:
                value = values[field] = parser.parse_cell(cell)
            except BadInputError as error:
                cell_errors[field] = error
                continue
            if is_text and _can_cache(cache, cell) and isinstance(value, str | None):
                cache[cell] = value
        if self.table.is_sheet:
            values[REVISION] = self.table.get_revision(row_cells)
        if values.get(DELETED):
            # The other cells of a deleted record are ignored, even if they are invalid.
            scope = {
                lookup.name: values.get(lookup.name) for lookup in self._key_reader.scope_lookups
            }
            return {key.field: key.value, DELETED: True, REVISION: values.get(REVISION)} | scope
        for field in self._amount_parsers:
            self._parse_amount(field, values, cell_errors)
        if cell_errors:
            self._report_cell_errors(line, cell_errors, report)
        return self._input_builder.build_input(values, partial(report.add_warning, line))

    def _parse_amount(
        self, field: str, values: RecordInput, cell_errors: dict[str, BadInputError]
    ) -> None:
        currency = values.pop(field + ".currency", None)
        if field in values:
            try:
                values[field] = self._amount_parsers[field].parse_cell(values.pop(field), currency)
            except BadInputError as error:
                cell_errors[field] = error

    def _report_cell_errors(
        self, line: int, cell_errors: dict[str, BadInputError], report: FeedReport
    ) -> None:
        """Raise the first error that rejects the row. If there is none, warn about each cell."""
        for field, error in cell_errors.items():
            # If a `default_to_now` field were omitted, a new record would get the current time.
            is_required = field in self.table.fields.default_to_now
            if is_required or not isinstance(error, cells.UnreadableCellError):
                raise error.prepend_path(self.table.get_header(field))
        for field, error in cell_errors.items():
            header = self.table.get_header(field)
            report.add_warning(line, f"{header}: {error} The cell is left out.")


def _can_cache(cache: Sized, cell: str) -> bool:
    return len(cache) < MAX_CACHED_CELLS and len(cell) <= MAX_CACHED_CELL_LENGTH
