"""`forecast`, `funnel`, `pipelineChange` and `pipeline` match plain Python on random histories.

TEST_SEEDS=100-200 runs other seeds.
"""

import random
from collections import Counter
from datetime import timedelta
from fractions import Fraction

import pytest

from tests.differential.test_column_snapshots import USES_SNAPSHOTS
from tests.differential.test_reads_and_writes import SEEDS
from tests.support.forecasts import expected
from tests.support.forecasts.expected import DateRange, DealFilter
from tests.support.forecasts.generator import INDUSTRIES, HistoryGenerator, format_time
from tests.support.forecasts.timeline import ORG_CURRENCY, get_ancestor_ids
from tests.support.harness import Org

FORECAST_QUERY = """query($period: Period!) {
  forecast(period: $period) { rep { id } own { ...Totals } team { ...Totals } }
}
fragment Totals on ForecastTotals {
  quota { amount currency } won { amount currency } open { amount currency } weighted { amount currency }
  attainment coverage winRate
}"""
FUNNEL_QUERY = """query($period: Period!, $filter: InitiativeFilter) {
  funnel(period: $period, filter: $filter) {
    excludedCount stages { stage enteredCount advancedCount conversionRate medianDays }
  }
}"""
CHANGE_QUERY = """query($start: DateTime!, $end: DateTime, $filter: InitiativeFilter) {
  pipelineChange(from: $start, to: $end, filter: $filter) {
    start { amount currency } end { amount currency } buckets { kind count amount { amount currency } initiativeIds }
  }
}"""
PIPELINE_QUERY = """query($time: DateTime!, $by: [InitiativeGroupBy!]!, $filter: InitiativeFilter) {
  pipeline(asOf: $time, by: $by, filter: $filter) {
    key count total { amount currency } weightedSum { amount currency }
  }
}"""
GROUPS_QUERY = """query($by: [InitiativeGroupBy!]!, $filter: InitiativeFilter) {
  initiatives(filter: $filter) {
    groups(by: $by) { key count total { amount currency } weightedSum { amount currency } }
  }
}"""
DECIMAL_FIELDS = {"attainment", "coverage", "winRate", "conversionRate", "medianDays"}
CALLER_IDS = ["rep:admin", "rep:director", "rep:east", "rep:west", "rep:ann", "rep:cy"]
DIMENSIONS = ["STAGE", "REP", "REP_MANAGER", "CUSTOMER", "CUSTOMER_ROOT", "CUSTOMER_INDUSTRY"]
NO_FILTER = DealFilter(None, lambda *_: True)
REQUIRED_OUTCOMES = [
    *["CREATED", "REOPENED", "ENTERED_FILTER", "INCREASED", "DECREASED"],
    *["WON", "LOST", "DELETED", "LEFT_FILTER", "EXCHANGE_RATE"],
    *["attainment", "coverage", "winRate", "excludedCount", "medianDays", "past manager", "merged customer"],
]


def parse_numbers(value, name=None):
    """Replace each ratio, and each `Money` field in the org's currency, with a fraction."""
    if isinstance(value, list):
        return [parse_numbers(item) for item in value]
    if isinstance(value, dict) and name and value.keys() == {"amount", "currency"}:
        assert value["currency"] == ORG_CURRENCY
        return Fraction(value["amount"])
    if isinstance(value, dict):
        return {key: parse_numbers(item, key) for key, item in value.items()}
    return Fraction(value) if name in DECIMAL_FIELDS and value is not None else value


def index_groups(groups):
    for group in groups:
        group["weightedSum"] = {money["currency"]: Fraction(money["amount"]) for money in group["weightedSum"]}
    groups_by_key = {tuple(group.pop("key")): group for group in groups}
    assert len(groups_by_key) == len(groups)
    return groups_by_key


