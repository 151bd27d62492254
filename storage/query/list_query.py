"""The parsed arguments of a list field, and the source of the records that it lists."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from salesgraph.errors import BadInputError, prefix_error_path
from salesgraph.limits import Limits, create_limit_error
from salesgraph.storage.model import keys
from salesgraph.storage.model.types import RecordType, Reference
from salesgraph.storage.query.expressions import Attribute
from salesgraph.storage.query.filters import parser
from salesgraph.storage.query.filters.tree import MATCH_ALL, Filter
from salesgraph.storage.query.ordering.sort_order import (
    DEFAULT_PAGE_SIZE,
    Order,
    PageWindow,
    Sort,
    decode_cursor,
)

# Each attribute sort adds a column to read and a component to every cursor.
MAX_ATTRIBUTE_SORTS = 10


class ListQuery(Struct, frozen=True, gc=False):
    """The validated filter, order and pagination arguments of a list field."""

    record_type: RecordType
    filter: Filter = MATCH_ALL
    order: Order = ()
    window: PageWindow = PageWindow()

    @property
    def needs_records(self) -> bool:
        """Whether selecting the page from a list in creation order requires loading its records."""
        window = self.window
        return self.filter is not MATCH_ALL or bool(self.order or window.low or window.high)


class ListSource(Struct, frozen=True, gc=False):
    """The records in `partitions`, limited to those that refer to `parent_id` if it is set."""

    partitions: tuple[str, ...]
    # The total length of the source's stored lists, before filtering.
    record_count: int
    reference: Reference | None = None
    parent_id: str = ""

    def get_list_keys(self, record_type: RecordType) -> tuple[str, ...]:
        """Return the Redis keys of the lists that contain the source's records."""
        if self.reference:
            return (keys.get_referrers_key(self.reference, self.parent_id),)
        return keys.get_partition_list_keys(self.partitions, record_type)


def resolve_page_size(requested_size: int | None, limits: Limits, argument: str = "first") -> int:
    """Return the validated `requested_size`, or the default page size if it is None."""
    if requested_size is None:
        return min(DEFAULT_PAGE_SIZE, limits.max_page)
    with prefix_error_path(argument):
        if requested_size < 0:
            raise BadInputError(f"`{argument}` cannot be negative, but is {requested_size}.")
        max_page = limits.max_page
        if requested_size > max_page:
            description = f"`{argument}` is {requested_size:,}, but the limit is {max_page:,}"
            raise create_limit_error(description, "max_page", "Request several pages.")
    return requested_size


def resolve_pagination(
    limits: Limits, first: int | None, after: str | None, last: int | None, before: str | None
) -> tuple[int, bool]:
    """Return a connection's page size, and whether pagination is backwards."""
    if last is None:
        backwards = first is None and after is None and before is not None
        return resolve_page_size(first, limits), backwards
    if first is not None:
        raise BadInputError("Give `first` or `last`, not both.", field="last")
    return resolve_page_size(last, limits, "last"), True


def parse_attribute_sorts(items: Sequence[dict[str, Any]], limits: Limits) -> list[Sort]:
    """Parse the items of the `orderByAttributes` argument."""
    with prefix_error_path("orderByAttributes"):
        if len(items) > MAX_ATTRIBUTE_SORTS:
            raise BadInputError(
                f"Order by at most {MAX_ATTRIBUTE_SORTS} attributes, not {len(items)}."
            )
        sorts = []
        for index, item in enumerate(items):
            with prefix_error_path(index, "path"):
                path = parser.parse_attribute_path(item["path"], limits)
            sorts.append(Sort(Attribute(path), item["descending"]))
    return sorts


def parse_list_query(
    record_type: RecordType,
    limits: Limits,
    filter: dict[str, Any] | None = None,
    order: Sequence[Sort] = (),
    first: int | None = None,
    after: str | None = None,
    last: int | None = None,
    before: str | None = None,
) -> ListQuery:
    """Validate a list field's arguments and return them as a `ListQuery`."""
    size, backwards = resolve_pagination(limits, first, after, last, before)
    # Only the first occurrence of a field can affect the order.
    sorts_by_expression: dict[object, Sort] = {}
    for sort in order:
        sorts_by_expression.setdefault(sort.expression, sort)
    order = tuple(sorts_by_expression.values())

    low = None
    high = None
    if after is not None:
        # Appending a zero byte makes the smallest position that is greater than the cursor's.
        low = decode_cursor(record_type, order, after, "after") + b"\0"
    if before is not None:
        high = decode_cursor(record_type, order, before, "before")
    window = PageWindow(size, backwards, low, high)
    return ListQuery(record_type, parser.parse_filter(record_type, filter, limits), order, window)
