"""One sharded parameter: its layout, gathering its values, and reducing its gradient.

The mesh of a shard has the data-parallel dimensions first. If the parameter was a `DTensor`
already, for tensor parallelism, that one's dimensions follow, and they cut first.
"""

from __future__ import annotations

from collections.abc import Callable

from rillflow._core.annotations import Device, DType, Tensor
from rillflow._core.autograd.graph import edge_of
from rillflow._core.checks import canonical_dim, describe
from rillflow._core.dispatch.overrides import DisableTorchFunctionSubclass
from rillflow._core.sbp import Split
from rillflow._distributed.placement import BROADCAST, PARTIAL_SUM, Sharding, sharding_of
from rillflow._distributed.shards import spec_of
from rillflow._ops.creation.factories import empty, zeros
from rillflow.distributed.device_mesh import DeviceMesh
from rillflow.distributed.fsdp._policies import MixedPrecisionPolicy
from rillflow.distributed.tensor import DTensor, Shard, _shards
from rillflow.distributed.tensor._api import as_dtensor
from rillflow.distributed.tensor._layout import layout_of, mesh_of, ranks_of
from rillflow.nn import Parameter


def sharded(
    parameter: Tensor, mesh: DeviceMesh, placement: Shard | None, device: Device
) -> DTensor:
    """A new parameter that holds this rank's slice of one. The last mesh dimension cuts it."""
    if not isinstance(placement, Shard | None):
        raise ValueError(f"shard_placement_fn must give a Shard or None, not {describe(placement)}")
    dim = canonical_dim(placement.dim if placement else 0, parameter.ndim, "the Shard's dim")
    sbp = (*[BROADCAST] * (mesh.ndim - 1), Split(dim) if parameter.ndim else BROADCAST)
    if (inner := layout_of(parameter._spec)) is None:
        shards = _shards.cut(parameter, sharding_of(ranks_of(mesh, device=device), sbp))
    else:
        ranks = ranks_of(DeviceMesh._concatenate([mesh, mesh_of(inner)]), True, device)
        copies = sharding_of(ranks, (*[BROADCAST] * mesh.ndim, *inner.sbp))
        shards = _shards.joined(_shards.to_local(parameter.detach()), copies, parameter.shape)
        shards = _shards.resharded(shards, sharding_of(ranks, (*sbp, *inner.sbp)))
    return as_dtensor(shards)


def _lines(mesh: DeviceMesh) -> list[list[int]]:
    return [mesh._along(dim)._ranks.tolist() for dim in range(mesh.ndim)]


class Gathered:
    """A sharded parameter's stand-in while its module computes."""

    def __init__(
        self,
        shards: Tensor,
        mesh: DeviceMesh,
        policy: MixedPrecisionPolicy,
        on_gradient: Callable[[], None],
    ) -> None:
        self.shards, self._policy, self._on_gradient = shards, policy, on_gradient
        self._data_axes, self._device = range(mesh.ndim), mesh._device
        self._inner: Sharding | None = None
        """The layout that tensor parallelism gave it."""
        layout = spec_of(shards).sharding
        if _lines(mesh_of(layout))[: mesh.ndim] != _lines(mesh):
            raise RuntimeError(
                f"fully_shard: a parameter of a module that is sharded over {mesh} must lie on that"
                f" mesh, but lies on {mesh_of(layout)}"
            )
        if inner_axes := range(mesh.ndim, len(layout.sbp)):
            inner = DeviceMesh._concatenate([mesh_of(layout)._along(x) for x in inner_axes])
            self._inner = sharding_of(ranks_of(inner), layout.sbp[mesh.ndim :])
        self.grad: Tensor | None = None
        """This rank's own gradient, until it is reduced."""
        self.leaf: Tensor = Parameter(self._nothing(), False)
        self.leaf._leaf_state().collector = self._collect
        self._gathered_at: object = None

    @property
    def _dtype(self) -> DType:
        own = self.shards.dtype
        return (self._policy.param_dtype or own) if own.is_floating_point else own

    @property
    def _reduce_dtype(self) -> DType:
        own = self._dtype
        return (self._policy.reduce_dtype or own) if own.is_floating_point else own

    @property
    def is_gathered(self) -> bool:
        return self._gathered_at is not None

    def _nothing(self) -> Tensor:
        return empty(0, dtype=self._dtype, device=self._device)

    def gather(self) -> Tensor:
        """The leaf, with the shards' present values."""
        shards, leaf = self.shards, self.leaf
        if self._gathered_at != (now := (shards._storage, shards._storage.writes)):
            copies = spec_of(shards).sharding.with_sbp(self._data_axes, BROADCAST).on(self._device)
            full = _shards.to_local(_shards.resharded(shards.detach().to(self._dtype), copies))
            if self._inner is not None:
                full = _shards.joined(full, self._inner, shards.shape)
                leaf.__class__, vars(leaf)["_is_param"] = DTensor, True
            leaf._take_payload(full)
            self._gathered_at = now
        leaf.requires_grad = shards.requires_grad
        return leaf

    def free(self) -> None:
        self.leaf._take_payload(self._nothing())
        self._gathered_at = None

    def _collect(self, grad: Tensor) -> None:
        self._on_gradient()
        grad = grad.detach().to(self._reduce_dtype)
        if self._inner is not None:
            with DisableTorchFunctionSubclass():
                grad = _shards.to_local(_shards.resharded(grad, self._inner))
        self.grad = grad if self.grad is None else self.grad + grad

    def reduce(self, divisor: float) -> None:
        """Add the ranks' gradients to the shards' `grad`. A rank that has none gives zeros."""
        shards, layout = self.shards, spec_of(self.shards).sharding
        terms = layout.with_sbp(self._data_axes, PARTIAL_SUM).on(self._device)
        own, self.grad = self.grad, None
        if own is None:
            shape = terms.shard_shape(shards._spec.shape)
            own = zeros(shape, dtype=self._reduce_dtype, device=self._device)
        if own.dtype.itemsize == 2:  # The sum might overflow where the mean does not.
            own, divisor = own / divisor, 1
        total = _shards.resharded(_shards.joined(own.to_dense(), terms, shards.shape), layout)
        if edge := edge_of(shards):  # Its node runs the hooks that follow accumulation too.
            edge[0].run([total.to(shards.dtype) / divisor], False)
