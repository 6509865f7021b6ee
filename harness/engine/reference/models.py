"""Builds the reference model, finds what it does in each mode, and copies it in other precisions."""

import copy
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import nn

from harness.engine.memory_plan import LARGE_MODEL_BYTES
from harness.engine.model import modes
from harness.engine.model.arguments import Arguments
from harness.engine.model.call import ModelCaller
from harness.engine.model.construct import Built, OnHost, construct, convert
from harness.engine.model.mode_reads import ModeReads
from harness.engine.model.nesting import walk
from harness.engine.model.outputs import BUFFER, INPUT, OUTPUT, Leaf, all_identical, as_codes, fingerprint, identical
from harness.engine.model.seeds import derive_seed, next_host_numbers, seed_everything
from harness.engine.model.snapshot import Snapshot
from harness.engine.model.state import Entry, LinkedState, describe
from harness.engine.model.weights import named_tensors, vary
from harness.engine.problem.inputs import Inputs
from harness.engine.reference.operators import Observer, Unwritten
from harness.engine.reference.products import ProductSurvey, Rounding, dropped_bits
from harness.engine.reference.trials import Trials
from harness.engine.ties.choices import Scrambler
from harness.trial import Trial


@dataclass(frozen=True)
class Traits:
    """What one call in one mode does."""

    random: bool
    draws_on_host: bool  # from Python's or numpy's generator
    stateful: bool
    rounds: bool
    products: frozenset[str]  # the families of its float32 products
    rounding: Rounding  # what its 16-bit tensors allow them
    allocates: bool  # with `torch.empty`, so it may leave elements unwritten
    changed: frozenset[str]  # the inputs and buffers that it writes to
    untouched: frozenset[str]  # the input tensors that it leaves alone
    drawn: frozenset[str]  # the leaves that depend on random numbers
    only_drops_out: bool  # all its random numbers are for masks
    choices: frozenset[str]  # the operators whose near-ties can change a leaf
    knows_its_mode: bool
    output_bytes: int
    flops: int


def run(
    caller: ModelCaller,
    inputs: Arguments,
    trial: Trial,
    modes: Iterable[AbstractContextManager[object]] = (),
    *,
    raw: bool = False,
) -> dict[str, Leaf]:
    """An untimed call, which may write to `inputs`. Unless `raw`, its outputs are in the problem's canonical form."""
    caller.enter(trial.mode, forward_seed(trial))
    call = caller.prepare(inputs.form, trial.mode, inputs.tensors, trial.incoming)
    with ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode)
        result = call.run()
    return caller.collect(call, result, raw=raw)


def forward_seed(trial: Trial) -> int:
    """Of the generators during the call. The seed of the inputs cannot be worked out from it."""
    return derive_seed(trial.seed, "forward")


def input_leaves(inputs: Arguments) -> dict[str, torch.Tensor]:
    return {name: as_codes(t) for name, t in walk(inputs.values, INPUT) if isinstance(t, torch.Tensor)}


