"""Computes the column of a `ChildMaximum` expression from the columns of the child records."""

import weakref
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.limits import RequestUsage
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    STRINGS_PER_YIELD,
    Column,
    run_computation,
)

# Less than every stored value. It marks a parent with no children.
_NO_VALUE = np.iinfo(np.int64).min


class MaximumColumn(NamedTuple):
    """A computed column, and the immutable arrays that it was computed from."""

    column: Column
    # The references are weak, so that a cached column does not retain replaced tables.
    inputs: tuple[weakref.ref[Any], ...]


async def compute_maximum_column(
    usage: RequestUsage,
    ids: pa.Array,
    parents: Column,
    values: Column,
    previous: MaximumColumn | None,
) -> MaximumColumn:
    """Return, for each of `ids`, the maximum of the integer `values` of the rows with that parent.

    `previous` is returned if it has the same inputs.
    """
    inputs = ids, parents.codes, values.codes
    if previous and all(reference() is array for reference, array in zip(previous.inputs, inputs)):
        return previous
    string_count = 3 * len(ids) + len(parents.dictionary) + len(values.dictionary)
    cost = HASHING_COST * (string_count + len(values.codes))
    column = await run_computation(
        usage, cost, _build_column, ids, parents, values, previous and previous.column
    )
    return MaximumColumn(column, tuple(map(weakref.ref, inputs)))


def _build_column(
    ids: pa.Array, parents: Column, values: Column, previous_column: Column | None
) -> Column:
    integers = values.dictionary.strings.cast(pa.int64()).fill_null(_NO_VALUE).to_numpy()
    maximums_by_code = np.full(len(parents.dictionary), _NO_VALUE)
    np.maximum.at(maximums_by_code, parents.codes, integers.take(values.codes))
    maximums = pa.array(maximums_by_code, mask=maximums_by_code == _NO_VALUE)
    strings = maximums.take(pc.index_in(ids, parents.dictionary.strings)).cast(pa.string())
    if previous_column and not previous_column.needs_compaction:
        # Extending the previous dictionary retains its derived arrays, such as the sort keys.
        dictionary = previous_column.dictionary
        new_strings = strings.filter(pc.invert(pc.is_in(strings, dictionary.strings)))
        if len(new_strings) <= STRINGS_PER_YIELD:
            dictionary, _ = dictionary.encode_strings(new_strings.to_pylist())
            return Column(pc.index_in(strings, dictionary.strings).to_numpy(), dictionary)
    return Column.from_strings(strings)
