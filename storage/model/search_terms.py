"""Tokenization for full-text search: the indexed terms of a text, and the words of a query.

A query word matches terms by prefix. So every other form that should match is indexed as an extra
term: `odell` for O'Dell, each suffix in a script without spaces, and a reversed phone number.
"""

import re
import unicodedata
from collections.abc import Iterator

from salesgraph.storage.model import sort_keys

# Part of the fingerprint of every word index. Increment it when the terms of any text change.
VERSION = 3
# Query words are truncated to this. A term has one more character, to show that it is longer.
MAX_WORD_LENGTH = 40
# After this many characters, only words are indexed: no compounds, suffixes or phone numbers.
MAX_ANALYZED_LENGTH = 500
MIN_PHONE_SUFFIX_DIGITS = 3
# A number with fewer digits is assumed to have no country code or trunk prefix.
MIN_FULL_NUMBER_DIGITS = 8
# The prefix of a reversed number, which turns a suffix match into a prefix match.
_REVERSED_MARK = "<"

_UNSPACED = (
    "\u0e00-\u0eff"  # Thai and Lao
    "\u1000-\u109f\u1780-\u17ff"  # Myanmar and Khmer
    "\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua980-\ua9df"  # Tai scripts, Balinese and Javanese
    "\u1100-\u11ff\ua960-\ua97f\ud7b0-\ud7ff"  # Hangul, which folding decomposes
    "\u3005-\u3007\u3040-\u31ff"  # Kana and Bopomofo
    "\u3400-\ua48f\uf900-\ufaff\U00020000-\U0003ffff"  # Han and Yi
)
# A Hangul syllable's vowel and last consonant, at which no word can begin.
_INSIDE_SYLLABLE = re.compile("[\u1160-\u11ff]")
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
# `\w` does not match combining marks, so each match of this pattern is classified individually.
_MARK_OR_SEPARATOR = re.compile(r"[^\w\x00-\x7f]")
_OTHER_DIGIT = re.compile(r"[^\D0-9]")

# These patterns apply to the result of `normalize_text`, in which every separator is ASCII.
_LETTER = r"[^\x00-/:-`{-\x7f]"
_WORD = re.compile(f"{_LETTER}+")
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
# Sequences of words that are also written as one word.
_COMPOUNDS = [
    *(
        re.compile(f"(?<!{_LETTER}){_LETTER}++(?:{separator}{_LETTER}++)+")
        for separator in ("['&]", "['-]", f"{_PUNCTUATION.pattern}++")
    ),
    re.compile(f"(?<![{_UNSPACED}])[{_UNSPACED}]++(?:[ '-]++[{_UNSPACED}]++)+"),
]
_GROUP = f"[0-9]++(?!{_LETTER})"
_NUMBER = re.compile(rf"\+?(?<!{_LETTER}){_GROUP}(?:[ ()./-]++{_GROUP})*")
_PHONE = re.compile(r"\+?[0-9](?:[ ()./-]*+[0-9])*+")
_DIGITS = re.compile("[0-9]+")
# The prefix that is dialled before a national number. No country code is a prefix of another, and
# those that are not listed here have three digits.
_DIALLING_PREFIX = re.compile(
    r"(?:\+|00)(?:[17]|2[07]|3[0-469]|4[013-9]|5[1-8]|6[0-6]|8[1246]|9[0-58]|...)|0|1(?=.{10}$)"
)


def extract_terms(text: str) -> list[str]:
    """Return the distinct terms of `text`, starting with its first word."""
    text = normalize_text(text)
    is_ascii = text.isascii()
    if is_ascii and text.isalnum():
        # Fast path for a single ASCII word, such as most external ids.
        return [text[: MAX_WORD_LENGTH + 1]]
    terms = _WORD.findall(text)
    if not is_ascii or _PUNCTUATION.search(text):
        analyzed_text = text[:MAX_ANALYZED_LENGTH]
        compounds = [
            _join_words(compound)
            for pattern in _COMPOUNDS
            for compound in pattern.findall(analyzed_text)
        ]
        terms += compounds
        if not is_ascii:
            terms += _iter_unspaced_suffixes(" ".join([analyzed_text, *compounds]))
    if len(text) > MAX_WORD_LENGTH:
        terms = [term[: MAX_WORD_LENGTH + 1] for term in terms]
    return list(dict.fromkeys(terms))


