"""An org's past as a list of complete states."""

from dataclasses import dataclass, field
from datetime import date, datetime
from fractions import Fraction
from zoneinfo import ZoneInfo

ORG_CURRENCY = "USD"
OPEN_STAGES = ["PROSPECT", "QUALIFIED", "PROPOSAL"]
CLOSED_STAGES = ["WON", "LOST"]


def select_records(state, type_key):
    return {record_id: record for record_id, record in state.items() if record_id.startswith(type_key + ":")}


def get_ancestor_ids(state, record_id, field_name):
    """Return `record_id`, followed by the ids up the chain of references in `field_name`."""
    return [record_id, *get_ancestor_ids(state, state[record_id][field_name], field_name)] if record_id else []


@dataclass
class Timeline:
    """A state maps the id of each live record to its input fields, as JSON values."""

    time_zone: str
    fiscal_year_start: int
    # (time, state) in ascending order. A state holds until the next one.
    states: list[tuple[datetime, dict]] = field(default_factory=list)
    # The rates of each currency, by the date from which they apply.
    rates: dict[str, dict[date, str]] = field(default_factory=dict)
    # The collaborator of each shared initiative.
    collaborator_ids: dict[str, str] = field(default_factory=dict)

    @property
    def current_state(self):
        return self.states[-1][1] if self.states else {}

    def get_state(self, time):
        return next((state for start_time, state in reversed(self.states) if start_time <= time), {})

    def get_versions(self, record_id):
        """Return (time, fields) for each state that contains the record."""
        return [(time, state[record_id]) for time, state in self.states if record_id in state]

    def get_local_date(self, time):
        return time.astimezone(ZoneInfo(self.time_zone)).date()

    def get_rate(self, currency, day):
        if currency == ORG_CURRENCY:
            return "1"
        rates = self.rates[currency]
        return rates[max((start for start in rates if start <= day), default=min(rates))]

    def convert_money(self, money, day):
        return Fraction(money["amount"]) * Fraction(self.get_rate(money["currency"], day)) if money else Fraction(0)

    def convert_value(self, deal, day):
        """Convert at `day`, or at the `closeDate` of a closed initiative."""
        if deal["stage"] in CLOSED_STAGES and deal["closeDate"]:
            day = date.fromisoformat(deal["closeDate"])
        return self.convert_money(deal["value"], day)

    def get_team_ids(self, rep_id):
        """Return `rep_id` and all the reps who are currently under it."""
        state = self.current_state
        return {key for key in select_records(state, "rep") if rep_id in get_ancestor_ids(state, key, "managerId")}

    def get_visible_deal_ids(self, caller_id):
        """A deleted initiative is visible to those who can restore it, which excludes its collaborators."""
        last_versions = {}
        for _, state in self.states:
            last_versions |= select_records(state, "initiative")
        team_ids = self.get_team_ids(caller_id)
        return {
            deal_id
            for deal_id, deal in last_versions.items()
            if self.current_state[caller_id]["role"] == "ADMIN"
            or deal["repId"] in team_ids
            or (deal_id in self.current_state and self.collaborator_ids.get(deal_id) in team_ids)
        }
