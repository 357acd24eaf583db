"""What TOSA lacks: int64, errors, writes to arguments, and anything beyond level 8K."""

import math

import pytest

import rillflow as flow
from rillflow import nn
from tests.export.tools import (
    QUICKLY,
    assert_exports,
    assert_identical,
    by_iree,
    by_reference,
    in_reference_model,
)
from tests.table.running import assert_close

F = nn.functional


@pytest.mark.parametrize(
    "function",
    [
        lambda n: n * 2654435761 % 1000,
        lambda n: n + flow.tensor([0, -(2**31) - 1]),
        lambda n: n.clamp(min=2**31),
        lambda n: n.masked_fill(n > 1, 2**40),
        lambda n: F.pad(n, (1, 1), value=2**40),
        lambda n: flow.tensor([1, 2, 2**40])[n],
        lambda n: (n, flow.tensor(2**40)),
        lambda n: n * 65537 * 65537 % 1000,
        lambda n: (n << 40) >> 40,
        lambda n: (n * 1e10).long() > 0,
    ],
)
def test_narrowing_refuses_a_wide_constant_or_value(function):
    with pytest.raises(NotImplementedError, match=r"test_limits.py:\d+: .* must fit int32, got"):
        flow.export.tosa(function, flow.tensor([1, 2]), narrow_int64=True)


def test_narrowing_refuses_a_wide_constant_that_the_examples_miss():
    with pytest.raises(NotImplementedError, match=r"mul, at .* got 2654435761"):
        flow.export.tosa(lambda n: n * 2654435761, flow.tensor([0]), narrow_int64=True)


def test_narrowing_keeps_wide_bounds_and_comparisons():
    def function(n):
        mixed = flow.tensor([-(2**40), 0, 2**31])
        compared = n == mixed, n < mixed, n <= mixed, n > -(2**31) - 1, n >= 2**31
        return compared, n.clamp(-(2**40), 2**40), n.float(), F.max_pool1d(n[None], 2, 1, 1)

    assert_exports(function, flow.tensor([-(2**31), -5, 2**31 - 1]), runners=[by_reference])


def test_the_compiled_function_raises_where_narrowing_overflows():
    def function(a, b, c, d, e, f, x):
        return a * a % 1000, b + 2, c.sum(), d << 20, e.abs(), f**19, x.long()

    good = [
        *map(flow.tensor, [46340, 2**31 - 3, [2**30, 5], -2048, -7, 3]),
        flow.tensor(-(2.0**31)),
    ]
    main = flow.export.tosa(function, *good, narrow_int64=True).compile(*QUICKLY)
    assert_identical(main(*good), function(*good))
    for i, bad in enumerate([46341, 2**31 - 2, [2**30, 2**30], 2048, -(2**31), 4, 2.0**31]):
        with pytest.raises(ValueError, match=r"^\w+: with narrow_int64, each value must fit"):
            main(*good[:i], flow.tensor(bad), *good[i + 1 :])


