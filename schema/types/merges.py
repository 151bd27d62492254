"""The fields `mergeCustomers` and `mergeContacts`, and their payload types."""

from typing import Any

from strawberry import ID
from strawberry.types.field import StrawberryField

from salesgraph.resolvers import merges, mutations
from salesgraph.schema.types.builder import create_field, create_object_type
from salesgraph.schema.types.fields import Argument
from salesgraph.schema.types.roots import IDEMPOTENCY_KEY_ARGUMENT
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.trash.merge import MAX_SOURCE_COUNT


def build_merge_field(
    record_type: RecordType, output_type: Any, update_type: Any
) -> StrawberryField:
    """Build the merge mutation of `record_type`, with one graph's output and update types."""
    noun = record_type.key
    type_name = record_type.plural.title()
    payload_fields = [
        create_field(
            noun,
            output_type | None,
            "The target after the merge. After a dry run, the unchanged target.",
            mutations.resolve_written_record,
        ),
        create_field(
            "moved_count",
            int,
            "The number of references to the sources that the merge moves, "
            "including those that an interrupted call moved.",
            merges.resolve_moved_count,
        ),
    ]
    payload_type = create_object_type(
        f"Merge{type_name}Payload", f"The result of merging {record_type.plural}.", payload_fields
    )
    arguments = [
        Argument("target_id", ID, f"The ID of the {noun} that remains."),
        Argument(
            "source_ids",
            list[ID],
            f"The IDs of the 1 to {MAX_SOURCE_COUNT} {record_type.plural} to merge into the "
            "target. They fill its null fields in this order.",
        ),
        Argument("input", update_type | None, "The fields to set on the merged target."),
        Argument(
            "dry_run",
            bool,
            "Whether to only validate the merge and count its references, without writing.",
            False,
        ),
        IDEMPOTENCY_KEY_ARGUMENT,
    ]
    return create_field(
        f"merge{type_name}",
        payload_type | None,
        f"Merges {record_type.plural} into a target and moves every reference to it. `restore` "
        "undoes this for 30 days. A large merge takes several commits, and repeating the call "
        "finishes an interrupted one. Requires the `ADMIN` role.",
        merges.build_merge_resolver(record_type),
        arguments,
    )
