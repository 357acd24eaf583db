"""`compile`'s arguments, its controls and its reports."""

import copy
import inspect

import pytest

import rillflow as flow
from rillflow import compiler, nn
from rillflow.nn import functional as F
from tests.compiler.compiling import counting_compilations, strict
from tests.table.running import assert_close

pytestmark = strict


def test_modules_look_as_in_pytorch():
    layer = nn.Linear(2, 2)
    compiled = flow.compile(layer, mode="reduce-overhead")
    assert compiled._orig_mod is layer and compiled.in_features == 2
    assert list(compiled.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
    assert compiled and len(flow.compile(nn.Sequential(layer, layer))) == 2
    layer.compile()
    for module in compiled, layer:
        module(flow.ones(2))
        twin = copy.deepcopy(module)
        nn.init.zeros_(twin.weight)
        assert_close(twin(flow.ones(2)), layer.bias)


def test_a_compiled_module_has_its_originals_mode():
    compiled = flow.compile(model := nn.Dropout())
    model.eval()
    assert not compiled.training
    compiled.training = True
    assert model.training and not compiled.eval().training and not model.training


def test_a_library_may_wrap_forward():
    compiled = flow.compile(nn.ReLU())
    inner = compiled.forward
    compiled.forward = lambda x: inner(x) + 1
    assert compiled(flow.ones(1)).item() == 2 and compiled._orig_mod(flow.ones(1)).item() == 1


def test_forward_keeps_its_signature():
    assert list(inspect.signature(flow.compile(nn.ReLU()).forward).parameters) == ["input"]


def test_a_report_shows_what_was_fused_and_where_it_broke():
    def function(x):
        y = (x * 2 + 1).relu()
        scale = y.max().item()
        return (y / scale).exp()

    report = compiler.explain(function)(flow.ones(3))
    assert_close(report.result, function(flow.ones(3)))
    first, second = report.graphs
    assert "mul > add > relu" in first.program and (second.calls, second.kernels) == (2, 1)
    line = f"{__file__}:{function.__code__.co_firstlineno + 2}"
    assert report.break_reasons == [("a value is read", line)] and first.line == line
    assert f"break: a value is read, at {line}" in str(report) and report.op_count == 6


def test_backward_is_compiled_outside_the_function():
    x = flow.ones(4, requires_grad=True)
    y = flow.compile(lambda x: x.sin().exp())(x)
    with compiler.watch() as report:
        (x * 2).sum().backward()
        assert not report.events, "this pass is through no compiled function"
        y.sum().backward()
    assert any("cos" in graph.program and graph.kernels < graph.calls for graph in report.graphs)


BREAKS = [
    ("a value is read", lambda x: x.sum().item()),
    ("a value is read", lambda x: 1 if x.any() else 0),
    ("a value is read", lambda x: x.tolist()),
    ("a value is read", lambda x: (x + 1).numpy()),
    ("a value is read", lambda x: float(x[0])),
    ("a shape depends on data", lambda x: x[x > 0]),
    ("a shape depends on data", lambda x: flow.where(x > 0)),
    ("a shape depends on data", lambda x: x.nonzero()),
    ("a shape depends on data", lambda x: x.unique()),
    ("a tensor is printed", lambda x: print(x + 1)),
    ("a tensor is printed", lambda x: f"{x.sum():.2f}"),
    ("is called", lambda x: compiler.graph_break()),
    ("sin is marked with compiler.disable", lambda x: compiler.disable(flow.sin)(x)),
]


@pytest.mark.parametrize(("reason", "function"), BREAKS)
def test_fullgraph_refuses_a_break_and_names_its_line(reason, function):
    line = f"{__file__}:{function.__code__.co_firstlineno}"
    with pytest.raises(RuntimeError, match=f"{reason} at {line}, a graph break"):
        flow.compile(function, fullgraph=True)(flow.ones(2))
    assert [x.line for x in compiler.explain(function)(flow.ones(2)).break_reasons] == [line]


def test_fullgraph_allows_what_layers_and_optimizers_read():
    model = nn.Sequential(nn.Embedding(4, 3), nn.BatchNorm1d(3, momentum=None))
    optimizer = flow.optim.Adam(model.parameters())

    def step(labels):
        scores = model(labels) + F.one_hot(labels, 3)
        scores[scores > 1] = 0
        F.cross_entropy(scores, labels).backward()
        optimizer.step()
        return scores[labels[0]]

    with compiler.watch() as report:
        flow.compile(step, fullgraph=True)(flow.arange(3))
    assert report.graph_count and not report.graph_break_count


@pytest.mark.parametrize("kind", ["function", "module"])
def test_a_disabled_function_runs_eagerly_between_two_graphs(kind):
    class Middle(nn.Module):
        def forward(self, x):
            seen.append(compiler.is_compiling())
            return x.tanh()

    middle, seen = compiler.disable(Middle() if kind == "module" else Middle().forward), []

    def function(x):
        seen.append(compiler.is_compiling())
        return middle(x.sin()).cos()

    report = compiler.explain(function)(x := flow.ones(2))
    assert_close(report.result, x.sin().tanh().cos())
    assert seen == [True, False] and not compiler.is_compiling()
    assert report.graph_count == 2 and "tanh" not in str(report)


def test_is_compiling_holds_while_a_function_runs_eagerly():
    function = flow.compile(lambda x: (x + 1, compiler.is_compiling())[1])
    with compiler.watch() as report:
        assert all(function(flow.ones(1)) for _ in range(50))
    assert report.graph_count < 50


def test_stances():
    function, small, large = flow.compile(lambda x: x.sin() + 1), flow.ones(2), flow.ones(3)

    def graphs(x):
        with compiler.watch() as report:
            assert_close(function(x), x.sin() + 1)
        return report.graph_count

    compiler.reset()
    with compiler.set_stance("eager_then_compile"):
        assert [graphs(small), graphs(small)] == [0, 1]
    assert compiler.set_stance("force_eager")(graphs)(small) == 0 and graphs(small) == 1
    with compiler.set_stance("eager_on_recompile"):
        assert [graphs(small), graphs(large)] == [1, 0]
    compiler.set_stance("fail_on_recompile")
    try:
        assert graphs(small) == 1
        with pytest.raises(RuntimeError, match=f"ends at {__file__}.* 'fail_on_recompile'"):
            function(large)
    finally:
        compiler.set_stance("default")
    assert graphs(large) == 1


def test_reset_drops_the_code():
    function = flow.compile(lambda x: x * x)
    with counting_compilations() as compiled:
        function(flow.ones(2)), function(flow.ones(2))
        assert compiled == [1]
        compiler.reset()
        function(flow.ones(2))
    assert compiled == [1, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mode": "fastest"}, RuntimeError, "compile: mode must be 'default'"),
        ({"backend": "gcc"}, RuntimeError, "compile: backend must be 'inductor'"),
        ({"mode": "default", "options": {}}, RuntimeError, "mode or options, but not both"),
        ({"dynamic": "yes"}, TypeError, "dynamic must be True, False or None"),
        ({"backend": print}, UserWarning, "never calls backend"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        flow.compile(abs, **options)


def test_a_bad_stance():
    with pytest.raises(ValueError, match="set_stance: stance must be 'default'"):
        compiler.set_stance("lazy")


@pytest.mark.parametrize(("base", "name"), [(nn.Module, "forward"), (object, "__call__")])
def test_a_decorated_class_stays_a_class(base, name):
    compiled, disabled = (
        decorate(type("Doubling", (base,), {name: lambda self, x: x * 2}))
        for decorate in (flow.compile, compiler.disable)
    )
    assert type(compiled()) is compiled and type(disabled()) is disabled
    with compiler.watch() as report:
        assert compiled()(flow.ones(1)).item() == 2
    assert report.graph_count == 1
    report = compiler.explain(disabled())(flow.ones(1))
    assert (report.graph_count, report.graph_break_count, report.result.item()) == (0, 1, 2)


def test_a_compiled_method_keeps_its_name():
    layer = nn.ReLU()
    for forward in flow.compile(layer).forward, flow.compile(layer.forward):
        assert (forward.__name__, forward.__qualname__) == ("forward", layer.forward.__qualname__)


def test_attributes_are_deleted_from_the_original():
    compiled = flow.compile(layer := nn.Linear(2, 2))
    compiled.tag = 1
    del compiled.tag, compiled.bias
    assert not hasattr(layer, "tag") and list(layer.state_dict()) == ["weight"]
