"""`groups(byReferenceAttributes:)`, under each query strategy."""

import pytest

from tests.api.queries.test_orders import deals as deals

GROUPS = """query($filter: InitiativeFilter, $items: [ReferenceAttribute!]) { initiatives(filter: $filter) {
  groups(by: [STAGE], byAttributes: ["product"], byReferenceAttributes: $items) { key count } } }"""
OFFICE = {"reference": "rep", "path": "office"}
REGION = {"reference": "customer", "path": "site.region"}


def query_groups(deals, *items):
    groups = deals.org.admin(GROUPS, filter=deals.filter, items=items)["initiatives"]["groups"]
    return [(*group["key"], group["count"]) for group in groups]


def test_keys_follow_own_attributes_and_reflect_updates_of_targets(deals):
    admin, ann = deals.org.admin, deals.org.add_rep("ann")
    admin.update(ann.id, attributes={"office": "East"})
    customer_id = admin.create("Customer", attributes={"site": {"region": 7}})
    # No initiative refers to it, so its several values are not an error.
    admin.create("Customer", attributes={"site": [{"region": 1}, {"region": 2}]})
    fields = {"repId": ann.id, "customerId": customer_id, "attributes": {"product": "Roof"}}
    deals.load(a=fields, b=fields, c={})
    null_group = "PROSPECT", None, None, None, 1
    assert query_groups(deals, OFFICE, REGION) == [("PROSPECT", "Roof", "East", "7", 2), null_group]
    admin.update(ann.id, attributes={"office": "West"})
    assert query_groups(deals, REGION, OFFICE) == [("PROSPECT", "Roof", "7", "West", 2), null_group]
    admin.update(customer_id, attributes={"site": [{"region": 1}, {"region": 2}]})
    assert "leads into an array" in admin.get_error(GROUPS, filter=deals.filter, items=[REGION])["message"]


def test_pipeline_groups_by_reference_attribute(org):
    org.admin.update(org.admin.id, attributes={"office": "East"})
    org.admin.create("Initiative")
    query = """query($items: [ReferenceAttribute!]) {
      pipeline(asOf: "2999-01-01T00:00:00Z", byReferenceAttributes: $items) { key count } }"""
    assert org.admin(query, items=[OFFICE])["pipeline"] == [{"key": ["East"], "count": 1}]


@pytest.mark.parametrize(
    ("items", "field", "message"),
    [
        ([{"reference": "owner", "path": "a"}], "byReferenceAttributes.0.reference", "rep, customer, step"),
        ([OFFICE, OFFICE], "byReferenceAttributes.1", "only once"),
        ([OFFICE] * 21, "byReferenceAttributes", "at most 20"),
    ],
)
def test_invalid_items_are_rejected(org, items, field, message):
    error = org.admin.get_error(GROUPS, items=items)
    assert (error["code"], error["field"]) == ("BAD_USER_INPUT", field)
    assert message in error["message"]
