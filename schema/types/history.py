"""The output types for record history, events and the trash."""

from datetime import datetime
from typing import Any

import strawberry
from strawberry import ID
from strawberry.scalars import JSON

from salesgraph.resolvers import history, mutations, pages, timeline, trash
from salesgraph.schema.types.builder import create_field, create_object_type, to_list_type
from salesgraph.schema.types.fields import Argument, register_enum, resolved_field, stored
from salesgraph.schema.types.records import Node, Rep
from salesgraph.schema.types.results import FIRST_ARGUMENT, PageInfo
from salesgraph.storage.history.entries import Action

register_enum(
    Action,
    "The kind of change that an event records.",
    CREATED="The record was created.",
    UPDATED="One or more fields of the record were updated.",
    DELETED="The record was moved to the trash or erased.",
    RESTORED="The record was restored from the trash.",
)


@strawberry.type(description="The change to one field in an update event.")
class FieldChange:
    field: str = resolved_field(
        "The field path, such as `stage`, `value.amount`, `repId` or `attributes.roof.color`.",
        history.build_field_change_resolver(0),
    )
    old_value: JSON | None = resolved_field(
        "The value before the update.", history.build_field_change_resolver(1), name="from"
    )
    new_value: JSON | None = resolved_field(
        "The value after the update.", history.build_field_change_resolver(2), name="to"
    )


@strawberry.type(
    description="A change to one record. "
    "A cascading delete or restore is a single event on its root record."
)
class Event:
    event_id: ID = stored(
        "The unique ID of the event. It is the same in `history`, `events` and webhooks."
    )
    at: datetime = stored("The time at which the event occurred.")
    action: Action = stored("The kind of change.")
    record_id: ID = stored("The ID of the changed record, or of the root record of a cascade.")
    record_ids: list[ID] = stored(
        "The IDs of the changed record and of any records deleted or restored with it."
    )
    node: Node | None = resolved_field(
        "The current state of the record. Null if it has been deleted.", history.resolve_node
    )
    actor: Rep | None = resolved_field(
        "The rep who made the change. "
        "Null if it was made from the command line or the rep has been deleted.",
        history.resolve_actor,
    )
    via: str = stored("The source of the change: `api`, `sign-on`, `mcp`, `feed` or `import`.")
    changes: list[FieldChange] = stored("The changed fields. Empty unless `action` is `UPDATED`.")


@strawberry.type(description="A deleted record in the trash, which can be restored.")
class Deletion:
    record_id: ID = stored("The ID of the deleted record. Pass it to `restore` or `erase`.")
    name: str = stored("The name of the deleted record.")
    deleted_at: datetime = stored("The time at which the record was deleted.")
    deleted_by: Rep | None = resolved_field(
        "The rep who deleted the record. "
        "Null if it was deleted from the command line or the rep has been deleted.",
        trash.resolve_deleted_by,
    )
    record_count: int = stored("The number of deleted records: this record and its descendants.")


@strawberry.type(description="The result of `restore`.")
class RestorePayload:
    node: Node | None = resolved_field("The restored record.", mutations.resolve_written_record)
    restored_ids: list[ID] = stored("The IDs of the record and of all records restored with it.")


def build_connection_type(name: str, item_type: type, plural: str) -> Any:
    """Build the connection and edge types for a field that resolves to a `pages.Page`."""
    edge_fields = [
        create_field("node", item_type, "The item at this position in the list."),
        create_field("cursor", str, "The pagination cursor of the item."),
    ]
    edge_type = create_object_type(
        f"{name}Edge", f"An edge in a paginated list of {plural}.", edge_fields
    )
    fields = [
        create_field("nodes", to_list_type(item_type), f"The {plural} in this page."),
        create_field(
            "edges", to_list_type(edge_type), f"The {plural} in this page, with their cursors."
        ),
        create_field("page_info", PageInfo, "Pagination details for this page."),
        create_field(
            "total_count",
            int,
            f"The number of {plural} across all pages.",
            pages.resolve_total_count,
        ),
    ]
    return create_object_type(f"{name}Connection", f"A paginated list of {plural}.", fields)


EventConnection = build_connection_type("Event", Event, "events")
TrashConnection = build_connection_type("Trash", Deletion, "deletions")

# `Node.history`. It is not declared on `Node`, because `Event` refers to `Node` in turn.
HISTORY_FIELD = create_field(
    "history",
    EventConnection,
    "The change history of the record, newest first.",
    history.resolve_history,
    [
        FIRST_ARGUMENT,
        Argument("after", str | None, "Returns the events older than this cursor."),
        Argument(
            "last",
            int | None,
            "The number of events to return when paginating backward from the oldest. "
            "Use instead of `first`.",
        ),
        Argument("before", str | None, "Returns the events newer than this cursor."),
    ],
)

# `Initiative.timeline`.
TIMELINE_FIELD = create_field(
    "timeline",
    EventConnection,
    "The events of the initiative and its descendants, newest first. As in `events`, those of a "
    "deleted descendant are visible to callers who can restore it.",
    timeline.resolve_timeline,
    [FIRST_ARGUMENT, Argument("after", str | None, "Returns the events older than this cursor.")],
)
