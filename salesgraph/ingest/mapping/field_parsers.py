"""Select the parser for a field from its type and traits in the model."""

import re
import shlex
from collections.abc import Callable
from datetime import date, tzinfo
from decimal import Decimal
from enum import EnumType
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from salesgraph.errors import BadInputError, quote_value
from salesgraph.ingest.mapping.fields import DELETED
from salesgraph.ingest.mapping.id_prefix import PrefixedIdParser
from salesgraph.ingest.mapping.synonyms import Synonyms, normalize_name
from salesgraph.ingest.mapping.table import Table
from salesgraph.ingest.options import FeedOptions
from salesgraph.ingest.parsers import cells
from salesgraph.ingest.parsers.dates import DateParser, DateTimeParser
from salesgraph.ingest.parsers.format_detection import FormatDetector
from salesgraph.ingest.parsers.numerals import NumberParser
from salesgraph.storage.model.records import CURRENCY, Address
from salesgraph.storage.model.traits import FieldOptions, Instant, Tags
from salesgraph.storage.model.types import Field, get_hash_type

_ADDRESS_TYPE = get_hash_type(Address)
_EMAIL_FIELD_NAME = re.compile(r"email|.*Email")
# The maximum number of a column's unknown values in one error message.
MAX_LISTED_VALUES = 20


class FieldParser(NamedTuple):
    """The functions that parse the cells of one column."""

    parse_cell: Callable[[Any], Any]
    # Set if the format is inferred from the column. It is called with every cell before parsing.
    observe_cell: Callable[[Any], None] | None = None
    # Set if the column can contain dates.
    date_detector: FormatDetector[str] | None = None


def create_field_parser(
    name: str, table: Table, options: FeedOptions, zone: tzinfo, org_zone: tzinfo
) -> FieldParser:
    """Return the parser for the field `name`, which must not be an amount or an attribute.

    `zone` is the time zone of timestamps that have no offset.
    """
    fields = table.fields
    # An exported sheet has the stored external ids, which already include their prefixes.
    if options.id_prefix and not table.is_export:
        id_parser = PrefixedIdParser(options.id_prefix, fields.record_type)
        lookup = fields.lookups_by_name.get(name)
        if name == "externalId":
            return FieldParser(id_parser.parse_id)
        if lookup and lookup.target_field.name == "externalId":
            return FieldParser(id_parser.parse_reference)
    if name == DELETED:
        return FieldParser(cells.parse_boolean)
    if name in fields.lookups_by_name:
        if fields.lookups_by_name[name].target_field.unique:
            return FieldParser(cells.parse_code)
        return FieldParser(cells.parse_text)
    if name not in fields.stored:
        return FieldParser(cells.parse_text)
    field = fields.stored[name]
    if field.hash_type is _ADDRESS_TYPE:
        return FieldParser(cells.parse_address)
    if field.nested:
        return FieldParser(cells.parse_object)
    if field.type is Tags:
        return FieldParser(cells.parse_tags)
    if field.type is FieldOptions:
        return FieldParser(_parse_options)
    if field.type is bool or isinstance(field.type, EnumType):
        choice_parser = ChoiceParser(name, field.type, table.synonyms)
        return FieldParser(choice_parser.parse_cell, choice_parser.observe_cell)
    if field.type is date:
        date_parser = DateParser(name, options.date_order, org_zone)
        detector = date_parser.format_detector
        return FieldParser(date_parser.parse_cell, detector.observe_cell, detector)
    if field.type is Instant:
        datetime_parser = DateTimeParser(name, options.date_order, zone)
        detector = datetime_parser.format_detector
        return FieldParser(datetime_parser.parse_cell, detector.observe_cell, detector)
    if field.type is float and field.between and field.between.low in (-90, -180):
        return FieldParser(cells.parse_degrees)
    if field.type in (int, float, Decimal):
        number_parser = NumberParser(field, options.decimal_mark)
        return FieldParser(number_parser.parse_cell, number_parser.format_detector.observe_cell)
    return FieldParser(_get_text_parser(field))


def _parse_options(cell: object) -> object:
    """Parse a definition's options: a JSON list of objects, or a list of values as for tags."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            cell = msgspec.json.decode(cell)
        except msgspec.DecodeError, RecursionError:
            raise BadInputError(f"Expected a JSON list, not {quote_value(cell)}.") from None
    items = cell if isinstance(cell, list) else cells.parse_tags(cell)
    return [{"value": item} if isinstance(item, str) else item for item in items or ()]


def _get_text_parser(field: Field) -> Callable[[Any], str | None]:
    if _EMAIL_FIELD_NAME.fullmatch(field.name):
        return cells.parse_email
    if field.unique or field.is_phone or field is _ADDRESS_TYPE.fields["postalCode"]:
        return cells.parse_code
    if field.matches is CURRENCY:
        return cells.parse_currency_code
    if field.name == "title":
        return cells.parse_job_title
    return cells.parse_text


class ChoiceParser:
    """Parses a column of enum or boolean values.

    Call `observe_cell` on every cell before `parse_cell`, so one error lists all unknown values.
    """

    def __init__(self, field: str, value_type: Any, synonyms: Synonyms) -> None:
        self._field = field
        self._values: dict[str, Any] = {"true": True, "false": False}
        if value_type is not bool:
            self._values = {member.value: member.value for member in value_type}
        self._values_by_normalized_text: dict[str, Any] = {
            name: self._values[value]
            for name, value in synonyms.build_value_table(value_type).items()
            if value in self._values
        }
        self._values_by_normalized_text |= {
            normalize_name(text): value for text, value in self._values.items()
        }
        # A cache by raw text, so that each distinct text is normalized only once.
        self._values_by_text = dict(self._values)
        self._unknown_texts: dict[str, str] = {}

    def observe_cell(self, cell: object) -> None:
        text = cells.parse_text(cell)
        if not text or text in self._values_by_text:
            return
        if normalize_name(text) in self._values_by_normalized_text:
            self._values_by_text[text] = self._values_by_normalized_text[normalize_name(text)]
        elif len(self._unknown_texts) <= MAX_LISTED_VALUES:
            self._unknown_texts.setdefault(text.casefold(), text)

    def parse_cell(self, cell: object) -> object:
        text = cells.parse_text(cell)
        if not text:
            return None
        if text not in self._values_by_text:
            raise BadInputError(self._error_message)
        return self._values_by_text[text]

    @cached_property
    def _error_message(self) -> str:
        texts = list(self._unknown_texts.values())
        listed_texts = ", ".join(quote_value(text) for text in texts[:MAX_LISTED_VALUES])
        if len(texts) > MAX_LISTED_VALUES:
            listed_texts += " and others"
        options = " ".join(self._format_value_option(text) for text in texts[:MAX_LISTED_VALUES])
        return (
            f"Expected one of {', '.join(self._values)}, not {listed_texts}. "
            f"Add {options}, with one of those for VALUE."
        )

    def _format_value_option(self, text: str) -> str:
        if not text.isprintable() or len(text) > 80:
            text = "TEXT"
        return "--value " + shlex.quote(f"{self._field}:{text}=VALUE")
