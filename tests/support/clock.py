"""A controlled clock for in-process servers. Use it through the `clock` fixture."""

import time
from datetime import datetime, timedelta

from salesgraph.storage.model import scalars
from salesgraph.storage.redis.clock import Clock
from salesgraph.web import live_queries


class ControlledClock:
    """Determines today's date, record and history timestamps, commit timestamps and token expiry.

    After `set_time` or `advance`, the time is constant until the next call. A commit timestamp is never earlier than
    the real time or the previous commit, so use increasing future times if those matter. Subprocesses, including
    `run_cli`, use the real time.
    """

    def __init__(self, monkeypatch):
        self._timestamp_us = None
        monkeypatch.setattr(Clock, "now", lambda _: self.get_timestamp_us())
        monkeypatch.setattr(scalars, "time_ns", lambda: self.get_timestamp_us() * 1000)
        monkeypatch.setattr(live_queries, "CLOCK_CHECK_SECONDS", 0.01)

    def get_timestamp_us(self):
        return time.time_ns() // 1000 if self._timestamp_us is None else self._timestamp_us

    def set_time(self, instant):
        """Set the time to `instant`, an aware `datetime` or its ISO 8601 text."""
        if isinstance(instant, str):
            instant = datetime.fromisoformat(instant)
        self._timestamp_us = (instant - scalars.EPOCH) // scalars.MICROSECOND

    def advance(self, **duration):
        """Advance the time by `timedelta(**duration)`."""
        self._timestamp_us = self.get_timestamp_us() + timedelta(**duration) // scalars.MICROSECOND
