"""`copyInitiative`."""

from datetime import date, datetime

import pytest

from salesgraph import Initiative, Node, Project, Status, Unique, extend, parent, record, stored
from tests.support.graphs import RunningGraph
from tests.support.harness import Org
from tests.support.history import get_event_cursor, get_events

COPY_MUTATION = """mutation($id: ID! = "initiative:1", $input: InitiativeUpdate, $days: Int! = 0, $key: String) {
  copyInitiative(id: $id, input: $input, shiftDays: $days, idempotencyKey: $key) { initiative { %s } }
}"""
COPY_ID_MUTATION = COPY_MUTATION % "id"
TREE_SELECTION = """name externalId stage step { id } probability startDate closeDate tags attributes rep { id }
  value { amount currency } activities { totalCount } collaborators { totalCount }
  projects { nodes {
    name status dueDate externalId site { city geo { lat } }
    milestones { nodes { name status dueDate assignee { id } } }
    teams { nodes { members { nodes { name rep { id } } } } }
  } }"""


def test_copy_resets_progress_and_shifts_dates(org):
    admin, ann = org.admin, org.add_rep("ann")
    project = {
        "name": "Survey",
        "status": "DONE",
        "dueDate": "2028-02-28",
        "externalId": "p1",
        "site": {"city": "Oslo", "geo": {"lat": 59.9, "lng": 10.7}},
        "milestones": [
            {"name": name, "status": "DONE", "dueDate": "2028-12-31", "assigneeId": ann.id} for name in "BA"
        ],
        "teams": [{"name": "Crew", "members": [{"name": "Ann", "repId": ann.id}]}],
    }
    admin.create(
        "Initiative",
        id="initiative:1",
        externalId="i1",
        stepId=admin.create("PipelineStep", stage="WON", position=1),
        probability=100,
        startDate="2028-01-01",
        closeDate="2028-03-01",
        tags=["a"],
        attributes={"roof": {"color": "red"}, "removed": 1},
        value={"amount": "10.50", "currency": "EUR"},
        activities=[{"name": "Call", "kind": "CALL"}],
        projects=[project],
    )
    source_query = f'{{ initiative(id: "initiative:1") {{ {TREE_SELECTION} }} }}'
    source = admin(source_query)
    patch = {"name": "Copy", "value": {"amount": "7.00"}, "attributes": {"removed": None}}
    copy = ann(COPY_MUTATION % TREE_SELECTION, input=patch, days=2)["copyInitiative"]["initiative"]
    milestones = [{"name": name, "status": "PLANNED", "dueDate": "2029-01-02", "assignee": None} for name in "BA"]
    expected_project = {
        "name": "Survey",
        "status": "PLANNED",
        "dueDate": "2028-03-01",
        "externalId": None,
        "site": {"city": "Oslo", "geo": {"lat": 59.9}},
        "milestones": {"nodes": milestones},
        "teams": {"nodes": [{"members": {"nodes": [{"name": "Ann", "rep": None}]}}]},
    }
    assert copy == dict.fromkeys(["externalId", "step", "probability", "closeDate"]) | {
        "name": "Copy",
        "stage": "PROSPECT",
        "startDate": "2028-01-03",
        "tags": ["a"],
        "attributes": {"roof": {"color": "red"}},
        "rep": {"id": ann.id},
        "value": {"amount": "7.00", "currency": "EUR"},
        "activities": {"totalCount": 0},
        "collaborators": {"totalCount": 0},
        "projects": {"nodes": [expected_project]},
    }
    assert admin(source_query) == source
    org.run_check()


def test_copy_is_authorized_and_idempotent(org):
    ann = org.add_rep("ann")
    org.admin.create("Initiative", id="initiative:1")
    assert ann.get_error(COPY_ID_MUTATION)["code"] == "NOT_FOUND"
    source_id = ann.create("Initiative")
    assert ann.get_error(COPY_ID_MUTATION, id=source_id, input={"repId": "rep:admin"})["code"] == "FORBIDDEN"
    assert ann(COPY_ID_MUTATION, id=source_id, key="k") == ann(COPY_ID_MUTATION, id=source_id, key="k")
    assert "idempotency" in ann.get_error(COPY_ID_MUTATION, id=source_id, key="k", days=1)["message"].lower()
    assert ann("{ initiatives { totalCount } }")["initiatives"]["totalCount"] == 2


