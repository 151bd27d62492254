"""The aggregates of a frame's groups: money per currency, converted totals, and numeric fields.

Arrays cover all groups. Python objects are created only for the groups selected for the response.
"""

import asyncio
from collections.abc import Iterator, Mapping
from decimal import Context, Decimal
from typing import NamedTuple

import numpy as np

from salesgraph.errors import BadInputError
from salesgraph.storage.model.rate_history import DatedRate
from salesgraph.storage.model.records import Money, Stage
from salesgraph.storage.query.aggregation.aggregators import Aggregator
from salesgraph.storage.query.aggregation.converted_totals import (
    ConvertedTotals,
    RateSums,
    convert_sums,
    sum_by_rate,
)
from salesgraph.storage.query.aggregation.dimensions import Dimension, Measure
from salesgraph.storage.query.aggregation.group_assignment import (
    GroupAssignment,
    require_single_values,
)
from salesgraph.storage.query.aggregation.labels import Labels, compute_labels, get_group_keys
from salesgraph.storage.query.columnar.columns import HASHING_COST, PYTHON_COST, NumericArray
from salesgraph.storage.query.columnar.frames import Frame
from salesgraph.storage.query.columnar.row_rates import RateTable, has_dated_rates
from salesgraph.storage.query.conversion import load_conversion
from salesgraph.storage.query.expressions import (
    EXACT_CONTEXT,
    ConvertedAmount,
    FieldExpression,
    StoredField,
)
from salesgraph.storage.query.org_settings import OrgSettings

# The number of groups that Python processes before it yields to the event loop.
GROUPS_PER_YIELD = 1000

_NO_PERCENT = -1
# Win probabilities in percent, by group key. A closed stage overrides any explicit probability.
_CLOSED_STAGE_PERCENTS: dict[str, int] = {Stage.WON: 100, Stage.LOST: 0}
_OPEN_STAGE_PERCENTS: dict[str, int] = {Stage.PROSPECT: 10, Stage.QUALIFIED: 25, Stage.PROPOSAL: 50}
_PROBABILITY_PERCENTS = {str(percent): percent for percent in range(101)}


class CurrencyAggregates(NamedTuple):
    """The aggregates of a Money field for each (group, currency) pair."""

    aggregator: Aggregator
    # Parallel arrays with one element per non-empty pair: its index in `aggregator`, its group
    # index, and an index into `currencies`.
    aggregator_indexes: NumericArray
    group_indexes: NumericArray
    currency_indexes: NumericArray
    currencies: list[str]


