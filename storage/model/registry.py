"""The model: the built-in record types and an application's custom ones, linked and validated."""

from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any
from zlib import crc32

from salesgraph.errors import RENAMING_HINT
from salesgraph.storage.model import keys, records
from salesgraph.storage.model.indexes import build_indexes
from salesgraph.storage.model.scalars import get_scalar
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import RecordType, Reference, TypeRegistry


class Model(TypeRegistry):
    """All record types and their indexes. Raises `TypeError` if they could lose or leak data.

    `custom_classes` are an application's record classes. A subclass that has the name of an
    earlier class replaces that class, and so adds fields to it.
    """

    def __init__(self, custom_classes: Sequence[type[records.Record]] = ()) -> None:
        self.types = {}
        for cls in (*records.BUILT_IN_TYPES, *custom_classes):
            self._add_type(RecordType(cls, self))
        self.types_by_name = {record_type.name: record_type for record_type in self.types.values()}
        self.org = self.types["org"]
        self.types = _sort_by_references(self.types_by_name)
        # A checksum of that order, or 0 if it is the order of declaration.
        self.type_order_checksum = 0
        if list(self.types.values()) != list(self.types_by_name.values()):
            self.type_order_checksum = crc32(" ".join(self.types).encode())
        self.rep = self.types["rep"]
        self.initiative = self.types["initiative"]
        self.field_definition = self.types["fieldDefinition"]
        self._build_record_type_enum()
        self.initiative.sharing_lists["collaborators"] = self.rep
        self.rep.sharing_lists["sharedInitiatives"] = self.initiative
        self.listable_types = [
            record_type for record_type in self.types.values() if record_type is not self.org
        ]
        for record_type in self.types.values():
            self._link_type(record_type)
        keys.validate_key_names(self.types.values())
        # By full name, such as `project.dueDate`.
        self.indexes = {
            index.full_name: index
            for record_type in self.types.values()
            for index in build_indexes(record_type)
        }

    def _add_type(self, record_type: RecordType) -> None:
        name = record_type.name
        if not (name.isascii() and name.isalnum() and name[0].isupper()):
            raise TypeError(
                f"{name!r} is not a valid record type name. Use a name such as ServiceContract."
            )
        for field in record_type.fields.values():
            if field.nullable and field.default is not None:
                raise TypeError(f"{name}.{field.name} may be null, so its default must be null.")
        base_type = self.types.get(record_type.key)
        if base_type:
            _validate_extension(base_type, record_type)
        self.types[record_type.key] = record_type

    def _build_record_type_enum(self) -> None:
        """Build `record_type_enum`, and make it the type of `FieldDefinition.recordType`."""
        self.types_by_enum_name = {
            record_type.enum_name: record_type for record_type in self.types.values()
        }
        names = {name: name for name in self.types_by_enum_name}
        enum: Any = StrEnum("RecordType", names)  # type: ignore[misc]
        self.record_type_enum = enum
        path = self.field_definition.field_paths["recordType"]
        path.field.type = self.record_type_enum
        path.field.is_text = False
        # Parsed values are plain strings, as decoded ones are. Members could not be pickled.
        scalar = replace(get_scalar(self.record_type_enum), convert=names.__getitem__)
        path.scalar = path.field.scalar = scalar

    def _link_type(self, record_type: RecordType) -> None:
        """Resolve the references of `record_type`. Its targets must already be linked."""
        for reference in record_type.references.values():
            label = f"{record_type.name}.{reference.name}"
            reference.target = self.types_by_name[reference.refers.target]
            if record_type is self.org:
                raise TypeError(f"{label} is a reference, which Org cannot have.")
            if reference.target is record_type and not reference.field.hierarchy:
                raise TypeError(f"{label} refers to its own type, so it needs the Hierarchy trait.")
            self._validate_access(reference, label)
            _add_list(reference, label)
        owner = record_type.owner
        if owner:
            record_type.is_private = (
                owner.kind is ReferenceKind.PRIVATE_OWNER or owner.target.is_private
            )
            record_type.is_shareable |= owner.target.is_shareable
            if owner.target.is_private:
                record_type.tracks_size = True
                owner.target.tracks_size = True
        _validate_hierarchy(record_type)

    def _validate_access(self, reference: Reference, label: str) -> None:
        """Require that a record's readers can read its targets, and that it has only one owner."""
        kind = reference.kind
        target = reference.target
        if kind is ReferenceKind.NON_OWNING:
            if target.is_private:
                raise TypeError(
                    f"{label} could expose private {target.plural} to other reps. "
                    "Only a parent reference may have a private type as its target."
                )
            return
        if reference is not reference.source.owner:
            raise TypeError(f"{label} is a second parent or owner. A record has at most one.")
        if kind is not ReferenceKind.PARENT and target is not self.rep:
            raise TypeError(f"{label} is an owner reference, so it must refer to Rep.")
        if reference.field.nullable and (target.is_private or kind is ReferenceKind.PRIVATE_OWNER):
            raise TypeError(f"{label} determines who can read the record, so it may not be null.")


