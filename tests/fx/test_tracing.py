"""What a trace records, what it refuses, and what it leaves behind."""

import collections
import dataclasses
import functools
import math
import threading

import pytest
import torch

import rillflow as flow
from rillflow import fx, nn
from rillflow._core.modes import modes
from rillflow.fx.proxy import TraceError
from rillflow.utils.checkpoint import checkpoint
from tests.fx import models
from tests.fx.models import network, outline
from tests.table.running import assert_close
from tests.twins import assert_alike, both, gradients, normal

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    value: object
    count: int


def same_graphs(trace):
    ours, theirs = both(lambda fw: outline(trace(fw)))
    assert ours == theirs


def test_a_model_has_pytorchs_graph_members_and_values():
    def traced(fw):
        module = fw.fx.symbolic_trace(network(fw))
        stacks = [list(node.meta.get("nn_module_stack", ())) for node in module.graph.nodes]
        return outline(module.graph), list(module.state_dict()), type(module).__name__, stacks

    def values(fw):
        module = fw.fx.symbolic_trace(network(fw))
        results = module(normal(fw, 3, 4), scale=3.0)
        return results["x"], results["rest"], gradients(fw, results["x"], module.parameters())

    ours, theirs = both(traced)
    assert ours == theirs
    assert_alike(values)


@pytest.mark.parametrize("name", ["Normal", "Laplace", "Gamma", "Exponential", "Poisson"])
def test_distributions_that_do_not_validate_can_be_traced(name):
    def run(fw):
        def f(x, y):
            parameters = (x,) if name in ("Exponential", "Poisson") else (x, 2.0)
            made = getattr(fw.distributions, name)(*parameters, validate_args=False)
            return made.log_prob(y), made.variance

        return fw.fx.symbolic_trace(f)(fw.tensor([0.2, 0.7]), fw.ones(3, 1))

    assert_alike(run)


def test_a_buffer_takes_a_proxy_by_a_copy_and_not_by_assignment():
    class Summing(nn.Module):
        def __init__(self, write):
            super().__init__()
            self.write, self.total = write, nn.Buffer(flow.zeros(1))

        def forward(self, x):
            self.write(self, self.total + x)

    with pytest.raises(TypeError, match="'total' must be a Tensor"):
        fx.symbolic_trace(Summing(lambda module, x: setattr(module, "total", x)))
    traced = fx.symbolic_trace(Summing(lambda module, x: module.total.copy_(x)))
    for _ in range(2):
        traced(flow.ones(1))
    assert traced.total.item() == 2


def test_tracing_the_generated_code_gives_the_same_graph():
    once = fx.symbolic_trace(network(flow))
    twice = fx.symbolic_trace(once)
    assert [x.target for x in twice.graph.nodes] == [x.target for x in once.graph.nodes]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (1 + x, 1 - x, 2 * x, 2 / x, 2 // x, 2 % x, 2**x, x @ x, +x, abs(x)),
        lambda x, y: (x == y, x != 1, x > 1, x >= y, ~x & y | x ^ 1, x << 1, 1 >> x),
        lambda x, *rest, **named: x + rest[0] * named["k"],
        lambda x, *, k=3: x.sum(dim=k).shape[0],
        lambda x: Pair(x, Record(x + 1, 2)),
        lambda f, x: f(x, k=1)[None, ..., 1:x],
    ],
)
def test_python_is_recorded_as_in_pytorch(function):
    same_graphs(lambda fw: fw.fx.symbolic_trace(function).graph)


