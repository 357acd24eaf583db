"""The launcher: what ranks are told, and how a job ends, on one host and on several."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from rillflow import _cores, mock_torch
from rillflow._comm.launcher import links
from rillflow._core import dialect
from rillflow.distributed.launch import main
from tests.distributed.jobs import LAUNCH, finished, launch, started

pytestmark = pytest.mark.slow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

MPIEXEC = Path(sys.executable).with_name("mpiexec")
ENDING_SECONDS = 10

DDP_SCRIPT = """
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data.distributed import DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
x = torch.linspace(-1, 1, 16).unsqueeze(1)
data = TensorDataset(x, 3 * x + 1)
loader = DataLoader(data, 2, sampler=(sampler := DistributedSampler(data)))
model = DDP(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
for epoch in range(30):
    sampler.set_epoch(epoch)
    for inputs, targets in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
dist.all_reduce(total := model.module.weight.detach().clone(), op=dist.ReduceOp.SUM)
if dist.get_rank() == 0:
    print(torch.__name__, f"{total.item():.2f} {model.module.bias.item():.2f}")
dist.destroy_process_group()
"""

# Each rank leaves a worker of its own, and notes both process ids. Then the last one fails.
FAILING_SCRIPT = """
import os, pathlib, signal, subprocess, sys, time
import rillflow as flow

rank, last = flow.env.get_rank(), flow.env.get_world_size() - 1
worker = subprocess.Popen(["sleep", "600"])
pathlib.Path(f"{rank}.pids").write_text(f"{os.getpid()} {worker.pid}")
flow.comm.barrier()
if rank == last:
    pathlib.Path("failing").touch()
    exec(sys.argv[1])
flow.comm.all_reduce(flow.ones(2))
"""
RAISE = "raise ValueError('no luck')"
MEETING, STALL = "flow.comm.barrier()", "time.sleep(600)"

# Shell programs start much sooner than Python does, and can speak to the launcher as MPI would.
SHELL = "--no_python", "bash", "-c"
WAITING = "echo $$ > $RANK.pids; touch failing; until [ -e go ]; do sleep 0.05; done"
INIT = "echo cmd=init >&$PMI_FD"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(text):
    Path("script.py").write_text(textwrap.dedent(text))
    return "script.py"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def noted_processes():
    return [path.read_text().split() for path in sorted(Path().glob("*.pids"))]


def ended(launchers):
    """Once the last rank is failing: the launchers' failures, which must leave no process."""
    wait_until(Path("failing").exists, 120)
    jobs = [finished(launcher, ENDING_SECONDS) for launcher in launchers]
    wait_until(lambda: not any(is_running(pid) for pair in noted_processes() for pid in pair), 2)
    assert all(job.returncode == 1 for job in jobs)
    return [job.stderr.splitlines()[-1] for job in jobs]


@contextlib.contextmanager
def hosts(*command, prefixes=((), ()), address="127.0.0.1", port=None):
    """A launcher for each host. Without prefixes that isolate them, they share this one."""
    port = port or free_port()
    flags = "--nnodes", len(prefixes), "--master_addr", address, "--master_port", port
    loopback = {} if any(prefixes) else {"FI_TCP_IFACE": "lo", "UCX_NET_DEVICES": "lo"}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                started(*prefix, *LAUNCH, *flags, "--node_rank", node, *command, env=loopback)
            )
            for node, prefix in enumerate(prefixes)
        ]


def run(*arguments):
    """A launcher in this process."""
    return main(list(map(str, arguments)))


