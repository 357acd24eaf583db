"""Where PyTorch and OneFlow disagree under one name, and whose behaviour this process gets.

Under the import aliases, the first of their names that a program imports picks the column. A
program that imports only `rillflow` gets what the manual says.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass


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
    graph_writes_inputs: bool
    """Whether a write to an input of `nn.Graph` reaches the caller's tensor."""


# fmt: off
_TABLE = {
    "package":                ("rillflow", "torch",       "oneflow"),
    "prefixes_ddp_keys":      (False,      True,          False),
    "draws_as_pytorch":       (False,      True,          False),
    "pretrained_from":        ("timm",     "torchvision", "flowvision"),
    "tensor_copies_array":    (False,      False,         True),
    "rmsprop_eps_under_root": (False,      False,         True),
    "sgd_dampens_first_step": (False,      False,         True),
    "graph_writes_inputs":    (True,       True,          False),
}
# fmt: on

DIALECTS = {
    column[0]: Dialect(**dict(zip(_TABLE, column, strict=True)))
    for column in zip(*_TABLE.values(), strict=True)
}
_current = DIALECTS["rillflow"]


def current() -> Dialect:
    return _current


def select(package: str) -> None:
    """Give the whole process the dialect of `rillflow`, `torch` or `oneflow`."""
    global _current
    _current = DIALECTS[package]


@contextlib.contextmanager
def selected(package: str) -> Iterator[None]:
    before = _current
    select(package)
    try:
        yield
    finally:
        select(before.package)
