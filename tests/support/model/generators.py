"""Seeded generators of values, writes, filters and reports. Value pools are small sets of edge cases, so values tie."""

from datetime import datetime, timedelta, timezone
from random import Random

from tests.support.model.access import Access
from tests.support.model.periods import get_period_offset
from tests.support.model.reports import MEASURES, PERIODS, Report, get_groupings
from tests.support.model.types import (
    CHILDREN,
    COLLABORATOR_FIELDS,
    COMPUTED_REFERENCES,
    ENUMS,
    FIELDS,
    LISTABLE_TYPES,
    MANAGED_FIELDS,
    NESTED,
    REFERENCES,
    get_item_type,
    get_list_names,
    get_money_field,
    get_type_key,
    get_type_name,
    has_default,
    is_non_null,
    iter_scalar_fields,
)
from tests.support.model.visibility import get_order_options, get_value_at

NAMES = ["Müller", "MULLER", "muller", "Muller & Söhne", "Émile Zola", "emile", "a", "a b", "a\tb", "a\nb", "a:b"]
NAMES += ["~", "{x}", "null", "Straße", "strasse 5", "東京", "zz 🚀", "Ω", "a\x00", "x" * 70, "x" * 70 + "y"]
TEXTS = [*NAMES, "", " ", "None", "%3A", "@home", "1"]
NUMBERS = [0, 1, 1.0, -1, -1.5, -10, 2, 10, 0.1, 1e21, 1e-7, 9007199254740992, 9007199254740993]
JSON_SCALARS = [*NUMBERS, True, False, "1", "", "red", "Red", "rëd", "a\tb", "@x", "~", "2014-01-05", "2014-02-01"]
TEXT_OPERATORS = ["contains", "startsWith", "eqIgnoreCase"]
ATTRIBUTE_KEYS = ["a", "a", "b", "a:b", "a.b", "", "k" * 70]
VALUE_POOLS = {
    "String": TEXTS,
    "Boolean": [True, True, True, False],
    "Int": [0, 1, 2, 3, 10, 2**31 - 1],
    "Float": [0.0, -0.5, -33.9, 9.0, 51.5, 90.0],
    "Date": [
        "0001-01-01",
        "1969-12-31",
        "1970-01-01",
        "2026-03-01",
        "2026-03-31",
        "2026-04-01",
        "2027-01-01",
        "9999-12-31",
    ],
    "Decimal": [
        "0",
        "0.00",
        "-5",
        "-5.5",
        "-50",
        "3",
        "3.0",
        "30",
        "0.0000001",
        "1234567890123456.78",
        "1234567890123456.79",
    ],
    "DateTime": ["1969-12-31T23:59:59.999Z", "2026-03-31T11:00:00.000Z", "2026-03-31T23:30:00.000001Z"],
    "probability": [0, 10, 10, 55, 100],
    "name": NAMES,
    "currency": ["USD", "EUR", "JPY"],
    **ENUMS,
}
RATE_DATES = [None, "2999-01-01", *(day for day in VALUE_POOLS["Date"] if day > "0001-01-01")]
RATES = ["1", "10", "0.1", "1.0825", "0.00671234"]
INVALID_VALUES = {"name": " ", "currency": "usd", "lat": 91.0, "quantity": -1, "dueDate": "2026-02-30", "amount": "NaN"}
INVALID_VALUES |= {"probability": 101}


