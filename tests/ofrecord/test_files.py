"""The format, the writer, and damaged parts."""

import errno
import gc
import gzip
import os
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import rillflow as flow
from rillflow.ofrecord import Writer, _messages, read
from tests.ofrecord.datasets import write_part, write_parts
from tests.ofrecord.fuzzing import RECORDS, fuzz, offsets


def field(number, payload):
    return bytes([number << 3 | 2, len(payload)]) + payload


def framed(name, kind, values):
    record = field(1, field(1, name) + field(2, field(kind, values)))
    return struct.pack("<q", len(record)) + record


@pytest.mark.parametrize(
    ("value", "kind", "payload"),
    [
        ("é", 1, "é".encode()),
        (np.float32([1.5, 2]), 2, struct.pack("<2f", 1.5, 2)),
        (flow.tensor([[1.5]], dtype=flow.bfloat16), 2, struct.pack("<f", 1.5)),
        (0.1, 3, struct.pack("<d", 0.1)),
        (np.uint8([1, 200]), 4, b"\x01\xc8\x01"),
        (True, 4, b"\x01"),
        (np.uint32(2**31), 5, b"\x80\x80\x80\x80\x08"),
        ([-1], 5, b"\xff" * 9 + b"\x01"),
    ],
)
def test_the_bytes_are_oneflows(tmp_path, value, kind, payload):
    path = write_part(tmp_path / "part", [{"x": value}])
    assert path.read_bytes() == framed(b"x", kind, field(1, payload))


def test_unpacked_numbers_and_empty_features_are_read(tmp_path):
    (path := tmp_path / "part").write_bytes(framed(b"x", 4, b"\x08\x01\x08\x02"))
    assert [x["x"].tolist() for x in read(path)] == [[1, 2]]
    (record,) = read(write_part(path, [{"none": np.int32([]), "blank": b""}]))
    assert (record["none"].dtype, record["none"].size, record["blank"]) == (np.int32, 0, [b""])


def test_a_refused_record_loses_no_other(tmp_path):
    wrong = [[1], {}, {1: 1}, {"x": None}, {"x": 1j}, {"x": [[1], [1, 2]]}, {"x": [1, "a"]}]
    with Writer(tmp_path / "part") as writer:
        writer.write({"x": 1})
        for record in [*wrong, {"x": 2**63}, {"x": 2**64}, {"x": [2**63 + 1, -1]}]:
            with pytest.raises((TypeError, ValueError), match=r"^ofrecord\.Writer: .*feature"):
                writer.write(record)
        writer.write({"x": 2})
    assert [x["x"].item() for x in read(tmp_path / "part")] == [1, 2]
    writer.close()
    with pytest.raises(ValueError, match="is closed"):
        writer.write({"x": 3})


@pytest.mark.parametrize("old", [None, b"", b"old"])
def test_an_unfinished_part_leaves_the_path_as_it_was(tmp_path, old):
    path = tmp_path / "part"
    if old is not None:
        path.write_bytes(old)
    with pytest.raises(KeyboardInterrupt), Writer(path) as writer:
        writer.write({"x": 1})
        raise KeyboardInterrupt
    with pytest.raises(ValueError, match="has failed"):
        writer.close()
    with pytest.raises(ValueError, match="must have a record"):
        Writer(path).close()
    with pytest.warns(UserWarning, match="for want of close"):
        Writer(path).write({"x": 1})
        gc.collect(0)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == ([] if old is None else [old])


def test_a_part_is_renamed_and_never_copied(tmp_path):
    (path := tmp_path / "part").touch(0o640)
    with path.open("r+b") as held:
        write_part(path, RECORDS)
        assert not held.read()
    assert len(list(read(path))) == len(RECORDS) and path.stat().st_mode & 0o777 == 0o640
    with pytest.raises(OSError, match="ordinary file"):
        Writer(tmp_path)
    with pytest.raises(FileNotFoundError, match="nowhere/part"):
        Writer(tmp_path / "nowhere/part")


