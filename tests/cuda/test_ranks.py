"""Collectives, global tensors and data parallelism on GPUs. `on_ranks.py` has the jobs."""

import contextlib
import copy
import datetime
import sys
import tempfile
import time

import pytest

import rillflow as flow
from rillflow import distributed as dist
from rillflow import nn
from rillflow._comm.launcher.settings import ranks_for
from rillflow._comm.nccl import library
from tests.cuda import headers
from tests.distributed.jobs import ROOT, finished, started
from tests.table.running import assert_close

pytestmark = pytest.mark.usefixtures("gpu")

COLLECTIVES = ["reductions", "collectives", "overlap"]
MODELS = ["resharding", "saving", "data_parallel", "global_training", "meshes", "sharded_state"]
BETWEEN_RANKS = ["messages", "mismatches", "oneflow_takes_the_ranks_gpu"]


@pytest.fixture
def is_real(request):
    return request.config.option.cuda


@pytest.fixture
def job(is_real, tmp_path):
    """It runs some checks, and gives the transports that the ranks report."""

    def run(ranks, checks, backend="nccl", fake="fake"):
        program = "-m", "tests.cuda.on_ranks", "real" if is_real else fake, backend, *checks
        shared = {"SHARED_FOLDER": tempfile.mkdtemp(dir=tmp_path), "WORLD_SIZE": str(ranks)}
        shared |= {"RILLFLOW_TIMEOUT": "120", "OMP_NUM_THREADS": "1"}
        with contextlib.ExitStack() as stack:
            each = (
                started(sys.executable, *program, cwd=ROOT, env=shared | {"RANK": str(rank)})
                for rank in range(ranks)
            )
            ended = [finished(x) for x in list(map(stack.enter_context, each))]
        assert not any(x.returncode for x in ended), "\n".join(x.stderr for x in ended)
        return {word for x in ended for word in x.stdout.split() if word in ("NCCL", "host")}

    return run


def transport(ranks):
    return {"NCCL" if dist.is_nccl_available() and ranks <= flow.cuda.device_count() else "host"}


def test_headers():
    headers.check_module(library, "nccl", "nccl.h", "driver_types.h")
    source = headers.text("nccl.h")
    assert headers.constant(source, "NCCL_UNIQUE_ID_BYTES") == library.NCCL_UNIQUE_ID_BYTES
    assert "ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank)" in source


def test_two_ranks(job):
    assert job(2, ["collectives", "mismatches", "a_rank_ends"]) == transport(2)


@pytest.fixture
def thorough(is_real, full):
    if not (is_real or full):
        pytest.skip("on the fakes it needs --full")


def test_one_rank_over_nccl(thorough, job):
    if not dist.is_nccl_available():
        pytest.skip("NCCL is not installed")
    assert job(1, COLLECTIVES + MODELS) == {"NCCL"}


@pytest.mark.parametrize("ranks", [2, 3])
def test_all_checks(thorough, job, ranks, is_real):
    """The fake has two GPUs, so three ranks go through the host, but for the pairs among them."""
    if is_real and ranks > max(2, flow.cuda.device_count()):
        pytest.skip("two ranks show as much")
    assert job(ranks, COLLECTIVES + BETWEEN_RANKS + MODELS) >= transport(ranks)


@pytest.fixture
def fake(is_real):
    if is_real:
        pytest.skip("it needs the fake")
    from tests.cuda.fake import nccl

    nccl.calls.clear()
    yield nccl
    nccl.faults.asynchronous = 0


@pytest.mark.repetition
def test_the_host_serves_a_shared_gpu_and_gloo(job, fake):
    assert job(2, COLLECTIVES, fake="shared") == job(2, COLLECTIVES, "gloo") == {"host"}


@pytest.mark.repetition
def test_a_rank_that_stalls_in_nccl_is_given_up(job, fake):
    assert job(2, ["a_rank_stalls_in_nccl"]) == {"NCCL"}


@contextlib.contextmanager
def alone(seconds=60):
    limit = datetime.timedelta(seconds=seconds)
    dist.init_process_group("nccl", timeout=limit, device_id=flow.device("cuda", 0))
    try:
        yield flow.arange(3.0).cuda()
    finally:
        dist.destroy_process_group()


def test_one_rank_needs_no_transport(fake):
    x, y = flow.arange(3.0).cuda(), flow.zeros(1, 3, device="cuda")
    dist.all_reduce(x)
    dist.all_gather_into_tensor(y, x, async_op=True).wait()
    assert y.tolist() == [[0, 1, 2]] and set(fake.calls) <= {"ncclGetVersion"}


def test_work_apart_is_ordered_and_keeps_its_memory(fake, monkeypatch):
    from tests.cuda.fake.cupy import Event, Stream

    with alone() as x, monkeypatch.context() as patch:
        waiting, held, wait = [], flow.cuda.memory_allocated(), Stream.wait_event
        patch.setattr(
            Stream, "wait_event", lambda x, event: waiting.append(x.ptr) or wait(x, event)
        )
        patch.setattr(Event, "done", False)
        dist.all_reduce(x)
        waiting.clear()
        work = dist.all_gather([x], x + 1, async_op=True)
        assert fake.streams[-2] == 0 != fake.streams[-1] and waiting == fake.streams[-1:]
        assert not work.is_completed() and flow.cuda.memory_allocated() > held
        assert work.wait() and waiting[1:] == [0]
        patch.setattr(Event, "done", True)
        assert x.tolist() == [1, 2, 3] and flow.cuda.memory_allocated() == held
    assert (fake.calls["ncclCommDestroy"], fake.calls["ncclCommAbort"]) == (1, 0)


@pytest.mark.parametrize(("status", "reason"), [(0, "waited 0.1 s"), (6, "another rank or the")])
def test_the_watchdog_aborts_and_the_program_is_told(fake, monkeypatch, status, reason):
    from tests.cuda.fake.cupy import Event

    with alone(0.1) as x:
        monkeypatch.setattr(Event, "done", False)
        dist.all_reduce(x)
        fake.faults.asynchronous, deadline = status, time.monotonic() + 30
        while not fake.calls["ncclCommAbort"] and time.monotonic() < deadline:
            time.sleep(0.01)
        with pytest.raises(dist.DistBackendError, match=f"results are invalid: .*{reason}"):
            x.tolist()
        with pytest.raises(dist.DistBackendError, match="all_reduce: NCCL cannot be used any more"):
            dist.all_reduce(x)


def test_the_launchers_count_gpus():
    assert ranks_for("gpu") == ranks_for("auto") == flow.cuda.device_count()
    assert ranks_for("3") is None


def test_ddp_checks_its_device_ids():
    with pytest.raises(ValueError, match="device_ids must name only the module's GPU, cuda:0"):
        nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), [0, 0])


def test_data_parallel_shares_a_batch_out():
    if flow.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
            self.second.weight = self.first.weight
            self.register_buffer("shift", flow.ones(3))

        def forward(self, x, *, scale):
            y = self.second(self.first(x) + self.shift) * scale
            return {"y": y, "gpu": flow.tensor(x.get_device(), device=x.device), "none": None}

    reference, x = Tied(), flow.randn(5, 3)
    model = nn.DataParallel(copy.deepcopy(reference), [0, 1])
    found, expected = model(x, scale=2), reference(x, scale=2)["y"]
    assert found["gpu"].tolist() == [0, 1] and found["y"].get_device() == 0
    (found["y"].sum().cpu() + expected.sum()).backward()
    assert_close(found["y"].cpu(), expected)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad.cpu(), theirs.grad)
    assert model(x[:1], scale=2)["y"].shape == (1, 3)
