"""Assigns the rows of a frame to groups. Each dimension subdivides the existing groups."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.errors import BadInputError, quote_value
from salesgraph.storage.model.attribute_paths import MultiValue
from salesgraph.storage.query.aggregation.dimensions import Dimension
from salesgraph.storage.query.aggregation.labels import Labels, find_target_rows
from salesgraph.storage.query.columnar.columns import NumericArray, convert_to_mask
from salesgraph.storage.query.columnar.frames import Frame
from salesgraph.storage.query.expressions import FieldExpression
from salesgraph.storage.query.filters.conditions import is_multivalued

# Group indexes are compacted when their range exceeds both this number and the row count.
MAX_UNUSED_GROUP_INDEXES = 1000
# The scan cost of each (row, tag) pair. It is high because tags multiply memory use.
TAGGED_ROW_COST = 40


class GroupingLevel(NamedTuple):
    """One subdivision of the groups: new index = old index * `label_count` + label index."""

    label_count: int
    # If the new indexes were compacted, the uncompacted value of each.
    sparse_indexes: NumericArray | None


@dataclass(frozen=True)
class GroupAssignment:
    """A selection of a frame's rows, and the group index of each."""

    frame: Frame
    # Row indexes, or None for all rows in order. When grouped by tags, a row can be repeated.
    rows: NumericArray | None
    # The group index of each of `rows`, or None if all are in group 0.
    group_indexes: NumericArray | None
    # The exclusive upper bound of the group indexes. Some groups may be empty.
    group_count: int
    levels: tuple[GroupingLevel, ...] = ()
    # Empty, or one array of group sizes. Assignments with the same group indexes share the list.
    cached_sizes: list[NumericArray] = field(default_factory=list)

    def __len__(self) -> int:
        if self.rows is None:
            return len(self.frame)
        return len(self.rows)

    def select_rows(self, values: NumericArray) -> NumericArray:
        """Return the elements for `rows` from `values`, which has one per row of the frame."""
        if self.rows is None:
            return values
        return values.take(self.rows, axis=-1)

    def get_group_indexes(self) -> NumericArray:
        if self.group_indexes is None:
            return np.zeros(len(self), np.intp)
        return self.group_indexes

    async def count_group_rows(self) -> NumericArray:
        """Return the number of rows in each group."""
        if self.group_indexes is None:
            return np.array([len(self)])
        if not self.cached_sizes:
            sizes = await self.frame.run_computation(
                len(self), np.bincount, self.group_indexes, None, self.group_count
            )
            self.cached_sizes.append(sizes)
        return self.cached_sizes[0]

    async def split_by_labels(self, labels: Labels) -> GroupAssignment:
        """Return an assignment in which each group is subdivided by `labels`."""
        if pa.types.is_list(labels.label_indexes.type):
            return await self._split_by_tags(labels)
        cost = 2 * len(self) + len(labels.label_indexes)
        return await self.frame.run_computation(cost, self._split_by_single_label, labels)

    def decode_group_indexes(
        self, group_indexes: NumericArray
    ) -> tuple[NumericArray, list[NumericArray]]:
        """Return each group's index before the first level, and its label index at each level."""
        label_indexes = []
        for label_count, sparse_indexes in reversed(self.levels):
            if sparse_indexes is not None:
                group_indexes = sparse_indexes.take(group_indexes)
            group_indexes, level_indexes = np.divmod(group_indexes, label_count)
            label_indexes.append(level_indexes)
        return group_indexes, label_indexes[::-1]

    def _split_by_single_label(self, labels: Labels) -> GroupAssignment:
        if len(labels.distinct) == 1 and self.group_indexes is not None:
            # A single label, as when all amounts have one currency, leaves the groups unchanged.
            return replace(self, levels=(*self.levels, GroupingLevel(1, None)))
        label_indexes = self.select_rows(labels.codes)
        label_index_by_code = labels.label_indexes.to_numpy()
        # Usually each value has its own label, and its code equals the label's index.
        if not np.array_equal(label_index_by_code, np.arange(len(label_index_by_code))):
            label_indexes = label_index_by_code.take(label_indexes)
        return self._split_by_label_indexes(label_indexes, len(labels.distinct))

    async def _split_by_tags(self, labels: Labels) -> GroupAssignment:
        def count_tagged_rows() -> tuple[NumericArray, int]:
            codes = self.select_rows(labels.codes)
            tag_counts = pc.list_value_length(labels.label_indexes).take(codes)
            return codes, pc.sum(tag_counts).as_py() or 0

        def split_tagged_rows() -> GroupAssignment:
            label_lists = labels.label_indexes.take(codes)
            source_indexes = pc.list_parent_indices(label_lists).to_numpy()
            rows = self.select_rows(np.arange(len(self.frame))).take(source_indexes)
            group_indexes = self.get_group_indexes().take(source_indexes)
            expanded = GroupAssignment(
                self.frame, rows, group_indexes, self.group_count, self.levels
            )
            label_indexes = label_lists.flatten().to_numpy()
            return expanded._split_by_label_indexes(label_indexes, len(labels.distinct))

        codes, tagged_row_count = await self.frame.run_computation(2 * len(self), count_tagged_rows)
        cost = TAGGED_ROW_COST * tagged_row_count
        return await self.frame.run_computation(cost, split_tagged_rows)

    def _split_by_label_indexes(
        self, label_indexes: NumericArray, label_count: int
    ) -> GroupAssignment:
        label_count = max(label_count, 1)
        if self.group_indexes is None:
            group_indexes = label_indexes.astype(np.intp)
        else:
            group_indexes = self.group_indexes * label_count
            group_indexes += label_indexes
        group_count = self.group_count * label_count
        sparse_indexes = None
        if group_count > max(MAX_UNUSED_GROUP_INDEXES, len(group_indexes)):
            encoded = pc.dictionary_encode(pa.array(group_indexes))
            group_indexes = encoded.indices.to_numpy().astype(np.intp)
            sparse_indexes = encoded.dictionary.to_numpy()
            group_count = len(sparse_indexes)
        levels = (*self.levels, GroupingLevel(label_count, sparse_indexes))
        return GroupAssignment(self.frame, self.rows, group_indexes, group_count, levels)

    def reset_levels(self) -> GroupAssignment:
        """Return the same groups with no levels, as the starting point for further subdivision."""
        return replace(self, levels=())


