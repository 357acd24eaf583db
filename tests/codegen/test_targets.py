"""The kernels of a training step compile, with vectors, for each family of processors."""

import pytest

import rillflow as flow
from rillflow import nn
from rillflow._backends.cpu.runtime import scheduler
from rillflow._backends.cpu.runtime.kernel import Kernel
from rillflow._codegen import compiler
from rillflow._codegen.target import Target, host
from tests.settings import configured

X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "ymm": Target(X86, "haswell", "+avx,+avx2,+fma"),
    "zmm": Target(X86, "skylake-avx512", "+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512bw"),
    ".4s": Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}
FOREIGN = [
    register
    for register, target in TARGETS.items()
    if (target.is_x86, target.lanes) != (host().is_x86, host().lanes)
]
"""The other tests run the kernels of this machine's family."""


@pytest.fixture(scope="module")
def kernels():
    launched, launch = {}, Kernel.__call__
    with pytest.MonkeyPatch.context() as patch, configured(tune_small=True, jit=True):
        patch.setattr(Kernel, "__call__", lambda k, *a: (launched.setdefault(k), launch(k, *a))[1])
        model = nn.Sequential(
            *(nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, groups=32), nn.Tanh()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 9)),
        )
        nn.functional.cross_entropy(model(flow.randn(2, 3, 33, 33)), flow.tensor([0, 1])).backward()
        flow.optim.SGD(model.parameters(), momentum=0.9).step()
        steps = nn.LSTM(8, 8)(flow.randn(5, 5, 8))[0]
        nn.TransformerEncoderLayer(8, 2, 8)(steps).sum().backward()
    return list(launched)


@pytest.mark.slow
@pytest.mark.parametrize("register", FOREIGN)
def test_kernels_cross_compile(kernels, register):
    target = TARGETS[register]
    listings = [compiler.assembly(kernel.source(target), target) for kernel in kernels]
    assert sum(register in listing for listing in listings) > 0.8 * len(kernels) > 15
    multiply_adds = max(
        listing.count("vfmadd" if target.is_x86 else "fmla") for listing in listings
    )
    assert multiply_adds >= 4 * target.tile[0] * target.tile[1] // target.lanes
    for source in scheduler.worker_source(target), scheduler.caller_source(target):
        assert "sched_yield" in compiler.assembly(source, target)
