"""Traversal of parent references in a write transaction: descendants and root ancestors."""

from itertools import chain

from salesgraph.concurrency import gather_eagerly
from salesgraph.errors import LimitExceededError
from salesgraph.limits import create_limit_error
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions.write_transaction import WriteTransaction


async def load_descendant_ids(
    transaction: WriteTransaction,
    record_type: RecordType,
    record_id: str,
    unlimited: bool = False,
    excluded_type: RecordType | None = None,
) -> list[str]:
    """Return the ids of the descendants of `record_id`, parents first.

    Unless `unlimited`, raise `LimitExceededError` if the subtree exceeds `max_write_records`.
    The records of `excluded_type` and their descendants are omitted.
    """
    descendant_ids: list[str] = []
    level = [(record_type, [record_id])]
    while level:
        child_lists = [
            (reference, parent_ids)
            for parent_type, parent_ids in level
            for reference in parent_type.children.values()
            if reference.source is not excluded_type
        ]
        child_id_lists = await gather_eagerly(
            [transaction.load_referrer_ids(*child_list, unlimited) for child_list in child_lists]
        )
        level = [
            (reference.source, ids)
            for (reference, _), ids in zip(child_lists, child_id_lists)
            if ids
        ]
        descendant_ids += chain.from_iterable(child_id_lists)
        if len(descendant_ids) >= transaction.limits.max_write_records and not unlimited:
            raise build_subtree_limit_error(transaction, record_type, record_id)
    return descendant_ids


def build_subtree_limit_error(
    transaction: WriteTransaction, record_type: RecordType, record_id: str
) -> LimitExceededError:
    limit = transaction.limits.max_write_records
    description = (
        f"This operation requires {record_id} and its descendants to total at most {limit:,} "
        "records, where those with many attributes or much text count as several"
    )
    list_name = next(iter(record_type.children), "records")
    return create_limit_error(
        description, "max_write_records", f"Move some of its {list_name} out first."
    )


async def find_root_records(
    transaction: WriteTransaction, records: list[Document], use_original: bool = False
) -> list[Document]:
    """Return each record's root ancestor. `use_original` ignores changes to its ancestors."""
    roots = list(records)
    pending_indexes = list(range(len(roots)))
    while pending_indexes:
        parent_ids = {}
        for index in pending_indexes:
            parent_reference = transaction.model.get_type(roots[index]["id"]).parent
            if parent_reference and parent_reference.field.name in roots[index]:
                parent_ids[index] = roots[index][parent_reference.field.name]
        await transaction.load(parent_ids.values())
        pending_indexes = []
        for index, parent_id in parent_ids.items():
            parent_record = transaction.records[parent_id]
            if use_original:
                parent_record = transaction.before.get(parent_id, parent_record)
            # A parent is missing only in corrupt data.
            if parent_record:
                roots[index] = parent_record
                pending_indexes.append(index)
    return roots
