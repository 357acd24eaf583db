"""Meshes, DTensors and sharded models beside PyTorch's. `on_ranks/` has the other tests."""

import contextlib
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests.distributed.jobs import ROOT, finished, launch, started

PROGRAM = ROOT / "tests/distributed/dtensor_program.py"


def differences(ours, theirs, path=""):
    if isinstance(theirs, dict) and isinstance(ours, dict) and ours.keys() == theirs.keys():
        return [x for key in theirs for x in differences(ours[key], theirs[key], f"{path}/{key}")]
    if isinstance(theirs, list) and isinstance(ours, list) and len(ours) == len(theirs):
        return differences(dict(enumerate(ours)), dict(enumerate(theirs)), path)
    if isinstance(theirs, np.ndarray):
        is_same = np.shape(ours) == theirs.shape and np.allclose(ours, theirs, 1e-4, 1e-5)
    else:
        is_same = not isinstance(theirs, dict | list) and ours == theirs
    return [] if is_same else [f"{path}: {ours} != {theirs}"]


def test_differences_are_found():
    value = {"a": [np.ones(2), "x"]}
    assert not differences(value, value)
    for other in [np.ones(1), "x"], [np.zeros(2), "x"], [np.ones(2), "y"], [np.ones(2)]:
        assert differences({"a": other}, value)
    assert differences({}, value)


@pytest.mark.slow
@pytest.mark.repetition
@pytest.mark.parametrize("ranks", [2, 4])
def test_each_rank_sees_what_it_sees_in_pytorch(ranks, tmp_path):
    (ours := tmp_path / "ours").mkdir()
    (theirs := tmp_path / "theirs").mkdir()
    job = launch("--nproc_per_node", ranks, "-m", "rillflow", "run", PROGRAM, ours)
    assert job.returncode == 0, job.stderr
    with contextlib.ExitStack() as stack:
        common = {"WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        processes = [
            stack.enter_context(
                started(sys.executable, PROGRAM, theirs, env=common | {"RANK": str(rank)})
            )
            for rank in range(ranks)
        ]
        for job in map(finished, processes):
            assert job.returncode == 0, job.stderr
    for name in (f"{rank}.pickle" for rank in range(ranks)):
        found = differences(*(pickle.loads((x / name).read_bytes()) for x in (ours, theirs)))
        assert not found, "\n".join(found)


def test_importing_starts_no_job():
    program = (
        "import sys, rillflow as flow\n"
        "from rillflow.distributed import device_mesh, fsdp, tensor\n"
        "from rillflow.distributed.checkpoint import state_dict\n"
        "from rillflow.distributed.tensor import parallel\n"
        "assert not flow.distributed.is_initialized() and 'mpi4py' not in sys.modules\n"
        "spread = flow.ones(2, placement=flow.placement.all('cpu'), sbp=flow.sbp.split(0))\n"
        "for x in flow.ones(2), flow.nn.Linear(1, 1).weight, spread:\n"
        "    assert not isinstance(x, tensor.DTensor) and not hasattr(x, 'placements')\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
