"""The stored record types. Codecs, indexes, filters, sort orders and inputs derive from them.

An instance is one decoded Redis hash. The cache stores these instances, and resolvers receive them.
A `Model` orders each type after the targets of its references, for imports and initial syncs.
"""

import re
from datetime import date
from decimal import Decimal
from enum import StrEnum
from importlib import resources
from typing import Annotated, Any, ClassVar

from msgspec import Struct, field

from salesgraph.storage.model.rate_history import RateHistory
from salesgraph.storage.model.traits import (
    AffectsAuthorization,
    AuthorRights,
    Between,
    DaysBetween,
    DefaultsToNow,
    ExchangeRates,
    FieldOptions,
    Hierarchy,
    Indexed,
    Instant,
    LatestChildTime,
    Link,
    Managed,
    Matches,
    Nested,
    OrgDefault,
    ReferenceKind,
    Refers,
    Searched,
    Tags,
    Unique,
)

# The id of the org's own record. It is also the partition of the records that every rep can read.
ORG = "org:1"

# The hash field names of `Record.partition` and of the sharing fields.
PARTITION = "holder"
SHARE = "_share"
COLLABORATORS = "_collaborators"
# The hash field names of a record's history metadata. Custom fields cannot start with "_".
CREATED_BY = "_by"
CREATED_VIA = "_via"
UPDATED_BY = "_updatedBy"
RESTORED = "_restored"
FEED_STATE = "_feed"
UNLINKED = "_unlinked"
STAGE_ENTERED_AT = "stageEnteredAt"
STEP_ID = "stepId"
MANAGER_ID = "managerId"
EXCHANGE_RATES = "exchangeRates"
EXCHANGE_RATE_HISTORY = "exchangeRateHistory"

# A record as one dict, with its nested objects inlined and its null fields omitted.
# Writes, imports and checks operate on documents.
type Document = dict[str, Any]

NOT_BLANK = Matches(r"(?s)\s*\S.*", "text that is not blank")
CURRENCY = Matches("[A-Z]{3}", "a currency code of three capitals, such as USD")
EMAIL = Matches(r"[^@\s]+@[^@\s]+", "an email address")
ATTRIBUTE_KEY = Matches(
    r"(?!\s)[^.\\\x00-\x1f]{1,100}(?<!\s)",
    "a top-level attribute key of 1 to 100 characters, without dots, backslashes, control "
    "characters or surrounding spaces",
)
# The names come from tzdata, not from the system, so that every machine accepts the same ones.
_ZONE_NAMES = resources.files("tzdata").joinpath("zones").read_text("utf-8").split()
TIME_ZONE = Matches(
    "|".join(re.escape(name) for name in _ZONE_NAMES), "an IANA time zone, such as Europe/Paris"
)


class Role(StrEnum):
    ADMIN = "ADMIN"
    MANAGER = "MANAGER"
    REP = "REP"


class Stage(StrEnum):
    PROSPECT = "PROSPECT"
    QUALIFIED = "QUALIFIED"
    PROPOSAL = "PROPOSAL"
    WON = "WON"
    LOST = "LOST"


class Status(StrEnum):
    PLANNED = "PLANNED"
    ACTIVE = "ACTIVE"
    DONE = "DONE"
    CANCELLED = "CANCELLED"


class ResourceKind(StrEnum):
    PERSON = "PERSON"
    EQUIPMENT = "EQUIPMENT"
    SOFTWARE = "SOFTWARE"
    MATERIAL = "MATERIAL"


class ActivityKind(StrEnum):
    NOTE = "NOTE"
    CALL = "CALL"
    MEETING = "MEETING"
    EMAIL = "EMAIL"


class FieldType(StrEnum):
    TEXT = "TEXT"
    NUMBER = "NUMBER"
    BOOLEAN = "BOOLEAN"
    DATE = "DATE"
    CHOICE = "CHOICE"
    MULTI_CHOICE = "MULTI_CHOICE"


class Via(StrEnum):
    """The channel through which a write was made."""

    API = "api"
    SIGN_ON = "sign-on"
    MCP = "mcp"
    FEED = "feed"
    IMPORT = "import"


def get_default_via(actor_id: str | None) -> Via:
    """Return the channel that is implied for a record that stores no `created_via`."""
    return Via.API if actor_id else Via.IMPORT


class Stored(Struct, frozen=True, rename="camel", gc=False):
    """The base class of every struct that is stored as one Redis hash."""


class Money(Stored, frozen=True):
    amount: Decimal
    currency: Annotated[str, CURRENCY, OrgDefault()]


class Geo(Stored, frozen=True):
    lat: Annotated[float, Between(-90, 90)]
    lng: Annotated[float, Between(-180, 180)]


class Address(Stored, frozen=True):
    street: str | None = None
    city: str | None = None
    region: str | None = None
    postal_code: str | None = None
    country: str | None = None
    geo: Annotated[Link | None, Nested(Geo)] = None


