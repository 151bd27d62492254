"""Commits that share one call of `commit.lua` have independent outcomes."""

import asyncio

import pytest
from redis.exceptions import ResponseError

from salesgraph.bootstrap import open_database
from salesgraph.errors import UnavailableError
from salesgraph.limits import RequestUsage
from salesgraph.settings import Settings
from salesgraph.storage.records import operations
from salesgraph.storage.transactions import commit_groups
from salesgraph.storage.transactions.lease import hold_lease
from tests.support.harness import Org, RedisServer
from tests.support.in_process_server import InProcessServer
from tests.support.proxy import Proxy

CUSTOMER_IDS = [f"customer:{index}" for index in range(20)]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with (
        RedisServer(tmp_path_factory.mktemp("redis")) as redis,
        Proxy(redis.port) as proxy,
        InProcessServer(redis.directory, redis_url=redis.url) as server,
    ):
        redis.client.execute_command("ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all", "-lset")
        yield server, proxy


@pytest.fixture
def org(servers):
    org = Org(servers[0])
    org.import_records([{"id": customer_id, "name": "Name"} for customer_id in CUSTOMER_IDS])
    yield org
    org.run_check()


@pytest.fixture
def group_sizes(monkeypatch):
    """The number of commits in each script call."""
    sizes = []
    call_script = commit_groups._call_script

    def record_size(org_cache, script, since, *arguments):
        sizes.append(len(arguments) // 4)
        return call_script(org_cache, script, since, *arguments)

    monkeypatch.setattr(commit_groups, "_call_script", record_size)
    return sizes


class Writer:
    """Starts writes that read only cached values, so that they commit in one event loop iteration."""

    def __init__(self, database, slug):
        self.database = database
        self.slug = slug

    def start_append(self, index, suffix, command=None):
        """Append `suffix` to a customer's name, in a commit that also runs `command`."""

        async def plan(transaction):
            customer = await transaction.get(CUSTOMER_IDS[index])
            customer_type = transaction.model.get_type(customer["id"])
            await operations.update_record(
                transaction, customer_type, customer["id"], {"name": customer["name"] + suffix}
            )
            if command:
                transaction.commands.add(*command)

        snapshot = self.database.begin_stale_read(self.slug, RequestUsage(None))
        return asyncio.create_task(self.database.committer.write_as_operator(snapshot, plan))


@pytest.fixture
def run_scenario(servers, org, group_sizes):
    async def run_with_writer(scenario):
        settings = Settings(redis_url=servers[1].url.replace("//", "//app:secret@"), redis_timeout=60)
        async with open_database(settings, cached=True) as database:
            await database.begin_read(org.slug)
            writer = Writer(database, org.slug)
            for index in range(len(CUSTOMER_IDS)):
                await writer.start_append(index, ":")
            group_sizes.clear()
            return await scenario(writer)

    return lambda scenario: asyncio.run(run_with_writer(scenario))


def get_suffixes(org, count):
    nodes = org.admin("query($count: Int) { customers(first: $count) { nodes { name } } }", count=count)
    return [node["name"].removeprefix("Name:") for node in nodes["customers"]["nodes"]]


def test_concurrent_commits_share_calls_up_to_the_group_limit(org, run_scenario, group_sizes):
    run_scenario(lambda writer: asyncio.gather(*[writer.start_append(index, "a") for index in range(20)]))
    assert group_sizes == [1, 16, 3]
    assert get_suffixes(org, 20) == ["a"] * 20


def test_commit_conflicts_with_an_earlier_commit_of_its_group(org, run_scenario, group_sizes):
    appends = [(0, "a"), (1, "b"), (1, "c"), (2, "d")]
    run_scenario(lambda writer: asyncio.gather(*[writer.start_append(*append) for append in appends]))
    assert group_sizes == [1, 3, 1]
    assert get_suffixes(org, 3) == ["a", "bc", "d"]


def test_denied_commit_does_not_affect_its_group(org, run_scenario, group_sizes):
    commands = [None, None, ("LSET", "list", "0", "value"), None]

    def append_all(writer):
        tasks = [writer.start_append(index, "a", command) for index, command in enumerate(commands)]
        return asyncio.gather(*tasks, return_exceptions=True)

    results = run_scenario(append_all)
    assert group_sizes == [1, 3]
    assert [result and type(result) for result in results] == [None, None, UnavailableError, None]
    assert get_suffixes(org, 4) == ["a", "a", "", "a"]


def test_command_error_is_raised_only_for_its_commit(org, run_scenario, group_sizes):
    commands = [None, None, ("SADD", "head", "member"), None]

    def append_all(writer):
        tasks = [writer.start_append(index, "a", command) for index, command in enumerate(commands)]
        return asyncio.gather(*tasks, return_exceptions=True)

    results = run_scenario(append_all)
    assert group_sizes == [1, 3]
    assert [result and type(result) for result in results] == [None, None, ResponseError, None]
    assert "WRONGTYPE" in str(results[2])
    assert get_suffixes(org, 4) == ["a", "a", "", "a"]


def test_lease_delays_only_the_commit_that_writes_its_key(org, run_scenario, group_sizes):
    async def append_during_lease(writer):
        async with hold_lease(writer.database.get_org_cache(org.slug), CUSTOMER_IDS[1]):
            first, leased, last = [writer.start_append(index, "a") for index in range(3)]
            await asyncio.gather(first, last)
            assert get_suffixes(org, 3) == ["a", "", "a"]
        await leased

    run_scenario(append_during_lease)
    assert group_sizes[:2] == [1, 2]
    assert get_suffixes(org, 3) == ["a"] * 3


def test_cancelled_commit_does_not_affect_its_group(org, run_scenario, group_sizes):
    async def cancel_one(writer):
        tasks = [writer.start_append(index, "a") for index in range(4)]
        await asyncio.sleep(0)
        tasks.pop(1).cancel()
        await asyncio.gather(*tasks)

    run_scenario(cancel_one)
    assert group_sizes == [1, 2]
    assert get_suffixes(org, 4) == ["a", "", "a", "a"]


def test_group_with_lost_reply_is_applied_once(servers, org, run_scenario, group_sizes):
    async def append_all(writer):
        with servers[1].drop_reply(CUSTOMER_IDS[2], CUSTOMER_IDS[3]) as interceptor:
            tasks = [writer.start_append(index, "a") for index in range(4)]
            await asyncio.to_thread(interceptor.wait)
        await asyncio.gather(*tasks)

    run_scenario(append_all)
    assert group_sizes == [1, 3]
    assert get_suffixes(org, 4) == ["a"] * 4
