"""Normalize the conventions of exporting programs in a row, before its cells are parsed."""

import calendar
from collections.abc import Callable
from typing import Any

from salesgraph.errors import BadInputError
from salesgraph.ingest.mapping import deals
from salesgraph.ingest.mapping.columns import ColumnLayout, ColumnMapper
from salesgraph.ingest.mapping.fields import ATTRIBUTE_PREFIX, DELETED, NAME_PARTS
from salesgraph.ingest.parsers import cells as cell_parsers
from salesgraph.ingest.readers.files import ABSENT, ParsedFile
from salesgraph.spreadsheets import formulas
from salesgraph.spreadsheets.columns import ID_HEADER

# The text that database exports write for a missing value.
_NULL_MARKERS = ("NULL", "null", "\\N")
# Google Contacts joins all values that share a label into one cell with this separator.
_LIST_SEPARATOR = ":::"
_MONTH_NAMES = {str(month.value): month.name for month in calendar.Month}

type WarningCallback = Callable[[int, str], None]


class RowNormalizer:
    """Applies fallback, date part and override columns, null markers and `--value` to rows."""

    def __init__(
        self, mapper: ColumnMapper, layout: ColumnLayout, headers: list[str], file: ParsedFile
    ) -> None:
        self._layout = layout
        self._columns = layout.columns
        self._headers = headers
        self._is_json = file.is_json
        self._required_names = {field.name for field in mapper.fields.required if not field.refers}
        self._translations = mapper.translations
        self._stages = mapper.synonyms.stages
        # Each field's index in a normalized row. Translated cells are appended to the row, because
        # their source column may also be mapped to other fields, or be missing.
        self.indexes = dict(layout.columns)
        for index, field in enumerate(self._translations, len(headers)):
            self.indexes[field] = index
        self.is_export = ID_HEADER in layout.columns
        self._has_escaped_formulas = self.is_export and file.separator is not None
        self._text_indexes = [
            index for field, index in layout.columns.items() if mapper.fields.is_text_field(field)
        ]

    def normalize_row(
        self, line: int, cells: list[Any], warn: WarningCallback
    ) -> list[Any] | BadInputError:
        """Return a normalized copy of `cells`, or the error that rejects the row.

        The row is copied because a workbook yields the same lists in every pass.
        """
        cells = cells[: len(self._headers)]
        for field, fallback_indexes in self._layout.fallback_columns.items():
            _fill_from_fallbacks(fallback_indexes, cells, self._columns[field])
        for field, part_indexes in self._layout.date_parts.items():
            _join_date_parts(part_indexes, cells, self._columns[field])
        if self.is_export:
            self._restore_text(cells)
        elif _may_have_markers(cells):
            self._strip_markers(line, cells, warn)
        for field, translations in self._translations.items():
            cell = ""
            if field in self._columns:
                cell = cells[self._columns[field]]
            cells.append(_translate_cell(cell, translations))
        for field, status_index in self._layout.override_columns.items():
            try:
                self._apply_status(cells, field, cells[status_index])
            except BadInputError as error:
                if not self._is_deleted(cells):
                    return error.prepend_path(self._headers[status_index])
        for field, won_index in self._layout.won_columns.items():
            stage = str(cells[self.indexes["stage"]])
            if not _is_empty(cells[won_index]) and deals.is_won(stage, self._stages):
                cells[self.indexes[field]] = cells[won_index]
        return cells

    def _apply_status(self, cells: list[Any], field: str, status_cell: object) -> None:
        status = None if _is_empty(status_cell) else cell_parsers.parse_text(status_cell)
        if status:
            index = self.indexes[field]
            translations = self._translations.get(field, {})
            stage = deals.get_stage_override(status, str(cells[index]), translations, self._stages)
            if stage is not None:
                cells[index] = stage

    def _is_deleted(self, cells: list[Any]) -> bool:
        if DELETED not in self.indexes:
            return False
        try:
            return cell_parsers.parse_boolean(cells[self.indexes[DELETED]])
        except BadInputError:
            return False

    def _restore_text(self, cells: list[Any]) -> None:
        """Unescape the formulas in an exported row, and mark its text cells as verbatim."""
        if self._has_escaped_formulas:
            cells[:] = [
                formulas.unescape_formula(cell) if type(cell) is str else cell for cell in cells
            ]
        for index in self._text_indexes:
            cell = cells[index]
            if type(cell) is str:
                cells[index] = cell_parsers.VerbatimText(cell)

    def _strip_markers(self, line: int, cells: list[Any], warn: WarningCallback) -> None:
        """Clear each null marker in `cells`, and reduce each list to its first value."""
        for field, index in self._columns.items():
            cell = cells[index]
            if type(cell) is not str:
                continue
            if cell in _NULL_MARKERS and self._is_null(field, cells):
                cells[index] = ""
            elif _LIST_SEPARATOR in cell and _uses_first_value(field):
                cells[index] = cell.partition(_LIST_SEPARATOR)[0]
                header = self._headers[index]
                warn(line, f"{header}: The cell lists several values, and the first is taken.")

    def _is_null(self, field: str, cells: list[Any]) -> bool:
        """Return whether a null marker in `field` means a missing value rather than literal text.

        JSON has a native null. Null is also a surname, which is upper case in JO NULL.
        """
        if self._is_json or field in self._required_names:
            return False
        if field == "lastName" and "firstName" in self._columns:
            first_name = str(cells[self._columns["firstName"]])
            return first_name in _NULL_MARKERS or not first_name.isupper()
        return True