class Record(Stored, frozen=True, kw_only=True):
    """The fields that every record type has."""

    # The name of a list of these records. The default is the type's key followed by `s`.
    plural: ClassVar[str | None] = None
    # Whether `asOf` queries read its past states. If so, its history must outlive the trash.
    supports_as_of: ClassVar[bool] = False
    author_rights: ClassVar[AuthorRights] = AuthorRights.NONE
    # Whether an initiative's collaborators, and not only its owner, can delete these records.
    collaborators_can_delete: ClassVar[bool] = True
    # Whether the owning rep, and not only their managers and admins, can write these records.
    owner_can_write: ClassVar[bool] = True

    id: Annotated[str, Managed()]
    name: Annotated[str, NOT_BLANK]
    version: Annotated[int, Managed(), Between(1, 2**31 - 1)]
    created_at: Annotated[Instant, Managed()]
    updated_at: Annotated[Instant, Managed()]
    external_id: Annotated[str | None, NOT_BLANK, Unique()] = None
    attributes: Annotated[Link | None, Nested()] = None
    # The creation sequence number. It increases with each creation and defines the default order.
    seq: Annotated[int, Managed(hidden=True)] = field(name="seq")
    # The partition of its index entries: the rep who owns its initiative, or else the org.
    partition: Annotated[str, Managed(hidden=True)] = field(default=ORG, name=PARTITION)
    # Set once its initiative has had a collaborator. See `sharing/collaborators.py`.
    share_key: Annotated[str | None, Managed(hidden=True)] = field(default=None, name=SHARE)
    # These are rep ids but not references, so they do not prevent the deletion of a rep.
    created_by_id: Annotated[str | None, Managed(hidden=True)] = field(
        default=None, name=CREATED_BY
    )
    updated_by_id: Annotated[str | None, Managed(hidden=True)] = field(
        default=None, name=UPDATED_BY
    )
    created_via: Annotated[str | None, Managed(hidden=True)] = field(default=None, name=CREATED_VIA)
    # A record at version 1 has no history entries, unless it has been in the trash.
    restored: Annotated[bool | None, Managed(hidden=True)] = field(default=None, name=RESTORED)
    # A `FeedState` as JSON. See `history/feed_state.py`.
    feed_state: Annotated[str | None, Managed(hidden=True)] = field(default=None, name=FEED_STATE)

    @property
    def last_writer_id(self) -> str | None:
        return self.updated_by_id if self.version > 1 else self.created_by_id


class Findable(Record, frozen=True, kw_only=True):
    """The base of types with few records and frequent lookups. Name and timestamps are indexed."""

    name: Annotated[str, NOT_BLANK, Indexed(), Searched()]
    created_at: Annotated[Instant, Managed(), Indexed()]
    updated_at: Annotated[Instant, Managed(), Indexed()]
    external_id: Annotated[str | None, NOT_BLANK, Unique(), Searched()] = None


class Org(Record, frozen=True, kw_only=True):
    slug: Annotated[str, Managed()]
    currency: Annotated[str, CURRENCY] = "USD"
    time_zone: Annotated[str, TIME_ZONE] = "UTC"
    fiscal_year_start: Annotated[int, Between(1, 12)] = 1
    # The rates on the day of their last update. Without a history, they apply to all dates.
    exchange_rates: ExchangeRates = ExchangeRates()
    # Stored only if some rate has a date.
    exchange_rate_history: RateHistory | None = None
    address: Annotated[Link | None, Nested(Address)] = None


class Rep(Findable, frozen=True, kw_only=True):
    supports_as_of = True

    email: Annotated[str, EMAIL, Unique(any_case=True), Searched(), AffectsAuthorization()]
    role: Annotated[Role, Indexed(), AffectsAuthorization()] = Role.REP
    active: Annotated[bool, Indexed(), AffectsAuthorization()] = True
    manager_id: Annotated[
        str | None,
        Refers("Rep", listed_as="reports"),
        Hierarchy(has_root=False),
        AffectsAuthorization(),
    ] = None


class Customer(Findable, frozen=True, kw_only=True):
    supports_as_of = True

    industry: Annotated[str | None, Indexed()] = None
    website: str | None = None
    phone: Annotated[str | None, Searched(phone=True)] = None
    tags: Annotated[Tags, Indexed()] = Tags()
    address: Annotated[Link | None, Nested(Address), Indexed("country")] = None
    revenue: Annotated[Link | None, Nested(Money), Indexed("amount")] = None
    owner_id: Annotated[str | None, Refers("Rep", ReferenceKind.PUBLIC_OWNER)] = None
    parent_id: Annotated[str | None, Refers("Customer", listed_as="subsidiaries"), Hierarchy()] = (
        None
    )


class Contact(Findable, frozen=True, kw_only=True):
    author_rights = AuthorRights.CAN_WRITE

    email: Annotated[str | None, Indexed(), Searched()] = None
    phone: Annotated[str | None, Searched(phone=True)] = None
    title: str | None = None
    birth_date: Annotated[date | None, Indexed()] = None
    address: Annotated[Link | None, Nested(Address), Indexed("country")] = None
    customer_id: Annotated[str | None, Refers("Customer", ReferenceKind.PARENT)] = None
    # Set only in a contact that release 0.2.0 deleted: the index members of its activities.
    unlinked: Annotated[Tags | None, Managed(hidden=True)] = field(default=None, name=UNLINKED)


