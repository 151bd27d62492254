"""Upserts: writes from an external system that identifies records by `externalId`."""

from collections.abc import Sequence
from functools import cache
from typing import Literal

from salesgraph.errors import BadInputError, NotFoundError, quote_value
from salesgraph.storage.model import keys, salesforce_ids, validation
from salesgraph.storage.model.records import ORG, PARTITION, SHARE
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import Field, RecordType, Reference
from salesgraph.storage.records import operations
from salesgraph.storage.records.aliases import find_target_id
from salesgraph.storage.records.operations import RecordInput
from salesgraph.storage.transactions import prefetch
from salesgraph.storage.transactions.write_transaction import WriteTransaction

type Outcome = Literal["created", "updated", "unchanged", "deleted"]
OUTCOMES: tuple[Outcome, ...] = ("created", "updated", "unchanged", "deleted")


@cache
def get_reference_aliases(record_type: RecordType) -> dict[str, tuple[Reference, Field]]:
    """Return the inputs, such as `ownerEmail`, that identify a target by one of its unique fields.

    Each name maps to the reference and the unique field of its target.
    """
    aliases = {}
    for reference in record_type.references.values():
        for field in reference.target.unique_fields:
            alias = reference.name + field.name[0].upper() + field.name[1:]
            if field.type is str and alias not in record_type.fields:
                aliases[alias] = (reference, field)
    return aliases


async def prefetch_upserts(
    transaction: WriteTransaction, record_type: RecordType, inputs: list[RecordInput]
) -> None:
    """Load everything that upserting `inputs` will read, in a few round trips."""
    transaction.check_record_count(len(inputs))
    external_ids = [data["externalId"] for data in inputs]
    matched_ids = await match_unique_values(
        transaction, record_type, record_type.fields["externalId"], external_ids
    )
    for field in _get_secondary_key_fields(record_type):
        indexes = [
            index
            for index, data in enumerate(inputs)
            if not matched_ids[index] and data.get(field.name)
        ]
        values = [inputs[index][field.name] for index in indexes]
        candidate_ids = await match_unique_values(transaction, record_type, field, values)
        for index, candidate_id in zip(indexes, candidate_ids):
            matched_ids[index] = candidate_id
    await prefetch_matched(transaction, record_type, inputs, matched_ids)
    target_ids = await _find_alias_target_ids(transaction, record_type, inputs)
    if not transaction.access.is_admin:
        # The permission to write a child, such as a contact, depends on its current parent.
        existing_ids = [record_id for record_id in matched_ids if record_id]
        target_ids += _get_owner_ids(transaction, record_type, existing_ids)
    await transaction.load(target_ids)
    await prefetch.prefetch_alias_targets(transaction, [*matched_ids, *target_ids])


async def prefetch_matched(
    transaction: WriteTransaction,
    record_type: RecordType,
    inputs: list[RecordInput],
    matched_ids: list[str | None],
) -> None:
    """Prefetch for `inputs` that are already matched to `matched_ids` and contain no aliases."""
    transaction.check_record_count(len(inputs))
    await transaction.load(
        [record_id for record_id in matched_ids if record_id], include_nested=True
    )
    await transaction.load([ORG])
    await prefetch.prefetch_references(transaction, [(record_type, data) for data in inputs])
    ids_to_delete = [
        record_id
        for record_id, data in zip(matched_ids, inputs)
        if record_id and data.get("deleted")
    ]
    if ids_to_delete:
        await _load_dependents(transaction, record_type, ids_to_delete)


async def upsert_record(
    transaction: WriteTransaction, record_type: RecordType, data: RecordInput
) -> Outcome:
    """Create, update or delete the record that has the `externalId` in `data`."""
    field = record_type.fields["externalId"]
    record_id = await _find_visible_id(transaction, record_type, field, data["externalId"])
    stored_id = (transaction.records[record_id] or {}).get("externalId") if record_id else None
    if record_id and stored_id not in _get_external_id_forms(data["externalId"]):
        # The `externalId` is an alias. The target keeps its own, and a delete does not follow it.
        if data.get("deleted"):
            return "unchanged"
        data = {name: value for name, value in data.items() if name != "externalId"}
    if record_id is None and not data.get("deleted"):
        record_id = await _match_secondary_keys(transaction, record_type, data)
    return await apply_upsert(transaction, record_type, data, record_id)


@cache
def _get_secondary_key_fields(record_type: RecordType) -> list[Field]:
    """Return the unique text fields other than `externalId`, such as a rep's `email`."""
    return [
        field
        for field in record_type.unique_fields
        if field.type is str and field.name != "externalId"
    ]


async def _match_secondary_keys(
    transaction: WriteTransaction, record_type: RecordType, data: RecordInput
) -> str | None:
    """Return the id of a record that has a unique value in `data` and no `externalId`, or None."""
    for field in _get_secondary_key_fields(record_type):
        if value := data.get(field.name):
            record_id = await _find_visible_id(transaction, record_type, field, value)
            if record_id and "externalId" not in (transaction.records[record_id] or {}):
                return record_id
    return None


