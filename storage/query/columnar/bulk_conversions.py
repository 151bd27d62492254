"""Array versions of the commonest conversions of a column's strings, for large dictionaries.

Each handles only the usual strings: printable ASCII text, or a plain decimal. The Python function
that it mirrors defines the result, and converts all other strings.
"""

from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.storage.model import sort_keys
from salesgraph.storage.query.columnar.columns import (
    BooleanArray,
    BulkConverter,
    NumericArray,
    convert_to_mask,
)
from salesgraph.storage.query.expressions import FieldExpression, StoredField

MAX_PLAIN_PLACES = 2
# A number of this length survives a round trip through a float, and fits in 64 bits as cents.
_MAX_PLAIN_LENGTH = 15
_POWERS_OF_TEN = 10 ** np.arange(MAX_PLAIN_PLACES + 1)
_ASCII_BYTES = bytes(range(128))


class PlainDecimals(NamedTuple):
    """Each number's digits as an integer, and how many of them follow the decimal point."""

    digits: NumericArray
    places: NumericArray


def _get_stored_type(expression: FieldExpression) -> type | None:
    if isinstance(expression, StoredField) and not expression.field.nested:
        stored_type: type = expression.field.type
        return stored_type
    return None


def translate_bytes(strings: pa.Array, table: bytes) -> pa.Array:
    """Apply `bytes.translate` to all `strings` at once."""
    validity, offsets, data = strings.buffers()
    buffers = [validity, offsets, pa.py_buffer(data.to_pybytes().translate(table))]
    return pa.Array.from_buffers(strings.type, len(strings), buffers, offset=strings.offset)


def _select_printable(strings: pa.Array) -> BooleanArray:
    return convert_to_mask(pc.ascii_is_printable(strings))


def _fold_strings(strings: pa.Array, fold: Callable[[str], str]) -> pa.Array:
    return translate_bytes(
        strings, bytes.maketrans(_ASCII_BYTES, fold(_ASCII_BYTES.decode()).encode())
    )


def get_folding_converter(
    expression: FieldExpression, fold: Callable[[str], str]
) -> BulkConverter | None:
    """Mirror `fold`, which must map each ASCII character to one."""
    if _get_stored_type(expression) is not str:
        return None
    return BulkConverter(_select_printable, lambda strings: _fold_strings(strings, fold))


def _count_places(strings: pa.Array) -> NumericArray:
    point_indexes = pc.find_substring(strings, ".").fill_null(-1).to_numpy()
    lengths = pc.binary_length(strings).fill_null(0).to_numpy()
    places: NumericArray = np.where(point_indexes < 0, 0, lengths - point_indexes - 1)
    return places


def _select_plain_decimals(strings: pa.Array) -> BooleanArray:
    has_only_digits = pc.equal(pc.binary_length(pc.ascii_ltrim(strings, "0123456789.")), 0)
    is_short = pc.less_equal(pc.binary_length(strings), _MAX_PLAIN_LENGTH)
    mask = convert_to_mask(pc.and_(has_only_digits, is_short))
    mask &= _count_places(strings) <= MAX_PLAIN_PLACES
    return mask


def get_decimal_converter(
    expression: FieldExpression, convert: Callable[[PlainDecimals], pa.Array]
) -> BulkConverter | None:
    """Return a converter that calls `convert` for the short, unsigned numbers of a column."""
    if _get_stored_type(expression) not in (Decimal, int):
        return None

    def convert_strings(strings: pa.Array) -> pa.Array:
        places = _count_places(strings)
        digits = np.rint(strings.cast(pa.float64()).to_numpy() * _POWERS_OF_TEN.take(places))
        return convert(PlainDecimals(digits.astype(np.int64), places))

    return BulkConverter(_select_plain_decimals, convert_strings)


def _encode_numbers(decimals: PlainDecimals) -> pa.Array:
    digits = pa.array(decimals.digits).cast(pa.string())
    exponents = pc.binary_length(digits).to_numpy() - 1 - decimals.places
    biased_exponents = pa.array(exponents + sort_keys.EXPONENT_BIAS).cast(pa.string())
    positive_keys = pc.binary_join_element_wise(
        sort_keys.POSITIVE_PREFIX, biased_exponents, pc.ascii_rtrim(digits, "0"), ""
    )
    return pc.if_else(decimals.digits > 0, positive_keys, sort_keys.encode_number(0))


def _encode_texts(strings: pa.Array) -> pa.Array:
    folded = _fold_strings(strings, sort_keys.fold_text)
    return pc.binary_join_element_wise(sort_keys.encode_text(""), folded, "")


def get_sort_key_converter(expression: FieldExpression) -> BulkConverter | None:
    """Mirror `expression.get_sort_key`."""
    if _get_stored_type(expression) is str:
        return BulkConverter(_select_printable, _encode_texts)
    return get_decimal_converter(expression, _encode_numbers)
