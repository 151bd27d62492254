"""The record types, as the API documents them."""

from functools import cache

ENUMS = {
    "Role": ["ADMIN", "MANAGER", "REP"],
    "Stage": ["PROSPECT", "QUALIFIED", "PROPOSAL", "WON", "LOST"],
    "Status": ["PLANNED", "ACTIVE", "DONE", "CANCELLED"],
    "ResourceKind": ["PERSON", "EQUIPMENT", "SOFTWARE", "MATERIAL"],
    "ActivityKind": ["NOTE", "CALL", "MEETING", "EMAIL"],
    "FieldType": ["TEXT", "NUMBER", "BOOLEAN", "DATE", "CHOICE", "MULTI_CHOICE"],
    # A subset of the enum, in its order.
    "RecordType": ["REP", "CUSTOMER", "INITIATIVE", "PROJECT"],
}


def _parse_fields(text):
    """Parse `"title dueDate:Date"` into `{"title": "String", "dueDate": "Date"}`."""
    return {name: type_ or "String" for name, _, type_ in (word.partition(":") for word in text.split())}


MANAGED_FIELDS = _parse_fields("id:ID version:Int createdAt:DateTime updatedAt:DateTime slug daysToClose:Int")
MANAGED_FIELDS["lastActivityAt"] = "DateTime"
_NODE = "id:ID name version:Int createdAt:DateTime updatedAt:DateTime externalId attributes:JSON "
_DATES = " startDate:Date dueDate:Date "
NESTED = {
    "Money": _parse_fields("amount:Decimal currency"),
    "Geo": _parse_fields("lat:Float lng:Float"),
    "Address": _parse_fields("street city region postalCode country geo:Geo"),
}
RECORD_FIELDS = {
    "Org": _parse_fields(_NODE + "currency address:Address"),
    "Rep": _parse_fields(_NODE + "email role:Role active:Boolean"),
    "Customer": _parse_fields(_NODE + "industry website phone tags:Tags address:Address revenue:Money"),
    "Contact": _parse_fields(_NODE + "email phone title birthDate:Date address:Address"),
    "Initiative": _parse_fields(
        _NODE + "description stage:Stage closeDate:Date tags:Tags value:Money daysToClose:Int probability:Int" + _DATES
    ),
    "Project": _parse_fields(_NODE + "description status:Status budget:Money site:Address" + _DATES),
    "Team": _parse_fields(_NODE),
    "Member": _parse_fields(_NODE + "email title"),
    "Milestone": _parse_fields(_NODE + "status:Status dueDate:Date"),
    "Deliverable": _parse_fields(_NODE + "status:Status dueDate:Date"),
    "Resource": _parse_fields(_NODE + "kind:ResourceKind quantity:Int cost:Money"),
    "Activity": _parse_fields(_NODE + "kind:ActivityKind body occurredAt:DateTime"),
    "PipelineStep": _parse_fields(_NODE + "stage:Stage probability:Int position:Int"),
    "SalesQuota": _parse_fields(_NODE + "startDate:Date endDate:Date amount:Money"),
    # The model has no options or requirements. tests/api/writes/test_field_enforcement.py covers them.
    "FieldDefinition": _parse_fields(_NODE + "recordType:RecordType key type:FieldType"),
}
# It depends on other records, so `RepView` computes it.
RECORD_FIELDS["Initiative"]["lastActivityAt"] = "DateTime"
FIELDS = NESTED | RECORD_FIELDS
LISTABLE_TYPES = [name for name in RECORD_FIELDS if name != "Org"]
SEARCHABLE_TYPES = ["Rep", "Customer", "Contact", "Initiative", "Project"]

REFERENCES = {name: {} for name in FIELDS} | {
    "Rep": {"manager": "Rep"},
    "Customer": {"owner": "Rep", "parent": "Customer"},
    "Contact": {"customer": "Customer"},
    "Initiative": {"rep": "Rep", "customer": "Customer", "step": "PipelineStep"},
    "Project": {"initiative": "Initiative"},
    "Team": {"project": "Project"},
    "Member": {"team": "Team", "rep": "Rep"},
    "Milestone": {"project": "Project", "assignee": "Rep"},
    "Deliverable": {"project": "Project", "assignee": "Rep"},
    "Resource": {"project": "Project"},
    "Activity": {"initiative": "Initiative", "contact": "Contact"},
    "SalesQuota": {"rep": "Rep"},
}
# The references that can be filtered and grouped by, but not written.
COMPUTED_REFERENCES = {name: {} for name in FIELDS} | {"Customer": {"root": "Customer"}}
# The field that makes a rep a collaborator on the record's initiative.
COLLABORATOR_FIELDS = {"Member": "repId", "Milestone": "assigneeId", "Deliverable": "assigneeId"}


