"""Copies between devices, which pass through main memory."""

from rillflow._core.dispatch.call import Call, Kernel
from rillflow._ops.shape.conversion import transfer_p


def _bind(call: Call) -> Kernel:
    source, target = call.operands[0].device._backend, call.out.device._backend
    return lambda array: target.from_host(source.to_host(array))


transfer_p.register("array", _bind)
