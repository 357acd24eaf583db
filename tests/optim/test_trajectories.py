"""Optimizers step for step against PyTorch's, and each continuing from the other's checkpoint."""

import copy
import io

import numpy as np
import pytest
import torch

import rillflow as flow
from rillflow._core import dialect
from tests.table.running import assert_close, mapped

DECAY = {"weight_decay": 0.1}
SETTINGS = {
    "SGD": [
        DECAY,
        {"momentum": 0.9, "dampening": 0.3},
        {"momentum": 0.9, "nesterov": True} | DECAY,
    ],
    "Adam": [
        DECAY,
        {"amsgrad": True, "betas": (0.5, 0.6)},
        {"decoupled_weight_decay": True} | DECAY,
    ],
    "AdamW": [{"amsgrad": True, "eps": 0.1}],
    "Adamax": [{"eps": 0.1} | DECAY],
    "NAdam": [{"momentum_decay": 0.5} | DECAY, {"decoupled_weight_decay": True} | DECAY],
    "RAdam": [{"betas": (0.5, 0.9), "eps": 0.1} | DECAY, {"decoupled_weight_decay": True} | DECAY],
    "Adagrad": [{"lr_decay": 0.1, "initial_accumulator_value": 0.5} | DECAY],
    "Adadelta": [{"rho": 0.5, "eps": 0.1} | DECAY],
    "RMSprop": [DECAY, {"centered": True, "momentum": 0.5, "alpha": 0.7, "eps": 0.1}],
    "Rprop": [{"etas": (0.3, 3.0), "step_sizes": (0.04, 0.5)}],
    "ASGD": [{"lambd": 0.1, "t0": 2, "alpha": 0.5} | DECAY],
    "Adafactor": [{"lr": 0.5, "d": 1.1, "eps": (0.5, 1.0), "beta2_decay": -0.5} | DECAY],
}
CASES = [(name, x) for name, sets in SETTINGS.items() for x in ({}, {"maximize": True}, *sets)]
SHAPES = [(2, 3, 4), (5,), ()]


class Problem:
    """A bowl with ripples."""

    def __init__(self, framework, name, options, dtype=np.float64, shapes=SHAPES):
        rng = np.random.default_rng(0)
        starts = (rng.normal(size=(*shape, 2)) @ [1, 1j] for shape in shapes)
        starts = (np.array(x if dtype is np.complex128 else x.real, dtype) for x in starts)
        self.framework = framework
        self.xs = [framework.tensor(x, requires_grad=True) for x in starts]
        groups = [{"params": self.xs[:1]}, {"params": self.xs[1:], "lr": 0.02}]
        params = self.xs if name == "LBFGS" else groups
        self.optimizer = getattr(framework.optim, name)(params, **{"lr": 0.05} | options)
        self.evaluations = 0

    def closure(self):
        self.optimizer.zero_grad()
        self.evaluations += 1
        loss = sum((x.abs() ** 2 + (3 * x.real).sin()).sum() for x in self.xs)
        loss.backward()
        return loss.detach()

    def run(self, steps):
        return [self.optimizer.step(self.closure) for _ in range(steps)], self.xs

    def resume(self, other):
        """Take over through a file, as a user would."""
        file = io.BytesIO()
        other.framework.save((other.optimizer.state_dict(), [x.detach() for x in other.xs]), file)
        state, xs = self.framework.load(io.BytesIO(file.getvalue()))
        self.optimizer.load_state_dict(state)
        for x, values in zip(self.xs, xs, strict=True):
            x.data.copy_(values)
        return self


def both(*args, **kwargs):
    return [Problem(framework, *args, **kwargs) for framework in (flow, torch)]


def sorted_state(problem):
    state = problem.optimizer.state_dict()["state"]
    return [(number, sorted(entries.items())) for number, entries in sorted(state.items())]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_steps_and_state(name, options):
    ours, theirs = both(name, options)
    assert_close(ours.run(8), theirs.run(8))
    assert_close(sorted_state(ours), sorted_state(theirs))
    groups = [problem.optimizer.state_dict()["param_groups"] for problem in (ours, theirs)]
    assert groups[0] == groups[1]


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "Adafactor"])
def test_other_dtypes(name, dtype):
    ours, theirs = both(name, SETTINGS[name][-1], dtype, shapes=[(9, 8), (3,)])
    assert_close(ours.run(8), theirs.run(8))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 1}),
        ("Adam", {"eps": 0, "betas": (0, np.float32(0.5))}),
        ("AdamW", {"weight_decay": 0}),
    ],
)
@pytest.mark.parametrize("lr", [1, np.float64(0.1)])
def test_fused_updates_take_any_kind_of_number(name, options, lr):
    ours = Problem(flow, name, options | {"lr": lr}, np.float32, shapes=[(9, 8)])
    plain = mapped(float, options | {"lr": lr})
    assert_close(ours.run(2), Problem(torch, name, plain, np.float32, shapes=[(9, 8)]).run(2))


