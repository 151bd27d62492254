"""Scans match the reference model while column snapshots are absent, old, damaged or being replaced."""

import pytest

from tests.differential.test_reads_and_writes import PREFERS_COLUMNS, SEEDS
from tests.support.column_snapshots import count_snapshot_loads, disturb_snapshots, refresh_snapshots
from tests.support.harness import Org
from tests.support.in_process_server import InProcessServer
from tests.support.model.race_runner import RaceRunner
from tests.support.model.runner import DifferentialRunner
from tests.support.model.sharing_runner import SharingRunner

USES_SNAPSHOTS = PREFERS_COLUMNS | {
    "query.columnar.snapshot_store.MIN_SNAPSHOT_ROWS": 1,
    "query.columnar.snapshot_store.BYTES_PER_CHUNK": 200,
    # The fixed size of a segment dominates in a small table. This ratio omits only some columns.
    "query.columnar.snapshot_encoding.MAX_MEMORY_RATIO": 0.3,
}


@pytest.fixture
def servers(redis_url, tmp_path, monkeypatch):
    """One worker that adds columns to its cached tables, and one that loads them for each request."""
    for path, value in USES_SNAPSHOTS.items():
        monkeypatch.setattr(f"salesgraph.storage.{path}", value)
    with (
        InProcessServer(tmp_path, redis_url=redis_url, short_list=0) as cached_server,
        InProcessServer(tmp_path, redis_url=redis_url, short_list=0, cache_mb=0) as uncached_server,
    ):
        yield [cached_server, uncached_server]


@pytest.mark.parametrize("seed", SEEDS)
def test_lists_of_every_relationship_match_model(servers, seed, monkeypatch):
    outcomes = count_snapshot_loads(monkeypatch)
    runner = SharingRunner(Org(servers[0]), seed, servers)
    runner.populate(customers=6, initiatives=15)
    refresh_snapshots(runner.org)
    with disturb_snapshots(runner.org, seed):
        for _ in range(5):
            runner.add_shared_initiative()
        for _ in range(15):
            for _ in range(3):
                runner.write_random()
            runner.compare_lists(shared=True)
            runner.compare_lists()
    runner.org.run_check()
    assert outcomes["loaded"] > 30


@pytest.mark.parametrize("seed", SEEDS)
def test_reads_during_writes_match_model_at_one_concurrent_commit(servers, seed, monkeypatch):
    outcomes = count_snapshot_loads(monkeypatch)
    runner = DifferentialRunner(Org(servers[0]), seed, servers)
    runner.populate(customers=6, initiatives=20)
    refresh_snapshots(runner.org)
    with disturb_snapshots(runner.org, seed):
        assert RaceRunner(runner).run(request_count=40) > 3
    assert outcomes["loaded"] > 20
