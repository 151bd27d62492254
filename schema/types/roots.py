"""The root fields that are not generated from a record type, and their return types."""

from datetime import datetime

import strawberry
from strawberry import ID

from salesgraph.resolvers import change_feed, history, records, tokens
from salesgraph.resolvers import trash as trash_resolvers
from salesgraph.resolvers import webhooks as webhook_resolvers
from salesgraph.schema.types.fields import Argument, resolved_field, stored
from salesgraph.schema.types.history import EventConnection, RestorePayload, TrashConnection
from salesgraph.schema.types.records import Node, Org, Rep
from salesgraph.schema.types.results import FIRST_ARGUMENT, DeletePayload
from salesgraph.schema.types.webhooks import Webhook, WebhookPayload, WebhookUpdate

# Each graph replaces `str` with an enum of its own record types.
TYPES_ARGUMENT = Argument(
    "types", list[str] | None, "The record types to include. Defaults to all types."
)
WRITE_TYPES_ARGUMENT = Argument(
    "write_types",
    list[str] | None,
    "The only record types that the token may create, change or delete, including by cascade. "
    "If set, the token also cannot erase, merge, or manage tokens and webhooks.",
)
_FIELDS_ARGUMENT = Argument(
    "fields",
    list[str] | None,
    "Includes only updates to these fields or their subfields, such as `stage`, `value` or "
    "`attributes.roof`.",
)
IDEMPOTENCY_KEY_ARGUMENT = Argument(
    "idempotency_key",
    str | None,
    "A client-generated key that makes retries safe. For 7 days, repeating the mutation with the "
    "same key writes nothing and returns the same records.",
)
_AFTER_ARGUMENT = Argument(
    "after",
    str | None,
    "Returns the changes after this cursor, which must have been issued to the same rep for the "
    "same `types`.",
)


@strawberry.type(description="An entry in the change feed: a record to store or remove locally.")
class Change:
    record_id: ID = stored("The ID of the changed record.")
    removed: bool = stored(
        "Whether the record was deleted or is no longer visible to the caller. "
        "The client may never have received the record."
    )
    node: Node | None = stored(
        "The current state of the record. Null if and only if `removed` is true."
    )


@strawberry.type(
    description="A page of the change feed. "
    "A record can appear more than once, or before its parent."
)
class ChangePage:
    changes: list[Change] = stored("The changes, in the order in which to apply them.")
    cursor: str = stored("The cursor to pass as `after` to continue. Valid for at least 30 days.")
    has_more: bool = stored(
        "Whether more changes are available. When false, a client that has applied every page has "
        "exactly the records that are visible to the caller."
    )


@strawberry.type(description="The metadata of an API bearer token. The secret is not included.")
class Token:
    token_id: ID = stored("The ID of the token. Pass it to `revokeToken`.")
    rep_id: ID = stored("The ID of the rep that the token authenticates as.")
    name: str | None = stored("A label that describes the purpose of the token.")
    created_at: datetime = stored("The time at which the token was created.")
    expires_at: datetime | None = stored(
        "The time at which the token expires. Null if it never expires."
    )
    read_only: bool = stored("Whether the token is forbidden from running mutations.")
    write_types: list[str] | None = resolved_field(
        "The only record types that the token may write. Null if it is not restricted by type.",
        tokens.resolve_write_types,
    )
    created_by: Rep | None = resolved_field(
        "The rep who created or adopted the token. "
        "Null if that rep has been deleted or the token has no creator.",
        tokens.resolve_created_by,
    )
    creator_id: ID | None = stored(
        "The ID of the token's creator, even if that rep has been deleted. Pass it to "
        "`adoptTokens`. Null if the token was created from the command line or by a release that "
        "did not store creators."
    )
    is_suspended: bool = resolved_field(
        "Whether the token is rejected because its creator is inactive or deleted.",
        tokens.resolve_is_suspended,
    )


@strawberry.type(description="The result of `createToken`.")
class TokenPayload:
    token_id: ID = stored("The ID of the token. Pass it to `revokeToken`.")
    token: str = stored(
        "The secret to send as `Authorization: Bearer <token>`. It cannot be retrieved again."
    )


