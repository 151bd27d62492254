"""A copy of an org's hashes in a temporary SQLite file, from which an export reads its records."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from salesgraph.limits import RequestUsage
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import Key, Reader
from salesgraph.storage.model.records import CREATED_BY, CREATED_VIA, FEED_STATE, RESTORED, Record
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.types import RecordType
from salesgraph.transfer.batches import split_into_batches

RECORDS_PER_BATCH = 2000
# Typed nested hashes up to this size are left out of a record's size, which saves a subquery.
SMALL_HASH_BYTES = 1000

# A record's ID and its approximate size in bytes.
type SizedId = tuple[str, int]

# `type` and `seq` are set for a record's root hash, and are null for nested hashes.
_CREATE_TABLE = "create table hashes (key text primary key, type text, seq integer, json blob)"
_CREATE_INDEX = "create index if not exists in_order on hashes (type, seq, key)"
_UPSERT_HASH = "insert or replace into hashes values (?, ?, ?, ?)"
_SELECT_HASHES = (
    "select hashes.json from json_each(?) as requested "
    "left join hashes on hashes.key = requested.value"
)
# `{size}` is one of the two expressions for the size of a record.
_ROOT_SIZE = "length(json)"
_TOTAL_SIZE = """length(json) + (
    select coalesce(sum(length(nested.json)), 0) from hashes as nested
    where nested.key > hashes.key || ':' and nested.key < hashes.key || ';'
)"""
_SELECT_IDS = "select key, {size} from hashes where type = ? order by seq, key"
_SELECT_RECORDS = "select json, {size} from hashes where type = ? order by seq, key"
_COUNT_RECORDS = "select count(*) from hashes where type = ?"
_SELECT_IDS_WITH_HISTORY = f"""
select key, size
from (select key, {{size}} as size, cast(json as text) as fields from hashes where type = ?)
where json_extract(fields, '$.version') != '1' or json_extract(fields, '$.{CREATED_BY}') not null
or json_extract(fields, '$.{CREATED_VIA}') not null or json_extract(fields, '$.{RESTORED}') not null
or json_extract(fields, '$.{FEED_STATE}') not null
"""


class _RecordHeader(msgspec.Struct, gc=False):
    """The fields of a record's hash that are needed to index it."""

    seq: str
    attributes: str | None = None


_decode_header = msgspec.json.Decoder(_RecordHeader).decode
_decode_fields = msgspec.json.Decoder(dict[str, str]).decode


class OrgCopy:
    """A temporary copy of an org's hashes.

    It implements the `loading.ValueSource` protocol, so records are assembled by the same code as
    for reads from Redis.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.usage = RequestUsage(None)
        self._types_with_attributes: set[str] = set()
        self._has_large_nested_hash = False
        # An empty name creates a temporary file that SQLite deletes on close.
        self._connection = sqlite3.connect("")
        # With the default cache of 2 MB, IDs in random order cause frequent cache misses.
        self._connection.execute("pragma cache_size = -16000")
        self._connection.execute(_CREATE_TABLE)

    def close(self) -> None:
        self._connection.close()

    def store_hashes(self, hashes: Iterable[tuple[str, bytes]]) -> list[str]:
        """Store (key, JSON) pairs, and return the linked keys that are not yet in the copy."""
        rows: list[tuple[str, str | None, str | None, bytes]] = []
        linked_keys = []
        for key, raw_hash in hashes:
            encoded_hash = bytes(raw_hash)
            if not encoded_hash.startswith(b"{"):
                # The key was deleted, or is not a hash.
                rows.append((key, None, None, b"null"))
                continue
            if key.count(":") == 1:
                type_key = key.partition(":")[0]
                header = _decode_header(encoded_hash)
                rows.append((key, type_key, header.seq, encoded_hash))
                if header.attributes:
                    self._types_with_attributes.add(type_key)
            else:
                rows.append((key, None, None, encoded_hash))
                self._has_large_nested_hash |= len(encoded_hash) > SMALL_HASH_BYTES
            # Most hashes have no links. This substring test avoids decoding their fields.
            if b"%b:" % key.encode() in encoded_hash:
                linked_keys += _find_linked_keys(key, _decode_fields(encoded_hash))
        self._connection.executemany(_UPSERT_HASH, rows)
        linked_hashes = zip(linked_keys, self._get_encoded_hashes(linked_keys))
        return [key for key, encoded_hash in linked_hashes if encoded_hash is None]

    async def load(self, reader: Reader, keys: Sequence[Key]) -> list[Any]:
        encoded_hashes = self._get_encoded_hashes(keys)
        return _decode_hashes(reader, [encoded_hash or b"null" for encoded_hash in encoded_hashes])

    def iter_sized_ids(self, record_type: RecordType) -> Iterator[SizedId]:
        """Return the IDs and sizes of the records of `record_type`, in creation order."""
        return self._query_by_type(_SELECT_IDS, record_type)

    def iter_record_batches(self, record_type: RecordType) -> Iterator[list[Record]]:
        """Yield the records of `record_type` in batches, in creation order."""
        rows = self._query_by_type(_SELECT_RECORDS, record_type)
        for batch in split_into_batches(rows, RECORDS_PER_BATCH, itemgetter(1)):
            encoded_hashes = [encoded_hash for encoded_hash, _ in batch]
            yield _decode_hashes(readers.get_reader(record_type), encoded_hashes)

    def count_records(self, record_type: RecordType) -> int:
        ((record_count,),) = self._query_by_type(_COUNT_RECORDS, record_type)
        return int(record_count)

    def find_keys(self, prefix: str) -> list[str]:
        """Return the sorted keys that start with `prefix`, which must contain no wildcard."""
        query = "select key from hashes where key glob ? order by key"
        return [key for (key,) in self._connection.execute(query, [prefix + "*"])]

    def has_attributes(self, record_type: RecordType) -> bool:
        """Return False only if no record of `record_type` has attributes."""
        return record_type.key in self._types_with_attributes

    def find_ids_with_possible_history(self, record_type: RecordType) -> list[SizedId]:
        return list(self._query_by_type(_SELECT_IDS_WITH_HISTORY, record_type))

    def _query_by_type(self, query: str, record_type: RecordType) -> sqlite3.Cursor:
        # Create the index at the first query, so that the inserts need not maintain it.
        self._connection.execute(_CREATE_INDEX)
        includes_nested = self._has_large_nested_hash or self.has_attributes(record_type)
        query = query.format(size=_TOTAL_SIZE if includes_nested else _ROOT_SIZE)
        return self._connection.execute(query, [record_type.key])

    def _get_encoded_hashes(self, keys: Sequence[Key]) -> list[bytes | None]:
        rows = self._connection.execute(_SELECT_HASHES, [msgspec.json.encode(keys).decode()])
        return [encoded_hash for (encoded_hash,) in rows]


def _decode_hashes(reader: Reader, encoded_hashes: list[bytes]) -> list[Any]:
    return reader.decode(b"[%b]" % b",".join(encoded_hashes))


def _find_linked_keys(key: str, fields: dict[str, str]) -> list[str]:
    """Return the keys of a hash's nested objects, which all have `key` as a prefix."""
    values = [value.removeprefix(readers.LINK_MARK) for value in fields.values()]
    return [value for value in values if value.startswith(key + ":")]
