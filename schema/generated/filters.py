"""Generates the filter input types. All fields of one scalar type share the same operators."""

from collections.abc import Iterator
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from strawberry import ID
from strawberry.scalars import JSON

from salesgraph.schema.generated.outputs import OutputTypes
from salesgraph.schema.types.builder import (
    add_input_fields,
    create_input_type,
    get_output_name,
    get_scalar_type,
    to_list_type,
    to_words,
)
from salesgraph.schema.types.fields import Argument
from salesgraph.schema.types.periods import RelativeDateRange
from salesgraph.storage.model.traits import FieldOptions
from salesgraph.storage.model.types import ROOT, Field, HashType, RecordType

_SCALAR_NAMES: dict[object, str] = {
    ID: "ID",
    str: "String",
    bool: "Boolean",
    int: "Int",
    float: "Float",
    date: "Date",
    datetime: "DateTime",
}
_IS_NULL = Argument(
    "is_null", bool | None, "If true, matches only null. If false, matches only non-null values."
)
_PATH_DESCRIPTION = (
    r"The dot-separated path of the attribute, such as `roof.color`. Use `\.` for a dot in a key. "
    "In an array, `items.0.sku` selects one element, and `items.sku` matches if any element does."
)
_IGNORED_DIFFERENCES = "Ignores case, accents, quote and dash variants, and invisible characters."
_STRING_OPERATORS = [
    Argument(
        "eq_ignore_case", str | None, "Equals the given string, ignoring case but not accents."
    ),
    Argument("contains", str | None, f"Contains the given string. {_IGNORED_DIFFERENCES}"),
    Argument("starts_with", str | None, f"Starts with the given string. {_IGNORED_DIFFERENCES}"),
]
_WITHIN = Argument(
    "within",
    RelativeDateRange | None,
    "Is in the given range of periods relative to today, in the org's time zone.",
)
_CALLER_CONDITIONS = [
    Argument("is_me", bool | None, "If true, matches only the caller. If false, all other reps."),
    Argument(
        "in_my_team",
        bool | None,
        "If true, matches the caller and their direct and indirect reports. "
        "If false, all other reps.",
    ),
]


def _build_equality_operators(type_: Any) -> list[Argument]:
    return [
        Argument(
            "eq", type_ | None, "Equals the given value exactly. To match null, use `isNull`."
        ),
        Argument("neq", type_ | None, "Does not equal the given value. Also matches null."),
        Argument(
            "in",
            to_list_type(type_) | None,
            "Equals any of the given values. An empty list matches nothing.",
        ),
        Argument(
            "nin", to_list_type(type_) | None, "Equals none of the given values. Also matches null."
        ),
        _IS_NULL,
    ]


def _build_range_operators(type_: Any) -> list[Argument]:
    comparisons = {
        "lt": "Less than",
        "lte": "Less than or equal to",
        "gt": "Greater than",
        "gte": "Greater than or equal to",
    }
    return [
        Argument(operator, type_ | None, f"{comparison} the given value.")
        for operator, comparison in comparisons.items()
    ]


def _build_membership_operators(type_: Any) -> list[Argument]:
    return [
        Argument("has", type_ | None, "The list contains the given value."),
        Argument(
            "has_any",
            to_list_type(type_) | None,
            "The list contains at least one of the given values.",
        ),
        Argument(
            "has_all", to_list_type(type_) | None, "The list contains all of the given values."
        ),
    ]


def _build_scalar_filter(type_: Any) -> Any:
    if type_ == list[str]:
        description = "Filters a list of tags. All specified conditions must match."
        return create_input_type("TagsFilter", description, _build_membership_operators(str))
    operators = _build_equality_operators(type_)
    if type_ is str:
        operators += _STRING_OPERATORS
    if type_ in (int, float, Decimal, date, datetime):
        operators += _build_range_operators(type_)
    if type_ in (date, datetime):
        operators.append(_WITHIN)
    name = _SCALAR_NAMES.get(type_) or type_.__name__
    description = f"Filters `{name}` values. All specified conditions must match."
    return create_input_type(f"{name}Filter", description, operators)


