"""Metadata about the classes in `records.py`, for code that handles all record types alike."""

import inspect
import re
from collections.abc import Iterator
from functools import cache
from operator import attrgetter
from types import NoneType
from typing import Annotated, Any, Union, get_args, get_origin

from msgspec import NODEFAULT, structs

from salesgraph.storage.model import records
from salesgraph.storage.model.rate_history import RateHistory
from salesgraph.storage.model.scalars import get_scalar
from salesgraph.storage.model.traits import (
    AffectsAuthorization,
    Between,
    DaysBetween,
    DefaultsToNow,
    ExchangeRates,
    FieldOptions,
    Hierarchy,
    Indexed,
    Instant,
    LatestChildTime,
    Managed,
    Matches,
    Nested,
    OrgDefault,
    ReferenceKind,
    Refers,
    Searched,
    Unique,
)

# The name of the computed field that returns the top of a record's hierarchy.
ROOT = "root"

_ID = re.compile(r"([a-z]\w*):[\w-]{1,64}", re.ASCII)
# The field types that cannot be sorted or grouped by.
_OBJECT_LIST_TYPES = (ExchangeRates, FieldOptions, RateHistory)


@cache
def to_constant_case(name: str) -> str:
    """Convert a model name to an enum value name: `startDate.month` -> `START_DATE_MONTH`."""
    return re.sub(r"\.|(?=[A-Z])", "_", name).upper()


class Field:
    """One field of a hash. `name` is its name in Redis, in inputs and in the API."""

    def __init__(self, info: structs.FieldInfo) -> None:
        hint, traits = _split_annotation(info.type)
        union_members = _get_union_members(hint)
        self.name = info.encode_name
        self.attribute = info.name
        self.get = attrgetter(info.name)
        self.type: Any = union_members[0]
        self.nullable = NoneType in union_members
        self.default = None if info.default is NODEFAULT else info.default

        self.indexed = _find_trait(traits, Indexed)
        self.unique = _find_trait(traits, Unique)
        self.managed = _find_trait(traits, Managed)
        self.matches = _find_trait(traits, Matches)
        self.between = _find_trait(traits, Between)
        self.refers = _find_trait(traits, Refers)
        self.nested = _find_trait(traits, Nested)
        self.searched = _find_trait(traits, Searched)
        self.is_phone = Searched(phone=True) in traits
        self.affects_authorization = AffectsAuthorization() in traits
        self.hierarchy = _find_trait(traits, Hierarchy)
        self.org_default = OrgDefault() in traits
        self.defaults_to_now = DefaultsToNow() in traits

        # A nested field without a hash type is free-form JSON.
        self.hash_type: HashType | None = None
        if self.nested and self.nested.cls:
            self.hash_type = get_hash_type(self.nested.cls)
        self.scalar = get_scalar(str if self.nested else self.type)
        self.is_text = self.type is str and not self.nested
        # For a computed field: the start and end date fields of its `DaysBetween`.
        self.days_between: tuple[Field, Field] | None = None
        self.latest_child_time = _find_trait(traits, LatestChildTime)


def _split_annotation(annotation: Any) -> tuple[Any, list[object]]:
    if get_origin(annotation) is not Annotated:
        return annotation, []
    hint, *traits = get_args(annotation)
    return hint, traits


def _get_union_members(hint: Any) -> tuple[Any, ...]:
    if get_origin(hint) is Union:
        return get_args(hint)
    return (hint,)


def _find_trait[T](traits: list[object], cls: type[T]) -> T | None:
    return next((trait for trait in traits if isinstance(trait, cls)), None)


