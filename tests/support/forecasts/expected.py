"""The expected reports, computed with fractions from a `Timeline`'s complete states."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from datetime import date, timedelta
from fractions import Fraction
from itertools import groupby, pairwise
from typing import NamedTuple

from tests.support.forecasts.timeline import CLOSED_STAGES, OPEN_STAGES, get_ancestor_ids, select_records

FUNNEL_STAGES = [*OPEN_STAGES, "WON"]
DEFAULT_PROBABILITIES = {"PROSPECT": 10, "QUALIFIED": 25, "PROPOSAL": 50}
MONTHS_PER_UNIT = {"MONTH": 1, "QUARTER": 3, "YEAR": 12, "FISCAL_QUARTER": 3, "FISCAL_YEAR": 12}


class DateRange(NamedTuple):
    first: date
    last: date

    def includes(self, date_text):
        return date_text is not None and self.first <= date.fromisoformat(date_text) <= self.last


class DealFilter(NamedTuple):
    input: dict | None
    # Receives an initiative and the state that contains it.
    matches: Callable[[dict, dict], bool]


def resolve_relative_range(timeline, today, unit, first_offset, last_offset):
    def get_start_date(offset):
        if unit == "DAY":
            return today + timedelta(days=offset)
        if unit == "WEEK":
            return today + timedelta(days=-today.weekday(), weeks=offset)
        first_month = timeline.fiscal_year_start if unit.startswith("FISCAL") else 1
        elapsed_months = (today.month - first_month) % MONTHS_PER_UNIT[unit]
        year, month = divmod(today.year * 12 + today.month - 1 - elapsed_months + offset * MONTHS_PER_UNIT[unit], 12)
        return date(year, month + 1, 1)

    return DateRange(get_start_date(first_offset), get_start_date(last_offset + 1) - timedelta(days=1))


def compute_ratio(dividend, divisor):
    return round(Fraction(dividend) / divisor, 4) if divisor > 0 else None


def get_probability(deal, state):
    if deal["stage"] in CLOSED_STAGES:
        return Fraction(deal["stage"] == "WON")
    step_probability = state[deal["stepId"]]["probability"] if deal["stepId"] else None
    candidates = [deal["probability"], step_probability, DEFAULT_PROBABILITIES[deal["stage"]]]
    return Fraction(next(percent for percent in candidates if percent is not None), 100)


def select_deals(timeline, caller_id, state, deal_filter):
    visible_ids = timeline.get_visible_deal_ids(caller_id)
    return {key: deal for key, deal in state.items() if key in visible_ids and deal_filter.matches(deal, state)}


def compute_totals(timeline, rep_ids, period, today):
    state = timeline.current_state
    quota = Fraction(0)
    for record in select_records(state, "salesQuota").values():
        if record["repId"] in rep_ids:
            first, last = date.fromisoformat(record["startDate"]), date.fromisoformat(record["endDate"])
            overlap_days = max(0, (min(last, period.last) - max(first, period.first)).days + 1)
            amount = timeline.convert_money(record["amount"], today)
            share = Fraction(overlap_days, (last - first).days + 1)
            quota += amount if share == 1 else round(amount * share, 2)
    deals = [deal for deal in select_records(state, "initiative").values() if deal["repId"] in rep_ids]
    closed_deals = [deal for deal in deals if deal["stage"] in CLOSED_STAGES and period.includes(deal["closeDate"])]
    won_deals = [deal for deal in closed_deals if deal["stage"] == "WON"]
    open_deals = [deal for deal in deals if deal["stage"] in OPEN_STAGES and period.includes(deal["dueDate"])]
    won_total = sum(timeline.convert_value(deal, today) for deal in won_deals)
    open_total = sum(timeline.convert_value(deal, today) for deal in open_deals)
    return {
        "quota": quota,
        "won": won_total,
        "open": open_total,
        "weighted": sum(timeline.convert_value(deal, today) * get_probability(deal, state) for deal in open_deals),
        "attainment": compute_ratio(won_total, quota),
        "coverage": compute_ratio(open_total, quota - won_total),
        "winRate": compute_ratio(len(won_deals), len(closed_deals)),
    }


def compute_forecast(timeline, caller_id, period, today):
    is_admin = timeline.current_state[caller_id]["role"] == "ADMIN"
    rep_ids = select_records(timeline.current_state, "rep") if is_admin else timeline.get_team_ids(caller_id)
    return {
        rep_id: {
            "own": compute_totals(timeline, {rep_id}, period, today),
            "team": compute_totals(timeline, timeline.get_team_ids(rep_id), period, today),
        }
        for rep_id in rep_ids
    }


def compute_funnel(timeline, caller_id, period, deal_filter):
    excluded_count, furthest_indexes, days_by_stage = 0, [], defaultdict(list)
    for deal_id, deal in select_deals(timeline, caller_id, timeline.current_state, deal_filter).items():
        versions = timeline.get_versions(deal_id)
        stays = [(next(group)[0], stage) for stage, group in groupby(versions, lambda version: version[1]["stage"])]
        created_at, first_stage = stays[0]
        if not period.includes(deal["startDate"] or str(timeline.get_local_date(created_at))):
            continue
        if first_stage in CLOSED_STAGES:
            excluded_count += 1
            continue
        furthest_indexes.append(max(FUNNEL_STAGES.index(stage) for _, stage in stays if stage != "LOST"))
        for (start_time, stage), (end_time, _) in pairwise(stays):
            days_by_stage[stage].append(Fraction((end_time - start_time) // timedelta(seconds=1), 86_400))
    stages = []
    for index, stage in enumerate(FUNNEL_STAGES):
        entered_count = sum(furthest >= index for furthest in furthest_indexes)
        advanced_count = sum(furthest > index for furthest in furthest_indexes)
        days = days_by_stage[stage] if stage != "WON" else []
        stages.append(
            {
                "stage": stage,
                "enteredCount": entered_count,
                "advancedCount": advanced_count,
                "conversionRate": compute_ratio(advanced_count, entered_count) if stage != "WON" else None,
                "medianDays": round(statistics.median(days), 4) if days else None,
            }
        )
    return {"excludedCount": excluded_count, "stages": stages}


def compute_pipeline_change(timeline, caller_id, start_time, end_time, deal_filter):
    """The result has only the buckets that contain an initiative."""
    start_state, end_state = timeline.get_state(start_time), timeline.get_state(end_time)
    start_date, end_date = timeline.get_local_date(start_time), timeline.get_local_date(end_time)
    open_filter = DealFilter(
        None, lambda deal, state: deal["stage"] in OPEN_STAGES and deal_filter.matches(deal, state)
    )
    old_deals, new_deals = (select_deals(timeline, caller_id, state, open_filter) for state in (start_state, end_state))
    old_amounts = {deal_id: timeline.convert_value(deal, start_date) for deal_id, deal in old_deals.items()}
    new_amounts = {deal_id: timeline.convert_value(deal, end_date) for deal_id, deal in new_deals.items()}
    amounts_by_kind = defaultdict(dict)
    for deal_id in new_deals.keys() - old_deals.keys():
        if deal_id not in start_state:
            kind = "CREATED"
        else:
            kind = "REOPENED" if start_state[deal_id]["stage"] in CLOSED_STAGES else "ENTERED_FILTER"
        amounts_by_kind[kind][deal_id] = new_amounts[deal_id]
    for deal_id in old_deals.keys() - new_deals.keys():
        stage = end_state[deal_id]["stage"] if deal_id in end_state else "DELETED"
        amounts_by_kind["LEFT_FILTER" if stage in OPEN_STAGES else stage][deal_id] = -old_amounts[deal_id]
    for deal_id in old_deals.keys() & new_deals.keys():
        revalued_amount = timeline.convert_value(old_deals[deal_id], end_date)
        if difference := revalued_amount - old_amounts[deal_id]:
            amounts_by_kind["EXCHANGE_RATE"][deal_id] = difference
        if difference := new_amounts[deal_id] - revalued_amount:
            amounts_by_kind["INCREASED" if difference > 0 else "DECREASED"][deal_id] = difference
    buckets = {
        kind: {"count": len(amounts), "amount": sum(amounts.values()), "initiativeIds": sorted(amounts)}
        for kind, amounts in amounts_by_kind.items()
    }
    return {"start": sum(old_amounts.values()), "end": sum(new_amounts.values()), "buckets": buckets}


def get_group_keys(deal, state):
    """Return the initiative's key for each supported `InitiativeGroupBy`."""
    return {
        "STAGE": deal["stage"],
        "REP": deal["repId"],
        "REP_MANAGER": state[deal["repId"]]["managerId"],
        "CUSTOMER": deal["customerId"],
        "CUSTOMER_ROOT": deal["customerId"] and get_ancestor_ids(state, deal["customerId"], "parentId")[-1],
        "CUSTOMER_INDUSTRY": deal["customerId"] and state[deal["customerId"]]["industry"],
    }


def compute_pipeline(timeline, caller_id, time, dimensions, deal_filter):
    state, day = timeline.get_state(time), timeline.get_local_date(time)
    groups = defaultdict(lambda: {"count": 0, "total": 0, "weightedSum": defaultdict(Fraction)})
    for deal in select_deals(timeline, caller_id, state, deal_filter).values():
        group_keys = get_group_keys(deal, state)
        group = groups[tuple(group_keys[dimension] for dimension in dimensions)]
        group["count"] += 1
        group["total"] += timeline.convert_value(deal, day)
        if value := deal["value"]:
            group["weightedSum"][value["currency"]] += Fraction(value["amount"]) * get_probability(deal, state)
    return groups