class Models:
    def __init__(self, inputs: Inputs, arguments: Arguments, trials: Trials, on_host: OnHost) -> None:
        self._inputs, self._settings, self._trials, self._on_host = inputs, inputs.settings, trials, on_host
        self.arguments, self.seed = arguments, derive_seed(trials.seed, "construct")
        self.autocast = inputs.problem.autocast
        built = self._build(self.seed)
        self.entries, self.is_lazy, self.built_modes = describe(built), built.was_lazy, built.modes
        self.stays_in_eval = not any(module.training for module in built.model.modules())  # as a captured layer does
        self.own = self._caller(built.model, self.entries)
        self._traits: dict[str, Traits] = {}
        for mode in self._settings.modes:
            blind = next((traits for traits in self._traits.values() if not traits.knows_its_mode), None)
            self._traits[mode] = blind or self._survey(mode)
        self.is_stateful = any(traits.stateful for traits in self._traits.values())
        self._vary_constants(built)

    def traits(self, mode: str) -> Traits:
        return self._traits.get(mode) or self._traits.get("train") or self._traits["eval"]

    @property
    def parameter_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.own.model.parameters())

    def twin(self, dtype: torch.dtype | None = None) -> ModelCaller:
        """A second model with the values of `own`, in `dtype` if given. A stateless one may be `own` itself."""
        if dtype is None and not self.is_stateful:
            model = self.own.model
        elif self.parameter_bytes > LARGE_MODEL_BYTES:
            model = convert(copy.deepcopy(self.own.model), dtype)
        else:  # a copy would keep closures that point at the original
            model = self._build(self.seed).model
            state = LinkedState.identity(model, self.entries)
            for name, _, tensor in named_tensors(self.own.model):
                if name in state.links:
                    state.write(name, tensor)
            convert(model, dtype)
        return self._caller(model, self.entries, is_wide=dtype is not None)

    def first_inputs(self) -> Arguments:
        """The inputs on which a lazy model makes its weights."""
        return self._inputs.draw(self._trials.one("first call", "eval"))

    def _build(self, seed: int) -> Built:
        return construct(
            self._inputs.problem.build,
            self.arguments.map(torch.clone).values,
            seed,
            self._settings,
            first_inputs=lambda is_lazy: self.first_inputs().values if is_lazy else None,
            on_host=self._on_host,
        )

    def _caller(self, model: nn.Module, entries: Iterable[Entry], *, is_wide: bool = False) -> ModelCaller:
        return ModelCaller(
            model,
            LinkedState.identity(model, entries),
            self._settings.device,
            self.built_modes,
            self._inputs.problem.canonical,
            autocast="" if is_wide else self.autocast,
        )

    def _survey(self, mode: str) -> Traits:
        trial = self._trials.one("survey", mode)
        inputs, observer = self._inputs.draw(trial), Observer()
        modes.switch(self.own.model, mode == "train", self.built_modes)
        before = input_leaves(inputs) | {
            BUFFER + name: t.clone() for name, t in self.own.state.tensors("buffer").items()
        }
        snapshot = Snapshot(self.own.model)
        with closing(ModeReads(self.own.model)) as reads:
            given = inputs.map(torch.clone)
            products = ProductSurvey(sources := [*given.memories, *self.own.model.parameters()])
            leaves = run(self.own, given, trial, [Unwritten(marks=False), observer, products])
            knows_its_mode = reads.check() and not self.stays_in_eval
        following = next_host_numbers()
        seed_everything(forward_seed(trial))
        after = {name: leaf.tensor for name, leaf in leaves.items() if leaf.tensor is not None}
        both = [name for name in before if name in after]
        changed = frozenset(before) - set(compress(both, all_identical([(before[name], after[name]) for name in both])))
        traits = Traits(
            random=bool(observer.draws),
            draws_on_host=following != next_host_numbers(),
            stateful=snapshot.changed(),
            rounds=observer.rounds,
            products=frozenset(products.families),
            rounding=Rounding(
                dropped_bits=dropped_bits(sources) * products.has_narrow,
                is_rescaled=any(t.dtype == torch.float32 and t in products.rescaled for t in after.values()),
            ),
            allocates=observer.allocates,
            changed=changed,
            untouched=frozenset(name for name in before.keys() - changed if name.startswith(INPUT)),
            drawn=frozenset(name for name, tensor in after.items() if tensor in observer.drawn),
            only_drops_out=observer.only_drops_out,
            choices=frozenset(observer.choices),
            output_bytes=sum(tensor.nbytes for name, tensor in after.items() if name.startswith(OUTPUT)),
            knows_its_mode=knows_its_mode,
            flops=observer.flops,
        )
        usual = _fingerprints(leaves) if observer.with_values else {}
        del before, after, leaves, given, sources
        for name in observer.with_values:  # `max(x, dim).values` makes no choice that matters
            snapshot.restore()
            with suppress(RuntimeError, IndexError, ValueError):
                if (
                    _fingerprints(
                        run(self.own, inputs.map(torch.clone), trial, [Unwritten(marks=False), Scrambler({name})])
                    )
                    == usual
                ):
                    traits = replace(traits, choices=traits.choices - {name})
        snapshot.restore()
        return traits

    def _vary_constants(self, built: Built) -> None:
        """Moves constant parameters and running statistics off 1 and 0, which hide a kernel that ignores them."""
        statistics = self.traits("train").changed - self.traits("eval").changed
        constants = [
            entry
            for entry in self.entries
            if entry.default is not None and not entry.varied and "float" in entry.dtype
            if entry.registration >= 0 or not any(view.parameter for view in self.arguments.form.layout.views)
            if entry.kind == "parameter" or (BUFFER + entry.name in statistics and entry.shape not in ((), (1,)))
        ]
        tensors = {name: tensor for name, _, tensor in named_tensors(self.own.model)}
        if any(tensors[entry.name].numel() == 1 for entry in constants):  # a lone random number looks constant
            others = {name: tensor for name, _, tensor in named_tensors(self._build(self.seed + 1).model)}
            drawn = {entry.name for entry in constants if not identical(tensors[entry.name], others[entry.name])}
            constants = [entry for entry in constants if entry.name not in drawn]
        for entry in constants:
            assert entry.default is not None
            vary(tensors[entry.name], entry.default, derive_seed(self.seed, entry.name))
            built.defaults[entry.name] = entry.default
        self.entries = describe(built) if constants else self.entries
        self.own.state = LinkedState.identity(self.own.model, self.entries)


def _fingerprints(leaves: dict[str, Leaf]) -> dict[str, object]:
    return {name: leaf.kind if leaf.tensor is None else fingerprint(leaf.tensor) for name, leaf in leaves.items()}
