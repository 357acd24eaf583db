"""Whatever stops a `save`, the old file stays whole."""

import errno
import io
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import rillflow as flow
from rillflow._core import dialect
from rillflow.serialization import _atomic, _drafts
from rillflow.serialization._records import Record

PAUSES_HALFWAY = """
import sys, rillflow as flow
from rillflow.serialization._records import Record

def pieces(record, pieces=Record.pieces):
    for piece in pieces(record):
        yield piece
        print("halfway", flush=True)
        sys.stdin.read()

Record.pieces = pieces
flow.save(flow.zeros(2**20), sys.argv[1])
"""

RUNS_OUT_OF_ROOM = """
import resource, sys, rillflow as flow

for zipped in True, False:
    for room in 0, 100, 2**20, 2**22 + 100:  # The last is short only of the end of the file.
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        try:
            flow.save(flow.zeros(2**20), sys.argv[1], _use_new_zipfile_serialization=zipped)
        except OSError as error:
            print(error.errno, error.filename)
"""


@pytest.fixture
def path(tmp_path):
    flow.save(flow.ones(2), path := tmp_path / "a.pt")
    return path


def is_untouched(path):
    return flow.load(path).tolist() == [1, 1] and os.listdir(path.parent) == [path.name]


def test_a_killed_saves_draft_goes_at_the_next_save_and_a_live_ones_stays(path):
    line, other = [sys.executable, "-c", PAUSES_HALFWAY, path], path.with_name("b.pt")
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"halfway\n"
        (draft,) = path.parent.glob(".*.partial")
        os.utime(draft, (0, 0))
        flow.save(2, other)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert draft.stat().st_size > 2**19 and flow.load(path).tolist() == [1, 1]
    flow.save(3, other)
    assert sorted(os.listdir(path.parent)) == ["a.pt", "b.pt"]


@pytest.mark.parametrize("name", [f".{'a' * 16}.partial", f".{'a' * 16}-01234567.partial"])
def test_a_draft_that_no_lock_can_vouch_for_goes_only_when_it_is_old(path, name):
    (draft := path.with_name(name)).touch()
    (users := path.with_name(".notes.partial")).touch()
    flow.save(1, path)
    for file in draft, users:
        os.utime(file, (0, 0))
    flow.save(1, path)
    assert users.exists() and not draft.exists()


