"""Decorators and field specifiers for custom record types. See `docs/extending.md`.

    @record(description="A repair warranty for a project.", plural="warranties")
    class Warranty(Node):
        expires_on: date | None = stored("The last day of coverage.", Indexed())
        project: Project = parent("The project that the warranty covers.")

The decorated class is a Strawberry type. `structs.py` derives its storage struct.
"""

from collections.abc import Callable, Sequence
from typing import Any

import strawberry

from salesgraph.schema.declarations.structs import (
    DECLARATION_ATTRIBUTE,
    ExtensionDeclaration,
    RecordDeclaration,
    build_structs,
)
from salesgraph.schema.types.fields import STORED_KEY, StoredReference
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.traits import ReferenceKind


def record[T: type](
    *, description: str, plural: str | None = None, public: bool = False
) -> Callable[[T], T]:
    """Declare a subclass of `Node` as a stored record type.

    Args:
        description: The GraphQL description of the type.
        plural: The name of list fields of this type. Defaults to the type name followed by `s`.
        public: Whether every rep in the org can read the records. If false, the type requires a
            `parent` or `owner` field, which determines who can read them.
    """

    def decorate(cls: T) -> T:
        setattr(cls, DECLARATION_ATTRIBUTE, RecordDeclaration(plural, public))
        return strawberry.type(cls, description=description)

    return decorate


def extend[T: type](
    record_type: type, *, indexed: Sequence[str] = (), searched: Sequence[str] = ()
) -> Callable[[T], T]:
    """Add the fields of the decorated class to a record type.

    The extension applies only to graphs that list the class in `types`.

    Args:
        record_type: The type to extend, such as `Customer`.
        indexed: Existing fields to index, such as `["website", "address.city"]`.
        searched: Existing string fields to include in `search`.
    """

    def decorate(cls: T) -> T:
        setattr(cls, DECLARATION_ATTRIBUTE, ExtensionDeclaration(record_type, indexed, searched))
        return strawberry.type(cls)

    return decorate


def parent(
    description: str, *, listed_as: str | None = None, list_description: str | None = None
) -> Any:
    """Declare a reference to the record that contains this one.

    The record inherits the read and write permissions of its parent. It moves with the parent,
    and a cascading delete of the parent deletes it. See `reference` for the arguments.
    """
    return _create_reference_field(
        description, StoredReference(ReferenceKind.PARENT, listed_as, list_description)
    )


def owner(
    description: str, *, listed_as: str | None = None, list_description: str | None = None
) -> Any:
    """Declare a reference to the rep who owns the record. It defaults to the record's creator.

    Only the owner, the owner's direct and indirect managers, and admins can write the record. The
    same applies to reads unless the type is `public`. See `reference` for the arguments.
    """
    kind = ReferenceKind.PRIVATE_OWNER
    return _create_reference_field(description, StoredReference(kind, listed_as, list_description))


def reference(
    description: str, *, listed_as: str | None = None, list_description: str | None = None
) -> Any:
    """Declare a reference that grants no access. Every rep must be able to read the target type.

    A nullable reference to the declaring type forms a hierarchy: writes reject a cycle, and the
    type gets the field `root`.

    Args:
        description: The GraphQL description of the field.
        listed_as: The name of the reverse connection on the target type. Defaults to the plural
            of the declaring type.
        list_description: The GraphQL description of the reverse connection.
    """
    return _create_reference_field(
        description, StoredReference(ReferenceKind.NON_OWNING, listed_as, list_description)
    )


def _create_reference_field(description: str, options: StoredReference) -> Any:
    return strawberry.field(description=description, metadata={STORED_KEY: options})


def build_model(types: Sequence[type] = ()) -> Model:
    """Build the model of the built-in types and `types`.

    Raise TypeError if a declaration is invalid.
    """
    return Model(build_structs(types))
