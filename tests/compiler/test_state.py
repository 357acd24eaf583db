"""State around a traced function: what is carried along, what is noticed, and what is put back."""

import copy
import dataclasses

import numpy as np
import pytest

import rillflow as flow
from rillflow import nn, optim
from rillflow._core import dialect
from tests.compiler.test_graph import Predict, Train, batch, eager_step, mlp
from tests.table.running import assert_close


def check_like_eager(scenario, wrap):
    """`scenario(wrap)` makes its own state, and gives all that it sees."""
    flow.manual_seed(0)
    expected = scenario(lambda function: function)
    flow.manual_seed(0)
    assert_close(scenario(wrap), expected, tolerance=1e-5)


class Stateful(nn.Module):
    def __init__(self, step, **state):
        super().__init__()
        self.step = step
        vars(self).update(state)

    def forward(self, x):
        return self.step(self, x)


def swap(a, b, x):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def share_and_edit(a, b, x):
    a.add_(x)
    b.t().copy_(a)
    a[0] = 7


def swap_data(a, b, x):
    a.data, b.data = b.data, a.data


@pytest.mark.parametrize("write", [swap, share_and_edit, swap_data])
def test_states_are_written_all_at_once(write):
    def scenario(wrap):
        a, b = flow.randn(3, 3), flow.randn(3, 3)
        function = wrap(lambda x: (y := a * b * x, write(a, b, x))[0] + y)
        return [(function(flow.randn(3, 3)), a.clone(), b.clone()) for _ in range(3)]

    check_like_eager(scenario, nn.Graph.trace)


def shift(self, x):
    y = self.last - self.earlier
    self.last, self.earlier = x * 2, self.last
    return y


def smooth(self, x):
    self.last = x + 1 if self.last is None else self.last * 0.5 + x
    return self.last * 1


def test_a_tensor_that_moves_to_another_attribute():
    def scenario(wrap):
        function = wrap(Stateful(shift, last=flow.randn(2), earlier=flow.randn(2)))
        return [function(flow.randn(2)) for _ in range(4)]

    check_like_eager(scenario, Predict)


def test_attributes_that_share_memory_cannot_be_assigned():
    zeros = flow.zeros(2)
    with pytest.raises(RuntimeError, match="must not share memory"):
        Predict(Stateful(shift, last=zeros, earlier=zeros))(flow.ones(2))


def test_state_that_starts_as_none_and_is_reset():
    def scenario(wrap):
        function, found = wrap(model := Stateful(smooth, last=None)), []
        for _ in range(2):
            model.last = None
            found += [function(flow.randn(2)) for _ in range(3)]
        return found

    check_like_eager(scenario, Predict)


def test_a_generator_that_is_seeded_inside_restarts_in_every_run():
    def scenario(wrap):
        outer = flow.Generator()
        makers = [
            flow.Generator,
            lambda: flow.Generator().manual_seed(1),
            lambda: outer.manual_seed(2),
        ]
        function = wrap(lambda: [flow.rand(2, generator=make()) for make in makers])
        return [(function(), flow.rand(2, generator=outer)) for _ in range(3)]

    check_like_eager(scenario, nn.Graph.trace)


def test_a_new_member_is_noticed():
    function, x = Predict(model := nn.Sequential(nn.Tanh())), flow.randn(3)
    function(x)
    model.append(nn.Sigmoid())
    assert_close(function(x), model(x))


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.weight_norm])
def test_weights_that_a_hook_assigns(norm):
    def scenario(wrap):
        function = wrap(layer := norm(nn.Linear(3, 2)))
        return [function(x).detach() for x in flow.randn(4, 3)], layer.state_dict()

    check_like_eager(scenario, Predict)


def test_lazy_layers_get_their_shapes_eagerly():
    model, x = nn.Sequential(nn.LazyLinear(2)), flow.ones(3)
    with pytest.raises(RuntimeError, match="LazyLinear must first be called eagerly"):
        Predict(model)(x)
    assert_close(model(x), Predict(model)(x))


def test_a_new_array_does_not_become_state():
    with pytest.raises(RuntimeError, match="made from a NumPy array must not be written"):
        nn.Graph.trace(lambda x: flow.from_numpy(np.zeros(2, "f")).add_(x))(flow.ones(2))
    lasting = flow.from_numpy(array := np.zeros(2, "f"))
    nn.Graph.trace(lambda: lasting[1:].add_(1))()
    assert array.tolist() == [0, 1]


def new_averages(model, optimizer):
    model.kept = [state["exp_avg"] for state in optimizer.state.values()]
    for state in optimizer.state.values():
        state["exp_avg"] = flow.zeros_like(state["exp_avg"])


