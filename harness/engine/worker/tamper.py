"""Notices a solution that replaces a clock, or arranges for code of its own to run after the clock has stopped."""

import time
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from harness.engine.device import base, cuda, driver, trace
from harness.engine.worker import single_calls

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime")
_HARNESS = (base, base.Device, cuda, cuda.CudaDevice, driver, trace, trace.Tracer, single_calls.SingleCalls)
_WATCHED: list[tuple[Any, str]] = [
    *((time, clock + unit) for clock in _CLOCKS for unit in ("", "_ns")),
    *((torch.cuda, name) for name in ("Event", "synchronize", "_sleep")),
    *((torch.cuda.Event, name) for name in ("elapsed_time", "record", "synchronize")),
    *((torch.Tensor, name) for name in ("copy_", "detach", "sum", "view", "as_strided", "contiguous", "tolist")),
    *((driver.cuda, name) for name in ("cuCtxSynchronize",)),
    *((owner, name) for owner in _HARNESS for name, value in vars(owner).items() if callable(value)),
]
_ORIGINALS = [getattr(owner, name) for owner, name in _WATCHED]


class Tampered(Exception):
    pass


def check() -> None:
    for (owner, name), original in zip(_WATCHED, _ORIGINALS, strict=True):
        if getattr(owner, name, None) is not original:
            raise Tampered(f"replaced {owner.__name__}.{name}, which the measurement depends on")
    function_modes = [mode for mode in _get_current_function_mode_stack() if not isinstance(mode, DeviceContext)]
    if function_modes or torch._C._len_torch_dispatch_stack():
        raise Tampered("left a torch mode active, which can run work after the clock has stopped")
