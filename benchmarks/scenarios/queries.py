"""Measure a manager's filters, sorts, aggregations and searches: cold, warm and after a write.

The rate limit is raised and the response cache is off. All other settings have their defaults.
"""

import json
import re
import statistics
import time
import urllib.request
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from benchmarks.harness.client import Client
from benchmarks.harness.dataset import MANAGER_ID, generate_records
from benchmarks.harness.deployment import Deployment, open_deployment
from benchmarks.harness.options import add_initiatives_option
from benchmarks.harness.query_cases import (
    DEEP_ORG,
    FLAT_ORG,
    QUERY_CASES,
    UPDATE_INPUT_FACTORIES,
    QueryCase,
)
from benchmarks.harness.workloads import VIEWER_QUERY
from salesgraph.settings import Settings
from salesgraph.web.metrics import GAUGE_INTERVAL_SECONDS

REPETITION_COUNT = 5
# With 2,500 initiatives, the flat org has 8,800 deals and 200,640 contacts.
FLAT_DEALS_PER_INITIATIVE = 3.52
FLAT_CONTACTS_PER_CUSTOMER = 114
OTHER_ORG = {DEEP_ORG: FLAT_ORG, FLAT_ORG: DEEP_ORG}
COLUMN_HEADERS = [
    "Query",
    "Cold, ms",
    "Warm",
    "After a write",
    "Slowest Redis command",
    "Slowest small request",
    "RSS, MB",
]

_write_numbers = count(1)


class Worker:
    """A new server process, with one client per org."""

    def __init__(self, deployment: Deployment, headers_by_org: dict[str, dict[str, str]]) -> None:
        self.deployment = deployment
        self.port = deployment.start_server(CACHE_ANSWERS="false")
        self.clients = {
            org: Client(self.port, headers=headers) for org, headers in headers_by_org.items()
        }
        for client in self.clients.values():
            client.execute_query(VIEWER_QUERY)
        self.idle_rss_mb = self.get_rss_mb()
        # The first aggregation imports the array libraries. Measure that separately.
        with self.clients[FLAT_ORG].poll_in_background(VIEWER_QUERY) as poll_latencies_ms:
            self.import_ms = self.clients[DEEP_ORG].measure_latency_ms(
                "{ reps { groups(by: [ROLE]) { count } } }"
            )
        self.max_latency_during_import_ms = max(poll_latencies_ms)

    def measure_query_ms(self, case: QueryCase) -> float:
        return self.clients[case.org].measure_latency_ms(f"{{ {case.selection} }}")

    def measure_after_write_ms(self, case: QueryCase) -> float:
        type_key = case.record_types[0]
        field = f'update{type_key.title()}(id: "{type_key}:1", input: $input) {{ __typename }}'
        self.clients[case.org].execute_query(
            f"mutation($input: {type_key.title()}Update!) {{ {field} }}",
            input=UPDATE_INPUT_FACTORIES[type_key](next(_write_numbers)),
        )
        return self.measure_query_ms(case)

    def get_rss_mb(self) -> float:
        return self.deployment.get_rss_mb(self.port)

    def fetch_cache_size_mb(self) -> float:
        time.sleep(GAUGE_INTERVAL_SECONDS + 0.5)
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/metrics") as response:
            (value,) = re.findall(rb"^salesgraph_cache_bytes (.+)$", response.read(), re.MULTILINE)
        return float(value) / 2**20


def add_options(parser: ArgumentParser) -> None:
    add_initiatives_option(parser)
    parser.add_argument(
        "--only", default="", metavar="KEYWORD", help="run only the cases whose name contains it"
    )


