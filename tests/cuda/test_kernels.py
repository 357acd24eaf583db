"""The generated kernels' mechanism: layouts, plans, cooperation, and the emulator's own checks."""

import operator

import pytest

import rillflow as flow
from rillflow._backends.cuda import intrinsics, runtime
from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.launcher import launcher_for
from rillflow._backends.cuda.registry import operands_of, signature_entry
from rillflow._codegen.language import F64, I64, larger, when
from rillflow._core.device import usable_device
from rillflow._ops.random.draws import uniform_p
from tests.settings import configured
from tests.table.running import assert_close

WIDE_DTYPES = flow.float32, flow.float64, flow.int64


def launch(body, blocks, threads, x, /, **constants):
    (backend := x.device._backend).enter()
    commands = CommandList(backend, operands := operands_of((signature_entry(x._array()),)))
    commands.launch(body, blocks, threads, *operands, **constants)
    launcher_for(commands, True, None)(x._array(), 0)


def reduce_rows(x, *, threads):
    at = intrinsics.block_index() * threads + intrinsics.thread_index()
    pair = x.item(at), x.item(at).to(I64)
    total, most = intrinsics.block_reduce(
        lambda a, b: (a[0] + b[0], larger(a[1], b[1])), pair, threads
    )
    x.store(at, total + intrinsics.block_reduce(operator.add, most.to(F64), threads))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("threads", [32, 64, 1024])
def test_a_block_reduces_for_all_its_threads(threads):
    x = flow.randint(2**40, (3, threads)).double() // 1024
    launch(reduce_rows, 3, threads, y := x.cuda(), threads=threads)
    assert flow.equal(y.cpu(), (x.sum(1) + threads * x.amax(1))[:, None].expand_as(x))


def partial_barrier(x):
    with when(intrinsics.thread_index() < 3):
        intrinsics.barrier()


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("body", "failure"),
    [
        (lambda x: x.store(8, x.item(0)), "out of bounds"),
        (lambda x: x.store(0, x.item(-1)), "out of bounds"),
        (lambda x: x.store(0, x.load(1, lanes=4)), "misaligned"),
        (partial_barrier, "absent"),
    ],
)
def test_the_emulator_notices(request, body, failure):
    if request.config.option.cuda:
        pytest.skip("it would end a real GPU's context")
    with pytest.raises(AssertionError, match=failure):
        launch(body, 1, 32, flow.zeros(8, device="cuda"))
        flow.cuda.synchronize()


def test_plans_serve_operands_at_any_address(gpu, monkeypatch):
    x = flow.randn(64, device="cuda")
    for start in [0] * 8 + [1, 4, 3]:
        assert flow.equal((x[start : start + 32] * 2).cpu(), x.cpu()[start : start + 32] * 2)
    part, expected = x[:32], x.cpu()[:32] * 2
    monkeypatch.setattr("rillflow._core.dispatch.call.Call.run", None)
    result = part * 2
    assert result.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", WIDE_DTYPES, ids=str)
@pytest.mark.parametrize("jit", [True, False])
def test_random_numbers_are_the_cpus_bit_for_bit(launches, dtype, jit):
    for count, first in (1, 0), (2, 3), (1031, 0), (1031, 2**34 + 1):
        with configured(jit=jit):
            here, there = (
                uniform_p(-5, 2**40, shape=(count,), dtype=dtype, device=device, first=first)
                for device in map(usable_device, ["cpu", "cuda"])
            )
        assert flow.equal(there.cpu(), here)
    assert len(launches) == 4 * jit


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1:, ::2, 3:],
        lambda x: x[:, :1].expand(-1, 7, -1),
        lambda x: x[1, 2, 3],
    ],
)
def test_operands_and_targets_lie_in_any_way(launches, view):
    def program(base):
        x = view(base)
        result = flow.where(x > 0.5, x, x.flatten()[-1])
        target = view(memory := base.clone())
        (target[:, 0] if 0 in target.stride() else target).add_(2)
        return result, memory

    base = flow.randn(3, 5, 37)
    assert_close(program(base.cuda()), program(base))
    assert set(launches) == {"map"}


def test_a_thread_takes_several_elements_of_a_large_tensor(launches):
    x = flow.randn(2**20 + 3)
    assert flow.equal((x.cuda() + 1).cpu(), x + 1)
    assert launches == ["map"]


def test_an_optimizers_step_is_one_launch(launches):
    x = flow.ones(5, device="cuda", requires_grad=True)
    x.grad = flow.ones_like(x)
    (optimizer := flow.optim.Adam([x], 0.05)).step()
    launches.clear()
    optimizer.step()
    assert launches == ["map"]
    assert_close(x, flow.full((5,), 0.9))


def test_a_kernel_is_loaded_though_idle_memory_fills_the_gpu(gpu, monkeypatch, is_real):
    if is_real:
        pytest.skip("CuPy's pool may have cut the idle block from one that is in use")
    cupy, x = runtime.cupy(), flow.zeros(1, device="cuda")
    flow.empty(2**20, device="cuda")
    full, make = flow.cuda.memory_reserved(), cupy.cuda.Module

    class Module(make):
        def load(self, code):
            if flow.cuda.memory_reserved() >= full:
                raise cupy.cuda.runtime.CUDARuntimeError(runtime.OUT_OF_MEMORY)
            super().load(code)

    monkeypatch.setattr(cupy.cuda, "Module", Module)
    launch(lambda x: x.store(0, x.item(0) + 1.0), 1, 1, x)
    assert x.item() == 1
