"""Adapts a user-defined Strawberry resolver to the batch resolver interface."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import suppress
from inspect import isawaitable
from time import monotonic
from types import CoroutineType, NoneType
from typing import Any

from graphql import (
    GraphQLError,
    GraphQLField,
    GraphQLObjectType,
    Undefined,
    default_type_resolver,
    get_nullable_type,
    is_abstract_type,
    is_leaf_type,
    is_list_type,
    is_non_null_type,
)
from graphql.pyutils import is_iterable
from strawberry import Info
from strawberry.permission import PermissionExtension
from strawberry.schema.schema_converter import GraphQLCoreConverter
from strawberry.types.field import StrawberryField
from strawberry.types.fields.resolver import StrawberryResolver

from salesgraph.errors import ForbiddenError, NotFoundError
from salesgraph.limits import RequestUsage
from salesgraph.resolvers import user_values
from salesgraph.resolvers.records import Column, load_visible_records
from salesgraph.resolvers.request_state import RequestState
from salesgraph.resolvers.user_values import hydrate_records
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.registry import Model

# Returns graphql-core's `info` for the parent at an index.
type InfoFactory = Callable[[int], Any]
# Calls a user resolver with a parent and its index.
type ResolverCall = Callable[[Any, int], Any]

# The scalars whose values of one class are their own serialization.
_NATIVE_CLASSES = {"String": str, "ID": str, "Boolean": bool}
# Values of these classes are not awaitable. `isawaitable` is slow to determine that.
_PLAIN_CLASSES = frozenset({str, int, float, bool, NoneType})


class UserFieldResolver:
    """Calls a user resolver once per parent and completes its results.

    See `execution/user_field_executor.py` for the calling convention and the result format.
    """

    def __init__(self, field: GraphQLField) -> None:
        self._field = field
        self._declared_field = field.extensions[GraphQLCoreConverter.DEFINITION_BACKREF]
        self._nullable_type: Any = get_nullable_type(field.type)
        self._is_list = is_list_type(self._nullable_type)

    async def __call__(
        self,
        state: RequestState,
        parents: Column,
        create_info: InfoFactory,
        arguments: dict[str, Any],
    ) -> Column:
        parents = await hydrate_records(state.snapshot, parents)
        call_resolver = self._build_call(state, create_info, arguments)
        pending_values = self._start_resolvers(state, parents, call_resolver)
        values = await _wait_for_tasks(pending_values, state.usage)
        if is_leaf_type(self._nullable_type):
            serialized_values = self._serialize_leaves(values)
            if serialized_values is not None:
                return serialized_values
        # A resolver can return a record from any source, so reload it by ID with an access check.
        ids = list({record.id: None for record in _iter_records(values, self._field.type)})
        readable_records = dict(zip(ids, await load_visible_records(state, ids)))
        model = state.snapshot.model
        return [
            await self._complete_value(
                value, self._field.type, create_info(index), readable_records, model
            )
            for index, value in enumerate(values)
        ]

    def _build_call(
        self, state: RequestState, create_info: InfoFactory, arguments: dict[str, Any]
    ) -> ResolverCall:
        field = self._field
        if not state.middleware and not field.args and _is_plain_resolver(self._declared_field):
            return _build_direct_call(self._declared_field, create_info)
        resolve: Any = field.resolve
        if state.middleware:
            resolve = state.middleware.get_field_resolver(resolve)
        return lambda parent, index: resolve(
            parent, create_info(index), **user_values.parse_arguments(arguments, field.args)
        )

    def _start_resolvers(
        self, state: RequestState, parents: Column, call_resolver: ResolverCall
    ) -> Column:
        results = state.resolver_results
        loop = asyncio.get_running_loop()
        if results is None:
            return [
                self._start_resolver(call_resolver, parent, index, loop)
                for index, parent in enumerate(parents)
            ]
        # Reading a mutation's payload can be retried, but its resolvers must run only once.
        pending_values = []
        occurrence_counts: Counter[object] = Counter()
        for index, parent in enumerate(parents):
            parent_key = _get_parent_key(parent)
            occurrence_counts[parent_key] += 1
            key = self, parent_key, occurrence_counts[parent_key]
            if key not in results:
                # Retain the parent so that no other object can reuse its `id()`.
                results[key] = self._start_resolver(call_resolver, parent, index, loop), parent
            pending_values.append(results[key][0])
        return pending_values

    def _start_resolver(
        self, call_resolver: ResolverCall, parent: Any, index: int, loop: asyncio.AbstractEventLoop
    ) -> Any:
        """Call the resolver and return its value, its exception, or a task for either."""
        try:
            value = call_resolver(parent, index)
        except Exception as error:
            return error
        if self._is_list or _is_awaitable(value):
            # Each resolver has its own task, and so its own context variables and timeouts.
            task = asyncio.Task(_await_value(value, self._field.type), loop=loop, eager_start=True)
            return _get_result(task) if task.done() else task
        return value

    def _serialize_leaves(self, values: Column) -> Column | None:
        """Serialize a column of scalars or enums. Return None if any value needs an error."""
        type_ = self._nullable_type
        classes = set(map(type, values))
        if type_ is self._field.type:
            classes.discard(NoneType)
        if classes <= {_NATIVE_CLASSES.get(type_.name)}:
            return values
        if any(issubclass(cls, (Exception, NoneType, type(Undefined))) for cls in classes):
            return None
        with suppress(Exception):
            return [
                None if value is None else user_values.serialize_leaf(value, type_)
                for value in values
            ]
        return None

    async def _complete_value(
        self,
        value: Any,
        type_: Any,
        info: Any,
        readable_records: dict[str, Record | None],
        model: Model,
    ) -> Any:
        """Check `value` against `type_` and convert it to the executor's result format."""
        if isinstance(value, Exception):
            return self._add_error_code(value)
        label = f"{info.parent_type.name}.{info.field_name}"
        nullable_type = get_nullable_type(type_)
        if isinstance(value, Record) and not is_leaf_type(nullable_type):
            value = readable_records[value.id]
            if value is None and is_non_null_type(type_):
                return NotFoundError(
                    f"The record for {label} does not exist or is not visible to you."
                )
        if value is None or value is Undefined:
            if is_non_null_type(type_):
                return TypeError(f"{label} returned null for a non-null type.")
            return None
        if is_list_type(nullable_type):
            item_type = nullable_type.of_type
            return [
                await self._complete_value(item, item_type, info, readable_records, model)
                for item in value
            ]
        try:
            if is_leaf_type(nullable_type):
                return user_values.serialize_leaf(value, nullable_type)
            return await _resolve_object_type(value, nullable_type, info, model), value
        except Exception as error:
            # graphql-core's message would disclose the value to the client.
            type_error = TypeError(f"{label} returned a value that is not of type {nullable_type}.")
            type_error.__cause__ = error
            return type_error

    def _add_error_code(self, error: Exception) -> Exception:
        """Set the code of a Strawberry permission error to FORBIDDEN, unless it has a code."""
        if not isinstance(error, GraphQLError):
            return error
        for extension in self._declared_field.extensions:
            if not isinstance(extension, PermissionExtension):
                continue
            if error.message in [permission.message or "" for permission in extension.permissions]:
                error.extensions = {"code": ForbiddenError.code, **(error.extensions or {})}
        return error


