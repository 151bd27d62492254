"""Keys that match rows to records: reading, normalization and duplicate detection."""

from array import array
from collections import Counter
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

from salesgraph.errors import BadInputError, prefix_error_path, quote_value
from salesgraph.ingest.mapping import inputs
from salesgraph.ingest.mapping.field_parsers import FieldParser
from salesgraph.ingest.mapping.table import Table
from salesgraph.ingest.parsers import cells
from salesgraph.ingest.readers.files import ABSENT
from salesgraph.spreadsheets.columns import ID_HEADER
from salesgraph.storage.model import salesforce_ids, validation
from salesgraph.storage.model.emails import is_same_address
from salesgraph.storage.model.sort_keys import fold_text_keeping_accents

# Duplicates are counted per bucket, so that no dictionary contains all the hashes at once.
BUCKET_COUNT = 1024


class MatchKey(NamedTuple):
    """The field and value by which a row is matched to a stored record."""

    field: str
    value: str
    # The row's reference to the parent or customer within which the name is matched. It is () if
    # the reference cells are empty, and None if the name is matched across the org.
    scope: tuple[Hashable, ...] | None = None

    def normalize(self) -> Hashable:
        """Return a hashable value that is equal for two keys that identify the same record."""
        if self.field == ID_HEADER:
            return self.value
        return self.field, normalize_match_value(self.field, self.value), self.scope


class MatchKeyReader:
    """Extracts the `MatchKey` from a row's cells."""

    def __init__(self, table: Table, parsers: dict[str, FieldParser]) -> None:
        self._table = table
        self._record_type = table.fields.record_type
        self._parsers = parsers
        self._name_fields = [field for field in inputs.NAME_SOURCES if field in parsers]
        scope = table.fields.name_scope
        self.scope_lookups = []
        if scope:
            self.scope_lookups = [
                lookup
                for lookup in table.fields.lookups_by_reference[scope]
                if lookup.name in parsers
            ]

    def read_key(self, row_cells: list[Any]) -> MatchKey:
        """Return the row's highest-priority key.

        Raise `BadInputError` if it has none, or if it has an empty `externalId` in a CRM export.
        """
        for field in self._table.match_fields:
            if field == "name":
                break
            value = self._parse_field(field, row_cells)
            if value:
                self._validate_key(field, value)
                return MatchKey(field, value)
            if field == "externalId" and not self._table.is_export:
                raise self._build_empty_key_error()
        name_values = {field: self._parse_field(field, row_cells) for field in self._name_fields}
        name = inputs.derive_name(name_values)
        if not name:
            raise self._build_empty_key_error()
        return MatchKey("name", name, self._read_scope(row_cells))

    def _validate_key(self, field: str, value: str) -> None:
        if field == ID_HEADER:
            with prefix_error_path(self._table.get_header(field)):
                validation.validate_id(self._record_type, value)
        if field != "externalId" or ":" not in value or self._table.is_export:
            return
        if self._record_type.model.find_type(value):
            raise BadInputError(
                f"{quote_value(value)} is salesgraph's id, not a CRM's. `salesgraph import` reads "
                f"exports, and --map COLUMN={ID_HEADER} matches on such ids.",
                field=self._table.get_header(field),
            )

    def _read_scope(self, row_cells: list[Any]) -> tuple[Hashable, ...] | None:
        if not self.scope_lookups:
            return None
        for lookup in self.scope_lookups:
            value = self._parse_field(lookup.name, row_cells)
            if value:
                return lookup.name, normalize_match_value(lookup.target_field.name, value)
        return ()

    def _parse_field(self, field: str, row_cells: list[Any]) -> str | None:
        cell = row_cells[self._table.columns[field]]
        if cell is ABSENT:
            return None
        try:
            value: str | None = self._parsers[field].parse_cell(cell)
        except cells.UnreadableCellError:
            return None
        except BadInputError as error:
            raise error.prepend_path(self._table.get_header(field)) from None
        return value

    def _build_empty_key_error(self) -> BadInputError:
        header = self._table.get_header(self._table.match_fields[0])
        return BadInputError(
            "The cell is empty, but rows are matched by this column.", field=header
        )


@lru_cache(maxsize=4096)
def normalize_match_value(field: str, value: str) -> Hashable:
    """Return a key that is equal for two values of `field` that identify the same record.

    Names are normalized as in search, except for accents: Müller and Muller may be two companies.
    """
    if field == "name":
        return fold_text_keeping_accents(value)
    if field == "externalId":
        return salesforce_ids.normalize_id(value)
    if field == "email":
        return _EmailKey(value)
    return value


class _EmailKey:
    """An email address as a dictionary key, which ignores only differences of case."""

    __slots__ = ("address",)

    def __init__(self, address: str) -> None:
        self.address = address

    def __hash__(self) -> int:
        return hash(self.address.casefold())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _EmailKey) and is_same_address(self.address, other.address)


class KeyHashes:
    """A multiset of key hashes, at eight bytes per row, for membership and duplicate tests."""

    def __init__(self) -> None:
        self._buckets = [array("q") for _ in range(BUCKET_COUNT)]

    def add(self, key: Hashable) -> None:
        key_hash = hash(key)
        self._buckets[key_hash % BUCKET_COUNT].append(key_hash)

    def __contains__(self, key: Hashable) -> bool:
        key_hash = hash(key)
        return key_hash in self._buckets[key_hash % BUCKET_COUNT]

    def count_duplicates(self) -> dict[int, int]:
        """Return the count of each hash added more than once. Unequal keys may share a hash."""
        counts: dict[int, int] = {}
        for bucket in self._buckets:
            counts |= {key_hash: count for key_hash, count in Counter(bucket).items() if count > 1}
        return counts
