"""Map a CRM's status and close date columns to an initiative's stage and dates."""

import shlex
from functools import lru_cache

from salesgraph.errors import BadInputError, quote_value
from salesgraph.ingest.mapping.synonyms import OPEN_STATUS, normalize_name
from salesgraph.storage.model.records import Document, Stage
from salesgraph.storage.records.operations import RecordInput

_CLOSED_STAGES = (Stage.WON, Stage.LOST)
_normalize_cached = lru_cache(maxsize=1024)(normalize_name)


def is_won(stage: str, stages: dict[str, str]) -> bool:
    """Return whether the cell text `stage` means WON. `stages` is `Synonyms.stages`."""
    return stages.get(_normalize_cached(stage)) == Stage.WON


def get_stage_override(
    status: str, stage: str, translations: dict[str, str], stages: dict[str, str]
) -> str | None:
    """Return the stage that `status` implies, or None if the row's `stage` cell applies.

    `translations` contains the `--value` options for `stage`, and `stages` is `Synonyms.stages`.
    Raise `BadInputError` if `status` is unknown.
    """
    name = _normalize_cached(status)
    if name == "closed" and stages.get(_normalize_cached(stage)) in _CLOSED_STAGES:
        return None
    translation = translations.get(status.casefold())
    if translation is not None:
        return None if stages.get(_normalize_cached(translation)) == OPEN_STATUS else translation
    if stages.get(name) in _CLOSED_STAGES:
        return stages[name]
    if name in stages:
        return None
    text = status if status.isprintable() and len(status) <= 80 else "TEXT"
    raise BadInputError(
        f"Expected one of OPEN, WON, LOST, not {quote_value(status)}. "
        f"Add --value {shlex.quote(f'stage:{text}=VALUE')}, with one of those for VALUE."
    )


def move_expected_close_date(data: RecordInput, stage: str, is_actual: bool) -> list[str]:
    """If `stage` is open, move `closeDate` in `data` to `dueDate`. Return any warnings."""
    close_date = data.get("closeDate")
    if stage in _CLOSED_STAGES or not close_date:
        return []
    data["closeDate"] = None
    if is_actual:
        return ["The initiative is open, so the date on which it closed is not stored."]
    if not data.get("dueDate"):
        data["dueDate"] = close_date
    return []


def clear_stale_close_date(data: RecordInput, stored: Document, stage: str) -> list[str]:
    """If `stage` closes `stored` and `data` has no `closeDate`, clear it. Return any warnings."""
    is_closing = stored and stored["stage"] not in _CLOSED_STAGES and stage in _CLOSED_STAGES
    if not is_closing or data.get("closeDate"):
        return []
    data["closeDate"] = None
    if "closeDate" in stored and "dueDate" not in stored:
        # The `closeDate` of an open initiative is an expected date.
        data.setdefault("dueDate", stored["closeDate"].isoformat())
    return ["The row closes the initiative and gives no close date, so closeDate is null."]