class HashType:
    """The fields of one `Stored` class, grouped by purpose."""

    def __init__(self, cls: type[records.Stored]) -> None:
        self.cls = cls
        self.name = cls.__name__
        self.fields = {info.encode_name: Field(info) for info in structs.fields(cls)}
        fields = self.fields.values()
        self.input_fields = {field.name: field for field in fields if not field.managed}
        self.required_fields = [field for field in self.input_fields.values() if not field.nullable]
        self.nested_fields = [field for field in fields if field.nested]
        self.typed_nested_fields = [
            (field.name, field.hash_type) for field in fields if field.hash_type
        ]
        # The function that encodes each scalar field whose values are not already text.
        self.text_encoders = [
            (field.name, field.scalar.to_text)
            for field in fields
            if not field.nested and field.type is not str
        ]
        self.public_fields = [
            field for field in fields if not (field.managed and field.managed.hidden)
        ]
        # These are in none of the groups above, because they are not stored, written or exported.
        self.computed_fields = {field.name: field for field in _iter_computed_fields(self)}
        # The fields that clients can read and filter on.
        self.readable_fields = [*self.public_fields, *self.computed_fields.values()]


def _iter_computed_fields(hash_type: HashType) -> Iterator[Field]:
    stored_fields = {field.attribute: field for field in hash_type.fields.values()}
    for attribute, member in inspect.getmembers(hash_type.cls):
        if not isinstance(member, DaysBetween | LatestChildTime):
            continue
        name = re.sub("_(.)", lambda match: match[1].upper(), attribute)
        if isinstance(member, LatestChildTime):
            yield Field(structs.FieldInfo(attribute, name, Annotated[Instant | None, member]))
        else:
            field = Field(structs.FieldInfo(attribute, name, int | None))
            field.days_between = stored_fields[member.start], stored_fields[member.end]
            yield field


@cache
def get_hash_type(cls: type) -> HashType:
    return HashType(cls)


class FieldPath:
    """The path from a record to one of its scalar fields, such as `value.amount`."""

    def __init__(self, *path: Field) -> None:
        self.path = path
        self.name = ".".join(field.name for field in path)
        self.field = path[-1]
        self.scalar = self.field.scalar
        trait = path[0].indexed
        inner_name = self.name.partition(".")[2]
        self.is_indexed = trait is not None and (trait.part or "") == inner_name


class Reference:
    """A field that stores another record's id, and the inverse list on that target record."""

    # `Model` sets this once all types are registered.
    target: RecordType

    def __init__(self, source: RecordType, field: Field, refers: Refers) -> None:
        self.source = source
        self.field = field
        self.refers = refers
        self.kind = refers.kind
        self.name = field.name.removesuffix("Id")
        self.list_name = refers.listed_as or source.plural
        # Whether the inverse list is the target's partition list, and so has no key of its own.
        self.is_partition_list = self.kind is ReferenceKind.PRIVATE_OWNER

    @property
    def needs_access_check(self) -> bool:
        """Whether the inverse list can contain records that a reader of the target cannot read."""
        return self.source.is_private and self.kind is not ReferenceKind.PARENT


class TypeRegistry:
    """The record types of one model, with lookup by record id. `Model` populates it."""

    # By key. Each type follows the targets of its references.
    types: dict[str, RecordType]
    # In the order of declaration.
    types_by_name: dict[str, RecordType]
    org: RecordType
    rep: RecordType
    initiative: RecordType
    field_definition: RecordType
    types_by_enum_name: dict[str, RecordType]
    # The GraphQL enum `RecordType`, whose values are the keys of `types_by_enum_name`.
    record_type_enum: Any
    # Every type except the org, which the API does not list, create or delete.
    listable_types: list[RecordType]

    def get_type(self, record_id: str) -> RecordType:
        """Return the type of `record_id`, which must be well formed."""
        return self.types[record_id.partition(":")[0]]

    def find_type(self, value: object) -> RecordType | None:
        """Return the type of the user-supplied id `value`, or None if it is not a valid id."""
        if not isinstance(value, str):
            return None
        match = _ID.fullmatch(value)
        if match is None:
            return None
        return self.types.get(match[1])