@strawberry.type(
    description="The root type for queries. The caller is the rep that the request authenticates "
    "as. Records that are not visible to the caller are treated as if they did not exist."
)
class Query:
    viewer: Rep = resolved_field("The currently authenticated rep.", records.resolve_viewer)
    org: Org = resolved_field("The org that the caller belongs to.", records.resolve_org)
    node: Node | None = resolved_field(
        "Returns a record of any type by ID. "
        "Null if it does not exist or is not visible to the caller.",
        records.resolve_node,
        Argument("id", ID, "The ID of the record."),
    )
    nodes: list[Node | None] = resolved_field(
        "Returns records of any type, in the order of `ids`. "
        "An item is null if the record does not exist or is not visible to the caller.",
        records.resolve_nodes,
        Argument("ids", list[ID], "The IDs of the records."),
    )
    search: list[Node] = resolved_field(
        "Searches reps, customers, contacts, initiatives and projects. "
        "Results are sorted by relevance.",
        records.resolve_search,
        Argument(
            "text",
            str,
            "The search terms. Each must match the start of a word in a name, email or "
            "`externalId`, or digits of a phone number. Case, accents and punctuation are "
            "ignored. In scripts without spaces, such as Chinese, a term can match any part of a "
            "word.",
        ),
        TYPES_ARGUMENT,
        FIRST_ARGUMENT,
    )
    changes: ChangePage = resolved_field(
        "Returns a page of the change feed, for keeping a local copy in sync. Without `after` or "
        "`since`, the feed starts with every record that is visible to the caller.",
        change_feed.resolve_changes,
        _AFTER_ARGUMENT,
        Argument(
            "since",
            datetime | None,
            "Returns the changes since this time. Ignored if `after` is set.",
        ),
        TYPES_ARGUMENT,
        FIRST_ARGUMENT,
    )
    change_cursor: str = resolved_field(
        "Returns a cursor at the current end of the change feed. "
        "Fetch it before loading data with other queries, then pass it to `changes` as `after`.",
        change_feed.resolve_change_cursor,
        TYPES_ARGUMENT,
    )
    events: EventConnection = resolved_field(
        "Lists the events of the last 30 days, oldest first. A page can have fewer than `first` "
        "events even if more follow, and an empty page still has an `endCursor`.",
        history.resolve_events,
        Argument("after", str | None, "Returns the events after this cursor."),
        Argument(
            "since",
            datetime | None,
            "Returns the events since this time. Ignored if `after` is set.",
        ),
        TYPES_ARGUMENT,
        _FIELDS_ARGUMENT,
        FIRST_ARGUMENT,
    )
    trash: TrashConnection = resolved_field(
        "Lists the records deleted in the last 30 days that the caller can restore, newest first.",
        trash_resolvers.resolve_trash,
        FIRST_ARGUMENT,
        Argument("after", str | None, "Returns the deletions after this cursor."),
    )
    tokens: list[Token] = resolved_field(
        "Lists the caller's API tokens. For an admin, lists the tokens of all reps.",
        tokens.resolve_tokens,
        Argument("rep_id", ID | None, "Returns only the tokens of the rep with this ID."),
    )
    webhooks: list[Webhook] = resolved_field(
        "Lists the org's webhooks, oldest first. "
        "Requires an admin token that is not read-only and has no `writeTypes`.",
        webhook_resolvers.resolve_webhooks,
    )


