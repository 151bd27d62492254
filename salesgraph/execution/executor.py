"""The level executor: resolves an operation breadth-first, then builds the response bottom-up.

Each field is resolved once for all of its parents, which produces a column of values. A resolver
returns its column if it needs no I/O, and otherwise a coroutine. The coroutines of one level run
concurrently, so that their reads share one round trip. The bottom-up pass then transposes the
columns into rows, which are the objects of the response.
"""

from asyncio import CancelledError
from collections.abc import Callable, Coroutine, Mapping
from types import CoroutineType
from typing import Any

from graphql import GraphQLError

from salesgraph.concurrency import gather_eagerly
from salesgraph.errors import ApiError
from salesgraph.execution import response_size
from salesgraph.execution.batches import FAILED, Batch, FieldFailure, PartiallyFailedColumn
from salesgraph.execution.documents import BoundOperation
from salesgraph.execution.plans import FieldPlan, SelectionPlan
from salesgraph.limits import VALUES_PER_YIELD, RequestUsage
from salesgraph.list_column import ListColumn

# A level with more resolver calls or values is resolved in chunks, with one round trip for each.
_MAX_CALLS_PER_CHUNK = 100
_MAX_VALUES_PER_CHUNK = 10 * VALUES_PER_YIELD
# The fixed overhead of a column, expressed as an equivalent number of values.
_COLUMN_COST = 100

type Column = list[Any] | ListColumn | FieldFailure
type ColumnCoroutine = Coroutine[Any, Any, Column]
# A batch, the index of one of its fields, and the coroutine that returns the field's column.
type PendingColumn = tuple[Batch, int, ColumnCoroutine]
type ResponsePath = tuple[str | int, ...]


