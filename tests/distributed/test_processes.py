"""`multiprocessing`, and jobs that form with no launcher. Forking keeps these quick."""

import datetime
import json
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

import rillflow as flow
from rillflow import _system, nn
from rillflow import distributed as dist
from rillflow import multiprocessing as mp
from rillflow._comm import job
from rillflow._comm.sockets import rendezvous
from tests.comm.test_launch import free_port, is_running, wait_until
from tests.distributed.jobs import finished, started

pytestmark = pytest.mark.slow
LONG = datetime.timedelta(seconds=60)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fork(function, count=2, **options):
    return mp.start_processes(function, nprocs=count, start_method="fork", **options)


def init(rank, size=2, timeout=LONG):
    dist.init_process_group("gloo", f"file://{Path('store').resolve()}", timeout, size, rank)


def check_job(rank, size):
    assert (dist.get_rank(), flow.env.get_world_size()) == (rank, size)
    for count in 3, 600_001:
        dist.all_reduce(x := flow.arange(count) * (rank + 1))
        assert flow.equal(x, flow.arange(count) * sum(range(1, size + 1)))
    split = flow.arange(6.0).to_global(flow.placement.all("cpu"), flow.sbp.broadcast)
    split = split.to_global(sbp=flow.sbp.split(0)) * 2
    assert split.to_local().tolist() == (flow.arange(6.0) * 2).chunk(size)[rank].tolist()
    assert split.sum().item() == 30


def test_every_standard_name_is_there():
    exec("from rillflow.multiprocessing import *", names := {})
    assert all(names[x] is getattr(multiprocessing, x) for x in multiprocessing.__all__)
    assert names["spawn"] is mp.spawn


@pytest.mark.parametrize("way", ["env", "tcp", "query", "file", "TCPStore", "FileStore"])
def test_ranks_meet_and_meet_again_in_another_order(way):
    port, path = free_port(), Path("store").resolve()

    def run(index):
        options, store = {}, None
        if way == "TCPStore":
            store = dist.PrefixStore("job", dist.TCPStore("127.0.0.1", port, 2, index == 0, LONG))
        elif way == "FileStore":
            store = dist.FileStore(path)
        for rank in index, index, 1 - index:
            options = {"rank": rank, "world_size": 2, "timeout": LONG}
            if way == "env":
                os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
                os.environ.update(RANK=str(options.pop("rank")), WORLD_SIZE="2")
            elif way == "query":
                options = {"init_method": f"tcp://127.0.0.1:{port}?rank={rank}&world_size=2"}
            elif store is None:
                options["init_method"] = (
                    f"file://{path}" if way == "file" else f"tcp://127.0.0.1:{port}"
                )
            dist.init_process_group("gloo", store=store, **options)
            check_job(rank, 2)
            dist.destroy_process_group()
        assert dist.get_world_size() == (2 if way == "env" else 1)

    fork(run)
    assert path.exists() == (way == "FileStore")


def test_a_store_of_the_users_own_class():
    class Folder(dist.Store):
        def set(self, key, value):
            Path(str(os.getpid())).write_bytes(value)
            os.replace(str(os.getpid()), key.replace("/", "-"))

        def get(self, key):
            return Path(key.replace("/", "-")).read_bytes()

        def check(self, keys):
            return all(Path(key.replace("/", "-")).exists() for key in keys)

    def run(rank):
        dist.init_process_group(store=dist.PrefixStore("a", Folder()), rank=rank, world_size=3)
        check_job(rank, 3)

    fork(run, 3)


def test_the_file_of_a_job_that_crashed_does_no_harm():
    def crash(rank):
        init(rank, 3)
        os._exit(0)

    fork(crash, 3)
    assert Path("store").exists()
    fork(lambda rank: (init(rank), check_job(rank, 2)))


def test_ranks_on_two_hosts_use_tcp_and_turn_strangers_away(monkeypatch):
    def run(rank):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        monkeypatch.setattr(_system, "host_identity", lambda: f"host {rank // 2}")
        if rank == 2:
            call = rendezvous.Meeting._call

            def after_strangers(self, other, address, seconds):
                silent.append(socket.create_connection((address["host"], address["port"])))
                with socket.create_connection((address["host"], address["port"])) as wrong:
                    wrong.sendall(rendezvous._PROOF.pack(2, bytes(32)))
                return call(self, other, address, seconds)

            silent = []
            monkeypatch.setattr(rendezvous.Meeting, "_call", after_strangers)
        init(rank, 3)
        families = {other: x.family for other, x in job._mesh()._connections.items()}
        assert all((x == socket.AF_INET) == (2 in (rank, other)) for other, x in families.items())
        assert flow.env.get_local_rank() == rank % 2
        check_job(rank, 3)

    if sys.platform != "linux":
        pytest.skip("it needs local sockets")
    fork(run, 3)


def test_a_store_on_loopback_admits_no_other_host():
    def run(_):
        store = dist.TCPStore("127.0.0.1", 0, None, True)
        store.set("rillflow/hello/1", json.dumps(["nonce", "elsewhere", 2]))
        with pytest.raises(dist.DistStoreError, match="a rank says it is on another"):
            dist.init_process_group(store=store, rank=0, world_size=2, timeout=LONG)

    fork(run, 1)


def test_a_rank_that_never_comes_and_one_that_disagrees():
    with pytest.raises(mp.ProcessRaisedException, match=r"waited 0\.1 s for the ranks \[1\]"):
        fork(lambda rank: init(rank, 2, datetime.timedelta(seconds=0.1)), 1)
    with pytest.raises(mp.ProcessRaisedException, match="world_size is 3 on rank 1, but 2"):
        fork(lambda rank: init(rank, 2 + rank))


