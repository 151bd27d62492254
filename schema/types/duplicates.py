"""The output types and fields for duplicate customers and contacts."""

import strawberry
from strawberry.types.field import StrawberryField

from salesgraph.resolvers import duplicates
from salesgraph.schema.types.builder import create_field
from salesgraph.schema.types.fields import Argument, register_enum, resolved_field, stored
from salesgraph.schema.types.history import build_connection_type
from salesgraph.schema.types.records import Node
from salesgraph.schema.types.results import FIRST_ARGUMENT
from salesgraph.storage.query.duplicates.rules import DuplicateReason

register_enum(
    DuplicateReason,
    "A value that duplicate records have in common.",
    EMAIL="The contacts have the same email address, ignoring case.",
    DOMAIN="The customers' websites have the same host, ignoring `www.`.",
    PHONE="The phone numbers have the same digits.",
    NAME="The names are equal, ignoring case, accents, punctuation, spaces and a customer's legal "
    "suffix. Contacts must also belong to the same customer.",
)

_LIMIT_ARGUMENT = Argument("first", int | None, "The maximum number to return. Defaults to all.")


@strawberry.type(description="A record that matches another record of its type.")
class DuplicateMatch:
    node: Node = resolved_field("The matching record.", duplicates.resolve_match_node)
    reasons: list[DuplicateReason] = stored("The values that the two records have in common.")


@strawberry.type(description="Records that match each other, directly or through other records.")
class DuplicateGroup:
    records: list[Node] = resolved_field(
        "The records in the group, oldest first.", duplicates.resolve_group_records, _LIMIT_ARGUMENT
    )
    record_count: int = stored("The number of records in the group, which is at least 2.")
    reasons: list[DuplicateReason] = stored("The reasons of all the matches in the group.")


DuplicateGroupConnection = build_connection_type(
    "DuplicateGroup", DuplicateGroup, "duplicate groups"
)

# It is not declared on `Customer` and `Contact`, because this module imports theirs.
DUPLICATES_FIELD = create_field(
    "duplicates",
    list[DuplicateMatch],
    "The other records of this type that match this record directly, oldest first.",
    duplicates.resolve_duplicates,
    [_LIMIT_ARGUMENT],
)


def build_duplicate_groups_field(record_type_enum: type) -> StrawberryField:
    """Build `Query.duplicateGroups` with one graph's `RecordType` enum."""
    return create_field(
        "duplicate_groups",
        DuplicateGroupConnection,
        "Lists the groups of duplicate records, in the creation order of their oldest records. "
        "A page of very large groups can have fewer than `first` even if more follow.",
        duplicates.resolve_duplicate_groups,
        [
            Argument("type", record_type_enum, "The type to search: `CUSTOMER` or `CONTACT`."),
            FIRST_ARGUMENT,
            Argument("after", str | None, "Returns the groups after this cursor."),
        ],
    )
