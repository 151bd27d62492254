"""Orders and groups follow the options of a field definition, under each query strategy."""

import pytest

from tests.api.queries.test_orders import deals as deals
from tests.support.harness import Org
from tests.support.websocket_client import Socket

ASCENDING = 'orderByAttributes: [{path: "tier"}]'
DESCENDING = 'orderByAttributes: [{path: "tier", descending: true}]'
TIERS = ["low", "medium", "high"]


def build_options(values):
    return [{"value": value, "label": value.title()} for value in values]


def define_tier(org, values=TIERS, field_type="CHOICE", record_type="INITIATIVE"):
    return org.admin.create(
        "FieldDefinition", recordType=record_type, key="tier", type=field_type, options=build_options(values)
    )


def load_tiers(deals, **tiers):
    deals.load(**{key: {"attributes": {"tier": tier}} for key, tier in tiers.items()})


def query_groups(deals, arguments='byAttributes: ["tier"]'):
    query = (
        f"query($filter: InitiativeFilter) {{ initiatives(filter: $filter) {{ groups({arguments}) {{ key count }} }} }}"
    )
    groups = deals.org.admin(query, filter=deals.filter)["initiatives"]["groups"]
    return [(*group["key"], group["count"]) for group in groups]


def test_order_is_options_then_other_values_then_nulls(deals):
    load_tiers(deals, none=None, high="high", upper="LOW", low="low", number=3, medium="medium", array=["low"])
    assert deals.query_keys(ASCENDING) == "number high upper low medium none array"
    definition_id = define_tier(deals.org)
    assert deals.paginate_keys(ASCENDING) == "low medium high number upper none array"
    assert deals.paginate_keys(DESCENDING) == "high medium low upper number none array"
    repeated_path = 'orderByAttributes: [{path: "tier"}, {path: "tier", descending: true}]'
    assert deals.query_edges(repeated_path) == deals.query_edges(ASCENDING)
    deals.org.admin.update(definition_id, options=build_options(["high", "low", "medium"]))
    assert deals.paginate_keys(ASCENDING) == "high low medium number upper none array"
    deals.org.admin.delete(definition_id)
    assert deals.query_keys(ASCENDING) == "number high upper low medium none array"


def test_cursor_survives_relabeling_and_is_rejected_after_reordering(deals):
    load_tiers(deals, high="high", low="low", medium="medium")
    definition_id = define_tier(deals.org)
    edges = deals.query_edges(ASCENDING)
    cursor = edges[0][1]
    options = [{"value": value, "label": value.upper(), "isRetired": value == "low"} for value in TIERS]
    deals.org.admin.update(definition_id, options=options)
    assert deals.query_edges(ASCENDING, after=cursor) == edges[1:]
    deals.org.admin.update(definition_id, options=build_options(reversed(TIERS)))
    error = deals.org.admin.get_error(deals.build_query(ASCENDING), filter=deals.filter, after=cursor)
    assert (error["code"], error["field"]) == ("BAD_USER_INPUT", "after")


def test_groups_follow_options(deals):
    load_tiers(deals, a="high", b="low", c="other", d=None, e="medium", f="high")
    assert [key for key, _ in query_groups(deals)] == ["high", "low", "medium", "other", None]
    definition_id = define_tier(deals.org)
    assert query_groups(deals) == [("low", 1), ("medium", 1), ("high", 2), ("other", 1), (None, 1)]
    for order, expected_keys in {
        "KEY_DESC": ["high", "medium", "low", "other", None],
        "COUNT_DESC": ["high", "low", "medium", "other", None],
        "KEY_ASC, first: 2": ["low", "medium"],
    }.items():
        assert [key for key, _ in query_groups(deals, f'byAttributes: ["tier"], orderBy: {order}')] == expected_keys
    deals.org.admin.update(definition_id, options=build_options(["medium", "high", "low"]))
    assert [key for key, _ in query_groups(deals)] == ["medium", "high", "low", "other", None]


