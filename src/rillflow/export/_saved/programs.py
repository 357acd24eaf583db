"""A program as JSON. Values are numbered: the weights, the inputs, and then each node's results."""

from __future__ import annotations

import math
from typing import Any

from rillflow._core.device import Device
from rillflow._core.dtype import BY_NAME
from rillflow._graph.ir import Origin
from rillflow.export._capture.expressions import Expr, is_float
from rillflow.export._capture.interpreter import check_sizes, sources
from rillflow.export._capture.ir import Condition, Draw, Node, Program, Range, Value, Weight
from rillflow.export._saved import data, migrations, trees
from rillflow.export._saved.checking import check_nodes
from rillflow.export._saved.data import Unsavable, entry, expect, item
from rillflow.export._saved.operations import OPERATIONS, RECORDS
from rillflow.export._saved.runner import Runner
from rillflow.export._saved.tensors import Reading, Writing
from rillflow.serialization._format import Damaged

ARITIES = {
    **dict.fromkeys(["add", "mul", "and", "or"], range(2, 65)),
    **dict.fromkeys(["floordiv", "mod", "truediv", "pow", "min", "max"], range(2, 3)),
    **dict.fromkeys(["eq", "ne", "ge", "gt"], range(2, 3)),
    **dict.fromkeys(["floor", "ceil", "trunc", "round"], range(1, 2)),
}
"""The operators on sizes that a file may name."""
_RECORD_KEYS = {cls: key for key, cls in RECORDS.items()}
_DEEPEST_TERM = 64


def _term(x: Any) -> Any:
    if type(x) is not Expr:
        return data.encode(x)
    return x.args[0] if x.op == "size" else [x.op, *map(_term, x.args)]


def _line(line: str) -> str:
    """A file's name and a number, without the folders of whoever saved it."""
    before, separator, place = line.rpartition(", at ")
    return before + separator + place.replace("\\", "/").rpartition("/")[2]


def encode(runner: Runner, writing: Writing) -> dict[str, Any]:
    program = runner.program
    for node in program.nodes:
        if node.op not in OPERATIONS and node.op != "update":
            raise Unsavable(
                f"a saved program cannot hold {node.origin.operator}, at {node.origin.line}, since"
                f" the format lacks its step {node.op}"
            )
    if reason := runner.broken_tie(writing.members):
        raise Unsavable(reason)
    check_nodes(program, runner.examples)  # What is written must load.
    made = [x for node in program.nodes for x in node.results]
    numbers = {x: i for i, x in enumerate([*program.weights, *program.inputs, *made])}

    def special(x: Any) -> Any:
        if type(x) in _RECORD_KEYS:
            return {_RECORD_KEYS[type(x)]: {key: plain(part) for key, part in x._asdict().items()}}
        if type(x) is Draw:
            return {"draw": [x.number, x.word]}
        return (
            {"value": numbers[x]}
            if type(x) is Value
            else {"term": _term(x)}
            if type(x) is Expr
            else None
        )

    def plain(x: Any) -> Any:
        return data.encode(x, special)

    def declared(x: Value) -> list[Any]:
        return [x.dtype._name, *map(_term, x.shape)]

    def weight(x: Weight) -> Any:
        return x.name if x.name in writing.members else writing.add(x.tensor)

    return {
        "sizes": {
            name: [low, None if math.isinf(high) else int(high), runner.examples[name]]
            for name, (low, high) in program.ranges.items()
        },
        "conditions": [[_term(x.holds), _line(x.line)] for x in program.conditions],
        "fixed": {name: _line(reason) for name, reason in program.fixed.items()},
        "lost_gradient": runner.lost_gradient and _line(runner.lost_gradient),
        "weights": list(map(weight, program.weights.values())),
        "inputs": dict(zip(program.input_names, map(declared, program.inputs), strict=True)),
        "devices": runner.devices,
        "nodes": [
            {
                "op": node.op,
                "operands": list(map(plain, node.operands)),
                "attrs": {key: plain(x) for key, x in node.attrs.items()},
                "results": list(map(declared, node.results)),
                "origin": [node.origin.operator, _line(node.origin.line)],
            }
            for node in program.nodes
        ],
        "updates": [[numbers[old], numbers[new]] for old, new in program.updates.items()],
        "arguments": list(map(plain, program.arguments)),
        "argument_tree": trees.encode(program.argument_tree),
        "results": list(map(plain, program.results)),
        "result_tree": trees.encode(program.result_tree),
    }


