"""Validation of one attribute value against its `FieldDefinition`."""

from datetime import date
from typing import Any

from salesgraph.errors import BadInputError, quote_value
from salesgraph.storage.model.records import FieldDefinition, FieldType, Stage
from salesgraph.storage.model.scalars import SCALARS

# The maximum number of options in one error message.
MAX_LISTED_OPTIONS = 20

_STAGE_INDEXES = {stage: index for index, stage in enumerate(Stage)}
_SCALAR_TYPES = {
    FieldType.TEXT: str,
    FieldType.NUMBER: float,
    FieldType.BOOLEAN: bool,
    FieldType.DATE: date,
}


def is_empty_value(value: object) -> bool:
    """Return whether `value` fails a requirement: it is null, blank text or an empty list."""
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def is_required_in_stage(definition: FieldDefinition, stage: Stage | None) -> bool:
    """Return whether the `required_from_stage` of `definition` applies in `stage`."""
    first_stage = definition.required_from_stage
    if first_stage is None or stage is None or stage == Stage.LOST:
        return False
    return _STAGE_INDEXES[stage] >= _STAGE_INDEXES[first_stage]


def is_valid_value(definition: FieldDefinition, value: Any) -> bool:
    """Return whether the non-null JSON `value` fits `definition`. A retired option does."""
    if definition.type is FieldType.CHOICE:
        return isinstance(value, str) and value in definition.options.by_value
    if definition.type is FieldType.MULTI_CHOICE:
        options = definition.options.by_value
        return (
            isinstance(value, list)
            and all(isinstance(item, str) and item in options for item in value)
            and len(set(value)) == len(value)
        )
    try:
        SCALARS[_SCALAR_TYPES[definition.type]].parse(value)
    except BadInputError:
        return False
    return True


def describe_allowed_values(definition: FieldDefinition) -> str:
    """Return the phrase that follows "Expected" in an error message about `definition`."""
    if definition.type in _SCALAR_TYPES:
        return SCALARS[_SCALAR_TYPES[definition.type]].expected
    values = [option.value for option in definition.options if not option.is_retired]
    if not values:
        return "an active option, of which there is none"
    listed_values = ", ".join(map(quote_value, values[:MAX_LISTED_OPTIONS]))
    if len(values) > MAX_LISTED_OPTIONS:
        listed_values += f" and {len(values) - MAX_LISTED_OPTIONS:,} more"
    if definition.type is FieldType.CHOICE:
        return f"one of {listed_values}"
    return f"a list of distinct values from {listed_values}"


def find_value_error(definition: FieldDefinition, old_value: Any, value: Any) -> str | None:
    """Return why the non-null `value` cannot replace `old_value`, or None if it can."""
    if not is_valid_value(definition, value):
        return f"{quote_value(value)} is not valid for {quote_value(definition.name)}."
    if definition.options:
        old_items = old_value if isinstance(old_value, list) else [old_value]
        for item in value if isinstance(value, list) else [value]:
            if definition.options.by_value[item].is_retired and item not in old_items:
                return f"{quote_value(item)} is a retired option of {quote_value(definition.name)}."
    return None
