"""Runs coroutines concurrently, without an event loop iteration if none of them suspends."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any

# A result, or a coroutine that returns it. A function that usually needs no I/O returns this, so
# that a cache hit costs neither a coroutine nor a task.
type MaybePending[T] = T | Coroutine[Any, Any, T]


async def await_if_pending[T](result: MaybePending[T]) -> T:
    if isinstance(result, Coroutine):
        return await result
    return result


async def gather_eagerly[T](coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Run `coroutines` as eager tasks and return their results in the same order.

    If one raises or the caller is cancelled, the others are cancelled, and they finish before this
    function raises. `asyncio.gather` would leave them running after a failure, and `TaskGroup`
    would wrap the error in a group. Of simultaneous errors, the one with the lowest index is
    raised. An error that a task raises while it is being cancelled replaces the original one.
    """
    if len(coroutines) == 1:
        return [await coroutines[0]]
    loop = asyncio.get_running_loop()
    tasks: list[asyncio.Task[T]] = []
    try:
        is_suspended = False
        for coroutine in coroutines:
            tasks.append(asyncio.Task(coroutine, loop=loop, eager_start=True))
            if tasks[-1].done():
                # Raises the task's error, so that the remaining coroutines never start.
                tasks[-1].result()
            else:
                is_suspended = True
        if is_suspended:
            await _wait_for_completion_or_failure(tasks, loop)
        return [task.result() for task in tasks if task.done()]
    except Exception, asyncio.CancelledError:
        for coroutine in coroutines[len(tasks) :]:
            coroutine.close()
        await _cancel_tasks(tasks)
        raise
    finally:
        # An error's traceback refers to this frame. If the frame referred to the failed task, the
        # cycle would retain the request's data until a full garbage collection.
        tasks.clear()


def _wait_for_completion_or_failure(
    tasks: list[asyncio.Task[Any]], loop: asyncio.AbstractEventLoop
) -> asyncio.Future[None]:
    """Return a future that resolves when all `tasks` have succeeded, or any of them has not.

    `asyncio.wait` with FIRST_EXCEPTION would keep waiting after a task is cancelled.
    """
    waiter: asyncio.Future[None] = loop.create_future()
    pending = {task for task in tasks if not task.done()}

    def handle_done(task: asyncio.Task[Any]) -> None:
        pending.remove(task)
        # Retrieving the exception also stops asyncio from logging it.
        has_failed = task.cancelled() or task.exception() is not None
        if (has_failed or not pending) and not waiter.done():
            waiter.set_result(None)

    for task in pending:
        task.add_done_callback(handle_done)
    return waiter


async def _cancel_tasks(tasks: list[asyncio.Task[Any]]) -> None:
    """Cancel the unfinished `tasks`, wait for them, and raise the first error of their cleanup."""
    cancelled_tasks = [task for task in tasks if task.cancel()]
    if cancelled_tasks:
        for result in await asyncio.gather(*cancelled_tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result
