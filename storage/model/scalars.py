"""Scalar field types: input parsing, hash encoding, JSON output and sort keys."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from functools import cache, lru_cache
from time import time_ns
from typing import Any

import msgspec

from salesgraph.errors import BadInputError, prefix_error_path, quote_value
from salesgraph.storage.model import sort_keys
from salesgraph.storage.model.rate_history import DatedRate, RateHistory
from salesgraph.storage.model.records import CURRENCY, NOT_BLANK
from salesgraph.storage.model.traits import ExchangeRates, FieldOption, FieldOptions, Instant, Tags

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
DECIMAL_DIGITS = 40
# Dates repeat across records, so this many parsed and formatted dates are cached.
DATE_CACHE_SIZE = 4096
# The history is one hash field, which a worker decodes in one step.
MAX_RATE_HISTORY_ENTRIES = 50_000
MAX_OPTION_COUNT = 1000
MAX_OPTION_LENGTH = 255
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)


class ExactNumber(float):
    """A JSON number that retains its source text, so that an unquoted amount stays exact."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


decode_json = msgspec.json.Decoder(float_hook=ExactNumber).decode
encode_json = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(number.text)).encode


def get_current_instant() -> Instant:
    """Return the current time, truncated to milliseconds."""
    return Instant(time_ns() // 1_000_000 * 1000)


@dataclass(frozen=True, slots=True)
class Scalar:
    """The conversion functions for the values of one field type."""

    # Completes "Expected ..." in an error message.
    expected: str
    # Raises ValueError, TypeError or KeyError for an invalid value.
    convert: Callable[[Any], Any]
    to_text: Callable[[Any], str]
    sort_key: Callable[[Any], str]
    to_json: Callable[[Any], Any] | None = None
    # Whether it is indexed as one set per value instead of one sorted set.
    has_low_cardinality: bool = False
    # Values of this type skip `convert`.
    passthrough_type: type | None = None

    def parse(self, value: object) -> Any:
        """Convert the input `value`, or raise `BadInputError`."""
        if type(value) is self.passthrough_type:
            return value
        try:
            return self.convert(value)
        except TypeError, ValueError, KeyError, OverflowError:
            raise BadInputError(f"Expected {self.expected}, not {quote_value(value)}.") from None


def _build_type_check(*types: type) -> Callable[[Any], Any]:
    def check_type(value: Any) -> Any:
        if type(value) not in types:
            raise TypeError
        return value

    return check_type


_require_string = _build_type_check(str)
_require_list = _build_type_check(list)
_require_string_or_number = _build_type_check(str, int, float)


def _parse_float(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(value):
        raise ValueError
    return float(value)


def _parse_decimal(value: Any) -> Decimal:
    if isinstance(value, ExactNumber):
        text = value.text
    else:
        text = str(_require_string_or_number(value))
    if len(text) > 3 * DECIMAL_DIGITS or not _DECIMAL.fullmatch(text):
        raise ValueError
    number = Decimal(text)
    if len(text) <= DECIMAL_DIGITS and "e" not in text.lower():
        # It cannot have too many digits, and counting them is slow.
        return number
    if number.adjusted() >= DECIMAL_DIGITS or int(number.as_tuple().exponent) < -DECIMAL_DIGITS:
        raise ValueError
    return number


@lru_cache(DATE_CACHE_SIZE)
def _parse_date(value: Any) -> date:
    if not _DATE.fullmatch(value):
        raise ValueError
    return date.fromisoformat(value)


_format_date = lru_cache(DATE_CACHE_SIZE)(date.isoformat)


def _parse_instant(value: Any) -> int:
    date_time = datetime.fromisoformat(value)
    if date_time.tzinfo is None:
        raise ValueError
    return (date_time.astimezone(UTC) - EPOCH) // MICROSECOND


@lru_cache(16)
def _encode_instant_sort_key(instant: int) -> str:
    """Cached, because all records of a commit have the same timestamp."""
    return f"n{instant + 2**59:015x}"


def _parse_tags(value: Any) -> Tags:
    return Tags([_require_string(tag) for tag in _require_list(value)])


def _parse_exchange_rates(value: Any) -> ExchangeRates:
    rates: dict[str, Decimal] = {}
    for index, item in enumerate(_require_list(value)):
        if not isinstance(item, dict) or item.keys() != {"currency", "rate"}:
            raise ValueError
        with prefix_error_path(index, "currency"):
            currency = _parse_currency(item["currency"])
            if currency in rates:
                raise BadInputError(f"{currency} has two rates. Specify only one.")
        with prefix_error_path(index, "rate"):
            rates[currency] = _parse_rate(item["rate"])
    return ExchangeRates(rates.items())


def _parse_currency(value: object) -> str:
    if not (isinstance(value, str) and CURRENCY.regex.fullmatch(value)):
        raise BadInputError(f"Expected {CURRENCY.expected}, not {quote_value(value)}.")
    return value


def _parse_rate(value: object) -> Decimal:
    rate: Decimal = SCALARS[Decimal].parse(value)
    if rate <= 0:
        raise BadInputError(f"Expected a rate above 0, not {quote_value(value)}.")
    return rate


def check_rate_history_size(entry_count: int) -> None:
    if entry_count > MAX_RATE_HISTORY_ENTRIES:
        raise BadInputError(
            f"`exchangeRateHistory` would have {entry_count:,} rates, and the limit is "
            f"{MAX_RATE_HISTORY_ENTRIES:,}. Replace it with fewer, such as monthly rates for "
            "earlier years."
        )


def _parse_rate_history(value: Any) -> RateHistory:
    check_rate_history_size(len(_require_list(value)))
    entries: dict[tuple[str, date], DatedRate] = {}
    for index, item in enumerate(value):
        if not isinstance(item, dict) or item.keys() - {"validFrom"} != {"currency", "rate"}:
            message = "Expected an object with `currency`, `rate` and optionally `validFrom`."
            raise BadInputError(message, field=str(index))
        # Unlike `with`, `try` has no overhead, and a history can have thousands of entries.
        name = "currency"
        try:
            currency = _parse_currency(item[name])
            name = "rate"
            rate = None if item[name] is None else _parse_rate(item[name])
            name = "validFrom"
            valid_from = None if item.get(name) is None else SCALARS[date].parse(item[name])
            entry = DatedRate(currency, rate, valid_from)
            other_entry = entries.setdefault(entry.get_sort_key(), entry)
            if other_entry is not entry:
                start = f"from {valid_from}" if valid_from else "without `validFrom`"
                raise BadInputError(
                    f"{currency} has two rates {start}: {other_entry.rate or 'null'} and "
                    f"{rate or 'null'}. Specify only one."
                )
        except BadInputError:
            with prefix_error_path(index, name):
                raise
    return RateHistory.from_entries(entries.values())


def _convert_rate_history_to_json(history: RateHistory) -> list[dict[str, str | None]]:
    return [
        {
            "currency": currency,
            "rate": None if rate is None else format_decimal(rate),
            "validFrom": None if valid_from is None else valid_from.isoformat(),
        }
        for currency, rate, valid_from in history
    ]


def _encode_rate_history(history: RateHistory) -> str:
    return _encode_json_string(
        [(currency, rate and format_decimal(rate), day) for currency, rate, day in history]
    )


def _encode_rates(rates: ExchangeRates) -> str:
    return _encode_json_string([(currency, format_decimal(rate)) for currency, rate in rates])


def _convert_rates_to_json(rates: ExchangeRates) -> list[dict[str, str]]:
    return [{"currency": currency, "rate": format_decimal(rate)} for currency, rate in rates]


def _parse_field_options(value: Any) -> FieldOptions:
    if len(_require_list(value)) > MAX_OPTION_COUNT:
        raise BadInputError(f"Expected at most {MAX_OPTION_COUNT:,} options, not {len(value):,}.")
    options = []
    used_texts: set[tuple[str, str]] = set()
    for index, item in enumerate(value):
        if not isinstance(item, dict) or item.keys() - {"label", "isRetired"} != {"value"}:
            message = "Expected an object with `value`, and optionally `label` and `isRetired`."
            raise BadInputError(message, field=str(index))
        fields = {"label": item["value"], "isRetired": False}
        fields |= {name: member for name, member in item.items() if member is not None}
        for name in "value", "label":
            with prefix_error_path(index, name):
                text = _parse_option_text(fields.get(name))
                if (name, text) in used_texts:
                    raise BadInputError(f"Two options have the {name} {quote_value(text)}.")
            used_texts.add((name, text))
        with prefix_error_path(index, "isRetired"):
            is_retired = SCALARS[bool].parse(fields["isRetired"])
        options.append(FieldOption(fields["value"], fields["label"], is_retired))
    return FieldOptions(options)


def _parse_option_text(value: object) -> str:
    if isinstance(value, str) and len(value) <= MAX_OPTION_LENGTH and value.strip():
        return value
    raise BadInputError(
        f"Expected {NOT_BLANK.expected}, of at most {MAX_OPTION_LENGTH} characters, "
        f"not {quote_value(value)}."
    )


def _convert_options_to_json(options: FieldOptions) -> list[dict[str, str | bool]]:
    return [
        {"value": value, "label": label, "isRetired": is_retired}
        for value, label, is_retired in options
    ]


def _encode_json_string(value: object) -> str:
    return msgspec.json.encode(value).decode()


def format_decimal(number: Decimal) -> str:
    """Format `number` without an exponent. `str` is faster than `format`, and rarely uses one."""
    text = str(number)
    if "E" in text:
        return format(number, "f")
    return text


def format_instant(instant: int) -> str:
    """Format `instant` as an ISO 8601 timestamp in UTC."""
    date_time = EPOCH + timedelta(0, 0, instant)
    precision = "milliseconds"
    if instant % 1000:
        precision = "microseconds"
    # "Z" replaces "+00:00".
    return date_time.isoformat("T", precision)[:-6] + "Z"


SCALARS: dict[object, Scalar] = {
    str: Scalar("text", _require_string, str, sort_keys.encode_folded_text, passthrough_type=str),
    int: Scalar("a whole number", _build_type_check(int), str, sort_keys.encode_number),
    float: Scalar("a number", _parse_float, repr, sort_keys.encode_number),
    bool: Scalar(
        "true or false",
        _build_type_check(bool),
        lambda flag: str(flag).lower(),
        "b{:d}".format,
        has_low_cardinality=True,
    ),
    date: Scalar(
        "a date such as 2026-03-01", _parse_date, _format_date, lambda day: "s" + _format_date(day)
    ),
    Decimal: Scalar(
        'a decimal such as "1200.50", '
        f"of at most {DECIMAL_DIGITS} digits on each side of the point",
        _parse_decimal,
        format_decimal,
        sort_keys.encode_number,
        format_decimal,
    ),
    Instant: Scalar(
        "a date and time with an offset, such as 2026-03-01T09:30:00Z",
        _parse_instant,
        str,
        _encode_instant_sort_key,
        format_instant,
    ),
    Tags: Scalar(
        "a list of strings", _parse_tags, _encode_json_string, str, has_low_cardinality=True
    ),
    ExchangeRates: Scalar(
        'a list such as [{"currency": "EUR", "rate": "1.08"}]',
        _parse_exchange_rates,
        _encode_rates,
        str,
        _convert_rates_to_json,
    ),
    FieldOptions: Scalar(
        'a list such as [{"value": "web", "label": "Website"}]',
        _parse_field_options,
        _encode_json_string,
        str,
        _convert_options_to_json,
    ),
    RateHistory: Scalar(
        'a list such as [{"currency": "EUR", "rate": "1.08", "validFrom": "2026-03-01"}]',
        _parse_rate_history,
        _encode_rate_history,
        str,
        _convert_rate_history_to_json,
    ),
}


@cache
def get_scalar(python_type: Any) -> Scalar:
    """Return the `Scalar` for a type in `SCALARS`, or for an enum, sorted in declaration order."""
    if python_type in SCALARS:
        return SCALARS[python_type]
    members: dict[str, StrEnum] = {member.value: member for member in python_type}
    sort_keys_by_name = {name: f"n{index:03}" for index, name in enumerate(members)}
    return Scalar(
        "one of " + ", ".join(members),
        members.__getitem__,
        str,
        sort_keys_by_name.__getitem__,
        has_low_cardinality=True,
    )


def parse_instant_argument(value: object, name: str) -> Instant | None:
    """Parse the optional timestamp `value`. An error has the argument `name` as its path."""
    if value is None:
        return None
    with prefix_error_path(name):
        return Instant(SCALARS[Instant].parse(value))
