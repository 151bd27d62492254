"""Detect which cells of an exported sheet were edited.

An export is lossy: an empty string looks like null, and the string `3` like the number 3. A cell
that equals what an export would write for its record is therefore not parsed.
"""

from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from salesgraph.ingest.mapping.table import Table
from salesgraph.ingest.readers.files import ABSENT
from salesgraph.spreadsheets.cells import Cell, format_cell, to_workbook_value
from salesgraph.spreadsheets.columns import (
    ID_HEADER,
    AttributeColumn,
    AttributePath,
    Column,
    NameColumn,
    build_columns,
)
from salesgraph.storage.model.records import Document
from salesgraph.storage.transactions.write_transaction import WriteTransaction


class EditDetector:
    """Compares rows with the export of their records, as they are or as they were.

    `attribute_paths` maps the field name of each attribute column to its path.
    """

    def __init__(self, table: Table, attribute_paths: dict[str, AttributePath]) -> None:
        self._indexes = table.columns
        fields = table.fields
        columns: dict[str, Column] = {}
        for column in build_columns(fields.record_type):
            columns[column.header] = column
        for name in fields.amounts:
            columns[name] = columns[name + ".amount"]
        for name, path in attribute_paths.items():
            columns[name] = AttributeColumn(path)
        del columns[ID_HEADER]
        self._columns = {name: column for name, column in columns.items() if name in self._indexes}
        # If any cell in a group was edited, all cells in the group are parsed.
        groups = [[name, name + ".currency"] for name in fields.amounts]
        groups += [
            [lookup.name for lookup in reference_lookups]
            for reference_lookups in fields.lookups_by_reference.values()
        ]
        grouped_names = {name for group in groups for name in group}
        groups += [[name] for name in self._columns if name not in grouped_names]
        self._groups = [[name for name in group if name in self._indexes] for group in groups]

    async def mask_unedited_cells(
        self, transaction: WriteTransaction, records: list[Document], rows: list[list[Any]]
    ) -> list[list[Any]]:
        """Return copies of `rows` with `ABSENT` in each cell that equals the export of `records`.

        An empty record masks nothing.
        """
        exported_cells = {
            name: await _load_exported_cells(transaction, column, records)
            for name, column in self._columns.items()
        }
        # An export omits some reference lookup columns, which is equivalent to empty cells.
        empty_cells = [None] * len(rows)
        masked_rows = [list(row) for row in rows]
        for group in self._groups:
            columns = [
                (self._indexes[name], exported_cells.get(name, empty_cells)) for name in group
            ]
            for row_index, row in enumerate(masked_rows):
                if records[row_index] and all(
                    _matches_export(row[index], cells[row_index]) for index, cells in columns
                ):
                    for index, _ in columns:
                        row[index] = ABSENT
        return masked_rows


async def _load_exported_cells(
    transaction: WriteTransaction, column: Column, records: list[Document]
) -> list[Cell]:
    if not isinstance(column, NameColumn):
        return column.get_cells(records)
    record_ids = column.get_target_ids(records)
    await transaction.load([record_id for record_id in record_ids if record_id])
    return [
        (transaction.records.get(record_id or "") or {}).get("name") for record_id in record_ids
    ]


def _matches_export(actual: object, cell: Cell) -> bool:
    """Return whether `actual`, read from the file, equals what an export writes for `cell`."""
    if isinstance(actual, str):
        text = format_cell(cell)
        return actual == text or _normalize_newlines(actual) == _normalize_newlines(text)
    expected = to_workbook_value(cell)
    if isinstance(expected, Decimal):
        expected = float(expected)
    if isinstance(expected, datetime) and type(actual) is date:
        actual = datetime.combine(actual, time())
    return actual == expected and isinstance(actual, bool) == isinstance(expected, bool)


def _normalize_newlines(text: str) -> str:
    """Normalize `text` as `decode_lines` does: unify line breaks, and drop a BOM after one."""
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
