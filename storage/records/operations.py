"""The generic create, update, move and delete operations for all record types."""

import secrets
from typing import Any

from salesgraph.errors import (
    AlreadyExistsError,
    BadInputError,
    ForbiddenError,
    HasDependentsError,
    NotFoundError,
    prefix_error_path,
    quote_value,
)
from salesgraph.storage.access import permissions
from salesgraph.storage.history.recording import Deletion, PendingEvents
from salesgraph.storage.model import validation
from salesgraph.storage.model.access_policy import WriteAction
from salesgraph.storage.model.records import (
    COLLABORATORS,
    CREATED_BY,
    CREATED_VIA,
    ORG,
    PARTITION,
    SHARE,
    STAGE_ENTERED_AT,
    UPDATED_BY,
    Document,
    Via,
    get_default_via,
)
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import Field, RecordType, Reference
from salesgraph.storage.records import aliases, subtree_sizes, weak_references
from salesgraph.storage.records.definition_rules import enforce_definitions
from salesgraph.storage.records.rules import COMPLETION_RULES, PATCH_RULES, RECORD_RULES
from salesgraph.storage.transactions import hierarchies, trees
from salesgraph.storage.transactions.alias_lookups import (
    MERGEABLE_TYPE_KEYS,
    has_aliases,
    load_aliases,
)
from salesgraph.storage.transactions.write_transaction import WriteTransaction

type RecordInput = dict[str, Any]


async def create_record(
    transaction: WriteTransaction, record_type: RecordType, data: RecordInput
) -> str:
    """Create a record and the nested children in `data`. Return the record's id."""
    field_values = {
        name: data[name] for name in data if name != "id" and name not in record_type.children
    }
    _set_default_owner(transaction, record_type, field_values)
    fields = record_type.input_fields
    if STAGE_ENTERED_AT in field_values and transaction.via is Via.FEED:
        fields = fields | {STAGE_ENTERED_AT: record_type.fields[STAGE_ENTERED_AT]}
    patch = validation.parse_input(fields, field_values, transaction.limits)
    await complete_patch(transaction, record_type, {}, patch)
    record = validation.build_document(record_type, patch, await transaction.load_org())
    record_id = await _allocate_id(transaction, record_type, data.get("id"))
    record["id"] = record_id
    if transaction.access.rep_id:
        record[CREATED_BY] = transaction.access.rep_id
    if transaction.via is not get_default_via(transaction.access.rep_id):
        record[CREATED_VIA] = transaction.via.value
    await _initialize_managed_fields(transaction, record_type, record)
    await permissions.check_permission(transaction, WriteAction.WRITE, record_type, record)
    await _check_reps_are_active(transaction, record_type, {}, record)
    await enforce_definitions(transaction, record_type, {}, record)
    await _store_record(transaction, record_type, None, record)
    if record_type.tracks_size:
        subtree_sizes.add_size_delta(transaction, record, subtree_sizes.compute_record_size(record))
    for name, reference in record_type.children.items():
        for index, child in enumerate(data.get(name) or ()):
            with prefix_error_path(name, index):
                child_data = {**child, reference.field.name: record_id}
                await create_record(transaction, reference.source, child_data)
            await transaction.yield_periodically(len(transaction.before))
    return record_id


def _set_default_owner(
    transaction: WriteTransaction, record_type: RecordType, data: RecordInput
) -> None:
    """Default the owner in `data` to the caller. An explicit null is kept if it is nullable."""
    owner = record_type.owner
    if owner is None or owner.kind is ReferenceKind.PARENT or not record_type.owner_can_write:
        return
    name = owner.field.name
    if name not in data or (data[name] is None and not owner.field.nullable):
        data[name] = transaction.access.rep_id


def generate_id(record_type: RecordType) -> str:
    """Return a random id. With 96 random bits, it needs no uniqueness check."""
    return f"{record_type.key}:{secrets.token_urlsafe(12)}"


