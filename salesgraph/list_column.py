"""A column of lists, stored as one flat list. Resolvers return it, and the executor consumes it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from msgspec import Struct


class ListColumn(Struct):
    """One list per parent. The list at index `i` is `items[offsets[i] : offsets[i + 1]]`.

    The items are loaded in one batch and executed in one batch, so only their rows are split.
    """

    items: list[Any]
    offsets: list[int]

    def split_values(self, values: list[Any]) -> list[list[Any]]:
        """Split `values`, which correspond to `items`, into one list per parent."""
        if len(self.offsets) == 2:
            return [values]
        return [values[start:end] for start, end in pairwise(self.offsets)]

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self.split_values(self.items))
