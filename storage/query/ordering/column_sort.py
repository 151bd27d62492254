"""Selects a page from the rows of a frame without sorting all of them.

Rows are compared by a sequence of levels, each of which breaks the ties of the previous one.
Amounts in several currencies take two levels. An exact product for every row would need a Python
loop, so the first level estimates with floats. The second is exact, and is computed only for the
rows whose estimates are tied and for those on the page.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.storage.model import keys, sort_keys
from salesgraph.storage.model.rate_history import DatedRate
from salesgraph.storage.query.columnar.bulk_conversions import (
    PlainDecimals,
    get_decimal_converter,
    get_sort_key_converter,
    translate_bytes,
)
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    BooleanArray,
    BulkConverter,
    Column,
    NumericArray,
    convert_to_mask,
)
from salesgraph.storage.query.columnar.frames import Frame, PartitionFrame
from salesgraph.storage.query.columnar.row_rates import RowRates, load_row_rates
from salesgraph.storage.query.conversion import load_conversion
from salesgraph.storage.query.expressions import ConvertedAmount
from salesgraph.storage.query.ordering.sort_order import Order, PageWindow, Sort, split_position

# Estimates within this relative difference are tied. Each has a relative error below 1e-15.
RELATIVE_TOLERANCE = 1e-14


class SortLevel(ABC):
    """One ascending sort key of the rows. The next level breaks its ties."""

    # Whether only equal values are tied. Only an exact level can be used for the final sort.
    is_exact = True

    @abstractmethod
    def get_values(self, rows: NumericArray) -> pa.Array:
        """Return the value of each of `rows` at this level."""

    def get_tie_range(self, value: Any) -> tuple[Any, Any]:
        """Return the lowest and the highest value that are tied with `value`."""
        return value, value


@dataclass
class _ValueLevel(SortLevel):
    """A level whose values are precomputed."""

    values: pa.Array
    # For each row, an index into `values`. If None, `values` is indexed by row.
    codes: NumericArray | None = None

    def get_values(self, rows: NumericArray) -> pa.Array:
        if self.codes is None:
            return self.values.take(rows)
        return self.values.take(self.codes[rows])


class _EstimatedAmountLevel(_ValueLevel):
    """Floating-point estimates of converted amounts. Nearly equal estimates are tied."""

    is_exact = False

    def get_tie_range(self, value: Any) -> tuple[Any, Any]:
        bounds = value * (1 - RELATIVE_TOLERANCE), value * (1 + RELATIVE_TOLERANCE)
        return min(bounds), max(bounds)


@dataclass
class _ExactAmountLevel(SortLevel):
    """The position component of each row's exact converted amount, computed on demand."""

    sort: Sort
    amounts: Column
    row_rates: RowRates

    def get_values(self, rows: NumericArray) -> pa.Array:
        # Many rows may be tied, but they have few distinct (amount, rate) pairs.
        rates = self.row_rates.table.rates
        row_amount_codes = self.amounts.codes[rows].astype(np.int64)
        pairs = row_amount_codes * len(rates) + self.row_rates.indexes[rows]
        encoded = pc.dictionary_encode(pairs)
        amount_codes, rate_indexes = np.divmod(encoded.dictionary.to_numpy(), len(rates))
        amounts = self.amounts.dictionary.strings.take(amount_codes).to_pylist()
        components = []
        for amount, rate_index in zip(amounts, rate_indexes):
            product = None
            if amount is not None:
                product = ConvertedAmount.convert_amount(Decimal(amount), rates[rate_index])
            components.append(self.sort.value_encoder(product))
        return pa.array(components, pa.binary()).take(encoded.indices)


async def select_page_ids(
    frame: PartitionFrame, rows: NumericArray, order: Order, window: PageWindow
) -> list[str]:
    """Return the ids of the first `window.size + 1` of `rows`, in the pagination direction."""
    await frame.prefetch_columns([sort.expression for sort in order])
    levels = await build_sort_levels(frame, rows, order)
    direction = "ascending"
    if window.backwards:
        direction = "descending"

    def select_ids() -> list[str]:
        window_rows = rows
        if window.low is not None:
            low_values = decode_level_values(order, window.low)
            window_rows = window_rows[_is_at_or_after(levels, window_rows, low_values)]
        if window.high is not None:
            high_values = decode_level_values(order, window.high)
            window_rows = window_rows[~_is_at_or_after(levels, window_rows, high_values)]
        page_rows = _select_first_rows(levels, window_rows, window.size + 1, direction)
        exact_levels = [level for level in levels if level.is_exact]
        page = pa.table(
            {str(index): level.get_values(page_rows) for index, level in enumerate(exact_levels)}
        )
        sorted_page = page.sort_by([(name, direction) for name in page.column_names])
        ids: list[str] = sorted_page.columns[-1].to_pylist()
        return ids

    return await frame.run_computation(HASHING_COST * len(rows), select_ids)


def _compare_to_pivot(
    level: SortLevel, values: pa.Array, pivot: Any
) -> tuple[BooleanArray, BooleanArray]:
    """Return masks of the `values` below and above `pivot`. The others are tied with it."""
    low, high = level.get_tie_range(pivot)
    return convert_to_mask(pc.less(values, low)), convert_to_mask(pc.greater(values, high))


