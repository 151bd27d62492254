"""Computes each rep's quota, won and open amounts for a period, and sums them up the hierarchy."""

from collections import defaultdict
from datetime import date
from decimal import Decimal
from typing import Any, cast

import numpy as np
from msgspec import Struct

from salesgraph.concurrency import gather_eagerly
from salesgraph.errors import BadInputError
from salesgraph.storage.cache.readers import get_reader
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.records import Money, Rep, Stage
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.aggregation.dimensions import Dimension
from salesgraph.storage.query.aggregation.group_assignment import GroupAssignment
from salesgraph.storage.query.aggregation.labels import compute_labels, get_group_keys
from salesgraph.storage.query.aggregation.measures import Measures, iter_batches
from salesgraph.storage.query.aggregation.ratios import compute_ratio, divide_rounded
from salesgraph.storage.query.columnar.columns import PYTHON_COST, BooleanArray, NumericArray
from salesgraph.storage.query.columnar.frames import PartitionFrame, load_day_ordinals
from salesgraph.storage.query.expressions import EXACT_CONTEXT, StoredField
from salesgraph.storage.query.filters.column_evaluation import evaluate_filter
from salesgraph.storage.query.filters.parser import parse_filter
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# The share of a quota that overlaps the period in part is rounded to this many decimal places.
SHARE_DECIMAL_PLACES = 2

# The columns that are read in one batch, in addition to `repId`.
_INITIATIVE_PATHS = "stage closeDate dueDate probability value.amount value.currency"
_QUOTA_PATHS = "startDate endDate amount.amount amount.currency"

# An amount in the org's currency, or the error for an exchange rate that it lacks.
type Total = Money | BadInputError
type Ratio = Decimal | BadInputError | None


class ForecastTotals(Struct):
    """The totals of one rep or team. Resolvers read its fields and properties by name."""

    quota: Total
    won: Total
    open: Total
    weighted: Total
    won_count: int
    lost_count: int

    @property
    def attainment(self) -> Ratio:
        if isinstance(self.won, BadInputError):
            return self.won
        if isinstance(self.quota, BadInputError):
            return self.quota
        return compute_ratio(self.won.amount, self.quota.amount)

    @property
    def coverage(self) -> Ratio:
        if isinstance(self.open, BadInputError):
            return self.open
        if isinstance(self.won, BadInputError):
            return self.won
        if isinstance(self.quota, BadInputError):
            return self.quota
        remaining_quota = EXACT_CONTEXT.subtract(self.quota.amount, self.won.amount)
        return compute_ratio(self.open.amount, remaining_quota)

    @property
    def win_rate(self) -> Decimal | None:
        return compute_ratio(self.won_count, self.won_count + self.lost_count)

    def __add__(self, other: ForecastTotals) -> ForecastTotals:
        return ForecastTotals(
            _add_totals(self.quota, other.quota),
            _add_totals(self.won, other.won),
            _add_totals(self.open, other.open),
            _add_totals(self.weighted, other.weighted),
            self.won_count + other.won_count,
            self.lost_count + other.lost_count,
        )


class RepForecast(Struct):
    """A rep's own totals, and their sum with those of all direct and indirect reports."""

    rep: Rep
    own: ForecastTotals
    team: ForecastTotals


class _RepFrame(Struct):
    """A frame of private records, with each row's index in the forecast's list of reps."""

    frame: PartitionFrame
    # -1 for a row whose owner is not in the list, such as a shared initiative.
    rep_indexes: NumericArray
    rep_count: int

    async def evaluate_filter(self, filter_input: dict[str, Any]) -> BooleanArray:
        """Return a mask of the rows that match `filter_input` and belong to a listed rep."""
        frame = self.frame
        node = parse_filter(frame.record_type, filter_input, frame.snapshot.org_cache.limits)
        mask: BooleanArray = await evaluate_filter(frame, node) & (self.rep_indexes >= 0)
        return mask

    def group_by_rep(self, mask: BooleanArray) -> GroupAssignment:
        rows = np.flatnonzero(mask)
        return GroupAssignment(self.frame, rows, self.rep_indexes.take(rows), self.rep_count)


