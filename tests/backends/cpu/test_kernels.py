"""Each tuned kernel against its array kernel, on awkward sizes, between guard pages."""

import subprocess
import sys

import pytest

import rillflow as flow
from rillflow._core.spec import channels_last_order
from rillflow.nn import functional as F
from tests.backends.guarded import awkward, check_kernels, normal, seeds


def any_order(rng, ndim):
    return [None, channels_last_order(ndim), tuple(rng.permutation(ndim).tolist())][rng.integers(3)]


def small(rng, count, low, high):
    return tuple(rng.integers(low, high + 1, count).tolist())


@pytest.mark.slow
def test_a_read_past_the_end_faults():
    program = """
import numpy as np
from tests.backends.guarded import between_guards
array = between_guards((5,), np.float32, at_end=True)
print(array[4], flush=True)
print(np.lib.stride_tricks.as_strided(array, (6,))[5])
"""
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (child.stdout, child.returncode < 0) == ("nan\n", True)


@seeds(8)
def test_linear_on_a_few_samples(rng):
    rows, (depth, columns) = awkward(rng, most=3), awkward(rng, 2)
    check_kernels(
        lambda x, weight: flow.nn.functional.linear(x[:, 1:], weight[:, 1:]),
        *(normal(rng, rows, depth + 1), normal(rng, 2 * columns + 1, depth + 1)),
    )


@seeds(40)
def test_matmul(rng):
    batch = awkward(rng, 2, most=3)[: rng.integers(3)]
    m, k, n = (size * int(rng.choice([1, 1, 7, 29])) for size in awkward(rng, 3))
    flips = rng.random(2) < 0.5
    a, b = (
        normal(rng, *batch, *(shape[::-1] if flip else shape))
        for shape, flip in zip([(m, k), (k, n)], flips, strict=True)
    )
    check_kernels(lambda a, b: (a.mT if flips[0] else a) @ (b.mT if flips[1] else b), a, b)


@seeds(8)
def test_matmul_of_slices_and_broadcasts(rng):
    m, k, n = awkward(rng, 3)
    a, b = normal(rng, 2, 2 * m, 3 * k), normal(rng, 1, 2 * n)
    check_kernels(lambda a, b: a[:, ::2, 1::3] @ b[:, ::2].expand(2, k, n), a, b)


