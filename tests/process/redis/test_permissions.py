"""The documented ACL is sufficient, and a denied command is reported early."""

import re

import pytest

from tests.support.deployments import (
    HOST,
    Cluster,
    Replicated,
    Sentinels,
    SingleNode,
    add_user,
    get_startup_error,
    read_documented_acl,
)
from tests.support.devices import CHANGES_SUBSCRIPTION, get_change_cursor
from tests.support.harness import Org, RedisServer, Server, run_cli, wait_until
from tests.support.websocket_client import Socket

CREATE = 'mutation { createCustomer(input: { name: "A" }, idempotencyKey: "k") { customer { id } } }'
COUNT = "{ customers { totalCount } }"
NO_WAIT = ("--rename-command", "WAIT", "")


def exercise_all_features(server, contact_count):
    org = Org(server, "acme")
    admin = org.admin
    with Socket.from_client(admin).subscribe(CHANGES_SUBSCRIPTION, after=get_change_cursor(admin)) as socket:
        assert admin(CREATE) == admin(CREATE)
        assert socket.receive_data()["changes"]["changes"]
    initiative = admin.create("Initiative", attributes={"site": {"floors": 2}})
    admin.update(initiative, name="Roof", stage="WON", attributes=None)
    admin.delete(initiative)
    org.import_records({"id": f"contact:{number}", "name": "C", "title": "Clerk"} for number in range(contact_count))
    # `title` is not indexed, so this is a scan. A long scan runs on a replica.
    clerks = admin('{ contacts(filter: { title: { eq: "Clerk" } }) { totalCount } }')
    assert clerks["contacts"]["totalCount"] == contact_count
    assert server.http.get(f"{server.base_url}/readyz").status_code == 200
    org.run_check()
    assert "contact:1" in org.run_cli("export").stdout
    run_cli("org", "delete", "acme", "--yes", redis_url=org.redis_url)


@pytest.mark.parametrize(
    "deployment_class",
    [
        Replicated,
        pytest.param(Sentinels, marks=pytest.mark.slow),
        pytest.param(Cluster, marks=pytest.mark.slow),
    ],
)
def test_documented_acl_is_sufficient(tmp_path, deployment_class):
    options = {}
    if deployment_class is Cluster:
        options["replicas"] = True
    with deployment_class(tmp_path, **options) as redis:
        for node in redis.nodes:
            add_user(node, *read_documented_acl("Sentinel" if node.sentinel else "Redis"))
        settings = {
            "redis_url": redis.url.replace("://", "://salesgraph:secret@") + "?client_name=sales",
        }
        if deployment_class is Cluster:
            primary, replica = redis.get_slot_nodes("acme")
        else:
            primary = redis.primary
            replica = redis.replica
        if deployment_class is Replicated:
            settings["redis_replica_url"] = replica.url.replace("://", "://salesgraph:secret@")
        if deployment_class is Sentinels:
            settings["redis_url"] += "&sentinel_username=salesgraph&sentinel_password=secret"
        with Server(tmp_path, **settings) as server:
            exercise_all_features(server, contact_count=6000)
        assert primary.client.info("commandstats")["cmdstat_wait"]["calls"] > 10
        # A write is replicated as its effects, so these calls are the reads of scans.
        assert replica.client.info("commandstats")["cmdstat_evalsha"]["calls"] > 1
        for node in redis.nodes:
            # redis-py sends CLIENT SETINFO to each server, and ignores a denial.
            assert [entry for entry in node.client.acl_log() if entry["object"] != "client|setinfo"] == []


def test_startup_error_names_every_required_command_that_is_denied(tmp_path):
    with SingleNode(tmp_path) as redis:
        url = add_user(redis.primary, *read_documented_acl("Redis"))
        redis.primary.client.config_resetstat()
        with Server(tmp_path, redis_url=url) as server:
            exercise_all_features(server, contact_count=400)
        used_commands = {name.removeprefix("cmdstat_") for name in redis.primary.client.info("commandstats")}
        # These are used to connect or by the startup checks themselves, or are needed only with replicas.
        used_commands -= {"auth", "client|setinfo", "config|get", "config|resetstat", "info", "eval", "wait"}
        assert "xadd" in used_commands
        message = get_startup_error(
            add_user(redis.primary, *read_documented_acl("Redis"), *(f"-{name}" for name in used_commands)),
        )
        reported_commands = set(re.findall(r"[A-Z]+", message))
        assert {name.partition("|")[0].upper() for name in used_commands} - reported_commands == set()


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        (["-xadd"], "does not know, XADD on the key {any-org}:head. "),
        (["-info"], "'info'"),
        (["-eval"], "'eval'"),
        (["resetkeys", "~{*}:*"], "on the key salesgraph:orgs"),
        (["resetkeys", "~salesgraph:*"], "on the key {salesgraph:orgs}:wait"),
    ],
)
def test_user_with_missing_permission_is_rejected_at_startup(tmp_path, rules, cause):
    with RedisServer(tmp_path) as redis:
        assert cause in get_startup_error(add_user(redis, "~*", "+@all", *rules))


