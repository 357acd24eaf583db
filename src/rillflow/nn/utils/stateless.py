"""Calling a module as a function of its state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rillflow._core.checks import describe
from rillflow._core.tensor import Tensor
from rillflow.nn.modules.module import Module

__all__ = ["functional_call"]

_ABSENT = object()


def _merged(state: Any) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for part in state if isinstance(state, list | tuple) else [state]:
        if not isinstance(part, Mapping):
            raise ValueError(f"functional_call: the state must be dicts, not {describe(part)}")
        if repeated := sorted(merged.keys() & part.keys()):
            raise ValueError(f"functional_call: {repeated} are given more than once")
        merged.update(part)
    for path, value in merged.items():
        if not isinstance(value, Tensor | None):
            raise TypeError(f"functional_call: {path} must be a tensor, not {describe(value)}")
    return merged


def _with_ties(own: dict[str, Tensor], given: dict[str, Any]) -> dict[str, Any]:
    """The given tensors, also under the other names of those that they replace."""
    chosen: dict[Tensor, str] = {}
    for path in filter(given.__contains__, own):
        if given[first := chosen.setdefault(own[path], path)] is not given[path]:
            raise ValueError(
                f"functional_call: {first} and {path} are tied but were given different tensors;"
                " pass tie_weights=False to untie them"
            )
    return given | {path: given[chosen[x]] for path, x in own.items() if x in chosen}


def _place_of(module: Module, path: str) -> tuple[dict[str, Any], str]:
    """The dict that holds a tensor, and its key there."""
    parent, _, name = path.rpartition(".")
    owner = module.get_submodule(parent)
    if name in owner._modules or not isinstance(vars(owner).get(name), Tensor | None):
        raise TypeError(f"functional_call: {path} is not one of the module's tensors")
    tables = (table for table in (owner._parameters, owner._buffers) if name in table)
    return next(tables, vars(owner)), name


def swap_tensor(module: Module, name: str, tensor: Tensor | None) -> Any:
    """Put a tensor in the place of one of a module's own, with no hooks, and give the old one."""
    table, key = _place_of(module, name)
    if key not in table:
        raise AttributeError(f"swap_tensor: {type(module).__name__} has no tensor {name!r}")
    before, table[key] = table[key], tensor
    return before


@contextlib.contextmanager
def _replaced(module: Module, state: dict[str, Any]) -> Iterator[None]:
    places = [_place_of(module, path) for path in state]
    before = [table.get(name, _ABSENT) for table, name in places]
    try:
        for (table, name), value in zip(places, state.values(), strict=True):
            table[name] = value
        yield
    finally:
        for path, (table, name) in zip(state, places, strict=True):
            state[path] = table.get(name)
        for (table, name), value in zip(places, before, strict=True):
            table[name] = value
            if value is _ABSENT:
                del table[name]


@contextlib.contextmanager
def _reparametrize_module(
    module: Module,
    parameters_and_buffers: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    tie_weights: bool = False,
    strict: bool = False,
) -> Iterator[None]:
    """`functional_call` for the length of a block. Libraries call it by this name."""
    given = _merged(parameters_and_buffers)
    own: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    own.update(module.named_buffers(remove_duplicate=False))
    state = _with_ties(own, given) if tie_weights else dict(given)
    if strict and state.keys() != own.keys():
        raise RuntimeError(
            f"functional_call: missing keys {sorted(own.keys() - state)}, unexpected keys"
            f" {sorted(state.keys() - own)}"
        )
    with _replaced(module, state):
        yield
    if isinstance(parameters_and_buffers, dict):
        parameters_and_buffers.update({path: state[path] for path in given})


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call a module with other tensors, by dotted path, in the place of some of its own.

    With `tie_weights`, a tensor that has several names is replaced under all. With `strict`,
    every parameter and buffer must be given, and nothing else. If one dict is given, it receives
    the tensors that the module assigns to those names.

    >>> layer = nn.Linear(2, 1, bias=False)
    >>> flow.func.functional_call(layer, {"weight": flow.ones(1, 2)}, flow.tensor([3.0, 4.0]))
    tensor([7.])
    """
    if not isinstance(module, Module):
        raise TypeError(f"functional_call: module must be a Module, not {describe(module)}")
    positional = args if isinstance(args, tuple) else () if args is None else (args,)
    with _reparametrize_module(module, parameter_and_buffer_dicts, tie_weights, strict):
        return module(*positional, **kwargs or {})
