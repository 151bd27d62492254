"""Derives storage structs from user-declared record types and extensions.

The generated structs are equivalent to the handwritten ones in `storage/model/records.py`.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin

import msgspec
from strawberry.types import get_object_definition
from strawberry.utils.str_converters import to_camel_case

from salesgraph.errors import RENAMING_HINT
from salesgraph.schema.declarations.struct_fields import (
    LIST_NAME_PATTERN,
    StructField,
    build_struct_field,
    validate_traits,
)
from salesgraph.schema.types import records as outputs
from salesgraph.schema.types.builder import get_graphql_name, get_type_fields
from salesgraph.schema.types.fields import STORED_KEY, StoredReference
from salesgraph.storage.model.records import BUILT_IN_TYPES, Findable, Record
from salesgraph.storage.model.traits import Indexed, ReferenceKind, Searched
from salesgraph.storage.model.types import ROOT, HashType, RecordType, TypeRegistry

# The class attribute in which the `record` and `extend` decorators store their arguments.
DECLARATION_ATTRIBUTE = "__salesgraph__"
# Internal names that every struct uses but the schema does not expose.
_RESERVED_NAMES = {"seq", "partition", "holder", "plural"}


@dataclass(frozen=True)
class RecordDeclaration:
    """The arguments of `@record`."""

    plural: str | None
    public: bool


@dataclass(frozen=True)
class ExtensionDeclaration:
    """The arguments of `@extend`."""

    record_type: type
    indexed: Sequence[str]
    searched: Sequence[str]


type Declaration = RecordDeclaration | ExtensionDeclaration


def get_declaration(cls: type) -> Declaration:
    declaration: Declaration | None = vars(cls).get(DECLARATION_ATTRIBUTE)
    if declaration is None:
        raise TypeError(f"{cls.__name__} is in `types`, so decorate it with @record or @extend.")
    return declaration


def build_structs(types: Sequence[type]) -> list[type[Record]]:
    """Build one struct per class. An extension's struct subclasses the struct that it extends."""
    # The most derived struct of each Strawberry type so far.
    structs_by_type: dict[type, type[Record]] = {
        getattr(outputs, built_in.__name__): built_in for built_in in BUILT_IN_TYPES
    }
    record_types = {
        *structs_by_type,
        *(cls for cls in types if isinstance(get_declaration(cls), RecordDeclaration)),
    }
    structs = []
    for cls in types:
        declaration = get_declaration(cls)
        if isinstance(declaration, RecordDeclaration):
            _validate_type_name(cls.__name__, structs_by_type)
            struct = _build_record_struct(cls, declaration, record_types)
            structs_by_type[cls] = struct
        else:
            base = structs_by_type.get(declaration.record_type)
            struct = _build_extension_struct(cls, declaration, base, record_types)
            structs_by_type[declaration.record_type] = struct
        structs.append(struct)
    return structs


def _validate_type_name(name: str, known_types: Iterable[type]) -> None:
    if any(built_in.__name__ == name for built_in in BUILT_IN_TYPES):
        raise TypeError(
            f"The custom type {name} collides with the built-in type {name}. "
            f"Rename it, or add to the built-in type with @extend. {RENAMING_HINT}"
        )
    if any(known_type.__name__ == name for known_type in known_types):
        raise TypeError(f"There is already a record type named {name}. Add to it with @extend.")


def _build_record_struct(
    cls: type, declaration: RecordDeclaration, record_types: Container[type]
) -> type[Record]:
    name = cls.__name__
    if not issubclass(cls, outputs.Node):
        raise TypeError(f"{name} is a record type, so it must be a subclass of Node.")
    _validate_access(cls, declaration)
    plural = declaration.plural
    if plural is not None and not LIST_NAME_PATTERN.fullmatch(plural):
        raise TypeError(f"{name}'s plural is {plural!r}. Use a name such as serviceContracts.")
    fields = _build_struct_fields(cls, cls, Findable, record_types, declaration.public)
    return _define_struct(name, Findable, fields, plural)


def _validate_access(cls: type, declaration: RecordDeclaration) -> None:
    """Require an explicit access rule, so that no type is readable by the whole org by accident."""
    field_options = [field.metadata.get(STORED_KEY) for field in _get_own_fields(cls)]
    kinds = {options.kind for options in field_options if isinstance(options, StoredReference)}
    if declaration.public and ReferenceKind.PARENT in kinds:
        raise TypeError(f"{cls.__name__} inherits access from its parent, so remove `public`.")
    if not declaration.public and kinds <= {ReferenceKind.NON_OWNING}:
        raise TypeError(
            f"{cls.__name__} has no access rule. Declare a parent() or an owner() field, "
            "or pass public=True to let every rep in the org read it."
        )