class _Decoder:
    def __init__(self, reading: Reading) -> None:
        self.program, self.values, self._reading = Program(), list[Value](), reading
        self._attribute_tags: dict[str, Any] = {"term": self.term}
        self._attribute_tags |= {key: self._record_reader(cls) for key, cls in RECORDS.items()}

    def _record_reader(self, cls: Any) -> Any:
        return lambda x: cls(**{key: self.attribute(part) for key, part in x.items()})

    def attribute(self, x: Any) -> Any:
        return data.decode(x, self._attribute_tags)

    def term(self, x: Any, depth: int = 0) -> Any:
        match x:
            case str():
                entry(self.program.ranges, x, "size")
                return Expr("size", x)
            case [op, *parts] if depth < _DEEPEST_TERM:
                if len(parts) not in entry(ARITIES, op, "operator on sizes"):
                    raise Damaged(f"{op} cannot have {len(parts)} operands")
                args = [self.term(part, depth + 1) for part in parts]
                if op == "pow" and not any(map(is_float, args)):  # It could take any time.
                    args[0] = Expr("truediv", args[0], 1)
                return Expr(op, *args)
        if type(x) is list or type(number := data.decode(x, {})) not in (int, float):
            raise Damaged(f"{x!r:.80} is no term of sizes")
        return number

    def leaf(self, x: Any) -> Any:
        match x:
            case {"value": number}:
                return item(self.values, number, "value")
            case {"term": term}:
                return self.term(term)
        return data.decode(x, {})

    def _operand(self, x: Any) -> Any:
        match x:
            case {"draw": [number, word]}:
                return Draw(expect(number, int, "a draw"), item([0, 1], word, "word of a draw"))
        return self.leaf(x)

    def declare(self, stored: Any) -> Value:
        dtype, *shape = expect(stored, list, "a value's type")
        self.values.append(Value(tuple(map(self.term, shape)), entry(BY_NAME, dtype, "dtype")))
        return self.values[-1]

    def weight(self, stored: Any) -> None:
        if type(stored) is str:
            weight = Weight(entry(self._reading.members, stored, "parameter or buffer"), stored)
        else:
            weight = Weight(self._reading.tensor(stored), None)
        self.values.append(Value(tuple(weight.tensor.shape), weight.tensor.dtype))
        self.program.weights[self.values[-1]] = weight

    def node(self, stored: Any) -> Node:
        migrations.migrate(stored, self._reading.version)
        operands = list(map(self._operand, expect(stored["operands"], list, "the operands")))
        attrs = {key: self.attribute(x) for key, x in stored["attrs"].items()}
        results = list(map(self.declare, expect(stored["results"], list, "the results")))
        origin = Origin(*data.names(stored["origin"], "a node's origin"))
        return Node(expect(stored["op"], str, "an operation"), operands, attrs, results, origin)


def _check_interface(program: Program, inputs: list[Value]) -> None:
    if program.inputs != inputs or sources(program).keys() != program.ranges.keys():
        raise Damaged("the arguments must hold each input once, and the inputs each size")
    if any(factor <= 0 for _, _, factor, _ in sources(program).values()):
        raise Damaged("an input's dimension must grow with its size")
    kinds = [program.argument_tree.type, *(x.type for x in program.argument_tree.children_specs)]
    counts = program.argument_tree.num_leaves, program.result_tree.num_leaves
    if kinds != [tuple, tuple, dict] or counts != (len(program.arguments), len(program.results)):
        raise Damaged("the arguments or the results do not fit their containers")
    for old, new in program.updates.items():
        if (old not in program.weights and old not in inputs) or old.dtype is not new.dtype:
            raise Damaged("an update must give a weight or an input new elements of its dtype")


def decode(stored: Any, reading: Reading) -> Runner:
    """The program, checked at its examples' sizes. It checks itself again at any others."""
    program, examples = (decoder := _Decoder(reading)).program, {}
    for name, (low, high, example) in stored["sizes"].items():
        most = math.inf if high is None else expect(high, int, "a size's bound")
        program.ranges[name] = Range(expect(low, int, "a size's bound"), most)
        examples[name] = expect(data.decode(example, {}), int, "a size's example")
    for holds, line in stored["conditions"]:
        truth = expect(decoder.term(holds), Expr, "a condition")
        program.conditions.append(Condition(truth, expect(line, str, "a line")))
    program.fixed = {name: expect(x, str, "a reason") for name, x in stored["fixed"].items()}
    for weight in expect(stored["weights"], list, "the weights"):
        decoder.weight(weight)
    program.input_names = list(stored["inputs"])
    inputs = list(map(decoder.declare, stored["inputs"].values()))
    devices = [str(Device(x)) for x in data.names(stored["devices"], "the devices")]
    if len(devices) != len(decoder.values):
        raise Damaged("each weight and input must have one device")
    program.nodes = list(map(decoder.node, expect(stored["nodes"], list, "the nodes")))
    for old, new in stored["updates"]:
        program.updates[item(decoder.values, old, "value")] = item(decoder.values, new, "value")
    program.arguments = list(map(decoder.leaf, stored["arguments"]))
    program.results = list(map(decoder.leaf, stored["results"]))
    program.argument_tree = trees.decode(stored["argument_tree"])
    program.result_tree = trees.decode(stored["result_tree"])
    _check_interface(program, inputs)
    try:
        check_sizes(program, examples)
        check_nodes(program, examples)
    except RuntimeError as error:
        raise Damaged(error) from None
    for node in program.nodes:
        if "device" in node.attrs and str(node.attrs["device"]) not in devices:
            node.attrs["device"] = reading.place(str(node.attrs["device"]))
    lost = stored["lost_gradient"]
    runner = Runner(program, examples, devices, lost and expect(lost, str, "a reason"), True)
    runner.note_ties(reading.members)
    return runner
