"""The reference model: an org's records, their permissions, and the effect of each write.

A record is a dict without null fields, and is replaced rather than mutated. The API does not specify which
of several errors it reports, so a `RejectedError` carries all of a write's errors, as (code, field).
A record also has the keys `created` (its creation sequence number) and `author`.
"""

import json
import re
from collections import defaultdict
from datetime import date, datetime
from decimal import Decimal, localcontext
from itertools import count
from zoneinfo import ZoneInfo

from tests.support.model.access import Access
from tests.support.model.exchange_rates import derive_rate_fields, get_record_rate
from tests.support.model.types import (
    CHILDREN,
    COLLABORATOR_FIELDS,
    DEFAULTS,
    FIELDS,
    NESTED,
    PARENT,
    REFERENCES,
    REFERRERS,
    get_money_field,
    get_type_key,
    get_type_name,
    is_non_null,
)

_creation_counter = count()
_VALIDATORS = {
    "name": str.strip,
    "currency": lambda code: re.fullmatch("[A-Z]{3}", code),
    "lat": lambda degrees: abs(degrees) <= 90,
    "quantity": lambda number: number >= 0,
    "probability": lambda percent: 0 <= percent <= 100,
    "dueDate": lambda day: not day.endswith("02-30"),
    "amount": lambda amount: amount != "NaN",
}


class RejectedError(Exception):
    def __init__(self, errors):
        self.errors = errors


def to_canonical_json(value):
    """Return `value` as JSON, which unlike `==` distinguishes 1, 1.0 and true."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def get_identity(record):
    """Return a key that distinguishes `record` from other records that have had its id."""
    return record["id"], record["created"]


def merge_patch(old, patch):
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    kept = {name: value for name, value in old.items() if name not in patch}
    return kept | {name: merge_patch(old.get(name), value) for name, value in patch.items() if value is not None}


def reuse_equal_values(old, new, name=None):
    """Return `new`, keeping the representation in `old` of each numerically equal value."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: reuse_equal_values(old.get(key), value, key) for key, value in new.items()}
    return old if normalize_numbers(old, name) == normalize_numbers(new, name) else new


def normalize_numbers(value, name=None):
    if isinstance(value, dict):
        return {key: normalize_numbers(member, key) for key, member in value.items()}
    if isinstance(value, list):
        return [normalize_numbers(item) for item in value]
    if name in ("amount", "rate") and isinstance(value, str):
        return Decimal(value)
    return value, isinstance(value, bool)


def get_stage_change_defaults(old, input, time_zone):
    stages = old.get("stage"), input.get("stage") or old.get("stage")
    was_closed, is_closed = (stage in ("WON", "LOST") for stage in stages)
    if is_closed and stages[0] != stages[1]:
        today = datetime.now(ZoneInfo(time_zone)).date().isoformat()
        return {"closeDate": old.get("closeDate", today) if was_closed else today}
    if was_closed and not is_closed:
        return {"closeDate": None} | ({"probability": None} if old.get("probability") in (0, 100) else {})
    return {}


