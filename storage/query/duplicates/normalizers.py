"""Converts emails, websites, phone numbers and names to the keys by which duplicates match.

Each `Normalizer` is declared once, as data. `normalize_value` applies it to one string, and
`bulk_normalization.py` to an array. So the patterns use only syntax that `re` and RE2 share.
"""

import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from salesgraph.storage.model import search_terms, sort_keys

# In folded text: a letter or digit of any script, and any other character.
_ALPHANUMERIC = r"[^\x00-/:-`{-\x7f]"
_SEPARATOR = r"[\x00-/:-`{-\x7f]"
_ASCII_SEPARATORS = "".join(re.findall(_SEPARATOR, bytes(range(128)).decode()))

# These also match with dots or a slash between their letters, as in `S.A.` and `A/S`.
_LEGAL_ABBREVIATIONS = (
    "ab ag aps as asa bhd bv bvba cia co corp cv eurl ev gbr gmbh inc kft kg kgaa kk llc llp lp "
    "ltd ltda lda mbh nv ohg oy oyj plc pllc pte pty pvt sa sab sarl sas sasu sdn se sl slu snc "
    "spa sprl srl sro ug ulc zrt"
)
_LEGAL_PHRASES = (
    "(?:and )?company",
    "and co",
    "aktiengesellschaft",
    "corporation",
    "incorporated",
    "(?:private |public )?limited(?: liability)?",
    r"s\.?a r\.?l",
    r"de c\.? ?v",
    r"sp\.? ?z ?o\.? ?o",
)
_LEGAL_FORM = "(?:{})".format(
    "|".join([*map(r"(?:\. ?|/)?".join, _LEGAL_ABBREVIATIONS.split()), *_LEGAL_PHRASES])
)
# Up to three forms, as in `GmbH & Co. KG`. Unbounded repetition would be quadratic in `re`.
_LEGAL_SUFFIX = (
    f"{_SEPARATOR}(?:{_LEGAL_FORM}{_SEPARATOR}{{1,4}}){{0,2}}{_LEGAL_FORM}{_SEPARATOR}*$"
)
# Chinese and Japanese legal forms need no separator, and can precede the name.
_UNSPACED_LEGAL_FORM = "株式会社|有限会社|合同会社|(?:股份)?有限(?:责任)?公司"


@dataclass(frozen=True)
class Normalizer:
    """The steps from a stored value to its key, in the order in which they apply."""

    fold: Callable[[str], str]
    # Each pattern's matches are removed.
    removed_patterns: tuple[str, ...] = ()
    # These must be ASCII.
    removed_characters: str = ""
    # A result that does not contain this pattern is a placeholder such as `n/a`, and has no key.
    required_pattern: str = _ALPHANUMERIC

    @cached_property
    def _removed_regexes(self) -> list[re.Pattern[str]]:
        return [re.compile(pattern, re.DOTALL) for pattern in self.removed_patterns]

    @cached_property
    def _required_regex(self) -> re.Pattern[str]:
        return re.compile(self.required_pattern)

    @cached_property
    def _deletion_table(self) -> dict[int, int | None]:
        return str.maketrans("", "", self.removed_characters)

    def normalize_value(self, value: str | None) -> str | None:
        """Return the key of `value`, or None if `value` matches nothing."""
        if value is None:
            return None
        key = self.fold(value)
        for regex in self._removed_regexes:
            key = regex.sub("", key)
        key = key.translate(self._deletion_table)
        return key if self._required_regex.search(key) else None


def _fold_name(name: str) -> str:
    # Unicode normalization would turn these symbols into letters.
    return search_terms.normalize_text(name.replace("™", " ").replace("℠", " "))


def _fold_phone(phone: str) -> str:
    return search_terms.normalize_text(phone).encode("ascii", "ignore").decode()


EMAIL = Normalizer(
    sort_keys.fold_case,
    removed_patterns=(r"^.*<(?:mailto:)?|^\s*mailto:|>.*",),
    removed_characters=string.whitespace,
    required_pattern=f"^[^@]+@[^@]*{_ALPHANUMERIC}",
)
WEBSITE = Normalizer(
    sort_keys.fold_case,
    removed_patterns=(
        # The scheme, which may be mistyped, the credentials, and `www.`.
        r"^\s*(?:https?[:/][:/\\]*|[a-z]*:?//)?(?:[^/?#\s]*@)?(?:www\.)?",
        # A final dot, the port, the path, the query, the fragment, and any further text.
        r"\.?(?:[:/\\?#,;\s].*|$)",
    ),
    required_pattern=rf"{_ALPHANUMERIC}\.{_ALPHANUMERIC}",
)
PHONE = Normalizer(
    _fold_phone,
    removed_characters=_ASCII_SEPARATORS + string.ascii_lowercase,
    required_pattern="[1-9]",
)
PERSON_NAME = Normalizer(_fold_name, removed_characters=_ASCII_SEPARATORS)
COMPANY_NAME = Normalizer(
    _fold_name,
    removed_patterns=(_LEGAL_SUFFIX, _UNSPACED_LEGAL_FORM),
    removed_characters=_ASCII_SEPARATORS,
)
