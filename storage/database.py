"""The entry point of the storage layer: one worker's access to the orgs in Redis."""

import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection

from salesgraph.errors import AlreadyExistsError, BadInputError, UnknownOrgError, quote_value
from salesgraph.limits import Limits, RequestUsage
from salesgraph.storage.cache.memory import CacheMemoryLimit
from salesgraph.storage.cache.org_cache import STORAGE_FORMAT, OrgCache
from salesgraph.storage.commit_steps import COMMITTER
from salesgraph.storage.maintenance.column_snapshots import SnapshotEvictor
from salesgraph.storage.maintenance.upgrades import upgrade_storage_format
from salesgraph.storage.model import keys, validation
from salesgraph.storage.model.records import ORG
from salesgraph.storage.model.registry import Model
from salesgraph.storage.records import operations
from salesgraph.storage.redis.client import RedisClient
from salesgraph.storage.redis.server import build_allow_oom_command
from salesgraph.storage.sync.cursors import add_cursor_secret
from salesgraph.storage.transactions.catalog import (
    IndexState,
    build_state_changes,
    check_name_collisions,
    load_catalog,
)
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction

_SLUG = re.compile(r"[a-z0-9][a-z0-9-]{0,62}")


class Database:
    """Creates, lists and deletes orgs, and begins transactions on them."""

    def __init__(self, redis: RedisClient, model: Model, limits: Limits, cache_bytes: int) -> None:
        self.redis = redis
        self.model = model
        self.limits = limits
        self.committer = COMMITTER
        self.cache_memory = CacheMemoryLimit(cache_bytes)
        self._org_caches: dict[str, OrgCache] = {}
        redis.free_memory = SnapshotEvictor(self).evict_snapshots

    def get_org_cache(self, slug: str) -> OrgCache:
        if slug not in self._org_caches:
            validate_slug(slug)
            org_cache = OrgCache(slug, self.redis, self.cache_memory, self.limits, self.model)
            self._org_caches[slug] = org_cache
        return self._org_caches[slug]

    def allow_incomplete(
        self, slug: str, commands: Collection[str] = ("import", "restore")
    ) -> None:
        """Let this process read and write the org `slug` while one of `commands` is unfinished.

        A snapshot's `at_commit.unfinished_command` tells whether one is.
        """
        self.get_org_cache(slug).allowed_unfinished_commands = commands

    async def begin_read(self, slug: str, usage: RequestUsage | None = None) -> ReadTransaction:
        """Return a snapshot that includes every acknowledged write.

        Without `usage`, no request limits apply to it.
        """
        org_cache = self.get_org_cache(slug)
        usage = usage or RequestUsage(None)
        # With no cache there is nothing to invalidate, and the first fetch returns the log's head.
        if (
            self.cache_memory.capacity_bytes
            or not usage.limits
            or not org_cache.latest_commit.position
        ):
            usage.round_trip_count += 1
            try:
                await org_cache.catch_up()
            finally:
                is_in_use = org_cache.on_commit or org_cache.allowed_unfinished_commands
                if not org_cache.latest_commit.position and not is_in_use:
                    # A token can name any org, so only existing orgs retain a cache.
                    self._org_caches.pop(slug, None)
            org_cache.require_complete(org_cache.latest_commit)
        if not org_cache.latest_commit.position:
            raise UnknownOrgError(slug)
        if org_cache.latest_commit.format < STORAGE_FORMAT:
            upgrade_snapshot = ReadTransaction(org_cache, RequestUsage(None))
            await upgrade_storage_format(self.committer, upgrade_snapshot)
        if not org_cache.is_catalog_checked:
            await check_name_collisions(ReadTransaction(org_cache, RequestUsage(None)))
            org_cache.is_catalog_checked = True
        return ReadTransaction(org_cache, usage)

    def begin_stale_read(self, slug: str, usage: RequestUsage) -> ReadTransaction | None:
        """Return a possibly outdated snapshot for a write, whose commit validates it.

        Return None if this worker has not loaded the org in the current storage format.
        """
        org_cache = self._org_caches.get(slug)
        if (
            org_cache is None
            or not org_cache.is_catalog_checked
            or not org_cache.latest_commit.position
            or org_cache.latest_commit.format < STORAGE_FORMAT
        ):
            return None
        snapshot = ReadTransaction(org_cache, usage)
        snapshot.is_current = False
        return snapshot

    async def write[T](
        self,
        slug: str,
        plan: Callable[[WriteTransaction], Awaitable[T]],
        usage: RequestUsage | None = None,
    ) -> T:
        """Run `plan` in a write transaction as the operator, commit it and return its result."""
        return await self.committer.write_as_operator(await self.begin_read(slug, usage), plan)

    def pop_orgs_needing_maintenance(self) -> list[str]:
        """Return the slugs of the orgs whose indexes were found incomplete since the last call."""
        org_caches = [
            org_cache for org_cache in self._org_caches.values() if org_cache.needs_maintenance
        ]
        for org_cache in org_caches:
            org_cache.needs_maintenance = False
        return [org_cache.slug for org_cache in org_caches]

    async def create_org[T](
        self,
        slug: str,
        data: operations.RecordInput,
        populate: Callable[[WriteTransaction], Awaitable[T]],
    ) -> T:
        """Create an org. The changes that `populate` makes are part of the same commit."""
        org_cache = self.get_org_cache(slug)
        org_type = self.model.org
        patch = validation.parse_input(org_type.input_fields, data, self.limits)
        record = validation.build_document(org_type, patch, {})

        async def plan(transaction: WriteTransaction) -> T:
            if await transaction.load_org():
                raise AlreadyExistsError(f"The org {slug!r} exists already.")
            org = {**record, "id": ORG, "slug": slug}
            await operations.insert_record(transaction, org_type, org)
            add_cursor_secret(transaction)
            transaction.commands.add("HSET", keys.META, keys.STAGE_TIMES_DERIVED, "1")
            index_states = build_state_changes(IndexState.COMPLETE, self.model.indexes.values())
            catalog = await load_catalog(transaction.snapshot)
            transaction.apply_catalog_changes(catalog, index_states)
            result = await populate(transaction)
            await self.redis.call(
                keys.ORG_REGISTRY, ("HSETNX", keys.ORG_REGISTRY, slug, "open"), durable=True
            )
            return result

        (org_state,) = await self.redis.call(keys.ORG_REGISTRY, ("HGET", keys.ORG_REGISTRY, slug))
        if org_state == b"deleting":
            raise AlreadyExistsError(
                f"The org {slug!r} is partially deleted. Run `salesgraph org delete {slug}` first."
            )
        await org_cache.catch_up()
        snapshot = ReadTransaction(org_cache, RequestUsage(None))
        return await self.committer.write_as_operator(snapshot, plan)

    async def ping(self) -> None:
        """Raise `UnavailableError` unless every primary responds."""
        await self.redis.call(keys.ORG_REGISTRY, ("EXISTS", keys.ORG_REGISTRY))
        await self.redis.ping_primaries()

    async def list_slugs(self) -> list[str]:
        (encoded_slugs,) = await self.redis.call(keys.ORG_REGISTRY, ("HKEYS", keys.ORG_REGISTRY))
        return sorted(slug.decode() for slug in encoded_slugs)

    async def delete_org(self, slug: str, is_embedded: bool = False) -> int:
        """Delete every key of an org, and return the number of deleted keys."""
        org_cache = self.get_org_cache(slug)
        head_key = org_cache.head_key
        if slug not in await self.list_slugs():
            raise UnknownOrgError(slug)
        mark_deleting = build_allow_oom_command("HSET", keys.ORG_REGISTRY, slug, "deleting")
        await self.redis.call(keys.ORG_REGISTRY, mark_deleting, durable=True)
        # Without the head key, no request can read the rest of the org.
        (removed_count,) = await self.redis.call(head_key, ("DEL", head_key), durable=True)
        async for key_batch in self.scan_keys(slug):
            unlink = ("UNLINK", *(org_cache.prefix + key for key in key_batch))
            removed_count += (await self.redis.call(head_key, unlink))[0]
        final_commands = [("HDEL", keys.ORG_REGISTRY, slug)]
        if is_embedded:
            final_commands.insert(0, ("SET", keys.ORG_ERASED, secrets.token_hex(8)))
            # Set it again, because an AOF rewrite that began before HDEL would retain the slug.
            final_commands.append(("SET", keys.ORG_ERASED, secrets.token_hex(8)))
        await self.redis.call(keys.ORG_REGISTRY, *final_commands)
        return int(removed_count)

    async def scan_keys(self, slug: str) -> AsyncIterator[list[str]]:
        """Yield an org's keys in batches, possibly with duplicates. It scans the entire server."""
        org_cache = self.get_org_cache(slug)
        cursor = b"0"
        initial_run_id = None
        # SCAN succeeds even while the org's slot is migrating. A command with a key fails.
        slot_check = ("EXISTS", org_cache.prefix + "never")
        while True:
            command = ("SCAN", cursor, "MATCH", org_cache.prefix + "*", "COUNT", 2000)
            _, info, (cursor, encoded_keys) = await self.redis.call(
                org_cache.head_key, slot_check, ("INFO", "server"), command
            )
            (run_id,) = re.findall(rb"run_id:\w+", info) or [b""]
            if initial_run_id not in (None, run_id):
                # A cursor is invalid after a restart or on another server.
                cursor = b"0"
                initial_run_id = None
                continue
            initial_run_id = run_id
            if encoded_keys:
                yield [key[len(org_cache.prefix) :].decode() for key in encoded_keys]
            if cursor == b"0":
                return


def validate_slug(slug: str) -> None:
    if not _SLUG.fullmatch(slug):
        raise BadInputError(
            f"{quote_value(slug)} is not a slug: 1 to 63 of a-z, 0-9 and -, not starting with -."
        )
