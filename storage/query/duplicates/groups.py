"""Groups of duplicates: the connected components of the graph of matches."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from salesgraph.limits import RequestUsage
from salesgraph.storage.query.columnar.columns import PYTHON_COST, NumericArray, run_computation
from salesgraph.storage.query.duplicates.match_table import NO_KEY, MatchTable
from salesgraph.storage.query.duplicates.rules import DuplicateReason

# The creation sequence number and id of a group's oldest record.
type GroupPosition = tuple[int, str]


class DuplicateGroup(NamedTuple):
    position: GroupPosition
    # In creation order.
    ids: pa.Array
    reasons: list[DuplicateReason]

    @property
    def record_count(self) -> int:
        return len(self.ids)


class GroupList:
    """The groups of a `MatchTable`, in the creation order of their oldest records."""

    def __init__(self, table: MatchTable) -> None:
        self._table = table
        roots = _find_component_roots(len(table.seqs), list(table.key_codes.values()))
        # Each group is a range of `_rows`, between two consecutive `_offsets`.
        self._rows = np.argsort(roots, kind="stable")
        self._offsets = np.flatnonzero(np.diff(roots[self._rows], prepend=-1, append=-1))
        self._ids = table.ids.take(self._rows)
        self._reason_masks = {
            reason: np.logical_or.reduceat(codes[self._rows] != NO_KEY, self._offsets[:-1])
            for reason, codes in table.key_codes.items()
        }

    def __len__(self) -> int:
        return max(0, len(self._offsets) - 1)

    def find_index_after(self, position: GroupPosition) -> int:
        """Return the index of the first group after `position`, whose record need not exist."""
        return bisect_right(range(len(self)), position, key=self._get_position)

    def get_page(self, start_index: int, max_groups: int, max_records: int) -> list[DuplicateGroup]:
        """Return the groups from `start_index` on. Only the first can exceed `max_records`."""
        groups: list[DuplicateGroup] = []
        for index in range(start_index, min(start_index + max_groups, len(self))):
            start, end = self._offsets[index : index + 2].tolist()
            if groups and end - self._offsets[start_index] > max_records:
                break
            reasons = [reason for reason, mask in self._reason_masks.items() if mask[index]]
            groups.append(DuplicateGroup(self._get_position(index), self._ids[start:end], reasons))
        return groups

    def _get_position(self, index: int) -> GroupPosition:
        offset = self._offsets[index]
        return int(self._table.seqs[self._rows[offset]]), self._ids[offset].as_py()


async def compute_groups(usage: RequestUsage, table: MatchTable) -> GroupList:
    return await run_computation(usage, 2 * PYTHON_COST * len(table.seqs), GroupList, table)


def _find_component_roots(row_count: int, code_arrays: Sequence[NumericArray]) -> NumericArray:
    """Return the lowest row of each row's component. Rows that share a code are connected.

    This is union-find on arrays. Any two iterations at least halve the number of unfinished trees.
    """
    edges = np.concatenate([_build_edges(codes) for codes in code_arrays], axis=1)
    roots = np.arange(row_count)
    while edges.size:
        np.minimum.at(roots, edges.max(axis=0), edges.min(axis=0))
        while not np.array_equal(grandparents := roots[roots], roots):
            roots = grandparents
        edges = roots[edges]
        edges = edges[:, edges[0] != edges[1]]
    return roots


def _build_edges(codes: NumericArray) -> NumericArray:
    """Link each row to the first with its code, so a key of n rows has n edges instead of n²."""
    rows = np.flatnonzero(codes != NO_KEY)
    first_rows = np.full(codes.max(initial=0) + 1, len(codes))
    np.minimum.at(first_rows, codes[rows], rows)
    return np.stack([rows, first_rows[codes[rows]]])
