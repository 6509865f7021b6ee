"""What the engine needs of anything that it judges solutions against."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from harness.engine.model.canonical import Canonical

Values = Sequence[Any] | Mapping[str, Any]  # arguments by position, or by keyword


class ProblemError(Exception):
    """The problem cannot judge any solution."""


class Problem(ABC):
    """Its methods run under a seed, and any of them may raise."""

    workloads: tuple[str, ...] = ("",)  # by name. Each has a model of its own, and is checked and timed.
    canonical: Canonical | None = None  # for answers that are not unique: both sides' outputs go through it
    calls: Mapping[str, float] = {}  # how often each workload is called, which weighs its speedup. By default once.
    autocast: str = ""  # the dtype of the `torch.autocast` under which both sides are called, if any
    takes_any_strides = False  # so its solutions are tried on other layouts than it draws
    shares_a_worker = False  # where nothing is timed, one process of a solution goes through all the workloads

    @abstractmethod
    def init_arguments(self, workload: str) -> Values:
        """What the reference and each solution are built with."""

    @abstractmethod
    def build(self, /, *arguments: Any, **keywords: Any) -> nn.Module:
        """The reference."""

    @abstractmethod
    def draw(self, workload: str) -> Values:
        """Fresh inputs for one call."""

    def draw_anew(self, workload: str) -> Values:
        """The same, and also makes again whatever was made for the inputs alone when the problem was loaded."""
        return self.draw(workload)
