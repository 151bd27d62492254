"""The `export` command, which writes an org as JSON Lines or one record type as CSV or XLSX."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, BinaryIO
lazy import sqlite3

import typer
lazy import msgspec

from salesgraph.cli.console import exit_with_error, show_progress
from salesgraph.cli.runtime import (
    DemoOption,
    OrgOption,
    resolve_target,
    resolve_type_key,
    run_with_database,
)
from salesgraph.errors import BadInputError, prefix_error_path
lazy from salesgraph.app_loader import load_graph
lazy from salesgraph.execution.inputs import CoercerFactory
lazy from salesgraph.execution.request_size import check_json_size
lazy from salesgraph.jsonl import exporter
lazy from salesgraph.limits import Limits
lazy from salesgraph.schema.api import get_graphql_schema
lazy from salesgraph.spreadsheets import csv_file, workbook
lazy from salesgraph.spreadsheets.sheet import Sheet, get_required_types
lazy from salesgraph.storage.database import Database
lazy from salesgraph.storage.model.access_policy import OPERATOR
lazy from salesgraph.storage.model.scalars import decode_json
lazy from salesgraph.storage.model.types import RecordType
lazy from salesgraph.storage.query.filters import tree
lazy from salesgraph.storage.query.filters.resolution import resolve_filter
lazy from salesgraph.transfer import consistent_copy
lazy from salesgraph.transfer.org_copy import OrgCopy


class SheetFormat(StrEnum):
    """The values of `--format`."""

    CSV = "csv"
    XLSX = "xlsx"


def export_records(
    org: OrgOption = None,
    demo: DemoOption = False,
    type_plural: Annotated[
        str | None,
        typer.Option(
            "--type", metavar="TYPE", help="Export one record type as a sheet, such as initiatives."
        ),
    ] = None,
    file_format: Annotated[
        SheetFormat | None,
        typer.Option(
            "--format", help="The sheet format. Defaults to csv, or to xlsx if FILE ends in .xlsx."
        ),
    ] = None,
    filter_json: Annotated[
        str | None,
        typer.Option(
            "--filter", metavar="JSON", help="A filter for the type, in the API's format."
        ),
    ] = None,
    output_path: Annotated[
        Path | None,
        typer.Option(
            "--output",
            metavar="FILE",
            dir_okay=False,
            help="Write to this file. It is replaced only if the export succeeds.",
        ),
    ] = None,
) -> None:
    """Export all records, or the records of one type as a sheet.

    Without --type, the output is the JSON Lines format that `import` reads. Every export is a
    consistent snapshot of the org.
    """
    target = resolve_target(org, demo)
    inferred_format = _infer_format(output_path)
    if type_plural is None and (file_format or inferred_format or filter_json is not None):
        raise typer.BadParameter(
            "A sheet contains one record type. Specify it, as in --type initiatives.",
            param_hint="--type",
        )
    sheet_format = file_format or inferred_format or SheetFormat.CSV
    if sheet_format is SheetFormat.XLSX and output_path is None and os.isatty(sys.stdout.fileno()):
        raise typer.BadParameter(
            "XLSX cannot be written to a terminal. Specify a file.", param_hint="--output"
        )
    type_key = None
    if type_plural is not None:
        type_key = resolve_type_key(type_plural, "--type")

    async def write_export(database: Database) -> None:
        if not type_key:
            await _write_json_lines(database, target.slug, output)
        else:
            await _write_sheet(database, target.slug, type_key, filter_json, sheet_format, output)

    try:
        with open_output(output_path) as output:
            run_with_database(write_export, target.settings, read_only=True)
    except msgspec.DecodeError as error:
        exit_with_error(
            f"The export is incomplete: a record cannot be read ({error}). "
            "`salesgraph check` identifies the record."
        )
    except sqlite3.OperationalError as error:
        exit_with_error(
            f"The export is incomplete: its temporary file cannot be written ({error}). "
            "Set TMPDIR to a directory with enough free space, such as /dev/shm."
        )
    except OSError as error:
        exit_with_error(f"The export is incomplete: {error}.")


def _infer_format(path: Path | None) -> SheetFormat | None:
    """Return the sheet format that matches the suffix of `path`, if any."""
    for sheet_format in SheetFormat:
        if path and path.suffix.lower() == f".{sheet_format}":
            return sheet_format
    return None


async def _write_json_lines(database: Database, slug: str, output: BinaryIO) -> None:
    with show_progress("Reading") as advance_progress:
        async for lines in exporter.export_org(database, slug, advance_progress):
            output.write(lines)


async def _write_sheet(
    database: Database,
    slug: str,
    type_key: str,
    filter_json: str | None,
    file_format: SheetFormat,
    output: BinaryIO,
) -> None:
    record_type = database.model.types[type_key]
    record_filter: tree.Filter = tree.MATCH_ALL
    if filter_json is not None:
        conditions = _coerce_filter(record_type, filter_json, database.limits)
        snapshot = await database.begin_read(slug)
        record_filter = await resolve_filter(snapshot, OPERATOR, record_type, conditions)
    write_file = workbook.write_workbook if file_format is SheetFormat.XLSX else csv_file.write_csv

    with closing(OrgCopy(database.model)) as org_copy:
        with show_progress("Reading") as advance_progress:
            required_types = get_required_types(record_type, record_filter)
            await consistent_copy.copy_org(
                org_copy, database, slug, required_types, advance_progress
            )
            sheet = Sheet(org_copy, record_type, record_filter)
            await sheet.analyze_records()
        with show_progress("Writing", sheet.row_count) as advance_progress:
            await write_file(sheet, output, advance_progress)


def _coerce_filter(record_type: RecordType, filter_json: str, limits: Limits) -> Any:
    """Decode `filter_json` with the same limits and coercion as a GraphQL variable."""
    input_type = get_graphql_schema(load_graph().schema).type_map[f"{record_type.name}Filter"]
    encoded_json = os.fsencode(filter_json)
    with prefix_error_path("filter"):
        check_json_size(msgspec.Raw(encoded_json), limits)
        try:
            raw_filter = decode_json(encoded_json)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            example = '{"name": {"contains": "solar"}}'
            raise BadInputError(f"Expected JSON such as {example} ({error}).") from None
        return CoercerFactory().build_coercer(input_type)(raw_filter)


def open_output(path: Path | None, is_private: bool = False) -> AbstractContextManager[BinaryIO]:
    """Open `path` for writing, or standard output if it is None. `is_private` sets mode 0600."""
    if path is None:
        return open(sys.stdout.fileno(), "wb", closefd=False)
    if path.exists() and not path.is_file():
        # A pipe or a device has no content to preserve, and must not be replaced.
        return path.open("wb")
    return _open_atomic_replacement(path.resolve(), is_private)


@contextmanager
def _open_atomic_replacement(path: Path, is_private: bool) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is completely written and synced."""
    try:
        temporary_directory = TemporaryDirectory(prefix=".salesgraph-", dir=path.parent)
    except OSError as error:
        raise BadInputError(f"Cannot create a file in {path.parent}: {error.strerror}.") from None
    with temporary_directory:
        temporary_path = Path(temporary_directory.name, path.name)
        with temporary_path.open("wb") as output:
            yield output
            output.flush()
            os.fsync(output.fileno())
        if is_private:
            temporary_path.chmod(0o600)
        elif path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
