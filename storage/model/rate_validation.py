"""Keeps an org document's `exchangeRates` and `exchangeRateHistory` valid and consistent."""

from datetime import date, datetime
from zoneinfo import ZoneInfo

from salesgraph.errors import BadInputError, prefix_error_path
from salesgraph.storage.model.rate_history import RateHistory
from salesgraph.storage.model.records import EXCHANGE_RATE_HISTORY, EXCHANGE_RATES, Document
from salesgraph.storage.model.scalars import check_rate_history_size
from salesgraph.storage.model.traits import ExchangeRates


def complete_rate_patch(old_org: Document, patch: Document, today: date) -> None:
    """Set both rate fields in `patch`, which must contain at least one of them.

    A new history replaces the stored one. New `exchangeRates` then apply from `today`.
    """
    org_currency = patch.get("currency") or old_org["currency"]
    rates = old_org[EXCHANGE_RATES]
    if EXCHANGE_RATE_HISTORY in patch:
        history = patch[EXCHANGE_RATE_HISTORY] or RateHistory()
        _validate_history(history, org_currency)
    elif org_currency != old_org["currency"]:
        # The stored rates convert to another currency.
        history = RateHistory()
    else:
        history = old_org.get(EXCHANGE_RATE_HISTORY) or RateHistory.from_first_rates(rates)
    if EXCHANGE_RATES in patch:
        rates = patch[EXCHANGE_RATES] or ExchangeRates()
        history = history.apply_rates(rates, today)
        with prefix_error_path(EXCHANGE_RATES):
            check_rate_history_size(len(history))
    _set_rate_fields(patch, history, rates, today)


def complete_imported_rates(org: Document, defaults: Document) -> None:
    """Validate the history of an imported `org`, and derive its `exchangeRates` if omitted."""
    history = org.get(EXCHANGE_RATE_HISTORY)
    if history is None:
        return
    _validate_history(history, org.get("currency") or defaults["currency"])
    rates = org.get(EXCHANGE_RATES)
    known_rates = {(entry.currency, entry.rate) for entry in history}
    for currency, rate in rates or ():
        if (currency, rate) not in known_rates:
            raise BadInputError(
                f"The rate {rate} for {currency} is not in `exchangeRateHistory`. "
                "Add it there, and omit `exchangeRates`.",
                field=EXCHANGE_RATES,
            )
    # An export's `exchangeRates` may be those of an earlier date, and are kept as they are.
    if rates is None or not history.has_dates:
        today = datetime.now(ZoneInfo(org.get("timeZone") or defaults["timeZone"])).date()
        _set_rate_fields(org, history, rates or ExchangeRates(), today)


def _set_rate_fields(
    org: Document, history: RateHistory, previous_rates: ExchangeRates, today: date
) -> None:
    org[EXCHANGE_RATES] = history.get_rates(today, previous_rates)
    org[EXCHANGE_RATE_HISTORY] = history if history.has_dates else None


def _validate_history(history: RateHistory, org_currency: str) -> None:
    previous_currency = None
    for currency, rate, _ in history:
        if rate is None and currency != previous_currency:
            message = f"The first rate of {currency} cannot be null."
            raise BadInputError(message, field=EXCHANGE_RATE_HISTORY)
        if currency == org_currency and rate not in (None, 1):
            raise build_org_currency_error(currency, EXCHANGE_RATE_HISTORY)
        previous_currency = currency


def build_org_currency_error(currency: str, field_name: str) -> BadInputError:
    """Return the error for a rate other than 1 for the org's own `currency`."""
    message = f"{currency} is the org's currency, so its rate is 1. Specify rates in {currency}."
    return BadInputError(message, field=field_name)
