"""The public pytrees beside PyTorch's, and registered types in the rest of the package."""

import dataclasses
from collections import OrderedDict, defaultdict, deque, namedtuple

import pytest
import torch
import torch.utils._pytree

import rillflow as flow
from rillflow._core import pytree
from rillflow.utils import _pytree

Pair = namedtuple("Pair", "x y")


class Record(dict):
    pass


@dataclasses.dataclass
class Point:
    x: object
    y: object = None


@pytest.fixture
def registered():
    for module in _pytree, torch.utils._pytree:
        module.register_dataclass(Point, serialized_type_name="tests.Point")
    yield
    for module in _pytree, torch.utils._pytree:
        module._deregister_pytree_node(Point)


EXPRESSIONS = """
    t.tree_leaves(tree), t.tree_map(str, tree), t.tree_map_only(int, float, tree)
    t.tree_unflatten(*t.tree_flatten(tree)), t.tree_leaves(tree, lambda x: type(x) is tuple)
    [(t.keystr(path), t.key_get(tree, path), x) for path, x in t.tree_flatten_with_path(tree)[0]]
    t.tree_map_with_path(lambda path, a, b: (len(path), a, b), tree, tree)
    (s := t.tree_structure(tree)).num_leaves, s.num_nodes, s.num_children, s.child(0).context
    len({t.tree_structure(x) for x in (tree, t.tree_map(str, tree), [1], (1,), {"a": 1}, {"b": 1})})
    t.tree_any(callable, tree), t.tree_all_only(int, bool, tree), t.tree_map_(str, tree) is tree
    t.tree_leaves(fw.ones(2, 3).shape), t.tree_map(str, fw.ones(2).shape)
    t.arg_tree_leaves(1, a=[2])
    t.treespec_dumps(t.tree_structure([tree["a"], tree["c"], tree["d"], Point(1)]))
    t.treespec_loads(t.treespec_dumps(s := t.tree_structure([tree["c"], Point(1)]))) == s
    t.tree_unflatten([1], t.tree_structure([1, 2]))
    t.tree_unflatten(t.tree_structure([1]), [1])
    t.tree_map(max, tree, [1])
    t.register_pytree_node(Point, print, print)
"""


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("expression", list(map(str.strip, EXPRESSIONS.strip().splitlines())))
def test_as_in_pytorch(expression):
    def value(fw):
        tree = OrderedDict(a=[1, (2, None)], b=Pair(3, {"z": 4, "y": Record(k=5)}))
        tree |= {"c": defaultdict(list, k=6), "d": deque([7], 3), "e": Point([8]), "f": ()}
        try:
            return eval(expression, {"fw": fw, "t": fw.utils._pytree, "tree": tree, "Point": Point})
        except (TypeError, ValueError) as error:
            return type(error)

    assert repr(value(flow)) == repr(value(torch))


def test_our_own_walks_enter_subclasses_and_keep_a_state_dicts_versions():
    state = flow.nn.BatchNorm1d(1).state_dict()
    record, mapped = pytree.tree_map(str, (Record(k=1), state))
    assert (type(record), record, mapped._metadata) == (Record, {"k": "1"}, state._metadata)


@pytest.mark.usefixtures("registered")
def test_a_registered_type_passes_through_func_and_graphs():
    class Swapping(flow.nn.Graph):
        def build(self, point):
            return Point(point.y + 1, point.x * 2)

    x, y = flow.tensor([1.0, 2.0]), flow.tensor([3.0, 4.0])
    slopes = flow.func.grad(lambda p: (p.x * p.y).sum())(Point(x, y))
    assert (slopes.x.tolist(), slopes.y.tolist()) == ([3, 4], [1, 2])
    rows = flow.vmap(lambda p: Point(p.x * p.y), (Point(0, 0),))(Point(x, y))
    assert rows.x.tolist() == [3, 8] and rows.y is None
    graph = Swapping()
    for a, b in (x, y), (y, x):
        result = graph(Point(a, b))
        assert result.x.equal(b + 1) and result.y.equal(a * 2)


def test_named_tuples_are_recognised():
    values = Pair, Pair(1, 2), tuple, (1, 2)
    for name in "is_namedtuple", "is_namedtuple_class", "is_namedtuple_instance":
        ours, theirs = getattr(_pytree, name), getattr(torch.utils._pytree, name)
        assert list(map(ours, values)) == list(map(theirs, values))
