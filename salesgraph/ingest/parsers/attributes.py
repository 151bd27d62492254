"""Parse attribute columns. All values in a column get one type, so that filters match them."""

import re
from contextlib import suppress
from datetime import tzinfo
from decimal import Decimal

import msgspec

from salesgraph.errors import BadInputError, quote_value
from salesgraph.ingest.options import AttributeType, FeedOptions
from salesgraph.ingest.parsers import cells, currencies, numerals
from salesgraph.ingest.parsers.dates import DateParser
from salesgraph.ingest.parsers.number_formats import FormattedNumber
from salesgraph.storage.access.reps import load_full_access
from salesgraph.storage.model import keys
from salesgraph.storage.model.scalars import decode_json
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.indexes import ranges
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# The precision of a float, and therefore of most JSON clients.
MAX_SIGNIFICANT_DIGITS = 15
# Excludes a plus sign, a space and an exponent, which more often occur in a phone number or an id.
_QUANTITY = re.compile(r"-?[\d.,'’\u202f]+", re.ASCII)
_LEADING_ZERO = re.compile(r"0\d")
_DATE_ONLY = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?"
    r"|\d\d?[-/.]\d\d?[-/.]\d{4}"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{4}"
    r"|[A-Za-z]{3,9} \d\d?, \d{4}"
)
# Attribute types by the first character of their sort keys.
_TYPES_BY_PREFIX = {"b": AttributeType.BOOLEAN, "n": AttributeType.NUMBER, "s": AttributeType.TEXT}
_DATE_ENTRY = re.compile(r"s\d{4}-\d\d-\d\d\t")


class AttributeParser:
    """Parses the column of the attribute at `path`. Observe every cell before parsing any.

    `explicit_type` is the type from `--map`, and `stored_type` is the type of the org's existing
    values at `path`. If both are None, the type is inferred from the cells.
    """

    def __init__(
        self,
        path: tuple[str, ...],
        explicit_type: AttributeType | None,
        stored_type: AttributeType | None,
        is_json: bool,
        options: FeedOptions,
        org_zone: tzinfo,
    ) -> None:
        self.path = path
        self._explicit_type = explicit_type
        self.has_explicit_type = explicit_type is not None
        self._stored_type = stored_type
        self._is_json = is_json
        # If the type stays None, as for JSON Lines, each value keeps its own type.
        self.type = explicit_type or stored_type
        self._should_infer_type = self.type is None and not is_json
        self._date_parser = DateParser(path[-1], options.date_order, org_zone)
        self.date_detector = self._date_parser.format_detector
        self._number_detector = numerals.create_number_detector("a number", options.decimal_mark)

    def observe_cell(self, cell: object) -> None:
        if self._should_infer_type and self.type is not AttributeType.TEXT:
            self._update_inferred_type(cell)
        if self.type is AttributeType.NUMBER:
            self._number_detector.observe_cell(cell)
        elif self.type is AttributeType.DATE:
            self.date_detector.observe_cell(cell)

    def _update_inferred_type(self, cell: object) -> None:
        text = cells.parse_text(cell)
        if not text or cells.is_placeholder(text):
            return
        cell_type = self._infer_cell_type(cell, text)
        if self.type in (None, cell_type):
            self.type = cell_type
        else:
            self.type = AttributeType.TEXT

    def _infer_cell_type(self, cell: object, text: str) -> AttributeType:
        if text.lower() in ("true", "false"):
            return AttributeType.BOOLEAN
        if _is_quantity(cell, text):
            return AttributeType.NUMBER
        if _DATE_ONLY.fullmatch(text) and self.date_detector.can_parse(text):
            return AttributeType.DATE
        if (
            _QUANTITY.fullmatch(text)
            and not _is_code(text)
            and self._number_detector.can_parse(text)
        ):
            return AttributeType.NUMBER
        return AttributeType.TEXT

    def parse_cell(self, cell: object) -> object:
        if self._is_json and self.type is None and not isinstance(cell, str):
            return cell
        text = cells.parse_text(cell)
        if not text:
            return None
        if isinstance(cell, cells.VerbatimText) and text[0] in "[{" and not self._explicit_type:
            # An export writes a list or an object as JSON.
            with suppress(msgspec.DecodeError, RecursionError):
                return decode_json(text)
        if self.type in (None, AttributeType.TEXT):
            return text
        if cells.is_placeholder(text):
            raise cells.UnreadableCellError(f"{quote_value(text)} stands for no value.")
        try:
            return self._parse_typed_value(cell, text)
        except cells.UnreadableCellError as error:
            # The column's type may be wrong, so reject the row rather than warn.
            raise BadInputError(error.message) from None

    def _parse_typed_value(self, cell: object, text: str) -> object:
        if self.type is AttributeType.NUMBER:
            return self._parse_number(cell, text)
        if self.type is AttributeType.DATE:
            return self._date_parser.parse_cell(cell)
        return cells.parse_boolean(cell)

    def _parse_number(self, cell: object, text: str) -> int | float:
        if isinstance(cell, int | float) and _is_quantity(cell, text):
            return _to_json_number(cell)
        if not self._explicit_type and _is_code(text):
            raise BadInputError(f"{quote_value(text)} would lose digits as a number.")
        if not text.isdigit():
            _, symbol = numerals.split_number_and_symbol(text)
            if not currencies.resolve_symbol(symbol):
                raise BadInputError(f"Expected a number, not {quote_value(text)}.")
        return _to_json_number(self._number_detector.parse_text(text))

    def describe_type(self) -> str | None:
        """Return the column's type for the report, and how it relates to the stored type."""
        if self._stored_type is None or self._stored_type is self._explicit_type:
            return self.type
        if self._explicit_type:
            return f"{self._explicit_type}, though the org has {self._stored_type} there"
        return f"{self._stored_type}, as in the org"


