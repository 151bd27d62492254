"""Ranges of lists and indexes: building them for a comparison, counting them and reading them."""

from collections.abc import Sequence
from typing import NamedTuple

from salesgraph.concurrency import gather_eagerly
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.model import indexes, keys, sort_keys
from salesgraph.storage.model.traits import Tags
from salesgraph.storage.query.expressions import Attribute, StoredField
from salesgraph.storage.query.filters import conditions
from salesgraph.storage.query.filters.tree import Comparison, Operator
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# Sorts after every other character, as "\n" sorts after the tab that terminates a sort key.
_MAX_CHARACTER = "\U0010ffff"


class IndexRange(NamedTuple):
    """A lexicographic range of a Redis sorted set. If `low` is None, all of an unsorted set."""

    key: str
    low: str | None = "-"
    high: str = "+"


class IndexLookup(NamedTuple):
    """The index ranges that match a comparison. Their keys have no partition prefix yet."""

    ranges: list[IndexRange]
    # Whether `ranges` contain only matching records, each exactly once.
    is_exact: bool
    # Ranges of further records that may match, which the index cannot decide.
    uncertain_ranges: Sequence[IndexRange] = ()


def build_equality_range(index_name: str, sort_key: str) -> IndexRange:
    """Return the range of the index entries whose sort key is `sort_key`."""
    return IndexRange(index_name, f"[{sort_key}\t", f"({sort_key}\n")


def build_prefix_range(index_name: str, prefix: str) -> IndexRange:
    """Return the range of the index entries that start with `prefix`."""
    return IndexRange(index_name, f"[{prefix}", f"({prefix}{_MAX_CHARACTER}{_MAX_CHARACTER}")


def _build_bounded_range(index_name: str, comparison: Comparison) -> IndexRange:
    lower_bounds = []
    upper_bounds = []
    for operator_name, sort_key in conditions.get_sort_key_bounds(comparison):
        # A tab sorts just before the entries with this sort key, and a newline just after them.
        bound = sort_key + ("\t" if operator_name in ("gte", "lt") else "\n")
        if operator_name in ("gt", "gte"):
            lower_bounds.append(bound)
        else:
            upper_bounds.append(bound)
    return IndexRange(index_name, "[" + max(lower_bounds), "(" + min(upper_bounds))


def plan_lookup(comparison: Comparison) -> IndexLookup | None:
    """Return the index ranges for `comparison`, or None if its index cannot evaluate it."""
    if isinstance(comparison.expression, Attribute):
        path = comparison.expression.path
        # Paths inside an array are not indexed, so any record with an array on the path may match.
        ancestor_indexes = [
            keys.get_attribute_index_name(path[:depth]) for depth in range(1, len(path))
        ]
        lookup = _plan_attribute_lookup(keys.get_attribute_index_name(path), comparison)
        array_ranges = [build_equality_range(name, indexes.ARRAY) for name in ancestor_indexes]
        return lookup._replace(uncertain_ranges=array_ranges)
    if isinstance(comparison.expression, StoredField):
        return _plan_field_lookup(comparison.expression, comparison)
    return None


def _plan_attribute_lookup(index_name: str, comparison: Comparison) -> IndexLookup:
    match comparison.operator:
        case Operator.IN:
            index_ranges = [build_equality_range(index_name, key) for key in comparison.operand]
            return IndexLookup(index_ranges, is_exact=True)
        case Operator.HAS:
            index_ranges = [
                build_equality_range(index_name, indexes.ELEMENT + sort_key)
                for sort_key in comparison.operand
            ]
            return IndexLookup(index_ranges, is_exact=len(index_ranges) == 1)
        case Operator.RANGE:
            return IndexLookup([_build_bounded_range(index_name, comparison)], is_exact=True)
        case Operator.PRESENT:
            type_prefixes = ("b", "n", indexes.CONTAINER, "s")
            index_ranges = [build_prefix_range(index_name, prefix) for prefix in type_prefixes]
            return IndexLookup(index_ranges, is_exact=True)
    # The attribute index is case-sensitive, so any string may match a case-insensitive operator.
    return IndexLookup([build_prefix_range(index_name, "s")], is_exact=False)


