"""Reference paths, and attribute paths, which may traverse arrays and so match several values."""

import operator
import re

RANGE_OPERATORS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}


class MultiValue(list):
    """The values that a path matches across the elements of an array."""


def get_attribute_at(record, path):
    segments = [segment.replace(r"\.", ".") for segment in re.split(r"(?<!\\)\.", path)]
    return _resolve_path(record.get("attributes"), segments)


def _resolve_path(value, segments):
    if not segments:
        return value
    if isinstance(value, dict):
        return _resolve_path(value.get(segments[0]), segments[1:])
    if not isinstance(value, list):
        return None
    if segments[0].isdigit():
        return _resolve_path(dict(enumerate(value)).get(int(segments[0])), segments[1:])
    matches = (match for item in value for match in _to_values(_resolve_path(item, segments)))
    return MultiValue(match for match in matches if match is not None) or None


def _to_values(resolved):
    return resolved if isinstance(resolved, MultiValue) else [resolved]


def matches_attribute(record, condition, evaluate):
    """Return whether `record` satisfies the attribute `condition`.

    `evaluate(type, value, operator, operand)` tests one value. A single value must satisfy all range bounds.
    """
    resolved = get_attribute_at(record, condition["path"])
    values = _to_values(resolved)
    bounds = [(op, operand) for op, operand in condition.items() if op in RANGE_OPERATORS]

    def matches_operator(op, operand):
        if op == "hasAll":
            return all(matches_operator("has", item) for item in operand)
        if op in ("has", "hasAny"):
            return any(evaluate("JSON", value, op, operand) for value in [resolved, *values])
        if op in RANGE_OPERATORS:
            return any(all(evaluate("JSON", value, *bound) for bound in bounds) for value in values)
        return (all if op in ("neq", "nin") else any)(evaluate("JSON", value, op, operand) for value in values)

    return all(matches_operator(op, operand) for op, operand in condition.items() if op != "path")


def get_target_id(records, record, reference):
    """Return the id that `reference` has in `record`, or None. `root` is the top of the `parent` chain."""
    if reference != "root":
        return record.get(reference + "Id")
    while record.get("parentId") in records:
        record = records[record["parentId"]]
    return record.get("id")
