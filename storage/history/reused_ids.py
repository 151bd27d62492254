"""Finds the rows of a past frame that must be omitted because another record had their id."""

import numpy as np
import pyarrow.compute as pc

from salesgraph.storage.history import trashed_records
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.history.past_rows import PastRows
from salesgraph.storage.model import keys
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    BooleanArray,
    build_string_array,
    convert_to_mask,
)
from salesgraph.storage.transactions import loading


async def find_imported_copies(rows: PastRows, existed: BooleanArray) -> list[int]:
    """Return the source rows in `existed` with the id and `createdAt` of a record stored earlier.

    An import that recreates a deleted record keeps its `createdAt` and history, so the copy
    appears to exist at the past time too. Until that import, only the original's history applies.
    """
    snapshot, timestamp_us = rows.current.snapshot, rows.timestamp_us
    earlier_deletions: list[RecordKey] = []
    # `seq` is the time at which a record was stored, whatever its `createdAt`.
    if (existed & (rows.seqs > timestamp_us)).any():
        upper_bound = "(" + keys.encode_member(max(0, timestamp_us), "")
        members = await loading.load_member_range(
            snapshot, keys.get_deletions_key(rows.current.record_type), high=upper_bound
        )
        earlier_deletions = list(map(trashed_records.parse_root_key, members))
    rows_by_key = await _find_rows_with_deleted_ids(rows, earlier_deletions)
    keys_by_id: dict[str, list[RecordKey]] = {}
    for key in sorted({*rows_by_key, *earlier_deletions}):
        keys_by_id.setdefault(key.id, []).append(key)
    existing_keys = {key for key, row in rows_by_key.items() if existed[row]}
    duplicates = [
        key
        for id_keys in keys_by_id.values()
        if len(id_keys) > 1 and not existing_keys.isdisjoint(id_keys)
        for key in id_keys
    ]

    copy_rows = []
    # The (id, createdAt) of earlier records: all of them, and those that existed at `timestamp_us`.
    stored_origins: set[tuple[str, int]] = set()
    existing_origins: set[tuple[str, int]] = set()
    for key, record in zip(duplicates, await trashed_records.locate_records(snapshot, duplicates)):
        if record is None:
            continue
        origin = key.id, record.created_at
        if key in existing_keys:
            if origin in (stored_origins if key.seq > timestamp_us else existing_origins):
                copy_rows.append(rows_by_key[key])
            existing_origins.add(origin)
        stored_origins.add(origin)
    return copy_rows


async def find_later_duplicates(rows: PastRows, existed: BooleanArray) -> list[int]:
    """Return the source rows in `existed` with the id of one that was stored earlier."""
    duplicate_rows = []
    seen_ids = set()
    for key, row in sorted((await _find_rows_with_deleted_ids(rows, [])).items()):
        if existed[row]:
            if key.id in seen_ids:
                duplicate_rows.append(row)
            seen_ids.add(key.id)
    return duplicate_rows


async def _find_rows_with_deleted_ids(
    rows: PastRows, other_deletions: list[RecordKey]
) -> dict[RecordKey, int]:
    """Return the source rows that have the id of a deleted row or of one of `other_deletions`."""
    deleted_ids = [trashed.record["id"] for trashed in rows.deleted_records]
    deleted_ids += [key.id for key in other_deletions]
    if not deleted_ids:
        return {}
    cost = HASHING_COST * (len(rows.ids) + len(deleted_ids))
    mask = await rows.current.run_computation(
        cost, pc.is_in, rows.ids, build_string_array(deleted_ids)
    )
    source_rows = np.flatnonzero(convert_to_mask(mask))
    return dict(zip(rows.get_record_keys(source_rows), source_rows.tolist()))
