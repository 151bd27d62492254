"""The clock for stored timestamps: the worker's time, or Redis's if the two differ too much."""

import time
from math import inf
from time import monotonic

from salesgraph.storage.model.traits import Instant
from salesgraph.storage.redis.client import RedisClient

# How long a sample of Redis's clock remains valid.
SYNC_INTERVAL_SECONDS = 10
# A sample lags by its round trip, so the worker's clock is preferred if it is within this.
TOLERANCE_MICROSECONDS = 1_000_000


class Clock:
    """Tracks the clock of the Redis server that owns `key`."""

    def __init__(self, client: RedisClient, key: str) -> None:
        self._client = client
        self._key = key
        self._redis_time_us = 0
        self._synchronized_at = -inf

    @property
    def needs_sync(self) -> bool:
        return monotonic() - self._synchronized_at > SYNC_INTERVAL_SECONDS

    async def synchronize(self) -> None:
        (reply,) = await self._client.call(self._key, ("TIME",))
        seconds, microseconds = reply
        self._redis_time_us = int(seconds) * 1_000_000 + int(microseconds)
        self._synchronized_at = monotonic()

    async def load_time(self) -> Instant:
        """Return `now`, after synchronizing if the last sample is too old."""
        if self.needs_sync:
            await self.synchronize()
        return self.now()

    def now(self) -> Instant:
        """Return the time in microseconds. Until the first `synchronize`, use the local clock."""
        local_time = Instant(time.time_ns() // 1000)
        if not self._redis_time_us:
            return local_time
        redis_time = self._redis_time_us + int((monotonic() - self._synchronized_at) * 1_000_000)
        if abs(local_time - redis_time) < TOLERANCE_MICROSECONDS:
            return local_time
        return Instant(redis_time)
