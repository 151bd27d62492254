"""The GraphQL output types of the built-in records.

`storage/model/records.py` defines how each record is stored. Startup fails if the two differ.
"""

from datetime import date, datetime
from decimal import Decimal
from typing import Any

import strawberry
from strawberry.scalars import JSON

from salesgraph.resolvers import capabilities, connections, history, records
from salesgraph.resolvers.exchange_rates import resolve_current_rates, resolve_rate_history
from salesgraph.resolvers.field_definitions import resolve_invalid_count
from salesgraph.schema.types.fields import (
    Argument,
    connection_field,
    register_enum,
    resolved_field,
    stored,
)
from salesgraph.storage.model.records import ActivityKind as ActivityKind
from salesgraph.storage.model.records import FieldType as FieldType
from salesgraph.storage.model.records import ResourceKind as ResourceKind
from salesgraph.storage.model.records import Role as Role
from salesgraph.storage.model.records import Stage as Stage
from salesgraph.storage.model.records import Status as Status

register_enum(
    Role,
    "The role of a rep, which determines what they can read and write.",
    ADMIN="Can read and write every record in the org.",
    MANAGER="Can have reports, and can read and write the records that those reports own.",
    REP="Can read and write the initiatives that they own or collaborate on.",
)
register_enum(
    Stage,
    "The stage of an initiative in the sales pipeline.",
    PROSPECT="The lead has not been qualified yet.",
    QUALIFIED="The customer has a confirmed need and budget.",
    PROPOSAL="A proposal has been sent to the customer.",
    WON="The initiative is closed, and the customer accepted.",
    LOST="The initiative is closed, and the customer declined.",
)
register_enum(
    Status,
    "The progress of a project, milestone or deliverable.",
    PLANNED="Work has not started.",
    ACTIVE="Work is in progress.",
    DONE="Work is complete.",
    CANCELLED="Work was cancelled before completion.",
)
register_enum(
    ResourceKind,
    "The category of a resource.",
    PERSON="A person's working time.",
    EQUIPMENT="Machines and tools.",
    SOFTWARE="Software licences and services.",
    MATERIAL="Consumable materials.",
)
register_enum(
    ActivityKind,
    "The category of an activity.",
    NOTE="A written note.",
    CALL="A phone call.",
    MEETING="An in-person or video meeting.",
    EMAIL="A sent or received email.",
)
register_enum(
    FieldType,
    "The type of the values that a field definition allows.",
    TEXT="A string.",
    NUMBER="A JSON number.",
    BOOLEAN="True or false.",
    DATE="A string of the form `2026-03-01`.",
    CHOICE="The `value` of one option.",
    MULTI_CHOICE="A list of the distinct `value`s of any number of options.",
)


@strawberry.type(description="A monetary amount in a specific currency.")
class Money:
    amount: Decimal = stored("The exact amount in the currency's main unit, such as dollars.")
    currency: str = stored(
        "The ISO 4217 currency code, such as `USD`. "
        "A new amount without one uses the org's currency."
    )


@strawberry.type(description="An exchange rate from another currency to the org's currency.")
class ExchangeRate:
    currency: str = stored("The ISO 4217 code of the source currency, such as `EUR`.")
    rate: Decimal = stored(
        "The value of one unit of `currency` in the org's currency. Must be greater than 0."
    )


@strawberry.type(description="An exchange rate that applies from a date until the next one.")
class DatedExchangeRate:
    currency: str = stored("The ISO 4217 code of the source currency, such as `EUR`.")
    rate: Decimal | None = stored(
        "The value of one unit of `currency` in the org's currency. Must be greater than 0. Null "
        "if the currency was removed, and has no rate from `validFrom`."
    )
    valid_from: date | None = stored(
        "The first date on which the rate applies. A currency's first rate also covers all earlier "
        "dates, so its date can be null."
    )


@strawberry.type(description="A pair of geographic coordinates.")
class Geo:
    lat: float = stored("The latitude in degrees, from -90 to 90.")
    lng: float = stored("The longitude in degrees, from -180 to 180.")


@strawberry.type(description="A postal address.")
class Address:
    street: str | None = stored("The street name and number.")
    city: str | None = stored("The city or town.")
    region: str | None = stored("The state, province or county.")
    postal_code: str | None = stored("The postal or ZIP code.")
    country: str | None = stored("The country.")
    geo: Geo | None = stored("The geographic coordinates of the address.")


