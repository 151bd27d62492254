"""The timeouts of a Redis connection, on a fake clock."""

import asyncio
from unittest.mock import Mock

import pytest

from salesgraph.storage.redis.connection import RespConnection

TIMEOUT_SECONDS = 5
PING = ("PING",)


class FakeClockConnection:
    def __init__(self, monkeypatch):
        self.now = 0
        monkeypatch.setattr("salesgraph.storage.redis.connection.monotonic", lambda: self.now)
        self.timers = []
        self.timer_count = 0
        self.connection = RespConnection(Mock(), TIMEOUT_SECONDS)
        create_future = asyncio.get_running_loop().create_future
        self.connection._loop = Mock(call_later=self.add_timer, create_future=create_future)

    def add_timer(self, delay, callback):
        self.timer_count += 1
        self.timers.append((self.now + delay, callback))
        return Mock()

    def send_pipeline(self, command_count=1, block_seconds=0):
        pipeline = self.connection.execute_pipeline([PING] * command_count, block_seconds)
        return asyncio.create_task(pipeline, eager_start=True)

    async def advance_clock(self, now):
        while self.timers and self.timers[0][0] <= now:
            self.now, callback = self.timers.pop(0)
            callback()
        self.now = now
        await asyncio.sleep(0)

    async def receive_reply(self, now):
        await self.advance_clock(now)
        self.connection.data_received(b"+PONG\r\n")
        await asyncio.sleep(0)

    async def assert_timeout(self, task, deadline):
        await self.advance_clock(deadline - 0.5)
        assert not task.done()
        await self.advance_clock(deadline)
        assert isinstance(task.exception(), TimeoutError)


@pytest.mark.parametrize(
    ("command_count", "block_seconds", "reply_times", "deadline"),
    [(1, 0, [], 5), (1, 20, [], 25), (2, 20, [], 5), (3, 0, [4, 8], 13), (2, 20, [4], 29)],
)
def test_timeout_counts_from_the_latest_reply(command_count, block_seconds, reply_times, deadline, monkeypatch):
    async def run_pipeline():
        fake = FakeClockConnection(monkeypatch)
        task = fake.send_pipeline(command_count, block_seconds)
        for reply_time in reply_times:
            await fake.receive_reply(reply_time)
        await fake.assert_timeout(task, deadline)

    asyncio.run(run_pipeline())


@pytest.mark.parametrize(("block_seconds", "reply_time", "start_time"), [(0, 1, 3), (0, 1, 50), (20, 6, 7)])
def test_later_pipeline_has_its_own_full_timeout(block_seconds, reply_time, start_time, monkeypatch):
    async def run_pipelines():
        fake = FakeClockConnection(monkeypatch)
        first_task = fake.send_pipeline(block_seconds=block_seconds)
        await fake.receive_reply(reply_time)
        assert first_task.result() == [b"PONG"]
        await fake.advance_clock(start_time)
        await fake.assert_timeout(fake.send_pipeline(), start_time + TIMEOUT_SECONDS)

    asyncio.run(run_pipelines())


def test_consecutive_pipelines_share_a_timer(monkeypatch):
    async def count_timers():
        fake = FakeClockConnection(monkeypatch)
        for reply_time in range(TIMEOUT_SECONDS):
            task = fake.send_pipeline()
            await fake.receive_reply(reply_time)
            assert task.result() == [b"PONG"]
        return fake.timer_count

    assert asyncio.run(count_timers()) == 1


def test_computation_before_a_call_does_not_shorten_its_timeout_on_uvloop(monkeypatch):
    async def run_pipeline():
        fake = FakeClockConnection(monkeypatch)
        # As in uvloop, the loop's time is that of the start of the iteration.
        fake.connection._loop.time = lambda: iteration_time
        iteration_time, fake.now = 0, 100
        task = fake.send_pipeline()
        iteration_time = 101
        (_, check_progress) = fake.timers.pop()
        check_progress()
        await fake.assert_timeout(task, 100 + TIMEOUT_SECONDS)

    asyncio.run(run_pipeline())
