"""Ways to fill a tensor before training. Each writes in place, unrecorded, and returns it."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rillflow import linalg, special
from rillflow._core.checks import check_choice, check_positive, check_probability, describe
from rillflow._core.dispatch import overrides
from rillflow._core.dispatch.errors import named
from rillflow._core.dtype import float64
from rillflow._core.modes import no_grad
from rillflow._core.tensor import Tensor
from rillflow._operators import empty_like
from rillflow._ops.nn.channel_order import default_format
from rillflow._ops.random.draws import randperm
from rillflow._ops.random.generator import Generator, twisting

__all__ = [
    "calculate_gain", "constant_", "dirac_", "eye_", "kaiming_normal_", "kaiming_uniform_",
    "normal_", "ones_", "orthogonal_", "sparse_", "trunc_normal_", "uniform_", "xavier_normal_",
    "xavier_uniform_", "zeros_",
]  # fmt: skip

F = TypeVar("F", bound=Callable[..., Tensor])

_CONVOLUTIONS = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]
_GAINS = dict.fromkeys(["linear", *_CONVOLUTIONS, "sigmoid"], 1.0)
_GAINS |= {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}
# As in PyTorch, overrides see these, with every argument as a keyword.
_OVERRIDABLE = ("constant_", "kaiming_uniform_", "normal_", "uniform_")


def _initialiser(function: F) -> F:
    """Run a function unrecorded, with its name before its errors."""

    @functools.wraps(function)
    def initialise(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if function.__name__ in _OVERRIDABLE and overrides.is_overridden((tensor,)):
            call = inspect.signature(function).bind(tensor, *args, **kwargs)
            call.apply_defaults()
            if call.arguments.get("data_format") == "NCHW":  # PyTorch's overrides do not know it.
                del call.arguments["data_format"]
            return overrides.handle(initialise, overrides.overriding((tensor,)), (), call.arguments)
        try:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"tensor must be a tensor, not {describe(tensor)}")
            with no_grad():
                return function(tensor, *args, **kwargs)
        except (RuntimeError, TypeError, ValueError) as error:
            named(error, function.__name__)
            raise

    return cast(F, initialise)


def _check_rank(tensor: Tensor, least: int, most: float = math.inf) -> None:
    if not least <= tensor.ndim <= most:
        upper = "" if most == least else " or more" if most == math.inf else f" to {most}"
        shape = tuple(tensor.shape)
        raise ValueError(f"tensor must have {least}{upper} dimensions, got shape {shape}")


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's deviation that makes up for an activation, of leaky slope `param`.

    >>> nn.init.calculate_gain("selu")
    0.75
    """
    check_choice("calculate_gain: nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"])
    if nonlinearity in _GAINS:
        return _GAINS[nonlinearity]
    slope = 0.01 if param is None else param
    if isinstance(slope, bool) or not isinstance(slope, int | float):
        raise ValueError(f"calculate_gain: the slope must be a number, not {describe(slope)}")
    return math.sqrt(2 / (1 + slope**2))


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    _check_rank(tensor, 2)
    field = math.prod(tensor.shape[2:])
    return tensor.shape[1] * field, tensor.shape[0] * field


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    check_choice("mode", str(mode).lower(), ("fan_in", "fan_out"))
    return _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]


@_initialiser
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with one value."""
    return tensor.fill_(val)


@_initialiser
def zeros_(tensor: Tensor) -> Tensor:
    """Fill with zeros."""
    return tensor.zero_()


@_initialiser
def ones_(tensor: Tensor) -> Tensor:
    """Fill with ones."""
    return tensor.fill_(1)


@_initialiser
def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill with values drawn uniformly from [a, b)."""
    return tensor.uniform_(a, b, generator=generator)


