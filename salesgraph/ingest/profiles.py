"""Load feed profiles: users' TOML files, and those in `mapping/products`."""

import json
import tomllib
from collections.abc import Collection, Iterable
from dataclasses import fields, replace
from difflib import get_close_matches
from importlib.resources.abc import Traversable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from salesgraph.errors import BadInputError, quote_value
from salesgraph.ingest.options import Profile, get_profile_key

_PROFILE_ADAPTER = TypeAdapter(Profile)
_KEYS = [get_profile_key(field.name) for field in fields(Profile) if field.name != "source"]


def load_profile(path: Traversable, plural: str, plurals: Collection[str] = ()) -> list[Profile]:
    """Return the file's section for the type `plural`, if any, followed by its top level.

    Every section is validated. If `plurals` is not empty, a section's name must be in it.
    """
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise BadInputError(f"{path}: Cannot read the profile as TOML: {error}") from None
    sections = {
        key: _parse_section(document.pop(key), f"{path}: {key}.", ())
        for key, value in list(document.items())
        if key not in _KEYS and isinstance(value, dict) and (not plurals or key in plurals)
    }
    top_level = _parse_section(document, f"{path}: ", plurals)
    return [sections[plural], top_level] if plural in sections else [top_level]


def _parse_section(table: dict[str, Any], source: str, section_names: Collection[str]) -> Profile:
    for key in table:
        if key not in _KEYS:
            choices = [*_KEYS, *section_names]
            suggestions = get_close_matches(key, choices, n=1)
            hint = f"Did you mean {suggestions[0]}?" if suggestions else ""
            hint = hint or f"Choose from {', '.join(choices)}."
            raise BadInputError(f"{source}{key}: Unknown key. {hint}")
    for key, parse_options in ("map", parse_map_options), ("value", parse_value_options):
        options = table.get(key)
        if isinstance(options, list):
            table[key] = parse_options(map(str, options), source + key)
    if isinstance(table.get("map"), dict):
        table["map"] = {
            header: names if isinstance(names, list) else [names]
            for header, names in table["map"].items()
        }
    try:
        # Strict validation builds dataclasses and enums only from JSON.
        profile = _PROFILE_ADAPTER.validate_json(json.dumps(table, default=str), strict=True)
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(part for part in detail["loc"] if isinstance(part, str))
        message = detail["msg"].replace("an object", "a table")
        raise BadInputError(
            f"{source}{key}: {message}, not {quote_value(detail['input'])}."
        ) from None
    return replace(profile, source=source)


def parse_map_options(options: Iterable[str], label: str = "--map") -> dict[str, list[str]]:
    """Return the fields of each header in `options`, which have the form COLUMN=FIELD."""
    fields_by_header: dict[str, list[str]] = {}
    for option in options:
        header, _, field = option.rpartition("=")
        if not header.strip():
            raise BadInputError(f"{label} takes COLUMN=FIELD, not {quote_value(option)}.")
        fields_by_header.setdefault(header.strip(), []).append(field)
    return fields_by_header


def parse_value_options(
    options: Iterable[str], label: str = "--value"
) -> dict[str, dict[str, str]]:
    """Return the replacements by field and text in `options`, of the form FIELD:TEXT=VALUE."""
    replacements: dict[str, dict[str, str]] = {}
    for option in options:
        field, _, rest = option.partition(":")
        text, equals, value = rest.rpartition("=")
        if not equals:
            raise BadInputError(f"{label} takes FIELD:TEXT=VALUE, not {quote_value(option)}.")
        replacements.setdefault(field.strip(), {})[text] = value
    return replacements
