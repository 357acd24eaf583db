"""A module whose `forward` is generated from a graph."""

from __future__ import annotations

import copy
import itertools
import linecache
import os
import textwrap
import weakref
from collections.abc import Callable
from typing import Any, Self

from rillflow._core import dialect
from rillflow.fx import _attributes, _folder
from rillflow.fx._wrapping import LEAVES
from rillflow.fx.graph import Graph, PythonCode
from rillflow.nn.modules.module import Module

__all__ = ["GraphModule"]

_USER_PRESERVED_ATTRIBUTES_KEY = "_user_preserved_attributes"
_copy_attr = _attributes.copy_attribute
_serial_numbers = itertools.count()


class _CodeOnlyModule(Module):
    """A module made of another's state. torchvision copies its feature extractors through one."""

    def __init__(self, body: dict[str, Any]) -> None:
        super().__init__()
        vars(self).update(body)


def _compiled(code: PythonCode, name: str) -> Callable[..., Any]:
    """The function of some source, whose lines tracebacks and `inspect` can show while it lives."""
    file = f"<generated forward {next(_serial_numbers)}>"
    namespace = code.globals | {"__name__": __name__, LEAVES: code._leaves}
    defined: dict[str, Any] = {}
    exec(compile(code.src, file, "exec", dont_inherit=True), namespace, defined)
    linecache.cache[file] = len(code.src), None, code.src.splitlines(keepends=True), file
    weakref.finalize(defined[name], linecache.cache.pop, file, None)
    return defined[name]


def _blank(cls: type[GraphModule], class_name: str) -> GraphModule:
    """An instance that awaits its state. Stored pickles name this function."""
    module = cls.__new__(cls)
    type(module).__name__ = class_name
    return module


class GraphModule(Module):
    """Runs a graph, with the members of `root` that the graph refers to, which it shares.

    `root` may also be a dict from dotted paths to members.
    """

    _written_class: type[GraphModule]
    _graph: Graph
    _code: str
    meta: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Each instance has a class of its own, which holds its `forward` and its name.
        base = vars(cls).get("_written_class", cls)
        members = {"_written_class": base, "__module__": base.__module__, "__doc__": base.__doc__}
        return object.__new__(type(base)(base.__name__, (base,), members))

    def __init__(
        self, root: Module | dict[str, Any], graph: Graph, class_name: str = "GraphModule"
    ) -> None:
        super().__init__()
        type(self).__name__ = class_name
        self.meta = {}
        targets = [x.target for x in graph.nodes if x.op in ("get_attr", "call_module")]
        if isinstance(root, Module):
            self.training = root.training
            for target in targets:
                _copy_attr(root, self, target)
        elif isinstance(root, dict):
            for target in sorted(targets, key=lambda path: path.count(".")):
                if target not in root:
                    raise RuntimeError(f"the graph refers to {target!r}, which the root lacks")
                _attributes.assign(self, target, root[target])
        else:
            raise RuntimeError(
                f"GraphModule: root must be a module or a dict, not {type(root).__name__}"
            )
        self.graph = graph

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("graph", "meta") and not isinstance(value, Module):
            object.__setattr__(self, name, value)  # The model may have a member of that name too.
        else:
            super().__setattr__(name, value)

    @property
    def graph(self) -> Graph:
        """The graph. Assigning one recompiles the module."""
        return self._graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"GraphModule: graph must be a Graph, not {type(graph).__name__}")
        self._graph, graph.owning_module = graph, self
        self.recompile()

    @property
    def code(self) -> str:
        """The source of `forward`."""
        return self._code

    def recompile(self) -> PythonCode:
        """Generate `forward` again. An edit of the graph has no effect before this."""
        code = self._graph.python_code("self")
        type(self).forward = _compiled(code, self._graph._codegen._func_name)
        self._code = code.src
        return code

    def add_submodule(self, target: str, m: Module) -> bool:
        """Put a module at a dotted path. Returns False if something on the way is no module."""
        owner: Any = self
        for name in target.split(".")[:-1]:
            if (owner := _attributes.member(owner, name) if hasattr(owner, name) else None) is None:
                break
            if not isinstance(owner, Module):
                return False
        if not isinstance(m, Module):
            raise TypeError(f"add_submodule: m must be a module, not {type(m).__name__}")
        _attributes.assign(self, target, m)
        return True

    def delete_submodule(self, target: str) -> bool:
        """Remove the module at a dotted path. Returns whether there was one."""
        *parents, name = target.split(".")
        owner: Any = self
        for parent in parents:
            if (owner := owner._modules.get(parent)) is None:
                return False
        return owner._modules.pop(name, None) is not None

    def delete_all_unused_submodules(self) -> None:
        """Remove each module that is not on the way to a node's target, nor inside one."""
        targets = {x.target for x in self.graph.nodes if x.op in ("get_attr", "call_module")}
        parents = {path[:end] for path in targets for end, x in enumerate(path) if x == "."}

        def prune(module: Module, prefix: str) -> None:
            for name, child in list(module._modules.items()):
                if (path := prefix + name) in targets:
                    continue
                if path in parents:
                    prune(child, f"{path}.")
                else:
                    del module._modules[name]

        prune(self, "")

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        """Write a package, in which the class `module_name` is this module with its weights."""
        _folder.write(self, self._graph.python_code("self"), folder, module_name)

    def print_readable(self, print_output: bool = True) -> str:
        """The code of this module and of the graph modules in it, with what `meta` knows."""
        parts = [self._graph.python_code("self", verbose=True).src.strip()]
        parts += [x.print_readable(False) for x in self.children() if isinstance(x, GraphModule)]
        body = textwrap.indent("\n\n".join(parts), "    ")
        text = f"class {self._get_name()}({dialect.qualified('nn.Module')}):\n{body}\n"
        if print_output:
            print(text)
        return text

    def __str__(self) -> str:
        return f"{self!r}\n{self._code}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._written_class, self._get_name()), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.graph = self._graph

    def __copy__(self) -> GraphModule:
        module = _blank(self._written_class, self._get_name())
        state = vars(self).items()
        module.__setstate__({k: copy.copy(x) if isinstance(x, dict | set) else x for k, x in state})
        self._graph.owning_module = self
        return module
