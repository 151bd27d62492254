"""Orgs that store custom data under a name that a later release made built in."""

import pytest

from salesgraph import Node, SalesGraph, record, stored
from salesgraph.storage.model import stored_names
from salesgraph.storage.model.registry import Model
from salesgraph.storage.transactions import catalog
from tests.support.graphs import RunningGraph
from tests.support.harness import connect_redis, run_cli


def build_released_entries(model):
    """Return the type entries of `model`, without what was added after release 0.2.0."""
    entries = catalog.Catalog(model, None).get_changes_for_write([])
    released_entries = {}
    for name, entry in entries.items():
        if field_names := stored_names.get_original_field_names(name.removeprefix("type:")):
            signatures = [item for item in entry.split() if item.partition("=")[0].partition(".")[0] in field_names]
            released_entries[name] = " ".join(signatures)
    return released_entries


@pytest.mark.parametrize(
    ("type_name", "signatures", "expected_names"),
    [
        ("Customer", "", []),
        ("Customer", "parentId=str", ["Customer.parentId"]),
        ("Customer", "parentId=PLAIN:Rep parentId=listed:children", ["Customer.parentId"]),
        ("Customer", "subsidiaries.amount=Decimal subsidiaries.currency=str", ["Customer.subsidiaries"]),
        ("Contact", "employerId=PLAIN:Customer employerId=listed:subsidiaries", ["Customer.subsidiaries"]),
        ("Contact", "mentorId=PLAIN:Rep mentorId=listed:subsidiaries", []),
    ],
)
def test_catalog_detects_a_colliding_field_or_list(type_name, signatures, expected_names):
    model = Model()
    entries = build_released_entries(model)
    entries[f"type:{type_name}"] += " " + signatures
    assert catalog.Catalog(model, entries).colliding_names == expected_names


def test_catalog_detects_a_custom_type_with_identical_fields(monkeypatch):
    entries = build_released_entries(Model())
    # Make Team a type that was added after the release.
    monkeypatch.delitem(stored_names._ORIGINAL_FIELDS, "Team")
    monkeypatch.setattr(catalog, "_get_new_built_in_names", catalog._get_new_built_in_names.__wrapped__)
    model = Model()
    assert catalog.Catalog(model, entries).colliding_names == ["Team"]
    current_entries = catalog.Catalog(model, None).get_changes_for_write([])
    assert catalog.Catalog(model, current_entries).unknown_names == []


def test_custom_sales_quota_type_collides_at_startup_and_in_the_catalog():
    @record(description="A custom quota.")
    class SalesQuota(Node):
        target: int = stored("The target.")

    with pytest.raises(TypeError, match="SalesQuota collides with the built-in type SalesQuota"):
        SalesGraph(types=[SalesQuota])
    model = Model()
    entries = build_released_entries(model)
    assert catalog.Catalog(model, entries).unknown_names == []
    entries["type:SalesQuota"] = "id=str name=str target=int"
    assert catalog.Catalog(model, entries).colliding_names == ["SalesQuota"]


def test_colliding_value_is_never_read(org, redis_url):
    customer_id = org.admin.create("Customer")
    entries = build_released_entries(Model())
    with connect_redis(redis_url) as client:
        client.hset(org.build_key("catalog"), "type:Customer", entries["type:Customer"] + " parentId=str")
        client.hset(org.build_key(customer_id), "parentId", "rep:admin")
    with RunningGraph(redis_url) as graph:
        response = graph.execute("{ customers { nodes { parent { id } } } }", token=org.admin.token)
    assert not response.get("data")
    assert "custom data as Customer.parentId" in response["errors"][0]["message"]
    result = org.run_cli("export", check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Name collisions" in result.stderr
    assert f"{org.slug}\t(unavailable)" in run_cli("org", "list", redis_url=redis_url).stdout
