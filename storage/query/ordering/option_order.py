"""The order of an attribute whose field definition has options, for sorts and for groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

from salesgraph.storage.model.records import FieldType
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.expressions import Attribute, FieldExpression
from salesgraph.storage.query.ordering.sort_order import Sort
from salesgraph.storage.transactions.field_definitions import load_field_definitions
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# Other values' order keys start with "b", "n" or "s". Options precede them in both directions.
_ASCENDING_PREFIX = "a"
_DESCENDING_PREFIX = "t"


@dataclass(frozen=True)
class ChoiceAttribute(Attribute):
    """A CHOICE or MULTI_CHOICE attribute. It has the same column as the plain `Attribute`."""

    option_values: tuple[str, ...]
    is_multi_choice: bool
    # The direction in which the order keys will be compared.
    descending: bool

    @cached_property
    def order_id(self) -> str:
        order_text = repr((self.option_values, self.is_multi_choice, self.descending))
        return sha256(order_text.encode()).hexdigest()

    @cached_property
    def _option_indexes(self) -> dict[str, int]:
        return {value: index for index, value in enumerate(self.option_values)}

    def get_order_key(self, value: Any) -> str | None:
        """Return the key of the earliest option in `value`, or else of its lowest other choice."""
        choices = value if self.is_multi_choice and type(value) is list else [value]
        option_indexes = [
            self._option_indexes[choice]
            for choice in choices
            if type(choice) is str and choice in self._option_indexes
        ]
        if option_indexes:
            prefix = _DESCENDING_PREFIX if self.descending else _ASCENDING_PREFIX
            return f"{prefix}{min(option_indexes):06}"
        return min(filter(None, map(super().get_order_key, choices)), default=None)


async def load_choice_attribute(
    snapshot: ReadTransaction,
    record_type: RecordType,
    expression: FieldExpression,
    descending: bool,
) -> ChoiceAttribute | None:
    """Return `expression` with its options, or None if it is not a defined choice attribute."""
    if not isinstance(expression, Attribute) or len(expression.path) > 1:
        return None
    for definition in await load_field_definitions(snapshot, record_type):
        if definition.key == expression.path[0] and definition.options:
            option_values = tuple(definition.options.by_value)
            is_multi_choice = definition.type is FieldType.MULTI_CHOICE
            return ChoiceAttribute(expression.path, option_values, is_multi_choice, descending)
    return None


async def apply_option_order(
    snapshot: ReadTransaction, record_type: RecordType, sorts: Sequence[Sort]
) -> list[Sort]:
    """Return `sorts` with the options of each choice attribute, and each expression only once."""
    sorts_by_expression: dict[FieldExpression, Sort] = {}
    for sort in sorts:
        if sort.expression not in sorts_by_expression:
            attribute = await load_choice_attribute(
                snapshot, record_type, sort.expression, sort.descending
            )
            sorts_by_expression[sort.expression] = Sort(
                attribute or sort.expression, sort.descending
            )
    return list(sorts_by_expression.values())
