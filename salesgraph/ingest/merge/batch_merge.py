"""Load the histories that a batch of rows needs, and store each record's `FeedState`."""

from collections.abc import Sequence
from typing import Any

from salesgraph.errors import ApiError
from salesgraph.ingest.mapping.fields import DELETED
from salesgraph.ingest.mapping.inputs import Change, clear_empty_objects
from salesgraph.ingest.mapping.table import Table
from salesgraph.ingest.merge.record_history import RecordHistory, Writer
from salesgraph.ingest.merge.row_merge import RowMerge
from salesgraph.storage.history import entries, feed_state
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.history.feed_state import FeedState
from salesgraph.storage.model import salesforce_ids, validation
from salesgraph.storage.model.records import (
    CREATED_VIA,
    FEED_STATE,
    ORG,
    RESTORED,
    UPDATED_BY,
    Document,
    Via,
)
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.records import maxmemory
from salesgraph.storage.records.operations import RecordInput
from salesgraph.storage.transactions.write_transaction import WriteTransaction

_FEED_VIA = Via.FEED.value


async def load_record_histories(
    transaction: WriteTransaction, record_type: RecordType, records: Sequence[Document]
) -> list[RecordHistory]:
    """Return the history of each of `records`. One that has no entries needs no read."""
    record_keys = [
        RecordKey.from_document(record)
        for record in records
        if record["version"] > 1 or RESTORED in record
    ]
    histories = await entries.load_histories(transaction.snapshot, record_keys)
    entries_by_id = {key.id: history for key, history in zip(record_keys, histories)}
    return [
        RecordHistory(record_type, record, entries_by_id.get(record["id"], []))
        for record in records
    ]


async def load_exported_records(
    transaction: WriteTransaction, table: Table, records: list[Document], rows: list[list[Any]]
) -> list[Document]:
    """Return each of `records` as its row was exported, or {} if that is current or unknown."""
    revisions = list(map(table.get_revision, rows))
    stale_indexes = [
        index
        for index, record in enumerate(records)
        if record and not revisions[index].is_current(record)
    ]
    histories = await load_record_histories(
        transaction, table.fields.record_type, [records[index] for index in stale_indexes]
    )
    exported: list[Document] = [{} for _ in records]
    for index, history in zip(stale_indexes, histories):
        exported[index] = history.find_exported_record(revisions[index]) or {}
    return exported


def has_no_known_edits(record: Document) -> bool:
    """Return whether the hash of `record` shows no writer but feeds.

    A feed that updates an edited record stores a `FeedState`, but one of release 0.2.0 did not.
    Above version 2, only the history can therefore prove that there are no edits.
    """
    return (
        record.get(CREATED_VIA) == _FEED_VIA
        and UPDATED_BY not in record
        and FEED_STATE not in record
        and RESTORED not in record
    )


class BatchMerge:
    """The merges of one batch's rows. A row without a `RowMerge` is applied as it is."""

    def __init__(
        self, transaction: WriteTransaction, record_type: RecordType, is_sheet: bool
    ) -> None:
        self._transaction = transaction
        self._record_type = record_type
        self._is_sheet = is_sheet
        # By line number.
        self.row_merges: dict[int, RowMerge] = {}

    async def load_merges(self, changes: list[Change]) -> None:
        """Create a `RowMerge` for each of `changes` whose base may differ from its record."""
        changes = [change for change in changes if change.stored and self._needs_merge(change)]
        if not changes:
            return
        records = [change.stored for change in changes]
        histories = await load_record_histories(self._transaction, self._record_type, records)
        for change, history in zip(changes, histories):
            is_only_fed = has_no_known_edits(change.stored) and all(
                history.get_writer(entry) is Writer.FEED for entry in history.entries
            )
            if self._is_sheet or not is_only_fed:
                self.row_merges[change.line] = RowMerge(change.line, history, change.revision)

    def parse_patch(self, data: RecordInput, stored: Document) -> Document:
        """Validate the values in `data`, omitting an `externalId` that `stored` has in any form."""
        data = dict(data)
        data.pop(DELETED, None)
        if external_id := data.get("externalId"):
            stored_id = stored.get("externalId")
            if external_id == stored_id or (
                stored_id and salesforce_ids.get_alternate_form(external_id) == stored_id
            ):
                del data["externalId"]
        fields = self._record_type.input_fields
        return validation.parse_input(fields, data, self._transaction.limits)

    def _needs_merge(self, change: Change) -> bool:
        if self._is_sheet:
            return not change.data.keys() <= {DELETED} or bool(change.data.get(DELETED))
        if not has_no_known_edits(change.stored):
            return True
        if change.stored["version"] <= 2:
            return False
        if self._would_change_record(change):
            return True
        # The upsert need not validate the same values again. The rules for reps still read them.
        if self._record_type is not self._transaction.model.rep:
            change.data = {}
        return False

    def _would_change_record(self, change: Change) -> bool:
        data = dict(change.data)
        if data.pop(DELETED, None):
            return True
        clear_empty_objects(data, change.stored)
        transaction = self._transaction
        try:
            record = validation.build_updated_document(
                self._record_type,
                change.stored,
                self.parse_patch(data, change.stored),
                transaction.records[ORG] or {},
                transaction.limits,
            )
        except ApiError:
            return True
        return record is not change.stored

    def prepare_deletion(self, change: Change) -> None:
        """Record whether a sheet is deleting the record, since the trash keeps its state."""
        state = FeedState.from_record(change.stored)
        is_deletion = change.data[DELETED] and (self._is_sheet or state.is_deleted_by_sheet)
        if change.record_id and is_deletion:
            state.is_deleted_by_sheet = self._is_sheet
            if self._is_sheet:
                state.sheet_deletion_versions.append(change.stored["version"])
            record = change.stored | {FEED_STATE: state.encode()}
            self._transaction.put(self._record_type, change.record_id, record)

    def store_state(self, change: Change, savepoint: int) -> None:
        """Store the state of the record that `change` has written since `savepoint`."""
        transaction = self._transaction
        if change.record_id is None:
            if self._is_sheet and len(transaction.before) > savepoint:
                record = transaction.records[next(reversed(transaction.before))] or {}
                feed_state.store_state(transaction, record, FeedState(is_created_by_sheet=True))
            return
        row_merge = self.row_merges.get(change.line)
        record = transaction.records[change.record_id] or {}
        if row_merge and record:
            state = row_merge.build_state(record)
            is_updated = record["version"] != change.stored["version"]
            # Even an empty state is stored with an update, which removes the last person's id.
            if is_updated or state != FeedState.from_record(record):
                feed_state.store_state(transaction, record, state)

    def restrict_at_maxmemory(self) -> None:
        """Reject a commit of states alone at `maxmemory`. Any other is judged by its changes."""
        if self.row_merges and not self._transaction.before:
            maxmemory.reject_at_maxmemory(self._transaction)
