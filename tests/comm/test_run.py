"""The command line of `torchrun`."""

import os
import signal
import sys
from pathlib import Path

import pytest

import rillflow as flow
from rillflow import distributed as dist
from rillflow.distributed import run
from rillflow.distributed.elastic.multiprocessing.api import SignalException
from rillflow.distributed.elastic.multiprocessing.errors import ChildFailedError
from rillflow.distributed.launcher import LaunchConfig, elastic_launch
from tests.comm.test_launch import SHELL, free_port, in_empty_folder, script  # noqa: F401
from tests.distributed.jobs import finished, started

pytestmark = pytest.mark.slow
RUN = sys.executable, "-m", "rillflow.distributed.run"


def torchrun(flags, program):
    run.run(run.parse_args([*flags.split(), *SHELL, program]))


def test_ranks_get_torchruns_variables(monkeypatch):
    monkeypatch.setenv("PET_NPROC_PER_NODE", "2")
    names = "$LOCAL_RANK $WORLD_SIZE $ROLE_RANK $ROLE_NAME $TORCHELASTIC_RUN_ID $MASTER_PORT"
    torchrun("--nnodes 1:1 --rdzv-id job --master_port 1234", f"echo $# {names} > $RANK")
    assert Path("1").read_text() == "0 1 2 1 default job 1234\n"


def test_restarts():
    program = "echo $TORCHELASTIC_RESTART_COUNT >> tries; [ $TORCHELASTIC_RESTART_COUNT = 2 ]"
    with pytest.raises(ChildFailedError, match="rank 0 exited with status 1"):
        torchrun("--standalone --max-restarts 1", program)
    torchrun("--standalone --max-restarts 5", program)
    assert Path("tries").read_text().split() == list("01012")


def test_redirects_tee_and_filter(capfd):
    flags = "--nproc-per-node 3 --log-dir logs --redirects 0:1 --tee 1:3 --local-ranks-filter 0,1"
    torchrun(flags, "echo out$RANK; echo err$RANK >&2")
    out, err = capfd.readouterr()
    assert (out, sorted(x for x in err.split() if x[:3] == "err")) == ("out1\n", ["err0", "err1"])
    files = {x.parts[-2:]: x.read_text() for x in Path("logs").glob("*/attempt_0/*/*")}
    assert files == {
        ("0", "stdout.log"): "out0\n", ("1", "stdout.log"): "out1\n", ("1", "stderr.log"): "err1\n"
    }  # fmt: skip


@pytest.mark.parametrize(
    "flags",
    [
        "--nnodes 1:4", "--nproc-per-node gpu", "--rdzv-backend etcd", "--node-rank 1", "--tee 7",
        "--rdzv-conf x=1", "--standalone --nnodes 2", "--module --no-python",
    ],
)  # fmt: skip
def test_bad_flags(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        run.main([*flags.split(), "script.py"])
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(("option", "seconds"), [("join_timeout=5", 5), ("read_timeout=5", 700)])
def test_a_limit_for_meeting_does_not_limit_collectives(option, seconds, monkeypatch):
    monkeypatch.setenv("RILLFLOW_TIMEOUT", "700")
    (settings,) = run._attempts(run.parse_args(["--rdzv-conf", option, "script.py"]))
    assert settings.timeout == seconds
    assert float(settings.environment(0, 0)["RILLFLOW_TIMEOUT"]) == 700


def test_hosts_are_numbered_as_they_arrive():
    flags = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()}"
    with started(*RUN, *flags.split(), *SHELL, program := "echo $GROUP_RANK > $RANK") as other:
        torchrun(flags, program)
        assert finished(other).returncode == 0
    assert [Path(rank).read_text() for rank in "01"] == ["0\n", "1\n"]


@pytest.mark.repetition
def test_a_job_without_mpi():
    name = script("""
        import pathlib, sys
        sys.modules["mpi4py"] = None
        import rillflow as flow
        flow.distributed.init_process_group()
        flow.comm.all_reduce(x := flow.ones(1))
        pathlib.Path(str(flow.env.get_rank())).write_text(str(x.item()))
    """)
    run.main(["--nproc-per-node=2", name])
    assert Path("0").read_text() == Path("1").read_text() == "2.0"


def test_a_signal_ends_the_job_without_a_restart():
    with pytest.raises(SignalException) as caught:
        torchrun("--max-restarts 3", "echo once >> tries; kill -TERM $PPID; sleep 600")
    assert caught.value.sigval == signal.SIGTERM and Path("tries").read_text() == "once\n"


def test_elastic_launch_of_a_function():
    def total(amount):
        dist.init_process_group()
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
        dist.all_reduce(x := flow.tensor(amount + dist.get_rank()))
        return x.item() + int(os.environ["LOCAL_RANK"])

    config = LaunchConfig(1, 1, 2, rdzv_backend="c10d", start_method="fork", max_restarts=1)
    assert elastic_launch(config, total)(10) == {0: 21, 1: 22}
    config.max_restarts = 0
    with pytest.raises(ChildFailedError, match="AssertionError"):
        elastic_launch(config, total)(10)


def test_a_function_on_one_host_meets_on_loopback():
    config = LaunchConfig(1, 1, 1, rdzv_endpoint="node.invalid:1234", start_method="fork")
    assert elastic_launch(config, os.getenv)("MASTER_ADDR") == {0: "127.0.0.1"}
