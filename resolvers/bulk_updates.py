"""Updates all records that match a filter, in several commits.

A dry run first finds the records and applies the input to each. If any record rejects the input,
nothing is written. Only the records that the input changes are then written, so repeating an
interrupted mutation resumes it.
"""

from functools import partial
from time import monotonic
from typing import Any

from msgspec import Struct

from salesgraph.errors import (
    AlreadyExistsError,
    ApiError,
    BadInputError,
    RequestLimitExceededError,
    prefix_error_path,
)
from salesgraph.resolvers.records import Column, Resolver
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.model import validation
from salesgraph.storage.model.records import PARTITION
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query import result_sets
from salesgraph.storage.query.filters import evaluation, parser, tree
from salesgraph.storage.query.filters.resolution import resolve_filter
from salesgraph.storage.query.list_query import ListQuery
from salesgraph.storage.query.result_sets import InMemoryResultSet, LazyResultSet
from salesgraph.storage.records import operations
from salesgraph.storage.records.operations import RecordInput
from salesgraph.storage.sharing import collaborators
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# A commit accepts no further records once it changes this many, including descendants.
RECORDS_PER_COMMIT = 200
# No commit starts during this final fraction of the request timeout.
RESERVED_TIME_RATIO = 0.1
_QUANTIFIERS = ("some", "none")
_UNRESTRICTED_FILTER_MESSAGE = (
    "This condition matches every record. Specify which records to update."
)


class BulkUpdateResult(Struct):
    """The number of records that were changed, and the number left at the request deadline."""

    updated: int
    remaining: int


def build_bulk_update_resolver(record_type: RecordType) -> Resolver:
    async def resolve(
        state: RequestState, _: Column, filter: RecordInput, input: RecordInput, at_most: int
    ) -> Column:
        record_filter = await _resolve_update_filter(state, record_type, filter)
        bulk_update = _BulkUpdate(state, record_type, record_filter, input)
        return [await bulk_update.apply_updates(await bulk_update.find_ids_to_update(at_most))]

    return resolve


async def _resolve_update_filter(
    state: RequestState, record_type: RecordType, conditions: RecordInput
) -> tree.Filter:
    """Parse and validate the filter once, so that all commits use the same date and team."""
    # Parse first: the checks below assume that no object appears where a value is expected.
    try:
        record_filter = parser.parse_filter(record_type, conditions, state.limits)
    except parser.MissingContextError:
        record_filter = await state.dry_run_write(
            lambda transaction: resolve_filter(
                transaction.snapshot, transaction.access, record_type, conditions
            )
        )
    with prefix_error_path("filter"):
        _reject_empty_conditions(conditions)
        if tree.get_constant_result(record_filter) is True:
            raise BadInputError(_UNRESTRICTED_FILTER_MESSAGE)
    return record_filter


