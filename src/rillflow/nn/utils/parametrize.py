"""Replacing a module's tensor by a function of other tensors, which are then what it learns."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from rillflow._core.checks import describe
from rillflow._core.modes import no_grad
from rillflow._core.tensor import Tensor
from rillflow.nn.modules.container import ModuleDict, ModuleList
from rillflow.nn.modules.module import Module
from rillflow.nn.parameter import Parameter

__all__ = [
    "ParametrizationList", "cached", "is_parametrized", "register_parametrization",
    "remove_parametrizations", "transfer_parametrizations_and_params",
    "type_before_parametrizations",
]  # fmt: skip

M = TypeVar("M", bound=Module)


class _Cache(threading.local):
    values: dict[Module, Tensor] | None = None


_cache = _Cache()


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """In this block and thread, each parametrized tensor is computed only once."""
    outer = _cache.values
    _cache.values = {} if outer is None else outer
    try:
        yield
    finally:
        _cache.values = outer


def _check_alike(what: str, value: Any, model: Tensor, with_shape: bool = True) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"parametrize: {what} must be a tensor, not {describe(value)}")
    if value.dtype is not model.dtype or (with_shape and value.shape != model.shape):
        raise ValueError(
            f"parametrize: {what} must be {model.dtype} of shape {tuple(model.shape)}, got"
            f" {value.dtype} of shape {tuple(value.shape)}"
        )


@no_grad()
def _preimage(module: Module, value: Any) -> Any:
    """A parametrization's `right_inverse` of a value, or the value itself if it has none."""
    with contextlib.suppress(NotImplementedError):
        if hasattr(module, "right_inverse"):
            return module.right_inverse(value)
    return value


class ParametrizationList(ModuleList):
    """The functions that give one tensor, and their inputs: `original`, or `original0` and on."""

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not modules:
            raise ValueError("ParametrizationList: needs one or more modules")
        super().__init__(modules)
        model, start = original.detach(), original
        for module in reversed(modules):
            start = _preimage(module, start)
        self.unsafe, self.is_tensor = unsafe, isinstance(start, Tensor)
        parts = [start] if self.is_tensor else start
        if not isinstance(parts, Sequence) or not all(isinstance(x, Tensor) for x in parts):
            raise ValueError(f"parametrize: right_inverse must give tensors, not {describe(start)}")
        self.ntensors = len(parts)
        if self.is_tensor:
            _check_alike("what right_inverse gives", start, model, with_shape=False)
        for name, part in zip(self._names, parts, strict=True):
            if isinstance(original, Parameter):
                self.register_parameter(name, Parameter(part, original.requires_grad))
            else:
                self.register_buffer(name, part.detach().requires_grad_(original.requires_grad))
        if not unsafe:
            _check_alike("without unsafe=True, the result", self(), model)
        if self.is_tensor:  # The same object goes on, for optimizers and ties.
            original.data, self.original = start, original

    @property
    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{i}" for i in range(self.ntensors)]

    def forward(self) -> Tensor:
        first, *rest = self
        value = first(*(getattr(self, name) for name in self._names))
        for module in rest:
            value = module(value)
        return value

    @no_grad()
    def right_inverse(self, value: Any) -> None:
        """Set the originals so that the tensor becomes `value`, or the nearest that it can be."""
        for module in reversed(list(self)):
            if not hasattr(module, "right_inverse"):
                raise RuntimeError(f"parametrize: {module._get_name()} has no right_inverse")
            value = module.right_inverse(value)
        parts = [value] if self.is_tensor else value
        if not isinstance(parts, Sequence) or len(parts) != self.ntensors:
            raise ValueError(f"parametrize: right_inverse must give {self.ntensors} tensors")
        originals = [getattr(self, name) for name in self._names]
        for original, part in zip(originals, parts, strict=True):
            _check_alike("what right_inverse gives", part, original, with_shape=False)
        for original, part in zip(originals, parts, strict=True):
            original.set_(part)


def _accessor(name: str) -> property:
    def read(module: Module) -> Tensor:
        functions, values = module.parametrizations[name], _cache.values
        if values is None:
            return functions()
        if functions not in values:
            values[functions] = functions()
        return values[functions]

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


