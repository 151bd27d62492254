"""One caller's reads: records, filters, sorting, pagination and search, all implemented naively."""

import json
import operator
import re
from collections import defaultdict
from datetime import datetime
from decimal import Decimal
from functools import cmp_to_key

from tests.support.model.access import Access
from tests.support.model.paths import RANGE_OPERATORS, MultiValue, get_attribute_at, get_target_id, matches_attribute
from tests.support.model.periods import is_within
from tests.support.model.text import fold_text, matches_search
from tests.support.model.types import (
    COMPUTED_REFERENCES,
    ENUMS,
    FIELDS,
    LISTS,
    NESTED,
    REFERENCES,
    SEARCHABLE_TYPES,
    get_item_type,
    get_list_names,
    get_money_field,
    get_type_name,
    iter_scalar_fields,
)


def get_value_at(value, path):
    for step in path:
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _to_comparable(type_, value):
    """Return the type family of `value`, and a form of it that is comparable within that family."""
    if type_ == "Decimal" or type(value) in (int, float):
        return "number", Decimal(str(value))
    return type(value), datetime.fromisoformat(value) if type_ == "DateTime" else value


def _evaluate_operator(type_, value, op, operand):
    match op:
        case "isNull":
            return (value is None) == operand
        case "neq" | "nin":
            return not _evaluate_operator(type_, value, op[1:], operand)
        case "in":
            return any(_evaluate_operator(type_, value, "eq", item) for item in operand)
        case "hasAny" | "hasAll":
            return (any if op == "hasAny" else all)(_evaluate_operator(type_, value, "has", item) for item in operand)
        case "has":
            return isinstance(value, list) and any(_evaluate_operator(type_, item, "eq", operand) for item in value)
        case "eqIgnoreCase":
            return isinstance(value, str) and value.casefold() == operand.casefold()
        case "contains":
            return isinstance(value, str) and fold_text(operand) in fold_text(value)
        case "startsWith":
            return isinstance(value, str) and fold_text(value).startswith(fold_text(operand))
    if value is None:
        return False
    (family, left), (other_family, right) = _to_comparable(type_, value), _to_comparable(type_, operand)
    return family == other_family and RANGE_OPERATORS.get(op, operator.eq)(left, right)


def to_enum_name(path):
    return "_".join(re.sub("([A-Z])", r"_\1", step).upper() for step in path)


def get_order_options(type_name):
    money = get_money_field(type_name)
    converted = [((money, "converted"), "Decimal")] if money else []
    return {
        f"{to_enum_name(path)}_{direction}": (path, type_, sign)
        for path, type_ in [*iter_scalar_fields(type_name), *converted]
        for direction, sign in (("ASC", 1), ("DESC", -1))
    }


def format_order_arguments(order):
    """Format `order`, a list of (attribute path, descending) pairs followed by `orderBy` values."""
    attributes = [term for term in order if isinstance(term, tuple)]
    objects = (
        f"{{ path: {json.dumps(path)}, descending: {json.dumps(descending)} }}" for path, descending in attributes
    )
    return f"orderByAttributes: [{' '.join(objects)}], orderBy: [{' '.join(order[len(attributes) :])}]"


def get_sort_key(type_, value):
    if value is None:
        return None
    if type_ in ENUMS:
        return ENUMS[type_].index(value)
    return fold_text(value) if type_ in ("String", "ID") else _to_comparable(type_, value)[1]


def get_attribute_sort_key(value):
    """Return a key that sorts booleans, then numbers, then strings. Objects and arrays count as null."""
    if isinstance(value, MultiValue):
        value = value[0]
    family = {bool: 0, int: 1, float: 1, str: 2}.get(type(value))
    return None if family is None else (family, get_sort_key("String" if family == 2 else "JSON", value))


def build_comparator(type_name, order):
    """Return a three-way comparison function for records sorted by `order`."""

    def build_sort(term):
        if isinstance(term, tuple):
            return lambda record: get_attribute_sort_key(get_attribute_at(record, term[0])), -1 if term[1] else 1
        path, type_, sign = get_order_options(type_name)[term]
        return lambda record: get_sort_key(type_, get_value_at(record, path)), sign

    sorts = [*map(build_sort, order), (operator.itemgetter("created"), 1)]

    def compare(first, second):
        for get_key, sign in sorts:
            left, right = get_key(first), get_key(second)
            if (left is None) != (right is None):
                return 1 if left is None else -1
            if left != right:
                return sign if left > right else -sign
        return 0

    return compare


def paginate(records, compare, first=None, last=None, after=None, before=None):
    """Return the page and its `pageInfo` flags. `after` and `before` are records as of when the cursor was issued."""
    earlier = [record for record in records if after and compare(record, after) <= 0]
    later = [record for record in records if before and compare(record, before) >= 0]
    between = records[len(earlier) : len(records) - len(later)]
    if last is None:
        return between[:first], {"hasPreviousPage": bool(earlier), "hasNextPage": bool(later or between[first:])}
    start = max(0, len(between) - last)
    return between[start:], {"hasPreviousPage": bool(earlier or start), "hasNextPage": bool(later)}


