"""The headers and rows of one record type, read from an `OrgCopy`."""

from collections.abc import AsyncIterator

from salesgraph.spreadsheets import filtering
from salesgraph.spreadsheets.cells import Cell
from salesgraph.spreadsheets.columns import (
    AttributePath,
    Column,
    NameColumn,
    build_columns,
    iter_attribute_paths,
)
from salesgraph.storage.model.documents import to_shallow_document
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.filters.tree import MATCH_ALL, Filter
from salesgraph.storage.transactions import loading
from salesgraph.transfer.org_copy import OrgCopy


def get_required_types(record_type: RecordType, record_filter: Filter) -> list[RecordType]:
    """Return the record types that the `OrgCopy` must contain to export `record_type`."""
    required_types = {record_type, *filtering.iter_filter_types(record_type.model, record_filter)}
    required_types.update(reference.target for reference in record_type.references.values())
    return [
        listed_type
        for listed_type in record_type.model.listable_types
        if listed_type in required_types
    ]


class Sheet:
    """The records that match `record_filter`, as a table. Call `analyze_records` first."""

    def __init__(self, org_copy: OrgCopy, record_type: RecordType, record_filter: Filter) -> None:
        self.record_type = record_type
        self.row_count = 0
        self._org_copy = org_copy
        self._filter = record_filter
        self._columns: list[Column] = []

    @property
    def headers(self) -> list[str]:
        return [column.header for column in self._columns]

    async def analyze_records(self) -> None:
        """Count the rows, and determine the columns from the records' attributes."""
        org_copy = self._org_copy
        paths: set[AttributePath] = set()
        if self._filter is MATCH_ALL and not org_copy.has_attributes(self.record_type):
            self.row_count = org_copy.count_records(self.record_type)
        else:
            self._filter = await filtering.resolve_list_filters(org_copy, self._filter)
            batches = filtering.iter_matching_records(org_copy, self.record_type, self._filter)
            async for records in batches:
                self.row_count += len(records)
                links = await loading.load_attribute_values(org_copy, records, ())
                for attributes in await loading.expand_links(org_copy, links):
                    paths.update(iter_attribute_paths(attributes or {}))
        self._columns = build_columns(self.record_type, paths)

    async def iter_batches(self) -> AsyncIterator[list[list[Cell]]]:
        """Yield batches of rows in column-major order: one list of cells per column."""
        org_copy = self._org_copy
        batches = filtering.iter_matching_records(org_copy, self.record_type, self._filter)
        async for records in batches:
            documents = [to_shallow_document(record) for record in records]
            await loading.load_nested_objects(org_copy, self.record_type, documents)
            yield [await self._load_cells(column, documents) for column in self._columns]

    async def _load_cells(self, column: Column, documents: list[Document]) -> list[Cell]:
        if isinstance(column, NameColumn):
            return await self._load_target_names(column, documents)
        return column.get_cells(documents)

    async def _load_target_names(self, column: NameColumn, documents: list[Document]) -> list[Cell]:
        target_ids = column.get_target_ids(documents)
        targets = await loading.load_records(
            self._org_copy, column.reference.target, list(set(target_ids))
        )
        names_by_id = {target.id: target.name for target in targets if target}
        return [names_by_id.get(target_id) for target_id in target_ids]
