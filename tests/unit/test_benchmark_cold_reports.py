"""The comparison of GraphQL and SQL results in the `cold-reports` benchmark."""

from datetime import UTC, datetime
from decimal import Decimal

from benchmarks.harness.cold_reports import normalize_graphql_result, normalize_sql_result


def test_report_compares_every_value_except_the_sum_of_resources():
    data = {
        "initiatives": {"groups": [{"key": ["rep:3", "WON"], "count": 2, "sum": [{"amount": "7.50"}]}]},
        "resources": {"groups": [{"key": ["PERSON"], "count": 4, "sum": [{"amount": "9.99"}]}]},
    }
    expected = [[("rep:3", "WON", 2, Decimal("7.50"))], [("PERSON", 4)]]
    assert normalize_graphql_result("Report", data) == expected
    assert normalize_sql_result("Report", [expected[0], [("PERSON", 4, 31)]]) == expected


def test_sql_weeks_use_the_iso_year():
    week_rows = [(datetime(2025, 12, 29, tzinfo=UTC), "DONE", 3)]
    month_rows = [(datetime(2026, 2, 1, tzinfo=UTC), "DONE", 5)]
    assert normalize_sql_result("Due", [week_rows, month_rows]) == [
        [("2026-W01", "DONE", 3)],
        [("2026-02", "DONE", 5)],
    ]


def test_nodes_are_compared_only_if_the_sql_selects_them():
    data = {"members": {"totalCount": 9, "nodes": [{"id": "member:2"}, {"id": "member:1"}]}}
    assert normalize_graphql_result("Resources", data) == [[(9,)], [("member:2",), ("member:1",)]]
    assert normalize_graphql_result("Email", data) == [[(9,)]]
