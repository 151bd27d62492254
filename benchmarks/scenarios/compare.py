"""Compare the throughput of salesgraph and its peers, with the same data and requests.

Each server is one process with its own durable database. All servers must return equal data before
any is measured. In every read workload, one request in twenty is a write to the records being
read, so the results include the cost of cache invalidation. Every write changes its record.
salesgraph authenticates a manager's token. The peers do not authenticate. benchmarks/README.md
describes each server.
"""

import json
import math
import statistics
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import TypedDict

from benchmarks.harness import tools
from benchmarks.harness.client import Client, LoadResult, OperationCall, RequestMix
from benchmarks.harness.dataset import MANAGER_ID, STATUSES
from benchmarks.harness.deployment import DEFAULT_ORG, Deployment
from benchmarks.harness.environment import BenchmarkEnvironment, disable_aof_rewrites
from benchmarks.harness.options import (
    add_baseline_option,
    add_count_option,
    add_initiatives_option,
    add_seconds_option,
    add_seed_option,
)
from benchmarks.harness.peer_servers import start_peers
from benchmarks.harness.ratios import Ratio, compute_import_ratios, compute_throughput_ratios
from benchmarks.harness.workloads import (
    WORKLOADS,
    generate_mix,
    get_affected_reads,
    normalize_response,
)

# The servers of this checkout.
SETTINGS_BY_SERVER: dict[str, dict[str, object]] = {
    "salesgraph": {},
    "no-response-cache": {"CACHE_ANSWERS": "false"},
    "uncached": {"CACHE_MB": 0},
}
READ_PEERS = ["mercurius", "mercurius-cache", "postgraphile", "strawberry"]
SERVERS = [*SETTINGS_BY_SERVER, *READ_PEERS, "postgraphile-secured"]
READ_SERVERS = [*SETTINGS_BY_SERVER, "baseline", *READ_PEERS]
# The Redis peers cannot scan, and `uncached` would read entire columns for each request.
SCAN_SERVERS = ["salesgraph", "no-response-cache", "postgraphile"]
# A workload that is not listed runs on READ_SERVERS.
SERVERS_BY_WORKLOAD = {
    "Report": SCAN_SERVERS,
    "Find": SCAN_SERVERS,
    # Relay is compared with Tree, not with the peers.
    "Relay": ["salesgraph", "no-response-cache"],
    # The servers that differ from these only in their caching of reads are omitted.
    "Update": [
        "salesgraph", "baseline", "mercurius", "postgraphile", "postgraphile-secured", "strawberry"
    ],
}  # fmt: skip
# wrk does not count the requests in flight when a run ends, which penalizes a slow server. So its
# runs are extended to MIN_RUN_REQUESTS, up to MAX_DURATION_FACTOR times `--seconds`.
MIN_RUN_REQUESTS = 100
MAX_DURATION_FACTOR = 4
WARM_UP_DURATION_FACTOR = 3
MAX_WARM_UP_RUNS = 4


class Measurement(TypedDict):
    # The medians of all rounds.
    rate: float
    p99_ms: float
    round_rates: list[float]


type ResultsByServer = dict[str, Measurement]


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    add_baseline_option(parser, "another checkout, to run as an additional server")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add_initiatives_option(parser)
    add_seconds_option(parser, default=1)
    add_count_option(parser, "--rounds", 6, "measured rounds, after the warm-up")
    add_seed_option(parser)
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results as JSON")


def run_scenario(options: Namespace) -> None:
    rng = Random(options.seed)
    results_by_workload: dict[str, ResultsByServer] = {}
    tools.ensure_wrk()  # Fail before the slow import if wrk is unavailable.
    with ExitStack() as exit_stack:
        environment = BenchmarkEnvironment(exit_stack, options.initiatives)
        names = [
            name
            for name in options.servers
            if any(name in get_server_names(workload) for workload in options.workloads)
        ]
        clients = start_servers(environment, names, options.baseline)
        # In the order of WORKLOADS, no workload reads what only some of its servers have written.
        for workload in sorted(options.workloads, key=WORKLOADS.index):
            mix = generate_mix(workload, rng, options.initiatives)
            verify_responses(workload, select_clients(workload, clients), mix)
        print_import_results(environment)
        print("| requests/s (p99 ms) |", " | ".join(clients), "|")
        print("|" + "---|" * (len(clients) + 1))
        for workload in options.workloads:
            results = measure_workload(
                workload, select_clients(workload, clients), rng, options, environment
            )
            results_by_workload[workload] = results
            cells = dict.fromkeys(clients, "")
            for name, result in results.items():
                cells[name] = f"{result['rate']:,.1f} ({result['p99_ms']:,.0f})"
            print(f"| {workload} |", " | ".join(cells.values()), "|", flush=True)
    ratios: list[Ratio] = []
    for workload, results in results_by_workload.items():
        rates = {name: result["round_rates"] for name, result in results.items()}
        ratios += compute_throughput_ratios(workload, rates)
    ratios += compute_import_ratios(environment.import_seconds)
    print_ratios(ratios)
    if options.json:
        report = {
            "records": environment.record_count,
            "load_seconds": environment.import_seconds,
            "bytes_per_record": environment.bytes_per_record,
            "workloads": results_by_workload,
            "ratios": ratios,
        }
        options.json.write_text(json.dumps(report, indent=2) + "\n")


