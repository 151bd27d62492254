"""Execution plans: how to resolve each field of an operation. They are cached with the document."""

from collections.abc import Callable, Coroutine
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache
from graphql import (
    GraphQLEnumType,
    GraphQLField,
    GraphQLObjectType,
    GraphQLScalarType,
    GraphQLSchema,
    OperationDefinitionNode,
    get_named_type,
    get_nullable_type,
    is_abstract_type,
    is_leaf_type,
    is_list_type,
    is_non_null_type,
    is_specified_scalar_type,
)
from graphql.execution.collect_fields import (
    FieldDetails,
    FragmentDetails,
    GroupedFieldSet,
    collect_subfields,
)
from graphql.execution.values import VariableValues

from salesgraph.accessors import (
    ColumnReader,
    RowBuilder,
    compile_column_reader,
    compile_row_builder,
)
from salesgraph.concurrency import MaybePending
from salesgraph.execution.arguments import ArgumentCompiler
from salesgraph.execution.inputs import CoercerFactory

# Keys in a field's `extensions`. A field with neither is user-defined or part of introspection.
# The field's resolver: `(context, parents, **arguments)`, returning one value per parent, or a
# coroutine that does.
BATCH_RESOLVER_KEY = "batch"
# The name of the parent's attribute that contains the field's value.
ATTRIBUTE_KEY = "attribute"
# A flag in a scalar's `extensions`: its serialized values are always short.
SHORT_VALUES_KEY = "short"

type BatchResolver = Callable[..., MaybePending[Any]]

ROW_TYPE_CACHE_BYTES = 8 * 2**20
ROW_BUILDER_CACHE_BYTES = 2**20
# What a field adds to `SelectionPlan.row_upper_bound`. With the default limits, a response is
# measured once it has about 1,000 strings, 50,000 short values or 1,000 introspection values.
_LONG_FIELD_BOUND = 2**17
_SHORT_FIELD_BOUND = 2**11
# A garbage collection's pause grows with the amount that it frees, and classes are slow to free.
MAX_GARBAGE_BYTES = 12 * 2**20


class GarbageTracker:
    """Counts the bytes of discarded plans and documents that only a full collection can free.

    Python triggers a collection by object count, regardless of size. A full collection blocks
    every request, so only large objects in reference cycles are counted here.
    """

    def __init__(self) -> None:
        # Set only in a `serve` worker. A host application controls its own garbage collection.
        self.collect_garbage: Callable[[], object] | None = None
        self._garbage_bytes = 0

    def record_garbage(self, size_bytes: int) -> None:
        """Count `size_bytes` of present or future cyclic garbage, and collect above the limit."""
        self._garbage_bytes += size_bytes
        if self.collect_garbage and self._garbage_bytes > MAX_GARBAGE_BYTES:
            self._garbage_bytes = 0
            self.collect_garbage()


class Planner:
    """The state shared by all the plans of one schema.

    `adapt_user_field` creates the resolver of a user-defined field. `user_field_executor.py`
    documents that resolver's signature.
    """

    def __init__(
        self, schema: GraphQLSchema, adapt_user_field: Callable[[GraphQLField], BatchResolver]
    ) -> None:
        self.schema = schema
        self.adapt_user_field = adapt_user_field
        self.coercer_factory = CoercerFactory()
        self.garbage_tracker = GarbageTracker()
        self.user_fields = _find_user_fields(schema)
        self._row_types: LRUCache[tuple[str, ...], Any] = LRUCache(
            ROW_TYPE_CACHE_BYTES, _estimate_row_type_bytes
        )
        self._row_builders: LRUCache[object, RowBuilder] = LRUCache(
            ROW_BUILDER_CACHE_BYTES, _estimate_row_builder_bytes
        )

    def get_row_builder(self, type_name: str, attributes: tuple[str | None, ...]) -> RowBuilder:
        """Return the result of `compile_row_builder`, for objects of the type `type_name`."""
        build_rows = self._row_builders.get((type_name, attributes))
        if build_rows is None:
            build_rows = compile_row_builder(attributes)
            if _estimate_row_builder_bytes(build_rows) <= ROW_BUILDER_CACHE_BYTES:
                self._row_builders[type_name, attributes] = build_rows
        return build_rows

    def get_row_type(self, keys: tuple[str, ...]) -> Any:
        """Return a struct class with the response `keys`. Its rows are built and encoded in C."""
        row_type = self._row_types.get(keys)
        if row_type is None:
            keys_by_attribute = {f"f{index}": key for index, key in enumerate(keys)}
            row_type = msgspec.defstruct(
                "Row", list(keys_by_attribute), rename=keys_by_attribute, gc=False
            )
            size_bytes = _estimate_row_type_bytes(row_type)
            # A class is always part of a reference cycle.
            self.garbage_tracker.record_garbage(size_bytes)
            if size_bytes <= ROW_TYPE_CACHE_BYTES:
                self._row_types[keys] = row_type
        return row_type


