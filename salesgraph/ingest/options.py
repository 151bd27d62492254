"""Options of the `feed` command. Each is needed only if it cannot be inferred from the file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar


class DateOrder(StrEnum):
    """The values of `--date-order`: the order of day, month and year in a date."""

    DMY = "dmy"
    MDY = "mdy"
    YMD = "ymd"


class DecimalMark(StrEnum):
    """The values of `--decimal-mark`."""

    POINT = "point"
    COMMA = "comma"


class AttributeType(StrEnum):
    """The types that the values of an attribute column can be parsed as."""

    NUMBER = "number"
    TEXT = "text"
    DATE = "date"
    BOOLEAN = "boolean"


def get_profile_key(name: str) -> str:
    """Return the TOML key of the `Profile` attribute `name`."""
    return name.replace("_", "-")


@dataclass(frozen=True)
class Profile:
    """The options from one source: the command line, a profile's top level, or a type's section.

    None means that the source does not set the option. docs/feeds.md describes each key.
    """

    __pydantic_config__: ClassVar = {"alias_generator": get_profile_key}

    # The text that precedes a key in error messages. It is empty for the command line.
    source: str = ""
    org: str | None = None
    demo: bool | None = None
    dry_run: bool | None = None
    json: bool | None = None
    date_order: DateOrder | None = None
    decimal_mark: DecimalMark | None = None
    encoding: str | None = None
    sheet: str | None = None
    allow_erased: bool | None = None
    overwrite: bool | None = None
    id_prefix: str | None = None
    # The fields of each header. An empty field skips the column.
    map: dict[str, list[str]] = field(default_factory=dict)
    # Replacement values by field, then by cell text.
    value: dict[str, dict[str, str]] = field(default_factory=dict)
    # The remaining attributes define synonyms, which a file need not contain.
    headers: dict[str, list[str]] = field(default_factory=dict)
    won_headers: dict[str, list[str]] = field(default_factory=dict)
    ignored_headers: list[str] = field(default_factory=list)
    date_parts: dict[str, list[tuple[str, str, str]]] = field(default_factory=dict)
    terms: dict[str, list[str]] = field(default_factory=dict)
    synonyms: dict[str, dict[str, list[str]]] = field(default_factory=dict)


@dataclass(frozen=True)
class FeedOptions:
    """The options that control how a file is read, mapped to fields and applied."""

    # The sources of column mappings, value mappings and synonyms, in priority order.
    profiles: Sequence[Profile] = ()
    date_order: DateOrder | None = None
    decimal_mark: DecimalMark | None = None
    encoding: str | None = None
    sheet: str | None = None
    # Whether a row may recreate an erased record.
    allow_erased: bool = False
    # Whether the file's values replace people's edits and deletions.
    overwrite: bool = False
    id_prefix: str = ""
