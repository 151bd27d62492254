"""HTTP client for one server: single requests through urllib, and load through wrk."""

import json
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from graphql import parse, print_ast, separate_operations

from benchmarks.harness import tools

OPERATIONS_PATH = Path(__file__).with_name("operations.graphql")
REPLAY_SCRIPT_PATH = Path(__file__).with_name("replay.lua")
POLL_INTERVAL_SECONDS = 0.01
TIMEOUT_SECONDS = 120

# The name of an operation in operations.graphql, and its variables.
type OperationCall = tuple[str, dict[str, str]]
# The number of writes sent to one database, keyed by `RequestMix.write_operations`.
type WriteCounts = Counter[tuple[str, ...]]
# The JSON object that replay.lua prints.
type LoadResult = dict[str, float]


class RequestMix(NamedTuple):
    reads: list[OperationCall]
    # The operation names that occur in `writes`.
    write_operations: tuple[str, ...]
    # Sent in order. Each run resumes after the last write of the previous run.
    writes: list[OperationCall]
    requests_per_write: int


@dataclass
class Client:
    port: int
    operations_path: Path = OPERATIONS_PATH
    headers: dict[str, str] = field(default_factory=dict)
    # Shared by the clients of all servers on one database.
    write_counts: WriteCounts = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.url = f"http://127.0.0.1:{self.port}/graphql"
        self.headers["Content-Type"] = "application/json"
        documents = separate_operations(parse(self.operations_path.read_text()))
        self.query_sources = {name: print_ast(document) for name, document in documents.items()}

    def wait_until_ready(self) -> None:
        """Poll salesgraph's /readyz, which reads no org's data."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        url = f"http://127.0.0.1:{self.port}/readyz"
        while time.monotonic() < deadline:
            with suppress(OSError), urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS):
                return
            time.sleep(POLL_INTERVAL_SECONDS)
        sys.exit(f"{url} did not succeed within {TIMEOUT_SECONDS} s.")

    def encode_call(self, call: OperationCall) -> str:
        name, variables = call
        return json.dumps(
            {"query": self.query_sources[name], "operationName": name, "variables": variables}
        )

    def execute_call(self, call: OperationCall) -> Any:
        return self.extract_data(self.send_request(self.encode_call(call)))

    def execute_query(self, query: str, **variables: Any) -> Any:
        body = json.dumps({"query": query, "variables": variables})
        return self.extract_data(self.send_request(body))

    def send_request(self, body: str) -> bytes:
        request = urllib.request.Request(self.url, body.encode(), self.headers)
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            response_body: bytes = response.read()
        return response_body

    def extract_data(self, response_body: bytes) -> Any:
        """Return the response's `data`. Exit if the response contains `errors`."""
        response = json.loads(response_body)
        if "errors" in response:
            sys.exit(f"{self.url} returned an error: {response['errors'][0]}")
        return response["data"]

    def measure_latency_ms(self, query: str, **variables: Any) -> float:
        """Time one request, including connection setup and excluding JSON decoding."""
        body = json.dumps({"query": query, "variables": variables})
        start_time = time.perf_counter()
        response_body = self.send_request(body)
        elapsed_seconds = time.perf_counter() - start_time
        self.extract_data(response_body)
        return elapsed_seconds * 1000

    @contextmanager
    def poll_in_background(
        self, query: str, create_variables: Callable[[], dict[str, Any]] = dict
    ) -> Iterator[list[float]]:
        """Repeat `query` in a thread, at least once. Yield the growing list of latencies in ms."""
        latencies_ms: list[float] = []
        stop_event = Event()

        def poll_until_stopped() -> None:
            while not (latencies_ms and stop_event.is_set()):
                latencies_ms.append(self.measure_latency_ms(query, **create_variables()))
                stop_event.wait(POLL_INTERVAL_SECONDS)

        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(poll_until_stopped)
            try:
                yield latencies_ms
            finally:
                stop_event.set()
            future.result()

    def replay_mix(
        self, mix: RequestMix, seconds: int, directory: Path, connection_count: int = 8
    ) -> LoadResult:
        """Replay the reads and writes of `mix` with wrk, whose input files go in `directory`."""
        writes_path = directory / "writes"
        writes_path.write_text("\n".join(self.encode_call(call) for call in mix.writes))
        write_count = self.write_counts[mix.write_operations]
        write_arguments = [str(writes_path), str(mix.requests_per_write), str(write_count)]
        bodies = [self.encode_call(call) for call in mix.reads]
        result = self.replay_requests(bodies, seconds, directory, connection_count, write_arguments)
        self.write_counts[mix.write_operations] = int(result["write_count"])
        return result

    def replay_requests(
        self,
        bodies: list[str],
        seconds: int,
        directory: Path,
        connection_count: int = 8,
        write_arguments: Sequence[str] = (),
    ) -> LoadResult:
        """POST `bodies` in a loop with wrk. replay.lua documents `write_arguments`."""
        bodies_path = directory / "bodies"
        bodies_path.write_text("\n".join(bodies))
        command = [
            str(tools.ensure_wrk()),
            "-t1",
            f"-c{connection_count}",
            f"-d{seconds}",
            f"--timeout={TIMEOUT_SECONDS}",
            *(f"-H{name}: {value}" for name, value in self.headers.items()),
            "-s",
            str(REPLAY_SCRIPT_PATH),
            self.url,
            "--",
            str(bodies_path),
            *write_arguments,
        ]
        output = subprocess.check_output(command, text=True)
        result: LoadResult = json.loads(output.splitlines()[-1])
        if result["failure_count"]:
            sys.exit(f"{result['failure_count']} requests to {self.url} failed.")
        # Drain the requests that wrk left in flight, before the next server is measured.
        self.send_request(bodies[0] if bodies else json.dumps({"query": "{ __typename }"}))
        return result
