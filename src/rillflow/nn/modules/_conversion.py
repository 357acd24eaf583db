"""Moving all of a module's tensors to another dtype, device or placement."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from rillflow._core.annotations import DeviceLike, DType, MemoryFormat, Tensor
from rillflow._core.dtype import Kind, bfloat16, float16, float32, float64
from rillflow._core.modes import no_grad
from rillflow._core.sbp import Split, Unsplit
from rillflow._operators import empty_like
from rillflow._ops.shape.conversion import parse_destination
from rillflow.nn.modules._tree import Tree


class Convertible(Tree):
    """The part of `Module` that converts its tensors in place."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert every tensor. Parameters keep their identity, for optimizers and ties."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        with no_grad():
            for parameter in self._parameters.values():
                if parameter is not None:
                    parameter.data = fn(parameter)
                    if parameter.is_leaf and parameter.grad is not None:
                        parameter.grad.data = fn(parameter.grad)
        self._buffers.update({name: fn(x) for name, x in self._buffers.items() if x is not None})
        return self

    @classmethod
    def _of_module(cls, module: Self) -> Self:
        return module

    def to(
        self,
        *args: Any,
        device: DeviceLike | None = None,
        dtype: DType | None = None,
        non_blocking: bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Self:
        """Move or convert in place. A dtype applies to floating-point tensors, a format to images.

        `non_blocking` is only a hint.
        """
        if args and isinstance(kind := args[0], type) and hasattr(kind, "_of_module"):
            return kind._of_module(self)  # As in `to(GraphModule)`.
        place, chosen, _ = parse_destination(args, device, dtype)
        if chosen is not None and chosen._kind < Kind.FLOAT:
            raise TypeError(f"to: a module's dtype must be floating-point or complex, got {chosen}")

        def convert(x: Tensor) -> Tensor:
            order = memory_format if x.ndim in (4, 5) else None
            return x.to(place, chosen if x.dtype._kind >= Kind.FLOAT else None, memory_format=order)

        return self._apply(convert)

    def to_global(self, placement: Any = None, sbp: Any = None) -> Self:
        """`Tensor.to_global` on every parameter and buffer, in place.

        A local tensor is taken as a shard, so to split a local model, broadcast it first. A tensor
        that lacks a dimension to split, such as a count of batches, is broadcast.
        """

        def convert(x: Tensor) -> Tensor:
            if sbp is None:
                return x.to_global(placement)
            given = sbp if isinstance(sbp, list | tuple) else [sbp]
            lacking = [isinstance(one, Split) and one.dim >= x.ndim for one in given]
            fitting = [
                Unsplit.BROADCAST if no else one for one, no in zip(given, lacking, strict=True)
            ]
            return x.to_global(placement, fitting)

        return self._apply(convert)

    def to_local(self) -> Self:
        """Replace every global parameter and buffer by this rank's shard."""
        return self._apply(lambda x: x.to_local() if x.is_global else x)

    def to_empty(self, *, device: DeviceLike | None, recurse: bool = True) -> Self:
        """Give every tensor uninitialised memory on a device, as after building on "meta"."""
        return self._apply(lambda x: empty_like(x, device=device), recurse)

    def type(self, dst_type: Any) -> Self:
        """Convert every tensor, integers too."""
        return self._apply(lambda x: x.type(dst_type))

    def cpu(self) -> Self:
        """Move to main memory."""
        return self._apply(lambda x: x.cpu())

    def cuda(self, device: DeviceLike | None = None) -> Self:
        """Move to an NVIDIA GPU."""
        return self._apply(lambda x: x.cuda(device))

    def share_memory(self) -> Self:
        """Move to memory that child processes share; see `Tensor.share_memory_`."""
        return self._apply(lambda x: x.share_memory_())

    def _floats_to(self, dtype: DType) -> Self:
        return self._apply(lambda x: x.to(dtype) if x.dtype.is_floating_point else x)

    def half(self) -> Self:
        """Convert the floating-point tensors to float16."""
        return self._floats_to(float16)

    def bfloat16(self) -> Self:
        """Convert the floating-point tensors to bfloat16."""
        return self._floats_to(bfloat16)

    def float(self) -> Self:
        """Convert the floating-point tensors to float32."""
        return self._floats_to(float32)

    def double(self) -> Self:
        """Convert the floating-point tensors to float64."""
        return self._floats_to(float64)
