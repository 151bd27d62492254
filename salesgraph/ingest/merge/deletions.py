"""Find the deleted record that a row would recreate."""

import asyncio
from collections.abc import Hashable, Iterator
from itertools import batched
from typing import NamedTuple

from salesgraph.ingest.mapping.table import Table
from salesgraph.ingest.matching.match_keys import normalize_match_value
from salesgraph.ingest.matching.record_matcher import Row
from salesgraph.ingest.matching.references import ReferenceResolver
from salesgraph.limits import RequestUsage
from salesgraph.spreadsheets.columns import ID_HEADER
from salesgraph.storage.cache.org_cache import OrgCache
from salesgraph.storage.history import trashed_records
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.history.stage_times import is_created_by_feed
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model import keys, salesforce_ids
from salesgraph.storage.model.records import FEED_STATE
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.trash import listing

DELETIONS_PER_READ = 200


class DeletedRecord(NamedTuple):
    """What a feed needs to know about one trashed record. Instances sort by deletion time."""

    logical_timestamp: int
    record_id: str
    is_deleted_by_person: bool
    # The id of the target within which its name is matched.
    scope_id: str | None


class DeletionIndex:
    """The trashed records of the table's type, by each value that a row can match on.

    Redis indexes the trash only by id and `externalId`, and not completely for release 0.2.0.
    A feed therefore reads each deletion once, and only if it has a row that creates a record.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._record_type = table.fields.record_type
        self._root_types = set(_iter_ancestor_types(self._record_type))
        self._records: dict[Hashable, list[DeletedRecord]] = {}
        # The start of the unread range of each list of deletions.
        self._range_starts = {keys.TRASH: "-"}
        if self._record_type.supports_as_of:
            # These records outlive the trash.
            self._range_starts[keys.get_deletions_key(self._record_type)] = "-"
        self._lock = asyncio.Lock()

    @property
    def is_empty(self) -> bool:
        return not self._records

    async def load_new_deletions(self, org_cache: OrgCache) -> None:
        """Index the deletions since the last call. They stay out of every commit's read set."""
        async with self._lock:
            root_keys: set[RecordKey] = set()
            for key, start in self._range_starts.items():
                snapshot = ReadTransaction(org_cache, RequestUsage(None)).begin_scan()
                members = await loading.load_member_range(snapshot, key, start)
                if members:
                    self._range_starts[key] = "(" + members[-1]
                root_keys.update(map(trashed_records.parse_root_key, members))
            model = self._record_type.model
            relevant_keys = [
                key for key in root_keys if model.find_type(key.id) in self._root_types
            ]
            for batch in batched(relevant_keys, DELETIONS_PER_READ, strict=False):
                snapshot = ReadTransaction(org_cache, RequestUsage(None)).begin_scan()
                records = list(filter(None, await trashed_records.load_trashed(snapshot, batch)))
                ancestor_keys = [
                    root.record_key
                    for root in records
                    if root.record_count > 1 and not self._has_table_type(root)
                ]
                records += await listing.load_descendants(snapshot, ancestor_keys)
                for trashed in filter(self._has_table_type, records):
                    self._add_record(trashed)

    def find_conflicting_id(self, row: Row, resolver: ReferenceResolver) -> str | None:
        """Return the id of the deleted record that the unmatched `row` must not recreate."""
        candidates = self._records.get(_build_index_key(row.key.field, row.key.value), [])
        scope = self._table.fields.name_scope
        if scope and row.key.scope is not None:
            scope_ids = {None, *resolver.get_candidate_ids(scope, row.data)}
            candidates = [record for record in candidates if record.scope_id in scope_ids]
        if not candidates:
            return None
        latest = max(candidates, key=lambda record: record.logical_timestamp)
        is_exported_row = self._table.is_sheet and row.key.field == ID_HEADER
        return latest.record_id if latest.is_deleted_by_person or is_exported_row else None

    def _has_table_type(self, trashed: TrashedRecord) -> bool:
        return self._record_type.model.find_type(trashed.record["id"]) is self._record_type

    def _add_record(self, trashed: TrashedRecord) -> None:
        record = trashed.record
        scope = self._table.fields.name_scope
        deleted = DeletedRecord(
            trashed.logical_timestamp,
            record["id"],
            trashed.is_deleted_by_person,
            record.get(scope.field.name) if scope else None,
        )
        is_fed = is_created_by_feed(record) or FEED_STATE in record
        for name in self._table.match_fields:
            value = record.get("id" if name == ID_HEADER else name)
            # A person's own record with the same name is not the row's record.
            if value and (is_fed or name != "name"):
                self._records.setdefault(_build_index_key(name, value), []).append(deleted)


def _build_index_key(field_name: str, value: str) -> Hashable:
    if field_name == "externalId":
        return field_name, salesforce_ids.normalize_id(value)
    return field_name, normalize_match_value(field_name, value)


def _iter_ancestor_types(record_type: RecordType) -> Iterator[RecordType]:
    """Yield `record_type` and each type whose deletion cascades to it."""
    yield record_type
    if record_type.parent:
        yield from _iter_ancestor_types(record_type.parent.target)
