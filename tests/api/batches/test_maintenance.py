"""`check`, index builds and trash expiry split their work by bytes."""

import pytest

from salesgraph.storage.redis.clock import Clock
from salesgraph.storage.transactions import batching
from salesgraph.storage.trash import expiry
from tests.support.harness import Org, RedisServer, wait_until
from tests.support.in_process_server import InProcessServer

pytestmark = pytest.mark.usefixtures("low_budgets")

APP_SOURCE = """
from salesgraph import Customer, SalesGraph, extend

@extend(Customer, indexed=["phone"])
class Indexed:
    pass

graph = SalesGraph(types=[Indexed])
"""
CUSTOMERS = [
    {"id": f"customer:{key}", "name": "C", "phone": str(key), "attributes": {"notes": "x" * 2000}} for key in range(30)
]


def test_index_build_and_check_read_bounded_batches(org, tmp_path, monkeypatch, shared_redis, read_sizes):
    (tmp_path / "phone_index_app.py").write_text(APP_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    org.import_records(CUSTOMERS)
    org.run_cli_in_process("check", "--repair", app="phone_index_app:graph")
    assert shared_redis.zcard(org.build_key("in:org:1:customer:phone")) == len(CUSTOMERS)
    assert max(read_sizes) <= batching.MAX_READ_BYTES


def test_trash_expiry_reads_bounded_batches(tmp_path, monkeypatch, read_sizes):
    monkeypatch.setattr(expiry, "EXPIRY_INTERVAL_SECONDS", 0.05)
    with RedisServer(tmp_path) as redis, InProcessServer(tmp_path, redis_url=redis.url, cache_mb=0) as server:
        org = Org(server)
        # Unlike a customer, a contact is purged when its deletion expires.
        contacts = [customer | {"id": customer["id"].replace("customer", "contact")} for customer in CUSTOMERS]
        org.import_records(contacts)
        for contact in contacts:
            org.admin.delete(contact["id"])
        get_time = Clock.now
        monkeypatch.setattr(Clock, "now", lambda clock: get_time(clock) + 31 * 86_400 * 10**6)
        wait_until(lambda: not redis.client.keys("*:trash*"), "the trash to expire", 20)
    assert max(read_sizes) <= batching.MAX_READ_BYTES
