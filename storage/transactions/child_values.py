"""Reads one field of each record in some lists, without loading the rest of the records."""

from collections.abc import Sequence
from itertools import batched

from salesgraph.limits import SCAN_COST_PER_RECORD
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.model import keys
from salesgraph.storage.model.types import Field, Reference
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction

IDS_PER_READ = 500


async def load_child_integers(
    snapshot: ReadTransaction, reference: Reference, field: Field, parent_ids: Sequence[str]
) -> list[list[int]]:
    """Return, for each of `parent_ids`, the required integer `field` of each of its children."""
    list_keys = [keys.get_referrers_key(reference, parent_id) for parent_id in parent_ids]
    id_lists = await loading.load_list_ids(snapshot, list_keys)
    snapshot.usage.add_scan_cost(SCAN_COST_PER_RECORD * sum(map(len, id_lists)))
    reads = [
        (index, IndexRead("cells", batch, ("", 1, field.name, *batch), len(batch)))
        for index, ids in enumerate(id_lists)
        for batch in batched(ids, IDS_PER_READ, strict=False)
    ]
    # A script call is sized by the cost of its first read, which must therefore be the largest.
    reads.sort(key=lambda item: item[1].limit, reverse=True)
    replies = await snapshot.load(readers.CELLS, [read for _, read in reads])
    value_lists: list[list[int]] = [[] for _ in parent_ids]
    for (index, _), (strings,) in zip(reads, replies):
        value_lists[index] += map(int, filter(None, strings))
    return value_lists