def _estimate_row_builder_bytes(build_rows: RowBuilder) -> int:
    return 1000 + 10 * len(build_rows.__code__.co_code)


def _estimate_row_type_bytes(row_type: Any) -> int:
    return 2000 + sum(300 + len(response_key) for response_key in row_type.__struct_encode_fields__)


def _find_user_fields(schema: GraphQLSchema) -> set[tuple[str, str]]:
    """Return (type name, field name) for each user-defined field, also under each interface."""
    user_fields: set[tuple[str, str]] = set()
    for type_ in schema.type_map.values():
        if not isinstance(type_, GraphQLObjectType) or type_.name.startswith("__"):
            continue
        for name, field in type_.fields.items():
            if BATCH_RESOLVER_KEY not in field.extensions and ATTRIBUTE_KEY not in field.extensions:
                parent_types = type_, *type_.interfaces
                user_fields.update((parent_type.name, name) for parent_type in parent_types)
    return user_fields


class PlanContext(NamedTuple):
    """The inputs that determine which fields an operation selects.

    It does not reference the plans built from it, so they have no cycles and are freed immediately.
    """

    planner: Planner
    fragments: dict[str, FragmentDetails]
    boolean_variables: VariableValues
    operation_node: OperationDefinitionNode
    argument_compiler: ArgumentCompiler


class FieldPlan:
    """How to resolve one response key of a selection."""

    def __init__(
        self,
        plan_context: PlanContext,
        parent_type: GraphQLObjectType,
        response_key: str,
        details: list[FieldDetails],
    ) -> None:
        node = details[0].node
        field = plan_context.planner.schema.get_field(parent_type, node.name.value)
        assert field is not None
        self.plan_context = plan_context
        self.response_key = response_key
        self.details = details
        self.field = field
        self.name = node.name.value
        self.label = f"{parent_type.name}.{self.name}"
        self.evaluate_arguments = plan_context.argument_compiler.compile_fields(
            field.args, node.arguments or ()
        )
        # The default values, if the query passes no arguments. They must not be modified.
        self.constant_arguments = None if node.arguments else self.evaluate_arguments({})

        self.type: Any = get_named_type(field.type)
        self.is_leaf = is_leaf_type(self.type)
        self.is_abstract = is_abstract_type(self.type)
        # Whether null is allowed at each list depth: the value, its items, their items and so on.
        self.is_nullable_at_depth = _get_nullability(field.type)
        self.is_nullable = self.is_nullable_at_depth[0]
        self.list_depth = len(self.is_nullable_at_depth) - 1
        self.is_user_defined = (parent_type.name, self.name) in plan_context.planner.user_fields

        # The column comes from `resolve` if it is set, and otherwise from `read_column`.
        self.resolve: BatchResolver | None = None
        self.read_column: ColumnReader = list
        self.attribute: str | None = None
        self.serialize: Callable[[Any], Any] | None = None
        self.may_be_long = self.is_leaf and not _has_short_values(self.type)
        self._configure_resolution(parent_type)
        # A trivial field's values are copied from the parents to the rows without processing.
        self.is_trivial = self.is_leaf and self.attribute is not None and not self.serialize

        self._selections_by_type: dict[GraphQLObjectType, SelectionPlan] = {}
        self._selections_by_class: dict[type, SelectionPlan] = {}
        # The subselection of a field with a concrete type, once it has been planned.
        self.single_selection: SelectionPlan | None = None

    def _configure_resolution(self, parent_type: GraphQLObjectType) -> None:
        planner = self.plan_context.planner
        extensions = self.field.extensions
        if self.name == "__typename":
            self.read_column = lambda parents: [parent_type.name for _ in parents]
            self.may_be_long = False
            return
        if self.is_user_defined:
            self.resolve = planner.adapt_user_field(self.field)
            self.may_be_long = self.is_leaf
            return
        if BATCH_RESOLVER_KEY in extensions:
            self.resolve = extensions[BATCH_RESOLVER_KEY]
        elif ATTRIBUTE_KEY in extensions:
            self.attribute = extensions[ATTRIBUTE_KEY]
            self.read_column = compile_column_reader(parent_type.name, extensions[ATTRIBUTE_KEY])
        else:
            self.resolve = _create_introspection_resolver(self.label, self.field, planner.schema)
        if self.is_leaf and (parent_type.name.startswith("__") or not _is_json_native(self.type)):
            self.serialize = self.type.coerce_output_value

    def resolve_object_type(self, value: Any) -> Any:
        """Return the GraphQL object type of `value`, which a built-in resolver returned."""
        if not self.is_abstract:
            return self.type
        name = self.type.resolve_type(value, None, self.type)
        return self.plan_context.planner.schema.type_map[name]

    def get_value_selection(self, value: Any) -> SelectionPlan:
        """Return the subselection for `value`. All instances of a class have one GraphQL type."""
        cls = type(value)
        if cls not in self._selections_by_class:
            object_type = self.resolve_object_type(value)
            self._selections_by_class[cls] = self.get_type_selection(object_type)
            if not self.is_abstract:
                self.single_selection = self._selections_by_class[cls]
        return self._selections_by_class[cls]

    def get_type_selection(self, type_: GraphQLObjectType) -> SelectionPlan:
        if type_ not in self._selections_by_type:
            planner, fragments, boolean_variables, operation_node, _ = self.plan_context
            fields = collect_subfields(
                planner.schema, fragments, boolean_variables, operation_node, type_, self.details
            )
            self._selections_by_type[type_] = SelectionPlan(
                self.plan_context, type_, fields.grouped_field_set
            )
        return self._selections_by_type[type_]


