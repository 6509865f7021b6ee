"""Estimates each layer's share of one run, leaving out the time that watching it takes."""

import time
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

import torch


@dataclass(frozen=True)
class _Span:
    path: str | None  # of the module. None for what lies outside the model.
    parent: int
    kind: Hashable  # calls of one kind should take the same time


class Shares:
    """The clock runs between `resume` and `pause`. On a GPU it is the stream's, so nothing waits for the card."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spans, self._open = [_Span(None, 0, None)], 0
        self._stretches: list[tuple[int, Any, Any]] = []

    def resume(self) -> None:
        self._resumed = self._mark()

    def pause(self) -> None:
        self._stretches.append((self._open, self._resumed, self._mark()))

    def enter(self, path: str, kind: Hashable) -> None:
        self._spans.append(_Span(path, self._open, kind))
        self._open = len(self._spans) - 1

    def leave(self, path: str) -> None:
        if self._spans[self._open].path == path:  # or one of its own hooks has raised before it was entered
            self._open = self._spans[self._open].parent

    def of(self, paths: Collection[str]) -> float:
        """The share of the calls of these modules, with all that they call."""
        is_inside = [False]
        for span in self._spans[1:]:
            is_inside.append(span.path in paths or is_inside[span.parent])
        return sum(own for own, counts in zip(self._own_s, is_inside, strict=True) if counts) / (sum(self._own_s) or 1)

    @cached_property
    def _own_s(self) -> list[float]:
        """Each span's time outside its children, as the median of its kind: a first call loads and allocates."""
        own_s, by_kind = [0.0] * len(self._spans), defaultdict(list)
        if is_gpu := self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        for number, start, end in self._stretches:
            own_s[number] += start.elapsed_time(end) / 1e3 if is_gpu else end - start
        self._stretches.clear()
        for span, time_s in zip(self._spans, own_s, strict=True):
            by_kind[span.kind].append(time_s)
        usual_s = {kind: median(times_s) for kind, times_s in by_kind.items()}
        return [usual_s[span.kind] for span in self._spans]

    def _mark(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
