"""The contents of a commit: the change to each record, and the commands for `commit.lua`."""

from collections import defaultdict

from msgspec import Struct

from salesgraph.storage.model.keys import CHANGED
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.types import RecordType

# Lua cannot unpack many more arguments.
MAX_ARGUMENTS_PER_COMMAND = 2000


class CommandBuffer:
    """The Redis commands of one commit, and the metadata that `commit.lua` logs with them."""

    def __init__(self) -> None:
        # Each command is a list of its name, its key and its other arguments.
        self.queued: list[list[str]] = []
        # The keys that the commit logs as written, as an ordered set.
        self.written_keys: dict[str, None] = {}
        # For each sync set, the ids that changed and the ids that were removed.
        self.sync_changes: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        # The partitions to which some rep loses access.
        self.revoked_partitions: dict[str, bool] = {}
        # The encoded references that the commit appends to the event stream.
        self.event_references = ""
        # Whether to remove all key names from the commit log, as an erasure must.
        self.scrubs_log = False
        # If not None, it replaces the org's marker. See `incomplete_orgs.py`.
        self.incomplete_marker: str | None = None

    def add(self, name: str, key: str, *arguments: str) -> None:
        self.queued.append([name, key, *arguments])
        self.written_keys[key] = None

    def add_variadic(self, name: str, key: str, arguments: list[str]) -> None:
        """Add a variadic command, split if necessary. Add nothing if `arguments` is empty."""
        while len(arguments) > MAX_ARGUMENTS_PER_COMMAND:
            self.add(name, key, *arguments[:MAX_ARGUMENTS_PER_COMMAND])
            arguments = arguments[MAX_ARGUMENTS_PER_COMMAND:]
        if arguments:
            self.queued.append([name, key, *arguments])
            self.written_keys[key] = None

    def rename(self, key: str, new_key: str) -> None:
        """Add a RENAME. `key` must exist, or the commit would fail after a partial write."""
        self.add("RENAME", key, new_key)
        self.written_keys[new_key] = None

    def record_change(self, sync_key: str, *record_ids: str, removed: bool) -> None:
        """Add `record_ids` to a sync set, with the commit's timestamp as their score."""
        self.sync_changes[sync_key][removed].extend(record_ids)
        self.written_keys[sync_key] = None
        self.written_keys[CHANGED] = None


class RecordChange(Struct, frozen=True, gc=False):
    """One record's state before and after a commit."""

    record_type: RecordType
    record_id: str
    # None before a record is created, and after it is deleted.
    before: Document | None
    after: Document | None
    # The rep who made the change, or None for the operator.
    actor_id: str | None
    # For an update, the result of `find_changed_fields`. None for a creation or a deletion.
    changed_fields: list[str] | None = None

    def changes_field(self, field_name: str) -> bool:
        if self.before is None or self.after is None:
            return True
        return bool(self.before.get(field_name) != self.after.get(field_name))
