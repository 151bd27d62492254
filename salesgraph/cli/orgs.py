"""The `org` and `token` command groups."""

from typing import Annotated

import typer

from salesgraph.cli.console import exit_with_error, print_message
from salesgraph.cli.runtime import (
    DemoOption,
    OrgOption,
    read_settings,
    resolve_target,
    run_with_database,
)
from salesgraph.errors import (
    BadInputError,
    IncompleteOrgError,
    NotFoundError,
    UnknownModelError,
    UnknownOrgError,
)
lazy from salesgraph.app_loader import load_graph
lazy from salesgraph.storage.access import tokens
lazy from salesgraph.storage.database import Database
lazy from salesgraph.storage.model.records import ORG
lazy from salesgraph.storage.model.registry import Model
lazy from salesgraph.storage.model.scalars import parse_instant_argument
lazy from salesgraph.storage.records import operations
lazy from salesgraph.storage.transactions import loading
lazy from salesgraph.storage.transactions.write_transaction import WriteTransaction

org_app = typer.Typer(help="Create, list and delete orgs.", no_args_is_help=True)
token_app = typer.Typer(help="Create API tokens.", no_args_is_help=True)
SlugArgument = Annotated[
    str, typer.Argument(metavar="SLUG", help="The org's identifier, using a-z, 0-9 and -.")
]


@org_app.command("create")
def create_org(
    slug: SlugArgument,
    name: Annotated[str, typer.Option(help="The org's full name.")],
    admin_email: Annotated[str, typer.Option(help="The email address of the first admin.")],
    currency: Annotated[str, typer.Option(help="The default currency for amounts.")] = "USD",
) -> None:
    """Create an org and its first admin, and print the admin's token."""

    async def create_admin(transaction: WriteTransaction) -> str:
        admin_fields = {
            "email": admin_email,
            "name": admin_email.partition("@")[0] or "Admin",
            "role": "ADMIN",
        }
        admin_id = await operations.create_record(transaction, transaction.model.rep, admin_fields)
        _, token = await tokens.issue_token(transaction, admin_id)
        return token

    org_fields = {"name": name, "currency": currency}
    token = run_with_database(lambda database: database.create_org(slug, org_fields, create_admin))
    print_message(f"Created the org {slug}. The admin's token is shown only once.")
    print(token)


@org_app.command("list")
def list_orgs() -> None:
    """Print each org's slug and name, and report those that are incomplete."""

    async def print_orgs(database: Database) -> None:
        for slug in await database.list_slugs():
            try:
                snapshot = await database.begin_read(slug)
                (org,) = await loading.load_records(snapshot, snapshot.model.org, [ORG])
            except UnknownOrgError:
                # A partially deleted org still has its slug in the registry.
                continue
            except IncompleteOrgError as error:
                print(slug, "(incomplete)", sep="\t")
                print_message(str(error))
            except UnknownModelError as error:
                print(slug, "(unavailable)", sep="\t")
                print_message(str(error))
            else:
                print(slug, _replace_unprintable(org.name), sep="\t")

    run_with_database(print_orgs, read_only=True)


def _replace_unprintable(text: str) -> str:
    """Replace tabs, line breaks and terminal control characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


@org_app.command("delete")
def delete_org(
    slug: SlugArgument,
    yes: Annotated[bool, typer.Option("--yes", help="Skip the confirmation prompt.")] = False,
) -> None:
    """Delete an org with all its records and tokens. This cannot be undone."""
    if not yes:
        prompt = f"This permanently deletes all data of {slug}. Type the slug to confirm"
        if typer.prompt(prompt, err=True) != slug:
            exit_with_error(f"The input does not match the slug {slug!r}. Nothing was deleted.")
    is_embedded = not load_graph(read_settings()).settings.redis_url
    deleted_key_count = run_with_database(lambda database: database.delete_org(slug, is_embedded))
    print_message(f"Deleted the org {slug}: {deleted_key_count:,} keys.")


@token_app.command("create")
def create_token(
    rep: Annotated[
        str, typer.Option(metavar="ID_OR_EMAIL", help="The rep that the token authenticates.")
    ],
    org: OrgOption = None,
    demo: DemoOption = False,
    name: Annotated[str | None, typer.Option(help="A label for the token's purpose.")] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Reject every mutation that uses the token.")
    ] = False,
    write_types: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TYPES",
            help="The only record types that the token may write, such as customers,contacts.",
        ),
    ] = None,
    expires: Annotated[
        str | None,
        typer.Option(metavar="DATETIME", help="The expiration time, such as 2030-03-01T09:30:00Z."),
    ] = None,
) -> None:
    """Create a token for a rep, and print it."""
    target = resolve_target(org, demo)
    expires_at = parse_instant_argument(expires, "--expires")

    async def issue_token(transaction: WriteTransaction) -> str:
        rep_id: str | None = rep
        if "@" in rep:
            rep_type = transaction.model.rep
            rep_id = await transaction.find_by_unique_value(rep_type, rep_type.fields["email"], rep)
        if rep_id is None:
            raise NotFoundError(f"No rep in {target.slug} has the email {rep!r}.")
        type_keys = _parse_write_types(transaction.model, write_types) if write_types else None
        _, token = await tokens.issue_token(
            transaction, rep_id, name, expires_at, read_only, write_types=type_keys
        )
        return token

    token = run_with_database(
        lambda database: database.write(target.slug, issue_token), target.settings
    )
    print(token)


def _parse_write_types(model: Model, option_values: list[str]) -> set[str]:
    """Return the type keys for comma-separated plurals, type names or `RecordType` values."""
    keys_by_name = {
        _normalize_type_name(name): record_type.key
        for record_type in model.types.values()
        for name in (record_type.plural, record_type.key)
    }
    type_keys = set()
    for name in ",".join(option_values).split(","):
        type_key = keys_by_name.get(_normalize_type_name(name))
        if type_key is None:
            valid_names = [model.org.key, *(listed.plural for listed in model.listable_types)]
            raise BadInputError(
                f"--write-types contains the unknown type {name!r}. "
                f"Expected any of: {', '.join(valid_names)}."
            )
        type_keys.add(type_key)
    return type_keys


def _normalize_type_name(name: str) -> str:
    return name.strip().replace("_", "").lower()
