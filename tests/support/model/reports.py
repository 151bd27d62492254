"""Groups and their aggregates, computed one record at a time."""

from collections import defaultdict
from datetime import date, datetime
from decimal import Decimal, localcontext
from fractions import Fraction
from functools import cache, cmp_to_key
from itertools import product
from zoneinfo import ZoneInfo

from tests.support.model.paths import get_attribute_at, get_target_id
from tests.support.model.types import (
    COMPUTED_REFERENCES,
    FIELDS,
    PARENT,
    REFERENCES,
    get_money_field,
    iter_scalar_fields,
)
from tests.support.model.visibility import get_attribute_sort_key, get_sort_key, get_value_at, to_enum_name

PERIODS = ["DAY", "WEEK", "MONTH", "QUARTER", "YEAR", "FISCAL_QUARTER", "FISCAL_YEAR"]
MONEY = "{ amount currency }"
MEASURES = {
    "sum": f"sum {MONEY}",
    "avg": f"avg {MONEY}",
    "min": f"min {MONEY}",
    "max": f"max {MONEY}",
    "total": f"total {MONEY}",
    "stats": "stats(field: %s) { count sum avg min max }",
}


def _get_direct_groupings(type_name):
    references = REFERENCES[type_name] | COMPUTED_REFERENCES[type_name]
    options = {name.upper(): ((name + "Id",), "ID", None) for name in references}
    for path, type_ in iter_scalar_fields(type_name):
        if type_ in ("Date", "DateTime"):
            options |= {f"{to_enum_name(path)}_{period}": (path, type_, period) for period in PERIODS}
        else:
            options[to_enum_name(path)] = path, type_, None
    if "tags" in FIELDS[type_name]:
        options["TAGS"] = ("tags",), "Tags", None
    return options


@cache
def get_groupings(type_name):
    """Return, for each `by` value, the references to follow and the value's path, type and period."""
    options = {name: ((), *grouping) for name, grouping in _get_direct_groupings(type_name).items()}
    for reference, target in REFERENCES[type_name].items():
        for name, grouping in _get_direct_groupings(target).items():
            if name != "ID":
                options[f"{reference.upper()}_{name}"] = (reference,), *grouping
    ancestors = []
    while type_name in PARENT:
        ancestors.append(PARENT[type_name])
        type_name = ancestors[-1].title()
    if ancestors and type_name == "Initiative":
        options["INITIATIVE_REP"] = tuple(ancestors), ("repId",), "ID", None
    return options


def _get_period(day, period, fiscal_start):
    """Return the sort key and the label of the `period` that contains `day`."""
    if period == "WEEK":
        year, week, _ = day.isocalendar()
        return (year, week), f"{year:04}-W{week:02}"
    if period in ("DAY", "MONTH"):
        name = day.isoformat()[: 10 if period == "DAY" else 7]
        return name, name
    first_month = fiscal_start if period.startswith("FISCAL") else 1
    year = day.year + (1 < first_month <= day.month)
    name = f"{'FY' if period.startswith('FISCAL') else ''}{year:04}"
    if period.endswith("YEAR"):
        return year, name
    quarter = (day.month - first_month) % 12 // 3 + 1
    return (year, quarter), f"{name}-Q{quarter}"


class NumericString:
    """Compares equal to any string that represents `number`, regardless of decimal places."""

    def __init__(self, number):
        self.number = Decimal(str(number))

    def __eq__(self, other):
        return isinstance(other, str | NumericString) and self.number == Decimal(str(other))

    def __hash__(self):
        return hash(self.number)

    def __repr__(self):
        return str(self.number)


def _compute_mean(numbers):
    decimal_places = max(0, *(-number.as_tuple().exponent for number in numbers)) + 2
    units = round(sum(map(Fraction, numbers)) / len(numbers) * 10**decimal_places)
    return Decimal(units).scaleb(-decimal_places)