class PipelineStep(Record, frozen=True, kw_only=True):
    supports_as_of = True

    stage: Stage
    probability: Annotated[int | None, Between(0, 100)] = None
    position: int


class Initiative(Findable, frozen=True, kw_only=True):
    supports_as_of = True

    description: str | None = None
    stage: Annotated[Stage, Indexed()] = Stage.PROSPECT
    stage_entered_at: Annotated[Instant | None, Managed()] = None
    start_date: Annotated[date | None, Indexed()] = None
    due_date: Annotated[date | None, Indexed()] = None
    close_date: Annotated[date | None, Indexed()] = None
    days_to_close = DaysBetween("start_date", "close_date")
    last_activity_at = LatestChildTime("activities", "occurredAt")
    tags: Annotated[Tags, Indexed()] = Tags()
    value: Annotated[Link | None, Nested(Money), Indexed("amount")] = None
    rep_id: Annotated[str, Refers("Rep", ReferenceKind.PRIVATE_OWNER)]
    customer_id: Annotated[str | None, Refers("Customer")] = None
    step_id: Annotated[str | None, Refers("PipelineStep")] = None
    probability: Annotated[int | None, Between(0, 100)] = None
    # The targets of all collaborator references in the initiative's subtree.
    collaborator_ids: Annotated[Tags | None, Managed(hidden=True)] = field(
        default=None, name=COLLABORATORS
    )


class Activity(Record, frozen=True, kw_only=True):
    plural = "activities"
    author_rights = AuthorRights.EXCLUSIVE

    kind: Annotated[ActivityKind, Indexed()]
    body: str | None = None
    occurred_at: Annotated[Instant, Indexed(), DefaultsToNow()]
    initiative_id: Annotated[str, Refers("Initiative", ReferenceKind.PARENT)]
    contact_id: Annotated[str | None, Refers("Contact", weak=True)] = None


class Project(Findable, frozen=True, kw_only=True):
    collaborators_can_delete = False

    description: str | None = None
    status: Annotated[Status, Indexed()] = Status.PLANNED
    start_date: Annotated[date | None, Indexed()] = None
    due_date: Annotated[date | None, Indexed()] = None
    budget: Annotated[Link | None, Nested(Money), Indexed("amount")] = None
    site: Annotated[Link | None, Nested(Address)] = None
    initiative_id: Annotated[str, Refers("Initiative", ReferenceKind.PARENT)]


class Team(Record, frozen=True, kw_only=True):
    project_id: Annotated[str, Refers("Project", ReferenceKind.PARENT)]


class Member(Record, frozen=True, kw_only=True):
    email: str | None = None
    title: str | None = None
    team_id: Annotated[str, Refers("Team", ReferenceKind.PARENT)]
    rep_id: Annotated[
        str | None, Refers("Rep", listed_as="memberships", adds_collaborator=True)
    ] = None


class Task(Record, frozen=True, kw_only=True):
    """The fields that milestones and deliverables share."""

    status: Annotated[Status, Indexed()] = Status.PLANNED
    due_date: Annotated[date | None, Indexed()] = None
    project_id: Annotated[str, Refers("Project", ReferenceKind.PARENT)]


class Milestone(Task, frozen=True, kw_only=True):
    assignee_id: Annotated[
        str | None, Refers("Rep", listed_as="assignedMilestones", adds_collaborator=True)
    ] = None


class Deliverable(Task, frozen=True, kw_only=True):
    assignee_id: Annotated[
        str | None, Refers("Rep", listed_as="assignedDeliverables", adds_collaborator=True)
    ] = None


class Resource(Record, frozen=True, kw_only=True):
    kind: Annotated[ResourceKind, Indexed()]
    quantity: Annotated[int, Between(0, 2**31 - 1)] = 1
    cost: Annotated[Link | None, Nested(Money)] = None
    project_id: Annotated[str, Refers("Project", ReferenceKind.PARENT)]


class SalesQuota(Record, frozen=True, kw_only=True):
    owner_can_write = False

    name: Annotated[str, NOT_BLANK] = "Quota"
    start_date: date
    end_date: date
    amount: Annotated[Link, Nested(Money)]
    rep_id: Annotated[str, Refers("Rep", ReferenceKind.PRIVATE_OWNER)]


class FieldDefinition(Record, frozen=True, kw_only=True):
    # The `enum_name` of a record type. Each `Model` restricts the field to its own types.
    record_type: str
    key: Annotated[str, ATTRIBUTE_KEY]
    type: FieldType
    options: FieldOptions = FieldOptions()
    is_required: bool = False
    required_from_stage: Stage | None = None


BUILT_IN_TYPES: tuple[type[Record], ...] = (
    Org,
    Rep,
    Customer,
    Contact,
    PipelineStep,
    Initiative,
    Project,
    Team,
    Member,
    Milestone,
    Deliverable,
    Resource,
    Activity,
    SalesQuota,
    FieldDefinition,
)
