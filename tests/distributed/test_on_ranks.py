"""Runs the tests in `on_ranks/` as jobs, in which every rank is a pytest process."""

import pytest

from tests.distributed.jobs import ROOT, launch

FOLDER = ROOT / "tests/distributed/on_ranks"


def run_pytest(ranks, logs, *arguments, env=None):
    """What went wrong, or nothing. A rank that only missed a failed one is left out."""
    flags = f"--nproc_per_node {ranks} --timeout 120 --redirect_stdout_and_stderr --logdir".split()
    quiet = ["-x", "-q", "--tb=short", "-p", "no:cacheprovider"]
    job = launch(*flags, logs, "-m", "pytest", *quiet, *arguments, cwd=ROOT, timeout=None, env=env)
    if job.returncode == 0:
        return ""
    reports = [
        f"--- rank {rank}\n"
        + "".join((logs / f"local_rank_{rank}" / name).read_text() for name in ("stdout", "stderr"))
        for rank in range(ranks)
    ]
    causes = [report for report in reports if "ended without taking part" not in report]
    return "\n".join([job.stderr, *(causes or reports)])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.repetition), 4])
def test_on_ranks(ranks, full, pytestconfig, tmp_path):
    options = ["--full"] * full + [f"--family={name}" for name in pytestconfig.option.family]
    if failure := run_pytest(ranks, tmp_path, FOLDER, *options):
        pytest.fail(failure, pytrace=False)


@pytest.mark.slow
@pytest.mark.repetition
def test_on_ranks_without_mpi(tmp_path):
    if failure := run_pytest(3, tmp_path, FOLDER, env={"MPI4PY_LIBMPI": str(tmp_path / "none")}):
        pytest.fail(failure, pytrace=False)


@pytest.mark.slow
def test_a_failure_on_one_rank_ends_the_job_with_that_ranks_report(tmp_path):
    (test := tmp_path / "test_lopsided.py").write_text(
        "import rillflow as flow\n"
        "def test():\n"
        "    flow.comm.barrier()\n"
        "    assert flow.env.get_rank() == 0\n"
        "    flow.comm.barrier()\n"
    )
    failure = run_pytest(2, tmp_path, test, f"--rootdir={tmp_path}")
    assert "--- rank 1" in failure and "assert 1 == 0" in failure
