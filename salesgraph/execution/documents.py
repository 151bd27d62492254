"""Parses, validates and caches GraphQL documents, and binds them to a request's variables."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from cachetools import LRUCache
from graphql import (
    ASTValidationRule,
    DocumentNode,
    GraphQLError,
    GraphQLSyntaxError,
    Node,
    SourceLocation,
    get_operation_ast,
    parse,
    specified_rules,
    validate,
)
from graphql.language.visitor import EnterLeaveVisitor
from msgspec import Struct

from salesgraph.errors import LimitExceededError, quote_value
from salesgraph.execution import query_templates, request_size
from salesgraph.execution.arguments import collect_argument_values
from salesgraph.execution.errors import RequestError
from salesgraph.execution.inputs import Variables, format_field_path
from salesgraph.execution.plans import Planner
from salesgraph.execution.variants import MAX_CACHED_VARIANTS, Operation, PlanVariant
from salesgraph.limits import Limits

MAX_CACHE_BYTES = 32 * 2**20
# A longer query is compiled in a thread, so that it does not block the worker's other requests.
LONG_QUERY_LENGTH = 8_000
MAX_VALIDATION_ERRORS = 20
_BYTES_PER_TOKEN = 500
_NO_VISITOR_METHODS = EnterLeaveVisitor(None, None)

# (query or template, operation name, whether it is a template)
type _CacheKey = tuple[str, str | None, bool]


class BoundOperation(Struct):
    """An operation's plan with its coerced variables, ready to execute."""

    type: str
    variant: PlanVariant
    variables: Variables
    limits: Limits
    query_source: str
    # Whether the plan was compiled from the query's template. See `query_templates.py`.
    uses_template: bool = False

    def get_locations(self, nodes: Sequence[Node]) -> list[SourceLocation]:
        """Return the line and column of each of `nodes` in `query_source`."""
        tokens = [node.loc.start_token for node in nodes if node.loc]
        columns = [token.column for token in tokens]
        if self.uses_template:
            # A template has the same line numbers as its query, but different columns.
            offsets = query_templates.map_offsets_to_source(
                self.query_source, [token.start for token in tokens]
            )
            columns = [_get_column_number(self.query_source, start) for start in offsets]
        return [SourceLocation(token.line, column) for token, column in zip(tokens, columns)]


def _get_column_number(query_source: str, offset: int) -> int:
    return offset - max(query_source.rfind("\r", 0, offset), query_source.rfind("\n", 0, offset))


class CompiledOperation(Struct):
    """A parsed and validated operation, as stored in the cache."""

    operation: Operation
    # The estimated memory used by the syntax tree and the plans.
    size_bytes: int
    # The use count of each variable that is used more than once.
    reused_variables: dict[str, int]


class _UncompiledTemplate(NamedTuple):
    """The cache entry of a template that has been seen only once, or that failed to compile."""

    size_bytes: int
    is_unsupported: bool


type _CacheEntry = CompiledOperation | _UncompiledTemplate


