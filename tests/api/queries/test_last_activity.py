"""`Initiative.lastActivityAt`, under each query strategy."""

from datetime import datetime

import pytest

from salesgraph import Initiative, SalesGraph, extend, stored
from tests.api.queries.test_orders import deals as deals
from tests.support.history import RESTORE_MUTATION

JANUARY, FEBRUARY, MARCH = (f"2026-0{month}-01T00:00:00.000Z" for month in (1, 2, 3))
BEFORE_EPOCH = "1969-12-31T00:00:00.000Z"


def build_activity(key, initiative_key, occurred_at):
    fields = {"name": "Call", "kind": "CALL", "occurredAt": occurred_at}
    return {"id": f"activity:{key}", "initiativeId": f"initiative:{initiative_key}"} | fields


def assert_times(deals, **expected):
    """Assert each initiative's value by reading, filtering and sorting. `expected` is in descending order."""
    query = "{ initiatives(first: 3) { nodes { id version lastActivityAt } } }"
    nodes = deals.org.admin(query)["initiatives"]["nodes"]
    assert {node["id"].partition(":")[2]: node["lastActivityAt"] for node in nodes} == expected
    assert {node["version"] for node in nodes} == {1}
    assert deals.query_keys("orderBy: LAST_ACTIVITY_AT_DESC") == " ".join(expected)
    for value in set(expected.values()):
        condition = {"gte": value, "lte": value} if value else {"isNull": True}
        expected_keys = [key for key in expected if expected[key] == value]
        assert deals.query_keys(where={"lastActivityAt": condition}).split() == expected_keys


def test_value_follows_every_write_of_an_activity(deals):
    admin = deals.org.admin
    deals.load(a={}, b={}, c={})
    assert_times(deals, a=None, b=None, c=None)
    deals.org.import_records(
        [build_activity(1, "a", FEBRUARY), build_activity(2, "a", BEFORE_EPOCH), build_activity(3, "b", JANUARY)]
    )
    assert_times(deals, a=FEBRUARY, b=JANUARY, c=None)
    admin.update("activity:3", occurredAt=MARCH)
    assert_times(deals, b=MARCH, a=FEBRUARY, c=None)
    admin.update("activity:1", initiativeId="initiative:c")
    assert_times(deals, b=MARCH, c=FEBRUARY, a=BEFORE_EPOCH)
    assert deals.paginate_keys("orderBy: LAST_ACTIVITY_AT_ASC") == "a c b"
    admin.delete("activity:3")
    assert_times(deals, c=FEBRUARY, a=BEFORE_EPOCH, b=None)
    admin(RESTORE_MUTATION, id="activity:3")
    admin.create("Activity", initiativeId="initiative:a", kind="NOTE", occurredAt=JANUARY)
    assert_times(deals, b=MARCH, c=FEBRUARY, a=JANUARY)


def test_long_list_of_activities_is_read_in_full(org):
    org.admin.create("Initiative", id="initiative:a")
    org.import_records([build_activity(index, "a", MARCH if index == 505 else JANUARY) for index in range(510)])
    assert org.admin('{ initiative(id: "initiative:a") { lastActivityAt } }')["initiative"]["lastActivityAt"] == MARCH


def test_sheet_export_filters_by_value(org):
    for key in "ab":
        org.admin.create("Initiative", id=f"initiative:{key}")
    org.import_records([build_activity(1, "b", MARCH)])
    filter = f'{{"lastActivityAt": {{"gt": "{JANUARY}"}}}}'
    output = org.run_cli("export", "--type", "initiatives", "--filter", filter).stdout
    assert "initiative:b" in output
    assert "initiative:a" not in output


@pytest.mark.parametrize("arguments", ["by: [LAST_ACTIVITY_AT_DAY]", "filter: { lastActivityAt: { isNull: true } }"])
def test_pipeline_rejects_field(org, arguments):
    org.admin.create("Initiative")
    error = org.admin.get_error(f'{{ pipeline(asOf: "2999-01-01T00:00:00Z", {arguments}) {{ count }} }}')
    assert error["code"] == "BAD_USER_INPUT"
    assert "lastActivityAt" in error["message"]


def test_relative_filter_finds_initiatives_without_recent_activity(deals):
    deals.load(recent={}, old={}, never={})
    deals.org.import_records([build_activity(1, "old", BEFORE_EPOCH)])
    deals.org.admin.create("Activity", initiativeId="initiative:recent", kind="CALL")
    is_recent = {"lastActivityAt": {"within": {"unit": "DAY", "from": -29}}}
    assert deals.query_keys(where=is_recent) == "recent"
    assert deals.query_keys(where={"not": is_recent}) == "old never"


def test_custom_field_with_the_same_name_fails_at_startup():
    @extend(Initiative)
    class InitiativeExtension:
        last_activity_at: datetime | None = stored("A custom field.")

    with pytest.raises(TypeError, match="lastActivityAt"):
        SalesGraph(types=[InitiativeExtension])
