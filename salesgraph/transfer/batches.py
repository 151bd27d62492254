"""Writes any number of items with one commit per batch. Used by both `import` and `feed`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager

from salesgraph.errors import LimitExceededError
from salesgraph.limits import RequestUsage
from salesgraph.storage.database import Database
from salesgraph.storage.model.access_policy import OPERATOR
from salesgraph.storage.transactions.batching import BatchSizer, BatchUsage, take_batch
from salesgraph.storage.transactions.catalog import load_catalog
from salesgraph.storage.transactions.write_transaction import WriteTransaction

BATCH_SIZE = 500
# Every concurrent writer starts at this size, before the cost of an item is known.
INITIAL_BATCH_SIZE = 150
# Python plans one batch while Redis applies another.
CONCURRENT_WRITERS = 4
# The time allowed for the previous batch's commit to be written to the socket.
COMMIT_SEND_DELAY_SECONDS = 0.001


def split_into_batches[Item](
    items: Iterable[Item], batch_size: int, get_size: Callable[[Item], int] | None = None
) -> Iterator[list[Item]]:
    """Yield lists of up to `batch_size` items. With `get_size`, they are also bounded by bytes."""
    iterator = iter(items)
    while batch := take_batch(iterator, batch_size, get_size):
        yield batch


class _NonYieldingUsage(BatchUsage):
    """Never yields to the event loop, because a CLI command has no concurrent requests."""

    async def yield_to_event_loop(self) -> None:
        pass


class BatchWriter[Item, Result](ABC):
    """Base class for batched writes. A subclass implements `plan_batch` and `on_batch_written`.

    With `dry_run`, every batch is planned and none is committed.
    """

    def __init__(self, database: Database, slug: str, dry_run: bool = False) -> None:
        self.database = database
        self.slug = slug
        self.dry_run = dry_run
        self.batch_size = BATCH_SIZE
        # If False, only `batch_size` and the limits of a write bound a batch.
        self.is_bounded_by_bytes = True
        self._compute_lock = asyncio.Lock()

    @abstractmethod
    async def plan_batch(self, transaction: WriteTransaction, batch: list[Item]) -> Result:
        """Add the changes for `batch` to `transaction`. Called again after a write conflict."""

    @abstractmethod
    def on_batch_written(self, batch: list[Item], result: Result) -> None:
        """Handle the `result` of the attempt that was committed. Called once per batch."""

    def on_commit(self, transaction: WriteTransaction) -> None:  # noqa: B027
        """Inspect a `transaction` that has just been committed."""

    def get_item_size(self, item: Item) -> int:
        """Return the approximate size of `item` in bytes, to bound the memory of a batch."""
        return 0

    def on_item_too_large(self, item: Item, error: LimitExceededError) -> None:
        """Handle an `item` that exceeds the limits of a commit by itself. Raises by default."""
        raise error

    @asynccontextmanager
    async def acquire_compute_lock(self, transaction: WriteTransaction) -> AsyncIterator[None]:
        """Serialize the final, CPU-bound phase of `plan_batch`, after all of its reads.

        Batches that compute concurrently also commit together, which leaves Python and Redis
        alternately idle. With the lock, one batch's commit is sent before the next batch computes.
        """
        # Building the commit would otherwise await the catalog, and let the next batch start.
        await load_catalog(transaction.snapshot)
        async with self._compute_lock:
            await asyncio.sleep(COMMIT_SEND_DELAY_SECONDS)
            yield

    async def write_items(self, items: Iterable[Item], sequential: bool) -> None:
        """Write `items` in batches. Pass `sequential` if a batch may depend on an earlier one."""
        if not self.is_bounded_by_bytes:
            for batch in split_into_batches(items, self.batch_size):
                await self._write_or_bisect(batch, _NonYieldingUsage(is_enforced=False))
            return
        sizer = BatchSizer(self.batch_size, _NonYieldingUsage, INITIAL_BATCH_SIZE)
        iterator = iter(items)

        async def write_batches() -> None:
            async for _ in sizer.process_items(iterator, self._write_or_bisect, self.get_item_size):
                pass

        writer_count = 1 if sequential else CONCURRENT_WRITERS
        await asyncio.gather(*(write_batches() for _ in range(writer_count)))

    async def _write_or_bisect(self, batch: list[Item], usage: RequestUsage) -> None:
        """Commit `batch`, splitting it in half recursively if it exceeds the limits of a commit.

        That can happen when deleting customers cascades to their contacts, for example.
        """
        try:
            result = await self._commit_batch(batch, usage)
        except LimitExceededError as error:
            if len(batch) == 1:
                self.on_item_too_large(batch[0], error)
                return
            middle = len(batch) // 2
            # Once a half is committed, the batch must not be aborted and retried as a whole.
            for half in batch[:middle], batch[middle:]:
                await self._write_or_bisect(half, _NonYieldingUsage(is_enforced=False))
        else:
            self.on_batch_written(batch, result)

    async def _commit_batch(self, batch: list[Item], usage: RequestUsage) -> Result:
        snapshot = await self.database.begin_read(self.slug, usage)
        if self.dry_run:
            return await snapshot.run_in_snapshot(
                lambda: self.plan_batch(WriteTransaction(snapshot, OPERATOR), batch)
            )

        async def plan(transaction: WriteTransaction) -> tuple[WriteTransaction, Result]:
            return transaction, await self.plan_batch(transaction, batch)

        transaction, result = await self.database.committer.write_as_operator(snapshot, plan)
        self.on_commit(transaction)
        return result
