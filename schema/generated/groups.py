"""The aggregation types, and the generated `groups` and `pipeline` fields."""

from datetime import datetime
from decimal import Decimal

import strawberry
from strawberry.types.field import StrawberryField

from salesgraph.execution.batches import allow_partial_failure
from salesgraph.resolvers import groups as resolvers
from salesgraph.schema.types.builder import (
    build_enum_value_names,
    create_enum_type,
    create_field,
    create_input_type,
    to_list_type,
    to_words,
)
from salesgraph.schema.types.fields import Argument, register_enum, resolved_field, stored
from salesgraph.schema.types.records import Money, Node
from salesgraph.storage.model.types import RecordType, to_constant_case
from salesgraph.storage.query.aggregation.dimensions import (
    Dimension,
    GroupOrder,
    Measure,
    build_local_dimensions,
    build_related_dimensions,
)

_ROUNDING_DESCRIPTION = (
    "rounded half to even to two more decimal places than the most precise value"
)

_REFERENCE_ATTRIBUTE_TYPE = create_input_type(
    "ReferenceAttribute",
    "A value in the `attributes` of a referenced record.",
    [
        Argument("reference", str, "The name of a reference field, such as `rep` or `customer`."),
        Argument("path", str, "The dot-separated path of the attribute, such as `office`."),
    ],
)

register_enum(
    GroupOrder,
    "The sort order of groups. Nulls sort last, and ties are broken by ascending `key`.",
    KEY_ASC="Sort by `key`, ascending. Values are compared as in a connection's `orderBy`.",
    KEY_DESC="Sort by `key`, descending.",
    COUNT_ASC="Sort by `count`, ascending.",
    COUNT_DESC="Sort by `count`, descending.",
    TOTAL_ASC="Sort by `total`, ascending.",
    TOTAL_DESC="Sort by `total`, descending.",
)


@strawberry.type(
    description="Statistics for one numeric field in a group. "
    "Records without a numeric value are skipped."
)
class GroupStats:
    count: int = resolved_field(
        "The number of records that have a numeric value.", resolvers.resolve_stats_count
    )
    sum: Decimal | None = resolved_field(
        "The exact sum. Null if `count` is 0.", resolvers.build_stats_resolver(Measure.SUM)
    )
    avg: Decimal | None = resolved_field(
        f"The mean, {_ROUNDING_DESCRIPTION}. Null if `count` is 0.",
        resolvers.build_stats_resolver(Measure.AVG),
    )
    min: Decimal | None = resolved_field(
        "The minimum value. Null if `count` is 0.", resolvers.build_stats_resolver(Measure.MIN)
    )
    max: Decimal | None = resolved_field(
        "The maximum value. Null if `count` is 0.", resolvers.build_stats_resolver(Measure.MAX)
    )


@strawberry.type(
    description="Aggregates over the records that have the same group key. Monetary aggregates "
    "use the record type's `Money` field, such as `Initiative.value` or `Project.budget`."
)
class Group:
    key: list[str | None] = stored(
        "The group's value for each item of `by`, then of `byAttributes`, then of "
        "`byReferenceAttributes`. For a reference, the value is the ID of the referenced record."
    )
    records: list[Node | None] = resolved_field(
        "The record for each ID in `key`, at the same index. Null for the other values.",
        resolvers.resolve_records,
    )
    count: int = stored("The number of records in the group.")
    sum: list[Money] = resolved_field(
        "The sum of the amounts, per currency.", resolvers.build_money_resolver(Measure.SUM)
    )
    weighted_sum: list[Money] = resolved_field(
        "The exact sum of each initiative's value multiplied by its win probability, per "
        "currency. The probability is always 100% for `WON` and 0% for `LOST`. Otherwise it is "
        "the initiative's `probability`, then its step's, then the stage default: 10% for "
        "`PROSPECT`, 25% for `QUALIFIED` and 50% for `PROPOSAL`. Empty for other record types.",
        resolvers.resolve_weighted_sum,
    )
    avg: list[Money] = resolved_field(
        f"The mean amount per currency, {_ROUNDING_DESCRIPTION}.",
        resolvers.build_money_resolver(Measure.AVG),
    )
    min: list[Money] = resolved_field(
        "The minimum amount per currency.", resolvers.build_money_resolver(Measure.MIN)
    )
    max: list[Money] = resolved_field(
        "The maximum amount per currency.", resolvers.build_money_resolver(Measure.MAX)
    )
    total: Money | None = resolved_field(
        "The sum of all amounts, converted to the org's currency at today's rates, or those at "
        "`asOf`. A closed initiative with a `closeDate` converts at that date. Null if the record "
        "type has no `Money` field. Null with an error if an exchange rate is missing.",
        allow_partial_failure(resolvers.resolve_total),
    )
    stats: GroupStats = resolved_field(
        "The count, sum, mean, minimum and maximum of a numeric field or attribute.",
        resolvers.resolve_stats,
        Argument(
            "field",
            str,
            "A numeric field such as `daysToClose`, or an attribute path such as "
            "`attributes.employees`.",
        ),
    )


