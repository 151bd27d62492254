"""Validates a user-declared stored field and converts it to a msgspec struct field."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import StrEnum
from types import NoneType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec
from strawberry.types.field import StrawberryField
from strawberry.utils.str_converters import to_camel_case

from salesgraph.errors import BadInputError
from salesgraph.schema.types import records as outputs
from salesgraph.schema.types.fields import STORED_KEY, StoredReference, StoredValue, get_annotation
from salesgraph.storage.model import records
from salesgraph.storage.model.scalars import get_scalar
from salesgraph.storage.model.traits import (
    Between,
    Hierarchy,
    Indexed,
    Instant,
    Link,
    Matches,
    Nested,
    ReferenceKind,
    Refers,
    Searched,
    Tags,
    Unique,
)
from salesgraph.storage.model.types import get_hash_type

# The storage type of each supported annotation. An enum is its own storage type.
_STORAGE_TYPES: dict[object, Any] = {
    str: str,
    int: int,
    float: float,
    bool: bool,
    Decimal: Decimal,
    date: date,
    datetime: Instant,
    list[str]: Tags,
    outputs.Money: records.Money,
    outputs.Address: records.Address,
}
_NESTED_TYPES = (records.Money, records.Address)
# The storage types that support each trait. `Indexed` supports every type.
_TYPES_BY_TRAIT: dict[type, tuple[type, ...]] = {
    Searched: (str,),
    Unique: (str,),
    Matches: (str,),
    Between: (int, float, Decimal),
}
# Without this bound, an import could store a value that GraphQL's 32-bit Int cannot represent.
_INT_RANGE = Between(-(2**31), 2**31 - 1)
LIST_NAME_PATTERN = re.compile("[a-z][A-Za-z0-9]*")


@dataclass(frozen=True)
class StructField:
    """The definition of one field of a generated storage struct."""

    name: str
    type: Any
    traits: Sequence[object]
    default: object = msgspec.NODEFAULT

    def to_msgspec(self) -> tuple[str, Any, Any]:
        """Return the (name, annotation, field) tuple that `msgspec.defstruct` accepts."""
        annotation: Any = self.type
        for trait in self.traits:
            annotation = Annotated[annotation, trait]
        # Use Strawberry's camel case, which differs from msgspec's for names such as `level_2b`.
        field = msgspec.field(default=self.default, name=to_camel_case(self.name))
        return self.name, annotation, field


def build_struct_field(
    label: str,
    declared_field: StrawberryField,
    own_type: type,
    record_types: Container[type],
    public: bool,
) -> StructField:
    """Validate a stored value or reference field and return its struct field.

    `label` identifies the field in error messages. `record_types` are the valid reference targets.
    `own_type` is the type that gets the field, and `public` is whether every rep can read it.
    """
    name = declared_field.python_name
    if not re.fullmatch("[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        raise TypeError(f"{label} must have a snake_case name in lower case, such as expires_on.")
    type_, is_nullable = _unwrap_optional(get_annotation(declared_field))
    options = declared_field.metadata[STORED_KEY]
    if isinstance(options, StoredValue):
        return _build_value_field(label, name, type_, is_nullable, options)
    if type_ not in record_types or type_ is outputs.Org:
        raise TypeError(
            f"{label} must refer to one of salesgraph's record types other than Org, "
            "or to a @record class that is in `types`."
        )
    traits: list[object] = [_build_reference_trait(label, type_, options, public)]
    if type_ is own_type:
        traits.append(Hierarchy())
    if is_nullable:
        return StructField(f"{name}_id", str | None, traits, None)
    return StructField(f"{name}_id", str, traits)


def _unwrap_optional(annotation: Any) -> tuple[Any, bool]:
    """Return the non-null type and whether it was optional: `date | None` -> `(date, True)`."""
    members = get_args(annotation)
    if get_origin(annotation) is Union and len(members) == 2 and NoneType in members:
        return next(member for member in members if member is not NoneType), True
    return annotation, False


def _build_reference_trait(
    label: str, target: type, options: StoredReference, public: bool
) -> Refers:
    kind = options.kind
    if kind is ReferenceKind.PARENT and target is outputs.Rep:
        # Every rep can read every other rep, so children of a rep would be public.
        raise TypeError(f"{label} cannot have a rep as its parent. Declare it with owner().")
    if kind is ReferenceKind.PRIVATE_OWNER and public:
        kind = ReferenceKind.PUBLIC_OWNER
    listed_as = options.listed_as
    if listed_as is not None and not LIST_NAME_PATTERN.fullmatch(listed_as):
        raise TypeError(f"{label} has listed_as={listed_as!r}. Use a name such as openRisks.")
    return Refers(target.__name__, kind, listed_as)


def _build_value_field(
    label: str, name: str, type_: Any, is_nullable: bool, options: StoredValue
) -> StructField:
    storage_type = _get_storage_type(label, type_)
    traits = validate_traits(label, storage_type, options.traits)
    if storage_type is int and not any(isinstance(trait, Between) for trait in traits):
        traits.append(_INT_RANGE)
    default = _parse_default(label, storage_type, traits, options.default)
    if storage_type in _NESTED_TYPES:
        traits.append(Nested(storage_type))
        storage_type = Link
    if storage_type is Tags:
        if is_nullable:
            raise TypeError(f"{label} may be empty but not null. Declare it as list[str].")
        return StructField(name, Tags, traits, default or Tags())
    if is_nullable:
        return StructField(name, storage_type | None, traits, default)
    if default is None:
        return StructField(name, storage_type, traits)
    return StructField(name, storage_type, traits, default)


def _get_storage_type(label: str, type_: Any) -> Any:
    if get_origin(type_) is Annotated:
        raise TypeError(f"{label} is Annotated. Pass its traits to stored().")
    if type_ in _STORAGE_TYPES:
        return _STORAGE_TYPES[type_]
    if isinstance(type_, type) and issubclass(type_, outputs.Node):
        raise TypeError(
            f"{label} refers to a record type. Declare it with parent(), owner() or reference()."
        )
    if isinstance(type_, type) and issubclass(type_, StrEnum):
        if any(member.name != member.value for member in type_):
            raise TypeError(
                f'{label} is a {type_.__name__}, whose values must be their names: GOLD = "GOLD".'
            )
        return type_
    raise TypeError(
        f"{label} cannot be stored as {type_!r}. Use str, int, float, bool, Decimal, date, "
        "datetime, list[str], a StrEnum, Money or Address."
    )


def validate_traits(label: str, storage_type: Any, traits: Sequence[object]) -> list[object]:
    """Return `traits`, with an index on a Money field redirected to its amount.

    Raise TypeError if a trait is repeated, unknown or not supported by `storage_type`.
    """
    validated_traits: list[object] = []
    for trait in traits:
        trait_name = type(trait).__name__
        if any(type(previous_trait) is type(trait) for previous_trait in validated_traits):
            raise TypeError(f"{label} may have the {trait_name} trait only once.")
        if isinstance(trait, Indexed):
            validated_traits.append(_validate_index(label, storage_type, trait))
        elif type(trait) not in _TYPES_BY_TRAIT:
            raise TypeError(f"{label} has {trait!r}, which is not a trait such as Indexed().")
        elif storage_type not in _TYPES_BY_TRAIT[type(trait)]:
            allowed_types = " or ".join(cls.__name__ for cls in _TYPES_BY_TRAIT[type(trait)])
            raise TypeError(f"{label} cannot be {trait_name}, which is for {allowed_types}.")
        else:
            validated_traits.append(trait)
    return validated_traits


def _validate_index(label: str, storage_type: Any, index: Indexed) -> Indexed:
    if storage_type not in _NESTED_TYPES:
        if index.part:
            raise TypeError(f"{label} has no subfields, so {index.part!r} cannot be indexed.")
        return index
    if storage_type is records.Money and index.part is None:
        return Indexed("amount")
    subfield_names = [
        field.name for field in get_hash_type(storage_type).public_fields if not field.nested
    ]
    if index.part not in subfield_names:
        raise TypeError(
            f"The subfield of {label} to index must be one of {', '.join(subfield_names)}, "
            f"got {index.part!r}."
        )
    return index


def _parse_default(label: str, storage_type: Any, traits: list[object], raw_default: object) -> Any:
    """Validate `raw_default` and return its stored form, or None if there is no default."""
    if raw_default is None:
        return None
    if storage_type in _NESTED_TYPES:
        raise TypeError(f"{label} cannot have a default. Declare it as nullable instead.")
    try:
        default = get_scalar(storage_type).parse(msgspec.to_builtins(raw_default))
    except BadInputError as error:
        raise TypeError(f"{label} has an invalid default. {error.message}") from None
    for trait in traits:
        if isinstance(trait, Unique):
            raise TypeError(f"{label} is Unique, so records cannot share a default.")
        if isinstance(trait, Between) and not trait.low <= default <= trait.high:
            raise TypeError(
                f"{label} has the default {raw_default!r}, which is outside {trait.low} to "
                f"{trait.high}."
            )
        if isinstance(trait, Matches) and not re.fullmatch(trait.pattern, default):
            raise TypeError(
                f"{label} has the default {raw_default!r}, which is not {trait.expected}."
            )
    return default
