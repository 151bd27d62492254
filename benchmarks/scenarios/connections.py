"""Measure how long a burst of new connections waits while one worker is saturated.

wrk keeps the busy connections sending the Point workload. After a ramp-up, all the new connections
are opened at once, and each sends one small request. Its latency runs from the start of the burst
to the end of its response.
"""

import asyncio
import json
import statistics
import sys
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from random import Random

import aiohttp

from benchmarks.harness import tools
from benchmarks.harness.client import TIMEOUT_SECONDS, Client
from benchmarks.harness.dataset import MANAGER_ID
from benchmarks.harness.deployment import open_deployment
from benchmarks.harness.options import add_count_option, add_initiatives_option, add_seconds_option
from benchmarks.harness.workloads import VIEWER_QUERY, generate_mix


def add_options(parser: ArgumentParser) -> None:
    add_initiatives_option(parser, default=100)
    add_count_option(parser, "--busy-connections", 500, "connections that wrk keeps busy")
    add_count_option(parser, "--new-connections", 400, "connections in the burst")
    add_count_option(parser, "--ramp-up-seconds", 6, "time for the worker to accept wrk's")
    add_seconds_option(parser, default=8, description="duration of the load after the ramp-up")


def run_scenario(options: Namespace) -> None:
    tools.ensure_wrk()
    with open_deployment(options.initiatives) as deployment, ThreadPoolExecutor(1) as executor:
        deployment.import_org()
        client = deployment.create_client(deployment.start_server(), MANAGER_ID)
        client.execute_query(VIEWER_QUERY)
        load_future = executor.submit(
            client.replay_mix,
            generate_mix("Point", Random(1), options.initiatives),
            options.ramp_up_seconds + options.seconds,
            deployment.environment.directory,
            options.busy_connections,
        )
        time.sleep(options.ramp_up_seconds)
        latencies_ms = asyncio.run(measure_burst(client, options.new_connections))
        load = load_future.result()
    print(
        f"{options.busy_connections} busy connections: {load['rate']:,.0f} requests/s, "
        f"median {load['median_ms']:,.0f} ms, maximum {load['max_ms']:,.0f} ms"
    )
    print(
        f"{options.new_connections} new connections, time to the first response: "
        f"median {statistics.median(latencies_ms):,.0f} ms, maximum {max(latencies_ms):,.0f} ms"
    )
    if max(latencies_ms) > options.seconds * 1000:
        sys.exit("The burst outlasted the load, so the maximum is a lower bound. Raise --seconds.")


async def measure_burst(client: Client, connection_count: int) -> list[float]:
    body = json.dumps({"query": VIEWER_QUERY})
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers=client.headers,
        timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS),
        raise_for_status=True,
    ) as session:
        start_time = time.perf_counter()

        async def measure_request_ms() -> float:
            async with session.post(client.url, data=body) as response:
                client.extract_data(await response.read())
            return (time.perf_counter() - start_time) * 1000

        return await asyncio.gather(*(measure_request_ms() for _ in range(connection_count)))
