"""Finding the tensors that a hook recomputes before each call of a module, and those hooks."""

from __future__ import annotations

from typing import Any

from rillflow._core.checks import describe
from rillflow._core.tensor import Tensor
from rillflow.nn.modules.module import Module


def tensor_named(caller: str, module: Module, name: str) -> Tensor:
    if not isinstance(module, Module):
        raise TypeError(f"{caller}: module must be a Module, not {describe(module)}")
    if not isinstance(tensor := getattr(module, name, None), Tensor):
        raise _NoTensor(f"{caller}: {type(module).__name__} has no tensor named {name!r}")
    return tensor


class _NoTensor(ValueError, AttributeError):
    """A missing tensor. It has two bases, since PyTorch's functions raise different types."""


def hook_for(caller: str, module: Module, kind: type[Any], name: str) -> int:
    """The key of the hook that keeps a tensor up to date."""
    for key, hook in module._forward_pre_hooks.items():
        if isinstance(hook, kind) and hook.name == name:
            return key
    raise ValueError(f"{caller}: {name!r} of {type(module).__name__} is not normalised")