def _translate_cell(cell: object, translations: dict[str, str]) -> object:
    if cell is ABSENT:
        return cell
    try:
        text = cell_parsers.parse_text(cell) or ""
    except BadInputError:
        # An error cell such as #N/A may have a translation. If not, parsing rejects the row later.
        text = str(cell).strip()
    return translations.get(text.casefold(), cell)


def _may_have_markers(cells: list[Any]) -> bool:
    """Return False if no cell has a null marker or a list separator.

    Few rows have one, and searching the joined row is several times faster than searching by cell.
    """
    try:
        text = "".join(cells)
    except TypeError:
        # A workbook or a JSON line can have cells that are not strings.
        return True
    return _LIST_SEPARATOR in text or "NULL" in text or "null" in text or "\\N" in text


def _is_empty(cell: object) -> bool:
    return cell is ABSENT or cell is None or cell in _NULL_MARKERS or not str(cell).strip()


def _fill_from_fallbacks(fallback_indexes: list[int], cells: list[Any], index: int) -> None:
    for fallback_index in fallback_indexes:
        if not _is_empty(cells[index]):
            return
        if cells[fallback_index] is not ABSENT:
            cells[index] = cells[fallback_index]


def _join_date_parts(part_indexes: list[int], cells: list[Any], index: int) -> None:
    """Join the year and month cells into the day cell at `index`, unless it is a complete date."""
    year, month, day = [
        _format_date_part(cells[part_index]) for part_index in (*part_indexes, index)
    ]
    if len(day) > 2 or not (year or month or day):
        return
    if len(year) == 2:
        # With a two-digit year, only a month name makes the order of the parts unambiguous.
        month = _MONTH_NAMES.get(month.lstrip("0"), month)
        cells[index] = f"{year:0>4}-{month}-{day}" if month.isdigit() else f"{day} {month} {year}"
    else:
        cells[index] = f"{year}-{month}-{day}"


def _format_date_part(cell: object) -> str:
    if _is_empty(cell):
        return ""
    return str(cell).strip().removesuffix(".0")


def _uses_first_value(field: str) -> bool:
    if field.startswith(ATTRIBUTE_PREFIX):
        return False
    return field not in ("externalId", "name", "tags", *NAME_PARTS)