class LevelExecutor:
    """Executes one selection on one root value. An instance runs only once."""

    # The failures of individual values. Those of whole columns are in `Batch.errors`.
    failures: Mapping[ResponsePath, FieldFailure] = frozendict()

    def __init__(
        self,
        operation: BoundOperation,
        context: Any,
        usage: RequestUsage,
        selection: SelectionPlan,
        root: Any,
    ) -> None:
        self.operation = operation
        self.context = context
        self.usage = usage
        self.root_batch = Batch(selection, [root])
        self.batches: list[Batch] = []

    async def run(self, columns: list[Column] | None = None) -> None:
        """Fill `root_batch.rows`. Pass `columns` if the root fields are already resolved."""
        usage = self.usage
        max_response_bytes = self.operation.limits.max_response_bytes
        level = [self.root_batch]
        is_large = False
        measured_count = 0
        pending_columns: list[PendingColumn] = []
        try:
            while level:
                self.batches += level
                for batch in level:
                    row_upper_bound = batch.selection.row_upper_bound
                    usage.response_upper_bound += row_upper_bound * len(batch.parents)
                is_large = usage.response_upper_bound > max_response_bytes
                if is_large:
                    response_size.count_rows(self.batches[measured_count:], usage)
                next_level: list[Batch] = []
                column_count = 0
                for batch in level:
                    for field_index, field_plan in batch.selection.nontrivial_fields:
                        column: Any
                        if not field_plan.resolve:
                            column = field_plan.read_column(batch.parents)
                        elif columns:
                            column, *columns = columns
                        else:
                            column = self.start_resolver(field_plan, batch)
                        if type(column) is CoroutineType:
                            pending_columns.append((batch, field_index, column))
                        else:
                            batch.columns[field_index] = self.complete_column(
                                batch, field_index, column, next_level
                            )
                        column_count += 1
                        if is_large or column_count > _MAX_CALLS_PER_CHUNK:
                            await usage.yield_periodically(len(batch.parents) + _COLUMN_COST)
                if pending_columns:
                    await self._complete_pending_columns(pending_columns, next_level, is_large)
                    pending_columns = []
                if is_large:
                    await response_size.count_long_values(self.batches[measured_count:], usage)
                    measured_count = len(self.batches)
                level = next_level
        except Exception, CancelledError:
            # A coroutine that was never started would cause a RuntimeWarning.
            for _, _, coroutine in pending_columns:
                coroutine.close()
            raise
        for batch in reversed(self.batches):
            selection = batch.selection
            row_columns = []
            for field_index, _ in selection.nontrivial_fields:
                column = batch.columns[field_index]
                if type(column) is Batch:
                    column = column.rows
                elif type(column) is not list:
                    column = column()
                row_columns.append(column)
            batch.rows = selection.build_rows(selection.row_type, batch.parents, row_columns)
            # Break the reference cycle, so that the tree is freed without a garbage collection.
            batch.parent_batch = None
            if is_large:
                await usage.yield_periodically(len(batch.rows))

    async def _complete_pending_columns(
        self, pending_columns: list[PendingColumn], next_level: list[Batch], is_large: bool
    ) -> None:
        """Await and complete `pending_columns` in chunks, each of which runs concurrently."""
        must_yield = is_large or len(pending_columns) > _MAX_CALLS_PER_CHUNK
        chunk = []
        value_count = 0
        for end, (batch, _, coroutine) in enumerate(pending_columns, 1):
            chunk.append(_await_column(coroutine))
            value_count += len(batch.parents)
            if (
                end == len(pending_columns)
                or len(chunk) == _MAX_CALLS_PER_CHUNK
                or value_count >= _MAX_VALUES_PER_CHUNK
            ):
                for index, column in enumerate(await gather_eagerly(chunk), end - len(chunk)):
                    batch, field_index, _ = pending_columns[index]
                    batch.columns[field_index] = self.complete_column(
                        batch, field_index, column, next_level
                    )
                    if must_yield:
                        await self.usage.yield_periodically(len(batch.parents) + _COLUMN_COST)
                chunk = []
                value_count = 0

    def start_resolver(self, field_plan: FieldPlan, batch: Batch) -> Column | ColumnCoroutine:
        """Call the resolver of `field_plan`, and return its column, coroutine or failure."""
        assert field_plan.resolve is not None
        try:
            arguments = field_plan.constant_arguments
            if arguments is None:
                arguments = field_plan.evaluate_arguments(self.operation.variables)
            if not arguments:
                return field_plan.resolve(self.context, batch.parents)
            return field_plan.resolve(self.context, batch.parents, **arguments)
        except Exception as error:
            return create_field_failure(error)

    async def resolve_field(self, field_plan: FieldPlan, batch: Batch) -> Column:
        column = self.start_resolver(field_plan, batch)
        if isinstance(column, (list, ListColumn, FieldFailure)):
            return column
        return await _await_column(column)

    def complete_column(
        self, batch: Batch, field_index: int, column: Column, next_level: list[Batch]
    ) -> Any:
        """Return the entry for `batch.columns`, and add the column's objects to `next_level`."""
        field_plan = batch.selection.field_plans[field_index]
        selection = field_plan.single_selection
        if selection and type(column) is list and not field_plan.list_depth and all(column):
            # Fast path for the most common case: one non-null object per parent.
            child_batch = Batch(selection, column, batch, field_index)
            next_level.append(child_batch)
            return child_batch
        if isinstance(column, ListColumn):
            return _enqueue_list_column(batch, field_index, field_plan, column, next_level)
        if isinstance(column, FieldFailure):
            batch.add_error(field_index, column)
            return [FAILED] * len(batch.parents)
        if type(column) is PartiallyFailedColumn:
            return column.complete_column(self._complete_objects, batch, field_index, next_level)
        if not field_plan.is_leaf and not field_plan.list_depth:
            return _enqueue_objects(batch, field_index, field_plan, column, next_level)
        if field_plan.resolve and not field_plan.is_nullable and not all(column) and None in column:
            batch.add_error(field_index)
        if field_plan.is_leaf:
            return _serialize_column(field_plan, column)
        return _enqueue_lists(batch, field_index, field_plan, column, next_level)

    def _complete_objects(
        self, batch: Batch, field_index: int, objects: list[Any], next_level: list[Batch]
    ) -> Callable[[], list[Any]]:
        """Like `complete_column`, but always return a function that returns the rows."""
        entry = self.complete_column(batch, field_index, objects, next_level)
        if isinstance(entry, list):
            return lambda: entry
        return (lambda: entry.rows) if isinstance(entry, Batch) else entry


