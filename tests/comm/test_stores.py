"""Stores, against PyTorch's, and what they do with bad input."""

import datetime
import gc
import os
import pickle
import socket
import stat
import threading

import pytest
import torch

from rillflow import distributed as dist
from rillflow._comm import addresses
from rillflow._comm.stores import store as stores
from rillflow._comm.stores import tcp

SHORT, LONG = datetime.timedelta(seconds=0.03), datetime.timedelta(seconds=30)


@pytest.fixture(params=["hash", "file", "tcp", "prefix"])
def pair(request, tmp_path):
    """Two handles on one store."""
    if request.param == "file":
        return [dist.FileStore(tmp_path / "store", 2) for _ in range(2)]
    if request.param == "tcp":
        master = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        return master, dist.TCPStore("127.0.0.1", master.port, wait_for_workers=False)
    shared = dist.HashStore()
    if request.param == "prefix":
        return [dist.PrefixStore("a", dist.PrefixStore("b", shared)) for _ in range(2)]
    return shared, shared.clone()


def story(first, second):
    first.set("a", "text é")
    first.multi_set(["b", "c"], [b"\0\xff", ""])
    second.append("a", "more")
    first.queue_push("q", "x"), first.queue_push("q", "y")
    return [
        second.get("a"), second.multi_get(["b", "c"]), second.check(["a", "b"]),
        second.check(["a", "z"]), first.add("n", 5), second.add("n", -7), first.get("n"),
        first.compare_set("k", "x", "y"), first.compare_set("k", "", "y"),
        second.compare_set("k", "x", "z"), second.compare_set("k", "y", "z"),
        first.delete_key("b"), second.delete_key("b"), second.queue_len("q"),
        second.queue_pop("q"), first.queue_pop("q"), first.queue_len("q"),
        sorted(set(second.list_keys()) - {"q"}), first.has_extended_api(),
    ]  # fmt: skip


def test_stores_agree_with_pytorchs(pair):
    theirs = torch.distributed.HashStore()
    assert story(*pair) == story(theirs, theirs)


def test_waiting(pair):
    first, second = pair
    first.set_timeout(SHORT)
    for wait in lambda: first.get("late"), lambda: second.wait(["late"], SHORT):
        with pytest.raises(dist.DistStoreError, match=r"after 0\.03 s for .*late"):
            wait()
    with pytest.raises(dist.QueueEmptyError):
        first.queue_pop("q", block=False)
    threading.Timer(0.02, first.set, ("late", "here")).start()
    assert second.get("late") == b"here"


def test_counters_lose_no_count(pair):
    def count(store):
        seen.extend([store.add("n", 1) for _ in range(25)])

    seen = []
    threads = [threading.Thread(target=count, args=(store,)) for store in [*pair, *pair]]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(seen) == list(range(1, 101))


def test_bad_arguments_spoil_nothing(pair):
    first, second = pair
    first.set("a", "text")
    with pytest.raises(ValueError, match="'a' must be a whole number"):
        first.add("a", 1)
    for call in lambda: first.set("a", 1), lambda: first.check("a"), lambda: first.set_timeout(1):
        with pytest.raises(TypeError):
            call()
    assert second.get("a") == b"text" and second.num_keys() == 1


def test_a_file_is_private_and_goes_with_its_last_user(tmp_path):
    first, second = (dist.FileStore(path := tmp_path / "store", 2) for _ in range(2))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    del first
    assert path.exists()
    del second
    assert not path.exists()


def test_an_empty_file_of_the_programs_becomes_private(tmp_path):
    (path := tmp_path / "store").touch()
    path.chmod(0o666)
    dist.FileStore(path).set("a", "1")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(dist.DistStoreError, match="not an ordinary file"):
        dist.FileStore(path)


def test_a_file_of_another_kind_is_left_alone(tmp_path):
    (path := tmp_path / "notes").write_text("precious")
    path.chmod(0o644)
    with pytest.raises(dist.DistStoreError, match="holds something else"):
        dist.FileStore(path, 1)
    assert path.read_text() == "precious" and stat.S_IMODE(path.stat().st_mode) == 0o644


def test_a_file_survives_a_writer_that_was_killed(tmp_path):
    dist.FileStore(path := tmp_path / "store").set("a", "1")
    with path.open("ab") as file:
        file.write(stores.packed([stores.packed([b"set", b"a", b"2"])])[:-1])
    dist.FileStore(path).set("b", "3")
    assert dist.FileStore(path).multi_get(["a", "b"]) == [b"1", b"3"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_master_listens_only_where_it_is_asked_to(host, monkeypatch):
    def listen(*address, listen=addresses.listen):
        bound.append((listener := listen(*address)).getsockname()[0])
        return listener

    bound = []
    monkeypatch.setattr(addresses, "listen", listen)
    dist.TCPStore(host, 0, 1, True)
    assert bound == ["127.0.0.1"]


def test_a_master_drops_what_is_no_request_and_goes_on(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    master, bad = dist.TCPStore("127.0.0.1", 0, 1, True), pickle.dumps(Touch())
    for data in b"", bad, b"\xff" * 8, stores.packed([bad]), stores.packed([stores.packed([bad])]):
        for greeting in b"", tcp._GREETING:
            with socket.create_connection(("127.0.0.1", master.port)) as other:
                other.sendall(greeting + data)
    master.set("a", bad)
    assert master.get("a") == bad and not (tmp_path / "ran").exists()


def test_ports_that_are_taken_shared_and_given_back():
    master = dist.TCPStore("127.0.0.1", 0, None, True, multi_tenant=True)
    client = dist.TCPStore("127.0.0.1", port := master.port, timeout=LONG)
    with pytest.raises(dist.DistNetworkError, match=r"cannot listen at 127\.0\.0\.1"):
        dist.TCPStore("127.0.0.1", port, None, True)
    dist.TCPStore("127.0.0.1", port, None, True, multi_tenant=True).set("a", "1")
    assert client.get("a") == b"1"
    del master
    gc.collect()
    with pytest.raises(dist.DistNetworkError, match="lost"):
        client.get("never")
    with pytest.raises(dist.DistStoreError, match="for '2 stores'"):
        dist.TCPStore("127.0.0.1", port, 2, True, SHORT)
