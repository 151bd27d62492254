"""Computes the labels of a frame's rows in a grouping dimension.

A label is a sort key, a tab, and the string that appears in the group's `key`. Values in the same
group have the same label. Labels are computed per distinct value and cached with the column.
"""

from collections.abc import Callable
from datetime import date
from decimal import Decimal
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.storage.model import sort_keys
from salesgraph.storage.model.traits import Tags
from salesgraph.storage.query.aggregation.dimensions import Dimension
from salesgraph.storage.query.calendars import PERIOD_KINDS, Calendar
from salesgraph.storage.query.columnar.columns import (
    HASHING_COST,
    ColumnDictionary,
    NumericArray,
    build_string_array,
)
from salesgraph.storage.query.columnar.frames import Frame
from salesgraph.storage.query.expressions import Attribute, FieldExpression
from salesgraph.storage.query.org_settings import load_org_settings

# The label of a null or unsortable value. It sorts after every other label.
NULL_LABEL = sort_keys.NULL
# A dictionary array stores each distinct label once, even after a write extends it.
_LABEL_TYPE = pa.dictionary(pa.int32(), pa.string())
_INDEX_LIST_TYPE = pa.list_(pa.int32())
# Padded to this width, FY10000 sorts after FY9999.
_PERIOD_WIDTH = 10


class Labels(NamedTuple):
    """The labels of a frame's rows in one dimension, in dictionary-encoded form."""

    # The distinct labels, unsorted.
    distinct: pa.Array
    # For each row of the frame, an index into `label_indexes`.
    codes: NumericArray
    # For each code, the index of its label in `distinct`. For tags, a list of such indexes.
    label_indexes: pa.Array


async def compute_labels(frame: Frame, dimension: Dimension) -> Labels:
    """Return the labels of the rows of `frame`, following the reference of `dimension` if any."""
    if dimension.reference is None:
        return await _compute_local_labels(frame, dimension)
    targets = await frame.load_target_frame(dimension.reference, [dimension.expression])
    labels = await _compute_local_labels(targets, dimension)
    codes, reference_dictionary = await frame.load_column(dimension.local_expression)
    target_rows = await find_target_rows(targets, reference_dictionary)
    cost = HASHING_COST * (len(labels.label_indexes) + len(reference_dictionary)) + len(codes)
    return await frame.run_computation(cost, _join_target_labels, labels, target_rows, codes)


def get_group_keys(labels: pa.Array) -> list[str | None]:
    """Return the string that each of `labels` contributes to a group's `key`."""
    return [_get_group_key(label) for label in labels.to_pylist()]


def _get_group_key(label: str) -> str | None:
    if label == NULL_LABEL:
        return None
    return label.partition("\t")[2]


async def _compute_local_labels(frame: Frame, dimension: Dimension) -> Labels:
    expression = dimension.expression
    if dimension.is_tags:
        build_labels: Callable[[Any], list[str]] = _build_tag_labels
        if isinstance(expression, Attribute):
            build_labels = partial(_build_choice_labels, expression)
        codes, label_lists = await frame.load_derived_array(
            expression, ("labels", expression.order_id), build_labels, pa.list_(_LABEL_TYPE)
        )
        label_indexes = pa.ListArray.from_arrays(label_lists.offsets, label_lists.values.indices)
        return Labels(label_lists.values.dictionary, codes, label_indexes)
    if dimension.period:
        settings = await load_org_settings(frame.snapshot)
        calendar = Calendar(settings.zone, settings.fiscal_year_start)
        cache_key = ("label", dimension.period, calendar.zone.key, calendar.fiscal_year_start)
        build_label = _build_period_labeler(dimension.period, calendar)
        codes, labels = await frame.load_derived_array(
            expression, cache_key, build_label, _LABEL_TYPE
        )
    else:
        codes, labels = await frame.load_derived_array(
            expression,
            ("label", expression.order_id),
            partial(_build_value_label, expression),
            _LABEL_TYPE,
        )
    return Labels(labels.dictionary, codes, labels.indices)


def _build_value_label(expression: FieldExpression, value: Any) -> str:
    if value is None:
        return NULL_LABEL
    sort_key = expression.get_sort_key(value)
    if sort_key is None:
        return NULL_LABEL
    if isinstance(value, str):
        return f"{expression.get_order_key(value)}\t{value}"
    if isinstance(value, Decimal | float):
        return f"{sort_key}\t{_format_canonical_number(value)}"
    return f"{sort_key}\t{expression.encode_value(value)}"


def _format_canonical_number(number: Decimal | float) -> str:
    """Format `number` without trailing zeros, so that 1.5 and 1.50 have the same label."""
    if not number:
        return "0"
    text = format(Decimal(str(number)), "f")
    if "." in text:
        return text.rstrip("0").removesuffix(".")
    return text


def _build_tag_labels(tags: Tags | None) -> list[str]:
    if not tags:
        return [NULL_LABEL]
    return [f"{sort_keys.encode_folded_text(tag)}\t{tag}" for tag in dict.fromkeys(tags)]


def _build_choice_labels(expression: Attribute, value: Any) -> list[str]:
    """Return a label for each distinct choice in `value`, which may be any JSON value."""
    choices = value if type(value) is list and value else [value]
    return list(dict.fromkeys(_build_value_label(expression, choice) for choice in choices))


def _build_period_labeler(period: str, calendar: Calendar) -> Callable[[date | int | None], str]:
    @cache
    def build_date_label(day: date) -> str:
        text = PERIOD_KINDS[period].format_name(day, calendar)
        return f"{sort_keys.encode_text(text.rjust(_PERIOD_WIDTH))}\t{text}"

    def build_period_label(value: date | int | None) -> str:
        if value is None:
            return NULL_LABEL
        return build_date_label(calendar.get_local_date(value))

    return build_period_label


async def find_target_rows(targets: Frame, reference_dictionary: ColumnDictionary) -> pa.Array:
    """Return each id's row index in `targets`, or null. Cached until either argument changes."""
    cache_key = ("rows", targets.record_type.key)
    ids, rows = reference_dictionary.summaries.get(cache_key, (None, None))
    if ids is not targets.ids:
        cost = HASHING_COST * (len(reference_dictionary) + 2 * len(targets))
        referenced_ids = reference_dictionary.strings
        rows = await targets.run_computation(cost, pc.index_in, referenced_ids, targets.ids)
        reference_dictionary.summaries[cache_key] = (targets.ids, rows)
    return rows


def _join_target_labels(
    target_labels: Labels, target_rows: pa.Array, reference_codes: NumericArray
) -> Labels:
    """Map `target_labels` to the referring rows. A row without a target gets `NULL_LABEL`."""
    distinct = target_labels.distinct
    null_index = pc.index(distinct, NULL_LABEL).as_py()
    if null_index < 0:
        null_index = len(distinct)
        distinct = pa.concat_arrays([distinct, build_string_array([NULL_LABEL])])
    if target_labels.label_indexes.type == _INDEX_LIST_TYPE:
        null_index = [null_index]
    label_indexes = pa.concat_arrays(
        [target_labels.label_indexes, pa.array([null_index], target_labels.label_indexes.type)]
    )
    target_codes = pa.array(target_labels.codes).take(target_rows).fill_null(len(label_indexes) - 1)
    return Labels(distinct, np.take(target_codes.to_numpy(), reference_codes), label_indexes)