async def _allocate_id(
    transaction: WriteTransaction, record_type: RecordType, provided_id: object
) -> str:
    """Return `provided_id` if it is valid and unused, or a random id if it is None."""
    if provided_id is None:
        return generate_id(record_type)
    with prefix_error_path("id"):
        record_id = validation.validate_id(record_type, provided_id)
        if await transaction.get(record_id):
            raise AlreadyExistsError(
                f"{record_id} exists already. Update it, or choose another id."
            )
        if record_type.key in MERGEABLE_TYPE_KEYS and await has_aliases(
            transaction.snapshot, record_type
        ):
            await aliases.check_id_is_unaliased(transaction, record_id)
    return record_id


async def insert_record(
    transaction: WriteTransaction, record_type: RecordType, record: Document
) -> None:
    """Insert `record`. The caller must have validated it, its id and the permission to write it."""
    await _initialize_managed_fields(transaction, record_type, record)
    await _store_record(transaction, record_type, None, record)


async def _initialize_managed_fields(
    transaction: WriteTransaction, record_type: RecordType, record: Document
) -> None:
    """Set the server-managed fields. An imported record keeps its version, times and `seq`."""
    record.setdefault("version", 1)
    record.setdefault("createdAt", transaction.now)
    record.setdefault("updatedAt", record["createdAt"])
    if "seq" not in record:
        await transaction.synchronize_seq()
        record["seq"] = transaction.allocate_seq()
    await _resolve_references(transaction, record_type, {}, record)


async def update_record(
    transaction: WriteTransaction,
    record_type: RecordType,
    record_id: str,
    data: RecordInput,
    expected_version: int | None = None,
    skip_patch_rules: bool = True,
) -> bool:
    """Apply the patch `data` to a record, and return whether the record changed.

    Unless `skip_patch_rules` is set, `PATCH_RULES` may add fields to the patch.
    """
    old_record = await permissions.load_writable_record(
        transaction, WriteAction.WRITE, record_type, record_id, expected_version
    )
    patch = validation.parse_input(record_type.input_fields, data, transaction.limits)
    record = await _build_patched_record(
        transaction, record_type, old_record, patch, skip_patch_rules
    )
    if record is None:
        return False
    is_moved = record_type.parent and _is_target_changed(record_type.parent, old_record, record)
    if is_moved:
        await subtree_sizes.resolve_delta_roots(transaction)
    await _store_record(transaction, record_type, old_record, record)
    if record_type.tracks_size:
        size_delta = subtree_sizes.compute_patch_size_delta(old_record, record, patch)
        subtree_sizes.add_size_delta(transaction, old_record, size_delta)
        if is_moved or record[PARTITION] != old_record[PARTITION]:
            await _move_descendants(transaction, record_type, old_record, record)
            if COLLABORATORS in record:
                transaction.access = transaction.access.apply_ownership_transfer(
                    record[SHARE], record[PARTITION], record[COLLABORATORS]
                )
    return True


async def update_alias_target(
    transaction: WriteTransaction,
    record_type: RecordType,
    source_id: str,
    data: RecordInput,
    expected_version: int | None = None,
) -> str | None:
    """Apply a client's patch to the target of the alias `source_id`, and return the target's id.

    Return None if `source_id` is not an alias of a live record.
    """
    target_id = await aliases.find_target_id(transaction, record_type, source_id)
    if target_id:
        alias = (await load_aliases(transaction.snapshot, [source_id]))[source_id]
        # A client that sends all fields repeats the source's `externalId`, or its lack of one.
        if "externalId" in data and data["externalId"] == alias.external_id:
            data = {name: value for name, value in data.items() if name != "externalId"}
        await update_record(
            transaction, record_type, target_id, data, expected_version, skip_patch_rules=False
        )
    return target_id


async def would_change_record(
    transaction: WriteTransaction, record_type: RecordType, record_id: str, data: RecordInput
) -> bool:
    """Return whether a client's update with `data` would change the record. Store nothing.

    This omits the checks of `_store_record` and `_move_descendants`, which involve other records.
    """
    old_record = await permissions.load_writable_record(
        transaction, WriteAction.WRITE, record_type, record_id, None
    )
    patch = validation.parse_input(record_type.input_fields, data, transaction.limits)
    record = await _build_patched_record(
        transaction, record_type, old_record, patch, skip_patch_rules=False
    )
    return record is not None