def test_the_compiled_function_raises_where_the_model_does():
    def function(divisor, index, token, target, step):
        rows, loss = (table[index], F.embedding(token, table)), F.nll_loss(table[:1], target)
        return flow.tensor(-(2**63)) // divisor, rows, loss, 1e30 % step

    table = flow.rand(9, 2)
    good = [flow.tensor([x]) for x in (-1, -9, 8, 1, 7.0)]
    main = flow.export.tosa(function, *good).compile(*QUICKLY)
    for i, bad, kind, message in [
        (0, 0, RuntimeError, "divided by zero"),
        (1, -10, IndexError, "out of range for dimension 0, of size 9"),
        (1, 2**32, IndexError, "out of range"),
        (2, -1, IndexError, "^embedding: "),
        (2, 9, IndexError, "^embedding: "),
        (3, 2, IndexError, "^nll_loss: "),
        (4, 1e-30, RuntimeError, "quotient must not overflow"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            main(*good[:i], flow.tensor([bad]), *good[i + 1 :])
        assert __file__ in caught.value.__notes__[0]
    assert_close(main(*good), function(*good))


def test_a_long_chain_of_checked_scalars_compiles():
    def count(n):
        return sum([n] * 70)

    main = flow.export.tosa(count, flow.tensor(0), narrow_int64=True).compile(*QUICKLY)
    assert main(flow.tensor(3)) == 210


def test_the_text_alone_stays_defined_for_bad_values():
    def risky(a, b, table):
        return a // b, table[a], flow.tensor(1e30) % (table[0] * 1e-30)

    inputs = flow.tensor([-7, 10**6]).int(), flow.tensor([-1, 0]).int(), flow.rand(3, 2)
    results = in_reference_model(flow.export.tosa(risky, *inputs), *inputs)
    assert_identical(
        results, [flow.tensor([7, 0]).int(), inputs[2][[0, 2]], flow.full((2,), math.nan)]
    )


def test_the_compiled_function_writes_to_its_arguments():
    def step(cache, x, at):
        cache[at] = x.mul_(2)
        return cache.sum(0)

    ours, theirs = ([flow.ones(2, 3).t(), flow.tensor([4.0, 5]), flow.tensor([1])] for _ in "ab")
    program = flow.export.tosa(step, *ours)
    assert program.text.splitlines()[1].endswith("-> (tensor<2xf32>) {")
    main = program.compile(*QUICKLY)
    assert_identical([main(*ours), ours], [step(*theirs), theirs])
    with pytest.raises(IndexError):
        main(*ours[:2], flow.tensor([3]))
    with pytest.raises(RuntimeError, match="input 0 is written, so it must not share memory"):
        main(ours[0], ours[0][0], ours[2])
    assert_identical(ours, theirs)


def test_operators_on_many_dimensions_keep_within_the_level(full):
    def function(x, y, z):
        x, y, z = (
            x.view(2, 3, 2, 1, 2, 3, 2, 2),
            y.view(2, 1, 2, 1, 1, 3, 1, 2),
            z.view(3, *[1] * 6),
        )
        results = [
            x.permute(7, 2, 5, 3, 0, 6, 1, 4), x + y, x * z, x.where(y > 0, z), x.sum((1, 5), True),
            x.flip(1, 6), x[1:, ::2, :, :, :1, 1:], F.pad(x, (1, 0, 0, 2)), y.expand_as(x),
            flow.cat([x, x.exp()], 4), x.cumsum(5), x.argmax(1, True),
            x + flow.arange(24.0).view(y.shape),
        ]  # fmt: skip
        return [result.flatten() for result in results]

    assert_exports(
        function, *map(flow.randn, (288, 24, 3)), runners=[by_reference] + [by_iree] * full
    )


def test_windows_keep_within_the_level(full):
    long, short = flow.randn(2, 1, 17000) / 100, flow.randn(2, 1, 3)

    def function(x):
        return (
            F.conv1d(x, long, stride=900, padding=5),
            F.conv1d(x, short, stride=9000),
            F.conv1d(x, short, dilation=4000, stride=500),
            F.conv1d(x[..., :5], short, padding=9000, stride=1000),
            F.conv2d(x.view(1, 1, -1, 2), short[..., None], stride=(8500, 1)),
            F.conv_transpose1d(x[..., :2], short[:1], stride=9000),
            F.avg_pool1d(x, 9000),
            F.max_pool1d(x, 9000),
            F.max_pool1d(x, 2, 9000),
            flow.cat([y * i for i, y in enumerate(x[0, 0, :70].split(1))]),
        )

    assert_exports(function, flow.randn(1, 1, 18000), runners=[by_reference] + [by_iree] * full)


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [
        (lambda x: x.sum(), (1,) * 7, "input 0.* 6 dimensions, got 7"),
        (lambda x: x.view((1,) * 7), (1,), "result 0.* 6 dimensions, got 7"),
        (lambda x: x.sum(), (2**29,), "input 0.* 2 GiB"),
        (lambda x: (x[:, None] - x).sum(), (2**15,), r"sub, at .*test_limits.py.* 2 GiB"),
    ],
)
def test_what_stays_beyond_the_level_is_refused(function, shape, message):
    with pytest.raises(NotImplementedError, match=message):
        flow.export.tosa(function, flow.zeros(()).expand(shape))
