"""The rule that selects each record's exchange rate, for every total and converted order.

A closed initiative with a `closeDate` converts at that date. All other records convert at the
transaction's `conversion_date`, which defaults to today in the org's time zone.
`columnar/row_rates.py` applies the rule to columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cache

from salesgraph.storage.model.records import Initiative, Money, Record, Stage
from salesgraph.storage.query.org_settings import OrgSettings, load_org_settings
from salesgraph.storage.query.periods import load_today
from salesgraph.storage.transactions.read_transaction import ReadTransaction


def converts_at_close_date(stage: Stage | None) -> bool:
    """Return whether an initiative in `stage` converts at its `closeDate`, if it has one."""
    return stage in (Stage.WON, Stage.LOST)


@dataclass(frozen=True)
class Conversion:
    """The exchange rates of one transaction."""

    settings: OrgSettings
    # The date of the rates for records that do not convert at their `closeDate`.
    default_date: date

    def get_date(self, record: Record) -> date:
        """Return the date whose rates apply to `record`."""
        if isinstance(record, Initiative) and converts_at_close_date(record.stage):
            return record.close_date or self.default_date
        return self.default_date

    def get_rates(
        self, records: Sequence[Record], money_values: Sequence[Money | None]
    ) -> list[Decimal | None]:
        """Return the rate for each record's money value, or None for a record without one.

        Raise `BadInputError` if a rate is missing.
        """
        settings = self.settings
        if settings.rate_history is None:
            currencies = sorted({money.currency for money in money_values if money})
            rates = {code: settings.get_rate(code, self.default_date) for code in currencies}
            return [rates[money.currency] if money else None for money in money_values]
        get_rate = cache(settings.get_rate)
        return [
            get_rate(money.currency, self.get_date(record)) if money else None
            for record, money in zip(records, money_values)
        ]


async def load_conversion(snapshot: ReadTransaction) -> Conversion:
    """Load the rates of `snapshot`. The response expires at midnight if it depends on the date."""
    settings = await load_org_settings(snapshot)
    if settings.rate_history is None:
        # Every date has the same rates.
        return Conversion(settings, date.max)
    return Conversion(settings, snapshot.conversion_date or await load_today(snapshot))
