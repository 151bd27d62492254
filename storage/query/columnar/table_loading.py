"""Loads the rows and columns that a worker has not cached: from a column snapshot, or else hashes.

A snapshot has the rows of all partitions, so that it serves every caller. Loading selects the
caller's rows, and patches in the changes since the snapshot was built.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.concurrency import gather_eagerly
from salesgraph.storage.cache.readers import ColumnSource
from salesgraph.storage.model.records import PARTITION, SHARE
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.columnar import hash_scans, segments, snapshot_store
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    PYTHON_COST,
    Column,
    build_string_array,
    convert_to_mask,
    run_computation,
)
from salesgraph.storage.query.columnar.snapshot_store import Manifest
from salesgraph.storage.query.columnar.tables import Table, TableKey, apply_change_backlog
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# Loading this many rows of a snapshot takes as long as reading one row from its hash.
SNAPSHOT_ROWS_PER_HASH = 40


def get_partition_sources(record_type: RecordType) -> list[ColumnSource]:
    """Return the columns that determine which partitions list a record of `record_type`."""
    sources = []
    if record_type.is_private:
        sources.append(ColumnSource("", PARTITION))
    if record_type.is_shareable:
        sources.append(ColumnSource("", SHARE))
    return sources


async def load_table(
    snapshot: ReadTransaction, table_key: TableKey, sources: Collection[ColumnSource]
) -> Table:
    """Return a table with the columns of `sources`. It is not yet consistent with `snapshot`."""
    lengths = await snapshot_store.count_rows(snapshot, table_key.record_type, table_key.partitions)
    table = None
    if manifest := await _find_manifest(snapshot, table_key, sum(lengths)):
        table = await load_snapshot_table(snapshot, table_key, manifest, sources)
    if table is None:
        # Reject a scan that would exceed the limit before it starts.
        snapshot.usage.check_scan_cost(sum(lengths) * (1 + len(sources)) * PYTHON_COST)
        table = await hash_scans.read_rows(snapshot, table_key, lengths)
    await read_missing_columns(snapshot, table, sources)
    return table


async def add_columns(
    snapshot: ReadTransaction, table_key: TableKey, table: Table, sources: Collection[ColumnSource]
) -> None:
    """Add the missing columns of `sources` to `table`, without changing its rows.

    Each value is at least as recent as the table, so the table's patch also corrects it.
    """
    missing_sources = [source for source in sources if source not in table.columns]
    if not missing_sources:
        return
    manifest = await _find_manifest(snapshot, table_key, len(table.seqs))
    if manifest and not dict(manifest.columns).keys().isdisjoint(missing_sources):
        current_table = await load_snapshot_table(snapshot, table_key, manifest, missing_sources)
        # A row that it lacks has changed since `table`, so that any of its values will do.
        if current_table and len(current_table.seqs):
            cost = 2 * HASHING_COST * len(table.seqs)
            table.columns |= await run_computation(
                snapshot.usage, cost, _align_columns, current_table, table.ids
            )
    await read_missing_columns(snapshot, table, sources)


async def read_missing_columns(
    snapshot: ReadTransaction, table: Table, sources: Collection[ColumnSource]
) -> None:
    missing_sources = [source for source in dict.fromkeys(sources) if source not in table.columns]
    table.columns |= await hash_scans.read_columns(snapshot, table.ids, missing_sources)


def _align_columns(table: Table, ids: pa.Array) -> dict[ColumnSource, Column]:
    """Return the columns of `table` with a row for each of `ids`. An unknown id gets row 0."""
    if table.ids.equals(ids):
        return table.columns
    rows = pc.index_in(ids, table.ids).fill_null(0).to_numpy()
    return {
        source: Column(column.codes.take(rows), column.dictionary)
        for source, column in table.columns.items()
    }


async def _find_manifest(
    snapshot: ReadTransaction, table_key: TableKey, row_count: int
) -> Manifest | None:
    """Return the snapshot's manifest, if loading it is faster than reading `row_count` hashes."""
    if row_count < snapshot_store.MIN_SNAPSHOT_ROWS:
        return None
    manifest = await snapshot_store.load_manifest(snapshot, table_key.record_type)
    if manifest is None or manifest.row_count > SNAPSHOT_ROWS_PER_HASH * row_count:
        return None
    return manifest


async def load_snapshot_table(
    snapshot: ReadTransaction,
    table_key: TableKey,
    manifest: Manifest,
    sources: Collection[ColumnSource],
) -> Table | None:
    """Return a current table with those of `sources` that the snapshot has, or None on failure."""
    cache_epoch = snapshot.org_cache.cache_epoch
    segments_by_source = dict(manifest.columns)
    partition_sources = get_partition_sources(table_key.record_type)
    if not segments_by_source.keys() >= set(partition_sources):
        # A process with another model built it.
        return None
    stored_sources = [source for source in sources if source in segments_by_source]
    loaded_sources = list(dict.fromkeys([*partition_sources, *stored_sources]))
    encoded_segments = await snapshot_store.load_segments(
        snapshot,
        table_key.record_type,
        manifest,
        [manifest.ids, manifest.seqs, *map(segments_by_source.__getitem__, loaded_sources)],
    )
    if encoded_segments is None:
        return None
    decoders: list[Callable[[bytes], Any]] = [segments.decode_ids, segments.decode_seqs]
    decoders += [segments.decode_column] * len(loaded_sources)
    cost = HASHING_COST * manifest.row_count
    ids, seqs, *columns = await gather_eagerly(
        [
            run_computation(snapshot.usage, cost, decode, encoded)
            for decode, encoded in zip(decoders, encoded_segments)
        ]
    )
    commit_timestamps = (str(manifest.commit_timestamp),) * len(table_key.partitions)
    table = Table(ids, seqs, commit_timestamps, cache_epoch)
    table.columns = dict(zip(loaded_sources, columns))
    if partition_sources:
        table = await run_computation(snapshot.usage, cost, _select_partitions, table, table_key)
    table = table.select_columns(stored_sources)
    return await apply_change_backlog(snapshot, table_key, table)


def _select_partitions(table: Table, table_key: TableKey) -> Table:
    """Return the rows of `table` that one of the partitions of `table_key` lists."""
    partitions = build_string_array(table_key.partitions)
    mask = np.zeros(len(table.seqs), bool)
    for source in get_partition_sources(table_key.record_type):
        codes, dictionary = table.columns[source]
        value_mask = convert_to_mask(pc.is_in(dictionary.strings, partitions))
        if value_mask.all():
            return table
        mask |= value_mask.take(codes)
    return table.select_rows(mask)
