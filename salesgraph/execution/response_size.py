"""Measures a large response while it is built.

Aliases and cyclic relationships can repeat a value without bound, however few records are read.
"""

import msgspec

from salesgraph.execution.batches import Batch
from salesgraph.limits import RequestUsage

# The size charged for a failed value. Reporting its error costs far more than encoding a value.
_FAILURE_BYTES = 500
_VALUES_PER_CHUNK = 100
# Short chunks are summed up to this size before the limit is checked.
_MAX_UNCOUNTED_BYTES = 2**16
# Processing this many bytes takes about as long as processing one value.
_BYTES_PER_VALUE = 100

# `FAILED` is the only value that needs `enc_hook`.
_encode_json = msgspec.json.Encoder(enc_hook=lambda _: None).encode


def count_rows(batches: list[Batch], usage: RequestUsage) -> None:
    """Count the estimated size of `batches`, to reject an oversized level before resolving it."""
    byte_count = 0
    introspection_value_count = 0
    for batch in batches:
        byte_count += batch.selection.estimated_row_bytes * len(batch.parents)
        if batch.selection.is_introspection:
            introspection_value_count += len(batch.selection.field_plans) * len(batch.parents)
    usage.count_response_bytes(byte_count, introspection_value_count)


async def count_long_values(batches: list[Batch], usage: RequestUsage) -> None:
    """Count the encoded size of the columns that may have long values, and of failed columns."""
    for batch in batches:
        for field_index, field_plan in enumerate(batch.selection.field_plans):
            if batch.errors.get(field_index):
                await _count_bytes(_FAILURE_BYTES * len(batch.parents), usage)
            elif field_plan.may_be_long:
                column = batch.columns.get(field_index) or field_plan.read_column(batch.parents)
                byte_count = 0
                for start in range(0, len(column), _VALUES_PER_CHUNK):
                    byte_count += len(_encode_json(column[start : start + _VALUES_PER_CHUNK]))
                    if byte_count >= _MAX_UNCOUNTED_BYTES:
                        await _count_bytes(byte_count, usage)
                        byte_count = 0
                await _count_bytes(byte_count, usage)


async def _count_bytes(byte_count: int, usage: RequestUsage) -> None:
    usage.count_response_bytes(byte_count)
    await usage.yield_periodically(byte_count // _BYTES_PER_VALUE)
