"""Parses a filter input into the nodes of `tree.py`, and enforces the limits on filter size."""

import math
import re
from dataclasses import dataclass
from datetime import date
from typing import Any

from salesgraph.errors import BadInputError, prefix_error_path, quote_value
from salesgraph.limits import Limits, check_text_size, create_limit_error
from salesgraph.storage.model import sort_keys
from salesgraph.storage.model.traits import Instant
from salesgraph.storage.model.types import ROOT, Field, FieldPath, HashType, RecordType, Reference
from salesgraph.storage.query import periods
from salesgraph.storage.query.calendars import Calendar
from salesgraph.storage.query.expressions import Attribute, FieldExpression, StoredField
from salesgraph.storage.query.filters.tree import (
    MATCH_ALL,
    AndFilter,
    Comparison,
    ExistsFilter,
    Filter,
    NotFilter,
    Operator,
    ReferenceFilter,
    RootFilter,
    TeamFilter,
    build_and_filter,
    build_case_insensitive_filter,
    build_or_filter,
    negate_filter,
)

RANGE_OPERATOR_NAMES = ("lt", "lte", "gt", "gte")
WITHIN = "within"
IS_ME = "isMe"
IN_MY_TEAM = "inMyTeam"
CALLER_CONDITION_NAMES = (IS_ME, IN_MY_TEAM)
_UNESCAPED_DOT = re.compile(r"(?<!\\)\.")


@dataclass(frozen=True)
class FilterContext:
    """The request's values for the relative conditions. Each is None until it has been loaded."""

    # For `within`.
    calendar: Calendar | None = None
    today: date | None = None
    # For `isMe` and `inMyTeam`.
    caller_ids: frozenset[str] | None = None
    team_ids: frozenset[str] | None = None


_EMPTY_CONTEXT = FilterContext()


class MissingContextError(Exception):
    """The relative condition `condition_name` needs a value that the `FilterContext` lacks."""

    def __init__(self, condition_name: str) -> None:
        super().__init__(f"`{condition_name}` must be parsed with `resolution.resolve_filter`.")
        self.condition_name = condition_name


def parse_attribute_path(text: str, limits: Limits) -> tuple[str, ...]:
    """Split the attribute path `text` into segments at its unescaped dots."""
    check_text_size(text, limits)
    # Nothing is stored deeper, so the rest of a longer path can remain one nonexistent segment.
    segments = _UNESCAPED_DOT.split(text, limits.max_attributes_depth)
    return tuple(segment.replace("\\.", ".") for segment in segments)


def parse_filter(
    record_type: RecordType,
    data: dict[str, Any] | None,
    limits: Limits,
    context: FilterContext = _EMPTY_CONTEXT,
) -> Filter:
    """Return the filter tree for `data`, the value of a `filter` argument.

    A tree that was parsed without `context` is valid for every request. Raise `MissingContextError`
    if a relative condition needs more context: `resolution.resolve_filter` loads it.
    """
    if not data:
        return MATCH_ALL
    with prefix_error_path("filter"):
        return _FilterParser(limits, context).parse_record_filter(record_type, data)