def start_servers(
    environment: BenchmarkEnvironment, names: list[str], baseline: Path | None
) -> dict[str, Client]:
    clients = {}
    if salesgraph_names := [name for name in SETTINGS_BY_SERVER if name in names]:
        imported = create_deployment(environment, "salesgraph")
        # On a shared database, each server's writes would invalidate the others' caches.
        copies = [Deployment(environment, source=imported) for _ in salesgraph_names[1:]]
        for name, deployment in zip(salesgraph_names, [imported, *copies]):
            port = deployment.start_server(**SETTINGS_BY_SERVER[name])
            clients[name] = deployment.create_client(port, MANAGER_ID)
    clients.update(start_peers(environment, names))
    if baseline:
        deployment = create_deployment(environment, "baseline", baseline)
        clients["baseline"] = deployment.create_client(deployment.start_server(), MANAGER_ID)
    return clients


def create_deployment(
    environment: BenchmarkEnvironment, label: str, checkout: Path | None = None
) -> Deployment:
    """Import the data set into a new deployment, recording time and memory under `label`."""
    deployment = Deployment(environment, checkout)
    arguments = ("import", environment.dataset_path, "--org", DEFAULT_ORG, "--create")
    with environment.measure_redis_memory(label, deployment.redis_port):
        environment.run_timed_import(
            label, tools.SALESGRAPH_EXECUTABLE, *arguments, env=deployment.env
        )
    disable_aof_rewrites(deployment.redis_port)
    return deployment


def get_server_names(workload: str) -> list[str]:
    return SERVERS_BY_WORKLOAD.get(workload, READ_SERVERS)


def select_clients(workload: str, clients: dict[str, Client]) -> dict[str, Client]:
    return {name: client for name, client in clients.items() if name in get_server_names(workload)}


def verify_responses(workload: str, clients: dict[str, Client], mix: RequestMix) -> None:
    """Compare the servers' responses to four writes, and to some reads before and after each."""
    write_count = max(
        (client.write_counts[mix.write_operations] for client in clients.values()), default=0
    )
    writes = mix.writes[write_count : write_count + 4]
    for write in writes:
        reads = [*mix.reads[:2], *get_affected_reads(workload, write)]
        for call in (*reads, write, *reads):
            require_equal_responses(clients, call)
    for client in clients.values():
        client.write_counts[mix.write_operations] = write_count + len(writes)


def require_equal_responses(clients: dict[str, Client], call: OperationCall) -> None:
    responses = {
        name: normalize_response(call, client.execute_call(call))
        for name, client in clients.items()
    }
    for (name, response), (next_name, next_response) in pairwise(responses.items()):
        if response != next_response:
            sys.exit(f"{name} and {next_name} returned different data for {call}.")


def measure_workload(
    workload: str,
    clients: dict[str, Client],
    rng: Random,
    options: Namespace,
    environment: BenchmarkEnvironment,
) -> ResultsByServer:
    """Run every server once per round. The order is reversed in alternate rounds."""
    mix = generate_mix(workload, rng, options.initiatives)
    run_seconds = {}
    for name, client in clients.items():
        rate = warm_up_server(client, mix, options.seconds, environment.directory)
        required_seconds = math.ceil(MIN_RUN_REQUESTS / max(rate, 1))
        max_seconds = MAX_DURATION_FACTOR * options.seconds
        run_seconds[name] = max(options.seconds, min(required_seconds, max_seconds))
    rounds_by_server: dict[str, list[LoadResult]] = {name: [] for name in clients}
    names = list(clients)
    for _ in range(options.rounds):
        mix = generate_mix(workload, rng, options.initiatives)
        for name in names:
            environment.wait_until_idle()
            result = clients[name].replay_mix(mix, run_seconds[name], environment.directory)
            rounds_by_server[name].append(result)
        names.reverse()
    return {
        name: Measurement(
            rate=statistics.median(result["rate"] for result in results),
            p99_ms=statistics.median(result["p99_ms"] for result in results),
            round_rates=[result["rate"] for result in results],
        )
        for name, results in rounds_by_server.items()
    }


def warm_up_server(client: Client, mix: RequestMix, seconds: int, directory: Path) -> float:
    """Return the server's rate in its last warm-up run.

    Update is warm once it has written every milestone, because a record's first write is slower:
    it misses the server's cache. Otherwise the rate would change at an arbitrary round.
    """
    required_write_count = 0 if mix.reads else len(mix.writes) // len(STATUSES)
    write_count = 0
    for _ in range(MAX_WARM_UP_RUNS):
        previous_count = client.write_counts[mix.write_operations]
        result = client.replay_mix(mix, WARM_UP_DURATION_FACTOR * seconds, directory)
        write_count += int(result["write_count"]) - previous_count
        if write_count >= required_write_count:
            break
    return result["rate"]


def print_import_results(environment: BenchmarkEnvironment) -> None:
    times = (f"{label} {seconds:.1f} s" for label, seconds in environment.import_seconds.items())
    print(f"Import of {environment.record_count:,} records:", ", ".join(times))
    sizes = (f"{label} {size:,.0f}" for label, size in environment.bytes_per_record.items())
    print("Redis bytes per record:", ", ".join(sizes) or "not measured")


def print_ratios(ratios: list[Ratio]) -> None:
    print("\n| Workload | salesgraph | Relative to | Speed |\n|---|---|---|---|")
    for row in ratios:
        change = f" ({row['ratio'] - 1:+.1%})" if row["peer"] == "baseline" else ""
        server = "first time" if row["server"] == "no-response-cache" else "default settings"
        print(f"| {row['workload']} | {server} | {row['peer']} | {row['ratio']:.2f}×{change} |")
