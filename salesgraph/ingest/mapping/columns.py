"""Map a file's columns to record fields."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from salesgraph.errors import BadInputError, quote_value
from salesgraph.ingest.mapping.defined_columns import DefinedFields
from salesgraph.ingest.mapping.fields import ATTRIBUTE_PREFIX, FeedFields
from salesgraph.ingest.mapping.synonyms import Synonyms, normalize_name
from salesgraph.ingest.options import AttributeType, FeedOptions, Profile
from salesgraph.ingest.parsers import cells, currencies
from salesgraph.spreadsheets.columns import ID_HEADER, METADATA_FIELDS

# Fields that can have several columns. Each row uses its first non-empty cell among them.
_FIELDS_WITH_FALLBACKS = ("email", "phone", "closeDate")
# Pipedrive and Dynamics leave a closed deal in its last stage, and close it in a status column.
# This maps a field to the header suffix of such an override column.
_OVERRIDE_SUFFIXES = {"stage": "status"}


class _ColumnMapping(NamedTuple):
    """One `--map` option, or one entry of a profile's `map`."""

    header: str
    # An empty field skips the column.
    field: str
    # Identifies the option or the profile's key in error messages.
    label: str


class ColumnLayout(NamedTuple):
    """The column indexes for each field."""

    columns: dict[str, int]
    # Columns to use if the field's own cell is empty, in priority order.
    fallback_columns: dict[str, list[int]]
    # The year and month columns of a date whose own column may contain only the day.
    date_parts: dict[str, list[int]]
    # The column whose value can override the field's own column.
    override_columns: dict[str, int]
    # The column that replaces the field's own if the row's stage is WON.
    won_columns: dict[str, int]
    # The indexes of the columns that `--map COLUMN=` skips.
    skipped_indexes: set[int]
    # The defined fields that have no column because a built-in field has the same header.
    shadowed_columns: dict[str, int]