class _FilterParser:
    """A recursive parser for one filter input, which tracks its term count and nesting depth."""

    def __init__(self, limits: Limits, context: FilterContext) -> None:
        self.limits = limits
        self.context = context
        self.term_count = 0
        self.depth = 0

    def _count_term(self) -> None:
        self.term_count += 1
        if self.term_count > self.limits.max_filter_terms:
            description = f"The filter has over {self.limits.max_filter_terms} terms"
            raise create_limit_error(
                description, "max_filter_terms", "Use `in` for a list of values."
            )

    def parse_record_filter(self, record_type: RecordType, data: dict[str, Any]) -> Filter:
        self._count_term()
        self.depth += 1
        if self.depth > self.limits.max_depth:
            description = f"The filter is over {self.limits.max_depth} levels deep"
            raise create_limit_error(description, "max_depth", "Flatten it.")
        node = self._parse_object(record_type, (), data)
        self.depth -= 1
        return node

    def _parse_object(
        self, hash_type: HashType, parent_path: tuple[Field, ...], data: dict[str, Any]
    ) -> Filter:
        """Parse a filter on `hash_type`, which is nested at `parent_path` in the record."""
        subfilters = []
        for name, value in data.items():
            with prefix_error_path(name):
                if value is None:
                    hint = "Leave it out, or use `isNull: true` to find nulls."
                    raise BadInputError(f"A condition cannot be null. {hint}")
                subfilters.append(self._parse_entry(hash_type, parent_path, name, value))
        return build_and_filter(subfilters)

    def _parse_entry(
        self, hash_type: HashType, parent_path: tuple[Field, ...], name: str, value: Any
    ) -> Filter:
        if name == "isNull":
            expression = StoredField(parent_path or (hash_type.fields["id"],))
            return _build_presence_filter(expression, not value)
        if name in hash_type.computed_fields:
            path = FieldPath(hash_type.computed_fields[name])
            return self._parse_conditions(StoredField.from_field_path(path), value)
        if name in hash_type.fields:
            field = hash_type.fields[name]
            if field.hash_type:
                return self._parse_object(field.hash_type, (*parent_path, field), value)
            if field.nested:
                return self._parse_attribute_filters(value)
            return self._parse_conditions(StoredField((*parent_path, field)), value)
        assert isinstance(hash_type, RecordType)
        if name == "and":
            return build_and_filter(self._parse_filter_list(hash_type, value))
        if name == "or":
            return build_or_filter(self._parse_filter_list(hash_type, value))
        if name == "not":
            return negate_filter(self.parse_record_filter(hash_type, value))
        if name in hash_type.references:
            return self._parse_reference_filter(ReferenceFilter, hash_type.references[name], value)
        if name == ROOT and hash_type.rooted_hierarchy:
            return self._parse_reference_filter(RootFilter, hash_type.rooted_hierarchy, value)
        if name in CALLER_CONDITION_NAMES and hash_type is hash_type.model.rep:
            return self._parse_caller_condition(hash_type, name, value)
        return build_and_filter(
            self._parse_quantifier(hash_type, name, quantifier, item)
            for quantifier, item in value.items()
        )

    def _parse_caller_condition(self, rep_type: RecordType, name: str, is_member: bool) -> Filter:
        self._count_term()
        rep_ids = self.context.caller_ids if name == IS_ME else self.context.team_ids
        if rep_ids is None:
            raise MissingContextError(name)
        comparison = Comparison(StoredField((rep_type.fields["id"],)), Operator.IN, rep_ids)
        return comparison if is_member else NotFilter(comparison)

    def _parse_relative_range(
        self, expression: FieldExpression, relative_range: dict[str, Any]
    ) -> Filter:
        calendar, today = self.context.calendar, self.context.today
        if calendar is None or today is None:
            raise MissingContextError(WITHIN)
        first_date, last_date = periods.resolve_relative_range(relative_range, today, calendar)
        assert isinstance(expression, StoredField)
        bounds: list[tuple[str, date | int]] = []
        is_timestamp = expression.field.type is Instant
        if first_date:
            bounds.append(
                ("gte", calendar.get_day_start(first_date) if is_timestamp else first_date)
            )
        if last_date:
            bounds.append(
                ("lt", calendar.get_day_end(last_date)) if is_timestamp else ("lte", last_date)
            )
        if not bounds:
            return _build_presence_filter(expression, True)
        return Comparison(expression, Operator.RANGE, tuple(bounds))

    def _parse_filter_list(
        self, record_type: RecordType, items: list[dict[str, Any]]
    ) -> list[Filter]:
        subfilters = []
        for index, data in enumerate(items):
            with prefix_error_path(index):
                subfilters.append(self.parse_record_filter(record_type, data))
        return subfilters

    def _parse_reference_filter(
        self,
        node_type: type[ReferenceFilter | RootFilter],
        reference: Reference,
        data: dict[str, Any],
    ) -> Filter:
        """Parse a filter on the target of `reference`. A missing target has only null fields."""
        subfilter = self.parse_record_filter(reference.target, data)
        if subfilter is MATCH_ALL:
            return subfilter
        if _matches_null(subfilter):
            return NotFilter(node_type(reference, negate_filter(subfilter)))
        return node_type(reference, subfilter)

    def _parse_quantifier(
        self, record_type: RecordType, list_name: str, quantifier: str, data: dict[str, Any] | None
    ) -> Filter:
        """Parse a filter on a list field. `quantifier` is `some`, `every` or `none`."""
        with prefix_error_path(quantifier):
            if data is None:
                raise BadInputError(
                    f"`{quantifier}` cannot be null. An empty filter, `{{}}`, matches any record."
                )
            subfilter = self.parse_record_filter(record_type.list_item_types[list_name], data)
        if quantifier == "every":
            subfilter = negate_filter(subfilter)
        exists_filter = _build_exists_filter(record_type, list_name, subfilter)
        if quantifier == "some":
            return exists_filter
        return NotFilter(exists_filter)

    def _parse_attribute_filters(self, items: list[dict[str, Any]]) -> Filter:
        subfilters = []
        for index, item in enumerate(items):
            with prefix_error_path(index):
                self._count_term()
                expression = Attribute(parse_attribute_path(item["path"], self.limits))
                operators = {
                    operator_name: operand
                    for operator_name, operand in item.items()
                    if operator_name != "path"
                }
                subfilters.append(self._parse_conditions(expression, operators))
        return build_and_filter(subfilters)

    def _parse_conditions(self, expression: FieldExpression, operators: dict[str, Any]) -> Filter:
        subfilters: list[Filter] = []
        bounds = []
        for operator_name, operand in operators.items():
            self._count_term()
            with prefix_error_path(operator_name):
                if operand is None:
                    raise BadInputError(
                        f"`{operator_name}` cannot be null. Use `isNull: true` to find nulls."
                    )
                if operator_name in RANGE_OPERATOR_NAMES:
                    bound = _parse_operand(expression, operand, is_range_bound=True)
                    bounds.append((operator_name, bound))
                else:
                    subfilters.append(self._parse_condition(expression, operator_name, operand))
        if bounds:
            subfilters.append(Comparison(expression, Operator.RANGE, tuple(bounds)))
        return build_and_filter(subfilters)

    def _parse_condition(
        self, expression: FieldExpression, operator_name: str, operand: Any
    ) -> Filter:
        match operator_name:
            case "isNull":
                return _build_presence_filter(expression, not operand)
            case "contains":
                substring = sort_keys.fold_text(self._validate_text(operand))
                return Comparison(expression, Operator.CONTAINS, substring)
            case "startsWith":
                prefix = sort_keys.fold_text(self._validate_text(operand))
                return Comparison(expression, Operator.STARTS_WITH, prefix)
            case "eqIgnoreCase":
                return build_case_insensitive_filter(expression, [self._validate_text(operand)])
            case "eq":
                return self._build_in_comparison(expression, [operand])
            case "neq":
                return NotFilter(self._build_in_comparison(expression, [operand]))
            case "in":
                return self._build_in_comparison(expression, operand)
            case "nin":
                return NotFilter(self._build_in_comparison(expression, operand))
            case "has":
                return self._build_has_comparison(expression, [operand])
            case "hasAny":
                return self._build_has_comparison(expression, operand)
            case "within":
                return self._parse_relative_range(expression, operand)
        # The remaining operator is `hasAll`.
        return build_and_filter(
            self._build_has_comparison(expression, [item])
            for item in self._validate_values(operand)
        )

    def _build_in_comparison(self, expression: FieldExpression, items: list[Any]) -> Comparison:
        items = self._validate_values(items)
        values = frozenset(_parse_operand(expression, item) for item in items)
        return Comparison(expression, Operator.IN, values)

    def _build_has_comparison(self, expression: FieldExpression, items: list[Any]) -> Comparison:
        self._count_term()
        items = self._validate_values(items)
        if isinstance(expression, Attribute):
            items = [_parse_operand(expression, item) for item in items]
        return Comparison(expression, Operator.HAS, frozenset(items))

    def _validate_text(self, text: str) -> str:
        check_text_size(text, self.limits)
        return text

    def _validate_values(self, items: list[Any]) -> list[Any]:
        if len(items) > self.limits.max_filter_values:
            description = f"The list has over {self.limits.max_filter_values:,} values"
            raise create_limit_error(description, "max_filter_values", "Split it.")
        return items


