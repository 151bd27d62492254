"""Stage paths: how far each initiative progressed, and how long it stayed in each stage.

A history is append-only, so the path of a record at one version never changes. Paths are therefore
read outside the snapshot, and cached for all of an org's callers by id, `seq` and `version`.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.concurrency import gather_eagerly
from salesgraph.limits import SCAN_COST_PER_RECORD
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.history.entries import HistoryEntry
from salesgraph.storage.history.stage_times import is_created_by_feed
from salesgraph.storage.history.undo import derive_stage_entered_at
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import CREATED_BY, CREATED_VIA, Document, Stage
from salesgraph.storage.query.columnar.columns import HASHING_COST, run_computation
from salesgraph.storage.transactions.read_transaction import ReadTransaction

OPEN_STAGES = Stage.PROSPECT, Stage.QUALIFIED, Stage.PROPOSAL
FUNNEL_STAGES = *OPEN_STAGES, Stage.WON
FURTHEST_INDEX = "furthest_index"
# The `FURTHEST_INDEX` of an initiative that was closed when it was first stored.
UNKNOWN_INDEX = -1
# With these bounds, one read takes Redis about 3 ms.
RECORDS_PER_READ = 80
ENTRIES_PER_READ = 1000
# Python decodes one reply while Redis works on another.
CONCURRENT_READS = 2

_STAGE_INDEXES: dict[str, int] = {stage: index for index, stage in enumerate(FUNNEL_STAGES)}
_KEY_SCHEMA = pa.schema({"id": pa.string(), "seq": pa.int64(), "version": pa.int32()})
# Each open stage has a column with the durations of its completed stays, in microseconds.
_PATH_SCHEMA = pa.schema(
    [
        *_KEY_SCHEMA,
        (FURTHEST_INDEX, pa.int8()),
        *((stage.value, pa.list_(pa.int64())) for stage in OPEN_STAGES),
    ]
)
_decode_entries = msgspec.json.Decoder(list[HistoryEntry]).decode


async def load_stage_paths(snapshot: ReadTransaction, initiatives: pa.Table) -> pa.Table:
    """Return the path of each of `initiatives`, in no particular order.

    `initiatives` has their `id`, `seq`, `version` and `stage` in `snapshot`, whose read set must
    depend on them. Only those that have changed since they were cached are read.
    """
    org_cache = snapshot.org_cache
    table_cache = org_cache.cache_memory.tables
    # After a gap in the log, such as a failover, a version may have a different history.
    cache_key = "stage paths", org_cache.slug, org_cache.cache_epoch
    async with org_cache.table_locks.setdefault(cache_key, asyncio.Lock()):
        # `retry_state` serves the request's retries if the paths exceed the memory limit.
        cached_paths = table_cache.get(cache_key) or snapshot.retry_state.get(cache_key)
        cached_paths = cached_paths or _PATH_SCHEMA.empty_table()
        cost = 2 * HASHING_COST * (len(cached_paths) + len(initiatives))
        paths, changed = await run_computation(
            snapshot.usage, cost, _find_cached_paths, cached_paths, initiatives
        )
        if not len(changed):
            return paths
        new_paths = await _read_paths(snapshot, changed)
        cached_paths = await run_computation(
            snapshot.usage, cost, _replace_paths, cached_paths, new_paths
        )
        snapshot.retry_state[cache_key] = cached_paths
        table_cache.put(cache_key, cached_paths, cached_paths.nbytes)
    return pa.concat_tables([paths, new_paths])


def _find_cached_paths(cached_paths: pa.Table, initiatives: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Return the valid cached paths of `initiatives`, and the initiatives that have none."""
    paths = cached_paths.take(pc.index_in(initiatives["id"], cached_paths["id"]))
    is_valid = pc.and_(
        pc.equal(paths["seq"], initiatives["seq"]),
        pc.equal(paths["version"], initiatives["version"]),
    ).fill_null(False)
    return paths.filter(is_valid), initiatives.filter(pc.invert(is_valid))


def _replace_paths(cached_paths: pa.Table, new_paths: pa.Table) -> pa.Table:
    is_replaced = pc.is_in(cached_paths["id"], new_paths["id"])
    retained_paths = cached_paths.filter(pc.invert(is_replaced))
    return pa.concat_tables([retained_paths, new_paths]).combine_chunks()