class DocumentCompiler:
    """Compiles and caches documents. Each public method raises `RequestError` for invalid input."""

    def __init__(self, planner: Planner, limits: Limits) -> None:
        self.planner = planner
        self.limits = limits
        self._cache: LRUCache[_CacheKey, _CacheEntry] = LRUCache(
            MAX_CACHE_BYTES, lambda entry: entry.size_bytes
        )
        # Only one thread, because each would compete with the event loop for the GIL.
        self._thread_pool = ThreadPoolExecutor(1)

    async def prepare_operation(
        self, query_source: str, operation_name: str | None, raw_variables: Variables
    ) -> BoundOperation:
        """Compile the operation, using a cached query or template if possible, and bind it."""
        try:
            # `LRUCache.get` would hash the key twice as often.
            compiled = self._cache[query_source, operation_name, False]
        except KeyError:
            compiled = None
        if not isinstance(compiled, CompiledOperation):
            operation = self._prepare_from_template(query_source, operation_name, raw_variables)
            if operation:
                return operation
            compiled = await self.compile_query(query_source, operation_name)
        return self.bind_variables(compiled, query_source, raw_variables)

    async def compile_query(
        self, query_source: str, operation_name: str | None
    ) -> CompiledOperation:
        """Parse and validate `query_source` itself, without substituting its template."""
        key = query_source, operation_name, False
        compiled = self._cache.get(key)
        if isinstance(compiled, CompiledOperation):
            return compiled
        if _is_long_query(query_source, operation_name):
            compiled = await self._compile_in_thread(query_source, operation_name)
        else:
            compiled = self._compile_document(query_source, operation_name)
        self._store_in_cache(key, compiled)
        return compiled

    def bind_variables(
        self,
        compiled: CompiledOperation,
        query_source: str,
        raw_variables: Variables,
        uses_template: bool = False,
    ) -> BoundOperation:
        """Coerce `raw_variables`, and select the plan variant for their values."""
        operation = compiled.operation
        variables = operation.coerce_variables(raw_variables)
        try:
            if compiled.reused_variables:
                request_size.check_variable_reuse(variables, compiled.reused_variables, self.limits)
            variant = operation.get_variant(variables)
        except (GraphQLError, LimitExceededError) as error:
            raise RequestError([error]) from None
        return BoundOperation(
            operation.type, variant, variables, self.limits, query_source, uses_template
        )

    def _prepare_from_template(
        self, query_source: str, operation_name: str | None, raw_variables: Variables
    ) -> BoundOperation | None:
        """Bind the query's template, or return None if the query itself must be compiled."""
        if _is_long_query(query_source, operation_name):
            return None
        parameterized = query_templates.parameterize_literals(query_source)
        if parameterized is None:
            return None
        template, literal_values = parameterized
        try:
            compiled = self._compile_template(template, operation_name)
            # A user-defined resolver can inspect the document, so it must get the original.
            if compiled is None or compiled.operation.has_user_fields:
                return None
            return self.bind_variables(
                compiled, query_source, raw_variables | literal_values, uses_template=True
            )
        except RequestError:
            return None

    def _compile_template(
        self, template: str, operation_name: str | None
    ) -> CompiledOperation | None:
        key = template, operation_name, True
        entry = self._cache.get(key)
        if isinstance(entry, CompiledOperation):
            return entry
        size_bytes = 500 + len(template) + len(operation_name or "")
        if entry is None:
            # A query that never varies is faster with its own plan, so wait for a second variation.
            self._store_in_cache(key, _UncompiledTemplate(size_bytes, is_unsupported=False))
            return None
        if entry.is_unsupported:
            return None
        # This entry remains if compilation raises, so the template is not tried again.
        self._store_in_cache(key, _UncompiledTemplate(size_bytes, is_unsupported=True))
        compiled = self._compile_document(template, operation_name, is_template=True)
        self._store_in_cache(key, compiled)
        return compiled

    def _store_in_cache(self, key: _CacheKey, entry: _CacheEntry) -> None:
        if entry.size_bytes <= MAX_CACHE_BYTES // 4:
            self._cache[key] = entry

    async def _compile_in_thread(
        self, query_source: str, operation_name: str | None
    ) -> CompiledOperation:
        # Validation creates reference cycles, and on a long query they reach the old generation.
        token_count = min(len(query_source) // 4, self.limits.max_tokens)
        garbage_bytes = 2 * len(query_source) + _BYTES_PER_TOKEN * token_count
        self.planner.garbage_tracker.record_garbage(garbage_bytes)
        try:
            async with asyncio.timeout(self.limits.request_seconds):
                return await asyncio.wrap_future(
                    self._thread_pool.submit(self._compile_document, query_source, operation_name)
                )
        except TimeoutError:
            raise RequestError([self.limits.create_error("request_seconds")]) from None

    def _compile_document(
        self, query_source: str, operation_name: str | None, is_template: bool = False
    ) -> CompiledOperation:
        try:
            document = self._parse_document(query_source)
            operation_node = get_operation_ast(document, operation_name)
            document_size = request_size.DocumentSize(document, operation_node, self.limits)
            if is_template:
                document = query_templates.declare_variables(self.planner.schema, document)
            operation = self._validate_document(document, operation_name)
        except RecursionError:
            raise RequestError([self.limits.create_error("max_depth")]) from None
        except (GraphQLError, LimitExceededError) as error:
            raise RequestError([error]) from None
        # The coefficients come from measuring syntax trees and plans.
        ast_bytes = 6000 + 4 * len(query_source) + _BYTES_PER_TOKEN * document.token_count
        plan_bytes = 1500 * document_size.field_count + 100 * document_size.token_count
        plan_count = min(MAX_CACHED_VARIANTS, 3 ** len(operation.boolean_variable_names))
        return CompiledOperation(
            operation, ast_bytes + plan_count * plan_bytes, document_size.reused_variables
        )

    def _parse_document(self, query_source: str) -> DocumentNode:
        limits = self.limits
        limits.check_limit("max_query_length", len(query_source))
        max_tokens = limits.max_tokens
        try:
            document = parse(
                query_source,
                max_tokens=max_tokens,
                max_comments=max_tokens,
                allow_empty_selection_sets=False,
            )
        except GraphQLSyntaxError as error:
            # graphql-core reports its limits as syntax errors.
            if error.description.startswith("Document contains more than"):
                raise limits.create_error("max_tokens") from None
            if error.description.startswith("Document is nested too deeply"):
                raise limits.create_error("max_depth") from None
            raise
        _unlink_tokens(document)
        return document

    def _validate_document(self, document: DocumentNode, operation_name: str | None) -> Operation:
        errors = validate(
            self.planner.schema, document, VALIDATION_RULES, max_errors=MAX_VALIDATION_ERRORS
        )
        if errors:
            _add_field_paths(errors, document)
            raise RequestError(errors, document)
        node = get_operation_ast(document, operation_name)
        if node is not None:
            return Operation(self.planner, document, node)
        if operation_name:
            raise GraphQLError(
                f"The document has no operation named {quote_value(operation_name)}."
            )
        raise GraphQLError("The document needs an operationName to choose its operation.")


def _is_long_query(query_source: str, operation_name: str | None) -> bool:
    return len(query_source) + len(operation_name or "") > LONG_QUERY_LENGTH


def _unlink_tokens(document: DocumentNode) -> None:
    """Remove the tokens' `prev` links, so that reference counting frees an evicted document."""
    assert document.loc is not None
    token = document.loc.start_token
    while token.next:
        token = token.next
        token.prev = None


def _add_field_paths(errors: list[GraphQLError], document: DocumentNode) -> None:
    """Set `extensions.field` on each of `errors` that concerns an argument value."""
    paths = {id(value): path for path, value in collect_argument_values(document)}
    for error in errors:
        if error.nodes and id(error.nodes[0]) in paths:
            path = format_field_path(paths[id(error.nodes[0])])
            error.extensions = {**(error.extensions or {}), "field": path}


def _optimize_rule(rule: Any) -> Any:
    """Return a subclass of the validation `rule` that precomputes which node kinds it visits.

    For each document, graphql-core looks up every kind on every rule, and most lookups miss.
    """
    kinds = set()
    for method_name in dir(rule):
        verb, _, kind = method_name.partition("_")
        if verb in ("enter", "leave"):
            kinds.add(kind)
    if "" in kinds:
        # A generic `enter` or `leave` method visits nodes of every kind.
        return rule

    def get_visitor_methods(self: Any, kind: str) -> Any:
        if kind in kinds:
            return rule.get_enter_leave_for_kind(self, kind)
        return _NO_VISITOR_METHODS

    return type(rule.__name__, (rule,), {"get_enter_leave_for_kind": get_visitor_methods})


# graphql-core's validation rules, with less setup work for each document.
VALIDATION_RULES: list[type[ASTValidationRule]] = [_optimize_rule(rule) for rule in specified_rules]
