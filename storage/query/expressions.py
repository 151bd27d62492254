"""Field expressions: the fields and attributes by which records are filtered, sorted or grouped."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import MAX_PREC, Context, Decimal
from functools import cached_property
from typing import Any

import msgspec

from salesgraph.storage.cache.readers import ARRAY_MARK, LINK_MARK, ColumnSource, NestedHashKey
from salesgraph.storage.model import indexes, sort_keys
from salesgraph.storage.model.attribute_paths import MultiValue, get_value_at_path
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.scalars import format_decimal
from salesgraph.storage.model.traits import Tags
from salesgraph.storage.model.types import ROOT, Field, FieldPath, RecordType, Reference
from salesgraph.storage.query.conversion import load_conversion
from salesgraph.storage.transactions import child_values, hierarchies, loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# The default context would round a sum or a product to 28 digits.
EXACT_CONTEXT = Context(prec=MAX_PREC)

_MULTI_VALUE_PREFIX = "&"


class FieldExpression(ABC):
    """A per-record value that can be evaluated on loaded records or read as a column."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The dotted name, such as `value.amount` or `attributes.roof.color`."""

    @property
    @abstractmethod
    def column_sources(self) -> tuple[ColumnSource, ...]:
        """The storage location of the value, or of the values that it is computed from."""

    @property
    @abstractmethod
    def index_name(self) -> str:
        """The name of the index that would cover the expression. An org may not have it."""

    @abstractmethod
    def load_values(
        self, source: loading.ValueSource, records: Sequence[Record]
    ) -> loading.LoadCoroutine:
        """Return an awaitable of the expression's value for each of `records`."""

    @abstractmethod
    def decode_value(self, encoded_value: str) -> Any:
        """Convert a string in a column to the value that it encodes."""

    @abstractmethod
    def encode_value(self, value: Any) -> str:
        """Convert a non-null `value` to its string in a column."""

    @abstractmethod
    def get_sort_key(self, value: Any) -> str | None:
        """Return the sort key of a non-null `value`, or None if the value is not sortable."""

    def get_order_key(self, value: Any) -> str | None:
        """Return the key that `orderBy` compares. It may tie values that a filter distinguishes."""
        return self.get_sort_key(value)

    @property
    def order_id(self) -> str:
        """Identifies `get_order_key` in cursors and cache keys, if `name` does not determine it."""
        return ""


@dataclass(frozen=True)
class StoredField(FieldExpression):
    """A field declared in the model. A `days_between` field is computed from two others."""

    # A field of the record, followed by any nested fields.
    path: tuple[Field, ...]

    @classmethod
    def from_field_path(cls, field_path: FieldPath) -> StoredField:
        if field_path.field.latest_child_time:
            return ChildMaximum(field_path.path)
        return cls(field_path.path)

    @property
    def field(self) -> Field:
        return self.path[-1]

    @cached_property
    def name(self) -> str:
        return ".".join(field.name for field in self.path)

    @cached_property
    def inputs(self) -> tuple[StoredField, ...]:
        """The fields that this field is computed from. Empty unless it is a computed field."""
        return tuple(StoredField((field,)) for field in self.field.days_between or ())

    @cached_property
    def column_sources(self) -> tuple[ColumnSource, ...]:
        if self.inputs:
            return tuple(
                source for input_field in self.inputs for source in input_field.column_sources
            )
        suffix = "".join(f":{field.name}" for field in self.path[:-1])
        default = None
        if len(self.path) == 1 and self.field.default is not None:
            default = self.encode_value(self.field.default)
        return (ColumnSource(suffix, self.field.name, default),)

    @property
    def index_name(self) -> str:
        return self.name

    def load_values(
        self, source: loading.ValueSource, records: Sequence[Record]
    ) -> loading.LoadCoroutine:
        return loading.load_field_values(source, records, self.path)

    def decode_value(self, encoded_value: str) -> Any:
        if self.field.type is str or self.field.nested:
            return encoded_value
        if self.field.type is Tags:
            return Tags(msgspec.json.decode(encoded_value))
        return msgspec.convert(encoded_value, self.field.type, strict=False)

    def encode_value(self, value: Any) -> str:
        return self.field.scalar.to_text(value)

    def get_sort_key(self, value: Any) -> str:
        return self.field.scalar.sort_key(value)


@dataclass(frozen=True)
class ChildMaximum(StoredField):
    """A `LatestChildTime` field. It is not stored, so a child's write does not write its parent."""

    @cached_property
    def column_sources(self) -> tuple[ColumnSource, ...]:
        return ()

    def get_child_field(self, record_type: RecordType) -> tuple[Reference, Field]:
        """Return the children's reference to `record_type`, and their field to maximize."""
        trait = self.field.latest_child_time
        assert trait is not None
        reference = record_type.children[trait.list_name]
        return reference, reference.source.fields[trait.field_name]

    async def load_values(
        self, source: loading.ValueSource, records: Sequence[Record]
    ) -> list[Any]:
        if not records:
            return []
        # Only a `ReadTransaction` has child lists.
        assert isinstance(source, ReadTransaction)
        ids = [record.id for record in records]
        reference, field = self.get_child_field(source.model.get_type(ids[0]))
        value_lists = await child_values.load_child_integers(source, reference, field, ids)
        return [max(values, default=None) for values in value_lists]


