"""Apply the aliases of merged records to a batch of rows and to their references."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from salesgraph.ingest.mapping.table import Table
from salesgraph.ingest.matching.lookups import IdsByValue
from salesgraph.ingest.matching.match_keys import MatchKey, normalize_match_value
from salesgraph.ingest.parsers import cells
from salesgraph.spreadsheets.columns import ID_HEADER
from salesgraph.storage.model.emails import is_same_address
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import alias_lookups
from salesgraph.storage.transactions.write_transaction import WriteTransaction

MERGED_ROW_NOTE = "The row's record was merged into another one, so the row is skipped."


async def find_merged_lines(
    transaction: WriteTransaction,
    table: Table,
    rows: Sequence[tuple[int, MatchKey, *tuple[Any, ...]]],
    matches: list[list[str]],
) -> set[int]:
    """Return the lines of the rows that belong to the source of a merge.

    Each of `rows` starts with its line number and key. `matches` has the ids that each one matched,
    and a source's `externalId` matches the source's id.
    """
    snapshot = transaction.snapshot
    record_type = table.fields.record_type
    if not await alias_lookups.has_aliases(snapshot, record_type):
        return set()
    source_ids = {}
    unmatched_keys = {}
    for (line, key, *_), ids in zip(rows, matches):
        if ids:
            if transaction.records[ids[0]] is None:
                source_ids[line] = ids[0]
        elif key.field == ID_HEADER:
            source_ids[line] = key.value
        else:
            unmatched_keys[line] = key
    aliases = await alias_lookups.load_aliases(snapshot, source_ids.values())
    merged_lines = {line for line, source_id in source_ids.items() if source_id in aliases}
    for field in alias_lookups.MATCH_FIELDS:
        values = {line: key.value for line, key in unmatched_keys.items() if key.field == field}
        alias_lists = await alias_lookups.find_aliases_by_value(
            snapshot, record_type, field, list(values.values())
        )
        merged_lines.update(
            line
            for line, listed in zip(values, alias_lists)
            if any(_is_match(table, unmatched_keys[line], alias) for alias in listed)
        )
    return merged_lines


def _is_match(table: Table, key: MatchKey, alias: alias_lookups.Alias) -> bool:
    """Return whether `key` would match the source of `alias` by the rules of `RecordMatcher`."""
    if key.field == "name":
        return not ("email" in table.match_fields and cells.is_email(alias.email))
    return is_same_address(key.value, alias.email or "")


async def follow_aliases(
    transaction: WriteTransaction,
    record_type: RecordType,
    field: str,
    values: list[str],
    ids_by_value: IdsByValue,
) -> None:
    """Update `ids_by_value` so that each of `values` that identifies a source maps to its target.

    `ids_by_value` is the result of looking up `values` in `field`. A live match takes precedence.
    """
    snapshot = transaction.snapshot
    if not await alias_lookups.has_aliases(snapshot, record_type):
        return
    source_ids: IdsByValue = {}
    missing_values = [
        value for value in values if normalize_match_value(field, value) not in ids_by_value
    ]
    if field == "id":
        source_ids = {
            value: [value]
            for value in missing_values
            if transaction.model.find_type(value) is record_type
        }
    elif field in alias_lookups.MATCH_FIELDS:
        alias_lists = await alias_lookups.find_aliases_by_value(
            snapshot, record_type, field, missing_values
        )
        for value, listed in zip(missing_values, alias_lists):
            source_ids[normalize_match_value(field, value)] = [alias.id for alias in listed]
    else:
        await transaction.load(ids[0] for ids in ids_by_value.values())
        source_ids = {
            value: ids for value, ids in ids_by_value.items() if not transaction.records[ids[0]]
        }
    targets = await alias_lookups.resolve_aliases(snapshot, chain(*source_ids.values()))
    for match_value, ids in source_ids.items():
        ids_by_value.pop(match_value, None)
        target_ids = [targets[source_id].id for source_id in ids if source_id in targets]
        if target_ids:
            ids_by_value[match_value] = list(dict.fromkeys(target_ids))
