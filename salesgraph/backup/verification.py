"""Verifies that a backup can be restored with a model, and collects what a restore needs first."""

from collections import defaultdict
from collections.abc import Iterator

from salesgraph.backup import documents
from salesgraph.backup.file_format import Header, Line, RecordLine, WebhookLine
from salesgraph.errors import BadInputError
from salesgraph.storage.access.tokens import Token
from salesgraph.storage.cache import readers
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.types import HashType
from salesgraph.storage.transactions.catalog import Catalog


class BackupVerifier:
    """Decodes every record of a backup. It retains only the org, reps, tokens and webhooks."""

    def __init__(self, model: Model, header: Header) -> None:
        Catalog(model, header.catalog).require_compatible_model()
        self._model = model
        self._header = header
        self._readers_by_type_key = {
            type_key: dict(_iter_readers(record_type))
            for type_key, record_type in model.types.items()
        }
        self.record_count = 0
        self.trashed_count = 0
        self.org: Document = {}
        self.reps: dict[str, Document] = {}
        self.tokens: list[Token] = []
        self.webhook_lines: list[WebhookLine] = []

    async def verify_lines(self, lines: list[Line]) -> None:
        """Raise `msgspec.DecodeError` if a record in `lines` cannot be decoded."""
        model = self._model
        record_lines = [line for line in lines if type(line) is RecordLine]
        self.record_count += len(record_lines)
        self._decode_hashes(record_lines)
        retained_lines: list[Line] = [
            line for line in record_lines if line.key.startswith(("rep:", "org:"))
        ]
        for record_type, record in await documents.decode_records(model, retained_lines):
            if record_type is model.rep:
                self.reps[record["id"]] = record
            else:
                self.org = record
        self.trashed_count += len(list(documents.iter_trashed(lines)))
        documents.decode_aliases(lines)
        self.tokens += documents.iter_tokens(lines)
        self.webhook_lines += [line for line in lines if type(line) is WebhookLine]

    def _decode_hashes(self, lines: list[RecordLine]) -> None:
        """Decode each hash on its own, which is much faster than assembling the records."""
        hashes_by_reader = defaultdict(list)
        for line in lines:
            record_id = line.key
            readers_by_suffix = self._readers_by_type_key[record_id.partition(":")[0]]
            for key, encoded_hash in line.hashes.items():
                reader = readers_by_suffix.get(key[len(record_id) :], readers.FREE_FORM)
                hashes_by_reader[reader].append(encoded_hash)
        for reader, encoded_hashes in hashes_by_reader.items():
            reader.decode(b"[%b]" % b",".join(encoded_hashes))

    def finish(self) -> None:
        if not self.org:
            raise BadInputError("The backup lacks the org's own record.")
        if self.record_count != self._header.record_count:
            raise BadInputError(
                f"The backup has {self.record_count:,} records,"
                f" but its header specifies {self._header.record_count:,}."
            )


def _iter_readers(hash_type: HashType, suffix: str = "") -> Iterator[tuple[str, readers.Reader]]:
    """Yield the key suffix and the reader of `hash_type` and of each of its typed nested hashes."""
    yield suffix, readers.get_reader(hash_type)
    for field in hash_type.nested_fields:
        if field.hash_type:
            yield from _iter_readers(field.hash_type, f"{suffix}:{field.name}")