class GroupFieldBuilder:
    """Builds the aggregation fields of one record type, which share their arguments."""

    def __init__(self, record_type: RecordType) -> None:
        dimensions = _build_dimensions(record_type)
        group_by_enum = create_enum_type(
            f"{record_type.name}GroupBy",
            f"The fields by which {to_words(record_type.plural)} can be grouped. "
            "Timestamps are converted to dates in the org's time zone.",
            {name: _describe_dimension(dimension) for name, dimension in dimensions.items()},
        )
        self._record_type = record_type
        self._parser = resolvers.GroupArgumentParser(record_type, dimensions)
        self._arguments = [
            Argument(
                "by",
                to_list_type(group_by_enum),
                "The fields to group by. "
                "Without any field or attribute, all records form one group.",
                [],
            ),
            Argument(
                "by_attributes",
                list[str] | None,
                "Paths in `attributes` to group by in addition to `by`, such as `roof.color`.",
            ),
            Argument(
                "by_reference_attributes",
                to_list_type(_REFERENCE_ATTRIBUTE_TYPE) | None,
                "Attributes of referenced records to group by, such as the office of a rep.",
            ),
            Argument("order_by", GroupOrder | None, "The sort order. Defaults to `KEY_ASC`."),
            Argument(
                "first",
                int | None,
                "The maximum number of groups to return. Defaults to all groups.",
            ),
        ]

    def build_groups_field(self) -> StrawberryField:
        """Build the `groups` field of a connection."""
        description = "Counts, sums and averages of the matching records, across all pages."
        resolver = resolvers.build_groups_resolver(self._parser)
        return create_field("groups", list[Group], description, resolver, self._arguments)

    def build_pipeline_field(self, filter_argument: Argument) -> StrawberryField:
        """Build `Query.pipeline`, which aggregates the records as of a past timestamp."""
        description = (
            f"Aggregates {self._record_type.plural} as they were at a past time, including those "
            "deleted since. Referenced records and exchange rates are also those of that time. "
            "Visibility is the caller's current one."
        )
        as_of_argument = Argument("as_of", datetime, "The time to report on.")
        arguments = [as_of_argument, filter_argument, *self._arguments]
        resolver = resolvers.build_pipeline_resolver(self._parser)
        return create_field("pipeline", list[Group], description, resolver, arguments)


def _build_dimensions(record_type: RecordType) -> dict[str, Dimension]:
    """Return the dimensions of `record_type` by enum value name.

    A direct field such as `customerIndustry` takes precedence over the path `customer.industry`.
    """
    direct_dimensions = build_local_dimensions(record_type)
    paths = [dimension.name for dimension in direct_dimensions]
    names = build_enum_value_names(record_type.name, paths)
    dimensions = dict(zip(names, direct_dimensions))
    for dimension in build_related_dimensions(record_type):
        dimensions.setdefault(to_constant_case(dimension.name), dimension)
    return dimensions


def _describe_dimension(dimension: Dimension) -> str:
    if dimension.is_tags:
        return f"Group by `{dimension.name}`. A record is counted once for each of its tags."
    return f"Group by `{dimension.name}`."