async def _build_patched_record(
    transaction: WriteTransaction,
    record_type: RecordType,
    old_record: Document,
    patch: Document,
    skip_patch_rules: bool,
) -> Document | None:
    """Add the derived fields to `patch` and apply it. Return None if that changes nothing."""
    await complete_patch(transaction, record_type, old_record, patch)
    if not skip_patch_rules and record_type.name in PATCH_RULES:
        await PATCH_RULES[record_type.name](transaction, old_record, patch)
    org = {}
    # Only nested objects get default values from the org.
    for name, _ in record_type.typed_nested_fields:
        if patch.get(name):
            org = await transaction.load_org()
    record = validation.build_updated_document(
        record_type, old_record, patch, org, transaction.limits
    )
    if record is old_record:
        return None
    mark_updated(transaction, record)
    if not record_type.list_field_names.isdisjoint(patch):
        if alias_targets := await _resolve_references(transaction, record_type, old_record, record):
            # An alias may resolve to the current target, in which case nothing changes.
            patch |= alias_targets
            return await _build_patched_record(
                transaction, record_type, old_record, patch, skip_patch_rules
            )
        await _check_reference_changes(transaction, record_type, old_record, record)
    if "attributes" in patch or "stage" in patch:
        await enforce_definitions(transaction, record_type, old_record, record)
    return record


async def _check_reference_changes(
    transaction: WriteTransaction, record_type: RecordType, old_record: Document, record: Document
) -> None:
    """Validate and authorize the changed references of `record`."""
    await _check_reps_are_active(transaction, record_type, old_record, record)
    # A record may be reassigned to any rep, but moved only to a parent that the caller may write.
    # If owners may not write the type, the caller must also be a manager of the new owner.
    reference = record_type.parent if record_type.owner_can_write else record_type.owner
    if reference and _is_target_changed(reference, old_record, record):
        await permissions.check_permission(transaction, WriteAction.WRITE, record_type, record)
    if record.get(SHARE) != old_record.get(SHARE):
        await permissions.check_permission(
            transaction, WriteAction.MOVE_OUT, record_type, old_record
        )


async def _move_descendants(
    transaction: WriteTransaction, record_type: RecordType, old_record: Document, record: Document
) -> None:
    """Update the descendants' partition and share, and the subtree sizes, after `record` moved."""
    old_root, new_root = await trees.find_root_records(transaction, [old_record, record])
    is_root_changed = old_root["id"] != new_root["id"]
    if not is_root_changed and record[PARTITION] == old_record[PARTITION]:
        return
    descendants = await subtree_sizes.load_descendants_within_limit(
        transaction, record_type, record
    )
    if is_root_changed:
        subtree_size = sum(map(subtree_sizes.compute_record_size, [record, *descendants]))
        subtree_sizes.add_size_delta(transaction, old_record, -subtree_size)
        subtree_sizes.add_size_delta(transaction, record, subtree_size)
    for index, descendant in enumerate(descendants):
        await transaction.yield_periodically(index)
        moved = dict(descendant)
        inherit_partition(moved, record)
        if moved != descendant:
            transaction.put(transaction.model.get_type(moved["id"]), moved["id"], moved)


def inherit_partition(record: Document, ancestor: Document) -> None:
    """Copy the partition and the share of `ancestor` to `record`."""
    record[PARTITION] = ancestor[PARTITION]
    record.pop(SHARE, None)
    if SHARE in ancestor:
        record[SHARE] = ancestor[SHARE]


async def complete_patch(
    transaction: WriteTransaction, record_type: RecordType, old_record: Document, patch: Document
) -> None:
    """Add the derived fields to `patch`. This applies to writes from every source."""
    if record_type.name in COMPLETION_RULES:
        await COMPLETION_RULES[record_type.name](transaction, old_record, patch)


def mark_updated(transaction: WriteTransaction, record: Document) -> None:
    """Increment the version of `record`, and set the time and the author of the update."""
    record["version"] += 1
    record["updatedAt"] = max(transaction.now, record["updatedAt"])
    rep_id = transaction.access.rep_id
    if not rep_id:
        record.pop(UPDATED_BY, None)
    elif record.get(UPDATED_BY) != rep_id:
        record[UPDATED_BY] = rep_id


