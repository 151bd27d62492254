"""Salesforce ids, which have 15 characters, or 18 with a suffix that encodes their letter case.

An id may follow a prefix that ends in a delimiter, as `feed --id-prefix sf:` stores it.
"""

import re
from functools import lru_cache

_SHORT_LENGTH = 15
_SALESFORCE_ID = re.compile(r"(.*[^A-Za-z0-9])?([A-Za-z0-9]{15})([A-Z0-5]{3})?")
# Translates an uppercase letter to "1" and any other character to "0".
_CAPITALS_AS_BITS = bytes(ord("0") + chr(code).isupper() for code in range(256))
_BASE_32 = "ABCDEFGHIJKLMNOPQRSTUVWXYZ012345"


@lru_cache(maxsize=4096)
def get_alternate_form(external_id: str) -> str | None:
    """Return the long form of a short id, the short form of a long id, or else None."""
    match = len(external_id) >= _SHORT_LENGTH and _SALESFORCE_ID.fullmatch(external_id)
    if not match:
        return None
    # Each suffix character encodes the case of five characters, with the first as the lowest bit.
    bits = int(match[2].encode().translate(_CAPITALS_AS_BITS)[::-1], 2)
    suffix = _BASE_32[bits & 31] + _BASE_32[bits >> 5 & 31] + _BASE_32[bits >> 10]
    if match[3] is None:
        return external_id + suffix
    return external_id.removesuffix(suffix) if match[3] == suffix else None


def normalize_id(external_id: str) -> str:
    """Return the short form of a Salesforce id, or any other `external_id` unchanged."""
    if len(external_id) > _SHORT_LENGTH:
        return min(external_id, get_alternate_form(external_id) or external_id, key=len)
    return external_id
