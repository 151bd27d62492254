"""Resolvers for aggregation: a connection's `groups`, `Query.pipeline` and the Group fields."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from msgspec import Struct

from salesgraph.concurrency import gather_eagerly
from salesgraph.errors import BadInputError, prefix_error_path
from salesgraph.limits import Limits
from salesgraph.resolvers.records import Column, Resolver, load_visible_records
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.model.scalars import parse_instant_argument
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.aggregation.dimensions import (
    Dimension,
    Grouping,
    GroupOrder,
    Measure,
    parse_attribute_dimension,
    parse_reference_attribute_dimension,
    resolve_numeric_expression,
)
from salesgraph.storage.query.columnar import load_array_libraries
from salesgraph.storage.query.expressions import FieldExpression
lazy from salesgraph.storage.history import point_in_time
lazy from salesgraph.storage.query.aggregation import groups
lazy from salesgraph.storage.query.aggregation.groups import Group
lazy from salesgraph.storage.query.aggregation.measures import Measures

# Each attribute is loaded as a separate column.
MAX_GROUP_ATTRIBUTES = 20


class GroupArgumentParser:
    """Parses and validates the grouping arguments of one record type."""

    def __init__(self, record_type: RecordType, dimensions: Mapping[str, Dimension]) -> None:
        self._record_type = record_type
        self._dimensions = dimensions

    def parse(
        self,
        limits: Limits,
        by: Sequence[str],
        by_attributes: Sequence[str] | None = None,
        by_reference_attributes: Sequence[Mapping[str, str]] | None = None,
        order_by: str | None = None,
        first: int | None = None,
    ) -> Grouping:
        if len(set(by)) < len(by):
            raise BadInputError("Each field may appear only once in `by`.", field="by")
        if first is not None and first < 0:
            raise BadInputError(f"`first` must not be negative, got {first}.", field="first")
        order = GroupOrder(order_by or GroupOrder.KEY_ASC)
        if order.is_by_total and self._record_type.money_field is None:
            message = f"{self._record_type.name} has no amount, so its groups have no total."
            raise BadInputError(f"{message} Order them by key or by count.", field="orderBy")
        dimensions = [self._dimensions[name] for name in by]
        with prefix_error_path("byAttributes"):
            dimensions += _parse_attribute_dimensions(by_attributes or (), limits)
        with prefix_error_path("byReferenceAttributes"):
            dimensions += self._parse_reference_attributes(by_reference_attributes or (), limits)
        return Grouping(dimensions, order, first)

    def _parse_reference_attributes(
        self, items: Sequence[Mapping[str, str]], limits: Limits
    ) -> list[Dimension]:
        if len(items) > MAX_GROUP_ATTRIBUTES:
            raise BadInputError(
                f"`byReferenceAttributes` accepts at most {MAX_GROUP_ATTRIBUTES} items, "
                f"got {len(items)}."
            )
        dimensions = []
        for index, item in enumerate(items):
            with prefix_error_path(index):
                dimension = parse_reference_attribute_dimension(
                    self._record_type, item["reference"], item["path"], limits
                )
                if dimension in dimensions:
                    raise BadInputError("Each reference and path may appear only once.")
            dimensions.append(dimension)
        return dimensions


def _parse_attribute_dimensions(paths: Sequence[str], limits: Limits) -> list[Dimension]:
    if len(paths) > MAX_GROUP_ATTRIBUTES:
        raise BadInputError(
            f"`byAttributes` accepts at most {MAX_GROUP_ATTRIBUTES} paths, got {len(paths)}."
        )
    if len(set(paths)) < len(paths):
        raise BadInputError("Each path may appear only once in `byAttributes`.")
    return [parse_attribute_dimension(path, limits) for path in paths]


class FieldStats(Struct):
    """The parent value of GroupStats: one numeric field within one group."""

    expression: FieldExpression
    # Quoted because msgspec evaluates annotations, which would import numpy at start-up.
    measures: "Measures"  # noqa: UP037
    group_index: int


def build_groups_resolver(parser: GroupArgumentParser) -> Resolver:
    async def resolve(state: RequestState, parents: Column, **arguments: Any) -> Column:
        await load_array_libraries()
        grouping = parser.parse(state.limits, **arguments)
        return await groups.group_result_sets(state.snapshot, state.access, parents, grouping)

    return resolve


async def resolve_records(state: RequestState, groups: list[Group]) -> Column:
    """Return, for each group, the record for each reference in its key and None elsewhere."""
    ids = [
        value if dimension.is_reference else None
        for group in groups
        for dimension, value in zip(group.dimensions, group.key)
    ]
    records = iter(await load_visible_records(state, ids))
    return [[next(records) for _ in group.key] for group in groups]


def build_money_resolver(measure: Measure) -> Resolver:
    async def resolve(state: RequestState, groups: list[Group]) -> Column:
        return await _compute_per_group(
            groups, lambda measures: measures.compute_money_measure(measure)
        )

    return resolve


async def resolve_weighted_sum(state: RequestState, groups: list[Group]) -> Column:
    return await _compute_per_group(groups, lambda measures: measures.compute_weighted_sums())


async def resolve_total(state: RequestState, groups: list[Group]) -> Column:
    """Return each group's converted total, or an error for a group with a missing exchange rate."""
    return await _compute_per_group(groups, lambda measures: measures.compute_totals())


async def resolve_stats(state: RequestState, groups: list[Group], field: str) -> Column:
    record_type = groups[0].measures.frame.record_type
    with prefix_error_path("field"):
        expression = resolve_numeric_expression(record_type, field, state.limits)
    return [FieldStats(expression, group.measures, group.group_index) for group in groups]


async def resolve_stats_count(state: RequestState, parents: list[FieldStats]) -> Column:
    return await _compute_per_group(
        parents, lambda measures: measures.count_values(parents[0].expression)
    )


def build_stats_resolver(measure: Measure) -> Resolver:
    async def resolve(state: RequestState, parents: list[FieldStats]) -> Column:
        expression = parents[0].expression
        return await _compute_per_group(
            parents, lambda measures: measures.compute_values(expression, measure)
        )

    return resolve


async def _compute_per_group(
    parents: Sequence[Group | FieldStats],
    compute: Callable[[Measures], Coroutine[Any, Any, Column]],
) -> Column:
    """Return one value per parent, calling `compute` once for all groups of the same frame."""
    distinct_measures = list(dict.fromkeys(parent.measures for parent in parents))
    columns = await gather_eagerly([compute(measures) for measures in distinct_measures])
    values_by_measures = dict(zip(distinct_measures, columns))
    return [values_by_measures[parent.measures][parent.group_index] for parent in parents]


def build_pipeline_resolver(parser: GroupArgumentParser) -> Resolver:
    """Build the resolver that groups the initiatives as they were at the `asOf` timestamp."""

    async def resolve(
        state: RequestState,
        _: Column,
        as_of: object,
        filter: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> Column:
        await load_array_libraries()
        timestamp_us = parse_instant_argument(as_of, "asOf")
        assert timestamp_us is not None
        grouping = parser.parse(state.limits, **arguments)
        frame, rows = await point_in_time.scan_initiatives_as_of(
            state.snapshot, state.access, timestamp_us, filter, grouping.expressions, "asOf"
        )
        return [await groups.group_rows(frame, rows, grouping)]

    return resolve
