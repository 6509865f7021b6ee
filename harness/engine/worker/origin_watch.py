"""Runs a solution's constructor and calls under a Tracker, and reports what that saw."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from harness.engine.device import kernel_files
from harness.engine.model.nesting import walk
from harness.engine.origins.tally import Tally
from harness.engine.origins.tracker import COMPUTED, Marks, Tracker
from harness.engine.protocol.calling import Watched

_JIT_COMPILERS = ("numba", "triton.runtime.interpreter", "cupy", "tilelang", "cutlass")
_FEW_NUMBERS = 64


class Watch:
    def __init__(self, *, without_graphs: bool, staging: torch.Tensor | None = None) -> None:
        """`without_graphs` runs what a CUDA graph would capture, since no operator shows in a replay."""
        self._tracker, self._without_graphs = Tracker(knows_all_tensors=True), without_graphs
        self._staging = staging  # no call reads it, and it is too large to read for nothing
        self._tracker.fills_compute = without_graphs
        self._marks: Marks = frozenset()
        self._captured, self._saw_graph = Tally(), False

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any, **keywords: Any) -> Any:
            alive = (found for found in gc.get_objects() if type(found) in (torch.Tensor, torch.nn.Parameter))
            self._tracker.show(
                [*(tensor for tensor in alive if tensor is not self._staging), *_values((arguments, keywords))]
            )
            with self._graphs(), self._tracker.watching():
                result = function(*arguments, **keywords)
            self._marks = self._tracker.marks_in(_values((result, arguments, keywords)))
            if self._came_through_the_host(result):
                self._marks |= {COMPUTED}
            return result

        return watched

    def report(self, *, has_built: bool) -> Watched:
        tracker = self._tracker
        return Watched(
            marks=tuple(sorted(self._marks)),
            was_followed=tracker.is_following,
            tally=self._tally,
            operators=tuple(sorted(tracker.operators)),
            has_code=has_built or any(name in sys.modules for name in _JIT_COMPILERS) or bool(kernel_files.own()),
            saw_graph=self._saw_graph,
        )

    @property
    def _tally(self) -> Tally:
        return self._captured.plus(self._tracker.tally)

    def _came_through_the_host(self, result: Any) -> bool:
        """Whether it is a few numbers, as a loss is, for which PyTorch has read no more than a few."""
        count = sum(value.numel() if isinstance(value, torch.Tensor) else 1 for value in _values(result))
        return result is not None and count + sum(self._tally.elements.values()) <= _FEW_NUMBERS

    @contextmanager
    def _graphs(self) -> Iterator[None]:
        tracker, replay = self._tracker, torch.cuda.CUDAGraph.replay

        def noted_replay(graph: torch.cuda.CUDAGraph) -> None:
            self._saw_graph = True
            return None if self._without_graphs else replay(graph)

        def begin(*_: Any, **__: Any) -> None:
            tracker.tally = Tally()  # the calls that warm up a graph are no part of its work

        def end(*_: Any) -> None:
            self._captured, tracker.tally = self._tally, Tally()

        stand_ins = {"capture_begin": begin, "capture_end": end} if self._without_graphs else {}
        with ExitStack() as stack:
            for name, function in (stand_ins | {"replay": noted_replay}).items():
                stack.enter_context(patch.object(torch.cuda.CUDAGraph, name, function))
            yield


def _values(nested: Any) -> list[Any]:
    return [value for _, value in walk(nested, "")]