class RandomSource(Random):
    def draw_bool(self, probability):
        return self.random() < probability

    def draw_list(self, factory, *counts):
        """Return a list of `factory()` results, with a length drawn from `counts`."""
        return [factory() for _ in range(self.choice(counts))]

    def draw_value(self, name, type_):
        if type_ == "Tags":
            return self.draw_list(lambda: self.choice(["a", "A", "a|b", "a,b", "a:b", "{x}", "", "t" * 70]), 0, 1, 2, 3)
        if type_ == "JSON":
            return {self.choice(ATTRIBUTE_KEYS): self.draw_json() for _ in range(self.randrange(5))}
        if name == "externalId":
            return self.choice(["x", "X", "é:"]) + str(self.randrange(300))
        return self.choice(VALUE_POOLS.get(name) or VALUE_POOLS[type_])

    def draw_attribute_path(self):
        return ".".join(self.draw_list(lambda: self.choice(ATTRIBUTE_KEYS).replace(".", r"\."), 1, 1, 1, 1, 2))

    def draw_json(self, depth=2):
        if depth and self.draw_bool(0.2):
            return {self.choice(ATTRIBUTE_KEYS): self.draw_json(depth - 1) for _ in range(self.randrange(3))}
        if depth and self.draw_bool(0.2):
            return self.draw_list(lambda: self.draw_json(depth - 1), 0, 1, 3)
        return self.choice([*JSON_SCALARS, None, None])


class WriteGenerator:
    """Generates (verb, type, arguments) operations. `invalid_rate` is how often a choice ignores the rules."""

    def __init__(self, rng, model, rep_id, invalid_rate):
        self.rng, self.model, self.invalid_rate = rng, model, invalid_rate
        self.access = Access(model, rep_id)

    def generate_operation(self):
        rng = self.rng
        type_name = rng.choice([*LISTABLE_TYPES, "Rep", "Customer", "Initiative", "Initiative", "Project"])
        if rng.draw_bool(0.02):
            return "update", "Org", {"input": self.generate_input("Org", is_create=False) | self.generate_settings()}
        if rng.draw_bool(0.3):
            return self.generate_create(type_name)
        id = self.pick_id(type_name)
        # The first admin is never modified, because it issues the other reps' tokens.
        arguments = {"id": "rep:nobody" if id == "rep:admin" else id}
        if rng.draw_bool(0.2):
            arguments["expectedVersion"] = self.model.records.get(id, {}).get("version", 1) + rng.draw_bool(0.3)
        if rng.draw_bool(0.2):
            return "delete", type_name, arguments | {"cascade": rng.draw_bool(0.6)}
        return "update", type_name, arguments | {"input": self.generate_input(type_name, is_create=False)}

    def generate_create(self, type_name, **overrides):
        return "create", type_name, {"input": self.generate_tree(type_name) | overrides}

    def generate_update(self, type_name):
        id = self.pick_id(type_name)
        return "update", type_name, {"id": id, "input": self.generate_input(type_name, is_create=False)}

    def generate_settings(self):
        """Return org settings with a rate for every currency. At any time, one zone's date differs from UTC's."""
        rng = self.rng
        org_currency, *others = rng.sample(VALUE_POOLS["currency"], 3)
        rate_fields = {
            "exchangeRates": [{"currency": code, "rate": rng.choice(RATES)} for code in sorted(others)],
            "exchangeRateHistory": [
                {"currency": code, "rate": rng.choice(RATES), "validFrom": start}
                for code in others
                for start in rng.sample(RATE_DATES, rng.randint(1, 5))
            ],
        }
        return dict(rng.sample(list(rate_fields.items()), rng.choice([1, 1, 2]))) | {
            "currency": org_currency,
            "timeZone": rng.choice(["UTC", "Pacific/Kiritimati", "Etc/GMT+12"]),
            "fiscalYearStart": rng.choice([1, 2, 4, 12]),
        }

    def generate_tree(self, type_name):
        rng = self.rng
        new_id = f"{get_type_key(type_name)}:{rng.choice('aAbB_-')}{rng.getrandbits(32):x}"
        input = self.generate_input(type_name, is_create=True)
        input["id"] = self.pick_id(type_name) if self.should_be_invalid(0.1) else new_id
        for name, (source, reference) in CHILDREN[type_name].items():
            children = rng.draw_list(lambda source=source: self.generate_tree(source), 0, 0, 0, 1, 1, 4)
            input[name] = [
                {key: value for key, value in child.items() if key != reference + "Id"} for child in children
            ]
        return input

    def should_be_invalid(self, weight=1.0):
        return self.rng.draw_bool(self.invalid_rate * weight)

    def pick_id(self, type_name):
        records = self.model.get_all(type_name)
        if type_name not in ("Rep", "PipelineStep", "FieldDefinition") and not self.should_be_invalid():
            records = [record for record in records if self.is_writable(record)]
        if records and not self.should_be_invalid(0.2):
            return self.rng.choice(records)["id"]
        return f"{get_type_key(type_name)}:nobody"

    def is_writable(self, record):
        """Return whether the caller may write `record`, or at least its descendants."""
        root = self.model.get_root(record)
        return self.access.can_update(record, root) or root["id"] in self.access.shared_ids

    def generate_input(self, type_name, is_create):
        rng, input = self.rng, {}
        for name in [*FIELDS[type_name], *(reference + "Id" for reference in REFERENCES[type_name])]:
            is_optional = not is_non_null(type_name, name) or has_default(type_name, name)
            if name in MANAGED_FIELDS or (name == "repId" and is_create and is_optional and rng.draw_bool(0.6)):
                continue
            # If most tasks referenced a rep, every rep would see every initiative.
            if name in (COLLABORATOR_FIELDS.get(type_name), "stepId", "contactId") and rng.draw_bool(0.7):
                continue
            if (is_create and not is_optional) or rng.draw_bool(0.7 if is_create or type_name in NESTED else 0.25):
                if is_non_null(type_name, name):
                    should_clear = not is_create and self.should_be_invalid(0.2)
                else:
                    should_clear = rng.draw_bool(0.2)
                input[name] = None if should_clear else self.generate_value(type_name, name, is_create)
        if input.get("stepId") and not self.should_be_invalid(3):
            input.pop("stage", None)
        if "endDate" in input and input.get("startDate") and not self.should_be_invalid(2):
            # A random range is usually reversed, or overlaps another quota.
            input["endDate"] = input["startDate"]
        return input

    def generate_value(self, type_name, name, is_create):
        if target := REFERENCES[type_name].get(name.removesuffix("Id")):
            has_no_target = (target == "Contact" or name == "parentId") and not any(
                map(self.is_writable, self.model.get_all(target))
            )
            return None if has_no_target else self.pick_id(target)
        if (type_ := FIELDS[type_name][name]) in NESTED:
            return self.generate_input(type_, is_create)
        if type_name == "FieldDefinition" and name == "key":
            # No generated attribute has such a key, so definitions do not reject other writes.
            return f"defined {self.rng.randrange(20)}"
        if (type_name, name) == ("Rep", "email"):
            invalid_email = self.rng.choice(["ADMIN@example.com", "nobody"])
            if self.should_be_invalid():
                return invalid_email
            return f"{self.rng.choice(['Zoë', 'emil'])}.{self.rng.randrange(999)}@example.com"
        if name in INVALID_VALUES and self.should_be_invalid(0.05):
            return INVALID_VALUES[name]
        return self.rng.draw_value(name, type_)


