"""The resolver of `Initiative.timeline`."""

from functools import partial

from salesgraph.concurrency import gather_eagerly
from salesgraph.resolvers.pages import Edge, Page, decode_cursor, encode_cursor
from salesgraph.resolvers.records import Column
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.history import timeline
from salesgraph.storage.history.timeline_index import EventPosition, load_timeline_index
from salesgraph.storage.model.records import Record
from salesgraph.storage.query.list_query import resolve_page_size


async def resolve_timeline(
    state: RequestState,
    initiatives: list[Record],
    first: int | None = None,
    after: str | None = None,
) -> Column:
    page_size = resolve_page_size(first, state.limits)
    older_than = None
    if after is not None:
        older_than = decode_cursor("timeline", tuple[int, int, str, int], after)
    return await gather_eagerly(
        [_load_page(state, initiative, older_than, page_size) for initiative in initiatives]
    )


async def _load_page(
    state: RequestState, initiative: Record, older_than: EventPosition | None, page_size: int
) -> Page:
    snapshot, access = state.snapshot, state.access
    index = await load_timeline_index(snapshot, initiative)
    events = await timeline.load_timeline_events(snapshot, access, index, older_than, page_size + 1)
    edges = [
        Edge(event, encode_cursor("timeline", position)) for event, position in events[:page_size]
    ]
    count_events = partial(timeline.count_timeline_events, snapshot, access, index)
    return Page(edges, len(events) > page_size, older_than is not None, count_events)
