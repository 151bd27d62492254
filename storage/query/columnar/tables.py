"""Tables: the columns of one record type in some partitions, and patches from the sync sets."""

import weakref
from collections.abc import Collection, Sequence
from time import monotonic
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.limits import RequestUsage
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import ChangedRecord, ColumnSource, IndexRead
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import ORG
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    PYTHON_COST,
    BooleanArray,
    Column,
    NumericArray,
    build_string_array,
    convert_to_mask,
    run_computation,
)
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# One read of a backlog has about this many values, and takes Redis about 3 ms.
BACKLOG_VALUES_PER_READ = 3000
# A backlog is applied if it has at most this many changes, or this fraction of the table's rows.
MAX_BACKLOG_CHANGES = 10_000
MAX_BACKLOG_RATIO = 0.05


class Table:
    """The ids, creation sequences and columns of immutable rows. Columns may be added."""

    def __init__(
        self,
        ids: pa.Array,
        seqs: NumericArray,
        commit_timestamps: tuple[str, ...],
        cache_epoch: object,
    ) -> None:
        self.ids = ids
        self.seqs = seqs
        # For each partition, the commit timestamp up to which the table includes every change.
        self.commit_timestamps = commit_timestamps
        # A gap in the commit log starts a new epoch, and older tables may contain lost writes.
        self.cache_epoch = cache_epoch
        # Ordered from least to most recently used.
        self.columns: dict[ColumnSource, Column] = {}
        self.patched_at = monotonic()
        # Concurrent requests, and the fields of one request, all need the same patch. The reference
        # is weak, or a slow request would retain every table created since it began.
        self.last_patch: tuple[list[ChangedRecord], weakref.ref[Table]] | None = None

    @property
    def size_bytes(self) -> int:
        row_bytes = int(self.ids.nbytes) + int(self.seqs.nbytes)
        return row_bytes + sum(column.size_bytes for column in self.columns.values())

    def select_columns(self, sources: Collection[ColumnSource]) -> Table:
        table = Table(self.ids, self.seqs, self.commit_timestamps, self.cache_epoch)
        table.columns = {source: self.columns[source] for source in sources}
        return table

    def select_rows(self, mask: BooleanArray) -> Table:
        if mask.all():
            return self
        ids = self.ids.filter(mask)
        table = Table(ids, self.seqs[mask], self.commit_timestamps, self.cache_epoch)
        table.columns = {
            source: Column(column.codes[mask], column.dictionary).compact_dictionary()
            for source, column in self.columns.items()
        }
        return table


class TableKey(NamedTuple):
    """Identifies a table in the worker's cache."""

    slug: str
    record_type: RecordType
    partitions: tuple[str, ...]

    def add_partitions(self, partitions: tuple[str, ...]) -> TableKey:
        return self._replace(partitions=self.partitions + partitions)


def build_changes_read(
    table_key: TableKey,
    commit_timestamps: Sequence[str],
    sources: Collection[ColumnSource],
    limit: int,
) -> IndexRead:
    """Return a read of `sources` in up to `limit` records changed after `commit_timestamps`."""
    source_arguments = [
        argument for source in sorted(sources) for argument in (source.suffix, source.field)
    ]
    sync_keys = keys.get_sync_keys(table_key.partitions, table_key.record_type)
    return IndexRead("changed", sync_keys, (*commit_timestamps, *source_arguments), limit)


async def apply_change_backlog(
    snapshot: ReadTransaction, table_key: TableKey, table: Table
) -> Table | None:
    """Return `table` with all later changes, read outside `snapshot`, or None for too many."""
    table = table.select_columns(list(table.columns))
    limit = max(1, BACKLOG_VALUES_PER_READ // (len(table.columns) + 3))
    commit_timestamps = list(table.commit_timestamps)
    backlog: list[ChangedRecord] = []
    while len(backlog) <= max(MAX_BACKLOG_CHANGES, MAX_BACKLOG_RATIO * len(table.seqs)):
        read = build_changes_read(table_key, commit_timestamps, table.columns, limit)
        (changes,) = await snapshot.begin_scan().load(readers.CHANGED, [read])
        backlog += changes
        if not backlog:
            return table
        if len(changes) < limit:
            return await apply_changes(snapshot.usage, table_key, table, backlog)
        for change in changes:
            commit_timestamps[change.key_index] = change.commit_timestamp
    return None


async def apply_changes(
    usage: RequestUsage, table_key: TableKey, table: Table, changes: list[ChangedRecord]
) -> Table:
    """Return a copy of `table` with `changes`, which have a value for each of its columns."""
    column_count = len(table.columns)
    cost = len(table.seqs) * (HASHING_COST + column_count)
    cost += len(changes) * PYTHON_COST * (1 + column_count)
    partitions = set(table_key.partitions)
    return await run_computation(usage, cost, _build_patched_table, table, changes, partitions)


def _build_patched_table(table: Table, changes: list[ChangedRecord], partitions: set[str]) -> Table:
    """Return a copy of `table` without the changed rows, plus those now in `partitions`."""
    commit_timestamps = list(table.commit_timestamps)
    current_rows = {}
    for change in changes:
        commit_timestamps[change.key_index] = change.commit_timestamp
        is_in_partitions = (change.partition or ORG) in partitions or change.share in partitions
        if change.seq is not None and is_in_partitions:
            current_rows[change.id] = change
        else:
            current_rows.pop(change.id, None)
    changed_ids = build_string_array([change.id for change in changes])
    retained_mask = ~convert_to_mask(pc.is_in(table.ids, changed_ids))
    added_ids = build_string_array(list(current_rows))
    added_seqs = np.array([change.seq for change in current_rows.values()], np.int64)
    ids = pa.concat_arrays([table.ids.filter(retained_mask), added_ids])
    seqs = np.concatenate([table.seqs[retained_mask], added_seqs])
    patched_table = Table(ids, seqs, tuple(commit_timestamps), table.cache_epoch)
    source_indexes = {source: index for index, source in enumerate(sorted(table.columns))}
    for source, column in table.columns.items():
        strings = [
            change.encoded_values[source_indexes[source]] for change in current_rows.values()
        ]
        strings = [source.default if string is None else string for string in strings]
        patched_table.columns[source] = column.apply_patch(retained_mask, strings)
    return patched_table
