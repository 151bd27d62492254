"""The temporary directory, data set and child processes of one benchmark run."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from redis import BusyLoadingError, Redis

from benchmarks.harness.tools import REPOSITORY_ROOT, TOOLS_DIRECTORY
from salesgraph.embedded import find_server_binary
from salesgraph.embedded.server import STORAGE_OPTIONS

DATASET_SOURCE_PATHS = ("benchmarks/harness/dataset.py", "benchmarks/scenarios/dataset.py")


class BenchmarkEnvironment:
    """Closing `exit_stack` stops the processes and deletes the directory."""

    def __init__(self, exit_stack: ExitStack, initiative_count: int) -> None:
        self.exit_stack = exit_stack
        self.initiative_count = initiative_count
        self.directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        self.directory.chmod(0o755)
        self.dataset_path = ensure_dataset(initiative_count)
        with self.dataset_path.open("rb") as lines:
            self.record_count = sum(1 for _ in lines)
        # Each blocks while one database has background work in progress.
        self.idle_waiters: list[Callable[[], None]] = []
        self.processes_by_port: dict[int, subprocess.Popen[bytes]] = {}
        # Import measurements, keyed by database label.
        self.import_seconds: dict[str, float] = {}
        self.bytes_per_record: dict[str, float] = {}

    def start_server(self, *command: object, **popen_options: Any) -> int:
        """Run `command` with "PORT" replaced by a free port. Return the port once it listens."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        arguments = [str(port if argument == "PORT" else argument) for argument in command]
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, **popen_options)
        self.processes_by_port[port] = process
        self.exit_stack.callback(process.wait)
        self.exit_stack.callback(process.terminate)
        while process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return port
            time.sleep(0.1)
        sys.exit(f"{arguments[0]} exited with status {process.returncode} during startup.")

    def start_redis(self, source_port: int | None = None) -> int:
        """Start a Redis server: empty, or with a copy of the idle server at `source_port`."""
        data_directory = tempfile.mkdtemp(dir=self.directory)
        if source_port:
            with Redis("127.0.0.1", source_port) as source:
                shutil.copytree(source.config_get("dir")["dir"], data_directory, dirs_exist_ok=True)
        port = self.start_server(
            find_server_binary(), "--port", "PORT", "--bind", "127.0.0.1", *STORAGE_OPTIONS,
            cwd=data_directory, env=os.environ | {"LC_ALL": "C"},
        )  # fmt: skip
        with Redis("127.0.0.1", port) as redis:
            while True:
                with suppress(BusyLoadingError):
                    redis.dbsize()
                    break
                time.sleep(0.1)
        if source_port:
            disable_aof_rewrites(port)
        return port

    def wait_until_idle(self) -> None:
        """Wait for the databases' background work, and for the OS to write its dirty pages."""
        for wait in self.idle_waiters:
            wait()
        os.sync()

    def run_timed_import(self, label: str, *command: object, **popen_options: Any) -> None:
        start_time = time.perf_counter()
        run_command(*command, **popen_options)
        self.import_seconds[label] = time.perf_counter() - start_time

    @contextmanager
    def measure_redis_memory(self, label: str, redis_port: int) -> Iterator[None]:
        """Record the growth of Redis's memory during the block, excluding the AOF buffer."""
        with Redis("127.0.0.1", redis_port) as redis:
            before = redis.info("memory")
            yield
            after = redis.info("memory")
        added_bytes = after["used_memory"] - after["mem_aof_buffer"] - before["used_memory"]
        self.bytes_per_record[label] = added_bytes / self.record_count


def run_command(*command: object, **popen_options: Any) -> bytes:
    """Run `command` to completion and return its standard output."""
    output: bytes = subprocess.check_output([str(part) for part in command], **popen_options)
    return output


def wait_for_aof_rewrite(redis_port: int) -> None:
    with Redis("127.0.0.1", redis_port) as redis:
        while True:
            persistence = redis.info("persistence")
            if not (persistence["aof_rewrite_in_progress"] or persistence["aof_rewrite_scheduled"]):
                return
            time.sleep(0.1)


def disable_aof_rewrites(redis_port: int) -> None:
    """Wait for a rewrite in progress and prevent later ones, which would slow an arbitrary run."""
    with Redis("127.0.0.1", redis_port) as redis:
        redis.config_set("auto-aof-rewrite-percentage", 0)
    wait_for_aof_rewrite(redis_port)


def ensure_dataset(initiative_count: int) -> Path:
    """Return the path of the data set, which is cached in .tools/ until its generator changes.

    The data is streamed, because a child's peak RSS starts from this process's, and the `transfer`
    scenario reports it.
    """
    source = b"".join((REPOSITORY_ROOT / path).read_bytes() for path in DATASET_SOURCE_PATHS)
    digest = hashlib.sha256(source + sys.version.encode()).hexdigest()[:12]
    path = TOOLS_DIRECTORY / "datasets" / f"{initiative_count}-{digest}.jsonl"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        arguments = ["-m", "benchmarks", "dataset", "--initiatives", str(initiative_count)]
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            partial_path = Path(directory, path.name)
            with partial_path.open("wb") as file:
                subprocess.run(
                    [sys.executable, *arguments], stdout=file, cwd=REPOSITORY_ROOT, check=True
                )
            partial_path.replace(path)
    return path
