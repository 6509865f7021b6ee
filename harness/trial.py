"""One call that a solution must get right, as a plain value from which its inputs can be drawn again."""

from dataclasses import dataclass

BACKWARD = "backward"  # a third mode: a train-mode forward, then the gradients
# An incoming gradient as a product gives it, as `cat` does, as a sum over the first dimension does, and a whole sum.
PACKED, STRIDED, BROADCAST, EXPANDED = "packed", "strided", "broadcast", "expanded"


@dataclass(frozen=True)
class Shape:
    """How the jittered sizes are chosen. Trials with equal Shapes get tensors of equal shapes."""

    kind: str  # one of those in `harness.sizes`
    seed: int
    given: tuple[int, ...] = ()  # the first sizes, in the order that `get_inputs` asks for them
    enlarged: int = 0  # which jittered size the kind `large` applies to


@dataclass(frozen=True)
class Strides:
    """Another layout for some of a call's inputs, with the same values."""

    kind: str
    tensors: tuple[int, ...]  # by their order among the arguments' tensors


@dataclass(frozen=True)
class Trial:
    name: str  # for people; nothing depends on it
    mode: str
    shape: Shape
    seed: int
    stress: bool = False
    input_scale: float = 1.0  # floating-point inputs are multiplied by this,
    input_shift: float = 0.0  # and then have this added
    parameter_scale: float = 1.0  # parameters are multiplied in place by this before the call
    strides: Strides | None = None  # a solution may refuse them by raising
    rereads: int = 0  # if not 0, what is checked is that the outputs of that many calls ago are unchanged
    workload: str = ""  # empty for a problem that names none
    signed: tuple[int, ...] = ()  # these of the problem's calls of `torch.rand` draw from `torch.randn` instead
    zeroed: bool = False  # some rows and blocks of the floating-point inputs are set to zero
    incoming: str = PACKED  # in backward mode, the layout of the gradients that are fed in

    @property
    def may_be_skipped(self) -> bool:
        """Whether it goes beyond the problem's own inputs, so that the reference may not take it."""
        return self.stress or bool(self.signed)


History = tuple[Trial, ...]  # every call since construction; a model may carry state from one to the next
