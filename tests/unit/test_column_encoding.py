"""Segments round-trip, and each bulk conversion agrees with the Python function that it mirrors."""

import asyncio
from random import Random

import numpy as np
import pyarrow as pa
import pytest

from salesgraph.limits import RequestUsage
from salesgraph.storage.model import sort_keys
from salesgraph.storage.model.registry import Model
from salesgraph.storage.query.aggregation import aggregators
from salesgraph.storage.query.columnar import bulk_conversions, segments
from salesgraph.storage.query.columnar.columns import Column, ColumnDictionary, build_string_array
from salesgraph.storage.query.columnar.frames import build_string_converter
from salesgraph.storage.query.expressions import StoredField
from salesgraph.storage.query.ordering import column_sort
from salesgraph.storage.query.ordering.sort_order import Sort

FIELD_PATHS = Model().types["resource"].field_paths
NAME, AMOUNT, QUANTITY = (
    StoredField.from_field_path(FIELD_PATHS[name]) for name in ("name", "cost.amount", "quantity")
)


def generate_strings(expression):
    rng = Random(1)

    def generate_digits(max_length):
        return "".join(rng.choices("0000123456789", k=rng.randint(1, max_length)))

    if expression is NAME:
        alphabets = [[chr(code) for code in range(32, 127)]] * 3 + ["aZ `\t\n\x00\x7féßİ\u0301😀"]
        strings = ["".join(rng.choices(rng.choice(alphabets), k=rng.randrange(12))) for _ in range(2000)]
    else:
        strings = [rng.choice(["", "", "-"]) + str(int(generate_digits(18))) for _ in range(2000)]
        if expression is AMOUNT:
            strings = [string + rng.choice(["", "." + generate_digits(4)]) for string in strings]
            strings += ["0.00", "0.05", "0.5", "10000000", "9999999.99", "999999999999999"]
    return build_string_array(list(dict.fromkeys([*strings[:500], None, *strings[500:]])))


def iter_conversions():
    def skip_null(convert):
        return lambda value: None if value is None else convert(value)

    for fold in sort_keys.fold_text, sort_keys.fold_case:
        yield NAME, skip_null(fold), pa.string(), bulk_conversions.get_folding_converter(NAME, fold)
    for expression in NAME, AMOUNT, QUANTITY:
        converter = bulk_conversions.get_sort_key_converter(expression)
        yield expression, skip_null(expression.get_sort_key), pa.string(), converter
        for sort in Sort(expression, descending=False), Sort(expression, descending=True):
            yield expression, sort.value_encoder, pa.binary(), column_sort.get_position_converter(sort)
    for expression in AMOUNT, QUANTITY:
        converter = bulk_conversions.get_decimal_converter(expression, aggregators._parse_numbers)
        yield expression, aggregators._parse_number, aggregators._PARSED_NUMBER_TYPE, converter
    converter = bulk_conversions.get_decimal_converter(AMOUNT, column_sort._convert_to_floats)
    yield AMOUNT, column_sort._convert_to_float, pa.float64(), converter


@pytest.mark.parametrize(("expression", "convert", "array_type", "converter"), list(iter_conversions()))
def test_bulk_conversion_equals_python_conversion(expression, convert, array_type, converter):
    strings = generate_strings(expression)
    convert_string = build_string_converter(expression, convert)
    mask = converter.select(strings)
    assert 0.2 < mask.mean() < 1
    for subset in strings, strings.slice(3), strings.filter(mask), strings.filter(~mask):
        dictionary = ColumnDictionary(subset)
        actual = asyncio.run(
            dictionary.compute_derived_array(RequestUsage(None), "", convert_string, array_type, converter)
        )
        assert actual.equals(pa.array(map(convert_string, subset.to_pylist()), array_type))


@pytest.mark.parametrize(
    "values", [[], [None], [""], ["b", None, "é", "b", ""], [str(n % 300) for n in range(70_000)]], ids=len
)
def test_column_round_trips(values):
    codes, dictionary = segments.decode_column(segments.encode_column(Column.from_strings(build_string_array(values))))
    assert dictionary.strings.take(codes).to_pylist() == values


@pytest.mark.parametrize("values", [[], [127], [128], [5, 2**52, 3], [*range(200), 0], [*range(127, 400, 128)]])
def test_seqs_round_trip(values):
    assert segments.decode_seqs(segments.encode_seqs(np.array(values, np.int64))).tolist() == values
