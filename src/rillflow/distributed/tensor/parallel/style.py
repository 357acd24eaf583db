"""Ways to shard a layer, and to convert what goes in and comes out of it."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from rillflow._core.annotations import Tensor
from rillflow._core.checks import describe
from rillflow.distributed.device_mesh import DeviceMesh
from rillflow.distributed.tensor._api import DTensor, as_dtensor, is_on_mesh
from rillflow.distributed.tensor._distribute import distribute_module, distribute_parameter
from rillflow.distributed.tensor.placement_types import Placement, Replicate, Shard
from rillflow.nn import Embedding, Linear, Module

__all__ = [
    "ColwiseParallel", "ParallelStyle", "PrepareModuleInput", "PrepareModuleInputOutput",
    "PrepareModuleOutput", "RowwiseParallel", "SequenceParallel",
]  # fmt: skip

Layouts: TypeAlias = Placement | Sequence[Placement | None] | None


def _converted(
    value: Any,
    mesh: DeviceMesh,
    held: Placement | None,
    wanted: Placement | None,
    to_local: bool = False,
) -> Any:
    """A `DTensor` as `wanted`. A plain tensor is taken as a shard of one that lies as `held`."""
    if held is None:
        return value
    if not isinstance(value, Tensor):
        raise TypeError(f"a value with a layout must be a tensor, not {describe(value)}")
    tensor = as_dtensor(value) if is_on_mesh(value) else DTensor.from_local(value, mesh, [held])
    tensor = tensor if wanted is None else tensor.redistribute(placements=[wanted])
    return tensor.to_local() if to_local else tensor


def _listed(layouts: Layouts) -> tuple[Placement | None, ...]:
    return (layouts,) if isinstance(layouts, Placement) else tuple(layouts or ())


def _check_count(name: str, layouts: Sequence[Any], values: Sequence[Any], what: str) -> None:
    if len(layouts) != len(values):
        raise ValueError(
            f"{name} must have an entry for each of the {len(values)} {what}, got {len(layouts)}"
        )


class ParallelStyle(abc.ABC):
    """What `parallelize_module` does to a module. A subclass defines `_apply(module, mesh)`."""

    src_data_rank: int | None = 0

    @abc.abstractmethod
    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module: ...

    def __repr__(self) -> str:
        settings = (f"{k}={x}" for k, x in vars(self).items() if k != "src_data_rank")
        return f"{type(self).__name__}({', '.join(settings)})"


class _ShardedLayer(ParallelStyle):
    """Libraries override these methods in their own styles, so they have PyTorch's names."""

    input_layouts: tuple[Placement, ...]
    output_layouts: tuple[Placement, ...]
    use_local_output: bool

    @staticmethod
    def _prepare_input_fn(
        input_layouts: Any, desired_input_layouts: Any, mod: Module, inputs: Any, device_mesh: Any
    ) -> Any:
        first = _converted(inputs[0], device_mesh, input_layouts[0], desired_input_layouts[0])
        return (first, *inputs[1:])

    @staticmethod
    def _prepare_output_fn(
        output_layouts: Any, use_local_output: bool, mod: Module, outputs: Any, device_mesh: Any
    ) -> Any:
        return _converted(outputs, device_mesh, Replicate(), output_layouts[0], use_local_output)

    @abc.abstractmethod
    def _partition_linear_fn(self, name: str, module: Module, device_mesh: DeviceMesh) -> None: ...

    @abc.abstractmethod
    def _partition_embedding_fn(
        self, name: str, module: Module, device_mesh: DeviceMesh
    ) -> None: ...

    def _shard(self, module: Module, mesh: DeviceMesh, weight: Placement, rest: Placement) -> None:
        for name in list(module._parameters):
            placement = weight if name == "weight" else rest
            distribute_parameter(module, name, mesh, [placement], self.src_data_rank)

    def _desired_inputs(self, module: Module) -> tuple[Placement, ...]:
        return (Replicate(),)

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        if not isinstance(module, Linear | Embedding):
            raise NotImplementedError(
                f"{type(self).__name__} shards a Linear or an Embedding, not {describe(module)}"
            )
        is_linear = isinstance(module, Linear)
        return distribute_module(
            module,
            device_mesh,
            self._partition_linear_fn if is_linear else self._partition_embedding_fn,
            functools.partial(
                self._prepare_input_fn, self.input_layouts, self._desired_inputs(module)
            ),
            functools.partial(self._prepare_output_fn, self.output_layouts, self.use_local_output),
        )


