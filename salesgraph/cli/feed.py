"""The `feed` command, which upserts records from a CSV, XLSX or JSON Lines file."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from salesgraph.cli.console import print_message, show_progress
from salesgraph.cli.runtime import (
    DemoOption,
    OrgOption,
    raise_gc_threshold,
    resolve_target,
    resolve_type_key,
    run_with_database,
)
from salesgraph.errors import UnavailableError
from salesgraph.ingest.options import DateOrder, DecimalMark, FeedOptions, Profile
lazy from salesgraph.app_loader import load_graph
lazy from salesgraph.ingest import runner
lazy from salesgraph.ingest.profiles import load_profile, parse_map_options, parse_value_options
lazy from salesgraph.ingest.readers import files
lazy from salesgraph.ingest.report import FeedReport
lazy from salesgraph.storage.database import Database


def feed_records(
    type_plural: Annotated[
        str,
        typer.Argument(
            metavar="TYPE", help="The record type in FILE: reps, customers, initiatives and so on."
        ),
    ],
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", exists=True, dir_okay=False, help="CSV, XLSX or JSON Lines."
        ),
    ],
    org: OrgOption = None,
    demo: DemoOption = False,
    dry_run: Annotated[
        bool | None,
        typer.Option("--dry-run/--no-dry-run", help="Report the changes without writing them."),
    ] = None,
    column_mappings: Annotated[
        list[str] | None,
        typer.Option(
            "--map",
            metavar="COLUMN=FIELD",
            help="Store a column in a field, or in attributes.KEY, which may end in :number, "
            ":text, :date or :boolean. COLUMN= skips the column.",
        ),
    ] = None,
    value_mappings: Annotated[
        list[str] | None,
        typer.Option(
            "--value",
            metavar="FIELD:TEXT=VALUE",
            help="Replace TEXT with VALUE in a field's cells, as in stage:Engaging=QUALIFIED.",
        ),
    ] = None,
    as_json: Annotated[
        bool | None,
        typer.Option(
            "--json/--no-json", help="Print the counts, rejected rows and conflicts as JSON."
        ),
    ] = None,
    date_order: Annotated[
        DateOrder | None, typer.Option(help="The order of day and month in dates like 01/02/2026.")
    ] = None,
    decimal_mark: Annotated[
        DecimalMark | None, typer.Option(help="The decimal mark in numbers like 1.234 and 1,234.")
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The encoding of non-Unicode text, such as cp1252."),
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="The worksheet to read from an XLSX file.")
    ] = None,
    id_prefix: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Prepend TEXT to every external id in the file."),
    ] = None,
    profile_path: Annotated[
        Path | None,
        typer.Option(
            "--profile",
            metavar="FILE.toml",
            help="Read options from a file. Those on the command line take precedence.",
        ),
    ] = None,
    allow_erased: Annotated[
        bool | None,
        typer.Option(
            "--allow-erased/--no-allow-erased",
            help="Recreate records that were erased from the org.",
        ),
    ] = None,
    overwrite: Annotated[
        bool | None,
        typer.Option(
            "--overwrite/--no-overwrite",
            help="Store the file's values even if people have edited or deleted them.",
        ),
    ] = None,
) -> None:
    """Create, update and delete records from a CRM's export.

    Exits with 1 if any row is rejected or conflicts with a person's edit.
    """
    type_key = resolve_type_key(type_plural, "TYPE")
    command_line = Profile(
        org=org,
        demo=demo or None,
        dry_run=dry_run,
        json=as_json,
        date_order=date_order,
        decimal_mark=decimal_mark,
        encoding=encoding,
        sheet=sheet,
        allow_erased=allow_erased,
        overwrite=overwrite,
        id_prefix=id_prefix,
        map=parse_map_options(column_mappings or ()),
        value=parse_value_options(value_mappings or ()),
    )
    profiles = [command_line]
    if profile_path:
        plurals = [record_type.plural for record_type in load_graph().model.listable_types]
        profiles += load_profile(profile_path, type_plural, plurals)

    def get_option(name: str) -> Any:
        values = (getattr(profile, name) for profile in profiles)
        return next((value for value in values if value is not None), None)

    # `org` and `demo` select the same thing, so both come from one source.
    target_source = next((each for each in profiles if each.org or each.demo), command_line)
    target = resolve_target(target_source.org, bool(target_source.demo))
    is_dry_run = bool(get_option("dry_run"))
    options = FeedOptions(
        profiles=profiles,
        date_order=get_option("date_order"),
        decimal_mark=get_option("decimal_mark"),
        encoding=get_option("encoding"),
        sheet=get_option("sheet"),
        allow_erased=bool(get_option("allow_erased")),
        overwrite=bool(get_option("overwrite")),
        id_prefix=get_option("id_prefix") or "",
    )

    async def ingest_file(database: Database, file_copy: files.FileCopy) -> FeedReport:
        record_type = database.model.types[type_key]
        with show_progress("Reading") as advance_progress:
            row_reader = await runner.analyze_file(
                database, target.slug, record_type, file_copy, options, advance_progress
            )
        description = "Checking" if is_dry_run else "Feeding"
        try:
            with show_progress(description, row_reader.row_count) as advance_progress:
                return await runner.write_rows(
                    database, target.slug, row_reader, is_dry_run, advance_progress
                )
        except UnavailableError:
            print_message(
                "The feed was interrupted and may be partially applied. "
                "It is safe to run it again to apply the remaining rows."
            )
            raise

    raise_gc_threshold()
    with files.copy_to_temporary_file(file) as file_copy:
        report = run_with_database(
            lambda database: ingest_file(database, file_copy), target.settings, read_only=is_dry_run
        )
    if get_option("json"):
        print_message("\n".join(report.format_remarks()))
        print(json.dumps(report.to_json()))
    else:
        _print_report(report, is_dry_run)
    if report.rejected or report.conflicts:
        raise typer.Exit(1)


def _print_report(report: FeedReport, dry_run: bool) -> None:
    lines = [*report.format_remarks(), *report.format_results()]
    if dry_run:
        lines.append("Dry run: nothing was written.")
    print("\n".join(lines))
