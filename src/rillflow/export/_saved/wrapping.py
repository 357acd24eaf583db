"""The modules that run programs. Each has the tensors and children of the module that it wraps."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rillflow.export._capture.capture import signed
from rillflow.export._saved.methods import Method
from rillflow.nn.modules.module import Module

_SHARED = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"


def parameter_names(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """Those of the arguments given. The keywords come in the order of the signature."""
    try:
        known = inspect.signature(signed(model)).parameters
    except (TypeError, ValueError):
        known = {}  # type: ignore[assignment]
    names = [x.name for x in known.values() if x.kind <= x.POSITIONAL_OR_KEYWORD][: len(args)]
    names += [f"*{position}" for position in range(len(names), len(args))]
    return [*names, *dict.fromkeys([*(name for name in known if name in kwargs), *kwargs])]


class Wrapper(Module):
    def __init__(self, inner: Module, methods: dict[str, Method]) -> None:
        super().__init__()
        vars(self).update(_inner=inner, _methods=methods)
        self._share()

    def _share(self) -> None:
        vars(self).update({name: vars(self._inner)[name] for name in _SHARED})

    @property
    def training(self) -> bool:
        """Whether it is in training mode."""
        return self._inner.training

    @training.setter
    def training(self, mode: bool) -> None:
        self._inner.training = mode

    @property
    def original_name(self) -> str:
        """The name of the module's class, or of the function."""
        return self._inner._get_name()

    @property
    def code(self) -> str:
        """The steps of `forward`, as text."""
        return str(next(iter(self._method("forward").bodies.values())))

    graph = code

    def __getattr__(self, name: str) -> Any:
        if "_inner" not in vars(self) or name.startswith("__"):
            return super().__getattr__(name)
        if name in self._methods:
            return functools.partial(self._run, name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(vars(self).get("_inner", self)).get("_constants", ()):
            raise AttributeError(f"{name} was fixed when the program was saved")
        super().__setattr__(name, value)

    def _method(self, name: str) -> Method:
        if name not in self._methods:
            raise RuntimeError(f"the program has no {name}, only {list(self._methods)}")
        return self._methods[name]

    def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._method(name)(self._inner, args, kwargs)

    @property
    def forward(self) -> Callable[..., Any]:
        """The program's `forward`, with the names of its parameters."""
        if (own := vars(self).get("forward")) is not None:
            return own
        call: Any = functools.partial(self._run, "forward")
        if (method := self._methods.get("forward")) and all(
            map(str.isidentifier, method.parameters)
        ):
            call.__signature__ = _signature(tuple(method.parameters))
        return call

    @forward.setter
    def forward(self, function: Callable[..., Any]) -> None:
        vars(self)["forward"] = function

    def extra_repr(self) -> str:
        return f"original_name={self.original_name}"


@functools.lru_cache(maxsize=256)
def _signature(names: tuple[str, ...]) -> inspect.Signature | None:
    try:
        return inspect.Signature(
            [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in names]
        )
    except ValueError:  # A keyword of Python is no parameter's name.
        return None
