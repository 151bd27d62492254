"""`pipelineChange`: attributes the difference between the open pipelines at two times to causes."""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from salesgraph.storage.history.change_kinds import PipelineChangeKind
from salesgraph.storage.history.past_frames import PastFrame
from salesgraph.storage.history.point_in_time import scan_initiatives_as_of
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.records import Money, Stage
from salesgraph.storage.query.aggregation.dimensions import Measure
from salesgraph.storage.query.aggregation.group_assignment import GroupAssignment
from salesgraph.storage.query.aggregation.measures import Measures
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    PYTHON_COST,
    BooleanArray,
    NumericArray,
    convert_to_mask,
)
from salesgraph.storage.query.conversion import Conversion, load_conversion
from salesgraph.storage.query.expressions import EXACT_CONTEXT, ConvertedAmount, StoredField
from salesgraph.storage.transactions.read_transaction import ReadTransaction

AMOUNTS_PER_YIELD = 500


class PipelineChangeBucket(Struct):
    """The initiatives whose change has one `kind`, and their signed contribution."""

    kind: PipelineChangeKind
    amount: Money
    # Parallel arrays, in no particular order.
    ids: pa.Array
    seqs: NumericArray

    @property
    def count(self) -> int:
        return len(self.seqs)

    @property
    def initiative_ids(self) -> list[str]:
        """The ids in creation order."""
        ids: list[str] = self.ids.take(np.argsort(self.seqs, kind="stable")).to_pylist()
        return ids


class PipelineChange(Struct):
    """The totals at both times, and one bucket for each kind."""

    start: Money
    end: Money
    buckets: list[PipelineChangeBucket]


class _Pipeline(NamedTuple):
    """The initiatives at one time. Each mask has one element for each row of `frame`."""

    frame: PastFrame
    conversion: Conversion
    is_won: BooleanArray
    is_lost: BooleanArray
    # Whether it is open and matches the filter.
    is_included: BooleanArray
    # The string arrays of the value's amount and currency.
    amounts: pa.Array
    currencies: pa.Array

    def get_rate(self, currency: str) -> Decimal:
        """Return the rate of an open initiative at this time, or raise `BadInputError`."""
        return self.conversion.settings.get_rate(currency, self.conversion.default_date)

    def convert_sums(self, sums: Sequence[Money]) -> Decimal:
        return _sum_exactly(
            [EXACT_CONTEXT.multiply(money.amount, self.get_rate(money.currency)) for money in sums]
        )


async def compute_pipeline_change(
    snapshot: ReadTransaction,
    access: Access,
    start_us: int,
    end_us: int | None,
    filter_input: dict[str, Any] | None,
) -> PipelineChange:
    """Compare the open initiatives that match `filter_input` at `start_us` and `end_us`, or now."""
    start = await _load_pipeline(snapshot, access, start_us, filter_input, "from")
    end = await _load_pipeline(snapshot, access, end_us, filter_input, "to")
    cost = HASHING_COST * (len(start.frame) + len(end.frame))
    end_rows = await end.frame.run_computation(cost, _match_rows, start.frame, end.frame)
    removed_rows, added_rows, retained_rows = await end.frame.run_computation(
        cost, _classify_rows, start, end, end_rows
    )
    *removed_sums, retained_sums = await _sum_by_currency(
        start.frame, [*removed_rows.values(), retained_rows]
    )
    *added_sums, retained_end_sums = await _sum_by_currency(
        end.frame, [*added_rows.values(), end_rows[retained_rows]]
    )
    removed_totals = list(map(start.convert_sums, removed_sums))
    added_totals = list(map(end.convert_sums, added_sums))
    currency = end.conversion.settings.currency
    buckets = {}

    def add_bucket(
        kind: PipelineChangeKind, amount: Decimal, frame: PastFrame, rows: NumericArray
    ) -> None:
        money = Money(amount, currency)
        buckets[kind] = PipelineChangeBucket(kind, money, frame.ids.take(rows), frame.seqs[rows])

    for (kind, rows), total in zip(removed_rows.items(), removed_totals):
        add_bucket(kind, EXACT_CONTEXT.minus(total), start.frame, rows)
    for (kind, rows), total in zip(added_rows.items(), added_totals):
        add_bucket(kind, total, end.frame, rows)
    for kind, amount, rows in await _compare_values(start, end, retained_rows, end_rows):
        add_bucket(kind, amount, start.frame, rows)
    rate_amount, rate_rows = await _compare_rates(start, end, retained_rows, retained_sums)
    add_bucket(PipelineChangeKind.EXCHANGE_RATE, rate_amount, start.frame, rate_rows)
    return PipelineChange(
        Money(_sum_exactly([*removed_totals, start.convert_sums(retained_sums)]), currency),
        Money(_sum_exactly([*added_totals, end.convert_sums(retained_end_sums)]), currency),
        [buckets[kind] for kind in PipelineChangeKind],
    )


