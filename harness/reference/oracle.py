"""Answers any history of calls, and remembers small answers for the problem's other solutions."""

import torch

from harness.compare.distance import is_inexact
from harness.compare.tolerance import MEANINGLESS_SHARE
from harness.model.bundle import Bundle
from harness.model.construct import derive_seed
from harness.model.snapshot import Snapshot
from harness.reference import trials
from harness.reference.answers import Answer, NoTruth, Solver
from harness.reference.models import Models
from harness.reference.problem import Problem
from harness.reference.trials import History, Trial

_KEPT_BYTES = 512 << 20
_KEPT_ANSWER_BYTES = _KEPT_BYTES // 32
_LARGE_BYTES = 1 << 30


class Oracle:
    def __init__(
        self,
        problem: Problem,
        seed: int,
        dtype: torch.dtype | None,
        *,
        allow_tf32: bool,
        arguments: Bundle | None = None,
    ) -> None:
        """`dtype` is what the truth is worked out in. Raises NoTruth if the reference does not work in it."""
        self.problem, self.seed, self.dtype = problem, seed, dtype
        self.models = Models(problem, arguments or problem.init_arguments(seed), seed)
        self.declared = trials.declared(seed, problem.settings.modes)
        convolutions = ["convolution"] if problem.settings.device == "cuda" or allow_tf32 else []
        self._solver = Solver(problem, self.models, dtype, frozenset(convolutions + ["matmul"] * allow_tf32))
        self._checkpoints: dict[History, list[Snapshot]] = {(): self._solver.save()}
        self._at: History | None = ()
        self._kept: dict[History, Answer] = {}
        self._kept_bytes = 0
        self._is_finite = True
        for mode in problem.settings.modes:
            self._vet(mode)

    @property
    def call_bytes(self) -> int:
        return self.input_bytes + self.models.traits("train").output_bytes

    @property
    def is_large(self) -> bool:
        """Memory must be handed back and forth between the judge and the worker."""
        return self.call_bytes >= _LARGE_BYTES

    def stress_episodes(self) -> list[History]:
        return trials.stress(
            self.seed,
            self.problem.settings.modes,
            floats=self._has_floats,
            parameters=self.models.parameter_bytes > 0,
            jittered=self.problem.is_jittered(trials.nominal(self.seed)),
        )

    def answer(self, history: History) -> Answer:
        """The answer to the last call of `history`."""
        key = history if self.models.is_stateful else history[-1:]
        if key in self._kept:
            return self._kept[key]
        self._go_to(history[:-1])
        self._at = None
        answer = self._solver.solve(history[-1])
        self._arrive(history)
        if answer.size_bytes <= _KEPT_ANSWER_BYTES and self._kept_bytes <= _KEPT_BYTES:
            self._kept[key] = answer
            self._kept_bytes += answer.size_bytes
        return answer

    def can_take(self, answer: Answer) -> bool:
        """Whether the reference itself came through a stress trial."""
        overflowed = self._is_finite and not answer.is_finite
        unsettled = any(
            float((other != expected.truth).float().mean()) > MEANINGLESS_SHARE
            for expected in answer.expected.values()
            for other in expected.alternatives
            if expected.truth is not None and not is_inexact(other)
        )
        return not (overflowed or unsettled or any(y.is_meaningless for y in answer.yardsticks.values()))

    def lend(self, history: History) -> None:
        """Put the models in the state after `history`, for a caller who will go on to call `models.own`."""
        self._go_to(history)
        self._at = None

    def disturbed(self) -> None:
        """`models.own` was called from outside."""
        self._at = None

    def _vet(self, mode: str) -> None:
        trial = next(trial for trial in self.declared if trial.mode == mode)
        history = (
            (trial,) if trial == self.declared[0] else (Trial("survey", mode, trial.shape, derive_seed(self.seed)),)
        )
        answer = self.answer(history)
        if any(yardstick.is_meaningless and not yardstick.is_only_rounding for yardstick in answer.yardsticks.values()):
            raise NoTruth("its result there is far from its own")
        self._is_finite &= answer.is_finite
        self._has_floats = any(map(is_inexact, answer.inputs.memories))
        self.input_bytes = answer.inputs.size_bytes

    def _go_to(self, history: History) -> None:
        if not self.models.is_stateful:
            return
        start = max((saved for saved in self._checkpoints if history[: len(saved)] == saved), key=len)
        if self._at is not None and len(self._at) >= len(start) and history[: len(self._at)] == self._at:
            start = self._at
        else:
            self._solver.restore(self._checkpoints[start])
        for length in range(len(start), len(history)):
            self._at = None
            self._solver.advance(history[length])
            self._arrive(history[: length + 1])
        self._at = history

    def _arrive(self, history: History) -> None:
        self._at = history
        if history == self.declared and history not in self._checkpoints:
            self._checkpoints[history] = self._solver.save()