async def compute_forecast(
    snapshot: ReadTransaction, access: Access, first_date: date, last_date: date
) -> list[RepForecast]:
    """Return the forecast of each rep in `access.rep_ids`, for an inclusive range of dates."""
    model = snapshot.model
    snapshot.usage.count_records(len(access.rep_ids))
    reps = await snapshot.load(get_reader(model.rep), list(access.rep_ids))
    reps = _sort_depth_first([rep for rep in reps if rep], access.rep_id)
    indexes_by_id: dict[str | None, int] = {rep.id: index for index, rep in enumerate(reps)}
    initiatives, quotas = await gather_eagerly(
        [
            _open_rep_frame(snapshot, access, record_type, paths, indexes_by_id)
            for record_type, paths in [
                (model.initiative, _INITIATIVE_PATHS),
                (model.types["salesQuota"], _QUOTA_PATHS),
            ]
        ]
    )
    in_period = {"gte": first_date.isoformat(), "lte": last_date.isoformat()}
    filter_inputs: list[dict[str, Any]] = [
        {"stage": {"eq": Stage.WON}, "closeDate": in_period},
        {"stage": {"eq": Stage.LOST}, "closeDate": in_period},
        {"stage": {"nin": [Stage.WON, Stage.LOST]}, "dueDate": in_period},
    ]
    won_groups, lost_groups, open_groups = [
        initiatives.group_by_rep(await initiatives.evaluate_filter(filter_input))
        for filter_input in filter_inputs
    ]
    open_measures = _measure_all_groups(open_groups)
    own_totals = map(
        ForecastTotals,
        await _compute_quota_totals(quotas, first_date, last_date),
        _cast_totals(await _measure_all_groups(won_groups).compute_totals()),
        _cast_totals(await open_measures.compute_totals()),
        _cast_totals(await open_measures.compute_weighted_totals()),
        (await won_groups.count_group_rows()).tolist(),
        (await lost_groups.count_group_rows()).tolist(),
    )
    forecasts = [RepForecast(rep, totals, totals) for rep, totals in zip(reps, own_totals)]
    # In reverse depth-first order, a team's totals are complete before they are added to another.
    reversed_forecasts = forecasts[::-1]
    snapshot.usage.add_scan_cost(PYTHON_COST * len(forecasts))
    for batch in iter_batches(len(forecasts)):
        if batch.start:
            await snapshot.usage.yield_to_event_loop()
        for forecast in reversed_forecasts[batch]:
            if (manager_index := indexes_by_id.get(forecast.rep.manager_id)) is not None:
                forecasts[manager_index].team += forecast.team
    if access.rep_id in indexes_by_id:
        # An admin may have a manager, who precedes them in depth-first order.
        forecasts.insert(0, forecasts.pop(indexes_by_id[access.rep_id]))
    return forecasts


def _sort_depth_first(reps: list[Rep], first_root_id: str | None) -> list[Rep]:
    """Return `reps` with each manager before their reports, and siblings in creation order."""
    rep_ids = {rep.id for rep in reps}
    reports_by_manager: dict[str | None, list[Rep]] = defaultdict(list)
    for rep in sorted(reps, key=lambda rep: rep.seq, reverse=True):
        reports_by_manager[rep.manager_id if rep.manager_id in rep_ids else None].append(rep)
    stack = sorted(reports_by_manager[None], key=lambda rep: rep.id == first_root_id)
    sorted_reps = []
    while stack:
        sorted_reps.append(stack.pop())
        stack += reports_by_manager.get(sorted_reps[-1].id, ())
    return sorted_reps


