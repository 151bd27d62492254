"""Frames: the records of one type as numbered rows, whose columns are loaded on demand."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.storage.cache.readers import ColumnSource, get_reader
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import RecordType, Reference
from salesgraph.storage.query.columnar.child_maximums import MaximumColumn, compute_maximum_column
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    STRINGS_PER_YIELD,
    BulkConverter,
    Column,
    ColumnDictionary,
    NumericArray,
    build_string_array,
    run_computation,
)
from salesgraph.storage.query.columnar.root_rows import compute_root_rows
from salesgraph.storage.query.columnar.table_reader import TableReader
from salesgraph.storage.query.columnar.tables import TableKey
from salesgraph.storage.query.expressions import ChildMaximum, FieldExpression, RootId, StoredField
from salesgraph.storage.transactions.read_transaction import ReadTransaction


class Frame(ABC):
    """The rows that a filter, sort or aggregation operates on, and access to their columns."""

    ids: pa.Array
    # Each row's creation sequence number.
    seqs: NumericArray

    def __init__(self, snapshot: ReadTransaction, access: Access, record_type: RecordType) -> None:
        self.snapshot = snapshot
        self.access = access
        self.record_type = record_type

    def __len__(self) -> int:
        return len(self.seqs)

    @abstractmethod
    async def load_columns(self, expressions: Sequence[FieldExpression]) -> list[Column]:
        """Return the column of each of `expressions`, reading the missing ones in one batch."""

    @abstractmethod
    async def load_target_frame(
        self, reference: Reference, expressions: Sequence[FieldExpression] = ()
    ) -> Frame:
        """Return a frame with all targets of `reference`, and prefetch `expressions` in it."""

    async def load_column(self, expression: FieldExpression) -> Column:
        (column,) = await self.load_columns([expression])
        return column

    async def load_derived_array(
        self,
        expression: FieldExpression,
        cache_key: Hashable,
        convert: Callable[[Any], Any],
        type_: pa.DataType,
        bulk_converter: BulkConverter | None = None,
    ) -> tuple[NumericArray, pa.Array]:
        """Return the column's codes, and `convert` of each value in its dictionary, including null.

        The result is cached with the column under `cache_key`, which must identify `convert`.
        `bulk_converter` must give the same results as `convert`.
        """
        codes, dictionary = await self.load_column(expression)
        convert_string = build_string_converter(expression, convert)
        derived_array = await dictionary.compute_derived_array(
            self.snapshot.usage, cache_key, convert_string, type_, bulk_converter
        )
        return codes, derived_array

    async def run_computation[T](self, cost: int, function: Callable[..., T], *arguments: Any) -> T:
        return await run_computation(self.snapshot.usage, cost, function, *arguments)


def build_string_converter[T](
    expression: FieldExpression, convert: Callable[[Any], T]
) -> Callable[[str | None], T]:
    """Wrap `convert`, a function of `expression`'s values, to accept their encoded strings."""
    decode_value = expression.decode_value
    return lambda string: convert(None if string is None else decode_value(string))


