"""From a graph to Python.

No text of the user's is pasted into the source. A name is written only if it is an identifier, a
string goes through `repr`, and any other object is reached through a global variable.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from rillflow._core import dialect
from rillflow._core.device import Device
from rillflow._core.dtype import DType
from rillflow._core.spec import Layout, MemoryFormat
from rillflow.fx._attributes import SHADOWED
from rillflow.fx._names import Namespace, is_identifier, public_path, qualified_name
from rillflow.fx.node import Node

BINARY = {
    "add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%", "pow": "**",
    "lshift": "<<", "rshift": ">>", "and_": "&", "or_": "|", "xor": "^", "matmul": "@",
}  # fmt: skip
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "gt": ">", "le": "<=", "ge": ">="}
UNARY = {"neg": "-", "pos": "+", "invert": "~"}
_INFIX = {id(getattr(operator, name)): sign for name, sign in (BINARY | COMPARISONS).items()}
_PREFIX = {id(getattr(operator, name)): sign for name, sign in UNARY.items()}


@dataclass
class PythonCode:
    """A function's source, and the global variables that it reads."""

    src: str
    globals: dict[str, Any]
    _leaves: list[str] = field(default_factory=list)
    """The globals that are wrapped functions, which another trace must not enter either."""


class _Code(str):
    """An expression, which `repr` leaves as it is."""

    __slots__ = ()
    __repr__ = str.__str__


class CodeGen:
    """The signature and the return of generated code. Subclass it, and call `Graph.set_codegen`."""

    _body_transformer: Callable[[list[str]], list[str]] | None = None
    _func_name = "forward"

    def gen_fn_def(self, free_vars: list[str], maybe_return_annotation: str) -> str:
        """The `def` line, and any after it that must come before the nodes'."""
        parameters = ", ".join(["self", *free_vars])
        return f"def {self._func_name}({parameters}){maybe_return_annotation}:"

    def generate_output(self, output_args: Any) -> str:
        """The `return` statement. The `repr` of `output_args` is the graph's result."""
        return f"return {output_args!r}"

    def process_inputs(self, *args: Any) -> Any:
        """The placeholders' values, given the generated function's arguments."""
        return args

    def process_outputs(self, outputs: Any) -> Any:
        """The generated function's result, given the graph's."""
        return outputs

    def additional_globals(self) -> list[tuple[str, Any]]:
        """The names that the lines of a subclass use, with their values."""
        return []

    def _parameter_names(self) -> Iterable[str]:
        """Those that `gen_fn_def` makes up, and so no global may have."""
        return ()


