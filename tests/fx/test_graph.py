"""Editing graphs, generating their code, and storing their modules."""

import copy
import enum
import gc
import importlib
import inspect
import io
import linecache
import math
import operator
import pickle
import sys

import pytest

import rillflow as flow
from rillflow import fx, nn
from tests.fx.models import network, outline
from tests.table.running import assert_close
from tests.twins import both, normal

ODD = [
    'a"); import os #', "a'); 1 / 0 #", "class", "two words", "x\n1 / 0", "\\", "0", "ﬁ", "é",
    "None", "self", "getattr", "slice", "rillflow", "__debug__", "code", "graph", "meta", "{x}",
]  # fmt: skip


def chain(fw):
    return fw.fx.symbolic_trace(lambda x, y: (fw.neg(x) + y).tanh() * x)


def nodes_of(module):
    return {node.name: node for node in module.graph.nodes}


def insert(fw, graph, nodes):
    with graph.inserting_after(nodes["neg"]):
        for function in fw.exp, fw.exp, fw.sin:
            last = graph.call_function(function, (nodes["neg"],))
    with graph.inserting_before(nodes["mul"]):
        nodes["mul"].update_arg(1, graph.call_method("cos", (last,)))
    with graph.inserting_before():
        graph.get_attr("training")


def replace(fw, graph, nodes):
    with graph.inserting_after(nodes["x"].next):
        new = graph.call_function(operator.mul, (nodes["x"], 2))
    return str(nodes["x"].replace_all_uses_with(new, lambda user: user is not new))


def erase_in_a_loop(fw, graph, nodes):
    for node in graph.nodes:
        if node.name in ("neg", "tanh"):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    return len(graph.nodes), str(list(reversed(graph.nodes)))


def dead_code(fw, graph, nodes):
    with graph.inserting_before(nodes["output"]):
        graph.call_function(fw._assert, (nodes["y"], "y"))
        graph.call_function(fw.rand, (1,))
    nodes["mul"].replace_input_with(nodes["tanh"], nodes["neg"])
    return graph.eliminate_dead_code(), graph.eliminate_dead_code()


def inline(fw, graph, nodes):
    other = chain(fw).graph
    given = dict(zip(other.find_nodes(op="placeholder"), [nodes["mul"], nodes["y"]], strict=True))
    with graph.inserting_before(nodes["output"]):
        nodes["output"].args = (graph.graph_copy(other, given),)


def move(fw, graph, nodes):
    nodes["neg"].append(nodes["y"])
    nodes["add"].target = fw.add
    nodes["add"].update_kwarg("alpha", 2)
    return nodes["neg"] < nodes["y"], str(sorted(nodes.values()))


@pytest.mark.parametrize("edit", [insert, replace, erase_in_a_loop, dead_code, inline, move])
@pytest.mark.filterwarnings("ignore:Attempted to insert", "ignore:Node training")
def test_an_edit_does_what_it_does_in_pytorch(edit):
    def edited(fw):
        module = chain(fw)
        answer = edit(fw, module.graph, nodes_of(module))
        module.graph.lint()
        module.recompile()
        code = module.code.replace("rillflow", "torch")
        return answer, outline(module.graph), code, module(normal(fw, 2), fw.ones(1))

    ours, theirs = both(edited)
    assert ours[:3] == theirs[:3]
    assert_close(ours[3], theirs[3])


def test_names_and_text_are_pytorchs():
    def text(fw):
        graph = fw.fx.Graph()
        names = "x x x_1 x_1 x_5 x_5 x 0 a.b if sum inf a-b Foo __x__ device camelCase"
        return [graph.placeholder(name).name for name in names.split()], str(chain(fw).graph)

    ours, theirs = both(text)
    assert ours == (theirs[0], theirs[1].replace("torch", "rillflow"))


def test_print_tabular(capsys):
    fx.symbolic_trace(lambda x: x.sum(dim=1)).graph.print_tabular()
    assert capsys.readouterr().out.splitlines()[1:4] == [
        "-----------  ------  --------  --------  ----------",
        "placeholder  x       x         ()        {}",
        "call_method  sum_1   sum       (x,)      {'dim': 1}",
    ]


@pytest.mark.parametrize(
    "fault",
    [
        lambda graph, nodes: graph.erase_node(nodes["neg"]),
        lambda graph, nodes: nodes["tanh"].append(nodes["neg"]),
        lambda graph, nodes: setattr(nodes["neg"], "name", "add"),
        lambda graph, nodes: setattr(nodes["neg"], "op", "other"),
        lambda graph, nodes: nodes["neg"].update_arg(0, type(graph)().placeholder("z")),
        lambda graph, nodes: graph.create_node("call_module", "absent"),
    ],
)
def test_faults_are_found(fault):
    module = chain(flow)
    with pytest.raises(RuntimeError):
        fault(module.graph, nodes_of(module))
        module.graph.lint()


def test_arguments_cannot_be_changed_in_place():
    node = fx.symbolic_trace(lambda x: flow.cat([x], dim=0)).graph.output_node().prev
    for change in node.args[0].clear, node.kwargs.clear:
        with pytest.raises(TypeError, match="update_arg"):
            change()


def echo(*args, **kwargs):
    return args, kwargs


class Echo:
    def __getattr__(self, name):
        return lambda: name


