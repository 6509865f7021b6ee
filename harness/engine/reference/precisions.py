"""Runs one call of the reference in each precision: its own, a wider one for the truth, and truncating TF32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import torch

from harness.engine.memory_plan import LARGE_TENSOR_BYTES, is_out_of_memory
from harness.engine.model.arguments import Arguments
from harness.engine.model.call import ModelCaller
from harness.engine.model.canonical import Canonicaliser
from harness.engine.model.construct import converted
from harness.engine.model.outputs import Leaf
from harness.engine.model.snapshot import Snapshot
from harness.engine.reference.models import Models, run
from harness.engine.reference.operators import Draw, Observer, Replay, Unwritten, exactly
from harness.engine.reference.products import RoundedOperands, Rounding
from harness.engine.ties.choices import Flipper, Follower, Forced, Recorder
from harness.trial import Trial

Leaves = dict[str, Leaf]
Mode = AbstractContextManager[object]


class NoTruth(Exception):
    """The reference does not work in the wider dtype. The message says why."""


@dataclass(frozen=True)
class Runs:
    own: Leaves
    truths: Leaves
    truncated: Leaves
    draws: list[Draw]
    follower: Follower | None  # what the true run found out about the reference's choices
    canonicaliser: Canonicaliser | None


class Precisions:
    """Keeps the reference's models in step."""

    def __init__(
        self, models: Models, dtype: torch.dtype | None, tf32: frozenset[str], before_call: Callable[[], object]
    ) -> None:
        self.models, self._dtype, self.has_truth = models, dtype, dtype is not None
        self._before_call = before_call
        self._tf32 = tf32 & (models.traits("train").products | models.traits("eval").products)
        self._exact = models.twin(dtype) if dtype else None
        self._truncating = models.twin() if self._tf32 else None
        self._callers = list({id(c.model): c for c in (models.own, self._exact, self._truncating) if c}.values())

    def save(self) -> list[Snapshot]:
        return [Snapshot(caller.model) for caller in self._callers] if self.models.is_stateful else []

    @staticmethod
    def restore(saved: list[Snapshot]) -> None:
        for snapshot in saved:
            snapshot.restore()

    @contextmanager
    def scaled_for(self, trial: Trial) -> Iterator[None]:
        callers = self._callers if trial.parameter_scale != 1 else []
        for caller in callers:
            caller.state.scale_parameters(trial.parameter_scale)
        try:
            yield
        finally:
            for caller in callers:
                caller.state.scale_parameters(1 / trial.parameter_scale)

    def run_all(
        self, inputs: Arguments, trial: Trial, forced: Forced, rewind: Callable[[], None] | None = None
    ) -> Runs:
        """Makes the call with every model. With `rewind`, which undoes it, the reference's choices are studied too.

        The wide run needs the most memory, so it goes first unless it has to repeat the reference's draws or choices.
        """
        traits, observer = self.models.traits(trial.mode), Observer()
        recorder = Recorder(traits.choices, forced)
        follower = Follower(recorder, study=rewind is not None) if traits.choices else None
        watchers: list[Mode] = [*[recorder] * bool(traits.choices), *[observer] * traits.random]
        own = self.run_own(inputs, trial, *watchers) if watchers else None
        try:
            truths = self._run_exact(inputs, trial, observer.draws, *filter(None, [follower])) if self._exact else None
        except NoTruth:
            self.run_own(inputs, trial)  # if this raises too, the dtype is not to blame
            raise
        own, canonicaliser = own or self.run_own(inputs, trial), self.models.own.canonicaliser
        if truths is not None and _shapes(truths) != _shapes(own):
            raise NoTruth("its result there has another form")
        truncated = {}
        if self._truncating is not None:
            followers = [Follower(recorder, study=False)] * bool(follower)
            truncated = self._run_rounded(self._truncating, inputs, trial, followers, truncate=True)
        if truths is None and follower and rewind:
            rewind()
            self.run_own(inputs, trial, follower)
        return Runs(own, truths or own, truncated, observer.draws, follower, canonicaliser)

    def run_own(self, inputs: Arguments, trial: Trial, *modes: Mode) -> Leaves:
        """In the precision that it is allowed."""
        return self._run_rounded(self.models.own, inputs, trial, modes, truncate=False)

    def run_variant(self, inputs: Arguments, trial: Trial, runs: Runs, flipper: Flipper) -> Leaves:
        """The truth under other choices. It is empty if the reference cannot go on from them."""
        try:
            if self._exact is None:
                return self.run_own(inputs, trial, flipper)
            return self._run_exact(inputs, trial, runs.draws, flipper)
        except (NoTruth, RuntimeError, IndexError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return {}

    def _run_rounded(
        self, caller: ModelCaller, inputs: Arguments, trial: Trial, modes: Sequence[Mode], *, truncate: bool
    ) -> Leaves:
        given, rounding = inputs.map(torch.clone), self.models.traits(trial.mode).rounding
        rounding = replace(rounding if self.has_truth else Rounding(), tf32=self._tf32)  # or it would be the truth
        rounded = RoundedOperands([*given.memories, *caller.model.parameters()], rounding, truncate=truncate)
        return self._run(caller, given, trial, *[rounded] * bool(rounding), *modes)

    def _run_exact(self, inputs: Arguments, trial: Trial, draws: list[Draw], *modes: Mode) -> Leaves:
        assert self._exact is not None and self._dtype is not None
        replay = Replay(draws, self._dtype)
        try:
            wide = inputs.map(lambda t: wider if (wider := converted(t, self._dtype)) is not t else t.clone())
            with exactly(self._dtype):
                leaves = self._run(self._exact, wide, trial, *modes, *[replay] * bool(draws))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise NoTruth(f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}") from error
        if replay.pending:
            raise NoTruth("it draws its random numbers in another way there")
        del wide
        return {name: _narrowed(leaf) for name, leaf in leaves.items()}

    def _run(self, caller: ModelCaller, inputs: Arguments, trial: Trial, *modes: Mode) -> Leaves:
        """The leaves, less the inputs that the reference leaves alone, and safe from its next call."""
        self._before_call()
        traits, leaves = self.models.traits(trial.mode), {}
        for name, leaf in run(caller, inputs, trial, [*[Unwritten(marks=False)] * traits.allocates, *modes]).items():
            if name in traits.untouched:
                continue
            if leaf.tensor is not None and (self.models.is_stateful or leaf.tensor.nbytes < LARGE_TENSOR_BYTES):
                leaf = Leaf(leaf.kind, leaf.tensor.clone())
            leaves[name] = leaf
        return leaves


def _shapes(leaves: Leaves) -> dict[str, tuple[int, ...]]:
    return {name: leaf.outline.shape for name, leaf in leaves.items()}


def _narrowed(leaf: Leaf) -> Leaf:
    """A large truth is kept in float32, whose rounding is a thousandth of the least allowance."""
    if leaf.tensor is None or leaf.tensor.dtype != torch.float64 or leaf.tensor.nbytes < LARGE_TENSOR_BYTES:
        return leaf
    return Leaf(leaf.kind, leaf.tensor.float())
