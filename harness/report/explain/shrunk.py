"""What `explain --shrink` found, for the terminal and as JSON."""

from collections.abc import Callable
from typing import Any

from harness.record import Failure
from harness.report import wording
from harness.report.explain.display import show_mismatch
from harness.report.screen import Screen
from harness.results.shrinking import Shrunk, Sizes
from harness.trial import Trial

_MOST_CALLS = 6


def progress() -> Callable[[Failure], None]:
    """Writes each step to stderr, so that it is still there after Ctrl-C."""
    screen, said = Screen(stderr=True), set[str]()

    def step(failure: Failure) -> None:
        where = f" at sizes {_listed(failure.sizes)}" if failure.sizes else ""
        if (line := f"It still fails{where}, in {wording.count(len(failure.calls), 'call')}.") not in said:
            said.add(line)
            screen.say(line, "dim")

    return step


def show(screen: Screen, shrunk: Shrunk) -> None:
    failure, calls = shrunk.failure, _calls(shrunk)
    where = (f"sizes {_listed(failure.sizes)}" * bool(failure.sizes), failure.shape and f"inputs {failure.shape}")
    title = ", ".join(filter(None, (*where, wording.count(len(calls), "call"))))
    screen.heading(f"Shrunk in {wording.count(shrunk.tries, 'try', 'tries')}: {title}")
    for number, call in enumerate(calls, 1):
        if number > len(calls) - _MOST_CALLS:
            screen.say(f"call {number}: {call}", indent=2)
    screen.say()
    screen.say(failure.message, indent=2)
    show_mismatch(screen, failure)
    if not shrunk.is_complete:
        screen.say("The search ran out of time, so a smaller case may fail too.", "yellow", indent=2)
    if not failure.sizes:
        screen.say("The problem jitters no size, so only the trial could be made simpler.", "dim", indent=2)
    elif not shrunk.settings.only_sizes:
        screen.say(
            "The failure needs calls at several shapes, so the command below runs the usual trials too.", indent=2
        )


def summary(shrunk: Shrunk) -> dict[str, Any]:
    failure = shrunk.failure
    found = {"sizes": failure.sizes, "calls": _calls(shrunk), "failure": failure}
    return found | {"tries": shrunk.tries, "complete": shrunk.is_complete}


def _calls(shrunk: Shrunk) -> list[str]:
    calls, is_jittered = shrunk.failure.calls, bool(shrunk.failure.sizes) and not shrunk.settings.only_sizes
    has_shapes = is_jittered and len({call.shape for call in calls}) > 1

    def described(call: Trial) -> str:
        sizes = f"sizes {_listed(call.shape.given)}" if call.shape.given else f"{call.shape.kind} sizes"
        is_changed = (call.input_scale, call.input_shift, call.parameter_scale, call.rereads) != (1, 0, 1, 0)
        return ", ".join(filter(None, (f"{call.mode} mode", sizes * has_shapes, call.name * is_changed)))

    return list(map(described, calls))


def _listed(sizes: Sizes) -> str:
    return ",".join(map(str, sizes))
