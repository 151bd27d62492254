"""Maps the types of the model to their Strawberry classes, declared fields and descriptions."""

from collections.abc import Sequence
from typing import Any

from strawberry.types.field import StrawberryField

from salesgraph.schema.declarations.structs import ExtensionDeclaration, get_declaration
from salesgraph.schema.types import records
from salesgraph.schema.types.builder import get_graphql_name, get_type_fields, to_words
from salesgraph.schema.types.fields import STORED_KEY
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.types import ROOT, HashType, RecordType, Reference


class OutputTypes:
    """The output types of one graph. `types` are the user's `@record` and `@extend` classes."""

    def __init__(self, model: Model, types: Sequence[type]) -> None:
        self.model = model
        # For each type name, its Strawberry class followed by its extension classes.
        self._classes_by_name: dict[str, list[type]] = {}
        for cls in types:
            declaration = get_declaration(cls)
            if isinstance(declaration, ExtensionDeclaration):
                extended_type = declaration.record_type
                classes = self._classes_by_name.setdefault(extended_type.__name__, [extended_type])
                classes.append(cls)
            else:
                self._classes_by_name[cls.__name__] = [cls]

    def get_output_type(self, hash_type: HashType) -> Any:
        return self._get_classes(hash_type)[0]

    def get_declared_fields(self, hash_type: HashType) -> list[StrawberryField]:
        """Return the fields of the type and its extensions.

        The fields are shared with other graphs, so copy a field before mutating it.
        """
        return [field for cls in self._get_classes(hash_type) for field in get_type_fields(cls)]

    def get_description(self, hash_type: HashType, name: str) -> str:
        """Return the description of the field whose GraphQL name is `name`."""
        field = self._find_declared_field(hash_type, name)
        if field:
            return str(field.description)
        if isinstance(hash_type, RecordType):
            if name == ROOT and hash_type.rooted_hierarchy:
                parent_name = hash_type.rooted_hierarchy.name
                return (
                    f"The {to_words(hash_type.key)} at the top of the `{parent_name}` chain, or "
                    f"this one if it has no `{parent_name}`."
                )
            if name in hash_type.lists:
                return self._describe_list(hash_type.lists[name])
            if name in hash_type.team_lists:
                plural = to_words(hash_type.team_lists[name].source.plural)
                return f"The {plural} owned by the rep or by their direct and indirect reports."
        raise TypeError(
            f"The schema does not declare {hash_type.name}.{name}, which is in the model."
        )

    def _describe_list(self, reference: Reference) -> str:
        field = self._find_declared_field(reference.source, reference.name)
        custom_description = field and getattr(field.metadata[STORED_KEY], "list_description", None)
        plural = to_words(reference.source.plural)
        default_description = f"The visible {plural} whose `{reference.name}` is this record."
        return custom_description or default_description

    def _find_declared_field(self, hash_type: HashType, name: str) -> StrawberryField | None:
        for field in self.get_declared_fields(hash_type):
            if get_graphql_name(field) == name:
                return field
        return None

    def _get_classes(self, hash_type: HashType) -> list[type]:
        if hash_type.name in self._classes_by_name:
            return self._classes_by_name[hash_type.name]
        if not hasattr(records, hash_type.name):
            raise TypeError(f"The schema does not declare {hash_type.name}, which is in the model.")
        return [getattr(records, hash_type.name)]