def _is_quantity(cell: object, text: str) -> bool:
    """Return whether `cell` is a native workbook or JSON number that is not formatted as a code."""
    if isinstance(cell, FormattedNumber):
        return text == cells.format_number(cell)
    return isinstance(cell, int | float) and not isinstance(cell, bool)


def _is_code(text: str) -> bool:
    """Return whether `text` would lose digits as a number: it has a leading zero or is too long."""
    if _LEADING_ZERO.match(text):
        return True
    integer_part = text.partition(".")[0]
    return len(integer_part) > MAX_SIGNIFICANT_DIGITS and integer_part.isdigit()


def _to_json_number(number: Decimal | float) -> int | float:
    if -(2**63) < number < 2**63 and number == int(number):
        return int(number)
    return float(number)


async def infer_stored_type(
    snapshot: ReadTransaction, record_type: RecordType, path: tuple[str, ...]
) -> AttributeType | None:
    """Return the type of the indexed values at `path`, or None if they have none or several."""
    index_name = keys.get_attribute_index_name(path)
    access = await load_full_access(snapshot, record_type)
    partitions = access.get_partitions(record_type)
    index_keys = [
        keys.get_index_key(partition, record_type, index_name) for partition in partitions
    ]
    stored_types = []
    for prefix, attribute_type in _TYPES_BY_PREFIX.items():
        prefix_ranges = [ranges.build_prefix_range(key, prefix) for key in index_keys]
        if any(await ranges.count_range_members(snapshot, prefix_ranges)):
            stored_types.append(attribute_type)
    if len(stored_types) != 1:
        return None
    if stored_types == [AttributeType.TEXT] and await _has_only_dates(snapshot, index_keys):
        return AttributeType.DATE
    return stored_types[0]


async def _has_only_dates(snapshot: ReadTransaction, index_keys: list[str]) -> bool:
    """Return whether all indexed strings are ISO dates, reading the index in pages.

    JSON has no date type, so dates are stored as strings.
    """
    for key in index_keys:
        entries = await loading.load_member_range(snapshot.begin_scan(), key, "[s", limit=0)
        while entries:
            if not all(_DATE_ENTRY.match(entry) for entry in entries):
                return False
            lower_bound = "(" + entries[-1]
            entries = await loading.load_member_range(
                snapshot.begin_scan(), key, lower_bound, limit=0
            )
    return True
