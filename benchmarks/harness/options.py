"""Command-line options that several scenarios accept."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path


def add_count_option(parser: ArgumentParser, flag: str, default: int, description: str) -> None:
    parser.add_argument(
        flag, type=int, default=default, metavar="N", help=f"{description} (default: {default})"
    )


def add_initiatives_option(parser: ArgumentParser, default: int = 2500) -> None:
    add_count_option(parser, "--initiatives", default, "initiatives in the data set, 2500 per year")


def add_seconds_option(
    parser: ArgumentParser, default: int, description: str = "duration of each wrk run"
) -> None:
    add_count_option(parser, "--seconds", default, description)


def add_seed_option(parser: ArgumentParser) -> None:
    add_count_option(parser, "--seed", 1, "seed of the random number generator")


def add_baseline_option(parser: ArgumentParser, description: str) -> None:
    parser.add_argument("--baseline", type=parse_checkout_path, metavar="PATH", help=description)


def parse_checkout_path(value: str) -> Path:
    """Reject a wrong path, because Python would silently import this checkout instead."""
    path = Path(value).resolve()
    if not (path / "salesgraph" / "__init__.py").is_file():
        raise ArgumentTypeError(
            f"{path} is not a checkout of salesgraph: it has no salesgraph/__init__.py"
        )
    return path
