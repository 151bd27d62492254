"""Helpers for the tests of aliases."""

import asyncio

from salesgraph.bootstrap import open_database
from salesgraph.settings import Settings
from salesgraph.storage.trash import expiry
from tests.support.harness import connect_redis
from tests.support.history import RESTORE_MUTATION
from tests.support.merges import merge_into

A, B, C = "customer:a", "customer:b", "customer:c"
LOOKUP_QUERY = """query($id: ID!, $externalId: String!) {
  byId: customer(id: $id) { id } byExternalId: customer(externalId: $externalId) { id }
  node(id: $id) { id } nodes(ids: [$id, "customer:unknown", "malformed"]) { id }
}"""


def create_customers(org):
    """Create the customers A, B and C, whose external ids are xa, xb and xc."""
    for key in "abc":
        org.admin.create("Customer", id=f"customer:{key}", name=f"Company {key.upper()}", externalId=f"x{key}")


def resolve_id(org, customer_id):
    """Return the id to which every lookup of A, B or C resolves."""
    data = org.admin(LOOKUP_QUERY, id=customer_id, externalId="x" + customer_id[-1])
    assert data["nodes"] == [data["node"], None, None]
    assert data["byId"] == data["byExternalId"] == data["node"]
    return data["node"] and data["node"]["id"]


def find_keys(org, pattern="merge-alias*"):
    with connect_redis(org.redis_url) as client:
        return sorted(client.scan_iter(org.build_key(pattern), count=10_000))


def expire_trash(org):
    """Purge the trash of `org`, as a worker would 31 days from now."""

    async def plan(transaction):
        transaction.now += 31 * 86_400 * 10**6
        await expiry.purge_expired_batch(transaction, max_records=100)

    async def write():
        async with open_database(Settings(redis_url=org.redis_url)) as database:
            await database.write(org.slug, plan)

    asyncio.run(write())


def merge_records(org, source_id, target_id):
    merge_into(org.admin, target_id, source_id)


def undo_merge(org, source_id):
    org.admin(RESTORE_MUTATION, id=source_id)
