"""The reference model's history: each record's states, the trash, and permissions to restore and read events.

Since ids can be reused, a record is keyed by its identity: its id and its creation sequence number.
"""

import re
from dataclasses import dataclass

from tests.support.model.access import Access
from tests.support.model.reference_model import OrgModel, RejectedError, Transaction, get_identity
from tests.support.model.types import FIELDS, MANAGED_FIELDS, PARENT, REFERENCES, get_type_name

OWNER_FIELDS = {child: parent + "Id" for child, parent in PARENT.items()}
OWNER_FIELDS |= {"Initiative": "repId", "Customer": "ownerId", "SalesQuota": "repId"}


@dataclass
class TrashEntry:
    record: dict
    # The identities of its parent or owner, and of the root of the delete.
    owner: tuple | None
    root: tuple
    # The identities of its targets, by field name.
    targets: dict


class _HistoryTransaction(Transaction):
    """A transaction that moves deleted records to the trash."""

    def __init__(self, model, rep_id):
        super().__init__(model, rep_id)
        self.trash = dict(model.trash)
        self.unlinked = set(model.unlinked)
        self.pending_links = dict(model.pending_links)

    def unlink(self, activity):
        self.pending_links[get_identity(activity), "contactId"] = get_identity(self.records[activity["contactId"]])
        super().unlink(activity)
        self.unlinked.add(get_identity(activity))

    def delete(self, type_name, id, cascade=False, expectedVersion=None):
        before = dict(self.records)
        deleted_ids = super().delete(type_name, id, cascade, expectedVersion)
        for record in (before[deleted_id] for deleted_id in reversed(deleted_ids)):
            owner = before.get(record.get(OWNER_FIELDS.get(get_type_name(record["id"]))))
            fields = [reference + "Id" for reference in REFERENCES[get_type_name(record["id"])]]
            targets = {field: get_identity(before[record[field]]) for field in fields if record.get(field) in before}
            self.trash[get_identity(record)] = TrashEntry(
                record, owner and get_identity(owner), get_identity(before[id]), targets
            )
        return deleted_ids


