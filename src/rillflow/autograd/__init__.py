"""Automatic differentiation, to any order."""

from rillflow._tensor.gradients import backward, grad
from rillflow.autograd import forward_ad, functional, graph, profiler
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
