"""`weightedSum` compared with a reference implementation, on loaded records and on columns."""

from collections import Counter, defaultdict
from fractions import Fraction
from random import Random

import pytest

from tests.support.harness import Org
from tests.support.history import get_last_event_time

WEIGHTED = "weightedSum { amount currency }"
PIPELINE_AS_OF = f"query($at: DateTime!) {{ pipeline(asOf: $at) {{ {WEIGHTED} }} }}"
STAGE_PROBABILITIES = {"PROSPECT": 10, "QUALIFIED": 25, "PROPOSAL": 50, "WON": 100, "LOST": 0}
STEPS = {
    f"pipelineStep:{position}": {"stage": stage, "probability": probability, "position": position}
    for position, stage, probability in [
        (10, "PROPOSAL", 73),
        (9, "QUALIFIED", None),
        (2, "PROSPECT", 0),
        (11, "WON", 90),
        (12, "LOST", 5),
    ]
}
AMOUNTS = ["0", "0.01", "-7.5", "999999999.99", "1234.567", "9" * 40, "-" + "8" * 33, "0." + "0" * 39 + "1"]


@pytest.fixture(params=[{"cache_mb": 256}, {"short_list": 0}], ids=["records", "columns"])
def org(request, serve):
    org = Org(serve(**request.param))
    org.import_records({"id": id, "name": f"Step {step['position']}", **step} for id, step in STEPS.items())
    return org


def generate_deal(random, number):
    step_id = random.choice([None, None, None, *STEPS])
    value = {"amount": random.choice(AMOUNTS), "currency": random.choice(["USD", "EUR", "JPY"])}
    return {
        "id": f"initiative:{number}",
        "name": "Deal",
        "repId": random.choice(["rep:admin", "rep:ann"]),
        "stepId": step_id,
        "stage": STEPS[step_id]["stage"] if step_id else random.choice(list(STAGE_PROBABILITIES)),
        "probability": random.choice([None, None, None, 0, 1, 37, 100]),
        "value": random.choice([None, value, value, value]),
        "tags": random.sample("abc", random.randint(0, 2)),
    }


def get_probability(deal):
    if deal["stage"] not in ("WON", "LOST"):
        for probability in deal["probability"], STEPS.get(deal["stepId"], {}).get("probability"):
            if probability is not None:
                return probability
    return STAGE_PROBABILITIES[deal["stage"]]


def compute_expected_sums(deals):
    """Return the weighted sum per currency, keyed by rep id and tag."""
    sums = defaultdict(Counter)
    for deal in deals:
        for tag in deal["tags"] or [None]:
            by_currency = sums[deal["repId"], tag]
            if deal["value"]:
                by_currency[deal["value"]["currency"]] += (
                    Fraction(deal["value"]["amount"]) * get_probability(deal) / 100
                )
    return {key: sorted(by_currency.items()) for key, by_currency in sums.items()}


def parse_sums(groups):
    return {
        tuple(group["key"]): [(money["currency"], Fraction(money["amount"])) for money in group["weightedSum"]]
        for group in groups
    }


def query_weighted_sums(client):
    (group,) = client(f"{{ initiatives {{ groups {{ {WEIGHTED} }} }} }}")["initiatives"]["groups"]
    return [money["amount"] for money in group["weightedSum"]]


@pytest.mark.parametrize("size", [12, 700])
def test_weighted_sum_matches_reference_implementation(org, size):
    ann = org.add_rep("ann")
    random = Random(size)
    deals = [generate_deal(random, number) for number in range(size)]
    org.import_records(deals)
    groups = f"groups(by: [REP, TAGS]) {{ key sum {{ amount }} {WEIGHTED} }}"
    query = f"""query($at: DateTime!) {{
      all: initiatives {{ {groups} }}
      some: initiatives(filter: {{stage: {{neq: PROSPECT}}}}) {{ {groups} }}
      reps {{ nodes {{ initiatives {{ {groups} }} }} }}
      pipeline(asOf: $at, by: [REP, TAGS]) {{ key {WEIGHTED} }}
    }}"""
    at = get_last_event_time(org.admin)
    for client, visible_deals in (org.admin, deals), (ann, [deal for deal in deals if deal["repId"] == "rep:ann"]):
        data = client(query, at=at)
        rep_groups = [group for rep in data["reps"]["nodes"] for group in rep["initiatives"]["groups"]]
        for actual_groups in data["all"]["groups"], rep_groups, data["pipeline"]:
            assert parse_sums(actual_groups) == compute_expected_sums(visible_deals)
        assert parse_sums(data["some"]["groups"]) == compute_expected_sums(
            deal for deal in visible_deals if deal["stage"] != "PROSPECT"
        )


