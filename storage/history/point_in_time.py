"""Point-in-time reads: the initiatives that matched a filter at an earlier time."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from salesgraph.errors import BadInputError
from salesgraph.storage.history import earliest_time, past_frames, reused_ids
from salesgraph.storage.history.past_frames import PastFrame
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.query import periods
from salesgraph.storage.query.columnar.columns import NumericArray
from salesgraph.storage.query.expressions import FieldExpression, StoredField
from salesgraph.storage.query.filters import column_evaluation, tree
from salesgraph.storage.query.filters.resolution import resolve_filter
from salesgraph.storage.query.filters.tree import ExistsFilter, Filter
from salesgraph.storage.transactions.hierarchies import get_hierarchy
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# After every write. It is the largest time that fits in an index member.
_LATEST_CUTOFF = 16**13 - 1


async def scan_initiatives_as_of(
    snapshot: ReadTransaction,
    access: Access,
    timestamp_us: int | None,
    filter_input: dict[str, Any] | None,
    prefetch_expressions: Sequence[FieldExpression],
    argument_name: str,
) -> tuple[PastFrame, NumericArray]:
    """Return a frame of the initiatives at `timestamp_us`, and the rows that match `filter_input`.

    None selects the current state. Visibility depends on the caller's current access. An error
    about the time has `argument_name` as its field.
    """
    record_type = snapshot.model.initiative
    cutoff_us = _get_cutoff(timestamp_us)
    load_team_ids = partial(_load_past_team_ids, snapshot, access, cutoff_us)
    record_filter = await resolve_filter(snapshot, access, record_type, filter_input, load_team_ids)
    _reject_list_filters(record_filter)
    if timestamp_us is not None:
        await earliest_time.require_known_history(
            snapshot, record_type, timestamp_us, argument_name
        )
        calendar = await periods.load_calendar(snapshot)
        # The copy shares the read set, so both belong to one snapshot.
        snapshot = copy(snapshot)
        snapshot.conversion_date = calendar.get_local_date(timestamp_us)

    expressions = [*column_evaluation.collect_expressions(record_filter), *prefetch_expressions]
    rows = await past_frames.load_past_rows(snapshot, access, record_type, cutoff_us, expressions)
    existed = ~(rows.is_created_later | rows.was_trashed)
    if not existed.any():
        await earliest_time.reject_time_before_feed(snapshot, record_type, cutoff_us, argument_name)
    existed[await reused_ids.find_imported_copies(rows, existed)] = False
    frame = PastFrame(rows, existed)
    return frame, np.flatnonzero(await column_evaluation.evaluate_filter(frame, record_filter))


def _get_cutoff(timestamp_us: int | None) -> int:
    """Return the last microsecond whose writes are included in the state at `timestamp_us`."""
    if timestamp_us is None:
        return _LATEST_CUTOFF
    if timestamp_us % 1000 == 0:
        # The API returns times in milliseconds, so such a time includes its entire millisecond.
        timestamp_us += 999
    return min(timestamp_us, _LATEST_CUTOFF)


def _reject_list_filters(record_filter: Filter) -> None:
    for node in tree.walk_filter(record_filter):
        if isinstance(node, ExistsFilter):
            list_name = node.reference.list_name
            message = f"A filter on the list `{list_name}` is not supported at a past time."
            raise BadInputError(message, field="filter")


async def _load_past_team_ids(
    snapshot: ReadTransaction, access: Access, cutoff_us: int, rep_id: str
) -> set[str]:
    """Return `rep_id` and the ids of the reps who were under that rep at `cutoff_us`."""
    manager = StoredField((get_hierarchy(snapshot.model.rep).field,))
    reps = await past_frames.load_past_targets(
        snapshot, access, snapshot.model.rep, cutoff_us, [manager]
    )
    codes, managers = await reps.load_column(manager)
    report_ids: dict[str | None, list[str]] = {}
    for report_id, manager_id in zip(
        reps.ids.to_pylist(), managers.strings.take(codes).to_pylist()
    ):
        report_ids.setdefault(manager_id, []).append(report_id)
    team_ids = [rep_id]
    for member_id in team_ids:
        team_ids += report_ids.pop(member_id, ())
    return set(team_ids)
