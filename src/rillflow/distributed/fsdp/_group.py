"""The parameters that one `fully_shard` call manages, and when they are gathered and reduced.

A module's parameters are gathered as its forward pass begins, and again when a backward pass
reaches its outputs. Backward runs nodes from the latest to the earliest. So once it reaches
outputs that are older than a module's forward pass, that module's gradients are complete: they are
reduced then, before anything more is gathered, or else at the end of the pass.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rillflow._comm.process_group import communicator_of
from rillflow._core.annotations import DType, Tensor
from rillflow._core.autograd.graph import Node, now
from rillflow._core.dispatch.overrides import DisableTorchFunctionSubclass
from rillflow._core.modes import modes, switched
from rillflow._core.pytree import tree_map
from rillflow.distributed.device_mesh import DeviceMesh
from rillflow.distributed.fsdp import _saved
from rillflow.distributed.fsdp._parameter import Gathered
from rillflow.distributed.fsdp._policies import MixedPrecisionPolicy
from rillflow.distributed.tensor import DTensor
from rillflow.nn import Module

_in_backward: weakref.WeakKeyDictionary[Any, dict[Group, int]] = weakref.WeakKeyDictionary()
"""For each backward pass, the groups that it is in, with the start of their forward passes."""


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _tensors([getattr(value, x.name, None) for x in dataclasses.fields(value)])


def _cast(value: Any, dtype: DType | None) -> Any:
    def needs_it(x: Tensor) -> bool:
        return x.dtype.is_floating_point and x.dtype is not dtype

    def cast(x: Any) -> Any:
        if dtype is None or not any(map(needs_it, _tensors(x))):
            return x
        if isinstance(x, Tensor):
            return x.to(dtype)
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            names = (field.name for field in dataclasses.fields(x) if field.init)
            return dataclasses.replace(x, **{k: _cast(getattr(x, k), dtype) for k in names})
        return x

    return tree_map(cast, value) if dtype and any(map(needs_it, _tensors(value))) else value


def _finish_since(groups: dict[Group, int], sequence: int) -> None:
    for group, start in reversed(list(groups.items())):
        if start > sequence:
            del groups[group]
            group.after_backward()


class Group:
    """`slots` are the places of its parameters: each a module and a name."""

    def __init__(
        self,
        slots: list[tuple[Module, str]],
        mesh: DeviceMesh,
        policy: MixedPrecisionPolicy,
        reshards_after_forward: bool | None,
    ) -> None:
        self.slots, self.mesh, self.policy = slots, mesh, policy
        self.reshards_after_forward = reshards_after_forward
        self.is_root = self.syncs = self.reshards_after_backward = True
        self.divisor: float = mesh.size()
        self._parameters: dict[Tensor, Gathered] = {}  # By their shards.
        self.inner: list[Group] = []
        """Those of the sharded modules inside this one."""
        self._starts: list[int] = []
        self._is_in_backward = self._is_unfinished = False

    def __reduce__(self) -> Any:
        raise TypeError("a sharded module cannot be copied or pickled; use its state dict")

    def _held(self) -> Iterator[tuple[Module, str, Tensor]]:
        for module, name in self.slots:
            if (parameter := module._parameters.get(name)) is not None:
                yield module, name, parameter

    def unshard(self) -> None:
        """Put the whole parameters in their modules.

        The shards are read from there each time, since loading or tying may have replaced them.
        """
        known, self._parameters, self._is_unfinished = self._parameters, {}, True
        shards_of = {one.leaf: shards for shards, one in known.items()}
        with DisableTorchFunctionSubclass(), switched(grad=False, autocast=None):
            try:
                for module, name, held in self._held():
                    shards = shards_of.get(held, held)
                    self._check(module, name, shards)
                    one = known.get(shards) or Gathered(shards, self.mesh, self.policy, self._enter)
                    known[shards] = self._parameters[shards] = one
                    module._parameters[name] = one.gather()
            except BaseException:
                self._parameters = known
                self.reshard()
                raise

    def _check(self, module: Module, name: str, shards: Tensor) -> None:
        where = f"fully_shard: {type(module).__name__}.{name}"
        if not isinstance(shards, DTensor):
            raise RuntimeError(
                f"{where} was replaced by a plain tensor; load whole tensors with"
                " set_model_state_dict, or distribute_tensor them"
            )
        if shards.is_meta:
            raise RuntimeError(
                f"{where} is on the meta device; call to_empty() and initialise it, or"
                " load a state dict with assign=True"
            )

    def reshard(self) -> None:
        """Put the shards back in their modules, and free the whole parameters."""
        shards_of = {one.leaf: shards for shards, one in self._parameters.items()}
        for module, name, held in self._held():
            module._parameters[name] = shards_of.get(held, held)
        for one in self._parameters.values():
            one.free()

    def before_forward(self, module: Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._starts.append(now())
        if self._is_in_backward and modes.backward is None:  # That pass ended in an error.
            self._is_in_backward = False
            for one in self._parameters.values():
                one.grad = None
        self.unshard()
        if self.is_root and self.mesh.device_type != "cpu":
            args, kwargs = tree_map(self._on_device, (args, kwargs))
        dtype = self.policy.param_dtype if self.policy.cast_forward_inputs else None
        return _cast(args, dtype), _cast(kwargs, dtype)

    def _on_device(self, value: Any) -> Any:
        return value.to(self.mesh._device) if isinstance(value, Tensor) and value.is_cpu else value

    def after_forward(self, module: Module, args: Any, output: Any) -> Any:
        if not self._starts:  # An earlier hook raised.
            return output
        start = self._starts.pop()
        output = _cast(output, self.policy.output_dtype)
        made = (x.grad_fn for x in _tensors(output))
        nodes = list(dict.fromkeys(x for x in made if x is not None and x.sequence > start))
        for node in nodes:
            node.register_prehook(functools.partial(self._before_backward, start, node.sequence))
        wanted = self.reshards_after_forward
        is_needed = self._starts or self._is_in_backward  # A checkpoint may have run it again.
        if (not self.is_root if wanted is None else wanted) and not is_needed:
            self._forget(nodes, start)
            self.reshard()
        return output

    def _forget(self, nodes: list[Node], start: int) -> None:
        by_storage = {one.leaf._storage: one for one in self._parameters.values()}
        _saved.forget(nodes, start, by_storage, self._regather)

    def _regather(self) -> None:
        self._enter()
        self.unshard()

    def _enter(self, start: int = 1) -> None:
        """Note that the running backward pass is in this module, and must finish it."""
        if self._is_in_backward or (running := modes.backward) is None:
            return
        if (groups := _in_backward.get(running)) is None:
            groups = _in_backward[running] = {}
            running.finishers.append(functools.partial(_finish_since, groups, 0))
        groups[self], self._is_in_backward = start, True

    def _before_backward(self, start: int, sequence: int, grads: object) -> None:
        _finish_since(_in_backward.get(modes.backward, {}), sequence)
        self._enter(start)
        self.unshard()

    def _finish_inner(self) -> None:
        """A module that this pass missed may be gathered, or have gradients of earlier passes."""
        for group in self.inner:
            if group._is_unfinished and not group._is_in_backward:
                group.after_backward()
            group._finish_inner()

    def after_backward(self) -> None:
        if self.is_root:
            self._finish_inner()
        self._is_in_backward = False
        self._is_unfinished = not (self.syncs and self.reshards_after_backward)
        if self.reshards_after_backward:
            self.reshard()
        parameters = [one for one in self._parameters.values() if one.shards.requires_grad]
        if not (self.syncs and parameters):
            return
        # The ranks may have used different parameters.
        used = np.array([one.grad is not None for one in parameters], np.int32)
        communicator_of(tuple(sorted(self.mesh._key[1]))).reduce(used, name="fully_shard")
        with switched(grad=False, autocast=None):
            for one, count in zip(parameters, used, strict=True):
                if count:
                    one.reduce(self.divisor)

    def around(self, module: Module, method: Callable[..., Any]) -> Callable[..., Any]:
        """A method that runs as the module's `forward` does."""

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            output = None
            try:
                args, kwargs = self.before_forward(module, args, kwargs)
                output = method(*args, **kwargs)
            finally:
                output = self.after_forward(module, args, output)
            return output

        return wrapped
