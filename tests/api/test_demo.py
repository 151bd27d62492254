"""The demo data, after it is imported into an org."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

from salesgraph.demo import generate_demo_lines


def test_demo_has_history_and_assignments_for_every_rep(org):
    org.import_records(generate_demo_lines())
    data = org.admin(
        """query($at: DateTime!) {
          pipeline(asOf: $at, by: [STAGE]) { key count }
          initiatives { groups(by: [STAGE]) { key count } }
          won: initiatives(filter: {stage: {eq: WON}}) {
            nodes { closeDate stageEnteredAt rep { id } history { nodes { actor { id } } } }
          }
          activities(first: 1000) { nodes { createdBy { id } } }
        }""",
        at=(datetime.now(UTC) - timedelta(days=7)).isoformat(),
    )
    assert data["pipeline"] != data["initiatives"]["groups"]
    assert sum(group["count"] for group in data["pipeline"]) == 57
    for deal in data["won"]["nodes"]:
        assert deal["stageEnteredAt"].startswith(deal["closeDate"])
        assert [event["actor"] for event in deal["history"]["nodes"]] == [deal["rep"]] * 6
    assert {activity["createdBy"] is None for activity in data["activities"]["nodes"]} == {False}
    for number in range(1, 10):
        work = org.client(f"rep:{number}")("""{ viewer {
          assignedMilestones(filter: {status: {in: [PLANNED, ACTIVE]}}) { totalCount }
          memberships { totalCount }
        } }""")
        assert min(connection["totalCount"] for connection in work["viewer"].values()) > 0


def test_demo_has_quotas_and_a_weighted_pipeline_that_grew_this_week(org):
    org.import_records(generate_demo_lines())
    data = org.client("rep:1")(
        """query($at: DateTime!, $open: InitiativeFilter) {
          forecast(period: {within: {unit: QUARTER, from: 0, to: 0}}) { team { quota { amount } } }
          pipeline(asOf: $at, filter: $open) { weightedSum { amount } }
          initiatives(filter: $open) { groups { weightedSum { amount } } }
        }""",
        at=(datetime.now(UTC) - timedelta(days=7)).isoformat(),
        open={"stage": {"nin": ["WON", "LOST"]}},
    )
    assert Decimal(data["forecast"][0]["team"]["quota"]["amount"]) == 1_200_000
    # The dashboard's browser test expects an increase.
    previous_amount, current_amount = (
        Decimal(groups[0]["weightedSum"][0]["amount"]) for groups in (data["pipeline"], data["initiatives"]["groups"])
    )
    assert current_amount > previous_amount


def test_demo_pipeline_changed_in_several_ways_this_week(org):
    org.import_records(generate_demo_lines())
    data = org.admin(
        "query($from: DateTime!) { pipelineChange(from: $from) { buckets { kind count } } }",
        **{"from": (datetime.now(UTC) - timedelta(days=8)).isoformat()},
    )
    counts = {bucket["kind"]: bucket["count"] for bucket in data["pipelineChange"]["buckets"] if bucket["count"]}
    assert counts == {"CREATED": 3, "INCREASED": 1, "DECREASED": 1, "WON": 2, "LOST": 1}