@pytest.mark.parametrize("text", ODD)
def test_users_text_stays_text(text):
    graph = fx.Graph()
    x, y = graph.placeholder(text, text), graph.placeholder(text, default_value=text)
    layer = graph.call_module(f"{text}.{text}", (x,))
    call = graph.call_function(echo, (text, y, slice(1, 2)), {text: {text: 1}}, name=text)
    method = graph.call_method(text, (Echo(),))
    attribute = graph.call_method("__call__", (graph.call_function(getattr, (Echo(), text)),))
    layer.name, call.stack_trace = text, text
    graph.output((layer, call, method, attribute, graph.call_function(flow.neg, (x,))))
    module = fx.GraphModule({f"{text}.{text}": nn.ReLU()}, graph, text)
    one = flow.ones(())
    expected = one, ((text, text, slice(1, 2)), {text: {text: 1}}), text, text, -one
    assert module(one) == fx.Interpreter(module).run(one) == expected
    compile(graph.python_code("self", verbose=True).src, "", "exec")


def test_parameters_do_not_hide_other_names():
    def f(input, input_1, inf, rillflow):
        return input - input_1, inf, rillflow, math.inf

    assert fx.symbolic_trace(f)(5, 3, 1, rillflow=0) == (2, 1, 0, math.inf)


def test_constants_keep_their_values():
    class Sly(str):
        def __repr__(self):
            return "1 / 0"

    constants = (
        -0.0, -math.inf, 1e-320, -1j, Sly("a"), b"'", enum.IntEnum("E", "a").a, range(1, 5, 2), ...,
        flow.bfloat16, flow.device("meta"), flow.channels_last, flow.strided, (), (1,),
        {(1, 2): []},
    )  # fmt: skip
    found = fx.symbolic_trace(lambda: (*constants, math.nan))()
    assert list(map(repr, found)) == [*map(repr, constants), "nan"]


def test_generated_lines_show_in_tracebacks_while_they_live():
    module = chain(flow)
    file = type(module).forward.__code__.co_filename
    assert inspect.getsource(module.forward).strip() == module.code.strip()
    module.recompile()
    gc.collect()
    assert file not in linecache.cache


def test_a_codegen_of_ones_own():
    def run(fw):
        class Listed(fw.fx.CodeGen):
            def gen_fn_def(self, free_vars, maybe_return_annotation, **options):
                return f"def forward(self, given):\n    {', '.join(free_vars)} = given"

            def process_inputs(self, *args):
                return args[0]

        module = fw.fx.symbolic_trace(lambda x, y: x - y)
        module.graph.set_codegen(Listed())
        with module.graph.on_generate_code(lambda _: lambda body: ["x = x * 2\n", *body]):
            module.recompile()
        return module([5, 1]), fw.fx.Interpreter(module).run([5, 1])

    assert both(run) == ((9, 4), (9, 4))


def test_editing_submodules():
    def edited(fw):
        module = fw.fx.symbolic_trace(network(fw))
        answers = [
            module.add_submodule("body.new.deep", fw.nn.Tanh()),
            module.add_submodule("body.0.gain.layer", fw.nn.Tanh()),
            module.add_submodule("spare", fw.nn.Tanh()),
            module.delete_submodule("spare"),
            module.delete_submodule("absent.layer"),
            module.delete_submodule("body.0.gain"),
        ]
        before = list(dict(module.named_modules()))
        module.delete_all_unused_submodules()
        return answers, before, list(dict(module.named_modules()))

    ours, theirs = both(edited)
    assert ours == theirs


def saved(module):
    flow.save(module, file := io.BytesIO())
    return flow.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved])
def test_a_copy_is_equal_and_apart(copier):
    module, x = fx.symbolic_trace(network(flow).eval()), normal(flow, 3, 4)
    expected, copied = module(x)["x"], copier(module)
    assert (copied.code, type(copied).__name__, copied.training) == (module.code, "Network", False)
    assert copied(x)["x"].equal(expected) and copied.graph.owning_module is copied
    assert outline(fx.symbolic_trace(copied).graph) == outline(fx.symbolic_trace(module).graph)
    copied.normOut.weight.data.zero_()
    copied.graph.output_node().args = (None,)
    copied.recompile()
    assert copied(x) is None and module(x)["x"].equal(expected)


def test_a_long_graph_is_copied_without_recursion():
    graph = fx.Graph()
    node = graph.placeholder("x")
    for _ in range(sys.getrecursionlimit()):
        node = graph.call_function(operator.add, (node, 1))
    graph.output(node)
    copied, last = pickle.loads(pickle.dumps(copy.deepcopy((graph, node))))
    assert last is copied.output_node().prev
    assert fx.GraphModule({}, copied)(0) == sys.getrecursionlimit()


def test_to_folder(tmp_path, monkeypatch):
    model = nn.Sequential()
    model.add_module(ODD[0], nn.Linear(4, 4))
    module, x = fx.symbolic_trace(model), normal(flow, 3, 4)
    for number, traced in enumerate([module, fx.symbolic_trace(network(flow))]):
        traced.to_folder(tmp_path / "it's" / f"written{number}", "Model")
    monkeypatch.syspath_prepend(tmp_path / "it's")
    first, second = (importlib.import_module(f"written{n}").Model() for n in range(2))
    assert first(x).equal(model(x)) and second(x)["x"].equal(network(flow)(x)["x"])
    assert list(first.state_dict()) == list(model.state_dict())
    with pytest.raises(ValueError, match="identifier"):
        module.to_folder(tmp_path, "A: pass\nclass B")