def run_scenario(options: Namespace) -> None:
    cases = [case for case in QUERY_CASES if options.only.lower() in case.name.lower()]
    with open_deployment(options.initiatives) as deployment:
        deployment.import_org(DEEP_ORG)
        flat_path = deployment.environment.directory / "flat.jsonl"
        flat_record_count = write_flat_org(flat_path, options.initiatives)
        deployment.import_org(FLAT_ORG, flat_path)
        headers_by_org = {org: deployment.create_auth_headers(MANAGER_ID, org) for org in OTHER_ORG}
        deployment.enable_slowlog()

        record_count = deployment.environment.record_count
        print(f"{record_count:,} records, and {flat_record_count:,} in the org with no projects")
        print("|", " | ".join(COLUMN_HEADERS), "|\n|" + "---|" * len(COLUMN_HEADERS))
        successful_cases = []
        for batch in partition_cases(cases):
            worker = Worker(deployment, headers_by_org)
            for case in batch:
                try:
                    cells = [f"{value:,.1f}" for value in measure_case(worker, case)]
                    successful_cases.append(case)
                except SystemExit as error:
                    cells = [str(error)]
                print(f"| {case.name} |", " | ".join(cells), "|", flush=True)
            deployment.stop_server(worker.port)
        measure_all_cases(Worker(deployment, headers_by_org), successful_cases)


def write_flat_org(path: Path, initiative_count: int) -> int:
    """Write the flat org to `path` and return its record count."""
    records = generate_records(
        round(initiative_count * FLAT_DEALS_PER_INITIATIVE),
        seed=1,
        projects_per_initiative=0,
        contacts_per_customer=FLAT_CONTACTS_PER_CUSTOMER,
    )
    lines = []
    for record in records:
        if "stage" in record:
            record["attributes"] = {"product": record["name"].split()[0]}
            if record["stage"] in ("WON", "LOST"):
                record["closeDate"] = record["dueDate"]
        type_key, _, number = record["id"].partition(":")
        # Of each ten customers, three form a chain of subsidiaries under the first.
        if type_key == "customer" and int(number) % 10 in (2, 3, 4):
            record["parentId"] = f"customer:{int(number) - 1}"
        lines.append(json.dumps(record, default=str))
    path.write_text("\n".join(lines), "utf-8")
    return len(lines)


def partition_cases(cases: list[QueryCase]) -> Iterator[list[QueryCase]]:
    """Yield batches with disjoint record types, so that each case is cold on a shared worker."""
    while cases:
        batch = []
        batch_types: set[tuple[str, str]] = set()
        for case in cases:
            case_types = {(case.org, type_key) for type_key in case.record_types}
            if batch_types.isdisjoint(case_types):
                batch.append(case)
                batch_types |= case_types
        yield batch
        cases = [case for case in cases if case not in batch]


def measure_case(worker: Worker, case: QueryCase) -> list[float]:
    """Return the values of the numeric columns of `COLUMN_HEADERS`."""
    worker.deployment.redis.slowlog_reset()
    with worker.clients[OTHER_ORG[case.org]].poll_in_background(VIEWER_QUERY) as poll_latencies_ms:
        cold_ms = worker.measure_query_ms(case)
        warm_ms = statistics.median(worker.measure_query_ms(case) for _ in range(REPETITION_COUNT))
        after_write_ms = statistics.median(
            worker.measure_after_write_ms(case) for _ in range(REPETITION_COUNT)
        )
    return [
        cold_ms,
        warm_ms,
        after_write_ms,
        worker.deployment.get_slowest_command_ms(),
        max(poll_latencies_ms),
        worker.get_rss_mb(),
    ]


def measure_all_cases(worker: Worker, cases: list[QueryCase]) -> None:
    print(
        f"\nNew worker: {worker.idle_rss_mb:.0f} MB RSS. The first aggregation, which imports the"
        f" array libraries, takes {worker.import_ms:.0f} ms. A concurrent small request takes at"
        f" most {worker.max_latency_during_import_ms:.0f} ms."
    )
    peak_rss_mb = 0.0
    for label in "first pass", "second pass":
        total_ms = 0.0
        for case in cases:
            total_ms += worker.measure_query_ms(case)
            peak_rss_mb = max(peak_rss_mb, worker.get_rss_mb())
        print(f"All {len(cases)} queries on that worker, {label}: {total_ms:,.0f} ms")
    print(
        f"Final cache size: {worker.fetch_cache_size_mb():.0f} of {Settings().cache_mb:g} MB."
        f" Peak RSS after a response: {peak_rss_mb:.0f} MB."
    )
