"""Sequential, ModuleList, ModuleDict, ParameterList and ParameterDict."""

import operator
from collections import OrderedDict

import pytest

from tests.scenarios import agrees, filled, refusal, values


def layers(fw, *numbers):
    """Modules that can be told apart."""
    return [fw.nn.Softmax(number) for number in numbers]


def contents(container):
    return type(container).__name__, {name: x.dim for name, x in container._modules.items()}


def ordered(fw, kind):
    modules = layers(fw, 0, 1, 2)
    return fw.nn.Sequential(*modules) if kind == "Sequential" else fw.nn.ModuleList(modules)


EDITS = {
    "append": lambda c, new: c.append(new),
    "extend": lambda c, new: c.extend([new, new]),
    "insert": lambda c, new: c.insert(1, new),
    "insert last": lambda c, new: c.insert(3, new),
    "set": lambda c, new: operator.setitem(c, -1, new),
    "delete": lambda c, new: operator.delitem(c, 0),
    "delete slice": lambda c, new: operator.delitem(c, slice(None, None, 2)),
    "pop": lambda c, new: c.append(c.pop(-2)),
    "add": lambda c, new: operator.iadd(c, c[:1] + c[2:]),
}
both_kinds = pytest.mark.parametrize("kind", ["Sequential", "ModuleList"])


@both_kinds
@pytest.mark.parametrize("edit", EDITS)
@agrees
def test_edits(fw, kind, edit):
    container = ordered(fw, kind)
    EDITS[edit](container, *layers(fw, 9))
    return contents(container), contents(container[1:]), container[-1].dim, len(container)


@both_kinds
@agrees
def test_refusals_of_sequences(fw, kind):
    container = ordered(fw, kind)
    calls = [("__getitem__", 3), ("__getitem__", -4), ("__getitem__", "0"), ("append", 1)]
    calls += [("extend", 1), ("__setitem__", 5, fw.nn.ReLU())]
    return [refusal(getattr(container, name), *args) for name, *args in calls], contents(container)


@agrees
def test_sequential_calls_in_turn(fw):
    named = OrderedDict(linear=fw.nn.Linear(2, 2), squash=fw.nn.Tanh())
    model, x = filled(fw, fw.nn.Sequential(named)), values(fw, 2)
    errors = refusal(operator.mul, model, 0), refusal(operator.add, model, [])
    return model(x), (2 * model)(x), model[:1].state_dict(), fw.nn.Sequential()(x), errors


@agrees
def test_module_dict(fw):
    a, b, c = layers(fw, 0, 1, 2)
    table = fw.nn.ModuleDict({"z": a, "y": b})
    table.update([("x", c), ("z", b)])
    table["w"] = table.pop("y")
    del table["x"]
    views = list(table), [x.dim for x in table.values()], [key for key, _ in table.items()]
    errors = [
        refusal(operator.getitem, table, "x"),
        refusal(operator.setitem, table, "keys", a),
        refusal(table.update, 1),
        refusal(table.update, [("a", a, a)]),
    ]
    return contents(table), views, "w" in table, errors, table.clear(), len(table)


@agrees
def test_parameter_list(fw):
    entries = fw.nn.ParameterList([values(fw, 1), fw.nn.Parameter(values(fw, 2), False), "text"])
    entries.append(values(fw, 3))
    entries += [None]
    entries[0] = values(fw, 4)
    errors = refusal(operator.getitem, entries, 5), refusal(entries.extend, values(fw, 2))
    return list(entries.float()), list(entries[-2:]), entries.state_dict(), errors


@agrees
def test_parameter_dict(fw):
    table = fw.nn.ParameterDict({"b": values(fw, 1), "a": values(fw, 2)})
    table.setdefault("c", values(fw, 3)), table.setdefault("a", None)
    merged = table | fw.nn.ParameterDict([("z", values(fw, 4)), ("y", 5)])
    taken = table.pop("a"), table.popitem(), table.get("a", 0)
    shared = table.copy()["b"] is table.b
    errors = refusal(operator.getitem, table, "a"), refusal(operator.setitem, table, 1, 1)
    return dict(merged.items()), merged.state_dict(), list(merged), taken, errors, shared


@agrees
def test_containers_leave_a_subclasss_own_methods_alone(fw):
    """torchmetrics' collections are `ModuleDict`s whose `update` takes a batch."""
    calls, layers = [], [fw.nn.ReLU(), fw.nn.Tanh()]
    own = {name: lambda *args, name=name: calls.append(name) for name in ("update", "extend")}
    for kind in fw.nn.ModuleDict, fw.nn.ModuleList, fw.nn.ParameterDict, fw.nn.ParameterList:
        type("Mine", (kind,), own)()
    mine = type("Mine", (fw.nn.ModuleList,), {"append": own["extend"]})(layers)
    del mine[0]
    return calls, list(mine._modules), mine[0] is layers[1]
