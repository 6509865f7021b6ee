"""What the engine needs of anything that it judges solutions against."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from harness.engine.compare.suite_rules import KernelBenchRule, Rule
from harness.engine.model.canonical import Canonical
from harness.record import Trace
from harness.settings import Settings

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
    loads_state_dict = False  # its suite calls a solution's `load_state_dict`, which may repack the weights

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

    def workload_called(self, choice: str) -> str | None:
        """The one that `--workload` means, by its name or its position from 1."""
        by_position = {str(position): name for position, name in enumerate(self.workloads, 1) if name}
        return choice if choice in self.workloads else by_position.get(choice)

    def rule(self, workload: str, settings: Settings) -> Rule:
        """How its own suite checks a solution."""
        return KernelBenchRule(1e-2 if settings.precision in ("fp16", "bf16") else 1e-4)

    def trace(self, workload: str) -> Trace | None:
        """Where its suite has trace files."""
        return None
