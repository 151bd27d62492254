"""Column snapshots in Redis: one hash for each record type, with a manifest and its segments.

A segment is the encoded form of a table's ids, its creation sequence numbers or one column. This
module imports no array library, so erasure and maintenance can use it.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from zlib import crc32

import msgspec
from redis.exceptions import ResponseError

from salesgraph.errors import UnavailableError
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.org_cache import Commit, OrgCache
from salesgraph.storage.cache.readers import ColumnSource, IndexRead
from salesgraph.storage.model import keys
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.redis.server import Script
from salesgraph.storage.transactions.commit import TOMBSTONE_MICROSECONDS
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# The seed of every checksum. Increment it when the manifest or `segments.py` changes, so that
# snapshots in the other format count as damaged.
SNAPSHOT_FORMAT = 1
# Fewer rows than this are read from their hashes in a few milliseconds.
MIN_SNAPSHOT_ROWS = 1000
# A segment is stored in chunks, each of which Redis reads or writes in under a millisecond.
BYTES_PER_CHUNK = 256 * 1024
# The sync sets must still list every deletion since the snapshot.
MAX_SNAPSHOT_AGE_MICROSECONDS = TOMBSTONE_MICROSECONDS // 2
# Snapshots are built only while Redis uses less than this fraction of its `maxmemory`.
MAX_MEMORY_RATIO = 0.85

_MANIFEST_FIELD = "manifest"
_SCRIPT = Script("column_snapshot")


class Segment(msgspec.Struct, frozen=True):
    """The location of a segment. The name of each chunk's field is its number."""

    first_chunk: int
    chunk_count: int
    checksum: int


class Manifest(msgspec.Struct, frozen=True):
    """The contents of one snapshot, which has the rows of all partitions."""

    # The snapshot has every change up to this timestamp, and none after this log position.
    commit_timestamp: int
    end_position: str
    row_count: int
    ids: Segment
    seqs: Segment
    columns: list[tuple[ColumnSource, Segment]]
    # The columns that were left out because of their size.
    omitted_sources: list[ColumnSource]


class LeaseLostError(Exception):
    """Another builder holds the lease, or an erase has cancelled this build."""


async def count_rows(
    snapshot: ReadTransaction, record_type: RecordType, partitions: tuple[str, ...]
) -> list[int]:
    """Return the number of `record_type` records in each of `partitions`."""
    list_keys = keys.get_partition_list_keys(partitions, record_type)
    reads = [IndexRead("count", (key,), ("-", "+")) for key in list_keys]
    return await snapshot.begin_scan().load(readers.COUNT, reads)


async def load_manifest(snapshot: ReadTransaction, record_type: RecordType) -> Manifest | None:
    """Return the manifest of `record_type`, or None if the snapshot is missing or unusable."""
    org_cache = snapshot.org_cache
    (encoded,) = await _load_fields(snapshot, record_type, [_MANIFEST_FIELD])
    if not encoded or encoded[:4] != crc32(encoded[4:], SNAPSHOT_FORMAT).to_bytes(4):
        return None
    manifest = msgspec.msgpack.decode(encoded[4:], type=Manifest)
    # This also advances the worker past the position, so that it notices if a failover loses it.
    end_commit = Commit(manifest.end_position, None, 0)
    read = IndexRead("happened", (), (end_commit.position, str(end_commit.timestamp)))
    (is_committed,) = await ReadTransaction(org_cache, snapshot.usage).load(
        readers.IS_COMMITTED, [read]
    )
    age = org_cache.latest_commit.timestamp - manifest.commit_timestamp
    if not is_committed or age > MAX_SNAPSHOT_AGE_MICROSECONDS:
        return None
    return manifest


async def load_segments(
    snapshot: ReadTransaction,
    record_type: RecordType,
    manifest: Manifest,
    segments: Sequence[Segment],
) -> list[bytes] | None:
    """Return the bytes of each of `segments`, or None if the snapshot is replaced or damaged."""
    fields = [
        str(segment.first_chunk + offset)
        for segment in segments
        for offset in range(segment.chunk_count)
    ]
    chunks = iter(await _load_fields(snapshot, record_type, fields))
    encoded_segments = [
        b"".join([next(chunks) for _ in range(segment.chunk_count)]) for segment in segments
    ]
    for segment, encoded in zip(segments, encoded_segments):
        if crc32(encoded, SNAPSHOT_FORMAT) != segment.checksum:
            if await load_manifest(snapshot, record_type) == manifest:
                # It is damaged. Maintenance builds a new one.
                with suppress(UnavailableError):
                    await delete_snapshots(snapshot.org_cache, [record_type])
            return None
    return encoded_segments


