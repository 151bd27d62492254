"""Compare six reports on a new worker with the same reports in SQL on a restarted PostgreSQL.

Each round starts a worker and restarts PostgreSQL. Each then makes two passes, in which it runs all
reports for every org in turn. A worker is measured from its first request after /readyz succeeds,
with a manager's token. PostgreSQL has one database per org, and its connections are opened before
the measurement. The results of both must be equal, except for one sum: Report's SQL sums the
resources' `quantity`, where its GraphQL sums their `cost`.
"""

import json
import statistics
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

import psycopg

from benchmarks.harness.client import Client
from benchmarks.harness.cold_reports import (
    REPORTS,
    Rows,
    normalize_graphql_result,
    normalize_sql_result,
)
from benchmarks.harness.dataset import MANAGER_ID
from benchmarks.harness.deployment import Deployment, open_deployment
from benchmarks.harness.environment import disable_aof_rewrites
from benchmarks.harness.options import add_count_option, add_initiatives_option
from benchmarks.harness.postgres import DEFAULT_DATABASE, PostgresServer

PASS_NAMES = ("First pass", "Second pass")


@dataclass
class PassResult:
    """One pass of one server, keyed by report name. Each list has one item per org."""

    latencies_ms: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    rows: dict[str, list[list[Rows]]] = field(default_factory=lambda: defaultdict(list))
    slowest_command_ms: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def get_ms_per_org(self, report_names: list[str]) -> float:
        return sum(statistics.mean(self.latencies_ms[name]) for name in report_names)


def add_options(parser: ArgumentParser) -> None:
    add_initiatives_option(parser)
    add_count_option(parser, "--orgs", 1, "orgs that one worker serves in turn")
    add_count_option(parser, "--rounds", 3, "rounds, each with a new worker")
    parser.add_argument(
        "--cache-mb",
        type=float,
        metavar="MB",
        help="the worker's SALESGRAPH_CACHE_MB: 4 orgs in 102 MB approximate 10 in the default",
    )
    parser.add_argument(
        "--no-response-cache",
        action="store_true",
        help="execute the second pass even if the first pass's responses are still cached",
    )


def run_scenario(options: Namespace) -> None:
    if min(options.orgs, options.rounds) < 1:
        sys.exit("--orgs and --rounds must be at least 1.")
    settings: dict[str, object] = {}
    if options.cache_mb is not None:
        settings["CACHE_MB"] = options.cache_mb
    if options.no_response_cache:
        settings["CACHE_ANSWERS"] = "false"
    orgs = [f"org-{number}" for number in range(1, options.orgs + 1)]
    databases = [DEFAULT_DATABASE, *orgs[1:]]
    with open_deployment(options.initiatives) as deployment:
        initial_bytes = get_used_bytes(deployment)
        postgres = PostgresServer(deployment.environment)
        import_orgs(deployment, postgres, orgs)
        headers = [deployment.create_auth_headers(MANAGER_ID, org) for org in orgs]
        deployment.enable_slowlog()
        worker_rounds, postgres_rounds = [], []
        for _ in range(options.rounds):
            worker_rounds.append(measure_worker(deployment, headers, settings))
            postgres_rounds.append(measure_postgres(postgres, databases))
            for worker_pass, postgres_pass in zip(worker_rounds[-1], postgres_rounds[-1]):
                require_equal_rows(worker_pass, postgres_pass)
        print(
            f"{len(orgs)} × {deployment.environment.record_count:,} records, "
            f"settings: {settings or 'default'}. Times are ms per org, "
            f"the median of {options.rounds} rounds. A ratio over 1 means salesgraph is faster."
        )
        for index, pass_name in enumerate(PASS_NAMES):
            print_pass(
                pass_name,
                [passes[index] for passes in worker_rounds],
                [passes[index] for passes in postgres_rounds],
            )
        print("\nThe results are equal. Not compared: Report's sum of resources.")
        print_snapshot_memory(deployment, get_used_bytes(deployment) - initial_bytes, len(orgs))


def import_orgs(deployment: Deployment, postgres: PostgresServer, orgs: list[str]) -> None:
    """Import the first org and copy it, without AOF rewrites, because none of this is measured."""

    def import_databases() -> None:
        postgres.import_dataset()
        for org in orgs[1:]:
            postgres.copy_database(org)

    disable_aof_rewrites(deployment.redis_port)
    with ThreadPoolExecutor(1) as executor:
        postgres_import = executor.submit(import_databases)
        deployment.import_org(orgs[0])
        deployment.copy_org(orgs[0], orgs[1:])
    postgres_import.result()
    deployment.environment.wait_until_idle()


