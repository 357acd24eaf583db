"""What the first-order optimizers share.

An update is written in operators, and reads no value but the step count, which lives on the host.
So it runs on sharded and traced tensors, a hyperparameter may be a tensor, and with
`differentiable=True` autograd records it.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from rillflow import _operators as flow
from rillflow._core.checks import INEXACT, check_kind, check_not_negative, check_shape, describe
from rillflow._core.dispatch.errors import named
from rillflow._core.dispatch.foreach import foreach, share_a_gpu
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import Kind, float32, float64
from rillflow._core.modes import enable_grad, modes, set_grad_enabled
from rillflow._core.spec import Layout
from rillflow._core.tensor import Tensor
from rillflow._ops.creation.data import host_number
from rillflow._tensor.foreach import TensorList
from rillflow.optim.optimizer import Group, Optimizer, ParamsT

Scalar: TypeAlias = float | Tensor

_NOT_NEGATIVE = (
    "lr", "eps", "momentum", "weight_decay", "lr_decay", "momentum_decay",
    "initial_accumulator_value",
)  # fmt: skip


def as_real(x: Tensor) -> Tensor:
    """A complex tensor as pairs of floats, which are optimized apart."""
    return flow.view_as_real(x) if x._spec.dtype.is_complex else x


def scalar(value: Scalar) -> Any:
    """A hyperparameter that broadcasts like a number."""
    return value.reshape(()) if isinstance(value, Tensor) else value


def _for_gpu(value: Any) -> Any:
    """A hyperparameter, with what lies on the host as plain numbers, which need no copy."""
    if type(value) is tuple:
        return tuple(map(_for_gpu, value))
    is_held = isinstance(value, Tensor) and value.is_cpu and value.numel() == 1
    return value.item() if is_held or isinstance(value, np.floating) else value


def members(parameter: Tensor | TensorList) -> list[Tensor]:
    return parameter.tensors if isinstance(parameter, TensorList) else [parameter]


def _on_lists(
    primitive: Primitive[Any], *operands: Any, out: Sequence[TensorList], **attrs: Any
) -> None:
    given = (x.tensors if type(x) is TensorList else x for x in operands)
    foreach(primitive, *given, out=[x.tensors for x in out], **attrs)


def step_of(primitive: Primitive[Any], values: Any) -> Callable[..., Any]:
    """A fused step, for a tensor or for a list."""
    return functools.partial(_on_lists, primitive) if type(values) is TensorList else primitive


def scalar_state(value: Scalar, beside: Tensor | None = None) -> Tensor:
    """A number in the state, on a tensor's device or else on the host."""
    dtype = float64 if flow.get_default_dtype() is float64 else float32
    if beside is None:
        return flow.full((), float(value), dtype=dtype, device="cpu")
    return beside.new_zeros((), dtype=dtype).add_(value)


def descend(values: Tensor, direction: Tensor, lr: Scalar) -> None:
    if isinstance(lr, Tensor):
        values.sub_(direction * scalar(lr))
    else:
        values.add_(direction, alpha=-lr)


def average_in(mean: Tensor, sample: Tensor, memory: Scalar) -> Tensor:
    """Update a running mean. Unlike with `lerp_`, one that has overflowed does not turn NaN."""
    return mean.mul_(memory).add_(sample * (1 - memory))


def decayed(values: Tensor, grad: Tensor, group: Group, decoupled: bool = False) -> Tensor:
    """The gradient with its weight decay; or else, `decoupled`, the weights shrink right away."""
    if not (decay := group["weight_decay"]):
        return grad
    if decoupled:
        values.mul_(1 - scalar(group["lr"]) * decay)
        return grad
    if isinstance(decay, Tensor):
        return grad + values.clone() * decay
    return grad.add(values, alpha=decay)