async def _load_pipeline(
    snapshot: ReadTransaction,
    access: Access,
    timestamp_us: int | None,
    filter_input: dict[str, Any] | None,
    argument_name: str,
) -> _Pipeline:
    fields = snapshot.model.initiative.fields
    value = ConvertedAmount(fields["value"])
    expressions = [StoredField((fields["stage"],)), value.amount, value.currency]
    frame, matching_rows = await scan_initiatives_as_of(
        snapshot, access, timestamp_us, filter_input, expressions, argument_name
    )
    stages, amounts, currencies = await frame.load_columns(expressions)
    conversion = await load_conversion(frame.snapshot)

    def build_pipeline() -> _Pipeline:
        is_won, is_lost = [
            convert_to_mask(pc.equal(stages.dictionary.strings, stage.value)).take(stages.codes)
            for stage in (Stage.WON, Stage.LOST)
        ]
        is_included = np.zeros(len(frame), bool)
        is_included[matching_rows] = True
        return _Pipeline(
            frame,
            conversion,
            is_won,
            is_lost,
            is_included & ~is_won & ~is_lost,
            amounts.dictionary.strings.take(amounts.codes),
            currencies.dictionary.strings.take(currencies.codes),
        )

    return await frame.run_computation(2 * HASHING_COST * len(frame), build_pipeline)


def _match_rows(start: PastFrame, end: PastFrame) -> NumericArray:
    """Return, for each row of `start`, the row of the same record in `end`, or -1.

    Both frames number today's records alike. The records deleted since are matched by their keys.
    """
    live_count = len(start.past_rows.current)
    rows_by_source = np.full(len(start.past_rows.seqs), -1)
    is_live = end.source_rows < live_count
    rows_by_source[end.source_rows[is_live]] = np.flatnonzero(is_live)
    deleted_keys = end.past_rows.get_record_keys(end.source_rows[~is_live])
    rows_by_key = dict(zip(deleted_keys, np.flatnonzero(~is_live).tolist()))
    for source_row, trashed in enumerate(start.past_rows.deleted_records, live_count):
        rows_by_source[source_row] = rows_by_key.get(trashed.record_key, -1)
    end_rows: NumericArray = rows_by_source.take(start.source_rows)
    return end_rows


type _RowsByKind = dict[PipelineChangeKind, NumericArray]


def _classify_rows(
    start: _Pipeline, end: _Pipeline, end_rows: NumericArray
) -> tuple[_RowsByKind, _RowsByKind, NumericArray]:
    """Return the rows of `start` that left, those of `end` that entered, and of `start` in both."""
    is_matched = end_rows >= 0
    start_rows = np.full(len(end.frame), -1)
    start_rows[end_rows[is_matched]] = np.flatnonzero(is_matched)

    def take_mask(mask: BooleanArray, rows: NumericArray) -> BooleanArray:
        """Return the elements of `mask` at `rows`, and False for -1."""
        elements: BooleanArray = np.append(mask, False).take(rows)
        return elements

    is_retained = start.is_included & take_mask(end.is_included, end_rows)
    removed_rows = _split_by_precedence(
        start.is_included & ~is_retained,
        {
            PipelineChangeKind.DELETED: ~is_matched,
            PipelineChangeKind.WON: take_mask(end.is_won, end_rows),
            PipelineChangeKind.LOST: take_mask(end.is_lost, end_rows),
        },
        PipelineChangeKind.LEFT_FILTER,
    )
    added_rows = _split_by_precedence(
        end.is_included & ~take_mask(start.is_included, start_rows),
        {
            PipelineChangeKind.CREATED: start_rows < 0,
            PipelineChangeKind.REOPENED: take_mask(start.is_won | start.is_lost, start_rows),
        },
        PipelineChangeKind.ENTERED_FILTER,
    )
    return removed_rows, added_rows, np.flatnonzero(is_retained)


def _split_by_precedence(
    mask: BooleanArray,
    conditions: dict[PipelineChangeKind, BooleanArray],
    default_kind: PipelineChangeKind,
) -> _RowsByKind:
    """Assign each row in `mask` to the first of `conditions` that it meets, or `default_kind`."""
    rows_by_kind = {}
    for kind, condition in conditions.items():
        rows_by_kind[kind] = np.flatnonzero(mask & condition)
        mask = mask & ~condition
    return rows_by_kind | {default_kind: np.flatnonzero(mask)}


