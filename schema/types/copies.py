"""The field `copyInitiative`."""

from typing import Any

from strawberry import ID
from strawberry.types.field import StrawberryField

from salesgraph.resolvers import copies
from salesgraph.schema.types.builder import create_field
from salesgraph.schema.types.fields import Argument
from salesgraph.schema.types.roots import IDEMPOTENCY_KEY_ARGUMENT


def build_copy_field(payload_type: Any, update_type: Any) -> StrawberryField:
    """Build `copyInitiative`, with one graph's payload and update types for initiatives."""
    arguments = [
        Argument("id", ID, "The ID of the initiative to copy."),
        Argument("input", update_type | None, "The fields to set on the new initiative."),
        Argument("shift_days", int, "The number of days to add to each copied date.", 0),
        IDEMPOTENCY_KEY_ARGUMENT,
    ]
    return create_field(
        "copy_initiative",
        payload_type | None,
        "Copies an initiative and its descendants in one commit. The caller owns the copy. The "
        "stage and statuses are reset. `closeDate`, `probability`, the step, activities, "
        "assignees, members' reps, external IDs and unique values are omitted.",
        copies.resolve_copy_initiative,
        arguments,
    )
