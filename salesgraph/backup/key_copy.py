"""A copy of an org's primary keys in a temporary SQLite file, from which a backup is written."""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import chain

import msgspec

from salesgraph.backup.file_format import Line
from salesgraph.storage.model import keys
from salesgraph.storage.model.keys import KeyKind
from salesgraph.storage.model.registry import Model

# A key, its kind and its JSON value.
type Row = tuple[str, str | None, bytes]

# The kinds of copied keys. Those that are also kinds of lines have the same names.
RECORD = "record"
NESTED = "nested"
TRASHED = "trashed"
HISTORY = "history"
LINKS = "links"
TOKEN = "token"
HASH = "hash"
METADATA = "metadata"

_KINDS_BY_KEY = {
    keys.META: METADATA,
    keys.CATALOG: METADATA,
    keys.WEBHOOKS: METADATA,
    keys.LINK_JOBS: HASH,
}
_KINDS_BY_KEY_KIND = {
    KeyKind.RECORD: RECORD,
    KeyKind.NESTED: NESTED,
    KeyKind.TOKEN: TOKEN,
    KeyKind.ERASURE: HASH,
    KeyKind.ALIAS: HASH,
}

# `value` is the JSON of a hash or of a short sorted set, or the length of a history or a long set.
_CREATE_TABLES = """
pragma cache_size = -16000;
create table scanned (key text, kind text);
create table items (key text primary key, kind text, value text);
create table lines (line blob);
"""
_SELECT_SCANNED = "select key, kind from scanned group by key order by key"
_UPSERT_ITEM = "insert or replace into items values (?, ?, nullif(cast(? as text), 'null'))"
# In this order, the records of a batch share most of their lists and indexes.
_SELECT_RECORD_LINES = """
select cast('["record",' || json_quote(key) || ',{' || json_quote(key) || ':' || value || coalesce((
  select group_concat(',' || json_quote(nested.key) || ':' || nested.value, '')
  from items as nested
  where nested.key > root.key || ':' and nested.key < root.key || ';' and nested.kind = 'nested'
), '') || '}]' as blob)
from items as root where kind = 'record' and value not null
order by substr(key, 1, instr(key, ':')), json_extract(value, '$.holder'),
  json_extract(value, '$.seq')
"""
_SELECT_OTHER_LINES = """
select cast('["' || kind || '",' || json_quote(key) || ',' || value || ']' as blob) from items
where kind in ('trashed', 'links', 'token', 'hash') and substr(value, 1, 1) in ('{', '[')
order by kind != 'trashed'
"""
_SELECT_LENGTHS = """
select key, cast(value as integer) from items
where kind in ('history', 'links') and cast(value as integer) > 0 order by key
"""
_SELECT_TOTALS = """
select count(*) filter (where kind = 'record'), max(iif(kind = 'hash' and key glob ?, (
  select max(cast(field.value as integer)) from json_each(items.value) as field
), 0)) from items where value not null
"""


class KeyCopy:
    """The values of an org's primary keys, and the lines that were read after them."""

    def __init__(self, model: Model) -> None:
        self._types = model.types
        self._kinds_by_pattern: dict[tuple[str, str], str | None] = {}
        # An empty name creates a temporary file that SQLite deletes on close.
        self._connection = sqlite3.connect("")
        self._connection.executescript(_CREATE_TABLES)

    def close(self) -> None:
        self._connection.close()

    def get_kind(self, key: str) -> str | None:
        """Return the kind of `key`, or None if a restore derives or discards it."""
        prefix, _, rest = key.partition(":")
        suffix = rest.partition(":")[2]
        if prefix not in self._types or not rest or ":" in suffix:
            return self._classify_key(key)
        # Most keys are a record id with at most one suffix. The id does not affect their kind.
        pattern = prefix, suffix
        if pattern not in self._kinds_by_pattern:
            self._kinds_by_pattern[pattern] = self._classify_key(key)
        return self._kinds_by_pattern[pattern]

    def _classify_key(self, key: str) -> str | None:
        key_kind = keys.classify_key(key, self._types).kind
        if key_kind not in (KeyKind.HISTORY, KeyKind.METADATA):
            return _KINDS_BY_KEY_KIND.get(key_kind)
        match key.split(":"):
            case ["import", _]:
                return HASH
            case ["columns" | "deleted" | "import" | "size", *_]:
                return None
            case [_, _, "history", _]:
                return HISTORY
            case [_, _, "trashed"]:
                return TRASHED
            case [_, _, "trash", _, "links"]:
                return LINKS
        return _KINDS_BY_KEY.get(key)

    def add_scanned_keys(self, scanned_keys: list[str]) -> None:
        rows = [(key, kind) for key in scanned_keys if (kind := self.get_kind(key))]
        self._connection.executemany("insert into scanned values (?, ?)", rows)

    def iter_scanned_keys(self) -> Iterator[tuple[str, str]]:
        """Yield each scanned key and its kind in key order, in which SQLite inserts fastest."""
        return self._connection.execute(_SELECT_SCANNED)

    def store_values(self, rows: Iterable[Row]) -> None:
        self._connection.executemany(_UPSERT_ITEM, rows)

    def store_hashes(self, hashes: Iterable[tuple[str, bytes]]) -> list[str]:
        """Implement `consistent_copy.HashStore`. The scan has found every linked key already."""
        self.store_values((key, self.get_kind(key), value) for key, value in hashes)
        return []

    def get_fields(self, key: str) -> dict[str, str]:
        query = "select value from items where key = ? and value not null"
        row = self._connection.execute(query, [key]).fetchone()
        return msgspec.json.decode(row[0], type=dict[str, str]) if row else {}

    def iter_lengths(self) -> Iterator[tuple[str, int]]:
        """Yield each history and each long set of links, of which only the length was copied."""
        return self._connection.execute(_SELECT_LENGTHS)

    def compute_totals(self) -> tuple[int, int]:
        """Return the number of live records, and the timestamp of the last erasure or 0."""
        erasure_pattern = keys.get_erasure_key("*")
        ((record_count, timestamp),) = self._connection.execute(_SELECT_TOTALS, [erasure_pattern])
        return record_count, timestamp or 0

    def append_line(self, line: Line) -> None:
        self._connection.execute("insert into lines values (?)", [msgspec.json.encode(line)])

    def iter_encoded_lines(self) -> Iterator[bytes]:
        queries = _SELECT_RECORD_LINES, _SELECT_OTHER_LINES, "select line from lines order by rowid"
        for (encoded_line,) in chain.from_iterable(map(self._connection.execute, queries)):
            yield encoded_line
