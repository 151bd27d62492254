"""Measure `forecast`, `funnel`, `pipelineChange` and `pipeline(asOf:)` at two sizes.

The org has a year of deals with ten changes each, 36 reps in three levels, quotas, and four
currencies with weekly rates. The caller is the director, who can read every deal.

In each round, each report gets a new worker, and is then repeated with a write before each request.
Responses are not cached, and each request has a different `from` or `asOf`. A client of another org
sends small requests throughout, to measure how long the worker is blocked.
"""

import json
import random
import statistics
import sys
import time
from argparse import ArgumentParser, Namespace
from bisect import bisect_right
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from benchmarks.harness.client import Client
from benchmarks.harness.deal_histories import (
    DIRECTOR_ID,
    QUARTER,
    WEEK,
    DealSummary,
    write_import_file,
)
from benchmarks.harness.deployment import Deployment, open_deployment
from benchmarks.harness.environment import disable_aof_rewrites
from benchmarks.harness.options import add_count_option, add_seed_option
from benchmarks.harness.workloads import VIEWER_QUERY

OTHER_ORG = "other"
FORECAST_QUERY = """query($period: Period!) {
  forecast(period: $period) { rep { id name } own { ...Totals } team { ...Totals } }
}
fragment Totals on ForecastTotals {
  quota { amount } won { amount } open { amount } weighted { amount } attainment coverage winRate
}"""
FUNNEL_QUERY = """query($period: Period!) {
  funnel(period: $period) {
    excludedCount stages { stage enteredCount advancedCount conversionRate medianDays }
  }
}"""
CHANGE_QUERY = """query($time: DateTime!) {
  pipelineChange(from: $time) {
    start { amount } end { amount } buckets { kind count amount { amount } }
  }
}"""
PIPELINE_QUERY = """query($time: DateTime!) {
  pipeline(asOf: $time, by: [STAGE]) { key count total { amount } }
}"""
UPDATE_VALUE = """mutation($id: ID!, $amount: Decimal!) {
  updateInitiative(id: $id, input: { value: { amount: $amount } }) { __typename }
}"""


class Report(NamedTuple):
    label: str
    query: str
    create_variables: Callable[[], dict[str, Any]]
    # Receives the value of the query's root field, and the variables.
    is_valid: Callable[[Any, dict[str, Any]], bool]


class Sample(NamedTuple):
    elapsed_ms: float
    slowest_concurrent_ms: float


def add_options(parser: ArgumentParser) -> None:
    add_count_option(parser, "--deals", 100_000, "initiatives in the larger org")
    add_count_option(parser, "--rounds", 2, "new workers for each report and size")
    add_count_option(parser, "--repeats", 3, "requests to each warm worker")
    add_seed_option(parser)


def run_scenario(options: Namespace) -> None:
    if min(options.rounds, options.repeats) < 1 or options.deals < 500:
        sys.exit("--rounds and --repeats must be at least 1, and --deals at least 500.")
    for deal_count in options.deals // 10, options.deals:
        with open_deployment(initiative_count=1) as deployment:
            measure_org(deployment, deal_count, options)


def measure_org(deployment: Deployment, deal_count: int, options: Namespace) -> None:
    generator = random.Random(options.seed)
    now = datetime.now(UTC)
    path = deployment.environment.directory / "deals.jsonl"
    summary = write_import_file(path, deal_count, now, generator)
    disable_aof_rewrites(deployment.redis_port)
    deployment.import_org(path=path)
    path.unlink()
    other_token = deployment.run_cli(
        "org", "create", OTHER_ORG, "--name", "Other", "--admin-email", "admin@example.com"
    )
    other_headers = {"Authorization": f"Bearer {other_token.strip()}"}
    headers = deployment.create_auth_headers(DIRECTOR_ID)
    deployment.environment.wait_until_idle()
    print(
        f"\n{deal_count:,} deals: {summary.open_now:,} open, {summary.started_in_last_quarter:,} "
        f"started in the last quarter, {summary.changed_in_last_week:,} changed in the last week. "
        "Times are in ms: the report's median, and the maximum of the other org's requests.\n"
    )
    print("| Report | New worker | Other org | Warm, after a write | Other org |")
    print("|---|---|---|---|---|")
    for report in build_reports(summary, now):
        cold_samples, warm_samples = [], []
        for _ in range(options.rounds):
            port = deployment.start_server(CACHE_ANSWERS="false")
            client, other_client = (Client(port, headers=each) for each in (headers, other_headers))
            client.wait_until_ready()
            other_client.execute_query(VIEWER_QUERY)
            cold_samples.append(measure_report(client, other_client, report))
            for _ in range(options.repeats):
                deal_id = f"initiative:{generator.randrange(deal_count)}"
                client.execute_query(UPDATE_VALUE, id=deal_id, amount=generator.randrange(100_000))
                warm_samples.append(measure_report(client, other_client, report))
            deployment.stop_server(port)
        cells = [report.label, format_samples(cold_samples), format_samples(warm_samples)]
        print(f"| {' | '.join(cells)} |", flush=True)


