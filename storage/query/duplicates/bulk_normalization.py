"""Applies a `Normalizer` to an array of strings in Latin script, with no Python call per string."""

from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.storage.query.columnar.columns import (
    PYTHON_COST,
    BooleanArray,
    BulkConverter,
    NumericArray,
    convert_to_mask,
)
from salesgraph.storage.query.duplicates.normalizers import Normalizer

# Printable ASCII and the accented Latin letters, which have at most two bytes in UTF-8.
_CODE_POINTS = (*range(0x20, 0x7F), *range(0xC0, 0x250))


@cache
def build_bulk_converter(normalizer: Normalizer) -> BulkConverter:
    """Mirror `normalizer` for strings in which each character folds to one ASCII character."""
    folding_table = np.zeros(_CODE_POINTS[-1] + 1, np.uint8)
    for code_point in _CODE_POINTS:
        folded = normalizer.fold(chr(code_point))
        if len(folded) == 1 and folded.isascii():
            folding_table[code_point] = ord(folded)
    characters = "".join(rf"\x{{{code_point:x}}}" for code_point in np.flatnonzero(folding_table))
    return BulkConverter(
        partial(_select_matching_strings, f"^[{characters}]*$"),
        partial(_normalize_strings, normalizer, folding_table),
        cost_per_string=PYTHON_COST,
    )


def _select_matching_strings(pattern: str, strings: pa.Array) -> BooleanArray:
    return convert_to_mask(pc.match_substring_regex(strings, pattern))


def _normalize_strings(
    normalizer: Normalizer, folding_table: NumericArray, strings: pa.Array
) -> pa.Array:
    if len(strings) == 0:
        return strings
    keys = _fold_strings(strings, folding_table)
    for pattern in normalizer.removed_patterns:
        keys = pc.replace_substring_regex(keys, pattern, "")
    offsets, data = _get_buffers(keys)
    is_retained = np.ones(256, bool)
    is_retained[list(normalizer.removed_characters.encode())] = False
    keys = _filter_bytes(offsets, data, is_retained[data])
    return pc.if_else(pc.match_substring_regex(keys, normalizer.required_pattern), keys, None)


def _fold_strings(strings: pa.Array, folding_table: NumericArray) -> pa.Array:
    """Replace each character with the byte that `folding_table` has for its code point."""
    offsets, data = _get_buffers(strings)
    folded_data = folding_table[data]
    lead_indexes = np.flatnonzero(data >= 0xC0)
    high_bits = (data[lead_indexes] & 0x1F).astype(np.int32) << 6
    folded_data[lead_indexes] = folding_table[high_bits | data[lead_indexes + 1] & 0x3F]
    # The table has zeros for the continuation bytes, 0x80 to 0xBF.
    return _filter_bytes(offsets, folded_data, folded_data != 0)


def _get_buffers(strings: pa.Array) -> tuple[NumericArray, NumericArray]:
    """Return the offsets of `strings`, starting at 0, and their UTF-8 bytes."""
    _, offsets_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int32)[strings.offset :][: len(strings) + 1]
    return offsets - offsets[0], np.frombuffer(data_buffer, np.uint8)[offsets[0] : offsets[-1]]


def _filter_bytes(offsets: NumericArray, data: NumericArray, mask: BooleanArray) -> pa.Array:
    """Return the strings of `offsets` and `data` with only the bytes in `mask`."""
    if not mask.all():
        removed_counts = np.searchsorted(np.flatnonzero(~mask), offsets)
        offsets, data = (offsets - removed_counts).astype(np.int32), data[mask]
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