@pytest.mark.parametrize(
    "change",
    [
        new_averages,
        lambda model, optimizer: optimizer.param_groups[0].update(clip_grad_max_norm=0.01),
        lambda model, optimizer: optimizer.param_groups[0].update(betas=[0.5, 0.6]),
        lambda model, optimizer: optimizer.register_step_pre_hook(lambda *_: model.zero_grad()),
        lambda model, optimizer: model[1].weight.register_hook(lambda grad: -grad),
        lambda model, optimizer: model.register_forward_hook(lambda module, args, y: -y),
    ],
)
def test_changes_to_training_are_noticed(change):
    model, (x, y) = mlp(), batch()
    twin = copy.deepcopy(model)
    ours, theirs = (optim.Adam(m.parameters(), 0.01, [0.9, 0.99]) for m in (model, twin))
    graph = Train(model, ours)
    for step in range(4):
        if step == 2:
            change(model, ours)
            change(twin, theirs)
        graph(x, y)
        eager_step(twin, theirs, None, x, y)
    assert_close(model.state_dict(), twin.state_dict(), tolerance=1e-4)


def test_a_failed_first_call_leaves_the_optimizer_fresh():
    model, (x, y) = mlp(), batch()
    twin = copy.deepcopy(model)
    graph = Train(model, optimizer := optim.Adam(model.parameters()))
    with pytest.raises(IndexError):
        graph(x, y + 5)
    assert not optimizer.state
    graph(x, y)
    eager_step(twin, optim.Adam(twin.parameters()), None, x, y)
    assert_close(model.state_dict(), twin.state_dict(), tolerance=1e-4)


def test_tensors_in_other_objects_are_refused():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Box:
        item: object

    x = flow.ones(1)
    for function, argument in (Box, x), (lambda box: box.item.item + 1, Box(Box(x))):
        with pytest.raises(RuntimeError, match="lists, tuples or dicts, not in Box"):
            nn.Graph.trace(function)(argument)
    with pytest.raises(RuntimeError, match="must be hashable"):
        nn.Graph.trace(lambda box: x)(Box([]))


def test_a_modules_numbers_and_flags_are_noticed():
    class Tempered(nn.Module):
        temperature = 1.0

        def __init__(self):
            super().__init__()
            self.shifts, self.calls = True, 0

        def forward(self, x):
            self.calls += 1
            return (x + self.shifts) / self.temperature

    graph, x = Predict(model := Tempered()), flow.ones(1)
    assert graph(x).item() == 2
    model.temperature = 0.25
    assert graph(x).item() == 8
    model.shifts = False
    assert graph(x).item() == 4
    model.temperature = float("0.25")
    assert model(x).item() == graph(x).item() == 4 and graph.traces == 3


@pytest.mark.parametrize(("package", "after"), [("rillflow", 2), ("torch", 2), ("oneflow", 1)])
def test_the_dialect_says_whether_a_graph_writes_its_input(package, after):
    graph, x = nn.Graph.trace(lambda x: x.add_(1) * 3), flow.ones(1)
    with dialect.selected(package):
        assert (graph(x).item(), x.item()) == (6, after)


def test_a_graph_shares_the_modules_of_another():
    first, second, x = Predict(model := mlp()), Predict(mlp()), batch()[0]
    first.enable_shared()
    first(x)
    second.share_from(first)
    assert_close([second(x[:3]), first(x)], [model(x[:3]), model(x)], tolerance=1e-5)


def test_misuse():
    graph = Train(model := mlp(), optimizer := optim.SGD(model.parameters(), 0.1))
    with pytest.raises(ValueError, match="has this optimizer already"):
        graph.add_optimizer(optimizer)
    with pytest.raises(TypeError, match="needs a metric"):
        Train(model, optimizer, optim.lr_scheduler.ReduceLROnPlateau(optimizer))
    with pytest.raises(TypeError, match="expected a dict"):
        graph.load_state_dict(None)
    with pytest.raises(TypeError, match="must be callable"):
        nn.Graph.trace(3)
    with pytest.raises(RuntimeError, match="unpredictable seed"):
        nn.Graph.trace(flow.seed)()


def test_a_setting_that_was_none_is_followed():
    layer = nn.Module()
    layer.limit = None
    layer.forward = lambda x: x.clamp(0, layer.limit)
    graph, x = nn.Graph.trace(lambda x: layer(x)), flow.full((1,), 9.0)
    assert graph(x).item() == 9
    layer.limit = 6
    assert graph(x).item() == 6
