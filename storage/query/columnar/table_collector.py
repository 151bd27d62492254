"""Collects a table from the commits of a bulk load, which saves reading the hashes back."""

import numpy as np
import pyarrow as pa

from salesgraph.storage.cache.readers import ColumnSource
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.columnar import snapshot_store
from salesgraph.storage.query.columnar.columns import build_string_array
from salesgraph.storage.query.columnar.hash_scans import build_column
from salesgraph.storage.query.columnar.snapshot_encoding import (
    MAX_AVERAGE_VALUE_BYTES,
    get_field_sources,
)
from salesgraph.storage.query.columnar.table_loading import get_partition_sources
from salesgraph.storage.query.columnar.tables import Table, TableKey, apply_change_backlog
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction

_MISSING_HASH: tuple[dict[str, str], None] = {}, None


class TableCollector:
    """The columns of the records that its commits create. No other process may write the type."""

    def __init__(self, record_type: RecordType) -> None:
        self._record_type = record_type
        sources = [*get_partition_sources(record_type), *get_field_sources(record_type)]
        self._chunks: dict[ColumnSource, list[pa.Array]] = {source: [] for source in sources}
        self._ids: list[pa.Array] = []
        self._seqs: list[np.ndarray] = []
        self._commit_timestamp = 0
        self._has_only_creations = True

    def add_commit(self, transaction: WriteTransaction) -> None:
        """Add the records that the committed `transaction` has created."""
        changes = [
            change for change in transaction.changes if change.record_type is self._record_type
        ]
        records = [change.after for change in changes if change.after and not change.before]
        self._has_only_creations &= len(records) == len(changes)
        if not (records and self._has_only_creations):
            return
        ids = [record["id"] for record in records]
        self._ids.append(build_string_array(ids))
        self._seqs.append(np.array([record["seq"] for record in records], np.int64))
        commit_timestamp = transaction.snapshot.at_commit.timestamp
        self._commit_timestamp = max(self._commit_timestamp, commit_timestamp)
        for suffix in {source.suffix for source in self._chunks}:
            get_hash = transaction.new.hashes.get
            hashes = [get_hash(record_id + suffix, _MISSING_HASH)[0] for record_id in ids]
            self._add_hashes(suffix, hashes)

    def _add_hashes(self, suffix: str, hashes: list[dict[str, str]]) -> None:
        stored_names = set[str]().union(*hashes)
        for source in [source for source in self._chunks if source.suffix == suffix]:
            strings = pa.nulls(len(hashes), pa.string())
            if (name := source.field) in stored_names:
                strings = build_string_array([fields.get(name) for fields in hashes])
            self._chunks[source].append(strings)
            if strings.nbytes > MAX_AVERAGE_VALUE_BYTES * len(hashes):
                del self._chunks[source]

    async def build_table(
        self, snapshot: ReadTransaction, table_key: TableKey, shares: tuple[str, ...]
    ) -> Table | None:
        """Return the current table, or None unless the commits have created all of its rows.

        The records of `shares` are read again, since a commit may have shared earlier records.
        """
        lengths = await snapshot_store.count_rows(snapshot, self._record_type, table_key.partitions)
        if not (self._has_only_creations and 0 < sum(lengths) == sum(map(len, self._ids))):
            return None
        commit_timestamps = (str(self._commit_timestamp),) * len(lengths) + ("0",) * len(shares)
        ids, seqs = pa.concat_arrays(self._ids), np.concatenate(self._seqs)
        table = Table(ids, seqs, commit_timestamps, snapshot.org_cache.cache_epoch)
        while self._chunks:
            source, chunks = self._chunks.popitem()
            table.columns[source] = await build_column(
                snapshot.usage, source, pa.concat_arrays(chunks)
            )
        return await apply_change_backlog(snapshot, table_key.add_partitions(shares), table)
