"""Builds, inspects and damages an org's column snapshots."""

import asyncio
from collections import Counter
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from random import Random
from threading import Event

import msgspec

from salesgraph import Settings
from salesgraph.bootstrap import open_database
from salesgraph.storage.maintenance import column_snapshots
from salesgraph.storage.query.columnar import snapshot_store, table_loading
from tests.support.harness import connect_redis


def run_with_database(org, callback):
    async def run():
        async with open_database(Settings(redis_url=org.redis_url)) as database:
            return await callback(database)

    return asyncio.run(run())


def refresh_snapshots(org):
    run_with_database(org, lambda database: column_snapshots.refresh_snapshots(database, org.slug))


def connect_binary(org):
    return connect_redis(org.redis_url, decode_responses=False)


def read_manifest(org, type_key):
    with connect_binary(org) as redis:
        encoded = redis.hget(org.build_key(f"columns:{type_key}"), "manifest")
    return encoded and msgspec.msgpack.decode(encoded[4:], type=snapshot_store.Manifest)


def read_snapshot_contents(org):
    """Return the decompressed bytes of all the org's snapshots, including staged ones."""

    def decompress(value):
        if isinstance(value, list):
            return b"".join(map(decompress, value))
        return zstd.decompress(value) if isinstance(value, bytes) else b""

    with connect_binary(org) as redis:
        hashes = [redis.hgetall(key) for key in redis.scan_iter(org.build_key("columns:*"), count=10_000)]
    chunks = [chunk for fields in hashes for name, chunk in fields.items() if name.isdigit()]
    return b"".join(decompress(msgspec.msgpack.decode(chunk)) for chunk in chunks)


def count_snapshot_loads(monkeypatch):
    """Return a counter of the in-process attempts to load a snapshot, by outcome."""
    outcomes = Counter()
    load_table = table_loading.load_snapshot_table

    async def load_and_count(*arguments):
        table = await load_table(*arguments)
        outcomes["failed" if table is None else "loaded"] += 1
        return table

    monkeypatch.setattr(table_loading, "load_snapshot_table", load_and_count)
    return outcomes


@contextmanager
def disturb_snapshots(org, seed):
    """Keep building the org's snapshots, and deleting, damaging and reverting them, until the context exits."""
    rng, stop = Random(seed), Event()
    earlier_hashes = []

    def disturb_snapshot(redis, key):
        fields = redis.hgetall(key)
        if not fields:
            return
        earlier_hashes.append((key, fields))
        match rng.choice(["keep", "keep", "keep", "delete", "damage", "revert"]):
            case "delete":
                redis.delete(key)
            case "damage":
                name = rng.choice(list(fields))
                redis.hset(key, name, fields[name][:-1] + bytes([fields[name][-1] ^ 1]))
            case "revert":
                key, fields = rng.choice(earlier_hashes)
                redis.hset(key, mapping=fields)

    async def run_rounds(database):
        with connect_binary(org) as redis:
            while not stop.is_set():
                record_type = rng.choice(database.model.listable_types)
                with suppress(snapshot_store.LeaseLostError):
                    await column_snapshots.build_snapshot(database, org.slug, record_type)
                disturb_snapshot(redis, org.build_key(f"columns:{record_type.key}"))
                await asyncio.sleep(0.1)

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run_with_database, org, run_rounds)
        try:
            yield
        finally:
            stop.set()
        result.result()
