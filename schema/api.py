"""Assembles the GraphQL schema of one `SalesGraph`.

The classes in `types/` and user-defined classes can be shared by several graphs, so this module
does not mutate them, except to expand type aliases. Each graph builds its own fields and passes
them to Strawberry through `_Schema.get_fields`.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace

import strawberry
from graphql import (
    GraphQLField,
    GraphQLInputObjectType,
    GraphQLObjectType,
    GraphQLSchema,
    print_schema,
)
from strawberry.schema.config import StrawberryConfig
from strawberry.types.base import StrawberryObjectDefinition
from strawberry.types.field import StrawberryField

from salesgraph.annotations import expand_field_aliases
from salesgraph.errors import RENAMING_HINT
from salesgraph.execution.arguments import REQUIRE_ALL_VARIABLES_KEY
from salesgraph.execution.plans import ATTRIBUTE_KEY, BATCH_RESOLVER_KEY
from salesgraph.schema.generated.filters import FilterTypes
from salesgraph.schema.generated.mutations import build_mutation_fields
from salesgraph.schema.generated.outputs import OutputTypes
from salesgraph.schema.generated.queries import QueryFieldBuilder
from salesgraph.schema.types.builder import (
    get_graphql_name,
    get_type_fields,
    to_list_type,
)
from salesgraph.schema.types.duplicates import DUPLICATES_FIELD, build_duplicate_groups_field
from salesgraph.schema.types.fields import STORED_KEY, register_enum
from salesgraph.schema.types.forecast import FORECAST_FIELD
from salesgraph.schema.types.roots import (
    TYPES_ARGUMENT,
    WRITE_TYPES_ARGUMENT,
    Mutation,
    Query,
    Subscription,
    Token,
)
from salesgraph.schema.types.scalars import SCALARS
from salesgraph.schema.types.webhooks import Webhook, WebhookUpdate
from salesgraph.storage.model.registry import Model
from salesgraph.storage.query.duplicates.rules import RULES_BY_TYPE_NAME

# The key of the Strawberry definition in a graphql-core object's `extensions`.
DEFINITION_KEY = "strawberry-definition"


def build_schema(
    model: Model,
    query: type | None = None,
    mutation: type | None = None,
    types: Sequence[type] = (),
) -> strawberry.Schema:
    """Build the schema of `model`, which must have been built from the same `types`.

    The fields of `query` and `mutation` are added to the built-in root types. Raise TypeError if
    two fields of a type have the same name.
    """
    register_enum(
        model.record_type_enum,
        "The types of record that an org can contain.",
        **{name: f"`{type_.name}` records." for name, type_ in model.types_by_enum_name.items()},
    )
    outputs = OutputTypes(model, types)
    filters = FilterTypes(outputs)
    query_builder = QueryFieldBuilder(outputs, filters)
    fields = query_builder.build_fields_by_type()
    for type_name in RULES_BY_TYPE_NAME:
        fields[outputs.get_output_type(model.types_by_name[type_name])].append(DUPLICATES_FIELD)
    fields |= _copy_root_fields(model)
    fields[Query].append(FORECAST_FIELD)
    fields[Query] += [*query_builder.build_root_fields(), *_copy_user_fields(query)]
    fields[Mutation] += [*build_mutation_fields(outputs, filters), *_copy_user_fields(mutation)]
    schema = _Schema(fields)
    _prepare_for_executor(get_graphql_schema(schema))
    return schema


def get_graphql_schema(schema: strawberry.Schema) -> GraphQLSchema:
    """Return the underlying graphql-core schema, for which Strawberry has no public accessor."""
    return schema._schema


def print_sdl(schema: strawberry.Schema) -> str:
    """Return `schema` in the GraphQL schema definition language."""
    return print_schema(get_graphql_schema(schema)) + "\n"


class _Schema(strawberry.Schema):
    """A schema whose types use per-graph field lists instead of the fields of their classes."""

    def __init__(self, fields: dict[type, list[StrawberryField]]) -> None:
        self._fields_by_type = fields
        config = StrawberryConfig(scalar_map=SCALARS)
        super().__init__(Query, Mutation, Subscription, config=config)

    def get_fields(self, type_definition: StrawberryObjectDefinition) -> list[StrawberryField]:
        fields = self._fields_by_type.get(type_definition.origin, type_definition.fields)
        # Strawberry would silently use the last of several fields with the same name.
        seen_names = set()
        for field in fields:
            name = get_graphql_name(field)
            if name in seen_names:
                raise TypeError(
                    f"{type_definition.name} would have two fields named {name}. "
                    f"Rename the custom field. {RENAMING_HINT}"
                )
            seen_names.add(name)
            expand_field_aliases(field, f"{type_definition.name}.{field.python_name}")
        return fields


def _copy_root_fields(model: Model) -> dict[type, list[StrawberryField]]:
    """Copy the root, token and webhook fields, retyping their type lists with `RecordType`."""
    record_type_enum = model.record_type_enum
    type_list = to_list_type(record_type_enum) | None
    retyped_arguments = {
        argument.name: replace(argument, type=type_list)
        for argument in (TYPES_ARGUMENT, WRITE_TYPES_ARGUMENT)
    }

    def copy_fields(root: type) -> Iterator[StrawberryField]:
        for declared_field in get_type_fields(root):
            field = copy(declared_field)
            if field.python_name in retyped_arguments:
                field.type = type_list
            for index, argument in enumerate(field.arguments):
                if retyped_argument := retyped_arguments.get(argument.python_name):
                    field.arguments[index] = retyped_argument.to_strawberry()
            yield field

    declared_types = Query, Mutation, Subscription, Token, Webhook, WebhookUpdate
    fields: dict[type, list[StrawberryField]] = {
        cls: list(copy_fields(cls)) for cls in declared_types
    }
    fields[Query].append(build_duplicate_groups_field(record_type_enum))
    return fields


def _copy_user_fields(root: type | None) -> list[StrawberryField]:
    if root is None:
        return []
    return [copy(field) for field in get_type_fields(root)]


def _prepare_for_executor(schema: GraphQLSchema) -> None:
    """Copy the Strawberry metadata that the executor needs onto the graphql-core types."""
    for type_ in schema.type_map.values():
        if isinstance(type_, GraphQLInputObjectType):
            type_.is_one_of = type_.extensions[DEFINITION_KEY].is_one_of
        elif isinstance(type_, GraphQLObjectType) and DEFINITION_KEY in type_.extensions:
            for field in type_.fields.values():
                _prepare_field(field)


def _prepare_field(field: GraphQLField) -> None:
    """Copy a built-in field's batch resolver or attribute name into its `extensions`.

    Strawberry resolves user-defined fields, which have neither.
    """
    declared_field = field.extensions[DEFINITION_KEY]
    if BATCH_RESOLVER_KEY in declared_field.metadata:
        field.extensions[BATCH_RESOLVER_KEY] = declared_field.metadata[BATCH_RESOLVER_KEY]
        for argument in field.args.values():
            definition = argument.extensions[DEFINITION_KEY]
            argument.out_name = definition.python_name
            if definition.metadata.get(REQUIRE_ALL_VARIABLES_KEY):
                argument.extensions[REQUIRE_ALL_VARIABLES_KEY] = True
    elif STORED_KEY in declared_field.metadata:
        field.extensions[ATTRIBUTE_KEY] = declared_field.python_name
