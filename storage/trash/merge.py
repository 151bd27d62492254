"""Merges records of one type into a target. Each source goes to the trash and leaves an alias."""

from collections.abc import Sequence

from salesgraph.errors import BadInputError, ForbiddenError, prefix_error_path, quote_value
from salesgraph.storage.access import permissions
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.history.trashed_records import Merge
from salesgraph.storage.model import validation
from salesgraph.storage.model.documents import are_values_equal, get_input_values, value_to_json
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.records import aliases, operations
from salesgraph.storage.records.definition_rules import enforce_definitions
from salesgraph.storage.records.operations import RecordInput
from salesgraph.storage.transactions import hierarchies, prefetch
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import merge_values, store
from salesgraph.storage.trash.merge_references import ReferenceMover

# Each batch of a merge reads all of its sources.
MAX_SOURCE_COUNT = 100


async def merge_records(
    transaction: WriteTransaction,
    record_type: RecordType,
    target_id: str,
    source_ids: Sequence[str],
    data: RecordInput,
) -> tuple[str, int]:
    """Merge `source_ids` into `target_id`, and apply the patch `data` to the result.

    Return the id of the target, which differs if `target_id` is an alias, and the number of moved
    references.
    """
    if not transaction.access.is_admin:
        raise ForbiddenError("Only an admin may merge records.")
    permissions.check_unscoped(transaction.access, "merge records")
    if not 0 < len(source_ids) <= MAX_SOURCE_COUNT:
        message = f"Expected 1 to {MAX_SOURCE_COUNT} ids, not {len(source_ids):,}."
        raise BadInputError(message, field="sourceIds")
    await prefetch.prefetch_records(transaction, [target_id, *source_ids], include_nested=True)
    with prefix_error_path("targetId"):
        target_id = await aliases.find_target_id(transaction, record_type, target_id) or target_id
        target = await permissions.load_readable_record(transaction, record_type, target_id, True)
    sources = await _load_sources(transaction, record_type, target_id, source_ids)
    mover = ReferenceMover(transaction, target, sources)
    moved_count = await mover.move_all(transaction)
    filled_target = await _build_filled_target(transaction, mover, target_id, sources, data)
    # The sources are registered before any is removed, because they can refer to each other.
    for source in sources:
        await operations.register_deletion(transaction, [source])
    for source in sources:
        transaction.put(record_type, source["id"], None)
    await _update_target(transaction, mover, target, filled_target, data)
    for source in sources:
        await aliases.add_aliases(transaction, source, target_id)
    return target_id, moved_count


async def _load_sources(
    transaction: WriteTransaction,
    record_type: RecordType,
    target_id: str,
    source_ids: Sequence[str],
) -> list[Document]:
    """Return the sources, except those that an earlier call merged into `target_id`."""
    sources = []
    for index, source_id in enumerate(source_ids):
        with prefix_error_path("sourceIds", index):
            if source_id == target_id:
                raise BadInputError(f"{target_id} is the target, so it cannot be a source.")
            if source_id in source_ids[:index]:
                raise BadInputError(f"{quote_value(source_id)} is listed more than once.")
            if await aliases.find_target_id(transaction, record_type, source_id) != target_id:
                sources.append(
                    await permissions.load_readable_record(transaction, record_type, source_id)
                )
    return sources


async def _build_filled_target(
    transaction: WriteTransaction,
    mover: ReferenceMover,
    target_id: str,
    sources: list[Document],
    data: RecordInput,
) -> Document:
    """Return the target with the values of `sources`, and record their origins for the undo."""
    record_type = transaction.model.get_type(target_id)
    target = dict(transaction.records[target_id] or {})
    # A patch of a nested object applies to the filled value. Any other patch replaces the value.
    overridden_fields = {name for name, value in data.items() if not isinstance(value, dict)}
    merged_ids = {target_id, *(source["id"] for source in sources)}
    merges_by_source = transaction.get_state(store.PendingMerges).merges_by_source
    for source in sources:
        excluded_fields = set(overridden_fields)
        for reference in record_type.references.values():
            referenced_id = source.get(reference.field.name)
            if referenced_id in merged_ids or (
                referenced_id
                and reference is record_type.hierarchy
                and await mover.is_in_merged_subtree(transaction, referenced_id)
            ):
                excluded_fields.add(reference.field.name)
        merge = Merge(RecordKey.from_document(target).member)
        merge_values.fill_values(record_type, target, source, excluded_fields, merge)
        merges_by_source[RecordKey.from_document(source)] = merge
    return target


async def _update_target(
    transaction: WriteTransaction,
    mover: ReferenceMover,
    original: Document,
    filled_target: Document,
    data: RecordInput,
) -> None:
    """Store `filled_target` with the patch `data` applied, as one new version of `original`."""
    target_id = original["id"]
    record_type = transaction.model.get_type(target_id)
    # The filled values are stored already, so only the patch is validated as a client's input.
    transaction.put(record_type, target_id, filled_target)
    await operations.update_record(
        transaction, record_type, target_id, data, skip_patch_rules=False
    )
    values = get_input_values(record_type, transaction.records[target_id] or {})
    changed_values = {
        name: value_to_json(record_type.fields[name], value)
        for name, value in values.items()
        if not are_values_equal(value, original.get(name))
    }
    # United lists and attributes can exceed the size limits.
    validation.parse_input(record_type.input_fields, changed_values, transaction.limits)
    await enforce_definitions(transaction, record_type, original, values)
    if record_type.hierarchy:
        name = record_type.hierarchy.field.name
        # `update_record` misses a cycle through a reference that a later batch moves.
        if name in values and await mover.is_in_merged_subtree(transaction, values[name]):
            raise BadInputError(hierarchies.format_cycle_error(target_id), field=name)
    if not changed_values and values.keys() == get_input_values(record_type, original).keys():
        transaction.put(record_type, target_id, original)
        del transaction.before[target_id]
        return
    target = (transaction.records[target_id] or {}) | {"version": original["version"]}
    operations.mark_updated(transaction, target)
    transaction.put(record_type, target_id, target)