@strawberry.interface(description="The fields that all record types have in common.")
class Node:
    id: strawberry.ID = stored(
        "The ID of the record, in the form `<type>:<key>`, such as `project:42`. "
        "Unique only within the org."
    )
    name: str = stored("The display name of the record.")
    version: int = stored(
        "The version of the record. "
        "It starts at 1 and increases by 1 with each update to the record's own fields."
    )
    created_at: datetime = stored("The time at which the record was created.")
    updated_at: datetime = stored("The time at which the record was last updated.")
    created_by: Rep | None = resolved_field(
        "The rep who created the record. "
        "Null if it was created from the command line or the rep has been deleted.",
        history.resolve_created_by,
    )
    updated_by: Rep | None = resolved_field(
        "The rep who last updated the record, or its creator if it has never been updated. "
        "Null if that change was made from the command line or the rep has been deleted.",
        history.resolve_updated_by,
    )
    external_id: str | None = stored(
        "The ID of the record in an external system. Case-sensitive, and unique per record type."
    )
    attributes: JSON | None = resolved_field(
        "Custom data as a free-form JSON object. Every scalar value in it can be used in filters.",
        records.resolve_attributes,
        Argument(
            "path",
            str | None,
            "Returns only the value at this path, such as `roof.color`. "
            r"Use `\.` for a dot in a key.",
        ),
    )
    viewer_can_update: bool = resolved_field(
        "Whether the caller and their token may update the record. "
        "A move or a change of collaborators can require more permissions.",
        capabilities.resolve_viewer_can_update,
    )
    viewer_can_delete: bool = resolved_field(
        "Whether the caller and their token may delete the record. "
        "Its dependents can still prevent that, and a cascade can require more permissions.",
        capabilities.resolve_viewer_can_delete,
    )

    @classmethod
    def resolve_type(cls, record: Any, *_: Any) -> str:
        """Return the GraphQL type name of `record`, which equals the name of its storage struct."""
        return type(record).__name__

    @classmethod
    def is_type_of(cls, record: Any, _: Any) -> bool:
        return type(record).__name__ == cls.__name__


@strawberry.type(description="A sales organisation. Every other record belongs to exactly one org.")
class Org(Node):
    slug: str = stored("The unique short name that identifies the org on the command line.")
    currency: str = stored(
        "The ISO 4217 code of the currency used for totals and for amounts that specify no "
        "currency."
    )
    time_zone: str = stored(
        "The IANA time zone used to convert timestamps to dates, such as `Europe/Paris`."
    )
    fiscal_year_start: int = stored("The first month of the fiscal year, from 1 to 12.")
    exchange_rates: list[ExchangeRate] = resolved_field(
        "Today's rates from other currencies to `currency`. An update replaces the entire list "
        "from today, and earlier dates keep their rates. If the org has rates, an update that "
        "changes `currency` must also set this field or `exchangeRateHistory`.",
        resolve_current_rates,
    )
    exchange_rate_history: list[DatedExchangeRate] = resolved_field(
        "The rates of all dates, sorted by currency and date. An update replaces the entire list.",
        resolve_rate_history,
    )
    address: Address | None = stored("The address of the org's head office.")
    reps: list[Rep] = connection_field("All reps in the org.", connections.load_all_records)
    customers: list[Customer] = connection_field(
        "All customers of the org.", connections.load_all_records
    )
    initiatives: list[Initiative] = connection_field(
        "All initiatives that are visible to the caller.", connections.load_all_records
    )


@strawberry.type(description="A user of the org: a sales representative, manager or admin.")
class Rep(Node):
    email: str | None = stored(
        "The rep's email address. "
        "Every rep has one, and it is unique within the org, ignoring case."
    )
    role: Role = stored("The rep's role, which determines what they can read and write.")
    active: bool = stored("Whether the rep is active. An inactive rep cannot authenticate.")
    manager: Rep | None = stored(
        "The rep's direct manager, who must have the `MANAGER` or `ADMIN` role."
    )
    reports: list[Rep] = connection_field("The rep's direct reports.")
    initiatives: list[Initiative] = connection_field("The initiatives that the rep owns.")
    team_initiatives: list[Initiative] = connection_field(
        "The initiatives owned by the rep or by their direct and indirect reports.",
        connections.load_team_records,
    )
    shared_initiatives: list[Initiative] = connection_field(
        "The initiatives that the rep collaborates on, as a team member or an assignee.",
        connections.load_shared_initiatives,
    )
    customers: list[Customer] = connection_field("The customers that the rep owns.")
    memberships: list[Member] = connection_field("The rep's memberships in project teams.")
    assigned_milestones: list[Milestone] = connection_field("The milestones assigned to the rep.")
    assigned_deliverables: list[Deliverable] = connection_field(
        "The deliverables assigned to the rep."
    )
    sales_quotas: list[SalesQuota] = connection_field(
        "The rep's sales quotas, if they are visible to the caller."
    )
    team_sales_quotas: list[SalesQuota] = connection_field(
        "The sales quotas of the rep and of their direct and indirect reports.",
        connections.load_team_records,
    )