async def _open_rep_frame(
    snapshot: ReadTransaction,
    access: Access,
    record_type: RecordType,
    paths: str,
    indexes_by_id: dict[str | None, int],
) -> _RepFrame:
    """Open the table that the caller's other reports use, and find the rep index of each row."""
    rep_id = StoredField((record_type.fields["repId"],))
    expressions = [StoredField(record_type.field_paths[path].path) for path in paths.split()]
    frame = await PartitionFrame.open_frame(
        snapshot, access, record_type, access.get_partitions(record_type), [rep_id, *expressions]
    )
    labels = await compute_labels(frame, Dimension("rep", rep_id))
    index_by_label = [indexes_by_id.get(key, -1) for key in get_group_keys(labels.distinct)]
    index_by_code = np.array(index_by_label, np.intp).take(labels.label_indexes.to_numpy())
    rep_indexes = await frame.run_computation(len(frame), index_by_code.take, labels.codes)
    return _RepFrame(frame, rep_indexes, len(indexes_by_id))


async def _compute_quota_totals(
    quotas: _RepFrame, first_date: date, last_date: date
) -> list[Total]:
    """Return each rep's quota for the period: the quotas inside it, and shares of the others."""
    is_overlapping = await quotas.evaluate_filter(
        {"startDate": {"lte": last_date.isoformat()}, "endDate": {"gte": first_date.isoformat()}}
    )
    is_contained = await quotas.evaluate_filter(
        {"startDate": {"gte": first_date.isoformat()}, "endDate": {"lte": last_date.isoformat()}}
    )
    contained_measures = _measure_all_groups(quotas.group_by_rep(is_contained))
    totals = _cast_totals(await contained_measures.compute_totals())

    # A rep's quotas are disjoint, so at most two of them overlap the period in part.
    frame = quotas.frame
    rows = np.flatnonzero(is_overlapping & ~is_contained)
    row_groups = GroupAssignment(frame, rows, np.arange(len(rows)), len(rows))
    amounts = _cast_totals(await _measure_all_groups(row_groups).compute_totals())
    start_days, end_days = [
        await _load_row_ordinals(frame, name, rows) for name in ("startDate", "endDate")
    ]
    day_counts = (end_days - start_days + 1).tolist()
    overlap_start_days = np.maximum(start_days, first_date.toordinal())
    overlap_day_counts = np.minimum(end_days, last_date.toordinal()) - overlap_start_days + 1
    shares = list(
        zip(
            quotas.rep_indexes.take(rows).tolist(), amounts, overlap_day_counts.tolist(), day_counts
        )
    )
    for batch in iter_batches(len(shares)):
        if batch.start:
            await frame.snapshot.usage.yield_to_event_loop()
        for rep_index, amount, overlap_day_count, day_count in shares[batch]:
            share = _compute_share(amount, overlap_day_count, day_count)
            totals[rep_index] = _add_totals(totals[rep_index], share)
    return totals


async def _load_row_ordinals(frame: PartitionFrame, name: str, rows: NumericArray) -> NumericArray:
    """Return the ordinal of the non-null date field `name` in each of `rows`."""
    codes, ordinals = await load_day_ordinals(frame, StoredField((frame.record_type.fields[name],)))
    row_ordinals: NumericArray = ordinals.take(codes.take(rows)).to_numpy()
    return row_ordinals


def _compute_share(quota: Total, overlap_day_count: int, day_count: int) -> Total:
    if isinstance(quota, BadInputError):
        return quota
    dividend = EXACT_CONTEXT.multiply(quota.amount, overlap_day_count)
    return Money(divide_rounded(dividend, day_count, SHARE_DECIMAL_PLACES), quota.currency)


def _measure_all_groups(assignment: GroupAssignment) -> Measures:
    measures = Measures(assignment)
    measures.selected_groups = np.arange(assignment.group_count)
    return measures


def _cast_totals(totals: list[Total | None]) -> list[Total]:
    """Narrow the type of `totals`, which are None only for a record type without an amount."""
    return cast(list[Total], totals)


def _add_totals(left: Total, right: Total) -> Total:
    if isinstance(left, BadInputError):
        return left
    if isinstance(right, BadInputError):
        return right
    return Money(EXACT_CONTEXT.add(left.amount, right.amount), left.currency)
