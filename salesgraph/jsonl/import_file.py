"""Validates an entire import file, and buffers its records by type for `importer.py` to write."""

import pickle
from array import array
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack
from hashlib import sha256
from itertools import chain
from tempfile import SpooledTemporaryFile

from salesgraph.errors import ApiError, BadInputError, NotFoundError, quote_value
from salesgraph.jsonl.import_definitions import find_definition_errors
from salesgraph.jsonl.import_parts import (
    ExportSummary,
    FieldOccurrence,
    NumberedRecord,
    Part,
    PartValidator,
    ValidatedPart,
)
from salesgraph.jsonl.import_progress import ImportProgress
from salesgraph.jsonl.import_quotas import find_range_errors
from salesgraph.jsonl.line_aliases import ALIASES_KEY
from salesgraph.jsonl.line_history import HISTORY_KEY, ParsedHistory
from salesgraph.limits import Limits
from salesgraph.storage.cache import readers
from salesgraph.storage.model import validation
from salesgraph.storage.model.access_policy import OPERATOR
from salesgraph.storage.model.documents import get_defaults
from salesgraph.storage.model.records import MANAGER_ID, ORG, Document
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.scalars import format_instant
from salesgraph.storage.model.types import RecordType, Reference
from salesgraph.storage.records import operations
from salesgraph.storage.redis.clock import TOLERANCE_MICROSECONDS
from salesgraph.storage.transactions import alias_lookups, hierarchies, prefetch
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.storage.trash import erasure_digests
from salesgraph.transfer.batches import split_into_batches

LINES_PER_PART = 2000
# Above this size, the records of a type are spooled to a temporary file.
MAX_SPOOL_MEMORY_BYTES = 2**18
KEYS_PER_READ = 5000

# Applies `PartValidator.validate` to each part, preserving their order.
type PartsValidator = Callable[[Iterable[Part]], Iterable[ValidatedPart]]


class _RecordSpool(SpooledTemporaryFile[bytes]):
    """A temporary file of concatenated pickles, each a list of records of the same type."""

    def iter_records(self) -> Iterator[NumberedRecord]:
        end_offset = self.tell()
        self.seek(0)
        while self.tell() < end_offset:
            yield from pickle.load(self)


