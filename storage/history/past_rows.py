"""Determines which records existed at a past time, and the old values of those that changed since.

Rows are numbered as in the current frame, followed by the records that were deleted since. These
numbers are called source rows.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from salesgraph.storage.history import entries, history_tails, trashed_records, undo
from salesgraph.storage.history.entries import HistoryEntry, RecordKey
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import RESTORED
from salesgraph.storage.query.columnar.columns import (
    PYTHON_COST,
    BooleanArray,
    BulkConverter,
    NumericArray,
    build_string_array,
    convert_to_mask,
)
from salesgraph.storage.query.columnar.frames import PartitionFrame
from salesgraph.storage.query.expressions import StoredField
from salesgraph.storage.transactions import loading

# Python yields to the event loop after this many histories, or this much of their JSON.
HISTORIES_PER_YIELD = 250
BYTES_PER_YIELD = 50_000
# The scan cost of decoding and replaying one history.
HISTORY_COST = 10 * PYTHON_COST
# The fields that determine whether a record existed at a time, and whether it has changed since.
METADATA_FIELDS = ("createdAt", "updatedAt", "version", RESTORED)

_INTEGER_CONVERTER = BulkConverter(
    lambda strings: convert_to_mask(strings.is_valid()), lambda strings: strings.cast(pa.int64())
)


class PastRows:
    """The rows of `current` and the records deleted since `timestamp_us`, with their changes."""

    def __init__(self, current: PartitionFrame, timestamp_us: int) -> None:
        self.current = current
        self.timestamp_us = timestamp_us
        self.deleted_records: list[TrashedRecord] = []
        # For each source row, its id and creation sequence number.
        self.ids = current.ids
        self.seqs = current.seqs
        # For each source row, whether it had not been created yet, and whether it was in the trash.
        self.is_created_later: BooleanArray = np.zeros(0, bool)
        self.was_trashed: BooleanArray = np.zeros(0, bool)
        # By source row, the past version of each record that has a later history entry.
        self.past_versions: dict[int, int] = {}
        # By field path and source row: the ordinal of its first later change, and the old value.
        self.first_changes: dict[str, dict[int, tuple[int, Any]]] = defaultdict(dict)
        self._versions: NumericArray = np.zeros(0, np.int64)
        self._has_been_deleted: BooleanArray = np.zeros(0, bool)

    @classmethod
    async def load_rows(cls, current: PartitionFrame, timestamp_us: int) -> PastRows:
        rows = cls(current, timestamp_us)
        await rows._load_deleted_records()
        await rows._replay_histories(await rows._find_changed_rows())
        return rows

    def get_record_keys(self, source_rows: Sequence[int] | NumericArray) -> list[RecordKey]:
        indexes = np.asarray(source_rows, np.intp)
        return list(map(RecordKey, self.ids.take(indexes).to_pylist(), self.seqs[indexes].tolist()))

    async def _load_deleted_records(self) -> None:
        """Append the records deleted since `timestamp_us` that the caller may see."""
        snapshot, record_type = self.current.snapshot, self.current.record_type
        lower_bound = "[" + keys.encode_member(max(0, self.timestamp_us), "")
        members = await loading.load_member_range(
            snapshot, keys.get_deletions_key(record_type), lower_bound
        )
        for start in range(0, len(members), HISTORIES_PER_YIELD):
            batch = members[start : start + HISTORIES_PER_YIELD]
            root_keys = list(map(trashed_records.parse_root_key, batch))
            for trashed in await trashed_records.load_trashed(snapshot, root_keys):
                if trashed and (
                    not record_type.is_private
                    or await trashed_records.can_restore(snapshot, self.current.access, trashed)
                ):
                    self.deleted_records.append(trashed)
            await snapshot.usage.yield_to_event_loop()
        if self.deleted_records:
            deleted_ids = [trashed.record["id"] for trashed in self.deleted_records]
            self.ids = pa.concat_arrays([self.ids, build_string_array(deleted_ids)])
            self.seqs = np.append(
                self.seqs, [trashed.record["seq"] for trashed in self.deleted_records]
            )

    async def _find_changed_rows(self) -> NumericArray:
        """Return the source rows that may have a history entry after `timestamp_us`.

        The sync sets would also list every record that an import or a restore has loaded since.
        """
        created_at, updated_at, self._versions, restored = [
            await self._load_integers(name) for name in METADATA_FIELDS
        ]
        deleted_created_at = np.array(
            [trashed.created_at for trashed in self.deleted_records], np.int64
        )
        is_deleted = np.ones(len(self.deleted_records), bool)

        def select_rows() -> NumericArray:
            # `createdAt` has millisecond precision. `seq` is exact, except in an imported record.
            creation_times = np.append(created_at, deleted_created_at)
            offsets = self.seqs - creation_times
            creation_times = np.where((offsets >= 0) & (offsets < 1000), self.seqs, creation_times)
            self.is_created_later = creation_times > self.timestamp_us
            self.was_trashed = np.append(np.zeros(len(self.current), bool), is_deleted)
            self._has_been_deleted = np.append(restored != 0, is_deleted)
            is_updated = (updated_at + 999 > self.timestamp_us) & (self._versions > 1)
            return np.flatnonzero(self._has_been_deleted | np.append(is_updated, is_deleted))

        return await self.current.run_computation(4 * len(self.seqs), select_rows)

    async def _load_integers(self, field_name: str) -> NumericArray:
        """Return the current values of an integer or Boolean field, with 0 for null."""
        field = self.current.record_type.fields[field_name]
        codes, integers = await self.current.load_derived_array(
            StoredField((field,)),
            "integer or zero",
            lambda value: int(value or 0),
            pa.int64(),
            None if field.type is bool else _INTEGER_CONVERTER,
        )
        values: NumericArray = await self.current.run_computation(
            len(codes), integers.to_numpy().take, codes
        )
        return values

    async def _replay_histories(self, changed_rows: NumericArray) -> None:
        first_changes = self.first_changes
        ordinal = 0
        async for histories in self.iter_history_batches(changed_rows):
            for row, history in histories:
                later_entries = history[undo.count_entries_until(history, self.timestamp_us) :]
                if not later_entries:
                    continue
                self.was_trashed[row] = later_entries[0].action is entries.Action.RESTORED
                self.past_versions[row] = later_entries[0].version
                for entry in later_entries:
                    for path, old_value, _ in entry.changes:
                        ordinal += 1
                        first_changes[path].setdefault(row, (ordinal, old_value))

    async def iter_history_batches(
        self, source_rows: NumericArray, *, is_full: bool = False
    ) -> AsyncIterator[list[tuple[int, list[HistoryEntry]]]]:
        """Yield each of `source_rows` with the entries that undo its later changes, or with all."""
        snapshot = self.current.snapshot
        snapshot.usage.add_scan_cost(HISTORY_COST * len(source_rows))
        has_been_deleted = self._has_been_deleted[source_rows]
        bulk_rows = source_rows[~has_been_deleted]
        other_rows: list[int] = source_rows[has_been_deleted].tolist()
        history_keys: list[str] = []
        for start in range(0, len(bulk_rows), history_tails.LOOKUPS_PER_YIELD):
            batch = bulk_rows[start : start + history_tails.LOOKUPS_PER_YIELD]
            ids, seqs = self.ids.take(batch).to_pylist(), self.seqs[batch].tolist()
            history_keys += map(keys.get_history_key, ids, seqs)
            await snapshot.usage.yield_to_event_loop()
        versions = self._versions[bulk_rows].tolist()
        after = 0 if is_full else max(0, self.timestamp_us)
        tails = await history_tails.load_encoded_tails(snapshot, history_keys, versions, after)
        histories: list[tuple[int, list[HistoryEntry]]] = []
        byte_count = 0
        for row, version, tail in zip(bulk_rows.tolist(), versions, tails):
            if tail is None:
                other_rows.append(row)
                continue
            histories.append((row, history_tails.decode_tail(tail, version)))
            byte_count += len(tail)
            if len(histories) == HISTORIES_PER_YIELD or byte_count >= BYTES_PER_YIELD:
                yield histories
                histories, byte_count = [], 0
                await snapshot.usage.yield_to_event_loop()
        if histories:
            yield histories

        # These histories are long, or a version does not identify them, so they have no tail.
        for start in range(0, len(other_rows), HISTORIES_PER_YIELD):
            rows = other_rows[start : start + HISTORIES_PER_YIELD]
            record_keys = self.get_record_keys(rows)
            if is_full:
                entry_lists = await entries.load_histories(snapshot, record_keys)
            else:
                entry_lists = await entries.load_undo_entries(
                    snapshot, record_keys, self.timestamp_us
                )
            yield list(zip(rows, entry_lists))
            await snapshot.usage.yield_to_event_loop()
