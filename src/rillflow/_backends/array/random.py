"""Random numbers."""

from typing import Any

from rillflow._backends.array.registry import Array, Namespace, array_kernel
from rillflow._core.dtype import float32, int64
from rillflow._core.spec import Spec
from rillflow._ops.random.draws import philox, uniform_p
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


@array_kernel(parameter_p)
def _parameter(xp: Namespace, out: Spec, x: Array, valid: Array, *, requirement: str) -> Array:
    if not valid.all():
        raise RuntimeError(f"{requirement}, got {x[~valid].ravel()[0]}")
    return x.copy("K")