def _sort_by_references(types_by_name: dict[str, RecordType]) -> dict[str, RecordType]:
    """Return the types by key, each after its targets and otherwise in declaration order."""
    sorted_types: dict[str, RecordType] = {}

    def add_type(record_type: RecordType, path: list[Reference]) -> None:
        if record_type.key in sorted_types:
            return
        sources = [reference.source for reference in path]
        if record_type in sources:
            raise TypeError(_format_type_cycle(path[sources.index(record_type) :]))
        for reference in record_type.references.values():
            target = types_by_name.get(reference.refers.target)
            if target is None:
                raise TypeError(
                    f"{record_type.name}.{reference.name} refers to {reference.refers.target}, "
                    "which is not a record type."
                )
            if target is not record_type:
                add_type(target, [*path, reference])
        sorted_types[record_type.key] = record_type

    for record_type in types_by_name.values():
        add_type(record_type, [])
    return sorted_types


def _format_type_cycle(cycle: list[Reference]) -> str:
    steps = " and ".join(
        f"{reference.source.name}.{reference.name} refers to {reference.refers.target}"
        for reference in cycle
    )
    return (
        f"{steps}. References between types cannot form a cycle, because an import writes one "
        "type at a time. Remove one of them, and use the reverse list of another instead."
    )


def _validate_hierarchy(record_type: RecordType) -> None:
    """Call after `record_type.is_private` is set. `_validate_access` runs before that."""
    hierarchy = record_type.hierarchy
    for field in record_type.fields.values():
        if not field.hierarchy:
            continue
        label = f"{record_type.name}.{field.name} forms a hierarchy"
        if hierarchy is None or hierarchy.field is not field:
            raise TypeError(f"{label}, but a type may have only one reference to itself.")
        is_non_owning = hierarchy.kind is ReferenceKind.NON_OWNING
        if not (hierarchy.target is record_type and is_non_owning and field.nullable):
            raise TypeError(f"{label}, so it must be a nullable reference() to its own type.")
        if record_type.is_private:
            raise TypeError(f"{label}, so it could expose private {record_type.plural} to others.")


def _validate_extension(base_type: RecordType, extended_type: RecordType) -> None:
    """Require that `extended_type` subclasses `base_type` and is valid for its stored records."""
    if not issubclass(extended_type.cls, base_type.cls):
        raise TypeError(f"There are two record types named {extended_type.name}.")
    for field in extended_type.fields.values():
        if field.name in base_type.fields:
            continue
        label = f"{extended_type.name}.{field.name}"
        if field.default is None and not field.nullable:
            raise TypeError(
                f"{label} needs a default, because existing {extended_type.plural} have no value "
                "for it."
            )
        if field.refers and field.refers.kind is not ReferenceKind.NON_OWNING:
            raise TypeError(f"{label} would change the owner of existing {extended_type.plural}.")


def _add_list(reference: Reference, label: str) -> None:
    """Register the inverse list of `reference` on its target type."""
    target = reference.target
    name = reference.list_name
    if existing := target.lists.get(name):
        raise TypeError(
            f"{label} makes a second list named {target.name}.{name}, which collides with that of "
            f"{existing.source.name}.{existing.name}. Name the custom one with `listed_as`. "
            f"{RENAMING_HINT}"
        )
    target.lists[name] = reference
    if reference.kind is ReferenceKind.PARENT:
        target.children[name] = reference
    if reference.kind is ReferenceKind.PRIVATE_OWNER:
        target.team_lists["team" + name[0].upper() + name[1:]] = reference