def test_ranks_learn_their_place_from_the_environment(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", "9")
    monkeypatch.setenv("PMIX_RANK", "9")
    names = "$MASTER_ADDR $MASTER_PORT $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $LOCAL_RANK"
    dump = f"echo $0 $@ {names} $PMIX_RANK $OMPI_COMM_WORLD_LOCAL_RANK > $RANK"
    with hosts(
        "--nproc-per-node", 2, *SHELL, dump, "--nnodes", "x", port=(port := free_port())
    ) as x:
        assert [finished(launcher).returncode for launcher in x] == [0, 0]
    for rank in range(4):
        place = f"127.0.0.1 {port} 4 2 {rank // 2} {rank % 2}"
        assert Path(str(rank)).read_text() == f"--nnodes x {place}\n"


@pytest.mark.parametrize("given", [None, "5"])
def test_ranks_share_the_cores_and_can_write_to_files(given, monkeypatch, capfd):
    monkeypatch.setenv("OMP_NUM_THREADS", str(given))
    if not given:
        monkeypatch.delenv("OMP_NUM_THREADS")
    flags = "--nproc_per_node 2 --redirect_stdout_and_stderr --logdir logs"
    assert run(*flags.split(), *SHELL, "echo $OMP_NUM_THREADS; echo rank $RANK >&2") == 0
    assert capfd.readouterr() == ("", "")
    assert int(Path("logs/local_rank_0/stdout").read_text()) == int(
        given or max(1, _cores.available() // 2)
    )
    assert Path("logs/local_rank_1/stderr").read_text() == "rank 1\n"


@pytest.mark.parametrize(
    "flags",
    [
        "--nproc_per_node 0", "--node_rank 1", "--master_port 70000", "--timeout x",
        "-m --no_python", "--standalone --nnodes 2", "--no_python",
    ],
)  # fmt: skip
def test_bad_flags(flags, capsys):
    with dialect.selected("torch"), pytest.raises(SystemExit, match="2"):
        main([*flags.split(), "script.py"])
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("package", "line", "expected"),
    [
        ("torch", "script.py x", "script.py --local-rank=N x"),
        ("torch", "-m package x", "-m package --local-rank=N x"),
        ("torch", "--use-env script.py x", "script.py x"),
        ("torch", "--use_env script.py x", "script.py x"),
        ("torch", "-m rillflow run -m it x", "-m rillflow run -m it --local-rank=N x"),
        ("torch", "-m rillflow train pets", "-m rillflow train pets"),
        ("oneflow", "script.py x", "script.py x"),
        ("rillflow", "script.py x", "script.py x"),
        ("rillflow", "-m rillflow run -m it x", "-m rillflow run --local-rank=N -m it x"),
        ("rillflow", "--use_env -m rillflow run script.py x", "-m rillflow run script.py x"),
    ],
)
def test_who_gets_the_local_rank_as_an_argument(package, line, expected, monkeypatch):
    (python := Path("python").resolve()).write_text('#!/bin/sh\necho "$@" > $RANK')
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    with dialect.selected(package):
        assert run("--nproc_per_node=2", *line.split()) == 0
    for rank in "01":
        assert Path(rank).read_text().endswith(f" {expected.replace('N', rank)}\n")


def test_a_script_gets_the_local_rank_wherever_it_declares_the_flag():
    Path("options.py").write_text(
        "import argparse\n"
        "def parsed(*flags, **details):\n"
        "    parser = argparse.ArgumentParser()\n"
        "    parser.add_argument('word'), parser.add_argument(*flags, **details)\n"
        "    return list(vars(parser.parse_args()).values())\n"
    )
    name = script("""
        import os, pathlib
        from options import parsed
        found = parsed("--local_rank", type=int, default=-1)
        import torch
        found += parsed("--local-rank", required=True) + parsed("--other")
        found += parsed("--local_rank", action="store_true")
        pathlib.Path(os.environ["RANK"]).write_text(str(found))
    """)
    assert run("--nproc_per_node=2", "-m", "rillflow", "run", name, "x") == 0
    for rank in 0, 1:
        expected = ["x", rank, "x", str(rank), "x", None, "x", False]
        assert Path(str(rank)).read_text() == str(expected)


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("-m torch.distributed.launch", "['--local-rank=0', 'x']"),
        ("-m rillflow run -m torch.distributed.launch", "['--local-rank=0', 'x']"),
        ("-m oneflow.distributed.launch", "['x']"),
    ],
)
def test_the_name_that_starts_the_launcher_counts(start, expected):
    command = sys.executable, *start.split(), script("import sys; print(sys.argv[1:])"), "x"
    with mock_torch.enable(), started(*command) as launcher:
        assert finished(launcher).stdout == f"{expected}\n"


def test_a_program_that_cannot_start(capfd):
    assert run("--no_python", "./missing") == 1
    assert "cannot start a rank" in capfd.readouterr().err


def test_a_port_that_is_taken(capfd):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert run("--nnodes", 2, "--master_port", server.getsockname()[1], script("")) == 1
    assert "cannot listen at 127.0.0.1" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "address", "listens_at"),
    [
        ("first", "127.0.1.1", None),
        ("first.example", "::1", None),
        ("first", "192.0.2.1", "first"),
        ("localhost", "127.0.0.1", "localhost"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
    ],
)
def test_a_host_listens_where_others_reach_it(name, address, listens_at, monkeypatch, capfd):
    async def start_server(serve, host, port):
        raise OSError(0, f"asked for {host}")

    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (address, 0))])
    monkeypatch.setattr(asyncio, "start_server", start_server)
    assert run("--nnodes", 2, "--master_addr", name, script("")) == 1
    assert capfd.readouterr().err.endswith(f"asked for {listens_at}\n")


