"""Frames of records as they were at a past time: today's columns, patched from history."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from salesgraph.errors import BadInputError
from salesgraph.limits import RequestUsage
from salesgraph.storage.cache.readers import ColumnSource
from salesgraph.storage.history import reused_ids
from salesgraph.storage.history.past_rows import METADATA_FIELDS, PastRows
from salesgraph.storage.history.past_values import compute_past_strings
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.records import CREATED_BY, CREATED_VIA, Via, get_default_via
from salesgraph.storage.model.types import RecordType, Reference
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    PYTHON_COST,
    BooleanArray,
    BulkConverter,
    Column,
    ColumnDictionary,
    NumericArray,
)
from salesgraph.storage.query.columnar.frames import PartitionFrame
from salesgraph.storage.query.expressions import Attribute, FieldExpression, RootId, StoredField
from salesgraph.storage.transactions.read_transaction import ReadTransaction


class _ExtendedDictionary(ColumnDictionary):
    """A cached dictionary followed by past strings. Arrays derived from the former stay cached."""

    def __init__(self, strings: pa.Array, base: ColumnDictionary) -> None:
        super().__init__(strings)
        self._base = base

    async def compute_derived_array(
        self,
        usage: RequestUsage,
        cache_key: Hashable,
        convert: Callable[[Any], Any],
        type_: pa.DataType,
        bulk_converter: BulkConverter | None = None,
    ) -> pa.Array:
        arguments = usage, cache_key, convert, type_, bulk_converter
        self._derived_arrays.setdefault(
            cache_key, await self._base.compute_derived_array(*arguments)
        )
        return await super().compute_derived_array(*arguments)


class PastFrame(PartitionFrame):
    """The records that the caller may read today, as they were at a past time.

    Its references lead to past frames too, if the target type has `supports_as_of`.
    """

    def __init__(self, rows: PastRows, existed: BooleanArray) -> None:
        current = rows.current
        super().__init__(current.snapshot, current.access, current.record_type, current.partitions)
        self.past_rows = rows
        # For each row of this frame, its source row in `past_rows`.
        self.source_rows: NumericArray = np.flatnonzero(existed)
        self.ids = rows.ids if existed.all() else rows.ids.filter(existed)
        self.seqs = rows.seqs[existed]
        self._columns = {}
        self._target_frames: dict[RecordType, PastFrame] = {}
        self._load_lock = asyncio.Lock()

    async def prefetch_columns(self, expressions: Sequence[FieldExpression]) -> None:
        for expression in expressions:
            require_past_values(expression)
        current = self.past_rows.current
        async with self._load_lock:
            await current.prefetch_columns(expressions)
            for expression in expressions:
                for source in expression.column_sources:
                    if source not in self._columns:
                        self._columns[source] = await self._build_past_column(source)

    async def _build_past_column(self, source: ColumnSource) -> Column:
        codes, base = self.past_rows.current.get_source_column(source)
        strings = await compute_past_strings(self.past_rows, source)

        def patch_column() -> Column:
            past_codes = np.zeros(len(self.past_rows.seqs), codes.dtype)
            past_codes[: len(codes)] = codes
            dictionary = base
            if strings:
                dictionary, patched_codes = base.encode_strings(list(strings.values()))
                past_codes[np.fromiter(strings, np.intp)] = patched_codes
            if dictionary is not base:
                dictionary = _ExtendedDictionary(dictionary.strings, base)
            return Column(past_codes.take(self.source_rows), dictionary)

        cost = 2 * len(codes) + 4 * PYTHON_COST * len(strings)
        if strings:
            cost += HASHING_COST * len(base)
        return await self.run_computation(cost, patch_column)

    async def load_related_frame(
        self, reference: Reference, record_type: RecordType, expressions: Sequence[FieldExpression]
    ) -> PartitionFrame:
        if not record_type.supports_as_of:
            return await super().load_related_frame(reference, record_type, expressions)
        async with self._load_lock:
            if record_type not in self._target_frames:
                self._target_frames[record_type] = await load_past_targets(
                    self.snapshot,
                    self.access,
                    record_type,
                    self.past_rows.timestamp_us,
                    expressions,
                )
        frame = self._target_frames[record_type]
        await frame.prefetch_columns(expressions)
        return frame


def require_past_values(expression: FieldExpression) -> None:
    """Raise `BadInputError` unless the record's own history determines `expression`."""
    if not (type(expression) is StoredField or isinstance(expression, Attribute | RootId)):
        raise BadInputError(f"`{expression.name}` is not supported at a past time.")


async def load_past_rows(
    snapshot: ReadTransaction,
    access: Access,
    record_type: RecordType,
    timestamp_us: int,
    expressions: Sequence[FieldExpression],
) -> PastRows:
    """Return the readable rows of `record_type` at `timestamp_us`, and prefetch `expressions`."""
    for expression in expressions:
        require_past_values(expression)
    metadata = [StoredField((record_type.fields[name],)) for name in METADATA_FIELDS]
    partitions = access.get_partitions(record_type)
    current = await PartitionFrame.open_frame(
        snapshot, access, record_type, partitions, [*metadata, *expressions]
    )
    return await PastRows.load_rows(current, timestamp_us)


async def load_past_targets(
    snapshot: ReadTransaction,
    access: Access,
    record_type: RecordType,
    timestamp_us: int,
    expressions: Sequence[FieldExpression],
) -> PastFrame:
    """Return the records to which a reference could lead at `timestamp_us`, one for each id.

    An imported record can be referenced before its `createdAt`, which is the time of the import if
    the file has none. It then has its earliest known values.
    """
    rows = await load_past_rows(snapshot, access, record_type, timestamp_us, expressions)
    existed = ~(rows.is_created_later | rows.was_trashed)
    if rows.is_created_later.any():
        later = PastFrame(rows, rows.is_created_later)
        fields = later.record_type.fields
        channels, creators = await later.load_columns(
            [StoredField((fields[CREATED_VIA],)), StoredField((fields[CREATED_BY],))]
        )
        is_imported = np.where(
            _match_strings(channels, lambda via: via is None),
            _match_strings(creators, lambda rep_id: get_default_via(rep_id) is Via.IMPORT),
            _match_strings(channels, lambda via: via == Via.IMPORT),
        )
        existed[later.source_rows[is_imported]] = True
    existed[await reused_ids.find_later_duplicates(rows, existed)] = False
    return PastFrame(rows, existed)


def _match_strings(column: Column, predicate: Callable[[str | None], bool]) -> BooleanArray:
    matches = np.array(list(map(predicate, column.dictionary.strings.to_pylist())), bool)
    mask: BooleanArray = matches.take(column.codes)
    return mask