def get_type_key(type_name):
    return type_name[0].lower() + type_name[1:]


def get_plural_name(type_name):
    return {"Activity": "activities"}.get(type_name) or get_type_key(type_name) + "s"


# For each type, the (source type, reference) pairs that target it.
REFERRERS = {
    name: [
        (source, reference)
        for source in LISTABLE_TYPES
        for reference, target in REFERENCES[source].items()
        if target == name
    ]
    for name in FIELDS
}
_LIST_NAMES = {
    ("Rep", "manager"): "reports",
    ("Customer", "parent"): "subsidiaries",
    ("Member", "rep"): "memberships",
    ("Milestone", "assignee"): "assignedMilestones",
    ("Deliverable", "assignee"): "assignedDeliverables",
}
_UNLISTED = [("Initiative", "step"), ("Activity", "contact")]
LISTS = {
    name: {_LIST_NAMES.get(pair, get_plural_name(pair[0])): pair for pair in pairs if pair not in _UNLISTED}
    for name, pairs in REFERRERS.items()
}
# Lists that are not the inverse of a single reference, with their item types.
_OTHER_LISTS = {
    "Org": {"reps": "Rep", "customers": "Customer", "initiatives": "Initiative"},
    "Rep": {"teamInitiatives": "Initiative", "sharedInitiatives": "Initiative", "teamSalesQuotas": "SalesQuota"},
    "Initiative": {"collaborators": "Rep"},
}
# For each child type, the reference to the parent with which it is created and cascade-deleted.
_ROOT_TYPES = ("Rep", "Customer", "Initiative", "PipelineStep", "SalesQuota", "FieldDefinition")
PARENT = {name: next(iter(REFERENCES[name])) for name in LISTABLE_TYPES if name not in _ROOT_TYPES}
CHILDREN = {
    name: {
        key: (source, reference) for key, (source, reference) in LISTS[name].items() if PARENT.get(source) == reference
    }
    for name in RECORD_FIELDS
}

DEFAULTS = {"role": "REP", "active": True, "stage": "PROSPECT", "status": "PLANNED", "quantity": 1, "tags": []}
_REQUIRED = {"name", "currency", "amount", "lat", "lng", "kind", "position", "occurredAt"}
_REQUIRED |= {"initiativeId", "projectId", "teamId"}
_REQUIRED_BY_TYPE = {("Rep", "email"), ("Initiative", "repId")}
_REQUIRED_BY_TYPE |= {("SalesQuota", name) for name in ("repId", "startDate", "endDate")}
_REQUIRED_BY_TYPE |= {("FieldDefinition", name) for name in ("recordType", "key", "type")}


def is_non_null(type_name, field):
    return field in _REQUIRED or field in DEFAULTS or (type_name, field) in _REQUIRED_BY_TYPE


def has_default(type_name, field):
    if type_name == "SalesQuota":
        return field == "name"
    if type_name == "PipelineStep":
        return False
    return field in (*DEFAULTS, "repId", "occurredAt")


def get_money_field(type_name):
    return next((name for name, type_ in RECORD_FIELDS[type_name].items() if type_ == "Money"), None)


@cache
def get_type_name(record_id):
    return record_id[0].upper() + record_id[1 : record_id.index(":")]


def get_list_names(type_name):
    return [*LISTS[type_name], *_OTHER_LISTS.get(type_name, {})]


def get_item_type(list_name):
    return _LISTED_TYPES[list_name]


_LISTED_TYPES = {get_plural_name(name): name for name in LISTABLE_TYPES}
_LISTED_TYPES |= {name: source for (source, _), name in _LIST_NAMES.items()}
_LISTED_TYPES |= _OTHER_LISTS["Rep"] | _OTHER_LISTS["Initiative"]


def iter_scalar_fields(type_name, prefix=()):
    """Yield the path and type of each scalar field, including those of nested objects."""
    for name, type_ in FIELDS[type_name].items():
        if type_ in NESTED:
            yield from iter_scalar_fields(type_, (*prefix, name))
        elif type_ not in ("JSON", "Tags"):
            yield (*prefix, name), type_
