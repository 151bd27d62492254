"""Creates Strawberry types and fields at run time.

A type can be created before its fields are added, which allows mutually recursive types.
"""

import re
from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from typing import Any

import strawberry
from strawberry.annotation import StrawberryAnnotation
from strawberry.scalars import JSON
from strawberry.types import get_object_definition
from strawberry.types.field import StrawberryField
from strawberry.utils.str_converters import to_camel_case

from salesgraph.resolvers.records import Resolver
from salesgraph.schema.types.fields import (
    STORED_KEY,
    Argument,
    StoredValue,
    register_enum,
    set_resolver,
)
from salesgraph.schema.types.records import DatedExchangeRate, ExchangeRate, FieldOption
from salesgraph.storage.model.rate_history import RateHistory
from salesgraph.storage.model.traits import ExchangeRates, FieldOptions, Instant, Tags
from salesgraph.storage.model.types import Field, to_constant_case


def create_field(
    name: str,
    type_: Any,
    description: str,
    resolver: Resolver | None = None,
    arguments: Iterable[Argument] = (),
) -> StrawberryField:
    """Create an output field. Without `resolver`, it reads the parent's attribute `name`."""
    annotation = StrawberryAnnotation(type_)
    metadata = {STORED_KEY: StoredValue()}
    field = StrawberryField(name, None, annotation, description=description, metadata=metadata)
    if resolver:
        set_resolver(field, resolver, arguments)
    return field


def create_object_type(name: str, description: str, fields: Iterable[StrawberryField]) -> Any:
    cls = strawberry.type(type(name, (), {}), description=description)
    get_type_fields(cls).extend(fields)
    return cls


def create_input_type(
    name: str, description: str, fields: Iterable[Argument] = (), one_of: bool = False
) -> Any:
    cls = strawberry.input(type(name, (), {}), description=description, one_of=one_of)
    add_input_fields(cls, fields)
    return cls


def add_input_fields(cls: type, inputs: Iterable[Argument]) -> None:
    for input_field in inputs:
        annotation = StrawberryAnnotation(input_field.type)
        field = StrawberryField(
            input_field.name,
            None,
            annotation,
            description=input_field.description,
            default=input_field.default,
        )
        get_type_fields(cls).append(field)


def create_enum_type(name: str, description: str, value_descriptions: dict[str, str]) -> Any:
    """Create an enum type from a mapping of value names to descriptions."""
    cls: Any = StrEnum(name, {value: value for value in value_descriptions})  # type: ignore[misc]
    register_enum(cls, description, **value_descriptions)
    return cls


def get_type_fields(cls: type) -> list[StrawberryField]:
    return get_object_definition(cls, strict=True).fields


def to_list_type(item_type: Any) -> Any:
    """Return `list[item_type]` for a run-time type, which mypy rejects as a subscript."""
    return list[item_type]


def get_scalar_type(field: Field) -> Any:
    """Return the schema type of a stored field that is not a nested object such as Money."""
    if field.refers or field.name == "id":
        return strawberry.ID
    if field.nested:
        return JSON
    if field.type is Instant:
        return datetime
    if field.type is Tags:
        return list[str]
    if field.type is ExchangeRates:
        return list[ExchangeRate]
    if field.type is FieldOptions:
        return list[FieldOption]
    if field.type is RateHistory:
        return list[DatedExchangeRate]
    return field.type


def get_graphql_name(field: StrawberryField) -> str:
    return field.graphql_name or to_camel_case(field.python_name)


def get_output_name(field: Field) -> str:
    """Return the name of `field` in its output type, where `repId` is exposed as `rep`."""
    if field.refers:
        return field.name.removesuffix("Id")
    return field.name


def build_enum_value_names(type_name: str, paths: Iterable[str]) -> list[str]:
    """Return an enum value name for each path. Raise TypeError if two names collide."""
    paths_by_name: dict[str, str] = {}
    for path in paths:
        value_name = to_constant_case(path)
        if value_name in paths_by_name:
            raise TypeError(
                f"{type_name}'s {paths_by_name[value_name]} and {path} would both be {value_name}. "
                "Rename one."
            )
        paths_by_name[value_name] = path
    return list(paths_by_name)


def to_words(name: str) -> str:
    """Convert a camelCase name to words: `serviceContracts` -> `service contracts`."""
    return re.sub("(?=[A-Z])", " ", name).lower()
