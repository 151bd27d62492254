"""Keyed digests that identify an erased record without storing its id or `externalId`.

`import` and `feed` use them to reject a record that was erased, and `restore --replace` to omit it.
The same digests identify a record that a person deleted, once it has expired from the trash.
Every key here is a hash of kind `KeyKind.ERASURE` whose fields are only ever added, so the digests
of two orgs are merged by copying all fields. That is why an org can have several secrets.
"""

import hmac
import secrets
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

from salesgraph.storage.cache import readers
from salesgraph.storage.model import keys, salesforce_ids
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions.loading import ValueSource
from salesgraph.storage.transactions.write_transaction import WriteTransaction

ERASED_RECORD_MESSAGE = (
    "A record with this id or externalId was erased. Pass --allow-erased to recreate it."
)
_DIGEST_BYTES = 16


class Erasure(NamedTuple):
    """One erased record that had a given identifier."""

    # The record's creation sequence number, which distinguishes it from others with the same id.
    seq: int
    timestamp_us: int


def build_external_identifier(type_key: str, external_id: str) -> str:
    """Return the identifier for `external_id`, which is equal for both Salesforce forms."""
    return f"{type_key} externalId {salesforce_ids.normalize_id(external_id)}"


def get_identifiers(record: Document) -> list[str]:
    """Return the id of `record`, followed by the identifier for its `externalId` if it has one."""
    record_id = record["id"]
    if external_id := record.get("externalId"):
        return [record_id, build_external_identifier(record_id.partition(":")[0], external_id)]
    return [record_id]


async def load_secrets(source: ValueSource) -> list[str]:
    """Return the org's digest secrets. The list is empty until its first digest."""
    (fields,) = await source.load(readers.FIELDS, [keys.ERASURE_SECRETS])
    return sorted(fields or ())


async def find_erasures(source: ValueSource, identifiers: Sequence[str]) -> list[list[Erasure]]:
    """Return the erasures for each of `identifiers`, which are as `get_identifiers` returns."""
    erasures: list[list[Erasure]] = [[] for _ in identifiers]
    for secret in await load_secrets(source):
        digest_keys = [_compute_digest_key(secret, identifier) for identifier in identifiers]
        for found, fields in zip(erasures, await source.load(readers.FIELDS, digest_keys)):
            if fields:
                found += [Erasure(int(seq), int(timestamp)) for seq, timestamp in fields.items()]
    return erasures


async def find_erase_times(
    source: ValueSource, record_type: RecordType, inputs: Sequence[Document]
) -> list[int]:
    """Return when a record with the `id` or `externalId` of each input was last erased, or 0."""
    erase_times = [0] * len(inputs)
    if not (inputs and await load_secrets(source)):
        return erase_times
    identifiers = [(index, data["id"]) for index, data in enumerate(inputs) if data.get("id")]
    identifiers += [
        (index, build_external_identifier(record_type.key, data["externalId"]))
        for index, data in enumerate(inputs)
        if data.get("externalId")
    ]
    all_erasures = await find_erasures(source, [identifier for _, identifier in identifiers])
    for (index, _), erasures in zip(identifiers, all_erasures):
        for erasure in erasures:
            erase_times[index] = max(erase_times[index], erasure.timestamp_us)
    return erase_times


async def find_expired_deletions(
    source: ValueSource, record_type: RecordType, external_ids: Sequence[str]
) -> set[str]:
    """Return those of `external_ids` that `store_deletion_digests` has stored."""
    if not (external_ids and await load_secrets(source)):
        return set()
    identifiers = [_build_deletion_identifier(record_type.key, value) for value in external_ids]
    return set(compress(external_ids, await find_erasures(source, identifiers)))


async def store_deletion_digests(
    transaction: WriteTransaction, records: Iterable[Document]
) -> None:
    """Store a digest of each `externalId` of the purged `records`, which only feeds consult."""
    identifiers = [
        (_build_deletion_identifier(record["id"].partition(":")[0], record["externalId"]), record)
        for record in records
        if "externalId" in record
    ]
    if identifiers:
        await _store_identifiers(transaction, identifiers)


def _build_deletion_identifier(type_key: str, external_id: str) -> str:
    return "deleted " + build_external_identifier(type_key, external_id)


async def store_digests(transaction: WriteTransaction, records: Iterable[Document]) -> None:
    """Store a digest of each identifier of the erased `records`."""
    identifiers = [
        (identifier, record) for record in records for identifier in get_identifiers(record)
    ]
    await _store_identifiers(transaction, identifiers)


async def _store_identifiers(
    transaction: WriteTransaction, identifiers: list[tuple[str, Document]]
) -> None:
    timestamp = str(transaction.timestamp_us)
    if stored_secrets := await load_secrets(transaction.snapshot):
        secret = stored_secrets[0]
    else:
        secret = secrets.token_hex(32)
        transaction.commands.add("HSET", keys.ERASURE_SECRETS, secret, timestamp)
    for identifier, record in identifiers:
        digest_key = _compute_digest_key(secret, identifier)
        transaction.commands.add("HSET", digest_key, str(record["seq"]), timestamp)


def _compute_digest_key(secret: str, identifier: str) -> str:
    digest = hmac.digest(secret.encode(), identifier.encode(), "sha256")
    return keys.get_erasure_key(digest[:_DIGEST_BYTES].hex())
