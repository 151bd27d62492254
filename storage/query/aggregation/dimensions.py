"""Grouping dimensions, including calendar periods, and the arguments of a `groups` field."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal
from enum import Enum, StrEnum, auto

from salesgraph.errors import BadInputError, prefix_error_path, quote_value
from salesgraph.limits import Limits
from salesgraph.storage.model.indexes import ATTRIBUTES
from salesgraph.storage.model.records import PARTITION
from salesgraph.storage.model.traits import Instant, Tags
from salesgraph.storage.model.types import ROOT, RecordType, Reference
from salesgraph.storage.query.calendars import PERIOD_KINDS
from salesgraph.storage.query.expressions import Attribute, FieldExpression, RootId, StoredField
from salesgraph.storage.query.filters.parser import parse_attribute_path


@dataclass(frozen=True)
class Dimension:
    """A value to group by, such as `stage`, `rep`, `startDate.month` or `customer.industry`."""

    name: str
    expression: FieldExpression
    # For a Date or DateTime field, a key of `PERIOD_KINDS`.
    period: str | None = None
    # Whether the values are record ids.
    is_reference: bool = False
    # Whether each value is a list of tags, or of the choices of a MULTI_CHOICE attribute.
    is_tags: bool = False
    # If set, `expression` is evaluated on the target of this reference.
    reference: Reference | None = None

    @property
    def local_expression(self) -> FieldExpression:
        """The expression to read from the grouped records themselves."""
        if self.reference:
            return StoredField((self.reference.field,))
        return self.expression


class Measure(Enum):
    """An aggregate function of a group's numeric values."""

    SUM = auto()
    AVG = auto()
    MIN = auto()
    MAX = auto()


class GroupOrder(StrEnum):
    """The order of groups in a response: by key, by record count or by converted total."""

    KEY_ASC = "KEY_ASC"
    KEY_DESC = "KEY_DESC"
    COUNT_ASC = "COUNT_ASC"
    COUNT_DESC = "COUNT_DESC"
    TOTAL_ASC = "TOTAL_ASC"
    TOTAL_DESC = "TOTAL_DESC"

    @property
    def is_by_total(self) -> bool:
        return self in (GroupOrder.TOTAL_ASC, GroupOrder.TOTAL_DESC)


@dataclass(frozen=True)
class Grouping:
    """The parsed arguments of a `groups` field."""

    dimensions: Sequence[Dimension]
    order: GroupOrder = GroupOrder.KEY_ASC
    # The maximum number of groups for each result set, or None for all groups.
    first: int | None = None

    @property
    def expressions(self) -> tuple[FieldExpression, ...]:
        """The expressions whose columns should be prefetched."""
        return tuple(dimension.local_expression for dimension in self.dimensions)


def build_local_dimensions(record_type: RecordType) -> list[Dimension]:
    """Return the dimensions for the fields and references of `record_type` itself."""
    dimensions = []
    for name, reference in record_type.references.items():
        dimensions.append(Dimension(name, StoredField((reference.field,)), is_reference=True))
    if record_type.rooted_hierarchy:
        dimensions.append(Dimension(ROOT, RootId(record_type.rooted_hierarchy), is_reference=True))
    for name, path in record_type.field_paths.items():
        expression = StoredField.from_field_path(path)
        type_ = path.field.type
        if type_ in (date, Instant):
            dimensions += [
                Dimension(f"{name}.{period}", expression, period) for period in PERIOD_KINDS
            ]
        else:
            dimensions.append(
                Dimension(name, expression, is_reference=name == "id", is_tags=type_ is Tags)
            )
    return dimensions


def build_related_dimensions(record_type: RecordType) -> list[Dimension]:
    """Return the dimensions for related records. Of two with the same name, the first is faster."""
    dimensions = []
    root_type = record_type
    while root_type.parent:
        root_type = root_type.parent.target
    if root_type.is_private and root_type.owner and root_type is not record_type:
        # The root's owner is the record's partition, so no ancestor has to be read.
        partition = StoredField((record_type.fields[PARTITION],))
        name = f"{root_type.key}.{root_type.owner.name}"
        dimensions.append(Dimension(name, partition, is_reference=True))
    for name, reference in record_type.references.items():
        for dimension in build_local_dimensions(reference.target):
            if dimension.name != "id":
                related_name = f"{name}.{dimension.name}"
                dimensions.append(replace(dimension, name=related_name, reference=reference))
    return dimensions


def parse_attribute_dimension(path: str, limits: Limits) -> Dimension:
    expression = Attribute(parse_attribute_path(path, limits))
    return Dimension(expression.name, expression)


def parse_reference_attribute_dimension(
    record_type: RecordType, reference_name: str, path: str, limits: Limits
) -> Dimension:
    """Return the dimension for the attribute at `path` in the target of `reference_name`."""
    reference = record_type.references.get(reference_name)
    if reference is None:
        names = ", ".join(record_type.references) or "none"
        raise BadInputError(
            f"{record_type.name} has no reference {quote_value(reference_name)}. "
            f"Its references are: {names}.",
            field="reference",
        )
    with prefix_error_path("path"):
        dimension = parse_attribute_dimension(path, limits)
    return replace(dimension, name=f"{reference_name}.{dimension.name}", reference=reference)


def resolve_numeric_expression(
    record_type: RecordType, name: str, limits: Limits
) -> FieldExpression:
    """Return the numeric field or the attribute that `name`, the argument of `stats`, selects."""
    prefix, _, path = name.partition(".")
    if prefix == ATTRIBUTES and path:
        return Attribute(parse_attribute_path(path, limits))
    numeric_fields = _get_numeric_fields(record_type)
    if name not in numeric_fields:
        raise BadInputError(
            f"{record_type.name} has no number field {quote_value(name)}. "
            f"Name one of {', '.join(numeric_fields)}, or an attribute as in attributes.employees."
        )
    return numeric_fields[name]


def _get_numeric_fields(record_type: RecordType) -> dict[str, FieldExpression]:
    return {
        name: StoredField.from_field_path(path)
        for name, path in record_type.field_paths.items()
        if path.field.type in (int, float, Decimal)
    }
