"""Generates the create, update and upsert input types of each record type."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from strawberry import ID
from strawberry.types import get_object_definition

from salesgraph.schema.generated.outputs import OutputTypes
from salesgraph.schema.types.builder import (
    create_input_type,
    get_graphql_name,
    get_output_name,
    get_scalar_type,
    to_list_type,
    to_words,
)
from salesgraph.schema.types.fields import Argument, get_annotation
from salesgraph.schema.types.records import DatedExchangeRate, ExchangeRate, FieldOption
from salesgraph.storage.model.rate_history import RateHistory
from salesgraph.storage.model.traits import ExchangeRates, FieldOptions, Tags
from salesgraph.storage.model.types import Field, HashType, RecordType, Reference
from salesgraph.storage.records import upserts

_PATCH_DESCRIPTION = (
    "Omitted fields are unchanged and null clears a field, including in nested objects and "
    "`attributes`."
)


def _derive_input_type(output_type: type, **defaults: str) -> Any:
    """Return an input type with the fields and the descriptions of `output_type`.

    `defaults` makes the named fields optional, and describes the default of each.
    """
    definition = get_object_definition(output_type, strict=True)
    fields = []
    for field in definition.fields:
        name, type_ = get_graphql_name(field), get_annotation(field)
        description = str(field.description)
        if name in defaults:
            type_ = type_ | None
            description += f" Defaults to {defaults[name]}."
        fields.append(Argument(name, type_, description))
    return create_input_type(f"{definition.name}Input", str(definition.description), fields)


# The input type of the items of each stored list type.
_ITEM_INPUTS = {
    ExchangeRates: _derive_input_type(ExchangeRate),
    FieldOptions: _derive_input_type(FieldOption, label="`value`", isRetired="false"),
    RateHistory: _derive_input_type(DatedExchangeRate),
}


class InputTypes:
    """The mutation input types of one graph."""

    def __init__(self, outputs: OutputTypes) -> None:
        self._outputs = outputs
        # These types are used by several inputs, and are cached because type names must be unique.
        self._nested_inputs: dict[tuple[HashType, bool], Any] = {}
        self._child_inputs: dict[Reference, Any] = {}

    def build_create_input(self, record_type: RecordType) -> Any:
        description = (
            f"The fields of a new {to_words(record_type.key)}, including any child records."
        )
        fields = self._build_create_fields(record_type)
        return create_input_type(f"{record_type.name}Create", description, fields)

    def build_update_input(self, record_type: RecordType) -> Any:
        description = (
            f"The changes to apply to the {to_words(record_type.key)}. {_PATCH_DESCRIPTION}"
        )
        fields = self._build_fields(record_type, creating=False)
        return create_input_type(f"{record_type.name}Update", description, fields)

    def build_upsert_input(self, record_type: RecordType) -> Any:
        noun = to_words(record_type.key)
        description = (
            f"The {noun} to create, update or delete, matched by `externalId`. {_PATCH_DESCRIPTION}"
        )
        fields = self._build_upsert_fields(record_type)
        return create_input_type(f"{record_type.name}Upsert", description, fields)

    def _build_create_fields(self, record_type: RecordType) -> Iterator[Argument]:
        yield Argument(
            "id",
            ID | None,
            f"A client-generated ID: `{record_type.key}:` followed by 1 to 64 characters from "
            "`A-Za-z0-9_-`. If omitted, the server generates one.",
        )
        yield from self._build_fields(record_type, creating=True)
        for name, reference in record_type.children.items():
            description = self._outputs.get_description(record_type, name)
            yield Argument(name, to_list_type(self._get_child_input(reference)) | None, description)

    def _build_upsert_fields(self, record_type: RecordType) -> Iterator[Argument]:
        for field in self._build_fields(record_type, creating=False):
            if field.name == "externalId":
                description = "The ID in the external system, used to find an existing record."
                yield replace(field, type=str, description=description)
            else:
                yield field
        for name, (reference, unique_field) in upserts.get_reference_aliases(record_type).items():
            description = f"Sets `{reference.name}` by its `{unique_field.name}` instead of its ID."
            yield Argument(name, str | None, description)
        yield Argument(
            "deleted", bool | None, "If true, deletes the record and its descendants, if it exists."
        )

    def _get_child_input(self, parent_reference: Reference) -> Any:
        """Return the input type of a child created with its parent, which omits the parent ID."""
        if parent_reference not in self._child_inputs:
            child_type = parent_reference.source
            fields = self._build_create_fields(child_type)
            self._child_inputs[parent_reference] = create_input_type(
                f"{child_type.name}NestedCreate",
                f"The fields of a new {to_words(child_type.key)}, created together with its "
                f"{to_words(parent_reference.target.key)}.",
                [field for field in fields if field.name != parent_reference.field.name],
            )
        return self._child_inputs[parent_reference]

    def _get_nested_input(self, hash_type: HashType, creating: bool) -> Any:
        """Return the create or update input type of a nested object, such as Money."""
        if (hash_type, creating) not in self._nested_inputs:
            if creating:
                name = f"{hash_type.name}Input"
                description = f"The fields of a new `{hash_type.name}` value."
            else:
                name = f"{hash_type.name}Update"
                description = (
                    f"The changes to apply to the `{hash_type.name}` value. {_PATCH_DESCRIPTION}"
                )
            fields = self._build_fields(hash_type, creating)
            self._nested_inputs[hash_type, creating] = create_input_type(name, description, fields)
        return self._nested_inputs[hash_type, creating]

    def _build_fields(self, hash_type: HashType, creating: bool) -> Iterator[Argument]:
        for field in hash_type.input_fields.values():
            if field.hash_type:
                type_ = self._get_nested_input(field.hash_type, creating)
            elif field.type in _ITEM_INPUTS:
                type_ = to_list_type(_ITEM_INPUTS[field.type])
            else:
                type_ = get_scalar_type(field)
            description = self._outputs.get_description(hash_type, get_output_name(field))
            default = _describe_default(hash_type, field)
            if creating and default:
                description += f" Defaults to {default}."
            if not creating or field.nullable or default or field.org_default:
                type_ = type_ | None
            yield Argument(field.name, type_, description)


def _describe_default(hash_type: HashType, field: Field) -> str | None:
    """Return the phrase that follows "Defaults to", or None if `field` has no default."""
    if field.refers and field.refers.kind.is_rep_owner:
        can_write_own = isinstance(hash_type, RecordType) and hash_type.owner_can_write
        return "the caller" if can_write_own else None
    if field.defaults_to_now:
        return "the current time"
    if field.default is None:
        return None
    if field.type in (Tags, FieldOptions) and not field.default:
        return "an empty list"
    return f"`{field.scalar.to_text(field.default)}`"
