"""Averaging gradients over ranks, bucket by bucket, while backward still runs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from rillflow import _cores
from rillflow._backends.cpu.runtime import pool
from rillflow._comm import world
from rillflow._comm.communicator import Communicator, Work
from rillflow._comm.process_group import ProcessGroup
from rillflow._core.annotations import DType, Tensor
from rillflow._core.autograd.graph import AccumulateGrad, now
from rillflow._core.modes import modes, no_grad
from rillflow._core.spec import stride_order
from rillflow._ops.creation.factories import zeros

_ALIGNMENT = 16  # In elements. Vector kernels like each gradient to start on a cache line.
_LARGE_BYTES = 2**17  # From here on, a call to MPI of its own costs less than two copies.


class Bucket:
    """Gradients that are all-reduced together.

    Each is copied to a slot in one block of memory, which ends in a flag for each: whether it was
    used. With `as_views` the slots then become the gradients. Without, the averages are copied
    back, so that no later pass writes to a gradient that the user kept; and a large gradient gets
    no slot, but is averaged where it lies.
    """

    def __init__(self, parameters: Sequence[Tensor], as_views: bool) -> None:
        self.parameters, self._as_views = parameters, as_views
        self._specs = [x._spec.preserved() for x in parameters]
        packed = [i for i, x in enumerate(parameters) if as_views or x.nbytes < _LARGE_BYTES]
        sizes = [-(-self._specs[i].numel // _ALIGNMENT) * _ALIGNMENT for i in packed]
        self.memory = zeros(sum(sizes) + len(parameters), dtype=parameters[0].dtype, device="cpu")
        *parts, self._used = self.memory.split([*sizes, len(parameters)])
        self._slots = {
            i: part.as_strided(self._specs[i].shape, self._specs[i].strides).detach()
            for i, part in zip(packed, parts, strict=True)
        }
        self._large: dict[int, Tensor] = {}  # Only during their all-reduce.
        self.filled: set[int] = set()

    def fill(self, index: int) -> None:
        """Stage a parameter's gradient for the all-reduce."""
        parameter, slot = self.parameters[index], self._slots.get(index)
        grad = parameter.grad
        if grad is not None and (grad.is_sparse or grad.requires_grad):
            grad = parameter.grad = grad.to_dense().detach().clone()
        if slot is None:
            self._large[index] = self._in_bucket_layout(index, grad)
        elif grad is None:
            slot.zero_()
        elif grad is not slot:
            slot.copy_(grad)
            if self._as_views:
                parameter.grad = slot

    def _in_bucket_layout(self, index: int, grad: Tensor | None) -> Tensor:
        """The gradient, copied if need be, in the memory layout that all ranks use."""
        spec = self._specs[index]
        if grad is None:
            blank = zeros(spec.numel, dtype=spec.dtype, device="cpu")
            return blank.as_strided(spec.shape, spec.strides).detach()
        if not grad._spec.follows(stride_order(spec.strides)):
            grad = grad._copy_strided(spec.strides)
        return grad

    def close(self) -> None:
        flags = [x.grad is not None for x in self.parameters]
        for index in set(range(len(flags))) - self.filled:
            self.fill(index)
        self._used.copy_(self._used.new_tensor(flags))
        for grad in self._large.values():  # Not sooner, or each would end a compiled graph.
            if grad._storage.is_private:
                grad._storage.rewrite()

    def average(self, group: Communicator) -> None:
        tensors = [self.memory, *(x for _, x in sorted(self._large.items()))]
        group.reduce(*map(_flat, tensors), op="AVG", name="DistributedDataParallel")
        for tensor in tensors:
            tensor._storage.writes += 1

    def copy_back(self) -> None:
        """A parameter that no rank used keeps having no gradient."""
        averages, self._large = self._slots | self._large, {}
        for index, used in enumerate(self._used.tolist()):
            parameter, average = self.parameters[index], averages[index]
            if not used or parameter.grad is average:
                continue
            if parameter.grad is not None:
                parameter.grad.copy_(average)
            elif self._as_views or index not in self._slots:
                parameter.grad = average
            else:
                parameter.grad = average.clone()


def _flat(dense: Tensor) -> np.ndarray:
    """A flat array over a dense tensor's memory."""
    array = dense._array().transpose(stride_order(dense._spec.strides))
    assert array.flags.c_contiguous
    return array.reshape(-1)