class PartitionFrame(Frame):
    """All the records in some partitions, backed by the worker's cached tables."""

    @classmethod
    async def open_frame(
        cls,
        snapshot: ReadTransaction,
        access: Access,
        record_type: RecordType,
        partitions: Sequence[str],
        expressions: Sequence[FieldExpression] = (),
    ) -> PartitionFrame:
        """Return a frame of the records in `partitions`, with `expressions` prefetched."""
        frame = cls(snapshot, access, record_type, tuple(sorted(partitions)))
        await frame._read_table(expressions)
        return frame

    def __init__(
        self,
        snapshot: ReadTransaction,
        access: Access,
        record_type: RecordType,
        partitions: tuple[str, ...],
    ) -> None:
        super().__init__(snapshot, access, record_type)
        self.partitions = partitions
        table_key = TableKey(snapshot.org_cache.slug, record_type, partitions)
        if table_key not in snapshot.retry_state:
            snapshot.retry_state[table_key] = TableReader(table_key)
        self._reader: TableReader = snapshot.retry_state[table_key]
        self._computed_columns: dict[FieldExpression, Column] = {}
        self._maximum_columns: dict[ChildMaximum, MaximumColumn] = {}

    async def _read_table(self, expressions: Sequence[FieldExpression]) -> None:
        table = await self._reader.read_table(self.snapshot, _collect_column_sources(expressions))
        self.ids = table.ids
        self.seqs = table.seqs
        self._columns = dict(table.columns)

    async def prefetch_columns(self, expressions: Sequence[FieldExpression]) -> None:
        """Read the columns of `expressions` in one batch, unless all are already loaded."""
        for expression in expressions:
            for source in expression.column_sources:
                if source not in self._columns:
                    await self._read_table(expressions)
                    return

    async def load_columns(self, expressions: Sequence[FieldExpression]) -> list[Column]:
        await self.prefetch_columns(expressions)
        return [await self._resolve_column(expression) for expression in expressions]

    def get_source_column(self, source: ColumnSource) -> Column:
        """Return the column of `source`, which must have been prefetched."""
        return self._columns[source]

    async def _resolve_column(self, expression: FieldExpression) -> Column:
        if isinstance(expression, StoredField) and expression.inputs:
            if expression not in self._computed_columns:
                column = await self._compute_days_between(*expression.inputs)
                self._computed_columns[expression] = column
            return self._computed_columns[expression]
        if isinstance(expression, RootId):
            if expression not in self._computed_columns:
                ids, parents = await self.load_columns(
                    [expression.id_field, expression.parent_field]
                )
                root_rows = await compute_root_rows(self.snapshot.usage, self.ids, parents)
                # Sharing the dictionary of `id` also shares its cached labels.
                self._computed_columns[expression] = Column(
                    ids.codes.take(root_rows), ids.dictionary
                )
            return self._computed_columns[expression]
        if isinstance(expression, ChildMaximum):
            if expression not in self._maximum_columns:
                await self._compute_maximum_column(expression)
            return self._maximum_columns[expression].column
        (source,) = expression.column_sources
        return self._columns[source]

    async def _compute_maximum_column(self, expression: ChildMaximum) -> None:
        reference, field = expression.get_child_field(self.record_type)
        inputs = [StoredField((reference.field,)), StoredField((field,))]
        children = await self.load_related_frame(reference, reference.source, inputs)
        parents, values = await children.load_columns(inputs)
        table_cache = self.snapshot.org_cache.cache_memory.tables
        previous = table_cache.get((self._reader.table_key, expression))
        maximums = await compute_maximum_column(
            self.snapshot.usage, self.ids, parents, values, previous
        )
        # Concurrent fields of a request must use the same codes.
        self._maximum_columns.setdefault(expression, maximums)
        self._cache_maximum_column(expression)

    def _cache_maximum_column(self, expression: ChildMaximum) -> None:
        maximums = self._maximum_columns[expression]
        table_cache = self.snapshot.org_cache.cache_memory.tables
        table_cache.put((self._reader.table_key, expression), maximums, maximums.column.size_bytes)

    async def _compute_days_between(
        self, start_field: FieldExpression, end_field: FieldExpression
    ) -> Column:
        start_codes, start_days = await load_day_ordinals(self, start_field)
        end_codes, end_days = await load_day_ordinals(self, end_field)

        def subtract_days() -> Column:
            days = pc.subtract(end_days.take(end_codes), start_days.take(start_codes))
            encoded = pc.dictionary_encode(days, null_encoding="encode")
            strings = encoded.dictionary.cast(pa.string())
            return Column(encoded.indices.to_numpy(), ColumnDictionary(strings))

        return await self.run_computation(2 * HASHING_COST * len(self), subtract_days)

    async def load_derived_array(
        self,
        expression: FieldExpression,
        cache_key: Hashable,
        convert: Callable[[Any], Any],
        type_: pa.DataType,
        bulk_converter: BulkConverter | None = None,
    ) -> tuple[NumericArray, pa.Array]:
        _, dictionary = await self.load_column(expression)
        is_new = not dictionary.has_derived_array(cache_key)
        result = await super().load_derived_array(
            expression, cache_key, convert, type_, bulk_converter
        )
        if is_new and isinstance(expression, ChildMaximum):
            self._cache_maximum_column(expression)
        elif is_new:
            self._reader.update_cached_size(self.snapshot)
        return result

    async def load_target_frame(
        self, reference: Reference, expressions: Sequence[FieldExpression] = ()
    ) -> Frame:
        return await self.load_related_frame(reference, reference.target, expressions)

    async def load_related_frame(
        self, reference: Reference, record_type: RecordType, expressions: Sequence[FieldExpression]
    ) -> PartitionFrame:
        """Return a frame of the readable records at the `record_type` end of `reference`."""
        partitions = self.access.get_partitions(record_type)
        if reference.kind is ReferenceKind.PARENT:
            partitions = self.partitions
        return await self.open_frame(
            self.snapshot, self.access, record_type, partitions, expressions
        )


def _collect_column_sources(expressions: Sequence[FieldExpression]) -> list[ColumnSource]:
    return list(
        dict.fromkeys(source for expression in expressions for source in expression.column_sources)
    )


async def load_day_ordinals(
    frame: Frame, expression: FieldExpression
) -> tuple[NumericArray, pa.Array]:
    """Return the codes of a date column, and the ordinal of each date in its dictionary."""
    return await frame.load_derived_array(expression, "day number", _get_day_ordinal, pa.int32())


def _get_day_ordinal(day: date | None) -> int | None:
    if day is None:
        return None
    return day.toordinal()


class RecordFrame(Frame):
    """A frame of records that are already loaded."""

    def __init__(
        self,
        snapshot: ReadTransaction,
        access: Access,
        record_type: RecordType,
        records: Sequence[Record],
    ) -> None:
        super().__init__(snapshot, access, record_type)
        self.records = records
        self.ids = build_string_array([record.id for record in records])
        self.seqs = np.array([record.seq for record in records], np.int64)
        self._columns: dict[FieldExpression, Column] = {}

    async def load_columns(self, expressions: Sequence[FieldExpression]) -> list[Column]:
        for expression in expressions:
            if expression not in self._columns:
                values = await expression.load_values(self.snapshot, self.records)
                strings = []
                for start in range(0, len(values), STRINGS_PER_YIELD):
                    batch = values[start : start + STRINGS_PER_YIELD]
                    strings += [
                        None if value is None else expression.encode_value(value) for value in batch
                    ]
                    await self.snapshot.usage.yield_periodically(len(batch))
                self._columns[expression] = Column.from_strings(build_string_array(strings))
        return [self._columns[expression] for expression in expressions]

    async def load_target_frame(
        self, reference: Reference, expressions: Sequence[FieldExpression] = ()
    ) -> Frame:
        column = await self.load_column(StoredField((reference.field,)))
        ids = column.dictionary.strings.drop_null().to_pylist()
        self.snapshot.usage.count_distinct_records(ids)
        records = await self.snapshot.load(get_reader(reference.target), ids)
        targets = [record for record in records if record]
        return RecordFrame(self.snapshot, self.access, reference.target, targets)