class Report:
    """The arguments of one `groups` field, and the measures that it selects."""

    def __init__(self, type_name, by, by_attributes, order, first, measures, stats_field, by_reference_attributes=()):
        # (reference, attribute path) pairs.
        self.by_reference_attributes = by_reference_attributes
        self.type_name, self.by, self.by_attributes = type_name, by, by_attributes
        self.order, self.first, self.measures, self.stats_field = order, first, measures, stats_field

    @property
    def text(self):
        def quote(path):
            return '"' + path.replace("\\", "\\\\") + '"'

        paths = " ".join(map(quote, self.by_attributes))
        arguments = f"by: [{' '.join(self.by)}], byAttributes: [{paths}], orderBy: {self.order or 'null'}"
        items = (f'{{ reference: "{name}", path: {quote(path)} }}' for name, path in self.by_reference_attributes)
        arguments += f", byReferenceAttributes: [{' '.join(items)}]"
        measures = " ".join(MEASURES[name] for name in self.measures).replace("%s", quote(self.stats_field))
        return f"groups({arguments}, first: {self.first or 'null'}) {{ key records {{ id }} count {measures} }}"

    def compute_groups(self, view, records):
        records_by_key = defaultdict(list)
        for record in records:
            labels = [self._get_labels(view, record, name) for name in self.by]
            labels += [[_get_attribute_label(get_attribute_at(record, path))] for path in self.by_attributes]
            for reference, path in self.by_reference_attributes:
                target = view.records.get(record.get(reference + "Id"), {})
                labels.append([_get_attribute_label(get_attribute_at(target, path))])
            for key in product(*labels):
                records_by_key[key].append(record)
        with localcontext(prec=200):
            keys = sorted(records_by_key, key=cmp_to_key(self._compare_keys))
            measure, _, direction = (self.order or "KEY_ASC").partition("_")
            if measure != "KEY":
                get_measure = len if measure == "COUNT" else self._compute_total
                keys.sort(key=lambda key: get_measure(records_by_key[key]), reverse=direction == "DESC")
            return [self._build_group(view, key, records_by_key[key]) for key in keys[: self.first]]

    def _get_labels(self, view, record, name):
        """Return the labels under which `record` is grouped. Each is None or a (sort key, text) pair."""
        references, path, type_, period = get_groupings(self.type_name)[name]
        for reference in references:
            record = view.records.get(record.get(reference + "Id"), {})
        if path == ("rootId",):
            record = {"rootId": get_target_id(view.records, record, "root")}
        value, org = get_value_at(record, path), view.records["org:1"]
        if value is None or value == []:
            return [None]
        if period:
            zone = ZoneInfo(org["timeZone"])
            if type_ == "Date":
                day = date.fromisoformat(value)
            else:
                day = datetime.fromisoformat(value).astimezone(zone).date()
            return [_get_period(day, period, org["fiscalYearStart"])]
        if type_ in ("Int", "Float", "Decimal"):
            return [(get_sort_key(type_, value), NumericString(value))]
        if type_ == "Boolean":
            return [(value, str(value).lower())]
        if type_ == "Tags":
            return [((get_sort_key("String", tag), tag), tag) for tag in set(value)]
        return [((get_sort_key(type_, value), value), value)]

    def _compare_keys(self, first, second):
        for left, right in zip(first, second):
            if (left is None) != (right is None):
                return 1 if left is None else -1
            if left != right:
                return 1 if (left[0] > right[0]) != (self.order == "KEY_DESC") else -1
        return 0

    def _get_amounts(self, records):
        name = get_money_field(self.type_name)
        return [record[name] for record in records if name in record]

    def _compute_total(self, records):
        return sum(money["converted"] for money in self._get_amounts(records))

    def _build_group(self, view, key, records):
        texts = [label and label[1] for label in key]
        are_ids = [get_groupings(self.type_name)[name][2] == "ID" for name in self.by]
        are_ids += [False] * (len(key) - len(self.by))
        key_records = [{"id": text} if is_id and text else None for text, is_id in zip(texts, are_ids)]
        amounts = defaultdict(list)
        for money in self._get_amounts(records):
            amounts[money["currency"]].append(Decimal(money["amount"]))

        def aggregate_by_currency(measure):
            return [{"amount": measure(amounts[code]), "currency": code} for code in sorted(amounts)]

        total = {"amount": NumericString(self._compute_total(records)), "currency": view.records["org:1"]["currency"]}
        measures = {
            "sum": aggregate_by_currency(lambda numbers: f"{sum(numbers):f}"),
            "avg": aggregate_by_currency(lambda numbers: f"{_compute_mean(numbers):f}"),
            "min": aggregate_by_currency(lambda numbers: NumericString(min(numbers))),
            "max": aggregate_by_currency(lambda numbers: NumericString(max(numbers))),
            "total": get_money_field(self.type_name) and total,
            "stats": self._compute_stats(records),
        }
        selected = {name: measures[name] for name in self.measures}
        return {"key": texts, "records": key_records, "count": len(records)} | selected

    def _compute_stats(self, records):
        if self.stats_field.startswith("attributes."):
            values = [get_attribute_at(record, self.stats_field.removeprefix("attributes.")) for record in records]
            values = [value for value in values if type(value) in (int, float)]
        else:
            values = [get_value_at(record, self.stats_field.split(".")) for record in records]
        numbers = [Decimal(str(value)) for value in values if value is not None]
        measures = {"sum": sum, "avg": _compute_mean, "min": min, "max": max}
        results = {name: NumericString(measure(numbers)) if numbers else None for name, measure in measures.items()}
        return {"count": len(numbers)} | results


def _get_attribute_label(value):
    sort_key = get_attribute_sort_key(value)
    if sort_key is None:
        return None
    if isinstance(value, str):
        return (*sort_key, value), value
    return sort_key, str(value).lower() if isinstance(value, bool) else NumericString(value)
