"""The `import` command, which loads records from a JSON Lines file."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from salesgraph.cli.console import exit_with_error, print_message, show_progress
from salesgraph.cli.runtime import (
    AllowErasedOption,
    DemoOption,
    OrgOption,
    raise_gc_threshold,
    resolve_target,
    run_with_database,
)
from salesgraph.errors import BadInputError, UnknownOrgError
lazy from salesgraph.cli.import_workers import choose_worker_count, validate_in_workers
lazy from salesgraph.jsonl import importer
lazy from salesgraph.jsonl.import_file import ImportFile, PartsValidator
lazy from salesgraph.jsonl.import_progress import load_progress
lazy from salesgraph.limits import RequestUsage
lazy from salesgraph.storage.database import Database
lazy from salesgraph.storage.maintenance.column_snapshots import refresh_snapshots
lazy from salesgraph.storage.transactions.catalog import load_catalog
lazy from salesgraph.storage.transactions.read_transaction import ReadTransaction

MAX_LISTED_ERRORS = 1000


def import_records(
    file: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="JSON Lines, one record per line.")
    ],
    org: OrgOption = None,
    demo: DemoOption = False,
    create: Annotated[
        bool, typer.Option("--create", help="Create the org if it does not exist.")
    ] = False,
    allow_partial: Annotated[
        bool, typer.Option("--allow-partial", help="Import the records of a truncated export.")
    ] = False,
    allow_erased: AllowErasedOption = False,
) -> None:
    """Import records from a JSON Lines file.

    Nothing is written unless every line is valid, and an interrupted import can be run again.
    """
    target = resolve_target(org, demo)
    raise_gc_threshold()
    validate_parts = None
    worker_count = choose_worker_count(file.stat().st_size)
    if worker_count:
        validate_parts = partial(validate_in_workers, target.settings, worker_count)
    try:
        run_with_database(
            lambda database: import_lines(
                database,
                target.slug,
                _read_lines(file),
                create=create,
                allow_partial=allow_partial,
                allow_erased=allow_erased,
                validate_parts=validate_parts,
            ),
            target.settings,
        )
    except UnicodeDecodeError:
        exit_with_error(f"{file} is not UTF-8, which JSON Lines requires. Save it as UTF-8.")


def _read_lines(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8-sig") as lines:
        try:
            yield from lines
        except UnicodeDecodeError as error:
            if error.reason != "unexpected end of data":
                raise
            # The file ends inside a character. This invalid line represents its incomplete one.
            yield "{"


async def import_lines(
    database: Database,
    slug: str,
    lines: Iterable[str],
    *,
    create: bool,
    allow_partial: bool = False,
    allow_erased: bool = False,
    validate_parts: PartsValidator | None = None,
) -> None:
    """Validate all `lines`, write their records to the org, and print a summary."""
    if create:
        database.allow_incomplete(slug, ["import"])
    # Fail before reading a long file if the org cannot accept the import.
    await _open_snapshot(database, slug, create)
    with ImportFile(database.model, database.limits) as import_file:
        with show_progress("Checking") as advance_progress:
            import_file.read_lines(lines, advance_progress, validate_parts)
            truncation_warning = import_file.check_record_count(allow_partial)
            snapshot = await _open_snapshot(database, slug, create)
            progress = await load_progress(snapshot, import_file.digest.hexdigest())
            if snapshot.at_commit.unfinished_command and not progress.has_created_org:
                raise BadInputError(
                    f"The org {slug!r} is incomplete, because the import of a different file has "
                    f"not finished. Import that file again, or run `salesgraph org delete {slug}`."
                )
            await import_file.validate_against_org(snapshot, progress, allow_erased)
        if truncation_warning:
            print_message(f"Warning: {truncation_warning}")
        if import_file.errors_by_line:
            raise _report_line_errors(import_file.errors_by_line)
        if not snapshot.at_commit.position:
            await importer.create_incomplete_org(database, slug, progress)
        with show_progress("Writing ", import_file.record_count) as advance_progress:
            counts = await importer.write_records(
                database, slug, import_file, progress, advance_progress
            )
    _print_summary(slug, counts)
    await refresh_snapshots(database, slug)


def _print_summary(slug: str, counts: Counter[str]) -> None:
    created_count = counts["created"]
    present_count = counts["present"]
    different_count = counts["different"]
    print_message(
        f"Imported {created_count:,} records into {slug}; {present_count:,} already existed."
    )
    if different_count:
        print_message(
            f"{different_count:,} more existed with different values, and were not changed."
        )
    if counts["merged"]:
        print_message(
            f"{counts['merged']:,} were merged into other records, and were not recreated."
        )
    if counts["deleted"]:
        print_message(
            f"{counts['deleted']:,} were deleted or erased after this file's first import began, "
            "and were not recreated."
        )


async def _open_snapshot(database: Database, slug: str, create: bool) -> ReadTransaction:
    """Open a read transaction on the org.

    If the org does not exist and `create` is true, return an empty one with no log position.
    """
    try:
        snapshot = await database.begin_read(slug)
    except UnknownOrgError:
        if not create:
            raise
        return ReadTransaction(database.get_org_cache(slug), RequestUsage(None))
    # A commit checks this too, but lines of an unknown type would be reported as invalid first.
    (await load_catalog(snapshot)).require_compatible_model()
    return snapshot


def _report_line_errors(errors_by_line: dict[int, str]) -> BadInputError:
    """Print the error of each invalid line, and return an exception that summarizes them."""
    for line_number in sorted(errors_by_line)[:MAX_LISTED_ERRORS]:
        print_message(f"line {line_number}: {errors_by_line[line_number]}")
    summary = f"Invalid lines: {len(errors_by_line):,}."
    if len(errors_by_line) > MAX_LISTED_ERRORS:
        summary += f" The first {MAX_LISTED_ERRORS:,} are listed."
    return BadInputError(f"{summary} Nothing was written.")