class ColumnMapper:
    """Maps columns to fields by their headers.

    `--map` takes precedence over the known headers, and can map one column to several fields.
    The known headers take precedence over the keys and labels in `defined_fields`.
    """

    def __init__(
        self, fields: FeedFields, defined_fields: DefinedFields, options: FeedOptions
    ) -> None:
        self.fields = fields
        self.defined_fields = defined_fields
        self.synonyms = Synonyms(fields, options.profiles)
        self._headers_by_field = self.synonyms.headers_by_field
        self._reference_fields = [reference.field.name for reference in fields.lookups_by_reference]
        # The attribute types that `--map` specifies, by field.
        self.explicit_types: dict[str, AttributeType] = {}
        self._column_mappings: list[_ColumnMapping] = []
        # Replacement values from `--value`: by field, then by case-folded cell text.
        self.translations: dict[str, dict[str, str]] = {}
        # The fields in the command line's `--value` options. A profile's need not have a column.
        self._translated_fields: list[str] = []
        for profile in options.profiles:
            self._add_column_mappings(profile)
            self._add_translations(profile)
        self._known_headers = {normalize_name(mapping.header) for mapping in self._column_mappings}
        for headers in self._headers_by_field.values():
            self._known_headers.update(headers)
        self._known_headers.update(defined_fields.normalized_headers)

    def score_header(self, row: Sequence[object]) -> int:
        """Return the number of known headers in `row`."""
        normalized_cells = {normalize_name(cell) for cell in row if isinstance(cell, str)}
        return len(normalized_cells & self._known_headers)

    def build_layout(self, headers: list[str], first_rows: list[list[Any]]) -> ColumnLayout:
        """Map `headers` to fields. `first_rows` is a sample used to detect honorific columns."""
        # Each stage removes the columns that it assigns from `unassigned` or `indexes`.
        unassigned = dict(enumerate(headers))
        columns = self._assign_mapped_columns(unassigned, headers)
        mapped_fields = set(columns)
        skipped_indexes = set(range(len(headers))) - unassigned.keys() - set(columns.values())
        self._assign_exact_headers(unassigned, columns)
        indexes: dict[str, int] = {}
        for index, header in unassigned.items():
            normalized_header = normalize_name(header)
            if normalized_header.endswith("title") and _has_honorifics(first_rows, index):
                continue
            if header.casefold() not in self.synonyms.ignored_headers:
                indexes.setdefault(normalized_header, index)
        currency_index = self._find_currency_column(indexes)
        self._assign_known_headers(indexes, columns)
        for field in self.fields.amounts:
            if field not in columns:
                self._assign_amount_with_currency(field, indexes, columns, headers)
            if field not in columns:
                columns.pop(field + ".currency", None)
            elif currency_index is not None:
                columns.setdefault(field + ".currency", currency_index)
        self._validate_key_column(columns, headers)
        fallback_columns = {
            field: _pop_indexes(indexes, self._headers_by_field[field])
            for field in _FIELDS_WITH_FALLBACKS
            if field in columns and field not in mapped_fields
        }
        fallback_columns = {
            field: fallback_indexes
            for field, fallback_indexes in fallback_columns.items()
            if fallback_indexes
        }
        date_parts = _find_date_part_columns(self.synonyms, indexes, columns, headers)
        override_columns = self._find_override_columns(indexes, columns)
        won_columns = {
            field: index
            for field, won_headers in self.synonyms.won_headers.items()
            if field in columns and field not in mapped_fields and "stage" in columns
            for index in _pop_indexes(indexes, won_headers)[:1]
        }
        used_indexes = {*columns.values(), *override_columns.values(), *won_columns.values()}
        used_indexes.update(*fallback_columns.values(), *date_parts.values())
        shadowed_columns = self._assign_defined_headers(unassigned, used_indexes, columns)
        self._validate_translations(columns, headers)
        return ColumnLayout(
            columns,
            fallback_columns,
            date_parts,
            override_columns,
            won_columns,
            skipped_indexes,
            shadowed_columns,
        )

    def _assign_defined_headers(
        self, unassigned: dict[int, str], used_indexes: set[int], columns: dict[str, int]
    ) -> dict[str, int]:
        """Assign the columns outside `used_indexes` to defined fields. Return the shadowed ones."""
        reserved_headers = METADATA_FIELDS if ID_HEADER in columns else ()
        unused_headers = {
            index: header
            for index, header in unassigned.items()
            if index not in used_indexes and header not in reserved_headers
        }
        self.defined_fields.assign_columns(unused_headers, columns)
        return {
            field: index
            for index, header in unassigned.items()
            if index in used_indexes
            for field in self.defined_fields.find_fields(header)
            if field not in columns
        }

    def _find_currency_column(self, indexes: dict[str, int]) -> int | None:
        """Return the index of a column such as `Currency`, unless a custom field has that name."""
        custom_names = {normalize_name(field) for field in self.fields.stored}
        for header in self.synonyms.currency_headers:
            if header in indexes and header not in custom_names:
                return indexes[header]
        return None

    def _assign_amount_with_currency(
        self, field: str, indexes: dict[str, int], columns: dict[str, int], headers: list[str]
    ) -> None:
        """Assign to `field` the first unassigned column with a header such as `Amount (EUR)`."""
        for normalized_header, index in indexes.items():
            _, remainder = currencies.split_header(headers[index])
            if normalize_name(remainder) in self._headers_by_field[field]:
                columns[field] = indexes.pop(normalized_header)
                return

    def _validate_key_column(self, columns: dict[str, int], headers: list[str]) -> None:
        if columns.keys().isdisjoint([*self.fields.match_fields, *self.fields.name_parts]):
            raise BadInputError(
                f"No column contains the {self.fields.record_type.key}'s id or name, so rows "
                "cannot be matched. Name one, as in --map COLUMN=externalId. "
                f"{_describe_columns(headers)}"
            )

    def _validate_translations(self, columns: dict[str, int], headers: list[str]) -> None:
        """Drop the translations that cannot apply, or raise if they are from the command line."""
        for field, translations in list(self.translations.items()):
            if field in columns or "" in translations:
                continue
            if field in self._translated_fields:
                raise BadInputError(
                    f"--value: no column is mapped to {field}. "
                    f"Name one with --map COLUMN={field}. {_describe_columns(headers)}"
                )
            del self.translations[field]

    def _find_override_columns(
        self, indexes: dict[str, int], columns: dict[str, int]
    ) -> dict[str, int]:
        override_columns: dict[str, int] = {}
        for field, suffix in _OVERRIDE_SUFFIXES.items():
            if field in columns:
                override_headers = [
                    header for header in self._headers_by_field[field] if header.endswith(suffix)
                ]
                for index in _pop_indexes(indexes, override_headers):
                    override_columns.setdefault(field, index)
        return override_columns

    def _add_column_mappings(self, profile: Profile) -> None:
        """Add the mappings of `profile`, except for columns and fields that are already mapped."""
        mapped_headers = {normalize_name(mapping.header) for mapping in self._column_mappings}
        mapped_fields = {mapping.field for mapping in self._column_mappings if mapping.field}
        for header, names in profile.map.items():
            label = f"{profile.source}map.{header}" if profile.source else "--map"
            for name in names:
                field, attribute_type = self._parse_map_target(name.strip(), label)
                if normalize_name(header) in mapped_headers or field in mapped_fields:
                    continue
                if attribute_type:
                    self.explicit_types[field] = attribute_type
                mapping = _ColumnMapping(header, field, label)
                if mapping not in self._column_mappings:
                    self._column_mappings.append(mapping)

    def _parse_map_target(self, name: str, label: str) -> tuple[str, AttributeType | None]:
        """Return the field and any attribute type in `name`. An empty field skips the column."""
        attribute_type = None
        if name.startswith(ATTRIBUTE_PREFIX) and ":" in name:
            name, _, type_name = name.rpartition(":")
            attribute_type = _parse_attribute_type(type_name, label)
        return name and self._resolve_field_name(name, label), attribute_type

    def _add_translations(self, profile: Profile) -> None:
        """Add the translations of `profile`, except for texts that are already translated."""
        for name, replacements in profile.value.items():
            label = f"{profile.source}value.{name}" if profile.source else "--value"
            field = self._resolve_field_name(name, label)
            if not profile.source:
                self._translated_fields.append(field)
            self.translations[field] = {
                (cells.parse_text(text) or "").casefold(): value
                for text, value in replacements.items()
            } | self.translations.get(field, {})

    def _resolve_field_name(self, name: str, option: str) -> str:
        """Return the field for `name`, which is a field name in any case or a known header."""
        if _is_attribute(name):
            return name
        fields = list(dict.fromkeys([*self.fields.names, *self._headers_by_field]))
        fields_by_name: dict[str, str] = {}
        for field, headers in self._headers_by_field.items():
            fields_by_name |= dict.fromkeys(headers, field)
        for field in fields:
            fields_by_name[normalize_name(field)] = field
        if normalize_name(name) not in fields_by_name:
            if len(defined_fields := self.defined_fields.find_fields(name)) == 1:
                return defined_fields[0]
            choices = ", ".join([*fields, f"{ATTRIBUTE_PREFIX}KEY"])
            raise BadInputError(
                f"{option}: there is no field {quote_value(name)}. Choose from {choices}."
            )
        return fields_by_name[normalize_name(name)]

    def _assign_mapped_columns(
        self, unassigned: dict[int, str], headers: list[str]
    ) -> dict[str, int]:
        columns: dict[str, int] = {}
        for header, field, label in self._column_mappings:
            index = _find_header_index(header, headers)
            if index is None:
                raise BadInputError(
                    f"{label}: there is no column {quote_value(header)}. "
                    + _describe_columns(headers)
                )
            if field in columns:
                raise BadInputError(f"{label}: two columns are mapped to {field}. Keep one.")
            unassigned.pop(index, None)
            if field:
                columns[field] = index
        return columns

    def _assign_exact_headers(self, unassigned: dict[int, str], columns: dict[str, int]) -> None:
        """Assign the headers that must match exactly: Salesforce's `OwnerId` is an external id."""
        for index, header in list(unassigned.items()):
            if header in self._reference_fields or header.startswith(ATTRIBUTE_PREFIX):
                del unassigned[index]
                columns.setdefault(header, index)

    def _assign_known_headers(self, indexes: dict[str, int], columns: dict[str, int]) -> None:
        for field, headers in self._headers_by_field.items():
            for header in headers:
                if header in indexes and field not in columns:
                    columns[field] = indexes.pop(header)


