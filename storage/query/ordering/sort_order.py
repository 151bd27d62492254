"""Sort orders, record positions and pagination cursors.

A position is a byte string that compares in the sort order: one component for each sort field,
followed by the record's index member. A cursor encodes a position instead of a record id, so it
stays valid when that record is changed or deleted.
"""

import binascii
import re
from base64 import urlsafe_b64decode
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from typing import Any
from zlib import crc32

from msgspec import Struct

from salesgraph.errors import BadInputError
from salesgraph.storage.model import keys, sort_keys
from salesgraph.storage.model.records import Money, Record
from salesgraph.storage.model.traits import Tags
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.expressions import ConvertedAmount, FieldExpression, StoredField
from salesgraph.storage.transactions.read_transaction import ReadTransaction

DEFAULT_PAGE_SIZE = 100

# Greater than every other component, so that nulls sort last in both directions.
_NULL_COMPONENT = b"\xff"
_INVERT_BYTES = bytes(reversed(range(256)))
_TO_URL_SAFE_BASE64 = bytes.maketrans(b"+/", b"-_")
_MEMBER_PATTERN = re.compile(r"[0-9a-f]{13} \S+")


@dataclass(frozen=True)
class Sort:
    """One field of a sort order, and its direction."""

    expression: FieldExpression
    descending: bool

    def encode_sort_key(self, sort_key: str | None) -> bytes:
        """Return the position component for `sort_key`. Descending order inverts its bytes."""
        if sort_key is None or sort_key == sort_keys.NULL:
            return _NULL_COMPONENT
        return self.apply_direction(sort_key.encode() + b"\t")

    def apply_direction(self, component: bytes) -> bytes:
        if self.descending:
            return component.translate(_INVERT_BYTES)
        return component

    def decode_sort_key(self, component: bytes) -> str:
        """Return the sort key that `component` encodes."""
        if component == _NULL_COMPONENT:
            return sort_keys.NULL
        return self.apply_direction(component).decode(errors="ignore").removesuffix("\t")

    @cached_property
    def value_encoder(self) -> Callable[[Any], bytes]:
        """A function that converts a field value to its position component."""
        expression = self.expression

        def encode_value(value: Any) -> bytes:
            if value is None:
                return _NULL_COMPONENT
            return self.encode_sort_key(expression.get_order_key(value))

        # Dates and enums have few distinct values, which recur across requests.
        if isinstance(expression, StoredField):
            field = expression.field
            if field.type is date or field.scalar.has_low_cardinality:
                return lru_cache(2048)(encode_value)
        return encode_value

    def get_first_component(self, position: bytes) -> bytes:
        """Return the leading component of `position`, which this sort must have encoded."""
        if position.startswith(_NULL_COMPONENT):
            return _NULL_COMPONENT
        return position[: position.find(self.encode_sort_key("")) + 1]


type Order = tuple[Sort, ...]


class PageWindow(Struct, frozen=True, gc=False):
    """The first `size` positions in the range [`low`, `high`), or the last if `backwards`."""

    size: int = DEFAULT_PAGE_SIZE
    backwards: bool = False
    low: bytes | None = None
    high: bytes | None = None


def get_sortable_expressions(record_type: RecordType) -> list[FieldExpression]:
    """Return the expressions that `orderBy` accepts for `record_type`."""
    paths = record_type.field_paths.values()
    expressions: list[FieldExpression] = [
        StoredField.from_field_path(path) for path in paths if path.field.type is not Tags
    ]
    for field in record_type.nested_fields:
        if field.hash_type and field.hash_type.cls is Money:
            expressions.append(ConvertedAmount(field))
    return expressions


async def compute_positions(
    snapshot: ReadTransaction, records: Sequence[Record], order: Order, include_members: bool = True
) -> list[bytes]:
    """Return the position of each of `records` in `order`.

    `include_members` can be False for a stable sort of records that are in creation order.
    """
    components = []
    for sort in order:
        values = await sort.expression.load_values(snapshot, records)
        components.append(list(map(sort.value_encoder, values)))
    if include_members:
        components.append(
            [keys.MEMBER_FORMAT_BYTES % (record.seq, record.id.encode()) for record in records]
        )
    if len(components) == 1:
        return components[0]
    return [b"".join(row) for row in zip(*components)]


def split_position(order: Order, position: bytes) -> tuple[list[bytes], str]:
    """Split `position` into its sort components and its index member."""
    components = []
    for sort in order:
        components.append(sort.get_first_component(position))
        position = position[len(components[-1]) :]
    return components, position.decode(errors="ignore")


@lru_cache(256)
def _compute_checksum_seed(record_type: RecordType, order: Order) -> int:
    """Return the CRC seed that makes a cursor valid only for `record_type` and `order`."""
    sorts = "".join(
        f" {sort.expression.name}{sort.descending:d}{sort.expression.order_id}" for sort in order
    )
    return crc32((record_type.key + sorts).encode())


def encode_cursors(
    record_type: RecordType, order: Order, record_positions: Sequence[bytes]
) -> list[str]:
    """Return the cursor of each position: a CRC-32 and the position, in URL-safe base64."""
    checksum_seed = _compute_checksum_seed(record_type, order)
    # A large response has a cursor for each record, so all are made URL-safe in one call.
    encoded_lines = [
        binascii.b2a_base64(crc32(position, checksum_seed).to_bytes(4) + position)
        for position in record_positions
    ]
    return b"".join(encoded_lines).translate(_TO_URL_SAFE_BASE64).decode().split()


def decode_cursor(record_type: RecordType, order: Order, cursor: str, argument: str) -> bytes:
    """Return the position in `cursor`. If it is invalid, raise `BadInputError` for `argument`."""
    try:
        payload = urlsafe_b64decode(cursor)
    except ValueError:
        payload = b""
    position = payload[4:]
    expected_checksum = crc32(position, _compute_checksum_seed(record_type, order)).to_bytes(4)
    is_checksum_valid = payload[:4] == expected_checksum
    if not (is_checksum_valid and _MEMBER_PATTERN.fullmatch(split_position(order, position)[1])):
        message = f"`{argument}` is not a cursor of {record_type.plural} in this order."
        raise BadInputError(f"{message} Restart pagination without it.", field=argument)
    return position
