"""Measure ten orgs in one Redis: memory, one org's throughput, 1,000 connections and a restart."""

import statistics
import subprocess
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from random import Random

from redis import RedisError

from benchmarks.harness.client import Client
from benchmarks.harness.dataset import MANAGER_ID
from benchmarks.harness.deployment import HEAD_KEY, Deployment, open_deployment
from benchmarks.harness.environment import wait_for_aof_rewrite
from benchmarks.harness.options import add_count_option, add_initiatives_option, add_seconds_option
from benchmarks.harness.workloads import generate_mix

CONNECTION_COUNT = 1000


def add_options(parser: ArgumentParser) -> None:
    add_initiatives_option(parser)
    add_count_option(parser, "--orgs", 10, "orgs in the Redis server")
    add_seconds_option(parser, default=3)
    add_count_option(parser, "--rounds", 3, "measured rounds, after one warm-up round")
    add_count_option(parser, "--connection-seconds", 10, "duration of the 1,000-connection run")


def run_scenario(options: Namespace) -> None:
    with open_deployment(options.initiatives) as deployment:
        deployment.import_org()
        ports = {
            "cache on": deployment.start_server(),
            "cache off": deployment.start_server(CACHE_MB=0),
        }
        clients = {name: deployment.create_client(port, MANAGER_ID) for name, port in ports.items()}
        directory = deployment.environment.directory
        wait_for_aof_rewrite(deployment.redis_port)
        single_org_rates = measure_rates(clients, options, directory)
        for number in range(1, options.orgs):
            deployment.import_org(f"other-{number}")
        wait_for_aof_rewrite(deployment.redis_port)
        memory = deployment.redis.info("memory")
        aof_bytes = deployment.redis.info("persistence")["aof_current_size"]
        print(
            f"{options.orgs * deployment.environment.record_count:,} records: "
            f"{memory['used_memory'] / 2**30:.2f} GiB used, "
            f"{memory['used_memory_rss'] / 2**30:.2f} GiB RSS, {aof_bytes / 2**30:.2f} GiB on disk"
        )
        for name, rate in measure_rates(clients, options, directory).items():
            print(
                f"{name}: {single_org_rates[name]:,.0f} requests/s with 1 org, "
                f"{rate:,.0f} with {options.orgs} ({rate / single_org_rates[name]:.0%})"
            )
        for name, client in clients.items():
            mix = generate_mix("Point", Random(2), options.initiatives)
            result = client.replay_mix(mix, options.connection_seconds, directory, CONNECTION_COUNT)
            print(
                f"{CONNECTION_COUNT:,} connections, {name}: "
                f"{result['failure_count']} errors, {result['rate']:,.0f} requests/s, "
                f"median {result['median_ms']:,.0f} ms, maximum {result['max_ms']:,.0f} ms"
            )
        print(f"Restart after kill -9: {measure_redis_restart(deployment):.0f} s")
        clients["cache on"].execute_call(("Tree", {"id": "initiative:1"}))


def measure_rates(
    clients: dict[str, Client], options: Namespace, directory: Path
) -> dict[str, float]:
    rng = Random(1)
    median_rates = {}
    for workload in "Tree", "List":
        for name, client in clients.items():
            mixes = [
                generate_mix(workload, rng, options.initiatives) for _ in range(options.rounds + 1)
            ]
            rates = [client.replay_mix(mix, options.seconds, directory)["rate"] for mix in mixes]
            median_rates[f"{workload}, {name}"] = statistics.median(rates[1:])
    return median_rates


def measure_redis_restart(deployment: Deployment) -> float:
    """Return the seconds from kill -9 until Redis serves a read again."""
    environment = deployment.environment
    old_process = environment.processes_by_port[deployment.redis_port]
    data_directory = Path(deployment.redis.config_get("dir")["dir"])
    old_process.kill()
    old_process.wait()
    start_time = time.perf_counter()
    new_process = subprocess.Popen(old_process.args, cwd=data_directory, stdout=subprocess.DEVNULL)
    environment.exit_stack.callback(new_process.wait)
    environment.exit_stack.callback(new_process.kill)
    while new_process.poll() is None:
        with suppress(RedisError):
            deployment.redis.get(HEAD_KEY)
            return time.perf_counter() - start_time
        time.sleep(0.1)
    raise SystemExit(f"Redis exited with status {new_process.returncode} during the restart.")
