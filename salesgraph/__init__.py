"""A GraphQL API over a sales hierarchy, with Redis as its database."""

# The imports are lazy so that a command loads only what it uses.
lazy from salesgraph.graph import SalesGraph
lazy from salesgraph.resolvers.context import Context
lazy from salesgraph.schema.declarations.decorators import extend, owner, parent, record, reference
lazy from salesgraph.schema.types.fields import stored
lazy from salesgraph.schema.types.records import (
    Activity,
    ActivityKind,
    Address,
    Contact,
    Customer,
    Deliverable,
    FieldDefinition,
    FieldType,
    Geo,
    Initiative,
    Member,
    Milestone,
    Money,
    Node,
    Org,
    PipelineStep,
    Project,
    Rep,
    Resource,
    ResourceKind,
    Role,
    SalesQuota,
    Stage,
    Status,
    Team,
)
lazy from salesgraph.settings import Settings
lazy from salesgraph.storage.model.traits import Between, Indexed, Matches, Searched, Unique

__version__ = "0.3.0"

__all__ = [
    "Activity",
    "ActivityKind",
    "Address",
    "Between",
    "Contact",
    "Context",
    "Customer",
    "Deliverable",
    "FieldDefinition",
    "FieldType",
    "Geo",
    "Indexed",
    "Initiative",
    "Matches",
    "Member",
    "Milestone",
    "Money",
    "Node",
    "Org",
    "PipelineStep",
    "Project",
    "Rep",
    "Resource",
    "ResourceKind",
    "Role",
    "SalesGraph",
    "SalesQuota",
    "Searched",
    "Settings",
    "Stage",
    "Status",
    "Team",
    "Unique",
    "extend",
    "owner",
    "parent",
    "record",
    "reference",
    "stored",
]
