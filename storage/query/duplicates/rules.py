"""The fields by which the records of each type match."""

from enum import StrEnum
from typing import NamedTuple

from salesgraph.storage.query.duplicates import normalizers
from salesgraph.storage.query.duplicates.normalizers import Normalizer


class DuplicateReason(StrEnum):
    EMAIL = "EMAIL"
    DOMAIN = "DOMAIN"
    PHONE = "PHONE"
    NAME = "NAME"


class MatchRule(NamedTuple):
    """Two records match if `normalizer` gives the same key for their values of `field_name`."""

    reason: DuplicateReason
    field_name: str
    normalizer: Normalizer
    # If set, the records must also have the same non-null value in this field.
    scope_field_name: str | None = None


RULES_BY_TYPE_NAME = {
    "Customer": (
        MatchRule(DuplicateReason.DOMAIN, "website", normalizers.WEBSITE),
        MatchRule(DuplicateReason.PHONE, "phone", normalizers.PHONE),
        MatchRule(DuplicateReason.NAME, "name", normalizers.COMPANY_NAME),
    ),
    "Contact": (
        MatchRule(DuplicateReason.EMAIL, "email", normalizers.EMAIL),
        MatchRule(DuplicateReason.PHONE, "phone", normalizers.PHONE),
        MatchRule(DuplicateReason.NAME, "name", normalizers.PERSON_NAME, "customerId"),
    ),
}