class OrgModel:
    def __init__(self, records):
        self.records = dict(records)
        self._collaborator_cache = None, {}

    def get_all(self, type_name):
        """Return the records of `type_name` in creation order."""
        prefix = get_type_key(type_name) + ":"
        return [record for id, record in self.records.items() if id.startswith(prefix)]

    def add_converted_amount(self, record, default_day=None):
        """Return `record` with its amount converted to the org's currency, under the key `converted`."""
        name, org = get_money_field(get_type_name(record["id"])), self.records["org:1"]
        if name not in record:
            return record
        rate = get_record_rate(org, record, record[name]["currency"], default_day)
        with localcontext(prec=200):
            converted = Decimal(record[name]["amount"]) * rate
        return record | {name: record[name] | {"converted": converted}}

    def get_referrers(self, record_id, source, reference):
        return [record for record in self.get_all(source) if record.get(reference + "Id") == record_id]

    def get_chain(self, id, field):
        """Return `id` followed by the ids that repeatedly following the self-reference `field` reaches."""
        ids = []
        while id in self.records and id not in ids:
            ids.append(id)
            id = self.records[id].get(field)
        return ids

    def get_manager_chain(self, rep_id):
        """Return `rep_id` followed by the ids of its transitive managers."""
        return self.get_chain(rep_id, "managerId")

    def get_root(self, record):
        """Return the initiative or customer above `record`, or else `record`."""
        while parent := self.records.get(record.get(PARENT.get(get_type_name(record["id"]), "") + "Id")):
            record = parent
        return record

    def get_collaborators(self):
        """Return collaborator ids by initiative id, cached until a commit replaces `records`."""
        if self._collaborator_cache[0] is not self.records:
            self._collaborator_cache = self.records, self._find_collaborators()
        return self._collaborator_cache[1]

    def _find_collaborators(self):
        rep_ids_by_root = defaultdict(set)
        for type_name, field in COLLABORATOR_FIELDS.items():
            for record in self.get_all(type_name):
                if field in record:
                    rep_ids_by_root[self.get_root(record)["id"]].add(record[field])
        return dict(rep_ids_by_root)

    def apply(self, rep_id, operations):
        """Apply `operations` atomically, and return the deleted ids of each."""
        transaction = Transaction(self, rep_id)
        deleted = transaction.run(operations)
        self.records = transaction.records
        return deleted


