"""Generates a small sample org as lines for `import`. It is deterministic except for its dates."""

from calendar import monthrange
from collections import Counter
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import cycle, pairwise, product
from random import Random
from typing import Any

type JsonObject = dict[str, Any]

GIVEN_NAMES = (
    "Amara",
    "Bruno",
    "Chloé",
    "Dev",
    "Elif",
    "Finn",
    "Grace",
    "Hugo",
    "Inès",
    "Jonas",
    "Keiko",
    "Luis",
)
FAMILY_NAMES = (
    "Okafor",
    "Silva",
    "Martin",
    "Rao",
    "Yilmaz",
    "Walsh",
    "Chen",
    "Müller",
    "Haddad",
    "Berg",
    "Sato",
)
BRANDS = ("Alderwick", "Brightfen", "Corvane", "Dunmarrow", "Elmstrand")
INDUSTRIES = ("Energy", "Health", "Logistics", "Manufacturing", "Retail")
CITIES = (
    ("Chicago", "US", 41.8781, -87.6298),
    ("Denver", "US", 39.7392, -104.9903),
    ("Toronto", "CA", 43.6532, -79.3832),
    ("Manchester", "GB", 53.4808, -2.2426),
    ("München", "DE", 48.1351, 11.582),
)
STREETS = ("Mill Road", "Harbour Way", "Station Street", "Foundry Lane")
DEALS = (
    "rooftop solar",
    "battery storage",
    "fleet charging",
    "heat pump retrofit",
    "smart metering",
)
PHASES = ("Site survey", "Installation", "Commissioning")
PHASE_DAYS = 60
CONTACT_TITLES = ("CFO", "Facilities Director", "Buyer")
TAGS = ("priority", "partner", "renewal", "upsell")
STAGES = ("PROSPECT",) * 5 + ("QUALIFIED",) * 4 + ("PROPOSAL",) * 4 + ("WON",) * 5 + ("LOST",) * 2
# (name, stage, probability), in pipeline order.
PIPELINE_STEPS = (
    ("New lead", "PROSPECT", 5),
    ("First meeting", "PROSPECT", 15),
    ("Needs confirmed", "QUALIFIED", 30),
    ("Quote sent", "PROPOSAL", 50),
    ("Negotiation", "PROPOSAL", 75),
    ("Signed", "WON", 100),
    ("Gone elsewhere", "LOST", 0),
)
CLOSED_STAGES = ("WON", "LOST")
ACTIVITIES = (
    ("CALL", "Introductory call", "They want lower running costs by next year."),
    ("MEETING", "Site visit", "Walked the site with the facilities team."),
    ("EMAIL", "Sent references", "Two customers of a similar size will take a call."),
    ("NOTE", "Budget", "The board decides at its next meeting."),
)
# The day offset at which reps, steps and customers are created, which precedes every initiative.
FOUNDING_DAY = -400
LEAD_SOURCES = ("referral", "trade show", "website")
OFFICES = ("Chicago", "Denver", "Toronto")
# The quarters that have quotas, as offsets from the current one, and the reps' quarterly amounts.
QUOTA_QUARTERS = range(-4, 2)
QUOTA_AMOUNTS = (150_000, 200_000, 250_000)
# The past week's changes. A key is an initiative's stage and its number within that stage.
RECENT_CLOSE_DAYS = {("WON", 1): -1, ("WON", 2): -4, ("LOST", 1): -3}
RECENT_CREATION_DAYS = {("PROSPECT", 1): -6, ("PROSPECT", 2): -5, ("PROSPECT", 3): -5}
RECENT_AMOUNT_CHANGES = {("QUALIFIED", 1): 15_000, ("PROPOSAL", 1): -8_000}
RECENT_DELAY_DAYS = {("QUALIFIED", 2): 90, ("PROPOSAL", 2): 60}
TASK_NAMES_BY_TYPE = {
    "milestone": ("Kick-off", "Design approved", "Customer sign-off"),
    "deliverable": ("Work plan", "Final report"),
}
RESOURCE_NAMES_BY_KIND = {
    "PERSON": "Electrician",
    "EQUIPMENT": "Lift",
    "SOFTWARE": "Monitoring",
    "MATERIAL": "Cable drum",
}