@_initialiser
def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill with values drawn from a normal distribution."""
    return tensor.normal_(mean, std, generator=generator)


def _centred_uniform(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    return tensor.uniform_(-math.sqrt(3) * std, math.sqrt(3) * std, generator=generator)


def _as_stored_first(weight: Tensor, data_format: str) -> Tensor:
    """A weight with its input channels second, where the fans are read."""
    check_choice("data_format", data_format, ("NCHW", "NHWC"))
    is_last = data_format == "NHWC" or (weight.ndim == 4 and default_format() == "channels_last")
    return weight.movedim(-1, 1) if is_last and weight.ndim > 2 else weight


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


@_initialiser
def xavier_uniform_(
    tensor: Tensor,
    gain: float = 1.0,
    generator: Generator | None = None,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """Draw uniformly, with variance `2 gain² / (fan_in + fan_out)` (Glorot and Bengio, 2010)."""
    std = _xavier_std(_as_stored_first(tensor, data_format), gain)
    return _centred_uniform(tensor, std, generator)


@_initialiser
def xavier_normal_(
    tensor: Tensor,
    gain: float = 1.0,
    generator: Generator | None = None,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """`xavier_uniform_`, from a normal distribution."""
    std = _xavier_std(_as_stored_first(tensor, data_format), gain)
    return tensor.normal_(0.0, std, generator=generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fan = _calculate_correct_fan(tensor, mode)
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fan, 1))


@_initialiser
def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """Draw uniformly, with variance `gain² / fan` (He et al., 2015). `a` is a leaky slope."""
    std = _kaiming_std(_as_stored_first(tensor, data_format), a, mode, nonlinearity)
    return _centred_uniform(tensor, std, generator)


@_initialiser
def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """`kaiming_uniform_`, from a normal distribution."""
    std = _kaiming_std(_as_stored_first(tensor, data_format), a, mode, nonlinearity)
    return tensor.normal_(0.0, std, generator=generator)


def _proposals(
    like: Tensor, mean: float, std: float, a: float, b: float
) -> Callable[[Tensor, Generator | None], Tensor] | None:
    """PyTorch's rejection sampling: what fills a tensor, and tells which elements to draw again.

    There is none for an interval where hardly any would be accepted.
    """

    def from_normal(values: Tensor, generator: Generator | None) -> Tensor:
        low, high = like.new_tensor([a, b], dtype=float64).to(like.dtype).tolist()
        values.normal_(mean, std, generator=generator)
        return (values < low) | (values > high)

    def from_uniform(values: Tensor, generator: Generator | None) -> Tensor:
        scores = (values.uniform_(a, b, generator=generator) - mean) / std
        levels = empty_like(values).uniform_(generator=generator)
        return levels.log() > scores.square() * -0.5 + nearest**2 / 2

    first, last = (a - mean) / std, (b - mean) / std
    nearest = min(max(first, 0), last)
    if math.erf(last / math.sqrt(2)) - math.erf(first / math.sqrt(2)) > 0.6:
        return from_normal
    return from_uniform if (last - first) * max(abs(nearest), 1) < 1000 else None


@_initialiser
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Draw from the part of a normal distribution that lies from `a` to `b`."""
    check_positive("std", std)
    if not a <= b:
        raise RuntimeError(f"a must not be greater than b, got {a} and {b}")
    if twisting(generator, tensor.device) and (draw := _proposals(tensor, mean, std, a, b)):
        rejected = draw(tensor, generator)
        while rejected.any():
            also_rejected = draw(others := empty_like(tensor), generator)
            tensor.copy_(others.where(rejected, tensor))
            rejected &= also_rejected
        return tensor
    # Invert the distribution function in its lower tail, where it is small and so precise.
    scale = -std if a - mean > mean - b else std
    low, high = sorted(math.erfc((mean - edge) / scale / math.sqrt(2)) / 2 for edge in (a, b))
    levels = tensor.new_empty(tensor.shape, dtype=float64).uniform_(low, high, generator=generator)
    return tensor.copy_((special.ndtri(levels) * scale + mean).clamp(a, b))


@_initialiser
def eye_(tensor: Tensor) -> Tensor:
    """Make a matrix the identity, so that a linear layer passes its input on."""
    _check_rank(tensor, 2, 2)
    tensor.zero_().diagonal().fill_(1)
    return tensor


@_initialiser
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Make a convolution's weight pass its input channels on, within each group.

    >>> nn.init.dirac_(flow.empty(1, 1, 3))
    tensor([[[0., 1., 0.]]])
    """
    _check_rank(tensor, 3, 5)
    if groups <= 0 or len(tensor) % groups:
        raise ValueError(f"groups must divide the {len(tensor)} output channels, got {groups}")
    if tensor.numel():
        centres = tensor.zero_()[(..., *(size // 2 for size in tensor.shape[2:]))]
        centres.unflatten(0, (groups, -1)).diagonal(0, 1, 2).fill_(1)
    return tensor


@_initialiser
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Draw a matrix with orthonormal rows or columns, times `gain` (Saxe et al., 2014).

    Dimensions after the first count as one.
    """
    _check_rank(tensor, 2)
    rows, columns = len(tensor), math.prod(tensor.shape[1:])
    is_turned = rows < columns and twisting(generator, tensor.device) is not None
    shape = sorted((rows, columns), reverse=not is_turned)
    draws = tensor.new_empty(shape)._upcast().normal_(generator=generator)
    q, r = linalg.qr(draws.T if is_turned else draws)
    q = q * r.diagonal().sgn()  # Undoes QR's choice of signs, which would bias the draw.
    return tensor.copy_(gain * (q if rows >= columns else q.T).reshape(tensor.shape))


@_initialiser
def sparse_(
    tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None
) -> Tensor:
    """Draw a matrix from a normal distribution, and zero a fraction of each column."""
    _check_rank(tensor, 2, 2)
    check_probability("sparsity", sparsity, ValueError)
    count = math.ceil(sparsity * len(tensor))
    if twisting(generator, tensor.device):
        # PyTorch takes the zeros' places from the default generator, whichever is given.
        for column in tensor.normal_(0.0, std, generator=generator).T:
            column[randperm(len(column), device="cpu")[:count]] = 0
        return tensor
    order = tensor.new_empty(tensor.shape, dtype=float64).uniform_(generator=generator).argsort(0)
    dropped = order < count
    return tensor.normal_(0.0, std, generator=generator).masked_fill_(dropped, 0)


# The names that older programs use.
constant, dirac, eye, orthogonal, sparse = constant_, dirac_, eye_, orthogonal_, sparse_
normal, kaiming_normal, xavier_normal = normal_, kaiming_normal_, xavier_normal_
uniform, kaiming_uniform, xavier_uniform = uniform_, kaiming_uniform_, xavier_uniform_
