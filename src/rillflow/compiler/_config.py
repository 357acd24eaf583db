"""The settings of a graph, and of the modules in it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from rillflow._core.annotations import DType
from rillflow._core.checks import (
    as_int,
    as_number,
    check_choice,
    check_not_negative,
    check_positive,
    describe,
)
from rillflow._core.dispatch.autocast import Precisions
from rillflow._core.dtype import bfloat16, float16
from rillflow._core.tensor import Tensor
from rillflow._distributed.placement import Placement
from rillflow.nn.modules.module import Module

_ORDERS = ("MemoryFirst", "SpeedFirst", "OverlapCpuGpu", "DelayShortGpu", "Disable")
MEMORY_PRICES = {
    "AdaptiveMemory": 0.0, "Disable": 0.0, "SlightMemoryDown": 0.4, "ModerateMemoryDown": 4.3,
    "HeavyMemoryDown": 11.0,
}  # fmt: skip
"""How many bytes of transfer a byte of a rank's memory is worth."""


def _amount(name: str, value: Any) -> float:
    if isinstance(number := as_number(name, value), complex) or not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")
    return float(number)


def _hint(what: str) -> Callable[..., None]:
    def accept(self: GraphConfig, mode: Any = True) -> None:
        pass

    accept.__doc__ = f"A speed hint that does nothing: {what}."
    return accept


class GraphConfig:
    """A graph's `config`. A change takes effect at the next call, which compiles again."""

    training = False
    """Whether the graph has an optimizer."""

    _is_auto_parallel, _obeys_user_sbp = False, True
    _work_price, _wait_price, _search_seconds = 0.05, 16500.0, 20.0
    _memory_mode = "AdaptiveMemory"
    _memory_budget: float | None = None

    def __init__(self) -> None:
        self._low_precision: DType | None = None
        self._micro_batches = 1
        self._zero_stage, self._smallest_shard = 0, 0

    def enable_amp(self, mode: bool = True, *, dtype: DType = float16) -> None:
        """Run `build` under autocast. With float16, also give the graph a `GradScaler`."""
        check_choice("enable_amp: dtype", dtype, (float16, bfloat16))
        self._low_precision = dtype if mode else None

    @property
    def _autocast(self) -> Precisions | None:
        dtype = self._low_precision
        return None if dtype is None else Precisions(dtype, dtype)

    def set_gradient_accumulation_steps(self, value: int) -> None:
        """Cut each call's batch into this many, along dimension 0, and average their gradients.

        The results are joined along dimension 0; those that are 0-d are stacked.
        """
        name = "set_gradient_accumulation_steps: value"
        check_positive(name, count := as_int(name, value), ValueError)
        self._micro_batches = count

    def enable_zero(
        self,
        mode: bool = True,
        *,
        stage: int = 2,
        shard_min_size: int = 1024,
        shard_restore_level: int = 1,
    ) -> None:
        """Shard the training state of broadcast parameters among the ranks (ZeRO).

        Stage 1 splits the optimizer's state, 2 also the gradients, and 3 also the parameters. No
        shard has fewer than `shard_min_size` elements. `shard_restore_level` is only a hint.
        """
        check_choice("enable_zero: stage", stage, (1, 2, 3))
        check_not_negative("enable_zero: shard_min_size", shard_min_size, ValueError)
        self._zero_stage, self._smallest_shard = stage if mode else 0, shard_min_size

    def enable_straighten_algorithm(self, mode: str = "MemoryFirst") -> None:
        """A speed hint that does nothing: updates always run as early as they can."""
        check_choice("enable_straighten_algorithm: mode", mode, _ORDERS)

    def set_outputs_buffer_size(self, value: int = 2) -> None:
        """A speed hint that does nothing: each call's results have memory of their own."""

    allow_fuse_add_to_output = allow_fuse_cast_scale = _hint("fusion is always on")
    allow_fuse_model_update_ops = enable_fused_model_update_cast = allow_fuse_add_to_output
    enable_multi_tensor_update = allow_fuse_add_to_output
    enable_compress_memory = _hint("memory is always planned")
    enable_choose_best_memory_allocation = enable_compress_memory
    enable_cudnn_conv_heuristic_search_algo = _hint("no convolution algorithm is searched for")
    enable_auto_parallel_trunk_algo = _hint("ranks wait for every transfer, so none is discounted")
    enable_auto_parallel_sbp_collector = _hint("a tensor's uses always share its conversion")

    def enable_auto_parallel(self, mode: bool = True) -> None:
        """Choose the sbp of every operator and parameter together, for the least cost.

        The first call moves the parameters. Placements, and the arguments' sbp, stay as they are.
        """
        self._is_auto_parallel = bool(mode)

    def enable_auto_parallel_ignore_user_sbp_config(self, mode: bool = True) -> None:
        """Let automatic parallelism overrule the sbp that `build` passes to `to_global`."""
        self._obeys_user_sbp = not mode

    def set_auto_parallel_computation_cost_ratio(self, ratio: float) -> None:
        """How many bytes of transfer one arithmetic operation is worth. At first 0.05."""
        self._work_price = _amount("set_auto_parallel_computation_cost_ratio: ratio", ratio)

    def set_auto_parallel_wait_time(self, cost: float) -> None:
        """How many bytes the wait for one transfer is worth. At first 16,500."""
        self._wait_price = _amount("set_auto_parallel_wait_time: cost", cost)

    def set_auto_parallel_memory_budget(self, size: float | None) -> None:
        """The most bytes that a plan may keep on a rank. With None, see `enable_auto_memory`."""
        name = "set_auto_parallel_memory_budget: size"
        self._memory_budget = None if size is None else _amount(name, size)

    def set_auto_parallel_time_limit(self, seconds: float) -> None:
        """How long the search may take, before it settles for its best plan so far. At first 20."""
        self._search_seconds = _amount("set_auto_parallel_time_limit: seconds", seconds)

    def enable_auto_memory(self, mode: str = "AdaptiveMemory") -> None:
        """How automatic parallelism weighs memory.

        "AdaptiveMemory" keeps within a rank's share of the machine's. "SlightMemoryDown",
        "ModerateMemoryDown" and "HeavyMemoryDown" put a rising price on it, and "Disable" none.
        """
        check_choice("enable_auto_memory: mode", mode, tuple(MEMORY_PRICES))
        self._memory_mode = mode


