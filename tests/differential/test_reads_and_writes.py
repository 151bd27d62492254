"""Random writes and reads match the reference model in `support/model`. TEST_SEEDS=100-200 runs other seeds."""

import os
from contextlib import ExitStack

import pytest

from tests.conftest import CACHE_SIZES_MB
from tests.support.harness import Org, Server
from tests.support.model.race_runner import RaceRunner
from tests.support.model.runner import DifferentialRunner
from tests.support.model.sharing_runner import CASES, SharingRunner

FIRST_SEED, LAST_SEED = map(int, os.environ.get("TEST_SEEDS", "1-1").split("-"))
SEEDS = range(FIRST_SEED, LAST_SEED + 1)

# These thresholds make lists of dozens of records use the code paths of lists of many thousands.
SMALL_BATCHES = {
    "cache.readers.MAX_MEMBERS_PER_READ": 4,
    "query.columnar.hash_scans.MEMBERS_PER_READ": 20,
    "query.columnar.hash_scans.VALUES_PER_READ": 20,
    "query.columnar.table_reader.MAX_CHANGES_PER_READ": 6,
    "query.columnar.tables.BACKLOG_VALUES_PER_READ": 40,
    "query.columnar.tables.MAX_BACKLOG_CHANGES": 20,
    "query.columnar.columns.STRINGS_PER_YIELD": 5,
    "query.filters.evaluation.MAX_LOADED_CHILDREN": 4,
}
PREFERS_INDEXES = SMALL_BATCHES | {"query.indexes.planner.MAX_INDEX_CANDIDATES": 12}
PREFERS_COLUMNS = SMALL_BATCHES | {
    "query.indexes.planner.MAX_INDEX_CANDIDATES": 0,
    "query.indexes.planner.MAX_INDEX_RANGES": 0,
    "query.result_sets.MAX_MERGED_ENTRIES": 0,
    "query.columnar.columns.THREAD_COST_THRESHOLD": 200,
    "query.columnar.columns.MIN_BULK_STRINGS": 2,
}
REQUIRED_OUTCOMES = [
    *CASES,
    "manager change affected sharing",
    "shared initiative reassigned",
    "inactive rep rejected",
    "restored contact relinked",
    "step set",
    "id withheld from device",
    "list with shared records",
    "search with shared records",
]
SET_THRESHOLDS_CODE = """
from importlib import import_module
for path, value in {thresholds}.items():
    module, _, name = path.rpartition(".")
    module = import_module("salesgraph.storage." + module)
    assert hasattr(module, name), path
    setattr(module, name, value)
"""


@pytest.fixture(scope="module")
def servers(serve, redis_url, tmp_path_factory):
    """Servers on one Redis: one that evaluates lists in memory, one that uses indexes, three with tiny thresholds."""
    with ExitStack() as stack:

        def start_tuned_server(thresholds, **settings):
            setup_code = SET_THRESHOLDS_CODE.format(thresholds=thresholds)
            server = Server(tmp_path_factory.mktemp("tuned"), setup_code=setup_code, redis_url=redis_url, **settings)
            return stack.enter_context(server)

        yield [
            serve(cache_mb=256),
            serve(short_list=0),
            start_tuned_server(PREFERS_INDEXES, short_list=2, cache_mb=0.02),
            start_tuned_server(PREFERS_COLUMNS, short_list=0),
            start_tuned_server(PREFERS_COLUMNS, short_list=0, cache_mb=0),
        ]


@pytest.mark.cache_matrix
@pytest.mark.parametrize("seed", SEEDS)
def test_random_writes_by_every_role_match_model(org, seed):
    runner = DifferentialRunner(org, f"{seed} {org.server.settings['cache_mb']}")
    runner.populate(customers=5, initiatives=10)
    for _ in range(3):
        for _ in range(80):
            runner.write_random()
        for rep_id in runner.get_caller_ids():
            runner.compare_all_records(rep_id)
    org.run_check()
    assert runner.outcomes.keys() >= {"update", "delete", "FORBIDDEN", "NOT_FOUND", "BAD_USER_INPUT", "HAS_DEPENDENTS"}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_reads_match_model_with_every_query_plan(servers, seed):
    org = Org(servers[0])
    runner = DifferentialRunner(org, seed, servers[:-1])
    runner.populate(customers=20, initiatives=45)
    for _ in range(60):
        runner.write_random()
    for _ in range(60):
        runner.compare_lists()
    for _ in range(25):
        runner.compare_search()
    org.run_check()
    assert runner.outcomes["selective filter"] > 60


