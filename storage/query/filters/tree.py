"""The nodes of a filter tree, which `parser.py` builds from a filter input.

Every `Comparison` is positive, so it is false for null. `neq`, `nin`, `isNull`, `none` and `every`
are expressed with a `NotFilter`, which makes them exact complements.
"""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from salesgraph.storage.model import sort_keys
from salesgraph.storage.model.types import Reference
from salesgraph.storage.query.expressions import FieldExpression, StoredField


class Operator(Enum):
    """Comparison operators. For an attribute, each value in the operand is a sort key."""

    # Operand: a set of values.
    IN = auto()
    # Operand: a set of case-folded strings.
    IN_IGNORE_CASE = auto()
    # Operand: a set of strings folded by `sort_keys.fold_text`.
    IN_FOLDED = auto()
    # Operand: a set of values, at least one of which the list must contain.
    HAS = auto()
    # Operand: (operator name, value) pairs, such as ("gte", 5).
    RANGE = auto()
    # Operand of both: a string normalized to ignore case and accents.
    CONTAINS = auto()
    STARTS_WITH = auto()
    # No operand.
    PRESENT = auto()


class AndFilter(Struct, frozen=True):
    """Matches if all `subfilters` match."""

    subfilters: tuple[Filter, ...]


class NotFilter(Struct, frozen=True):
    """Matches if `subfilter` does not match."""

    subfilter: Filter


class Comparison(Struct, frozen=True):
    """A leaf node, which applies `operator` to the value of `expression` and `operand`."""

    expression: FieldExpression
    operator: Operator
    operand: Any = None


class ReferenceFilter(Struct, frozen=True):
    """Matches if the target of the record's `reference` exists and matches `subfilter`."""

    reference: Reference
    subfilter: Filter


class ExistsFilter(Struct, frozen=True):
    """Matches if any record that refers to this one through `reference` matches `subfilter`."""

    reference: Reference
    subfilter: Filter


class TeamFilter(Struct, frozen=True):
    """Matches a rep if that rep or any direct or indirect report matches `subfilter`."""

    subfilter: Filter


class RootFilter(Struct, frozen=True):
    """Matches if the top of the record's `hierarchy`, which may be itself, matches `subfilter`."""

    hierarchy: Reference
    subfilter: Filter


type Filter = (
    AndFilter | NotFilter | Comparison | ReferenceFilter | ExistsFilter | TeamFilter | RootFilter
)
MATCH_ALL = AndFilter(())


def build_and_filter(subfilters: Iterable[Filter]) -> Filter:
    """Return the conjunction of `subfilters`, flattening nested conjunctions."""
    flattened: list[Filter] = []
    for subfilter in subfilters:
        if isinstance(subfilter, AndFilter):
            flattened += subfilter.subfilters
        else:
            flattened.append(subfilter)
    if not flattened:
        return MATCH_ALL
    if len(flattened) == 1:
        return flattened[0]
    return AndFilter(tuple(flattened))


def negate_filter(subfilter: Filter) -> Filter:
    if isinstance(subfilter, NotFilter):
        return subfilter.subfilter
    return NotFilter(subfilter)


def build_or_filter(subfilters: Iterable[Filter]) -> Filter:
    """Return the disjunction of `subfilters`, expressed by De Morgan's law."""
    return negate_filter(build_and_filter(negate_filter(subfilter) for subfilter in subfilters))


def walk_filter(node: Filter, *, follow_references: bool = True) -> Iterator[Filter]:
    """Yield `node` and its descendants, those on other types only if `follow_references` is set."""
    yield node
    match node:
        case AndFilter(subfilters):
            for subfilter in subfilters:
                yield from walk_filter(subfilter, follow_references=follow_references)
        case NotFilter(subfilter) | TeamFilter(subfilter) | RootFilter(_, subfilter):
            yield from walk_filter(subfilter, follow_references=follow_references)
        case ReferenceFilter(_, subfilter) | ExistsFilter(_, subfilter) if follow_references:
            yield from walk_filter(subfilter)


def get_constant_result(node: Filter) -> bool | None:
    """Return True if `node` always matches, False if it never does, and otherwise None."""
    match node:
        case AndFilter(subfilters):
            results = {get_constant_result(subfilter) for subfilter in subfilters}
            if False in results:
                return False
            if None not in results:
                return True
        case NotFilter(subfilter):
            result = get_constant_result(subfilter)
            if result is not None:
                return not result
        case TeamFilter(subfilter) | RootFilter(_, subfilter):
            return get_constant_result(subfilter)
        case ReferenceFilter(reference, subfilter) if not reference.field.nullable:
            return get_constant_result(subfilter)
        case ReferenceFilter(_, subfilter) | ExistsFilter(_, subfilter) if (
            get_constant_result(subfilter) is False
        ):
            return False
        case Comparison(_, Operator.IN | Operator.HAS, values) if not values:
            return False
        case Comparison(StoredField(path)) if not any(field.nullable for field in path):
            # Every string contains and starts with the empty string.
            if node.operator is Operator.PRESENT or node.operand == "":
                return True
    return None


def build_folded_text_filter(expression: FieldExpression, texts: Iterable[str]) -> Comparison:
    """Return a filter for the values that equal one of `texts` after `sort_keys.fold_text`."""
    return Comparison(expression, Operator.IN_FOLDED, frozenset(map(sort_keys.fold_text, texts)))


def build_case_insensitive_filter(expression: FieldExpression, texts: Iterable[str]) -> Comparison:
    folded_texts = frozenset(sort_keys.fold_case(text) for text in texts)
    return Comparison(expression, Operator.IN_IGNORE_CASE, folded_texts)
