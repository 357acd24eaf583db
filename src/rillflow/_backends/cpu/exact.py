"""The calls whose tuned kernel gives exactly NumPy's bits.

A small call runs on NumPy, which compiles nothing. Once it has a plan, it may change to the tuned
kernel only if no bit of its result can change with it.
"""

import copy

from rillflow._core.dispatch.call import Call, Kernel
from rillflow._core.dtype import bool_, float32

_ROUNDED_ONCE = {
    "abs", "add", "assign", "cat", "copy", "div", "eq", "flip", "full", "ge", "gt", "le", "lt",
    "mul", "ne", "neg", "sqrt", "sub", "where",
}  # fmt: skip


def tuned_twin(call: Call) -> Kernel | None:
    tensors = [x for x in (*call.operands, *call.results) if x is not None and not x.is_number]
    if call.primitive.name not in _ROUNDED_ONCE or {x.dtype for x in tensors} - {float32, bool_}:
        return None
    twin = copy.copy(call)
    twin.is_replayed = True
    return call.out.device._backend.bind(twin)
