"""What a feed's three-way merge needs to know about a record, and its history cannot show.

The state is a hidden field of the record's hash, so the trash, a backup and an erase include it.
A record that only feeds have written has none.
"""

import copy
from typing import Any

import msgspec

from salesgraph.storage.history.entries import Action, HistoryEntry
from salesgraph.storage.model.records import FEED_STATE, Document, Via
from salesgraph.storage.transactions.write_transaction import WriteTransaction


class FeedState(msgspec.Struct, omit_defaults=True, rename="camel", forbid_unknown_fields=True):
    """Stored as JSON, and exported in the record's CREATED event."""

    # The last feed's JSON value by path, where it is not the last value that a feed stored.
    base_values: dict[str, Any] = {}
    # An exported sheet writes with `via: feed`, but counts as a person. These fields identify its
    # writes; the lists contain the `version` of their history entries.
    is_created_by_sheet: bool = False
    sheet_versions: list[int] = []
    sheet_deletion_versions: list[int] = []
    # Whether a sheet made the last of the deletions with `via: feed`.
    is_deleted_by_sheet: bool = False
    # The number of deletions by feeds before the last feed that listed the record as live.
    reverted_deletion_count: int = 0

    @classmethod
    def from_record(cls, record: Document) -> FeedState:
        return msgspec.json.decode(record.get(FEED_STATE, "{}"), type=cls)

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    def copy(self) -> FeedState:
        return copy.deepcopy(self)

    def is_sheet_entry(self, entry: HistoryEntry) -> bool:
        is_deletion = entry.action is Action.DELETED
        versions = self.sheet_deletion_versions if is_deletion else self.sheet_versions
        return entry.via == Via.FEED and entry.version in versions


def store_state(transaction: WriteTransaction, record: Document, state: FeedState) -> None:
    """Set the state of `record`. That alone has no event, and is not synced."""
    record_id = record["id"]
    if record_id in transaction.before:
        record_type = transaction.model.get_type(record_id)
        transaction.put(record_type, record_id, record | {FEED_STATE: state.encode()})
    else:
        transaction.commands.add("HSET", record_id, FEED_STATE, state.encode())