@dataclass(frozen=True)
class RootId(FieldExpression):
    """The id of the top of a record's `hierarchy`. It is encoded and sorted as `id` is."""

    hierarchy: Reference

    @cached_property
    def id_field(self) -> StoredField:
        return StoredField((self.hierarchy.source.fields["id"],))

    @cached_property
    def parent_field(self) -> StoredField:
        return StoredField((self.hierarchy.field,))

    @property
    def name(self) -> str:
        return ROOT

    @property
    def column_sources(self) -> tuple[ColumnSource, ...]:
        return self.id_field.column_sources + self.parent_field.column_sources

    @property
    def index_name(self) -> str:
        return ROOT

    async def load_values(
        self, source: loading.ValueSource, records: Sequence[Record]
    ) -> list[Any]:
        return [root.id for root in await hierarchies.load_roots(source, self.hierarchy, records)]

    def decode_value(self, encoded_value: str) -> str:
        return encoded_value

    def encode_value(self, value: Any) -> str:
        return self.id_field.encode_value(value)

    def get_sort_key(self, value: Any) -> str:
        return self.id_field.get_sort_key(value)


@dataclass(frozen=True)
class Attribute(FieldExpression):
    """A path in a record's `attributes`.

    It evaluates to a JSON value, a `NestedHashKey`, or a `MultiValue` if the path crosses an array.
    """

    # The path's segments, without the `attributes` prefix.
    path: tuple[str, ...]

    @property
    def name(self) -> str:
        segments = [segment.replace(".", "\\.") for segment in self.path]
        return ".".join([indexes.ATTRIBUTES, *segments])

    @property
    def column_sources(self) -> tuple[ColumnSource, ...]:
        return (ColumnSource(":" + indexes.ATTRIBUTES, self.path),)

    @property
    def index_name(self) -> str:
        return indexes.ATTRIBUTES

    def load_values(
        self, source: loading.ValueSource, records: Sequence[Record]
    ) -> loading.LoadCoroutine:
        return loading.load_attribute_values(source, records, self.path)

    def decode_value(self, encoded_value: str) -> Any:
        if encoded_value.startswith(LINK_MARK):
            return NestedHashKey(encoded_value.removeprefix(LINK_MARK))
        if encoded_value.startswith(_MULTI_VALUE_PREFIX):
            return MultiValue(msgspec.json.decode(encoded_value.removeprefix(_MULTI_VALUE_PREFIX)))
        if encoded_value.startswith(ARRAY_MARK):
            depth, _, array_json = encoded_value.removeprefix(ARRAY_MARK).partition(" ")
            return get_value_at_path(msgspec.json.decode(array_json), self.path[int(depth) :])
        return msgspec.json.decode(encoded_value)

    def encode_value(self, value: Any) -> str:
        if isinstance(value, NestedHashKey):
            return LINK_MARK + value
        if type(value) is MultiValue:
            return _MULTI_VALUE_PREFIX + msgspec.json.encode(value).decode()
        return msgspec.json.encode(value).decode()

    def get_sort_key(self, value: Any) -> str | None:
        if isinstance(value, NestedHashKey):
            return None
        return sort_keys.encode_json_scalar(value)

    def get_order_key(self, value: Any) -> str | None:
        if type(value) is MultiValue:
            value = value[0]
        if type(value) is str:
            return sort_keys.encode_folded_text(value)
        return self.get_sort_key(value)


@dataclass(frozen=True)
class ConvertedAmount(FieldExpression):
    """A Money field's amount, converted to the org's currency.

    It stores no exchange rates, because a parsed query outlives its request. It has no column,
    because a rate may be missing for rows that the query excludes. See `ordering/column_sort.py`.
    """

    money_field: Field

    @cached_property
    def amount(self) -> StoredField:
        return self._get_money_field("amount")

    @cached_property
    def currency(self) -> StoredField:
        return self._get_money_field("currency")

    def _get_money_field(self, name: str) -> StoredField:
        assert self.money_field.hash_type is not None
        return StoredField((self.money_field, self.money_field.hash_type.fields[name]))

    @property
    def name(self) -> str:
        return f"{self.money_field.name}.converted"

    @property
    def column_sources(self) -> tuple[ColumnSource, ...]:
        return self.amount.column_sources + self.currency.column_sources

    @property
    def index_name(self) -> str:
        return self.name

    async def load_values(
        self, source: loading.ValueSource, records: Sequence[Record]
    ) -> list[Any]:
        assert isinstance(source, ReadTransaction)
        conversion = await load_conversion(source)
        money_values = await loading.load_field_values(source, records, [self.money_field])
        rates = conversion.get_rates(records, money_values)
        return [
            rate and self.convert_amount(money.amount, rate)
            for money, rate in zip(money_values, rates)
        ]

    @staticmethod
    def convert_amount(amount: Decimal, rate: Decimal) -> Decimal:
        return EXACT_CONTEXT.multiply(amount, rate)

    def decode_value(self, encoded_value: str) -> Decimal:
        return Decimal(encoded_value)

    def encode_value(self, value: Any) -> str:
        return format_decimal(value)

    def get_sort_key(self, value: Any) -> str:
        return sort_keys.encode_number(value)
