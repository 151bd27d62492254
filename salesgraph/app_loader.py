"""Loads the `SalesGraph` that the CLI commands and server workers use."""

import os
import sys
from importlib import import_module
from pathlib import Path
lazy import sysconfig
lazy import traceback

from pydantic import ValidationError

from salesgraph.errors import ApiError, BadInputError
from salesgraph.graph import SalesGraph
from salesgraph.settings import ENV_PREFIX, Settings
lazy from salesgraph.annotations import patch_strawberry

# The environment variable in which `serve` passes its Redis settings to its workers, as JSON.
SERVED_REDIS_ENV_VAR = "_SALESGRAPH_SERVED_REDIS"


def load_graph(settings: Settings | None = None) -> SalesGraph:
    """Import the graph that SALESGRAPH_APP names, or create a default graph if it is unset.

    An imported graph has its own settings, so `settings` configures only the default graph.
    """
    settings = settings or Settings()
    if settings.app is None:
        return SalesGraph(settings=settings)
    setting = f"{ENV_PREFIX}APP={settings.app}"
    module_name, _, attribute = settings.app.partition(":")
    if not all(name.isidentifier() for name in (*module_name.split("."), attribute)):
        raise BadInputError(f"{setting} is not of the form module:name, such as myapp:graph.")
    # An installed command, unlike `python -m`, does not look in the current directory.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    patch_strawberry()
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        raise BadInputError(f"{setting} cannot be imported from {os.getcwd()}: {error}.") from error
    except ApiError, ValidationError:
        raise
    except Exception as error:
        raise BadInputError(f"{setting}: {_describe_error(error)}") from error
    graph = getattr(module, attribute, None)
    if not isinstance(graph, SalesGraph):
        raise BadInputError(f"{setting}: {module_name} has no SalesGraph named {attribute}.")
    return graph


def _describe_error(error: Exception) -> str:
    """Return the message of `error`, and the innermost line of the application that caused it."""
    # An invalid declaration raises a TypeError, whose class name would add nothing.
    message = str(error) if type(error) is TypeError else f"{type(error).__name__}: {error}"
    library_directories = [
        Path(__file__).parent,
        *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
    ]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_file() and not any(map(path.is_relative_to, library_directories)):
            return f"{message} ({path.name}, line {frame.lineno})"
    return message