async def apply_upsert(
    transaction: WriteTransaction, record_type: RecordType, data: RecordInput, record_id: str | None
) -> Outcome:
    """Update or delete the record `record_id` with `data`, or create a record if it is None."""
    data = dict(data)
    if data.pop("deleted", None):
        if record_id is None:
            return "unchanged"
        await operations.delete_record(transaction, record_type, record_id, cascade=True)
        return "deleted"
    await _replace_aliases(transaction, record_type, data)
    if record_id is None:
        if data.get("attributes"):
            # Drop null attributes. A create would store them, and repeating the upsert would then
            # clear them.
            attributes_input = {"attributes": data["attributes"]}
            patch = validation.parse_input(
                record_type.input_fields, attributes_input, transaction.limits
            )
            data |= validation.apply_merge_patch({}, patch)
        await operations.create_record(transaction, record_type, data)
        return "created"
    stored = await transaction.get(record_id, include_nested=True) or {}
    external_id = data.get("externalId")
    if external_id and stored.get("externalId") in _get_external_id_forms(external_id):
        # Keep the stored form of the external id, because clients may have saved it.
        del data["externalId"]
    if await operations.update_record(transaction, record_type, record_id, data):
        return "updated"
    return "unchanged"


async def _replace_aliases(
    transaction: WriteTransaction, record_type: RecordType, data: RecordInput
) -> None:
    """Replace each alias in `data` with its reference field, as `ownerEmail` with `ownerId`."""
    for alias, (reference, field) in get_reference_aliases(record_type).items():
        if alias not in data:
            continue
        if reference.field.name in data:
            raise BadInputError(
                f"Specify {alias} or {reference.field.name}, not both.", field=alias
            )
        value = data.pop(alias)
        target_id = None
        if value is not None:
            target_id = await _find_visible_id(transaction, reference.target, field, value)
            if target_id is None:
                message = f"No {reference.target.key} has the {field.name} {quote_value(value)}."
                raise NotFoundError(message, field=alias)
        data[reference.field.name] = target_id


async def _find_alias_target_ids(
    transaction: WriteTransaction, record_type: RecordType, inputs: list[RecordInput]
) -> list[str]:
    target_ids = []
    for alias, (reference, field) in get_reference_aliases(record_type).items():
        values = list({data[alias] for data in inputs if data.get(alias)})
        matched_ids = await match_unique_values(transaction, reference.target, field, values)
        target_ids += [target_id for target_id in matched_ids if target_id]
    return target_ids


def _get_owner_ids(
    transaction: WriteTransaction, record_type: RecordType, record_ids: list[str]
) -> list[str]:
    """Return the parent or owner ids of `record_ids`, which must be loaded."""
    if record_type.owner is None:
        return []
    name = record_type.owner.field.name
    records = [transaction.records[record_id] for record_id in record_ids]
    return [record[name] for record in records if record and name in record]


async def _load_dependents(
    transaction: WriteTransaction, record_type: RecordType, record_ids: list[str]
) -> None:
    """Load the referrers that could block deleting `record_ids`, and their descendants."""
    for reference in record_type.lists.values():
        dependent_ids = await transaction.load_referrer_ids(reference, record_ids)
        del dependent_ids[transaction.limits.max_write_records :]
        is_child = reference.kind is ReferenceKind.PARENT
        if is_child or reference.refers.weak:
            await transaction.load(dependent_ids, include_nested=True)
        if is_child and dependent_ids:
            await _load_dependents(transaction, reference.source, dependent_ids)


async def match_unique_values(
    transaction: WriteTransaction, record_type: RecordType, field: Field, values: Sequence[str]
) -> list[str | None]:
    """Return the id of the record that has each of `values` in the unique `field`, or None."""
    forms = [form for value in values for form in _get_value_forms(field, value)]
    await transaction.load_unique_entries(
        [keys.get_unique_key(record_type, field, form) for form in forms]
    )
    if field.unique and field.unique.any_case:
        # Different addresses can share a unique key, so the stored value must be compared.
        candidate_ids = [
            await transaction.get_unique_value_owner(record_type, field, form) for form in forms
        ]
        await transaction.load(record_id for record_id in candidate_ids if record_id)
    return [await _find_record_id(transaction, record_type, field, value) for value in values]


async def _find_visible_id(
    transaction: WriteTransaction, record_type: RecordType, field: Field, value: str
) -> str | None:
    """Return the id of the record with `value`, or None if the caller may not read it.

    Otherwise a later error about that record would disclose its id.
    """
    record_id = await _find_record_id(transaction, record_type, field, value)
    record = record_id and await transaction.get(record_id)
    if record_id and not record:
        record_id = await find_target_id(transaction, record_type, record_id)
        record = record_id and await transaction.get(record_id)
    if record and transaction.access.can_read(record[PARTITION], record.get(SHARE)):
        return record_id
    return None


async def _find_record_id(
    transaction: WriteTransaction, record_type: RecordType, field: Field, value: str
) -> str | None:
    """Return the id of the record that has any form of `value` in the unique `field`."""
    for form in _get_value_forms(field, value):
        record_id = await transaction.find_by_unique_value(record_type, field, form)
        if record_id:
            return record_id
    return None


def _get_value_forms(field: Field, value: str) -> tuple[str, ...]:
    if field.name == "externalId":
        return _get_external_id_forms(value)
    return (value,)


def _get_external_id_forms(external_id: str) -> tuple[str, ...]:
    """Return `external_id` and, for a Salesforce id, its other form (15 or 18 characters)."""
    alternate_id = salesforce_ids.get_alternate_form(external_id)
    if alternate_id:
        return (external_id, alternate_id)
    return (external_id,)
