"""The direct duplicates of given records."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from salesgraph.limits import RequestUsage
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    PYTHON_COST,
    NumericArray,
    build_string_array,
    run_computation,
)
from salesgraph.storage.query.duplicates.match_table import NO_KEY, MatchTable
from salesgraph.storage.query.duplicates.rules import DuplicateReason

_LIMIT_HINT = "Pass `first` to `duplicates`, or use `duplicateGroups`."
# Listing one match takes about as long as processing this many values.
_VALUES_PER_MATCH = 5


class DuplicateMatch(NamedTuple):
    record_id: str
    reasons: list[DuplicateReason]


class _KeyRanges(NamedTuple):
    """For each requested record, the range of `rows` that has its key under one reason."""

    rows: NumericArray
    starts: list[int]
    ends: list[int]


async def find_matches(
    usage: RequestUsage, table: MatchTable, record_ids: Sequence[str], limit: int | None
) -> list[list[DuplicateMatch]]:
    """Return the oldest `limit` duplicates of each of `record_ids`, or all if `limit` is None."""
    cost = 3 * HASHING_COST * len(table.seqs) + PYTHON_COST * len(record_ids)
    own_rows, ranges_by_reason = await run_computation(usage, cost, _find_ranges, table, record_ids)
    if limit is None:
        limit = len(table.seqs)
    match_lists = []
    match_count = 0
    for index, own_row in enumerate(own_rows):
        reasons_by_row = defaultdict(list)
        for reason, (rows, starts, ends) in ranges_by_reason.items():
            # The range includes the record itself.
            matching_rows = rows[starts[index] : ends[index]][: limit + 1]
            usage.check_record_count(match_count + len(matching_rows) - 1, _LIMIT_HINT)
            for row in matching_rows.tolist():
                reasons_by_row[row].append(reason)
        reasons_by_row.pop(own_row, None)
        selected_rows = sorted(reasons_by_row)[:limit]
        ids = table.ids.take(selected_rows).to_pylist() if selected_rows else []
        match_lists.append(
            list(map(DuplicateMatch, ids, map(reasons_by_row.__getitem__, selected_rows)))
        )
        match_count += len(ids)
        await usage.yield_periodically(_VALUES_PER_MATCH * (len(ranges_by_reason) + len(ids)))
    usage.count_records(match_count, _LIMIT_HINT)
    return match_lists


def _find_ranges(
    table: MatchTable, record_ids: Sequence[str]
) -> tuple[list[int], dict[DuplicateReason, _KeyRanges]]:
    """Return the row of each of `record_ids`, or -1 if it has no duplicates, and their ranges."""
    own_rows = pc.index_in(build_string_array(record_ids), table.ids).fill_null(-1).to_numpy()
    ranges_by_reason = {}
    for reason, codes in table.key_codes.items():
        own_codes = np.pad(codes, (0, 1), constant_values=NO_KEY)[own_rows]
        rows = np.flatnonzero(np.isin(codes, own_codes[own_codes != NO_KEY]))
        rows = rows[np.argsort(codes[rows], kind="stable")]
        starts = np.searchsorted(codes[rows], own_codes, "left")
        ends = np.searchsorted(codes[rows], own_codes, "right")
        ranges_by_reason[reason] = _KeyRanges(rows, starts.tolist(), ends.tolist())
    return own_rows.tolist(), ranges_by_reason
