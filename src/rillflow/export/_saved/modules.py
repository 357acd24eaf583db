"""A tree of modules as JSON: a list with each module after its children, so the root is last."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from rillflow._core.tensor import Tensor
from rillflow.export._saved import calls, data
from rillflow.export._saved.data import Unsavable, entry, expect, item
from rillflow.export._saved.tensors import Reading, Writing
from rillflow.nn.modules.module import Module
from rillflow.nn.parameter import Parameter
from rillflow.serialization._format import Damaged

_OWN = frozenset(vars(Module()))
_LONGEST_PATHS = 2**25
"""In all. Modules that share children could otherwise have exponentially many."""


class Part(Module):
    """What a saved program keeps of a module: its name, tensors, children and attributes."""

    def __init__(self, original_name: str) -> None:
        super().__init__()
        vars(self).update(original_name=original_name, _constants={})

    def __getattr__(self, name: str) -> Any:
        constants = vars(self).get("_constants", {})
        return constants[name] if name in constants else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._constants:
            raise AttributeError(f"{name} was fixed when the program was saved")
        super().__setattr__(name, value)

    def __getitem__(self, key: int | str) -> Any:
        return self._modules[key] if isinstance(key, str) else list(self._modules.values())[key]

    def _get_name(self) -> str:
        return self.original_name

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"this {self.original_name} is a part of a saved program, and cannot be called alone;"
            " trace it as a method of its own, with jit.trace_module"
        )


def walk(root: Module) -> tuple[dict[str, Module], dict[str, Tensor]]:
    """The modules, and the parameters and buffers, by all of their paths."""
    modules, members, pending = {}, {}, [("", root)]
    for path, module in pending:
        modules[path], prefix = module, path and f"{path}."
        for table in module._parameters, module._buffers:
            for name, x in table.items():
                if x is not None:
                    members[prefix + name] = x
        pending += [(prefix + name, x) for name, x in module._modules.items() if x is not None]
    return modules, members


def attributes_of(module: Module) -> Iterator[tuple[str, Any]]:
    own = ((name, x) for name, x in vars(module).items() if name not in _OWN)
    return ((name, x) for name, x in own if name != "_is_scripted" and not hasattr(x, "_saves"))


def is_layer(module: Module) -> bool:
    """Whether its class and its plain attributes say all that it does."""
    for one in module.modules():
        hooks = one._forward_hooks, one._forward_pre_hooks
        if type(one) not in calls.layers().values() or any(hooks):
            return False
        try:
            calls.encode_value(dict(attributes_of(one)), Writing())
        except Unsavable:
            return False
    return True


def outline(root: Module) -> Part:
    """A tree of parts that has the same tensors."""
    parts: dict[Module, Part] = {}

    def made(module: Module) -> Part:
        if module not in parts:
            part = parts[module] = Part(module._get_name())
            part.training = module.training
            part._parameters.update(module._parameters)
            part._buffers.update(module._buffers)
            part._non_persistent_buffers_set |= module._non_persistent_buffers_set
            part._modules.update({k: made(x) for k, x in module._modules.items() if x is not None})
        return parts[module]

    return made(root)


def encode(root: Module, writing: Writing, with_attributes: bool) -> list[dict[str, Any]]:
    """With `with_attributes`, layers keep their classes, and others their public plain data."""
    stored, numbers = list[dict[str, Any]](), dict[Module, int]()
    writing.members = walk(root)[1]

    def add(module: Module) -> int:
        if module in numbers:
            return numbers[module]
        children = {name: x if x is None else add(x) for name, x in module._modules.items()}
        layer = type(module).__name__ if with_attributes and is_layer(module) else None
        attributes = {}
        given = module._constants.items() if isinstance(module, Part) else attributes_of(module)
        for name, x in given if with_attributes else ():
            with contextlib.suppress(Unsavable):
                if layer or name[0] != "_":
                    attributes[name] = calls.encode_value(x, writing)
        parameters, buffers = (
            {name: x if x is None else writing.add(x) for name, x in table.items()}
            for table in (module._parameters, module._buffers)
        )
        stored.append({
            "name": module._get_name(), "layer": layer, "training": bool(module.training),
            "attributes": attributes, "parameters": parameters, "buffers": buffers,
            "non_persistent": sorted(module._non_persistent_buffers_set), "children": children,
        })  # fmt: skip
        return numbers.setdefault(module, len(numbers))

    add(root)
    return stored


def _empty(stored: Any, reading: Reading) -> Module:
    tags = calls.value_tags(reading)
    attributes = {name: data.decode(x, tags) for name, x in stored["attributes"].items()}
    if stored["layer"] is None:
        (part := Part(expect(stored["name"], str, "a module's name")))._constants.update(
            {name: x for name, x in attributes.items() if name[:1] != "_"}
        )
        return part
    cls = entry(calls.layers(), stored["layer"], "layer")
    if any(
        name in _OWN or name[:2] == "__" or callable(getattr(cls, name, 0)) for name in attributes
    ):
        raise Damaged(f"an attribute of a {cls.__name__} has the name of one of its methods")
    (layer := cls.__new__(cls)).__setstate__(attributes)
    return layer


def decode(stored: Any, reading: Reading) -> Module:
    modules, extents = list[Module](), list[tuple[int, int]]()
    for one in expect(stored, list, "the modules"):
        module, count, length = _empty(one, reading), 1, 0
        module.training = expect(one["training"], bool, "a module's mode")
        names = [*one["parameters"], *one["buffers"], *one["children"]]
        if len(set(names)) < len(names) or any(not name or "." in name for name in names):
            raise Damaged("a module's members need distinct names without dots")
        for name, number in one["parameters"].items():
            x = number if number is None else expect(reading.tensor(number), Parameter, name)
            module._parameters[name] = x
        for name, number in one["buffers"].items():
            module._buffers[name] = number if number is None else reading.tensor(number)
        module._non_persistent_buffers_set.update(data.names(one["non_persistent"], "the buffers"))
        for name, number in one["children"].items():
            module._modules[name] = number if number is None else item(modules, number, "module")
            paths, letters = (0, 0) if number is None else extents[number]
            count, length = count + paths, length + letters + paths * len(name)
        count, length = count + len(names), length + sum(map(len, names))
        if length + 64 * count > _LONGEST_PATHS:
            raise Damaged("its modules have too many paths")
        modules.append(module)
        extents.append((count, length))
    root = item(modules, len(modules) - 1, "module")
    reading.members = walk(root)[1]
    return root
