"""`flow.export.tosa`, what it returns, and what it refuses."""

import inspect
import subprocess
import sys
from types import SimpleNamespace

import pytest

import rillflow as flow
from rillflow import nn
from rillflow._core.dispatch.primitive import PRIMITIVES
from rillflow.export._tosa import functions
from rillflow.export._tosa.arithmetic import Term
from rillflow.export._tosa.expansions import expansion
from rillflow.export._tosa.ir import Value
from rillflow.export._tosa.lowerings.table import LOWERINGS
from rillflow.export._tosa.refusals import REFUSED
from tests.export.tools import QUICKLY, assert_exports, by_iree, by_reference, counted
from tests.table.running import assert_close

NEVER_IN_AN_EXPORT = {
    # The tracer makes a window of each view, and a copy of an assignment.
    "as_strided", "assign", "diagonal", "expand", "permute", "select", "slice", "squeeze", "unfold",
    "unsqueeze", "view",
    # It has no operands, and so is folded.
    "combinations",
    # Traced draws come from Philox.
    "twisted",
}  # fmt: skip
NORM = nn.BatchNorm1d(2)
ATTRS = {
    "exponent": 2, "classes": 3, "ignored": 1, "steps": 3, "decays": True, "nesterov": True,
}  # fmt: skip


def runs_on_tosa(formula):
    signature = inspect.getfullargspec(formula)
    for dtype in flow.float32, flow.int32:
        dtypes = [flow.bool if name == "mask" else dtype for name in signature.args[1:]]
        terms = [Term(Value("argument", (2,), dtype)) for dtype in dtypes]
        formula(functions, *terms, **{name: ATTRS[name] for name in signature.kwonlyargs})
    return True


def test_each_primitive_is_lowered_or_refused():
    flow.distributions.Gamma  # noqa: B018 (it loads lazily, with primitives of its own)
    flow.one_embedding.Embedding  # noqa: B018
    assert REFUSED.keys() | NEVER_IN_AN_EXPORT <= PRIMITIVES.keys()
    assert REFUSED.keys().isdisjoint(x.name for x in LOWERINGS)
    neither = [
        name
        for name, x in PRIMITIVES.items()
        if name not in REFUSED.keys() | NEVER_IN_AN_EXPORT
        and not (x in LOWERINGS or expansion(x) or (x.formula and runs_on_tosa(x.formula)))
        and "._backends." not in x.infer.__module__  # Only their graph passes make these.
    ]
    assert neither == []


@pytest.mark.parametrize(
    ("function", "kind", "name", "reason"),
    [
        (lambda x: x.sort().values + 1, NotImplementedError, "sort", "no sorting"),
        (lambda x: flow.linalg.inv(x), NotImplementedError, "inv", "factorisations"),
        (lambda x: nn.functional.dropout(x), NotImplementedError, "dropout", "random"),
        (lambda x: x.double().float(), NotImplementedError, "double", "no float64"),
        (lambda x: x.view(flow.int32) + 1, NotImplementedError, "", "bits"),
        (lambda x: NORM(x), NotImplementedError, "", r"eval\(\)"),
        (lambda x: x.nonzero(), RuntimeError, "nonzero", "no values yet"),
        (lambda x: x if x.sum() > 0 else -x, RuntimeError, "", "no values yet"),
    ],
)
def test_a_refusal_names_the_operator_and_the_line(function, kind, name, reason):
    with pytest.raises(kind, match=f"^export.tosa: .*{name}.*{reason}") as caught:
        flow.export.tosa(function, flow.rand(2, 2))
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(caught.value)


def test_what_is_unused_or_constant_is_not_refused():
    weight = flow.rand(2, 2) + flow.eye(2)
    program = flow.export.tosa(lambda x: (x.sort(), x @ weight.inverse())[1], flow.rand(2, 2))
    assert counted(program)["matmul"] == 1


@pytest.mark.parametrize(
    ("model", "example", "kind", "message"),
    [
        (3, flow.ones(1), TypeError, "model must be"),
        (nn.ReLU, flow.ones(1), TypeError, "model must be"),
        (nn.Identity(), flow.ones(1, device="meta"), ValueError, "local CPU tensors"),
        (nn.Identity(), flow.ones(0), NotImplementedError, "input 0.*empty"),
        (nn.Identity(), flow.ones(1).double(), NotImplementedError, "input 0.*float64"),
        (lambda x: x.a, SimpleNamespace(a=flow.ones(1)), RuntimeError, "SimpleNamespace"),
        (lambda x: (x, SimpleNamespace(a=x)), flow.ones(1), RuntimeError, "SimpleNamespace"),
        (lambda x: None, flow.ones(1), ValueError, "must return a tensor"),
        (lambda x: x[flow.tensor([4])], flow.ones(1), IndexError, "out of range"),
    ],
)
def test_bad_arguments(model, example, kind, message):
    with pytest.raises(kind, match=message):
        flow.export.tosa(model, example)