@strawberry.type(description="A company that the org sells to.")
class Customer(Node):
    industry: str | None = stored("The customer's industry.")
    website: str | None = stored("The URL of the customer's website.")
    phone: str | None = stored("The customer's main phone number.")
    tags: list[str] = stored("Free-form labels for the customer.")
    address: Address | None = stored("The customer's postal address.")
    revenue: Money | None = stored("The customer's annual revenue.")
    owner: Rep | None = stored("The rep who owns the customer and can update it and its contacts.")
    parent: Customer | None = stored(
        "The customer's parent company. It has no effect on access, and cannot form a cycle."
    )
    subsidiaries: list[Customer] = connection_field("The customer's direct subsidiaries.")
    contacts: list[Contact] = connection_field("The contacts who work for the customer.")
    initiatives: list[Initiative] = connection_field(
        "The customer's initiatives that are visible to the caller."
    )


@strawberry.type(
    description="A person who works for a customer. "
    "Any rep can create contacts and update the contacts that they created."
)
class Contact(Node):
    email: str | None = stored("The contact's email address.")
    phone: str | None = stored("The contact's phone number.")
    title: str | None = stored("The contact's job title.")
    birth_date: date | None = stored("The contact's date of birth.")
    address: Address | None = stored("The contact's postal address.")
    customer: Customer | None = stored("The customer that the contact works for.")
    activities: list[Activity] = connection_field(
        "The activities with the contact that are visible to the caller."
    )


@strawberry.type(
    description="A custom subdivision of a pipeline stage. "
    "Only admins can create, update or delete steps."
)
class PipelineStep(Node):
    stage: Stage = stored(
        "The stage that the step belongs to. It cannot be changed while the step has initiatives."
    )
    probability: int | None = stored(
        "The default win probability of initiatives at this step, as a percentage from 0 to 100."
    )
    position: int = stored("The sort position of the step. Lower values come first.")
    initiatives: list[Initiative] = connection_field(
        "The initiatives at this step that are visible to the caller."
    )


@strawberry.type(
    description="A sales opportunity, or deal. An initiative and its descendants are visible only "
    "to its owner, its collaborators, their direct and indirect managers, and admins."
)
class Initiative(Node):
    description: str | None = stored("The description of the initiative.")
    stage: Stage = stored("The current stage of the initiative in the sales pipeline.")
    stage_entered_at: datetime | None = stored(
        "The time at which `stage` last changed, or the creation time if it has never changed. If "
        "`salesgraph feed` created the initiative in its current stage, this is the time in the "
        "source file or, failing that, the start of `closeDate` for a closed initiative. Null if "
        "unknown."
    )
    start_date: date | None = stored("The start date of the initiative.")
    due_date: date | None = stored("The date on which the initiative is expected to close.")
    close_date: date | None = stored(
        "The date on which the initiative was won or lost. Unless the input includes this field, "
        "an update that closes the initiative sets it to the current date, and an update that "
        "reopens the initiative clears it."
    )
    days_to_close: int | None = stored(
        "The number of days from `startDate` to `closeDate`. Null if either date is null."
    )
    last_activity_at: datetime | None = resolved_field(
        "The latest `occurredAt` of the initiative's activities. Null if it has none.",
        records.resolve_last_activity_at,
    )
    tags: list[str] = stored("Free-form labels for the initiative.")
    value: Money | None = stored("The monetary value of the initiative.")
    rep: Rep = stored("The rep who owns the initiative.")
    customer: Customer | None = stored("The customer that the initiative is for.")
    step: PipelineStep | None = stored(
        "The pipeline step within the current stage. "
        "Setting a step also sets `stage`, and setting a different `stage` clears the step."
    )
    probability: int | None = stored(
        "The win probability, as a percentage from 0 to 100. "
        "If null, forecasts use the probability of the step or stage."
    )
    collaborators: list[Rep] = connection_field(
        "The reps who are team members or assignees in any of the initiative's projects.",
        connections.load_collaborators,
    )
    projects: list[Project] = connection_field("The projects that belong to the initiative.")
    activities: list[Activity] = connection_field(
        "The notes, calls, meetings and emails logged on the initiative."
    )


@strawberry.type(
    description="A note, call, meeting or email logged on an initiative. "
    "Only its author and admins can update it."
)
class Activity(Node):
    kind: ActivityKind = stored("The category of the activity.")
    body: str | None = stored("The text content of the activity.")
    occurred_at: datetime = stored("The time at which the activity occurred.")
    initiative: Initiative = stored("The initiative that the activity belongs to.")
    contact: Contact | None = stored(
        "The contact involved in the activity. Deleting the contact sets this to null."
    )