def _is_plain_resolver(field: StrawberryField) -> bool:
    """Return whether Strawberry resolves `field` only by calling the resolver's function."""
    return (
        not field.extensions
        and type(field).get_result is StrawberryField.get_result
        and type(field.base_resolver) is StrawberryResolver
    )


def _build_direct_call(field: StrawberryField, create_info: InfoFactory) -> ResolverCall:
    """Return a call of the function of a `field` that has no arguments.

    Strawberry's own wrappers inspect the function's parameters again for every parent.
    """
    resolver: Any = field.base_resolver
    function = resolver.wrapped_func
    takes_self = resolver.self_parameter is not None
    parent_names = [
        parameter.name
        for parameter in (resolver.parent_parameter, resolver.root_parameter)
        if parameter
    ]
    info_name = resolver.info_parameter and resolver.info_parameter.name

    def call_function(parent: Any, index: int) -> Any:
        keywords = {}
        for name in parent_names:
            keywords[name] = parent
        if info_name:
            keywords[info_name] = Info(create_info(index), field)
        if takes_self:
            return function(parent, **keywords)
        return function(**keywords)

    return call_function


def _is_awaitable(value: object) -> bool:
    cls = type(value)
    return cls is CoroutineType or (cls not in _PLAIN_CLASSES and isawaitable(value))


def _get_parent_key(parent: object) -> object:
    """Return a key for `parent` that is stable when reading a payload is retried."""
    if isinstance(parent, Record):
        return parent.id
    return id(parent)


async def _await_value(value: Any, type_: Any) -> Any:
    """Recursively await `value` and convert its iterables to lists. Return errors as values."""
    try:
        while _is_awaitable(value):
            value = await value
        nullable_type = get_nullable_type(type_)
        if not is_list_type(nullable_type) or value is None or isinstance(value, Exception):
            return value
        if isinstance(value, AsyncIterable):
            items = [item async for item in value]
        elif is_iterable(value):
            items = list(value)
        else:
            raise TypeError(f"Expected an iterable for type {type_}, got {type(value).__name__}.")
    except Exception as error:
        return error
    item_type = nullable_type.of_type
    if any(_is_awaitable(item) for item in items) or is_list_type(get_nullable_type(item_type)):
        return await asyncio.gather(*(_await_value(item, item_type) for item in items))
    return items


async def _wait_for_tasks(pending_values: Column, usage: RequestUsage) -> Column:
    """Replace each task in `pending_values` with its result, waiting until the request deadline."""
    tasks = [value for value in pending_values if type(value) is asyncio.Task]
    if not tasks:
        return pending_values
    try:
        while not all(task.done() for task in tasks):
            usage.check_deadline()
            await asyncio.wait(tasks, timeout=usage.deadline - monotonic())
    finally:
        for task in tasks:
            task.cancel()
    return [_get_result(value) for value in pending_values]


def _get_result(value: Any) -> Any:
    if not isinstance(value, asyncio.Task):
        return value
    if value.cancelled():
        return RuntimeError("The resolver was cancelled.")
    return value.result()


def _iter_records(values: Column, type_: Any) -> Iterator[Record]:
    nullable_type = get_nullable_type(type_)
    for value in values:
        if isinstance(value, Record):
            yield value
        elif isinstance(value, list) and is_list_type(nullable_type):
            yield from _iter_records(value, nullable_type.of_type)


async def _resolve_object_type(
    value: Any, type_: Any, info: Any, model: Model
) -> GraphQLObjectType:
    record_type = None
    if isinstance(value, Record):
        record_type = model.get_type(value.id)
    if is_abstract_type(type_):
        if record_type:
            name: Any = record_type.name
        else:
            name = (type_.resolve_type or default_type_resolver)(value, info, type_)
        if isawaitable(name):
            name = await name
        possible_types = {
            possible_type.name: possible_type
            for possible_type in info.schema.get_possible_types(type_)
        }
        type_ = possible_types[name]
    if type_.name in model.types_by_name and model.types_by_name[type_.name] is not record_type:
        raise TypeError(f"Expected a {type_.name} from `info.context.record` or `records`.")
    object_type: GraphQLObjectType = type_
    return object_type
