"""Computes the exact count, sum, average, minimum and maximum of a numeric column, per group."""

import asyncio
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from salesgraph.storage.query.aggregation import limbs
from salesgraph.storage.query.aggregation.dimensions import Measure
from salesgraph.storage.query.aggregation.group_assignment import GroupAssignment
from salesgraph.storage.query.columnar.bulk_conversions import PlainDecimals, get_decimal_converter
from salesgraph.storage.query.columnar.columns import HASHING_COST, NumericArray
from salesgraph.storage.query.columnar.frames import Frame
from salesgraph.storage.query.expressions import FieldExpression

# The decimal point is this many digits into a limb, so that most amounts fit one limb, as cents.
_BASE_SCALE = 2
# An average has this many more decimal places than the most precise of its inputs.
_AVERAGE_EXTRA_PLACES = 2
# The cached form of a number: its decimal places and its limbs, of which `depth` are less
# significant than cents. A non-numeric value has -1 decimal places.
_PARSED_NUMBER_TYPE = pa.struct(
    [("places", pa.int16()), ("depth", pa.int16()), ("limbs", pa.list_(pa.int32()))]
)


class DecimalArray(NamedTuple):
    """The fixed-point numbers in a column's dictionary or rows."""

    # Each number as an integer multiple of 10 ** -scale, in limbs.
    units: NumericArray
    scale: int
    # The decimal places that each number was written with, or -1 for a non-numeric value.
    decimal_places: NumericArray
    # The decimal places of all the numbers, or None if they differ.
    common_places: int | None