async def _await_column(coroutine: ColumnCoroutine) -> Column:
    try:
        return await coroutine
    except Exception as error:
        return create_field_failure(error)


def create_field_failure(error: Exception) -> FieldFailure:
    """Wrap `error` so that it fails only its field. Raise a fatal error, to abort execution."""
    if isinstance(error, ApiError) and error.is_fatal:
        raise error
    return FieldFailure(error)


def _enqueue_list_column(
    batch: Batch,
    field_index: int,
    field_plan: FieldPlan,
    column: ListColumn,
    next_level: list[Batch],
) -> Callable[[], list[Any]]:
    """Like `_enqueue_objects`, but the function returns a list of rows for each parent."""
    get_rows = _enqueue_objects(batch, field_index, field_plan, column.items, next_level)
    return lambda: column.split_values(get_rows())


def _enqueue_lists(
    batch: Batch, field_index: int, field_plan: FieldPlan, lists: list[Any], next_level: list[Batch]
) -> Callable[[], list[Any]]:
    """Like `_enqueue_list_column`, for separate `lists`, any of which may be None."""
    column = ListColumn([], [0])
    for items in lists:
        column.items += items or ()
        column.offsets.append(len(column.items))
    get_row_lists = _enqueue_list_column(batch, field_index, field_plan, column, next_level)
    return lambda: [None if items is None else rows for items, rows in zip(lists, get_row_lists())]


def _enqueue_objects(
    parent_batch: Batch,
    field_index: int,
    field_plan: FieldPlan,
    values: list[Any],
    next_level: list[Batch],
) -> Callable[[], list[Any]]:
    """Add batches for `values` to `next_level`.

    Return a function that, once those batches are built, returns the row of each value in order.
    """
    if not values:
        return list
    if not field_plan.is_abstract and all(values):
        selection = field_plan.single_selection or _get_selection(
            parent_batch, field_index, field_plan, values[0]
        )
        if selection:
            batch = Batch(selection, values, parent_batch, field_index)
            next_level.append(batch)
            return lambda: batch.rows
    samples_by_class = {type(value): value for value in values if value is not None}
    selections_by_class = {
        cls: _get_selection(parent_batch, field_index, field_plan, value)
        for cls, value in samples_by_class.items()
    }
    batches = {
        selection: Batch(selection, [], parent_batch, field_index)
        for selection in selections_by_class.values()
        if selection
    }
    selections = [selections_by_class.get(type(value)) for value in values]
    for selection, value in zip(selections, values):
        if selection:
            batches[selection].parents.append(value)
        elif not field_plan.is_nullable_at_depth[-1]:
            parent_batch.add_error(field_index)
    next_level += batches.values()

    def merge_rows() -> list[Any]:
        rows = {selection: iter(batch.rows) for selection, batch in batches.items()}
        merged = []
        for selection, value in zip(selections, values):
            if selection:
                merged.append(next(rows[selection]))
            elif value is None:
                merged.append(None)
            else:
                merged.append(FAILED)
        return merged

    return merge_rows


def _get_selection(
    parent_batch: Batch, field_index: int, field_plan: FieldPlan, value: Any
) -> SelectionPlan | None:
    try:
        return field_plan.get_value_selection(value)
    except GraphQLError as error:
        # The `if` argument of a @skip or @include directive was null.
        parent_batch.add_error(field_index, FieldFailure(error))
        return None


def _serialize_column(field_plan: FieldPlan, column: list[Any]) -> list[Any]:
    serialize = field_plan.serialize
    if serialize is None:
        return column
    if field_plan.list_depth:
        return [items and [serialize(item) for item in items] for items in column]
    if field_plan.is_nullable or field_plan.resolve:
        return [None if value is None else serialize(value) for value in column]
    return [serialize(value) for value in column]
