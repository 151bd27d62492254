"""The level executor for an operation that selects a user-defined field.

Such a field's resolver receives its response path, may return nested lists, and may fail for a
single parent or item. This executor therefore can compute the path of any object, which
`LevelExecutor` cannot. Most resolvers never read their path, so paths are computed on demand.

A user-defined field is resolved by the planner's adapter, which is called with (context, parents,
a function that returns the info for a parent's index, arguments). In the column that it returns, a
leaf is JSON-ready, an object is a (GraphQL type, object) pair, and a failed value is its exception.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from types import NoneType
from typing import Any, NamedTuple

from graphql import (
    FieldNode,
    FragmentDefinitionNode,
    GraphQLError,
    GraphQLObjectType,
    GraphQLOutputType,
    GraphQLSchema,
    OperationDefinitionNode,
)
from graphql.pyutils import Path, is_awaitable
from msgspec import Struct

from salesgraph.execution.arguments import RAW_VARIABLES_KEY
from salesgraph.execution.batches import FAILED, Batch, FieldFailure
from salesgraph.execution.documents import BoundOperation
from salesgraph.execution.executor import (
    Column,
    ColumnCoroutine,
    LevelExecutor,
    ResponsePath,
    create_field_failure,
)
from salesgraph.execution.inputs import Variables
from salesgraph.execution.plans import FieldPlan, SelectionPlan
from salesgraph.limits import RequestUsage


class _LazyPaths:
    """The response path of each of a batch's parents, computed on first use."""

    def __init__(self, compute_paths: Callable[[], list[Any]]) -> None:
        self._compute_paths = compute_paths

    @cached_property
    def values(self) -> list[Any]:
        return self._compute_paths()


class ResolveInfo(Struct, eq=False):
    """The attributes of graphql-core's `info`, as Strawberry's own executor provides them."""

    field_name: str
    field_nodes: list[FieldNode]
    return_type: GraphQLOutputType
    parent_type: GraphQLObjectType
    schema: GraphQLSchema
    fragments: dict[str, FragmentDefinitionNode]
    operation: OperationDefinitionNode
    variable_values: Variables
    context: Any
    operation_extensions: dict[str, Any] | None
    response_key: str
    parent_paths: _LazyPaths
    row_index: int

    root_value = None
    is_awaitable = staticmethod(is_awaitable)

    @property
    def path(self) -> Path:
        parent_path = self.parent_paths.values[self.row_index]
        return Path(parent_path, self.response_key, self.parent_type.name)


class _RowReference(NamedTuple):
    """A placeholder for an object's row until the rows of its batch are built."""

    batch: Batch
    row_index: int


