import email
import re
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from rillflow import _extras

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("dist"))
    (path,) = WheelBuilder(str(ROOT)).build(directory=folder, versions=["standard"])
    with zipfile.ZipFile(path) as archive:
        yield archive


def information(wheel, name):
    (path,) = (x for x in wheel.namelist() if x.endswith(f".dist-info/{name}"))
    return wheel.read(path).decode()


def test_it_is_the_whole_package_and_only_python(wheel):
    assert wheel.filename.endswith("-py3-none-any.whl")
    source = ROOT / "src"
    wanted = {x.relative_to(source).as_posix() for p in ("*.py", "*.pyi") for x in source.rglob(p)}
    wanted |= {"rillflow/py.typed", "rillflow/mock_torch/_index.txt.gz"}
    assert {x for x in wheel.namelist() if ".dist-info" not in x} == wanted
    assert "rillflow = rillflow._cli:main" in information(wheel, "entry_points.txt")


def test_only_development_needs_pytorch(wheel):
    needs = email.message_from_string(information(wheel, "METADATA")).get_all("Requires-Dist")
    assert all(x.endswith("extra == 'dev'") for x in needs if re.match("torch|oneflow", x))


def test_info_tries_every_extra_for_users(wheel):
    extras = email.message_from_string(information(wheel, "METADATA")).get_all("Provides-Extra")
    assert set(extras) - {"dev", "docs", "peers"} == set(_extras.NAMES)
