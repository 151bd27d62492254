"""Map the columns whose headers are the keys or labels of the org's field definitions."""

from collections.abc import Iterable

from salesgraph.ingest.mapping.synonyms import normalize_name
from salesgraph.storage.model.records import FieldDefinition
from salesgraph.storage.query.expressions import Attribute


class DefinedFields:
    """The field definitions of one record type, by feed field name, such as `attributes.tier`."""

    def __init__(self, definitions: Iterable[FieldDefinition]) -> None:
        self.definitions = {
            Attribute((definition.key,)).name: definition for definition in definitions
        }
        self._fields_by_exact_header: dict[str, list[str]] = {}
        self._fields_by_normalized_header: dict[str, list[str]] = {}
        for field, definition in self.definitions.items():
            self._fields_by_exact_header.setdefault(definition.name, []).append(field)
            headers = {normalize_name(definition.key), normalize_name(definition.name)} - {""}
            for header in headers:
                self._fields_by_normalized_header.setdefault(header, []).append(field)
        # A key is unique, so it takes precedence over an equal label.
        for field, definition in self.definitions.items():
            self._fields_by_exact_header[definition.key] = [field]

    @property
    def normalized_headers(self) -> Iterable[str]:
        return self._fields_by_normalized_header.keys()

    def find_fields(self, header: str) -> list[str]:
        """Return the fields that match `header` exactly, or else after normalization."""
        exact_fields = self._fields_by_exact_header.get(header)
        return exact_fields or self._fields_by_normalized_header.get(normalize_name(header), [])

    def assign_columns(self, unassigned: dict[int, str], columns: dict[str, int]) -> None:
        """Add to `columns` each header in `unassigned` that matches exactly one definition."""
        for index, header in unassigned.items():
            fields = self.find_fields(header)
            if len(fields) == 1:
                columns.setdefault(fields[0], index)
