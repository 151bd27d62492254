"""The names that files use for a type's fields and values, from profiles and from the model."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from enum import EnumType
from functools import cache
from importlib.resources import files
from itertools import islice, product
from typing import Any

from salesgraph.errors import BadInputError
from salesgraph.ingest.mapping.fields import FeedFields, ReferenceLookup
from salesgraph.ingest.options import Profile
from salesgraph.ingest.profiles import load_profile
from salesgraph.spreadsheets.columns import ID_HEADER
from salesgraph.storage.model.records import Stage
from salesgraph.storage.model.types import RecordType

COMMON_PROFILE = "common.toml"
# The key in `synonyms.Stage` of the statuses for which the stage column applies.
OPEN_STATUS = "OPEN"
# The keys of `terms`, besides the keys of the record types.
_GENERAL_TERMS = ("owner", "currency", "actualCloseDate")
# The maximum number of names that one pattern, such as `{Billing|Mailing} City`, expands to.
MAX_EXPANSIONS = 1000
_ALTERNATIVES = re.compile(r"\{([^{}]*)\}")


def normalize_name(name: str) -> str:
    """Return `name` case-folded, without whitespace and punctuation."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(character for character in folded if character.isalnum())


@cache
def load_product_profiles(plural: str) -> list[Profile]:
    """Return the packaged profiles for the type `plural`, starting with the common one."""
    paths = (files("salesgraph.ingest.mapping") / "products").iterdir()
    return [
        profile
        for path in sorted(paths, key=lambda path: (path.name != COMMON_PROFILE, path.name))
        # A type's section extends the top level, so its names follow the general ones.
        for profile in reversed(load_profile(path, plural))
    ]


class Synonyms:
    """The normalized headers and values that are recognized for the type of `fields`.

    Those of `user_profiles` take precedence over the packaged ones.
    """

    def __init__(self, fields: FeedFields, user_profiles: Sequence[Profile]) -> None:
        self._fields = fields
        self._user_profiles = user_profiles
        self._product_profiles = load_product_profiles(fields.record_type.plural)
        # In priority order.
        self._profiles = [*user_profiles, *self._product_profiles]
        for profile in user_profiles:
            _validate_keys(profile, fields)
        type_names = self._get_type_names(fields.record_type)
        # A Salesforce report repeats the type name: `Account: Account Name`.
        self._prefixes = ["", *type_names, *(name + name for name in type_names)]
        # The headers of each field, in priority order.
        self.headers_by_field = self._build_headers()
        # The headers of a currency column that applies to every amount.
        self.currency_headers = self._add_prefixes(self._get_names("terms", "currency"))
        # The headers of columns that replace a field's cell if the row's stage is WON.
        self.won_headers = {
            field: self._add_prefixes(self._get_names("won_headers", field))
            for profile in self._profiles
            for field in profile.won_headers
        }
        # Case-folded but not normalized, because they resemble known headers.
        self.ignored_headers = {
            header.casefold() for profile in self._profiles for header in profile.ignored_headers
        }
        # Each date that can be split into columns, with its year, month and day headers.
        self.date_parts = [
            (field, [normalize_name(header) for header in headers])
            for profile in self._profiles
            for field, alternatives in profile.date_parts.items()
            for headers in alternatives
        ]
        # A `Stage` value or `OPEN_STATUS`, by normalized text.
        self.stages = self.build_value_table(Stage) | {
            normalize_name(stage): stage.value for stage in Stage
        }

    def build_value_table(self, value_type: Any) -> dict[str, str]:
        """Return the value of each synonym of `value_type`, which is an enum or `bool`."""
        return {
            name: value
            for profile in reversed(self._profiles)
            for value, names in profile.synonyms.get(_get_type_name(value_type), {}).items()
            for name in _expand_names(names)
        }

    def is_actual_close_date(self, header: str) -> bool:
        """Return whether `header` denotes an actual close date, never an expected one."""
        return normalize_name(header).endswith(tuple(self._get_names("terms", "actualCloseDate")))

    def _get_names(self, table_name: str, key: str) -> list[str]:
        """Return the names at `key` in every profile's table `table_name`, in priority order."""
        user_names, product_names = (
            _merge_in_order(
                _expand_names(getattr(profile, table_name).get(key, ())) for profile in profiles
            )
            for profiles in (self._user_profiles, self._product_profiles)
        )
        return list(dict.fromkeys(user_names + product_names))

    def _add_prefixes(self, names: list[str]) -> list[str]:
        return [prefix + name for name in names for prefix in self._prefixes]

    def _build_headers(self) -> dict[str, list[str]]:
        # A custom field's name takes precedence over another field's synonym.
        field_names = {normalize_name(field) for field in self._fields.stored}
        # A header that a user's profile assigns to a field is no other field's synonym.
        user_fields_by_name = {
            name: field
            for profile in reversed(self._user_profiles)
            for field, names in profile.headers.items()
            for name in _expand_names(names)
        }
        headers_by_field = {}
        for field, synonyms in self._collect_synonyms().items():
            own_name = normalize_name(field)
            names = [name for name in synonyms if name == own_name or name not in field_names]
            if own_name not in names:
                names.insert(0, own_name)
            user_names = [name for name, target in user_fields_by_name.items() if target == field]
            headers_by_field[field] = self._add_prefixes(user_names) + [
                header for header in self._add_prefixes(names) if header not in user_fields_by_name
            ]
        headers_by_field[ID_HEADER] = [normalize_name(ID_HEADER)]
        return headers_by_field

    def _collect_synonyms(self) -> dict[str, list[str]]:
        fields = self._fields
        record_type = fields.record_type
        synonyms_by_field = {field: self._get_names("headers", field) for field in fields.names}
        for part in fields.name_parts:
            if names := self._get_names("headers", part):
                synonyms_by_field[part] = names
        synonyms_by_field["name"] += self._get_type_names(record_type)
        for field in fields.amounts:
            synonyms_by_field[field].append(normalize_name(field + "amount"))
        if record_type.money_field:
            currency_field = record_type.money_field.name + ".currency"
            synonyms_by_field[currency_field] += self._get_names("terms", "currency")
        for lookup in fields.lookups_by_name.values():
            if lookup.target_field.name == "id":
                # Only the exact API name maps to it: Salesforce's `OwnerId` is an external id.
                del synonyms_by_field[lookup.name]
            else:
                synonyms_by_field[lookup.name] += self._get_lookup_names(lookup)
        return synonyms_by_field

    def _get_type_names(self, record_type: RecordType) -> list[str]:
        return [*self._get_names("terms", record_type.key), normalize_name(record_type.key)]

    def _get_lookup_names(self, lookup: ReferenceLookup) -> list[str]:
        """Return the derived headers of `lookup`, such as `ownerid`, `salesagent` or `dealname`."""
        reference = lookup.reference
        stems = [normalize_name(reference.name)]
        if reference.kind.is_rep_owner:
            stems += self._get_names("terms", "owner")
        elif reference.name == reference.target.key:
            stems += self._get_type_names(reference.target)
        target_field = lookup.target_field.name
        suffixes_by_field = {"externalId": ["id"], "name": ["name", "fullname", ""]}
        suffixes = suffixes_by_field.get(target_field, [normalize_name(target_field)])
        return [stem + suffix for suffix in suffixes for stem in stems]


