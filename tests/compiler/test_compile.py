"""`compile` changes nothing that a program can see."""

import pickle
import random

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn, optim
from rillflow.nn import functional as F
from rillflow.utils.checkpoint import checkpoint
from tests.compiler.compiling import assert_as_in_eager_mode, strict
from tests.core.dispatch.plans import planning_at_once
from tests.table.running import assert_close

pytestmark = strict


def pythons_state(wrap):
    class Cache(nn.Module):
        temperature, is_on = 1.0, True

        def __init__(self):
            super().__init__()
            self.position, self.memory = 0, [flow.ones(1)]
            self.register_buffer("keys", flow.zeros(4))

        def forward(self, x):
            self.keys[self.position] = x * random.random() * np.random.rand() * settings["scale"]
            self.position += 1
            return (self.keys.sum() + flow.cat(self.memory).sum() + self.is_on) / self.temperature

    random.seed(0)
    np.random.seed(0)
    function, settings, found = wrap(model := Cache()), {}, []
    for step in range(4):
        settings["scale"], model.temperature, model.is_on = step, 0.5**step, step % 2 == 0
        model.memory.append(flow.ones(1))
        found.append(function(flow.ones(())))
    return found, model.position


def hooks(wrap):
    function, seen = wrap(model := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))), []
    function(flow.ones(2))
    model[0].register_forward_hook(lambda module, args, y: seen.append(y.detach()))
    model[1].register_full_backward_hook(lambda module, grads, _: seen.append(grads[0]))
    for x in flow.randn(3, 2):
        function(x).backward()
    return seen


def optimizer_and_schedule(wrap):
    weight = nn.Parameter(flow.ones(2))
    optimizer = optim.SGD([weight], 0.1, momentum=0.9)
    step, schedule = wrap(optimizer.step), optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        weight.square().sum().backward()
        step()
        schedule.step()
    return weight


def views_and_second_derivatives(wrap):
    x, y = flow.zeros(4), flow.ones(1, requires_grad=True)
    wrap(lambda x: x.add_(1)[:2])(x).fill_(3)
    (slope,) = flow.autograd.grad(wrap(lambda y: y**3)(y), y, create_graph=True)
    return x, flow.autograd.grad(slope, y)


def side_effects_happen_once(wrap):
    seen, weight = [], nn.Parameter(flow.ones(2))
    optimizer = optim.Adam([weight], 0.1)

    @wrap
    def step(x):
        seen.append(len(seen))
        optimizer.zero_grad()
        (weight * x).sin().sum().backward()
        optimizer.step()

    for x in flow.randn(4, 2):
        step(x)
    return seen, weight, optimizer.state_dict()["state"]


def a_constant_that_it_builds(wrap):
    x = flow.ones(64, 64, requires_grad=True)
    wrap(lambda x: x @ flow.arange(64 * 64.0).view(64, 64).cos())(x).sum().backward()
    return x.grad


def branches_on_values(wrap):
    @wrap
    def shrink(x):
        while x.abs().max() > 1:
            x = x / 2 if x.sum().item() > 0 else x / -3
        return x[x > 0] * 2, repr(x.round())

    return [shrink(x * 10) for x in flow.randn(4, 5)]


def aliased_arguments(wrap):
    @wrap
    def update(a, b):
        before = b * 1
        a.mul_(2)
        between = b + 1
        b[1:].sub_(a[:1])
        return before, between, a * b

    x = flow.arange(4.0)
    return update(x, x), update(x[:3], x[1:]), update(x.clone(), x), x, x._version


def memory_that_numpy_shares(wrap):
    given, other = np.ones(3, np.float32), flow.ones(3)

    @wrap
    def mix(x):
        first, second = x * 2, other * 3
        given[0] += 5
        other.numpy()[1] += 7
        x.add_(first + second)
        return given.copy(), (made := x.exp().sin()).numpy().copy(), made + other

    return [mix(flow.from_numpy(given)) for _ in range(3)]


def tensors_that_get_other_data(wrap):
    state = flow.ones(2, 2)

    @wrap
    def swap(x):
        old = state * 2
        state.data = x + old
        stored = pickle.loads(pickle.dumps(state))
        return old, stored, state.t_().mul_(3)

    return [[y.clone() for y in swap(x)] for x in flow.randn(3, 2, 2)]


def a_view_that_the_layout_cannot_show(wrap):
    weight = flow.randn(16, 16, 3, 3)

    @wrap
    def convolve(x):
        y = F.conv2d(x, weight).relu()
        return y, y.view(-1)[320:338]

    y, first = convolve(flow.randn(2, 16, 20, 20))
    y[1].add_(first)
    return y, first


def random_numbers(wrap):
    own = flow.Generator().manual_seed(3)

    @wrap
    def draw(x):
        y = F.dropout(x, 0.5) + flow.rand(8, generator=own)
        flow.randn(3)  # Unused, but it moves the stream.
        state = flow.get_rng_state()
        y = y + flow.randn_like(x)
        flow.set_rng_state(state)
        return y * flow.rand(8)

    return [draw(flow.ones(8)) for _ in range(3)], flow.rand(2)


def exceptions(wrap):
    state, table = flow.zeros(3), flow.randn(4, 3)

    @wrap
    def look_up(x, fails):
        state.add_(1)
        try:
            state.add_(F.embedding((x * 2).long(), table).sum(0))
        except IndexError:
            state.mul_(-1)
        try:
            flow.linalg.cholesky(x.diag() - 1)
        except flow.linalg.LinAlgError:
            state.sub_(0.5)
        if fails:
            raise KeyError(state * 2)

    look_up(flow.tensor([1.0, 9.0]), False)
    with pytest.raises(KeyError) as caught:
        look_up(flow.tensor([0.0, 1.0]), True)
    return state, caught.value.args


