"""A captured program is right at every size that it accepts, or the capture fails."""

import itertools
import math
import random

import numpy as np
import pytest

import rillflow as flow
import rillflow.nn.functional as F
from rillflow import nn
from rillflow._core.sizes import sym_int
from rillflow.export import CaptureError, Dim
from rillflow.export._capture import expressions
from rillflow.export._capture.capture import capture
from rillflow.export._capture.interpreter import run
from rillflow.export._capture.proofs import Prover

BOTH = ({0: Dim("rows"), 1: Dim("columns")},)
TABLE = flow.arange(64.0)


def written(x):
    y = x.clone()
    view = y.t()[1:]
    view += 1
    y[:, -1] = 7
    y.diagonal().mul_(2)
    y.view(-1)[::3] = 0
    return y, view * 1


EVERYWHERE = {
    "broadcasting": lambda x: x[:, None] * x[None] + x.sum(0),
    "reshapes": lambda x: x.t().reshape(-1).view(x.shape[1], -1).flatten(),
    "slices": lambda x: (x[1:], x[:, :3], x[-2:, ::2], x[:, 2:-1], x[:, x.shape[1] // 2 :]),
    "a table": lambda x: x + TABLE[: x.shape[1]],
    "ranges": lambda x: flow.arange(x.shape[0], x.numel() + x.shape[0]).view(x.shape),
    "numbers": lambda x: (x / x.shape[1] ** 0.5, flow.tensor(x.shape), x.shape[0] * 2),
    "rounding": lambda x: x.new_ones(math.ceil(x.shape[0] / 2), sym_int(x.shape[1] * 1.5)),
    "masks": lambda x: (x.tril() + x.triu(2), flow.eye(x.shape[0])),
    "writes": written,
    "windows": lambda x: F.max_pool2d(
        F.conv2d(x[None], flow.ones(2, 1, 3, 3), None, 2, 1), 3, 2, 1
    ),
    "attention": lambda x: F.scaled_dot_product_attention(
        *[x[..., None].expand(-1, -1, 4)] * 3, is_causal=True
    ),
    "joining": lambda x: flow.cat([x, F.pad(x, (1, 2))], 1).repeat(2, 1).mean(0),
    "einsum": lambda x: flow.einsum("ab,cb,cd->ad", x, x, x),
    "padding to a multiple": lambda x: F.pad(x, (0, -x.shape[1] % 3)).unflatten(1, (-1, 3)),
    "chunks": lambda x: flow.cat([x, -x]).chunk(2),
    "whole windows": lambda x: (F.max_pool2d(x[None], x.shape), F.avg_pool2d(x[None], x.shape)),
    "isinstance": lambda x: x + isinstance(x.shape[0], int),
}


@pytest.mark.parametrize("example", [(1, 1), (4, 4)])
@pytest.mark.parametrize("name", EVERYWHERE)
def test_a_program_holds_at_other_sizes(name, example):
    program = capture(EVERYWHERE[name], [flow.randn(example)], None, BOTH)
    for shape in (1, 1), (1, 6), (5, 1), (2, 2), (3, 7):
        x = flow.randn(shape)
        flow.testing.assert_close(run(program, [x]), EVERYWHERE[name](x))


FIXING = {
    "int": lambda x: x * int(x.shape[0]),
    "len": lambda x: x * len(x),
    "range": lambda x: sum(x[i] for i in range(x.shape[0])),
    "iteration": lambda x: list(x),
    "math": lambda x: x * math.sqrt(x.shape[0]),
    "numpy": lambda x: x * np.zeros(x.shape[0]).size,
    "list": lambda x: flow.stack([x] * x.shape[0]),
    "dict": lambda x: x * {3: 2}.get(x.shape[0], 1),
    "view": lambda x: x.view(12),
    "broadcast": lambda x: x + flow.ones(3, 1),
    "equality": lambda x: x if x.shape[0] == 3 else -x,
    "stride": lambda x: x * x.stride(0),
}


@pytest.mark.parametrize("name", FIXING)
def test_fixing_a_size_names_the_line(name):
    line = FIXING[name].__code__.co_firstlineno
    with pytest.raises(CaptureError, match=rf"rows cannot vary.*test_capture.py:{line}"):
        capture(FIXING[name], [flow.ones(3, 4)], None, ({0: Dim("rows")},))
    program = capture(FIXING[name], [flow.ones(3, 4)], None, ({0: Dim.AUTO},))
    assert program.inputs[0].shape == (3, 4)


def test_a_caught_error_still_fails():
    def model(x):
        try:
            return x * int(x.shape[0])
        except RuntimeError:
            return x

    with pytest.raises(CaptureError, match="cannot vary"):
        capture(model, [flow.ones(3, 4)], None, BOTH)


def test_a_branch_on_a_value_names_the_line():
    with pytest.raises(CaptureError, match=r"values are not known.*test_capture.py"):
        capture(lambda x: x if x.sum() > 0 else -x, [flow.ones(3)])


@pytest.mark.parametrize(
    ("model", "refused"),
    [
        (lambda x: x if x.shape[0] > 2 else -x, (2, 4)),
        (lambda x: x.squeeze(), (1, 4)),
        (lambda x: x[-x.shape[1] :], (3, 0)),
        (lambda x: x.view(-1, 2), (3, 3)),
    ],
)
def test_a_decision_is_checked_in_each_run(model, refused):
    program = capture(model, [flow.ones(3, 4)], None, BOTH)
    flow.testing.assert_close(run(program, [x := flow.randn(5, 2)]), model(x))
    with pytest.raises(RuntimeError, match=r"holds only where.*test_capture.py"):
        run(program, [flow.ones(refused)])


def test_a_leak_is_caught_at_another_size():
    with pytest.raises(CaptureError, match="differs from the model"):
        capture(lambda x: x + (type(x.shape[0]) is int), [flow.ones(3, 4)], None, BOTH)


def test_dims_are_checked():
    n = Dim("n", min=2, max=5)
    shapes = {"x": [n], "y": {"a": {0: 2 * n + 1}}}
    program = capture(
        lambda x, y, k: x * y["a"][1::2] * k,
        [flow.ones(2)],
        {"y": {"a": flow.ones(5)}, "k": 3},
        shapes,
    )
    assert run(program, [flow.ones(3)], {"k": 3, "y": {"a": flow.ones(7)}}).tolist() == [3] * 3
    for x, y, k, message in (3, 8, 3, "y_a must be"), (6, 13, 3, "2 to 5"), (2, 5, 4, "fixed as 3"):
        with pytest.raises(RuntimeError, match=message):
            run(program, [flow.ones(x)], {"y": {"a": flow.ones(y)}, "k": k})
    for bad in {"z": None}, {"x": [n, n]}, {"x": [4]}, {"x": [Dim("n", min=3)]}:
        with pytest.raises(ValueError, match=r"\bx\b"):
            capture(lambda x: x, [flow.ones(2)], None, bad)


def test_state_is_written_by_runs_and_not_by_the_capture():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", flow.zeros(()))
            self.norm = nn.BatchNorm1d(2)

        def forward(self, x):
            self.calls = self.calls + 1
            self.last = x.add_(self.calls)
            return self.norm(x)

    model, twin = Counter(), Counter()
    program = capture(model, [flow.ones(3, 2)], None, ({0: Dim("batch")},))
    assert model.calls == 0
    assert not hasattr(model, "last")
    for size in 4, 2:
        y = (x := flow.randn(size, 2)).clone()
        flow.testing.assert_close((run(program, [x]), x), (twin(y), y))
    flow.testing.assert_close(model.state_dict(), twin.state_dict())


def test_each_run_draws_afresh():
    program = capture(lambda x: x + flow.randn_like(x), [flow.ones(3, 4)], None, BOTH)
    assert not flow.equal(*(run(program, [flow.ones(2, 5)]) for _ in range(2)))


def test_algebra_and_proofs_agree_with_python():
    rng, ranges = random.Random(0), {"a": (1, 6), "b": (0, math.inf)}
    points = [{"a": a, "b": b} for a, b in itertools.product(range(1, 7), (0, 1, 2, 5, 12, 31))]

    def made(depth):
        if not depth:
            x = rng.choice(["a", "b", "a", -3, -1, 2, 4])
            return (expressions.Expr("size", x) if x in ranges else x), [
                p.get(x, x) for p in points
            ]
        op = rng.choice(["add", "add", "mul", "floordiv", "floordiv", "mod", "min", "max"])
        (a, left), (b, right) = made(depth - 1), made(rng.randrange(depth))
        if op in ("floordiv", "mod") and 0 in right:
            return a, left
        return expressions.build(op, a, b), list(map(expressions.OPERATORS[op], left, right))

    proved = 0
    for _ in range(300):
        (a, left), (b, right), op = made(3), made(1), rng.choice(["eq", "ne", "ge", "gt"])
        assert [expressions.evaluate(a, p) for p in points] == left
        claim, truths = (
            expressions.build(op, a, b),
            list(map(expressions.OPERATORS[op], left, right)),
        )
        assert [expressions.evaluate(claim, p) for p in points] == truths
        if (truth := Prover(ranges).truth(claim)) is not None:
            proved += 1
            assert set(truths) == {truth}, claim
    assert proved > 50


def test_small_sizes_are_admitted_only_where_the_program_is_the_same():
    def model(new, past):
        offset = 0 if past.numel() == 0 else past.shape[0]
        positions = flow.arange(new.shape[0]) + offset
        is_causal = new.shape[0] > 1 and False
        return flow.cat([past, new * positions + is_causal])

    shapes = [Dim("new")], [Dim("past")]
    program = capture(model, [flow.ones(1), flow.ones(0)], None, shapes)
    for sizes in itertools.product((1, 4), (0, 1, 2)):
        inputs = list(map(flow.randn, sizes))
        flow.testing.assert_close(run(program, inputs), model(*inputs))
    with pytest.raises(CaptureError, match=r"holds only where new >= 2.*test_capture.py"):
        capture(lambda x: x if x.shape[0] > 1 else -x, [flow.ones(1)], None, shapes[:1])


def write_to_a_reshape(x):
    x.t().reshape(-1).add_(1)
    return x


def write_after_a_copy(x):
    y = x.t().contiguous()
    x.add_(1)
    return y


def write_to_a_part(x):
    x[:, :4].contiguous().zero_()
    return x


def write_to_every_other(x):
    x[:, ::2].flatten().zero_()
    return x


@pytest.mark.parametrize("example", [(3, 4), (3, 5)])
@pytest.mark.parametrize(
    "writer", [write_to_a_reshape, write_after_a_copy, write_to_a_part, write_to_every_other]
)
def test_whether_a_reshape_copies_is_a_condition_where_a_write_shows_it(writer, example):
    def model(x):
        return writer(x * 1)

    program, served = capture(model, [flow.randn(example)], None, BOTH), 0
    line = f"test_capture.py:{writer.__code__.co_firstlineno + 1}"
    for x in map(flow.randn, itertools.product((1, 2, 3), range(1, 8))):
        try:
            result = run(program, [x])
        except RuntimeError as error:
            message = str(error)
        else:
            flow.testing.assert_close(result, model(x))
            served += 1
    assert served > 1
    assert line in message


def test_a_write_to_a_copy_alone_needs_no_condition():
    program = capture(lambda x: (-x).t().reshape(-1).relu_(), [flow.ones(3, 4)], None, BOTH)
    assert all(x.is_about_emptiness for x in program.conditions)


@pytest.mark.parametrize("key", ["1", "3"])
def test_a_size_in_a_string_is_tried_at_the_example_and_at_one(key):
    with pytest.raises(CaptureError, match=rf"differs from the model at rows = {key}.*string"):
        capture(lambda x: x * {key: 2}.get(f"{x.shape[0]}", 1), [flow.ones(3, 4)], None, BOTH)


def test_programs_with_state_and_random_numbers_are_compared_too():
    norm, state = nn.BatchNorm1d(4), flow.get_rng_state()

    def model(x):
        norm.weight.data = norm.weight.data * 2
        return F.dropout(x), norm(x) + (type(x.shape[0]) is int)

    with pytest.raises(CaptureError, match="differs from the model"):
        capture(model, [flow.ones(3, 4)], None, ({0: Dim("rows")},))
    flow.testing.assert_close(norm.state_dict(), nn.BatchNorm1d(4).state_dict())
    assert flow.equal(flow.get_rng_state(), state)


@pytest.mark.parametrize("number", [len, lambda x: np.sqrt(x.shape[0])])
def test_a_plain_number_gets_advice(number):
    with pytest.raises(CaptureError, match=r"x.shape\[0\] for len\(x\), n \*\* 0.5 for sqrt"):
        capture(lambda x: x * number(x), [flow.ones(3, 4)], None, BOTH)
