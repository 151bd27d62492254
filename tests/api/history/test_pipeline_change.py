"""`pipelineChange`: the causes of the difference between two open pipelines."""

import asyncio
from decimal import Decimal

import pytest

from salesgraph.storage.history import history_tails
from tests.support.history import ERASE_MUTATION, RESTORE_MUTATION, get_last_event_time
from tests.support.websocket_client import Socket

RATES_MUTATION = "mutation($rates: [ExchangeRateInput!]) { updateOrg(input: {exchangeRates: $rates}) { __typename } }"
CHANGE_FIELDS = "start { amount } end { amount } buckets { kind count amount { amount } initiativeIds }"
CHANGE_QUERY = f"""query($from: DateTime!, $to: DateTime, $filter: InitiativeFilter) {{
  pipelineChange(from: $from, to: $to, filter: $filter) {{ {CHANGE_FIELDS} }}
}}"""


def summarize_change(change):
    """Return the start, the end and the non-empty buckets, after checking that they balance."""
    start, end = Decimal(change["start"]["amount"]), Decimal(change["end"]["amount"])
    buckets = {}
    for bucket in change["buckets"]:
        names = [initiative_id.removeprefix("initiative:") for initiative_id in bucket["initiativeIds"]]
        assert bucket["count"] == len(names)
        if names:
            buckets[bucket["kind"]] = Decimal(bucket["amount"]["amount"]), names
    assert len(change["buckets"]) == 10
    assert start + sum(amount for amount, _ in buckets.values()) == end
    return start, end, buckets


def query_change(client, start_time, end_time=None, filter=None):
    variables = {"from": start_time, "to": end_time, "filter": filter}
    return summarize_change(client(CHANGE_QUERY, **variables)["pipelineChange"])


def create_initiative(client, name, amount, currency="USD", **fields):
    return client.create(
        "Initiative", id=f"initiative:{name}", value={"amount": amount, "currency": currency}, **fields
    )


@pytest.mark.cache_matrix
def test_each_initiative_has_the_first_kind_that_applies(org):
    admin = org.admin
    filter = {"tags": {"has": "q1"}}
    for index, name in enumerate(["same", "up", "down", "won", "lost", "deleted", "left", "restored"]):
        create_initiative(admin, name, str(2**index), tags=["q1"])
    create_initiative(admin, "reopened", "1000", stage="LOST")
    create_initiative(admin, "entered", "2000")
    admin.delete("initiative:restored")
    start_time = get_last_event_time(admin)
    admin.update("initiative:same", value={"amount": "1.00"})
    admin.update("initiative:up", value={"amount": "2.5"})
    admin.update("initiative:down", value=None)
    admin.update("initiative:won", stage="WON", tags=[], value={"amount": "99"})
    admin.update("initiative:lost", stage="LOST")
    admin.update("initiative:deleted", stage="WON")
    admin.delete("initiative:deleted")
    create_initiative(admin, "deleted", "7", tags=["q1"])
    admin.update("initiative:left", tags=["q2"])
    admin(RESTORE_MUTATION, id="initiative:restored")
    admin.update("initiative:reopened", stage="PROPOSAL", tags=["q1"])
    admin.update("initiative:entered", tags=["q1"], value={"amount": "3000"})
    create_initiative(admin, "transient", "5", tags=["q1"])
    admin.update("initiative:transient", stage="WON")
    end_time = get_last_event_time(admin)
    expected = (
        127,
        Decimal("4138.5"),
        {
            "CREATED": (135, ["restored", "deleted"]),
            "REOPENED": (1000, ["reopened"]),
            "ENTERED_FILTER": (3000, ["entered"]),
            "INCREASED": (Decimal("0.5"), ["up"]),
            "DECREASED": (-4, ["down"]),
            "WON": (-8, ["won"]),
            "LOST": (-16, ["lost"]),
            "DELETED": (-32, ["deleted"]),
            "LEFT_FILTER": (-64, ["left"]),
        },
    )
    assert query_change(admin, start_time, filter=filter) == expected
    admin.update("initiative:up", value={"amount": "50"})
    admin.delete("initiative:same")
    admin.delete("initiative:won")
    assert query_change(admin, start_time, end_time, filter) == expected
    assert query_change(admin, end_time, end_time, filter) == (expected[1], expected[1], {})


