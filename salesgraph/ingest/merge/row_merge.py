"""Merge one row into its stored record, field by field."""

from collections.abc import Iterator
from typing import Any

from salesgraph.ingest.mapping.fields import DELETED
from salesgraph.ingest.merge import paths
from salesgraph.ingest.merge.paths import Path
from salesgraph.ingest.merge.record_history import NO_BASE, RecordHistory, Writer
from salesgraph.ingest.report import Conflict
from salesgraph.spreadsheets.revisions import SheetRevision
from salesgraph.storage.history.entries import Action, split_path
from salesgraph.storage.history.feed_state import FeedState
from salesgraph.storage.model.documents import to_json, value_to_json
from salesgraph.storage.model.records import Document
from salesgraph.storage.records.operations import RecordInput

_STAGE_PATH = ("stage",)


class RowMerge:
    """The merge of the row at `line`. `revision` is set if the row is from an exported sheet."""

    def __init__(self, line: int, history: RecordHistory, revision: SheetRevision | None) -> None:
        self.conflicts: list[Conflict] = []
        self._line = line
        self._history = history
        self._record_type = history.record_type
        self._is_sheet = revision is not None
        exported = None if revision is None else history.find_exported_record(revision)
        self._exported_values = exported and to_json(self._record_type, exported)
        self._file_values: dict[Path, Any] = {}

    def set_file_values(self, patch: Document) -> None:
        """Set the row's values from its parsed input, before any is removed."""
        self._file_values = dict(paths.iter_patch_values(self._record_type, patch))

    def merge_values(self, data: RecordInput) -> None:
        """Remove from `data` each value whose stored value stays, and collect the conflicts."""
        changed_paths = []
        skipped_paths = []
        for path, file_value in self._file_values.items():
            if self._equals_stored(path, file_value):
                continue
            base = self._get_base(path)
            if self._is_cleared_with_object(path, base):
                continue
            if base is NO_BASE:
                is_conflict = self._is_set_by_person(path)
            elif self._are_equal(path, file_value, base):
                skipped_paths.append(path)
                continue
            else:
                is_conflict = not self._equals_stored(path, base)
            if is_conflict:
                self._add_conflict(path, file_value)
            else:
                changed_paths.append(path)
        changed_units = set(map(self._get_unit, changed_paths))
        for path in skipped_paths:
            unit = self._get_unit(path)
            if unit in changed_units:
                # The file's amount with a person's currency is a value that neither gave.
                self._add_conflict(path, self._file_values[path])
            paths.remove_path(self._record_type, data, unit)

    def check_derived_values(self, derived: Document) -> None:
        """Add a conflict for each value that a rule `derived` and that would replace an edit."""
        for name, value in derived.items():
            path = (name,)
            json_value = value_to_json(self._record_type.fields[name], value)
            if self._equals_stored(path, json_value) or not self._is_edited(path):
                continue
            entry = self._history.get_last_write(path).entry
            # A value that was set together with the stage, such as `closeDate`, follows the stage.
            follows_stage = entry is None or any(change[0] == "stage" for change in entry.changes)
            if path == _STAGE_PATH or not follows_stage:
                self._add_conflict(path, json_value)

    def merge_deletion(self) -> bool:
        """Return whether to delete the record. Add a conflict if it has edits since its base."""
        history = self._history
        is_restored = history.count_feed_deletions() > history.state.reverted_deletion_count
        if is_restored and not self._is_sheet:
            # The previous feed also deleted it, so the file's value equals the base.
            return False
        if any(map(self._is_edited, self._iter_updated_paths())):
            self.conflicts.append(Conflict(self._line, history.record["id"], DELETED, False, True))
        return True

    def build_state(self, record: Document) -> FeedState:
        """Return the state to store once the row is applied. `record` is the resulting record."""
        history = self._history
        state = history.state.copy()
        if self._is_sheet:
            if record["version"] != history.record["version"]:
                state.sheet_versions.append(history.record["version"])
            return state
        state.reverted_deletion_count = history.count_feed_deletions()
        new_values = to_json(self._record_type, record)
        for name in list(state.base_values):
            path = tuple(split_path(name))
            is_known = path[0] in self._record_type.fields
            if is_known and not self._equals_stored(path, paths.get_value(new_values, path)):
                del state.base_values[name]
        for path, file_value in self._file_values.items():
            derived_base = paths.get_value(new_values, path)
            if self._equals_stored(path, derived_base):
                derived_base = history.derive_feed_base(path)
            name = paths.format_path(path)
            if derived_base is not NO_BASE and self._are_equal(path, derived_base, file_value):
                state.base_values.pop(name, None)
            elif name not in state.base_values or not self._are_equal(
                path, state.base_values[name], file_value
            ):
                state.base_values[name] = file_value
        return state

    def _get_base(self, path: Path) -> Any:
        if not self._is_sheet:
            return self._history.get_feed_base(path)
        if self._exported_values is None:
            return NO_BASE
        return paths.get_value(self._exported_values, path)

    def _get_unit(self, path: Path) -> Path:
        """Return the path of the object, such as a `Money`, whose members only change together."""
        if len(path) > 1:
            parent_type = paths.find_field(self._record_type, path[:-1]).hash_type
            if parent_type and parent_type.required_fields:
                return path[:-1]
        return path

    def _is_cleared_with_object(self, path: Path, base: Any) -> bool:
        """Return whether `path` is the currency of an empty amount, and no file has given one."""
        if self._file_values[path] is not None or not (base is NO_BASE or base is None):
            return False
        return bool(paths.find_field(self._record_type, path).org_default)

    def _is_set_by_person(self, path: Path) -> bool:
        """Return whether a person set `path` to a value other than null or its default."""
        field = paths.find_field(self._record_type, path)
        if self._equals_stored(path, None):
            return False
        if self._equals_stored(path, value_to_json(field, field.default)):
            return False
        return self._history.get_last_write(path).writer is Writer.PERSON

    def _is_edited(self, path: Path) -> bool:
        """Return whether another writer has changed the value at `path` since its base."""
        base = self._get_base(path)
        if base is NO_BASE:
            return self._is_set_by_person(path)
        if self._equals_stored(path, base):
            return False
        return self._is_sheet or self._history.get_last_write(path).writer is Writer.PERSON

    def _iter_updated_paths(self) -> Iterator[Path]:
        names = {
            change[0]
            for entry in self._history.entries
            if entry.action is Action.UPDATED
            for change in entry.changes
        }
        for name in names:
            path = tuple(split_path(name))
            if path[0] in self._record_type.fields:
                yield path

    def _are_equal(self, path: Path, first: Any, second: Any) -> bool:
        return paths.are_equal(paths.find_field(self._record_type, path), first, second)

    def _equals_stored(self, path: Path, value: Any) -> bool:
        return self._are_equal(path, value, paths.get_value(self._history.values, path))

    def _add_conflict(self, path: Path, file_value: Any) -> None:
        record_id = self._history.record["id"]
        stored_value = paths.get_value(self._history.values, path)
        self.conflicts.append(
            Conflict(self._line, record_id, paths.format_path(path), stored_value, file_value)
        )
