"""An org's exchange rates over time: lookup by date, and the effect of changing today's rates."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple, Self

from salesgraph.storage.model.traits import ExchangeRates


class DatedRate(NamedTuple):
    """The rate of `currency` from `valid_from` until its next entry."""

    currency: str
    # None if the currency was removed on `valid_from`.
    rate: Decimal | None
    # Only a currency's first entry can have None. That entry also covers all earlier dates.
    valid_from: date | None = None

    def get_sort_key(self) -> tuple[str, date]:
        return self.currency, self.valid_from or date.min


class RateHistory(tuple[DatedRate, ...]):
    """Entries sorted by currency and date, stored as JSON: `[["EUR", "1.08", "2026-03-01"]]`."""

    def __new__(cls, rows: Iterable[Any] = ()) -> Self:
        return super().__new__(cls, map(_decode_entry, rows))

    @classmethod
    def from_entries(cls, entries: Iterable[DatedRate]) -> Self:
        return tuple.__new__(cls, sorted(entries, key=DatedRate.get_sort_key))

    @classmethod
    def from_first_rates(cls, rates: ExchangeRates) -> Self:
        """Return the history in which each of `rates` applies to all dates."""
        return cls.from_entries(DatedRate(currency, rate) for currency, rate in rates)

    @cached_property
    def currencies(self) -> list[str]:
        return list(dict.fromkeys(entry.currency for entry in self))

    @property
    def has_dates(self) -> bool:
        return any(entry.valid_from for entry in self)

    @cached_property
    def derived_values(self) -> dict[Any, Any]:
        """A cache for values that queries compute from the entries."""
        return {}

    def find_entry(self, currency: str, day: date) -> DatedRate | None:
        """Return the entry that applies on `day`, or None if `currency` has no entries."""
        index = bisect_right(self, (currency, day), key=DatedRate.get_sort_key)
        # The entry after `day` applies only if it is the currency's first.
        neighbors = self[max(index - 1, 0) : index + 1]
        return next((entry for entry in neighbors if entry.currency == currency), None)

    def get_rates(self, day: date, previous_rates: ExchangeRates) -> ExchangeRates:
        """Return the rates on `day`. The currencies of `previous_rates` keep their order."""
        currencies = dict.fromkeys([*dict(previous_rates), *self.currencies])
        entries = [self.find_entry(currency, day) for currency in currencies]
        return ExchangeRates(
            (entry.currency, entry.rate) for entry in entries if entry and entry.rate
        )

    def subtract(self, other: RateHistory) -> RateHistory:
        """Return the entries that are not in `other`."""
        return self.from_entries(set(self).difference(other))

    def apply_rates(self, rates: ExchangeRates, today: date) -> RateHistory:
        """Return the history in which `rates` apply from `today`. Earlier dates are unchanged."""
        new_rates = dict(rates)
        entries_by_currency: dict[str, list[DatedRate]] = {}
        for entry in self:
            entries_by_currency.setdefault(entry.currency, []).append(entry)
        entries = [
            DatedRate(currency, rate)
            for currency, rate in rates
            if currency not in entries_by_currency
        ]
        for currency, old_entries in entries_by_currency.items():
            current_entry = self.find_entry(currency, today)
            if current_entry and current_entry.rate == new_rates.get(currency):
                entries += old_entries
            else:
                entries += _insert_entry(
                    old_entries, DatedRate(currency, new_rates.get(currency), today)
                )
        return self.from_entries(entries)


def _decode_entry(row: Any) -> DatedRate:
    if type(row) is DatedRate:
        return row
    currency, rate, valid_from = row
    return DatedRate(
        currency, rate and Decimal(rate), valid_from and date.fromisoformat(valid_from)
    )


def _insert_entry(entries: list[DatedRate], new_entry: DatedRate) -> list[DatedRate]:
    """Return one currency's `entries` with `new_entry`. A removal also cancels later entries."""
    sort_key = new_entry.get_sort_key()
    earlier = entries[: bisect_left(entries, sort_key, key=DatedRate.get_sort_key)]
    later = entries[bisect_right(entries, sort_key, key=DatedRate.get_sort_key) :]
    if not earlier:
        # The first rate must continue to cover the dates before `new_entry`.
        earlier = [entries[0]._replace(valid_from=None)]
    if new_entry.rate is None:
        later = []
    if earlier[-1].rate == new_entry.rate:
        return earlier + later
    return [*earlier, new_entry, *later]
