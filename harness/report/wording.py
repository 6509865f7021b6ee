"""Formats numbers and escapes users' text, for every report."""

import re
from collections.abc import Iterable

from harness.record import Speedup
from harness.results.excerpt import Result
from harness.results.keys import key_of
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
_SETTINGS = {  # the other settings that can change a verdict, as a venue names them
    "require_kernel": "own kernel required",
    "backward": "gradients checked",
    "sanitize": "sanitized",
    "sandbox": "sandbox {}",
    "stock_build": "stock build",
    "timeout_s": "timeout {:g} s",
    "build_timeout_s": "build timeout {:g} s",
    "memory_gib": "memory {:g} GiB",
}


def printable(text: str) -> str:
    """Writes control characters as escapes, such as `\\x1b`. Newlines and tabs are kept."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int | None = None) -> str:
    line = _LINE_BREAK.sub(" ", printable(text))
    return line if limit is None or len(line) <= limit else f"{line[: limit - 3]}..."


def significant(value: float) -> str:
    """Three digits, without an exponent for any likely value."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def ratio(value: float | None) -> str:
    return "" if value is None else f"{significant(value)}x"


def with_margin(speedup: Speedup | None) -> str:
    """`1.93x ±0.4%`, by the farther end of the interval. A wide one is asymmetric, so both ends are shown."""
    if speedup is None or speedup.value <= 0:
        return ""
    percent = 100 * max(speedup.high - speedup.value, speedup.value - speedup.low) / speedup.value
    if percent > 30:
        low, high = (f"{end:.2g}" if end < 10 else f"{end:.0f}" for end in (speedup.low, speedup.high))
        return f"{ratio(speedup.value)} ({low}-{high})"
    return f"{ratio(speedup.value)} ±{max(percent, 0.1):.{1 if percent < 9.95 else 0}f}%"


def duration(time_us: float | None) -> str:
    if time_us is None:
        return ""
    unit, scale = ("s", 1e6) if time_us >= 1e6 else ("ms", 1e3) if time_us >= 1e3 else ("us", 1)
    return f"{significant(time_us / scale)} {unit}"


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


def venue(device: str, card: str, settings: Settings) -> str:
    """Where and how a board was measured: the card, and the settings that are not the default."""
    parts = (
        machine(device, card),
        f"{settings.mode} mode only" if settings.mode != "both" else "",
        settings.precision,
        "TF32 allowed" if settings.allow_tf32 else "",
        "checked only" if settings.check_only else "",
        "by the wall clock" if settings.rank == "wall" else "",
        "Triton interpreted" if settings.triton_interpret else "",
        f"sizes {' x '.join(map(str, settings.sizes))}" if settings.sizes else "",
        "checked at that shape alone" if settings.sizes and settings.only_sizes else "",
        *(
            text.format(value)
            for name, text in _SETTINGS.items()
            if (value := getattr(settings, name)) != getattr(Settings, name)
        ),
    )
    return ", ".join(filter(None, parts))