def test_disabled_command_is_named_at_startup(tmp_path):
    with RedisServer(tmp_path, "--rename-command", "SCAN", "") as redis:
        assert "does not know, SCAN. " in get_startup_error(redis.url)


@pytest.fixture(scope="module")
def acl_server(redis):
    with Server(redis.directory, redis_url=add_user(redis, "~*", "+@all")) as server:
        yield server


@pytest.mark.parametrize("rule", ["-evalsha", "-get", "-hset", "-xadd", "resetkeys"])
def test_runtime_denial_returns_unavailable_and_logs_cause(redis, acl_server, rule):
    log_offset = len(acl_server.log_path.read_text())
    org = Org(acl_server)
    add_user(redis, "~*", "+@all", rule)
    try:
        error = org.admin.get_error(CREATE)
    finally:
        add_user(redis, "~*", "+@all")
    assert error["code"] == "UNAVAILABLE" and "denied" in error["message"]
    assert redis.client.keys(org.build_key("*customer*")) == []
    assert org.admin(COUNT)["customers"]["totalCount"] == 0
    assert org.admin(CREATE)
    log = acl_server.log_path.read_text()[log_offset:]
    assert re.search(r"Redis denied a command: [^\n]*(?i:permission|can't|hset|xadd)", log)
    assert "Traceback" not in log


def test_primary_with_replica_and_no_wait_requires_write_replicas_zero(tmp_path):
    with SingleNode(tmp_path) as redis:
        primary = redis.add_node(*NO_WAIT)
        assert "WAIT" in get_startup_error(primary.url, write_replicas=1)
        redis.add_node("--replicaof", HOST, primary.port)
        primary.wait_for_replica()
        message = get_startup_error(primary.url)
        assert "WAIT" in message and "SALESGRAPH_WRITE_REPLICAS=0" in message
        create_arguments = ("org", "create", "acme", "--name", "Acme", "--admin-email", "ann@example.com")
        run_cli(*create_arguments, redis_url=primary.url, write_replicas=0)


def test_writes_fail_without_wait_once_replica_joins(tmp_path):
    with SingleNode(tmp_path) as redis:
        primary = redis.add_node(*NO_WAIT)
        with Server(tmp_path, redis_url=primary.url) as server:
            org = Org(server)
            redis.add_node("--replicaof", HOST, primary.port)
            primary.wait_for_replica()
            responses = []

            def is_write_rejected():
                mutation = 'mutation { createCustomer(input: { name: "A" }) { customer { id } } }'
                responses.append(org.admin.post(mutation).json())
                return "errors" in responses[-1]

            wait_until(is_write_rejected, "the worker to see the replica")
            assert responses[-1]["errors"][0]["extensions"]["code"] == "UNAVAILABLE"
            assert org.admin(COUNT)["customers"]["totalCount"] == len(responses) - 1
            assert "Redis denied WAIT" in server.log_path.read_text()


def test_revoking_wait_leaves_one_write_in_doubt_and_rejects_later_writes(tmp_path):
    with (
        Replicated(tmp_path) as redis,
        Server(tmp_path, redis_url=add_user(redis.primary, "~*", "+@all")) as server,
    ):
        org = Org(server)
        add_user(redis.primary, "~*", "+@all", "-wait")
        assert org.admin.get_error(CREATE)["code"] == "UNAVAILABLE"
        assert org.admin.get_error(CREATE.replace('"k"', '"other"'))["code"] == "UNAVAILABLE"
        add_user(redis.primary, "~*", "+@all")
        assert org.admin(CREATE)
        assert org.admin(COUNT)["customers"]["totalCount"] == 1
