"""Runs `programs.py` on PyTorch, and on rillflow in an environment that has no PyTorch."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.ecosystem import programs

CASES = [
    *programs.QUICK,
    *(pytest.param(name, marks=pytest.mark.slow) for name in programs.SLOW),
    *(pytest.param(name, marks=[pytest.mark.slow, pytest.mark.hub]) for name in programs.HUB),
]


@pytest.fixture(scope="module")
def folders(request, tmp_path_factory):
    """Each side's results. The libraries take long to import, so one process runs every case."""
    python = request.config.option.ecosystem
    names = [i.callspec.params["name"] for i in request.session.items if i.module is request.module]
    where = (
        "import importlib.util, sysconfig; assert not importlib.util.find_spec('torch');"
        "print(sysconfig.get_path('purelib'))"
    )
    libraries = subprocess.check_output([python, "-c", where], text=True).strip()
    ours, theirs = map(tmp_path_factory.mktemp, ("rillflow", "torch"))
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, programs.__file__, theirs, *names],
        env=environment | {"PYTHONPATH": libraries},
    ) as reference:
        command = [python, "-m", "rillflow", "run", programs.__file__, ours, *names]
        subprocess.run(command, env=environment, check=True)
    assert reference.returncode == 0
    return ours, theirs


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


@pytest.mark.parametrize("name", CASES)
def test_matches_pytorch(name, folders):
    assert_same_arrays(*(results(folder, name) for folder in folders))
