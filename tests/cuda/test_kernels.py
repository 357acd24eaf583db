"""The generated kernels: NVIDIA's assembler takes them all, and they give the CPU's values."""

import importlib.metadata
import inspect
import itertools
import subprocess

import pytest

import rillflow as flow
from rillflow._backends.cuda import elementwise, random
from rillflow._backends.cuda.kernel import GpuKernel
from rillflow._backends.formulas import has_vector_kernel
from rillflow._backends.fusion import Expression, Instruction
from rillflow._core.device import usable_device
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow._core.spec import make_spec
from rillflow._ops.pointwise.definition import MASK
from rillflow._ops.random.draws import uniform_p
from tests.settings import configured
from tests.table.running import assert_close

WIDE_DTYPES = flow.float32, flow.float64, flow.int64
ATTRS = {
    "decays": [False, True], "nesterov": [False, True], "exponent": [2, 3, -1, 0.5],
    "classes": [3], "ignored": [1], "steps": [3], "order": [1],
}  # fmt: skip


def formula_kernels():
    for primitive in PRIMITIVES.values():
        if primitive.formula is None:
            continue
        dtypes = [flow.bool if name == MASK else flow.float32 for name in primitive.operand_names]
        specs = [make_spec((2,), dtype) for dtype in dtypes]
        names = inspect.getfullargspec(primitive.formula).kwonlyargs
        for values in itertools.product(*(ATTRS.get(name, [None]) for name in names)):
            attrs = dict(zip(names, values, strict=True))
            if not has_vector_kernel(primitive, specs, attrs):
                continue
            try:
                results = primitive.infer(*specs, **attrs)
            except RuntimeError:  # It takes only integers.
                continue
            outputs = [x.dtype for x in (results if isinstance(results, tuple) else [results])]
            kinds, items = (*dtypes, *outputs), tuple(attrs.items())
            kernel = elementwise.kernel_for(primitive.formula, items, kinds, len(dtypes), 2)
            yield primitive.name, kernel


def other_kernels():
    mul, tanh = (PRIMITIVES[name].formula for name in ("mul", "tanh"))
    steps = Instruction("mul", mul, (), (0, 1)), Instruction("tanh", tanh, (), (2,))
    for rank in 0, 1, 5:
        dtypes = flow.float32, None, flow.float32, flow.float32
        yield "fused", elementwise.kernel_for(Expression(steps, (2, 3)), (), dtypes, 2, rank)
    for dtype in WIDE_DTYPES:
        yield "uniform", random.kernel_for(dtype)


def test_every_kernel_assembles_for_sm_90(tmp_path):
    try:
        tools = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("NVIDIA has no assembler for this system")
    kernels = [*formula_kernels(), *other_kernels()]
    assert {"add", "where", "erf", "adam", "sgd_momentum", "box_muller"} <= dict(kernels).keys()
    parts = [kernel.ptx().partition(".visible .entry kernel(") for _, kernel in kernels]
    entries = (f".visible .entry kernel{i}({part[2]}" for i, part in enumerate(parts))
    (source := tmp_path / "kernels.ptx").write_text(parts[0][0] + "".join(entries))
    ptxas = tools.locate_file("nvidia/cuda_nvcc/bin/ptxas")
    command = [ptxas, "-arch=sm_90", "--warning-as-error", "-v", source, "-o", tmp_path / "cubin"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("Compiling entry function") == len(kernels)


@pytest.fixture
def launches(gpu, monkeypatch):
    counts, launch = [], GpuKernel.__call__

    def counting(kernel, count, *arguments):
        counts.append(count)
        launch(kernel, count, *arguments)

    monkeypatch.setattr(GpuKernel, "__call__", counting)
    return counts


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
    assert len(launches) == 3


def test_a_thread_takes_several_elements_of_a_large_tensor(launches):
    x = flow.randn(2**20 + 3)
    assert flow.equal((x.cuda() + 1).cpu(), x + 1)
    assert launches == [x.numel()]


def test_an_optimizers_step_is_one_launch(launches):
    x = flow.ones(5, device="cuda", requires_grad=True)
    x.grad = flow.ones_like(x)
    flow.optim.Adam([x], 0.1).step()
    assert launches == [5]
    assert_close(x, flow.full((5,), 0.9))


def test_a_graph_fuses_a_chain_into_one_launch(launches):
    def chain(x):
        return (x * 2 + 1).tanh() * (x > 0)

    x = flow.randn(6)
    assert_close(flow.nn.Graph.trace(chain)(x.cuda()), chain(x))
    assert launches == [6]
