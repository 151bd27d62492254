"""Decodes the live records, trashed records, aliases and tokens in a batch of backup lines."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import msgspec

from salesgraph.backup.file_format import HashLine, Line, RecordLine, TokenLine, TrashedLine
from salesgraph.limits import RequestUsage
from salesgraph.storage.access.tokens import Token
from salesgraph.storage.cache.readers import Key, Reader
from salesgraph.storage.history.trashed_records import TrashedRecord
from salesgraph.storage.model.keys import get_alias_key
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.alias_lookups import Alias

_ALIAS_PREFIX = get_alias_key("")
_decode_trashed = msgspec.json.Decoder(TrashedRecord).decode


class _HashSource:
    """A `loading.ValueSource` over the hashes of some record lines."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.usage = RequestUsage(None)
        self.hashes: dict[Any, msgspec.Raw] = {}

    async def load(self, reader: Reader, keys: Sequence[Key]) -> list[Any]:
        get_hash = self.hashes.get
        return reader.decode(b"[%b]" % b",".join([get_hash(key, b"null") for key in keys]))


async def decode_records(model: Model, lines: list[Line]) -> list[tuple[RecordType, Document]]:
    """Return the live records in `lines`, with their nested objects."""
    source = _HashSource(model)
    ids_by_type: dict[RecordType, list[str]] = {}
    for line in lines:
        if type(line) is RecordLine:
            source.hashes |= line.hashes
            ids_by_type.setdefault(model.get_type(line.key), []).append(line.key)
    return [
        (record_type, record)
        for record_type, ids in ids_by_type.items()
        for record in await loading.load_documents(source, record_type, ids)
        if record
    ]


def iter_trashed(lines: list[Line]) -> Iterator[TrashedRecord]:
    for line in lines:
        if type(line) is TrashedLine:
            yield from map(_decode_trashed, line.encoded_by_seq.values())


def is_alias_line(line: Line) -> TypeGuard[HashLine]:
    return type(line) is HashLine and line.key.startswith(_ALIAS_PREFIX)


def decode_aliases(lines: list[Line]) -> list[Alias]:
    return [
        msgspec.convert(line.fields, Alias, strict=False) for line in lines if is_alias_line(line)
    ]


def iter_tokens(lines: list[Line]) -> Iterator[Token]:
    for line in lines:
        if type(line) is TokenLine:
            yield msgspec.convert(line.fields, Token, strict=False)