def measure_worker(
    deployment: Deployment, headers_by_org: list[dict[str, str]], settings: dict[str, object]
) -> list[PassResult]:
    port = deployment.start_server(**settings)
    clients = [Client(port, headers=headers) for headers in headers_by_org]
    clients[0].wait_until_ready()
    results = [PassResult() for _ in PASS_NAMES]
    for result in results:
        for client in clients:
            for name, report in REPORTS.items():
                deployment.redis.slowlog_reset()
                start_time = time.perf_counter()
                response_body = client.send_request(json.dumps({"query": report.graphql}))
                result.latencies_ms[name].append((time.perf_counter() - start_time) * 1000)
                data = client.extract_data(response_body)
                result.rows[name].append(normalize_graphql_result(name, data))
                result.slowest_command_ms[name] = max(
                    result.slowest_command_ms[name], deployment.get_slowest_command_ms()
                )
    deployment.stop_server(port)
    return results


def measure_postgres(postgres: PostgresServer, databases: list[str]) -> list[PassResult]:
    postgres.restart_process()
    results = [PassResult() for _ in PASS_NAMES]
    with ExitStack() as exit_stack:
        connections = [
            exit_stack.enter_context(psycopg.connect(postgres.get_url(name), autocommit=True))
            for name in databases
        ]
        for result in results:
            for connection in connections:
                for name, report in REPORTS.items():
                    start_time = time.perf_counter()
                    rows = [connection.execute(sql.encode()).fetchall() for sql in report.sql]
                    result.latencies_ms[name].append((time.perf_counter() - start_time) * 1000)
                    result.rows[name].append(normalize_sql_result(name, rows))
    return results


def require_equal_rows(worker_pass: PassResult, postgres_pass: PassResult) -> None:
    for name in REPORTS:
        for actual, expected in zip(worker_pass.rows[name], postgres_pass.rows[name], strict=True):
            if actual != expected:
                sys.exit(
                    f"The results of {name} differ.\n"
                    f"salesgraph: {actual!s:.1000}\nPostgreSQL: {expected!s:.1000}"
                )


def print_pass(
    pass_name: str, worker_results: list[PassResult], postgres_results: list[PassResult]
) -> None:
    print(f"\n| {pass_name} | salesgraph | PostgreSQL | Ratio | Slowest Redis command |")
    print("|---|---|---|---|---|")
    for label, names in ({name: [name] for name in REPORTS} | {"Total": list(REPORTS)}).items():
        worker_ms = statistics.median(result.get_ms_per_org(names) for result in worker_results)
        postgres_ms = statistics.median(result.get_ms_per_org(names) for result in postgres_results)
        command_ms = max(
            result.slowest_command_ms[name] for result in worker_results for name in names
        )
        print(
            f"| {label} | {worker_ms:,.1f} | {postgres_ms:,.1f} | {postgres_ms / worker_ms:.2f}× "
            f"| {f'{command_ms:.1f}' if command_ms else '< 1'} |"
        )
    # A worker can store snapshots, so later rounds may be faster than the first.
    totals = (f"{result.get_ms_per_org(list(REPORTS)):,.1f}" for result in worker_results)
    print("\nsalesgraph's total in each round:", "; ".join(totals))


def get_used_bytes(deployment: Deployment) -> int:
    memory = deployment.redis.info("memory")
    return int(memory["used_memory"] - memory["mem_aof_buffer"] - memory["mem_clients_normal"])


def print_snapshot_memory(deployment: Deployment, total_bytes: int, org_count: int) -> None:
    redis = deployment.redis
    keys = set(redis.scan_iter("{*}:columns:*", count=50_000))
    snapshot_bytes = sum(redis.memory_usage(key, samples=0) or 0 for key in keys)
    other_bytes = total_bytes - snapshot_bytes
    print(
        f"Column snapshots per org: {len(keys) / org_count:,.0f} keys and "
        f"{snapshot_bytes / org_count / 2**20:,.1f} MB, {snapshot_bytes / other_bytes:.1%} "
        f"of the org's other {other_bytes / org_count / 2**20:,.1f} MB in Redis"
    )