async def delete_record(
    transaction: WriteTransaction,
    record_type: RecordType,
    record_id: str,
    cascade: bool = False,
    expected_version: int | None = None,
) -> list[str]:
    """Move a record and its descendants to the trash, and return their ids."""
    removed_records = await remove_subtree(
        transaction, record_type, record_id, cascade, expected_version
    )
    await register_deletion(transaction, removed_records)
    return [record["id"] for record in removed_records]


async def register_deletion(transaction: WriteTransaction, removed_records: list[Document]) -> None:
    """Make the commit add `removed_records`, a record and its descendants, to the trash."""
    record_type = transaction.model.get_type(removed_records[0]["id"])
    owner_id = removed_records[0].get(record_type.owner.field.name) if record_type.owner else None
    target_ids = {
        record[reference.field.name]
        for record in removed_records
        for reference in transaction.model.get_type(record["id"]).references.values()
        if reference.kind is ReferenceKind.NON_OWNING and reference.field.name in record
    }
    if owner_id:
        target_ids.add(owner_id)
    await transaction.load(target_ids)
    target_seqs = {
        target_id: target["seq"]
        for target_id in target_ids
        if (target := transaction.records[target_id])
    }
    transaction.get_state(PendingEvents).deletions.append(
        Deletion(removed_records, target_seqs.get(owner_id), target_seqs)
    )


async def remove_subtree(
    transaction: WriteTransaction,
    record_type: RecordType,
    record_id: str,
    cascade: bool,
    expected_version: int | None = None,
) -> list[Document]:
    """Remove a record and its descendants, without trashing them. Return them, parents first."""
    record = await permissions.load_writable_record(
        transaction, WriteAction.DELETE, record_type, record_id, expected_version
    )
    for name, reference in record_type.children.items():
        if not cascade and await transaction.load_referrer_ids(reference, [record_id]):
            hint = "Pass `cascade: true` to delete them too."
            raise HasDependentsError(f"{record_id} has {name}. {hint}")
    await _check_no_referrers(transaction, record_type, [record_id])
    descendants = await subtree_sizes.load_descendants_within_limit(
        transaction, record_type, record
    )
    for other_type in transaction.model.types.values():
        if len(other_type.lists) > len(other_type.children):
            descendant_ids = [
                descendant["id"]
                for descendant in descendants
                if transaction.model.get_type(descendant["id"]) is other_type
            ]
            await _check_no_referrers(transaction, other_type, descendant_ids)
    records_to_delete = [record, *descendants]
    if record_type.tracks_size:
        subtree_size = sum(map(subtree_sizes.compute_record_size, records_to_delete))
        subtree_sizes.add_size_delta(transaction, record, -subtree_size)
        await subtree_sizes.resolve_delta_roots(transaction)
    for subtree_record in records_to_delete:
        subtree_record_type = transaction.model.get_type(subtree_record["id"])
        await _store_record(transaction, subtree_record_type, subtree_record, None)
    await weak_references.clear_weak_references(transaction, records_to_delete)
    return records_to_delete


async def _check_no_referrers(
    transaction: WriteTransaction, record_type: RecordType, record_ids: list[str]
) -> None:
    """Raise `HasDependentsError` if deleting `record_ids` would leave a dangling reference.

    Children are deleted by the cascade and weak references are cleared, so both are exempt.
    """
    for name, reference in record_type.lists.items():
        if name in record_type.children or reference.refers.weak:
            continue
        if not await transaction.load_referrer_ids(reference, record_ids):
            continue
        for record_id in record_ids:
            referrer_ids = await transaction.load_referrer_ids(reference, [record_id])
            if referrer_ids:
                hint = await _build_referrer_hint(transaction, reference, referrer_ids)
                raise HasDependentsError(f"{record_id} has {name}. {hint}")