class FilterGenerator:
    """Generates filters. Operands come from all records, so some refer to records hidden from the caller."""

    def __init__(self, rng, model, omitted_fields=()):
        self.rng, self.model = rng, model
        self.omitted_fields = {"attributes", *omitted_fields}

    def generate_filter(self, type_name, depth=3):
        condition_counts = [0, 0, *[1] * 12, 2, 2, 2, 2, 3]
        return dict(self.rng.draw_list(lambda: self.generate_condition(type_name, depth), *condition_counts))

    def generate_condition(self, type_name, depth):
        rng = self.rng
        if type_name == "Rep" and rng.draw_bool(0.2):
            return rng.choice(["isMe", "inMyTeam"]), rng.draw_bool(0.7)
        match rng.choice(["field"] * 4 + ["attributes"] + ["logic", "logic", "reference", "list"] * (depth > 0)):
            case "attributes":
                return "attributes", rng.draw_list(self.generate_attribute_condition, 1, 1, 1, 2)
            case "logic":
                operator = rng.choice(["and", "or", "or", "not"])
                parts = rng.draw_list(lambda: self.generate_filter(type_name, depth - 1), 0, 1, 2, 2, 2, 2, 3)
                return operator, self.generate_filter(type_name, depth - 1) if operator == "not" else parts
            case "reference" if REFERENCES[type_name]:
                name, target = rng.choice(list((REFERENCES[type_name] | COMPUTED_REFERENCES[type_name]).items()))
                if rng.draw_bool(0.15):
                    return name, {"isNull": rng.draw_bool(0.5)}
                return name, self.generate_filter(target, depth - 1)
            case "list" if get_list_names(type_name):
                name = rng.choice(get_list_names(type_name))
                source = get_item_type(name)
                quantifiers = rng.sample(["some", "every", "none"], rng.choice([1, 1, 1, 2]))
                return name, {quantifier: self.generate_filter(source, depth - 1) for quantifier in quantifiers}
        return self.generate_field_condition(type_name, type_name, ())

    def generate_field_condition(self, record_type, type_name, prefix, target_path=()):
        """Return a condition on the field at `target_path`, or else on a random field."""
        rng, fields = self.rng, FIELDS[type_name]
        name = (
            target_path[0] if target_path else rng.choice([name for name in fields if name not in self.omitted_fields])
        )
        type_ = fields[name]
        path = (*prefix, name)
        if type_ in NESTED:
            if rng.draw_bool(0.2):
                return name, {"isNull": rng.draw_bool(0.5)}
            return name, dict([self.generate_field_condition(record_type, type_, path, target_path[1:])])
        if type_ == "Tags":
            return name, self.generate_comparisons(
                ["has", "hasAny", "hasAll"], lambda: rng.choice(rng.draw_value(name, type_) or ["a"])
            )
        if name == "lastActivityAt":
            record_type, path = "Activity", ("occurredAt",)
        stored_values = [
            value for record in self.model.get_all(record_type) if (value := get_value_at(record, path)) is not None
        ]

        def draw_operand():
            if type_ == "DateTime":
                instant = datetime.fromisoformat(rng.choice(stored_values or ["2026-01-01T00:00:00Z"]))
                return instant.astimezone(timezone(timedelta(minutes=rng.choice([0, 330, -480])))).isoformat()
            if type_ == "ID":
                return rng.choice([*stored_values, "rep:admin", "nonsense"])
            return rng.choice(stored_values) if stored_values and rng.draw_bool(0.8) else rng.draw_value(name, type_)

        is_ordered = type_ in ("Int", "Float", "Decimal", "Date", "DateTime")
        extra_operators = ["lt", "lte", "gt", "gte"] * 2 if is_ordered else TEXT_OPERATORS * 2 * (type_ == "String")
        comparisons = self.generate_comparisons(["eq", "neq", "in", "nin", "isNull", *extra_operators], draw_operand)
        if type_ in ("Date", "DateTime") and rng.draw_bool(0.3):
            within = {"within": self.generate_relative_range(stored_values)}
            return name, comparisons | within if rng.draw_bool(0.2) else within
        return name, comparisons

    def generate_relative_range(self, stored_values):
        """Return a `RelativeDateRange` whose offsets are in or next to the periods of `stored_values`."""
        rng = self.rng
        unit = rng.choice(PERIODS)
        # A period next to the year 1 or 9999 is out of range.
        values = [value for value in stored_values if "0003" < value < "9997"] or ["2026-03-31"]
        offsets = sorted(
            get_period_offset(self.model, rng.choice(values), unit) + rng.choice([-1, 0, 0, 1]) for _ in range(2)
        )
        bounds = zip(["from", "to"], offsets)
        return {"unit": unit} | {name: offset for name, offset in bounds if rng.draw_bool(0.8)}

    def generate_attribute_condition(self):
        rng = self.rng
        path = rng.draw_attribute_path()
        if rng.draw_bool(0.3):
            ordered = [value for value in JSON_SCALARS if not isinstance(value, bool)]
            return {"path": path} | self.generate_comparisons(["lt", "lte", "gt", "gte"], lambda: rng.choice(ordered))
        operators = ["eq", "neq", "in", "nin", "isNull", *TEXT_OPERATORS, "has", "hasAny", "hasAll"]
        return {"path": path} | self.generate_comparisons(operators, lambda: rng.choice(JSON_SCALARS))

    def generate_comparisons(self, operators, draw_operand):
        rng, comparisons = self.rng, {}
        for op in rng.draw_list(lambda: rng.choice(operators), 1, 1, 1, 2):
            if op == "isNull":
                comparisons[op] = rng.draw_bool(0.5)
            elif op == "eqIgnoreCase":
                comparisons[op] = rng.choice([str.upper, str.lower])(str(draw_operand()))
            elif op in ("contains", "startsWith"):
                text = str(draw_operand())
                start = rng.randrange(2) * (op == "contains")
                text = text[start:][: rng.choice([0, 1, 1, 2, 3, 99])]
                comparisons[op] = rng.choice([text, text.upper()])
            elif op in ("in", "nin", "hasAny", "hasAll"):
                comparisons[op] = rng.draw_list(draw_operand, 0, 1, 2, 3, 8)
            else:
                comparisons[op] = draw_operand()
        return comparisons

    def generate_search_text(self):
        rng = self.rng
        record = rng.choice(
            [
                candidate
                for candidate in self.model.records.values()
                if get_type_name(candidate["id"]) in LISTABLE_TYPES[:5]
            ]
        )
        words = f"{record['name']} {record.get('email', '')}".split()
        return " ".join(rng.draw_list(lambda: rng.choice(words)[: rng.choice([1, 2, 4, 99])].swapcase(), 1, 1, 2))