class Measures:
    """Computes the aggregates of a frame's groups on demand, and caches their aggregators."""

    def __init__(self, assignment: GroupAssignment) -> None:
        self.frame = assignment.frame
        # The indexes of the groups in the response, set after ranking. Results are in this order.
        self.selected_groups: NumericArray = np.empty(0, np.intp)
        self._assignment = assignment.reset_levels()
        self._load_lock = asyncio.Lock()
        # The key of these two is whether the amounts are weighted by win probability.
        self._currency_aggregates: dict[bool, CurrencyAggregates] = {}
        self._converted_totals: dict[bool, ConvertedTotals] = {}
        self._aggregators: dict[FieldExpression, Aggregator] = {}

    async def compute_money_measure(self, measure: Measure) -> list[list[Money]]:
        """Return, for each selected group, `measure` of its amounts in each currency."""
        if self.frame.record_type.money_field is None:
            return self._build_empty_lists()
        return await self._collect_amounts(await self._load_currency_aggregates(), measure)

    async def compute_weighted_sums(self) -> list[list[Money]]:
        """Return, for each selected group, its probability-weighted sum in each currency."""
        if self.frame.record_type is not self.frame.snapshot.model.initiative:
            return self._build_empty_lists()
        aggregates = await self._load_currency_aggregates(is_weighted=True)
        sums = await self._collect_amounts(aggregates, Measure.SUM)
        for batch in iter_batches(len(sums)):
            sums[batch] = [[_divide_by_100(money) for money in amounts] for amounts in sums[batch]]
            await self._charge_batch(len(sums[batch]))
        return sums

    def _build_empty_lists(self) -> list[list[Money]]:
        return [[] for _ in range(len(self.selected_groups))]

    async def _collect_amounts(
        self, aggregates: CurrencyAggregates, measure: Measure
    ) -> list[list[Money]]:
        amounts_by_group = self._build_empty_lists()
        cost = 2 * (self._assignment.group_count + len(aggregates.group_indexes))
        aggregator_indexes, output_indexes, currency_indexes = await self.frame.run_computation(
            cost, self._select_aggregates, aggregates
        )
        for batch in iter_batches(len(aggregator_indexes)):
            values = await aggregates.aggregator.compute_values(measure, aggregator_indexes[batch])
            batch_rows = zip(
                values, output_indexes[batch].tolist(), currency_indexes[batch].tolist()
            )
            for value, output_index, currency_index in batch_rows:
                currency = aggregates.currencies[currency_index]
                amounts_by_group[output_index].append(Money(value, currency))
            await self._charge_batch(len(values))
        return amounts_by_group

    async def compute_totals(self) -> list[Money | BadInputError | None]:
        """Return each selected group's total in the org's currency, or its missing-rate error."""
        if self.frame.record_type.money_field is None:
            return [None] * len(self.selected_groups)
        return await self._compute_totals(is_weighted=False)

    async def compute_weighted_totals(self) -> list[Money | BadInputError | None]:
        """Like `compute_totals`, with each initiative's amount weighted by its win probability."""
        if self.frame.record_type is not self.frame.snapshot.model.initiative:
            return [None] * len(self.selected_groups)
        totals = await self._compute_totals(is_weighted=True)
        for batch in iter_batches(len(totals)):
            totals[batch] = [
                _divide_by_100(total) if isinstance(total, Money) else total
                for total in totals[batch]
            ]
            await self._charge_batch(len(totals[batch]))
        return totals

    async def _compute_totals(self, is_weighted: bool) -> list[Money | BadInputError | None]:
        conversion = await load_conversion(self.frame.snapshot)
        totals: list[Money | BadInputError | None] = []
        if has_dated_rates(self.frame, conversion):
            converted_totals = await self.compute_converted_totals(is_weighted)
            for batch in iter_batches(len(self.selected_groups)):
                totals += converted_totals.decode_totals(self.selected_groups[batch])
                await self._charge_batch(len(totals[batch]))
            return totals
        # Each group has one sum per currency, which Python converts faster than limb arrays do.
        aggregates = await self._load_currency_aggregates(is_weighted)
        sums = await self._collect_amounts(aggregates, Measure.SUM)
        table = RateTable.from_currencies(conversion, aggregates.currencies)
        entries = dict(zip(aggregates.currencies, table.entries))
        settings = conversion.settings
        for batch in iter_batches(len(sums)):
            totals += [_convert_total(amounts, entries, settings) for amounts in sums[batch]]
            await self._charge_batch(len(sums[batch]))
        return totals

    async def compute_converted_totals(self, is_weighted: bool = False) -> ConvertedTotals:
        """Return the totals of all groups, selected or not. The type must have a Money field."""
        if is_weighted in self._converted_totals:
            return self._converted_totals[is_weighted]
        conversion = await load_conversion(self.frame.snapshot)
        if has_dated_rates(self.frame, conversion):
            weights = await compute_win_probabilities(self.frame) if is_weighted else None
            sums = await sum_by_rate(self._assignment, conversion, weights)
        else:
            aggregates = await self._load_currency_aggregates(is_weighted)
            sums = RateSums(
                aggregates.aggregator,
                aggregates.aggregator_indexes,
                aggregates.group_indexes,
                aggregates.currency_indexes,
                RateTable.from_currencies(conversion, aggregates.currencies),
            )
        totals = await convert_sums(self._assignment, sums, conversion.settings)
        self._converted_totals[is_weighted] = totals
        return totals

    async def count_values(self, expression: FieldExpression) -> list[int]:
        """Return, for each selected group, how many records have a number in `expression`."""
        aggregator = await self._load_aggregator(expression)
        counts: list[int] = aggregator.counts[self.selected_groups].tolist()
        return counts

    async def compute_values(
        self, expression: FieldExpression, measure: Measure
    ) -> list[Decimal | None]:
        """Return `measure` of `expression` for each selected group, or None without numbers."""
        aggregator = await self._load_aggregator(expression)
        values_by_group: list[Decimal | None] = [None] * len(self.selected_groups)
        output_indexes = np.flatnonzero(aggregator.counts[self.selected_groups])
        for batch in iter_batches(len(output_indexes)):
            group_indexes = self.selected_groups[output_indexes[batch]]
            values = await aggregator.compute_values(measure, group_indexes)
            for value, output_index in zip(values, output_indexes[batch].tolist()):
                values_by_group[output_index] = value
            await self._charge_batch(len(values))
        return values_by_group

    async def _load_aggregator(self, expression: FieldExpression) -> Aggregator:
        async with self._load_lock:
            if expression not in self._aggregators:
                await require_single_values(self._assignment, expression)
                aggregator = await Aggregator.from_expression(self._assignment, expression)
                self._aggregators[expression] = aggregator
        return self._aggregators[expression]

    async def _load_currency_aggregates(self, is_weighted: bool = False) -> CurrencyAggregates:
        async with self._load_lock:
            if is_weighted not in self._currency_aggregates:
                weights = await compute_win_probabilities(self.frame) if is_weighted else None
                aggregates = await _aggregate_by_currency(self._assignment, weights)
                self._currency_aggregates[is_weighted] = aggregates
        return self._currency_aggregates[is_weighted]

    def _select_aggregates(
        self, aggregates: CurrencyAggregates
    ) -> tuple[NumericArray, NumericArray, NumericArray]:
        """Return the (group, currency) pairs of the selected groups, sorted by currency.

        The three arrays index into the aggregator, `selected_groups` and the currencies.
        """
        output_index_by_group = np.full(self._assignment.group_count, -1)
        output_index_by_group[self.selected_groups] = np.arange(len(self.selected_groups))
        output_indexes = output_index_by_group.take(aggregates.group_indexes)
        selected = np.flatnonzero(output_indexes >= 0)
        selected = selected[np.argsort(aggregates.currency_indexes[selected], kind="stable")]
        return (
            aggregates.aggregator_indexes[selected],
            output_indexes[selected],
            aggregates.currency_indexes[selected],
        )

    async def _charge_batch(self, group_count: int) -> None:
        """Charge the scan cost of `group_count` groups. Yield after a full batch."""
        usage = self.frame.snapshot.usage
        usage.add_scan_cost(PYTHON_COST * group_count)
        if group_count == GROUPS_PER_YIELD:
            await usage.yield_to_event_loop()