async def _build_referrer_hint(
    transaction: WriteTransaction, reference: Reference, referrer_ids: list[str]
) -> str:
    """Return the remedy for a blocked delete, which depends on who may update `referrer_ids`."""
    name = reference.field.name
    if not transaction.access.is_admin:
        await transaction.load(referrer_ids)
        for referrer_id in referrer_ids:
            referrer = transaction.records[referrer_id] or {}
            try:
                await permissions.check_permission(
                    transaction, WriteAction.WRITE, reference.source, referrer
                )
            except ForbiddenError:
                return (
                    f"You may not update some of them. Ask an admin to change their {name} first."
                )
    return f"Change their {name} first."


async def _check_reps_are_active(
    transaction: WriteTransaction, record_type: RecordType, old_record: Document, record: Document
) -> None:
    """Reject a new reference to an inactive rep.

    Feeds and imports are exempt, because historical data can refer to reps who have since left.
    """
    if transaction.via in (Via.FEED, Via.IMPORT):
        return
    for reference in record_type.references.values():
        name = reference.field.name
        is_rep_reference = reference.target is transaction.model.rep
        if is_rep_reference and record.get(name) not in (None, old_record.get(name)):
            rep = await transaction.get(record[name])
            if rep and not rep["active"]:
                message = f"{rep['id']} is not active. Set {name} to an active rep."
                raise BadInputError(message, field=name)


def _is_target_changed(reference: Reference, old_record: Document, record: Document) -> bool:
    return bool(record.get(reference.field.name) != old_record.get(reference.field.name))


async def _resolve_references(
    transaction: WriteTransaction, record_type: RecordType, old_record: Document, record: Document
) -> Document | None:
    """Check that each changed reference has a readable target, and set the record's partition.

    Replace each alias in `record` with its target's id, and return those fields, if any.
    """
    alias_targets = None
    record.setdefault(PARTITION, ORG)
    for reference in record_type.references.values():
        name = reference.field.name
        if name not in record or record[name] == old_record.get(name):
            continue
        # Unlike `with`, `try` has no overhead, and this runs for every record of an import.
        try:
            target = await permissions.load_readable_record(
                transaction, reference.target, record[name]
            )
        except NotFoundError:
            with prefix_error_path(name):
                target_id = await aliases.find_target_id(
                    transaction, reference.target, record[name]
                )
                if target_id is None:
                    raise
            target = await permissions.load_readable_record(
                transaction, reference.target, target_id
            )
            record[name] = target_id
            alias_targets = (alias_targets or {}) | {name: target_id}
        if reference.kind is ReferenceKind.PRIVATE_OWNER:
            record[PARTITION] = record[name]
        elif reference.kind is ReferenceKind.PARENT:
            inherit_partition(record, target)
    return alias_targets


async def _store_record(
    transaction: WriteTransaction,
    record_type: RecordType,
    old_record: Document | None,
    record: Document | None,
) -> None:
    """Store `record`, or delete `old_record` if `record` is None, and check the constraints."""
    record_id = (record or old_record or {})["id"]
    for field in record_type.unique_fields:
        if record and field.name in record:
            await _check_unique(transaction, record_type, field, old_record or {}, record)
    transaction.put(record_type, record_id, record)
    hierarchy = record_type.hierarchy
    # No record refers to a new one, so only an update can create a cycle.
    if hierarchy and old_record and record and _is_target_changed(hierarchy, old_record, record):
        await hierarchies.check_acyclic(transaction, hierarchy, record)
    if record_type.name in RECORD_RULES:
        await RECORD_RULES[record_type.name](transaction, old_record, record)


async def _check_unique(
    transaction: WriteTransaction,
    record_type: RecordType,
    field: Field,
    old_record: Document,
    record: Document,
) -> None:
    value = record[field.name]
    if value == old_record.get(field.name):
        return
    owner_id = await transaction.get_unique_value_owner(record_type, field, value)
    if owner_id not in (None, record["id"]):
        message = f"Another {record_type.key} has the value {quote_value(value)}."
        if alias := (await load_aliases(transaction.snapshot, [owner_id])).get(owner_id or ""):
            message = (
                f"{quote_value(value)} is reserved as an alias, "
                f"because {alias.id} was merged into {alias.target_id}."
            )
        raise AlreadyExistsError(message, field=field.name)