def test_an_unchanged_pytorch_script():
    job = launch("--nproc_per_node", 2, "-m", "rillflow", "run", script(DDP_SCRIPT))
    assert (job.returncode, job.stdout, job.stderr) == (0, "rillflow 6.00 1.00\n", "")


def test_plain_mpiexec():
    program = "import rillflow as f; f.comm.all_reduce(x := f.ones(1)); print(int(x), end='')"
    with started(MPIEXEC, "-n", 2, sys.executable, "-c", program) as process:
        job = finished(process)
    assert (job.returncode, job.stdout) == (0, "22")


def test_an_exception_ends_a_job_of_mpiexec():
    failing = script(FAILING_SCRIPT.replace('"600"', '"0"'))
    with started(MPIEXEC, "-n", 2, sys.executable, failing, RAISE) as process:
        wait_until(Path("failing").exists, 120)
        job = finished(process, ENDING_SECONDS)
    assert job.returncode and "ValueError: no luck" in job.stderr


def test_ranks_without_a_launcher_say_what_they_lack():
    program = "import rillflow; rillflow.comm.barrier()"
    with started(sys.executable, "-c", program, env={"WORLD_SIZE": "2", "RANK": "0"}) as process:
        assert "MASTER_ADDR is not set" in finished(process).stderr


def test_one_process_needs_no_mpi():
    program = "import sys; sys.modules['mpi4py'] = None; from rillflow._cli import main; main()"
    with started(sys.executable, "-c", program, "run", script(DDP_SCRIPT)) as process:
        assert finished(process).stdout == "rillflow 3.00 1.00\n"


def listening_addresses(pids):
    """In the kernel's hexadecimal."""
    links = {os.readlink(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links
    }


@on_linux
def test_a_launcher_on_one_host_has_no_port_and_its_ranks_none_beyond_loopback():
    with started(*LAUNCH, "--nproc_per_node", 2, script(FAILING_SCRIPT), STALL) as launcher:
        wait_until(Path("failing").exists, 120)
        own = listening_addresses([launcher.pid])
        found = listening_addresses([pids[0] for pids in noted_processes()])
        launcher.send_signal(signal.SIGINT)
        assert "stopped by SIGINT" in ended([launcher])[0]
    assert not own and found <= {"0100007F", "00000000000000000000000001000000"}


@on_linux
def test_ranks_on_every_host_get_time_to_save_when_the_job_is_asked_to_end():
    saving = f"trap 'sleep 2.3; touch saved$RANK; exit' TERM; {WAITING}"
    with hosts(*SHELL, saving) as launchers:
        wait_until(lambda: len(noted_processes()) == 2, 120)
        launchers[1].terminate()
        assert all("node 1 was stopped by SIGTERM" in failure for failure in ended(launchers))
    assert Path("saved0").exists() and Path("saved1").exists()


def test_a_hang_up_does_not_end_a_job_under_nohup():
    with started("nohup", *LAUNCH, *SHELL, "kill -HUP $PPID $$; sleep 0.1") as launcher:
        assert finished(launcher).returncode == 0


@on_linux
@pytest.mark.parametrize(
    ("code", "message"),
    [
        (RAISE, "rank 1 exited with status 1.*ValueError: no luck"),
        ("sys.exit(0)", "all_reduce: rank 1 ended without taking part"),
    ],
)
def test_a_failing_script_ends_the_job_on_every_host(code, message):
    with hosts(script(FAILING_SCRIPT), code) as launchers:
        for failure in ended(launchers):
            assert re.search(message, failure), failure


@on_linux
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("exit 3", "rank 1 exited with status 3"),
        ("kill -KILL $$", "rank 1 was killed by SIGKILL"),
        (f"{INIT}; read <&$PMI_FD; exit", "rank 1 exited early"),
    ],
)
def test_a_rank_that_dies_ends_the_job_and_its_workers(code, message, capfd):
    last = f"until [ -s 0.pids ]; do sleep 0.01; done; {code}"
    program = f"sleep 600 & echo $$ $! > $RANK.pids; [ $RANK = 0 ] && wait; {last}"
    assert run("--nproc_per_node", 2, *SHELL, program) == 1 and message in capfd.readouterr().err
    wait_until(lambda: not any(is_running(pid) for pair in noted_processes() for pid in pair), 10)


