"""The read operations of `fetch.lua`, and the decoder for the reply of each."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec

from salesgraph.storage.model.keys import MEMBER_ID_OFFSET
from salesgraph.storage.model.types import HashType, RecordType

# Starts a link in a free-form hash, where every other value is JSON.
LINK_MARK = "@"
# Starts a cell whose path reached an array. The segment count, a space and the array follow.
ARRAY_MARK = "*"
# The maximum number of members that one index read returns.
MAX_MEMBERS_PER_READ = 5000
# The memory charged for each JSON item in addition to its length. See `Reader.has_small_items`.
_BYTES_PER_ITEM = 24


class Reader:
    """One read operation of `fetch.lua`, with its decoder.

    Parameters:
        name: The name of the function in `fetch.lua`.
        reply_type: The type of that function's result for one key.
        convert: Converts that result to the value that callers receive.
        cost: The approximate Redis time per key, relative to reading one hash.
        has_small_items: Whether the JSON may consist mostly of tiny items such as `[]`, which use
            far more memory than their length suggests.
    """

    __slots__ = ("_convert", "_decode", "_has_small_items", "cost", "name")

    def __init__(
        self,
        name: str,
        reply_type: Any,
        convert: Callable[[Any], Any] | None = None,
        cost: int = 1,
        has_small_items: bool = False,
    ) -> None:
        self.name = name
        self.cost = cost
        self._convert = convert
        self._has_small_items = has_small_items
        self._decode = msgspec.json.Decoder(
            list[reply_type], strict=False, dec_hook=_decode_json_field
        ).decode

    def decode(self, replies: bytes) -> list[Any]:
        values: list[Any] = self._decode(replies)
        convert = self._convert
        if convert is None:
            return values
        return [convert(value) for value in values]

    def estimate_size(self, replies: bytes) -> int:
        """Return the JSON length that is charged against the cache's memory limit."""
        if not self._has_small_items:
            return len(replies)
        item_count = replies.count(b",") + replies.count(b"[") + replies.count(b"{")
        return len(replies) + _BYTES_PER_ITEM * item_count


def _decode_json_field(cls: type, text: str) -> Any:
    """Decode a hash field that is stored as JSON, such as a list of tags."""
    return cls(msgspec.json.decode(text))


class IndexRead(msgspec.Struct, frozen=True, array_like=True, cache_hash=True, gc=False):
    """A read with arguments, such as a range of a sorted set.

    Its result is cached, with the read itself as the key, until one of `keys` is written.
    """

    name: str
    keys: tuple[str, ...]
    arguments: tuple[str | int | tuple[str, ...], ...] = ()
    # The maximum number of members to return.
    limit: int = 0

    @property
    def cost(self) -> int:
        """The approximate Redis time, in the units of `Reader.cost`."""
        return 1 + (self.limit + 4 * len(self.keys)) // 16


# The key by which a value is loaded and cached: a Redis key or an index read.
type Key = str | IndexRead


class NestedHashKey(str):
    """The Redis key of an object that is nested in a free-form object."""

    __slots__ = ()


class ColumnSource(msgspec.Struct, frozen=True, order=True, cache_hash=True):
    """The storage location of one column's value in each record of a type."""

    # The suffix that follows the record's id in the key of the hash.
    suffix: str
    # A field of that hash, or the segments of an attribute path that starts in it.
    field: str | tuple[str, ...]
    # The encoded value to use if none is stored.
    default: str | None = None

    @property
    def hash_count(self) -> int:
        """The maximum number of hashes that Redis reads for one value."""
        if isinstance(self.field, tuple):
            return len(self.field)
        return 1


class ChangedRecord(msgspec.Struct, array_like=True):
    """The current state of a record that is listed in a sync set."""

    # The index of the sync set in the read's keys, and the record's score in that set.
    key_index: int
    commit_timestamp: str
    id: str
    # None if the record has been deleted.
    seq: int | None
    partition: str | None
    share: str | None
    encoded_values: list[str | None]


@cache
def get_reader(hash_type: HashType) -> Reader:
    """Return the reader for a record type or a nested object type."""
    if not isinstance(hash_type, RecordType):
        # Redis stores no empty hash, so a missing hash represents an object whose fields are all
        # null. A class with a required field has no such instance, and raises TypeError.
        with suppress(TypeError):
            empty_object = hash_type.cls()
            return Reader("hash", hash_type.cls | None, lambda decoded: decoded or empty_object)
    return Reader("hash", hash_type.cls | None)


def _decode_free_form(fields: dict[str, str] | None) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, text in sorted((fields or {}).items()):
        if text.startswith(LINK_MARK):
            members[name] = NestedHashKey(text[1:])
        else:
            members[name] = msgspec.json.decode(text)
    return members


def _decode_list(reply: list[str] | int | None) -> list[str] | int:
    if isinstance(reply, int):
        return reply
    return [member[MEMBER_ID_OFFSET:] for member in reply or ()]


FIELDS = Reader("hash", dict[str, str] | None)
FREE_FORM = Reader("hash", dict[str, str] | None, _decode_free_form, has_small_items=True)
# A list of records: their ids if it is short, and otherwise only their count.
LIST = Reader("list", list[str] | int | None, _decode_list, cost=2)
# A key of any type, left undecoded.
ANY = Reader("any", msgspec.Raw)

# These readers accept an `IndexRead`. `fetch.lua` documents the arguments and result of each.
ENTRIES = Reader("entries", list[str] | None, lambda entries: entries or [])
MEMBERS = Reader("members", tuple[str, list[str] | None])
COUNT = Reader("count", int)
SIZE = Reader("size", int)
# The entries of sync sets after a commit timestamp.
SYNC_ENTRIES = Reader("stamped", list[str] | None, lambda rows: rows or [], has_small_items=True)
CELLS = Reader("cells", list[list[str | None]])
CHANGED = Reader(
    "changed", list[ChangedRecord] | None, lambda rows: rows or [], has_small_items=True
)
HISTORY = Reader("history", tuple[int, list[str] | None, bool])
UNDO_ENTRIES = Reader("undo_entries", tuple[int, list[str] | None])
STAGE_ENTRIES = Reader("stage_entries", list[tuple[int, str | None, str | None, int, str] | None])
HISTORY_TAILS = Reader("history_tails", list[tuple[int, str] | None])
COMMITS = Reader("commits", list[tuple[int, int, str | None]] | None)
SCORES = Reader("scores", list[int])
# Whether a log position is in the org's commit history.
IS_COMMITTED = Reader("happened", bool)
MISSING = Reader("missing", list[int] | None)
LENGTH = Reader("length", int)
TYPE = Reader("type", str)
INDEX_READERS = {
    reader.name: reader
    for reader in (
        ENTRIES,
        MEMBERS,
        COUNT,
        SIZE,
        CELLS,
        CHANGED,
        SYNC_ENTRIES,
        SCORES,
        HISTORY,
        UNDO_ENTRIES,
        IS_COMMITTED,
        MISSING,
        LENGTH,
        TYPE,
    )
}