def _is_attribute(name: str) -> bool:
    return name.startswith(ATTRIBUTE_PREFIX) and all(name.split("."))


def _pop_indexes(indexes: dict[str, int], headers: list[str]) -> list[int]:
    return [indexes.pop(header) for header in headers if header in indexes]


def _find_date_part_columns(
    synonyms: Synonyms, indexes: dict[str, int], columns: dict[str, int], headers: list[str]
) -> dict[str, list[int]]:
    date_parts = {}
    for field, (year, month, day) in synonyms.date_parts:
        has_day_column = field in columns and normalize_name(headers[columns[field]]) == day
        if has_day_column and year in indexes and month in indexes:
            date_parts[field] = _pop_indexes(indexes, [year, month])
    return date_parts


def _has_honorifics(rows: list[list[Any]], index: int) -> bool:
    """Return whether most non-empty cells in column `index` are honorifics, such as Mrs. or Dr."""
    texts = [row[index] for row in rows if index < len(row) and isinstance(row[index], str)]
    filled_texts = [text for text in texts if text.strip()]
    return sum(cells.is_honorific(text) for text in filled_texts) > len(filled_texts) / 2


def _parse_attribute_type(name: str, label: str) -> AttributeType:
    try:
        return AttributeType(name.strip().lower())
    except ValueError:
        choices = ", ".join(AttributeType)
        raise BadInputError(
            f"{label}: there is no type {quote_value(name)}. Choose from {choices}."
        ) from None


def _find_header_index(target_header: str, headers: list[str]) -> int | None:
    """Return the index of the first exact match, or else of the first normalized match."""
    for index, header in enumerate(headers):
        if header == target_header:
            return index
    for index, header in enumerate(headers):
        if normalize_name(header) == normalize_name(target_header):
            return index
    return None


def _describe_columns(headers: list[str]) -> str:
    return f"The columns are {', '.join(quote_value(header) for header in headers)}."
