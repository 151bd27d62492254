"""Measure `Initiative.timeline` and `copyInitiative` on a large initiative and on a tenth of it.

Every record has an imported history of two updates. No request is served by the response cache.
"""

import json
import random
import statistics
from argparse import ArgumentParser, Namespace
from datetime import UTC, datetime, timedelta
from typing import Any

from benchmarks.harness.client import Client
from benchmarks.harness.deployment import open_deployment

START_TIME = datetime(2025, 1, 1, tzinfo=UTC)
EVENTS_PER_RECORD = 3
RECORDS_PER_PROJECT = 10
PAGE_SIZE = 50
# `$nonce` makes each request distinct.
TIMELINE_QUERY = """query($first: Int, $after: String, $nonce: ID!) {
  rep(id: $nonce) { id }
  initiative(id: "initiative:1") {
    timeline(first: $first, after: $after) {
      nodes { eventId at action recordId actor { name } node { name } changes { field from to } }
      pageInfo { endCursor }
    }
  }
}"""
CURSOR_QUERY = """query($first: Int, $after: String) {
  initiative(id: "initiative:1") {
    timeline(first: $first, after: $after) { pageInfo { endCursor } }
  }
}"""
RENAME_MUTATION = (
    'mutation($name: String) { updateProject(id: "project:1", input: {name: $name}) '
    "{ __typename } }"
)
COPY_MUTATION = 'mutation { copyInitiative(id: "initiative:1", shiftDays: 7) { __typename } }'


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--records", type=int, default=10_000, help="the larger initiative's size")
    parser.add_argument("--rounds", type=int, default=9, help="samples of each warm request")


def run_scenario(options: Namespace) -> None:
    print("| Records | Request | Median, ms | Maximum, ms |")
    print("|---|---|---|---|")
    with open_deployment(1) as deployment:
        for record_count in options.records // 10, options.records:
            org = f"records-{record_count}"
            path = deployment.environment.directory / f"{org}.jsonl"
            path.write_text("\n".join(map(json.dumps, generate_records(record_count))), "utf-8")
            deployment.import_org(org, path)
            port = deployment.start_server()
            client = deployment.create_client(port, "rep:2", org)
            client.wait_until_ready()
            for label, samples_ms in measure_requests(client, record_count, options.rounds).items():
                median_ms, max_ms = statistics.median(samples_ms), max(samples_ms)
                print(f"| {record_count:,} | {label} | {median_ms:,.1f} | {max_ms:,.1f} |")
            deployment.stop_server(port)


def generate_records(record_count: int) -> list[dict[str, Any]]:
    """Return two reps, and an initiative of `record_count` records that the second one owns."""
    records: list[dict[str, Any]] = [{"id": "initiative:1", "repId": "rep:2"}]
    for index in range(record_count - 1):
        project_id = f"project:{index // RECORDS_PER_PROJECT + 1}"
        if index % RECORDS_PER_PROJECT:
            record: dict[str, Any] = {"id": f"milestone:{index}", "projectId": project_id}
        else:
            record = {"id": project_id, "initiativeId": "initiative:1"}
        records.append(record | {"dueDate": "2026-06-01"})
    generator = random.Random(0)
    for record in records:
        offsets = sorted(generator.sample(range(10**7), EVENTS_PER_RECORD))
        times = [(START_TIME + timedelta(seconds=offset)).isoformat() for offset in offsets]
        history = [
            {
                "action": "UPDATED",
                "at": times[version],
                "actorId": "rep:2",
                "via": "api",
                "version": version,
                "changes": [{"field": "name", "from": f"v{version}", "to": f"v{version + 1}"}],
            }
            for version in range(1, EVENTS_PER_RECORD)
        ]
        record.update(name=f"v{EVENTS_PER_RECORD}", version=EVENTS_PER_RECORD, history=history)
        record.update(createdAt=times[0], updatedAt=times[-1])
    admin = {"id": "rep:1", "name": "Admin", "email": "1@example.com", "role": "ADMIN"}
    return [admin, {"id": "rep:2", "name": "Rep", "email": "2@example.com"}, *records]


def measure_requests(client: Client, record_count: int, round_count: int) -> dict[str, list[float]]:
    def measure_page(after: str | None = None, after_write: bool = False) -> float:
        nonce = f"rep:unused-{random.getrandbits(64)}"
        if after_write:
            client.execute_query(RENAME_MUTATION, name=nonce)
        return client.measure_latency_ms(TIMELINE_QUERY, first=PAGE_SIZE, after=after, nonce=nonce)

    rounds = range(round_count)
    samples_ms = {"First page, new worker": [measure_page()]}
    samples_ms["First page, warm"] = [measure_page() for _ in rounds]
    samples_ms["First page, after a write"] = [measure_page(after_write=True) for _ in rounds]
    cursor = find_cursor(client, record_count * EVENTS_PER_RECORD * 3 // 4)
    samples_ms["Late page, warm"] = [measure_page(cursor) for _ in rounds]
    samples_ms["Late page, after a write"] = [measure_page(cursor, True) for _ in rounds]
    samples_ms["`copyInitiative`"] = [client.measure_latency_ms(COPY_MUTATION)]
    return samples_ms


def find_cursor(client: Client, event_count: int) -> str | None:
    """Return the cursor after the newest `event_count` events."""
    cursor = None
    for offset in range(0, event_count, 1000):
        data = client.execute_query(
            CURSOR_QUERY, first=min(1000, event_count - offset), after=cursor
        )
        cursor = data["initiative"]["timeline"]["pageInfo"]["endCursor"]
    return cursor