def build_reports(summary: DealSummary, generated_at: datetime) -> list[Report]:
    def build_period(start_time: datetime) -> dict[str, Any]:
        """Return the variables for the 91 days after the date of `start_time`."""
        first_date, last_date = start_time.date() + timedelta(days=1), start_time.date() + QUARTER
        return {"period": {"dates": {"from": str(first_date), "to": str(last_date)}}}

    def build_time(age: timedelta) -> dict[str, Any]:
        return {"time": (datetime.now(UTC) - age).isoformat(timespec="milliseconds")}

    def has_past_count(groups: list[dict[str, Any]], variables: dict[str, Any]) -> bool:
        past_time = datetime.fromisoformat(variables["time"])
        actual_count: int = sum(group["count"] for group in groups)
        return actual_count == bisect_right(summary.creation_times, past_time)

    def has_cohort_count(funnel: dict[str, Any], _: object) -> bool:
        entered_count: int = funnel["stages"][0]["enteredCount"]
        return entered_count == summary.started_in_last_quarter

    return [
        Report(
            "`forecast`, a quarter",
            FORECAST_QUERY,
            lambda: build_period(generated_at - QUARTER / 2),
            is_team_total_exact,
        ),
        Report(
            "`funnel`, a quarter",
            FUNNEL_QUERY,
            lambda: build_period(generated_at - QUARTER),
            has_cohort_count,
        ),
        Report("`pipelineChange`, a week", CHANGE_QUERY, lambda: build_time(WEEK), is_balanced),
        Report(
            "`pipeline`, a minute ago",
            PIPELINE_QUERY,
            lambda: build_time(timedelta(minutes=1)),
            has_past_count,
        ),
        Report("`pipeline`, a week ago", PIPELINE_QUERY, lambda: build_time(WEEK), has_past_count),
    ]


def is_team_total_exact(forecasts: list[dict[str, Any]], _: object) -> bool:
    """Return whether the director's team has won the sum of what each rep has won."""
    (director,) = (row for row in forecasts if row["rep"]["id"] == DIRECTOR_ID)
    own_total = sum(Decimal(row["own"]["won"]["amount"]) for row in forecasts)
    return Decimal(director["team"]["won"]["amount"]) == own_total


def is_balanced(change: dict[str, Any], _: object) -> bool:
    difference = sum(Decimal(bucket["amount"]["amount"]) for bucket in change["buckets"])
    return 0 < Decimal(change["start"]["amount"]) == Decimal(change["end"]["amount"]) - difference


def measure_report(client: Client, other_client: Client, report: Report) -> Sample:
    variables = report.create_variables()
    body = json.dumps({"query": report.query, "variables": variables})
    with other_client.poll_in_background(VIEWER_QUERY) as latencies_ms:
        start_time = time.perf_counter()
        response_body = client.send_request(body)
        elapsed_ms = (time.perf_counter() - start_time) * 1000
    (result,) = client.extract_data(response_body).values()
    if not report.is_valid(result, variables):
        sys.exit(f"{report.label} returned an incorrect result: {result!s:.1000}")
    return Sample(elapsed_ms, max(latencies_ms))


def format_samples(samples: list[Sample]) -> str:
    elapsed_ms, concurrent_ms = zip(*samples)
    return f"{statistics.median(elapsed_ms):,.0f} | {max(concurrent_ms):,.0f}"