@functools.cache
def _class_with(base: type, names: tuple[str, ...]) -> Any:
    """A subclass whose properties compute these tensors. It never changes, so copies share it."""

    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (base, names), module.__getstate__()

    members = {name: _accessor(name) for name in names} | {"__reduce_ex__": reduce}
    return type(f"Parametrized{base.__name__}", (base,), members) if names else base


def _blank(base: type, names: tuple[str, ...]) -> Module:
    """Unpickle a parametrized module. Stored pickles name this function."""
    return object.__new__(_class_with(base, names))


def _set_parametrization(module: Module, name: str, functions: ParametrizationList | None) -> None:
    base = type_before_parametrizations(module)
    if functions is None:
        del module.parametrizations[name]
    else:
        if not is_parametrized(module):
            module.parametrizations = ModuleDict()
        if name in module._parameters or name in module._buffers:
            delattr(module, name)
        module.parametrizations[name] = functions
    module.__class__ = _class_with(base, tuple(module.parametrizations))
    if not module.parametrizations:
        del module.parametrizations


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether one of the module's own tensors is parametrized: the one named, or any."""
    table = getattr(module, "parametrizations", None)
    if not isinstance(table, ModuleDict):
        return False
    return len(table) > 0 if tensor_name is None else tensor_name in table


def type_before_parametrizations(module: Module) -> type:
    """The class that the module was built as."""
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def register_parametrization(
    module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> M:
    """Make a parameter or buffer read as `parametrization(original)`. Returns the module.

    If the parametrization has a `right_inverse`, which may give several tensors, that finds the
    original, and the tensor can be assigned to. A further one applies to the result of those
    before it. Only with `unsafe` may it change the shape or dtype.

    >>> layer = nn.Linear(2, 2, bias=False)
    >>> layer = nn.utils.parametrize.register_parametrization(layer, "weight", nn.Softplus())
    >>> list(layer.state_dict()), bool((layer.weight > 0).all())
    (['parametrizations.weight.original'], True)
    """
    for name, value in ("module", module), ("parametrization", parametrization):
        if not isinstance(value, Module):
            raise TypeError(f"parametrize: {name} must be a Module, not {describe(value)}")
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            current = getattr(module, tensor_name)
            _check_alike("without unsafe=True, the result", parametrization(current), current)
            _check_alike("what right_inverse gives", _preimage(parametrization, current), current)
        module.parametrizations[tensor_name].append(parametrization).unsafe |= unsafe
    elif (original := (module._parameters | module._buffers).get(tensor_name)) is not None:
        functions = ParametrizationList([parametrization], original, unsafe)
        _set_parametrization(module, tensor_name, functions)
    else:
        raise ValueError(
            f"parametrize: {module._get_name()} has no parameter or buffer named {tensor_name!r}"
        )
    return module


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Make a tensor plain again: with its current value, or else with that of its original."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"remove_parametrizations: {tensor_name!r} is not parametrized")
    functions = module.parametrizations[tensor_name]
    if functions.is_tensor:
        plain = functions.original
        if leave_parametrized:
            with no_grad():
                plain.set_(getattr(module, tensor_name))
    elif leave_parametrized:
        plain = getattr(module, tensor_name).detach()
        first = functions.original0
        plain = Parameter(plain, first.requires_grad) if isinstance(first, Parameter) else plain
    else:
        raise ValueError(
            f"remove_parametrizations: {tensor_name!r} has several originals, so it needs"
            " leave_parametrized=True"
        )
    _set_parametrization(module, tensor_name, None)
    if isinstance(plain, Parameter):
        module.register_parameter(tensor_name, plain)
    else:
        module.register_buffer(tensor_name, plain)
    return module


def transfer_parametrizations_and_params(
    from_module: Module, to_module: M, tensor_name: str | None = None
) -> M:
    """Let a second module share the parametrizations and originals of one tensor, or of all."""
    names = list(from_module.parametrizations) if is_parametrized(from_module) else []
    for name in names if tensor_name is None else filter(tensor_name.__eq__, names):
        functions = copy.copy(from_module.parametrizations[name])
        for table in "_modules", "_parameters", "_buffers":
            vars(functions)[table] = dict(vars(functions)[table])
        _set_parametrization(to_module, name, functions)
    return to_module