def convolution_case(rng, channels, filters, groups):
    rank = int(rng.choice([1, 2, 2, 3]))
    kernel, stride, dilation = (small(rng, rank, 1, most) for most in (5 - rank, 3, 2))
    size = [
        d * (k - 1) + awkward(rng, most=24 // rank) for k, d in zip(kernel, dilation, strict=True)
    ]
    options = {"stride": stride, "padding": small(rng, rank, 0, 2), "dilation": dilation}
    x = normal(rng, awkward(rng, most=3), channels * groups, *size)
    weight = normal(rng, filters * groups, channels, *kernel)
    conv = getattr(F, f"conv{rank}d")
    check_kernels(
        lambda x, w: conv(x, w, groups=groups, **options), x, weight, order=any_order(rng, rank + 2)
    )


@seeds(40)
def test_convolution(rng):
    convolution_case(rng, *awkward(rng, 2), groups=1)


@seeds(16)
def test_grouped_convolution(rng):
    convolution_case(rng, *awkward(rng, 2, most=17), groups=awkward(rng, most=5))


@seeds(16)
def test_depthwise_convolution(rng):
    convolution_case(rng, 1, int(rng.choice([1, 1, 2])), groups=awkward(rng))


@seeds(16)
def test_wide_three_by_three_convolution(rng):
    channels, filters = (int(rng.choice([32, 48, 64, 72, 128, 136])) for _ in range(2))
    x = normal(rng, awkward(rng, most=5), channels, *(2 + n for n in awkward(rng, 2, most=33)))
    weight, padding = normal(rng, filters, channels, 3, 3), small(rng, 2, 0, 2)
    check_kernels(lambda x, w: F.conv2d(x, w, padding=padding), x, weight, order=any_order(rng, 4))


@seeds(12)
def test_transposed_convolution(rng):
    channels, filters = awkward(rng, 2, most=33)
    x = normal(rng, 2, channels, *(2 + n for n in awkward(rng, 2, most=9)))
    weight, stride = normal(rng, channels, filters, *small(rng, 2, 1, 4)), small(rng, 2, 1, 3)
    extra = [int(rng.integers(step)) for step in stride]
    check_kernels(lambda x, w: F.conv_transpose2d(x, w, None, stride, 1, extra), x, weight)


@seeds(20)
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_pooling(rng, kind):
    rank = int(rng.integers(1, 4))
    kernel, stride = small(rng, rank, 1, 4), small(rng, rank, 1, 3)
    options = {"padding": [int(rng.integers(k // 2 + 1)) for k in kernel]}
    options["ceil_mode"] = bool(rng.integers(2))
    if kind == "max":
        options |= {"dilation": small(rng, rank, 1, 2), "return_indices": True}
    size = [2 * k + awkward(rng, most=24 // rank) for k in kernel]
    x = normal(rng, awkward(rng, most=3), awkward(rng), *size).round(1)  # Rounding makes ties.
    pool = getattr(F, f"{kind}_pool{rank}d")
    check_kernels(lambda x: pool(x, kernel, stride, **options), x, order=any_order(rng, rank + 2))


@seeds(20)
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(rng, training):
    shape = (2 + awkward(rng, most=5), awkward(rng) * int(rng.choice([1, 1, 33])))
    shape += awkward(rng, 2, most=17)[: rng.integers(3)]
    weight, bias, mean = (normal(rng, shape[1]) for _ in range(3))

    def normalise(x, weight, bias):
        statistics = flow.tensor(mean), flow.tensor(mean * mean + 0.5)
        return F.batch_norm(x, *statistics, weight, bias, training), *statistics

    check_kernels(
        normalise, 3 + normal(rng, *shape), weight, bias, order=any_order(rng, len(shape))
    )


@seeds(24)
def test_pointwise(rng):
    shape = awkward(rng, int(rng.integers(1, 5)), most=17)
    shape = (*shape[:-1], shape[-1] * int(rng.choice([1, 1, 257])))[-3:]
    narrow = [size if rng.random() < 0.6 else 1 for size in shape]

    def formulas(a, b, mask):
        steps = a[..., ::2].tanh() * 0.5, (a.transpose(0, -1) + 1).relu_(), a.clone().add_(b)
        return (
            *steps,
            flow.where(mask, a, b),
            (a * b).sigmoid(),
            a > b,
            a.transpose(0, -1).contiguous(),
        )

    arrays = normal(rng, *shape), normal(rng, *narrow), rng.random(shape) < 0.5
    check_kernels(formulas, *arrays, order=tuple(rng.permutation(len(shape)).tolist()))


@seeds(12)
def test_transposing_copy(rng):
    shape = (awkward(rng, most=3), *(size * int(rng.choice([1, 5])) for size in awkward(rng, 2)))
    order = rng.permutation(3).tolist()
    check_kernels(
        lambda x: x.permute(order).clone(memory_format=flow.contiguous_format), normal(rng, *shape)
    )


@seeds(24)
def test_reductions(rng):
    shape = list(awkward(rng, int(rng.integers(1, 5)), most=5))
    shape[rng.integers(len(shape))] *= int(rng.choice([1, 131, 4099]))
    dims = [dim for dim in range(len(shape)) if rng.random() < 0.5] or [0]
    order = tuple(rng.permutation(len(shape)).tolist())
    check_kernels(
        lambda x: (x.sum(dims), x.amax(dims), x.amin(dims)), normal(rng, *shape), order=order
    )


@seeds(12)
def test_softmax_and_cross_entropy(rng):
    rows, classes = awkward(rng), awkward(rng) * int(rng.choice([1, 31]))
    logits, labels = 5 * normal(rng, rows, classes), rng.integers(classes, size=rows)
    check_kernels(lambda x, y: (x.softmax(0), x.softmax(1), F.cross_entropy(x, y)), logits, labels)


@seeds(8)
def test_sgd_update(rng):
    shape = awkward(rng), awkward(rng) * int(rng.choice([1, 257]))
    options = {"nesterov": bool(rng.integers(2)), "weight_decay": float(rng.choice([0, 0.1]))}

    def steps(parameter, grad):
        optimizer = flow.optim.SGD([parameter], lr=0.1, momentum=0.9, **options)
        parameter.grad = grad
        for _ in range(3):
            optimizer.step()
        return parameter, optimizer.state[parameter]["momentum_buffer"]

    check_kernels(steps, normal(rng, *shape), normal(rng, *shape), grads=False)


@seeds(8)
@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam_update(rng, amsgrad):
    shape = awkward(rng, most=3), awkward(rng, most=9), awkward(rng) * int(rng.choice([1, 31]))
    kind, is_tensor = rng.choice([flow.optim.Adam, flow.optim.AdamW]), rng.random() < 0.5

    def steps(parameter, *grads):
        lr = flow.tensor(0.1) if is_tensor else 0.1
        optimizer = kind([parameter], lr, (0.9, 0.5), weight_decay=0.1, amsgrad=amsgrad)
        for parameter.grad in grads:
            optimizer.step()
        return parameter, optimizer.state[parameter]

    arrays = (normal(rng, *shape) for _ in range(4))
    check_kernels(steps, *arrays, order=any_order(rng, 3), grads=False)


@seeds(8)
def test_random_numbers(rng):
    count = awkward(rng) * int(rng.choice([1, 1021]))
    check_kernels(lambda: (flow.rand(count), flow.randn(count)), tolerance=1e-5)


@seeds(1)
@pytest.mark.parametrize("shape", [(12288, 3), (2, 6080, 4), (8209, 2)])
def test_many_narrow_rows(rng, shape):
    check_kernels(lambda x, row: x * row, normal(rng, *shape), normal(rng, shape[-1]))


@seeds(2)
def test_a_long_formula_on_interleaved_vectors(rng):
    check_kernels(flow.nn.functional.gelu, normal(rng, 32768 + awkward(rng)))
