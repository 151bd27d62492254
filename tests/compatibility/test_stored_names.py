"""Renaming a class, an attribute or an enum member must not change a stored string."""

import msgspec
import pytest

from salesgraph.embedded.append_only_file import AofChecksum
from salesgraph.jsonl.line_history import ChangeItem, HistoryItem
from salesgraph.storage.access.tokens import Token
from salesgraph.storage.history.feed_state import FeedState
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model import records, stored_names, traits
from salesgraph.storage.model.registry import Model
from salesgraph.storage.webhooks.registry import DeliveryProgress, Webhook


@pytest.mark.parametrize(
    ("struct_type", "expected_names"),
    [
        (TrashedRecord, "record ownerSeq top tick moment actorId count references merge"),
        (
            Token,
            "tokenId repId digest seq createdAt name expiresAt readOnly parentTokenId creatorId creatorSeq writeTypes",
        ),
        (
            Webhook,
            "webhook_id url secret types fields seq start pause_reason owner url_editor previous_secrets"
            " skipped_event_id revision",
        ),
        (
            DeliveryProgress,
            "position state last_error failures failed_at failing_event_id retry_delay_seconds revision",
        ),
        (AofChecksum, "name length crc32"),
        (ChangeItem, "field from to"),
        (HistoryItem, "action at actorId via version changes otherIds outOfOrder knownFrom stageEnteredAt feedState"),
        (
            FeedState,
            "baseValues isCreatedBySheet sheetVersions sheetDeletionVersions isDeletedBySheet revertedDeletionCount",
        ),
        (
            records.Record,
            "id name version createdAt updatedAt externalId attributes seq holder _share _by _updatedBy _via _restored"
            " _feed",
        ),
    ],
)
def test_stored_field_names(struct_type: type[msgspec.Struct], expected_names: str) -> None:
    assert set(struct_type.__struct_encode_fields__) == set(expected_names.split())


def test_stored_reference_kind_names() -> None:
    names = [stored_names.REFERENCE_KIND_NAMES[kind] for kind in traits.ReferenceKind]
    assert names == ["PLAIN", "PARENT", "PUBLIC_OWNER", "PRIVATE_OWNER"]


def test_stored_type_names() -> None:
    field_types = {field.type for record_type in Model().types.values() for field in record_type.fields.values()}
    assert {stored_names.get_type_name(field_type) for field_type in field_types} == {
        *("FieldOptions", "FieldType", "RecordType"),
        *("str", "int", "bool", "date", "Instant", "Link", "Tags", "ExchangeRates", "RateHistory"),
        *("Role", "Stage", "Status", "ResourceKind", "ActivityKind"),
    }
