"""Converts the amounts of all groups to the org's currency exactly, with limb arrays."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from salesgraph.errors import BadInputError
from salesgraph.storage.model.records import Money
from salesgraph.storage.query.aggregation import limbs
from salesgraph.storage.query.aggregation.aggregators import Aggregator, convert_units_to_decimal
from salesgraph.storage.query.aggregation.group_assignment import GroupAssignment
from salesgraph.storage.query.aggregation.labels import Labels
from salesgraph.storage.query.columnar.columns import HASHING_COST, PYTHON_COST, NumericArray
from salesgraph.storage.query.columnar.frames import Frame
from salesgraph.storage.query.columnar.row_rates import RateTable, load_row_rates
from salesgraph.storage.query.conversion import Conversion
from salesgraph.storage.query.expressions import EXACT_CONTEXT, ConvertedAmount
from salesgraph.storage.query.org_settings import OrgSettings


class RateSums(NamedTuple):
    """The sum of a Money field's amounts for each (group, exchange rate) pair."""

    aggregator: Aggregator
    # Parallel arrays with one element per non-empty pair: its index in `aggregator`, its group
    # index, and an index into `table`.
    aggregator_indexes: NumericArray
    group_indexes: NumericArray
    rate_indexes: NumericArray
    table: RateTable


class _ScaledRates(NamedTuple):
    """The rates of a table as a limb array of integer multiples of 10 ** -scale."""

    units: NumericArray
    scale: int
    decimal_places: NumericArray


@dataclass(frozen=True)
class ConvertedTotals:
    """Every group's total in the org's currency."""

    # Integer multiples of 10 ** -scale, in a limb array with its carries propagated.
    units: NumericArray
    scale: int
    # For each group, the decimal places of its most precise product of an amount and a rate.
    decimal_places: NumericArray
    # For each group, the index in `table` of a rate that it needs and that is missing, or -1.
    missing_rate_indexes: NumericArray
    table: RateTable
    settings: OrgSettings

    def build_error(self, missing_rate_index: int) -> BadInputError:
        return self.settings.build_missing_rate_error(self.table.entries[missing_rate_index])

    def decode_totals(self, group_indexes: NumericArray) -> list[Money | BadInputError]:
        """Return the total of each of `group_indexes`, or the error for its missing rate."""
        currency = self.settings.currency
        rows = zip(
            limbs.decode_integers(self.units[:, group_indexes]),
            self.decimal_places[group_indexes].tolist(),
            self.missing_rate_indexes[group_indexes].tolist(),
        )
        return [
            self.build_error(missing_rate_index)
            if missing_rate_index >= 0
            else Money(convert_units_to_decimal(units, self.scale, decimal_places), currency)
            for units, decimal_places, missing_rate_index in rows
        ]


async def sum_by_rate(
    assignment: GroupAssignment, conversion: Conversion, weights: NumericArray | None
) -> RateSums:
    """Sum each group's amounts by exchange rate. `weights` has an optional factor for each row."""
    frame = assignment.frame
    assert frame.record_type.money_field is not None
    expression = ConvertedAmount(frame.record_type.money_field)
    await frame.load_columns([expression.amount, expression.currency])
    table, row_indexes = await load_row_rates(frame, expression, conversion)
    table_indexes = pa.array(np.arange(len(table.entries)))
    pairs = await assignment.split_by_labels(Labels(table_indexes, row_indexes, table_indexes))
    aggregator = await Aggregator.from_expression(pairs, expression.amount, weights)

    def select_pairs() -> RateSums:
        pair_indexes = np.flatnonzero(aggregator.counts)
        group_indexes, (rate_indexes,) = pairs.decode_group_indexes(pair_indexes)
        return RateSums(aggregator, pair_indexes, group_indexes, rate_indexes, table)

    return await frame.run_computation(HASHING_COST * pairs.group_count, select_pairs)


async def convert_sums(
    assignment: GroupAssignment, sums: RateSums, settings: OrgSettings
) -> ConvertedTotals:
    """Multiply each of `sums` by its rate, and add the products of each group of `assignment`."""
    aggregator, aggregator_indexes, group_indexes, rate_indexes, table = sums
    group_count = assignment.group_count
    amounts = await aggregator.compute_sums()
    amount_places = await aggregator.compute_decimal_places()
    rates = await _load_scaled_rates(assignment.frame, table)

    def add_products() -> ConvertedTotals:
        products = limbs.multiply_elementwise(
            amounts[:, aggregator_indexes], rates.units[:, rate_indexes]
        )
        units = limbs.propagate_carries(limbs.sum_by_group(products, group_indexes, group_count))
        decimal_places = np.zeros(group_count, np.int64)
        product_places = amount_places[aggregator_indexes] + rates.decimal_places[rate_indexes]
        np.maximum.at(decimal_places, group_indexes, product_places)
        is_missing = table.is_missing.take(rate_indexes)
        missing_rate_indexes = np.full(group_count, -1)
        missing_rate_indexes[group_indexes[is_missing]] = rate_indexes[is_missing]
        scale = aggregator.scale + rates.scale
        return ConvertedTotals(units, scale, decimal_places, missing_rate_indexes, table, settings)

    element_count = group_count + len(group_indexes)
    cost = HASHING_COST * (len(amounts) + 2) * (len(rates.units) + 2) * element_count
    return await assignment.frame.run_computation(cost, add_products)


async def _load_scaled_rates(frame: Frame, table: RateTable) -> _ScaledRates:
    """Return the rates of `table` as integers. The result is cached with the table."""

    def scale_rates() -> _ScaledRates:
        decimal_places = [max(0, -int(rate.as_tuple().exponent)) for rate in table.rates]
        scale = max(decimal_places, default=0)
        integers = [int(EXACT_CONTEXT.scaleb(rate, scale)) for rate in table.rates]
        return _ScaledRates(
            limbs.encode_integers(integers), scale, np.array(decimal_places, np.int64)
        )

    if "scaled" not in table.derived_values:
        cost = PYTHON_COST * len(table.entries)
        table.derived_values["scaled"] = await frame.run_computation(cost, scale_rates)
    rates: _ScaledRates = table.derived_values["scaled"]
    return rates
