"""Input validation and conversion to documents, shared by the API, imports and feeds."""

import math
from contextlib import suppress
from typing import Any

import msgspec

from salesgraph.errors import ApiError, BadInputError, prefix_error_path, quote_value
from salesgraph.limits import Limits, check_text_size, create_limit_error
from salesgraph.storage.model.documents import reuse_equal_values
from salesgraph.storage.model.rate_validation import build_org_currency_error
from salesgraph.storage.model.records import Document, Org
from salesgraph.storage.model.scalars import get_current_instant
from salesgraph.storage.model.traits import ExchangeRates, FieldOptions, Tags
from salesgraph.storage.model.types import Field, HashType, RecordType, Reference

# Null resets a field of these types to an empty list.
_LIST_TYPES = (Tags, ExchangeRates, FieldOptions)


def parse_input(fields: dict[str, Field], data: object, limits: Limits) -> Document:
    """Validate each value in `data` and convert it. Nulls remain, so a patch can clear a field."""
    if not isinstance(data, dict):
        raise BadInputError(f"Expected an object, not {quote_value(data)}.")
    patch = {}
    for name, value in data.items():
        # Unlike `with`, `try` has no overhead, and this loop runs for every value of an import.
        try:
            if name not in fields:
                raise BadInputError(f"There is no such field. The fields are {', '.join(fields)}.")
            patch[name] = _parse_value(fields[name], value, limits)
        except ApiError:
            with prefix_error_path(name):
                raise
    return patch


def validate_id(record_type: RecordType, value: object) -> str:
    if record_type.model.find_type(value) is not record_type:
        expected_format = f"`{record_type.key}:` followed by 1 to 64 of A-Z, a-z, 0-9, _ and -"
        raise BadInputError(f"{quote_value(value)} is not {expected_format}.")
    return str(value)


def validate_target_id(reference: Reference, target_id: str) -> None:
    target = reference.target
    if target.model.find_type(target_id) is not target:
        message = f"Expected an id such as `{target.key}:42`, not {quote_value(target_id)}."
        raise BadInputError(message, field=reference.field.name)


def _parse_value(field: Field, value: object, limits: Limits) -> Any:
    if type(value) is str and field.is_text:
        check_text_size(value, limits)
        if field.matches and not field.matches.regex.fullmatch(value):
            raise BadInputError(f"Expected {field.matches.expected}, not {quote_value(value)}.")
        return value
    if value is None:
        return None
    if field.hash_type:
        return parse_input(field.hash_type.input_fields, value, limits)
    if field.nested:
        return _parse_attributes(value, limits)
    parsed = field.scalar.parse(value)
    if type(parsed) is Tags:
        check_text_size(",".join(parsed), limits)
    elif field.between and not field.between.low <= parsed <= field.between.high:
        raise BadInputError(
            f"Expected a number from {field.between.low} to {field.between.high}, not {parsed}."
        )
    return parsed


def _parse_attributes(value: object, limits: Limits) -> Any:
    if not isinstance(value, dict):
        raise BadInputError(f"Expected a JSON object, not {quote_value(value)}.")
    # A value that is too deep to encode also exceeds the depth limit, which is reported below.
    with suppress(RecursionError):
        _check_attributes_size(value, limits)
    return _normalize_json(value, limits.max_attributes_depth, limits)


def _check_attributes_size(attributes: object, limits: Limits) -> None:
    if len(msgspec.json.encode(attributes, enc_hook=float)) > limits.max_attributes_bytes:
        description = f"The attributes are over {limits.max_attributes_bytes:,} bytes as JSON"
        raise create_limit_error(description, "max_attributes_bytes", "Reduce their size.")


def _normalize_json(value: Any, remaining_depth: int, limits: Limits) -> Any:
    """Copy `value` with built-in floats. Reject excessive depth and infinite numbers."""
    if isinstance(value, dict | list) and remaining_depth == 0:
        description = f"The attributes are over {limits.max_attributes_depth} levels deep"
        raise create_limit_error(description, "max_attributes_depth", "Flatten them.")
    if isinstance(value, dict):
        return {
            name: _normalize_json(member, remaining_depth - 1, limits)
            for name, member in value.items()
        }
    if isinstance(value, list):
        return [_normalize_json(item, remaining_depth - 1, limits) for item in value]
    if isinstance(value, float):
        if not math.isfinite(value):
            raise BadInputError("A number is too large. Send it as a string.")
        return float(value)
    return value


