"""Text comparison and search, limited to the strings that the generators produce."""

import re
import string
import unicodedata

_PUNCTUATION_MAP = str.maketrans({"’": "'", "`": "'", "–": "-", "\u200b": "", "\u00ad": ""})
_HAN = "[\u4e00-\u9fff]+"


def fold_text(text):
    normalized = unicodedata.normalize("NFKD", text.casefold()).translate(_PUNCTUATION_MAP)
    return "".join(char for char in normalized if not unicodedata.combining(char))


def matches_search(record, text):
    terms = [term for name in ("name", "email", "externalId") for term in _extract_terms(record.get(name, ""))]
    numbers = re.findall(r"\d+(?: \d+)*", record.get("phone", ""))
    terms += [number[group.start() :].replace(" ", "") for number in numbers for group in re.finditer(r"\d+", number)]
    query_words = _split_words(text)
    return bool(query_words) and all(
        any(term.startswith(spelling[:40]) for term in terms for spelling in (word, *compounds))
        for word, compounds in query_words
    )


def _split_words(text):
    """Return each word with the compounds that it forms with adjacent words, without separators."""
    text = re.sub(_HAN, r" \g<0> ", fold_text(text))
    separators = ["['&]", "['-]", f"[{re.escape(string.punctuation)}]+"]
    patterns = [rf"[^\W_]+({separator}[^\W_]+)+" for separator in separators]
    patterns += [f"{_HAN}( +{_HAN})+", r"\b(?=(\d ?){3})\d+( \d+)+\b"]
    compounds = [compound for pattern in patterns for compound in re.finditer(pattern, text)]
    return [
        (
            word[0],
            [
                re.sub(r"[\W_]", "", compound[0])
                for compound in compounds
                if compound.start() <= word.start() < compound.end()
            ],
        )
        for word in re.finditer(r"[^\W_]+", text)
    ]


def _extract_terms(text):
    terms = [term for word, compounds in _split_words(text) for term in (word, *compounds)]
    return terms + [term[start:] for term in terms if re.fullmatch(_HAN, term) for start in range(len(term))]