@pytest.mark.parametrize("name", [*SETTINGS, "LBFGS"])
def test_checkpoints_interchange(name):
    options = SETTINGS[name][-1] if name in SETTINGS else {"max_iter": 3}
    ours, theirs = both(name, options)
    ours.run(3), theirs.run(3)
    fresh = both(name, {})
    resumed = [fresh[0].resume(theirs).run(4), fresh[1].resume(ours).run(4)]
    assert_close(resumed, [theirs.run(4)] * 2, tolerance=1e-7)


@pytest.mark.parametrize("name", [*SETTINGS, "LAMB", "Muon"])
def test_a_rate_that_is_a_tensor_is_never_read(name):
    options = SETTINGS.get(name, [DECAY])[-1]
    plain, problem = (Problem(flow, name, options, shapes=[(2, 3), (3, 1)]) for _ in range(2))
    for group in problem.optimizer.param_groups:
        group["lr"] = flow.tensor([group["lr"]], dtype=flow.float64)
    assert_close(problem.run(7), plain.run(7))

    x = flow.ones(2, 3, device="meta", requires_grad=True)
    optimizer, x.grad = getattr(flow.optim, name)([x], **options), x.detach() + 1
    optimizer.param_groups[0]["lr"] = flow.ones((), device="meta")
    optimizer.step()


@pytest.mark.parametrize(
    ("name", "options"), [case for case in CASES if case[0] != "Adafactor"], ids=str
)
def test_gradients_through_steps_for_the_start_and_the_rate(name, options):
    def end(start, lr):
        x = start.clone()
        optimizer = getattr(flow.optim, name)([x], lr, **options, differentiable=True)
        for _ in range(3):
            x.grad = x.clone().sin()
            optimizer.step()
        return x.square().sum()

    start, lr = (flow.tensor(x, dtype=flow.float64, requires_grad=True) for x in ([1, -2], 0.1))
    slopes = flow.autograd.grad(end(start, lr), [start, lr])
    step = 1e-2 if name == "ASGD" else 1e-6  # It keeps its rate in float32.
    for slope, (a, b) in zip(slopes, [(step, 0), (0, step)], strict=True):
        difference = end(start + a, lr + b) - end(start - a, lr - b)
        assert_close(slope.sum(), difference / (2 * step), tolerance=step)


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}], ids=str
)
def test_muon(options):
    ours, theirs = both("Muon", options, shapes=[(6, 3), (2, 5)])
    starts = copy.deepcopy([ours.xs, theirs.xs])
    moves = [
        [x - start for x, start in zip(problem.run(3)[1], xs, strict=True)]
        for problem, xs in zip((ours, theirs), starts, strict=True)
    ]
    assert_close(*moves, tolerance=3e-2)  # The moves are worked out in bfloat16.


WOLFE = {"line_search_fn": "strong_wolfe"}


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize(
    "options",
    [
        {"max_iter": 5, "history_size": 2},
        {"lr": 0.3, "max_eval": 3},
        {"lr": 0.3, "tolerance_change": 0.05},
        {"lr": 1, "tolerance_grad": 0.1} | WOLFE,
        *(
            {"lr": lr, "max_iter": 4, "max_eval": n} | WOLFE
            for lr in (1e-3, 1, 30)
            for n in (3, 50)
        ),
    ],
    ids=str,
)
def test_lbfgs(options, dtype):
    ours, theirs = both("LBFGS", options, dtype)
    assert_close(ours.run(2), theirs.run(2), tolerance=1e-6)
    assert ours.evaluations == theirs.evaluations
    counts = [
        [p.optimizer.state[p.xs[0]][k] for k in ("n_iter", "func_evals")] for p in (ours, theirs)
    ]
    assert counts[0] == counts[1]