@strawberry.type(
    description="A unit of work within an initiative, with its own teams, milestones, "
    "deliverables and resources."
)
class Project(Node):
    description: str | None = stored("The description of the project.")
    status: Status = stored("The current status of the project.")
    start_date: date | None = stored("The start date of the project.")
    due_date: date | None = stored("The due date of the project.")
    budget: Money | None = stored("The budget of the project.")
    site: Address | None = stored("The address of the project's work site.")
    initiative: Initiative = stored("The initiative that the project belongs to.")
    teams: list[Team] = connection_field("The teams that work on the project.")
    milestones: list[Milestone] = connection_field("The milestones of the project.")
    deliverables: list[Deliverable] = connection_field("The deliverables of the project.")
    resources: list[Resource] = connection_field("The resources that the project uses.")


@strawberry.type(description="A group of people who work together on a project.")
class Team(Node):
    project: Project = stored("The project that the team belongs to.")
    members: list[Member] = connection_field("The members of the team.")


@strawberry.type(description="A person on a project team, optionally linked to a rep.")
class Member(Node):
    email: str | None = stored("The member's email address.")
    title: str | None = stored("The member's role on the team.")
    team: Team = stored("The team that the member belongs to.")
    rep: Rep | None = stored(
        "The rep linked to the member. That rep becomes a collaborator on the initiative."
    )


@strawberry.type(description="A checkpoint in the schedule of a project.")
class Milestone(Node):
    status: Status = stored("The current status of the milestone.")
    due_date: date | None = stored("The due date of the milestone.")
    project: Project = stored("The project that the milestone belongs to.")
    assignee: Rep | None = stored(
        "The rep assigned to the milestone. That rep becomes a collaborator on the initiative."
    )


@strawberry.type(description="An output that a project must deliver.")
class Deliverable(Node):
    status: Status = stored("The current status of the deliverable.")
    due_date: date | None = stored("The due date of the deliverable.")
    project: Project = stored("The project that the deliverable belongs to.")
    assignee: Rep | None = stored(
        "The rep assigned to the deliverable. That rep becomes a collaborator on the initiative."
    )


@strawberry.type(description="Labour, equipment, software or material that a project uses.")
class Resource(Node):
    kind: ResourceKind = stored("The category of the resource.")
    quantity: int = stored("The number of units.")
    cost: Money | None = stored("The cost of the resource.")
    project: Project = stored("The project that the resource belongs to.")


@strawberry.type(
    description="The amount that a rep is expected to win in a range of dates. It is visible to "
    "the rep, their direct and indirect managers, and admins. Only those managers and admins can "
    "create, update or delete it. The ranges of one rep's quotas cannot overlap."
)
class SalesQuota(Node):
    start_date: date = stored("The first day of the quota's range.")
    end_date: date = stored("The last day of the quota's range. It cannot precede `startDate`.")
    amount: Money = stored("The amount to win in the whole range, excluding reports' quotas.")
    rep: Rep = stored("The rep to whom the quota applies.")


@strawberry.type(description="One allowed value of a `CHOICE` or `MULTI_CHOICE` field.")
class FieldOption:
    value: str = stored("The string that is stored in `attributes`. Unique within the field.")
    label: str = stored("The display name of the option. Unique within the field.")
    is_retired: bool = stored("If true, records keep the value, but no write can newly set it.")


@strawberry.type(
    description="The type and the constraints of one top-level attribute of a record type. `name` "
    "is its label. Writes validate the values that they change. Only admins can create, update or "
    "delete definitions."
)
class FieldDefinition(Node):
    # Each graph replaces this annotation with its own `RecordType` enum.
    record_type: str = stored("The type of the records that have the field. It cannot change.")
    key: str = stored(
        "The key of the value in `attributes`. It is unique per record type, and cannot change."
    )
    type: FieldType = stored("The type of the field's values. It cannot change.")
    options: list[FieldOption] = stored(
        "The options of a `CHOICE` or `MULTI_CHOICE` field, in display order. "
        "An update replaces the entire list."
    )
    is_required: bool = stored("Whether a create must set the value, and no update can clear it.")
    required_from_stage: Stage | None = stored(
        "An initiative needs the value to enter this stage or a later one, except `LOST`, and "
        "cannot clear it there."
    )
    invalid_count: int = resolved_field(
        "The number of records that the caller can read whose value is invalid, or is missing "
        "where it is required. A retired option is valid.",
        resolve_invalid_count,
    )
