"""Deployments other than the default test server: Redis 7, replicas, Sentinel, clusters, passwords and TLS."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from redis import Redis

from tests.support import REPOSITORY_ROOT
from tests.support.concurrent_writers import export_records, try_request
from tests.support.deployments import (
    HOST,
    PASSWORD,
    Cluster,
    Replicated,
    Sentinels,
    SingleNode,
    find_binary,
    reserve_unused_port,
    write_certificate,
)
from tests.support.harness import Org, Server, find_free_port, run_cli, wait_until
from tests.support.proxy import Proxy

pytestmark = pytest.mark.slow

CREATE = 'mutation($key: String) { createCustomer(input: { name: "A" }, idempotencyKey: $key) { customer { id } } }'
COUNT = "{ customers { totalCount } }"


def run_default_suite(tmp_path, *options, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "-n", "3", "--basetemp", tmp_path / "inner", *options]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:]
    print("\n" + result.stdout.splitlines()[-1])


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("flavour", ["Redis", "Valkey"])
def test_default_suite_passes_on_server(tmp_path, flavour):
    run_default_suite(tmp_path, TEST_REDIS_BINARY=str(find_binary(flavour)))


@pytest.mark.timeout(3600)
def test_api_suite_passes_on_three_shards(tmp_path):
    with Cluster(tmp_path) as cluster:
        run_default_suite(tmp_path, "-p", "tests.support.shared_redis_only", TEST_REDIS_URL=cluster.url)
        assert all(shard.client.dbsize() for shard in cluster.shards)


@pytest.mark.parametrize("deployment_class", [SingleNode, Sentinels, Cluster])
def test_password_and_tls_are_supported(tmp_path, deployment_class):
    with deployment_class(tmp_path, secure=True) as redis, Server(tmp_path, redis_url=redis.url) as server:
        # On a cluster, each slug is on a different shard.
        for slug in ("a", "b", "c"):
            org = Org(server, slug)
            org.admin.create("Customer")
            assert org.admin(COUNT)["customers"]["totalCount"] == 1
        org.run_check()
        assert len(export_records(org)) == 3
        run_cli("org", "delete", "a", "--yes", redis_url=redis.url)
        assert run_cli("org", "list", redis_url=redis.url).stdout == "b\tTest org\nc\tTest org\n"
        assert server.http.get(f"{server.base_url}/readyz").status_code == 200

        write_certificate(tmp_path / "stranger.pem")
        for replacement in ("word", "WORD"), ("loopback.pem", "stranger.pem"), ("rediss", "redis"):
            result = run_cli("org", "list", redis_url=redis.url.replace(*replacement, 1), check=False)
            assert (result.returncode, result.stderr[:6], result.stderr.count("\n")) == (1, "Error:", 1)
            assert not any(secret in result.stderr for secret in (PASSWORD, "WORD", "watchman"))


def test_commands_fail_during_slot_migration(tmp_path):
    with Cluster(tmp_path) as cluster, Server(tmp_path, redis_url=cluster.url) as server:
        org = Org(server)

        def assert_commands_fail():
            for command in ("check", "--repair"), ("export",):
                result = org.run_cli(*command, check=False)
                assert (result.returncode, result.stdout) == (1, "")

        cluster.move_slot(org.slug, assert_commands_fail)
        org.run_check()


def test_unavailable_shard_fails_readiness_and_only_its_own_orgs(tmp_path):
    with Cluster(tmp_path) as cluster, Server(tmp_path, redis_url=cluster.url) as server:
        unavailable_org, available_org = Org(server, "a"), Org(server, "b")
        cluster.get_primary("a").kill()
        assert unavailable_org.admin.get_error(COUNT)["code"] == "UNAVAILABLE"
        assert available_org.admin.create("Customer")
        assert server.http.get(f"{server.base_url}/readyz").status_code == 503


@contextmanager
def suspend_node(node):
    node.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        node.process.send_signal(signal.SIGCONT)


def test_write_is_acknowledged_only_after_replication(tmp_path):
    with Replicated(tmp_path) as redis, Server(tmp_path, redis_url=redis.url, redis_timeout=1) as server:
        org, keys = Org(server), [{"key": str(number)} for number in range(16)]
        with suspend_node(redis.replica), ThreadPoolExecutor(len(keys)) as pool:
            # On the second attempt, the primary already has the idempotency receipts.
            for _ in range(2):
                assert set(pool.map(lambda key: str(try_request(org.admin, CREATE, key)), keys)) == {"UNAVAILABLE"}
            assert org.admin("{ viewer { id } }")
        for key in keys:
            assert redis.replica.client.exists(
                org.build_key(org.admin(CREATE, **key)["createCustomer"]["customer"]["id"])
            )
        assert org.admin(COUNT)["customers"]["totalCount"] == len(keys)


def test_write_waits_for_replica_before_worker_has_discovered_it(tmp_path):
    with Replicated(tmp_path) as redis, Proxy(redis.primary.port) as proxy:
        with Server(tmp_path, redis_url=redis.url) as earlier_worker:
            admin = Org(earlier_worker).admin
        # A worker queries the replication state at startup, when it looks for indexes to build.
        with (
            suspend_node(redis.replica),
            proxy.hold_reply("INFO", "replication") as trap,
            Server(tmp_path, redis_url=proxy.url) as server,
        ):
            trap.wait()
            assert try_request(admin.with_server(server), CREATE, {}) == "UNAVAILABLE"


def test_retried_write_on_cluster_waits_for_replica(tmp_path):
    with (
        Cluster(tmp_path, replicas=True) as cluster,
        Server(tmp_path, redis_url=cluster.url, redis_timeout=1) as server,
    ):
        org = Org(server)
        with suspend_node(cluster.get_slot_nodes(org.slug)[1]):
            assert [try_request(org.admin, CREATE, {"key": "k"}) for _ in range(3)] == ["UNAVAILABLE"] * 3


@pytest.mark.parametrize(("write_replicas", "acknowledged"), [(0, True), (1, False)])
def test_write_replicas_setting_controls_acknowledgement(tmp_path, write_replicas, acknowledged):
    deployment_class = Replicated if acknowledged else SingleNode
    with (
        deployment_class(tmp_path) as redis,
        Server(tmp_path, redis_url=redis.url, write_replicas=write_replicas) as server,
    ):
        org = Org(server)
        for replica in redis.nodes[1:]:
            replica.process.send_signal(signal.SIGSTOP)
        assert (try_request(org.admin, CREATE, {}) != "UNAVAILABLE") == acknowledged


def count_script_calls(node):
    return node.client.info("commandstats").get("cmdstat_evalsha", {"calls": 0})["calls"]


@pytest.mark.parametrize("deployment_class", [Replicated, Sentinels, Cluster])
def test_only_long_scans_use_replica(tmp_path, deployment_class):
    with deployment_class(tmp_path, **{"replicas": True} if deployment_class is Cluster else {}) as redis:
        replica = redis.get_slot_nodes("acme")[1] if deployment_class is Cluster else redis.replica
        replica_url = replica.url if deployment_class is Replicated else None
        with Server(tmp_path, redis_url=redis.url, redis_replica_url=replica_url) as server:
            org = load_many_contacts(Org(server, "acme"))
            # A worker's first request checks the org's catalog, which a replica may serve.
            org.admin("{ viewer { id } }")
            replica.client.config_resetstat()
            org.admin("{ contacts(first: 5) { nodes { name } } }")
            assert count_script_calls(replica) == 0
            assert count_bosses(org) == 3
            assert replica.client.info("commandstats")["cmdstat_hget"]["calls"] > 3000


def test_stale_or_unavailable_replica_is_skipped(tmp_path):
    with Replicated(tmp_path) as redis:
        settings = {"redis_url": redis.url, "redis_replica_url": redis.replica.url, "write_replicas": 0}
        with Server(tmp_path, **settings) as server:
            org = load_many_contacts(Org(server))
            redis.replica.client.replicaof("NO", "ONE")
            org.admin.update("contact:1", title="Boss")
            assert count_bosses(org) == 4
            assert count_script_calls(redis.replica) > 0

            redis.replica.client.replicaof(HOST, redis.primary.port)
            wait_until(lambda: redis.replica.client.hget(org.build_key("contact:1"), "title") == "Boss", "the replica")
            redis.primary.client.config_resetstat()
            assert count_bosses(org) == 4
            assert redis.primary.client.info("commandstats").get("cmdstat_hget", {"calls": 0})["calls"] < 100

            redis.replica.kill()
            assert count_bosses(org) == 4


def load_many_contacts(org):
    """The titles are too long for a column snapshot, so a scan reads the hashes."""
    clerk_title = "Clerk " * 30
    org.import_records(
        {"id": f"contact:{n}", "name": "C", "title": clerk_title if n % 2000 else "Boss"} for n in range(6000)
    )
    return org


def count_bosses(org):
    """Count the contacts titled "Boss". `title` is not indexed, so this scans."""
    return org.admin('{ contacts(filter: { title: { eq: "Boss" } }) { totalCount } }')["contacts"]["totalCount"]


def restart_at_new_ports(cluster):
    """Stop every node, then start each with its data on a new client port."""
    for node in cluster.nodes:
        node.process.terminate()
        node.process.wait()
    for node in cluster.nodes:
        node.port = find_free_port()
        node.client = Redis(HOST, node.port, decode_responses=True, protocol=2, retry=None)
        node.start()


def test_worker_rediscovers_cluster_at_new_addresses(tmp_path):
    with (
        Cluster(tmp_path) as cluster,
        Proxy(cluster.nodes[0].port) as proxy,
        Server(tmp_path, redis_url=proxy.url) as server,
    ):
        # Each slug is on a different shard.
        orgs = [Org(server, slug) for slug in ("a", "b", "c")]
        for org in orgs:
            org.admin.create("Customer")
        restart_at_new_ports(cluster)
        proxy.target_port = cluster.nodes[0].port
        proxy.close_connections()
        wait_until(lambda: all("errors" not in org.admin.post(COUNT).json() for org in orgs), "rediscovery", 30)
        for org in orgs:
            org.admin.create("Customer")
            assert org.admin(COUNT)["customers"]["totalCount"] == 2


def test_worker_follows_moved_slot_while_configured_address_is_down(tmp_path):
    with (
        Cluster(tmp_path) as cluster,
        Proxy(cluster.nodes[0].port) as proxy,
        Server(tmp_path, redis_url=proxy.url) as server,
        reserve_unused_port() as closed_port,
    ):
        org = Org(server)
        org.admin.create("Customer")
        proxy.target_port = closed_port
        proxy.close_connections()
        cluster.move_slot(org.slug)
        wait_until(lambda: "errors" not in org.admin.post(COUNT).json(), "rediscovery", 30)