@pytest.mark.parametrize(
    ("other", "message"), [("exit", "rank 1 exited early"), ("sleep 600", "[1] kept the others")]
)
def test_a_rank_that_never_meets_the_others(other, message, capfd):
    program = f"if [ $RANK = 1 ]; then {other}; fi; {INIT}; sleep 600"
    assert run("--nproc_per_node", 2, "--timeout", 60 if other == "exit" else 0.1, *SHELL, program)
    assert message in capfd.readouterr().err


@on_linux
def test_a_rank_that_stalls_gives_a_timeout():
    hurry = f"{MEETING}; os.environ['RILLFLOW_TIMEOUT'] = '0.2'"
    stalling = script(FAILING_SCRIPT.replace(MEETING, hurry))
    with started(*LAUNCH, "--nproc_per_node", 2, stalling, STALL) as launcher:
        assert "all_reduce: waited 0.2 s for the ranks [1]" in ended([launcher])[0]


@on_linux
@pytest.mark.parametrize("lost", [0, 1])
def test_a_launcher_that_is_killed_ends_the_job(lost):
    with hosts(*SHELL, WAITING) as launchers:
        wait_until(Path("failing").exists, 120)
        launchers[lost].kill()
        assert f"node {lost} was lost" in ended([launchers[1 - lost]])[0]


@pytest.mark.parametrize(
    ("node", "message"), [(0, "the nodes [1] did not arrive"), (1, "node 0 did not answer")]
)
def test_a_host_that_never_arrives(node, message, capfd):
    flags = f"--nnodes 2 --node_rank {node} --master_port {free_port()} --timeout 0.1"
    assert run(*flags.split(), script("")) == 1
    assert re.search(f"{re.escape(message)}.* within 0.1 s", capfd.readouterr().err)


def test_strangers_and_other_jobs_are_turned_away_and_the_job_goes_on(capfd):
    address = "127.0.0.1", free_port()
    flags = "--master_port", address[1], "--nnodes", 2, "--node_rank"

    def intrude():
        for line in (
            b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff=\n", b"x" * 2**17, b"cmd=node\n",
            b"cmd=rank number=0\ncmd=abort\n", b"cmd=failed failure=x grace=0\n",
            b"cmd=node job=bash number=7 nodes=2 per_node=1\n",
            b"cmd=node job=bash number=0 nodes=2 per_node=1\n",
        ):  # fmt: skip
            with socket.create_connection(address) as other, contextlib.suppress(ConnectionError):
                other.sendall(line)
        for command, refusal in [
            (("--nproc_per_node", 2, *SHELL, "true"), "node 1 differs"),
            (("--nnodes", 3, "--node_rank", 2, *SHELL, "true"), "node 2 differs"),
            (("other.py",), "node 1 runs 'other.py'"),
            (("--rdzv-id", "other", *SHELL, "true"), "node 1 runs 'other'"),
        ]:
            assert run(*flags, 1, *command) == 1 and refusal in capfd.readouterr().err

    with started(*LAUNCH, *flags, 0, *SHELL, WAITING) as first:
        assert run(*flags, 1, "waits_for_the_port.py") == 1
        intrude()
        with started(*LAUNCH, *flags, 1, *SHELL, WAITING) as second:
            wait_until(Path("failing").exists, 120)
            intrude()
            assert run(*flags, 1, *SHELL, "true") == 1 and "not free" in capfd.readouterr().err
            with socket.create_connection(address):
                Path("go").touch()
                assert [finished(x).returncode for x in (first, second)] == [0, 0]


def test_a_host_may_leave_and_come_again_before_the_start():
    address = "127.0.0.1", free_port()
    flags = "--master_port", address[1], "--nnodes", 3, "--node_rank"
    with started(*LAUNCH, *flags, 0, *SHELL, "true") as first:
        assert run(*flags, 1, "waits_for_the_port.py") == 1
        with socket.create_connection(address) as early, early.makefile() as answers:
            early.sendall(b"cmd=node job=bash number=1 nodes=3 per_node=1\n")
            early.shutdown(socket.SHUT_WR)
            assert answers.readlines()[0] == "cmd=welcome number=1\n"
        with started(*LAUNCH, *flags, 2, *SHELL, "true") as last:
            assert run(*flags, 1, *SHELL, "true") == 0
            assert [finished(x).returncode for x in (first, last)] == [0, 0]


