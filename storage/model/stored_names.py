"""The strings that represent Python classes and enum members in catalogs and index fingerprints.

They must never change: an org whose catalog differs from the model rejects every write, and an
index whose fingerprint differs is rebuilt.
"""

from typing import Any

from salesgraph.storage.model import records
from salesgraph.storage.model.rate_history import RateHistory
from salesgraph.storage.model.traits import (
    ExchangeRates,
    FieldOptions,
    Instant,
    Link,
    ReferenceKind,
    Tags,
)

REFERENCE_KIND_NAMES = {
    ReferenceKind.NON_OWNING: "PLAIN",
    ReferenceKind.PARENT: "PARENT",
    ReferenceKind.PUBLIC_OWNER: "PUBLIC_OWNER",
    ReferenceKind.PRIVATE_OWNER: "PRIVATE_OWNER",
}

_TYPE_NAMES: dict[Any, str] = {
    Instant: "Instant",
    Link: "Link",
    Tags: "Tags",
    ExchangeRates: "ExchangeRates",
    FieldOptions: "FieldOptions",
    RateHistory: "RateHistory",
    records.Role: "Role",
    records.Stage: "Stage",
    records.Status: "Status",
    records.ResourceKind: "ResourceKind",
    records.ActivityKind: "ActivityKind",
}


def get_type_name(field_type: Any) -> str:
    """Return the pinned name of `field_type`, or the class name of a standard or custom type."""
    return _TYPE_NAMES.get(field_type, str(field_type.__name__))


_ORIGINAL_RECORD_FIELDS = "id name version createdAt updatedAt externalId attributes seq holder"
# The built-in types of release 0.2.0, and their own fields. Any other name may be custom in an org.
_ORIGINAL_FIELDS = {
    "Org": "slug currency timeZone fiscalYearStart exchangeRates address",
    "Rep": "email role active managerId",
    "Customer": "industry website phone tags address revenue ownerId",
    "Contact": "email phone title birthDate address customerId",
    "PipelineStep": "stage probability position",
    "Initiative": (
        "description stage stageEnteredAt startDate dueDate closeDate tags value repId customerId "
        "stepId probability"
    ),
    "Project": "description status startDate dueDate budget site initiativeId",
    "Team": "projectId",
    "Member": "email title teamId repId",
    "Milestone": "status dueDate projectId assigneeId",
    "Deliverable": "status dueDate projectId assigneeId",
    "Resource": "kind quantity cost projectId",
    "Activity": "kind body occurredAt initiativeId contactId",
}


def get_original_field_names(type_name: str) -> set[str]:
    """Return the fields that `type_name` had in release 0.2.0, or none if it was not built in."""
    if type_name not in _ORIGINAL_FIELDS:
        return set()
    return {*_ORIGINAL_RECORD_FIELDS.split(), *_ORIGINAL_FIELDS[type_name].split()}
