"""Averaging gradients over ranks, bucket by bucket, while backward still runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rillflow import _cores
from rillflow._backends.cpu.runtime import pool
from rillflow._comm import world
from rillflow._comm.buffers import make_writable
from rillflow._comm.collectives import gpu_arrays
from rillflow._comm.communicator import Communicator, Work
from rillflow._comm.futures import Future
from rillflow._comm.process_group import ProcessGroup, blocking
from rillflow._core.annotations import Device, DType, Tensor
from rillflow._core.autograd.graph import AccumulateGrad, now
from rillflow._core.checks import describe
from rillflow._core.device import CPU
from rillflow._core.dtype import int32
from rillflow._core.modes import flush, modes, no_grad
from rillflow._core.spec import stride_order
from rillflow._ops.creation.factories import zeros

_ALIGNMENT = 16  # In elements. Vector kernels like each gradient to start on a cache line.
_LARGE_BYTES = 2**17  # From here on, a call to MPI of its own costs less than two copies.


_NAME = "DistributedDataParallel"


class GradBucket:
    """The gradients of some parameters, as a communication hook gets them."""

    def __init__(
        self, index: int, is_last: bool, buffer: Tensor, parameters: Sequence[Tensor]
    ) -> None:
        self._index, self._is_last, self._parameters = index, is_last, parameters
        self._buffer = self._whole = buffer

    def index(self) -> int:
        """The bucket's number, in the order in which buckets go out."""
        return self._index

    def is_last(self) -> bool:
        """Whether it is the last of its backward pass."""
        return self._is_last

    def buffer(self) -> Tensor:
        """A vector of the gradients, one after another. They are this rank's, and not divided."""
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        """Replace what `buffer` gives, as before passing the bucket on to another hook."""
        self._buffer = buffer

    def parameters(self) -> list[Tensor]:
        """The parameters, in the order of their gradients."""
        return list(self._parameters)

    def gradients(self) -> list[Tensor]:
        """Views of the buffer, in the shapes of the parameters."""
        specs = [x._spec.preserved() for x in self._parameters]
        fits = self._buffer.shape == self._whole.shape and self._buffer.is_contiguous()
        parts = (self._buffer if fits else self._whole).split([x.numel for x in specs])
        return [part.as_strided(x.shape, x.strides) for part, x in zip(parts, specs, strict=True)]


Hook = Callable[[GradBucket], Future[Any]]


def _call_hook(hook: Hook, bucket: GradBucket) -> Work:
    """The work of putting the hook's result in the bucket's memory."""
    with blocking():
        future = hook(bucket)
    if not isinstance(future, Future):
        raise TypeError(f"{_NAME}: a hook must return a Future, not {describe(future)}")

    def finish() -> None:
        result, whole = future.wait(), bucket._whole
        result = result[0] if isinstance(result, list) and len(result) == 1 else result
        if not isinstance(result, Tensor) or result.numel() != whole.numel():
            got = f"shape {result._spec.shape}" if isinstance(result, Tensor) else describe(result)
            raise RuntimeError(
                f"{_NAME}: a hook's future must give a tensor of {len(whole)} elements, got {got}"
            )
        if result is not whole:
            whole.copy_(result.reshape(-1))

    return Work(finish, future.done)