class UserFieldExecutor(LevelExecutor):
    """A `LevelExecutor` that can compute the response path of every object."""

    failures: dict[ResponsePath, FieldFailure]

    def __init__(
        self,
        operation: BoundOperation,
        context: Any,
        usage: RequestUsage,
        selection: SelectionPlan,
        root: Any,
    ) -> None:
        super().__init__(operation, context, usage, selection, root)
        self.failures = {}
        self._paths = {self.root_batch: _LazyPaths(lambda: [None])}
        self._batches: dict[SelectionPlan, Batch] = {}

    def start_resolver(self, field_plan: FieldPlan, batch: Batch) -> Column | ColumnCoroutine:
        if not field_plan.is_user_defined:
            return super().start_resolver(field_plan, batch)
        assert field_plan.resolve is not None
        try:
            arguments = field_plan.evaluate_arguments(self.operation.variables)
            create_info = self._build_info_factory(field_plan, batch)
            return field_plan.resolve(self.context, batch.parents, create_info, arguments)
        except Exception as error:
            return create_field_failure(error)

    def _build_info_factory(
        self, field_plan: FieldPlan, batch: Batch
    ) -> Callable[[int], ResolveInfo]:
        plan_context = field_plan.plan_context
        variables = dict(self.operation.variables)
        del variables[RAW_VARIABLES_KEY]
        return partial(
            ResolveInfo,
            field_plan.name,
            [detail.node for detail in field_plan.details],
            field_plan.field.type,
            batch.selection.type,
            plan_context.planner.schema,
            {name: fragment.definition for name, fragment in plan_context.fragments.items()},
            plan_context.operation_node,
            variables,
            self.context.user_context,
            self.context.input_extensions,
            field_plan.response_key,
            self._paths[batch],
        )

    def complete_column(
        self, batch: Batch, field_index: int, column: Column, next_level: list[Batch]
    ) -> Any:
        field_plan = batch.selection.field_plans[field_index]
        parent_paths = self._paths[batch]
        type_name = batch.selection.type.name
        if isinstance(column, FieldFailure):
            return super().complete_column(batch, field_index, column, next_level)
        if not field_plan.is_user_defined:
            start = len(next_level)
            entry = super().complete_column(batch, field_index, column, next_level)
            for child_batch in next_level[start:]:
                self._paths[child_batch] = _LazyPaths(
                    partial(
                        _find_paths,
                        child_batch.selection,
                        field_plan,
                        type_name,
                        column,
                        parent_paths,
                    )
                )
            return entry
        assert isinstance(column, list)
        if field_plan.is_leaf and not field_plan.list_depth and _is_valid(field_plan, column):
            return column
        paths = _build_field_paths(field_plan, type_name, parent_paths)
        values = [
            self._complete_value(batch, field_index, value, path, 0, next_level)
            for value, path in zip(column, paths)
        ]
        if field_plan.is_leaf:
            return values
        return lambda: _resolve_row_references(values)

    def _complete_value(
        self,
        batch: Batch,
        field_index: int,
        value: Any,
        path: Path,
        depth: int,
        next_level: list[Batch],
    ) -> Any:
        """Return the row entry for `value`. `depth` is the number of lists around it."""
        field_plan = batch.selection.field_plans[field_index]
        if isinstance(value, Exception):
            return self._record_failure(batch, field_index, value, path)
        if value is None:
            if not field_plan.is_nullable_at_depth[depth]:
                batch.add_error(field_index)
            return None
        if depth < field_plan.list_depth:
            return [
                self._complete_value(
                    batch, field_index, item, path.add_key(index), depth + 1, next_level
                )
                for index, item in enumerate(value)
            ]
        if field_plan.is_leaf:
            return value
        type_, value = value
        try:
            selection = field_plan.get_type_selection(type_)
        except GraphQLError as error:
            return self._record_failure(batch, field_index, error, path)
        if selection not in self._batches:
            self._batches[selection] = Batch(selection, [], batch, field_index)
            self._paths[self._batches[selection]] = _LazyPaths(list)
            next_level.append(self._batches[selection])
        child_batch = self._batches[selection]
        child_batch.parents.append(value)
        self._paths[child_batch].values.append(path)
        return _RowReference(child_batch, len(child_batch.parents) - 1)

    def _record_failure(
        self, batch: Batch, field_index: int, error: Exception, path: Path
    ) -> object:
        self.failures[tuple(path.as_list())] = create_field_failure(error)
        batch.add_error(field_index)
        return FAILED


def _is_valid(field_plan: FieldPlan, column: list[Any]) -> bool:
    """Return whether `column` has neither a failure nor a null that its field does not allow."""
    classes = set(map(type, column))
    if NoneType in classes and not field_plan.is_nullable:
        return False
    return not any(issubclass(cls, Exception) for cls in classes)


def _build_field_paths(
    field_plan: FieldPlan, type_name: str, parent_paths: _LazyPaths
) -> list[Path]:
    return [Path(path, field_plan.response_key, type_name) for path in parent_paths.values]


def _find_paths(
    selection: SelectionPlan,
    field_plan: FieldPlan,
    type_name: str,
    column: Iterable[Any],
    parent_paths: _LazyPaths,
) -> list[Path]:
    """Return the paths of the objects that have `selection` in a built-in field's `column`."""
    entries = list(zip(column, _build_field_paths(field_plan, type_name, parent_paths)))
    if field_plan.list_depth:
        entries = [
            (item, path.add_key(index))
            for items, path in entries
            if not isinstance(items, Exception)
            for index, item in enumerate(items or ())
        ]
    return [
        path
        for value, path in entries
        if value is not None
        and not isinstance(value, Exception)
        and field_plan.resolve_object_type(value) is selection.type
    ]


def _resolve_row_references(value: Any) -> Any:
    if isinstance(value, _RowReference):
        return value.batch.rows[value.row_index]
    if isinstance(value, list):
        return [_resolve_row_references(item) for item in value]
    return value
