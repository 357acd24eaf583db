"""How array kernels are written and registered.

An array kernel is `kernel(xp, out, *operands, **attrs)`: the array namespace, the result's spec
(a tuple, if there are several), and an array or a number for each operand. It must leave its
operands alone and return memory of its own, in any layout. The result may have a wider dtype.

On a GPU the namespace and the arrays are CuPy's. A kernel says with `on_host` which calls CuPy
cannot serve, and those run on copies in main memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rillflow import _lazy
from rillflow._core.device import CPU
from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dispatch.primitive import Primitive
from rillflow._core.dtype import DType, Kind, computing_dtype, from_numpy_dtype
from rillflow._core.spec import Spec

Array: TypeAlias = Any
Namespace: TypeAlias = Any
F = TypeVar("F", bound=Callable[..., Any])


def has_empty_tensor(call: Call) -> bool:
    """Such calls run on the host: CuPy differs from NumPy most on them."""
    return any(x is not None and not x.numel for x in (*call.operands, *call.results))


def array_kernel(
    primitive: Primitive[Any], on_host: Callable[[Call], bool] = has_empty_tensor
) -> Callable[[F], F]:
    def register(kernel: F) -> F:
        def bound(call: Call, xp: Namespace, results: Sequence[Spec]) -> Kernel:
            out = results[0] if call.single else tuple(results)
            return functools.partial(kernel, xp, out, **call.attrs)

        def bind(call: Call) -> Kernel:
            backend = call.out.device._backend
            if backend.has_device_memory and on_host(call):
                return through_host(call, bound(call, np, [x.on(CPU) for x in call.results]))
            return bound(call, backend.namespace, call.results)

        primitive.register("array", bind)
        return kernel

    return register


def host_kernel(primitive: Primitive[Any]) -> Callable[[F], F]:
    """`array_kernel`, for one that always needs NumPy or SciPy themselves."""
    return array_kernel(primitive, on_host=lambda call: True)


def through_host(call: Call, kernel: Kernel) -> Kernel:
    """A kernel for device memory, from one for NumPy's arrays."""
    backend = call.out.device._backend
    is_tensor = [x is not None and not x.is_number for x in call.operands]

    def on_copies(*operands: Any, into: Sequence[Array] = ()) -> Any:
        given = zip(operands, is_tensor, strict=True)
        made = kernel(*[backend.to_host(x) if moves else x for x, moves in given])
        pairs = zip([made] if call.single else made, call.results, strict=True)
        results = [backend.from_host(np.asarray(x, spec.dtype._numpy)) for x, spec in pairs]
        for target, result in zip(into, results, strict=False):
            backend.copy(target, result)
        return results[0] if call.single else results

    return on_copies


def scipy_function(xp: Namespace, module: str, name: str) -> Callable[..., Any]:
    """One of SciPy's functions, for a namespace's arrays. SciPy is slow to import."""
    if xp is np:
        return getattr(_lazy.module(f"scipy.{module}"), name)
    return xp.scipy_function(module, name)


def wide(array: Array) -> Array:
    """Half precision as float32."""
    return array.astype(computing_dtype(from_numpy_dtype(array.dtype))._numpy, copy=False)


def as_element(number: Any, dtype: DType) -> Any:
    """A Python number as a NumPy scalar of `dtype`. Integers wrap around."""
    if not dtype.is_complex and dtype._kind is not Kind.BOOL:
        number = number.real
    if dtype._kind is not Kind.INTEGER:
        return dtype._numpy.type(number)
    if not -(2**63) <= number < 2**64:
        raise RuntimeError(f"the number {number} does not fit in a 64-bit integer")
    bits = 8 * dtype.itemsize
    lowest = -(1 << bits - 1) * dtype.is_signed
    return dtype._numpy.type((int(number) - lowest) % (1 << bits) + lowest)
