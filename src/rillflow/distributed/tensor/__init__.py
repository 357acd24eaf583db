"""`DTensor`: PyTorch's interface to global tensors. `docs/dtensor.md` is the guide."""

from rillflow import _lazy
from rillflow.distributed.device_mesh import DeviceMesh, init_device_mesh
from rillflow.distributed.tensor import _vocabulary as _vocabulary
from rillflow.distributed.tensor._api import DTensor
from rillflow.distributed.tensor._distribute import distribute_module, distribute_tensor
from rillflow.distributed.tensor._factories import empty, full, ones, rand, randn, zeros
from rillflow.distributed.tensor.placement_types import Partial, Placement, Replicate, Shard

__all__ = [
    "DTensor", "DeviceMesh", "Partial", "Placement", "Replicate", "Shard", "distribute_module",
    "distribute_tensor", "empty", "full", "init_device_mesh", "ones", "rand", "randn", "zeros",
]  # fmt: skip

__getattr__ = _lazy.submodules(__name__)