def test_export_changes_nothing():
    norm, x, state = nn.BatchNorm1d(2), flow.randn(3, 2), flow.get_rng_state()
    before = x.clone()
    with pytest.raises(NotImplementedError):
        flow.export.tosa(nn.Sequential(nn.Dropout(), norm), x)
    flow.export.tosa(nn.ReLU(inplace=True), x)
    assert norm.training and norm.num_batches_tracked == 0 and not norm.running_mean.any()
    assert flow.equal(x, before) and flow.equal(state, flow.get_rng_state())


def test_a_cache_that_the_first_call_fills_is_usable_afterwards():
    def function(x):
        cache.append(flow.arange(2.0).exp())
        return x * cache[0]

    cache = []
    flow.export.tosa(function, flow.ones(2))
    assert_close(cache[0], flow.arange(2.0).exp())


def test_a_graph_exports_as_its_module_does():
    class Predict(nn.Graph):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def build(self, x):
            return self.model(x)

    graph, x = Predict(nn.Linear(2, 3)), flow.ones(4, 2)
    assert flow.export.tosa(graph, x).text == flow.export.tosa(graph.model, x).text
    assert_close(graph(x), graph.model(x))
    graph.add_optimizer(flow.optim.SGD(graph.model.parameters()))
    with pytest.raises(ValueError, match="optimizer"):
        flow.export.tosa(graph, x)


@pytest.mark.slow
def test_the_compiled_function_is_like_the_model():
    def model(a, pair, scale):
        return {"sum": layer(a) + pair[0] * scale, "same": (a, a), "label": "text"}

    layer, x = nn.Linear(2, 2), flow.ones(3, 2)
    program = flow.export.tosa(model, x, [x, x], 2)
    assert repr(program).count("float32[3, 2]") == 6
    inputs = flow.randn(2, 3).t(), [flow.randn(3, 2), x], 2
    expected, main = model(*inputs), program.compile()
    layer.weight.data.zero_()
    first = main(*inputs)
    main(x, [x, x], 2)
    assert_close(first, expected)
    assert first.keys() == expected.keys() and not first["sum"].requires_grad
    for wrong in [(x,), (x, [x, x], 3), (x.numpy(), [x, x], 2)]:
        with pytest.raises(TypeError, match="like the examples"):
            main(*wrong)
    for wrong in x[:2], x.half():
        with pytest.raises(RuntimeError, match=r"input 1 must be a dense float32\[3, 2\]"):
            main(x, [wrong, x], 2)
    with pytest.raises(RuntimeError, match="IREE failed"):
        program.compile("--no-such-flag")


def test_save(tmp_path):
    program = flow.export.tosa(nn.Linear(9, 9), flow.ones(9))
    program.save(path := tmp_path / 'a "model".mlir')
    assert path.read_text() == program.text
    with pytest.raises(FileNotFoundError, match="nowhere"):
        program.save(tmp_path / "nowhere" / "model.mlir")
    with pytest.raises(TypeError, match="path must be"):
        program.save(1)


def test_names_and_paths_never_reach_the_text():
    name = 'odd"} #-} \\ // é\n'
    model = nn.ModuleDict({name: nn.Linear(9, 9)})
    function = eval(compile("lambda x: model[name](x)", name, "eval"), locals())
    assert "odd" not in flow.export.tosa(function, flow.ones(9)).text
    assert_exports(function, flow.ones(9), runners=[by_reference])


@pytest.mark.slow
def test_export_loads_lazily_and_needs_iree_only_to_compile():
    script = """
import sys, rillflow as flow
assert "rillflow.export" not in sys.modules
sys.modules["iree"] = None
flow.export.tosa(flow.exp, flow.ones(1)).compile()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ImportError: compile: IREE is missing; ")


@pytest.mark.slow
def test_the_compiled_function_refuses_what_it_would_get_wrong():
    layer, ids = nn.Embedding(3, 2), flow.tensor([2])
    program = flow.export.tosa(lambda ids, layer: layer(ids), ids, layer, narrow_int64=True)
    main = program.compile(*QUICKLY)
    assert_close(main(ids, layer), layer(ids))
    with pytest.raises(TypeError, match="like the examples"):
        main(ids, nn.Embedding(3, 2))  # It prints alike, but has other weights.
    with pytest.raises(ValueError, match="input 0 must fit int32, got 4294967298"):
        main(ids + 2**32, layer)


@pytest.mark.slow
def test_a_large_fill_keeps_the_sign_of_zero():
    def negatives(x):
        return (x * flow.full((3000, 12), -0.0)).signbit().sum()

    assert by_iree(negatives, flow.ones(12)) == 36000
