"""Merges and their undo in the reference model.

Each reference has a stack of the sources from which merges have moved it. Any other change empties that stack.
"""

from dataclasses import dataclass, field, replace

from tests.support.model.history import HistoryModel, TrashEntry
from tests.support.model.reference_model import RejectedError, get_identity, normalize_numbers
from tests.support.model.types import FIELDS, MANAGED_FIELDS, PARENT, REFERENCES, get_type_name

MOVED_FIELDS = ("customerId", "contactId", "parentId")


@dataclass
class Merge:
    """The identity of a source's target, and the values that the target received from it."""

    target: tuple
    fields: dict = field(default_factory=dict)
    attributes: dict = field(default_factory=dict)
    tags: list = field(default_factory=list)


class MergeModel(HistoryModel):
    def __init__(self, records):
        super().__init__(records)
        # By the identity of the source.
        self.merges = {}
        # By the referrer's identity and the field name.
        self.source_stacks = {}

    def apply(self, rep_id, operations):
        before = self.records
        deleted = super().apply(rep_id, operations)
        self._discard_changed_stacks(before)
        return deleted

    def get_ancestor_ids(self, id):
        """Return the ids of the transitive parent companies of the live record `id`."""
        parent_id = self.records[id].get("parentId")
        return [parent_id, *self.get_ancestor_ids(parent_id)] if parent_id else []

    def _discard_changed_stacks(self, before):
        for id, record in self.records.items():
            for name in MOVED_FIELDS:
                if id in before and before[id].get(name) != record.get(name):
                    self.source_stacks.pop((get_identity(record), name), None)

    def _store_update(self, rep_id, record):
        record = record | {"version": record["version"] + 1}
        self.records = self.records | {record["id"]: record}
        self.events[get_identity(record)].append(("UPDATED", rep_id, [], record))

    def _set_reference(self, rep_id, key, name, target):
        if record := self.find_live(key):
            self._store_update(rep_id, record | {name: target[0]})
            return
        entry = self.trash[key]
        is_parent = name == PARENT.get(get_type_name(key[0]), "") + "Id"
        self.trash[key] = replace(
            entry, targets=entry.targets | {name: target}, owner=target if is_parent else entry.owner
        )

    def _find_referrers(self, target):
        """Return the identity and field name of each live or trashed record that refers to `target`."""
        records = self.records.values()
        return [
            *((get_identity(item), name) for item in records for name in MOVED_FIELDS if item.get(name) == target[0]),
            *(
                (key, name)
                for key, entry in self.trash.items()
                for name in MOVED_FIELDS
                if entry.targets.get(name) == target
            ),
        ]

    def merge(self, rep_id, target_id, source_ids, new_name=None):
        """Merge the live `source_ids` into `target_id`, and return the number of live references that move.

        None of these records may be an ancestor of another.
        """
        if self.records[rep_id]["role"] != "ADMIN":
            raise RejectedError({"FORBIDDEN"})
        original = self.records[target_id]
        target = original | ({"name": new_name} if new_name else {})
        moved_count = 0
        for source in [self.records[id] for id in source_ids]:
            source_key = get_identity(source)
            for key, name in self._find_referrers(source_key):
                moved_count += bool(self.find_live(key))
                self.source_stacks.setdefault((key, name), []).append(source_key)
                self._set_reference(rep_id, key, name, get_identity(target))
            self.merges[source_key] = _fill_target(target, source)
            self._move_to_trash(rep_id, source)
        if target != original:
            self._store_update(rep_id, target)
        return moved_count

    def _move_to_trash(self, rep_id, source):
        names = [reference + "Id" for reference in REFERENCES[get_type_name(source["id"])]]
        targets = {name: get_identity(self.records[source[name]]) for name in names if name in source}
        key = get_identity(source)
        self.trash[key] = TrashEntry(source, targets.get(names[0]), key, targets)
        self.events[key].append(("DELETED", rep_id, [], source))
        self.records = {id: record for id, record in self.records.items() if id != source["id"]}

    def restore(self, rep_id, id):
        source_key = next((key for key in self.merges if key[0] == id), None)
        if source_key and self.records[rep_id]["role"] != "ADMIN":
            raise RejectedError({"FORBIDDEN"})
        source = source_key and self.trash[source_key].record
        restored_ids = self._restore_with_current_targets(rep_id, id)
        if source_key:
            merge, before = self.merges.pop(source_key), self.records
            target = self.find_live(merge.target)
            if target and (reverted := _revert_target(target, merge)) != target:
                self._store_update(rep_id, reverted)
                self._discard_changed_stacks(before)
            for (key, name), stack in self.source_stacks.items():
                if source_key in stack:
                    del stack[stack.index(source_key) :]
                    if key[0] not in self.get_ancestor_ids(id):
                        self._set_reference(rep_id, key, name, get_identity(source))
        return restored_ids

    def _restore_with_current_targets(self, rep_id, id):
        """Restore `id`. A reference that moved while its record was in the trash is an update."""
        trash = self.trash
        self.trash = {
            key: replace(
                entry,
                record=entry.record | {name: entry.targets[name][0] for name in MOVED_FIELDS if name in entry.targets},
            )
            for key, entry in trash.items()
        }
        try:
            restored_ids = super().restore(rep_id, id)
        finally:
            self.trash = {key: trash[key] for key in self.trash}
        for record in [self.records[restored_id] for restored_id in restored_ids]:
            key = get_identity(record)
            if record["id"] == id:
                self.events[key][-1] = *self.events[key][-1][:3], trash[key].record
            if record != trash[key].record:
                self._store_update(rep_id, record)
        return restored_ids


def _fill_target(target, source):
    """Copy the values of `source` that `target` lacks."""
    type_name, merge = get_type_name(source["id"]), Merge(get_identity(target))
    for name in [*FIELDS[type_name], *(reference + "Id" for reference in REFERENCES[type_name])]:
        if name in source and name not in (*target, *MANAGED_FIELDS, "externalId", "attributes"):
            target[name] = merge.fields[name] = source[name]
    attributes = target.get("attributes", {})
    merge.attributes = {
        key: value
        for key, value in source.get("attributes", {}).items()
        if value is not None and attributes.get(key) is None
    }
    if merge.attributes:
        target["attributes"] = attributes | merge.attributes
    merge.tags = [tag for tag in source.get("tags", []) if tag not in target["tags"]]
    if merge.tags:
        target["tags"] = [*target["tags"], *merge.tags]
    return merge


def _revert_target(target, merge):
    """Return `target` without the unchanged values that it received in `merge`."""
    reverted = _omit_equal_values(target, merge.fields)
    if merge.attributes and reverted.pop("attributes", None) is not None:
        attributes = _omit_equal_values(target["attributes"], merge.attributes)
        if attributes or not target["attributes"]:
            reverted["attributes"] = attributes
    if merge.tags:
        reverted["tags"] = [tag for tag in target["tags"] if tag not in merge.tags]
    return reverted


def _omit_equal_values(members, values):
    return {
        name: value
        for name, value in members.items()
        if name not in values or normalize_numbers(value) != normalize_numbers(values[name])
    }
