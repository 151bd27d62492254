"""The ASGI application factory for `serve` workers, including process-wide tuning."""

import gc
import json
import logging
import multiprocessing
import os
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from threading import Thread

from starlette.types import ASGIApp

from salesgraph.app_loader import SERVED_REDIS_ENV_VAR, load_graph
from salesgraph.errors import UnavailableError
from salesgraph.graph import SalesGraph
from salesgraph.mcp.endpoint import McpEndpoint
from salesgraph.web.app import create_app
from salesgraph.web.metrics import MULTIPROCESS_DIRECTORY_ENV_VAR

logger = logging.getLogger("salesgraph.redis")

MALLOC_MMAP_THRESHOLD_BYTES = 16 * 2**20


def create_worker_app() -> ASGIApp:
    """Create the worker's application, and tune the garbage collector and the allocator."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        watcher = Thread(
            target=_stop_on_parent_exit, args=(parent,), name="parent-watcher", daemon=True
        )
        watcher.start()
    graph = load_graph()
    graph.settings = graph.settings.model_copy(update=json.loads(os.environ[SERVED_REDIS_ENV_VAR]))
    service = graph.service
    service.metrics.multiprocess_directory = os.environ.get(MULTIPROCESS_DIRECTORY_ENV_VAR)
    service.compiler.planner.garbage_tracker.collect_garbage = gc.collect
    app = create_app(service, partial(_run_lifespan, graph), McpEndpoint(service))
    # The schema is never freed, and records and rows have no cycles, so collection gains little.
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)
    # Freeing a block of this size makes glibc reuse heap memory for smaller blocks (see mallopt).
    # Otherwise a scan spends half of its time on page faults for its short-lived arrays.
    bytes(MALLOC_MMAP_THRESHOLD_BYTES)
    return app


@asynccontextmanager
async def _run_lifespan(graph: SalesGraph, app: object) -> AsyncIterator[None]:
    """Run the graph's lifespan. A child process exits for a restart if Redis is unavailable."""
    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(graph.lifespan())
        except UnavailableError as error:
            if multiprocessing.parent_process() is None:
                raise
            # uvicorn restarts a worker that exits, but stops all workers if one fails its startup.
            logger.warning("A worker could not start, and will be restarted. %s", error)
            os._exit(1)
        yield


def _stop_on_parent_exit(parent: BaseProcess) -> None:
    """Terminate this worker when `parent` exits.

    A parent that receives SIGKILL cannot stop its workers, which would keep the port bound.
    """
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