class Bucket:
    """Gradients that are all-reduced together.

    Each is copied to a slot in one block of memory, which ends in a flag for each: whether it was
    used. With `as_views` the slots then become the gradients. Without, the averages are copied
    back, so that no later pass writes to a gradient that the user kept; and a large gradient gets
    no slot, but is averaged where it lies. For a hook, all have slots, with no gaps between them.
    The flags of gradients on a GPU are in main memory, so that reading them does not wait.
    """

    def __init__(self, parameters: Sequence[Tensor], as_views: bool, for_hook: bool) -> None:
        self.parameters, self._as_views = parameters, as_views
        self._specs = [x._spec.preserved() for x in parameters]
        packs_all, step = as_views or for_hook, 1 if for_hook else _ALIGNMENT
        packed = [i for i, x in enumerate(parameters) if packs_all or x.nbytes < _LARGE_BYTES]
        sizes = [-(-self._specs[i].numel // step) * step for i in packed]
        dtype, device = parameters[0].dtype, parameters[0].device
        flags = len(parameters) if device is CPU else 0
        self.memory = zeros(sum(sizes) + flags, dtype=dtype, device=device)
        *parts, self._used = self.memory.split([*sizes, flags])
        self.gradients = self.memory[: sum(sizes)].detach()
        if device is not CPU:
            self._used = zeros(len(parameters), dtype=int32, device=CPU)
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
            blank = zeros(spec.numel, dtype=spec.dtype, device=self.memory.device)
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
            make_writable(grad)
            if grad._storage.is_private:
                grad._storage.rewrite()

    @property
    def tensors(self) -> list[Tensor]:
        """What is all-reduced."""
        return [self.memory, *(x for _, x in sorted(self._large.items()))]

    def average(self, group: Communicator, divisor: int | None = None) -> None:
        """`divisor` is by default the number of ranks."""
        tensors, device = self.tensors, self.memory.device
        arrays = list(map(_flat, tensors))
        if device is CPU:
            group.reduce(*arrays, op="AVG", name=_NAME)
        else:
            self.share_flags(group)
            gpu_arrays().reduce(group, device, arrays, "AVG", None, _NAME)
        for tensor, array in zip(tensors, arrays, strict=True):
            if divisor not in (None, len(group.ranks)) and device is CPU:
                array *= array.dtype.type(len(group.ranks) / divisor)
            elif divisor not in (None, len(group.ranks)):
                tensor.data.mul_(len(group.ranks) / divisor)
            tensor._storage.writes += 1

    def share_flags(self, group: Communicator) -> None:
        """All of `average` that is left to do after a hook."""
        group.reduce(self._used._array(), name=_NAME)
        self._used._storage.writes += 1

    def close_with_zeros(self) -> None:
        """What a rank sends that has no more data. The parameters' gradients stay as they are."""
        for index in set(range(len(self.parameters))) - self._slots.keys():
            self._large[index] = self._in_bucket_layout(index, None)
        flush("a collective runs")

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


def _flat(dense: Tensor) -> Any:
    """A flat array over a dense tensor's memory."""
    if dense.is_cuda:
        whole, window = dense._array(), dense.device._backend.window
        return window(whole, (dense.numel(),), whole.dtype, 0, (whole.itemsize,))
    array = dense._array().transpose(stride_order(dense._spec.strides))
    assert array.flags.c_contiguous
    return array.reshape(-1)


def _kind(tensor: Tensor) -> tuple[DType, Device]:
    return tensor._spec.dtype, tensor._spec.device


def _batches(
    parameters: Sequence[Tensor], most_bytes: float, most: float
) -> Iterator[list[Tensor]]:
    """Backward meets parameters roughly from the last to the first."""
    open_batches: dict[tuple[DType, Device], list[Tensor]] = {}
    for parameter in reversed(parameters):
        (batch := open_batches.setdefault(kind := _kind(parameter), [])).append(parameter)
        if len(batch) >= most or sum(x.nbytes for x in batch) >= most_bytes:
            yield open_batches.pop(kind)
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
        hook: Hook | None = None,
    ) -> None:
        trained = [x for x in parameters if x.requires_grad]
        self._frozen = [x for x in parameters if not x.requires_grad]
        self.buckets = [
            Bucket(batch, as_views, hook is not None)
            for batch in _batches(trained, most_bytes, most)
        ]
        self._group, self._overlaps, self._as_views, self._hook = group, overlaps, as_views, hook
        self.divisor: int | None = None
        """What the sums are divided by, if not by the number of ranks."""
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
        """Whether a parameter has been unfrozen, or has changed its dtype or device."""
        return any(x.requires_grad for x in self._frozen) or any(
            x._spec.dtype is not bucket.memory._spec.dtype
            or x._spec.device is not bucket.memory._spec.device
            for bucket in self.buckets
            for x in bucket.parameters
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
            self._group._follow_gpu()  # A pass that raised may have left buckets on their way.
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
            self._sent.append(self._reduce(len(self._sent), bucket))

    def _reduce(self, number: int, bucket: Bucket) -> Work | None:
        if self._hook is None:
            job = functools.partial(bucket.average, divisor=self.divisor)
            overlaps = self._group.size() > 1 if bucket.memory.is_cuda else self._in_background
            return self._group._run(job, overlaps, used=bucket.tensors)
        self._group._run(bucket.share_flags)
        buffer = bucket.gradients.detach()
        is_last = number == len(self.buckets) - 1
        return _call_hook(self._hook, GradBucket(number, is_last, buffer, bucket.parameters))

    @no_grad()
    def match_pass(self) -> None:
        """Take part with zeros in the backward pass of the other ranks."""
        works = []
        for number, bucket in enumerate(self.buckets):
            blank = Bucket(bucket.parameters, self._as_views, self._hook is not None)
            blank.close_with_zeros()
            works.append(self._reduce(number, blank))
        for work in filter(None, works):
            work.wait()

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        """Synchronise the next backward pass. Libraries call this to run one inside `forward`."""
        self.arm(outputs, syncs=True)

    def _rebuild_buckets(self) -> bool:
        """Libraries call this with `prepare_for_backward`. The buckets keep their order."""
        return False

    @no_grad()
    def _finish(self) -> None:
        self._send(all_of_them=True)
        sent, self._sent = self._sent or [], None
        for bucket, work in zip(self.buckets, sent, strict=True):
            if work is not None:
                work.wait()
            bucket.copy_back()
