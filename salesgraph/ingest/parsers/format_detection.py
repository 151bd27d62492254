"""Infer a column's format, to parse ambiguous values such as 01/02/2026 and 1.234.

A column is assumed to use one format, so its unambiguous cells determine the format of the others.
A date column without such a cell takes the format of the file's other date columns.
"""

from collections.abc import Callable, Mapping, Sequence

from salesgraph.errors import BadInputError, quote_value
from salesgraph.ingest.parsers import cells


class FormatDetector[T]:
    """Infers the format of one column. Call `observe_cell` on every cell before `parse_text`.

    `parse_candidates` returns the value of a text in each format in which it is valid. `expected`
    describes a valid cell in error messages. `option` is the CLI option that sets the format, and
    `explicit_format` is its value, if any.
    """

    def __init__(
        self,
        parse_candidates: Callable[[str], Mapping[str, T]],
        expected: str,
        option: str,
        explicit_format: str | None,
    ) -> None:
        self._parse_candidates = parse_candidates
        self._expected = expected
        self._option = option
        self._explicit_format = explicit_format
        # The formats that at least one cell requires, because it is valid in no other format.
        self._required_formats: set[str] = set()
        # The detectors whose required formats apply if this column requires none.
        self.related_detectors: Sequence[FormatDetector[T]] = ()

    def observe_cell(self, cell: object) -> None:
        # A workbook's native numbers and dates have no text format.
        if not isinstance(cell, str):
            return
        text = cells.parse_text(cell)
        if not text:
            return
        candidates = self._parse_candidates(text)
        if len(candidates) == 1:
            self._required_formats.update(candidates)

    def can_parse(self, text: str) -> bool:
        return bool(self._parse_candidates(text))

    def parse_text(self, text: str) -> T:
        candidates = self._parse_candidates(text)
        if not candidates:
            raise cells.UnreadableCellError(f"Expected {self._expected}, not {quote_value(text)}.")
        if self._explicit_format:
            if self._explicit_format not in candidates:
                raise BadInputError(
                    f"{quote_value(text)} does not fit {self._option} {self._explicit_format}."
                )
            return candidates[self._explicit_format]
        first, *others = candidates.values()
        if all(other == first for other in others):
            return first
        formats = self._required_formats or self._get_related_formats() & candidates.keys()
        if len(formats) == 1 and formats <= candidates.keys():
            (format_name,) = formats
            return candidates[format_name]
        raise self._build_ambiguity_error(text, candidates)

    def _get_related_formats(self) -> set[str]:
        return {name for detector in self.related_detectors for name in detector._required_formats}

    def _build_ambiguity_error(self, text: str, candidates: Mapping[str, T]) -> BadInputError:
        reason = "no other cell in the column shows the format"
        if self._required_formats:
            reason = "the column has both formats"
        elif self._get_related_formats() & candidates.keys():
            reason = "other columns have both formats"
        suggestions = [
            f"{self._option} {format_name} for {value}" for format_name, value in candidates.items()
        ]
        return BadInputError(
            f"{quote_value(text)} is ambiguous, and {reason}. Pass {' or '.join(suggestions)}."
        )
