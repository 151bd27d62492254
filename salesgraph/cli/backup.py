"""The `backup` and `restore` commands."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, BinaryIO
lazy import sqlite3
lazy from compression.zstd import ZstdError

import typer
lazy import msgspec

from salesgraph.cli.console import exit_with_error, print_message, show_progress
from salesgraph.cli.export import open_output
from salesgraph.cli.runtime import (
    DemoOption,
    OrgOption,
    raise_gc_threshold,
    resolve_target,
    run_with_database,
)
from salesgraph.errors import ApiError, BadInputError
lazy from salesgraph.backup.file_format import BackupReader
lazy from salesgraph.backup.restore_session import RestoreSession
lazy from salesgraph.backup.restorer import RestoreReport, restore_org
lazy from salesgraph.backup.verification import BackupVerifier
lazy from salesgraph.backup.writer import write_backup
lazy from salesgraph.storage.database import Database
lazy from salesgraph.storage.maintenance.column_snapshots import refresh_snapshots
lazy from salesgraph.storage.model.scalars import format_instant

MAX_LISTED_IDS = 50


def back_up_org(
    output_path: Annotated[
        Path,
        typer.Option(
            "--output",
            metavar="FILE",
            dir_okay=False,
            help="Write to this file, with mode 0600. It is replaced only if the backup succeeds.",
        ),
    ],
    org: OrgOption = None,
    demo: DemoOption = False,
) -> None:
    """Back up a whole org as of one commit, while it is in use.

    The file has the records, history, events, trash, webhooks and token digests.
    """
    target = resolve_target(org, demo)
    raise_gc_threshold()

    async def write_file(database: Database) -> BackupVerifier:
        with show_progress("Reading") as advance_progress:
            return await write_backup(database, target.slug, output, advance_progress)

    try:
        with open_output(output_path, is_private=True) as output:
            contents = run_with_database(write_file, target.settings, read_only=True)
    except msgspec.DecodeError as error:
        exit_with_error(
            f"The backup failed: a record cannot be read ({error}). "
            "`salesgraph check` identifies the record."
        )
    except sqlite3.OperationalError as error:
        exit_with_error(
            f"The backup failed: its temporary file cannot be written ({error}). "
            "Set TMPDIR to a directory with enough free space."
        )
    except OSError as error:
        exit_with_error(f"The backup failed: {error}.")
    print_message(f"Backed up {target.slug} to {output_path}: {_format_counts(contents)}.")


def restore_backup(
    path: Annotated[
        Path,
        typer.Argument(metavar="FILE", exists=True, dir_okay=False, help="The output of `backup`."),
    ],
    org: OrgOption = None,
    demo: DemoOption = False,
    replace: Annotated[
        bool,
        typer.Option(
            "--replace",
            help="Replace an existing org. Its tokens, deactivations, lowered roles and erasures"
            " are kept.",
        ),
    ] = False,
    with_tokens: Annotated[
        bool,
        typer.Option(
            "--with-tokens",
            help="Also restore the file's tokens, including those revoked since. It requires the"
            " original slug.",
        ),
    ] = False,
) -> None:
    """Restore an org from a backup, under any slug.

    Nothing changes unless the whole file is valid. The org is unavailable until the restore is
    complete, and running the command again finishes an interrupted one.
    """
    target = resolve_target(org, demo)
    raise_gc_threshold()
    if not path.is_file():
        exit_with_error(f"{path} is not a regular file. A restore reads its file more than once.")

    async def restore_file(database: Database) -> None:
        reader, contents = await _verify_file(database, file)
        header = reader.header
        if with_tokens and header.slug != target.slug:
            raise BadInputError(
                f"The tokens in this backup are valid only for the slug {header.slug!r}."
                " Omit --with-tokens, or restore under that slug."
            )
        session = RestoreSession(database, target.slug, header.commit_timestamp)
        await session.check_target(replace)
        with show_progress("Writing ", header.record_count) as advance_progress:
            report = await restore_org(
                session,
                reader,
                contents,
                replace=replace,
                with_tokens=with_tokens,
                advance_progress=advance_progress,
            )
        print_message(
            f"Restored {target.slug} from {header.slug} as of"
            f" {format_instant(header.commit_timestamp)}: {_format_counts(contents)}."
        )
        _print_report(report, contents, with_tokens)
        await refresh_snapshots(database, target.slug)

    try:
        with path.open("rb") as file:
            run_with_database(restore_file, target.settings)
    except OSError as error:
        exit_with_error(f"Cannot read {path}: {error.strerror}.")


async def _verify_file(database: Database, file: BinaryIO) -> tuple[BackupReader, BackupVerifier]:
    try:
        reader = BackupReader(file)
        contents = BackupVerifier(database.model, reader.header)
        with show_progress("Checking", reader.header.record_count) as advance_progress:
            for lines in reader.iter_batches():
                previous_count = contents.record_count
                await contents.verify_lines(lines)
                advance_progress(contents.record_count - previous_count)
        contents.finish()
    except (msgspec.DecodeError, ZstdError, EOFError) as error:
        exit_with_error(f"The backup cannot be decoded: {error}. Nothing was changed.")
    except ApiError as error:
        exit_with_error(f"{error} Nothing was changed.")
    return reader, contents


def _format_counts(contents: BackupVerifier) -> str:
    # As for `import`, the org's own record is not counted.
    return f"{contents.record_count - 1:,} records, and {contents.trashed_count:,} in the trash"


def _print_report(report: RestoreReport, contents: BackupVerifier, with_tokens: bool) -> None:
    counts = report.token_counts
    file_tokens = f"{counts['restored']:,} restored from the file"
    if not with_tokens:
        file_tokens = f"{len(contents.tokens):,} in the file not restored (see --with-tokens)"
    print_message(
        f"Tokens: {counts['kept']:,} current ones kept, {counts['revoked']:,} revoked because"
        f" their rep is not in the backup, {file_tokens}."
    )
    print_message(f"Webhooks: {len(contents.webhook_lines):,} restored as PAUSED.")
    print_message(f"Later deactivations kept: {_format_ids(report.deactivated_ids)}.")
    print_message(f"Lowered roles kept: {_format_ids(report.lowered_ids)}.")
    if report.reassigned_ids:
        print_message(
            "Reps moved to the next manager up, because theirs is now a REP:"
            f" {_format_ids(report.reassigned_ids)}."
        )
    omitted_count = report.erased_count - len(report.stub_ids)
    print_message(
        f"Records erased since the backup: {omitted_count:,} left out. Restored without values,"
        f" because others depend on them: {_format_ids(report.stub_ids)}."
    )
    print_message("Earlier sync and event cursors have expired.")
    if not report.has_active_admin:
        print_message("Warning: the org has no active admin. Add one with `salesgraph import`.")


def _format_ids(record_ids: Sequence[str]) -> str:
    """Return the count of `record_ids`, and the first `MAX_LISTED_IDS` of them."""
    if not record_ids:
        return "0"
    ellipsis = ", ..." if len(record_ids) > MAX_LISTED_IDS else ""
    return f"{len(record_ids):,} ({', '.join(record_ids[:MAX_LISTED_IDS])}{ellipsis})"
