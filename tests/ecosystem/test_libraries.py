"""Runs `programs` on PyTorch, and on rillflow in an environment that has no PyTorch."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.ecosystem import programs

RUNNER = Path(__file__).with_name("run_programs.py")
MARKS = {"QUICK": [], "SLOW": [pytest.mark.slow], "HUB": [pytest.mark.slow, pytest.mark.hub]}
CASES = [
    pytest.param(field, name, marks=MARKS[part], id=f"{field}-{name}")
    for field in programs.fields()
    for part, names in programs.parts(field).items()
    for name in names
]


@pytest.fixture(scope="module")
def folders(request, tmp_path_factory):
    """Gives each side's results for a field. Imports are slow, so one process runs its cases."""
    python = request.config.option.ecosystem
    chosen = [i.callspec.params for i in request.session.items if i.module is request.module]
    where = (
        "import importlib.util, sysconfig; assert not importlib.util.find_spec('torch');"
        "print(sysconfig.get_path('purelib'))"
    )
    libraries = subprocess.check_output([python, "-c", where], text=True).strip()
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), libraries]))

    @functools.cache
    def run(field):
        names = [case["name"] for case in chosen if case["field"] == field]
        ours, theirs = map(tmp_path_factory.mktemp, ("rillflow", "torch"))
        with subprocess.Popen(
            [sys.executable, RUNNER, theirs, field, *names], env=environment | {"PYTHONPATH": path}
        ) as reference:
            command = [python, "-m", "rillflow", "run", RUNNER, ours, field, *names]
            status = subprocess.run(command, env=environment).returncode
        return (ours, theirs), (status, reference.returncode)

    def checked(field):
        both, statuses = run(field)
        assert statuses == (0, 0), "the exit statuses on rillflow and on PyTorch"
        return both

    return checked


def results(folder, name):
    if (failure := folder / f"{name}.txt").exists():
        pytest.fail(f"on {folder.name}:\n{failure.read_text()}", pytrace=False)
    return dict(np.load(folder / f"{name}.npz"))


def assert_same_arrays(ours, theirs):
    assert theirs and ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(ours[key], expected, key, strict=True)
            continue
        bound = 1e-4 * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(
            ours[key], expected, rtol=0, atol=bound, equal_nan=False, err_msg=key, strict=True
        )


@pytest.mark.parametrize(("field", "name"), CASES)
def test_matches_pytorch(field, name, folders):
    assert_same_arrays(*(results(folder, name) for folder in folders(field)))
