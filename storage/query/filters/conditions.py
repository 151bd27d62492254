"""The semantics of each comparison operator, shared by records, columns and indexes."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from salesgraph.storage.model import sort_keys
from salesgraph.storage.model.attribute_paths import MultiValue, to_value_list
from salesgraph.storage.query.expressions import Attribute, FieldExpression, StoredField
from salesgraph.storage.query.filters.tree import Comparison, Operator

RANGE_OPERATORS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}


class Normalizer(NamedTuple):
    """Converts a value to the string that is compared, or to None if the value cannot match."""

    # Identifies the function in the cache of a column's derived arrays.
    name: str
    normalize: Callable[[Any], str | None]


def _fold_string(value: Any) -> str | None:
    return sort_keys.fold_text(value) if type(value) is str else None


def _fold_case(value: Any) -> str | None:
    return sort_keys.fold_case(value) if type(value) is str else None


def _normalize_presence(value: Any) -> str | None:
    return None if value is None else ""


def get_normalizer(comparison: Comparison) -> Normalizer | None:
    """Return the normalizer for `comparison`, or None if stored strings are compared directly."""
    expression = comparison.expression
    if comparison.operator in (Operator.CONTAINS, Operator.STARTS_WITH, Operator.IN_FOLDED):
        return Normalizer("folded", _fold_string)
    if comparison.operator is Operator.IN_IGNORE_CASE:
        return Normalizer("caseless", _fold_case)
    if comparison.operator is Operator.PRESENT:
        # An attribute can be a JSON null, which is stored as a string.
        if isinstance(expression, Attribute):
            return Normalizer("present", _normalize_presence)
        return None
    is_string_field = isinstance(expression, StoredField) and expression.field.type is str
    if is_string_field and comparison.operator is Operator.IN:
        return None
    return Normalizer(
        "sort key", lambda value: None if value is None else expression.get_sort_key(value)
    )


def _get_operand_sort_key(comparison: Comparison, operand: Any) -> str:
    """Return the sort key of `operand`. An attribute's operands are already sort keys."""
    if isinstance(comparison.expression, StoredField):
        return comparison.expression.get_sort_key(operand)
    return str(operand)


def normalize_operands(comparison: Comparison) -> list[str]:
    """Return the normalized values that an IN, IN_IGNORE_CASE or IN_FOLDED comparison accepts."""
    if comparison.operator is Operator.IN and get_normalizer(comparison):
        return [_get_operand_sort_key(comparison, value) for value in comparison.operand]
    return list(comparison.operand)


def get_sort_key_bounds(comparison: Comparison) -> list[tuple[str, str]]:
    """Return a RANGE operand as bounds on sort keys, limited to keys of the operand's type."""
    bounds = []
    for operator_name, value in comparison.operand:
        sort_key = _get_operand_sort_key(comparison, value)
        type_prefix = sort_key[0]
        bounds.append((operator_name, sort_key))
        if operator_name in ("gt", "gte"):
            bounds.append(("lt", chr(ord(type_prefix) + 1)))
        else:
            bounds.append(("gte", type_prefix))
    return bounds


def build_predicate(comparison: Comparison) -> Callable[[Any], bool]:
    """Return a predicate on a nullable value. A `MultiValue` matches if any element does."""
    matches_value = _build_value_predicate(comparison)
    if is_multivalued(comparison.expression) and comparison.operator is not Operator.HAS:
        return lambda multi_value: any(matches_value(value) for value in to_value_list(multi_value))
    return matches_value


def is_multivalued(expression: FieldExpression) -> bool:
    """Return whether `expression` can cross an array, and so have several values per record."""
    return isinstance(expression, Attribute) and len(expression.path) > 1


def _build_value_predicate(comparison: Comparison) -> Callable[[Any], bool]:
    operand = comparison.operand
    if comparison.operator is Operator.PRESENT:
        return lambda value: value is not None
    if comparison.operator is Operator.HAS:
        return lambda value: not operand.isdisjoint(_get_elements(value))
    normalizer = get_normalizer(comparison)
    if normalizer is None:
        return lambda value: value in operand
    matches_string = _build_string_predicate(comparison)

    def matches_normalized(value: Any) -> bool:
        normalized = normalizer.normalize(value)
        return normalized is not None and matches_string(normalized)

    return matches_normalized


def _get_elements(value: Any) -> list[Any]:
    """Return tags unchanged, or the sort keys of the elements of an attribute's array."""
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, list):
        elements = [sort_keys.encode_json_scalar(item) for item in value]
        if type(value) is MultiValue:
            # A `MultiValue` is treated as an array, and each of its values may be an array too.
            elements += [element for item in value for element in _get_elements(item)]
        return elements
    return []


def _build_string_predicate(comparison: Comparison) -> Callable[[str], bool]:
    operand = comparison.operand
    match comparison.operator:
        case Operator.CONTAINS:
            return lambda normalized: operand in normalized
        case Operator.STARTS_WITH:
            return lambda normalized: normalized.startswith(operand)
        case Operator.RANGE:
            bounds = [
                (RANGE_OPERATORS[operator_name], bound)
                for operator_name, bound in get_sort_key_bounds(comparison)
            ]
            return lambda key: all(compare(key, bound) for compare, bound in bounds)
    return set(normalize_operands(comparison)).__contains__
