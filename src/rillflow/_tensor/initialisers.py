"""The functions of `nn.init` that OneFlow has as methods too."""

from __future__ import annotations

from typing import Any

from rillflow import _lazy
from rillflow._core.annotations import Tensor
from rillflow._core.dispatch.operator import METHOD, operator


def _publish(name: str) -> None:
    initialise = _lazy.function("rillflow.nn.init", name)

    def method(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return initialise(input, *args, **kwargs)

    method.__doc__ = f"`nn.init.{name}` of this tensor."
    operator(METHOD, name=name, planned=False)(method)


for _name in (
    "kaiming_normal_", "kaiming_uniform_", "orthogonal_", "trunc_normal_", "xavier_normal_",
    "xavier_uniform_",
):  # fmt: skip
    _publish(_name)
