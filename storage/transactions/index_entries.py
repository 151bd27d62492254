"""The commands that keep lists and indexes consistent with the records."""

from collections import defaultdict
from itertools import chain

from salesgraph.limits import RequestUsage
from salesgraph.storage.model import indexes
from salesgraph.storage.model.indexes import Entry, Index
from salesgraph.storage.model.records import PARTITION
from salesgraph.storage.transactions.catalog import Catalog
from salesgraph.storage.transactions.commands import CommandBuffer, RecordChange

# Deep attributes produce long keys. Each multiple of this adds one toward `max_write_entries`.
KEY_BYTES_PER_ENTRY = 64


class EntryChanges:
    """The members that a commit removes from lists and indexes, and those that it adds."""

    __slots__ = ("_added", "_entry_count", "_removed", "_usage")

    def __init__(self, usage: RequestUsage) -> None:
        self._usage = usage
        self._entry_count = 0
        # By structure and key.
        self._removed: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._added: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add_change(self, change: RecordChange, catalog: Catalog) -> None:
        affected_indexes, include_lists = _get_affected_indexes(
            change, catalog.maintained_indexes[change.record_type]
        )
        if not (affected_indexes or include_lists):
            return
        old_entries = []
        new_entries = []
        if change.before:
            old_entries = indexes.build_entries(
                change.record_type, change.before, affected_indexes, include_lists
            )
        if change.after:
            new_entries = indexes.build_entries(
                change.record_type, change.after, affected_indexes, include_lists
            )
        if self._usage.limits:
            for _, key, _ in chain(old_entries, new_entries):
                self._entry_count += 1 + len(key) // KEY_BYTES_PER_ENTRY
            self._usage.check_write_entries(self._entry_count)
        self.add_difference(old_entries, new_entries)

    def add_difference(self, old_entries: list[Entry], new_entries: list[Entry]) -> None:
        if old_entries and (unchanged_entries := set(old_entries).intersection(new_entries)):
            old_entries = [entry for entry in old_entries if entry not in unchanged_entries]
            new_entries = [entry for entry in new_entries if entry not in unchanged_entries]
        for structure, key, member in old_entries:
            self._removed[structure, key].append(member)
        for structure, key, member in new_entries:
            self._added[structure, key].append(member)

    def write_commands(self, commands: CommandBuffer) -> None:
        for (structure, key), members in self._removed.items():
            commands.add_variadic(structure + "REM", key, members)
        for (structure, key), members in self._added.items():
            if structure == indexes.SORTED:
                scored_members = ["0"] * (2 * len(members))
                scored_members[1::2] = members
                members = scored_members
            commands.add_variadic(structure + "ADD", key, members)


def _get_affected_indexes(
    change: RecordChange, maintained_indexes: list[Index]
) -> tuple[list[Index], bool]:
    """Return the indexes whose entries `change` may affect, and whether it may affect lists."""
    changed_fields = change.changed_fields
    # If `seq` differs, the record was deleted and its id reused, so its index member differs.
    if changed_fields is None or PARTITION in changed_fields or "seq" in changed_fields:
        return maintained_indexes, True
    affected_indexes = [
        index for index in maintained_indexes if not index.field_names.isdisjoint(changed_fields)
    ]
    return affected_indexes, not change.record_type.list_field_names.isdisjoint(changed_fields)