class HistoryModel(OrgModel):
    def __init__(self, records):
        super().__init__(records)
        # In the order of deletion.
        self.trash = {}
        # Each record's events, oldest first: the action, the actor, the other ids, and the state after it.
        self.events = {get_identity(record): [("CREATED", None, [], record)] for record in records.values()}
        # The ids removed by each erasure.
        self.erasures = []
        # The activities that have ever lost their contact to a delete or an erasure.
        self.unlinked = set()
        # The target of each cleared reference that a restore will set again, by referrer and field name.
        self.pending_links = {}

    def find_live(self, key):
        record = self.records.get(key[0])
        return record if record and get_identity(record) == key else None

    def apply(self, rep_id, operations):
        transaction = _HistoryTransaction(self, rep_id)
        deleted = transaction.run(operations)
        new_entries = {key: entry for key, entry in transaction.trash.items() if key not in self.trash}
        for record in [*transaction.records.values(), *(entry.record for entry in new_entries.values())]:
            old = self.find_live(get_identity(record))
            if old is None:
                self.events[get_identity(record)] = [("CREATED", rep_id, [], record)]
            elif old["version"] != record["version"]:
                self.events[get_identity(record)].append(("UPDATED", rep_id, [], record))
        for root in {entry.root for entry in new_entries.values()}:
            other_ids = [key[0] for key, entry in new_entries.items() if entry.root == root and key != root]
            self.events[root].append(("DELETED", rep_id, other_ids, new_entries[root].record))
        self.records, self.trash = transaction.records, transaction.trash
        self.unlinked = transaction.unlinked
        states = {get_identity(record): record for record in transaction.records.values()}
        states |= {key: entry.record for key, entry in new_entries.items()}
        self.pending_links = {
            (key, field): target
            for (key, field), target in transaction.pending_links.items()
            if field not in states.get(key, ())
        }
        return deleted

    def get_former_root(self, key):
        """Return the initiative or customer above the record `key`, or else that record. Either may be trashed."""
        if record := self.find_live(key):
            return self.get_root(record)
        entry = self.trash[key]
        if get_type_name(key[0]) in PARENT and entry.owner:
            return self.get_former_root(entry.owner)
        return entry.record

    def can_restore(self, access, key):
        """Return whether the rep could delete the record `key` now, or after restoring its ancestors."""
        entry = self.trash[key]
        type_name = get_type_name(key[0])
        if access.is_admin or (type_name == "Contact" and access.is_author(entry.record)):
            return True
        if type_name in PARENT and entry.owner in self.trash:
            is_forbidden = type_name == "Activity" and entry.root == key and not access.is_author(entry.record)
            return self.can_restore(access, entry.owner) and not is_forbidden
        if not (entry.owner and self.find_live(entry.owner)):
            return False
        if type_name in PARENT or type_name == "SalesQuota":
            return access.can_delete(entry.record, self.get_former_root(key))
        return access.owns(entry.record)

    def can_read_events(self, access, key):
        """Return whether the rep may read the events of the record `key`."""
        if record := self.find_live(key):
            return access.can_read(self.get_root(record))
        return key in self.trash and self.can_restore(access, key)

    def restore(self, rep_id, id):
        """Restore `id` and return the restored ids."""
        access = Access(self, rep_id)
        keys = [key for key in self.trash if key[0] == id and self.can_restore(access, key)]
        if not keys:
            raise RejectedError({"NOT_FOUND"})
        root_entry, transaction, events = self.trash[keys[-1]], Transaction(self, rep_id), []
        transaction.is_restore = True
        if root_entry.owner and get_type_name(id) != "Customer" and not self.find_live(root_entry.owner):
            raise RejectedError({"NOT_FOUND"})
        restored = [key for key in self._include_descendants([keys[-1]]) if self.trash[key].root == root_entry.root]
        pending_links = dict(self.pending_links)
        for key in restored:
            record, type_name = self.trash[key].record, get_type_name(key[0])
            transaction.reject("ALREADY_EXISTS", when=key[0] in transaction.records)
            for field, target in self.trash[key].targets.items():
                if target not in restored and not self.find_live(target):
                    pending_links[key, field] = target
                    record = _omit_field(record, field)
            if "stepId" in record and not _is_valid_link(transaction, record, "stepId"):
                record = _omit_field(record, "stepId")
            record = self._apply_pending_links(transaction, record, pending_links, restored)
            changed_fields = record.keys() ^ self.trash[key].record.keys()
            if "contactId" in record or pending_links.get((key, "contactId")) in self.trash:
                changed_fields.discard("contactId")
            if changed_fields:
                record = record | {"version": record["version"] + 1}
                events.append((key, ("UPDATED", rep_id, [], record)))
            transaction.store(type_name, {}, record)
        for key in {key for (key, _), target in pending_links.items() if target in restored and self.find_live(key)}:
            old = transaction.records[key[0]]
            record = self._apply_pending_links(transaction, old, pending_links, restored)
            if field_count := len(record.keys() - old.keys() - {"contactId"}):
                record["version"] += field_count
                events.append((key, ("UPDATED", rep_id, [], record)))
            transaction.records[key[0]] = record
        if get_type_name(id) == "Initiative":
            transaction.owned_ids.add(id)
        transaction.check_collaborators()
        if transaction.errors:
            raise RejectedError({code for code, _ in transaction.errors})
        self.events[restored[0]].append(("RESTORED", rep_id, [key[0] for key in restored[1:]], root_entry.record))
        for key, event in events:
            self.events[key].append(event)
        self.records = dict(sorted(transaction.records.items(), key=lambda pair: pair[1]["created"]))
        self.trash = {key: entry for key, entry in self.trash.items() if key not in restored}
        self.pending_links = pending_links
        self.unlinked |= {key for key, field in pending_links if field == "contactId"}
        return [key[0] for key in restored]

    def _apply_pending_links(self, transaction, record, pending_links, restored):
        """Return `record` with its links to live or `restored` targets set, and remove those from `pending_links`."""
        for (key, field), target in list(pending_links.items()):
            if key == get_identity(record) and (target in restored or self.find_live(target)):
                del pending_links[key, field]
                if _is_valid_link(transaction, record | {field: target[0]}, field):
                    record = record | {field: target[0]}
        return record

    def erase(self, rep_id, id, cascade):
        """Erase `id` and return the erased ids."""
        if self.records[rep_id]["role"] != "ADMIN":
            raise RejectedError({"FORBIDDEN"})
        transaction = _HistoryTransaction(self, rep_id)
        if id in self.records:
            removed_ids = transaction.delete(get_type_name(id), id, cascade)
            target_keys = [get_identity(self.records[removed_id]) for removed_id in removed_ids]
        else:
            target_keys = [key for key in self.trash if key[0] == id][-1:]
            transaction.reject("NOT_FOUND", when=not target_keys)
        if transaction.errors:
            raise RejectedError({code for code, _ in transaction.errors})
        erased_keys = self._find_copies(target_keys)
        self.records = transaction.records
        self.unlinked = transaction.unlinked
        self.pending_links = transaction.pending_links
        self.trash = {key: entry for key, entry in self.trash.items() if key not in erased_keys}
        self.events = {key: events for key, events in self.events.items() if key not in erased_keys}
        erased_ids = [key[0] for key in erased_keys if key[0] not in self.records]
        self.erasures.append(list(dict.fromkeys([id, *erased_ids])))
        return self.erasures[-1]

    def _find_copies(self, keys):
        """Return `keys` and, transitively, their trashed children and the trashed records with their ids."""
        result = list(keys)
        for erased in result:
            external_id = (self.find_live(erased) or self.trash[erased].record).get("externalId")
            for key, entry in self.trash.items():
                is_child = entry.owner == erased and get_type_name(key[0]) in PARENT
                is_copy = key[0] == erased[0] or (
                    get_type_name(key[0]) == get_type_name(erased[0])
                    and entry.record.get("externalId", ()) == external_id
                )
                if (is_child or is_copy) and key not in result:
                    result.append(key)
        return result

    def _include_descendants(self, keys):
        result = list(keys)
        for parent in result:
            result += [
                key for key, entry in self.trash.items() if entry.owner == parent and get_type_name(key[0]) in PARENT
            ]
        return result