def test_weighted_sum_reflects_each_write_and_adds_decimals_only_if_needed(org):
    admin = org.admin
    deal = admin.create("Initiative")
    assert query_weighted_sums(admin) == []
    for id, change, expected in [
        (deal, {"value": {"amount": "1000.10"}}, "100.01"),
        (deal, {"stage": "QUALIFIED"}, "250.025"),
        (deal, {"stepId": "pipelineStep:10"}, "730.073"),
        ("pipelineStep:10", {"probability": 60}, "600.06"),
        (deal, {"probability": 1}, "10.001"),
        (deal, {"stage": "WON"}, "1000.10"),
        (deal, {"stage": "LOST"}, "0.00"),
    ]:
        admin.update(id, **change)
        assert query_weighted_sums(admin) == [expected], change


def test_as_of_uses_past_deal_fields_and_past_step_probability(org):
    admin = org.admin
    with_probability = admin.create("Initiative", value={"amount": "100"}, probability=7)
    with_step = admin.create("Initiative", value={"amount": "10000"}, stepId="pipelineStep:10")
    at = get_last_event_time(admin)
    admin.update(with_probability, probability=99)
    admin.update(with_step, stage="LOST")
    admin.update("pipelineStep:10", probability=60)
    assert admin(PIPELINE_AS_OF, at=at)["pipeline"] == [{"weightedSum": [{"amount": "7307", "currency": "USD"}]}]
    admin.delete("pipelineStep:10")
    assert admin(PIPELINE_AS_OF, at=at)["pipeline"] == [{"weightedSum": [{"amount": "7307", "currency": "USD"}]}]


def test_weighted_sum_is_empty_for_other_types(org):
    org.admin.create("Initiative", projects=[{"name": "Roof", "budget": {"amount": "5"}}])
    data = org.admin(f"{{ projects {{ groups {{ {WEIGHTED} }} }} pipelineSteps {{ groups {{ {WEIGHTED} }} }} }}")
    assert [connection["groups"] for connection in data.values()] == [[{"weightedSum": []}]] * 2


def test_steps_are_read_only_when_weighted_sum_is_selected(server):
    org = Org(server)
    step = org.admin.create("PipelineStep", stage="PROPOSAL", position=1)
    org.admin.create("Initiative", value={"amount": "1"}, stepId=step)
    examined = [
        org.admin.explain(f"{{ initiatives {{ groups {{ {field} {{ amount }} }} }} }}")["recordsExamined"]
        for field in ("sum", "weightedSum")
    ]
    assert examined[1] == examined[0] + 1


def test_groups_are_ordered_by_step_position(org):
    for step_id in None, "pipelineStep:10", "pipelineStep:2", "pipelineStep:9", "pipelineStep:10":
        org.admin.create("Initiative", stepId=step_id)
    data = org.admin("{ initiatives { groups(by: [STEP_POSITION, STEP]) { key records { name } count } } }")
    assert data["initiatives"]["groups"] == [
        {"key": ["2", "pipelineStep:2"], "records": [None, {"name": "Step 2"}], "count": 1},
        {"key": ["9", "pipelineStep:9"], "records": [None, {"name": "Step 9"}], "count": 1},
        {"key": ["10", "pipelineStep:10"], "records": [None, {"name": "Step 10"}], "count": 2},
        {"key": [None, None], "records": [None, None], "count": 1},
    ]
