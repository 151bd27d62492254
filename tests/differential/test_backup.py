"""A backup of an org under random writes restores to the reference model's state at the backup's commit."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy, deepcopy

import pytest

from tests.support.backups import back_up, read_header, restore_copy, restore_in_place
from tests.support.harness import Org
from tests.support.history import get_events
from tests.support.model.history_runner import HistoryRunner

SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))]


@pytest.mark.parametrize("seed", SEEDS)
def test_restored_org_matches_model_at_backup_commit(server, shared_redis, tmp_path, seed):
    org = Org(server)
    runner = HistoryRunner(org, seed)
    runner.populate(customers=4, initiatives=10)
    for _ in range(70):
        runner.run_step()

    # The last commit timestamp, the model and the past pipelines after each step.
    states = []

    def record_state():
        timestamp = int(shared_redis.get(org.build_key("head")).split()[2])
        states.append((timestamp, deepcopy(runner.model), dict(runner.initiatives_by_time)))

    record_state()
    path = tmp_path / "org.backup"
    with ThreadPoolExecutor(1) as pool:
        backup = pool.submit(org.run_cli, "backup", "--output", path)
        while not backup.done():
            runner.run_step()
            record_state()
        backup.result()
    commit_timestamp = read_header(path).commit_timestamp

    restored = copy(runner)
    restored.org = restore_copy(org, path)
    restored.clients, restored.devices = {"rep:admin": restored.org.admin}, {}
    _, restored.model, restored.initiatives_by_time = [state for state in states if state[0] <= commit_timestamp][-1]
    restored.compare_histories()
    for rep_id in restored.get_caller_ids():
        restored.compare_all_records(rep_id)
        restored.compare_events(rep_id)
        restored.compare_trash(rep_id)
        restored.compare_device(rep_id)
    for as_of in list(restored.initiatives_by_time)[::3]:
        restored.compare_pipeline(as_of)
    restored.org.run_check()

    # Later writes depend on the restored trash, pending links and shares.
    for _ in range(30):
        restored.run_step()
    restored.compare_all_records("rep:admin")
    restored.compare_events("rep:admin")
    restored.org.run_check()


@pytest.mark.parametrize("seed", SEEDS)
def test_replace_omits_exactly_the_erased_records(server, tmp_path, seed):
    org = Org(server)
    runner = HistoryRunner(org, seed)
    runner.populate(customers=4, initiatives=10)
    for _ in range(30):
        runner.run_step()
    path = back_up(org, tmp_path)
    backed_up = dict(runner.model.records)
    erasure_count = len(runner.model.erasures)
    for _ in range(25):
        runner.rng.choice([runner.move_project, runner.change_deal, runner.erase_random, runner.erase_random])()

    def get_erased_ids():
        return {id for ids in runner.model.erasures[erasure_count:] for id in ids}

    while not get_erased_ids() & backed_up.keys():
        runner.erase_random()
    erased_ids = get_erased_ids()

    report = restore_in_place(org, path)

    ids = [id for id in backed_up if id != "org:1"]
    nodes = org.admin("query($ids: [ID!]!) { nodes(ids: $ids) { name } }", ids=ids)["nodes"]
    for id, node in zip(ids, nodes, strict=True):
        if id not in erased_ids:
            assert node == {"name": backed_up[id]["name"]}, id
        elif node:
            assert node == {"name": id} and id in report
    assert not [event for event in get_events(org.admin) if event["recordId"] in erased_ids and event["changes"]]