def extract_phone_terms(text: str) -> list[str]:
    """Return the terms of each phone number: its digits from each group on, and all reversed."""
    terms = []
    for number in _PHONE.findall(normalize_text(text[:MAX_ANALYZED_LENGTH])):
        groups = _split_digit_groups(number)
        terms += ["".join(groups[start:]) for start in range(len(groups))]
        terms += _strip_dialling_prefix(number, "".join(groups))
        terms.append(_REVERSED_MARK + "".join(groups)[::-1])
    return list(dict.fromkeys(term[: MAX_WORD_LENGTH + 1] for term in terms))


def parse_search_words(search: str) -> list[tuple[str, ...]]:
    """Return the variants of each word in `search`. One variant must be a prefix of a term.

    Each part of `o'dell` has the variant `odell`, and each digit group has its complete number.
    """
    text = normalize_text(search)
    variants = {word.start(): [word[0][:MAX_WORD_LENGTH]] for word in _WORD.finditer(text)}
    for compound, variant in _iter_compounds(text):
        for part in _WORD.finditer(text, compound.start(), compound.end()):
            variants[part.start()].append(variant[:MAX_WORD_LENGTH])
    words = [tuple(dict.fromkeys(word_variants)) for word_variants in variants.values()]
    return list(dict.fromkeys(words))


def _iter_compounds(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Yield each compound word or phone number in `text` with each of its single-word variants."""
    for pattern in _COMPOUNDS:
        for compound in pattern.finditer(text):
            yield compound, _join_words(compound[0])
    for number in _NUMBER.finditer(text):
        digits = "".join(_split_digit_groups(number[0]))
        if len(digits) >= MIN_PHONE_SUFFIX_DIGITS:
            for variant in digits, *_strip_dialling_prefix(number[0], digits):
                yield number, variant
                yield number, _REVERSED_MARK + variant[::-1]


def _strip_dialling_prefix(number: str, digits: str) -> list[str]:
    """Return a list of `digits` without the dialling prefix, or an empty list if it has none."""
    dialled = digits
    if number.startswith("+"):
        dialled = "+" + digits
    prefix = _DIALLING_PREFIX.match(dialled)
    if prefix and len(digits) >= MIN_FULL_NUMBER_DIGITS:
        return [dialled[prefix.end() :]]
    return []


def normalize_text(text: str) -> str:
    """Fold `text`, convert digits to ASCII, and make every word separator ASCII."""
    text = sort_keys.fold_text(text)
    if text.isascii():
        return text
    text = _MARK_OR_SEPARATOR.sub(_replace_separator, text)
    text = _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)
    return _UNSPACED_RUN.sub(r" \g<0> ", text)


def _replace_separator(match: re.Match[str]) -> str:
    if _is_combining_mark(match[0]):
        return match[0]
    return "-" if unicodedata.category(match[0]).startswith("P") else " "


def _is_combining_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")


def _join_words(compound: str) -> str:
    return "".join(_WORD.findall(compound))


def _split_digit_groups(number: str) -> list[str]:
    # In +44 (0)20, the zero is dialled only without the country code.
    return _DIGITS.findall(number.replace("(0)", " "))


def _iter_unspaced_suffixes(text: str) -> Iterator[str]:
    for run in _UNSPACED_RUN.findall(text):
        for start, character in enumerate(run):
            if start and not (_is_combining_mark(character) or _INSIDE_SYLLABLE.match(character)):
                yield run[start : start + MAX_WORD_LENGTH + 1]
