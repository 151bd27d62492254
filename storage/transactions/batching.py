"""Batches that are bounded by bytes as well as by count, for transfers and maintenance.

The size of stored values is unknown until they are read. So each batch runs with a `BatchUsage`,
which aborts it once it reads or would commit too much, and `BatchSizer` retries with fewer items.
A batch must therefore have no side effect before its last read and its commit.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from salesgraph.limits import RequestUsage

# The total size of the input items of one batch, if the caller can measure them.
MAX_BATCH_BYTES = 2**20
# The bytes that one batch may read.
MAX_READ_BYTES = 8 * 2**20
# The cost of one commit: its bytes, plus the byte equivalents of its commands and arguments.
MAX_COMMIT_COST = 5 * 2**19
COST_PER_COMMAND = 500
COST_PER_ARGUMENT = 100
# A batch is sized for this fraction of the limits, so that few batches are aborted.
TARGET_UTILIZATION = 0.75
# The factor by which the batch size may grow after a batch, and shrinks after an aborted read.
RESIZE_FACTOR = 4


def take_batch[Item](
    items: Iterator[Item], max_count: int, get_size: Callable[[Item], int] | None = None
) -> list[Item]:
    """Return up to `max_count` of `items`, ending with the one that reaches `MAX_BATCH_BYTES`."""
    if get_size is None:
        return list(islice(items, max_count))
    batch = []
    byte_count = 0
    for item in islice(items, max_count):
        batch.append(item)
        byte_count += get_size(item)
        if byte_count >= MAX_BATCH_BYTES:
            break
    return batch


class BatchTooLargeError(Exception):
    """Aborts a batch. It is not an `ApiError`, which a batch may report as one item's error."""


class BatchUsage(RequestUsage):
    """The resource counters of one batch. A single item cannot be split, so it has no limit."""

    __slots__ = ("_is_enforced", "shared_read_depth", "utilization")

    def __init__(self, is_enforced: bool) -> None:
        super().__init__(None)
        self._is_enforced = is_enforced
        self.shared_read_depth = 0
        # The largest fraction of a limit that the batch has used, or is estimated to need.
        self.utilization = 0.0

    def count_bytes_read(self, byte_count: int) -> None:
        if self.shared_read_depth:
            return
        self.bytes_read += byte_count
        self.utilization = max(self.utilization, self.bytes_read / MAX_READ_BYTES)
        if self._is_enforced and self.bytes_read > MAX_READ_BYTES:
            self.utilization = max(self.utilization, RESIZE_FACTOR * TARGET_UTILIZATION)
            raise BatchTooLargeError

    def check_commit_size(self, commands: list[list[str]]) -> None:
        cost = (
            sum(map(len, map("".join, commands)))
            + COST_PER_ARGUMENT * sum(map(len, commands))
            + COST_PER_COMMAND * len(commands)
        )
        self.utilization = max(self.utilization, cost / MAX_COMMIT_COST)
        if self._is_enforced and cost > MAX_COMMIT_COST:
            raise BatchTooLargeError
        # From here on the batch may have been committed, so it must not be aborted.
        self._is_enforced = False


@contextmanager
def exclude_shared_reads(usage: RequestUsage) -> Iterator[None]:
    """Exclude reads, such as a scan, that a smaller batch would repeat in full."""
    if not isinstance(usage, BatchUsage):
        yield
        return
    usage.shared_read_depth += 1
    try:
        yield
    finally:
        usage.shared_read_depth -= 1


class BatchSizer:
    """Adapts the number of items per batch, up to `max_size`, to the bytes that they use."""

    def __init__(
        self,
        max_size: int,
        usage_type: type[BatchUsage] = BatchUsage,
        initial_size: int | None = None,
    ) -> None:
        self.size = min(initial_size or max_size, max_size)
        self._max_size = max_size
        self._usage_type = usage_type

    async def run_batch[Result](
        self, process: Callable[[int, RequestUsage], Awaitable[Result]]
    ) -> Result:
        """Return `process(size, usage)`, which selects up to `size` items and reads with `usage`.

        It is called again with a smaller `size` if it exceeds the limits.
        """
        while True:
            size = self.size
            usage = self._usage_type(is_enforced=size > 1)
            try:
                return await process(size, usage)
            except BatchTooLargeError:
                continue
            finally:
                self._resize(size, usage)

    async def process_items[Item, Result](
        self,
        items: Iterable[Item],
        process: Callable[[list[Item], RequestUsage], Awaitable[Result]],
        get_size: Callable[[Item], int] | None = None,
    ) -> AsyncIterator[Result]:
        """Yield `process(batch, usage)` for consecutive batches of `items`.

        `process` must read with `usage`. A batch that exceeds the limits is split. Concurrent calls
        may share one iterator as `items`.
        """
        iterator = iter(items)
        # The items of aborted batches that have not been retried yet.
        pending: list[Item] = []
        while pending := pending or take_batch(iterator, self.size, get_size):
            batch = pending[: self.size]
            usage = self._usage_type(is_enforced=len(batch) > 1)
            try:
                result = await process(batch, usage)
            except BatchTooLargeError:
                continue
            finally:
                self._resize(len(batch), usage)
            del pending[: len(batch)]
            yield result

    def _resize(self, item_count: int, usage: BatchUsage) -> None:
        """Set `size` from the `usage` of a batch of `item_count` items."""
        size = min(self._max_size, RESIZE_FACTOR * self.size)
        if usage.utilization:
            size = min(size, int(item_count * TARGET_UTILIZATION / usage.utilization))
        self.size = max(1, size)