def _build_attribute_filter() -> Any:
    return create_input_type(
        "AttributeFilter",
        "Filters a value in `attributes`. All specified conditions must match. "
        "Numbers are compared only with numbers, and strings only with strings.",
        [
            Argument("path", str, _PATH_DESCRIPTION),
            *_build_equality_operators(JSON),
            *_build_range_operators(JSON),
            *_STRING_OPERATORS,
            *_build_membership_operators(JSON),
        ],
    )


def _build_list_filter(record_type: RecordType, record_filter: Any) -> Any:
    return create_input_type(
        f"{record_type.name}ListFilter",
        f"Filters by a list of related {to_words(record_type.plural)}. "
        "Only records visible to the caller are considered.",
        [
            Argument(
                "some", record_filter | None, "At least one record in the list matches this filter."
            ),
            Argument(
                "every",
                record_filter | None,
                "Every record in the list matches this filter. True for an empty list.",
            ),
            Argument("none", record_filter | None, "No record in the list matches this filter."),
        ],
    )


class FilterTypes:
    """The filter input types of one graph."""

    def __init__(self, outputs: OutputTypes) -> None:
        self._outputs = outputs
        self._attribute_filter = _build_attribute_filter()
        self._scalar_filters: dict[object, Any] = {}
        self._nested_filters: dict[HashType, Any] = {}
        self._list_filters: dict[RecordType, Any] = {}
        self.record_filters: dict[RecordType, Any] = {}
        # Filter types refer to each other, so create all of them before adding their fields.
        for record_type in outputs.model.types.values():
            plural = to_words(record_type.plural)
            description = f"Filters {plural}. All specified conditions must match."
            record_filter = create_input_type(f"{record_type.name}Filter", description)
            self.record_filters[record_type] = record_filter
            self._list_filters[record_type] = _build_list_filter(record_type, record_filter)
        for record_type, record_filter in self.record_filters.items():
            add_input_fields(record_filter, self._build_record_conditions(record_type))

    def _build_record_conditions(self, record_type: RecordType) -> Iterator[Argument]:
        yield from self._build_field_conditions(record_type)
        if record_type is self._outputs.model.rep:
            yield from _CALLER_CONDITIONS
        for name, item_type in record_type.list_item_types.items():
            description = self._outputs.get_description(record_type, name)
            yield Argument(name, self._list_filters[item_type] | None, description)
        record_filter = self.record_filters[record_type]
        if record_type.rooted_hierarchy:
            description = self._outputs.get_description(record_type, ROOT)
            yield Argument(ROOT, record_filter | None, description)
        yield Argument(
            "and", to_list_type(record_filter) | None, "Matches if all of these filters match."
        )
        yield Argument(
            "or", to_list_type(record_filter) | None, "Matches if any of these filters matches."
        )
        yield Argument("not", record_filter | None, "Matches if this filter does not match.")

    def _build_field_conditions(self, hash_type: HashType) -> Iterator[Argument]:
        for field in hash_type.readable_fields:
            if field.type is FieldOptions:
                continue
            name = get_output_name(field)
            description = self._outputs.get_description(hash_type, name)
            yield Argument(name, self._get_field_filter(field) | None, description)
        yield _IS_NULL

    def _get_field_filter(self, field: Field) -> Any:
        if field.refers:
            return self.record_filters[self._outputs.model.types_by_name[field.refers.target]]
        if field.hash_type:
            return self._get_nested_filter(field.hash_type)
        if field.nested:
            return to_list_type(self._attribute_filter)
        type_ = get_scalar_type(field)
        if type_ not in self._scalar_filters:
            self._scalar_filters[type_] = _build_scalar_filter(type_)
        return self._scalar_filters[type_]

    def _get_nested_filter(self, hash_type: HashType) -> Any:
        if hash_type not in self._nested_filters:
            self._nested_filters[hash_type] = create_input_type(
                f"{hash_type.name}Filter",
                f"Filters `{hash_type.name}` values. All specified conditions must match. "
                "A null object is treated as an object whose fields are all null.",
                self._build_field_conditions(hash_type),
            )
        return self._nested_filters[hash_type]