def _build_extension_struct(
    cls: type,
    extension: ExtensionDeclaration,
    base: type[Record] | None,
    record_types: Container[type],
) -> type[Record]:
    if base is None:
        raise TypeError(
            f"{cls.__name__} extends {extension.record_type.__name__}, which must be one of "
            "salesgraph's record types, or come before it in `types`."
        )
    fields = _build_field_overrides(base, extension)
    fields += _build_struct_fields(cls, extension.record_type, base, record_types, public=False)
    return _define_struct(base.__name__, base, fields, base.plural)


def _get_own_fields(cls: type) -> list[Any]:
    """Return the fields of `cls`, excluding those inherited from `Node`."""
    fields = get_object_definition(cls, strict=True).fields
    return [field for field in fields if field.origin is not outputs.Node]


def _build_struct_fields(
    cls: type, own_type: type, base: type[Record], record_types: Container[type], public: bool
) -> list[StructField]:
    """Return the stored fields that `cls` adds to the record type `own_type`."""
    used_names = {*_RESERVED_NAMES, *base.__struct_fields__}
    built_in_names = _get_built_in_names(own_type)
    fields = []
    for declared_field in _get_own_fields(cls):
        label = f"{cls.__name__}.{declared_field.python_name}"
        graphql_name = get_graphql_name(declared_field)
        if graphql_name in built_in_names:
            raise TypeError(
                f"{label} collides with the built-in field {own_type.__name__}.{graphql_name}. "
                f"Rename it. {RENAMING_HINT}"
            )
        if STORED_KEY in declared_field.metadata:
            field = build_struct_field(label, declared_field, own_type, record_types, public)
            fields.append(field)
            name = field.name
        elif declared_field.base_resolver:
            name = declared_field.python_name
        else:
            raise TypeError(
                f"{label} has no value. Declare it with stored(), parent(), owner() or "
                "reference(), or define a resolver."
            )
        if name in used_names:
            raise TypeError(f"{label} requires the name {name}, which is already used. Rename it.")
        used_names.add(name)
    return fields


def _get_built_in_names(record_type: type) -> set[str]:
    """Return the output and input field names of `record_type` that salesgraph declares."""
    for struct in BUILT_IN_TYPES:
        if getattr(outputs, struct.__name__) is record_type:
            names = {*map(get_graphql_name, get_type_fields(record_type))}
            names.update(field.name for field in HashType(struct).public_fields)
            if RecordType(struct, TypeRegistry()).rooted_hierarchy:
                names.add(ROOT)
            return names
    # A custom type that redeclared these `Node` fields would misreport the caller's permissions.
    return {"viewerCanUpdate", "viewerCanDelete"}


def _build_field_overrides(
    base: type[Record], extension: ExtensionDeclaration
) -> list[StructField]:
    """Redeclare the fields of `base` that `extension` indexes or searches, with the new traits."""
    traits_by_field: dict[str, list[object]] = {}
    for path in extension.indexed:
        name, _, subfield = to_camel_case(path).partition(".")
        traits_by_field.setdefault(name, []).append(Indexed(subfield or None))
    for name in extension.searched:
        traits_by_field.setdefault(to_camel_case(name), []).append(Searched())

    base_fields = HashType(base).fields
    field_infos = {info.encode_name: info for info in msgspec.structs.fields(base)}
    fields = []
    for name, traits in traits_by_field.items():
        label = f"{base.__name__}.{name}"
        field = base_fields.get(name)
        if field is None or name in _RESERVED_NAMES or name in ("id", "attributes") or field.refers:
            raise TypeError(
                f"{label} is not a field that can be listed in `indexed` or `searched`."
            )
        field_info = field_infos[name]
        is_annotated = get_origin(field_info.type) is Annotated
        existing_traits = get_args(field_info.type)[1:] if is_annotated else ()
        value_type = field.hash_type.cls if field.hash_type else field.type
        traits = validate_traits(label, value_type, traits)
        # A trait that the field already has is not an error, because a later release may add it.
        traits = [trait for trait in traits if trait not in existing_traits]
        if field.indexed and any(isinstance(trait, Indexed) for trait in traits):
            raise TypeError(f"{label} has an index on {field.indexed.part}, and may have only one.")
        fields.append(StructField(field_info.name, field_info.type, traits, field_info.default))
    return fields


def _define_struct(
    name: str, base: type[Record], fields: list[StructField], plural: str | None
) -> type[Record]:
    struct: Any = msgspec.defstruct(
        name,
        [field.to_msgspec() for field in fields],
        bases=(base,),
        namespace={"plural": plural},
        frozen=True,
        kw_only=True,
    )
    return struct  # type: ignore[no-any-return]
