"""The org settings that reports depend on: time zone, fiscal year, currency and exchange rates."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from zoneinfo import ZoneInfo

from salesgraph.errors import BadInputError
from salesgraph.storage.cache.readers import get_reader
from salesgraph.storage.model.rate_history import DatedRate, RateHistory
from salesgraph.storage.model.records import ORG
from salesgraph.storage.model.traits import ExchangeRates
from salesgraph.storage.transactions.loading import ValueSource


@dataclass(frozen=True)
class OrgSettings:
    """The org's calendar and currency settings at one commit."""

    zone: ZoneInfo
    # The first month of the fiscal year, from 1 to 12.
    fiscal_year_start: int
    currency: str
    # The rates of all dates, if `rate_history` is None.
    undated_rates: ExchangeRates
    rate_history: RateHistory | None

    def get_rate(self, currency: str, day: date) -> Decimal:
        """Return the value of one unit of `currency` on `day`, or raise `BadInputError`."""
        entry = self.get_rate_entry(currency, day)
        if entry.rate is None:
            raise self.build_missing_rate_error(entry)
        return entry.rate

    def get_rate_entry(self, currency: str, day: date) -> DatedRate:
        """Return the entry for `currency` on `day`. Its rate is None if the org has none."""
        if currency == self.currency:
            return DatedRate(currency, Decimal(1))
        if self.rate_history is None:
            return DatedRate(currency, dict(self.undated_rates).get(currency))
        return self.rate_history.find_entry(currency, day) or DatedRate(currency, None)

    def build_missing_rate_error(self, entry: DatedRate) -> BadInputError:
        """Return the error for an amount to which `entry` applies. Its rate must be None."""
        currency = entry.currency
        message = f"The org has no exchange rate from {currency} to {self.currency}"
        if entry.valid_from:
            message += (
                f" for the period that starts on {entry.valid_from}. An admin can add {currency} "
                "to the org's `exchangeRates`, or to `exchangeRateHistory` for past dates."
            )
        else:
            message += f". An admin can add {currency} to the org's `exchangeRates`."
        return BadInputError(message, currency=currency)


async def load_org_settings(source: ValueSource) -> OrgSettings:
    """Load the settings at `source`'s commit. They can change: do not reuse across requests."""
    (org,) = await source.load(get_reader(source.model.org), [ORG])
    return OrgSettings(
        ZoneInfo(org.time_zone),
        org.fiscal_year_start,
        org.currency,
        org.exchange_rates,
        org.exchange_rate_history,
    )
