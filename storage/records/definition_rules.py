"""Validation of field definitions, and their enforcement on the attributes that a write changes."""

from collections.abc import Iterable

from salesgraph.errors import AlreadyExistsError, BadInputError, quote_value
from salesgraph.storage.model import field_values
from salesgraph.storage.model.documents import are_values_equal
from salesgraph.storage.model.records import Document, FieldDefinition, FieldType, Stage
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions.catalog import DEFINITIONS_PREFIX
from salesgraph.storage.transactions.field_definitions import load_field_definitions
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# Each write of a record evaluates all definitions of its type.
MAX_DEFINITIONS_PER_TYPE = 500

_IMMUTABLE_FIELDS = ("recordType", "key", "type")
# An application can extend the type with other fields.
_BUILT_IN_FIELD_NAMES = frozenset(FieldDefinition.__struct_encode_fields__)
_CHOICE_TYPES = (FieldType.CHOICE, FieldType.MULTI_CHOICE)


class TransactionDefinitions:
    """The definitions that one write transaction has read and written."""

    __slots__ = ("changed_ids", "stored_by_type")

    def __init__(self) -> None:
        self.stored_by_type: dict[RecordType, list[FieldDefinition]] = {}
        self.changed_ids: dict[str, None] = {}


async def _load_current_definitions(
    transaction: WriteTransaction, record_type: RecordType
) -> list[FieldDefinition]:
    """Return the definitions for `record_type`, including the changes of `transaction`."""
    state = transaction.get_state(TransactionDefinitions)
    definitions = state.stored_by_type.get(record_type)
    if definitions is None:
        definitions = await load_field_definitions(transaction.snapshot, record_type)
        state.stored_by_type[record_type] = definitions
    if not state.changed_ids:
        return definitions
    definitions = [stored for stored in definitions if stored.id not in state.changed_ids]
    fields = transaction.model.field_definition.fields
    for definition_id in state.changed_ids:
        document = transaction.records[definition_id]
        if document and document["recordType"] == record_type.enum_name:
            values = {
                fields[name].attribute: value
                for name, value in document.items()
                if name in _BUILT_IN_FIELD_NAMES
            }
            definitions.append(FieldDefinition(**values))
    return definitions


async def enforce_definitions(
    transaction: WriteTransaction, record_type: RecordType, old_record: Document, record: Document
) -> None:
    """Raise `BadInputError` if the change from `old_record` to `record` violates a definition.

    `old_record` is empty for a create. Unchanged values are not validated.
    """
    catalog = transaction.stored_catalog or await transaction.load_stored_catalog()
    if record_type not in (transaction.catalog or catalog).types_with_definitions:
        return
    for definition in await _load_current_definitions(transaction, record_type):
        if message := _find_violation(definition, old_record, record):
            allowed_values = field_values.describe_allowed_values(definition)
            raise BadInputError(
                f"{message} Expected {allowed_values}.", field=f"attributes.{definition.key}"
            )


def _find_violation(
    definition: FieldDefinition, old_record: Document, record: Document
) -> str | None:
    old_value = old_record.get("attributes", {}).get(definition.key)
    value = record.get("attributes", {}).get(definition.key)
    if field_values.is_empty_value(value):
        is_newly_empty = not (old_record and field_values.is_empty_value(old_value))
        state = "has no value" if value is None else f"is {quote_value(value)}"
        if definition.is_required and is_newly_empty:
            return f"{quote_value(definition.name)} is required, but {state}."
        if first_stage := definition.required_from_stage:
            stage = record["stage"]
            if field_values.is_required_in_stage(definition, stage) and (
                is_newly_empty or stage != old_record["stage"]
            ):
                return (
                    f"{quote_value(definition.name)} is required from stage {first_stage}, "
                    f"but {state} in stage {stage}."
                )
    if value is None or are_values_equal(old_value, value):
        return None
    return field_values.find_value_error(definition, old_value, value)


async def check_definition(
    transaction: WriteTransaction, old_definition: Document | None, definition: Document | None
) -> None:
    """Validate a change of a definition, and apply it to the later writes of `transaction`.

    The other definitions enter the read set, so concurrent creates of one key cannot both pass.
    """
    definition_id = (definition or old_definition or {})["id"]
    transaction.get_state(TransactionDefinitions).changed_ids[definition_id] = None
    if definition is None:
        return
    for name in _IMMUTABLE_FIELDS:
        if old_definition and old_definition[name] != definition[name]:
            raise BadInputError(
                f"`{name}` cannot change from {old_definition[name]} to {definition[name]}. "
                "Delete the definition and create another. The records keep their values.",
                field=name,
            )
    check_definition_fields(definition)
    if old_definition:
        return
    record_type = transaction.model.types_by_enum_name[definition["recordType"]]
    definitions = await _load_current_definitions(transaction, record_type)
    check_key_is_available(
        definition, (other.key for other in definitions if other.id != definition_id)
    )
    catalog = transaction.stored_catalog or await transaction.load_stored_catalog()
    flag = DEFINITIONS_PREFIX + record_type.key
    if flag not in (transaction.catalog or catalog).stored:
        transaction.apply_catalog_changes(catalog, {flag: "1"})


def check_key_is_available(definition: Document, other_keys: Iterable[str]) -> None:
    """Raise an `ApiError` unless `definition` can join the definitions that have `other_keys`."""
    used_keys = set(other_keys)
    type_name = definition["recordType"]
    if definition["key"] in used_keys:
        message = f"{type_name} already has a definition for {quote_value(definition['key'])}."
        raise AlreadyExistsError(message, field="key")
    if len(used_keys) >= MAX_DEFINITIONS_PER_TYPE:
        message = f"{type_name} has {MAX_DEFINITIONS_PER_TYPE} definitions, which is the limit."
        raise BadInputError(message, field="recordType")


def check_definition_fields(definition: Document) -> None:
    """Raise `BadInputError` if the fields of `definition` are inconsistent."""
    field_type = definition["type"]
    if field_type in _CHOICE_TYPES and not definition["options"]:
        raise BadInputError(f"A {field_type} field needs at least one option.", field="options")
    if field_type not in _CHOICE_TYPES and definition["options"]:
        message = f"A {field_type} field has no options. Only CHOICE and MULTI_CHOICE fields do."
        raise BadInputError(message, field="options")
    first_stage = definition.get("requiredFromStage")
    if first_stage and definition["recordType"] != "INITIATIVE":
        message = f"Only INITIATIVE records have a stage, not {definition['recordType']} records."
        raise BadInputError(message, field="requiredFromStage")
    if first_stage == Stage.LOST:
        message = "LOST is exempt from this requirement. Specify an open stage or WON."
        raise BadInputError(message, field="requiredFromStage")
