"""Signed sync cursors. A cursor has a constant size, however many reps its owner can see."""

import binascii
import hmac
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from salesgraph.errors import BadInputError, CursorExpiredError
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.model import keys
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# None selects every type, including types that are added later.
type RecordTypes = tuple[RecordType, ...] | None

RESYNC_HINT = "Clear the device's local data and sync again without `after`."
_SIGNATURE_BYTES = 12
_SCOPE_DIGEST_BYTES = 8


class ResumePosition(msgspec.Struct, array_like=True, frozen=True, omit_defaults=True):
    """The position at which a scan stopped because its page was full."""

    # The org's commit timestamp when the scan started. The next scan reads the changes after it.
    scan_started_at: int
    # The sync set in which the scan stopped, and the timestamp of the last entry returned from it.
    type_key: str
    partition: str
    commit_timestamp: int
    # The `type_order_checksum` of the model, on which the meaning of `type_key` depends.
    type_order_checksum: int = 0


class SyncCursor(msgspec.Struct, array_like=True, frozen=True):
    """The decoded form of a cursor: how far a device has synced."""

    # A digest of the rep id and the record types for which the cursor is valid.
    scope_digest: bytes
    # The device has every record change up to `since`, and every visibility change up to
    # `visibility_since`. Both are commit timestamps.
    since: int
    visibility_since: int
    resume_position: ResumePosition | None
    # The newest commit that the device may have seen. A failover or a restore can roll it back.
    commit_position: str
    # The device needs the tombstones that were written after this commit timestamp.
    tombstones_after: int


_decode_payload = msgspec.msgpack.Decoder(SyncCursor).decode


def compute_scope_digest(rep_id: str | None, record_types: RecordTypes) -> bytes:
    # The order of declaration does not change when a new reference reorders the model's types.
    type_keys = record_types and [
        record_type.key
        for record_type in record_types[0].model.types_by_name.values()
        if record_type in record_types
    ]
    return sha256(msgspec.json.encode([rep_id, type_keys])).digest()[:_SCOPE_DIGEST_BYTES]


def encode_cursor(secret: str, sync_cursor: SyncCursor) -> str:
    payload = msgspec.msgpack.encode(sync_cursor)
    return urlsafe_b64encode(_compute_signature(secret, payload) + payload).decode()


async def decode_cursor(
    snapshot: ReadTransaction, secret: str, scope_digest: bytes, encoded_cursor: str
) -> SyncCursor:
    """Decode `encoded_cursor`. It must match `scope_digest`, and its commit must still exist."""
    sync_cursor = _verify_and_decode(secret, encoded_cursor)
    if sync_cursor.scope_digest != scope_digest:
        raise BadInputError(
            "This cursor belongs to another rep, or to other `types`.", field="after"
        )
    if sync_cursor.commit_position not in snapshot.org_cache.recent_positions:
        commit_timestamp = sync_cursor.commit_position.split()[2]
        index_read = IndexRead("happened", (), (sync_cursor.commit_position, commit_timestamp))
        (is_committed,) = await snapshot.load(readers.IS_COMMITTED, [index_read])
        if not is_committed:
            raise CursorExpiredError(
                f"This cursor is too old, or writes that it includes were lost. {RESYNC_HINT}"
            )
    position = sync_cursor.resume_position
    if position and position.type_order_checksum != snapshot.model.type_order_checksum:
        # A type that the scan has not read may now precede `type_key`, so it starts again.
        position = replace(position, type_key="", partition="")
        return replace(sync_cursor, resume_position=position)
    return sync_cursor


def _verify_and_decode(secret: str, encoded_cursor: str) -> SyncCursor:
    try:
        signed_payload = urlsafe_b64decode(encoded_cursor)
    except binascii.Error, ValueError:
        signed_payload = b""
    payload = signed_payload[_SIGNATURE_BYTES:]
    is_signature_valid = hmac.compare_digest(
        signed_payload[:_SIGNATURE_BYTES], _compute_signature(secret, payload)
    )
    try:
        sync_cursor = _decode_payload(payload)
    except msgspec.DecodeError:
        if is_signature_valid:
            raise CursorExpiredError(
                f"This cursor is from another release. {RESYNC_HINT}"
            ) from None
        message = "This is not a cursor returned by `changes` or `changeCursor`."
        raise BadInputError(message, field="after") from None
    if not is_signature_valid:
        raise CursorExpiredError(
            f"This cursor is from another org, or from before a restore. {RESYNC_HINT}"
        )
    return sync_cursor


def _compute_signature(secret: str, payload: bytes) -> bytes:
    return hmac.digest(secret.encode(), payload, "sha256")[:_SIGNATURE_BYTES]


def add_cursor_secret(transaction: WriteTransaction) -> None:
    """Generate and store the org's secret for signing sync cursors."""
    transaction.new.hashes[keys.META] = {"secret": secrets.token_hex(32)}, readers.FIELDS
