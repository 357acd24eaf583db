"""Automatic differentiation, to any order."""

from typing import Any as _Any

from rillflow import _lazy
from rillflow._core import dialect as _dialect
from rillflow._core import modes as _modes
from rillflow._tensor.gradients import backward, grad
from rillflow.autograd import forward_ad, functional, graph
from rillflow.autograd.anomaly_mode import detect_anomaly, set_detect_anomaly
from rillflow.autograd.function import Function
from rillflow.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from rillflow.autograd.gradcheck import gradcheck, gradgradcheck
from rillflow.autograd.variable import Variable

__all__ = [
    "Function", "Variable", "backward", "detect_anomaly", "enable_grad", "forward_ad", "functional",
    "grad", "gradcheck", "gradgradcheck", "graph", "inference_mode", "no_grad", "profiler",
    "set_detect_anomaly", "set_grad_enabled",
]  # fmt: skip


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> _Any:
    """The profiler, and the names that OneFlow has here too, and PyTorch does not."""
    if name == "profiler":
        return _lazy.module(f"{__name__}.profiler")
    if _dialect.current().has_oneflow_forms:
        if name in ("hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"):
            return getattr(functional, name)
        if name == "is_grad_enabled":
            return _modes.is_grad_enabled
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