def test_rate_change_is_separated_from_value_change(org, clock):
    admin = org.admin
    clock.set_time("2040-01-01T12:00:00Z")
    admin(RATES_MUTATION, rates=[{"currency": "EUR", "rate": "2"}, {"currency": "GBP", "rate": "5"}])
    for name, amount, currency in [("a", "10", "EUR"), ("b", "100", "EUR"), ("c", "1", "GBP"), ("d", "0", "EUR")]:
        create_initiative(admin, name, amount, currency)
    create_initiative(admin, "won", "1000", "EUR")
    clock.set_time("2040-01-03T12:00:00Z")
    admin(RATES_MUTATION, rates=[{"currency": "EUR", "rate": "3"}, {"currency": "GBP", "rate": "5"}])
    admin.update("initiative:b", value={"amount": "70", "currency": "GBP"})
    admin.update("initiative:won", stage="WON")
    assert query_change(admin, "2040-01-02T00:00:00Z") == (
        2225,
        385,
        {"INCREASED": (50, ["b"]), "WON": (-2000, ["won"]), "EXCHANGE_RATE": (110, ["a", "b"])},
    )
    total_query = '{ pipeline(asOf: "2040-01-02T00:00:00Z") { total { amount } } }'
    assert Decimal(admin(total_query)["pipeline"][0]["total"]["amount"]) == 2225


def test_reversed_range_and_missing_rate_are_errors(org):
    create_initiative(org.admin, "a", "1", "JPY")
    start_time = get_last_event_time(org.admin)
    for variables in {"from": start_time, "to": "2020-01-01T00:00:00Z"}, {"from": "2999-01-01T00:00:00Z"}:
        error = org.admin.get_error(CHANGE_QUERY, **variables)
        assert error["code"] == "BAD_USER_INPUT"
        assert "The range is reversed: `from`" in error["message"]
    assert "no exchange rate from JPY" in org.admin.get_error(CHANGE_QUERY, **{"from": start_time})["message"]


def test_visibility_is_current_and_erased_initiatives_are_omitted(org):
    ann, bob = org.add_rep("ann"), org.add_rep("bob")
    for name in "moved", "deleted", "erased":
        create_initiative(ann, name, "1")
    start_time = get_last_event_time(org.admin)
    org.admin.update("initiative:moved", repId=bob.id, value={"amount": "3"})
    ann.delete("initiative:deleted")
    ann.update("initiative:erased", stage="WON")
    assert query_change(ann, start_time) == (2, 0, {"WON": (-1, ["erased"]), "DELETED": (-1, ["deleted"])})
    org.admin(ERASE_MUTATION, id="initiative:erased")
    assert query_change(ann, start_time) == (1, 0, {"DELETED": (-1, ["deleted"])})
    assert query_change(bob, start_time) == (1, 3, {"INCREASED": (2, ["moved"])})


def test_live_query_follows_initiatives_and_referenced_records(org):
    admin = org.admin
    customer_id = admin.create("Customer", industry="Roofs")
    initiative_id = create_initiative(admin, "a", "1", customerId=customer_id)
    start_time = get_last_event_time(admin)
    arguments = f'from: "{start_time}", filter: {{customer: {{industry: {{eq: "Roofs"}}}}}}'
    with Socket.from_client(admin) as socket:

        def receive_change():
            return summarize_change(socket.receive_data()["live"]["pipelineChange"])

        socket.subscribe(f"subscription {{ live {{ pipelineChange({arguments}) {{ {CHANGE_FIELDS} }} }} }}")
        assert receive_change() == (1, 1, {})
        admin.update(initiative_id, value={"amount": "3"})
        assert receive_change() == (1, 3, {"INCREASED": (2, ["a"])})
        admin.update(customer_id, industry="Solar")
        assert receive_change() == (1, 0, {"LEFT_FILTER": (-1, ["a"])})


@pytest.mark.parametrize("is_erased", [False, True])
def test_write_between_the_columns_and_the_histories_gives_one_snapshot(org, monkeypatch, is_erased):
    admin = org.admin
    initiative_id = create_initiative(admin, "a", "1")
    start_time = get_last_event_time(admin)
    admin.update(initiative_id, value={"amount": "3"})
    pending_writes = [
        (lambda: admin(ERASE_MUTATION, id=initiative_id))
        if is_erased
        else (lambda: admin.update(initiative_id, stage="WON", value={"amount": "9"}))
    ]
    original_load = history_tails.load_encoded_tails

    async def write_and_load(*arguments):
        if pending_writes:
            await asyncio.to_thread(pending_writes.pop())
        return await original_load(*arguments)

    monkeypatch.setattr(history_tails, "load_encoded_tails", write_and_load)
    expected_before = 1, 3, {"INCREASED": (2, ["a"])}
    expected_after = (0, 0, {}) if is_erased else (1, 0, {"WON": (-1, ["a"])})
    assert query_change(admin, start_time) in (expected_before, expected_after)
    assert not pending_writes
    assert query_change(admin, start_time) == expected_after
