"""The compiled loops of `accessors.py` return what the equivalent Python loops return."""

from types import SimpleNamespace

import pytest

from salesgraph.accessors import compile_column_reader, compile_filter, compile_row_builder


def create_items(attribute, values):
    return [SimpleNamespace(**{attribute: value}) for value in values]


@pytest.mark.parametrize("attribute", ["size", "from", "item", "a b", "x') + ('y"])
def test_column_reader_accepts_any_attribute_name(attribute):
    assert compile_column_reader(SimpleNamespace, attribute)(create_items(attribute, [1, None])) == [1, None]


@pytest.mark.parametrize(
    ("operator_names", "operands", "expected"),
    [
        (("in",), [{0, 3, 9}], [0, 3]),
        (("lt",), [2], [0, 1]),
        (("gte", "lte"), [0, 2], [0, 1, 2]),
        (("gt", "lt"), [0, 3], [1, 2]),
    ],
)
def test_filter_matches_zero_but_not_null(operator_names, operands, expected):
    select_items = compile_filter(SimpleNamespace, "size", operator_names)
    assert [item.size for item in select_items(create_items("size", [0, None, 1, 2, 3]), *operands)] == expected


@pytest.mark.parametrize(
    ("attributes", "columns", "expected"),
    [
        ([], [], [(), ()]),
        (["size", "size"], [], [(1, 1), (2, 2)]),
        ([None, "size", None], ["ab", "cd"], [("a", 1, "c"), ("b", 2, "d")]),
    ],
)
def test_row_builder_interleaves_attributes_and_columns(attributes, columns, expected):
    build_rows = compile_row_builder(attributes)
    assert build_rows(lambda *values: values, create_items("size", [1, 2]), columns) == expected