class ReportChecker:
    """Sends random reports to every server, and compares each response with the expected one."""

    def __init__(self, generator, servers):
        self.generator, self.servers = generator, servers
        self.timeline, self.rng = generator.timeline, generator.rng
        self.clients = {rep_id: generator.org.client(rep_id) for rep_id in CALLER_IDS}
        self.import_time = generator.time
        self.outcomes = Counter()

    def query_servers(self, caller_id, query, **variables):
        """Yield each server's result, and a description of the request."""
        for server in self.servers:
            (result,) = self.clients[caller_id].with_server(server)(query, **variables).values()
            yield parse_numbers(result), (caller_id, variables, server.settings)

    def choose_period(self):
        """Return a `Period` input and its dates."""
        if self.rng.random() < 0.4:
            dates = DateRange(self.generator.choose_date(-140, -10), self.generator.choose_date(-10, 60))
            return {"dates": {"from": str(dates.first), "to": str(dates.last)}}, dates
        unit = self.rng.choice(["DAY", "WEEK", *expected.MONTHS_PER_UNIT])
        max_offset = {"DAY": 60, "WEEK": 9, "MONTH": 2}.get(unit, 1)
        offsets = self.rng.randint(-max_offset, 0), self.rng.randint(0, max_offset)
        dates = expected.resolve_relative_range(self.timeline, self.generator.today, unit, *offsets)
        return {"within": {"unit": unit, "from": offsets[0], "to": offsets[1]}}, dates

    def choose_time(self):
        """Return the time of a write or the millisecond before it, half of the time for a recent write."""
        time, _ = self.rng.choice(self.timeline.states[-self.rng.choice([40, 250]) :])
        return time - timedelta(milliseconds=self.rng.randint(0, 1))

    def choose_filter(self, caller_id):
        period, dates = self.choose_period()
        due_date = period if "within" in period else {"gte": str(dates.first), "lte": str(dates.last)}
        manager_id = self.rng.choice(CALLER_IDS[1:4])
        industry = self.rng.choice(INDUSTRIES[:-1])
        return self.rng.choice(
            [
                *[NO_FILTER] * 4,
                *[DealFilter({"dueDate": due_date}, lambda deal, _: dates.includes(deal["dueDate"]))] * 2,
                DealFilter(
                    {"stage": {"in": ["QUALIFIED", "WON"]}}, lambda deal, _: deal["stage"] in ("QUALIFIED", "WON")
                ),
                DealFilter(
                    {"rep": {"inMyTeam": True}},
                    lambda deal, state: caller_id in get_ancestor_ids(state, deal["repId"], "managerId"),
                ),
                DealFilter({"rep": {"isMe": True}}, lambda deal, _: deal["repId"] == caller_id),
                DealFilter(
                    {"rep": {"manager": {"id": {"eq": manager_id}}}},
                    lambda deal, state: expected.get_group_keys(deal, state)["REP_MANAGER"] == manager_id,
                ),
                DealFilter(
                    {"customer": {"industry": {"eq": industry}}},
                    lambda deal, state: expected.get_group_keys(deal, state)["CUSTOMER_INDUSTRY"] == industry,
                ),
            ]
        )

    def compare_forecast(self, caller_id):
        period, dates = self.choose_period()
        expected_rows = expected.compute_forecast(self.timeline, caller_id, dates, self.generator.today)
        for rows, request in self.query_servers(caller_id, FORECAST_QUERY, period=period):
            assert len(rows) == len(expected_rows), request
            assert {row.pop("rep")["id"]: row for row in rows} == expected_rows, request
        self.outcomes.update(name for name, value in expected_rows[caller_id]["team"].items() if value)

    def compare_funnel(self, caller_id):
        (period, dates), deal_filter = self.choose_period(), self.choose_filter(caller_id)
        expected_funnel = expected.compute_funnel(self.timeline, caller_id, dates, deal_filter)
        for funnel, request in self.query_servers(caller_id, FUNNEL_QUERY, period=period, filter=deal_filter.input):
            assert funnel == expected_funnel, request
        self.outcomes["excludedCount"] += expected_funnel["excludedCount"]
        self.outcomes["medianDays"] += all(stage["medianDays"] for stage in expected_funnel["stages"][:-1])

    def compare_pipeline_change(self, caller_id):
        now, deal_filter = self.generator.time, self.choose_filter(caller_id)
        start_time, end_time = sorted([self.choose_time(), self.rng.choice([self.choose_time(), now])])
        expected_change = expected.compute_pipeline_change(self.timeline, caller_id, start_time, end_time, deal_filter)
        times = {"start": format_time(start_time), "end": None if end_time == now else format_time(end_time)}
        for change, request in self.query_servers(caller_id, CHANGE_QUERY, filter=deal_filter.input, **times):
            assert change["start"] + sum(bucket["amount"] for bucket in change["buckets"]) == change["end"], request
            buckets = {
                bucket.pop("kind"): bucket | {"initiativeIds": sorted(bucket["initiativeIds"])}
                for bucket in change["buckets"]
                if bucket["count"] or bucket["amount"]
            }
            assert change | {"buckets": buckets} == expected_change, request
        self.outcomes.update(list(expected_change["buckets"]))

    def compare_pipeline(self, caller_id, time, dimensions, deal_filter):
        expected_groups = expected.compute_pipeline(self.timeline, caller_id, time, dimensions, deal_filter)
        variables = {"time": format_time(time), "by": dimensions, "filter": deal_filter.input}
        for groups, request in self.query_servers(caller_id, PIPELINE_QUERY, **variables):
            assert index_groups(groups) == expected_groups, request
        past_state, state = self.timeline.get_state(time), self.timeline.current_state
        for deal in expected.select_deals(self.timeline, caller_id, past_state, deal_filter).values():
            has_moved = past_state[deal["repId"]] != state.get(deal["repId"])
            self.outcomes["past manager"] += has_moved and "REP_MANAGER" in dimensions
            is_merged = deal["customerId"] not in (None, *state)
            self.outcomes["merged customer"] += is_merged and "CUSTOMER_INDUSTRY" in dimensions

    def compare_current_groups(self, caller_id):
        deal_filter, dimensions = self.choose_filter(caller_id), self.rng.sample(DIMENSIONS, self.rng.randint(0, 2))
        now = self.generator.time
        expected_groups = expected.compute_pipeline(self.timeline, caller_id, now, dimensions, deal_filter)
        for page, request in self.query_servers(caller_id, GROUPS_QUERY, by=dimensions, filter=deal_filter.input):
            assert index_groups(page["groups"]) == expected_groups, request

    def compare_reports(self):
        for caller_id in CALLER_IDS:
            self.compare_forecast(caller_id)
            self.compare_funnel(caller_id)
            self.compare_current_groups(caller_id)
            for _ in range(2):
                self.compare_pipeline_change(caller_id)
                dimensions = self.rng.sample(DIMENSIONS, self.rng.randint(0, 3))
                self.compare_pipeline(caller_id, self.choose_time(), dimensions, self.choose_filter(caller_id))
        self.compare_pipeline("rep:admin", self.import_time, ["REP_MANAGER", "CUSTOMER_INDUSTRY"], NO_FILTER)


@pytest.mark.parametrize("seed", SEEDS)
def test_reports_on_random_history_match_plain_python(serve, clock, monkeypatch, seed):
    for path, value in USES_SNAPSHOTS.items():
        monkeypatch.setattr(f"salesgraph.storage.{path}", value)
    # The first server evaluates short lists on loaded records. The others use columns, with and without a cache.
    servers = [serve(cache_mb=256), serve(short_list=0), serve(short_list=0, cache_mb=0)]
    generator = HistoryGenerator(Org(servers[0]), random.Random(seed), clock)
    generator.import_history(write_count=250)
    checker = ReportChecker(generator, servers)
    checker.compare_reports()
    for write in generator.write_through_api, generator.delete_departing_rep, generator.write_through_api:
        write()
        checker.compare_reports()
    assert [name for name in REQUIRED_OUTCOMES if not checker.outcomes[name]] == []
    generator.org.run_check()
