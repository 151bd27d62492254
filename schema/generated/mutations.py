"""Generates the mutation fields of each record type, and `applyBatch`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from strawberry import ID
from strawberry.types.field import StrawberryField

from salesgraph.resolvers import bulk_updates, mutations
from salesgraph.resolvers.mutations import MutationAction
from salesgraph.schema.generated.filters import FilterTypes
from salesgraph.schema.generated.inputs import InputTypes
from salesgraph.schema.generated.outputs import OutputTypes
from salesgraph.schema.types.builder import (
    create_field,
    create_input_type,
    create_object_type,
    to_list_type,
    to_words,
)
from salesgraph.schema.types.copies import build_copy_field
from salesgraph.schema.types.fields import Argument
from salesgraph.schema.types.merges import build_merge_field
from salesgraph.schema.types.results import (
    BatchPayload,
    DeletePayload,
    UpdateManyPayload,
    UpsertPayload,
)
from salesgraph.schema.types.roots import IDEMPOTENCY_KEY_ARGUMENT
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions.alias_lookups import MERGEABLE_TYPE_KEYS

_ID_ARGUMENT = Argument("id", ID, "The ID of the record.")
_VERSION_ARGUMENT = Argument(
    "expected_version",
    int | None,
    "If set, the mutation fails with `VERSION_CONFLICT` unless the record has this `version`.",
)
_CASCADE_ARGUMENT = Argument(
    "cascade",
    bool,
    "Whether to also delete the record's descendants. "
    "If false, deleting a record that has children fails.",
    False,
)


@dataclass(frozen=True)
class _RecordMutation:
    """A create, update or delete, exposed as a Mutation field and as an `applyBatch` operation."""

    action: MutationAction
    description: str
    arguments: list[Argument]
    payload: Any

    @property
    def name(self) -> str:
        return self.action.verb + self.action.record_type.name

    def to_field(self) -> StrawberryField:
        resolver = mutations.build_mutation_resolver(self.action)
        arguments = [*self.arguments, IDEMPOTENCY_KEY_ARGUMENT]
        return create_field(self.name, self.payload | None, self.description, resolver, arguments)

    def to_batch_input_field(self) -> Argument:
        type_name = f"{self.action.verb.title()}{self.action.record_type.name}Operation"
        operation_type = create_input_type(
            type_name, f"The arguments of `{self.name}`.", self.arguments
        )
        return Argument(self.name, operation_type | None, self.description)


def build_mutation_fields(outputs: OutputTypes, filters: FilterTypes) -> Iterator[StrawberryField]:
    inputs = InputTypes(outputs)
    all_mutations = []
    for record_type in outputs.model.types.values():
        payload = _build_payload_type(record_type, outputs.get_output_type(record_type))
        update_argument = Argument(
            "input",
            inputs.build_update_input(record_type),
            "The fields to update. "
            "Changing a parent or owner moves the record with all its descendants.",
        )
        for mutation in _build_record_mutations(record_type, inputs, update_argument, payload):
            all_mutations.append(mutation)
            yield mutation.to_field()
        if record_type in outputs.model.listable_types:
            yield _build_upsert_field(record_type, inputs)
            yield _build_bulk_update_field(record_type, filters, update_argument)
        if record_type is outputs.model.initiative:
            yield build_copy_field(payload, update_argument.type)
        if record_type.key in MERGEABLE_TYPE_KEYS:
            output_type = outputs.get_output_type(record_type)
            yield build_merge_field(record_type, output_type, update_argument.type)
    yield _build_batch_field(all_mutations)


def _build_payload_type(record_type: RecordType, output_type: Any) -> Any:
    record_field = create_field(
        record_type.key,
        output_type | None,
        "The record after the mutation. Null if it is no longer visible to the caller.",
        mutations.resolve_written_record,
    )
    description = f"The result of creating or updating the {to_words(record_type.key)}."
    return create_object_type(f"{record_type.name}Payload", description, [record_field])


def _build_record_mutations(
    record_type: RecordType, inputs: InputTypes, update_argument: Argument, payload: Any
) -> list[_RecordMutation]:
    noun = to_words(record_type.key)
    create = MutationAction("create", record_type)
    update = MutationAction("update", record_type)
    delete = MutationAction("delete", record_type)
    if record_type is record_type.model.org:
        arguments = [update_argument, _VERSION_ARGUMENT]
        return [_RecordMutation(update, f"Updates the caller's {noun}.", arguments, payload)]
    create_argument = Argument(
        "input", inputs.build_create_input(record_type), f"The {noun} to create."
    )
    return [
        _RecordMutation(create, f"Creates a new {noun}.", [create_argument], payload),
        _RecordMutation(
            update,
            f"Updates an existing {noun}.",
            [_ID_ARGUMENT, update_argument, _VERSION_ARGUMENT],
            payload,
        ),
        _RecordMutation(
            delete,
            f"Deletes an existing {noun}. It can be restored for 30 days.",
            [_ID_ARGUMENT, _CASCADE_ARGUMENT, _VERSION_ARGUMENT],
            DeletePayload,
        ),
    ]


def _format_bulk_mutation_name(verb: str, plural: str) -> str:
    return verb + plural[0].upper() + plural[1:]


def _build_upsert_field(record_type: RecordType, inputs: InputTypes) -> StrawberryField:
    plural = record_type.plural
    inputs_argument = Argument(
        "inputs", to_list_type(inputs.build_upsert_input(record_type)), "The records to upsert."
    )
    return create_field(
        _format_bulk_mutation_name("upsert", plural),
        UpsertPayload | None,
        f"Creates, updates or deletes {to_words(plural)}, matching them by `externalId`.",
        mutations.build_upsert_resolver(record_type),
        [inputs_argument, IDEMPOTENCY_KEY_ARGUMENT],
    )


def _build_bulk_update_field(
    record_type: RecordType, filters: FilterTypes, update_argument: Argument
) -> StrawberryField:
    plural = record_type.plural
    filter_description = (
        "Selects the records to update. Empty conditions and omitted variables are rejected."
    )
    at_most_description = (
        "The maximum number of records that may match. "
        "If more match, or if the caller cannot update one of them, nothing is written."
    )
    return create_field(
        _format_bulk_mutation_name("update", plural),
        UpdateManyPayload | None,
        f"Updates all {to_words(plural)} that match a filter. "
        "Each record is updated atomically, but the mutation as a whole is not atomic.",
        bulk_updates.build_bulk_update_resolver(record_type),
        [
            Argument(
                "filter",
                filters.record_filters[record_type],
                filter_description,
                requires_all_variables=True,
            ),
            update_argument,
            Argument("at_most", int, at_most_description),
        ],
    )


def _build_batch_field(record_mutations: list[_RecordMutation]) -> StrawberryField:
    input_fields = [mutation.to_batch_input_field() for mutation in record_mutations]
    operation_type = create_input_type(
        "Operation",
        "One operation in `applyBatch`. Exactly one field must be set.",
        input_fields,
        one_of=True,
    )
    operations_argument = Argument(
        "operations",
        to_list_type(operation_type),
        "The operations to apply. Each one sees the effects of the previous ones.",
    )
    actions = {mutation.name: mutation.action for mutation in record_mutations}
    return create_field(
        "apply_batch",
        BatchPayload | None,
        "Applies operations in order in one transaction: if any fails, none is applied. "
        "Each `expectedVersion` is compared with the record's version before the batch.",
        mutations.build_batch_resolver(actions),
        [operations_argument, IDEMPOTENCY_KEY_ARGUMENT],
    )