@strawberry.type(
    description="The root type for mutations. "
    "Each mutation is atomic, except for updates by filter such as `updateInitiatives`."
)
class Mutation:
    restore: RestorePayload | None = resolved_field(
        "Undoes the most recent deletion of a record, including the records deleted with it. "
        "For the source of a merge, undoes the merge, which requires the `ADMIN` role.",
        trash_resolvers.resolve_restore,
        Argument("id", ID, "The ID of the deleted record."),
        IDEMPOTENCY_KEY_ARGUMENT,
    )
    erase: DeletePayload | None = resolved_field(
        "Permanently removes a record, its history and its copies in the trash. "
        "This cannot be undone. Requires the `ADMIN` role.",
        trash_resolvers.resolve_erase,
        Argument("id", ID, "The ID of the record, which can be in the trash."),
        Argument(
            "cascade",
            bool,
            "Whether to also erase descendants that have not been deleted. "
            "If false, erasing a record that has any fails.",
            False,
        ),
    )
    create_token: TokenPayload | None = resolved_field(
        "Creates an API token for the caller. An admin can create a token for any rep.",
        tokens.resolve_create_token,
        Argument("rep_id", ID, "The ID of the rep that the token authenticates as."),
        Argument("name", str | None, "A label that describes the purpose of the token."),
        Argument(
            "expires_at",
            datetime | None,
            "The time at which the token expires. "
            "If the calling API token expires, its expiry time is the default and the maximum.",
        ),
        Argument("read_only", bool, "Whether to forbid the token from running mutations.", False),
        WRITE_TYPES_ARGUMENT,
    )
    revoke_token: bool | None = resolved_field(
        "Revokes a token immediately and ends its open subscriptions. Also revokes its "
        "descendants (the tokens created with it, directly or indirectly), except the calling "
        "token.",
        tokens.resolve_revoke_token,
        Argument("token_id", ID, "The ID of the token to revoke."),
        Argument(
            "keep_descendants",
            bool,
            "Whether to reassign the descendants to the calling token instead of revoking them. "
            "Use this for a planned rotation.",
            False,
        ),
    )
    adopt_tokens: int | None = resolved_field(
        "Makes the caller the creator of all tokens that another rep created, which ends or "
        "prevents their suspension. Returns the number of adopted tokens. Requires the `ADMIN` "
        "role.",
        tokens.resolve_adopt_tokens,
        Argument(
            "creator_id",
            ID,
            "The ID of the rep who created the tokens. The rep can be active, inactive or deleted.",
        ),
    )
    create_webhook: WebhookPayload | None = resolved_field(
        "Creates a webhook for future events. Events are delivered in order and at least once. "
        "Requires the `ADMIN` role.",
        webhook_resolvers.resolve_create_webhook,
        Argument(
            "url",
            str,
            "The `https` or `http` URL to send events to. It must resolve to a public address.",
        ),
        TYPES_ARGUMENT,
        _FIELDS_ARGUMENT,
    )
    update_webhook: Webhook | None = resolved_field(
        "Changes, pauses or resumes a webhook. Its position in the event stream is unchanged, so "
        "no event is lost. Requires the `ADMIN` role.",
        webhook_resolvers.resolve_update_webhook,
        Argument("webhook_id", ID, "The ID of the webhook to update."),
        Argument("input", WebhookUpdate, "The changes to apply."),
    )
    rotate_webhook_secret: WebhookPayload | None = resolved_field(
        "Replaces a webhook's secret. For 24 hours, each request also has a signature for the "
        "replaced secret. Requires the `ADMIN` role.",
        webhook_resolvers.resolve_rotate_webhook_secret,
        Argument("webhook_id", ID, "The ID of the webhook whose secret to replace."),
    )
    skip_webhook_event: Webhook | None = resolved_field(
        "Skips the event that a webhook is failing to deliver, so that later events are sent. "
        "Requires the `ADMIN` role.",
        webhook_resolvers.resolve_skip_webhook_event,
        Argument("webhook_id", ID, "The ID of the webhook."),
        Argument("event_id", ID, "The ID of the event. It must equal `Webhook.failingEventId`."),
    )
    delete_webhook: bool | None = resolved_field(
        "Deletes a webhook. Undelivered events are not sent. Requires the `ADMIN` role.",
        webhook_resolvers.resolve_delete_webhook,
        Argument("webhook_id", ID, "The ID of the webhook to delete."),
    )


@strawberry.type(
    description="The root type for subscriptions, served over WebSocket with the "
    "`graphql-transport-ws` protocol."
)
class Subscription:
    live: Query = resolved_field(
        "Runs the selected query, and sends its result immediately and whenever it changes. "
        "The selection cannot include `changes`, `changeCursor`, `events`, `trash` or `webhooks`.",
        records.resolve_live,
    )
    changes: ChangePage = resolved_field(
        "Streams the pages of `Query.changes` as changes occur, without gaps. "
        "Without `after`, the stream starts at the current time.",
        change_feed.resolve_changes_subscription,
        _AFTER_ARGUMENT,
        TYPES_ARGUMENT,
    )
