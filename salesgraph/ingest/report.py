"""The report of a feed run, formatted as text or JSON."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from salesgraph.storage.records.upserts import OUTCOMES

# The maximum number of distinct warnings, and of distinct rejection reasons, in the text report.
MAX_LISTED_MESSAGES = 100
# The maximum number of line numbers listed for one message.
MAX_LISTED_LINES = 3
# The maximum number of characters of a conflicting value in the text report.
MAX_VALUE_LENGTH = 80


@dataclass
class LineSummary:
    """The number of lines that a message applies to, and the lowest of their line numbers."""

    count: int = 0
    first_lines: list[int] = field(default_factory=list)

    def merge(self, other: LineSummary) -> None:
        self.count += other.count
        self.first_lines = sorted(self.first_lines + other.first_lines)[:MAX_LISTED_LINES]

    def __str__(self) -> str:
        """Return text such as "line 4" or "lines 4, 7, 9 and 12 more"."""
        if self.count == 1:
            return f"line {self.first_lines[0]}"
        text = "lines " + ", ".join(str(line) for line in self.first_lines)
        if self.count > MAX_LISTED_LINES:
            text += f" and {self.count - MAX_LISTED_LINES:,} more"
        return text


class Conflict(NamedTuple):
    """A field that both the row at `line` and another writer have changed. The values are JSON."""

    line: int
    # None for a deleted record that has expired from the trash.
    record_id: str | None
    field: str
    stored_value: Any
    file_value: Any

    def to_json(self) -> dict[str, Any]:
        return dict(zip(("line", "recordId", "field", "storedValue", "fileValue"), self))

    def __str__(self) -> str:
        if self.field == "deleted":
            if self.stored_value:
                return (
                    f"{self.record_id or 'The record'} was deleted, and the row would recreate it."
                )
            return f"{self.record_id} was edited, and the row would delete it."
        stored_value, file_value = map(_format_value, (self.stored_value, self.file_value))
        return f"{self.field} of {self.record_id} is {stored_value}, and the file has {file_value}."


def _format_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_VALUE_LENGTH else text[:MAX_VALUE_LENGTH] + "…"


class FeedReport:
    """The outcome counts, rejected rows, notes and warnings of a feed run or of one batch."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        # Rejection reasons by line number.
        self.rejected: dict[int, str] = {}
        # The conflicts of each row that has any, by line number. Such a row is not applied.
        self.conflicts: dict[int, list[Conflict]] = {}
        # Notes on how the file was interpreted, such as the column mapping.
        self.notes: list[str] = []
        # Warnings about accepted rows. Those beyond `MAX_LISTED_MESSAGES` are only counted.
        self._warnings: dict[str, LineSummary] = {}
        self._unlisted_warning_count = 0

    def reject_row(self, line: int, reason: object) -> None:
        # Intern the reason, because every row of a file may be rejected with the same one.
        self.rejected[line] = sys.intern(str(reason))

    def add_warning(self, line: int, message: str) -> None:
        self._merge_warning(message, LineSummary(1, [line]))

    def _merge_warning(self, message: str, lines: LineSummary) -> None:
        if message not in self._warnings and len(self._warnings) == MAX_LISTED_MESSAGES:
            self._unlisted_warning_count += lines.count
            return
        self._warnings.setdefault(message, LineSummary()).merge(lines)

    def merge(self, other: FeedReport) -> None:
        self.counts += other.counts
        self.rejected |= other.rejected
        self.conflicts |= other.conflicts
        self._unlisted_warning_count += other._unlisted_warning_count
        for message, lines in other._warnings.items():
            self._merge_warning(message, lines)

    def to_json(self) -> dict[str, Any]:
        counts: dict[str, Any] = {outcome: self.counts[outcome] for outcome in OUTCOMES}
        rejected = [{"line": line, "reason": self.rejected[line]} for line in sorted(self.rejected)]
        conflicts = [conflict.to_json() for conflict in self._list_conflicts()]
        return {**counts, "rejected": rejected, "conflicts": conflicts}

    def _list_conflicts(self) -> list[Conflict]:
        return [conflict for line in sorted(self.conflicts) for conflict in self.conflicts[line]]

    def _format_conflicts(self) -> Iterator[str]:
        conflicts = self._list_conflicts()
        for conflict in conflicts[:MAX_LISTED_MESSAGES]:
            yield f"Conflict, line {conflict.line}: {conflict}"
        if len(conflicts) > MAX_LISTED_MESSAGES:
            unlisted_count = len(conflicts) - MAX_LISTED_MESSAGES
            yield f"And {unlisted_count:,} more conflicts. --json lists them all."
        if conflicts:
            yield (
                "A row with a conflict is not applied. Make the file and the record agree, "
                "or pass --overwrite to store the file's values."
            )

    def format_remarks(self) -> Iterator[str]:
        """Yield the output lines for the notes and warnings."""
        yield from self.notes
        for message, lines in self._warnings.items():
            yield f"Warning, {lines}: {message}"
        if self._unlisted_warning_count:
            yield f"And {self._unlisted_warning_count:,} more warnings."

    def format_results(self) -> Iterator[str]:
        """Yield an output line for each rejection reason and conflict, then one with the counts."""
        lines_by_reason: dict[str, LineSummary] = {}
        unlisted_count = 0
        for line in sorted(self.rejected):
            reason = self.rejected[line]
            if reason in lines_by_reason or len(lines_by_reason) < MAX_LISTED_MESSAGES:
                lines_by_reason.setdefault(reason, LineSummary()).merge(LineSummary(1, [line]))
            else:
                unlisted_count += 1
        for reason, lines in lines_by_reason.items():
            yield f"Rejected, {lines}: {reason}"
        if unlisted_count:
            yield f"And {unlisted_count:,} more rejected rows. --json lists them all."
        yield from self._format_conflicts()
        conflicts_text = f", {len(self.conflicts):,} in conflict" if self.conflicts else ""
        counts_text = ", ".join(f"{self.counts[outcome]:,} {outcome}" for outcome in OUTCOMES)
        yield f"{counts_text}, {len(self.rejected):,} rejected{conflicts_text}."
