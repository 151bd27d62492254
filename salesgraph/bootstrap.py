"""Opens the configured database for a server worker or a CLI command."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from redis.exceptions import RedisClusterException, RedisError

from salesgraph.errors import BadInputError, UnavailableError
from salesgraph.settings import ENV_PREFIX, Settings
from salesgraph.storage.database import Database
from salesgraph.storage.maintenance.column_snapshots import (
    preload_array_libraries,
    run_snapshot_builder,
)
from salesgraph.storage.maintenance.index_builder import run_index_builder
from salesgraph.storage.model.registry import Model
from salesgraph.storage.redis.client import RedisClient
from salesgraph.storage.redis.startup_checks import DurabilityOverrides, check_servers
from salesgraph.storage.redis.topology import detect_topology, is_sentinel_url
from salesgraph.storage.redis.urls import normalize_url
from salesgraph.storage.trash.expiry import run_trash_expiry
from salesgraph.webhooks.dispatcher import run_webhook_dispatcher


@asynccontextmanager
async def open_database(
    settings: Settings, cached: bool = False, model: Model | None = None, *, read_only: bool = False
) -> AsyncIterator[Database]:
    """Connect to Redis, run the startup checks and yield the database.

    `cached` enables the in-process cache and the background jobs. Workers set it; commands do not.
    `model` defaults to the built-in record types. `read_only` declares that the caller modifies
    no records, and skips the persistence check.
    """
    assert settings.redis_url is not None
    url = normalize_url(f"{ENV_PREFIX}REDIS_URL", settings.redis_url)
    replica_url = _parse_replica_url(settings)
    try:
        topology = await detect_topology(url, replica_url)
    except (OSError, ValueError, RedisError, RedisClusterException) as error:
        # The ssl module raises ValueError for options that it cannot use.
        raise UnavailableError(
            f"Cannot use the Redis that SALESGRAPH_REDIS_URL names: {error}"
        ) from error
    redis = RedisClient(topology, settings.redis_timeout, settings.write_replicas)
    try:
        overrides = settings.create_options(DurabilityOverrides)
        await check_servers(redis, overrides, read_only=read_only)
        model = model or Model()
        limits = settings.create_limits()
        if cached:
            database = Database(redis, model, limits, int(settings.cache_mb * 2**20))
            async with _run_background_jobs(database):
                yield database
        else:
            yield Database(redis, model, limits, 0)
    finally:
        await redis.close()


@asynccontextmanager
async def _run_background_jobs(database: Database) -> AsyncIterator[None]:
    """Run a worker's background jobs until the context exits."""
    await preload_array_libraries(database)
    jobs = run_index_builder, run_snapshot_builder, run_trash_expiry, run_webhook_dispatcher
    tasks = [asyncio.create_task(job(database)) for job in jobs]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _parse_replica_url(settings: Settings) -> str | None:
    if not settings.redis_replica_url:
        return None
    setting = f"{ENV_PREFIX}REDIS_REPLICA_URL"
    url = normalize_url(setting, settings.redis_replica_url)
    if is_sentinel_url(url):
        raise BadInputError(
            f"{setting} must name one server. Sentinels belong in {ENV_PREFIX}REDIS_URL."
        )
    return url
