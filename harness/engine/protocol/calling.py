"""The requests by which a judge builds and calls a loaded solution, and the worker's replies."""

from dataclasses import dataclass, field

from harness.engine.device.base import Reading, TracedCall
from harness.engine.model.arguments import Form, Layout
from harness.engine.model.call import Call
from harness.engine.model.outputs import Outline
from harness.engine.model.state import Entry, Link
from harness.engine.protocol.staging import Window
from harness.engine.protocol.starting import Done, Request


@dataclass(frozen=True)
class Attach(Request[Done]):
    """Open the device, the beacons and the staging buffer.

    The beacons' files come with the message. So does the buffer's, if there is no handle.
    """

    handle: str
    size_bytes: int
    memory_share: float
    default_dtype: str
    watched: bool  # by a tool, which should see the solution's kernels and no others


@dataclass(frozen=True)
class Receive(Request[Done]):
    """Take one window of the tensors that the next request uses."""

    layout: Layout
    window: Window
    for_call: bool


@dataclass(frozen=True)
class Entries:
    entries: tuple[Entry, ...]
    is_lazy: bool


@dataclass(frozen=True)
class Construct(Request[Entries]):
    """Build `ModelNew`, and describe its tensors.

    The form is that of its arguments, the presets of its constants, and the inputs of a first call or None.
    """

    form: Form
    seed: int
    plain: bool = False  # leave constant parameters at their defaults
    counted: tuple[float, ...] = ()  # the values to count in each tensor
    is_large: bool = False
    reference_modes: dict[str, bool] = field(default_factory=dict)  # where it was not built in train mode


@dataclass(frozen=True)
class SetLinks(Request[Done]):
    """Say which of the model's tensors stands for which of the reference's."""

    links: tuple[Link, ...]


@dataclass(frozen=True)
class Assign(Request[Done]):
    """Overwrite linked tensors. The form is that of a dict, by the reference's names."""

    form: Form


@dataclass(frozen=True)
class MakeCall(Request[Reading]):
    """Every call looks the same: only afterwards does the judge show whether it checks it."""

    call: Call
    window: Window  # the last of its inputs


@dataclass(frozen=True)
class Outlines:
    outlines: dict[str, Outline]


@dataclass(frozen=True)
class Describe(Request[Outlines]):
    """Give the shape and dtype of each leaf of the last call."""


@dataclass(frozen=True)
class Send(Request[Done]):
    """Put one window of these leaves of the last call into the staging buffer."""

    dtypes: dict[str, str]
    window: Window
    is_last: bool


@dataclass(frozen=True)
class HoldOutputs(Request[Done]):
    """Keep the last call's leaves, as a caller would. The next call gets new input tensors."""


@dataclass(frozen=True)
class Recalled:
    has_changed: bool  # by the worker's own checksums


@dataclass(frozen=True)
class RecallOutputs(Request[Recalled]):
    """Make the held leaves those that `Send` reads."""


@dataclass(frozen=True)
class SaveState(Request[Done]):
    pass


@dataclass(frozen=True)
class RestoreState(Request[Done]):
    pass


@dataclass(frozen=True)
class ScaleParameters(Request[Done]):
    factor: float


@dataclass(frozen=True)
class ReleaseMemory(Request[Done]):
    """Hand back cached memory."""

    with_last_call: bool = False  # its inputs and leaves too


@dataclass(frozen=True)
class UseCores(Request[Done]):
    cores: tuple[int, ...]


@dataclass(frozen=True)
class StartTrace(Request[Done]):
    attribute: bool  # learn who launched each kernel, which slows the host


@dataclass(frozen=True)
class Trace:
    calls: tuple[TracedCall, ...]


@dataclass(frozen=True)
class StopTrace(Request[Trace]):
    pass


@dataclass(frozen=True)
class StartWatch(Request[Done]):
    """Follow where values come from, in the constructor and the calls from now on."""

    without_graphs: bool


@dataclass(frozen=True)
class Watched:
    reaches: bool  # values that no operator of PyTorch's computed are in the last call's results
    has_code: bool  # it has compiled code of its own
    saw_copy: bool
    saw_graph: bool
    operators: tuple[str, ...]


@dataclass(frozen=True)
class StopWatch(Request[Watched]):
    pass