def test_lbfgs_backs_away_from_where_the_loss_is_undefined():
    x = flow.tensor([2.0], requires_grad=True)
    optimizer = flow.optim.LBFGS([x], lr=50, max_eval=200, **WOLFE)

    def closure():
        optimizer.zero_grad()
        (loss := (x - x.log()).sum()).backward()
        return loss

    optimizer.step(closure)
    assert x.item() == pytest.approx(1, abs=1e-3)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.1}),
        ("SparseAdam", {}),
        ("SparseAdam", {"betas": (0.5, 0.7), "eps": 0.1, "maximize": True}),
    ],
    ids=str,
)
def test_sparse_gradients(name, options):
    def train(framework):
        values = framework.linspace(-1, 2, 15).view(5, 3)
        table = framework.nn.Embedding.from_pretrained(values, freeze=False, sparse=True)
        optimizer = getattr(framework.optim, name)(table.parameters(), lr=0.1, **options)
        for rows in [0, 2, 0], [3], [], [2, 3, 3]:
            optimizer.zero_grad()
            table(framework.tensor(rows).long()).sin().sum().backward()
            optimizer.step()
        return table.weight, sorted(optimizer.state[table.weight].items())

    assert_close(train(flow), train(torch))


@pytest.mark.parametrize("decoupled", [True, False])
@pytest.mark.parametrize("corrected", [True, False])
def test_lamb(rng, decoupled, corrected):
    x, *grads = rng.normal(size=(4, 3, 2))
    parameter, mean, square = flow.tensor(x, requires_grad=True), 0, 0
    optimizer = flow.optim.LAMB([parameter], 0.1, (0.8, 0.9), 0.01, 0.2, decoupled, corrected)
    for step, grad in enumerate(grads, 1):
        parameter.grad = flow.tensor(grad)
        optimizer.step()
        grad = grad if decoupled else grad + 0.2 * x
        mean, square = 0.8 * mean + 0.2 * grad, 0.9 * square + 0.1 * grad**2
        filled = (1 - 0.8**step, 1 - 0.9**step) if corrected else (1, 1)
        move = mean / filled[0] / (np.sqrt(square / filled[1]) + 0.01)
        x = x - 0.1 * np.linalg.norm(x) / np.linalg.norm(move) * (move + 0.2 * x * decoupled)
    np.testing.assert_allclose(parameter.detach().numpy(), x)


def test_lamb_moves_a_parameter_of_zeros():
    x = flow.zeros(2, requires_grad=True)
    x.grad = flow.ones(2)
    flow.optim.LAMB([x], lr=0.5).step()
    assert x.tolist() == pytest.approx([-0.5, -0.5])


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_adam_without_bias_correction(name):
    x = flow.zeros(1, requires_grad=True)
    x.grad = flow.ones(1)
    getattr(flow.optim, name)([x], 1.0, (0.9, 0.75), do_bias_correction=False).step()
    assert x.item() == pytest.approx(-0.1 / 0.5)


@pytest.mark.parametrize("name", ["Adam", "NAdam", "RMSprop", "Adagrad"])
def test_a_gradient_whose_square_overflows(name):
    def end(framework):
        x = framework.ones(64, requires_grad=True)
        optimizer = getattr(framework.optim, name)([x])
        for value in 1e30, 1.0, 1.0:
            x.grad = framework.full_like(x, value)
            optimizer.step()
        return x

    assert_close(end(flow), end(torch))


class Slope(flow.nn.Graph):
    """Every gradient is 2."""

    def __init__(self, name, options):
        super().__init__()
        self.layer = flow.nn.Linear(1, 1, bias=False)
        flow.nn.init.zeros_(self.layer.weight)
        self.add_optimizer(getattr(flow.optim, name)(self.layer.parameters(), 1.0, **options))

    def build(self, x):
        self.layer(x).sum().backward()


@pytest.mark.parametrize(
    ("name", "options", "moves"),
    [
        ("SGD", {"momentum": 0.5, "dampening": 0.25}, [1.5, 2.25]),
        ("RMSprop", {"alpha": 0.5, "eps": 7.0}, [2 / 9**0.5, 2 / 10**0.5]),
        ("RMSprop", {"alpha": 0.5, "eps": 7.0, "centered": True}, [2 / 8**0.5, 2 / 7.75**0.5]),
    ],
)
def test_oneflows_programs_get_oneflows_formulas(name, options, moves):
    x = flow.zeros(1, requires_grad=True)
    x.grad = flow.tensor([2.0])
    with dialect.selected("oneflow"):
        optimizer, graph = getattr(flow.optim, name)([x], 1.0, **options), Slope(name, options)
        for total in np.cumsum(moves):
            optimizer.step(), graph(x.grad)
            assert [x.item(), graph.layer.weight.item()] == pytest.approx([-total] * 2)
