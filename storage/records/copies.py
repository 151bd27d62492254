"""Copies an initiative and its descendants, by converting them to one nested create input."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from typing import Any

from salesgraph.errors import BadInputError
from salesgraph.storage.access import permissions
from salesgraph.storage.model import validation
from salesgraph.storage.model.documents import value_to_json
from salesgraph.storage.model.field_values import is_valid_value
from salesgraph.storage.model.records import (
    STEP_ID,
    Activity,
    Document,
    FieldDefinition,
    FieldType,
    Stage,
    Status,
)
from salesgraph.storage.model.scalars import MICROSECOND
from salesgraph.storage.model.traits import Instant
from salesgraph.storage.model.types import Field, HashType, RecordType
from salesgraph.storage.records import operations, subtree_sizes
from salesgraph.storage.records.operations import RecordInput
from salesgraph.storage.transactions import prefetch, trees
from salesgraph.storage.transactions.field_definitions import load_field_definitions
from salesgraph.storage.transactions.write_transaction import WriteTransaction

_CLEARED_INITIATIVE_FIELDS = ("closeDate", "probability", STEP_ID)


async def copy_initiative(
    transaction: WriteTransaction, source_id: str, patch: RecordInput, shift_days: int
) -> str:
    """Create a copy of `source_id` with `patch` applied to its root, and return the copy's id."""
    record_type = transaction.model.initiative
    source = await permissions.load_readable_record(
        transaction, record_type, source_id, include_nested=True
    )
    descendants = await _load_copied_descendants(transaction, source)
    # A nested object in `patch` is merged with the source's. Any other value replaces it.
    replaced_names = [name for name, value in patch.items() if not isinstance(value, dict)]
    omitted_names = {*_CLEARED_INITIATIVE_FIELDS, *replaced_names}
    inputs_by_id = {source_id: _build_input(record_type, source, shift_days, omitted_names)}
    for index, record in enumerate(descendants):
        child_type = transaction.model.get_type(record["id"])
        assert child_type.parent is not None
        data = inputs_by_id[record["id"]] = _build_input(child_type, record, shift_days)
        parent_input = inputs_by_id[record[child_type.parent.field.name]]
        parent_input.setdefault(child_type.parent.list_name, []).append(data)
        await transaction.yield_periodically(index)
    if shift_days:
        await _shift_date_attributes(transaction, inputs_by_id, shift_days)
    root_input = validation.apply_merge_patch(inputs_by_id[source_id], patch)
    await prefetch.prefetch_references(transaction, [(record_type, root_input)])
    return await operations.create_record(transaction, record_type, root_input)


async def _load_copied_descendants(
    transaction: WriteTransaction, source: Document
) -> list[Document]:
    """Return the descendants of `source` other than activities, parents first."""
    model = transaction.model
    descendant_ids = await trees.load_descendant_ids(
        transaction,
        model.initiative,
        source["id"],
        excluded_type=model.types_by_name[Activity.__name__],
    )
    await transaction.load(descendant_ids, include_nested=True)
    records = [record for key in descendant_ids if (record := transaction.records[key])]
    subtree_size = sum(map(subtree_sizes.compute_record_size, [source, *records]))
    if subtree_size > transaction.limits.max_write_records:
        raise trees.build_subtree_limit_error(transaction, model.initiative, source["id"])
    return records


def _build_input(
    record_type: RecordType, record: Document, shift_days: int, omitted_names: Container[str] = ()
) -> RecordInput:
    """Return the create input for a copy of `record`, without its owner, parent and children."""
    data: RecordInput = {}
    for name, field in record_type.input_fields.items():
        if name in omitted_names or (record_type.owner and field is record_type.owner.field):
            continue
        if field.unique or (field.refers and field.refers.adds_collaborator):
            if not field.nullable:
                raise _build_required_field_error(record_type, field, record["id"])
        elif field.type in (Stage, Status):
            if not field.nullable:
                data[name] = field.default or next(iter(field.type))
        elif name in record:
            data[name] = _convert_value(field, record[name], shift_days, record["id"])
    return data


def _build_required_field_error(
    record_type: RecordType, field: Field, record_id: str
) -> BadInputError:
    reason = "unique" if field.unique else "a collaborator reference"
    hint = "Create the records with `createInitiative` instead."
    if record_type is record_type.model.initiative:
        hint = "Set it in `input`."
    return BadInputError(
        f"{record_id} cannot be copied, because {record_type.name}.{field.name} is required and "
        f"{reason}. {hint}",
        field=field.name,
    )


def _convert_value(field: Field, value: Any, shift_days: int, record_id: str) -> Any:
    """Convert the stored `value` to an input value, with its dates shifted by `shift_days`."""
    if field.hash_type:
        return _convert_object(field.hash_type, value, shift_days, record_id)
    if field.type not in (date, Instant):
        return value_to_json(field, value)
    with _check_date_range(field.name, value_to_json(field, value), shift_days, record_id):
        shift = timedelta(shift_days)
        return value_to_json(field, value + (shift if field.type is date else shift // MICROSECOND))


def _convert_object(
    hash_type: HashType, document: Document, shift_days: int, record_id: str
) -> RecordInput:
    return {
        name: _convert_value(field, document[name], shift_days, record_id)
        for name, field in hash_type.input_fields.items()
        if name in document
    }


async def _shift_date_attributes(
    transaction: WriteTransaction, inputs_by_id: dict[str, RecordInput], shift_days: int
) -> None:
    """Shift each attribute that has a DATE field definition and a valid value."""
    definitions_by_type: dict[RecordType, list[FieldDefinition]] = {}
    for record_id, data in inputs_by_id.items():
        if "attributes" not in data:
            continue
        record_type = transaction.model.get_type(record_id)
        if record_type not in definitions_by_type:
            definitions = await load_field_definitions(transaction.snapshot, record_type)
            definitions_by_type[record_type] = definitions
        attributes = data["attributes"] = dict(data["attributes"])
        for definition in definitions_by_type[record_type]:
            value = attributes.get(definition.key)
            if definition.type is FieldType.DATE and value and is_valid_value(definition, value):
                with _check_date_range(
                    f"attributes.{definition.key}", value, shift_days, record_id
                ):
                    shifted_date = date.fromisoformat(value) + timedelta(shift_days)
                attributes[definition.key] = shifted_date.isoformat()


@contextmanager
def _check_date_range(path: str, value: str, shift_days: int, record_id: str) -> Iterator[None]:
    """Convert the `OverflowError` from shifting `value` to a `BadInputError`."""
    try:
        yield
    except OverflowError:
        raise BadInputError(
            f"Shifting {path} of {record_id}, {value}, by {shift_days:,} days gives a date "
            "outside the years 1 to 9999.",
            field="shiftDays",
        ) from None
