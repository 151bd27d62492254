"""Compiles loops that read attributes from many objects.

The interpreter specializes an attribute access in a comprehension for the class that it receives,
which makes it several times faster than `map` with `attrgetter`. Attribute names come from class
definitions, never from a request.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from keyword import iskeyword
from typing import Any

type ColumnReader = Callable[[Iterable[Any]], list[Any]]
# (row type, objects, columns) -> one row per object.
type RowBuilder = Callable[[Any, Sequence[Any], Sequence[Sequence[Any]]], list[Any]]
type ObjectFilter = Callable[..., list[Any]]

_OPERATORS = {"in": "in", "lt": "<", "lte": "<=", "gt": ">", "gte": ">="}


@cache
def compile_column_reader(owner: object, attribute: str) -> ColumnReader:
    """Return a function that lists the `attribute` of each object.

    `owner` identifies the objects' type, so that each type has its own specialized code.
    """
    read_column: ColumnReader = _compile_function(
        "items", _format_access(attribute), "item in items"
    )
    return read_column


@cache
def compile_filter(owner: object, attribute: str, operator_names: tuple[str, ...]) -> ObjectFilter:
    """Return a function that selects the objects whose non-null `attribute` passes all comparisons.

    It takes the objects, and an operand for each of `operator_names`.
    """
    operands = [f"operand{index}" for index in range(len(operator_names))]
    conditions = [f"(value := {_format_access(attribute)}) is not None"]
    for name, operand in zip(operator_names, operands):
        conditions.append(f"value {_OPERATORS[name]} {operand}")
    select_items: ObjectFilter = _compile_function(
        ", ".join(["items", *operands]), "item", f"item in items if {' and '.join(conditions)}"
    )
    return select_items


def compile_row_builder(attributes: Sequence[str | None]) -> RowBuilder:
    """Return a function that builds a row from each object, with a value per item of `attributes`.

    Where an attribute is None, the value comes from the next of the function's columns.
    """
    values = []
    targets = ["item"]
    for attribute in attributes:
        if attribute is None:
            targets.append(f"value{len(targets)}")
            values.append(targets[-1])
        else:
            values.append(_format_access(attribute))
    loop = "item in items"
    if len(targets) > 1:
        loop = f"{', '.join(targets)} in zip(items, *columns)"
    build_rows: RowBuilder = _compile_function(
        "row_type, items, columns", f"row_type({', '.join(values)})", loop
    )
    return build_rows


def _format_access(attribute: str) -> str:
    if attribute.isidentifier() and not iskeyword(attribute):
        return f"item.{attribute}"
    return f"getattr(item, {attribute!r})"


def _compile_function(parameters: str, element: str, loop: str) -> Any:
    return eval(f"lambda {parameters}: [{element} for {loop}]", {})