async def _read_paths(snapshot: ReadTransaction, initiatives: pa.Table) -> pa.Table:
    snapshot.usage.add_scan_cost(SCAN_COST_PER_RECORD * len(initiatives))
    offsets = iter(range(0, len(initiatives), RECORDS_PER_READ))
    batches: list[pa.RecordBatch] = []

    async def read_batches() -> None:
        for offset in offsets:
            await snapshot.usage.yield_to_event_loop()
            batch = initiatives.slice(offset, RECORDS_PER_READ).to_pylist()
            histories = await _load_stage_entries(snapshot, batch)
            paths = [
                _build_path(initiative, histories.get(initiative["id"], []))
                for initiative in batch
                if initiative["version"] == 1 or initiative["id"] in histories
            ]
            if len(paths) < len(batch):
                # A record was deleted after the snapshot's commit, so the request must be retried.
                snapshot.advance(snapshot.org_cache.latest_commit)
            batches.append(pa.RecordBatch.from_pylist(paths, _PATH_SCHEMA))

    await gather_eagerly([read_batches() for _ in range(CONCURRENT_READS)])
    return pa.Table.from_batches(batches, _PATH_SCHEMA)


async def _load_stage_entries(
    snapshot: ReadTransaction, initiatives: Sequence[Document]
) -> dict[str, list[HistoryEntry]]:
    """Return, by id, each history's first entry and those that may change the stage.

    Add the creation metadata to `initiatives`. Omit those at version 1 or no longer stored.
    """
    histories: dict[str, list[HistoryEntry]] = {}
    # Each initiative, with the index of its first unread entry.
    pending = [(initiative, 0) for initiative in initiatives if initiative["version"] > 1]
    while pending:
        arguments: list[str | int] = []
        for initiative, start in pending:
            record_id, seq = initiative["id"], initiative["seq"]
            arguments += record_id, str(seq), keys.get_history_key(record_id, seq), start
        read = IndexRead("stage_entries", (), tuple(arguments), ENTRIES_PER_READ)
        (rows,) = await snapshot.begin_scan().load(readers.STAGE_ENTRIES, [read])
        answered, pending = pending[: len(rows)], pending[len(rows) :]
        for (initiative, _), row in zip(answered, rows):
            if row is None:
                histories.pop(initiative["id"], None)
                continue
            created_at, created_via, created_by, next_start, encoded_entries = row
            initiative |= {"createdAt": created_at, CREATED_BY: created_by}
            if created_via:
                initiative[CREATED_VIA] = created_via
            histories.setdefault(initiative["id"], []).extend(_decode_entries(encoded_entries))
            if next_start:
                pending.append((initiative, next_start))
    return histories


def _build_path(initiative: Document, history: list[HistoryEntry]) -> dict[str, Any]:
    """Return the row of `initiative`, ignoring the entries that follow its `version`."""
    changes = [
        (entry, old_stage)
        for entry in history
        if entry.version < initiative["version"]
        for path, old_stage, _ in entry.changes
        if path == "stage"
    ]
    stages = [*(old_stage for _, old_stage in changes), initiative["stage"]]
    if stages[0] not in OPEN_STAGES:
        return initiative | {FURTHEST_INDEX: UNKNOWN_INDEX}
    row = dict(initiative)
    row[FURTHEST_INDEX] = max(_STAGE_INDEXES.get(stage, 0) for stage in stages)
    if changes:
        entered_at = _get_first_stage_time(initiative, history[0], changes[0][0])
        for entry, stage in changes:
            left_at = entry.truncated_timestamp_us
            if stage in OPEN_STAGES and entered_at is not None and entered_at <= left_at:
                row.setdefault(stage, []).append(left_at - entered_at)
            entered_at = left_at
    return row


def _get_first_stage_time(
    initiative: Document, first_entry: HistoryEntry, first_stage_entry: HistoryEntry
) -> int | None:
    """Return `stageEnteredAt` before `first_stage_entry`, or None if it is unknown."""
    if not is_created_by_feed(initiative):
        return derive_stage_entered_at(initiative | {"version": first_entry.version}, [])
    if first_stage_entry.previous_stage_time == initiative["createdAt"]:
        return None
    return first_stage_entry.previous_stage_time