@pytest.mark.parametrize("seed", SEEDS)
def test_reads_during_writes_match_model_at_one_concurrent_commit(servers, seed):
    runner = DifferentialRunner(Org(servers[0]), seed, servers)
    runner.populate(customers=6, initiatives=30)
    assert RaceRunner(runner).run(request_count=100) > 10


@pytest.mark.parametrize("cache", CACHE_SIZES_MB)
@pytest.mark.parametrize(
    ("seed", "rounds"),
    [*((seed, 1) for seed in SEEDS), *(pytest.param(seed, 3, marks=pytest.mark.slow) for seed in (1, 2))],
)
def test_sharing_matches_model_for_every_relationship(serve, servers, cache, seed, rounds):
    server = serve(cache_mb=CACHE_SIZES_MB[cache])
    long_list_servers = {"cached": [servers[1], servers[3]], "tiny-cache": [servers[2]], "uncached": [servers[4]]}
    runner = SharingRunner(Org(server), f"{seed} {rounds} {cache}", [server, *long_list_servers[cache]])
    runner.populate(customers=4, initiatives=8)
    for _ in range(5):
        runner.add_shared_initiative()
    for _ in range(rounds):
        runner.run_round()
        for rep_id in runner.get_caller_ids():
            runner.compare_all_records(rep_id)
            runner.compare_histories(rep_id)
            runner.compare_events(rep_id)
            runner.compare_trash(rep_id)
            runner.compare_pull(rep_id)
        for _ in range(12):
            runner.compare_lists(shared=True)
            runner.compare_search()
            runner.compare_search()
    for as_of in runner.initiatives_by_time:
        runner.compare_pipeline(as_of)
    runner.org.run_check()
    assert [outcome for outcome in REQUIRED_OUTCOMES if not runner.outcomes[outcome]] == []


REPEATED_QUERIES = [
    "{ initiatives(orderBy: [NAME_DESC]) { totalCount nodes { name value { amount } collaborators { totalCount } } } }",
    "{ initiatives { groups(by: [CUSTOMER_INDUSTRY, STEP]) { key count weightedSum { amount } } } }",
    "{ projects(filter: {milestones: {some: {status: {neq: DONE}}}}) { nodes { id teams { totalCount } } } }",
    "{ members(first: 3) { totalCount nodes { id } groups(by: [INITIATIVE_REP, REP]) { key count } } }",
    "{ reps { nodes { sharedInitiatives { totalCount } teamInitiatives { nodes { history { totalCount } } } } } }",
    '{ search(text: "a") { id attributes } pipeline(asOf: "2100-01-01T00:00:00Z", by: [STAGE]) { key count } }',
]


@pytest.mark.parametrize("seed", SEEDS)
def test_cached_responses_are_current_after_writes_on_another_worker(serve, servers, seed):
    uncached_server = serve(cache_mb=0)
    runner = SharingRunner(Org(uncached_server), seed, [uncached_server])
    runner.populate(customers=4, initiatives=8)
    for _ in range(5):
        runner.add_shared_initiative()
    clients = [runner.get_client(rep_id) for rep_id in runner.get_caller_ids()[:3]]
    responses = set()
    for _ in range(20):
        for _ in range(3):
            runner.write_random()
        for client, caching_server in zip(clients, (servers[3], servers[1], servers[0])):
            for query in REPEATED_QUERIES:
                expected = client.post(query).text
                assert client.with_server(caching_server).post(query).text == expected, query
                responses.add(expected)
    assert sum('"errors"' not in text for text in responses) > 1.5 * len(clients) * len(REPEATED_QUERIES)
