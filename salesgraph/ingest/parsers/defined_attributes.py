"""Parse the column of an attribute that has a field definition. The write validates the result."""

from datetime import tzinfo

from salesgraph.errors import quote_value
from salesgraph.ingest.options import AttributeType, FeedOptions
from salesgraph.ingest.parsers import cells
from salesgraph.ingest.parsers.attributes import AttributeParser
from salesgraph.storage.model.records import FieldDefinition, FieldType
from salesgraph.storage.model.sort_keys import fold_case

_ATTRIBUTE_TYPES = {
    FieldType.NUMBER: AttributeType.NUMBER,
    FieldType.BOOLEAN: AttributeType.BOOLEAN,
    FieldType.DATE: AttributeType.DATE,
}


class DefinedAttributeParser(AttributeParser):
    """Parses cells by the type of `definition`, and converts option labels to option values."""

    def __init__(
        self, definition: FieldDefinition, is_json: bool, options: FeedOptions, org_zone: tzinfo
    ) -> None:
        attribute_type = _ATTRIBUTE_TYPES.get(definition.type, AttributeType.TEXT)
        super().__init__((definition.key,), attribute_type, None, is_json, options, org_zone)
        # Unlike a type from `--map`, a definition does not convert a sheet's unedited cells.
        self.has_explicit_type = False
        self._field_type = definition.type
        # A value takes precedence over another option's equal label.
        self._values_by_text = {option.label: option.value for option in definition.options}
        self._values_by_text |= {option.value: option.value for option in definition.options}
        self._values_by_folded_text = _index_unambiguous_texts(
            [(fold_case(text), value) for text, value in self._values_by_text.items()]
        )

    def parse_cell(self, cell: object) -> object:
        if self._field_type is FieldType.MULTI_CHOICE:
            return self._parse_choices(cell)
        if self._field_type is FieldType.CHOICE:
            text = cells.parse_text(cell)
            return text and self._parse_choice(text)
        return super().parse_cell(cell)

    def describe_type(self) -> str:
        return f"{self._field_type}, by its field definition"

    def _find_value(self, text: str) -> str | None:
        return self._values_by_text.get(text) or self._values_by_folded_text.get(fold_case(text))

    def _parse_choice(self, text: str) -> str:
        """Return the option value for `text`, or `text` if it matches no option."""
        value = self._find_value(text)
        if value is None and cells.is_placeholder(text):
            raise cells.UnreadableCellError(f"{quote_value(text)} stands for no value.")
        return value or text

    def _parse_choices(self, cell: object) -> list[object] | None:
        if not isinstance(cell, list):
            text = cells.parse_text(cell)
            if not text:
                return None
            # An export writes an empty list as JSON.
            if text == "[]":
                return []
            # An option's label may contain a separator.
            if self._find_value(text) or cells.is_placeholder(text):
                return [self._parse_choice(text)]
        choices = cells.parse_tags(cell)
        if not all(isinstance(choice, str) for choice in choices):
            return choices
        return list(dict.fromkeys(self._find_value(choice) or choice for choice in choices))


def _index_unambiguous_texts(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Return the (text, value) `pairs` as a dict, without the texts that have several values."""
    values_by_text = dict(pairs)
    ambiguous_texts = {text for text, value in pairs if values_by_text[text] != value}
    return {text: value for text, value in pairs if text not in ambiguous_texts}
