"""Traces and passes give the program's own results where it writes in place."""

import pickle

import pytest

import rillflow as flow
from rillflow import fx, nn
from rillflow.fx.experimental.optimization import fuse
from rillflow.fx.passes.shape_prop import ShapeProp
from rillflow.fx.passes.split_module import split_module
from tests.twins import randomized


def program(body):
    namespace = {"flow": flow, "F": nn.functional}
    exec(f"def f(x): {body}", namespace)
    return namespace["f"]


def assert_same(module, f):
    """Over several calls, whose results are all kept."""
    results = [[run(flow.tensor([-1.0, 2, k])) for k in range(3)] for run in (module, f)]
    assert flow.equal(*map(flow.stack, results))


@pytest.mark.parametrize(
    "body",
    [
        "t = flow.zeros(3); t += x; t += x; return t",
        "t = flow.tensor([1.0, 2, 3]); t *= x; return t",
        "t = flow.Tensor([1.0, 2, 3]); t *= x; return t",
        "t = flow.from_numpy(flow.ones(3).numpy().copy()); t[:] += x; return t",
        "t = flow.ones(3) * 2; t.add_(x); return t * 2 + t.shape[0]",
        "t = flow.zeros(2, 3); t[1] += x; return t",
        "t = flow.zeros(2, 3); row = t[1]; t.add_(x); return row + t.T.sum()",
        "t = flow.ones(4); t[: x.size(0)].mul_(x); return t.cumsum(0)",
        "t = flow.zeros(3); flow.add(x, 1, out=t); return t",
        "t = flow.zeros(3); y = x + t; t += 1; return y * t",
        "t = flow.zeros(3); t[0] = 1; y = (x * t).relu_(); return y if t.any() else x",
    ],
)
def test_each_call_has_its_own_temporaries(body):
    traced = fx.symbolic_trace(f := program(body))
    traced.graph.lint()
    for module in traced, fx.symbolic_trace(traced), pickle.loads(pickle.dumps(traced)):
        assert_same(module, f)


def test_state_is_written_by_each_call_and_not_by_the_trace():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, self.total = nn.Buffer(flow.zeros(())), flow.zeros(3)

        def forward(self, x):
            self.steps += 1
            self.total.add_(x)
            return self.total / self.steps

    assert_same(fx.symbolic_trace(Counting()), Counting())
    outer = flow.zeros(3)
    traced = fx.symbolic_trace(lambda x: outer.detach()[:].add_(x))
    assert [traced(flow.ones(3)).sum() for _ in range(2)] == [3, 6] and outer.sum() == 6


@pytest.mark.parametrize("read", ["1 if t else 2", "1 if t > 0 else 2", "float(t)"])
def test_a_written_constant_has_no_value(read):
    with pytest.raises(fx.proxy.TraceError, match="no value"):
        fx.symbolic_trace(program(f"t = flow.zeros(()); t.add_(x); return {read}"))


@pytest.mark.parametrize(
    "write", ["y.add_(1)", "y[:2].mul_(2).add_(1)", "F.relu(y, True)", "flow.neg(x, out=y)"]
)
def test_dead_code_keeps_the_writes_that_are_seen(write):
    traced = fx.symbolic_trace(f := program(f"y = x * 2; x.cos().sin_(); {write}; return y"))
    assert traced.graph.eliminate_dead_code() and "cos" not in traced.recompile().src
    assert_same(traced, f)


def test_a_graph_that_is_cut_short_loses_the_next_activation():
    traced = fx.symbolic_trace(lambda x: nn.functional.relu(x * 2, inplace=True))
    output = traced.graph.output_node()
    output.args = (output.prev.prev,)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert_same(traced, lambda x: x * 2)


@pytest.mark.parametrize(
    ("body", "pattern", "replacement", "count"),
    [
        ("y = x.neg(); x.add_(1); return y.abs() + x", "x.neg().abs()", "x.abs()", 0),
        ("y = x.neg(); x[:1].zero_(); return y.abs()", "x.neg().abs()", "x.abs()", 0),
        ("z = x * 2; y = x.neg(); z.add_(1); return y.abs() + z", "x.neg().abs()", "x.abs()", 1),
        ("y = x.add_(1); z = x * 2; return y.abs() + z", "x.add_(1).abs()", "x.add_(1).abs()", 0),
        ("y = x.add_(1); z = x * 2; return y + z", "x.add_(1)", "x.sub_(-1)", 1),
        ("y = x.clone(); y.add_(1); return x + y", "x.clone()", "x", 0),
        ("return (x * 2).clone().relu_()", "x.clone()", "x", 1),
        ("y = x.view(3); y.add_(1); return x * 2", "x.view(3)", "x.clone()", 0),
        (
            "y = x.neg() * 2; x.add_(1); return y + x.abs()",
            "x.neg(), x.abs()", "x * -1, x.abs()", 0,
        ),
    ],
)  # fmt: skip
def test_a_match_is_skipped_only_where_a_write_would_tell(body, pattern, replacement, count):
    traced = fx.symbolic_trace(f := program(body))
    sources = (program(f"return {x}") for x in (pattern, replacement))
    assert len(fx.replace_pattern(traced, *sources)) == count
    assert_same(traced, f)


def test_parts_keep_the_order_of_reads_and_writes():
    traced = fx.symbolic_trace(f := program("y = x.cos(); z = x.neg(); x.add_(1); return y, z"))
    split = split_module(traced, None, lambda node: node.name == "neg")
    assert_same(lambda x: flow.cat(split(x)), lambda x: flow.cat(f(x)))
    traced = fx.symbolic_trace(program("y = x.cos(); x.add_(1); return y + x"))
    with pytest.raises(RuntimeError, match="in-place writes"):
        split_module(traced, None, lambda node: node.name == "add_")


@pytest.mark.parametrize(
    ("layer", "good", "bad"),
    [(lambda: nn.Linear(3, 3), (2, 3), (2, 3, 3)), (lambda: nn.Conv1d(3, 3, 1), (2, 3, 3), (3, 3))],
)
def test_a_batch_norm_is_folded_only_over_the_layers_outputs(layer, good, bad):
    model = randomized(flow, nn.Sequential(layer(), nn.BatchNorm1d(3))).eval()
    model[1].running_var.abs_()
    fused, x, other = pickle.loads(pickle.dumps(fuse(model))), flow.randn(good), flow.randn(bad)
    assert len(fused.graph.nodes) == 3 and flow.allclose(fused(x), model(x), atol=1e-4)
    with pytest.raises(RuntimeError, match="ShapeProp"):
        fused(other)
    ShapeProp(traced := fx.symbolic_trace(model)).propagate(other)
    assert flow.equal(fuse(traced, no_trace=True)(other), model(other))


def test_other_sizes_and_hooks_prevent_folding():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(5)).eval(), flow.randn(2, 5, 3)
    assert flow.equal(fuse(model)(x), model(x))
    model[1] = nn.BatchNorm1d(4).eval()
    model[1].register_forward_hook(lambda layer, args, y: -y)
    assert flow.equal(fuse(model)(x[0]), model(x[0]))