class Aggregator:
    """Aggregates one numeric column. Each aggregate is computed lazily, for all groups at once."""

    @classmethod
    async def from_expression(
        cls,
        assignment: GroupAssignment,
        expression: FieldExpression,
        weights: NumericArray | None = None,
    ) -> Aggregator:
        """Return an aggregator of `expression` over the groups of `assignment`.

        `weights` has a factor for each row of the frame. The factors must be small, like
        percentages, so that the limbs do not overflow.
        """
        frame = assignment.frame
        decimals = await _load_row_decimals(frame, expression)
        if weights is not None:
            weighted_units = await frame.run_computation(
                decimals.units.size, np.multiply, decimals.units, weights
            )
            decimals = decimals._replace(units=weighted_units)

        def select_numeric_rows() -> tuple[NumericArray, NumericArray, NumericArray]:
            units = assignment.select_rows(decimals.units)
            decimal_places = assignment.select_rows(decimals.decimal_places)
            groups = assignment.get_group_indexes()
            if decimal_places.min(initial=0) >= 0:
                return units, decimal_places, groups
            numeric_rows = np.flatnonzero(decimal_places >= 0)
            return (
                units.take(numeric_rows, axis=1),
                decimal_places.take(numeric_rows),
                groups.take(numeric_rows),
            )

        cost = (1 + len(decimals.units)) * len(assignment)
        units, decimal_places, groups = await frame.run_computation(cost, select_numeric_rows)
        if len(groups) == len(assignment):
            counts = await assignment.count_group_rows()
        else:
            counts = await frame.run_computation(
                len(groups), np.bincount, groups, None, assignment.group_count
            )
        decimals = decimals._replace(units=units, decimal_places=decimal_places)
        return cls(frame, decimals, groups, counts)

    def __init__(
        self, frame: Frame, decimals: DecimalArray, groups: NumericArray, counts: NumericArray
    ) -> None:
        self._frame = frame
        # Parallel arrays: the value and the group index of each row with a numeric value.
        self._decimals = decimals
        self._groups = groups
        # The count of numeric values in each group.
        self.counts = counts
        self._results: dict[str, Any] = {}
        self._compute_lock = asyncio.Lock()

    async def compute_sums(self) -> NumericArray:
        """Return each group's sum in limbs, at the same scale for every group."""
        units = self._decimals.units
        group_count = len(self.counts)
        sums: NumericArray = await self._compute_once(
            "sums", lambda: limbs.sum_by_group(units, self._groups, group_count)
        )
        return sums

    @property
    def scale(self) -> int:
        """The sums are integer multiples of 10 ** -scale."""
        return self._decimals.scale

    async def compute_decimal_places(self) -> NumericArray:
        """Return the decimal places of each group's most precise number."""
        decimal_places: NumericArray = await self._compute_once("places", self._compute_max_places)
        return decimal_places

    async def compute_values(self, measure: Measure, groups: NumericArray) -> list[Decimal]:
        """Return `measure` for each of `groups`, which must all have numeric values."""
        if measure is Measure.MIN:
            units, decimal_places = await self._compute_once("min", self._compute_extremes, -1)
        elif measure is Measure.MAX:
            units, decimal_places = await self._compute_once("max", self._compute_extremes, 1)
        else:
            units = await self.compute_sums()
            decimal_places = await self.compute_decimal_places()
        integers = limbs.decode_integers(units[:, groups])
        scale = self._decimals.scale
        group_values = zip(integers, decimal_places[groups].tolist(), self.counts[groups].tolist())
        if measure is Measure.AVG:
            return [
                _compute_average(total, scale, max_places, count)
                for total, max_places, count in group_values
            ]
        return [
            convert_units_to_decimal(number, scale, max_places)
            for number, max_places, _ in group_values
        ]

    async def _compute_once(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, cached under `name`."""
        async with self._compute_lock:
            if name not in self._results:
                cost = 2 * len(self._decimals.units) * (len(self._groups) + len(self.counts))
                self._results[name] = await self._frame.run_computation(cost, function, *arguments)
        return self._results[name]

    def _compute_max_places(self) -> NumericArray:
        if self._decimals.common_places is not None:
            return np.full(len(self.counts), self._decimals.common_places)
        return self._compute_group_maxima(self._groups, self._decimals.decimal_places)

    def _compute_extremes(self, sign: int) -> tuple[NumericArray, NumericArray]:
        """Return each group's maximum, or minimum if `sign` is -1, and its decimal places.

        Limbs are compared from the most significant. Only tied rows are compared at the next limb.
        """
        candidate_rows = np.arange(len(self._groups))
        groups = self._groups
        extreme_limbs = []
        for limb_row in self._decimals.units[::-1]:
            values = sign * limb_row.take(candidate_rows)
            maxima = self._compute_group_maxima(groups, values)
            tied_rows = np.flatnonzero(values == maxima.take(groups))
            candidate_rows = candidate_rows.take(tied_rows)
            groups = groups.take(tied_rows)
            extreme_limbs.append(sign * maxima)
        candidate_places = self._decimals.decimal_places.take(candidate_rows)
        decimal_places = self._compute_group_maxima(groups, candidate_places)
        return np.array(extreme_limbs[::-1]), decimal_places

    def _compute_group_maxima(self, groups: NumericArray, values: NumericArray) -> NumericArray:
        maxima = np.full(len(self.counts), np.iinfo(values.dtype).min, values.dtype)
        np.maximum.at(maxima, groups, values)
        return maxima


def convert_units_to_decimal(units: int, scale: int, decimal_places: int) -> Decimal:
    """Return `units` * 10 ** -`scale`, which must be exact with `decimal_places`."""
    return Decimal(f"{units // 10 ** (scale - decimal_places)}e-{decimal_places}")


def _build_decimal(digits: int, decimal_places: int) -> Decimal:
    """Build the `Decimal` from a string: arithmetic would round it to the context's precision."""
    return Decimal(f"{digits}e-{decimal_places}")


def _compute_average(total: int, scale: int, decimal_places: int, count: int) -> Decimal:
    decimal_places += _AVERAGE_EXTRA_PLACES
    divisor = count * 10**scale
    digits, remainder = divmod(total * 10**decimal_places, divisor)
    # Round half to even.
    if 2 * remainder + digits % 2 > divisor:
        digits += 1
    return _build_decimal(digits, decimal_places)


async def _load_row_decimals(frame: Frame, expression: FieldExpression) -> DecimalArray:
    """Return each row's number, cached until the column changes. Only new strings are parsed."""
    codes, dictionary = await frame.load_column(expression)
    cached = dictionary.summaries.get("amounts")
    if cached and cached[0] is codes:
        return DecimalArray(*cached[1:])
    _, parsed = await frame.load_derived_array(
        expression,
        "parsed",
        _parse_number,
        _PARSED_NUMBER_TYPE,
        get_decimal_converter(expression, _parse_numbers),
    )
    max_depth, limb_count = await frame.run_computation(len(parsed), _measure_limbs, parsed)

    def expand_to_rows() -> DecimalArray:
        aligned = _align_decimals(parsed, max_depth, limb_count)
        return aligned._replace(
            units=aligned.units.take(codes, axis=1), decimal_places=aligned.decimal_places[codes]
        )

    cost = limb_count * (2 * HASHING_COST * len(parsed) + len(codes))
    decimals = await frame.run_computation(cost, expand_to_rows)
    dictionary.summaries["amounts"] = (codes, *decimals)
    return decimals


def _parse_number(value: object) -> tuple[int, int, list[int]]:
    """Convert `value` to the fields of `_PARSED_NUMBER_TYPE`."""
    if type(value) not in (Decimal, int, float):
        return -1, 0, []
    integer_part, _, fraction = format(Decimal(str(value)), "f").partition(".")
    depth = (len(fraction) - _BASE_SCALE + limbs.DIGITS_PER_LIMB - 1) // limbs.DIGITS_PER_LIMB
    units = int(integer_part + fraction.ljust(_BASE_SCALE + depth * limbs.DIGITS_PER_LIMB, "0"))
    return len(fraction), depth, limbs.split_into_limbs(units)


def _parse_numbers(decimals: PlainDecimals) -> pa.Array:
    """Mirror `_parse_number`. A plain decimal has at most two limbs, none below the cents."""
    high_limbs, low_limbs = np.divmod(
        decimals.digits * 10 ** (_BASE_SCALE - decimals.places), limbs.BASE
    )
    is_used = np.column_stack([decimals.digits > 0, high_limbs > 0])
    limb_values = np.column_stack([low_limbs, high_limbs])[is_used].astype(np.int32)
    offsets = np.concatenate([[0], np.cumsum(is_used)[1::2]]).astype(np.int32)
    places = decimals.places.astype(np.int16)
    fields = [places, np.zeros_like(places), pa.ListArray.from_arrays(offsets, limb_values)]
    return pa.StructArray.from_arrays(fields, type=_PARSED_NUMBER_TYPE)


def _measure_limbs(parsed: pa.Array) -> tuple[int, int]:
    """Return the number of limbs needed below the cents, and the total number of limbs."""
    depths = parsed.field("depth").to_numpy()
    lengths = pc.list_value_length(parsed.field("limbs")).to_numpy()
    max_depth = int(depths.max(initial=0))
    return max_depth, max_depth + int((lengths - depths).max(initial=1))


def _align_decimals(parsed: pa.Array, max_depth: int, limb_count: int) -> DecimalArray:
    """Return the `parsed` numbers as one limb array, with their decimal points aligned."""
    limb_lists = parsed.field("limbs")
    number_indexes = pc.list_parent_indices(limb_lists).to_numpy()
    shifts = max_depth - parsed.field("depth").to_numpy() - limb_lists.offsets.to_numpy()[:-1]
    units = np.zeros((limb_count, len(parsed)), np.int64)
    limb_indexes = np.arange(len(number_indexes)) + shifts.take(number_indexes)
    units[limb_indexes, number_indexes] = limb_lists.values.to_numpy()
    decimal_places = parsed.field("places").to_numpy()
    max_places = int(decimal_places.max(initial=0))
    common_places = None
    if np.all((decimal_places == max_places) | (decimal_places < 0)):
        common_places = max_places
    scale = _BASE_SCALE + max_depth * limbs.DIGITS_PER_LIMB
    return DecimalArray(units, scale, decimal_places, common_places)