def _is_at_or_after(
    levels: Sequence[SortLevel], rows: NumericArray, bounds: list[Any]
) -> NumericArray:
    """Return a mask of the `rows` at or after the position whose level values are `bounds`."""
    mask = np.ones(len(rows), bool)
    tied = np.arange(len(rows))
    for level, bound in zip(levels, bounds, strict=True):
        below, above = _compare_to_pivot(level, level.get_values(rows[tied]), bound)
        mask[tied[below]] = False
        tied = tied[~(below | above)]
    return mask


def _select_first_rows(
    levels: Sequence[SortLevel], rows: NumericArray, count: int, direction: str
) -> NumericArray:
    """Return the first `count` of `rows` in `direction`, unsorted.

    At each level, the pivot is the value of the `count`-th row. Rows before the pivot are selected,
    and only the rows tied with it are compared at the next level.
    """
    selected_rows = []
    for level in levels:
        if len(rows) <= count:
            break
        values = level.get_values(rows)
        top_values = values.take(pc.select_k_unstable(values, count, [("", direction)]))
        if direction == "ascending":
            before, after = _compare_to_pivot(level, values, pc.max(top_values).as_py())
        else:
            after, before = _compare_to_pivot(level, values, pc.min(top_values).as_py())
        selected_rows.append(rows[before])
        count -= len(selected_rows[-1])
        rows = rows[~(before | after)]
    return np.concatenate([*selected_rows, rows])


async def build_sort_levels(frame: Frame, rows: NumericArray, order: Order) -> list[SortLevel]:
    """Return the sort levels of `order` for `rows`. The last level is the record ids."""
    levels: list[SortLevel] = []
    for sort in order:
        if isinstance(sort.expression, ConvertedAmount):
            levels += await _build_converted_levels(frame, rows, sort, sort.expression)
        else:
            cache_key = ("position", sort.descending, sort.expression.order_id)
            codes, components = await frame.load_derived_array(
                sort.expression,
                cache_key,
                sort.value_encoder,
                pa.binary(),
                get_position_converter(sort),
            )
            levels.append(_ValueLevel(components, codes))
    return [*levels, _ValueLevel(pa.array(frame.seqs)), _ValueLevel(frame.ids)]


def get_position_converter(sort: Sort) -> BulkConverter | None:
    """Mirror `sort.value_encoder`."""
    sort_key_converter = get_sort_key_converter(sort.expression)
    if sort_key_converter is None:
        return None

    def encode_components(strings: pa.Array) -> pa.Array:
        terminated_keys = pc.binary_join_element_wise(sort_key_converter.convert(strings), "\t", "")
        return translate_bytes(
            terminated_keys.cast(pa.binary()), sort.apply_direction(bytes(range(256)))
        )

    return sort_key_converter._replace(convert=encode_components)


def decode_level_values(order: Order, position: bytes) -> list[Any]:
    """Return the value of `position` at each level that `build_sort_levels` returns."""
    components, member = split_position(order, position)
    values: list[Any] = []
    for sort, component in zip(order, components):
        if isinstance(sort.expression, ConvertedAmount):
            values.append(_decode_estimate(sort, component))
        values.append(component)
    return [*values, keys.parse_member_seq(member), member[keys.MEMBER_ID_OFFSET :]]


async def _build_converted_levels(
    frame: Frame, rows: NumericArray, sort: Sort, expression: ConvertedAmount
) -> list[SortLevel]:
    """Return the estimated and the exact level for sorting by a converted amount."""
    conversion = await load_conversion(frame.snapshot)
    amounts, _ = await frame.load_columns([expression.amount, expression.currency])
    row_rates = await load_row_rates(frame, expression, conversion)
    table, rate_indexes = row_rates

    def find_missing_rates() -> NumericArray:
        row_counts = np.bincount(rate_indexes[rows], minlength=len(table.entries))
        return np.flatnonzero(row_counts * table.is_missing)

    # Any other missing rate belongs to rows that are never compared.
    missing_indexes = await frame.run_computation(len(rows), find_missing_rates)
    if len(missing_indexes):
        entry = min((table.entries[index] for index in missing_indexes), key=DatedRate.get_sort_key)
        raise conversion.settings.build_missing_rate_error(entry)
    _, float_amounts = await frame.load_derived_array(
        expression.amount,
        "estimate",
        _convert_to_float,
        pa.float64(),
        get_decimal_converter(expression.amount, _convert_to_floats),
    )

    def compute_estimates() -> pa.Array:
        factors = pa.array(_get_sort_sign(sort) * table.estimates)
        products = pc.multiply(float_amounts.take(amounts.codes), factors.take(rate_indexes))
        return products.fill_null(math.inf)

    estimates = await frame.run_computation(2 * len(frame), compute_estimates)
    return [_EstimatedAmountLevel(estimates), _ExactAmountLevel(sort, amounts, row_rates)]


def _decode_estimate(sort: Sort, component: bytes) -> float:
    sort_key = sort.decode_sort_key(component)
    if sort_key == sort_keys.NULL:
        return math.inf
    return _get_sort_sign(sort) * sort_keys.decode_number(sort_key)


def _get_sort_sign(sort: Sort) -> int:
    if sort.descending:
        return -1
    return 1


def _convert_to_float(amount: Decimal | None) -> float | None:
    if amount is None:
        return None
    return float(amount)


def _convert_to_floats(decimals: PlainDecimals) -> pa.Array:
    return pa.array(decimals.digits / 10**decimals.places)
