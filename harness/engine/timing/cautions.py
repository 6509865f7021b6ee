"""The closed set of reasons to doubt a timing, each with its advice."""

from collections.abc import Iterator, Sequence

from harness.engine.timing.statistics import half_width
from harness.record import Caution, Timing

_NOISY = 0.1  # the half-width of an interval
_FLOOR_MARGIN = 0.85  # a pure read, or a better matrix product than the library's, beats the measured rates a little
_HOST_BOUND_FACTOR, _HOST_BOUND_US = 1.3, 2.0

L2_PINNING = Caution(
    "l2_pinning",
    "The solution sets L2 aside for persisting lines, which a model's other layers would lose. Remove the pinning.",
)


def throttled(reason: str) -> Caution:
    return Caution("throttled", f"The GPU was slowed by {reason}. Let it cool or lighten its load, then use --force.")


def shared_card(processes: int) -> Caution:
    return Caution(
        "shared_card", f"{processes} other process(es) used the GPU. Stop them or pick a free card, then use --force."
    )


def of_timings(timings: Sequence[Timing]) -> list[Caution]:
    found = {caution.kind: caution for timing in reversed(timings) for caution in _of_timing(timing)}
    return list(found.values())


def _of_timing(timing: Timing) -> Iterator[Caution]:
    time_us = min(timing.wall_us, timing.gpu_us or timing.wall_us)
    where = ", ".join(filter(None, [timing.workload, timing.mode, timing.shape]))
    if (width := half_width(timing.speedup)) > _NOISY:
        advice = f"The speedup is known to {width:.0%} only ({where}). Raise --time-budget or quiet the machine."
        yield Caution("noisy", advice)
    if timing.floor_us and time_us < _FLOOR_MARGIN * timing.floor_us:
        yield Caution(
            "below_floor",
            f"{time_us:.1f} us is below the floor of {timing.floor_us:.1f} us ({where}). "
            "Check that the work it skips is really not needed.",
        )
    if timing.gpu_us and timing.wall_us > _HOST_BOUND_FACTOR * timing.gpu_us + _HOST_BOUND_US:
        yield Caution(
            "host_bound",
            f"The host is the limit: a call takes {timing.wall_us:.1f} us in a loop, and its kernels "
            f"{timing.gpu_us:.1f} us ({where}). Cut the Python, the launches and the synchronising in forward.",
        )
