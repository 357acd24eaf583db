"""The Kullback-Leibler divergence, chosen by the classes of the two distributions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from rillflow._core.annotations import Tensor
from rillflow._core.checks import describe
from rillflow.distributions._base import Distribution

__all__ = ["kl_divergence", "register_kl"]

F = TypeVar("F", bound=Callable[[Any, Any], Tensor])

_KL_REGISTRY: dict[tuple[type, type], Callable[[Any, Any], Tensor]] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[F], F]:
    """A decorator that makes a function the `kl_divergence` of two classes and their subclasses.

    The most specific pair wins. Where two tie, that which is more specific for `p` does.
    """
    for cls in type_p, type_q:
        if not isinstance(cls, type):  # Libraries have bases of their own.
            raise TypeError(f"register_kl: expected classes of distributions, got {cls!r}")

    def register(function: F) -> F:
        _KL_REGISTRY[type_p, type_q] = function
        _formula.cache_clear()
        return function

    return register


@functools.lru_cache(256)
def _formula(type_p: type, type_q: type) -> Callable[[Any, Any], Tensor]:
    for pair in ((p, q) for p in type_p.__mro__ for q in type_q.__mro__):
        if pair in _KL_REGISTRY:
            return _KL_REGISTRY[pair]
    raise no_formula(type_p, type_q)


def no_formula(type_p: type, type_q: type, when: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"kl_divergence: there is no formula for {type_p.__name__} and {type_q.__name__}{when}; "
        "give one with register_kl"
    )


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` over draws from `p`, in closed form.

    >>> D = flow.distributions
    >>> D.kl_divergence(D.Normal(1.0, 1.0), D.Normal(0.0, 1.0))
    tensor(0.5000)
    """
    for name, value in ("p", p), ("q", q):
        if not isinstance(value, Distribution):
            raise TypeError(f"kl_divergence: {name} must be a distribution, not {describe(value)}")
    return _formula(type(p), type(q))(p, q)  # type: ignore[arg-type]
