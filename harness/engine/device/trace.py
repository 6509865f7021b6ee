"""The GPU's own timestamps of each kernel, from CUPTI through torch's profiler."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch.autograd import DeviceType

from harness.engine.device import kernel_files
from harness.engine.device.base import Trace, TracedCall
from harness.record import Launch

_MARK = "FillFunctor<unsigned short>"  # the kernel of `mark`: no model fills a uint16 tensor
_MOST_LAUNCHES = 1000


class Tracer:
    def __init__(self) -> None:
        self._marker = torch.empty(1, dtype=torch.uint16, device="cuda")
        self._profiler: Any = None

    def mark(self) -> None:
        """Launches a marker kernel. One goes just before each call, and one just after."""
        self._marker.fill_(1)

    def start(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._profiler = torch.autograd.profiler.profile(use_device="cuda", use_kineto=True, use_cpu=True)
            self._profiler.__enter__()

    def stop(self) -> Trace:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return Trace()
        profiler.__exit__(None, None, None)
        events = profiler.kineto_results.events()
        operators = {e.correlation_id() for e in events if e.name().startswith("aten::")}
        on_gpu = [e for e in events if e.device_type() == DeviceType.CUDA and not e.is_user_annotation()]
        on_gpu.sort(key=lambda event: event.correlation_id())  # the order of launching, whatever the stream
        marks = [index for index, event in enumerate(on_gpu) if _MARK in event.name()]
        pairs = zip(marks[::2], marks[1::2], strict=False)
        calls = tuple(_traced(on_gpu[first + 1 : last], on_gpu[last], operators) for first, last in pairs)
        return Trace(calls, (on_gpu[-1].start_ns() - on_gpu[0].start_ns()) / 1e3 if calls else 0.0)


def _traced(events: Sequence[Any], closing_mark: Any, operators: set[int]) -> TracedCall:
    origin_ns = min((event.start_ns() for event in events), default=0)
    direct = [event.linked_correlation_id() not in operators for event in events]
    own = kernel_files.own_among(event.name() for event in compress(events, direct))
    launches = [
        Launch(
            name=event.name()[:200],
            start_us=(event.start_ns() - origin_ns) / 1e3,
            duration_us=event.duration_ns() / 1e3,
            stream=event.device_resource_id(),
            own=is_direct and event.name() in own,
        )
        for event, is_direct in zip(events, direct, strict=True)
    ]
    elsewhere = (event for event in events if event.device_resource_id() != closing_mark.device_resource_id())
    unfinished = any(event.start_ns() + event.duration_ns() > closing_mark.start_ns() for event in elsewhere)
    if len(launches) > _MOST_LAUNCHES:
        launches[_MOST_LAUNCHES - 2 :] = _summed(launches[_MOST_LAUNCHES - 2 :])
    return TracedCall(tuple(launches), unfinished)


def _summed(launches: list[Launch]) -> list[Launch]:
    """The tail of a very long call as two entries, which keep its GPU time and its share of own kernels."""
    start_us = min(launch.start_us for launch in launches)
    time_us = TracedCall(tuple(replace(one, start_us=one.start_us - start_us) for one in launches), False).time_us
    busy_us, summed = sum(launch.duration_us for launch in launches) or 1.0, []
    for own in {launch.own for launch in launches}:
        durations_us = [launch.duration_us for launch in launches if launch.own == own]
        share_us = time_us * sum(durations_us) / busy_us
        summed.append(Launch(f"{len(durations_us)} further launches", start_us, share_us, 0, own))
        start_us += share_us
    return summed
