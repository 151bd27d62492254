"""Resolvers for create, update, delete, upsert and batch mutations.

Each mutation is one commit that returns IDs. The payload resolvers then load those records.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec import Struct

from salesgraph.concurrency import MaybePending
from salesgraph.errors import ApiError, NotFoundError, prefix_error_path
from salesgraph.resolvers.records import Column, Resolver, load_visible_records
from salesgraph.resolvers.request_state import RequestState
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.model.records import ORG
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.records import operations, upserts
from salesgraph.storage.records.operations import RecordInput
from salesgraph.storage.transactions import prefetch
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# The ID of the written record and the deleted IDs. Idempotency records store this as JSON.
type WriteResult = tuple[str | None, list[str]]


class MutationAction(Struct, frozen=True):
    """A create, update or delete of one record type, such as `updateProject`."""

    verb: str
    record_type: RecordType

    async def apply(self, transaction: WriteTransaction, arguments: RecordInput) -> WriteResult:
        """Apply the action. `arguments` is keyed by GraphQL argument name, as in `applyBatch`."""
        record_type = self.record_type
        if self.verb == "create":
            return await operations.create_record(transaction, record_type, arguments["input"]), []
        record_id = arguments.get("id", ORG)
        expected_version = arguments.get("expectedVersion")
        if self.verb == "delete":
            cascade = arguments["cascade"]
            deleted_ids = await operations.delete_record(
                transaction, record_type, record_id, cascade, expected_version
            )
            return None, deleted_ids
        data = arguments["input"]
        try:
            await operations.update_record(
                transaction, record_type, record_id, data, expected_version, skip_patch_rules=False
            )
        except NotFoundError:
            record_id = await operations.update_alias_target(
                transaction, record_type, record_id, data, expected_version
            )
            if record_id is None:
                raise
        return record_id, []


class MutationResult(Struct):
    """The value of a create, update, delete or erase payload."""

    record_id: str | None
    deleted_ids: list[str]
    # Set only by an erase, which deletes the pending links that identify these records.
    unlinked_keys: list[RecordKey] | None = None


class BatchResult(Struct):
    """The value of the `applyBatch` payload: one result per operation."""

    results: list[MutationResult]


class UpsertCounts(Struct):
    """The value of an upsert payload: the number of inputs with each outcome."""

    created: int
    updated: int
    unchanged: int
    deleted: int


def build_mutation_resolver(action: MutationAction) -> Resolver:
    async def resolve(
        state: RequestState, _: Column, idempotency_key: str | None = None, **arguments: Any
    ) -> Column:
        if "expected_version" in arguments:
            arguments["expectedVersion"] = arguments.pop("expected_version")
        plan = partial(_plan_mutation, action, arguments)
        request = action.verb, action.record_type.key, arguments
        result = await state.write(plan, idempotency_key, request)
        return [MutationResult(*result)]

    return resolve


async def _plan_mutation(
    action: MutationAction, arguments: RecordInput, transaction: WriteTransaction
) -> WriteResult:
    if action.verb == "create":
        await prefetch.prefetch_references(transaction, [(action.record_type, arguments["input"])])
    return await action.apply(transaction, arguments)


def build_batch_resolver(actions: Mapping[str, MutationAction]) -> Resolver:
    async def resolve(
        state: RequestState,
        _: Column,
        operations: list[RecordInput],
        idempotency_key: str | None = None,
    ) -> Column:
        batch_operations = []
        for operation in operations:
            ((name, arguments),) = operation.items()
            batch_operations.append((name, actions[name], arguments))
        plan = partial(_plan_batch, batch_operations)
        results = await state.write(plan, idempotency_key, ("batch", operations))
        return [BatchResult([MutationResult(*result) for result in results])]

    return resolve


async def _plan_batch(
    batch_operations: list[tuple[str, MutationAction, RecordInput]], transaction: WriteTransaction
) -> list[WriteResult]:
    transaction.check_record_count(len(batch_operations))
    ids = [arguments.get("id") for _, _, arguments in batch_operations]
    await prefetch.prefetch_records(transaction, ids, include_nested=True)
    await prefetch.prefetch_alias_targets(transaction, ids)
    inputs = [
        (action.record_type, arguments["input"])
        for _, action, arguments in batch_operations
        if "input" in arguments
    ]
    await prefetch.prefetch_references(transaction, inputs)
    results = []
    for index, (name, action, arguments) in enumerate(batch_operations):
        with prefix_error_path("operations", index, name):
            results.append(await _plan_operation(action, arguments, transaction))
        await transaction.yield_periodically(index)
    return results


async def _plan_operation(
    action: MutationAction, arguments: RecordInput, transaction: WriteTransaction
) -> WriteResult:
    try:
        return await action.apply(transaction, arguments)
    except ApiError as error:
        # An error's field path is relative to `input`. Other errors concern the entire operation.
        if "field" not in error.details:
            raise
        with prefix_error_path("input"):
            raise


def build_upsert_resolver(record_type: RecordType) -> Resolver:
    async def resolve(
        state: RequestState,
        _: Column,
        inputs: list[RecordInput],
        idempotency_key: str | None = None,
    ) -> Column:
        plan = partial(_plan_upserts, record_type, inputs)
        counts = await state.write(plan, idempotency_key, ("upsert", record_type.key, inputs))
        return [UpsertCounts(**counts)]

    return resolve


async def _plan_upserts(
    record_type: RecordType, inputs: list[RecordInput], transaction: WriteTransaction
) -> dict[str, int]:
    await upserts.prefetch_upserts(transaction, record_type, inputs)
    counts: dict[str, int] = dict.fromkeys(upserts.OUTCOMES, 0)
    for index, data in enumerate(inputs):
        with prefix_error_path("inputs", index):
            outcome = await upserts.upsert_record(transaction, record_type, data)
        counts[outcome] += 1
        await transaction.yield_periodically(index)
    return counts


def resolve_written_record(
    state: RequestState, results: list[MutationResult]
) -> MaybePending[Column]:
    ids = [result.record_id for result in results]
    # A small commit caches the records that it wrote.
    records = state.snapshot.get_cached(ids)
    if records is None:
        return load_visible_records(state, ids)
    state.usage.count_records(len(ids))
    return [state.access.get_if_readable(record) for record in records]