def _expand_names(patterns: Iterable[str]) -> list[str]:
    """Return the normalized names of `patterns`, in which `{a|b}` stands for each alternative."""
    names = []
    for pattern in patterns:
        parts = _ALTERNATIVES.split(pattern)
        choices = [part.split("|") if index % 2 else [part] for index, part in enumerate(parts)]
        combinations = list(islice(product(*choices), MAX_EXPANSIONS + 1))
        if len(combinations) > MAX_EXPANSIONS:
            raise BadInputError(f"The pattern {pattern} expands to over {MAX_EXPANSIONS} names.")
        names += [normalize_name("".join(combination)) for combination in combinations]
    return [name for name in names if name]


def _merge_in_order(name_lists: Iterable[list[str]]) -> list[str]:
    """Merge `name_lists`. New names go before the next known name of their list, or at the end."""
    merged: list[str] = []
    for names in name_lists:
        new_names: list[str] = []
        for name in dict.fromkeys(names):
            if name in merged:
                index = merged.index(name)
                merged[index:index] = new_names
                new_names = []
            else:
                new_names.append(name)
        merged += new_names
    return merged


def _get_type_name(value_type: Any) -> str:
    return "Boolean" if value_type is bool else str(value_type.__name__)


def _validate_keys(profile: Profile, fields: FeedFields) -> None:
    """Raise if a table of `profile` has a key that no type of the model defines."""

    def check_keys(path: str, keys: Iterable[str], choices: Iterable[str]) -> None:
        choices = list(dict.fromkeys(choices))
        for key in keys:
            if key not in choices:
                raise BadInputError(
                    f"{profile.source}{path}.{key}: Unknown key. Choose from {', '.join(choices)}."
                )

    model = fields.record_type.model
    all_fields = [FeedFields(record_type) for record_type in model.listable_types]
    field_names = [name for each in (fields, *all_fields) for name in each.names + each.name_parts]
    check_keys("headers", profile.headers, field_names)
    check_keys("won-headers", profile.won_headers, field_names)
    check_keys("date-parts", profile.date_parts, field_names)
    check_keys("terms", profile.terms, [*model.types, *_GENERAL_TERMS])
    values_by_type = {"Boolean": ["true", "false"]} | {
        _get_type_name(field.type): [member.value for member in field.type]  # type: ignore[var-annotated]
        for each in all_fields
        for field in each.stored.values()
        if isinstance(field.type, EnumType)
    }
    values_by_type["Stage"].append(OPEN_STATUS)
    check_keys("synonyms", profile.synonyms, values_by_type)
    for type_name, synonyms in profile.synonyms.items():
        check_keys(f"synonyms.{type_name}", synonyms, values_by_type[type_name])