def _build_exists_filter(record_type: RecordType, list_name: str, subfilter: Filter) -> Filter:
    """Return a filter that matches if any record in the list `list_name` matches `subfilter`."""
    if list_name in record_type.lists:
        return ExistsFilter(record_type.lists[list_name], subfilter)
    if list_name in record_type.team_lists:
        return TeamFilter(ExistsFilter(record_type.team_lists[list_name], subfilter))
    # A rep and an initiative are linked if a record in the initiative has a collaborator
    # reference to the rep.
    model = record_type.model
    collaborator_references = [
        reference
        for listed_type in model.listable_types
        for reference in listed_type.collaborator_references
    ]
    if record_type is model.rep:
        return build_or_filter(
            ExistsFilter(reference, _build_root_filter(reference.source, subfilter))
            for reference in collaborator_references
        )
    return build_or_filter(
        _build_descendant_filter(reference.source, ReferenceFilter(reference, subfilter))
        for reference in collaborator_references
    )


def _build_root_filter(record_type: RecordType, root_filter: Filter) -> Filter:
    """Return a filter for the records of `record_type` whose root matches `root_filter`."""
    parent = record_type.parent
    if parent is None:
        return root_filter
    return ReferenceFilter(parent, _build_root_filter(parent.target, root_filter))


def _build_descendant_filter(record_type: RecordType, subfilter: Filter) -> Filter:
    """Return a filter for the roots of the records of `record_type` that match `subfilter`."""
    parent = record_type.parent
    if parent is None:
        return subfilter
    return _build_descendant_filter(parent.target, ExistsFilter(parent, subfilter))


def _build_presence_filter(expression: FieldExpression, is_present: bool) -> Filter:
    comparison = Comparison(expression, Operator.PRESENT)
    if is_present:
        return comparison
    return NotFilter(comparison)


def _matches_null(node: Filter) -> bool:
    """Return whether `node` matches a record whose fields are all null."""
    if isinstance(node, AndFilter):
        return all(_matches_null(subfilter) for subfilter in node.subfilters)
    return isinstance(node, NotFilter) and not _matches_null(node.subfilter)


def _parse_operand(expression: FieldExpression, operand: Any, is_range_bound: bool = False) -> Any:
    """Validate `operand`, and return it as a field value or, for an attribute, as a sort key."""
    if isinstance(expression, StoredField):
        return expression.field.scalar.parse(operand)
    sort_key = None
    if not isinstance(operand, float) or math.isfinite(operand):
        sort_key = sort_keys.encode_json_scalar(operand)
    if is_range_bound and (sort_key is None or isinstance(operand, bool)):
        raise BadInputError(f"Expected a number or a string, not {quote_value(operand)}.")
    if sort_key is None:
        raise BadInputError(
            f"Expected a number, a string or a Boolean, not {quote_value(operand)}."
        )
    return sort_key
