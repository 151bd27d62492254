"""The references that a commit appends to the org's event stream, one for each event.

A reference contains no field values, so erasing a record's history leaves none in the stream.
"""

import zlib
from base64 import b64decode, b64encode

import msgspec

from salesgraph.storage.history.entries import HistoryEntry, RecordKey

# An import creates one reference per record, and hundreds of them compress to a few bytes each.
_MIN_COMPRESSION_LENGTH = 300
# The record id, `seq` and logical timestamp.
_LINE_FORMAT = "%s %x %x"


class EventReference(msgspec.Struct, gc=False):
    """Locates an event in the history of a record."""

    record_id: str
    seq: int
    # The logical timestamp of the event's history entry, or 0 for a creation, which has no entry.
    logical_timestamp: int = 0
    # Whether the event may list records of other types.
    is_cascade: bool = False
    # The entry of an erase. It is stored here because an erased record has no history.
    erasure: HistoryEntry | None = None

    @property
    def record_key(self) -> RecordKey:
        return RecordKey(self.record_id, self.seq)


_decode_erasure = msgspec.json.Decoder(HistoryEntry | None).decode


def encode_references(references: list[EventReference]) -> str:
    """Encode one reference per line. Commits are retained for weeks, and JSON would be larger."""
    encoded = "\n".join([_format_line(reference) for reference in references])
    if len(encoded) < _MIN_COMPRESSION_LENGTH:
        return encoded
    return b64encode(zlib.compress(encoded.encode())).decode()


def decode_references(encoded: str) -> list[EventReference]:
    if encoded and " " not in encoded:
        encoded = zlib.decompress(b64decode(encoded)).decode()
    return [_parse_line(*line.split(" ", 4)) for line in encoded.splitlines()]


def _format_line(reference: EventReference) -> str:
    line = _LINE_FORMAT % (reference.record_id, reference.seq, reference.logical_timestamp)
    if reference.is_cascade or reference.erasure:
        return f"{line} {reference.is_cascade:d} {msgspec.json.encode(reference.erasure).decode()}"
    return line


def _parse_line(
    record_id: str, seq: str, logical_timestamp: str, is_cascade: str = "0", erasure: str = "null"
) -> EventReference:
    return EventReference(
        record_id,
        int(seq, 16),
        int(logical_timestamp, 16),
        is_cascade == "1",
        _decode_erasure(erasure),
    )
