"""One Redis server and the salesgraph servers that use it.

salesgraph is controlled only through its CLI and HTTP, so a deployment can run another checkout
with a different module layout.
"""

import os
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from redis import Redis

from benchmarks.harness.client import Client, WriteCounts
from benchmarks.harness.environment import BenchmarkEnvironment, run_command
from benchmarks.harness.tools import SALESGRAPH_EXECUTABLE

DEFAULT_ORG = "bench"
KEY_PREFIX = f"{{{DEFAULT_ORG}}}:"
# Its value changes with every commit.
HEAD_KEY = KEY_PREFIX + "head"
COPY_KEYS_SCRIPT = """
for key in string.gmatch(ARGV[3], '[^\\n]+') do
  redis.call('COPY', ARGV[1] .. key, ARGV[2] .. key)
end
"""
# The unit of `ru_maxrss`.
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class CommandUsage(NamedTuple):
    elapsed_seconds: float
    cpu_seconds: float
    peak_rss_mb: float


class Deployment:
    def __init__(
        self,
        environment: BenchmarkEnvironment,
        checkout: Path | None = None,
        *,
        source: Deployment | None = None,
    ) -> None:
        """Start a Redis server that is empty, or has a copy of the data of `source`."""
        self.environment = environment
        self.redis_port: int = environment.start_redis(source.redis_port if source else None)
        self.redis: Any = environment.exit_stack.enter_context(
            Redis("127.0.0.1", self.redis_port, socket_timeout=None)
        )
        self.select_checkout(checkout)
        self._write_counts_by_org: dict[str, WriteCounts] = defaultdict(Counter)

    def select_checkout(self, checkout: Path | None) -> None:
        """Run later commands and servers from `checkout`, or from this checkout if it is None."""
        url = f"redis://127.0.0.1:{self.redis_port}"
        self.env = os.environ | {"SALESGRAPH_REDIS_URL": url, "SALESGRAPH_RATE_LIMIT": "1000000"}
        # Otherwise each process has its own dict and set collisions, and so its own speed.
        self.env["PYTHONHASHSEED"] = "0"
        if checkout:
            self.env["PYTHONPATH"] = str(checkout)

    def run_cli(self, *arguments: object) -> str:
        """Run a `salesgraph` command and return its stdout. Its stderr is shown only on failure."""
        command = [str(argument) for argument in (SALESGRAPH_EXECUTABLE, *arguments)]
        result = subprocess.run(command, env=self.env, capture_output=True, encoding="utf-8")
        if result.returncode:
            sys.exit(f"`salesgraph {arguments[0]}` failed:\n{result.stdout[-4000:]}{result.stderr}")
        return result.stdout

    def measure_cli(self, *arguments: object) -> CommandUsage:
        """Run a `salesgraph` command, and return the resources that it used."""
        command = [str(argument) for argument in (SALESGRAPH_EXECUTABLE, *arguments)]
        start_time = time.perf_counter()
        process = subprocess.Popen(command, env=self.env, stdout=subprocess.DEVNULL)
        _, wait_status, usage = os.wait4(process.pid, 0)
        elapsed_seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        if process.returncode:
            sys.exit(f"`{' '.join(command)}` exited with status {process.returncode}.")
        peak_rss_mb = usage.ru_maxrss * RSS_UNIT_BYTES / 2**20
        return CommandUsage(elapsed_seconds, usage.ru_utime + usage.ru_stime, peak_rss_mb)

    def import_org(self, org: str = DEFAULT_ORG, path: Path | None = None) -> None:
        """Create `org` from the JSON Lines file at `path`, by default the generated data set."""
        self.run_cli("import", path or self.environment.dataset_path, "--org", org, "--create")

    def copy_org(self, org: str, new_orgs: list[str]) -> None:
        """Copy every key of `org` to each of `new_orgs`, which is much faster than importing."""
        if not new_orgs:
            return
        prefix = f"{{{org}}}:".encode()
        org_keys = [key.removeprefix(prefix) for key in self.redis.scan_iter(prefix + b"*", 10_000)]
        for new_org in new_orgs:
            for batch in batched(org_keys, 5000, strict=False):
                self.redis.eval(COPY_KEYS_SCRIPT, 0, prefix, f"{{{new_org}}}:", b"\n".join(batch))
            self.redis.hset("salesgraph:orgs", new_org, "open")

    def start_server(self, **settings: object) -> int:
        """Start one worker and return its port. `settings` omit the SALESGRAPH_ prefix."""
        env = self.env | {f"SALESGRAPH_{name}": str(value) for name, value in settings.items()}
        return self.environment.start_server(
            SALESGRAPH_EXECUTABLE, "serve", "--port", "PORT", "--workers", 1, env=env
        )

    def stop_server(self, port: int) -> None:
        process = self.environment.processes_by_port[port]
        process.terminate()
        process.wait()

    def enable_slowlog(self) -> None:
        self.redis.config_set("slowlog-log-slower-than", 1000)
        self.redis.config_set("slowlog-max-len", 100_000)

    def get_slowest_command_ms(self) -> float:
        """Return the maximum since the last SLOWLOG RESET, or 0 if all commands took under 1 ms."""
        durations_us: list[int] = [entry["duration"] for entry in self.redis.slowlog_get(-1)]
        return max(durations_us, default=0) / 1000

    def get_redis_call_count(self) -> int:
        """Return Redis's number of socket reads, which approximates its number of round trips."""
        return int(self.redis.info("stats")["total_reads_processed"])

    def get_rss_mb(self, port: int) -> float:
        pid = self.environment.processes_by_port[port].pid
        return int(run_command("ps", "-o", "rss=", "-p", pid)) / 1024

    def create_token(self, rep_id: str, org: str = DEFAULT_ORG) -> str:
        return self.run_cli("token", "create", "--org", org, "--rep", rep_id).strip()

    def create_auth_headers(self, rep_id: str, org: str = DEFAULT_ORG) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.create_token(rep_id, org)}"}

    def create_client(self, port: int, rep_id: str, org: str = DEFAULT_ORG) -> Client:
        headers = self.create_auth_headers(rep_id, org)
        return Client(port, headers=headers, write_counts=self._write_counts_by_org[org])


@contextmanager
def open_deployment(initiative_count: int, checkout: Path | None = None) -> Iterator[Deployment]:
    """Yield a deployment with an empty database, in a new environment."""
    with ExitStack() as exit_stack:
        yield Deployment(BenchmarkEnvironment(exit_stack, initiative_count), checkout)
