"""`compile`, which runs its function eagerly. A trace would freeze the Python that it reads."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rillflow._core.checks import describe
from rillflow._transforms.tracing import current_tracer, graph_break
from rillflow.nn.modules.module import Module


class _Compiled:
    """A compiled module's `forward`, or a compiled method. Unlike a closure, it can be pickled."""

    def __init__(self, function: Callable[..., Any], fullgraph: bool) -> None:
        self._function, self._fullgraph = function, fullgraph

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, (self._function, self._fullgraph)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


class CompiledModule(Module):
    """A compiled module. It forwards attributes to the original, as in PyTorch."""

    _orig_mod: Module

    def __init__(self, module: Module, fullgraph: bool) -> None:
        super().__init__()
        self._orig_mod = module
        vars(self)["forward"] = _Compiled(module, fullgraph)

    @property
    def training(self) -> bool:  # type: ignore[override]
        return self._orig_mod.training

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "_orig_mod" or name.startswith("__"):
                raise
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_orig_mod" or "_orig_mod" not in vars(self).get("_modules", ()):
            return super().__setattr__(name, value)
        return setattr(self._orig_mod, name, value)


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Any = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """A module or function that gives just what `model` gives: it runs it eagerly, once a call.

    `fullgraph`, `dynamic`, `backend`, `mode` and `options` are hints that do nothing. For fused
    kernels, use `nn.Graph`.

    >>> x = flow.ones(2, requires_grad=True)
    >>> flow.compile(lambda x: (x * x + 1).sum())(x).backward()
    >>> x.grad
    tensor([2., 2.])
    """
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, disable=disable)
    if not callable(model):
        raise TypeError(f"compile: model must be a module or a function, not {describe(model)}")
    if disable:
        return model
    if isinstance(model, Module):
        return CompiledModule(model, fullgraph)
    compiled = _Compiled(model, fullgraph)
    if inspect.ismethod(model):  # `deepcopy` must rebind it, and would not copy a function.
        return compiled
    return functools.wraps(model)(lambda *args, **kwargs: compiled(*args, **kwargs))


def disable(fn: Callable[..., Any] | None = None, recursive: bool = True) -> Any:
    """Mark a function that must not be traced. An `nn.Graph` that calls it raises."""
    if fn is None:
        return disable

    @functools.wraps(fn)
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            graph_break(f"{getattr(fn, '__name__', 'a function')} is marked with compiler.disable")
        return fn(*args, **kwargs)

    return eagerly


def is_compiling() -> bool:
    """Whether this thread is tracing a graph."""
    return current_tracer() is not None