@pytest.mark.parametrize(("timeout", "survives"), [(1800, True), (100, False)])
def test_a_link_bears_silence_up_to_the_timeout(timeout, survives, monkeypatch):
    """Time passes at once here, and the other end wakes after 1000 s of it."""
    ends, clock, sleep = socket.socketpair(), [], asyncio.sleep

    async def pass_time(seconds):
        clock.append(seconds)
        if sum(clock) == 1000:
            ends[1].sendall(b"cmd=awake\n")
        await sleep(0)

    async def listen():
        link = links.Link(*await asyncio.open_connection(sock=ends[0]))
        with contextlib.closing(link), ends[1]:
            link.keep_alive(timeout)
            return await anext(link.messages(), None)

    monkeypatch.setattr(asyncio, "sleep", pass_time)
    assert asyncio.run(listen()) == ({"cmd": "awake"} if survives else None)
    assert sum(clock) > min(timeout, 999)


@on_linux
def test_a_pause_of_all_hosts_does_not_count_and_one_beyond_the_timeout_ends_the_job(capfd):
    flags = "--master_port", free_port(), "--nnodes", 2, "--node_rank"
    pause = "kill -STOP $PPID; sleep 1.8; kill -CONT $PPID; sleep 0.1"
    stop = "until [ -e on1 ]; do sleep 0.05; done; kill -STOP $PPID"
    program = f"{pause}; touch on$RANK; [ $RANK = 1 ] || {{ {stop}; }}; sleep 600"
    with started(*LAUNCH, *flags, 0, *SHELL, program) as first:
        assert run(*flags, 1, "waits_for_the_port.py") == 1
        with started(*LAUNCH, "--timeout", 0.6, *flags, 1, *SHELL, program) as second:
            assert "node 0 was lost" in finished(second).stderr
        first.send_signal(signal.SIGCONT)
        assert "node 1 was lost" in finished(first).stderr
    assert Path("on0").exists() and Path("on1").exists()


@on_linux
def test_a_job_runs_and_ends_while_nobody_reads_its_stderr():
    flood = "head -c 1000000 /dev/zero >&2; echo >&2; echo why >&2; touch failing"
    program = f"echo $$ > $RANK.pids; [ $RANK = 1 ] && exec sleep 600; {flood}; exit 3"
    with hosts(*SHELL, program) as (unread, other):
        assert ended([other])[0].endswith("rank 0 exited with status 3; its last words: why")
        assert finished(unread).stderr.startswith("\0" * 10**6 + "\nwhy\n")


def test_a_rank_waits_for_a_reader_that_is_far_behind_and_nothing_is_lost():
    program = "head -c 15000000 /dev/zero >&2; echo half; head -c 9000000 /dev/zero >&2; touch all"
    with started(*LAUNCH, *SHELL, program) as launcher:
        assert launcher.stdout.readline() == "half\n"
        time.sleep(0.2)
        assert not Path("all").exists()
        job = finished(launcher)
    assert (job.returncode, len(job.stderr)) == (0, 24_000_000)


def test_a_job_outlives_the_reader_of_its_stderr():
    with started(*LAUNCH, *SHELL, "head -c 1000000 /dev/zero >&2 && echo done") as launcher:
        launcher.stderr.close()
        assert (launcher.stdout.read(), launcher.wait()) == ("done\n", 0)


@pytest.fixture
def namespaces():
    """Two network namespaces with a cable between them, and the prefix that enters each."""
    names = [f"rillflow-{os.getpid()}-{node}" for node in range(2)]

    def ip(line):
        return subprocess.run(["ip", *line.split()], capture_output=True, text=True, check=True)

    if not shutil.which("ip"):
        pytest.skip("network namespaces need the `ip` command")
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        for node, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{node + 1}/24 dev cable")
            for link in "lo", "cable":
                ip(f"-n {name} link set {link} up")
        yield [("ip", "netns", "exec", name) for name in names]


def test_training_across_two_hosts(namespaces):
    command = "--nproc_per_node", 2, "-m", "rillflow", "run", script(DDP_SCRIPT)
    with hosts("--timeout", 60, *command, prefixes=namespaces, address="192.0.2.1") as launchers:
        jobs = [finished(launcher) for launcher in launchers]
    assert [(job.returncode, job.stderr) for job in jobs] == [(0, "")] * 2
    assert jobs[0].stdout == "rillflow 12.00 1.00\n"


def test_a_cut_cable_ends_the_job_on_both_hosts(namespaces):
    command = "--timeout", 5, *SHELL, WAITING
    with hosts(*command, prefixes=namespaces, address="192.0.2.1") as launchers:
        wait_until(Path("failing").exists, 120)
        subprocess.run([*namespaces[1], *["ip", "link", "set", "cable", "down"]], check=True)
        assert all("was lost" in failure for failure in ended(launchers))
