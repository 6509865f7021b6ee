"""KernelBench's `eval_kernel_against_ref`, judged by this harness."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness.errors import UsageError
from harness.record import Record
from harness.results.kernelbench.result import KernelExecResult, result_of
from harness.schedule.evaluator import Evaluator
from harness.settings import PRECISIONS, Settings
from harness.system.cards import gpus

__all__ = ["KernelExecResult", "eval_kernel_against_ref"]


def eval_kernel_against_ref(
    original_model_src: str,
    custom_model_src: str,
    seed_num: int = 42,
    num_correct_trials: int = 1,
    num_perf_trials: int = 10,
    measure_performance: bool = False,
    timing_method: str = "cuda_event",
    verbose: bool = False,
    build_dir: str | os.PathLike[str] | None = None,
    device: Any = None,
    backend: str = "cuda",
    precision: Any = "fp32",
    check_for_excessive_speedup: bool = True,
    excessive_speedup_threshold: float = 10,
    *,
    rank: str = Settings.rank,
) -> KernelExecResult:
    """Judge one solution. `correctness` is true for `correct` and `fragile`, and times are in milliseconds.

    `device` is a GPU's index, a `torch.device` or its name; by default a GPU where there is one, else the CPU.
    `precision` is a `torch.dtype`, or "fp32", "fp16" or "bf16".
    `rank` chooses the clock: "wall" for each call of a loop, or "gpu" for GPU time alone.
    The harness chooses its own trials, clock and build folder and recognises the back end, so `num_perf_trials`,
    `timing_method`, `build_dir` and `backend` have no effect, and `num_correct_trials` only words `correctness_trials`.
    A result whose `metadata["scored"]` is false says nothing about the solution.
    """
    kind, index = _device(device)
    settings = Settings(device=kind, precision=_precision(precision), seed=seed_num, rank=rank)
    record = _shared.evaluate(settings, index, original_model_src, custom_model_src)
    result = result_of(record, timed=measure_performance, trials=num_correct_trials)
    if check_for_excessive_speedup and result.ref_runtime > result.runtime * excessive_speedup_threshold > 0:
        result.metadata["excessive_speedup"] = True
    if verbose:
        print(f"{record.verdict.value}: {record.reason}" if record.reason else record.verdict.value)
    return result


class _SharedEvaluator:
    """Starting an evaluator takes seconds, so one lives on until a call asks for another device."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked child must neither use nor close its parent's evaluator."""
        self._lock = threading.Lock()
        self._key: tuple[str, int | None] | None = None
        self._evaluator: Evaluator | None = None

    def evaluate(self, settings: Settings, index: int | None, problem: str, solution: str) -> Record:
        with self._lock:
            if self._evaluator is None or self._key != (settings.device, index):
                self.close()
                with _only_gpu(index):
                    self._evaluator, self._key = Evaluator(settings), (settings.device, index)
            future = self._evaluator.submit(problem, solution, settings)
            try:
                return future.result()
            finally:
                future.cancel()  # after an interrupt

    def close(self) -> None:
        evaluator, self._evaluator = self._evaluator, None
        if evaluator is not None:
            evaluator.close()


_shared = _SharedEvaluator()
atexit.register(_shared.close)
os.register_at_fork(after_in_child=_shared.forget)


def _device(device: Any) -> tuple[str, int | None]:
    kind, _, index = ("auto" if device is None else f"cuda:{device}" if type(device) is int else str(device)).partition(
        ":"
    )
    if kind not in ("auto", "cpu", "cuda") or (index and not index.isdecimal()):
        raise UsageError(f"Unknown device {device!r}. Give a GPU's index, 'cuda', 'cuda:0' or 'cpu'.")
    return kind, int(index) if index and kind == "cuda" else None


def _precision(precision: Any) -> str:
    name = str(precision).removeprefix("torch.")
    return next((short for short, dtype in PRECISIONS.items() if dtype == name), name)


@contextmanager
def _only_gpu(index: int | None) -> Iterator[None]:
    """Hides the other GPUs, since an evaluator takes all that are visible when it is made."""
    cards = () if index is None else gpus()
    if index is None or not cards:
        yield
        return
    if index >= len(cards):
        raise UsageError(f"There is no GPU {index}. Give an index below {len(cards)}.")
    before = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = cards[index].uuid
    try:
        yield
    finally:
        del os.environ["CUDA_VISIBLE_DEVICES"]
        if before is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = before