def generate_demo_lines() -> Iterator[JsonObject]:
    """Return the records of the demo org in import order."""
    return _DemoGenerator().generate_org()


class _DemoGenerator:
    """Generates the demo's records from fixed seeds. Days are offsets from today."""

    def __init__(self) -> None:
        self.today = date.today()
        self.random = Random(7)
        self.random_choice = self.random.choice
        self.random_int = self.random.randint
        # A separate generator, so that histories and activities do not affect the other values.
        self.history_random = Random(11)
        self.counts_by_type: Counter[str] = Counter()
        self.counts_by_stage: Counter[str] = Counter()
        self.steps: list[JsonObject] = []
        self.contact_ids: dict[str, list[str]] = {}

    def generate_org(self) -> Iterator[JsonObject]:
        yield self.build_record("org", "Larkspur Power Systems", address=self.build_address())
        founding_fields = self.build_creation_fields(FOUNDING_DAY)
        leaders = [self.build_person("rep", role="ADMIN", **founding_fields)]
        for _ in range(2):
            leaders.append(
                self.build_person("rep", role="MANAGER", managerId="rep:1", **founding_fields)
            )
        manager_ids = ("rep:2", "rep:3") * 3
        reps = [
            self.build_person("rep", role="REP", managerId=manager_id, **founding_fields)
            for manager_id in manager_ids
        ]
        for rep, office in zip(leaders + reps, cycle(OFFICES)):
            yield rep | {"attributes": {"office": office}}
        for position, (name, stage, probability) in enumerate(PIPELINE_STEPS, 1):
            step = self.build_record(
                "pipelineStep", name, stage=stage, probability=probability, **founding_fields
            )
            self.steps.append(step | {"position": position})
        yield from self.steps
        customers = []
        for index, (industry, brand) in enumerate(product(INDUSTRIES, BRANDS)):
            customer = self.build_record(
                "customer",
                f"{brand} {industry}",
                industry=industry,
                tags=self.choose_tags(),
                ownerId=reps[index % len(reps)]["id"],
                externalId=f"CRM-{1001 + index}",
                address=self.build_address(),
                revenue=self.build_money(self.random_int(5, 400) * 10**6),
                website=f"https://{brand}-{industry}.example.com".lower(),
                **founding_fields,
            )
            customers.append(customer)
            yield customer
            contacts = list(self.generate_contacts(customer))
            self.contact_ids[customer["id"]] = [contact["id"] for contact in contacts]
            yield from contacts
        deals = self.random.sample(list(product(customers, DEALS)), 60)
        collaborators = cycle(leaders + reps)
        for index, (customer, deal) in enumerate(deals):
            stage = STAGES[index * 7 % len(STAGES)]
            collaborator = None
            if stage not in CLOSED_STAGES and index % 2 == 0:
                collaborator = next(
                    rep for rep in collaborators if rep["id"] != customer["ownerId"]
                )
            yield from self.generate_initiative(customer, deal, stage, collaborator)
        yield from self.generate_quotas(reps)
        yield from self.generate_field_definitions()

    def generate_field_definitions(self) -> Iterator[JsonObject]:
        """Yield definitions for the attributes of the reps and the initiatives."""
        for record_type, key, values in (
            ("REP", "office", OFFICES),
            ("INITIATIVE", "source", LEAD_SOURCES),
        ):
            yield self.build_record(
                "fieldDefinition",
                key.capitalize(),
                recordType=record_type,
                key=key,
                type="CHOICE",
                options=[
                    {"value": value, "label": value.capitalize(), "isRetired": False}
                    for value in values
                ],
            )

    def generate_quotas(self, reps: list[JsonObject]) -> Iterator[JsonObject]:
        """Yield a quota for each of `reps` in each of `QUOTA_QUARTERS`."""
        current_quarter_index = 4 * self.today.year + (self.today.month - 1) // 3
        for quarter_offset in QUOTA_QUARTERS:
            year, quarter = divmod(current_quarter_index + quarter_offset, 4)
            last_month = 3 * quarter + 3
            _, last_day = monthrange(year, last_month)
            for rep, amount in zip(reps, cycle(QUOTA_AMOUNTS)):
                yield self.build_record(
                    "salesQuota",
                    f"{year}-Q{quarter + 1}",
                    repId=rep["id"],
                    startDate=date(year, last_month - 2, 1).isoformat(),
                    endDate=date(year, last_month, last_day).isoformat(),
                    amount=self.build_money(amount),
                )

    def generate_contacts(self, customer: JsonObject) -> Iterator[JsonObject]:
        for title in self.random.sample(CONTACT_TITLES, self.random_int(1, 3)):
            birth_date = self.format_date(-self.random_int(28 * 365, 62 * 365))
            yield self.build_person(
                "contact", customerId=customer["id"], title=title, birthDate=birth_date
            )

    def generate_initiative(
        self, customer: JsonObject, deal: str, stage: str, collaborator: JsonObject | None
    ) -> Iterator[JsonObject]:
        """Yield an initiative, followed by its activities and projects."""
        self.counts_by_stage[stage] += 1
        stage_key = stage, self.counts_by_stage[stage]
        is_closed = stage in CLOSED_STAGES
        if is_closed:
            start_day = -self.random_int(70, 300)
        else:
            start_day = self.random_int(-90, 45)
        amount = self.random_int(40, 900) * 500
        phases = PHASES[: self.random_int(2, 3)]
        initiative = self.build_record(
            "initiative",
            f"{customer['name']} {deal}",
            stage=stage,
            value=self.build_money(amount),
            repId=customer["ownerId"],
            customerId=customer["id"],
            tags=self.choose_tags(),
            description=f"{deal.capitalize()} for the {customer['address']['city']} site.",
            attributes=self.build_attributes(deal),
        )
        if is_closed:
            days_to_close = self.random_int(20, 60)
            last_day = RECENT_CLOSE_DAYS.get(stage_key, start_day + days_to_close)
            first_day = start_day = last_day - days_to_close
            initiative["closeDate"] = self.format_date(last_day)
        elif stage_key in RECENT_CREATION_DAYS:
            first_day = start_day = RECENT_CREATION_DAYS[stage_key]
            last_day = -1
        else:
            first_day = min(start_day, -self.history_random.randint(21, 56))
            last_day = -self.history_random.randint(2, 14)
        due_day = start_day + PHASE_DAYS * len(phases)
        initiative |= {
            "startDate": self.format_date(start_day),
            "dueDate": self.format_date(due_day),
        }
        initiative |= self.build_step_history(initiative, first_day, last_day)
        if amount_change := RECENT_AMOUNT_CHANGES.get(stage_key):
            old_amount = self.build_money(amount - amount_change)["amount"]
            change = {
                "field": "value.amount",
                "from": old_amount,
                "to": initiative["value"]["amount"],
            }
            self.append_update(initiative, initiative["repId"], -1, [change])
        if delay_days := RECENT_DELAY_DAYS.get(stage_key):
            old_due_date = self.format_date(due_day - delay_days)
            change = {"field": "dueDate", "from": old_due_date, "to": initiative["dueDate"]}
            self.append_update(initiative, initiative["repId"], -1, [change])
        yield initiative
        yield from self.generate_activities(initiative, collaborator, first_day, last_day)
        for index, phase in enumerate(phases):
            project = self.build_record(
                "project",
                f"{phase}: {deal}",
                initiativeId=initiative["id"],
                site=customer["address"],
                budget=self.build_money(amount // 4),
            )
            yield from self.generate_project(
                project, start_day + PHASE_DAYS * index, initiative, collaborator
            )

    def build_step_history(
        self, initiative: JsonObject, first_day: int, last_day: int
    ) -> JsonObject:
        """Return the initiative's current step and the history of its step changes, as fields."""
        stage_steps = [step for step in self.steps if step["stage"] == initiative["stage"]]
        current_step = self.history_random.choice(stage_steps)
        earlier_steps = self.steps[: self.steps.index(current_step)]
        open_steps = [step for step in earlier_steps if step["stage"] not in CLOSED_STAGES]
        visited_steps = [*open_steps, current_step]
        # The day on which the initiative entered each visited step.
        days = [first_day]
        if earlier_steps:
            intermediate_count = len(visited_steps) - 2
            intermediate_days = range(first_day + 1, last_day)
            days += sorted(self.history_random.sample(intermediate_days, intermediate_count))
            days.append(last_day)
        rep_id = initiative["repId"]
        fields = self.build_creation_fields(first_day)
        fields["stepId"] = current_step["id"]
        fields["history"] = [{"action": "CREATED", "actorId": rep_id, "via": "api"}]
        for day, (old_step, new_step) in zip(days[1:], pairwise(visited_steps)):
            changes = [{"field": "stepId", "from": old_step["id"], "to": new_step["id"]}]
            if old_step["stage"] != new_step["stage"]:
                changes.append(
                    {"field": "stage", "from": old_step["stage"], "to": new_step["stage"]}
                )
            if new_step["stage"] in CLOSED_STAGES:
                changes.append({"field": "closeDate", "from": None, "to": initiative["closeDate"]})
            self.append_update(fields, rep_id, day, changes)
        return fields

    def append_update(
        self, fields: JsonObject, actor_id: str, day: int, changes: list[JsonObject]
    ) -> None:
        """Append an update to the history in `fields`, and set `version` and `updatedAt`."""
        updated_at = self.format_timestamp(day)
        event: JsonObject = {"action": "UPDATED", "at": updated_at, "actorId": actor_id}
        event |= {"via": "api", "changes": changes}
        # An export omits version 1, which is the default.
        if fields["version"] > 1:
            event["version"] = fields["version"]
        fields["history"].append(event)
        fields |= {"version": fields["version"] + 1, "updatedAt": updated_at}

    def generate_activities(
        self, initiative: JsonObject, collaborator: JsonObject | None, first_day: int, last_day: int
    ) -> Iterator[JsonObject]:
        author_ids = [initiative["repId"]]
        if collaborator:
            author_ids.append(collaborator["id"])
        activity_count = self.history_random.randint(1, 4)
        days = sorted(self.history_random.sample(range(first_day, last_day), activity_count))
        for day, (kind, name, body), author_id in zip(days, ACTIVITIES, cycle(author_ids)):
            yield self.build_record(
                "activity",
                name,
                kind=kind,
                body=body,
                occurredAt=self.format_timestamp(day),
                initiativeId=initiative["id"],
                contactId=self.history_random.choice(self.contact_ids[initiative["customerId"]]),
                history=[{"action": "CREATED", "actorId": author_id, "via": "api"}],
                **self.build_creation_fields(day),
            )

    def build_attributes(self, deal: str) -> JsonObject:
        roof = {
            "color": self.random_choice(("red", "grey", "white")),
            "areaM2": self.random_int(4, 90) * 50,
        }
        source = self.random_choice(LEAD_SOURCES)
        return {"product": deal, "source": source, "roof": roof}

    def generate_project(
        self,
        project: JsonObject,
        start_day: int,
        initiative: JsonObject,
        collaborator: JsonObject | None,
    ) -> Iterator[JsonObject]:
        """Yield `project` and its descendants.

        `collaborator`, if any, leads the engineering team and is assigned every second task.
        """
        is_lost = initiative["stage"] == "LOST"
        schedule = self.build_schedule(start_day, PHASE_DAYS, is_lost)
        yield project | {"startDate": self.format_date(start_day)} | schedule
        parent_fields = {"projectId": project["id"]}
        for name in ("Engineering", "Field crew")[: self.random_int(1, 2)]:
            team = self.build_record("team", name, **parent_fields)
            yield team
            for title in ("Lead", "Engineer", "Technician")[: self.random_int(2, 3)]:
                member = self.build_person("member", teamId=team["id"], title=title)
                if collaborator and (name, title) == ("Engineering", "Lead"):
                    member["name"] = collaborator["name"]
                    member["email"] = collaborator["email"]
                    member["repId"] = collaborator["id"]
                yield member
        for type_key, names in TASK_NAMES_BY_TYPE.items():
            for task_number, name in enumerate(names, 1):
                duration_days = PHASE_DAYS * task_number // len(names)
                schedule = self.build_schedule(start_day, duration_days, is_lost)
                task = self.build_record(type_key, name, **parent_fields, **schedule)
                if collaborator and task_number % 2 == 0:
                    task["assigneeId"] = collaborator["id"]
                elif collaborator:
                    task["assigneeId"] = initiative["repId"]
                yield task
        for kind, name in self.random.sample(list(RESOURCE_NAMES_BY_KIND.items()), 2):
            cost = self.build_money(self.random_int(4, 40) * 25)
            quantity = self.random_int(1, 6)
            yield self.build_record(
                "resource", name, **parent_fields, kind=kind, quantity=quantity, cost=cost
            )

    def build_schedule(self, start_day: int, duration_days: int, is_lost: bool) -> JsonObject:
        """Return the `status` and `dueDate` of a project or task."""
        # Some work finishes late, so that a query for overdue records has results.
        end_day = start_day + duration_days + self.random_choice((0, 0, 30))
        if is_lost:
            status = "CANCELLED"
        elif end_day < 0:
            status = "DONE"
        elif start_day <= 0:
            status = "ACTIVE"
        else:
            status = "PLANNED"
        return {"status": status, "dueDate": self.format_date(start_day + duration_days)}

    def build_record(self, type_key: str, name: str, /, **fields: Any) -> JsonObject:
        """Return a record with the next sequential ID of its type."""
        self.counts_by_type[type_key] += 1
        return {"id": f"{type_key}:{self.counts_by_type[type_key]}", "name": name, **fields}

    def build_person(self, type_key: str, **fields: Any) -> JsonObject:
        # Each record type starts at a different offset in the name lists. The list lengths are
        # coprime, so every pair of names occurs before any pair repeats.
        index = self.counts_by_type[type_key] + {"rep": 0, "contact": 9, "member": 70}[type_key]
        given_name = GIVEN_NAMES[index % len(GIVEN_NAMES)]
        family_name = FAMILY_NAMES[index % len(FAMILY_NAMES)]
        remove_accents = str.maketrans("éèü", "eeu")
        email = f"{given_name}.{family_name}@example.com".lower().translate(remove_accents)
        return self.build_record(type_key, f"{given_name} {family_name}", email=email, **fields)

    def build_address(self) -> JsonObject:
        city, country, lat, lng = self.random_choice(CITIES)
        street = f"{self.random_int(1, 240)} {self.random_choice(STREETS)}"
        return {"street": street, "city": city, "country": country, "geo": {"lat": lat, "lng": lng}}

    def choose_tags(self) -> list[str]:
        return self.random.sample(TAGS, self.random_int(0, 2))

    def format_date(self, day_offset: int) -> str:
        return (self.today + timedelta(day_offset)).isoformat()

    def format_timestamp(self, day_offset: int) -> str:
        return f"{self.format_date(day_offset)}T09:00:00.000Z"

    def build_creation_fields(self, day_offset: int) -> JsonObject:
        timestamp = self.format_timestamp(day_offset)
        return {"version": 1, "createdAt": timestamp, "updatedAt": timestamp}

    def build_money(self, amount: int) -> JsonObject:
        return {"amount": f"{amount}.00", "currency": "USD"}
