"""The compile cache: whatever happens to it only costs time."""

from __future__ import annotations

import numpy as np
import pytest

from rillflow._backends.cpu.runtime.kernel import Ints, Kernel, Task
from rillflow._codegen import cache, compiler


@pytest.fixture
def compile_and_run(tmp_path, monkeypatch):
    """Runs a kernel as a new process would, and says whether it had to be compiled."""
    monkeypatch.setenv("RILLFLOW_CACHE_DIR", str(tmp_path))
    compilations, optimised = [], compiler._optimised
    monkeypatch.setattr(
        compiler, "_optimised", lambda *a: (compilations.append(a), optimised(*a))[1]
    )

    def body(task: Task, out: Ints) -> None:
        out[0] += 42

    def run():
        compilations.clear()
        source = Kernel(body).source(compiler.host())
        kernel, out = Kernel(body), np.zeros(1, np.int64)
        kernel._address = compiler.link(source, "kernel")
        compiled = bool(compilations)
        kernel(1, out)
        assert out[0] == 42
        return compiled

    return run


def entry():
    return min(cache.directory().iterdir(), key=lambda path: path.stat().st_mtime_ns)


def test_a_kernel_compiles_once(compile_and_run):
    assert [compile_and_run(), compile_and_run()] == [True, False]
    assert cache.directory().stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-40] + bytes([b[-40] ^ 1]) + b[-39:]],
    ids=["empty", "truncated", "flipped"],
)
def test_a_damaged_entry_is_replaced(compile_and_run, damage):
    compile_and_run()
    path = entry()
    path.write_bytes(damage(path.read_bytes()))
    assert [compile_and_run(), compile_and_run()] == [True, False]


def test_an_entry_counts_only_under_its_own_name(tmp_path, monkeypatch):
    monkeypatch.setenv("RILLFLOW_CACHE_DIR", str(tmp_path))
    cache.write("a", b"code")
    (cache.directory() / "b").write_bytes(entry().read_bytes())
    assert (cache.read("a"), cache.read("b")) == (b"code", None)


def test_a_folder_that_others_can_write_is_not_used(compile_and_run):
    compile_and_run()
    cache.directory().chmod(0o777)
    assert compile_and_run()


def test_an_unwritable_cache_is_harmless(compile_and_run):
    cache.directory().write_text("a file is in the way")
    assert [compile_and_run(), compile_and_run()] == [True, True]