def overwritten_tensors_are_refused(wrap):
    y = wrap(lambda x: x.exp().add_(1))(flow.ones(2, requires_grad=True))
    with pytest.raises(RuntimeError, match="modified in place"):
        y.sum().backward()
    return y


def whole_steps(wrap):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout(0.2),
        nn.Flatten(), nn.Linear(36, 5),
    )  # fmt: skip
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return loss

    losses = [step(flow.randn(6, 3, 8, 8), flow.randint(5, (6,))) for _ in range(4)]
    return losses, model.state_dict()


def gradient_penalty(wrap):
    critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))

    @wrap
    def penalty(x):
        (slope,) = flow.autograd.grad(critic(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    for x in flow.randn(2, 5, 3):
        penalty(x.requires_grad_()).backward()
    return [x.grad for x in critic.parameters()]


def custom_functions(wrap):
    class Doubled(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return flow.from_numpy(x.numpy() * 2)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].sum().item()

    x = flow.randn(3, requires_grad=True)
    wrap(lambda x: Doubled.apply(x.sin()).cos())(x).sum().backward()
    return x.grad


def checkpoints(wrap):
    layer, found = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()), []

    def block(x):
        y = layer(x)
        return y.sin().asin() if flow.compiler.is_compiling() else y

    for reentrant in False, True:
        x = flow.randn(3, 4, requires_grad=True)
        inside = wrap(lambda x: checkpoint(block, x * 2, use_reentrant=reentrant))  # noqa: B023
        (inside(x) + checkpoint(wrap(layer), x, use_reentrant=reentrant)).sum().backward()
        found.append(x.grad)
    return found, layer[0].weight.grad


def weights_that_change_between_inferences(wrap):
    model = nn.Sequential(nn.Conv2d(16, 64, 1), nn.BatchNorm2d(64), nn.ReLU()).eval()
    function, found = wrap(model), []
    changes = [
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: model[1].running_mean.data.add_(1),
        lambda: setattr(model[0].weight, "data", flow.randn(64, 16, 1, 1)),
        lambda: setattr(model[1], "eps", 0.5),
        lambda: model[0].weight.numpy().fill(1),
        lambda: model[0].weight.numpy().fill(2),
    ]
    with flow.no_grad():
        for change in changes:
            change()
            found.append(function(flow.randn(2, 16, 6, 6)))
    return found


def graphs_and_compiled_functions_nest(wrap):
    inner, layer = wrap(lambda x: x.sin() * 2), nn.Linear(2, 2)
    graph = nn.Graph.trace(lambda x: inner(layer(x)))

    @wrap
    def outer(x):
        layer.weight.data.mul_(2)
        return inner(graph(x + 1)) + 1

    return [outer(x) for x in flow.randn(3, 2)]


def settings_that_change_midway(wrap):
    @wrap
    def choose(x):
        y = flow.where(x > 0, 1.0, 0.1)
        flow.set_default_dtype(flow.float64)
        try:
            return y, flow.where(x > 0, 1.0, 0.1)
        finally:
            flow.set_default_dtype(flow.float32)

    return choose(flow.randn(4))


PROGRAMS = [
    pythons_state, hooks, optimizer_and_schedule, views_and_second_derivatives,
    side_effects_happen_once, a_constant_that_it_builds, branches_on_values, aliased_arguments,
    memory_that_numpy_shares, tensors_that_get_other_data, a_view_that_the_layout_cannot_show,
    random_numbers, exceptions, overwritten_tensors_are_refused, whole_steps, gradient_penalty,
    custom_functions, checkpoints, weights_that_change_between_inferences,
    graphs_and_compiled_functions_nest, settings_that_change_midway,
]  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_runs_as_in_eager_mode(program):
    assert_as_in_eager_mode(program, tolerance=1e-4)
    with planning_at_once():
        assert_as_in_eager_mode(program, tolerance=1e-4)


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside):
    def program(wrap):
        model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 2))
        low = flow.autocast("cpu", flow.bfloat16)
        y = (wrap(low(model.forward)) if inside else low(wrap(model.forward)))(flow.randn(16, 32))
        y.float().square().sum().backward()
        return y, model[0].weight.grad

    assert_as_in_eager_mode(program, tolerance=2e-2)


def test_each_operator_rounds_as_in_eager_mode():
    def variance(x):
        mean = x.mean(-1)
        return (x * x).mean(-1) - mean * mean

    assert not flow.compile(variance)(flow.full((512, 4), 0.3)).any()


def test_an_error_comes_from_the_line_that_made_the_call():
    def look_up(x):
        return F.embedding((x + 1).long(), flow.ones(2, 2)).sin()

    with pytest.raises(IndexError, match="embedding: index 2 is out of range") as caught:
        flow.compile(look_up)(flow.ones(1))
    (entry,) = (x for x in caught.traceback if x.name == "look_up")
    assert "F.embedding" in str(entry.statement)
    with pytest.raises(RuntimeError, match="zeros: out of memory"):
        flow.compile(lambda: flow.zeros(2**50).dim())()


def test_function_modes_see_the_programs_calls_alone():
    class Noting(flow.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    seen, norm, x = [], nn.BatchNorm1d(2).eval(), flow.ones(3, 2)
    for wrap in (lambda function: function), flow.compile:
        with Noting():
            y = wrap(lambda x: norm(x).relu())(x)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
    assert_close(y, norm(x))
