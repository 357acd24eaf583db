"""Snapshots: their format, their damage, and what kills and full disks leave of them."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rillflow as flow
from rillflow import one_embedding as oe
from tests.one_embedding.tables import all_ids, embedding, stored, train, values

STORED = Path(__file__).parents[1] / "serialization/stored/one-embedding-1"
CHANGES = ["rename", "fsync", "mkdir", "unlink", "rmdir", "ftruncate"]


def write(folders, name, keys, rows, **options):
    arguments = name, flow.int64, flow.float32, rows.shape[1]
    with oe.make_persistent_table_writer(folders, *arguments, **options) as writer:
        writer.write(np.asarray(keys), rows)


def numbered(count, shift=0, width=18):
    return np.arange(count * width, dtype=np.float32).reshape(count, width) + shift


def as_dict(keys, rows):
    return {int(key): row.tobytes() for key, row in zip(keys, rows, strict=True)}


def oneflows_table(folder, puts, width, block=512, blocks_per_chunk=2):
    """As OneFlow writes it: each put starts a block, old rows stay, and indexes are unsorted."""
    logical = -(-4 * width // block) * block
    per_block = logical // (4 * width)
    keys, data, slots = [], b"", {}
    for put_keys, rows in puts:
        for start in range(0, len(rows), per_block):
            own = list(put_keys[start : start + per_block])
            slots.update(zip(own, itertools.count(len(keys))))
            keys += own + [0] * (per_block - len(own))
            data += rows[start : start + per_block].tobytes().ljust(logical, b"\xff")
    files = {"LOCK": "", "KEY_SIZE": "8\n", "VALUE_SIZE": f"{4 * width}\n"}
    files |= {"PHYSICAL_BLOCK_SIZE": f"{block}\n"}
    files |= {"NUM_LOGICAL_BLOCKS_PER_CHUNK": f"{blocks_per_chunk}\n", "snapshots/s/LIST": ""}
    per_chunk, size = per_block * blocks_per_chunk, logical * blocks_per_chunk
    for i in range(-(-len(keys) // per_chunk)):
        files[f"keys/key-{i:012}"] = np.int64(keys[i * per_chunk : (i + 1) * per_chunk]).tobytes()
        files[f"values/value-{i:012}"] = data[i * size : (i + 1) * size]
        if live := [slot for slot in slots.values() if slot // per_chunk == i]:
            files[f"snapshots/s/index-{i:012}"] = np.uint64(live[::-1]).tobytes()
            files["snapshots/s/LIST"] += f"index-{i:012}\n"
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)


def with_small_blocks(folder, width=18):
    store = oe.make_cached_ssd_store_options(0.01, folder, None, 1, width, 512)
    return oe.MultiTableEmbedding("ads", 5, flow.float32, flow.int64, None, store)


@pytest.mark.parametrize("width", [18, 150])
def test_oneflows_tables_open_and_train_on(tmp_path, width):
    ids, rows = all_ids().tolist(), numbered(60, width=width)
    puts = [(ids[:20], -rows[:20]), (ids[10:], rows[10:]), (ids[:10], rows[:10])]
    oneflows_table(tmp_path / "0-1", puts, width)
    layer = with_small_blocks(tmp_path, width)
    for _ in range(2):
        layer.load_snapshot("s")
        np.testing.assert_array_equal(values(layer), rows[:, :5])
        train(layer)
        trained = values(layer)
        layer.save_snapshot("t")
    layer.load_snapshot("t")
    np.testing.assert_array_equal(values(layer), trained)


def test_what_is_written_is_oneflows_format(tmp_path):
    write([tmp_path], "s", np.arange(9) - 1, numbered(9), physical_block_size=512)
    oneflows_table(other := tmp_path / "other", [(range(9), numbered(9))], 18, 512, 2**23)
    for name in (
        "LOCK",
        "KEY_SIZE",
        "VALUE_SIZE",
        "NUM_LOGICAL_BLOCKS_PER_CHUNK",
        "snapshots/s/LIST",
    ):
        assert (tmp_path / name).read_bytes() == (other / name).read_bytes()
    slots = np.fromfile(tmp_path / "snapshots/s/index-000000000000", "<u8")
    keys = np.fromfile(tmp_path / "keys/key-000000000000", "<i8").reshape(2 * 7)
    blocks = np.fromfile(tmp_path / "values/value-000000000000", "<f4").reshape(2, 128)
    rows = blocks[:, : 7 * 18].reshape(14, 18)
    assert as_dict(keys[slots], rows[slots]) == as_dict(range(-1, 8), numbered(9))


def test_the_stored_table_loads(tmp_path):
    """It has the ids -3 to 6 on two ranks, and rows that count up from 0."""
    arguments = "first", flow.int32, flow.float32, 6, 512
    folders = [shutil.copytree(STORED / name, tmp_path / name) for name in ("0-2", "1-2")]
    with oe.make_persistent_table_reader(folders, *arguments) as reader:
        keys, rows = map(np.concatenate, zip(*reader, strict=True))
    assert keys.dtype == np.int32
    assert as_dict(keys, rows) == as_dict(range(-3, 7), numbered(10, width=6))


def test_training_goes_on_from_a_state_dict(tmp_path):
    layer = embedding(tmp_path, lines=16)
    train(layer)
    flow.save(layer.state_dict(), tmp_path / "model.pt")
    train(layer, seed=1)
    expected = values(layer)
    layer.close()
    layer, state = embedding(tmp_path), flow.load(tmp_path / "model.pt")
    layer.load_state_dict(state)
    assert layer.list_snapshots() == [state["OneEmbeddingSnapshot"]]
    layer.delete_snapshot(state["OneEmbeddingSnapshot"])
    train(layer, seed=1)
    np.testing.assert_array_equal(values(layer), expected)
    with pytest.raises(RuntimeError, match=r"has no snapshot named .*; it has none"):
        layer.load_state_dict(state)
    with pytest.raises(RuntimeError, match="missing keys: OneEmbeddingSnapshot"):
        layer.load_state_dict({"shadow": flow.zeros(1)})
    with pytest.raises(FileNotFoundError, match="has no snapshot named 'x'"):
        layer.delete_snapshot("x")


def test_an_empty_snapshot_empties_the_table(tmp_path):
    layer = embedding(tmp_path, lines=16)
    layer.save_snapshot("empty")
    start = values(layer)
    train(layer)
    layer.load_snapshot("empty")
    np.testing.assert_array_equal(values(layer), start)


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "/x", "a/b", "a\\b", "a\0", "x" * 256, 3])
def test_names_stay_in_the_folder(tmp_path, name):
    layer = embedding(tmp_path)
    files = sorted(tmp_path.rglob("*"))
    for call in (layer.save_snapshot, layer.load_snapshot, layer.delete_snapshot):
        with pytest.raises((TypeError, ValueError), match="a snapshot's name must be"):
            call(name)
    with pytest.raises(RuntimeError, match="a snapshot's name must be"):
        layer.load_state_dict({"shadow": flow.zeros(1), "OneEmbeddingSnapshot": name})
    with pytest.raises((TypeError, ValueError), match="a snapshot's name must be"):
        stored([tmp_path / "0-1"], name)
    assert sorted(tmp_path.rglob("*")) == files


INDEX, VALUES = "snapshots/s/index-000000000000", "values/value-000000000000"


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        ("KEY_SIZE", None, "KEY_SIZE is missing"),
        ("KEY_SIZE", lambda _: b"4\n", "has keys of 4 bytes, but this one has keys of 8"),
        ("VALUE_SIZE", lambda _: b"<html>", "must hold a positive number"),
        ("NUM_LOGICAL_BLOCKS_PER_CHUNK", lambda _: b"0", "must hold a positive number"),
        (VALUES, None, "value-000000000000 is missing"),
        (VALUES, lambda data: data[:100], "has 100 bytes, but a snapshot needs 4096"),
        ("keys/key-000000000000", lambda data: data[:8], "has 8 bytes"),
        ("keys/key-000000000000", lambda data: bytes(len(data)), "lists a key twice"),
        (INDEX, None, "index-000000000000 is missing"),
        (INDEX, lambda data: data[:-3], "must hold numbers of 8 bytes"),
        (INDEX, lambda data: data[:-8], "has 8 rows, but was saved with 9"),
        (INDEX, lambda data: data[8:] + data[-8:], "lists a slot twice"),
        (INDEX, lambda data: b"\xff" * 8 + data[8:], "has slot -1 of another chunk"),
        ("snapshots/s/LIST", None, "LIST is missing"),
        ("snapshots/s/LIST", lambda _: b"", "has 0 rows, but was saved with 9"),
        ("snapshots/s/LIST", lambda _: b"../../KEY_SIZE\n", "must name index files"),
        ("snapshots/s/GENERATION", lambda data: data.replace(b"\ns\n", b"\n..\n"), "must hold a"),
    ],
)
def test_damage(tmp_path, file, spoil, message):
    write([tmp_path / "0-1"], "s", np.arange(9), numbered(9))
    path = tmp_path / "0-1" / file
    good = path.read_bytes()
    path.write_bytes(spoil(good)) if spoil else path.unlink()
    with pytest.raises((RuntimeError, ValueError), match=message):
        embedding(tmp_path).load_snapshot("s")
    path.write_bytes(good)
    assert stored([tmp_path / "0-1"], "s") == as_dict(range(9), numbered(9))


def test_a_failed_load_changes_nothing(tmp_path):
    layer = embedding(tmp_path, lines=16)
    train(layer)
    layer.save_snapshot("s")
    train(layer)
    before = values(layer)
    (tmp_path / "0-1" / INDEX).write_bytes(bytes(8 * len(stored([tmp_path / "0-1"], "s"))))
    with pytest.raises(RuntimeError, match="lists a slot twice"):
        layer.load_snapshot("s")
    np.testing.assert_array_equal(values(layer), before)


def test_a_second_writer_is_refused(tmp_path):
    layer = embedding(tmp_path)
    with pytest.raises(RuntimeError, match="already has a writer"):
        embedding(tmp_path)
    with pytest.raises(RuntimeError, match="already has a writer"):
        write([tmp_path / "0-1"], "s", [1], numbered(1))

    def child():
        with pytest.raises(RuntimeError, match="only the process that opened"):
            layer(all_ids())
        layer.close()
        with pytest.raises(RuntimeError, match="already has a writer"):
            embedding(tmp_path)

    assert status_of(child) == 0
    flow.nn.Graph.trace(layer)(all_ids())
    layer = None
    embedding(tmp_path).close()


@pytest.mark.skipif(sys.platform != "linux", reason="OneFlow runs on Linux")
def test_oneflows_lock_is_respected(tmp_path):
    embedding(tmp_path).close()
    code = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'w'), 2); print(); input()"
    command = [sys.executable, "-uSc", code, tmp_path / "0-1/LOCK"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(RuntimeError, match="already has a writer"):
            embedding(tmp_path)
        holder.communicate(b"\n")


def test_the_writer_and_the_reader(tmp_path):
    folders, arguments = [tmp_path / "a", tmp_path / "b"], ("s", flow.int64, flow.float32, 18)
    write(folders, "s", [5, 6, 5, 7, 8, 9], numbered(6))
    assert stored(folders, "s") == as_dict([6, 5, 7, 8, 9], numbered(6)[1:])
    with (
        pytest.raises(ValueError, match=r"shapes \(n,\) and \(n, 18\)"),
        oe.make_persistent_table_writer(folders, *arguments) as writer,
    ):
        writer.write(np.arange(3), numbered(3))
        writer.write(np.arange(3), numbered(2))
    with oe.make_persistent_table_reader(folders, *arguments) as reader:
        assert set(next(reader)[0]) < {5, 6, 7, 8, 9}
        write(folders, "s", np.arange(9), numbered(9))
        with pytest.raises(RuntimeError, match="was replaced while it was being read"):
            next(reader)
    write(folders[:1], "s", [1], numbered(1))
    with pytest.raises(RuntimeError, match="come from different saves"):
        stored(folders, "s")


def status_of(function):
    """Run it in a child process."""
    if not (child := os.fork()):
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fail_at(monkeypatch, count, fail):
    """Call `fail` before the `count`th change to the file system."""
    calls = itertools.count()

    def guarded(function):
        def call(*args, **kwargs):
            if next(calls) == count:
                fail()
            return function(*args, **kwargs)

        return call

    for name in CHANGES:
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.repetition)])
def test_a_kill_leaves_all_ranks_the_old_snapshot_or_the_new(tmp_path, monkeypatch, stride):
    folders, seen = [tmp_path / "0-2", tmp_path / "1-2"], []
    old, new = (as_dict(range(9), numbered(9, shift)) for shift in (0, 1))

    def killed(count):
        writer = oe.make_persistent_table_writer(folders, "s", flow.int64, flow.float32, 18)
        writer.write(np.arange(9), numbered(9, 1))
        fail_at(monkeypatch, count, lambda: os.kill(os.getpid(), signal.SIGKILL))
        writer.close()

    for count in itertools.count(0, stride):
        write(folders, "s", np.arange(9), numbered(9))
        if not (status := status_of(lambda: killed(count))):  # noqa: B023
            break
        assert status == -signal.SIGKILL
        seen.append([old, new].index(found := stored(folders, "s")))
        write(folders, "other", np.arange(30), numbered(30, 2))  # It recovers, and reuses slots.
        assert stored(folders, "s") == found
        assert not [x for x in tmp_path.glob("*/*") if x.name in ("draft", "pending", "trash")]
    assert seen == sorted(seen) and set(seen) == {0, 1}


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    layer, folders = embedding(tmp_path, lines=100), [tmp_path / "0-1"]
    for count in itertools.count():
        layer.save_snapshot("s")
        old = stored(folders, "s")
        train(layer, 1, count)
        layer.save_snapshot("copy")
        try:
            with monkeypatch.context() as patches:
                fail_at(patches, count, full)
                layer.save_snapshot("s")
        except OSError:
            assert stored(folders, "s") in (old, stored(folders, "copy"))
        else:
            if count > 20:
                break
    assert stored(folders, "s") == stored(folders, "copy") != old


@pytest.mark.parametrize("limit", [0, 1000, 3000])
def test_rows_that_cannot_be_written_stay_in_memory(tmp_path, limit):
    layers = embedding(tmp_path / "a", lines=70), embedding(tmp_path / "b")
    for layer in layers:
        train(layer)
        layer.save_snapshot("s")
        train(layer, seed=1)
    limits, old = resource.getrlimit(resource.RLIMIT_FSIZE), stored([tmp_path / "a/0-1"], "s")

    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        for call in (lambda: layers[0](flow.arange(70)), lambda: layers[0].save_snapshot("s")):
            with pytest.raises(OSError, match="File too large"):
                call()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert stored([tmp_path / "a/0-1"], "s") == old
    np.testing.assert_array_equal(*map(values, layers))
