"""The int8 product: its kernels for each family of processors, and its rules."""

import functools

import numpy as np
import pytest

import rillflow as flow
from rillflow._backends.cpu.runtime import kernel
from rillflow._codegen import compiler
from rillflow._codegen.target import Target, host
from rillflow._core.spec import make_spec
from rillflow.quantization import _kernels
from rillflow.quantization._packing import Packed, dequantized, packed_shape, quantized
from rillflow.quantization._product import int8_linear, int8_linear_p
from tests.backends.guarded import awkward, check_kernels, guarded_memory, normal, seeds
from tests.ops.test_signatures import check_signatures
from tests.settings import configured

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx,+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512vl,+avx512bw"
TARGETS = {  # And the instruction that each multiplies with.
    "avx2": (Target(X86, "haswell", AVX2), "vpmaddwd"),
    "avx-vnni": (Target(X86, "alderlake", f"{AVX2},+avxvnni"), "vpdpbusd"),
    "avx512": (Target(X86, "skylake-avx512", AVX512), "vpmaddwd"),
    "avx512-vnni": (Target(X86, "cascadelake", f"{AVX512},+avx512vnni"), "vpdpbusd"),
    "sse2": (Target(X86, "x86-64", "+sse2"), "pmaddwd"),
    "portable": (Target(X86, "sandybridge", "+avx"), "vpm"),
    "neon": (Target(ARM, "neoverse-n1", "+neon,+dotprod"), "sdot"),
}
FAMILIES = [
    pytest.param(name, marks=[pytest.mark.repetition] * (name not in ("avx2", "avx512-vnni")))
    for name in TARGETS
]
FLOAT32 = np.dtype(np.float32)


def operands(rng, rows, inputs, outputs, group_size):
    weight = normal(rng, outputs, inputs)
    weight[:, 0] = 3 + weight[:, 0] / 100  # A column with a centre.
    packed = quantized(flow.tensor(weight), group_size)
    return normal(rng, *rows, inputs), *(x.numpy() for x in packed), normal(rng, outputs)


@seeds(8)
def test_tuned_kernels_agree_with_the_array_kernel(rng):
    for rows in (), (awkward(rng),), (2, awkward(rng)):
        inputs, outputs = awkward(rng) * int(rng.choice([1, 3])), awkward(rng) * 2 - 1
        arrays = operands(rng, rows, inputs, outputs, rng.choice([4, 20, 64, None]))
        features = outputs, inputs

        def product(x, *weights, features=features):
            return int8_linear(x, *weights, *features), int8_linear(
                x, *weights[:3], None, *features
            )

        check_kernels(product, *arrays, grads=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_sums_the_largest_levels_exactly(family, monkeypatch):
    """A kernel that this processor cannot run is only compiled."""
    target, instruction = TARGETS[family]
    for name in "_rounding_kernel", "_product_kernel":
        monkeypatch.setattr(_kernels, name, functools.cache(getattr(_kernels, name).__wrapped__))
    listing = compiler.assembly(_kernels._product_kernel(FLOAT32, True).source(target), target)
    assert instruction in listing
    if not all(host().has(feature[1:]) for feature in target.features.split(",")):
        return
    for module in kernel, _kernels:
        monkeypatch.setattr(module, "host", lambda: target)
    rng = np.random.default_rng(0)
    for rows, inputs, outputs, group_size in (1, 203, 37, 24), (3, 90, 7, None), (59, 131, 83, 64):
        shape = packed_shape(outputs, inputs, group_size)
        levels = rng.choice(np.int8([-128, -128, -127, 127, 127, 0, 5]), shape)
        x = rng.choice(np.float32([-127, 127]), (rows, inputs))
        scales, columns = np.ones((*shape[:2], 16), np.float32), np.float32([[0], [1]])
        packed = Packed(*map(flow.tensor, (levels, scales, columns.repeat(inputs, 1))))
        with configured(jit=False):
            expected = x.astype(int) @ dequantized(packed, outputs, inputs).numpy().astype(int).T
        out, arrays = make_spec(expected.shape, flow.float32), [one.numpy() for one in packed]
        with guarded_memory(at_end=True):
            actual = _kernels._int8_linear(out, x, *arrays, None, features=(outputs, inputs))
        np.testing.assert_array_equal(actual, expected)


def test_a_long_row_does_not_overflow():
    layer = flow.nn.Linear(140_000, 2, bias=False)
    layer.weight.data[0], layer.weight.data[1] = 1, -1
    result = flow.quantize(layer, group_size=None)(flow.ones(140_000))
    np.testing.assert_allclose(result, [140_000, -140_000], rtol=1e-6)


@pytest.mark.parametrize("jit", [True, False])
def test_rows_keep_to_themselves_at_any_magnitude(jit):
    x, *weights = map(flow.tensor, operands(np.random.default_rng(0), (8,), 70, 19, 32))
    x[0, 0], x[1, 69], x[2, 33] = flow.inf, flow.nan, -flow.inf
    x[3], x[4], x[5], x[6] = 0, x[7] * 2.0**100, x[7] * 2.0**-100, x[7] * 1e-42
    with configured(jit=jit):
        y, alone = (int8_linear(one, *weights[:3], None, 19, 70) for one in (x, x[7]))
    assert y[:3].isnan().all() and not y[3].any() and y[6].abs().max() < 1e-36
    for row in y[4] * 2.0**-100, y[5] * 2.0**100, y[7]:
        np.testing.assert_allclose(row, alone, rtol=0, atol=0 if jit else 1e-5)


def test_the_decomposition_and_the_signatures_hold():
    x, *weights = map(flow.tensor, operands(np.random.default_rng(0), (4, 3), 50, 21, 16))
    expected = int8_linear_p.decompose(x, *weights, features=(21, 50))
    np.testing.assert_allclose(int8_linear(x, *weights, 21, 50), expected, atol=1e-5)
    assert len(int8_linear_p.sbp(x._spec, features=(21, 50))) == 2
    check_signatures(int8_linear_p, [x, *weights], {"features": (21, 50)}, set())


@pytest.mark.parametrize("position", range(5))
def test_operands_that_do_not_fit_never_reach_a_kernel(position):
    good = list(map(flow.tensor, operands(np.random.default_rng(0), (), 50, 21, 16)))
    one = good[position]
    shorter = [one.narrow(dim, 0, size - 1) for dim, size in enumerate(one.shape)]
    for bad in *shorter, one.long():
        with pytest.raises(RuntimeError, match=r"must|do not fit"):
            int8_linear_p(*good[:position], bad, *good[position + 1 :], features=(21, 50))


@pytest.mark.parametrize("rows", [1, 512])
def test_large_products_have_many_tasks(rows):
    for outputs, inputs in (4096, 4096), (1536, 576), (50257, 768):
        panels = -(-outputs // 16)
        assert -(-rows // 48) * -(-panels // _kernels.task_panels(rows, panels, inputs)) >= 64