class QueryGenerator:
    """Generates sort orders and reports for lists of one type."""

    def __init__(self, rng, type_name):
        self.rng, self.type_name = rng, type_name

    def generate_order(self):
        rng = self.rng
        attributes = rng.draw_list(lambda: (rng.draw_attribute_path(), rng.draw_bool(0.5)), 0, 0, 0, 0, 0, 1, 1, 2)
        options = get_order_options(self.type_name)
        return attributes + rng.draw_list(lambda: self._pick_weighted(options), 0, 1, 1, 1, 2, 2, 3)

    def generate_report(self):
        rng, type_name = self.rng, self.type_name
        by = rng.draw_list(lambda: self._pick_weighted(get_groupings(type_name)), 0, 1, 1, 1, 2)
        measures = ["KEY", "COUNT", *["TOTAL"] * bool(get_money_field(type_name))]
        numeric_paths = [
            ".".join(path) for path, type_ in iter_scalar_fields(type_name) if type_ in ("Int", "Float", "Decimal")
        ]
        return Report(
            type_name,
            by=list(dict.fromkeys(by)),
            by_attributes=rng.draw_list(self._draw_scalar_path, 0, 0, 0, 1),
            order=f"{rng.choice(measures)}_{rng.choice(['ASC', 'DESC'])}" if rng.draw_bool(0.7) else None,
            first=rng.choice([None, None, 1, 3]),
            measures=rng.sample(list(MEASURES), rng.randrange(4)),
            stats_field=rng.choice([*numeric_paths, "attributes." + (self._draw_scalar_path() or "a")]),
            by_reference_attributes=[
                (name, self._draw_scalar_path()) for name in REFERENCES[type_name] if rng.draw_bool(0.15)
            ],
        )

    def _draw_scalar_path(self):
        """Return a path without a second key, which could match many array elements and make a report fail."""
        return self.rng.choice(ATTRIBUTE_KEYS).replace(".", r"\.") + self.rng.choice(["", "", ".0"])

    def _pick_weighted(self, names):
        """Pick from `names`, favouring indexed, computed and often tied fields, which have the most query plans."""
        prefixes = ("STAGE", "STATUS", "KIND", "ROLE", "ACTIVE", "NAME", "DUE_DATE", "BIRTH_DATE", "VALUE", "TAGS")
        prefixes += ("DAYS_TO_CLOSE", "LAST_ACTIVITY_AT", "INITIATIVE_REP", "ROOT", "CUSTOMER_ROOT")
        return self.rng.choice([*names, *[name for name in names if name.startswith(prefixes)] * 5])