@pytest.mark.parametrize(
    "concrete",
    [
        lambda fw: {"flag": True},
        lambda fw: {"flag": None},
        lambda fw: {"flag": "yes", "more": {"a": fw.fx.PH, "b": 2}},
    ],
)
def test_concrete_arguments(concrete):
    def f(x, flag, more):
        return {"sum": x + more["a"] * more["b"] if flag else x}

    same_graphs(lambda fw: fw.fx.symbolic_trace(f, concrete(fw)).graph)
    traced, flag = fx.symbolic_trace(f, concrete(flow)), concrete(flow)["flag"]
    for run in traced, fx.Interpreter(traced).run:
        assert run(1, flag, {"b": 2, "a": 5}) == f(1, flag, {"a": 5, "b": 2})
        with pytest.raises(AssertionError, match="flag was traced as"):
            run(1, False, {"a": 5, "b": 2})


def test_concrete_arguments_that_cannot_be_checked_warn():
    with pytest.warns(UserWarning, match="cannot be checked"):
        fx.symbolic_trace(lambda x, y: x + y, {"y": flow.ones(1)})
    with pytest.warns(UserWarning, match="no parameters"):
        fx.symbolic_trace(lambda x: x, {"y": 1})


def test_signatures_keep_their_meaning():
    def starred(x, y=1, *rest, k=10, **named):
        return x + y + rest[0] + k + named["n"]

    def required(x=1, *, k):
        return x - k

    @functools.wraps(required)
    def decorated(*args, **kwargs):
        return required(*args, **kwargs) * 2

    assert fx.symbolic_trace(starred)(1, 2, 3, n=100) == 116
    assert fx.symbolic_trace(required)(k=3) == -2
    assert fx.symbolic_trace(decorated)(5, k=3) == 4


def test_what_pytorch_traces_wrongly_or_not_at_all():
    table = flow.arange(6.0)

    def f(x):
        y = flow.zeros(x.size(0), 2)
        y[:, 0] = (-2) ** x + table[: x.size(0)]
        return y + flow.tensor(x.size(0))

    assert_close(fx.symbolic_trace(f)(flow.arange(3.0)), f(flow.arange(3.0)))


def test_a_function_keeps_its_own_gradient():
    class StraightThrough(flow.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: grad)

    x = flow.tensor(0.3, requires_grad=True)
    fx.symbolic_trace(lambda x: StraightThrough.apply(x))(x).backward()
    assert x.grad == 1


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.filterwarnings("ignore:.*gradients")
def test_a_checkpoint_is_traced_through(reentrant):
    def f(x):
        return checkpoint(lambda y: y.sin() * x, x, use_reentrant=reentrant)

    assert [node.name for node in fx.symbolic_trace(f).graph.nodes] == ["x", "sin", "mul", "output"]


@pytest.mark.parametrize("name", ["Dropout", "LeakyReLU", "PReLU", "Flatten", "GELU"])
def test_a_layer_as_the_root(name):
    same_graphs(lambda fw: fw.fx.symbolic_trace(getattr(fw.nn, name)()).graph)


def test_a_batch_norm_is_not_traced_through_as_it_counts_its_batches():
    layer = nn.BatchNorm1d(2)
    with pytest.raises(TraceError):
        fx.symbolic_trace(layer)
    assert layer.num_batches_tracked == 0


def test_a_lazy_layer_is_a_leaf():
    traced = fx.symbolic_trace(nn.Sequential(nn.LazyLinear(2)))
    assert traced(flow.ones(1, 5)).shape == (1, 2)


def test_a_tracers_options_and_overrides():
    def trace(fw):
        class Tracer(fw.fx.Tracer):
            proxy_buffer_attributes = True

            def is_leaf_module(self, m, name):
                return name == "body.3" or (name != "normOut" and super().is_leaf_module(m, name))

        return Tracer().trace(network(fw))

    def shapes(fw):
        class Model(fw.nn.Linear):
            def forward(self, x):
                models.assert_matrix(x)
                return x @ self.weight.T if self.weight.shape[0] > 1 and bool(x.any()) else x

        tracer = fw.fx.Tracer(param_shapes_constant=True)
        tracer.trace_asserts, tracer.to_bool = True, lambda proxy: True
        return [node.name for node in tracer.trace(Model(2, 2)).nodes]

    same_graphs(trace)
    assert shapes(flow)[:4] == ["x", "getattr_1", "eq", "_assert"]
    assert "matmul" in shapes(flow)


