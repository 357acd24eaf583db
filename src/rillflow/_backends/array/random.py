"""Random numbers."""

import math
from typing import Any

from rillflow._backends.array.registry import Array, Namespace, array_kernel, wide
from rillflow._core.dtype import DType, float32, int64
from rillflow._core.spec import Spec
from rillflow._ops.random.draws import bounded_p, philox, uniform_p
from rillflow._ops.random.multinomial import cumulative_shares_p, relative_weights_p
from rillflow._ops.random.sampling import parameter_p

_BLOCKS_AT_ONCE = 8192  # Keeps the rounds' temporaries in cache.


@array_kernel(uniform_p)
def _uniform(xp: Namespace, out: Spec, seed: int, draw: int, *, first: int, **attrs: Any) -> Array:
    needed = out.numel * out.dtype.itemsize // 4
    first_block, skipped = divmod(first * out.dtype.itemsize // 4, 4)
    words = xp.empty((-(-(skipped + needed) // 4), 4), "uint32")
    for start in range(0, len(words), _BLOCKS_AT_ONCE):
        part = words[start : start + _BLOCKS_AT_ONCE]
        blocks = xp.arange(len(part), dtype="uint64") + (first_block + start)
        counter = blocks & 0xFFFFFFFF, blocks >> 32
        part[...] = xp.stack(philox(counter, draw % 2**64, seed % 2**64), 1)
    words = words.ravel()[skipped : skipped + needed]
    if out.dtype is float32:
        return ((words >> 8).astype("float32") * 2.0**-24).reshape(out.shape)
    bits = (words[0::2].astype("uint64") << 32 | words[1::2]).reshape(out.shape)
    return bits >> 1 if out.dtype is int64 else (bits >> 11) * 2.0**-53


@array_kernel(bounded_p)
def _bounded(xp: Namespace, out: Spec, bits: Array, low: int, count: int) -> Array:
    return bits % count + low if low else bits % count


def _least(x: Array) -> Any:
    """NaN if there is one. On a small array, `min` takes several times as long."""
    return x.ravel()[x.argmin()]


def _require(requirement: str, x: Array, valid: Array) -> None:
    if not valid.all():
        raise RuntimeError(f"{requirement}, got {x[~valid].ravel()[0]}")


@array_kernel(parameter_p)
def _parameter(xp: Namespace, out: Spec, x: Array, *, most: float, requirement: str) -> Array:
    values = wide(x) if out.dtype._is_half else x
    if out.numel and not (_least(values) >= 0 and values.ravel()[values.argmax()] <= most):
        _require(requirement, values, (values >= 0) & (values <= most))
    return x.copy("K")


@array_kernel(relative_weights_p)
def _relative_weights(xp: Namespace, out: Spec, x: Array) -> Array:
    weights = x.astype("float64", order="C")
    top = weights.max(-1, keepdims=True)
    if out.numel and not (_least(weights) >= 0 and _least(top / top) > 0):
        valid = (weights >= 0) & (weights < math.inf)
        _require("weights must be finite and not negative", weights, valid)
        _require("a row's largest weight must be positive", top, top > 0)
    weights /= top
    return weights


@array_kernel(cumulative_shares_p)
def _cumulative_shares(xp: Namespace, out: Spec, x: Array, *, summed_in: DType) -> Array:
    weights = x if x.itemsize > 2 else wide(x)
    shares = weights.astype(summed_in._numpy, order="C")
    shares.cumsum(-1, out=shares)
    shares /= shares[..., -1:].copy()
    if out.numel and not (_least(weights) >= 0 and _least(shares[..., -1:]) > 0):
        totals = _relative_weights(xp, out, x).cumsum(-1)
        return totals / totals[..., -1:]
    return shares.astype("float64", copy=False)
