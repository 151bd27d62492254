"""The kinds of `pipelineChange`. The schema imports them without importing numpy."""

from enum import StrEnum


class PipelineChangeKind(StrEnum):
    """A cause of a difference between the open pipelines at two times."""

    CREATED = "CREATED"
    REOPENED = "REOPENED"
    ENTERED_FILTER = "ENTERED_FILTER"
    INCREASED = "INCREASED"
    DECREASED = "DECREASED"
    WON = "WON"
    LOST = "LOST"
    DELETED = "DELETED"
    LEFT_FILTER = "LEFT_FILTER"
    EXCHANGE_RATE = "EXCHANGE_RATE"
