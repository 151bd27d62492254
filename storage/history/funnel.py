"""The funnel report: how many of a period's initiatives entered each stage and advanced from it."""

from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from salesgraph.storage.history.stage_paths import (
    FUNNEL_STAGES,
    FURTHEST_INDEX,
    OPEN_STAGES,
    UNKNOWN_INDEX,
    load_stage_paths,
)
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.records import Stage
from salesgraph.storage.query.aggregation.ratios import divide_rounded
from salesgraph.storage.query.columnar.columns import HASHING_COST
from salesgraph.storage.query.expressions import StoredField
from salesgraph.storage.query.filters.column_evaluation import scan_partitions
from salesgraph.storage.query.filters.tree import (
    Comparison,
    Filter,
    NotFilter,
    Operator,
    build_and_filter,
    build_or_filter,
)
from salesgraph.storage.query.periods import load_timestamp_bounds
from salesgraph.storage.transactions.read_transaction import ReadTransaction

MICROSECONDS_PER_DAY = 86_400 * 10**6


class FunnelStage(Struct):
    """One stage's results. The schema's type of the same name reads the fields by name."""

    stage: Stage
    entered_count: int
    advanced_count: int = 0
    conversion_rate: Decimal | None = None
    median_days: Decimal | None = None


class Funnel(Struct):
    excluded_count: int
    stages: list[FunnelStage]


async def compute_funnel(
    snapshot: ReadTransaction,
    access: Access,
    first_date: date,
    last_date: date,
    record_filter: Filter,
) -> Funnel:
    """Return the funnel of the readable initiatives that started between the two dates."""
    record_type = snapshot.model.initiative
    period_filter = await _build_period_filter(snapshot, first_date, last_date)
    expressions = [StoredField((record_type.fields[name],)) for name in ("version", "stage")]
    frame, rows = await scan_partitions(
        snapshot,
        access,
        record_type,
        access.get_partitions(record_type),
        build_and_filter([period_filter, record_filter]),
        expressions,
    )
    versions, stages = await frame.load_columns(expressions)

    def select_initiatives() -> pa.Table:
        return pa.table(
            {
                "id": frame.ids.take(rows),
                "seq": frame.seqs[rows],
                "version": versions.dictionary.strings.take(versions.codes[rows]).cast(pa.int32()),
                "stage": stages.dictionary.strings.take(stages.codes[rows]),
            }
        )

    cost = 3 * HASHING_COST * len(rows)
    paths = await load_stage_paths(snapshot, await frame.run_computation(cost, select_initiatives))
    return await frame.run_computation(cost, _summarize_paths, paths)


async def _build_period_filter(
    snapshot: ReadTransaction, first_date: date, last_date: date
) -> Filter:
    """Return a filter for the initiatives whose `startDate`, or else `createdAt`, is in range."""
    fields = snapshot.model.initiative.fields
    start_date = StoredField((fields["startDate"],))
    start_us, end_us = await load_timestamp_bounds(snapshot, first_date, last_date)
    is_started = Comparison(start_date, Operator.RANGE, (("gte", first_date), ("lte", last_date)))
    is_created = Comparison(
        StoredField((fields["createdAt"],)), Operator.RANGE, (("gte", start_us), ("lt", end_us))
    )
    has_no_start_date = NotFilter(Comparison(start_date, Operator.PRESENT))
    return build_or_filter([is_started, build_and_filter([has_no_start_date, is_created])])


def _summarize_paths(paths: pa.Table) -> Funnel:
    furthest_indexes = paths[FURTHEST_INDEX].to_numpy()
    stages = []
    for index, stage in enumerate(FUNNEL_STAGES):
        result = FunnelStage(stage, int(np.count_nonzero(furthest_indexes >= index)))
        if stage in OPEN_STAGES and result.entered_count:
            result.advanced_count = int(np.count_nonzero(furthest_indexes > index))
            result.conversion_rate = divide_rounded(result.advanced_count, result.entered_count)
            result.median_days = _compute_median_days(pc.list_flatten(paths[stage.value]))
        stages.append(result)
    return Funnel(int(np.count_nonzero(furthest_indexes == UNKNOWN_INDEX)), stages)


def _compute_median_days(durations_us: pa.ChunkedArray) -> Decimal | None:
    if not len(durations_us):
        return None
    middle_indexes = [(len(durations_us) - 1) // 2, len(durations_us) // 2]
    middle_durations = np.partition(durations_us.to_numpy(), middle_indexes)[middle_indexes]
    return divide_rounded(sum(middle_durations.tolist()), 2 * MICROSECONDS_PER_DAY)
