"""The level executor's intermediate results: a tree of batches, each a table of columns."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from salesgraph.concurrency import await_if_pending
from salesgraph.execution.errors import PUBLIC_ERROR_TYPES
from salesgraph.execution.plans import BatchResolver, SelectionPlan

# Stored in a result row when a field's resolver failed. Rows are not tracked by the garbage
# collector, so an exception stored there, whose traceback references the row, would leak.
FAILED = sentinel("FAILED")


class FieldFailure:
    """The error of a failed field. When it replaces a column, the field fails for all parents."""

    __slots__ = ("error",)

    def __init__(self, error: Exception) -> None:
        self.error = error
        if isinstance(error, PUBLIC_ERROR_TYPES):
            # The error will not be logged, so its traceback would only retain the request's data.
            error.__traceback__ = None
            error.__context__ = None


class Batch(Struct, eq=False):
    """Objects of one type at one level of the response, and the fields selected on them."""

    selection: SelectionPlan
    parents: list[Any]
    # `parents` are the values of the field at `field_index` in `parent_batch`.
    parent_batch: Batch | None = None
    field_index: int = 0
    # By field index: a completed column, a child batch whose rows are the column, or a function
    # that returns the column once the child batches have their rows.
    columns: dict[int, Any] = {}
    rows: list[Any] = []
    # By field index: the fields that have, or whose descendants have, a failure or an invalid null.
    errors: dict[int, FieldFailure | None] = {}

    def add_error(self, field_index: int, failure: FieldFailure | None = None) -> None:
        """Mark the field at `field_index`, and its ancestors, for null propagation."""
        if failure or field_index not in self.errors:
            self.errors[field_index] = failure
            if self.parent_batch:
                self.parent_batch.add_error(self.field_index)


class PartiallyFailedColumn(list[Any]):
    """A column of objects or scalars in which a built-in resolver failed for some of the parents.

    Each missing value is replaced by an `ApiError`, which must never have been raised.
    """

    def complete_column(
        self,
        complete_objects: Callable[..., Any],
        batch: Batch,
        field_index: int,
        next_level: list[Batch],
    ) -> Callable[[], list[Any]]:
        """Return the entry for `batch.columns`. Failures stay in rows until null propagation."""
        objects = list(self)
        failures = {}
        for row_index, value in enumerate(self):
            if isinstance(value, Exception):
                objects[row_index] = None
                failures[row_index] = FieldFailure(value)
                batch.add_error(field_index)
        get_rows = complete_objects(batch, field_index, objects, next_level)
        return lambda: [failures.get(row_index, row) for row_index, row in enumerate(get_rows())]


def allow_partial_failure(resolver: BatchResolver) -> BatchResolver:
    """Wrap a `resolver` of nullable values, so that it may return an `ApiError` for any parent."""

    async def resolve_batch(context: Any, parents: list[Any], **arguments: Any) -> list[Any]:
        column: list[Any] = await await_if_pending(resolver(context, parents, **arguments))
        if any(isinstance(value, Exception) for value in column):
            return PartiallyFailedColumn(column)
        return column

    return resolve_batch
