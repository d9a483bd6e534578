"""Automatic differentiation, under the names of `torch.autograd`."""

from tilegrad.eager._core.context import (
    detect_anomaly,
    enable_grad,
    no_grad,
    set_detect_anomaly,
    set_grad_enabled,
)
from tilegrad.eager.autograd import function, profiler
from tilegrad.eager.autograd._gradients import backward, grad
from tilegrad.eager.autograd.function import Function
from tilegrad.eager.autograd.gradcheck import gradcheck, gradgradcheck

__all__ = [
    "Function",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "function",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "no_grad",
    "profiler",
    "set_detect_anomaly",
    "set_grad_enabled",
]
