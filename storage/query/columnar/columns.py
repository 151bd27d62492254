"""Dictionary-encoded columns: an integer code for each row, and each distinct string once."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from salesgraph.limits import RequestUsage

type NumericArray = NDArray[Any]
type BooleanArray = NDArray[np.bool_]

# The `RequestUsage` scan cost of one value. Comparing or counting a value costs 1.
HASHING_COST = 4
PYTHON_COST = 20
# A computation above this cost runs in a thread, where numpy and Arrow release the GIL.
THREAD_COST_THRESHOLD = 600_000
# Cheaper computations accumulate, and yield to the event loop about every 2 ms. Yielding more often
# would evict each request's arrays from the CPU cache.
COST_PER_VALUE = 150
# The number of strings that Python converts before it yields to the event loop.
STRINGS_PER_YIELD = 1000
# Python converts fewer strings than this faster than a `BulkConverter`.
MIN_BULK_STRINGS = 200


class BulkConverter(NamedTuple):
    """Converts the usual strings of a dictionary at once. See `bulk_conversions.py`."""

    # Returns a mask of the strings that `convert` accepts.
    select: Callable[[pa.Array], BooleanArray]
    convert: Callable[[pa.Array], pa.Array]
    # The scan cost of `select` for one string. `convert` costs twice as much.
    cost_per_string: int = HASHING_COST


async def run_computation[T](
    usage: RequestUsage, cost: int, function: Callable[..., T], *arguments: Any
) -> T:
    """Charge `cost` to `usage`, and call `function` without blocking the event loop for long."""
    usage.add_scan_cost(cost)
    if cost > THREAD_COST_THRESHOLD:
        return await asyncio.to_thread(function, *arguments)
    result = function(*arguments)
    await usage.yield_periodically(cost // COST_PER_VALUE)
    return result


def convert_to_mask(array: pa.Array) -> BooleanArray:
    """Convert a Boolean Arrow `array` to a numpy mask. Nulls become False."""
    mask: BooleanArray = array.fill_null(False).to_numpy(zero_copy_only=False)
    return mask


def build_string_array(strings: Sequence[str | None]) -> pa.Array:
    return pa.array(strings, pa.string())


async def _convert_in_chunks(
    usage: RequestUsage, strings: pa.Array, convert: Callable[[Any], Any], type_: pa.DataType
) -> list[pa.Array]:
    usage.add_scan_cost(len(strings) * PYTHON_COST)
    chunks = []
    for offset in range(0, len(strings), STRINGS_PER_YIELD):
        if offset:
            await usage.yield_to_event_loop()
        batch = strings.slice(offset, STRINGS_PER_YIELD).to_pylist()
        chunks.append(pa.array([convert(string) for string in batch], type_))
    return chunks


async def _convert_in_bulk(
    usage: RequestUsage,
    strings: pa.Array,
    convert: Callable[[Any], Any],
    type_: pa.DataType,
    bulk_converter: BulkConverter,
) -> pa.Array:
    """Convert `strings` with `bulk_converter`, and those that it does not accept with `convert`."""
    cost = bulk_converter.cost_per_string * len(strings)
    mask = await run_computation(usage, cost, bulk_converter.select, strings)
    other_chunks = await _convert_in_chunks(usage, strings.filter(~mask), convert, type_)

    def convert_and_merge() -> pa.Array:
        if not other_chunks:
            return bulk_converter.convert(strings)
        converted = bulk_converter.convert(strings.filter(mask))
        indexes = np.where(mask, np.cumsum(mask), len(converted) + np.cumsum(~mask)) - 1
        return pa.concat_arrays([converted, *other_chunks]).take(indexes)

    return await run_computation(usage, 2 * cost, convert_and_merge)


class ColumnDictionary:
    """A column's distinct strings, including null, and a cache of arrays derived from them.

    The strings are immutable. An extended dictionary inherits the derived arrays, and computes only
    the elements for its new strings.
    """

    def __init__(
        self, strings: pa.Array, derived_arrays: dict[Hashable, pa.Array] | None = None
    ) -> None:
        self.strings = strings
        # Each array covers a prefix of `strings`.
        self._derived_arrays = derived_arrays or {}
        # Cached because Arrow's `nbytes` is slow, and every scan measures its table.
        self._arrow_bytes = self._measure_arrow_bytes()
        # Cached arrays that depend on all the strings together, such as their ranks.
        self.summaries: dict[Hashable, Sequence[Any]] = {}
        # Concurrent fields and requests that need the same derived array compute it only once.
        self._derive_lock = asyncio.Lock()

    def __len__(self) -> int:
        return len(self.strings)

    @property
    def size_bytes(self) -> int:
        size_bytes = self._arrow_bytes
        for summary in self.summaries.values():
            for array in summary:
                size_bytes += getattr(array, "nbytes", 0)
        return size_bytes

    def _measure_arrow_bytes(self) -> int:
        return sum(array.nbytes for array in [self.strings, *self._derived_arrays.values()])

    def has_derived_array(self, cache_key: Hashable) -> bool:
        """Return whether an array is cached under `cache_key` and covers all the strings."""
        derived_array = self._derived_arrays.get(cache_key)
        return derived_array is not None and len(derived_array) == len(self)

    async def compute_derived_array(
        self,
        usage: RequestUsage,
        cache_key: Hashable,
        convert: Callable[[Any], Any],
        type_: pa.DataType,
        bulk_converter: BulkConverter | None = None,
    ) -> pa.Array:
        """Return `convert` of each string, cached under a `cache_key` that identifies `convert`."""
        if self.has_derived_array(cache_key):
            return self._derived_arrays[cache_key]
        async with self._derive_lock:
            derived_array = self._derived_arrays.get(cache_key, pa.array([], type_))
            if len(derived_array) < len(self):
                strings = self.strings.slice(len(derived_array))
                if bulk_converter and len(strings) >= MIN_BULK_STRINGS:
                    chunks = [
                        await _convert_in_bulk(usage, strings, convert, type_, bulk_converter)
                    ]
                else:
                    chunks = await _convert_in_chunks(usage, strings, convert, type_)
                derived_array = await self._concat_chunks(usage, [derived_array, *chunks])
                self._derived_arrays[cache_key] = derived_array
                self._arrow_bytes = self._measure_arrow_bytes()
        return derived_array

    async def convert_strings(
        self, usage: RequestUsage, convert: Callable[[Any], Any], type_: pa.DataType
    ) -> pa.Array:
        """Return `convert` of each string, without caching the result."""
        chunks = await _convert_in_chunks(usage, self.strings, convert, type_)
        return await self._concat_chunks(usage, [pa.array([], type_), *chunks])

    async def _concat_chunks(self, usage: RequestUsage, chunks: list[pa.Array]) -> pa.Array:
        """Concatenate `chunks`. For dictionary arrays, this hashes their distinct values."""
        filled_chunks = [chunk for chunk in chunks if len(chunk)]
        if len(filled_chunks) == 1:
            return filled_chunks[0]
        return await run_computation(usage, 2 * HASHING_COST * len(self), pa.concat_arrays, chunks)

    def encode_strings(
        self, strings: Sequence[str | None]
    ) -> tuple[ColumnDictionary, NumericArray]:
        """Return a dictionary that also contains a short list of `strings`, and their codes."""
        existing_codes = pc.indices_nonzero(pc.is_in(self.strings, build_string_array(strings)))
        codes = dict(zip(self.strings.take(existing_codes).to_pylist(), existing_codes.to_pylist()))
        new_strings = [string for string in dict.fromkeys(strings) if string not in codes]
        dictionary = self
        if new_strings:
            codes.update(zip(new_strings, range(len(self), len(self) + len(new_strings))))
            extended_strings = pa.concat_arrays([self.strings, build_string_array(new_strings)])
            dictionary = ColumnDictionary(extended_strings, dict(self._derived_arrays))
        return dictionary, np.array([codes[string] for string in strings], np.int32)


class Column(NamedTuple):
    """The values of one field in all the rows of a table or frame."""

    # For each row, the index of its string in `dictionary`.
    codes: NumericArray
    dictionary: ColumnDictionary

    @classmethod
    def from_strings(cls, strings: pa.Array) -> Column:
        encoded = pc.dictionary_encode(strings, null_encoding="encode")
        return cls(encoded.indices.to_numpy(), ColumnDictionary(encoded.dictionary))

    @property
    def size_bytes(self) -> int:
        return int(self.codes.nbytes) + self.dictionary.size_bytes

    @property
    def needs_compaction(self) -> bool:
        """Whether most of the dictionary's strings are obsolete values that no row uses."""
        return len(self.dictionary) > 2 * len(self.codes) + STRINGS_PER_YIELD

    def compact_dictionary(self) -> Column:
        """Return the same values with a dictionary that has only the strings in use."""
        is_used = np.zeros(len(self.dictionary), bool)
        is_used[self.codes] = True
        if is_used.all():
            return self
        new_codes = np.cumsum(is_used, dtype=np.int32) - 1
        strings = self.dictionary.strings.filter(is_used)
        return Column(new_codes.take(self.codes), ColumnDictionary(strings))

    def apply_patch(
        self, retained_mask: BooleanArray, added_strings: Sequence[str | None]
    ) -> Column:
        """Return a column of the rows in `retained_mask`, followed by `added_strings`."""
        dictionary, codes = self.dictionary.encode_strings(added_strings)
        return Column(np.concatenate([self.codes[retained_mask], codes]), dictionary)