async def require_single_labels(assignment: GroupAssignment, dimension: Dimension) -> None:
    """Apply `require_single_values` to the rows, or to their targets if `dimension` has any."""
    if dimension.reference and is_multivalued(dimension.expression):
        frame = assignment.frame
        targets = await frame.load_target_frame(dimension.reference, [dimension.expression])
        codes, dictionary = await frame.load_column(dimension.local_expression)
        rows_by_code = await find_target_rows(targets, dictionary)
        target_rows = await frame.run_computation(
            2 * len(assignment),
            lambda: rows_by_code.take(assignment.select_rows(codes)).drop_null().to_numpy(),
        )
        assignment = GroupAssignment(targets, target_rows, None, 1)
    await require_single_values(assignment, dimension.expression)


async def require_single_values(assignment: GroupAssignment, expression: FieldExpression) -> None:
    """Raise `BadInputError` if `expression` has several values in a row. Aggregation needs one."""
    if not is_multivalued(expression):
        return
    codes, is_multi_value = await assignment.frame.load_derived_array(
        expression, "is multi-value", lambda value: type(value) is MultiValue, pa.bool_()
    )
    if convert_to_mask(is_multi_value)[assignment.select_rows(codes)].any():
        raise BadInputError(
            f"{quote_value(expression.name)} leads into an array, "
            "so a record may have several values. "
            "Name one element by its position, as in items.0.sku."
        )
