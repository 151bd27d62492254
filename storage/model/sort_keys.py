"""Sort keys: order-preserving string encodings, which let Redis compare values exactly.

A sort key starts with a letter for its type. It contains no tab, which ends it in an index entry.
"""

import re
import unicodedata
from decimal import Decimal

NULL = "~"
# Part of the fingerprint of every text index. Increment it when `fold_text` changes.
FOLDING_VERSION = 2
# A positive number's key has this prefix, its exponent plus this bias, and its digits.
POSITIVE_PREFIX = "n2"
EXPONENT_BIAS = 5000

# Each control character maps to two in \x0e-\x1f, which preserves order and eliminates the tab.
_ESCAPES = {code: chr(0x0E + (code >> 4)) + chr(0x10 + (code & 15)) for code in range(0x20)}
# Accents, and the vowel points that Hebrew and Arabic text usually omits.
_ACCENTS = "[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u064b-\u065f\u0670]"
# Soft hyphens, joiners, zero-width spaces, directional marks, variation selectors and fillers.
_INVISIBLE = (
    "[\u00ad\u061c\u0640\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e"
    "\u2060-\u206f\ufe00-\ufe0f\ufeff\U000e0000-\U000e01ef]"
)
_IGNORED = re.compile(f"{_ACCENTS}|{_INVISIBLE}")
_PUNCTUATION_VARIANTS = {
    "'": "`\u02b9\u02bb\u02bc\u02bd\u02be\u02bf\u05f3\u2018\u2019\u201a\u201b\u2032\u2035",
    '"': "\u00ab\u00bb\u02ba\u05f4\u201c\u201d\u201e\u201f\u301d\u301e\u301f",
    "-": "\u058a\u05be\u2010\u2012\u2013\u2014\u2015\u2043\u2212\u2e3a\u2e3b",
}
# The stroked letters and ligatures that Unicode does not decompose.
_LETTER_VARIANTS = {
    "o": "ø",
    "l": "ł",
    "d": "đð",
    "h": "ħ",
    "i": "ı",
    "ae": "æ",
    "oe": "œ",
}
_REPLACEMENTS = {
    ord(variant): replacement
    for replacement, variants in (_PUNCTUATION_VARIANTS | _LETTER_VARIANTS).items()
    for variant in variants
}
_PUNCTUATION_REPLACEMENTS = {
    code: text for code, text in _REPLACEMENTS.items() if text in _PUNCTUATION_VARIANTS
}
_NINES_COMPLEMENT = str.maketrans("0123456789", "9876543210")
_NUMBER = re.compile(r"n([02])(\d{4})(\d+):?", re.ASCII)


def fold_text(text: str) -> str:
    """Remove case, accents and invisible characters from `text`, and unify quotes and dashes."""
    if text.isascii():
        return text.lower().replace("`", "'")
    text = unicodedata.normalize("NFKD", text).casefold()
    # NFKD turns an acute accent that was typed as an apostrophe into a space and an accent.
    text = text.replace(" \u0301", "'")
    return _IGNORED.sub("", text).translate(_REPLACEMENTS)


def fold_text_keeping_accents(text: str) -> str:
    """Fold `text` as `fold_text` does, but preserve its accents and stroked letters."""
    if text.isascii():
        return fold_text(text)
    text = unicodedata.normalize("NFKD", fold_case(text)).replace(" \u0301", "'")
    return re.sub(_INVISIBLE, "", text).translate(_PUNCTUATION_REPLACEMENTS)


def fold_case(text: str) -> str:
    """Case-fold `text` and preserve its accents."""
    return unicodedata.normalize("NFKC", text).casefold()


def escape_text(text: str) -> str:
    return text if text.isprintable() else text.translate(_ESCAPES)


def encode_text(text: str) -> str:
    return "s" + escape_text(text)


def encode_folded_text(text: str) -> str:
    return "s" + escape_text(fold_text(text))


def encode_number(number: Decimal | int | float) -> str:
    """Encode sign, exponent and digits. Negative numbers are complemented to reverse the order."""
    exact = Decimal(float.__repr__(number) if isinstance(number, float) else number)
    if not exact:
        return "n1"
    digits = f"{exact:e}".partition("e")[0].lstrip("-").replace(".", "").rstrip("0")
    magnitude = f"{exact.adjusted() + EXPONENT_BIAS:04}{digits}"
    if exact > 0:
        return POSITIVE_PREFIX + magnitude
    return f"n0{magnitude.translate(_NINES_COMPLEMENT)}:"


def decode_number(sort_key: str) -> float:
    """Invert `encode_number` to the nearest float. Return 0 for any other `sort_key`."""
    match = _NUMBER.fullmatch(sort_key)
    if match is None:
        return 0.0
    sign, exponent, digits = match.groups()
    if sign == "2":
        return float(f"0.{digits}e{int(exponent) - EXPONENT_BIAS + 1}")
    return -decode_number(POSITIVE_PREFIX + (exponent + digits).translate(_NINES_COMPLEMENT))


def encode_json_scalar(value: object) -> str | None:
    """Return the sort key of a JSON scalar, or else None. Different types never compare equal."""
    if isinstance(value, bool):
        return f"b{value:d}"
    if isinstance(value, str):
        return encode_text(value)
    return encode_number(value) if isinstance(value, int | float) else None