def test_a_rank_that_is_killed_is_noticed_though_its_worker_lives():
    def run(rank):
        init(rank)
        if rank:
            if not os.fork():
                wait_until(Path("noticed").exists, 60)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        for call in lambda: dist.recv(flow.ones(1)), lambda: dist.all_reduce(flow.ones(10**6)):
            with pytest.raises(dist.DistBackendError, match="rank 1 ended without taking part"):
                call()
        Path("noticed").touch()

    ranks = [mp.get_context("fork").Process(target=run, args=(rank,)) for rank in range(2)]
    [x.start() for x in ranks], [x.join() for x in ranks]
    assert [x.exitcode for x in ranks] == [0, -signal.SIGKILL]


@pytest.mark.parametrize(
    ("code", "kind", "fields"),
    [
        ("raise KeyError('no luck')", mp.ProcessRaisedException, {}),
        ("sys.exit(3)", mp.ProcessExitedException, {"exit_code": 3, "signal_name": None}),
        ("os.kill(os.getpid(), 9)", mp.ProcessExitedException, {"signal_name": "SIGKILL"}),
    ],
)
def test_spawn_raises_the_cause_of_a_failure_and_ends_the_others(code, kind, fields):
    def run(rank):
        init(rank, 3)
        try:
            exec(["dist.recv(flow.ones(1), 1)", code, "time.sleep(600)"][rank])
        finally:
            dist.destroy_process_group()

    context = fork(run, 3, join=False)
    with pytest.raises(kind) as caught:
        while not context.join():
            pass
    error = pickle.loads(pickle.dumps(caught.value))
    assert vars(error).items() >= (fields | {"error_index": 1, "pid": context.pids()[1]}).items()
    assert fields or "KeyError: 'no luck'" in str(error)
    assert not any(x.is_alive() for x in context.processes)


def test_join_with_a_timeout_and_a_process_that_ignores_requests():
    def run(index):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path(f"ready{index}").touch()
        wait_until(Path("go").exists, 60)
        time.sleep(600 * index)
        raise ValueError("x" * 10**6)

    context = fork(run, join=False)
    assert context.join(0.01) is False
    wait_until(Path("ready1").exists, 60)
    Path("go").touch()
    with pytest.raises(mp.ProcessRaisedException, match="xxx"):
        context.join(grace_period=0.05)
    assert context.processes[1].exitcode == -signal.SIGKILL


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_processes_end_with_their_parent():
    def parent():
        Path("pids").write_text(json.dumps(fork(lambda _: time.sleep(600), join=False).pids()))
        os.kill(os.getpid(), signal.SIGKILL)

    (process := mp.get_context("fork").Process(target=parent)).start()
    process.join()
    wait_until(lambda: not any(map(is_running, json.loads(Path("pids").read_text()))), 10)


def test_under_file_system_a_sender_need_not_outlive_its_tensor():
    def run(_):
        assert mp.get_sharing_strategy() == "file_descriptor"
        mp.set_sharing_strategy("file_system")
        queue, folder = mp.get_context("fork").SimpleQueue(), multiprocessing.util.get_temp_dir()
        fork(lambda index: queue.put(flow.full((3,), index).share_memory_()))
        received = [queue.get(), queue.get()]
        assert sorted(x.tolist() for x in received) == [[0] * 3, [1] * 3]
        queue.put(received[0])
        fork(lambda _: queue.get().fill_(7), 1)
        assert received[0].tolist() == [7] * 3 and os.listdir(folder)

    fork(run, 1)
    with pytest.raises(ValueError, match="file_descriptor"):
        mp.set_sharing_strategy("pigeon")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rank": 0, "world_size": 2}, ValueError, "MASTER_ADDR is not set"),
        ({"world_size": 2}, ValueError, "rank must be given"),
        ({"rank": 2, "world_size": 2}, ValueError, "got rank 2 of 2"),
        ({"init_method": "http://localhost"}, ValueError, "must start with env://"),
        ({"init_method": "tcp://localhost"}, ValueError, "tcp://HOST:PORT"),
        ({"init_method": "file://name"}, ValueError, "absolute path"),
        ({"init_method": "env://", "store": dist.HashStore()}, ValueError, "only one of"),
        ({"store": {}}, TypeError, "store must be a Store"),
    ],
)
def test_bad_arguments(options, error, message, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(error, match=message):
        dist.init_process_group("gloo", **options)
    assert not dist.is_initialized() and dist.get_world_size() == 1


def test_data_parallel_calls_its_module():
    model, x = nn.DataParallel(layer := nn.Linear(3, 2), device_ids=[0, 1]), flow.randn(4, 3)
    assert flow.equal(model(input=x), layer(x)) and model.module is layer
    assert flow.equal(nn.parallel.data_parallel(layer, x), layer(x))


SPAWNING = """
import pathlib, sys, torch, torch.distributed as dist, torch.multiprocessing as mp

def train(rank, url, gradient):
    dist.init_process_group("gloo", url, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.full((1,), rank * 4.0)).backward()
    gradient[rank] = model.module.weight.grad.item()
    assert "mpi4py" not in sys.modules

if __name__ == "__main__":
    mp.spawn(train, (pathlib.Path("store").resolve().as_uri(), found := torch.zeros(2)), 2)
    print(found.tolist())
"""


def test_a_pytorch_script_that_spawns_its_ranks():
    Path("script.py").write_text(SPAWNING)
    with started(sys.executable, "-m", "rillflow", "run", "script.py") as process:
        ended = finished(process)
    assert (ended.stdout, ended.stderr) == ("[2.0, 2.0]\n", "")
