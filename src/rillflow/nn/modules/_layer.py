"""What the built-in layers share."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from rillflow._core.annotations import DeviceLike, DType, Shape, Tensor
from rillflow._core.checks import as_int, check_not_negative
from rillflow._core.dialect import own_module
from rillflow._ops.creation.factories import empty
from rillflow.nn import init
from rillflow.nn.modules.module import Module
from rillflow.nn.parameter import Parameter

_MOST_LAYERS = 2**16  # Far past any model's. Layers are built one by one, so more would be a hang.


def _settings(layer: Module) -> dict[str, Any]:
    """The constructor's parameters that the layer keeps as attributes, and their defaults."""
    built_in = (cls for cls in type(layer).__mro__ if own_module(cls).startswith("rillflow."))
    constructor = next(vars(cls)["__init__"] for cls in built_in if "__init__" in vars(cls))
    kept = vars(layer).keys() | layer._parameters.keys()
    parameters = inspect.signature(constructor).parameters
    return {name: p.default for name, p in parameters.items() if name in kept}


def _is_default(value: Any, default: Any) -> bool:
    """Whether a setting is its default, perhaps repeated for each dimension."""
    if isinstance(value, tuple) and value and not isinstance(default, tuple):
        return all(item == default for item in value)
    return not isinstance(value, Tensor) and value == default


class Member:
    """Declares a parameter or a buffer that `forward` reads.

    It leads to `__getattr__` as usual, but without the failed lookup that takes most of the time.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Module | None, owner: type[Module]) -> Any:
        if layer is None:
            raise AttributeError(f"type object {owner.__name__!r} has no attribute {self._name!r}")
        return owner.__getattr__(layer, self._name)

    if TYPE_CHECKING:

        def __set__(self, layer: Module, value: Any) -> None: ...


class Layer(Module):
    """A module whose repr shows the constructor's arguments, but for those at their defaults."""

    def extra_repr(self) -> str:
        shown = []
        for name, default in _settings(self).items():
            value = getattr(self, name)
            value = value is not None if name in self._parameters else value
            if not _is_default(value, default):
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)

    def _parameter(self, *sizes: int, device: DeviceLike | None, dtype: DType | None) -> Parameter:
        """An uninitialised parameter. A bad size is reported under the layer's name."""
        name = f"{type(self).__name__}: a parameter's size"
        check_not_negative(name, tuple(as_int(name, size) for size in sizes))
        return Parameter(empty(sizes, device=device, dtype=dtype))

    def _optional_parameter(
        self, name: str, wanted: bool, shape: Shape, device: DeviceLike | None, dtype: DType | None
    ) -> None:
        """Register an uninitialised parameter, or None in its place."""
        parameter = self._parameter(*shape, device=device, dtype=dtype) if wanted else None
        self.register_parameter(name, parameter)


class Stateless(Layer):
    """A layer that calls `_function` with its inputs, and its `_arguments` by keyword."""

    _function: ClassVar[Callable[..., Any]]
    _arguments: ClassVar[tuple[str, ...]] = ()

    def forward(self, input: Tensor) -> Any:
        return self._apply_function(input)

    def _apply_function(self, *inputs: Any) -> Any:
        settings = {}
        for name in self._arguments:
            settings[name] = getattr(self, name)
        return type(self)._function(*inputs, **settings)


def reset_by_fan_in(weight: Tensor, bias: Tensor | None) -> None:
    """Draw a weight and its bias uniformly from within one over the root of the fan-in."""
    init.kaiming_uniform_(weight, a=math.sqrt(5))
    if bias is not None:
        fan_in = math.prod(weight.shape[1:])
        bound = fan_in**-0.5 if fan_in else 0.0
        init.uniform_(bias, -bound, bound)


def checked_depth(owner: str, num_layers: int, fewest: int) -> int:
    depth = as_int(f"{owner}: num_layers", num_layers)
    if not fewest <= depth <= _MOST_LAYERS:
        raise ValueError(
            f"{owner}: num_layers must be from {fewest} to {_MOST_LAYERS}, got {depth}"
        )
    return depth
