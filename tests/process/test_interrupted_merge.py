"""A worker that is killed during a merge or its undo loses nothing, and repeating the call finishes it."""

import signal

import httpx
import pytest

from tests.support.harness import Org, RedisServer, Server
from tests.support.history import RESTORE_MUTATION
from tests.support.merges import count_referrers, merge_into

TARGET, SOURCE = "customer:target", "customer:source"
# The worker sends itself SIGKILL after its second batch.
SETUP_CODE = """
import itertools, os, signal
from salesgraph.storage.trash import link_jobs

async def commit_then_kill(*arguments, commit_batch=link_jobs.commit_batch, counter=itertools.count(1)):
    result = await commit_batch(*arguments)
    if next(counter) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return result

link_jobs.commit_batch = commit_then_kill
"""


@pytest.mark.parametrize(
    ("referrer_count", "settings"),
    [(60, {"max_write_records": 10}), pytest.param(20_000, {}, marks=pytest.mark.slow)],
)
def test_killed_merge_and_undo_are_finished_by_repeating_them(tmp_path, referrer_count, settings):
    with RedisServer(tmp_path) as redis, Server(tmp_path, redis_url=redis.url, **settings) as server:
        org = Org(server)
        records = [{"id": id, "name": id} for id in (TARGET, SOURCE)]
        for number in range(referrer_count // 2):
            fields = {"name": f"Record {number}", "customerId": SOURCE}
            records.append({"id": f"contact:{number}", **fields})
            records.append({"id": f"initiative:{number}", "repId": "rep:admin", "value": {"amount": "5"}, **fields})
        org.import_records(records)

        def run_until_killed(send_mutation):
            with Server(tmp_path, setup_code=SETUP_CODE, redis_url=redis.url, **settings) as killed_server:
                with pytest.raises(httpx.TransportError):
                    send_mutation(org.admin.with_server(killed_server))
                assert killed_server.process.wait() == -signal.SIGKILL
            counts = [count_referrers(org.admin, id) for id in (TARGET, SOURCE)]
            assert sum(counts) == referrer_count
            assert all(counts)
            org.run_check()

        run_until_killed(lambda client: merge_into(client, TARGET, SOURCE, key="merge"))
        assert merge_into(org.admin, TARGET, SOURCE, key="merge") == referrer_count
        assert count_referrers(org.admin, TARGET) == referrer_count
        run_until_killed(lambda client: client(RESTORE_MUTATION, id=SOURCE))
        org.admin(RESTORE_MUTATION, id=SOURCE)
        assert [count_referrers(org.admin, id) for id in (TARGET, SOURCE)] == [0, referrer_count]
        org.run_check()