class _BulkUpdate:
    """One execution of an update-by-filter mutation."""

    def __init__(
        self,
        state: RequestState,
        record_type: RecordType,
        record_filter: tree.Filter,
        patch: RecordInput,
    ) -> None:
        self._filter = record_filter
        validation.parse_input(record_type.input_fields, patch, state.limits)
        self._state = state
        self._record_type = record_type
        self._patch = patch

    async def find_ids_to_update(self, at_most: int) -> list[str]:
        """Dry-run the update and return the IDs of the records that it would change."""
        state = self._state
        ids = await state.dry_run_write(partial(self._find_matching_ids, at_most))
        ids_to_update: list[str] = []
        for start in range(0, len(ids), RECORDS_PER_COMMIT):
            state.usage.reset_read_counters()
            batch_ids = ids[start : start + RECORDS_PER_COMMIT]
            ids_to_update += await state.dry_run_write(partial(self._find_changed_ids, batch_ids))
            await state.usage.yield_to_event_loop()
        for field in self._record_type.unique_fields:
            if len(ids) > 1 and self._patch.get(field.name) is not None:
                message = (
                    f"`{field.name}` must be unique, but the filter matches {len(ids):,} "
                    f"{self._record_type.plural}."
                )
                raise AlreadyExistsError(message, field=field.name)
        if state.access.shares:
            await state.dry_run_write(partial(self._validate_collaborator_changes, ids_to_update))
        return ids_to_update

    async def apply_updates(self, ids: list[str]) -> BulkUpdateResult:
        """Commit the update in batches until it is complete or the request is about to time out.

        A failed batch is halved until the failing record is isolated. That record does not prevent
        the other updates, and the first such error is raised at the end.
        """
        state = self._state
        commit_deadline = state.usage.deadline - RESERVED_TIME_RATIO * state.limits.request_seconds
        first_error = None
        updated_count = 0
        offset = 0
        batch_size = RECORDS_PER_COMMIT
        while offset < len(ids) and not (offset and monotonic() > commit_deadline):
            state.usage.reset_read_counters()
            try:
                consumed_count, changed_count = await state.write(
                    partial(self._plan_batch, ids[offset : offset + batch_size])
                )
            except ApiError as error:
                if isinstance(error, RequestLimitExceededError) and monotonic() > commit_deadline:
                    break
                if error.is_fatal:
                    error.details["updated"] = updated_count
                    raise
                if batch_size > 1:
                    batch_size //= 2
                    continue
                error.details.setdefault("recordId", ids[offset])
                first_error = first_error or error
                consumed_count = 1
                changed_count = 0
            offset += consumed_count
            updated_count += changed_count
            batch_size = min(2 * consumed_count, RECORDS_PER_COMMIT)
        if first_error:
            first_error.details |= {"updated": updated_count, "remaining": len(ids) - offset}
            raise first_error
        return BulkUpdateResult(updated_count, len(ids) - offset)

    async def _find_matching_ids(self, at_most: int, transaction: WriteTransaction) -> list[str]:
        partitions = transaction.access.get_partitions(self._record_type)
        query = ListQuery(self._record_type, self._filter)
        results = await result_sets.load_partition_result_sets(
            transaction.snapshot, transaction.access, query, [partitions]
        )
        (match_count,) = await result_sets.map_result_sets(
            results, InMemoryResultSet.count_records, LazyResultSet.count_records
        )
        if match_count > at_most:
            message = (
                f"The filter matches {match_count:,} {self._record_type.plural}, but `atMost` is "
                f"{at_most:,}. Nothing was written."
            )
            raise BadInputError(message, field="atMost", matched=match_count)
        transaction.snapshot.usage.reset_read_counters()
        transaction.snapshot.usage.check_record_count(
            match_count, "Narrow the filter and update the records in batches."
        )
        return await result_sets.load_all_ids(results[0])

    async def _find_changed_ids(self, ids: list[str], transaction: WriteTransaction) -> list[str]:
        await transaction.load(ids, include_nested=True)
        return [
            record_id
            for record_id in await self._filter_visible_ids(ids, transaction, tree.MATCH_ALL)
            if await operations.would_change_record(
                transaction, self._record_type, record_id, self._patch
            )
        ]

    async def _validate_collaborator_changes(
        self, ids: list[str], transaction: WriteTransaction
    ) -> None:
        """Dry-run all updates in one transaction to check a collaborator's permissions.

        Only the combined result shows whether the updates change an initiative's collaborators.
        """
        parent = self._record_type.parent
        is_moving = parent is not None and parent.field.name in self._patch
        references = self._record_type.collaborator_references
        changes_reference = any(reference.field.name in self._patch for reference in references)
        if not is_moving and not changes_reference:
            return
        transaction.snapshot.usage.reset_read_counters()
        await transaction.load(ids, include_nested=True)
        visible_ids = await self._filter_visible_ids(ids, transaction, tree.MATCH_ALL)
        for index, record_id in enumerate(visible_ids):
            record = transaction.records[record_id] or {}
            if is_moving or not transaction.access.has_owner_rights(record[PARTITION]):
                await self._update_record(record_id, transaction)
            await transaction.yield_periodically(index)
        if pending_update := collaborators.update_collaborators(transaction):
            await pending_update

    async def _plan_batch(self, ids: list[str], transaction: WriteTransaction) -> tuple[int, int]:
        """Update a prefix of `ids`. Return its length and the number of records that changed."""
        matching_ids = set(await self._filter_visible_ids(ids, transaction, self._filter))
        await transaction.load(matching_ids, include_nested=True)
        changed_count = 0
        for consumed_count, record_id in enumerate(ids, start=1):
            if record_id in matching_ids:
                changed_count += await self._update_record(record_id, transaction)
            if len(transaction.before) >= RECORDS_PER_COMMIT:
                return consumed_count, changed_count
        return len(ids), changed_count

    async def _update_record(self, record_id: str, transaction: WriteTransaction) -> bool:
        return await operations.update_record(
            transaction, self._record_type, record_id, self._patch, skip_patch_rules=False
        )

    async def _filter_visible_ids(
        self, ids: list[str], transaction: WriteTransaction, record_filter: tree.Filter
    ) -> list[str]:
        snapshot = transaction.snapshot
        access = transaction.access
        records = await evaluation.load_readable_records(snapshot, access, self._record_type, ids)
        matches = await evaluation.filter_records(snapshot, access, records, record_filter)
        return [record.id for record in matches]


def _reject_empty_conditions(conditions: Any) -> None:
    """Reject empty conditions, which clients produce by serializing undefined values.

    `some: {}` and `none: {}` are allowed, because they test whether any child exists.
    """
    if not conditions:
        raise BadInputError(_UNRESTRICTED_FILTER_MESSAGE)
    if isinstance(conditions, list):
        for index, item in enumerate(conditions):
            with prefix_error_path(index):
                _reject_empty_conditions(item)
        return
    # A custom type can have a field named `path`, but its condition is an object, not a string.
    is_bare_attribute = len(conditions) == 1 and isinstance(conditions.get("path"), str)
    if is_bare_attribute or conditions.get("hasAll") == [] or conditions.get("nin") == []:
        raise BadInputError(_UNRESTRICTED_FILTER_MESSAGE)
    for name, value in conditions.items():
        has_nested_conditions = isinstance(value, dict) or name in ("and", "or", "attributes")
        if has_nested_conditions and (value or name not in _QUANTIFIERS):
            with prefix_error_path(name):
                _reject_empty_conditions(value)