def last_uses(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each node, the inputs that no later one reads."""
    seen: set[Node] = set()
    found = {}
    for node in reversed(list(nodes)):
        found[node] = [x for x in node.all_input_nodes if x not in seen]
        seen.update(found[node])
    return found


class Writer:
    """Writes one graph's function."""

    def __init__(self, nodes: Iterable[Node], codegen: CodeGen, root: str, verbose: bool) -> None:
        self._nodes, self._codegen, self._root, self._verbose = list(nodes), codegen, root, verbose
        self._globals = dict(codegen.additional_globals())
        self._global_names: dict[int, str] = {}
        self._leaves: list[str] = []
        self._names = Namespace()
        self._names.used |= {"self", root, *self._globals}
        # Callers use the parameters' names, so those have the first choice.
        self._parameters: dict[Node, str] = {}
        for node in self._nodes:
            name = node.target.lstrip("*") if node.op == "placeholder" else None
            if name and is_identifier(name) and name not in self._names.used:
                self._names.used.add(name)
                self._parameters[node] = name
        self._variables = {
            node: node.name
            if self._parameters.get(node) == node.name
            else self._names.create_name(node.name)
            for node in self._nodes
        }
        self._names.used.update(codegen._parameter_names())

    def _global(self, hint: str, value: Any) -> str:
        if id(value) not in self._global_names:
            name = self._global_names[id(value)] = self._names.create_name(hint, value)
            self._globals[name] = value
        return self._global_names[id(value)]

    def _in_package(self, path: str) -> str:
        return f"{self._global(dialect.current().package, sys.modules['rillflow'])}.{path}"

    def _function(self, target: Any) -> str:
        if path := public_path(target):
            return self._in_package(path)
        return self._global(qualified_name(target).removeprefix("builtins."), target)

    def _annotation(self, node: Node, sign: str) -> str:
        if node.type is None:
            return ""
        if type(node.type) is str:
            return f" {sign} {node.type!r}"
        if isinstance(node.type, type):
            return f" {sign} {self._function(node.type)}"
        return f" {sign} {self._global(repr(node.type).rstrip(']'), node.type)}"

    def _value(self, x: Any) -> str:
        if isinstance(x, Node):
            if x not in self._variables:
                raise RuntimeError(f"{x} is used, but was erased or is in another graph")
            return self._variables[x]
        if x is None or type(x) in (bool, int, str, bytes):
            return repr(x)
        if x is ...:
            return self._global("Ellipsis", x)
        if type(x) is float:
            if math.isnan(x):
                return self._global("nan", math.nan)
            return "-" * (x < 0) + self._global("inf", math.inf) if math.isinf(x) else repr(x)
        if isinstance(x, tuple) and hasattr(x, "_fields"):
            return self._call(self._function(type(x)), x, {})
        if isinstance(x, tuple | list):
            items = ", ".join(map(self._value, x))
            return f"[{items}]" if isinstance(x, list) else f"({items}{',' * (len(x) == 1)})"
        if isinstance(x, dict):
            return "{" + ", ".join(f"{self._value(k)}: {self._value(x[k])}" for k in x) + "}"
        if isinstance(x, slice | range):
            return self._call(self._function(type(x)), (x.start, x.stop, x.step), {})
        if isinstance(x, DType | Layout | MemoryFormat):
            return self._in_package(repr(x).rpartition(".")[2])
        if type(x) is Device:
            return self._call(self._function(Device), [str(x)], {})
        return self._function(x) if callable(x) else self._global(f"_{type(x).__name__}", x)

    def _operand(self, x: Any) -> str:
        """A value that binds tighter than any operator, as `-2` does not before `**`."""
        text = self._value(x)
        return f"({text})" if text.startswith("-") else text

    def _attribute(self, owner: str, name: Any) -> str:
        if is_identifier(name):
            return f"({owner}).{name}" if owner[0] in "-0123456789" else f"{owner}.{name}"
        text = f'"{name}"' if type(name) is str and name.isdecimal() else self._value(name)
        return f"{self._function(getattr)}({owner}, {text})"

    def _member(self, path: str) -> str:
        text = self._root
        for name in path.split("."):
            if text == self._root and name in SHADOWED:
                text += f".__getattr__({name!r})"
            else:
                text = self._attribute(text, name)
        return text

    def _call(self, function: str, args: Iterable[Any], kwargs: dict[str, Any]) -> str:
        keywords = [
            f"{key} = {self._value(x)}" if is_identifier(key) else f"**{self._value({key: x})}"
            for key, x in kwargs.items()
        ]
        return f"{function}({', '.join([*map(self._value, args), *keywords])})"

    def _function_call(self, node: Node) -> str:
        target, args = node.target, node.args
        count = None if node.kwargs else len(args)
        if count == 1 and id(target) in _PREFIX:
            return _PREFIX[id(target)] + self._value(args[0])
        if count == 2 and id(target) in _INFIX:
            left = self._operand(args[0]) if target is operator.pow else self._value(args[0])
            return f"{left} {_INFIX[id(target)]} {self._value(args[1])}"
        if count == 2 and target is operator.getitem:
            return f"{self._operand(args[0])}[{self._value(args[1])}]"
        if count == 2 and target is getattr:
            return self._attribute(self._value(args[0]), args[1])
        function = self._function(target)
        if node.meta.get("is_wrapped") and function in self._globals:
            self._leaves.append(function)
        return self._call(function, args, node.kwargs)

    def _expression(self, node: Node) -> str:
        match node.op:
            case "get_attr":
                return self._member(node.target)
            case "call_module":
                return self._call(self._member(node.target), node.args, node.kwargs)
            case "call_method":
                method = self._attribute(self._value(node.args[0]), node.target)
                return self._call(method, node.args[1:], node.kwargs)
            case "call_function":
                return self._function_call(node)
        raise RuntimeError(f"{node} has the unknown op {node.op!r}")

    def _signature(self) -> list[str]:
        parameters: list[str] = []
        has_default = has_star = False
        for node in (node for node in self._nodes if node.op == "placeholder"):
            stars = "**" if node.target.startswith("**") else "*" * node.target.startswith("*")
            if has_default and not (node.args or stars or has_star):
                parameters.append("*")
                has_star = True
            default = f" = {self._value(node.args[0])}" if node.args else ""
            name = self._parameters.get(node, self._variables[node])
            parameters.append(f"{stars}{name}{self._annotation(node, ':')}{default}")
            has_default, has_star = has_default or bool(node.args), has_star or bool(stars)
        return parameters

    def _return(self, result: Any) -> str:
        if isinstance(result, list) or type(result) is tuple:
            items = [_Code(self._value(x)) for x in result]
            return self._codegen.generate_output(items if isinstance(result, list) else (*items,))
        return self._codegen.generate_output(_Code(self._value(result)))

    def _comment(self, node: Node) -> list[str]:
        """The innermost line of the node's stack trace, and the shape of its result."""
        notes = [line.strip() for line in (node.stack_trace or "").strip().splitlines()[-2:]]
        meta: Any = node.meta.get("tensor_meta")
        if hasattr(meta, "shape"):
            notes.append(f"{meta.dtype}{list(meta.shape)}")
        text = "".join(x if x.isprintable() else " " for x in " ".join(notes))
        return [f"# {text}\n"] if text else []

    def write(self) -> PythonCode:
        body: list[str] = []
        returns = ""
        freed = last_uses(self._nodes)
        for node in self._nodes:
            name = self._variables[node]
            body += self._comment(node) if self._verbose else ()
            if node.op == "placeholder":
                if self._parameters.get(node, name) != name:
                    body.append(f"{name} = {self._parameters[node]}\n")
            elif node.op == "output":
                returns = self._annotation(node, "->")
                body.append(self._return(node.args[0] if node.args else None) + "\n")
            else:
                line = f"{name}{self._annotation(node, ':')} = {self._expression(node)}"
                dead = [self._variables[x] for x in freed[node]] + [name] * (not node.users)
                body.append(f"{line};  {' = '.join(dead)} = None\n" if dead else f"{line}\n")
        head = self._codegen.gen_fn_def(self._signature(), returns)
        if self._codegen._body_transformer:
            body = self._codegen._body_transformer(body)
        lines = ("".join(body) or "pass\n").split("\n")
        source = f"\n\n\n{head}\n" + "\n".join(f"    {line}" for line in lines)
        return PythonCode(source, self._globals, self._leaves)
