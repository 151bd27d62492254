"""Live queries: sends a query's response, and sends it again whenever it changes."""

import asyncio
from collections.abc import AsyncGenerator, Hashable
from contextlib import closing, suppress
from time import monotonic
from weakref import WeakValueDictionary

from salesgraph.errors import BadInputError, UnavailableError
from salesgraph.execution.arguments import RAW_VARIABLES_KEY
from salesgraph.execution.documents import BoundOperation
from salesgraph.execution.operations import Response
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.cache.commit_watcher import KeyWatch
from salesgraph.storage.model.scalars import encode_json
from salesgraph.web.response_cache import CachedResponse, SingleFlight
from salesgraph.web.subscriptions import SubscriberGroup

# A burst of writes is considered finished after this long without a commit.
DEBOUNCE_SECONDS = 0.015
# Debouncing delays a response by at most the larger of this duration and the query's execution
# time multiplied by the factor.
MAX_DEBOUNCE_SECONDS = 0.06
MAX_DEBOUNCE_FACTOR = 4
# Timers use the monotonic clock, which ignores a suspended host or an adjusted system clock. So a
# query that depends on today's date compares the time with midnight at least this often.
CLOCK_CHECK_SECONDS = 10.0


class LiveQueryRunner:
    """Runs a worker's live queries, sharing one execution among a rep's identical queries."""

    def __init__(self) -> None:
        # A rep's identical queries share a response for as long as any of them references it.
        self._shared_responses = WeakValueDictionary[Hashable, CachedResponse]()
        self._single_flight = SingleFlight()

    async def stream_responses(
        self, subscribers: SubscriberGroup, operation: BoundOperation, state: RequestState
    ) -> AsyncGenerator[Response]:
        """Yield the response each time it changes, and stop after one whose `data` is null.

        The next response is computed only after the caller has consumed the previous one.
        """
        if operation.variant.has_user_fields:
            raise BadInputError(
                "`live` cannot detect changes to a field that the server's own code resolves. "
                "Select that field in a query."
            )
        state.is_live = True
        selection_key = operation.variant, encode_json(operation.variables[RAW_VARIABLES_KEY])
        last_content = None
        await state.snapshot.org_cache.catch_up()
        with closing(KeyWatch(subscribers.watcher)) as watch:
            while True:
                async with subscribers.live_semaphore:
                    state.begin_event()
                    started_at = monotonic()
                    cached = await self._get_response(selection_key, operation, state)
                    execution_seconds = monotonic() - started_at
                # A shared response may be from a later commit than this caller's authentication.
                commit_sequence = min(cached.commit_sequence, state.snapshot.at_commit.sequence)
                state.end_event()
                response = cached.response
                if response["data"] is None:
                    yield response
                    return
                watch.watch_keys(cached.dependency_keys, commit_sequence)
                content = response["data"], [error.message for error in response.get("errors", ())]
                if content != last_content:
                    last_content = content
                    yield response
                await _wait_for_invalidation(watch, cached.valid_until_us, state.expires_at)
                timeout_seconds = max(MAX_DEBOUNCE_SECONDS, MAX_DEBOUNCE_FACTOR * execution_seconds)
                await _debounce_commits(watch, timeout_seconds)

    async def _get_response(
        self, selection_key: Hashable, operation: BoundOperation, state: RequestState
    ) -> CachedResponse:
        await state.authenticate_in_snapshot()
        # `viewerCanUpdate` and `viewerCanDelete` differ between a rep's tokens.
        token_rights = state.read_only, state.access.write_types
        key = state.snapshot.org_cache, state.rep_id, token_rights, selection_key
        await self._single_flight.wait_for_execution(key, state)
        cached = self._shared_responses.get(key)
        # The email of an OIDC credential may have been reassigned to another rep in the meantime.
        if cached is None or cached.rep_id != state.rep_id or not cached.is_valid():
            cached = await self._single_flight.compute_response(key, operation, state)
            if "errors" not in cached.response:
                self._shared_responses[key] = cached
        return cached


async def _wait_for_invalidation(
    watch: KeyWatch, valid_until_us: int | None, token_expires_at: int | None
) -> None:
    """Wait until a watched key is written, `valid_until_us` is reached or the token expires."""
    if valid_until_us is None:
        return await watch.wait(token_expires_at)
    clock = watch.watcher.org_cache.clock
    while (remaining_us := valid_until_us - clock.now()) > 0:
        with suppress(TimeoutError):
            async with asyncio.timeout(min(remaining_us / 1e6 + 0.002, CLOCK_CHECK_SECONDS)):
                return await watch.wait(token_expires_at)
        if clock.needs_sync:
            # `watch` ends the subscription if an outage lasts.
            with suppress(UnavailableError):
                await clock.synchronize()


async def _debounce_commits(watch: KeyWatch, timeout_seconds: float) -> None:
    deadline = monotonic() + timeout_seconds
    while watch.changed.is_set() and monotonic() < deadline:
        watch.changed.clear()
        await asyncio.sleep(DEBOUNCE_SECONDS)
