"""Cycle checks, ordering and traversal for a self-reference that has the `Hierarchy` trait.

A parent here is the target of that reference. `trees.py` follows `ReferenceKind.PARENT` instead.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from salesgraph.errors import BadInputError
from salesgraph.storage.cache.readers import get_reader
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import Document, Record
from salesgraph.storage.model.types import RecordType, Reference
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.write_transaction import WriteTransaction


def get_hierarchy(record_type: RecordType) -> Reference:
    """Return the hierarchy reference of a `record_type` that is known to have one."""
    assert record_type.hierarchy is not None
    return record_type.hierarchy


def format_cycle_error(record_id: str) -> str:
    return f"The reference creates a cycle: {record_id} would be its own ancestor."


async def check_acyclic(
    transaction: WriteTransaction, hierarchy: Reference, record: Document
) -> None:
    """Raise `BadInputError` if the chain of parents of `record` contains a cycle."""
    field_name = hierarchy.field.name
    visited_ids = {record["id"]}
    ancestor = record
    while field_name in ancestor:
        parent_id = ancestor[field_name]
        if parent_id in visited_ids:
            raise BadInputError(format_cycle_error(record["id"]), field=field_name)
        visited_ids.add(parent_id)
        ancestor = await transaction.get(parent_id) or {}


def sort_parents_first[Id](
    parent_ids: Mapping[Id, Id | None], on_cycle: Callable[[Id], None] | None = None
) -> list[Id]:
    """Return the keys of `parent_ids`, parents first. Call `on_cycle` for each id in a cycle."""
    sorted_ids: dict[Id, None] = {}
    for start_id in parent_ids:
        # The index of each id on the path from `start_id` to the first ancestor already sorted.
        path: dict[Id, int] = {}
        record_id: Id | None = start_id
        while record_id is not None and record_id in parent_ids and record_id not in sorted_ids:
            if record_id in path:
                if on_cycle:
                    for cycle_id in list(path)[path[record_id] :]:
                        on_cycle(cycle_id)
                break
            path[record_id] = len(path)
            record_id = parent_ids[record_id]
        sorted_ids |= dict.fromkeys(reversed(path))
    return list(sorted_ids)


async def load_roots(
    source: loading.ValueSource, hierarchy: Reference, records: Sequence[Record]
) -> list[Record]:
    """Return the top of the chain of each of `records`, which is the record if it has no parent."""
    get_parent_id = hierarchy.field.get
    ancestors: dict[str, Record] = {}
    level = records
    while ids := list(set(map(get_parent_id, level)).difference(ancestors, [None])):
        source.usage.count_distinct_records(ids)
        level = [
            parent for parent in await source.load(get_reader(hierarchy.target), ids) if parent
        ]
        ancestors |= {parent.id: parent for parent in level}
    parent_ids = {record_id: get_parent_id(record) for record_id, record in ancestors.items()}
    # A stale read can contain a cycle. Its first sorted record then counts as the root.
    roots_by_id: dict[str | None, Record] = {}
    for record_id in sort_parents_first(parent_ids):
        roots_by_id[record_id] = roots_by_id.get(parent_ids[record_id], ancestors[record_id])
    return list(map(roots_by_id.get, map(get_parent_id, records), records))


def iter_path_to_root(parent_ids: Mapping[str, str | None], start_id: str) -> Iterator[str]:
    """Yield `start_id` and then its ancestors, until an id is not a key of `parent_ids`."""
    record_id: str | None = start_id
    # The bound ends a cycle, which only corrupt data can have.
    for _ in parent_ids:
        if record_id is None or record_id not in parent_ids:
            return
        yield record_id
        record_id = parent_ids[record_id]


async def load_subtree_ids(
    source: loading.ValueSource, record_type: RecordType, root_id: str
) -> list[str]:
    """Return `root_id` and the ids of all its descendants, parents first."""
    list_name = get_hierarchy(record_type).list_name
    subtree_ids = {root_id: None}
    level = [root_id]
    while level:
        list_keys = [keys.get_list_key(parent_id, list_name) for parent_id in level]
        id_lists = await loading.load_list_ids(source, list_keys)
        # A stale read can contain a cycle, so no record is visited twice.
        level = [child_id for ids in id_lists for child_id in ids if child_id not in subtree_ids]
        subtree_ids |= dict.fromkeys(level)
    return list(subtree_ids)
