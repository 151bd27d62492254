"""Selects the exchange rate of each row of a frame, by the rule in `query/conversion.py`."""

from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from salesgraph.storage.model.rate_history import DatedRate, RateHistory
from salesgraph.storage.query.columnar.columns import HASHING_COST, NumericArray, convert_to_mask
from salesgraph.storage.query.columnar.frames import Frame, load_day_ordinals
from salesgraph.storage.query.conversion import Conversion, converts_at_close_date
from salesgraph.storage.query.expressions import ConvertedAmount, StoredField

# A search key is a currency's rank times this number, plus the ordinal of a date.
_KEYS_PER_CURRENCY = date.max.toordinal() + 1


class RateTable:
    """A list of rates, with arrays that are parallel to it and computed on demand."""

    def __init__(self, entries: Sequence[DatedRate]) -> None:
        self.entries = entries
        # A cache for further arrays.
        self.derived_values: dict[str, Any] = {}

    @classmethod
    def from_currencies(cls, conversion: Conversion, currencies: Sequence[str | None]) -> RateTable:
        """Return the rate of each of `currencies` on the default date. None has the rate 1."""
        settings = conversion.settings
        return cls(
            [
                settings.get_rate_entry(currency or settings.currency, conversion.default_date)
                for currency in currencies
            ]
        )

    @cached_property
    def rates(self) -> list[Decimal]:
        """Each entry's rate, or 0 if it is missing."""
        return [entry.rate or Decimal(0) for entry in self.entries]

    @cached_property
    def estimates(self) -> NumericArray:
        return np.array([float(rate) for rate in self.rates], np.float64)

    @cached_property
    def is_missing(self) -> NumericArray:
        return np.array([entry.rate is None for entry in self.entries], bool)


class RowRates(NamedTuple):
    """The exchange rate of each row of a frame."""

    table: RateTable
    # For each row, an index into `table`.
    indexes: NumericArray


class _SearchableRateTable(RateTable):
    """A table of all dated rates, in which rows are looked up by currency and date."""

    def __init__(self, entries: RateHistory) -> None:
        super().__init__(entries)
        self.ranks = {currency: rank for rank, currency in enumerate(entries.currencies)}
        entry_ranks = np.array([self.ranks[entry.currency] for entry in entries], np.int64)
        days = np.array([(entry.valid_from or date.min).toordinal() for entry in entries], np.int64)
        # A currency's first rate covers all earlier dates.
        days[np.diff(entry_ranks, prepend=-1) > 0] = 0
        self._keys = entry_ranks * _KEYS_PER_CURRENCY + days

    def find_indexes(self, ranks: NumericArray, days: NumericArray) -> NumericArray:
        """Return the index of the entry for each currency rank and date ordinal."""
        search_keys: NumericArray = ranks * _KEYS_PER_CURRENCY + days
        return np.searchsorted(self._keys, search_keys, side="right") - 1


def has_dated_rates(frame: Frame, conversion: Conversion) -> bool:
    """Return whether two rows of `frame` with one currency can have different rates."""
    is_initiative = frame.record_type is frame.snapshot.model.initiative
    return is_initiative and conversion.settings.rate_history is not None


async def load_row_rates(
    frame: Frame, expression: ConvertedAmount, conversion: Conversion
) -> RowRates:
    """Return the rate of each row for `expression`. A row without an amount has the rate 1."""
    if not has_dated_rates(frame, conversion):
        codes, dictionary = await frame.load_column(expression.currency)
        table = RateTable.from_currencies(conversion, dictionary.strings.to_pylist())
        return RowRates(table, codes)
    stage = StoredField((frame.record_type.fields["stage"],))
    close_date = StoredField((frame.record_type.fields["closeDate"],))
    currencies, *_ = await frame.load_columns([expression.currency, stage, close_date])
    stage_codes, is_closed = await frame.load_derived_array(
        stage, "converts at close date", converts_at_close_date, pa.bool_()
    )
    date_codes, close_days = await load_day_ordinals(frame, close_date)
    org_currency = conversion.settings.currency
    currency_names = [name or org_currency for name in currencies.dictionary.strings.to_pylist()]
    default_day = conversion.default_date.toordinal()

    def find_rates() -> RowRates:
        table = _get_searchable_table(conversion, currency_names)
        ranks = np.array([table.ranks[name] for name in currency_names], np.int64)
        days = np.where(
            convert_to_mask(is_closed).take(stage_codes),
            close_days.fill_null(default_day).to_numpy().take(date_codes),
            default_day,
        )
        return RowRates(table, table.find_indexes(ranks.take(currencies.codes), days))

    return await frame.run_computation(2 * HASHING_COST * len(frame), find_rates)


def _get_searchable_table(conversion: Conversion, currencies: list[str]) -> _SearchableRateTable:
    """Return a table with entries for all `currencies`. It is cached with the org's history."""
    settings = conversion.settings
    history = settings.rate_history
    assert history is not None
    # The org's currency, and any that has no rates.
    constant_currencies = {settings.currency} | set(currencies).difference(history.currencies)
    cache_key, table = history.derived_values.get(_SearchableRateTable, (None, None))
    if cache_key != (settings.currency, constant_currencies):
        entries = [entry for entry in history if entry.currency != settings.currency]
        entries += RateTable.from_currencies(conversion, list(constant_currencies)).entries
        table = _SearchableRateTable(RateHistory.from_entries(entries))
        cache_key = (settings.currency, constant_currencies)
        history.derived_values[_SearchableRateTable] = cache_key, table
    assert isinstance(table, _SearchableRateTable)
    return table