class GraphModule:
    """How a module runs inside graphs. `module.to(GraphModule)` gives it."""

    _known: ClassVar[weakref.WeakKeyDictionary[Module, GraphModule]] = weakref.WeakKeyDictionary()

    activation_checkpointing = False
    """Whether backward computes the module's activations again, instead of keeping them."""

    stage_id: int | None = None
    stage_placement: Placement | None = None

    @classmethod
    def _of_module(cls, module: Module) -> GraphModule:
        return cls._known.setdefault(module, cls())

    def set_stage(self, stage_id: int | None = None, placement: Placement | None = None) -> None:
        """Make the module a pipeline's stage, counted from 0. Its inputs move to `placement`."""
        _check_stage(stage_id, placement)
        self.stage_id, self.stage_placement = stage_id, placement


class GraphTensor:
    """How a parameter or a buffer is used inside graphs. `tensor.to(GraphTensor)` gives it."""

    @classmethod
    def _of_tensor(cls, tensor: Tensor) -> GraphTensor:
        return cls()

    def set_stage(self, stage_id: int | None = None, placement: Placement | None = None) -> None:
        """A speed hint that does nothing: a tensor belongs to the stage on its own placement."""
        _check_stage(stage_id, placement)


def _check_stage(stage_id: int | None, placement: Placement | None) -> None:
    if stage_id is not None:
        name = "set_stage: stage_id"
        check_not_negative(name, as_int(name, stage_id), ValueError)
    if not isinstance(placement, Placement | None):
        raise TypeError(f"set_stage: placement must be a placement, not {describe(placement)}")