def _batches(
    parameters: Sequence[Tensor], most_bytes: float, most: float
) -> Iterator[list[Tensor]]:
    """Backward meets parameters roughly from the last to the first."""
    open_batches: dict[DType, list[Tensor]] = {}
    for parameter in reversed(parameters):
        (batch := open_batches.setdefault(parameter.dtype, [])).append(parameter)
        if len(batch) >= most or sum(x.nbytes for x in batch) >= most_bytes:
            yield open_batches.pop(parameter.dtype)
    yield from open_batches.values()


def _has_a_spare_core() -> bool:
    """A thread that has no core of its own only takes turns with the kernels, and spins."""
    return _cores.available() > world.local_size() * pool.thread_count()


class Reducer:
    """Buckets go out in one fixed order, so ranks agree whatever order their gradients come in.

    A backward pass is synchronised if it is the first since the wrapper's forward pass, or goes
    through its outputs. Others stay local. Without `overlaps`, buckets wait for its end.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        group: ProcessGroup,
        most_bytes: float,
        most: float,
        *,
        as_views: bool,
        overlaps: bool,
    ) -> None:
        trained = [x for x in parameters if x.requires_grad]
        self._frozen = [x for x in parameters if not x.requires_grad]
        self.buckets = [Bucket(batch, as_views) for batch in _batches(trained, most_bytes, most)]
        self._group, self._overlaps = group, overlaps
        self._armed_at: int | None = None  # When a forward pass ended, until its backward pass.
        self._sent: list[Work | None] | None = None  # A list during a synchronised pass.
        self._in_background = _has_a_spare_core()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(
                functools.partial(self._on_gradient, number, i)
            )
            for number, bucket in enumerate(self.buckets)
            for i, parameter in enumerate(bucket.parameters)
        ]

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def is_outdated(self) -> bool:
        """Whether a parameter has been unfrozen, or has changed its dtype."""
        return any(x.requires_grad for x in self._frozen) or any(
            x.dtype is not bucket.memory.dtype for bucket in self.buckets for x in bucket.parameters
        )

    def arm(self, outputs: Sequence[Tensor], syncs: bool) -> None:
        """After a forward pass. The outputs' hooks also serve a rank that used no parameter."""
        if modes.backward is None:  # Otherwise a checkpoint is running the forward pass again.
            self._sent = None
        self._armed_at = now() if syncs else None
        parameters = (x for bucket in self.buckets for x in bucket.parameters)
        for parameter, hook in zip(parameters, self._hooks, strict=True):
            table = parameter._leaf_state().after_accumulating
            if len(table) > 1 and hook.id in table:  # The user's hooks may change the gradient.
                table.move_to_end(hook.id)
        for output in outputs if syncs else ():
            if output.grad_fn is not None:
                output.register_hook(self._join_pass)

    def _join_pass(self, grad: Tensor | None = None) -> None:
        current = modes.backward
        if current is None or current.captures:
            return
        if self._sent is None:
            self._sent = []
            for bucket in self.buckets:
                bucket.filled.clear()
            current.finishers.append(self._finish)
        # A reentrant checkpoint's pass has only later nodes, and is not the one that we wait for.
        if (armed_at := self._armed_at) is not None and any(
            node.sequence < armed_at and type(node) is not AccumulateGrad
            for node in current.waiting
        ):
            self._armed_at = None

    @no_grad()
    def _on_gradient(self, number: int, index: int, parameter: Tensor) -> None:
        if self._armed_at is not None:
            self._join_pass()
        if self._sent is None:
            return
        if number < len(self._sent):
            raise RuntimeError(
                "DistributedDataParallel: a parameter got a second gradient after its first was"
                " sent; pass static_graph=True, or give checkpoints that share parameters"
                " use_reentrant=False"
            )
        self.buckets[number].fill(index)
        self.buckets[number].filled.add(index)
        if self._overlaps:
            self._send(all_of_them=False)

    def _send(self, all_of_them: bool) -> None:
        assert self._sent is not None
        for bucket in self.buckets[len(self._sent) :]:
            if not all_of_them and len(bucket.filled) < len(bucket.parameters):
                break
            bucket.close()
            self._sent.append(self._group._run(bucket.average, self._in_background))

    @no_grad()
    def _finish(self) -> None:
        self._send(all_of_them=True)
        sent, self._sent = self._sent or [], None
        for bucket, work in zip(self.buckets, sent, strict=True):
            if work is not None:
                work.wait()
            bucket.copy_back()
