"""Interpreters, rewriting and passes, against PyTorch's."""

from importlib import import_module

import pytest

import rillflow as flow
from rillflow import fx
from rillflow.fx.passes.infra import pass_manager
from tests.fx.models import network, outline
from tests.table.running import assert_close
from tests.twins import assert_alike, both, normal, randomized


def part(fw, path):
    return import_module(f"{fw.__name__}.fx.{path}")


def test_an_interpreter_with_overrides_and_given_values():
    def run(fw):
        class Swapping(fw.fx.Interpreter):
            def call_module(self, target, args, kwargs):
                return super().call_module(target, args, kwargs) * 2

        module = fw.fx.symbolic_trace(network(fw))
        node = module.graph.find_nodes(op="call_module")[0]
        interpreter = Swapping(module)
        result = interpreter.run(normal(fw, 3, 4), initial_env={node: fw.ones(3, 4)})
        return result["x"]

    assert_alike(run)


def test_an_interpreters_error_names_its_node():
    interpreter = fx.Interpreter(fx.symbolic_trace(lambda x: x.view(5)))
    with pytest.raises(RuntimeError) as raised:
        interpreter.run(flow.ones(2))
    assert "%view" in raised.value.__notes__[-1]
    with pytest.raises(RuntimeError, match="no argument for 'x'"):
        interpreter.run()


def same_modules(program, *shapes):
    def run(fw):
        module = program(fw)
        module.graph.lint()
        return outline(module.graph), module(*(normal(fw, *shape) for shape in shapes))

    ours, theirs = both(run)
    assert ours[0] == theirs[0]
    assert_close(ours[1], theirs[1], tolerance=1e-4)


def test_a_transformer():
    def transform(fw):
        class Expanding(fw.fx.Transformer):
            def call_function(self, target, args, kwargs):
                if target is fw.nn.functional.silu:
                    return args[0] * fw.sigmoid(args[0])
                return super().call_function(target, args, kwargs)

        return Expanding(fw.fx.symbolic_trace(network(fw))).transform()

    same_modules(transform, (3, 4))


def leaking(x):
    inner = x.neg()
    return inner.exp() + inner + x.sin().neg().exp()


def two_results(x):
    early = x.sin() * 2
    return early + x.cos()


@pytest.mark.parametrize(
    ("model", "pattern", "replacement"),
    [
        (lambda x: x.neg().neg().neg() + 1, lambda a: a.neg().neg(), lambda a: a.abs()),
        (lambda x: x.sin().sin(), lambda a: a.sin(), lambda a: a.cos() * 2),
        (lambda x: (x + 1) * (x + 2), lambda a: a + 2, lambda a: a - 2),
        (lambda x: (x + x) * (x.sin() + x), lambda a: a + a, lambda a: a * 2),
        (lambda x: (x + 3) * (x + x.sin()), lambda a, b: a + b, lambda a, b: a - b),
        (lambda x: x.neg().neg().exp(), lambda a: a.neg().neg(), lambda a: a),
        (lambda x: (x + x) * (x + x.sin()), lambda a, b: a + b, lambda a, b: a - b),
        (leaking, lambda a: a.neg().exp(), lambda a: a.tanh()),
        (two_results, lambda a: (a.sin(), a.cos()), lambda a: (a.exp(), a.tanh())),
    ],
)
def test_replace_pattern(model, pattern, replacement):
    def rewrite(fw):
        module = fw.fx.symbolic_trace(model)
        assert fw.fx.replace_pattern(module, pattern, replacement)
        return module

    same_modules(rewrite, (3,))


def test_a_replacements_constants_do_not_become_the_models():
    module = fx.symbolic_trace(lambda x: (x + flow.tensor(1.0)).neg())
    assert not fx.replace_pattern(module, lambda a: a + flow.tensor(2.0), lambda a: a)
    fx.replace_pattern(module, lambda a: a.neg(), lambda a: a * flow.tensor(10.0))
    assert module(flow.ones(())) == 20


def test_a_replacement_reads_its_input_before_a_later_write():
    def f(x):
        y = x.neg()
        x.add_(1)
        return y + x

    module = fx.symbolic_trace(f)
    fx.replace_pattern(module, lambda a: a.neg(), lambda a: a * -1)
    assert module(flow.ones(())) == f(flow.ones(()))


def test_a_replacement_that_does_not_fit_changes_nothing():
    module = fx.symbolic_trace(lambda x: x.neg())
    before = outline(module.graph)
    for pattern, replacement in (lambda a: a.neg(), lambda a, b: a), (lambda a, b: a.neg(), abs):
        with pytest.raises(ValueError, match="pattern"):
            fx.replace_pattern(module, pattern, replacement)
    filters = [lambda match, graph, pattern: False]
    rewriter = fx.subgraph_rewriter.replace_pattern_with_filters
    assert not rewriter(module, lambda a: a.neg(), lambda a: a, filters)
    assert outline(module.graph) == before


def test_shapes():
    def shapes(fw):
        module = fw.fx.symbolic_trace(network(fw))
        part(fw, "passes.shape_prop").ShapeProp(module).propagate(normal(fw, 3, 4))
        found = [(x.meta["type"].__name__, x.meta.get("tensor_meta")) for x in module.graph.nodes]
        return str(found).replace("rillflow", "torch")

    ours, theirs = both(shapes)
    assert ours == theirs


def test_split_module():
    def split(fw):
        model = network(fw)
        module = fw.fx.symbolic_trace(model)
        stages = {node: position // 12 for position, node in enumerate(module.graph.nodes)}
        parts = part(fw, "passes.split_module").split_module(module, model, stages.get)
        return sorted(parts.state_dict()), parts(normal(fw, 3, 4))["x"]

    ours, theirs = both(split)
    assert ours[0] == theirs[0]
    assert_close(ours[1], theirs[1], tolerance=1e-4)


def test_folding_batch_norms_and_removing_dropout():
    def optimize(fw):
        nn, optimization = fw.nn, part(fw, "experimental.optimization")
        layers = nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Dropout(), nn.ReLU(), nn.BatchNorm1d(3)
        model = randomized(fw, nn.Sequential(*layers)).eval()
        return optimization.remove_dropout(optimization.fuse(model))

    same_modules(optimize, (2, 2, 3))


def test_normalized_arguments():
    def normalized(fw):
        module = fw.fx.symbolic_trace(lambda x: fw.nn.functional.leaky_relu(x, 0.2))
        node = module.graph.output_node().prev
        return str(node.normalized_arguments(module, normalize_to_only_use_kwargs=True))

    ours, theirs = both(normalized)
    assert ours == theirs


def test_passes_run_in_order_until_nothing_changes():
    calls = []

    def simplify(module):
        calls.append("simplify")
        matches = fx.replace_pattern(module, lambda a: a.neg().neg(), lambda a: a.neg())
        return pass_manager.PassResult(module, bool(matches))

    def prune(module):
        calls.append("prune")
        return pass_manager.PassResult(module, module.graph.eliminate_dead_code())

    order = pass_manager.this_before_that_pass_constraint(simplify, prune)
    manager = pass_manager.PassManager([prune, simplify], [order], steps=9)
    result = manager(fx.symbolic_trace(lambda x: x.neg().neg().neg().neg()))
    assert result.modified and len(result.graph_module.graph.nodes) == 3
    assert calls == ["simplify", "prune"] * 3
