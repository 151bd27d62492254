"""Requests and subscriptions during a Redis outage. Each request that the proxy discards costs one timeout."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from salesgraph import bootstrap
from salesgraph.storage.redis import client as redis_client
from salesgraph.storage.redis import server as redis_server
from salesgraph.storage.redis.topology import Topology
from salesgraph.storage.transactions.lease import LEASE_SCRIPT
from tests.support.harness import Org, wait_until
from tests.support.in_process_server import InProcessServer
from tests.support.proxy import COMMIT_MARKER, Proxy
from tests.support.websocket_client import Socket

QUERY = '{ node(id: "customer:a") { name } }'
UPDATE_FIELD = 'updateCustomer(id: "customer:a", input: { name: "New" }) { customer { name } }'
UPDATE = f"mutation {{ {UPDATE_FIELD} }}"
THREE_UPDATES = f"mutation {{ a: {UPDATE_FIELD} b: {UPDATE_FIELD} c: {UPDATE_FIELD} }}"
LIVE = f"subscription {{ live {QUERY} }}"
CHANGES = "subscription($after: String) { changes(after: $after) { changes { recordId } } }"


@pytest.fixture
def proxy(redis):
    with Proxy(redis.port) as proxy:
        yield proxy


@pytest.fixture
def org(direct_server):
    org = Org(direct_server)
    org.admin.create("Customer", id="customer:a")
    return org


@pytest.fixture
def connect_admin(org, proxy, tmp_path, monkeypatch):
    """A function that starts a worker behind the proxy, with no background jobs, and returns the admin's client."""
    for job_name in "run_index_builder", "run_snapshot_builder", "run_trash_expiry", "run_webhook_dispatcher":
        monkeypatch.setattr(bootstrap, job_name, lambda _: asyncio.Event().wait())
    with ExitStack() as stack:

        def start_worker(redis_timeout=1):
            server = stack.enter_context(InProcessServer(tmp_path, redis_url=proxy.url, redis_timeout=redis_timeout))
            admin = org.admin.with_server(server)
            admin("{ viewer { id } }")
            return admin

        yield start_worker
    for log_path in tmp_path.glob("serve-*.log"):
        assert "Traceback" not in log_path.read_text(), log_path.read_text()


def get_error_codes(response):
    return {error["extensions"]["code"] for error in response.json()["errors"]}


@pytest.mark.parametrize(
    ("query", "hang_from"),
    [(QUERY, ""), (UPDATE, ""), (UPDATE, COMMIT_MARKER), (THREE_UPDATES, COMMIT_MARKER)],
    ids=["query", "mutation", "commit", "three mutations"],
)
def test_request_fails_after_one_timeout_and_next_request_succeeds(connect_admin, proxy, query, hang_from):
    admin = connect_admin()
    with proxy.hang(hang_from) as discarded_requests:
        assert get_error_codes(admin.post(query)) == {"UNAVAILABLE"}
    assert len(discarded_requests) == 1
    admin(query)


def test_readiness_check_fails_after_one_timeout(connect_admin, proxy):
    server = connect_admin().server
    with proxy.hang() as discarded_requests:
        assert server.http.get(f"{server.base_url}/readyz").status_code == 503
    assert len(discarded_requests) == 1


def test_write_does_not_wait_again_to_release_its_lease(connect_admin, proxy, org):
    admin = connect_admin()
    names = map(str, range(100))
    with (
        proxy.before_each_request(lambda: org.admin.update("customer:a", name=next(names)), COMMIT_MARKER),
        proxy.hang(LEASE_SCRIPT.sha) as discarded_requests,
    ):
        assert get_error_codes(admin.post(UPDATE)) == {"UNAVAILABLE"}
    assert len(discarded_requests) == 1


@pytest.mark.parametrize("queue", ["catch-up", "connection pool"])
def test_queued_requests_fail_with_the_call_ahead_of_them(connect_admin, proxy, monkeypatch, queue):
    query = QUERY
    if queue == "connection pool":
        monkeypatch.setattr(redis_server, "CONNECTIONS_PER_SERVER", 1)
        query = UPDATE
    admin = connect_admin(redis_timeout=2)
    with proxy.hang() as discarded_requests, ThreadPoolExecutor() as pool:
        futures = [pool.submit(admin.post, query)]
        wait_until(lambda: discarded_requests, "the first call")
        futures += [pool.submit(admin.post, query) for _ in range(3)]
        assert [get_error_codes(future.result()) for future in futures] == [{"UNAVAILABLE"}] * 4
    assert len(discarded_requests) == 1


def test_identical_queries_fail_with_the_execution_that_they_share(connect_admin, proxy):
    admin = connect_admin(redis_timeout=2)
    with ThreadPoolExecutor() as pool, proxy.hold_request("customer:a") as interceptor:
        first = interceptor.trigger(lambda: admin.post(QUERY))
        with proxy.record_requests() as requests:
            second = pool.submit(admin.post, QUERY)
            wait_until(lambda: requests, "the second query to read the head")
        with proxy.hang() as discarded_requests:
            assert get_error_codes(first.result()) == get_error_codes(second.result()) == {"UNAVAILABLE"}
    assert discarded_requests == []


def test_timed_out_request_does_not_wait_for_discovery(connect_admin, proxy, monkeypatch):
    admin = connect_admin()
    with monkeypatch.context() as hung_discovery, proxy.hang():
        hung_discovery.setattr(Topology, "discover_servers", lambda _: asyncio.Event().wait())
        assert get_error_codes(admin.post(QUERY)) == {"UNAVAILABLE"}
    admin(QUERY)


def subscribe_to_both(stack, admin, org):
    """Return the sockets of a live query and a `changes` subscription that have each received an event."""
    cursor = admin("{ changeCursor }")["changeCursor"]
    org.admin.create("Customer")
    sockets = [stack.enter_context(Socket.from_client(admin)) for _ in range(2)]
    sockets[0].subscribe(LIVE).receive_data()
    sockets[1].subscribe(CHANGES, after=cursor).receive_data()
    return sockets


@pytest.mark.parametrize("outage", ["hung", "disconnected"])
def test_subscriptions_end_with_unavailable_and_can_be_restarted(connect_admin, proxy, org, outage):
    with ExitStack() as stack:
        sockets = subscribe_to_both(stack, connect_admin(), org)
        with ExitStack() as outage_stack:
            if outage == "hung":
                outage_stack.enter_context(proxy.hang())
            else:
                proxy.should_drop_reply = lambda request: True
            assert [socket.get_error()["code"] for socket in sockets] == ["UNAVAILABLE"] * 2
        proxy.should_drop_reply = lambda request: False
        sockets[0].subscribe(LIVE, id="2").receive_data()
        org.admin(UPDATE)
        assert sockets[0].receive_data() == {"live": {"node": {"name": "New"}}}


def test_subscriptions_survive_an_outage_shorter_than_the_timeout(connect_admin, proxy, org):
    with ExitStack() as stack:
        live, changes = subscribe_to_both(stack, connect_admin(redis_timeout=60), org)
        proxy.should_drop_reply = lambda request: True
        proxy.close_connections()
        wait_until(lambda: proxy.dropped_reply_count > len(redis_client.RETRY_DELAYS), "a call to fail")
        org.admin(UPDATE)
        proxy.should_drop_reply = lambda request: False
        assert live.receive_data() == {"live": {"node": {"name": "New"}}}
        assert changes.receive_data() == {"changes": {"changes": [{"recordId": "customer:a"}]}}
