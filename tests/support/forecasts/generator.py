"""Generates a random history: months of it in an import file, and the rest through the API."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count

from tests.support.forecasts.timeline import (
    CLOSED_STAGES,
    OPEN_STAGES,
    ORG_CURRENCY,
    Timeline,
    get_ancestor_ids,
    select_records,
)
from tests.support.history import ERASE_MUTATION, RESTORE_MUTATION
from tests.support.merges import merge_into

TIME_ZONES = ["America/Los_Angeles", "Pacific/Kiritimati", "Pacific/Pago_Pago", "Asia/Kathmandu", "Europe/Berlin"]
FOREIGN_CURRENCIES = ["EUR", "GBP", "JPY"]
INDUSTRIES = ["Energy", "Retail", "Mining", None]
REP_NAMES = ["director", "east", "west", "ann", "bo", "cy", "di"]
DEPARTING_REP_ID = "rep:ed"
IMPORTED_DAYS = 120
# A commit's timestamp is never earlier than the real time, so the controlled clock must be later.
START_TIME = datetime(2080, 1, 1, tzinfo=UTC)
UPDATE_ORG = "mutation($input: OrgUpdate!) { updateOrg(input: $input) { __typename } }"
CUSTOMERS_QUERY = """{
  customers(first: 100) { nodes { id industry parent { id } } }
  initiatives(first: 1000) { nodes { id customer { id } } }
}"""


def format_time(time):
    return time.isoformat(timespec="milliseconds")


def flatten_fields(fields):
    """Return `fields` by the paths that history uses."""
    paths = {name: value for name, value in fields.items() if name != "value"}
    return paths | {f"value.{name}": value for name, value in (fields.get("value") or {}).items()}


class HistoryGenerator:
    """Each write adds a state to `timeline`. Until `import_history`, writes go nowhere else."""

    def __init__(self, org, rng, clock):
        self.org, self.rng, self.clock = org, rng, clock
        self.timeline = Timeline(rng.choice(TIME_ZONES), rng.randint(1, 12))
        self.time = START_TIME + timedelta(minutes=rng.randrange(365 * 24 * 60))
        self.is_imported = False
        self.trashed_deals = {}
        self.merged_ids = []
        self.serial_numbers = count()

    @property
    def today(self):
        return self.timeline.get_local_date(self.time)

    def advance_clock(self, duration):
        self.time += duration
        self.clock.set_time(self.time)

    def get_ids(self, type_key):
        return list(select_records(self.timeline.current_state, type_key))

    def choose_id(self, type_key):
        return self.rng.choice(self.get_ids(type_key))

    def choose_date(self, min_days, max_days):
        return self.today + timedelta(days=self.rng.randint(min_days, max_days))

    def choose_money(self):
        amount = f"{self.rng.randint(0, 90_000)}{self.rng.choice(['', '.5', '.07', '.333'])}"
        return {"amount": amount, "currency": self.rng.choice([ORG_CURRENCY, *FOREIGN_CURRENCIES])}

    def choose_rate(self):
        return f"{self.rng.uniform(0.005, 2):.{self.rng.choice([3, 6])}f}"

    def choose_stage_fields(self, stages):
        """Include every field that a change of stage would otherwise set implicitly."""
        stage = self.rng.choice(stages)
        has_close_date = self.rng.random() < (0.9 if stage in CLOSED_STAGES else 0.1)
        return {
            "stage": stage,
            "closeDate": str(self.choose_date(-20, 0)) if has_close_date else None,
            "probability": self.rng.choice([None, None, self.rng.randint(0, 100)]),
            "stepId": self.rng.choice([None, f"pipelineStep:{stage}"]) if stage in OPEN_STAGES else None,
        }

    def add_state(self, changes):
        """`changes` has the new fields of each changed record, or None for a deleted one."""
        state = self.timeline.current_state | changes
        self.timeline.states.append((self.time, {key: fields for key, fields in state.items() if fields is not None}))

    def create_record(self, record_id, **fields):
        if self.is_imported:
            type_key = record_id.partition(":")[0]
            self.org.admin.create(type_key[0].upper() + type_key[1:], id=record_id, **fields)
        self.add_state({record_id: fields})

    def update_record(self, record_id, **fields):
        if self.is_imported:
            self.org.admin.update(record_id, **fields)
        self.add_state({record_id: self.timeline.current_state[record_id] | fields})

    def delete_record(self, record_id):
        if self.is_imported:
            self.org.admin.delete(record_id, cascade=True)
        self.add_state({record_id: None})

    def create_deal(self):
        self.create_record(
            f"initiative:{next(self.serial_numbers)}",
            repId=self.choose_id("rep"),
            customerId=self.rng.choice([None, *self.get_ids("customer")]),
            value=self.choose_money() if self.rng.random() < 0.9 else None,
            startDate=self.rng.choice([None, str(self.choose_date(-20, 5))]),
            dueDate=str(self.choose_date(-10, 90)) if self.rng.random() < 0.9 else None,
            **self.choose_stage_fields(["PROSPECT"] * 5 + OPEN_STAGES + CLOSED_STAGES),
        )

    def change_stage(self):
        self.update_record(self.choose_id("initiative"), **self.choose_stage_fields(OPEN_STAGES * 2 + CLOSED_STAGES))

    def change_value(self):
        deal_id = self.choose_id("initiative")
        old_value, new_value = self.timeline.current_state[deal_id]["value"] or {}, self.choose_money()
        partial_changes = [new_value | old_value | {name: new_value[name]} for name in new_value]
        self.update_record(deal_id, value=self.rng.choice([None, new_value, *partial_changes, partial_changes[0]]))

    def change_due_date(self):
        self.update_record(self.choose_id("initiative"), dueDate=str(self.choose_date(-30, 90)))

    def reassign_deal(self):
        self.update_record(self.choose_id("initiative"), repId=self.choose_id("rep"))

    def change_customer(self):
        self.update_record(self.choose_id("initiative"), customerId=self.choose_id("customer"))

    def change_industry(self):
        self.update_record(self.choose_id("customer"), industry=self.rng.choice(INDUSTRIES))

    def change_parent_company(self):
        customer_id, parent_id = self.choose_id("customer"), self.choose_id("customer")
        is_cycle = customer_id in get_ancestor_ids(self.timeline.current_state, parent_id, "parentId")
        self.update_record(customer_id, parentId=None if is_cycle else parent_id)

    def change_step_probability(self):
        self.update_record(self.choose_id("pipelineStep"), probability=self.rng.choice([None, 5, 33, 80]))

    def move_rep(self):
        rep_id = f"rep:{self.rng.choice(REP_NAMES[1:])}"
        manager_ids = {"rep:director", "rep:east", "rep:west"} - self.timeline.get_team_ids(rep_id)
        self.update_record(rep_id, managerId=self.rng.choice(sorted(manager_ids)))

    def delete_deal(self):
        deal_id = self.choose_id("initiative")
        self.trashed_deals[deal_id] = self.timeline.current_state[deal_id]
        self.delete_record(deal_id)

    def restore_deal(self):
        if not self.trashed_deals:
            return self.delete_deal()
        deal_id = self.rng.choice(list(self.trashed_deals))
        changes = {deal_id: self.trashed_deals.pop(deal_id)}
        if self.is_imported:
            self.org.admin(RESTORE_MUTATION, id=deal_id)
            changes = self.read_customers(changes)
        self.add_state(changes)

    def erase_deal(self):
        deal_id = self.choose_id("initiative")
        self.org.admin(ERASE_MUTATION, id=deal_id, cascade=True)
        for _, state in self.timeline.states:
            state.pop(deal_id, None)

    def delete_departing_rep(self):
        """Reassign the rep's initiatives and delete the rep, to whom only past states then refer."""
        while self.trashed_deals:
            self.write_later(self.restore_deal)
        for deal_id, deal in select_records(self.timeline.current_state, "initiative").items():
            if deal["repId"] == DEPARTING_REP_ID:
                self.write_later(partial(self.update_record, deal_id, repId="rep:ann"))
        self.write_later(partial(self.delete_record, DEPARTING_REP_ID))

    def merge_customers(self):
        if len(self.get_ids("customer")) < 3:
            return self.undo_merge()
        target_id, source_id = self.rng.sample(self.get_ids("customer"), 2)
        merge_into(self.org.admin, target_id, source_id)
        self.merged_ids.append(source_id)
        self.add_state(self.read_customers({source_id: None}))

    def undo_merge(self):
        if not self.merged_ids:
            return self.merge_customers()
        self.org.admin(RESTORE_MUTATION, id=self.merged_ids.pop())
        self.add_state(self.read_customers({}))

    def read_customers(self, changes):
        """Add the current customers and references to `changes`. `test_merges.py` verifies what a merge moves."""
        data, state = self.org.admin(CUSTOMERS_QUERY), self.timeline.current_state | changes
        for node in data["customers"]["nodes"]:
            state[node["id"]] = {"industry": node["industry"], "parentId": node["parent"] and node["parent"]["id"]}
        for node in data["initiatives"]["nodes"]:
            state[node["id"]] = state[node["id"]] | {"customerId": node["customer"] and node["customer"]["id"]}
        return state

    def change_quota(self):
        quota_id = self.choose_id("salesQuota")
        if self.rng.random() < 0.3:
            self.delete_record(quota_id)
        else:
            self.update_record(quota_id, amount=self.choose_money())

    def change_rate(self):
        currency = self.rng.choice(FOREIGN_CURRENCIES)
        self.timeline.rates[currency][self.today] = self.choose_rate()
        rates = [{"currency": name, "rate": self.timeline.get_rate(name, self.today)} for name in FOREIGN_CURRENCIES]
        self.org.admin(UPDATE_ORG, input={"exchangeRates": rates})

    def correct_past_rate(self):
        self.timeline.rates[self.rng.choice(FOREIGN_CURRENCIES)][self.choose_date(-60, -2)] = self.choose_rate()
        self.org.admin(UPDATE_ORG, input={"exchangeRateHistory": self.build_rate_history()})

    def change_calendar(self):
        self.timeline.time_zone, self.timeline.fiscal_year_start = self.rng.choice(TIME_ZONES), self.rng.randint(1, 12)
        self.org.admin(UPDATE_ORG, input=self.build_calendar())

    def build_calendar(self):
        return {"timeZone": self.timeline.time_zone, "fiscalYearStart": self.timeline.fiscal_year_start}

    def build_rate_history(self):
        return [
            {"currency": currency, "rate": rate, "validFrom": str(start_date)}
            for currency, rates in self.timeline.rates.items()
            for start_date, rate in rates.items()
        ]

    def get_importable_writes(self):
        return [
            *[self.create_deal, self.change_value, self.change_due_date] * 3,
            *[self.change_stage] * 7,
            self.reassign_deal,
            self.change_customer,
            self.change_industry,
            self.change_parent_company,
            self.change_step_probability,
            self.move_rep,
            self.delete_deal,
            self.restore_deal,
        ]

    def create_initial_records(self):
        manager_ids = [None, "rep:director", "rep:director", "rep:east", "rep:east", "rep:west", "rep:west"]
        for index, (name, manager_id) in enumerate(zip(REP_NAMES, manager_ids)):
            role = "MANAGER" if index < 3 else "REP"
            self.create_record(f"rep:{name}", email=f"{name}@example.com", role=role, managerId=manager_id)
            end_date = self.choose_date(0, 60)
            for _ in range(self.rng.randint(1, 4)):
                start_date = end_date + timedelta(days=self.rng.choice([1, 1, 10]))
                end_date = start_date + timedelta(days=self.rng.randint(0, 90))
                dates = {"startDate": str(start_date), "endDate": str(end_date)}
                quota_id = f"salesQuota:{next(self.serial_numbers)}"
                self.create_record(quota_id, repId=f"rep:{name}", amount=self.choose_money(), **dates)
        self.create_record(DEPARTING_REP_ID, email="ed@example.com", role="REP", managerId="rep:west")
        for stage in OPEN_STAGES:
            self.create_record(f"pipelineStep:{stage}", stage=stage, position=1, probability=self.rng.randint(0, 100))
        for index in range(6):
            self.create_record(f"customer:{index}", industry=self.rng.choice(INDUSTRIES), parentId=None)
        for currency in FOREIGN_CURRENCIES:
            start_dates = [self.choose_date(10, IMPORTED_DAYS - 3) for _ in range(6)]
            self.timeline.rates[currency] = {start_date: self.choose_rate() for start_date in start_dates}
        for _ in range(12):
            self.create_deal()

    def import_history(self, write_count):
        self.create_initial_records()
        start_time = self.time
        for seconds in sorted(self.rng.sample(range(1, (IMPORTED_DAYS - 1) * 86_400), write_count)):
            self.time = start_time + timedelta(seconds=seconds)
            self.rng.choice(self.get_importable_writes())()
        # A file cannot contain a deleted record.
        while self.trashed_deals:
            self.time += timedelta(minutes=1)
            self.restore_deal()
        org_line = {"id": "org:1", "name": "Acme", "exchangeRateHistory": self.build_rate_history()}
        lines = [org_line | self.build_calendar(), *map(self.build_line, self.timeline.current_state)]
        for index, deal_id in enumerate(self.rng.sample(self.get_ids("initiative"), 8)):
            rep_id = self.timeline.collaborator_ids[deal_id] = f"rep:{self.rng.choice(REP_NAMES[3:])}"
            lines.append({"id": f"project:{index}", "name": "Project", "initiativeId": deal_id})
            lines.append(
                {"id": f"milestone:{index}", "name": "M", "projectId": f"project:{index}", "assigneeId": rep_id}
            )
        self.advance_clock(start_time + timedelta(days=IMPORTED_DAYS) - self.time)
        self.org.import_records(lines)
        self.add_state({"rep:admin": {"role": "ADMIN", "managerId": None}})
        self.is_imported = True

    def build_line(self, record_id):
        """Return the record's line of an import file, with a history derived from consecutive states."""
        created_at, last_fields = self.timeline.get_versions(record_id)[0]
        history, version, updated_at = [{"action": "CREATED", "actorId": "rep:director", "via": "api"}], 1, created_at
        is_live = True
        for time, state in self.timeline.states:
            if time <= created_at:
                continue
            event = {"at": format_time(time), "via": "api", "version": version}
            if (record_id in state) != is_live:
                is_live = not is_live
                history.append(event | {"action": "RESTORED" if is_live else "DELETED"})
            elif is_live and state[record_id] != last_fields:
                old, new = (defaultdict(lambda: None, flatten_fields(each)) for each in (last_fields, state[record_id]))
                paths = sorted(path for path in {*old, *new} if old[path] != new[path])
                changes = [{"field": path, "from": old[path], "to": new[path]} for path in paths]
                history.append(event | {"action": "UPDATED", "changes": changes})
                last_fields, version, updated_at = state[record_id], version + 1, time
        metadata = {"createdAt": format_time(created_at), "updatedAt": format_time(updated_at), "version": version}
        return {"id": record_id, "name": record_id, "history": history} | metadata | last_fields

    def write_through_api(self):
        """Make every kind of write at least once, in random order."""
        writes = [
            *self.get_importable_writes(),
            self.delete_deal,
            self.merge_customers,
            self.merge_customers,
            self.erase_deal,
            self.undo_merge,
            self.change_quota,
            self.change_rate,
            self.correct_past_rate,
            self.change_calendar,
        ]
        self.rng.shuffle(writes)
        for write in writes:
            self.write_later(write)

    def write_later(self, write):
        self.advance_clock(timedelta(seconds=self.rng.randint(1, 20_000)))
        write()