def iter_batches(length: int) -> Iterator[slice]:
    """Yield slices that divide `length` groups into batches of `GROUPS_PER_YIELD`."""
    for start in range(0, length, GROUPS_PER_YIELD):
        yield slice(start, start + GROUPS_PER_YIELD)


async def _aggregate_by_currency(
    assignment: GroupAssignment, weights: NumericArray | None = None
) -> CurrencyAggregates:
    frame = assignment.frame
    money = frame.record_type.money_field
    assert money is not None
    converted_amount = ConvertedAmount(money)
    amount = converted_amount.amount
    currency = converted_amount.currency
    await frame.load_columns([amount, currency])
    labels = await compute_labels(frame, Dimension(currency.name, currency))
    currency_assignment = await assignment.split_by_labels(labels)
    aggregator = await Aggregator.from_expression(currency_assignment, amount, weights)
    # A row without a currency has no amount, so no non-empty pair has the null label.
    currency_names = [name or "" for name in get_group_keys(labels.distinct)]
    currencies = sorted(currency_names)
    ranks = np.argsort(np.argsort(currency_names))

    def build_aggregates() -> CurrencyAggregates:
        pair_indexes = np.flatnonzero(aggregator.counts)
        group_indexes, (label_indexes,) = currency_assignment.decode_group_indexes(pair_indexes)
        return CurrencyAggregates(
            aggregator, pair_indexes, group_indexes, ranks.take(label_indexes), currencies
        )

    cost = HASHING_COST * currency_assignment.group_count
    return await frame.run_computation(cost, build_aggregates)


def _divide_by_100(money: Money) -> Money:
    """Return `money` / 100, adding decimal places only if necessary.

    The result is exact, because the quotient has no more significant digits than the amount.
    """
    context = Context(prec=len(money.amount.as_tuple().digits))
    return Money(context.divide(money.amount, 100), money.currency)


def _convert_total(
    amounts: list[Money], entries: Mapping[str, DatedRate], settings: OrgSettings
) -> Money | BadInputError:
    """Return the sum of `amounts` in the org's currency, or the error for a missing rate."""
    total = Decimal(0)
    for money in amounts:
        entry = entries[money.currency]
        if entry.rate is None:
            return settings.build_missing_rate_error(entry)
        total = EXACT_CONTEXT.fma(money.amount, entry.rate, total)
    return Money(total, settings.currency)


async def compute_win_probabilities(frame: Frame) -> NumericArray:
    """Return the win probability, in percent, of each initiative in `frame`."""
    fields = frame.record_type.fields
    step = frame.record_type.references["step"]
    dimensions = [
        Dimension("stage", StoredField((fields["stage"],))),
        Dimension("probability", StoredField((fields["probability"],))),
        Dimension(
            "step.probability", StoredField((step.target.fields["probability"],)), reference=step
        ),
    ]
    await frame.load_columns([dimension.local_expression for dimension in dimensions])
    stages, own_probabilities, step_probabilities = [
        await compute_labels(frame, dimension) for dimension in dimensions
    ]
    # In order of precedence: the first source with a percentage for a row is used.
    sources = [
        (stages, _CLOSED_STAGE_PERCENTS),
        (own_probabilities, _PROBABILITY_PERCENTS),
        (step_probabilities, _PROBABILITY_PERCENTS),
        (stages, _OPEN_STAGE_PERCENTS),
    ]

    def select_percents() -> NumericArray:
        choices = [_map_labels_to_percents(labels, percents) for labels, percents in sources]
        return np.select([choice != _NO_PERCENT for choice in choices], choices)

    return await frame.run_computation(2 * len(sources) * len(frame), select_percents)


def _map_labels_to_percents(labels: Labels, percents: Mapping[str, int]) -> NumericArray:
    percent_by_label = [
        percents.get(text or "", _NO_PERCENT) for text in get_group_keys(labels.distinct)
    ]
    percent_by_code = np.array(percent_by_label, np.int8).take(labels.label_indexes.to_numpy())
    percent_by_row: NumericArray = percent_by_code.take(labels.codes)
    return percent_by_row
