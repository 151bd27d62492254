"""The cells of a sheet's row that identify the state in which its record was exported."""

from datetime import UTC, datetime
from typing import NamedTuple

from salesgraph.storage.model.records import Document
from salesgraph.storage.model.scalars import EPOCH, MICROSECOND

# The headers of the fields of `SheetRevision`, in order.
REVISION_HEADERS = ("version", "updatedAt")


class SheetRevision(NamedTuple):
    """The cells that identify the exported state of a record. Either may be empty or invalid."""

    version: object = None
    updated_at: object = None

    def parse_version(self) -> int | None:
        try:
            return int(str(self.version).removesuffix(".0"))
        except ValueError:
            return None

    def parse_updated_at(self) -> int | None:
        """Return `updatedAt` in microseconds. A workbook's cell has no time zone, and is UTC."""
        try:
            timestamp = datetime.fromisoformat(str(self.updated_at))
        except ValueError:
            return None
        return (timestamp.replace(tzinfo=timestamp.tzinfo or UTC) - EPOCH) // MICROSECOND

    def is_current(self, record: Document) -> bool:
        """Return whether `record` is unchanged since the export."""
        version = self.parse_version()
        if version is None:
            return bool(self.parse_updated_at() == record["updatedAt"])
        return bool(version == record["version"])