class ColwiseParallel(_ShardedLayer):
    """Shards a `Linear` or an `Embedding` by its output features.

    By default its input is replicated, and its output is this rank's slice of the features.
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        self.input_layouts = (input_layouts or Replicate(),)
        self.output_layouts = (output_layouts or Shard(-1),)
        self.desired_input_layouts: tuple[Placement, ...] = (Replicate(),)
        self.use_local_output = use_local_output

    def _desired_inputs(self, module: Module) -> tuple[Placement, ...]:
        return self.desired_input_layouts

    def _partition_linear_fn(self, name: str, module: Module, device_mesh: DeviceMesh) -> None:
        self._shard(module, device_mesh, Shard(0), Shard(0))

    def _partition_embedding_fn(self, name: str, module: Module, device_mesh: DeviceMesh) -> None:
        self._shard(module, device_mesh, Shard(1), Shard(1))


class RowwiseParallel(_ShardedLayer):
    """Shards a `Linear` by its input features, or an `Embedding` by its rows.

    By default its input is this rank's slice of the features, and its output is replicated. An
    `Embedding` needs `input_layouts=Replicate()` if each rank has all the indices.
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        self.input_layouts = (input_layouts or Shard(-1),)
        self.output_layouts = (output_layouts or Replicate(),)
        self.use_local_output = use_local_output

    def _desired_inputs(self, module: Module) -> tuple[Placement, ...]:
        self.desired_input_layouts = (Shard(-1) if isinstance(module, Linear) else Replicate(),)
        return self.desired_input_layouts

    def _partition_linear_fn(self, name: str, module: Module, device_mesh: DeviceMesh) -> None:
        self._shard(module, device_mesh, Shard(1), Replicate())

    def _partition_embedding_fn(self, name: str, module: Module, device_mesh: DeviceMesh) -> None:
        self._shard(module, device_mesh, Shard(0), Shard(0))


class SequenceParallel(ParallelStyle):
    """Replicates a layer such as a norm or a dropout, and runs it on a slice of the sequence."""

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = False) -> None:
        self.sequence_sharding, self.use_local_output = (Shard(sequence_dim),), use_local_output

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        (split,), to_local = self.sequence_sharding, self.use_local_output

        def replicate(name: str, part: Module, mesh: DeviceMesh) -> None:
            for key in list(part._parameters):
                distribute_parameter(part, key, mesh, None, self.src_data_rank)

        return distribute_module(
            module,
            device_mesh,
            replicate,
            lambda _, inputs, mesh: (_converted(inputs[0], mesh, split, split), *inputs[1:]),
            lambda _, output, mesh: _converted(output, mesh, split, split, to_local),
        )


class PrepareModuleInput(ParallelStyle):
    """Makes DTensors of a module's inputs, which lie as `input_layouts`, and redistributes them.

    A layout of None leaves its argument alone. The `kwarg` forms do the same for keywords.
    """

    def __init__(
        self,
        *,
        input_layouts: Layouts = None,
        desired_input_layouts: Layouts = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        use_local_output: bool = False,
    ) -> None:
        self.input_layouts = _listed(input_layouts)
        self.desired_input_layouts = _listed(desired_input_layouts)
        self.input_kwarg_layouts = dict(input_kwarg_layouts or {})
        self.desired_input_kwarg_layouts = dict(desired_input_kwarg_layouts or {})
        self.use_local_output = use_local_output
        _check_count(
            "desired_input_layouts", self.desired_input_layouts, self.input_layouts, "input_layouts"
        )

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        def convert(value: Any, held: Placement | None, wanted: Placement | None) -> Any:
            return _converted(value, device_mesh, held, wanted, self.use_local_output)

        def prepare(_: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if self.input_layouts:
                _check_count("input_layouts", self.input_layouts, args, "arguments")
                args = tuple(map(convert, args, self.input_layouts, self.desired_input_layouts))
            held, wanted = self.input_kwarg_layouts, self.desired_input_kwarg_layouts
            return args, {k: convert(x, held.get(k), wanted.get(k)) for k, x in kwargs.items()}

        module.register_forward_pre_hook(prepare, with_kwargs=True)
        return module


class PrepareModuleOutput(ParallelStyle):
    """Makes DTensors of a module's outputs, which lie as `output_layouts`, and redistributes them.

    A layout of None leaves its output alone.
    """

    def __init__(
        self,
        *,
        output_layouts: Layouts,
        desired_output_layouts: Layouts,
        use_local_output: bool = True,
    ) -> None:
        self.output_layouts = _listed(output_layouts)
        self.desired_output_layouts = wanted = _listed(desired_output_layouts)
        self.use_local_output = use_local_output
        _check_count("desired_output_layouts", wanted, self.output_layouts, "output_layouts")

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        def prepare(_: Module, args: Any, output: Any) -> Any:
            outputs = output if isinstance(output, tuple) else (output,)
            _check_count("output_layouts", self.output_layouts, outputs, "outputs")
            triples = zip(outputs, self.output_layouts, self.desired_output_layouts, strict=True)
            made = [_converted(x, device_mesh, a, b, self.use_local_output) for x, a, b in triples]
            return made[0] if len(made) == 1 else tuple(made)

        module.register_forward_hook(prepare)
        return module


class PrepareModuleInputOutput(ParallelStyle):
    """`PrepareModuleInput` and `PrepareModuleOutput` on one module."""

    def __init__(
        self,
        *,
        input_layouts: Layouts = None,
        desired_input_layouts: Layouts = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        use_local_input: bool = False,
        output_layouts: Layouts,
        desired_output_layouts: Layouts,
        use_local_output: bool = True,
    ) -> None:
        self.prepare_module_input = PrepareModuleInput(
            input_layouts=input_layouts,
            desired_input_layouts=desired_input_layouts,
            input_kwarg_layouts=input_kwarg_layouts,
            desired_input_kwarg_layouts=desired_input_kwarg_layouts,
            use_local_output=use_local_input,
        )
        self.prepare_module_output = PrepareModuleOutput(
            output_layouts=output_layouts,
            desired_output_layouts=desired_output_layouts,
            use_local_output=use_local_output,
        )

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        self.prepare_module_input._apply(module, device_mesh)
        return self.prepare_module_output._apply(module, device_mesh)
