"""Finds the root of every row of a hierarchy's table at once."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.limits import RequestUsage
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    Column,
    NumericArray,
    run_computation,
)

_SUMMARY_KEY = "root rows"


async def compute_root_rows(usage: RequestUsage, ids: pa.Array, parents: Column) -> NumericArray:
    """Return the row index of each row's root. It is cached until `ids` or `parents` changes.

    `ids` must contain every record of the type, and `parents` is the column of its hierarchy.
    """
    summaries = parents.dictionary.summaries
    cached_ids, cached_codes, root_rows = summaries.get(_SUMMARY_KEY, (None, None, None))
    if cached_ids is not ids or cached_codes is not parents.codes:
        cost = HASHING_COST * (len(parents.dictionary) + 3 * len(ids))
        root_rows = await run_computation(usage, cost, _follow_parents, ids, parents)
        summaries[_SUMMARY_KEY] = ids, parents.codes, root_rows
    return np.asarray(root_rows)


def _follow_parents(ids: pa.Array, parents: Column) -> NumericArray:
    rows_by_code = pc.index_in(parents.dictionary.strings, ids).fill_null(-1).to_numpy()
    parent_rows = rows_by_code.take(parents.codes)
    ancestor_rows = np.where(parent_rows < 0, np.arange(len(ids)), parent_rows)
    # Each step doubles the distance. The bound also ends a cycle, which a stale read can contain.
    for _ in range(len(ids).bit_length()):
        next_rows = ancestor_rows.take(ancestor_rows)
        if np.array_equal(next_rows, ancestor_rows):
            break
        ancestor_rows = next_rows
    return ancestor_rows
