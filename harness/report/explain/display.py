"""One record in full, for the terminal."""

from collections.abc import Sequence

from rich.text import Text

from harness.record import Failure, Footprint, Launch, Profile, Record, Verdict, mismatch
from harness.record.host_limit import host_limit
from harness.record.launches import Kernel, busy_us, short_name
from harness.record.launches import kernels as by_kernel
from harness.record.reasons import circumstances, terms_in
from harness.report import figures, wording
from harness.report.explain import error_map, speed
from harness.report.explain.counters import LaunchCounters
from harness.report.screen import Screen, table
from harness.report.terminal import headline
from harness.report.timing_table import timing_table
from harness.results.keys import conditions_of
from harness.results.store import Store

_MOST_KERNELS = 12
_MOST_PICTURES = 2
_LOG_LINES = 25


def show(screen: Screen, record: Record, store: Store) -> None:
    screen.say(headline(record))
    venue = wording.venue(conditions_of(record))
    screen.say(f"Judged on {venue} at {wording.moment(record.created)}, with seed {record.seed}.", "dim")
    failures = record.failures if record.verdict.scored else ()  # an unscored verdict's failures are not the solution's
    if record.reason and not any(failure.message in record.reason for failure in failures):
        screen.say()
        screen.say(record.reason)
    drawn: set[Footprint | None] = {None}
    for failure in failures:
        _failure(screen, failure, with_footprint=failure.footprint not in drawn and len(drawn) <= _MOST_PICTURES)
        drawn.add(failure.footprint)
    for meaning in terms_in(" ".join(f"{failure.trial} {failure.message}" for failure in failures)):
        screen.say(meaning, "dim", indent=2)
    if record.log.strip() and record.verdict != Verdict.CORRECT:
        _log(screen, record, store)
    if figures.timings(record):
        _timings(screen, record)
    for profile in record.profiles:
        _profile(screen, profile)
    if resources := [kernel for build in record.builds for kernel in build.kernels]:
        screen.heading("Compiled kernels")
        rows = (
            (_name(kernel.name), str(kernel.registers), *map(wording.size, (kernel.spill_bytes, kernel.shared_bytes)))
            for kernel in resources
        )
        screen.draw(table(("kernel", "registers", "spills", "static shared"), rows), indent=2)
    _list(screen, "What to look at", speed.findings(record))
    cautions = [one for one in record.cautions if not (one.kind == "host_bound" and host_limit(record))]  # said above
    _list(screen, "Cautions", [f"{caution.kind}: {caution.advice}" for caution in cautions])
    _list(screen, "Notes", record.notes)
    _list(screen, "The problem fails its audit", record.audit)


def show_counters(screen: Screen, launches: Sequence[LaunchCounters]) -> None:
    for number, launch in enumerate(launches, 1):
        screen.heading(f"Counters of launch {number}: {_name(launch.kernel)}")
        rows = ((counter.name, f"{counter.value:,.10g}", counter.unit) for counter in launch.counters)
        screen.draw(table(("counter", "value", "unit"), rows, left=(0, 2)), indent=2)


def _failure(screen: Screen, failure: Failure, *, with_footprint: bool) -> None:
    title = ", ".join(filter(None, (failure.trial, *circumstances(failure), failure.tensor)))
    screen.heading(f"Failed{' under stress' * failure.stress}: {title}")
    screen.say(failure.message, indent=2)
    if with_footprint:
        show_mismatch(screen, failure)


def show_mismatch(screen: Screen, failure: Failure) -> None:
    if not failure.footprint:
        return
    reading = mismatch.read(failure.footprint)
    screen.say()
    screen.say(reading.total, indent=2)
    for place in reading.places:
        screen.say(place, indent=4)
    if lines := error_map.picture(failure.footprint):
        screen.say()
        for line in map(Text, lines):
            line.highlight_regex(f"[{error_map.SHADES[1:]}]+", "red")
            screen.say(line, indent=2)
        others = ", over all the other dimensions" * (len(failure.footprint.axes) > 2)
        screen.say(f"· right, ░ some wrong, █ mostly wrong{others}", "dim", indent=2)
    screen.say()
    for suspect in reading.suspects:
        screen.say(suspect, "yellow", indent=2)


def _log(screen: Screen, record: Record, store: Store) -> None:
    """Shows the start of a compiler's log, and the end of any other."""
    lines = record.log.strip().split("\n")
    from_top = record.verdict == Verdict.COMPILE_ERROR
    shown = lines[:_LOG_LINES] if from_top else lines[-_LOG_LINES:]
    screen.heading("Log" if shown == lines else "Start of the log" if from_top else "End of the log")
    screen.verbatim("\n".join(wording.one_line(line.expandtabs(), 300) for line in shown), indent=2)
    screen.verbatim(f"All of it: {store.log_file(record)}", "dim", indent=2)


def _timings(screen: Screen, record: Record) -> None:
    titles, *rows = timing_table(record)
    screen.heading(wording.time_title(record.device, record.settings))
    inputs = titles.index("inputs")
    screen.draw(table(titles, rows, left=(inputs, *range(titles.index("speedup")))), indent=2)
    if by_workload := wording.by_workload(record):
        screen.say(by_workload, indent=2)
    if figures.lacks_gpu_time(record):
        screen.say(wording.NO_GPU_TIME, indent=2)
    if record.device != "cuda":
        screen.say("Kernel times, launches, peak memory and the trace need a GPU.", "dim", indent=2)


def _profile(screen: Screen, profile: Profile) -> None:
    screen.heading(f"One call in {wording.cell_name(profile.workload, profile.mode)} mode")
    columns = max(20, screen.console.width - 32)  # for a name, so that each kernel has one line
    rows = [
        *_kernel_rows("solution", profile.launches, profile.peak_bytes, columns),
        ("", "", "", ""),
        *_kernel_rows("eager", profile.eager_launches, profile.eager_peak_bytes, columns),
    ]
    screen.draw(table(("kernel (* its own)", "launches", "time", "share"), rows), indent=2)


def _kernel_rows(who: str, launches: Sequence[Launch], peak_bytes: int, columns: int) -> list[Sequence[str | Text]]:
    total_us, kernels = busy_us(launches), by_kernel(launches)
    if rest := kernels[_MOST_KERNELS:]:
        sums = sum(kernel.launches for kernel in rest), sum(kernel.total_us for kernel in rest)
        kernels[_MOST_KERNELS:] = [Kernel(wording.count(len(rest), "other"), *sums, own=False)]
    totals = (f"{who}, peak memory {wording.size(peak_bytes)}", str(len(launches)), wording.duration(total_us), "")
    return [
        [Text(cell, "bold") for cell in totals],
        *(
            (
                f"{'*' if kernel.own else ' '} {_name(kernel.name, columns)}",
                str(kernel.launches),
                wording.duration(kernel.total_us),
                f"{kernel.total_us / (total_us or 1):.0%}",
            )
            for kernel in kernels
        ),
    ]


def _name(kernel: str, columns: int = 90) -> str:
    return wording.one_line(short_name(kernel), columns)


def _list(screen: Screen, title: str, items: Sequence[str]) -> None:
    if items:
        screen.heading(title)
    for item in items:
        screen.say(f"- {item}", indent=2)