def _get_nullability(type_: Any) -> list[bool]:
    is_nullable = not is_non_null_type(type_)
    inner_type = get_nullable_type(type_)
    if is_list_type(inner_type):
        return [is_nullable, *_get_nullability(inner_type.of_type)]
    return [is_nullable]


def _has_short_values(type_: Any) -> bool:
    if isinstance(type_, GraphQLEnumType) or SHORT_VALUES_KEY in type_.extensions:
        return True
    return is_specified_scalar_type(type_) and type_.name != "String"


def _is_json_native(type_: Any) -> bool:
    """Return whether the JSON encoder's output for a value equals the serialization of `type_`."""
    if isinstance(type_, GraphQLEnumType) or is_specified_scalar_type(type_):
        return True
    return type_.coerce_output_value is GraphQLScalarType.serialize


class SelectionPlan:
    """The fields selected on one concrete type."""

    def __init__(
        self, plan_context: PlanContext, type_: GraphQLObjectType, fields: GroupedFieldSet
    ) -> None:
        self.plan_context = plan_context
        self.type = type_
        self.fields = fields
        self.is_introspection = type_.name.startswith("__")
        self.field_plans = [
            FieldPlan(plan_context, type_, response_key, details)
            for response_key, details in fields.items()
        ]
        # The fields that need processing, with their indexes.
        self.nontrivial_fields = [
            (index, field_plan)
            for index, field_plan in enumerate(self.field_plans)
            if not field_plan.is_trivial
        ]
        self.row_type = plan_context.planner.get_row_type(tuple(fields))
        # It takes one column for each of `nontrivial_fields`.
        self.build_rows = plan_context.planner.get_row_builder(
            type_.name,
            tuple(plan.attribute if plan.is_trivial else None for plan in self.field_plans),
        )
        # The approximate JSON size of a row whose values are all short.
        self.estimated_row_bytes = sum(len(response_key) + 16 for response_key in fields)
        # An upper bound on the JSON size of a row, inflated for rows that are slow to build.
        self.row_upper_bound = self.estimated_row_bytes
        for field_plan in self.field_plans:
            if field_plan.may_be_long or self.is_introspection:
                self.row_upper_bound += _LONG_FIELD_BOUND
            else:
                self.row_upper_bound += _SHORT_FIELD_BOUND

    def split_by_field(self) -> list[SelectionPlan]:
        """Return a single-field selection for each field."""
        return [
            SelectionPlan(self.plan_context, self.type, {response_key: details})
            for response_key, details in self.fields.items()
        ]


def _create_introspection_resolver(
    label: str, field: GraphQLField, schema: GraphQLSchema
) -> Callable[..., Coroutine[Any, Any, list[Any]]]:
    """Adapt graphql-core's resolver for `field` to batches. Its `info` needs only the schema."""
    if label == "__Type.isOneOf":
        return _resolve_is_one_of
    info = SimpleNamespace(schema=schema)
    resolve: Any = field.resolve
    is_list = is_list_type(get_nullable_type(field.type))

    async def resolve_batch(context: Any, parents: list[Any], **arguments: Any) -> list[Any]:
        values = []
        for parent in parents:
            value = resolve(parent, info, **arguments)
            if is_list and value is not None:
                value = list(value)
            values.append(value)
        return values

    return resolve_batch


async def _resolve_is_one_of(context: Any, types: list[Any]) -> list[bool | None]:
    """Resolve `__Type.isOneOf`. The resolver that Strawberry installs globally fails on lists."""
    return [getattr(type_, "is_one_of", None) for type_ in types]
