"""Prints the SDL of the types and fields that `describe_schema` is asked for."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from graphql import (
    GraphQLInputObjectType,
    GraphQLInterfaceType,
    GraphQLNamedType,
    GraphQLObjectType,
    GraphQLSchema,
    Visitor,
    parse,
    print_ast,
    print_type,
    visit,
)

from salesgraph.errors import BadInputError

_MAX_TYPE_COUNT = 20
_MAX_NAME_LENGTH = 100
_TYPES_WITH_FIELDS = (GraphQLObjectType, GraphQLInterfaceType, GraphQLInputObjectType)


class _DescriptionRemover(Visitor):
    def leave(self, node: Any, *_: object) -> Any:
        return replace(node, description=None) if getattr(node, "description", None) else None


def print_definitions(schema: GraphQLSchema, names: list[str], max_bytes: int) -> str:
    """Return the SDL of each `Type` or `Type.field`, without descriptions if over `max_bytes`."""
    if len(names) > _MAX_TYPE_COUNT:
        raise BadInputError(
            f"`type_names` has {len(names):,} items. Send at most {_MAX_TYPE_COUNT}."
        )
    sdl = "\n\n".join(print_type(_find_definition(schema, name)) for name in dict.fromkeys(names))
    if len(sdl.encode()) <= max_bytes:
        return sdl
    note = "# Descriptions are omitted. To get them, request fewer types, or a `Type.field`.\n"
    return note + print_ast(visit(parse(sdl, no_location=True), _DescriptionRemover()))


def _find_definition(schema: GraphQLSchema, name: str) -> GraphQLNamedType:
    """Return the type `name`. For `Type.field`, return a copy of the type with only that field."""
    type_name, _, field_name = name.partition(".")
    named_type = schema.get_type(type_name)
    if named_type is None:
        raise _create_name_error(name, schema.type_map)
    if not field_name:
        return named_type
    if not isinstance(named_type, _TYPES_WITH_FIELDS):
        raise _create_name_error(name, [type_name])
    if field_name not in named_type.fields:
        raise _create_name_error(name, [f"{type_name}.{field}" for field in named_type.fields])
    partial_type = copy(named_type)
    partial_type.fields = {field_name: named_type.fields[field_name]}
    return partial_type


def _create_name_error(name: str, known_names: Iterable[str]) -> BadInputError:
    name = name[:_MAX_NAME_LENGTH]
    message = f"`type_names` contains {name!r}, which is not in the schema."
    if suggestions := get_close_matches(name, known_names):
        message += f" Similar names: {', '.join(suggestions)}."
    return BadInputError(message)
