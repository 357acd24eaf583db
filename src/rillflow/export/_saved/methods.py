"""A module's saved methods. Each has a body for every case that its Python tells apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rillflow._core.pytree import tree_leaves
from rillflow._core.tensor import Tensor
from rillflow.export._saved import calls, data, modules, programs
from rillflow.export._saved.calls import Calls
from rillflow.export._saved.data import entry, expect
from rillflow.export._saved.runner import Runner
from rillflow.export._saved.tensors import Reading, Writing
from rillflow.nn.modules.module import Module
from rillflow.serialization._format import Damaged


class Case(NamedTuple):
    training: frozenset[str] = frozenset()
    """The watched modules that train."""
    absent: frozenset[str] = frozenset()
    """The optional arguments that are None."""


@dataclass(eq=False)
class Method:
    parameters: list[str]
    bodies: dict[Case, Runner | Calls | str] = field(default_factory=dict)
    """In place of a body there may be the reason that it has none."""
    watched: list[str] = field(default_factory=list)
    """The paths of the modules whose modes choose the body."""
    optional: list[str] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Each parameter's argument, in order."""
        given = dict(zip(self.parameters, args, strict=False))
        bound = self.defaults | given | dict(kwargs)
        if (
            len(args) > len(given)
            or given.keys() & kwargs.keys()
            or bound.keys() != {*self.parameters}
        ):
            raise TypeError(
                f"the program takes the arguments {self.parameters}, but got {len(args)} in order"
                f" and {list(kwargs)} by name"
            )
        return {name: bound[name] for name in self.parameters}

    def _check_present(self, bound: Mapping[str, Any]) -> None:
        """A script has taken `is None` to be false for all but its optional arguments."""
        for name, x in bound.items():
            is_optional = x is None and name in self.optional
            if not is_optional and any(leaf is None for leaf in tree_leaves(x)):
                raise TypeError(
                    f"{name} cannot be None or hold None; a saved script allows None only for a"
                    " whole argument, whose annotation or default says so"
                )

    def __call__(self, root: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        bound, (parts, members) = self.bind(args, kwargs), modules.walk(root)
        training = frozenset([path for path in self.watched if parts[path].training])
        body = self.bodies.get(
            Case(training, frozenset([x for x in self.optional if bound[x] is None]))
        )
        if body is None:
            raise RuntimeError(
                "the program was not saved with these modules in training mode; call train() or"
                " eval() on the whole of it"
            )
        if isinstance(body, str):
            raise RuntimeError(
                f"the program could not be saved for this mode or these arguments: {body}"
            )
        if isinstance(body, Calls):
            if isinstance(root, modules.Part):  # A layer sees its arguments for itself.
                self._check_present(bound)
            return body.run(parts, members, list(bound.values()))
        return run_bound(body, members, bound)


def run_bound(runner: Runner, members: Mapping[str, Tensor], bound: Mapping[str, Any]) -> Any:
    """Call a program with arguments by position or by name, as its examples were."""
    count, items = runner.program.argument_tree.child(0).num_children, list(bound.items())
    return runner(members, [x for _, x in items[:count]], dict(items[count:]))


def _encode_body(body: Runner | Calls | str, writing: Writing) -> dict[str, Any]:
    if isinstance(body, Runner):
        return {"program": programs.encode(body, writing)}
    return {"refusal": body} if isinstance(body, str) else {"script": calls.encode(body, writing)}


def encode(
    root: Module, methods: Mapping[str, Method], writing: Writing, with_attributes: bool = False
) -> dict[str, Any]:
    return {
        "modules": modules.encode(root, writing, with_attributes),
        "methods": {
            name: {
                "parameters": method.parameters,
                "defaults": {key: data.encode(x) for key, x in method.defaults.items()},
                "optional": method.optional,
                "watched": method.watched,
                "cases": [
                    {"training": sorted(case.training), "absent": sorted(case.absent)}
                    | _encode_body(body, writing)
                    for case, body in method.bodies.items()
                ],
            }
            for name, method in methods.items()
        },
    }


def _decode_method(stored: Any, reading: Reading, parts: Mapping[str, Module]) -> Method:
    method = Method(data.names(stored["parameters"], "a method's parameters"))
    method.watched = data.names(stored["watched"], "the watched modules")
    method.optional = data.names(stored["optional"], "the optional parameters")
    method.defaults = {name: data.decode(x, {}) for name, x in stored["defaults"].items()}
    for path in method.watched:
        entry(parts, path, "module")
    if len({*method.parameters, *method.optional, *method.defaults}) != len(method.parameters):
        raise Damaged("a method's parameters must be distinct, and include those with defaults")
    for one in expect(stored["cases"], list, "a method's cases"):
        case = Case(*(frozenset(data.names(one[key], "a case's names")) for key in Case._fields))
        if "program" in one:
            method.bodies[case] = programs.decode(one["program"], reading)
        elif "script" in one:
            method.bodies[case] = calls.decode(
                one["script"], reading, parts, len(method.parameters)
            )
        else:
            method.bodies[case] = expect(one["refusal"], str, "a refusal")
    if not method.bodies:
        raise Damaged("a method has no case")
    return method


def decode(stored: Mapping[str, Any], reading: Reading) -> tuple[Module, dict[str, Method]]:
    parts = modules.walk(root := modules.decode(stored["modules"], reading))[0]
    methods = {name: _decode_method(x, reading, parts) for name, x in stored["methods"].items()}
    if any(not name.isidentifier() or name.startswith("__") for name in methods):
        raise Damaged("a method's name must be an ordinary identifier")
    return root, methods
