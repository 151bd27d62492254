"""Counts, on columns, the records whose attribute violates its field definition."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from salesgraph.storage.cache.readers import NestedHashKey
from salesgraph.storage.model import field_values
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.records import ORG, FieldDefinition
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.columnar.columns import BooleanArray, NumericArray, convert_to_mask
from salesgraph.storage.query.columnar.frames import Frame, PartitionFrame, RecordFrame
from salesgraph.storage.query.expressions import Attribute, StoredField
from salesgraph.storage.query.filters.evaluation import load_readable_records
from salesgraph.storage.transactions.read_transaction import ReadTransaction


async def count_invalid_records(
    snapshot: ReadTransaction, access: Access, definitions: Sequence[FieldDefinition]
) -> list[int]:
    """Return, for each of `definitions`, the number of readable records that violate it."""
    attributes_by_type: dict[str, list[Attribute]] = {}
    for definition in definitions:
        attributes_by_type.setdefault(definition.record_type, []).append(
            Attribute((definition.key,))
        )
    record_types = snapshot.model.types_by_enum_name
    frames = {
        type_name: await _open_frame(snapshot, access, record_types[type_name], attributes)
        for type_name, attributes in attributes_by_type.items()
    }
    return [
        await _count_invalid_rows(frames[definition.record_type], definition)
        for definition in definitions
    ]


async def _open_frame(
    snapshot: ReadTransaction, access: Access, record_type: RecordType, attributes: list[Attribute]
) -> Frame:
    if record_type is snapshot.model.org:
        # The org is in no partition's list.
        records = await load_readable_records(snapshot, access, record_type, [ORG])
        return RecordFrame(snapshot, access, record_type, records)
    partitions = access.get_partitions(record_type)
    return await PartitionFrame.open_frame(snapshot, access, record_type, partitions, attributes)


async def _count_invalid_rows(frame: Frame, definition: FieldDefinition) -> int:
    attribute = Attribute((definition.key,))
    cache_key = ("is invalid", definition.type, frozenset(definition.options.by_value))
    codes, is_invalid = await frame.load_derived_array(
        attribute, cache_key, partial(_is_invalid_value, definition), pa.bool_()
    )
    row_mask = await _build_row_mask(frame, codes, is_invalid)
    if definition.is_required or definition.required_from_stage:
        _, is_empty = await frame.load_derived_array(
            attribute, "is empty", field_values.is_empty_value, pa.bool_()
        )
        missing_mask = await _build_row_mask(frame, codes, is_empty)
        if not definition.is_required:
            stage_codes, is_required = await frame.load_derived_array(
                StoredField((frame.record_type.fields["stage"],)),
                ("is required", definition.required_from_stage),
                partial(field_values.is_required_in_stage, definition),
                pa.bool_(),
            )
            missing_mask &= await _build_row_mask(frame, stage_codes, is_required)
        row_mask |= missing_mask
    return int(np.count_nonzero(row_mask))


async def _build_row_mask(frame: Frame, codes: NumericArray, value_mask: pa.Array) -> BooleanArray:
    return await frame.run_computation(len(frame), convert_to_mask(value_mask).take, codes)


def _is_invalid_value(definition: FieldDefinition, value: Any) -> bool:
    # A `NestedHashKey` is a string, but represents an object, which no field type allows.
    if isinstance(value, NestedHashKey):
        return True
    return value is not None and not field_values.is_valid_value(definition, value)
