"""Generate each workload's calls to the operations in operations.graphql."""

from decimal import Decimal
from functools import cache
from itertools import islice
from random import Random
from typing import Any

from benchmarks.harness.client import OperationCall, RequestMix
from benchmarks.harness.dataset import (
    FAMILY_NAMES,
    GIVEN_NAMES,
    RESOURCE_KINDS,
    STAGES,
    STATUSES,
    TITLES,
    generate_records,
)

# The mutations that each workload alternates between.
WRITE_OPERATIONS = {
    "Point": ("Update",),
    "List": ("Update",),
    "Tree": ("Update",),
    "Wide": ("Update",),
    "Relay": ("Update",),
    "Update": ("Update",),
    "Report": ("ChangeInitiative", "ChangeResource"),
    "Find": ("ChangeMember",),
}
WORKLOADS = list(WRITE_OPERATIONS)
REQUESTS_PER_WRITE = 20
READS_PER_ROUND = 10_000
MAX_ACTIVE_INITIATIVES = 500
MILESTONES_PER_INITIATIVE = 24
RESOURCES_PER_INITIATIVE = 60
MIN_MEMBERS_PER_INITIATIVE = 96
# salesgraph returns an average with two more decimal places than the amounts have.
AVERAGE_SCALE = 4

# A minimal read and a minimal write, for scenarios that measure latency.
VIEWER_QUERY = "{ viewer { id } }"
UPDATE_CONTACT_TITLE = """mutation($title: String) {
  updateContact(id: "contact:1", input: {title: $title}) { __typename }
}"""


def generate_mix(workload: str, rng: Random, initiative_count: int) -> RequestMix:
    """Return the requests of one round."""
    write_operations = WRITE_OPERATIONS[workload]
    writes = _generate_write_cycle(write_operations, initiative_count)
    if workload == "Update":
        return RequestMix([], write_operations, writes, 1)
    reads = [_generate_read(workload, rng, initiative_count) for _ in range(READS_PER_ROUND)]
    return RequestMix(reads, write_operations, writes, REQUESTS_PER_WRITE)


def _generate_read(operation: str, rng: Random, initiative_count: int) -> OperationCall:
    rep_id = f"rep:{rng.randint(3, 12)}"
    match operation:
        case "Point" | "Tree" | "Relay":
            active_count = min(initiative_count, MAX_ACTIVE_INITIATIVES)
            variables = {"id": f"initiative:{rng.randint(1, active_count)}"}
        case "List":
            month = rng.randint(1, 9)
            variables = {
                "rep": rep_id,
                "from": f"2026-{month:02}-01",
                "to": f"2026-{month + 3:02}-01",
            }
        case "Wide":
            variables = {"rep": rep_id}
        case "Report":
            variables = {}
        case "Find":
            variables = {"title": rng.choice(TITLES)}
    return operation, variables


@cache
def _generate_write_cycle(
    operations: tuple[str, ...], initiative_count: int
) -> list[OperationCall]:
    """Return writes that each change their record when sent in order, even in a loop."""
    rng = Random(1)
    active_count = min(initiative_count, MAX_ACTIVE_INITIATIVES)
    if operations == ("Update",):
        milestone_count = active_count * MILESTONES_PER_INITIATIVE
        return _generate_status_updates(initiative_count, milestone_count, rng)
    sequences = [_generate_updates(operation, active_count, rng) for operation in operations]
    return [call for calls in zip(*sequences) for call in calls]


def _generate_status_updates(
    initiative_count: int, milestone_count: int, rng: Random
) -> list[OperationCall]:
    """Cycle each milestone from its imported status through all other statuses."""
    records = generate_records(initiative_count, seed=1)
    milestones = (record for record in records if "milestone:" in record["id"])
    initial_statuses = [
        (milestone["id"], STATUSES.index(milestone["status"]))
        for milestone in islice(milestones, milestone_count)
    ]
    rng.shuffle(initial_statuses)
    return [
        ("Update", {"id": milestone_id, "status": STATUSES[(index + offset) % len(STATUSES)]})
        for offset in range(1, len(STATUSES) + 1)
        for milestone_id, index in initial_statuses
    ]


def _generate_updates(operation: str, active_count: int, rng: Random) -> list[OperationCall]:
    """Return calls of `operation` that each set a unique amount or name."""
    calls = []
    for index in range(10 * active_count):
        amount = f"{1 + index}.{rng.randrange(100):02}"
        initiative_index = index % active_count
        match operation:
            case "ChangeInitiative":
                record_id = f"initiative:{1 + initiative_index}"
                variables = {"id": record_id, "stage": rng.choice(STAGES), "amount": amount}
            case "ChangeResource":
                record_id = f"resource:{1 + initiative_index * RESOURCES_PER_INITIATIVE}"
                variables = {"id": record_id, "kind": rng.choice(RESOURCE_KINDS), "amount": amount}
            case "ChangeMember":
                record_id = f"member:{1 + initiative_index * MIN_MEMBERS_PER_INITIATIVE}"
                name = f"{rng.choice(GIVEN_NAMES)} {rng.choice(FAMILY_NAMES)} {index}"
                variables = {"id": record_id, "title": rng.choice(TITLES), "name": name}
        calls.append((operation, variables))
    return calls


def get_affected_reads(workload: str, write: OperationCall) -> list[OperationCall]:
    """Return reads whose response `write` is known to change, to verify cache invalidation."""
    if workload not in ("Tree", "Relay"):
        return []
    milestone_index = int(write[1]["id"].removeprefix("milestone:")) - 1
    return [(workload, {"id": f"initiative:{milestone_index // MILESTONES_PER_INITIATIVE + 1}"})]


def normalize_response(call: OperationCall, data: Any) -> Any:
    """Convert a response's `data` to a form that is equal for every server."""
    if call[0] != "Report":
        return data
    return {name: sorted(_extract_report_rows(connection)) for name, connection in data.items()}


def _extract_report_rows(connection: Any) -> list[tuple[list[str], int, Decimal, Decimal]]:
    """Return each group's (key, count, sum, average) from salesgraph's or PostGraphile's format."""
    rows = []
    for group in connection.get("groups", []):
        (total,) = group["sum"]
        (average,) = group["avg"]
        rows.append(
            (group["key"], group["count"], Decimal(total["amount"]), Decimal(average["amount"]))
        )
    for group in connection.get("groupedAggregates", []):
        count = int(group["count"]["amount"])
        average = round(Decimal(group["average"]["amount"]), AVERAGE_SCALE)
        rows.append((group["keys"], count, Decimal(group["sum"]["amount"]), average))
    return rows
