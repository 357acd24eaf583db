"""Filling, copying and rearranging."""

from __future__ import annotations

from typing import Any

from rillflow._backends.cuda.buffers import Buffer
from rillflow._backends.cuda.commands import CommandList
from rillflow._backends.cuda.mapping import assign
from rillflow._backends.cuda.registry import builder
from rillflow._core.spec import Spec, stride_order
from rillflow._ops.shape.conversion import copy_p


@builder(copy_p)
def _copy(commands: CommandList, out: Spec, x: Buffer, **attrs: Any) -> Buffer:
    return assign(commands, commands.empty(out.shape, out.dtype, stride_order(out.strides)), x)
