"""Importing stays quick only while slow libraries wait until they are needed."""

import subprocess
import sys

SLOW = {"PIL", "cupy", "importlib.metadata", "llvmlite", "ml_dtypes", "mpi4py", "scipy"}
SLOW |= {"concurrent.futures", "logging", "rillflow.fx", "rillflow.profiler", "zipfile"}
SLOW |= {f"rillflow._comm.{name}" for name in ("job", "mpi", "sockets", "stores")}


def test_a_small_program_loads_no_slow_library():
    program = """
import sys, rillflow as flow
x = flow.ones(4, requires_grad=True)
(x * x + 1).exp().backward(flow.ones(4))
assert "profiler" in dir(flow.autograd)
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "rillflow" in loaded and not SLOW.intersection(loaded)


def test_importing_leaves_the_collector_as_it_was():
    program = """
import gc, sys
state = lambda: (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 0)
exec(sys.argv[1])
before = state()
import rillflow
assert state() == before
"""
    for setting in "", "gc.disable()", "gc.freeze()":
        subprocess.run([sys.executable, "-c", program, setting], check=True)