@pytest.mark.parametrize("days", [3_000_000, -800_000, 2**31 - 1])
def test_date_out_of_range_is_rejected(org, days):
    org.admin.create("Initiative", id="initiative:1")
    org.admin.create("Project", id="project:1", initiativeId="initiative:1", dueDate="2028-01-01")
    cursor = get_event_cursor(org.admin)
    error = org.admin.get_error(COPY_ID_MUTATION, days=days)
    assert (error["code"], error["field"]) == ("BAD_USER_INPUT", "shiftDays")
    assert "dueDate of project:1, 2028-01-01" in error["message"]
    assert get_events(org.admin, after=cursor) == []


def test_field_definitions_apply_and_their_dates_shift(org):
    admin = org.admin
    admin.create("Initiative", id="initiative:1", attributes={"renewal": "2028-01-31", "code": "2028-01-31"})
    admin.create("FieldDefinition", recordType="INITIATIVE", key="renewal", type="DATE")
    admin.create("FieldDefinition", recordType="INITIATIVE", key="region", type="TEXT", isRequired=True)
    assert admin.get_error(COPY_ID_MUTATION)["field"] == "attributes.region"
    patch = {"attributes": {"region": "North"}}
    assert "attributes.renewal" in admin.get_error(COPY_ID_MUTATION, input=patch, days=3_000_000)["message"]
    copy = admin(COPY_MUTATION % "attributes", input=patch, days=1)["copyInitiative"]["initiative"]
    assert copy["attributes"] == {"renewal": "2028-02-01", "code": "2028-01-31", "region": "North"}


def test_write_limit_excludes_activities(serve):
    org = Org(serve(max_write_records=30))
    child = {"name": "x", "initiativeId": "initiative:1"}
    org.import_records(
        [{"id": "initiative:1", "name": "x", "repId": "rep:admin"}]
        + [child | {"id": f"activity:{index}", "kind": "NOTE"} for index in range(5)]
        + [child | {"id": f"project:{index}"} for index in range(29)]
    )
    copy = org.admin(COPY_MUTATION % "projects { totalCount }")["copyInitiative"]["initiative"]
    assert copy["projects"]["totalCount"] == 29
    org.import_records([child | {"id": "project:extra"}])
    error = org.admin.get_error(COPY_ID_MUTATION)
    assert error["code"] == "LIMIT_EXCEEDED"
    assert "initiative:1 and its descendants to total at most 30" in error["message"]


@record(description="An inspection of a project's site.")
class Inspection(Node):
    project: Project = parent("The inspected project.")
    status: Status = stored("Its status.")
    planned_on: date | None = stored("Its date.")
    starts_at: datetime | None = stored("Its start time.")
    permit: str | None = stored("Its permit number.", Unique())


@record(description="A licence for an initiative.")
class Licence(Node):
    initiative: Initiative = parent("The licensed initiative.")
    serial: str = stored("Its serial number.", Unique())


@extend(Initiative)
class InitiativeDates:
    review_on: date | None = stored("The date of its review.")


def test_custom_types_and_fields_are_copied(redis_url):
    with RunningGraph(redis_url, types=[Inspection, Licence, InitiativeDates]) as graph:
        inspection = {"name": "x", "status": "DONE", "plannedOn": "2028-01-01", "permit": "p"}
        inspection["startsAt"] = "2028-01-01T09:00:00Z"
        projects = [{"name": "x", "inspections": [inspection]}]
        graph.create("Initiative", id="initiative:1", reviewOn="2028-06-01", projects=projects)
        selection = "reviewOn projects { nodes { inspections { nodes { status plannedOn startsAt permit } } } }"
        copy = graph.get_data(COPY_MUTATION % selection, days=-1)["copyInitiative"]["initiative"]
        assert copy["reviewOn"] == "2028-05-31"
        assert copy["projects"]["nodes"][0]["inspections"]["nodes"] == [
            {"status": "PLANNED", "plannedOn": "2027-12-31", "startsAt": "2027-12-31T09:00:00.000Z", "permit": None}
        ]
        graph.create("Licence", initiativeId="initiative:1", serial="s")
        (error,) = graph.execute(COPY_ID_MUTATION)["errors"]
        assert "Licence.serial is required and unique" in error["message"]