async def _sum_by_currency(frame: PastFrame, row_groups: list[NumericArray]) -> list[list[Money]]:
    """Return the sum in each currency of each of `row_groups`."""
    rows = np.concatenate(row_groups)
    if not len(rows):
        return [[] for _ in row_groups]
    group_numbers = np.arange(len(row_groups))
    group_indexes = np.repeat(group_numbers, list(map(len, row_groups)))
    measures = Measures(GroupAssignment(frame, rows, group_indexes, len(row_groups)))
    measures.selected_groups = group_numbers
    return await measures.compute_money_measure(Measure.SUM)


async def _compare_values(
    start: _Pipeline, end: _Pipeline, retained_rows: NumericArray, end_rows: NumericArray
) -> list[tuple[PipelineChangeKind, Decimal, NumericArray]]:
    """Return the total and the rows of INCREASED and DECREASED, both at the rates of `end`."""

    def select_changed_values() -> tuple[NumericArray, list[pa.Array]]:
        arrays = [
            strings.take(rows).fill_null("")
            for pipeline, rows in ((start, retained_rows), (end, end_rows[retained_rows]))
            for strings in (pipeline.amounts, pipeline.currencies)
        ]
        mask = pc.or_(pc.not_equal(arrays[0], arrays[2]), pc.not_equal(arrays[1], arrays[3]))
        return retained_rows[convert_to_mask(mask)], [array.filter(mask) for array in arrays]

    frame = end.frame
    cost = 4 * HASHING_COST * len(retained_rows)
    changed_rows, arrays = await frame.run_computation(cost, select_changed_values)
    frame.snapshot.usage.add_scan_cost(4 * PYTHON_COST * len(changed_rows))
    rates: dict[str, Decimal] = {}

    def convert_amount(amount: str, currency: str) -> Decimal:
        if not amount:
            return Decimal(0)
        if currency not in rates:
            rates[currency] = end.get_rate(currency)
        return EXACT_CONTEXT.multiply(Decimal(amount), rates[currency])

    kinds = PipelineChangeKind.INCREASED, PipelineChangeKind.DECREASED
    totals = dict.fromkeys(kinds, Decimal(0))
    rows_by_kind: dict[PipelineChangeKind, list[int]] = defaultdict(list)
    for offset in range(0, len(changed_rows), AMOUNTS_PER_YIELD):
        span = slice(offset, offset + AMOUNTS_PER_YIELD)
        values = zip(changed_rows[span].tolist(), *(array[span].to_pylist() for array in arrays))
        for row, old_amount, old_currency, new_amount, new_currency in values:
            difference = EXACT_CONTEXT.subtract(
                convert_amount(new_amount, new_currency), convert_amount(old_amount, old_currency)
            )
            if difference:
                kind = kinds[difference < 0]
                totals[kind] = EXACT_CONTEXT.add(totals[kind], difference)
                rows_by_kind[kind].append(row)
        await frame.snapshot.usage.yield_to_event_loop()
    return [(kind, totals[kind], np.array(rows_by_kind[kind], np.intp)) for kind in kinds]


async def _compare_rates(
    start: _Pipeline, end: _Pipeline, retained_rows: NumericArray, retained_sums: list[Money]
) -> tuple[Decimal, NumericArray]:
    """Return how much the new rates change the old values of `retained_rows`, and which rows."""
    changed_sums = [
        money
        for money in retained_sums
        if start.get_rate(money.currency) != end.get_rate(money.currency)
    ]
    if not changed_sums:
        return Decimal(0), retained_rows[:0]
    currencies = pa.array([money.currency for money in changed_sums])

    def select_rows() -> NumericArray:
        has_new_rate = pc.is_in(start.currencies.take(retained_rows), currencies)
        is_nonzero = pc.match_substring_regex(start.amounts.take(retained_rows), "[1-9]")
        return retained_rows[convert_to_mask(has_new_rate) & convert_to_mask(is_nonzero)]

    rows = await start.frame.run_computation(PYTHON_COST * len(retained_rows), select_rows)
    amount = EXACT_CONTEXT.subtract(
        end.convert_sums(changed_sums), start.convert_sums(changed_sums)
    )
    return amount, rows


def _sum_exactly(numbers: Sequence[Decimal]) -> Decimal:
    return reduce(EXACT_CONTEXT.add, numbers, Decimal(0))
