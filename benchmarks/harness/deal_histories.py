"""Generates an import file with a year of initiatives, their histories, quotas and rates."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec

DIRECTOR_ID = "rep:director"
MANAGER_IDS = [f"rep:manager-{index}" for index in range(5)]
REP_IDS = [f"rep:{index}" for index in range(30)]
CHANGES_PER_DEAL = 10
DEALS_PER_CUSTOMER = 50
QUARTER = timedelta(days=91)
WEEK = timedelta(weeks=1)
YEAR = timedelta(days=365)
BASE_RATES = {"EUR": 1.08, "GBP": 1.27, "JPY": 0.0067}
CURRENCIES = ["USD", "USD", "EUR", *BASE_RATES]
NEXT_OPEN_STAGES = {"PROSPECT": "QUALIFIED", "QUALIFIED": "PROPOSAL"}

type Line = dict[str, Any]


@dataclass
class DealSummary:
    # In ascending order.
    creation_times: list[datetime] = field(default_factory=list)
    open_now: int = 0
    started_in_last_quarter: int = 0
    changed_in_last_week: int = 0


def write_import_file(
    path: Path, deal_count: int, now: datetime, generator: random.Random
) -> DealSummary:
    """Write an org whose history ends before `now`, which is in UTC."""
    summary = DealSummary()
    customer_count = deal_count // DEALS_PER_CUSTOMER + 1
    encoder = msgspec.json.Encoder()
    with path.open("wb") as file:
        file.write(encoder.encode_lines(generate_org(deal_count, customer_count, now, generator)))
        for index in range(deal_count):
            # Creation order is file order, as in an export.
            created_at = now - YEAR * (1 - index / deal_count) - timedelta(hours=1)
            deal = generate_deal(index, customer_count, created_at, now, generator)
            summary.creation_times.append(deal["createdAt"])
            summary.open_now += "closeDate" not in deal
            summary.started_in_last_quarter += deal["startDate"] > (now - QUARTER).date()
            summary.changed_in_last_week += deal["updatedAt"] > now - WEEK
            file.write(encoder.encode(deal) + b"\n")
    return summary


def generate_org(
    deal_count: int, customer_count: int, now: datetime, generator: random.Random
) -> Iterator[Line]:
    """Yield all records but the initiatives. Each exchange rate changes weekly."""
    today = now.date()
    rate_history = [
        {
            "currency": currency,
            "rate": f"{rate * generator.uniform(0.95, 1.05):.6f}",
            "validFrom": today - WEEK * week_count,
        }
        for currency, rate in BASE_RATES.items()
        for week_count in range(53, -1, -1)
    ]
    yield {"id": "org:1", "name": "Forecasts", "exchangeRateHistory": rate_history}
    creation_time = (now - YEAR - WEEK).replace(microsecond=0)
    timestamps = {"createdAt": creation_time, "updatedAt": creation_time}
    manager_ids: dict[str, str | None] = {DIRECTOR_ID: None}
    manager_ids |= dict.fromkeys(MANAGER_IDS, DIRECTOR_ID)
    for index, rep_id in enumerate(REP_IDS):
        manager_ids[rep_id] = MANAGER_IDS[index % len(MANAGER_IDS)]
    for rep_id, manager_id in manager_ids.items():
        name = rep_id.removeprefix("rep:")
        yield timestamps | {
            "id": rep_id,
            "name": name,
            "email": f"{name}@example.com",
            "role": "REP" if rep_id in REP_IDS else "MANAGER",
            "managerId": manager_id,
        }
        for index in range(5):
            start_date = today + QUARTER * (index - 4) + WEEK
            yield {
                "id": f"salesQuota:{name}-{index}",
                "name": f"Quota {index}",
                "repId": rep_id,
                "startDate": start_date,
                "endDate": start_date + QUARTER - timedelta(days=1),
                "amount": {"amount": str(deal_count * 200), "currency": "USD"},
            }
    for index in range(customer_count):
        yield timestamps | {"id": f"customer:{index}", "name": f"Company {index}"}


def generate_deal(
    index: int, customer_count: int, created_at: datetime, now: datetime, generator: random.Random
) -> Line:
    """Return an initiative that changes during its first 30 to 120 days, or until `now`.

    The last change closes nine in ten of those whose duration has ended.
    """
    created_at = created_at.replace(microsecond=0)
    duration = timedelta(days=generator.randint(30, 120))
    is_closed = created_at + duration < now and generator.random() < 0.9
    active_seconds = int(min(duration, now - created_at).total_seconds())
    offsets = sorted(generator.sample(range(1, active_seconds), CHANGES_PER_DEAL))
    fields: Line = {
        "stage": "PROSPECT",
        "dueDate": (created_at + duration).date(),
        "repId": generator.choice(REP_IDS),
        "value.amount": f"{generator.randint(1000, 100_000)}.50",
    }
    history: list[Line] = [{"action": "CREATED", "actorId": fields["repId"], "via": "api"}]
    for version, offset in enumerate(offsets, 1):
        changed_at = created_at + timedelta(seconds=offset)
        if is_closed and version == CHANGES_PER_DEAL:
            stage = "WON" if generator.random() < 0.4 else "LOST"
            new_values = {"stage": stage, "closeDate": changed_at.date()}
        else:
            new_values = generate_change(fields, generator)
        changes = [
            {"field": name, "from": fields.get(name), "to": value}
            for name, value in new_values.items()
        ]
        history.append(
            {
                "action": "UPDATED",
                "at": changed_at,
                "actorId": fields["repId"],
                "via": "api",
                "version": version,
                "changes": changes,
            }
        )
        fields |= new_values
    value = {"amount": fields.pop("value.amount"), "currency": generator.choice(CURRENCIES)}
    return fields | {
        "id": f"initiative:{index}",
        "name": f"Deal {index}",
        "customerId": f"customer:{generator.randrange(customer_count)}",
        "startDate": created_at.date(),
        "value": value,
        "version": len(history),
        "createdAt": created_at,
        "updatedAt": history[-1]["at"],
        "history": history,
    }


def generate_change(fields: Line, generator: random.Random) -> Line:
    """Return a new value for one of `fields`, which leaves the initiative open."""
    sample = generator.random()
    if sample < 0.25 and fields["stage"] in NEXT_OPEN_STAGES:
        return {"stage": NEXT_OPEN_STAGES[fields["stage"]]}
    if sample < 0.6:
        amount = float(fields["value.amount"]) * generator.choice([0.9, 0.95, 1.05, 1.1])
        return {"value.amount": f"{amount:.2f}"}
    if sample < 0.98:
        return {"dueDate": fields["dueDate"] + timedelta(days=generator.choice([-7, -3, 3, 14]))}
    return {"repId": generator.choice([rep_id for rep_id in REP_IDS if rep_id != fields["repId"]])}
