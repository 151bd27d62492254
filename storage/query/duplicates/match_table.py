"""Scans the columns of a type for the records that share a key with another record."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.concurrency import gather_eagerly
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    Column,
    NumericArray,
    convert_to_mask,
)
from salesgraph.storage.query.columnar.frames import Frame, PartitionFrame
from salesgraph.storage.query.duplicates.bulk_normalization import build_bulk_converter
from salesgraph.storage.query.duplicates.rules import RULES_BY_TYPE_NAME, DuplicateReason, MatchRule
from salesgraph.storage.query.expressions import StoredField
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# The key code of a row that matches no other row.
NO_KEY = -1


class MatchTable(NamedTuple):
    """The records that have at least one duplicate, in creation order."""

    ids: pa.Array
    seqs: NumericArray
    # For each reason, a code per row. Rows match if their codes are equal and not `NO_KEY`.
    key_codes: dict[DuplicateReason, NumericArray]


async def load_match_table(
    snapshot: ReadTransaction, access: Access, record_type: RecordType
) -> MatchTable:
    rules = RULES_BY_TYPE_NAME[record_type.name]
    expressions = [
        StoredField((record_type.fields[name],))
        for rule in rules
        for name in (rule.field_name, rule.scope_field_name)
        if name
    ]
    partitions = access.get_partitions(record_type)
    frame = await PartitionFrame.open_frame(snapshot, access, record_type, partitions, expressions)
    code_arrays = await gather_eagerly([_load_key_codes(frame, rule) for rule in rules])
    key_codes = {rule.reason: codes for rule, codes in zip(rules, code_arrays)}
    cost = 2 * HASHING_COST * len(frame)
    return await frame.run_computation(cost, _select_matching_rows, frame, key_codes)


async def _load_key_codes(frame: Frame, rule: MatchRule) -> NumericArray:
    """Return the code of each row's key under `rule`, or `NO_KEY` if no other row has that key."""
    fields = frame.record_type.fields
    expression = StoredField((fields[rule.field_name],))
    normalizer = rule.normalizer
    value_codes, dictionary = await frame.load_column(expression)
    cost = 2 * HASHING_COST * len(frame)
    if normalizer not in dictionary.summaries:
        bulk_converter = build_bulk_converter(normalizer)
        _, keys = await frame.load_derived_array(
            expression, normalizer, normalizer.normalize_value, pa.string(), bulk_converter
        )
        dictionary.summaries[normalizer] = [await frame.run_computation(cost, _encode_keys, keys)]
    (codes_by_value,) = dictionary.summaries[normalizer]
    codes = await frame.run_computation(cost, _clear_unique_codes, codes_by_value.take(value_codes))
    if rule.scope_field_name:
        scope = await frame.load_column(StoredField((fields[rule.scope_field_name],)))
        codes = await frame.run_computation(cost, _restrict_to_scope, codes, scope)
    return codes


def _encode_keys(keys: pa.Array) -> NumericArray:
    codes: NumericArray = pc.dictionary_encode(keys).indices.fill_null(NO_KEY).to_numpy()
    return codes


def _clear_unique_codes(codes: NumericArray) -> NumericArray:
    bins = codes - NO_KEY
    return np.where(np.bincount(bins).take(bins) > 1, codes, NO_KEY)


def _restrict_to_scope(codes: NumericArray, scope: Column) -> NumericArray:
    """Return codes that are equal only for rows with equal `codes` and equal values in `scope`."""
    has_scope = convert_to_mask(scope.dictionary.strings.is_valid()).take(scope.codes)
    rows = np.flatnonzero(has_scope & (codes != NO_KEY))
    pairs = codes[rows].astype(np.int64) * len(scope.dictionary) + scope.codes[rows]
    scoped_codes = np.full_like(codes, NO_KEY)
    scoped_codes[rows] = _clear_unique_codes(_encode_keys(pa.array(pairs)))
    return scoped_codes


def _select_matching_rows(
    frame: Frame, key_codes: dict[DuplicateReason, NumericArray]
) -> MatchTable:
    rows = np.flatnonzero(np.any([codes != NO_KEY for codes in key_codes.values()], axis=0))
    members = pa.table({"seq": frame.seqs[rows], "id": frame.ids.take(rows)})
    rows = rows[pc.sort_indices(members, [("seq", "ascending"), ("id", "ascending")]).to_numpy()]
    selected_codes = {reason: codes[rows] for reason, codes in key_codes.items()}
    return MatchTable(frame.ids.take(rows), frame.seqs[rows], selected_codes)
