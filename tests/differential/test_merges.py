"""After random merges and undos, records, totals, history, devices and past pipelines match the reference model."""

import pytest

from salesgraph.storage.trash import link_jobs
from tests.support.harness import Org
from tests.support.model.merge_runner import MergeRunner


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))])
def test_merges_and_undos_match_model(serve, monkeypatch, seed):
    monkeypatch.setattr(link_jobs, "LINKS_PER_COMMIT", [500, 3][seed % 2])
    runner = MergeRunner(Org(serve(cache_mb=[0.02, 256][seed % 2])), seed)
    runner.populate(customers=6, initiatives=8)
    runner.add_referrers(8)
    for _ in range(2):
        for _ in range(40):
            runner.run_step()
        runner.compare_histories()
        runner.compare_all_records("rep:admin")
        for rep_id in runner.get_caller_ids():
            runner.compare_events(rep_id)
            runner.compare_trash(rep_id)
            runner.compare_device(rep_id)
            runner.compare_customer_totals(rep_id)
        runner.org.run_check()
    for as_of in list(runner.initiatives_by_time)[::2]:
        runner.compare_pipeline(as_of)
        runner.compare_past_customers(as_of)
    for outcome in ("merge", "moved reference", "undo", "restore rejected", "past groups"):
        assert runner.outcomes[outcome] >= 3, runner.outcomes
