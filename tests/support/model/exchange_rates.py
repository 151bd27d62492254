"""Exchange rates by date. An org record has `exchangeRateHistory` once it has been given rates."""

from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo


def get_today(org):
    return datetime.now(ZoneInfo(org["timeZone"])).date().isoformat()


def find_rate(history, currency, day):
    """Return the rate of `currency` on the ISO date `day`, as text."""
    rates = {entry["validFrom"] or "": entry["rate"] for entry in history if entry["currency"] == currency}
    return rates[max((start for start in rates if start <= day), default=min(rates))]


def get_record_rate(org, record, currency, default_day=None):
    """Return the rate that converts an amount of `record`. `default_day` is the date of `asOf`, if any."""
    if currency == org["currency"]:
        return Decimal(1)
    day = default_day or get_today(org)
    if record["id"].startswith("initiative:") and record["stage"] in ("WON", "LOST"):
        day = record.get("closeDate", day)
    history = org.get("exchangeRateHistory") or [rate | {"validFrom": None} for rate in org["exchangeRates"]]
    return Decimal(find_rate(history, currency, day))


def derive_rate_fields(old_org, input):
    """Return both rate fields after the update `input`, which must not remove a currency."""
    if not input.keys() & {"exchangeRates", "exchangeRateHistory"}:
        return {}
    today = get_today(old_org | input)
    is_currency_changed = input.get("currency", old_org["currency"]) != old_org["currency"]
    history = input.get("exchangeRateHistory", [] if is_currency_changed else old_org.get("exchangeRateHistory", []))
    for new_rate in input.get("exchangeRates", []):
        history = _set_rate(history, new_rate["currency"], new_rate["rate"], today)
    history = sorted(history, key=lambda entry: (entry["currency"], entry["validFrom"] or ""))
    currencies = sorted({entry["currency"] for entry in history})
    rates = [{"currency": currency, "rate": find_rate(history, currency, today)} for currency in currencies]
    return {"exchangeRates": rates, "exchangeRateHistory": history}


def _set_rate(history, currency, rate, today):
    rates = {entry["validFrom"] or "": entry["rate"] for entry in history if entry["currency"] == currency}
    if not rates:
        rates[""] = rate
    elif Decimal(find_rate(history, currency, today)) != Decimal(rate):
        if min(rates) >= today:
            rates[""] = rates.pop(min(rates))
        rates.pop(today, None)
        if Decimal(rates[max(start for start in rates if start < today)]) != Decimal(rate):
            rates[today] = rate
    entries = [{"currency": currency, "rate": text, "validFrom": start or None} for start, text in rates.items()]
    return [entry for entry in history if entry["currency"] != currency] + entries