class ImportFile(ExitStack):
    """The records and validation errors of an import file.

    Call `read_lines`, `check_record_count` and `validate_against_org`. The records may be written
    only if `errors_by_line` is then empty.
    """

    def __init__(self, model: Model, limits: Limits) -> None:
        super().__init__()
        self.model = model
        self.limits = limits
        self.errors_by_line: dict[int, str] = {}
        self.digest = sha256()
        self.line_count = 0
        self.line_lengths = array("Q")
        self.line_numbers_by_id: dict[str, int] = {}
        self.org: Document | None = None
        self.org_history: ParsedHistory | None = None
        self.has_history = False
        # The `_aliases` of each line that has them.
        self.sources_by_line: dict[int, list[Document]] = {}
        self._export_summary: ExportSummary | None = None
        self._ends_with_newline = True
        # The lines that are not blank and have no valid ID.
        self._unidentified_lines: set[int] = set()
        # The org cache's `cache_epoch` at validation. Every erase changes it.
        self.validated_epoch: object = None
        # The time of validation by the org's clock, in microseconds.
        self.validated_at = 0
        # The latest timestamp in each line's history, by line number.
        self._latest_timestamps: dict[int, int] = {}
        # The records that have a parent in their type's hierarchy, by type key. These stay in
        # memory, because they must be sorted parents first.
        self._dependent_records: dict[str, list[NumberedRecord]] = {
            record_type.key: [] for record_type in model.listable_types
        }
        self._spools = {
            record_type.key: self.enter_context(_RecordSpool(MAX_SPOOL_MEMORY_BYTES))
            for record_type in model.listable_types
        }
        # The first line that uses each unique value, by the key of its unique-index entry.
        self._unique_entries: dict[str, FieldOccurrence] = {}
        # References whose target was not on an earlier line.
        self._unresolved_references: list[FieldOccurrence] = []

    @property
    def record_count(self) -> int:
        """The number of records in the file, excluding the org."""
        return len(self.line_numbers_by_id) - (ORG in self.line_numbers_by_id)

    @property
    def known_from(self) -> int | None:
        """The `knownFrom` of the org's line: the time from which the history is complete."""
        if self.org_history is None:
            return None
        return self.org_history.known_from

    def read_lines(
        self,
        lines: Iterable[str],
        advance_progress: Callable[[int], None],
        validate_parts: PartsValidator | None = None,
    ) -> None:
        """Validate `lines` and buffer their records.

        Raise `BadInputError` if the file is not JSON Lines, instead of reporting every line.
        """
        validate_parts = validate_parts or self._validate_in_process
        for validated_part in validate_parts(self._split_into_parts(lines, advance_progress)):
            self.errors_by_line |= validated_part.errors_by_line
            self.has_history |= validated_part.has_history
            self._latest_timestamps |= validated_part.latest_timestamps
            self._export_summary = self._export_summary or validated_part.export_summary
            self.sources_by_line |= validated_part.sources_by_line
            self._merge_ids(validated_part)
            self._merge_references(validated_part)
            self._merge_unique_entries(validated_part)
            self._buffer_records(validated_part)
        self._validate_aliases()

    def check_record_count(self, allow_partial: bool) -> str | None:
        """Raise `BadInputError` if the file is a truncated export.

        With `allow_partial`, ignore its incomplete last line and return a warning instead.
        """
        if self._export_summary is None:
            return None
        has_incomplete_line = (
            not self._ends_with_newline and self.line_count in self._unidentified_lines
        )
        # An invalid line has its own error, so it does not count as missing.
        found_count = self.record_count + len(self._unidentified_lines) - has_incomplete_line
        expected_count = self._export_summary.record_count
        if found_count >= expected_count:
            return None
        description = (
            f"The export is incomplete: it has {found_count:,} of its {expected_count:,} records."
        )
        if not allow_partial:
            raise BadInputError(
                f"{description} Nothing was written. "
                "Export again, or pass --allow-partial to import these records."
            )
        if has_incomplete_line:
            del self.errors_by_line[self.line_count]
        return description

    async def validate_against_org(
        self, snapshot: ReadTransaction, progress: ImportProgress, allow_erased: bool
    ) -> None:
        """Run the validations that need the entire file or the org's stored records."""
        self.validated_epoch = snapshot.org_cache.cache_epoch
        await self._validate_timestamps(snapshot)
        await self._validate_erasures(snapshot, progress, allow_erased)
        # The first run found every target, and a later run omits those that were deleted since.
        if not progress.is_resumed:
            await self._validate_references(snapshot)
        await self._validate_unique_entries(snapshot, progress)
        for record_type in self.model.listable_types:
            if record_type.hierarchy:
                self._sort_parents_first(record_type.hierarchy)
        await self._validate_reps(WriteTransaction(snapshot, OPERATOR), progress)
        await self._validate_rules(snapshot, progress)

    def iter_records(self, record_type: RecordType) -> Iterator[NumberedRecord]:
        """Return the buffered records of `record_type` in the order in which to write them."""
        return chain(
            self.iter_independent_records(record_type), self.get_dependent_records(record_type)
        )

    def iter_independent_records(self, record_type: RecordType) -> Iterator[NumberedRecord]:
        """Return the records that refer to no record of their own type."""
        return self._spools[record_type.key].iter_records()

    def get_dependent_records(self, record_type: RecordType) -> list[NumberedRecord]:
        """Return the records that refer to a record of their own type, parents first."""
        return self._dependent_records[record_type.key]

    def _split_into_parts(
        self, lines: Iterable[str], advance_progress: Callable[[int], None]
    ) -> Iterator[Part]:
        """Yield `lines` in parts, updating `digest` and `line_count`."""
        is_empty = True
        for part_lines in split_into_batches(lines, LINES_PER_PART, len):
            content = "".join(part_lines)
            self.digest.update(content.encode())
            if is_empty and not content.isspace():
                first_line = next(line for line in part_lines if not line.isspace())
                _validate_first_line(first_line.strip())
                is_empty = False
            self.line_lengths.extend(map(len, part_lines))
            yield Part(self.line_count + 1, part_lines)
            self.line_count += len(part_lines)
            advance_progress(len(part_lines))
            self._ends_with_newline = content.endswith("\n")
        if is_empty:
            raise BadInputError("The file is empty. Nothing was written.")

    def _validate_in_process(self, parts: Iterable[Part]) -> Iterator[ValidatedPart]:
        validator = PartValidator(self.model, self.limits)
        for part in parts:
            yield validator.validate(part)

    def _merge_ids(self, validated_part: ValidatedPart) -> None:
        self._unidentified_lines |= (
            validated_part.errors_by_line.keys() - validated_part.ids_by_line
        )
        for line_number, record_id in validated_part.ids_by_line.items():
            first_line_number = self.line_numbers_by_id.setdefault(record_id, line_number)
            if first_line_number != line_number:
                # The ID is parsed first, so this error replaces any other error on the line.
                message = f"id: {record_id} is also on line {first_line_number}."
                self.errors_by_line[line_number] = message

    def _merge_references(self, validated_part: ValidatedPart) -> None:
        self._unresolved_references += self._filter_unresolved(validated_part.references)

    def _filter_unresolved(self, references: list[FieldOccurrence]) -> list[FieldOccurrence]:
        """Return the `references` whose target is not on any line read so far."""
        return [
            (line_number, field_name, target_id)
            for line_number, field_name, target_id in references
            if target_id not in self.line_numbers_by_id
        ]

    def _merge_unique_entries(self, validated_part: ValidatedPart) -> None:
        for unique_key, value, occurrence in validated_part.unique_entries:
            line_number, field_name, _ = occurrence
            if line_number in self.errors_by_line:
                continue
            first_line_number, _, _ = self._unique_entries.setdefault(unique_key, occurrence)
            if first_line_number != line_number:
                message = f"{quote_value(value)} is also on line {first_line_number}."
                self._add_error(line_number, field_name, message)

    def _validate_aliases(self) -> None:
        """Reject each alias whose id or `externalId` belongs to a line or to another alias."""
        alias_lines: dict[str, int] = {}
        for line_number, sources in self.sources_by_line.items():
            for source in sources:
                source_id = source["id"]
                other_line = self.line_numbers_by_id.get(source_id) or alias_lines.get(source_id)
                alias_lines[source_id] = line_number
                if other_line:
                    message = f"{source_id} is also on line {other_line}."
                    self._add_error(line_number, ALIASES_KEY, message)
                occurrence = line_number, ALIASES_KEY, source_id
                for key in prefetch.collect_unique_keys(self.model.get_type(source_id), [source]):
                    other_line, _, other_id = self._unique_entries.setdefault(key, occurrence)
                    if other_id != source_id:
                        value = quote_value(source["externalId"])
                        message = f"{value} is also on line {other_line}."
                        self._add_error(line_number, ALIASES_KEY, message)

    def _buffer_records(self, validated_part: ValidatedPart) -> None:
        """Buffer the part's records by type.

        A spool may receive the record of an invalid line, because such a file is never written.
        """
        for type_key, pickled_records in validated_part.pickled_records.items():
            if type_key == self.model.org.key:
                for _, fields, history, _ in self._filter_valid_records(
                    pickle.loads(pickled_records)
                ):
                    # The destination org keeps its slug, regardless of the file's source org.
                    fields.pop("slug", None)
                    self.org = fields
                    self.org_history = history
            else:
                self._spools[type_key].write(pickled_records)
        for type_key, records in validated_part.dependent_records.items():
            self._dependent_records[type_key] += self._filter_valid_records(records)

    def _filter_valid_records(self, records: Iterable[NumberedRecord]) -> list[NumberedRecord]:
        return [record for record in records if record[0] not in self.errors_by_line]

    async def _validate_timestamps(self, snapshot: ReadTransaction) -> None:
        clock = snapshot.org_cache.clock
        await clock.synchronize()
        self.validated_at = clock.now() // 1000 * 1000
        for line_number, timestamp_us in self._latest_timestamps.items():
            if timestamp_us > self.validated_at + TOLERANCE_MICROSECONDS:
                message = f"{format_instant(timestamp_us)} is in the future."
                self._add_error(line_number, HISTORY_KEY, message)

    async def _validate_references(self, snapshot: ReadTransaction) -> None:
        unresolved_references = self._filter_unresolved(self._unresolved_references)
        for references in split_into_batches(unresolved_references, KEYS_PER_READ):
            target_ids = [target_id for _, _, target_id in references]
            targets = await snapshot.begin_scan().load(readers.FIELDS, target_ids)
            alias_targets = await alias_lookups.resolve_aliases(
                snapshot.begin_scan(),
                [target_id for target_id, target in zip(target_ids, targets) if target is None],
            )
            for (line_number, field_name, target_id), target in zip(references, targets):
                if target is None and target_id not in alias_targets:
                    message = f"{target_id} is neither in the file nor in the org."
                    self._add_error(line_number, field_name, message)

    async def _validate_unique_entries(
        self, snapshot: ReadTransaction, progress: ImportProgress
    ) -> None:
        for unique_keys in split_into_batches(self._unique_entries, KEYS_PER_READ):
            stored_entries = await snapshot.begin_scan().load(readers.FIELDS, unique_keys)
            for unique_key, stored_entry in zip(unique_keys, stored_entries):
                line_number, field_name, record_id = self._unique_entries[unique_key]
                is_taken = stored_entry and stored_entry["id"] != record_id
                if is_taken and not progress.is_applied(line_number):
                    message = f"{stored_entry['id']} in the org has this value."
                    self._add_error(line_number, field_name, message)

    async def _validate_erasures(
        self, snapshot: ReadTransaction, progress: ImportProgress, allow_erased: bool
    ) -> None:
        """Reject each line that would recreate an erased record, unless `allow_erased`.

        A line is skipped instead if a run has applied it, or began before the erase.
        """
        if not await erasure_digests.load_secrets(snapshot):
            return
        if not allow_erased:
            await self._omit_erased_aliases(snapshot)
        async for line_number, erased_at in self._iter_erased_lines(snapshot):
            if allow_erased:
                if progress.is_resumed:
                    progress.recreated_lines.add(line_number)
            elif progress.is_resumed and erased_at > progress.first_sequence:
                progress.applied_lines.add(line_number)
            elif not progress.is_applied(line_number):
                self.errors_by_line.setdefault(line_number, erasure_digests.ERASED_RECORD_MESSAGE)

    async def _omit_erased_aliases(self, snapshot: ReadTransaction) -> None:
        all_sources = [source for sources in self.sources_by_line.values() for source in sources]
        erased_ids = set()
        for batch in split_into_batches(all_sources, KEYS_PER_READ):
            ids = [source["id"] for source in batch]
            erasures = await erasure_digests.find_erasures(snapshot.begin_scan(), ids)
            erased_ids |= {source_id for source_id, found in zip(ids, erasures) if found}
        for sources in self.sources_by_line.values():
            sources[:] = [source for source in sources if source["id"] not in erased_ids]

    async def _iter_erased_lines(self, snapshot: ReadTransaction) -> AsyncIterator[tuple[int, int]]:
        """Yield the number and erase time of each line whose record was erased and is not live."""
        for record_type in self.model.listable_types:
            identifiers = (
                (line_number, {"id": fields["id"], "externalId": fields.get("externalId")})
                for line_number, fields, _, _ in self.iter_records(record_type)
            )
            for batch in split_into_batches(identifiers, KEYS_PER_READ):
                scan = snapshot.begin_scan()
                inputs = [fields for _, fields in batch]
                erase_times = await erasure_digests.find_erase_times(scan, record_type, inputs)
                erased = [(*line, time) for line, time in zip(batch, erase_times) if time]
                records = await scan.load(readers.FIELDS, [fields["id"] for _, fields, _ in erased])
                for (line_number, _, erased_at), record in zip(erased, records):
                    if record is None:
                        yield line_number, erased_at

    def _sort_parents_first(self, hierarchy: Reference) -> None:
        """Sort the records of `hierarchy` topologically, and record an error for each cycle."""
        field_name = hierarchy.field.name
        records = self.get_dependent_records(hierarchy.source)
        records_by_id = {record[1]["id"]: record for record in records}
        parent_ids = {fields["id"]: fields.get(field_name) for _, fields, _, _ in records}

        def report_cycle(record_id: str) -> None:
            message = hierarchies.format_cycle_error(record_id)
            self._add_error(self.line_numbers_by_id[record_id], field_name, message)

        sorted_ids = hierarchies.sort_parents_first(parent_ids, report_cycle)
        records[:] = [records_by_id[record_id] for record_id in sorted_ids]

    async def _validate_reps(self, transaction: WriteTransaction, progress: ImportProgress) -> None:
        """Check the rules for reps by inserting them in a transaction that is never committed."""
        rep_type = self.model.rep
        reps = self._filter_valid_records(self.iter_records(rep_type))
        # The targets of custom references may be in the file, and are validated separately.
        custom_names = {reference.field.name for reference in rep_type.references.values()}
        custom_names.remove(MANAGER_ID)
        org_defaults = get_defaults(self.model.org)
        await transaction.load(fields["id"] for _, fields, _, _ in reps)
        for line_number, fields, _, _ in reps:
            if progress.is_applied(line_number) or await transaction.get(fields["id"]):
                continue
            try:
                record = validation.build_document(rep_type, fields, org_defaults)
                for name in custom_names:
                    record.pop(name, None)
                await operations.insert_record(transaction, rep_type, record)
            except ApiError as error:
                if progress.is_resumed and isinstance(error, NotFoundError):
                    # The manager was deleted since the first run, so the reference is omitted.
                    continue
                # An invalid manager is already reported on the manager's own line.
                manager_line_number = self.line_numbers_by_id.get(fields.get(MANAGER_ID, ""))
                if manager_line_number not in self.errors_by_line:
                    self.errors_by_line.setdefault(line_number, str(error))

    async def _validate_rules(self, snapshot: ReadTransaction, progress: ImportProgress) -> None:
        """Validate the types whose rules compare a record with the others of its type."""
        for type_key, find_errors in (
            ("salesQuota", find_range_errors),
            ("fieldDefinition", find_definition_errors),
        ):
            lines = self._filter_valid_records(self.iter_records(self.model.types[type_key]))
            records = [fields for number, fields, _, _ in lines if not progress.is_applied(number)]
            for record_id, message in (await find_errors(snapshot, records)).items():
                self.errors_by_line[self.line_numbers_by_id[record_id]] = message

    def _add_error(self, line_number: int, field_name: str, message: str) -> None:
        """Record an error for the line, unless it already has one."""
        self.errors_by_line.setdefault(line_number, f"{field_name}: {message}")


def _validate_first_line(line: str) -> None:
    """Raise `BadInputError` if the first non-blank line shows that the file has another format."""
    format_hint = "`import` reads JSON Lines, with one complete object on each line."
    if line.startswith("["):
        raise BadInputError(f"The file is a JSON array. {format_hint} `jq -c '.[]'` converts it.")
    if line == "{":
        raise BadInputError(
            f"The file's objects span several lines. {format_hint} `jq -c .` converts it."
        )
    if not line.startswith("{"):
        raise BadInputError(
            f"The file starts with {quote_value(line)}. {format_hint} `salesgraph feed` reads CSV."
        )