def test_a_failed_write_cannot_be_closed_into_a_part(tmp_path):
    resource = pytest.importorskip("resource")
    writer, limits = Writer(tmp_path / "part"), resource.getrlimit(resource.RLIMIT_FSIZE)
    writer.write({"x": 1})
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            writer.write({"x": bytes(200)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path / "part"))
    with pytest.raises(ValueError, match="has failed"):
        writer.close()
    assert not list(tmp_path.iterdir())


PROCESSES = """
import atexit, os, sys
import rillflow as flow
from rillflow import nn

flow.set_num_threads(2)
reader, decode = nn.OFRecordReader(".", 2, 4), nn.OFRecordImageDecoder("encoded")

def show(who):
    records = reader()
    ids = nn.OFRecordRawDecoder("id", (), flow.int32)(records).tolist()
    print(who, ids, len(decode(records).numpy()), flush=True)

atexit.register(show, "exit")
show("first")
with flow.ofrecord.Writer("whole") as writer:
    writer.write({"x": 1})
    if not os.fork():
        try:
            writer.write({"x": 9})
        except RuntimeError:
            sys.exit()
    assert os.wait()[1] == 0
    writer.write({"x": 2})
if not os.fork():
    writer = flow.ofrecord.Writer("killed")
    writer.write({"x": 1})
    os.kill(os.getpid(), 9)
os.wait()
show("parent")
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forks_kills_and_exits(tmp_path):
    command = [sys.executable, "-c", PROCESSES]
    shown = subprocess.check_output(command, cwd=write_parts(tmp_path), text=True, timeout=120)
    lines = ["first [0, 1] 2", "exit [2, 3] 2", "parent [2, 3] 2", "exit [4, 5] 2"]
    assert shown.splitlines() == lines
    assert [x["x"].item() for x in read(tmp_path / "whole")] == [1, 2]
    assert not (tmp_path / "killed").exists()


def test_every_truncation_names_the_record_that_it_cuts(tmp_path):
    whole = (path := write_part(tmp_path / "part", RECORDS[:2])).read_bytes()
    second = offsets(whole)[1]
    for size in set(range(len(whole))) - {second}:
        path.write_bytes(whole[:size])
        with pytest.raises(RuntimeError, match=f"part is trunc.* byte {second * (size > second)}:"):
            list(read(path))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"version https://git-lfs", "a Git LFS pointer"),
        (b"<!DOCTYPE html>", "a web page"),
        (gzip.compress(b"x", mtime=1), "gzip"),
        (bytes(64), "cannot have 0 bytes"),
        (framed(b"x", 6, b""), "fields that the format lacks"),
        (framed(b"\xff", 1, b""), "cannot parse"),
    ],
)
def test_what_is_no_record(tmp_path, data, words):
    (path := tmp_path / "part").write_bytes(data)
    with pytest.raises(RuntimeError, match=f"part is .* at byte 0: .*{words}"):
        list(read(path))


@pytest.mark.parametrize("length", [2**62, 2**31 - 1, 3 * 2**20, 2**20 + 1])
def test_a_false_length_allocates_nothing_even_if_the_file_is_that_long(tmp_path, length):
    path = write_part(tmp_path / "part", [{"x": bytes(2**21), "y": 1}] * 2)
    assert [len(x["x"][0]) for x in read(path)] == [2**21] * 2
    with path.open("r+b") as file:
        file.write(struct.pack("<q", length))
    tracemalloc.start()
    try:
        with pytest.raises(RuntimeError, match="damaged at byte 0"):
            next(read(path))
        assert tracemalloc.get_traced_memory()[1] < 2**18
    finally:
        tracemalloc.stop()


def test_fuzzing(tmp_path):
    outcomes = fuzz(tmp_path, 1500)
    assert outcomes["refused"] > outcomes["read"] > 0


def test_without_protobuf(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.protobuf.descriptor_pb2", None)
    with pytest.raises(ImportError, match=r"need protobuf; .*pip install"):
        _messages.message_type.__wrapped__()