def _omit_field(record, field):
    return {other_field: value for other_field, value in record.items() if other_field != field}


def _is_valid_link(model, record, field):
    target = model.records.get(record[field])
    if field == "stepId":
        return target["stage"] == record["stage"]
    if field == "managerId":
        return target["role"] != "REP" and record["id"] not in model.get_manager_chain(target["id"])
    if field == "parentId":
        return record["id"] not in model.get_chain(target["id"], field)
    return True


def get_tracked_fields(record):
    """Return the fields of `record` that history tracks."""
    type_name = get_type_name(record["id"])
    names = [*FIELDS[type_name], *(reference + "Id" for reference in REFERENCES[type_name])]
    if type_name == "Org":
        names += ["timeZone", "fiscalYearStart", "exchangeRates"]
    return {name: record[name] for name in names if name in record and name not in MANAGED_FIELDS}


def strip_nulls(value):
    """Remove null members recursively, since history does not distinguish null from absent."""
    if isinstance(value, dict):
        return {name: strip_nulls(member) for name, member in value.items() if member is not None}
    return value


def undo_changes(fields, changes):
    """Return the fields before an event, given the `fields` after it and its `changes`."""
    for change in changes:
        segments = re.findall(r"((?:\\.|[^.\\])*)\.", change["field"] + ".", re.DOTALL)
        fields = _set_path(fields, [re.sub(r"\\(.)", r"\1", segment) for segment in segments], change["from"])
    return fields


def _set_path(members, segments, value):
    members = members if isinstance(members, dict) else {}
    if segments[1:]:
        value = strip_nulls(_set_path(members.get(segments[0]), segments[1:], value)) or None
    return strip_nulls(members | {segments[0]: value})
