"""Locate external programs, installing missing ones from conda-forge into .tools/."""

import shutil
import subprocess
import sys
from pathlib import Path

from salesgraph.embedded.conda import InstallError, install_package

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
TOOLS_DIRECTORY = REPOSITORY_ROOT / ".tools"
PEERS_DIRECTORY = REPOSITORY_ROOT / "benchmarks" / "peers"
SALESGRAPH_EXECUTABLE = Path(sys.executable).with_name("salesgraph")
MIN_NODE_VERSION = 26


def ensure_wrk() -> Path:
    """Return the path of the `wrk` executable."""
    return Path(shutil.which("wrk") or _install_package("wrk", "wrk") / "wrk")


def ensure_node() -> Path:
    """Return the directory of `node` and `npm`."""
    node_path = shutil.which("node")
    if node_path and Path(node_path).with_name("npm").exists():
        version = subprocess.check_output([node_path, "--version"], text=True)
        if int(version.lstrip("v").partition(".")[0]) >= MIN_NODE_VERSION:
            return Path(node_path).parent
    # The directory name includes the version, so that an older download is never reused.
    return _install_package(f"node-{MIN_NODE_VERSION}", f"nodejs>={MIN_NODE_VERSION}")


def ensure_postgres() -> Path:
    """Return the directory of `initdb`, `postgres` and `pg_isready`. Debian omits it from PATH."""
    debian_paths = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    initdb_path = shutil.which("initdb") or max(debian_paths, default=None)
    if initdb_path:
        return Path(initdb_path).resolve().parent
    return _install_package("postgresql", "postgresql")


def _install_package(directory_name: str, package_spec: str) -> Path:
    try:
        return install_package(package_spec, TOOLS_DIRECTORY / directory_name)
    except InstallError as error:
        sys.exit(
            f"Could not install {package_spec} from conda-forge: {error}\n"
            "Install it manually and add it to PATH."
        )