def apply_merge_patch(old: Any, patch: Any) -> Any:
    """Apply a JSON Merge Patch (RFC 7396): null removes a member, and a list is replaced."""
    if not isinstance(patch, dict):
        return patch
    result = {}
    if isinstance(old, dict):
        result = dict(old)
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        elif isinstance(value, dict):
            result[name] = apply_merge_patch(result.get(name), value)
        else:
            result[name] = value
    return result


def build_document(hash_type: HashType, patch: Document, org: Document) -> Document:
    """Build a document from `patch` and the defaults.

    A null field is treated as omitted, but a null inside `attributes` is preserved.
    """
    document = patch.copy()
    if None in patch.values():
        document = {name: value for name, value in patch.items() if value is not None}
    _apply_defaults(hash_type, document, patch, org)
    return document


def _apply_defaults(
    hash_type: HashType, document: Document, patch: Document, org: Document
) -> None:
    """Set the missing required fields of `document`, and of its nested objects in `patch`."""
    for name, nested_type in hash_type.typed_nested_fields:
        if name in patch and name in document:
            with prefix_error_path(name):
                document[name] = build_document(nested_type, document[name], org)
    for field in hash_type.required_fields:
        if field.name not in document:
            default = _get_default(field, org)
            if default is None:
                raise BadInputError("A value is required.", field=field.name)
            document[field.name] = default
    if issubclass(hash_type.cls, Org):
        _validate_org_currency_rate(document)


def _get_default(field: Field, org: Document) -> Any:
    if field.org_default:
        return org[field.name]
    if field.defaults_to_now:
        return get_current_instant()
    return field.default


def _validate_org_currency_rate(org: Document) -> None:
    """Require rate 1 for the org's currency. Any other implies a different base currency."""
    currency = org["currency"]
    if dict(org["exchangeRates"]).get(currency, 1) != 1:
        raise build_org_currency_error(currency, "exchangeRates")


def build_updated_document(
    record_type: RecordType, old: Document, patch: Document, org: Document, limits: Limits
) -> Document:
    """Validate `patch` and apply it to a copy of `old`. Return `old` if that changes nothing."""
    _validate_nulls(record_type, patch)
    if "currency" in patch and issubclass(record_type.cls, Org):
        _validate_currency_change(old, patch)
    document: Document = apply_merge_patch(old, patch)
    _apply_defaults(record_type, document, patch, org)
    if patch.get("attributes"):
        with prefix_error_path("attributes"):
            _check_attributes_size(document["attributes"], limits)
    is_changed = False
    for name in patch:
        old_value = old.get(name)
        if name in document:
            document[name] = reuse_equal_values(old_value, document[name])
        is_changed |= document.get(name) is not old_value
    return document if is_changed else old


def _validate_currency_change(org: Document, patch: Document) -> None:
    """Require new rates with a new org currency. The old rates would produce wrong totals."""
    old_currency = org["currency"]
    has_rates = org["exchangeRates"] or "exchangeRateHistory" in org
    if patch["currency"] != old_currency and has_rates and "exchangeRates" not in patch:
        raise BadInputError(
            f"The org's exchange rates are in {old_currency}. "
            f"Set `exchangeRates` in {patch['currency']} in the same update, or [] for none.",
            field="currency",
        )


def _validate_nulls(hash_type: HashType, patch: Document, path_prefix: str = "") -> None:
    for name, value in patch.items():
        field = hash_type.fields[name]
        if value is None and not field.nullable and field.type not in _LIST_TYPES:
            raise BadInputError(
                "The field cannot be null. Omit it to keep its value.", field=path_prefix + name
            )
        if value and field.hash_type:
            _validate_nulls(field.hash_type, value, f"{path_prefix}{name}.")
