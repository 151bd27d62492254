"""Reads a table's rows from the partitions' lists, and its columns from the records' hashes."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from salesgraph.concurrency import gather_eagerly
from salesgraph.limits import RequestUsage
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import ColumnSource, IndexRead
from salesgraph.storage.model import keys
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    PYTHON_COST,
    Column,
    build_string_array,
    run_computation,
)
from salesgraph.storage.query.columnar.tables import Table, TableKey
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# Each of these reads takes Redis about 3 ms.
MEMBERS_PER_READ = 4000
VALUES_PER_READ = 1500
# Python decodes one reply while Redis works on another.
CONCURRENT_READS = 2


async def read_rows(snapshot: ReadTransaction, table_key: TableKey, lengths: list[int]) -> Table:
    """Read the partitions' lists, which had `lengths`, into a table with no columns."""
    org_cache = snapshot.org_cache
    cache_epoch = org_cache.cache_epoch
    commit_timestamps = (str(org_cache.latest_commit.timestamp),) * len(table_key.partitions)
    list_keys = keys.get_partition_list_keys(table_key.partitions, table_key.record_type)
    snapshot.usage.add_scan_cost(sum(lengths) * PYTHON_COST)

    pending_reads = [
        IndexRead("entries", (key,), ("-", "+"), min(length + 1, MEMBERS_PER_READ))
        for key, length in zip(list_keys, lengths)
        if length
    ]
    ids = [build_string_array([])]
    seqs = [np.empty(0, np.int64)]

    async def read_lists() -> None:
        while pending_reads:
            reads = _pop_read_batch(pending_reads)
            member_lists = await snapshot.begin_scan().load(readers.ENTRIES, reads)
            for read, members in zip(reads, member_lists):
                member_ids = [member[keys.MEMBER_ID_OFFSET :] for member in members]
                member_seqs = [keys.parse_member_seq(member) for member in members]
                ids.append(build_string_array(member_ids))
                seqs.append(np.array(member_seqs, np.int64))
                if len(members) == read.limit:
                    bounds = ("(" + members[-1], "+")
                    pending_reads.append(IndexRead("entries", read.keys, bounds, MEMBERS_PER_READ))

    await gather_eagerly([read_lists() for _ in range(CONCURRENT_READS)])
    return Table(pa.concat_arrays(ids), np.concatenate(seqs), commit_timestamps, cache_epoch)


def _pop_read_batch(pending_reads: list[IndexRead]) -> list[IndexRead]:
    """Pop the reads for one round trip: a slice of one long list, or many short lists."""
    reads = [pending_reads.pop()]
    remaining_count = MEMBERS_PER_READ - reads[0].limit
    while pending_reads and pending_reads[-1].limit <= remaining_count:
        remaining_count -= pending_reads[-1].limit
        reads.append(pending_reads.pop())
    return reads


async def read_columns(
    snapshot: ReadTransaction, ids: pa.Array, sources: Sequence[ColumnSource]
) -> dict[ColumnSource, Column]:
    """Read the column of each of `sources` from the hashes of the records `ids`."""
    snapshot.usage.add_scan_cost(len(ids) * len(sources) * PYTHON_COST)
    sources_by_suffix: dict[str, list[ColumnSource]] = {}
    for source in sources:
        sources_by_suffix.setdefault(source.suffix, []).append(source)
    columns = {}
    for hash_sources in sources_by_suffix.values():
        arrays = await _read_hash_fields(snapshot, ids, hash_sources)
        for source, strings in zip(hash_sources, arrays):
            columns[source] = await build_column(snapshot.usage, source, strings)
    return columns


async def build_column(usage: RequestUsage, source: ColumnSource, strings: pa.Array) -> Column:
    """Return the column of the `strings` that are stored at `source`."""
    if source.default is not None:
        strings = strings.fill_null(source.default)
    cost = 2 * HASHING_COST * len(strings)
    return await run_computation(usage, cost, Column.from_strings, strings)


async def _read_hash_fields(
    snapshot: ReadTransaction, ids: pa.Array, sources: list[ColumnSource]
) -> list[pa.Array]:
    """Return one array for each of `sources`, which must be fields of the same Redis hash."""
    cost_per_record = 1 + sum(2 * source.hash_count - 1 for source in sources)
    batch_size = max(1, 2 * VALUES_PER_READ // cost_per_record)
    base_arguments = (sources[0].suffix, len(sources), *(source.field for source in sources))
    starts: Iterator[int] = iter(range(0, len(ids), batch_size))
    slices: dict[int, list[pa.Array]] = {-1: [build_string_array([]) for _ in sources]}

    async def read_slices() -> None:
        for start in starts:
            batch_ids = ids.slice(start, batch_size).to_pylist()
            read = IndexRead("cells", (), (*base_arguments, *batch_ids), batch_size)
            (field_values,) = await snapshot.begin_scan().load(readers.CELLS, [read])
            slices[start] = [build_string_array(strings) for strings in field_values]

    await gather_eagerly([read_slices() for _ in range(CONCURRENT_READS)])
    ordered_slices = [slices[start] for start in sorted(slices)]
    return [pa.concat_arrays(list(chunks)) for chunks in zip(*ordered_slices)]
