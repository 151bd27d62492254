"""Chooses the columns of a column snapshot, reads them, and encodes them within a size budget."""

import asyncio
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import ColumnSource
from salesgraph.storage.model import keys
from salesgraph.storage.model.indexes import ATTRIBUTES
from salesgraph.storage.model.records import RESTORED
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.columnar import hash_scans, segments
from salesgraph.storage.query.columnar.columns import Column
from salesgraph.storage.query.columnar.table_loading import (
    get_partition_sources,
    read_missing_columns,
)
from salesgraph.storage.query.columnar.tables import Table
from salesgraph.storage.query.expressions import Attribute, StoredField
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# A column is left out if its values are longer than this on average, in a sample of the rows.
MAX_AVERAGE_VALUE_BYTES = 100
SAMPLE_ROW_COUNT = 50
MAX_ATTRIBUTE_COLUMNS = 12
# A snapshot may use this fraction of its records' memory in Redis. That is at least a fixed
# overhead for each record, plus its values, plus its id in each of its keys and lists.
MAX_MEMORY_RATIO = 0.1
_OVERHEAD_BYTES_PER_RECORD = 280
_ID_COPIES_PER_RECORD = 4


class EncodedTable(NamedTuple):
    """The segments of one snapshot."""

    row_count: int
    ids: bytes
    seqs: bytes
    columns: dict[ColumnSource, bytes]
    omitted_sources: list[ColumnSource]


def get_field_sources(record_type: RecordType) -> list[ColumnSource]:
    """Return the column of each scalar field and reference. A table has its ids separately."""
    expressions = [
        *map(StoredField.from_field_path, record_type.field_paths.values()),
        *(StoredField((reference.field,)) for reference in record_type.references.values()),
    ]
    if record_type.supports_as_of:
        # Every point-in-time read needs this hidden field.
        expressions.append(StoredField((record_type.fields[RESTORED],)))
    sources = [source for expression in expressions for source in expression.column_sources]
    return [source for source in dict.fromkeys(sources) if source != ColumnSource("", "id")]


async def encode_table(
    snapshot: ReadTransaction,
    record_type: RecordType,
    table: Table,
    omitted_sources: list[ColumnSource],
) -> EncodedTable:
    """Encode the fields and common attributes of `table`'s rows, except for `omitted_sources`.

    The columns that `table` lacks are read from the hashes.
    """
    required_sources = get_partition_sources(record_type)
    sample_ids = table.ids[:: max(1, len(table.ids) // SAMPLE_ROW_COUNT)]
    sources = [
        *get_field_sources(record_type),
        *await _find_attribute_sources(snapshot, sample_ids),
    ]
    sources = [source for source in sources if source not in omitted_sources]
    missing_sources = [source for source in sources if source not in table.columns]
    long_sources = await _find_long_columns(snapshot, sample_ids, missing_sources)
    sources = [source for source in sources if source not in long_sources]
    await read_missing_columns(snapshot, table, [*required_sources, *sources])
    table = table.select_columns([*required_sources, *sources])
    omitted_sources = [*omitted_sources, *long_sources]
    return await asyncio.to_thread(_encode_within_budget, table, sources, omitted_sources)


async def _find_attribute_sources(snapshot: ReadTransaction, ids: pa.Array) -> list[ColumnSource]:
    """Return the columns of the commonest top-level attributes of the records `ids`."""
    attribute_keys = [keys.get_nested_key(record_id, ATTRIBUTES) for record_id in ids.to_pylist()]
    hashes = await snapshot.begin_scan().load(readers.FIELDS, attribute_keys)
    name_counts = Counter(name for fields in hashes for name in fields or ())
    return [
        source
        for name, _ in name_counts.most_common(MAX_ATTRIBUTE_COLUMNS)
        for source in Attribute((name,)).column_sources
    ]


async def _find_long_columns(
    snapshot: ReadTransaction, ids: pa.Array, sources: list[ColumnSource]
) -> list[ColumnSource]:
    columns = await hash_scans.read_columns(snapshot, ids, sources)
    return [
        source
        for source, column in columns.items()
        if _sum_value_lengths(column) > MAX_AVERAGE_VALUE_BYTES * len(ids)
    ]


def _encode_within_budget(
    table: Table, optional_sources: list[ColumnSource], omitted_sources: list[ColumnSource]
) -> EncodedTable:
    """Encode `table`, omitting the largest of `optional_sources` until the rest fit the budget."""
    ids, seqs = segments.encode_ids(table.ids), segments.encode_seqs(table.seqs)
    columns = {source: segments.encode_column(column) for source, column in table.columns.items()}
    budget_bytes = MAX_MEMORY_RATIO * _estimate_record_memory(table) - len(ids) - len(seqs)
    for source in sorted(optional_sources, key=lambda source: -len(columns[source])):
        if sum(map(len, columns.values())) <= budget_bytes:
            break
        del columns[source]
        omitted_sources = [*omitted_sources, source]
    return EncodedTable(len(table.seqs), ids, seqs, columns, omitted_sources)


def _estimate_record_memory(table: Table) -> int:
    """Return a lower bound on the memory that the records of `table` use in Redis."""
    size_bytes: int = _OVERHEAD_BYTES_PER_RECORD * len(table.seqs)
    size_bytes += _ID_COPIES_PER_RECORD * table.ids.nbytes
    return size_bytes + sum(map(_sum_value_lengths, table.columns.values()))


def _sum_value_lengths(column: Column) -> int:
    lengths = pc.binary_length(column.dictionary.strings).fill_null(0).to_numpy()
    return int(lengths.take(column.codes).sum(dtype=np.int64))
