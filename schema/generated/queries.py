"""Attaches resolvers to the declared output fields, and generates the root query fields."""

from collections.abc import Iterator
from copy import copy
from typing import Any, get_args

from strawberry import ID
from strawberry.types.field import StrawberryField

from salesgraph.resolvers import connections, records
from salesgraph.schema.generated.connections import ConnectionBuilder
from salesgraph.schema.generated.filters import FilterTypes
from salesgraph.schema.generated.outputs import OutputTypes
from salesgraph.schema.types.builder import (
    create_field,
    get_graphql_name,
    get_output_name,
    get_scalar_type,
    get_type_fields,
    to_words,
)
from salesgraph.schema.types.fields import (
    CONNECTION_KEY,
    STORED_KEY,
    Argument,
    get_annotation,
    set_resolver,
)
from salesgraph.schema.types.funnel import build_funnel_field
from salesgraph.schema.types.history import HISTORY_FIELD, TIMELINE_FIELD
from salesgraph.schema.types.pipeline_change import build_pipeline_change_field
from salesgraph.schema.types.records import Node
from salesgraph.storage.model.types import ROOT, Field, HashType, RecordType

_ID_ARGUMENTS = [
    Argument("id", ID | None, "The ID of the record."),
    Argument("external_id", str | None, "The `externalId` of the record. Use instead of `id`."),
]


class QueryFieldBuilder:
    """Builds the output fields of one graph. Raises TypeError if the model and schema differ."""

    def __init__(self, outputs: OutputTypes, filters: FilterTypes) -> None:
        self._outputs = outputs
        self._model = outputs.model
        self._connection_builders = {
            record_type: ConnectionBuilder(
                record_type,
                outputs.get_output_type(record_type),
                filters.record_filters[record_type],
            )
            for record_type in self._model.listable_types
        }

    def build_root_fields(self) -> Iterator[StrawberryField]:
        """Yield the lookup and connection fields of Query, such as `project` and `projects`."""
        for record_type in self._model.listable_types:
            yield create_field(
                record_type.key,
                self._outputs.get_output_type(record_type) | None,
                f"Returns a single {to_words(record_type.key)} by `id` or `externalId`. "
                "Null if it does not exist or is not visible to the caller.",
                records.build_lookup_resolver(record_type),
                _ID_ARGUMENTS,
            )
            yield self._connection_builders[record_type].build_field(
                record_type.plural,
                f"Lists the {to_words(record_type.plural)} that are visible to the caller.",
                connections.load_all_records,
            )
        builder = self._connection_builders[self._model.types_by_name["Initiative"]]
        yield builder.group_builder.build_pipeline_field(builder.filter_argument)
        yield build_funnel_field(builder.filter_argument)
        yield build_pipeline_change_field(builder.filter_argument)

    def build_fields_by_type(self) -> dict[type, list[StrawberryField]]:
        """Build the fields of each record type and nested object type, by Strawberry class."""
        fields: dict[type, list[StrawberryField]] = {Node: [*get_type_fields(Node), HISTORY_FIELD]}
        pending_types: list[HashType] = list(self._model.types.values())
        while pending_types:
            hash_type = pending_types.pop()
            fields[self._outputs.get_output_type(hash_type)] = list(self._build_fields(hash_type))
            pending_types += [
                field.hash_type for field in hash_type.nested_fields if field.hash_type
            ]
        return fields

    def _build_fields(self, hash_type: HashType) -> Iterator[StrawberryField]:
        declared_fields = self._outputs.get_declared_fields(hash_type)
        for field in declared_fields:
            if STORED_KEY in field.metadata:
                yield self._build_stored_field(hash_type, field)
            elif CONNECTION_KEY in field.metadata:
                yield self._build_declared_connection(hash_type, field)
            else:
                yield copy(field)
        if isinstance(hash_type, RecordType):
            if hash_type.rooted_hierarchy:
                yield create_field(
                    ROOT,
                    self._outputs.get_output_type(hash_type),
                    self._outputs.get_description(hash_type, ROOT),
                    records.build_root_resolver(hash_type.rooted_hierarchy),
                )
            yield HISTORY_FIELD
            if hash_type is self._model.initiative:
                yield TIMELINE_FIELD
            declared_connection_names = {
                get_graphql_name(declared_field)
                for declared_field in declared_fields
                if CONNECTION_KEY in declared_field.metadata
            }
            yield from self._build_implicit_connections(hash_type, declared_connection_names)

    def _build_stored_field(
        self, hash_type: HashType, declared_field: StrawberryField
    ) -> StrawberryField:
        name = get_graphql_name(declared_field)
        matching_fields = (
            field for field in hash_type.readable_fields if get_output_name(field) == name
        )
        model_field = next(matching_fields, None)
        if model_field is None:
            raise TypeError(
                f"The schema declares {hash_type.name}.{name} as stored, but the model does not."
            )
        label = f"{hash_type.name}.{name}"
        field = copy(declared_field)
        if model_field.type is self._model.record_type_enum:
            # Each graph has its own enum, so a shared class cannot declare it.
            field.type = model_field.type
        else:
            self._validate_field_type(label, get_annotation(declared_field), model_field)
        if not isinstance(hash_type, RecordType):
            if model_field.hash_type:
                set_resolver(field, records.build_link_or_value_resolver(model_field))
        elif model_field.hash_type:
            set_resolver(field, records.build_nested_resolver(model_field))
        elif model_field.refers:
            set_resolver(field, records.build_reference_resolver(hash_type.references[name]))
        return field

    def _validate_field_type(self, label: str, annotation: Any, model_field: Field) -> None:
        if model_field.refers:
            target_type = self._model.types_by_name[model_field.refers.target]
            expected_type = self._outputs.get_output_type(target_type)
        elif model_field.hash_type:
            expected_type = self._outputs.get_output_type(model_field.hash_type)
        else:
            expected_type = get_scalar_type(model_field)
        if model_field.nullable:
            expected_type = expected_type | None
        # A field may be nullable in the schema and required in the model. `Rep.email` is, so that
        # one selection set can select the `email` of both a rep and a contact.
        if annotation not in (expected_type, expected_type | None):
            raise TypeError(
                f"{label} is {annotation} in the schema, and {expected_type} in the model."
            )

    def _build_declared_connection(
        self, hash_type: HashType, declared_field: StrawberryField
    ) -> StrawberryField:
        name = get_graphql_name(declared_field)
        (item_type,) = get_args(get_annotation(declared_field))
        record_type = self._model.types_by_name[item_type.__name__]
        loader = declared_field.metadata[CONNECTION_KEY]
        if loader is None:
            reference = self._model.types_by_name[hash_type.name].lists.get(name)
            if reference is None or reference.source is not record_type:
                raise TypeError(
                    f"The model has no {record_type.plural} that {hash_type.name} lists as {name}."
                )
            loader = connections.build_reference_loader(reference)
        description = str(declared_field.description)
        return self._connection_builders[record_type].build_field(name, description, loader)

    def _build_implicit_connections(
        self, record_type: RecordType, declared_connection_names: set[str]
    ) -> Iterator[StrawberryField]:
        """Yield the reverse connections that user-declared references add to `record_type`."""
        for name, reference in (record_type.lists | record_type.team_lists).items():
            if name in declared_connection_names:
                continue
            loader = connections.build_reference_loader(reference)
            if name in record_type.team_lists:
                loader = connections.load_team_records
            description = self._outputs.get_description(record_type, name)
            yield self._connection_builders[reference.source].build_field(name, description, loader)
