"""Caches encoded responses by caller, query and variables, until a key that they read is written.

Read transactions are validated by the same rule, so a cached response is never stale and needs no
TTL. Its dependency keys include those read during authentication, so a token revocation or a
visibility change also invalidates it. Live queries watch the same keys to know when to run again.
A response that depends on today's date also expires at the org's next midnight.
"""

import asyncio
from collections.abc import Hashable

import msgspec

from salesgraph.auth.authentication import Credential
from salesgraph.execution.documents import BoundOperation
from salesgraph.execution.operations import Response, execute_operation
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.cache.memory import SizedLruCache
from salesgraph.storage.cache.org_cache import OrgCache
from salesgraph.storage.model.scalars import get_current_instant
from salesgraph.web.compression import compress_body
from salesgraph.web.requests import ResponseCacheKey, encode_message

# The estimated memory used by each dependency key, and by the credential in a cache key.
_BYTES_PER_KEY = 72
_BYTES_PER_CREDENTIAL = 1000


class CachedResponse(msgspec.Struct, weakref=True):
    """A query's response, with its caller and the keys whose writes invalidate it."""

    # `response["data"]` is already encoded as JSON.
    response: Response
    org_cache: OrgCache
    credential: Credential
    rep_id: str
    expires_at: int | None
    # The org's next midnight if the response depends on today's date, and otherwise None.
    valid_until_us: int | None
    # The response is valid from this commit until one of `dependency_keys` is written.
    commit_sequence: int
    dependency_keys: tuple[str, ...]
    # The gzipped response body. It is empty until a client requests compression.
    compressed_body: bytes = b""

    def is_valid(self) -> bool:
        """Return whether the response is valid at the newest commit that the worker has seen.

        If so, advance `commit_sequence` to that commit.
        """
        if self.org_cache.has_written(self.dependency_keys, self.commit_sequence):
            return False
        if self.valid_until_us is not None and self.valid_until_us <= self.org_cache.clock.now():
            return False
        self.commit_sequence = self.org_cache.latest_commit.sequence
        return True


class SingleFlight:
    """Tracks in-flight queries, so that an identical request can wait and share the response."""

    def __init__(self) -> None:
        self._completion_events: dict[Hashable, asyncio.Event | None] = {}

    async def wait_for_execution(self, key: Hashable, state: RequestState) -> bool:
        """Wait for the in-flight execution of `key`, and return whether there was one.

        After waiting, authenticate the caller again, as of the end of that execution.
        """
        if key not in self._completion_events:
            return False
        completed = self._completion_events[key] or asyncio.Event()
        self._completion_events[key] = completed
        await completed.wait()
        org_cache = state.snapshot.org_cache
        org_cache.redis.raise_if_timed_out(org_cache.head_key)
        await state.authenticate_in_snapshot()
        return True

    async def compute_response(
        self, key: Hashable, operation: BoundOperation, state: RequestState
    ) -> CachedResponse:
        """Execute `operation`, then wake the requests that are waiting for `key`."""
        self._completion_events.setdefault(key, None)
        try:
            response = await execute_operation(operation, state)
        finally:
            completed = self._completion_events.pop(key, None)
            if completed:
                completed.set()
        if response["data"] is not None:
            response["data"] = msgspec.Raw(encode_message(response["data"]))
        caller_fields = state.credential, str(state.rep_id), state.expires_at
        snapshot = state.snapshot
        return CachedResponse(
            response,
            snapshot.org_cache,
            *caller_fields,
            snapshot.valid_until_us,
            *state.get_dependencies(),
        )


class ResponseCache:
    """A worker's cache of query responses. Concurrent identical misses share one execution."""

    def __init__(self, lru_cache: SizedLruCache) -> None:
        self._lru_cache = lru_cache
        self._single_flight = SingleFlight()

    async def get_valid_response(self, key: ResponseCacheKey) -> CachedResponse | None:
        """Return the cached response if it reflects every write that any worker acknowledged."""
        cached: CachedResponse | None = self._lru_cache.get(key)
        if cached is None or not cached.is_valid():
            return None
        await cached.org_cache.catch_up()
        if cached.valid_until_us is not None and cached.org_cache.clock.needs_sync:
            await cached.org_cache.clock.synchronize()
        has_expired = cached.expires_at is not None and cached.expires_at <= get_current_instant()
        if has_expired or not cached.is_valid():
            return None
        return cached

    async def execute_query(
        self, key: ResponseCacheKey, operation: BoundOperation, state: RequestState
    ) -> Response:
        """Execute a query after a cache miss. Return a shallow copy, which the caller may edit."""
        if await self._single_flight.wait_for_execution(key, state):
            cached = await self.get_valid_response(key)
            if cached:
                return cached.response.copy()
        cached = await self._single_flight.compute_response(key, operation, state)
        response = cached.response
        if state.is_cacheable and "errors" not in response:
            self._lru_cache.put(key, cached, _estimate_size_bytes(key, cached))
        return response.copy()

    async def compress_response(
        self, key: ResponseCacheKey, response: Response, body: bytes
    ) -> bytes:
        """Return the gzipped `body`, caching it because compression dominates a hit's cost."""
        cached: CachedResponse | None = self._lru_cache.get(key)
        if cached is None or cached.response != response:
            return await compress_body(body)
        if not cached.compressed_body:
            cached.compressed_body = await compress_body(body)
            if self._lru_cache.get(key) is cached:
                self._lru_cache.put(key, cached, _estimate_size_bytes(key, cached))
        return cached.compressed_body


def _estimate_size_bytes(key: ResponseCacheKey, cached: CachedResponse) -> int:
    byte_count = len(cached.response["data"]) + len(cached.compressed_body)
    byte_count += len(key.query_source) + len(key.variables)
    if isinstance(key.credential, str):
        # The raw Authorization header, which a client may pad to any length.
        byte_count += len(key.credential)
    return byte_count + _BYTES_PER_CREDENTIAL + _BYTES_PER_KEY * len(cached.dependency_keys)