def _plan_field_lookup(expression: StoredField, comparison: Comparison) -> IndexLookup | None:
    index_name = expression.name
    field = expression.field
    if field.scalar.has_low_cardinality:
        if comparison.operator is not (Operator.HAS if field.type is Tags else Operator.IN):
            return None
        set_ranges = [
            IndexRange(keys.get_value_index_name(index_name, value), None)
            for value in comparison.operand
        ]
        is_exact = comparison.operator is Operator.IN or len(set_ranges) == 1
        return IndexLookup(set_ranges, is_exact)
    match comparison.operator:
        case Operator.IN | Operator.IN_IGNORE_CASE | Operator.IN_FOLDED:
            operand_keys = {expression.get_sort_key(value) for value in comparison.operand}
            index_ranges = [build_equality_range(index_name, sort_key) for sort_key in operand_keys]
            # A string index ignores both case and accents, so its matches are only candidates.
            return IndexLookup(index_ranges, is_exact=field.type is not str)
        case Operator.RANGE:
            return IndexLookup([_build_bounded_range(index_name, comparison)], is_exact=True)
        case Operator.STARTS_WITH:
            prefix = sort_keys.encode_text(comparison.operand)
            return IndexLookup([build_prefix_range(index_name, prefix)], is_exact=True)
        case Operator.PRESENT:
            return IndexLookup([IndexRange(index_name, "-", "(" + sort_keys.NULL)], is_exact=True)
    return None


async def count_range_members(
    snapshot: ReadTransaction, index_ranges: Sequence[IndexRange]
) -> list[int]:
    """Return the size of each of `index_ranges`. Sorted and unsorted sets must not be mixed."""
    if index_ranges and index_ranges[0].low is None:
        reads = [IndexRead("size", (index_range.key,)) for index_range in index_ranges]
        return await snapshot.load(readers.SIZE, reads)
    reads = [
        IndexRead("count", (index_range.key,), (index_range.low or "-", index_range.high))
        for index_range in index_ranges
    ]
    return await snapshot.load(readers.COUNT, reads)


async def sum_list_lengths(snapshot: ReadTransaction, list_keys: tuple[str, ...]) -> int:
    """Return the total length of the lists at `list_keys`."""

    async def sum_counts() -> int:
        return sum(await count_range_members(snapshot, [IndexRange(key) for key in list_keys]))

    return await snapshot.get_or_compute(IndexRead("total", list_keys), sum_counts, lambda _: 0)


async def load_range_members(
    snapshot: ReadTransaction, index_range: IndexRange, count: int
) -> list[str]:
    """Return all members of `index_range`. `count` is its approximate size."""
    # Rounding up to a power of two keeps the read's cache key stable when `count` changes slightly.
    limit = min(readers.MAX_MEMBERS_PER_READ, 1 << count.bit_length())
    if index_range.low is not None:
        read = IndexRead("entries", (index_range.key,), (index_range.low, index_range.high), limit)
        range_members: list[str] = (await snapshot.load(readers.ENTRIES, [read]))[0]
        if len(range_members) < limit:
            return range_members
        low = "(" + range_members[-1]
        next_members = await loading.load_member_range(
            snapshot, index_range.key, low, index_range.high
        )
        return range_members + next_members
    range_members = []
    cursor = "0"
    while True:
        read = IndexRead("members", (index_range.key,), (cursor,), limit)
        ((cursor, batch),) = await snapshot.load(readers.MEMBERS, [read])
        range_members += batch or ()
        if cursor == "0":
            return range_members


async def load_all_members(
    snapshot: ReadTransaction, index_ranges: Sequence[IndexRange], range_counts: Sequence[int]
) -> list[str]:
    """Return the members of all `index_ranges`, whose sizes are `range_counts`."""
    pending_reads = [
        load_range_members(snapshot, index_range, count)
        for index_range, count in zip(index_ranges, range_counts)
        if count
    ]
    member_lists = await gather_eagerly(pending_reads)
    return [member for range_members in member_lists for member in range_members]


async def load_record_ids(
    snapshot: ReadTransaction, index_ranges: Sequence[IndexRange], range_counts: Sequence[int]
) -> list[str]:
    """Return the distinct ids of the records in `index_ranges`."""
    range_members = await load_all_members(snapshot, index_ranges, range_counts)
    return list(dict.fromkeys(parse_record_id(member) for member in range_members))


def parse_record_id(member: str) -> str:
    """Return the record id at the end of an index member or index entry."""
    return member.rpartition(" ")[2]