class RepView:
    """The records of a model that one rep may read."""

    def __init__(self, model, rep_id):
        self._access = access = Access(model, rep_id)
        self.model = model
        self._rep_id = rep_id
        self.records = {
            id: model.add_converted_amount(record)
            for id, record in model.records.items()
            if access.can_read(model.get_root(record))
        }
        activities = [activity for activity in model.get_all("Activity") if "occurredAt" in activity]
        for activity in sorted(activities, key=lambda activity: datetime.fromisoformat(activity["occurredAt"])):
            if (id := activity["initiativeId"]) in self.records:
                self.records[id] = self.records[id] | {"lastActivityAt": activity["occurredAt"]}
        self._collaborators = model.get_collaborators()
        self._lists = defaultdict(list)
        for record in sorted(self.records.values(), key=lambda record: record["created"]):
            type_name = get_type_name(record["id"])
            self._lists[type_name].append(record)
            for name in REFERENCES[type_name]:
                self._lists[record.get(name + "Id"), type_name, name].append(record)

    def get_all(self, type_name):
        return self._lists[type_name]

    def has_shared(self, ids):
        """Return whether any of `ids` is visible to the rep only through a collaboration."""
        roots = [self.model.get_root(self.records[id]) for id in ids]
        return any(root["id"] in self._access.shared_ids for root in roots)

    def get_list(self, parent_id, name):
        if name in ("teamInitiatives", "teamSalesQuotas"):
            records = self.get_all(get_item_type(name))
            return [record for record in records if parent_id in self.model.get_manager_chain(record["repId"])]
        if name == "sharedInitiatives":
            return [deal for deal in self.get_all("Initiative") if parent_id in self._collaborators.get(deal["id"], ())]
        if name == "collaborators":
            return [rep for rep in self.get_all("Rep") if rep["id"] in self._collaborators.get(parent_id, ())]
        if parent_id == "org:1":
            return self.get_all(get_item_type(name))
        return self._lists[parent_id, *LISTS[get_type_name(parent_id)][name]]

    def filter_and_sort(self, type_name, records, filter, order_by):
        matching = [record for record in records if self.matches(type_name, record, filter)]
        return sorted(matching, key=cmp_to_key(build_comparator(type_name, order_by)))

    def matches(self, type_name, record, filter):
        """Evaluate `filter`. A missing record or nested object is None, and all its fields count as null."""
        return all(self._matches_condition(type_name, record, name, condition) for name, condition in filter.items())

    def _matches_condition(self, type_name, record, name, condition):
        fields = record or {}
        match name:
            case "isNull":
                return (record is None) == condition
            case "isMe":
                return (fields.get("id") == self._rep_id) == condition
            case "inMyTeam":
                return (bool(record) and self._rep_id in self.model.get_manager_chain(record["id"])) == condition
            case "and" | "or":
                return (all if name == "and" else any)(self.matches(type_name, record, part) for part in condition)
            case "not":
                return not self.matches(type_name, record, condition)
            case "attributes":
                return all(matches_attribute(fields, part, _evaluate_operator) for part in condition)
        if target := (REFERENCES[type_name] | COMPUTED_REFERENCES[type_name]).get(name):
            return self.matches(target, self.records.get(get_target_id(self.records, fields, name)), condition)
        if name in get_list_names(type_name):
            children = self.get_list(record["id"], name) if record else []
            quantifiers = {"some": any, "every": all, "none": lambda flags: not any(flags)}
            return all(
                quantifiers[quantifier](self.matches(get_type_name(child["id"]), child, part) for child in children)
                for quantifier, part in condition.items()
            )
        if (type_ := FIELDS[type_name][name]) in NESTED:
            return self.matches(type_, fields.get(name), condition)
        value = fields.get(name)
        return all(
            is_within(self.model, value, operand) if op == "within" else _evaluate_operator(type_, value, op, operand)
            for op, operand in condition.items()
        )

    def search(self, text, types):
        """Return the matching ids as a set: the API guarantees only that the best match comes first."""
        return {
            record["id"]
            for type_name in set(types).intersection(SEARCHABLE_TYPES)
            for record in self.get_all(type_name)
            if matches_search(record, text)
        }

    def serialize(self, type_name, record):
        """Return `record` with every field, reference and list, in the shape that `build_selection` requests."""
        if record is None:
            return None
        result = {
            name: self.serialize(type_, record.get(name)) if type_ in NESTED else record.get(name)
            for name, type_ in FIELDS[type_name].items()
        }
        for name in REFERENCES[type_name] | COMPUTED_REFERENCES[type_name]:
            target_id = get_target_id(self.records, record, name)
            result[name] = target_id and {"id": target_id}
        for name in get_list_names(type_name):
            children = self.get_list(record["id"], name)
            result[name] = {"totalCount": len(children), "nodes": [{"id": child["id"]} for child in children]}
        return result


def build_selection(type_name):
    fields = [
        f"{name} {build_selection(type_)}" if type_ in NESTED else name for name, type_ in FIELDS[type_name].items()
    ]
    references = [f"{name} {{ id }}" for name in REFERENCES[type_name] | COMPUTED_REFERENCES[type_name]]
    lists = [f"{name}(first: 1000) {{ totalCount nodes {{ id }} }}" for name in get_list_names(type_name)]
    return f"{{ {' '.join(fields + references + lists)} }}"
