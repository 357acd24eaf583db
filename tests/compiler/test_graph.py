"""`nn.Graph` in one process."""

import copy
import pickle
import threading
import tracemalloc

import pytest

import rillflow as flow
from rillflow import nn, optim
from rillflow._core.dispatch.primitive import Primitive
from rillflow.nn import functional as F
from rillflow.nn.graph import GraphModule
from tests.settings import configured
from tests.table.running import assert_close


class Train(nn.Graph):
    def __init__(self, model, optimizer, schedule=None):
        super().__init__()
        self.model, self.traces = model, 0
        self.add_optimizer(optimizer, lr_sch=schedule)

    def build(self, x, y):
        self.traces += 1
        loss = F.cross_entropy(self.model(x), y)
        loss.backward()
        return loss


class Predict(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model, self.traces = model, 0

    def build(self, x):
        self.traces += 1
        return self.model(x)


def convnet(*middle):
    return nn.Sequential(
        nn.Sequential(
            nn.Conv2d(3, 192, 3, bias=False), nn.BatchNorm2d(192), nn.ReLU(True), *middle
        ),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(768, 5),
    )


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(108, 8), nn.Tanh(), nn.Linear(8, 5))


def batch(size=8):
    return flow.randn(size, 3, 6, 6), flow.randint(5, (size,))


def eager_step(model, optimizer, schedule, x, y):
    optimizer.zero_grad()
    (loss := F.cross_entropy(model(x), y)).backward()
    optimizer.clip_grad()
    optimizer.step()
    if schedule is not None:
        schedule.step()
    return loss


def check_training(model, make, steps=8, configure=lambda graph: None, tolerance=1e-4):
    """`make(parameters)` gives an optimizer and a schedule."""
    twin = copy.deepcopy(model)
    graph, eager = Train(model, *make(model.parameters())), make(twin.parameters())
    configure(graph)
    for x, y in [batch() for _ in range(steps)]:
        state = flow.get_rng_state()
        expected, after = eager_step(twin, *eager, x, y), flow.get_rng_state()
        flow.set_rng_state(state)
        assert_close([graph(x, y), flow.get_rng_state()], [expected, after], tolerance=tolerance)
    assert_close(model.state_dict(), twin.state_dict(), tolerance=tolerance)
    assert all(parameter.grad is None for parameter in model.parameters())
    return graph, eager


def scheduled(kind, **options):
    def make(parameters):
        optimizer = kind(parameters, lr=0.02, **options)
        return optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    return make


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
        *((name, {}) for name in ["AdamW", "Adamax", "Adagrad", "Adadelta", "NAdam", "RAdam"]),
        *((name, {}) for name in ["ASGD", "Rprop", "Adafactor", "LAMB"]),
    ],
)
def test_optimizers_follow_their_schedules_without_new_traces(name, options):
    graph, (eager, _) = check_training(
        mlp(), scheduled(getattr(optim, name), **options), tolerance=1e-3
    )
    assert graph.traces <= 3
    assert_close(graph.state_dict()["optimizer.0"], eager.state_dict(), tolerance=1e-3)


@pytest.mark.parametrize("jit", [True, False])
def test_batch_norm_dropout_clipping_and_a_cycling_momentum(jit):
    def make(parameters):
        groups = [{"params": parameters, "clip_grad_max_norm": 0.5}]
        optimizer = optim.SGD(groups, lr=0.1, momentum=0.9)
        return optimizer, optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)

    with configured(jit=jit):
        assert check_training(convnet(nn.Dropout(0.3)), make)[0].traces == 2