class RecordType(HashType):
    """The metadata of one record type in one model."""

    def __init__(self, cls: type[records.Record], model: TypeRegistry) -> None:
        super().__init__(cls)
        fields = self.fields.values()
        self.model = model
        # The prefix of its ids, such as `project` or `serviceContract`.
        self.key = self.name[0].lower() + self.name[1:]
        # Its value in the enum `RecordType`, such as `SERVICE_CONTRACT`.
        self.enum_name = to_constant_case(self.key)
        self.plural = cls.plural or self.key + "s"
        self.supports_as_of = cls.supports_as_of
        self.author_rights = cls.author_rights
        self.collaborators_can_delete = cls.collaborators_can_delete
        self.owner_can_write = cls.owner_can_write
        self.field_paths = {path.name: path for path in _iter_field_paths(self)}
        self.indexed_paths = [path for path in self.field_paths.values() if path.is_indexed]
        self.unique_fields = [field for field in fields if field.unique]
        # The names of the fields that have hashes of their own.
        self.linked_field_names = {field.name for field in fields if field.nested or field.unique}
        self.searched_fields = [field for field in fields if field.searched]
        self.authorization_fields = [field for field in fields if field.affects_authorization]
        money_type = get_hash_type(records.Money)
        self.money_field = next(
            (field for field in self.nested_fields if field.hash_type is money_type), None
        )

        references = [Reference(self, field, field.refers) for field in fields if field.refers]
        self.references = {reference.name: reference for reference in references}
        # The reference that determines who can write the record: to its parent or owning rep.
        owner_references = (
            reference for reference in references if reference.kind is not ReferenceKind.NON_OWNING
        )
        self.owner = next(owner_references, None)
        self.parent = next(
            (reference for reference in references if reference.kind is ReferenceKind.PARENT), None
        )
        # The self-reference that has the `Hierarchy` trait.
        self.hierarchy = next(
            (reference for reference in references if reference.field.hierarchy), None
        )
        # The same reference, if the type has the field `root`: the top of that reference's chain.
        self.rooted_hierarchy = self.hierarchy if self._has_root() else None
        # The names of the fields that determine a record's lists within its partition.
        self.list_field_names = {records.SHARE, records.COLLABORATORS}
        self.list_field_names.update(reference.field.name for reference in references)
        # (field name, list name on the target) for each reference whose list has its own key.
        self.target_lists = [
            (reference.field.name, reference.list_name)
            for reference in references
            if not reference.is_partition_list
        ]
        # The references that make a rep a collaborator on an initiative.
        self.collaborator_references = [
            reference for reference in references if reference.refers.adds_collaborator
        ]

        # `Model` sets the remaining attributes, which depend on the other types.
        # Whether the records are in their reps' partitions. If not, the whole org can read them.
        self.is_private = False
        # Whether it is private and has a parent or children. See `records/subtree_sizes.py`.
        self.tracks_size = False
        # Whether it is the initiative type or one of its descendants.
        self.is_shareable = records.COLLABORATORS in self.fields
        # The references to this type, by list name. `children` is the subset of parent references.
        self.lists: dict[str, Reference] = {}
        self.children: dict[str, Reference] = {}
        # A rep's private lists also have a variant for the whole team, such as `teamInitiatives`.
        self.team_lists: dict[str, Reference] = {}
        # The item types of `Initiative.collaborators` and `Rep.sharedInitiatives`.
        self.sharing_lists: dict[str, RecordType] = {}

    def _has_root(self) -> bool:
        return any(field.hierarchy and field.hierarchy.has_root for field in self.fields.values())

    @property
    def list_item_types(self) -> dict[str, RecordType]:
        """The item type of each of its lists, including team lists and sharing lists."""
        references = self.lists | self.team_lists
        item_types = {name: reference.source for name, reference in references.items()}
        return item_types | self.sharing_lists

    def __repr__(self) -> str:
        return f"<RecordType {self.name}>"


def _iter_field_paths(hash_type: HashType, *parent_fields: Field) -> Iterator[FieldPath]:
    for field in hash_type.readable_fields:
        if field.hash_type:
            yield from _iter_field_paths(field.hash_type, *parent_fields, field)
        elif not (field.nested or field.refers or field.type in _OBJECT_LIST_TYPES):
            yield FieldPath(*parent_fields, field)
