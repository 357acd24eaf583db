"""Where PyTorch and OneFlow disagree under one name, and whose behaviour this process gets.

Under the import aliases, the name that a program imports picks the column. A program that imports
only `rillflow` gets what the manual says.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, SupportsIndex


@dataclass(frozen=True)
class Dialect:
    package: str
    """The package's name in `str(dtype)`, `type()`, `__module__` and messages."""
    prefixes_ddp_keys: bool
    """Whether the keys of `DistributedDataParallel`'s state dict start with `module.`."""
    draws_as_pytorch: bool
    """Whether a seed gives PyTorch's values on the CPU, or Philox's."""
    pretrained_from: str
    """Whose weights `pretrained=True` means."""
    tensor_copies_array: bool
    """Whether `Tensor(ndarray)` copies an array that it could share."""
    rmsprop_eps_under_root: bool
    """Whether RMSprop divides by `sqrt(v + eps)`, or by `sqrt(v) + eps`."""
    sgd_dampens_first_step: bool
    """Whether dampening applies to the gradient that starts the momentum."""
    sgd_ascends_decay: bool
    """Whether, with momentum, `maximize` turns the weight decay round along with the gradient."""
    warms_up_from_zero: bool
    """Whether `LinearLR` takes a `start_factor` of 0."""
    steps_nested_schedules: bool
    """Whether a combined schedule that opens a `SequentialLR` starts at its epoch 1, or at 0."""
    graph_writes_inputs: bool
    """Whether a write to an input of `nn.Graph` reaches the caller's tensor."""
    graph_steps_schedule: bool
    """Whether `nn.Graph` steps the schedule that it is given, or a copy of its own."""
    graph_scales_rates: bool
    """Whether `nn.Graph` multiplies a group's rate by its `lr_scale`, which timm's schedules do."""
    zero_splits_parameters: bool
    """Whether ZeRO leaves the parameters split at every stage, or only at stage 3."""
    type_as_takes_sbp: bool
    """Whether `type_as` gives the other tensor's sbp, taking a local tensor as a shard."""
    shares_sent_tensors: bool
    """Whether `multiprocessing` moves a tensor that it sends to shared memory, or copies it."""
    saves_through_links: bool
    """Whether saving to a file changes what its other hard links hold."""
    lists_as_torchvision: bool
    """Whether `ImageFolder` has exactly torchvision's samples, on which seeded splits depend."""
    adds_stored_entries: bool
    """Whether loading a sharded checkpoint adds the entries that a dict lacks."""
    has_oneflow_forms: bool
    """Whether OneFlow's `_C` and its top-level names exist, and `ONEFLOW_ENABLE_NHWC` counts."""
    has_oneflow_order: bool
    """Whether arguments have OneFlow's order and defaults, and `real` and `imag` can be called."""
    converts_operands: bool
    """Whether arrays, narrow class numbers and masks of any dtype are taken where OneFlow does."""
    has_oneflow_optimizers: bool
    """Whether groups are `ParamGroup`s, and an optimizer may have no parameters."""
    has_oneflow_autograd: bool
    """Whether any tensor can be deep-copied, and a complex scalar implies its gradient."""
    takes_number_first: bool
    """Whether comparisons, `fmod` and `copysign` take a number as `input`."""
    gpu_follows_rank: bool
    """Whether "cuda" starts as the GPU of a process's local rank, or as the first."""
    numpy_copies_from_gpu: bool
    """Whether `numpy()` copies a local tensor from a GPU, or needs `force` for that."""


# fmt: off
_TABLE = {
    "package":                ("rillflow", "torch",       "oneflow"),
    "prefixes_ddp_keys":      (False,      True,          False),
    "draws_as_pytorch":       (False,      True,          False),
    "pretrained_from":        ("timm",     "torchvision", "flowvision"),
    "has_oneflow_forms":      (True,       False,         True),
    "has_oneflow_order":      (False,      False,         True),
    "converts_operands":      (False,      False,         True),
    "has_oneflow_optimizers": (False,      False,         True),
    "has_oneflow_autograd":   (False,      False,         True),
    "tensor_copies_array":    (False,      False,         True),
    "rmsprop_eps_under_root": (False,      False,         True),
    "sgd_dampens_first_step": (False,      False,         True),
    "sgd_ascends_decay":      (False,      False,         True),
    "warms_up_from_zero":     (False,      False,         True),
    "steps_nested_schedules": (False,      True,          False),
    "graph_writes_inputs":    (True,       True,          False),
    "graph_steps_schedule":   (True,       True,          False),
    "graph_scales_rates":     (True,       False,         True),
    "zero_splits_parameters": (False,      False,         True),
    "type_as_takes_sbp":      (False,      False,         True),
    "shares_sent_tensors":    (False,      True,          False),
    "saves_through_links":    (False,      True,          True),
    "lists_as_torchvision":   (False,      True,          False),
    "adds_stored_entries":    (True,       False,         True),
    "takes_number_first":     (False,      False,         True),
    "gpu_follows_rank":       (False,      False,         True),
    "numpy_copies_from_gpu":  (False,      False,         True),
}
# fmt: on

DIALECTS = {
    column[0]: Dialect(**dict(zip(_TABLE, column, strict=True)))
    for column in zip(*_TABLE.values(), strict=True)
}
VARIABLE = "RILLFLOW_MOCK_TORCH_DIALECT"  # The aliases set it for child processes.


def _at_start() -> Dialect:
    """A worker of joblib may never import an alias, since pickles name rillflow's modules."""
    process = sys.modules.get("multiprocessing.process")
    is_worker = process and process.current_process().name.startswith("LokyProcess")
    return DIALECTS.get(os.environ.get(VARIABLE, "") if is_worker else "", DIALECTS["rillflow"])


_current = _at_start()
on_change: list[Callable[[], None]] = []


def current() -> Dialect:
    return _current


def select(package: str) -> None:
    """Give the whole process the dialect of `rillflow`, `torch` or `oneflow`."""
    global _current
    _current = DIALECTS[package]
    for listener in on_change:
        listener()


@contextlib.contextmanager
def selected(package: str) -> Iterator[None]:
    before = _current
    select(package)
    try:
        yield
    finally:
        select(before.package)


def qualified(name: str) -> str:
    """A public name as the program would spell it, such as `torch.float32`."""
    return f"{_current.package}.{name}"


class ModuleName(str):
    """A `__module__` that reads as PyTorch's or OneFlow's, while pickles still name rillflow's."""

    own: str

    def __new__(cls, shown: str, own: str) -> Self:
        name = super().__new__(cls, shown)
        name.own = own
        return name

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # From protocol 4 on, a class is stored as its `__module__` and its name, both pickled.
        if int(protocol) >= 4:
            return _importable_name, (str(self), self.own)
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> str:
        return str(self)


def _importable_name(shown: str, own: str) -> str:
    """Whichever leads to rillflow in this process. Stored pickles name this function."""
    package = getattr(sys.modules.get(shown.partition(".")[0]), "__name__", "")
    return shown if package.partition(".")[0] == "rillflow" else own


def own_module(value: Any) -> str:
    """The `__module__` that a class or a function has without the aliases."""
    name = value.__module__
    return name.own if isinstance(name, ModuleName) else name