def check_number(name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must have one element, got shape {tuple(value.shape)}")
    elif not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {describe(value)}")


def check_pair(name: str, pair: Sequence[Any]) -> None:
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise ValueError(f"{name} must be a pair of numbers, got {pair!r}")
    for value in pair:
        check_number(name, value)


def _as_tuples(settings: Group) -> Group:
    """Sequences of other classes, such as OmegaConf's, which `load` refuses in a checkpoint."""
    return {
        key: tuple(value)
        for key, value in settings.items()
        if isinstance(value, Sequence) and not isinstance(value, tuple | list | str | bytes)
    }


def _with_gradients(parameters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    chosen, grads = [], []
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            chosen.append(parameter)
            grads.append(grad)
    return chosen, grads


class PerParameter(Optimizer):
    """An optimizer that updates each parameter from its own gradient and state.

    `foreach`, `fused`, `capturable` and `contiguous_params` are speed hints that change nothing.
    """

    _kinds: ClassVar[frozenset[Kind]] = INEXACT
    _takes_sparse: ClassVar[bool] = False
    _takes_lists: ClassVar[bool] = False
    """Whether `_update` takes a GPU's parameters as a `TensorList`, which saves launches."""

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        self._check_settings(defaults)
        super().__init__(params, defaults | _as_tuples(defaults))

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters. Hyperparameters that the group leaves out take the defaults."""
        super().add_param_group(param_group)
        param_group.update(_as_tuples(param_group))

    def _check_settings(self, settings: Group) -> None:
        name = type(self).__name__
        for key in _NOT_NEGATIVE:
            if key in settings and not (key == "eps" and isinstance(settings[key], tuple | list)):
                check_number(f"{name}: {key}", settings[key])
                check_not_negative(f"{name}: {key}", settings[key], ValueError)
        if "betas" in settings:
            check_pair(f"{name}: betas", betas := settings["betas"])
            if not all(0 <= beta < 1 for beta in betas):
                raise ValueError(f"{name}: betas must be at least 0 and below 1, got {betas}")

    def _check_grad(self, grad: Tensor, group: Group) -> None:
        if grad._spec.dtype._kind not in self._kinds:
            check_kind("a parameter", grad.dtype, self._kinds)
        if not self._takes_sparse and grad._spec.layout is not Layout.strided:
            raise RuntimeError("gradients must be dense; SparseAdam, Adagrad and SGD take sparse")

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        raise NotImplementedError

    def _age(self, state: dict[str, Any]) -> Any:
        """What the parameters in a list must have in common."""
        return host_number(step) if isinstance(step := state.get("step"), Tensor) else step

    def _update_group(self, parameters: list[Tensor], grads: list[Tensor], group: Group) -> None:
        pairs: Iterable[Any] = zip(parameters, grads, strict=True)
        if share_a_gpu(grads) and share_a_gpu(parameters):
            group = {key: _for_gpu(value) for key, value in group.items()}
            if self._takes_lists:
                by_age: dict[Any, list[Any]] = {}
                for pair in pairs:
                    by_age.setdefault(self._age(self.state.get(pair[0], {})), []).append(pair)
                pairs = [map(TensorList, zip(*alike, strict=True)) for alike in by_age.values()]
        for parameter, grad in pairs:
            self._update(parameter, as_real(-grad if group.get("maximize") else grad), group)

    def _state(self, parameter: Any, *names: str, like: Tensor | None = None) -> list[Any]:
        """Tensors like the parameter that start at zero. Complex ones come as pairs of floats."""
        if type(parameter) is TensorList:
            rows = [self._state(x, *names) for x in members(parameter)]
            return [*map(TensorList, zip(*rows, strict=True))]
        state, like, found = self.state[parameter], parameter if like is None else like, []
        for name in names:
            if (tensor := state.get(name)) is None:
                tensor = state[name] = flow.zeros_like(like)
            elif modes.grad:  # The gradient of an earlier step may need the old values.
                tensor = state[name] = tensor.clone()
            if tensor._spec is not like._spec:
                check_shape(f"the state's {name}", tensor, like.shape)
            found.append(as_real(tensor))
        return found

    def _count_step(self, parameter: Any) -> float:
        if type(parameter) is TensorList:
            counts = [self._count_step(x) for x in members(parameter)]
            return counts[0]
        state = self.state[parameter]
        if not isinstance(count := state.get("step", 0), Tensor):
            count = state["step"] = scalar_state(count)
        if modes.capture is not None:
            return modes.capture.count(count)
        number: float = host_number(count) + 1.0
        count.add_(1)
        return number

    def _moments(self, parameter: Tensor, grad: Tensor, group: Group) -> tuple[Tensor, Tensor]:
        """Adam's running means of the gradient and of its square, brought up to date."""
        beta1, beta2 = map(scalar, group["betas"])
        mean, square = self._state(parameter, "exp_avg", "exp_avg_sq")
        return mean.lerp_(grad, 1 - beta1), average_in(square, grad * grad, beta2)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients. A `closure` recomputes the loss first."""
        with enable_grad():
            loss = None if closure is None else closure()
        work = [(*_with_gradients(group["params"]), group) for group in self.param_groups]
        try:
            for _, grads, group in work:  # So that a refused step moves nothing.
                for grad in grads:
                    self._check_grad(grad, group)
            with set_grad_enabled(bool(self.defaults.get("differentiable"))):
                for parameters, grads, group in work:
                    self._update_group(parameters, grads, group)
        except RuntimeError as error:
            named(error, type(self).__name__)
            raise
        return loss
