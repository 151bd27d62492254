"""The encoding of a column snapshot's segments: raw array buffers, compressed with Zstandard.

Arrow's IPC format is several times as large, because it stores ascending offsets and codes as they
are. Their differences compress to almost nothing.
"""

from collections.abc import Buffer

import msgspec
import numpy as np
import pyarrow as pa

from salesgraph.storage.query.columnar.columns import Column, ColumnDictionary, NumericArray

# It decompresses into Arrow's memory, three times as fast as the standard library's.
_CODEC = pa.Codec("zstd", compression_level=1)


class _Compressed(msgspec.Struct, array_like=True):
    size_bytes: int
    data: bytes

    @classmethod
    def from_buffer(cls, buffer: Buffer) -> _Compressed:
        return cls(memoryview(buffer).nbytes, _CODEC.compress(buffer, asbytes=True))

    def decompress_buffer(self) -> pa.Buffer:
        return _CODEC.decompress(self.data, self.size_bytes)


class _Integers(msgspec.Struct, array_like=True):
    """An array of integers, stored as differences if most exceed their predecessor."""

    dtype: str
    is_delta: bool
    compressed: _Compressed


class _Strings(msgspec.Struct, array_like=True):
    """An array of strings, of which at most one is null."""

    offsets: _Integers
    compressed: _Compressed
    null_index: int | None


def _pack_integers(integers: NumericArray) -> _Integers:
    differences = np.diff(integers, prepend=0)
    is_delta = len(integers) > 0 and np.mean(differences >= 0) > 0.9
    stored = differences if is_delta else integers
    # A signed type with this minimum also has the range of the positive numbers.
    dtype = np.min_scalar_type(-1 - int(np.abs(stored).max(initial=0))).newbyteorder("<")
    compressed = _Compressed.from_buffer(stored.astype(dtype).tobytes())
    return _Integers(dtype.str, bool(is_delta), compressed)


def _unpack_integers(packed: _Integers, dtype: type[np.integer]) -> NumericArray:
    stored = np.frombuffer(packed.compressed.decompress_buffer(), packed.dtype)
    if packed.is_delta:
        return np.cumsum(stored, dtype=dtype)
    return stored.astype(dtype)


def _pack_strings(strings: pa.Array) -> _Strings:
    null_index = None
    if strings.null_count:
        null_index = strings.is_null().index(True).as_py()
    # A concatenation has no offset and no unused bytes, which could contain obsolete values.
    _, offsets_buffer, data_buffer = pa.concat_arrays([strings.fill_null("")]).buffers()
    offsets = np.frombuffer(offsets_buffer, np.int32, len(strings) + 1)
    compressed = _Compressed.from_buffer(data_buffer.slice(0, int(offsets[-1])))
    return _Strings(_pack_integers(offsets), compressed, null_index)


def _unpack_strings(packed: _Strings) -> pa.Array:
    offsets = _unpack_integers(packed.offsets, np.int32)
    length = len(offsets) - 1
    validity = None
    if packed.null_index is not None:
        is_valid = np.ones(length, bool)
        is_valid[packed.null_index] = False
        validity = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    data = packed.compressed.decompress_buffer()
    return pa.Array.from_buffers(pa.string(), length, [validity, pa.py_buffer(offsets), data])


def encode_ids(ids: pa.Array) -> bytes:
    return msgspec.msgpack.encode(_pack_strings(ids))


def decode_ids(segment: bytes) -> pa.Array:
    return _unpack_strings(msgspec.msgpack.decode(segment, type=_Strings))


def encode_seqs(seqs: NumericArray) -> bytes:
    return msgspec.msgpack.encode(_pack_integers(seqs))


def decode_seqs(segment: bytes) -> NumericArray:
    return _unpack_integers(msgspec.msgpack.decode(segment, type=_Integers), np.int64)


def encode_column(column: Column) -> bytes:
    """Encode `column` without the obsolete strings of its dictionary."""
    codes, dictionary = column.compact_dictionary()
    return msgspec.msgpack.encode((_pack_integers(codes), _pack_strings(dictionary.strings)))


def decode_column(segment: bytes) -> Column:
    codes, strings = msgspec.msgpack.decode(segment, type=tuple[_Integers, _Strings])
    return Column(_unpack_integers(codes, np.int32), ColumnDictionary(_unpack_strings(strings)))