class Transaction(OrgModel):
    """One commit, authorized with the permissions that the caller had at its start."""

    is_restore = False

    def __init__(self, model, rep_id):
        super().__init__(model.records)
        self.before = model
        self.rep_id = rep_id
        self.access = Access(model, rep_id)
        self.errors = set()
        # The initiatives that the caller has owned at any point of the commit.
        self.owned_ids = {initiative["id"] for initiative in self.get_all("Initiative") if self.access.owns(initiative)}

    def run(self, operations):
        """Run `operations`. Each error starts with its operation's index, or None if it applies to the whole commit."""
        deleted = []
        for index, (verb, type_name, arguments) in enumerate(operations):
            deleted.append(getattr(self, verb)(type_name, **arguments) or [])
            if self.errors:
                raise RejectedError({(index, *error) for error in self.errors})
        self.check_collaborators()
        if self.errors:
            raise RejectedError({(None, *error) for error in self.errors})
        return deleted

    def get_collaborators(self):
        return self._find_collaborators()

    def reject(self, code, field=None, when=True):
        if when:
            self.errors.add((code, field))

    def create(self, type_name, input, prefix=""):
        scalar_input = {name: value for name, value in input.items() if name not in CHILDREN[type_name]}
        default_owner = {"Initiative": {"repId": self.rep_id}, "Customer": {"ownerId": self.rep_id}}.get(type_name, {})
        values = default_owner | scalar_input | self.derive_step_fields({}, scalar_input)
        record = self.complete_record(type_name, values, prefix)
        record |= {"version": 1, "created": next(_creation_counter), "author": self.access.author}
        self.reject("ALREADY_EXISTS", prefix + "id", record["id"] in self.records)
        self.store(type_name, {}, record, prefix)
        self.check_destination(record, self.access.can_create)
        if type_name == "Initiative":
            self.owned_ids.add(record["id"])
        for name, (source, reference) in CHILDREN[type_name].items():
            for index, child in enumerate(input.get(name, [])):
                self.create(source, child | {reference + "Id": record["id"]}, f"{prefix}{name}.{index}.")

    def update(self, type_name, input, id="org:1", expectedVersion=None):
        if not (old := self.get_writable(id, expectedVersion, self.access.can_update)):
            return
        self.reject_nulls(type_name, input)
        input = input | self.derive_step_fields(old, input)
        if type_name == "Initiative":
            input = get_stage_change_defaults(old, input, self.records["org:1"]["timeZone"]) | input
        if type_name == "Org":
            input = input | derive_rate_fields(old, input)
        record = reuse_equal_values(old, self.complete_record(type_name, merge_patch(old, input)))
        if to_canonical_json(record) == to_canonical_json(old):
            return
        self.store(type_name, old, record | {"version": old["version"] + 1})
        if type_name in PARENT or type_name == "SalesQuota":
            self.check_move(old, record)
        if type_name == "PipelineStep" and record["stage"] != old["stage"]:
            self.reject("HAS_DEPENDENTS", "stage", self.get_referrers(id, "Initiative", "step"))

    def derive_step_fields(self, old, input):
        if step := self.records.get(input.get("stepId")):
            if input.get("stage", step["stage"]) != step["stage"]:
                self.reject("BAD_USER_INPUT", "stage")
                self.reject("BAD_USER_INPUT", "stepId")
            return {"stage": step["stage"]}
        if "stepId" in old and "stepId" not in input and input.get("stage", old["stage"]) != old["stage"]:
            return {"stepId": None}
        return {}

    def check_destination(self, record, is_allowed):
        """Authorize the parent. A hidden one is only NOT_FOUND, since FORBIDDEN would disclose its existence."""
        root = self.get_root(record)
        is_hidden = root is not record and not self.access.can_read(root)
        self.reject("FORBIDDEN", when=not (is_hidden or is_allowed(record, root)))

    def check_move(self, old, record):
        source = self.get_root(old)
        target = self.get_root(record)
        self.check_destination(record, self.access.can_update)
        if get_type_name(source["id"]) == "Initiative" and source["id"] != target["id"]:
            self.reject("FORBIDDEN", when=not self.access.owns(source))

    def check_collaborators(self):
        """Reject collaborator changes by non-owners, except for the caller's own removal."""
        before = self.before.get_collaborators()
        after = self.get_collaborators()
        for id in {*before, *after} - self.owned_ids:
            previous_ids = before.get(id, set())
            self.reject("FORBIDDEN", when=after.get(id, set()) not in (previous_ids, previous_ids - {self.rep_id}))

    def delete(self, type_name, id, cascade=False, expectedVersion=None):
        if not self.get_writable(id, expectedVersion, self.access.can_delete):
            return []
        return self.remove(type_name, id, cascade)

    def remove(self, type_name, id, cascade):
        deleted_ids = [id]
        for source, reference in REFERRERS[type_name]:
            for referrer in self.get_referrers(id, source, reference):
                if cascade and reference == PARENT.get(source):
                    deleted_ids += self.remove(source, referrer["id"], cascade)
                elif reference == "contact":
                    self.unlink(referrer)
                else:
                    self.reject("HAS_DEPENDENTS")
        del self.records[id]
        return deleted_ids

    def unlink(self, activity):
        """Clear the contact of `activity` without incrementing its version."""
        self.records[activity["id"]] = merge_patch(activity, {"contactId": None})

    def get_visible(self, id, field=None):
        record = self.records.get(id)
        if record and self.access.can_read(self.get_root(record)):
            return record
        return self.reject("NOT_FOUND", field)

    def get_writable(self, id, expected_version, is_allowed):
        if record := self.get_visible(id):
            self.reject("FORBIDDEN", when=not is_allowed(record, self.get_root(record)))
            version = self.before.records.get(id, {"version": 1})["version"]
            self.reject("VERSION_CONFLICT", when=expected_version not in (None, version))
        return record

    def reject_nulls(self, type_name, patch, prefix=""):
        for name, value in patch.items():
            self.reject(
                "BAD_USER_INPUT", prefix + name, value is None and is_non_null(type_name, name) and name != "tags"
            )
            if value and (nested := FIELDS[type_name].get(name)) in NESTED:
                self.reject_nulls(nested, value, f"{prefix}{name}.")

    def complete_record(self, type_name, values, prefix=""):
        """Validate `values` and return them with defaults and derived fields."""
        defaults = DEFAULTS | {"currency": self.records["org:1"].get("currency")}
        if type_name == "SalesQuota":
            defaults["name"] = "Quota"
        record = {name: defaults[name] for name in FIELDS[type_name] if name in defaults}
        record |= {name: value for name, value in values.items() if value is not None}
        for name, type_ in FIELDS[type_name].items():
            if name not in record:
                # Only the server knows the time, which is the default of `occurredAt`.
                self.reject("BAD_USER_INPUT", prefix + name, is_non_null(type_name, name) and name != "occurredAt")
            elif type_ in NESTED:
                record[name] = self.complete_record(type_, record[name], f"{prefix}{name}.")
            elif name in _VALIDATORS:
                self.reject("BAD_USER_INPUT", prefix + name, not _VALIDATORS[name](record[name]))
        record.pop("daysToClose", None)
        if "closeDate" in record and "startDate" in record:
            days = date.fromisoformat(record["closeDate"]) - date.fromisoformat(record["startDate"])
            record["daysToClose"] = days.days
        return record

    def store(self, type_name, old, record, prefix=""):
        for name in REFERENCES[type_name]:
            if (target := record.get(name + "Id")) and target != old.get(name + "Id"):
                target_record = self.get_visible(target, f"{prefix}{name}Id") or {}
                is_inactive = not target_record.get("active", True)
                self.reject("BAD_USER_INPUT", f"{prefix}{name}Id", is_inactive and not self.is_restore)
        others = [other for other in self.get_all(type_name) if other["id"] != record["id"]]
        external_ids = {other.get("externalId") for other in others} - {None}
        self.reject("ALREADY_EXISTS", prefix + "externalId", record.get("externalId") in external_ids)
        self.records[record["id"]] = record
        if type_name == "Rep":
            self.check_rep(record, others)
        if type_name == "SalesQuota":
            self.check_quota(record, others)
        if type_name == "FieldDefinition":
            self.check_definition(old, record, others)
        if type_name == "Customer":
            self.reject(
                "BAD_USER_INPUT", "parentId", record["id"] in self.get_chain(record.get("parentId"), "parentId")
            )

    def check_definition(self, old, definition, others):
        for name in "recordType", "key", "type":
            self.reject("BAD_USER_INPUT", name, name in old and old[name] != definition.get(name))
        self.reject("BAD_USER_INPUT", "options", definition.get("type") in ("CHOICE", "MULTI_CHOICE"))
        used_keys = {(other["recordType"], other["key"]) for other in others}
        self.reject("ALREADY_EXISTS", "key", (definition.get("recordType"), definition.get("key")) in used_keys)

    def check_quota(self, quota, others):
        if "startDate" not in quota or "endDate" not in quota:
            return
        start, end = quota["startDate"], quota["endDate"]
        self.reject("BAD_USER_INPUT", "endDate", end < start)
        for other in others:
            if other["repId"] == quota.get("repId") and max(start, other["startDate"]) <= min(end, other["endDate"]):
                self.reject("BAD_USER_INPUT", "startDate" if other["startDate"] <= start else "endDate")

    def check_rep(self, rep, others):
        email = rep.get("email", "").lower()
        self.reject("BAD_USER_INPUT", "email", "@" not in email)
        self.reject("ALREADY_EXISTS", "email", email in [other["email"].lower() for other in others])
        if manager := self.records.get(rep.get("managerId")):
            self.reject(
                "BAD_USER_INPUT",
                "managerId",
                manager["role"] == "REP" or rep["id"] in self.get_manager_chain(manager["id"]),
            )
        self.reject("HAS_DEPENDENTS", "role", rep["role"] == "REP" and self.get_referrers(rep["id"], "Rep", "manager"))