def test_an_optimizer_of_ones_own_steps_eagerly():
    class Halving(optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.rate = 0.1

        def step(self):
            self.rate /= 2
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= self.rate * parameter.grad

    assert check_training(mlp(), lambda parameters: (Halving(parameters), None))[0].traces == 1


def test_checkpointing_changes_nothing_but_the_work():
    def configure(graph):
        graph.model[0].to(GraphModule).activation_checkpointing = True

    graph, _ = check_training(convnet(nn.Dropout(0.3)), scheduled(optim.SGD), configure=configure)
    assert str(graph).count("= conv(") == 2
    assert graph.model.to(nn.Module) is graph.model and "forward" not in vars(graph.model[0])


def test_accumulation_equals_the_whole_batch():
    model, (x, y) = mlp(), batch()
    twin, graph = copy.deepcopy(model), Train(model, optim.Adam(model.parameters()))
    graph.config.set_gradient_accumulation_steps(4)
    optimizer = optim.Adam(twin.parameters())
    for _ in range(3):
        losses = graph(x, y)
        assert losses.shape == (4,)
        assert_close(losses.mean(), eager_step(twin, optimizer, None, x, y))
    assert_close(model.state_dict(), twin.state_dict(), tolerance=1e-4)
    with pytest.raises(RuntimeError, match=r"4 accumulation steps need .* got shape \(6, "):
        graph(*batch(6))


def test_mixed_precision_skips_the_steps_that_overflow():
    model, (x, y) = mlp(), batch()
    twin, graph = copy.deepcopy(model), Train(model, optim.SGD(model.parameters(), 0.1))
    scalers = [flow.amp.GradScaler(init_scale=2.0**22, growth_interval=2) for _ in range(2)]
    graph.config.enable_amp()
    graph.set_grad_scaler(scalers[0])
    optimizer, scales = optim.SGD(twin.parameters(), 0.1), []
    for _ in range(10):
        graph(x, y)
        optimizer.zero_grad()
        with flow.autocast("cpu", flow.float16):
            loss = F.cross_entropy(twin(x), y)
        scalers[1].scale(loss).backward()
        scalers[1].step(optimizer)
        scalers[1].update()
        scales.append(scalers[0].get_scale())
        assert scales[-1] == scalers[1].get_scale()
    assert min(scales) < 2**21 and scales != sorted(scales, reverse=True) and graph.traces == 1
    assert_close(model.state_dict(), twin.state_dict(), tolerance=1e-3)


def test_prepared_weights_follow_every_kind_of_change():
    model, (x, y) = convnet(), batch()
    train = Train(model, optim.SGD(model.parameters(), 0.1))
    train(x, y)
    predict = Predict(model.eval())
    conv = model[0][0]
    changes = [
        lambda: None,
        lambda: train(x, y),
        lambda: conv.weight.data.mul_(2),
        lambda: setattr(conv.weight, "data", flow.randn(192, 3, 3, 3)),
        lambda: model.load_state_dict(convnet().state_dict(), assign=True),
        lambda: conv.weight.numpy().fill(0.5),
        lambda: conv.weight.numpy().fill(0.25),
    ]
    for change in changes:
        change()
        assert_close(predict(x), model(x), tolerance=1e-4)
        if change is changes[2]:
            assert (
                predict.traces == 1
                and "packed=True" in str(predict)
                and "norm" not in str(predict).split("input")[-1]
            )


def test_modes_are_fixed_at_the_first_call():
    model = nn.Dropout(1.0)
    graph = Predict(model)
    assert not graph(flow.ones(2)).any()
    model.eval()
    assert not graph(flow.ones(3)).any() and not model.training


def test_new_shapes_retrace_into_a_bounded_cache():
    class Small(Predict):
        @nn.Graph.with_dynamic_input_shape(size=2)
        def __init__(self):
            super().__init__(nn.Tanh())

    graph = Small()
    for size in (1, 2, 1, 3, 1, 2):
        assert_close(graph(x := flow.randn(size)), x.tanh())
    assert graph.traces == 4 and len(graph._steps) == 2


def test_results_belong_to_the_caller():
    state = flow.zeros(3)
    graph = nn.Graph.trace(
        lambda x: {"sum": state.add_(x), "same": (x, x[1:], None), "one": flow.ones(1)}
    )
    x = flow.ones(3)
    first = graph(x)
    first["one"].zero_()
    first["same"][0].zero_()
    second = graph(x)
    assert [first["sum"].tolist(), second["sum"].tolist()] == [[1.0] * 3, [2.0] * 3]
    assert second["one"].item() == 1 and second["same"][2] is None and x.all()


def test_steady_state_has_no_dispatch_and_allocates_only_results(monkeypatch):
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 5))
    graph, x, y = (
        Train(model, optim.AdamW(model.parameters())),
        flow.randn(512, 256),
        flow.randint(5, (512,)),
    )
    for _ in range(3):
        graph(x, y)
    monkeypatch.setattr(Primitive, "__call__", None)
    flow._backends.cpu.runtime.allocator.release_idle()
    tracemalloc.start()
    graph(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 8


def test_state_that_a_module_assigns_is_carried_along():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", flow.zeros(2))
            self.scale = flow.ones(())

        def forward(self, x):
            self.total = self.total + x
            self.scale.data = self.scale * 2
            self.last = x * self.scale
            return self.total

    graph = Predict(model := Counter())
    assert [graph(flow.ones(2))[0].item() for _ in range(4)] == [1, 2, 3, 4]
    assert (model.total.tolist(), model.last.tolist(), graph.traces) == ([4, 4], [16, 16], 2)


def test_state_loads_at_any_time():
    graphs, (x, y) = [], batch()
    for model in convnet(), convnet():
        graphs.append(Train(model, *scheduled(optim.Adam)(model.parameters())))
        for _ in range(2 * len(graphs)):
            graphs[-1](x, y)
    graphs[1].load_state_dict(copy.deepcopy(graphs[0].state_dict()))
    assert_close(*([graph(x, y) for _ in range(3)] for graph in graphs))
    with pytest.raises(RuntimeError, match=r"missing for Train_.*: model"):
        graphs[0].load_state_dict({})


def test_threads_take_turns():
    graph, wrong = Predict(mlp()), []
    graph(batch()[0])

    def work(x, expected):
        wrong.extend(not flow.allclose(graph(x), expected, atol=1e-5) for _ in range(50))

    inputs = [batch()[0] for _ in range(3)]
    threads = [threading.Thread(target=work, args=(x, graph.model(x))) for x in inputs]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    assert wrong == [False] * 150 and graph.traces == 1


@pytest.mark.parametrize(
    "read",
    [lambda x: x.item(), lambda x: x.numpy(), lambda x: 1 if x > 0 else 0, lambda x: x[x > 0]],
)
def test_reading_a_value_names_the_users_line(read):
    line = read.__code__.co_firstlineno
    with pytest.raises(
        RuntimeError, match=rf"^\w+: a traced tensor has no values.*test_graph.py:{line}$"
    ):
        nn.Graph.trace(read)(flow.ones(1))


def test_constants_can_be_read_and_tensors_printed(capsys):
    def function(x):
        print(x, x.is_lazy)
        return x * flow.arange(4).sum().item()

    assert nn.Graph.trace(function)(flow.ones(2)).tolist() == [6, 6]
    assert capsys.readouterr().out == "tensor(..., size=(2,)) True\n"


def test_a_bad_value_names_the_operator_and_changes_no_parameter():
    model, (x, y) = mlp(), batch()
    graph = Train(model, optim.Adam(model.parameters()))
    for _ in range(2):
        graph(x, y)
    before = copy.deepcopy(graph.state_dict())
    with pytest.raises(IndexError, match=r"^cross_entropy: .*99") as caught:
        graph(x, y.clone().fill_(99))
    assert "test_graph.py" in caught.value.__notes__[0]
    assert_close(graph.state_dict(), before)


def test_misuse():
    model, (x, y) = mlp(), batch()
    graph = Predict(model)
    for value in flow.ones(1), optim.SGD(model.parameters(), 0.1):
        with pytest.raises(AttributeError, match=r"nn.Graph: thing cannot be"):
            graph.thing = value
    with pytest.raises(RuntimeError, match=r"only in an nn.Graph that has an optimizer"):
        nn.Graph.trace(lambda x: model(x).sum().backward())(x)
    graph.add_optimizer(optim.SGD(model.parameters(), 0.1))
    with pytest.raises(RuntimeError, match="build must call backward"):
        graph(x)
    with pytest.raises(NotImplementedError, match="Graph defines no build"):
        nn.Graph()()
    with pytest.raises(RuntimeError, match="must not come in twice"):
        nn.Graph.trace(lambda a, b: a.add_(1) + b)(y, y[:])
    with pytest.raises(ValueError, match="enable_zero: stage must be 1, 2 or 3"):
        graph.config.enable_zero(stage=4)


def test_debug_prints_the_program(capsys):
    (graph := Predict(nn.Tanh())).debug(2)
    graph(flow.ones(2))
    assert "= tanh(%0)" in capsys.readouterr().out and graph.is_compiled and not graph.training


@pytest.mark.parametrize("name", ["SGD", "SparseAdam", "Adagrad"])
def test_sparse_gradients(name):
    model = nn.EmbeddingBag(9, 5, sparse=True)
    twin, make = copy.deepcopy(model), getattr(optim, name)
    graph, optimizer = Train(model, make(model.parameters(), 0.1)), make(twin.parameters(), 0.1)
    for _ in range(3):
        x, y = flow.randint(9, (4, 2)), flow.randint(5, (4,))
        assert_close(graph(x, y), eager_step(twin, optimizer, None, x, y))
    assert_close(model.weight, twin.weight)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on_by_itself(copied):
    model, data = mlp(), batch()
    model[1].to(GraphModule).activation_checkpointing = True
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    graph = Train(model, optimizer, optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    graph(*data)
    twin = copied(graph)
    assert not twin.is_compiled and twin.model[1].to(GraphModule).activation_checkpointing
    assert_close([twin(*data) for _ in range(3)], [graph(*data) for _ in range(3)])