async def _load_fields(
    snapshot: ReadTransaction, record_type: RecordType, fields: list[str]
) -> list[bytes]:
    """Return each field of the snapshot's hash, or empty bytes. Each is a separate command."""
    org_cache = snapshot.org_cache
    key = org_cache.prefix + keys.get_column_snapshot_key(record_type)
    snapshot.usage.round_trip_count += 1
    try:
        values = await org_cache.redis.call(key, *[("HGET", key, field) for field in fields])
    except ResponseError:
        # The key is not a hash.
        values = [None] * len(fields)
    return [value or b"" for value in values]


async def has_snapshots(org_cache: OrgCache, record_types: Iterable[RecordType]) -> bool:
    snapshot_keys = [
        org_cache.prefix + keys.get_column_snapshot_key(record_type) for record_type in record_types
    ]
    (key_count,) = await org_cache.redis.call(org_cache.head_key, ("EXISTS", *snapshot_keys))
    return bool(key_count)


def _get_keys(record_types: Iterable[RecordType]) -> list[str]:
    return [
        key
        for record_type in record_types
        for key in (
            keys.get_column_snapshot_key(record_type),
            keys.get_column_staging_key(record_type),
        )
    ]


async def delete_snapshots(org_cache: OrgCache, record_types: Iterable[RecordType]) -> None:
    """Delete the snapshots of `record_types`, and free their memory before returning."""
    prefixed_keys = [org_cache.prefix + key for key in _get_keys(record_types)]
    await org_cache.redis.call(org_cache.head_key, ("DEL", *prefixed_keys))


def erase_snapshots(transaction: WriteTransaction, erased_types: set[RecordType]) -> None:
    """Delete each snapshot that may contain a value or an id of a record of `erased_types`."""
    referrer_types = {
        reference.source for record_type in erased_types for reference in record_type.lists.values()
    }
    if transaction.model.rep in erased_types:
        # A rep's id is also the partition of other records.
        referrer_types.update(transaction.model.listable_types)
    for key in sorted(_get_keys(erased_types | referrer_types)):
        transaction.commands.add("UNLINK", key)


async def has_free_memory(org_cache: OrgCache) -> bool:
    """Return whether the org's server has enough memory left for derived data."""
    (info,) = await org_cache.redis.call(org_cache.head_key, ("INFO", "memory"))
    values = dict(re.findall(rb"(?m)^(used_memory|maxmemory):(\d+)", info))
    max_memory = int(values.get(b"maxmemory", 0))
    return not max_memory or int(values[b"used_memory"]) < MAX_MEMORY_RATIO * max_memory


class SnapshotWriter:
    """Stages and publishes one snapshot. Its methods raise `LeaseLostError`."""

    def __init__(self, org_cache: OrgCache, record_type: RecordType) -> None:
        self._org_cache = org_cache
        self._arguments = (*_get_keys([record_type]), secrets.token_hex(8))
        self._chunk_count = 0

    async def acquire_lease(self) -> None:
        """Call this before reading any value, so that a later erase cancels the build."""
        await self._run_script("begin")

    async def renew_lease(self) -> None:
        await self._run_script("write")

    async def release_lease(self) -> None:
        with suppress(LeaseLostError, UnavailableError):
            await self._run_script("abort")

    async def write_segment(self, encoded: bytes) -> Segment:
        first_chunk = self._chunk_count
        for start in range(0, len(encoded), BYTES_PER_CHUNK):
            chunk = encoded[start : start + BYTES_PER_CHUNK]
            await self._run_script("write", self._chunk_count, chunk)
            self._chunk_count += 1
        chunk_count = self._chunk_count - first_chunk
        return Segment(first_chunk, chunk_count, crc32(encoded, SNAPSHOT_FORMAT))

    async def publish_manifest(self, manifest: Manifest) -> None:
        encoded = msgspec.msgpack.encode(manifest)
        checksum = crc32(encoded, SNAPSHOT_FORMAT).to_bytes(4)
        await self._run_script("write", _MANIFEST_FIELD, checksum + encoded)
        await self._run_script("publish")

    async def _run_script(self, *arguments: str | bytes | int) -> None:
        org_cache = self._org_cache
        command = org_cache.build_script_command(
            _SCRIPT, org_cache.latest_commit, *self._arguments, *arguments
        )
        (holds_lease,) = await org_cache.redis.call(org_cache.head_key, command)
        if not holds_lease:
            raise LeaseLostError
