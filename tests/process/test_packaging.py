from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.support.wheels import PACKAGE_DIRECTORIES, build_wheel, copy_source


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_source(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def wheel(source):
    with ZipFile(build_wheel(source)) as archive:
        yield archive


def test_wheel_contains_exactly_the_source_files(source, wheel):
    expected = {
        f"{package_path}/{path.relative_to(source / directory).as_posix()}"
        for directory, package_path in PACKAGE_DIRECTORIES.items()
        for path in (source / directory).rglob("*")
        if path.is_file()
    }
    assert {".py", ".lua", ".toml"} <= {Path(name).suffix for name in expected}
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_wheel_declares_console_script(wheel):
    (entry_points,) = (name for name in wheel.namelist() if name.endswith("/entry_points.txt"))
    assert "\nsalesgraph = salesgraph." in wheel.read(entry_points).decode()
