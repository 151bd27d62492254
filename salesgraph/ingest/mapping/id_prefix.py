"""Apply `--id-prefix` to the external ids in a column."""

from salesgraph.errors import BadInputError, quote_value
from salesgraph.ingest.mapping.inputs import NULL_IDS
from salesgraph.ingest.parsers import cells
from salesgraph.storage.model import salesforce_ids
from salesgraph.storage.model.types import RecordType


class PrefixedIdParser:
    """Parses the external ids of records of `record_type`, and prepends `prefix` to each."""

    def __init__(self, prefix: str, record_type: RecordType) -> None:
        self._prefix = prefix
        self._model = record_type.model
        if prefix != prefix.lstrip() or not prefix.isprintable():
            raise BadInputError(
                f"id-prefix {quote_value(prefix)} starts with a space or has a control character."
            )
        if self._model.find_type(prefix + "1"):
            raise BadInputError(
                f"id-prefix {quote_value(prefix)} would make external ids look like salesgraph's "
                "own ids. Use another prefix, such as crm:."
            )
        # `salesforce_ids` recognizes an id only at the start of a text or after a delimiter.
        self._should_shorten = prefix[-1].isascii() and prefix[-1].isalnum()

    def parse_id(self, cell: object) -> str | None:
        """Parse a record's own external id."""
        return self._add_prefix(cells.parse_code(cell))

    def parse_reference(self, cell: object) -> str | None:
        """Parse a list of ids joined by `;`. Only the first is used, and so prefixed."""
        first_id, separator, other_ids = (cells.parse_code(cell) or "").partition(";")
        if first_id in NULL_IDS:
            return None
        return f"{self._add_prefix(first_id.strip())}{separator}{other_ids}" or None

    def _add_prefix(self, external_id: str | None) -> str | None:
        if not external_id or (":" in external_id and self._model.find_type(external_id)):
            return external_id
        if self._should_shorten:
            external_id = salesforce_ids.normalize_id(external_id)
        return self._prefix + external_id
