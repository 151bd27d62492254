"""Permission checks for the caller of a write transaction. See `model/access_policy.py`."""

from salesgraph.errors import ForbiddenError, NotFoundError, VersionConflictError, quote_value
from salesgraph.storage.model.access_policy import Access, RecordOwnership, WriteAction
from salesgraph.storage.model.records import CREATED_BY, PARTITION, SHARE, Document
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions.write_transaction import WriteTransaction


async def load_readable_record(
    transaction: WriteTransaction,
    record_type: RecordType,
    record_id: str,
    include_nested: bool = False,
) -> Document:
    """Return the record. Raise `NotFoundError` if it is missing or the caller may not read it."""
    model = transaction.model
    record = transaction.records.get(record_id)
    # The id of a loaded record is well formed, so only its type needs a check.
    if record is None or include_nested or model.get_type(record_id) is not record_type:
        is_valid_id = model.find_type(record_id) is record_type
        record = await transaction.get(record_id, include_nested) if is_valid_id else None
    if record and transaction.access.can_read(record[PARTITION], record.get(SHARE)):
        return record
    raise NotFoundError(f"There is no {record_type.key} with the id {quote_value(record_id)}.")


async def load_writable_record(
    transaction: WriteTransaction,
    action: WriteAction,
    record_type: RecordType,
    record_id: str,
    expected_version: int | None,
) -> Document:
    """Return the record with its nested objects, if the caller may apply `action` to it.

    Raise `VersionConflictError` if `expected_version` is set and is not the record's version.
    """
    record = await load_readable_record(transaction, record_type, record_id, include_nested=True)
    await check_permission(transaction, action, record_type, record)
    if expected_version is None:
        return record
    # In a batch, the client knows only the version from before the batch.
    original = transaction.before.get(record_id, record) or {"version": 1}
    version = original["version"]
    if version != expected_version:
        raise VersionConflictError(
            f"{record_id} is at version {version}, not {expected_version}. "
            "Read it again, then retry.",
            recordId=record_id,
            currentVersion=version,
        )
    return record


async def check_permission(
    transaction: WriteTransaction, action: WriteAction, record_type: RecordType, record: Document
) -> None:
    """Raise `ForbiddenError` unless the caller may apply `action` to `record`."""
    access = transaction.access
    if access.write_types is not None:
        # The commit's check would miss a dry run, and an update that changes nothing.
        check_type_in_scope(access, record_type)
    if access.is_admin:
        # This avoids loading the owner.
        return
    owner_id = await _find_owner_id(transaction, record_type, record)
    author_id = record.get(CREATED_BY)
    ownership = RecordOwnership(
        record_type, owner_id, record.get(SHARE), author_id, record["createdAt"]
    )
    denial_reason = access.get_denial_reason(action, ownership)
    if denial_reason:
        raise ForbiddenError(denial_reason)


def check_type_in_scope(access: Access, record_type: RecordType) -> None:
    """Raise `ForbiddenError` if the caller's token is scoped to types other than `record_type`."""
    if not access.is_in_scope(record_type):
        raise ForbiddenError(
            f"This write would create, change or delete a record of type {record_type.name}, "
            "which is not in the token's writeTypes."
        )


def check_unscoped(access: Access, action: str) -> None:
    """Raise `ForbiddenError` if the caller's token is scoped. `action` is a verb phrase."""
    if access.write_types is not None:
        raise ForbiddenError(f"A token with writeTypes may not {action}.")


async def _find_owner_id(
    transaction: WriteTransaction, record_type: RecordType, record: Document
) -> str | None:
    """Return the id of the rep who owns `record` or its root ancestor."""
    if record_type.is_private:
        return str(record[PARTITION])
    owner = record_type.owner
    if owner is None:
        return None
    target_id: str | None = record.get(owner.field.name)
    if target_id is None or owner.kind is not ReferenceKind.PARENT:
        return target_id
    return await _find_owner_id(transaction, owner.target, await transaction.get(target_id) or {})
