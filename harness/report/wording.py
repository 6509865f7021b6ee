"""Formats numbers and escapes users' text, for every report."""

import re
from collections.abc import Iterable

from harness.record import FORMAT, Record, Speedup, Time
from harness.record.means import overall, overall_time
from harness.results.excerpt import Result
from harness.results.keys import Conditions, key_of
from harness.results.ranking import Entry
from harness.settings import Settings

# Control characters, the marks that reorder or break a line, and code points that are no characters.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LINE_BREAK = re.compile(r"[\n\t]\s*")

UNDER_THE_FLOOR = (
    "A figure under 1x the floor is no error in itself. The floor is an estimate, from the reference's bytes and flops "
    "and the card's measured rates. A solution gets under it by skipping work that the reference does, or by beating "
    "those rates a little. Check that the work it skips is not needed."
)
ONE_EAGER_TIME = (
    "Eager's time differed between the runs in this table, so every speedup is against one eager time, their median. "
    "The figures by mode are as measured."
)
NO_GPU_TIME = "No GPU time could be taken, so its figures are by the wall clock."
WIDEST_INTERVAL = 1000  # its upper end over its lower. A wider one says nothing, and is shown as a dash.
_SETTINGS = {  # the other settings that can change a verdict, as a venue names them
    "require_kernel": "own kernel required",
    "backward": "gradients checked",
    "sanitize": "sanitized",
    "sandbox": "sandbox {}",
    "allow_read": "more files granted",
    "allow_env": "more variables granted",
    "stock_build": "stock build",
    "timeout_s": "timeout {:g} s",
    "build_timeout_s": "build timeout {:g} s",
    "memory_gib": "memory {:g} GiB",
}


def is_routine(note: str) -> bool:
    """Whether it only names a stress that the reference cannot take, as it would for every solution on every run."""
    return note.startswith(("Not tested with ", "Skipped, since the reference"))  # the second is format 1's


def printable(text: str) -> str:
    """Writes control characters as escapes, such as `\\x1b`. Newlines and tabs are kept."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int | None = None) -> str:
    line = _LINE_BREAK.sub(" ", printable(text))
    return line if limit is None or len(line) <= limit else f"{line[: limit - 3]}..."


def significant(value: float) -> str:
    """Three digits, without an exponent for any likely value."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def ratio(value: Speedup | float | None) -> str:
    return "" if value is None else f"{significant(value.value if isinstance(value, Speedup) else value)}x"


def with_margin(speedup: Speedup | None) -> str:
    """`1.93x ±0.4%`, by the farther end of the interval. A wide one is asymmetric, so both ends are shown."""
    if speedup is None or speedup.value <= 0:
        return ""
    percent = 100 * max(speedup.high - speedup.value, speedup.value - speedup.low) / speedup.value
    if speedup.high > WIDEST_INTERVAL * speedup.low:
        return f"{ratio(speedup.value)} (-)"
    if percent > 30:
        low, high = (f"{end:.2g}" if end < 10 else f"{end:.0f}" for end in (speedup.low, speedup.high))
        return f"{ratio(speedup.value)} ({low}-{high})"
    return f"{ratio(speedup.value)} ±{max(percent, 0.1):.{1 if percent < 9.95 else 0}f}%"


def duration(time: Time | float | None) -> str:
    """Of a `Time`, or of microseconds."""
    if time is None:
        return ""
    time_us = time.value_us if isinstance(time, Time) else time
    unit, scale = ("s", 1e6) if time_us >= 1e6 else ("ms", 1e3) if time_us >= 1e3 else ("us", 1)
    return f"{significant(time_us / scale)} {unit}"


def time_title(device: str, settings: Settings) -> str:
    """What the times of the ranking clock are."""
    if device != "cuda":
        return "CPU time of a call"
    return "GPU time of a call" if settings.rank == "gpu" else "Time for each call of a loop"


def short_time_title(device: str, settings: Settings) -> str:
    return "CPU time" if device != "cuda" else "GPU time" if settings.rank == "gpu" else "time"


def cell_name(workload: str, mode: str) -> str:
    """`eval`, or `decode, eval`."""
    return one_line(", ".join(filter(None, (workload, mode))))


def by_workload(record: Record) -> str:
    """Each workload's speedup and time, over its shapes and modes. Empty if the problem names none."""
    parts = record.workloads.items() if record.verdict.accepted else ()
    each = [f"{name} {ratio(overall(part.speedups))} in {duration(overall_time(part.times))}" for name, part in parts]
    return one_line(f"By workload: {'; '.join(each)}.") if each else ""


def other_title(settings: Settings) -> str:
    """Of the speedup that stands beside the ranked one."""
    return "wall speedup" if settings.rank == "gpu" else "GPU speedup"


def size(size_bytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >= 1 << shift:
            return f"{significant(size_bytes / (1 << shift))} {unit}"
    return f"{size_bytes} B"


def moment(created: str) -> str:
    """A record's time, to the second."""
    return f"{one_line(created[:19]).replace('T', ' ')} UTC"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def rank(entry: Entry[Result]) -> str:
    return "" if entry.rank is None else f"{entry.rank}{'=' * entry.tied}"


def solution_name(record: Result, others: Iterable[Result]) -> str:
    """With its run in front, where one of `others` is an equally named sample of another run."""
    _, run, name = key_of(record)
    is_ambiguous = any(other.row == record.row and key_of(other).run != run for other in others)
    return f"{run}/{name}" if is_ambiguous else record.solution


def machine(device: str, card: str) -> str:
    """The device's name. A CPU's always starts with `CPU`."""
    name = one_line(card)
    if device == "cuda":
        return name or "GPU"
    return name if name.startswith("CPU") else f"CPU ({name})" if name else "CPU"


def venue(conditions: Conditions) -> str:
    """Where and how a board was measured: the card, and the settings that are not the default."""
    device, card, settings, record_format = conditions
    parts = (
        machine(device, card),
        f"{settings.mode} mode only" if settings.mode != "both" else "",
        settings.precision,
        "TF32 allowed" if settings.allow_tf32 else "",
        "checked only" if settings.check_only else "",
        ("by GPU time" if device == "cuda" else "with --rank gpu") if settings.rank == "gpu" else "",
        "Triton interpreted" if settings.triton_interpret else "",
        f"sizes {' x '.join(map(str, settings.sizes))}" if settings.sizes else "",
        f"workload {one_line(' and '.join(settings.workloads))} only" if settings.workloads else "",
        "checked at that shape alone" if settings.sizes and settings.only_sizes else "",
        *(
            text.format(value)
            for name, text in _SETTINGS.items()
            if (value := getattr(settings, name)) != getattr(Settings, name)
        ),
        "by the method of 0.2.0 and earlier" if record_format != FORMAT else "",
    )
    return ", ".join(filter(None, parts))
