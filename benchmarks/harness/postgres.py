"""One PostgreSQL server, with the tables of peers/postgres.sql."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any

import psycopg

from benchmarks.harness import tools
from benchmarks.harness.environment import BenchmarkEnvironment, run_command

DEFAULT_DATABASE = "postgres"


class PostgresServer:
    def __init__(self, environment: BenchmarkEnvironment) -> None:
        self.environment = environment
        self._bin_directory = tools.ensure_postgres()
        self._data_directory = tempfile.mkdtemp(dir=environment.directory)
        self._popen_options: dict[str, Any] = {"cwd": self._data_directory}
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            shutil.chown(self._data_directory, "nobody")
            self._popen_options["user"] = "nobody"
        run_command(
            self._bin_directory / "initdb", "-D", self._data_directory, "-U", "postgres",
            "-A", "trust", "-E", "UTF8", "--locale=C", **self._popen_options,
        )  # fmt: skip
        self._start_process()
        environment.idle_waiters.append(self.wait_for_autovacuum)

    def _start_process(self) -> None:
        self._port = self.environment.start_server(
            self._bin_directory / "postgres", "-D", self._data_directory, "-p", "PORT",
            "-h", "127.0.0.1", "-k", self._data_directory, "--shared_buffers=2GB",
            "--work_mem=32MB", "--random_page_cost=1.1", "--log_min_messages=fatal",
            **self._popen_options,
        )  # fmt: skip
        while subprocess.call([self._bin_directory / "pg_isready", "-q", "-d", self.get_url()]):
            time.sleep(0.1)

    def restart_process(self) -> None:
        """Restart on a new port. This empties the shared buffers, but not the OS page cache."""
        process = self.environment.processes_by_port[self._port]
        process.send_signal(signal.SIGINT)  # PostgreSQL's fast shutdown.
        process.wait()
        self._start_process()

    def get_url(self, database: str = DEFAULT_DATABASE) -> str:
        return f"postgres://postgres@127.0.0.1:{self._port}/{database}"

    def execute_sql(self, sql: str, database: str = DEFAULT_DATABASE) -> None:
        with psycopg.connect(self.get_url(database), autocommit=True) as connection:
            connection.execute(sql.encode())

    def wait_for_autovacuum(self) -> None:
        sql = "SELECT 1 FROM pg_stat_activity WHERE backend_type = 'autovacuum worker'"
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            while connection.execute(sql).fetchone():
                time.sleep(0.1)

    def import_dataset(self) -> None:
        """Load the default database, then checkpoint so that no writes are left pending."""
        self.environment.run_timed_import(
            "PostgreSQL", sys.executable, tools.PEERS_DIRECTORY / "load_postgres.py",
            self.get_url(), self.environment.dataset_path,
        )  # fmt: skip
        self.execute_sql("CHECKPOINT")

    def copy_database(self, name: str) -> None:
        """Create the database `name` as a copy of the default database."""
        sql = f'CREATE DATABASE "{name}" TEMPLATE {DEFAULT_DATABASE} STRATEGY FILE_COPY'
        self.execute_sql(sql, "template1")
