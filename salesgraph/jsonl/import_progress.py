"""Which lines of an import file have been applied to an org, so that no later run repeats them.

The progress is one hash for each file digest. Each batch adds its lines in its own commit, as a
hexadecimal bitmap whose field name is its first line number. A finished import keeps only a flag.
"""

import secrets
from collections.abc import Collection

from salesgraph.storage.cache import readers
from salesgraph.storage.model import keys
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction

_FIRST_SEQUENCE = "seq"
_CREATED_ORG = "createdOrg"
_FINISHED = "finished"
_RUN_ID = "run"


class ImportProgress:
    """The progress that earlier runs of one file stored, and the writes that advance it."""

    def __init__(self, file_digest: str, fields: dict[str, str]) -> None:
        self._key = keys.get_import_progress_key(file_digest)
        self._writer_key = keys.get_import_writer_key(file_digest)
        self.run_id = secrets.token_hex(8)
        # A line's creation sequence number is this plus its line number. It is also the logical
        # timestamp at which the first run began, or 0 if none has.
        self.first_sequence = int(fields.get(_FIRST_SEQUENCE, 0))
        self.is_resumed = _FIRST_SEQUENCE in fields
        self.has_created_org = _CREATED_ORG in fields
        self.is_finished = _FINISHED in fields
        self.applied_lines = {
            int(name) + offset
            for name, bitmap in fields.items()
            if name.isdigit()
            for offset, bit in enumerate(reversed(f"{int(bitmap, 16):b}"))
            if bit == "1"
        }
        # The lines whose erased record `--allow-erased` recreates, even if they were applied.
        self.recreated_lines: set[int] = set()

    def is_applied(self, line_number: int) -> bool:
        is_applied = self.is_finished or line_number in self.applied_lines
        return is_applied and line_number not in self.recreated_lines

    def store_org_creation(self, transaction: WriteTransaction) -> None:
        transaction.commands.add("HSET", self._key, _CREATED_ORG, "1")

    async def reserve_sequences(
        self, transaction: WriteTransaction, line_count: int
    ) -> tuple[int, bool]:
        """Reserve one creation sequence number per line.

        Return the first number, and whether an earlier run had already reserved the range. Reusing
        that range preserves the creation order.
        """
        (fields,) = await transaction.snapshot.load(readers.FIELDS, [self._key])
        if fields and _FIRST_SEQUENCE in fields:
            transaction.commands.add("UNLINK", self._writer_key)
            return int(fields[_FIRST_SEQUENCE]), True
        first_sequence = transaction.allocate_seq()
        transaction.last_seq += line_count
        transaction.commands.add("HSET", self._key, _FIRST_SEQUENCE, str(first_sequence))
        if transaction.snapshot.at_commit.unfinished_command:
            transaction.commands.add("HSET", self._writer_key, _RUN_ID, self.run_id)
        return first_sequence, False

    async def is_sole_writer(self, transaction: WriteTransaction) -> bool:
        """Return whether every record in the org was written by this run.

        Only runs of the same file can write to an incomplete org. The first one stores its id, and
        any other deletes that before it writes a record, which conflicts with `transaction`.
        """
        if not transaction.snapshot.at_commit.unfinished_command:
            return False
        (fields,) = await transaction.snapshot.load(readers.FIELDS, [self._writer_key])
        return bool(fields) and fields[_RUN_ID] == self.run_id

    def store_applied_lines(
        self, transaction: WriteTransaction, line_numbers: Collection[int]
    ) -> None:
        first_line_number = min(line_numbers)
        bitmap = sum(1 << line_number - first_line_number for line_number in line_numbers)
        transaction.commands.add("HSET", self._key, str(first_line_number), f"{bitmap:x}")

    def store_completion(self, transaction: WriteTransaction) -> None:
        transaction.commands.add("UNLINK", self._writer_key)
        transaction.commands.add("UNLINK", self._key)
        transaction.commands.add(
            "HSET", self._key, _FIRST_SEQUENCE, str(self.first_sequence), _FINISHED, "1"
        )


async def load_progress(snapshot: ReadTransaction, file_digest: str) -> ImportProgress:
    key = keys.get_import_progress_key(file_digest)
    (fields,) = await snapshot.begin_scan().load(readers.FIELDS, [key])
    return ImportProgress(file_digest, fields or {})