def test_stack_traces_name_the_users_line():
    tracer = fx.Tracer()
    tracer.record_stack_traces = True
    module = fx.GraphModule({}, tracer.trace(lambda x: x.tanh()))
    assert "x.tanh()))" in module.graph.output_node().prev.stack_trace
    assert f'# File "{__file__}"' in module.print_readable(False)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x if x.sum() > 0 else -x, TraceError),
        (lambda x: [row + 1 for row in x], TraceError),
        (lambda x: print(**x), TraceError),
        (lambda x: len(x), RuntimeError),
        (lambda x: range(x.size(0)), TypeError),
        (lambda x: float(x), TypeError),
        (lambda x: nn.ReLU()(x), NameError),
        (lambda x: x + nn.Parameter(flow.ones(1)), NameError),
        (lambda x: x.view(object()), NotImplementedError),
    ],
)
def test_what_cannot_be_traced_names_the_line(function, kind):
    with pytest.raises(kind) as raised:
        fx.symbolic_trace(function)
    assert f"{__file__}:{function.__code__.co_firstlineno}: " in str(raised.value)


def patchable():
    return [dict(vars(x)) for x in (nn.Module, nn.modules.lazy.LazyModuleMixin, math, models)]


def test_nothing_stays_patched():
    class Failing(nn.Module):
        def forward(self, x):
            fx.symbolic_trace(network(flow))
            raise KeyError(x + flow.ones(1))

    before, model = patchable(), Failing()
    with pytest.raises(KeyError, match="add"):
        fx.symbolic_trace(model)
    assert patchable() == before and not modes.function_modes
    assert not hasattr(model, "_tensor_constant0") and not fx._symbolic_trace.is_fx_tracing()


def test_other_threads_run_and_trace_meanwhile():
    model, x = network(flow), normal(flow, 3, 4)
    expected = model(x)["x"], outline(fx.symbolic_trace(network(flow)).graph)
    before, found = patchable(), []
    entered, first_is_done = threading.Event(), threading.Event()

    class Waiting(nn.Sequential):
        def forward(self, x):
            entered.set()
            assert first_is_done.wait(20)
            return super().forward(x)

    def meanwhile():
        found.extend([model(x)["x"], outline(fx.symbolic_trace(network(flow)).graph)])
        found.append(fx.symbolic_trace(Waiting(nn.ReLU())))

    class Starting(nn.Sequential):
        def forward(self, x):
            thread.start()
            assert entered.wait(20)
            return super().forward(x)

    thread = threading.Thread(target=meanwhile)
    first = fx.symbolic_trace(Starting(nn.Tanh()))
    first_is_done.set()
    thread.join()
    assert found[0].equal(expected[0]) and found[1] == expected[1]
    for traced in first, found[2]:
        assert [node.op for node in traced.graph.nodes][1] == "call_module"
    assert patchable() == before


def test_wrap_is_for_the_top_level():
    for fw in flow, torch:
        with pytest.raises(NotImplementedError):
            fw.fx.wrap("sum")


def test_custom_operators_and_labels_are_single_nodes():
    from rillflow.mock_torch import enable

    with enable():
        double = flow.library.custom_op("fx_test::double", lambda x: x * 2, mutates_args=())
        tracer = fx.Tracer()

        def f(x):
            begin = flow.ops.profiler._record_function_enter
            handle = tracer.create_proxy("call_function", begin, ("label",), {})
            y = double(x)
            flow.ops.profiler._record_function_exit(handle)
            return y

        graph = tracer.trace(f)
        assert not graph.eliminate_dead_code() and graph.find_nodes(
            op="call_function", target=double
        )
        with flow.autograd.profiler.profile() as profile:
            assert fx.GraphModule({}, graph)(flow.ones(())) == 2
        assert "label" in str(profile)