def test_a_large_folder_is_not_searched_at_every_save(path, monkeypatch):
    monkeypatch.setattr(_drafts, "_ENTRIES_PER_SAVE", 1)
    path.with_name("b").touch()
    searched, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: searched.append(folder) or listdir(folder))
    for _ in range(6):
        flow.save(1, path)
    assert searched.count(str(path.parent)) == 2


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_saves_at_once_leave_one_of_their_files(path, mode):
    with path.open(mode), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: flow.save(flow.full([n * 1000], n), path), range(1, 21)))
    x = flow.load(path)
    assert (x == len(x) // 1000).all() and os.listdir(path.parent) == [path.name]


def test_a_draft_that_has_just_taken_the_name_is_replaced_like_any_file(path, monkeypatch):
    def save_again(folder):
        monkeypatch.undo()
        with path.open("rb") as file:
            flow.save(2, path)
            assert read(file) == 1

    monkeypatch.setattr(_atomic, "_sync_folder", save_again)
    flow.save(1, path)
    assert flow.load(path) == 2


def test_running_out_of_room(path):
    """A limit on the size of files fails a write as a full disk does."""
    output = subprocess.check_output([sys.executable, "-c", RUNS_OUT_OF_ROOM, path], text=True)
    assert output.splitlines() == [f"{errno.EFBIG} {path}"] * 8 and is_untouched(path)


@pytest.mark.parametrize(
    "step", [(Record, "pieces"), (os, "fsync"), (os, "replace")], ids=lambda x: x[1]
)
@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")], ids=repr)
def test_a_failure_at_each_step(path, monkeypatch, step, failure):
    def fail(*arguments):
        raise failure

    monkeypatch.setattr(*step, fail)
    with pytest.raises(type(failure)):
        flow.save(flow.zeros(2), path)
    assert is_untouched(path)


def test_an_object_that_cannot_be_pickled(path):
    with pytest.raises(TypeError, match="generator"):
        flow.save([flow.zeros(2), (x for x in ())], path)
    assert is_untouched(path)


def test_a_file_can_be_replaced_by_what_is_mapped_from_it(path):
    mapped = flow.load(path, mmap=True)
    flow.save([mapped, 3], path)
    assert mapped.tolist() == flow.load(path)[0].tolist() == [1, 1]


def test_saving_follows_a_link_and_keeps_permissions(tmp_path):
    (target := tmp_path / "a.pt").touch(0o600)
    (link := tmp_path / "latest.pt").symlink_to(target)
    flow.save(1, link)
    assert link.is_symlink() and flow.load(target) == 1 and target.stat().st_mode & 0o777 == 0o600


def read(file):
    file.seek(0)
    return flow.load(io.BytesIO(file.read()))


def test_an_open_temporary_file_gets_each_save(tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
        for value in "short", "long" * 1000, "short":
            flow.save(value, file.name)
            assert read(file) == flow.load(file.name) == value
        program = f"import rillflow; rillflow.save(1, {file.name!r})"
        subprocess.run([sys.executable, "-c", program], check=True)
        assert read(file) == 1
    assert not os.listdir(tmp_path)


def test_a_file_without_a_name_is_reached_by_its_descriptor(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        for value in 1, 2:
            flow.save(value, f"/dev/fd/{file.fileno()}")
            assert read(file) == value and not os.listdir(tmp_path)


def test_standard_output(capfdbinary):
    flow.save(1, "/dev/stdout")
    assert flow.load(io.BytesIO(capfdbinary.readouterr().out)) == 1


def test_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        data = pool.submit(pipe.read_bytes)
        flow.save(1, pipe)
    assert flow.load(io.BytesIO(data.result())) == 1 and pipe.is_fifo()


def test_a_reader_keeps_the_old_file(path):
    with path.open("rb") as file:
        flow.save(2, path)
        assert read(file).tolist() == [1, 1] and flow.load(path) == 2


@pytest.mark.parametrize(("package", "expected"), [("torch", 2), ("rillflow", 1)])
def test_hard_links(path, package, expected):
    flow.save(1, path)
    os.link(path, other := path.with_name("b.pt"))
    with dialect.selected(package):
        flow.save(2, path)
    assert (flow.load(path), flow.load(other)) == (2, expected)


def failing(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture(params=["mounted", "in a closed folder", "open"])
def fixed(request, path, monkeypatch, tmp_path_factory):
    """A file that must be overwritten in place. The system's refusals do not apply to root."""
    replace, create, inode = os.replace, os.open, path.stat().st_ino
    busy, denied = failing(errno.EBUSY), failing(errno.EACCES)

    def create_elsewhere(name, flags, *mode):
        is_closed = flags & os.O_CREAT and os.path.dirname(name) == str(path.parent)
        return (denied if is_closed else create)(name, flags, *mode)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    if request.param == "mounted":
        monkeypatch.setattr(os, "replace", lambda a, b: (busy if b == str(path) else replace)(a, b))
    if request.param == "in a closed folder":
        monkeypatch.setattr(os, "open", create_elsewhere)
    with path.open("r+b" if request.param == "open" else "rb"):
        yield path
    assert path.stat().st_ino == inode


def test_overwriting(fixed):
    for size in 2**19, 1:
        flow.save(flow.zeros(size), fixed)
        assert flow.load(fixed).shape == (size,)
    assert os.listdir(fixed.parent) == [fixed.name] and not os.listdir(tempfile.tempdir)


def test_a_failed_draft_overwrites_nothing(fixed, monkeypatch):
    monkeypatch.setattr(Record, "pieces", failing(errno.ENOSPC))
    with pytest.raises(OSError, match=r"No space.*a\.pt"):
        flow.save(flow.zeros(2), fixed)
    assert is_untouched(fixed)


def break_copy(monkeypatch, number, failure):
    """The first copy is that of the part beyond the old file's end."""
    copy, calls = _atomic._copy, []

    def breaking(source, file, start):
        calls.append(start)
        if len(calls) == number:
            file.seek(start)
            file.write(b"half")
            raise failure
        copy(source, file, start)

    monkeypatch.setattr(_atomic, "_copy", breaking)


def test_no_room_to_overwrite(fixed, monkeypatch):
    old = fixed.read_bytes()
    break_copy(monkeypatch, 1, OSError(errno.ENOSPC, "full"))
    with pytest.raises(OSError, match="full"):
        flow.save(flow.zeros(1000), fixed)
    assert fixed.read_bytes() == old and is_untouched(fixed)


def test_ctrl_c_waits_until_the_file_is_overwritten(fixed, monkeypatch):
    break_copy(monkeypatch, 2, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        flow.save(flow.zeros(1000), fixed)
    assert len(flow.load(fixed)) == 1000 and os.listdir(fixed.parent) == [fixed.name]


def test_a_broken_overwrite_keeps_the_new_contents_until_the_next_one(fixed, monkeypatch):
    break_copy(monkeypatch, 2, OSError(errno.EIO, "broken"))
    with pytest.raises(OSError, match="broken") as caught:
        flow.save(flow.zeros(1000), fixed)
    assert len(flow.load(spare := caught.value.__notes__[0].rpartition(" in ")[2])) == 1000
    flow.save(1, fixed)
    assert not os.path.exists(spare)


def test_mapped_tensors_are_never_overwritten(fixed):
    mapped = flow.load(fixed, mmap=True)
    with pytest.raises(RuntimeError, match="mapped from it"):
        flow.save(flow.zeros(2), fixed)
    assert mapped.tolist() == [1, 1] and is_untouched(fixed)


def test_a_file_that_may_not_be_written_is_not_replaced(path, monkeypatch):
    path.chmod(0o444)
    if os.geteuid() == 0:
        monkeypatch.setattr(os, "access", lambda *arguments, **options: False)
    with pytest.raises(PermissionError, match=r"a\.pt"):
        flow.save(2, path)
    assert is_untouched(path)


def test_a_new_file_has_the_usual_permissions(path):
    (usual := path.with_name("usual")).touch()
    assert path.stat().st_mode == usual.stat().st_mode


def test_the_owner_stays(path):
    owner = (1234, 1234) if os.geteuid() == 0 else (os.geteuid(), max(os.getgroups() or [-1]))
    os.chown(path, *owner)
    before = path.stat()
    flow.save(2, path)
    assert (path.stat().st_uid, path.stat().st_gid) == (before.st_uid, before.st_gid)