def test_multi_choice_groups_by_each_choice_and_sorts_by_earliest_option(deals):
    load_tiers(deals, a=["high", "medium"], b=[], c=["other", "high", "high"], d="low", e=["other"], f=[{}], g=None)
    define_tier(deals.org, field_type="MULTI_CHOICE")
    assert query_groups(deals) == [("low", 1), ("medium", 1), ("high", 2), ("other", 2), (None, 3)]
    assert deals.paginate_keys(ASCENDING) == "d a c e b f g"
    assert deals.paginate_keys(DESCENDING) == "c a d e b f g"


@pytest.mark.parametrize("field_type", ["CHOICE", "MULTI_CHOICE"])
def test_reference_attributes_use_the_definition_of_the_target_type(deals, field_type):
    admin = deals.org.admin
    define_tier(deals.org, field_type=field_type, record_type="CUSTOMER")
    define_tier(deals.org, reversed(TIERS))
    customer_ids = {
        tier: admin.create("Customer", attributes={"tier": tier if field_type == "CHOICE" else [tier]})
        for tier in TIERS
    }
    deals.load(none={}, **{tier: {"customerId": customer_ids[tier]} for tier in TIERS})
    arguments = 'byReferenceAttributes: [{reference: "customer", path: "tier"}]'
    assert query_groups(deals, arguments) == [("low", 1), ("medium", 1), ("high", 1), (None, 1)]


@pytest.mark.parametrize("field_type", ["CHOICE", "MULTI_CHOICE"])
def test_pipeline_orders_past_values_by_current_options(org, field_type):
    def build_attributes(tier):
        return {"tier": tier if field_type == "CHOICE" else [tier]}

    ids = [org.admin.create("Initiative", attributes=build_attributes(tier)) for tier in TIERS]
    timestamp = org.admin("{ initiatives(last: 1) { nodes { updatedAt } } }")["initiatives"]["nodes"][0]["updatedAt"]
    define_tier(org, field_type=field_type)
    org.admin.update(ids[0], attributes=build_attributes("high"))
    query = 'query($asOf: DateTime!) { pipeline(asOf: $asOf, byAttributes: ["tier"]) { key count } }'
    assert org.admin(query, asOf=timestamp)["pipeline"] == [{"key": [tier], "count": 1} for tier in TIERS]


def test_orgs_on_one_worker_have_separate_orders(org):
    for current_org, tiers in [(org, TIERS), (Org(org.server), TIERS[::-1])]:
        define_tier(current_org, tiers)
        for tier in TIERS:
            current_org.admin.create("Initiative", name=tier, attributes={"tier": tier})
        nodes = current_org.admin(f"{{ initiatives({ASCENDING}) {{ nodes {{ name }} }} }}")["initiatives"]["nodes"]
        assert [node["name"] for node in nodes] == tiers


@pytest.mark.parametrize(
    ("selection", "get_tiers"),
    [
        (f"({ASCENDING}) {{ items: nodes {{ name }} }}", lambda items: [item["name"] for item in items]),
        ('{ items: groups(byAttributes: ["tier"]) { key } }', lambda items: [item["key"][0] for item in items]),
    ],
)
def test_live_query_follows_definition_changes(org, selection, get_tiers):
    for tier in TIERS:
        org.admin.create("Initiative", name=tier, attributes={"tier": tier})
    with Socket.from_client(org.admin).subscribe(f"subscription {{ live {{ initiatives {selection} }} }}") as socket:

        def receive_tiers():
            return get_tiers(socket.receive_data()["live"]["initiatives"]["items"])

        assert receive_tiers() == sorted(TIERS)
        definition_id = define_tier(org)
        assert receive_tiers() == TIERS
        org.admin.update(definition_id, options=build_options(reversed(TIERS)))
        assert receive_tiers() == TIERS[::-1]
