"""Separates the rows of a `Hierarchy` type that reference each other from all other rows.

A family is a set of rows that are connected by such references. It is written in one batch, so a
row may precede its parent in a file of any size, and a dry run finds the parent too.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from salesgraph.errors import BadInputError
from salesgraph.ingest.mapping.fields import ReferenceLookup
from salesgraph.ingest.mapping.inputs import NAME_IF_NEW
from salesgraph.ingest.matching.match_keys import normalize_match_value
from salesgraph.ingest.matching.record_matcher import Row
from salesgraph.ingest.row_reader import RowReader
from salesgraph.spreadsheets.columns import ID_HEADER
from salesgraph.storage.transactions.hierarchies import sort_parents_first

# The name of a field that identifies a record, and its normalized value.
type TargetKey = tuple[str, Hashable]


class RowFamilies:
    """Call `iter_unrelated_rows`, and then `build_families`. Only the latter's rows are retained.

    `lookups` are the table's columns for the hierarchy's reference, in priority order.
    """

    def __init__(self, row_reader: RowReader, lookups: list[ReferenceLookup]) -> None:
        self._row_reader = row_reader
        self._lookups = lookups
        self._rows_by_line: dict[int, Row] = {}
        self._parent_keys_by_line: dict[int, list[TargetKey]] = {}
        # Every key that some row references, and the lines of the rows that have it.
        self._lines_by_key: dict[TargetKey, list[int]] = {}

    def iter_unrelated_rows(self) -> Iterator[Row]:
        """Yield the rows that have no parent and that no row references."""
        self._collect_referenced_keys()
        for row in self._row_reader:
            own_keys = [key for key in self._get_own_keys(row) if key in self._lines_by_key]
            parent_keys = self._get_parent_keys(row)
            if not (own_keys or parent_keys):
                yield row
                continue
            self._rows_by_line[row.line] = row
            self._parent_keys_by_line[row.line] = parent_keys
            for key in own_keys:
                self._lines_by_key[key].append(row.line)

    def build_families(self) -> list[list[Row]]:
        """Return the remaining rows by family, each with its parents first."""
        parent_lines: dict[int, int | None] = dict.fromkeys(self._rows_by_line)
        # A name can match several rows. All join the family, so that the ambiguity is detected.
        components = _DisjointSets()
        for first_line, *other_lines in filter(None, self._lines_by_key.values()):
            for line in other_lines:
                components.merge_sets(first_line, line)
        for line, parent_keys in self._parent_keys_by_line.items():
            for lines in filter(None, map(self._lines_by_key.get, reversed(parent_keys))):
                parent_lines[line] = lines[0]
                components.merge_sets(line, lines[0])
        families = defaultdict(list)
        for line in sort_parents_first(parent_lines):
            families[components.find_representative(line)].append(self._rows_by_line[line])
        return list(families.values())

    def _collect_referenced_keys(self) -> None:
        for _, row_cells in self._row_reader.table.iter_rows():
            if isinstance(row_cells, BadInputError):
                continue
            for lookup in self._lookups:
                if value := self._row_reader.try_parse_cell(lookup.name, row_cells):
                    self._lines_by_key[_build_key(lookup, value)] = []

    def _get_parent_keys(self, row: Row) -> list[TargetKey]:
        return [
            _build_key(lookup, value)
            for lookup in self._lookups
            if (value := self._get_value(row, lookup.name))
        ]

    def _get_own_keys(self, row: Row) -> Iterator[TargetKey]:
        for lookup in self._lookups:
            name = lookup.target_field.name
            value = self._get_value(row, ID_HEADER if name == "id" else name)
            if name == "name":
                value = value or row.data.get(NAME_IF_NEW)
            if value:
                yield _build_key(lookup, value)

    def _get_value(self, row: Row, field: str) -> str | None:
        if row.unparsed_cells:
            return self._row_reader.try_parse_cell(field, row.unparsed_cells)
        return row.data.get(field)


def _build_key(lookup: ReferenceLookup, value: str) -> TargetKey:
    name = lookup.target_field.name
    return name, normalize_match_value(name, value)


class _DisjointSets:
    """A union-find structure of line numbers."""

    def __init__(self) -> None:
        self._links: dict[int, int] = {}

    def find_representative(self, line: int) -> int:
        path = []
        while line in self._links:
            path.append(line)
            line = self._links[line]
        self._links |= dict.fromkeys(path, line)
        return line

    def merge_sets(self, first_line: int, second_line: int) -> None:
        first, second = map(self.find_representative, (first_line, second_line))
        if first != second:
            self._links[first] = second
