"""Words a record for a model's next turn: what helps most comes first, and the rest goes in as far as it fits."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import Protocol

from harness.errors import UsageError
from harness.record import compiler_errors, launches, mismatch
from harness.record.host_limit import Timed, host_limit
from harness.record.means import Means, overall
from harness.record.parts import CONSTRUCT, LOAD, Build, Failure, Profile, Speedup, Verdict
from harness.record.reasons import circumstances, terms_in
from harness.settings import Settings

_MOST_ERRORS, _MOST_FAILURES, _MOST_KERNELS, _MOST_OPERATORS = 5, 3, 5, 12
_TRACEBACK_LINES, _PRINTED_LINES = 14, 8
_LINE_CHARACTERS, _MESSAGE_CHARACTERS = 240, 700

_GUTTER = re.compile(r"\s*\d*\s*\|")  # of g++'s excerpts
_QUOTED_PATH = re.compile(r"""(["'])(?:~|\.{1,2})?/[^"'\n]{0,1000}/([^/"'\n]{0,255})\1""")
_PATH = re.compile(r"""(?:(?<![\w.)\]>/*])|(?<=\B-[IL])|(?<=file://))(?:~|\.{1,2})?/(?:[^\s/:"'`,;()<>]+/)+""")
_SEED = re.compile(r" ?\(?--seed \d+(?: repeats it)?\)?")
_UNPRINTABLE = re.compile("\x1b\\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_HEADLINES = {
    Verdict.CORRECT: "The solution is correct.",
    Verdict.FRAGILE: "The solution is fragile: right on the problem's own inputs, and wrong under stress.",
    Verdict.INCORRECT: "The solution is incorrect.",
    Verdict.INVALID: "The solution is invalid.",
    Verdict.COMPILE_ERROR: "The solution does not compile (compile_error).",
    Verdict.RUNTIME_ERROR: "The solution failed as it ran (runtime_error).",
    Verdict.TIMEOUT: "The solution ran out of time (timeout).",
    Verdict.CRASHED: "The solution crashed.",
    Verdict.NEEDS_GPU: "The solution was not judged on this machine (needs_gpu).",
    Verdict.PROBLEM_ERROR: "The solution was not judged, since the problem is at fault (problem_error).",
    Verdict.HARNESS_ERROR: "The solution was not judged, since the machine is at fault (harness_error).",
}


class Judged(Timed, Protocol):
    """What feedback reads of a `Record`, which cannot be imported here since it imports this module."""

    @property
    def reason(self) -> str: ...
    @property
    def failures(self) -> tuple[Failure, ...]: ...
    @property
    def speedups(self) -> dict[str, Speedup]: ...
    @property
    def wall_speedups(self) -> dict[str, Speedup]: ...
    @property
    def gpu_speedups(self) -> dict[str, Speedup]: ...
    @property
    def workloads(self) -> dict[str, Means]: ...
    @property
    def clock(self) -> str: ...
    @property
    def speedups_vs_compile(self) -> dict[str, Speedup]: ...
    @property
    def own_kernel(self) -> str: ...
    @property
    def torch_operators(self) -> tuple[str, ...]: ...
    @property
    def profiles(self) -> tuple[Profile, ...]: ...
    @property
    def builds(self) -> tuple[Build, ...]: ...
    @property
    def log(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def settings(self) -> Settings: ...
    @property
    def seed(self) -> int: ...
    @property
    def timing_seed(self) -> int: ...
    @property
    def problem_path(self) -> str: ...
    @property
    def solution_path(self) -> str: ...


def feedback(record: Judged, limit: int) -> str:
    if limit < 0:
        raise UsageError(f"The limit is {limit}. Give a number of characters.")
    headline, *parts = (_public(part, record) for part in _parts(record) if part)
    text = "\n".join([headline, *parts[:1]])
    if len(text) > limit:
        return _cut(text, limit)
    for part in parts[1:]:
        if len(text) + 1 + len(part) <= limit:
            text += f"\n{part}"
    return text


def _parts(record: Judged) -> Iterator[str]:
    """In the order of their use to a model. Each but the first two goes in whole, or not at all."""
    yield _HEADLINES[record.verdict]
    if not (record.verdict.scored and record.failures):
        yield _cut(record.reason, _MESSAGE_CHARACTERS)
    else:
        yield from _failure(record.failures[0], record)
    if record.verdict.accepted:
        yield from _speed(record)
    if record.verdict.scored:
        others = {failure.trial: failure for failure in record.failures if failure.trial != record.failures[0].trial}
        for failure in islice(others.values(), _MOST_FAILURES - 1):
            yield next(_failure(failure, record))
    if record.verdict.scored and not record.verdict.accepted:
        yield from _log(record)
    yield from terms_in(" ".join(f"{failure.trial} {failure.message}" for failure in record.failures[:1]))


def _failure(failure: Failure, record: Judged) -> Iterator[str]:
    details = ", ".join(circumstances(failure))
    trial = {LOAD: "", CONSTRUCT: "constructing the model"}.get(failure.trial, failure.trial)
    place = f"{trial} ({details})" if trial and details else trial
    text = f"{place}{': ' if place else ''}{_cut(failure.message, _MESSAGE_CHARACTERS)}"
    line = compiler_errors.line_named(failure.message, PurePath(record.solution_path).name or "solution.py")
    yield "\n".join([text, *_source_line(record, line)])
    if failure.footprint:
        reading = mismatch.read(failure.footprint)
        yield "\n".join([reading.total, *(f"  {place}" for place in reading.places)])
        yield from reading.suspects


def _source_line(record: Judged, number: int) -> list[str]:
    line = "".join(record.source.split("\n")[number - 1 : number]).strip() if number > 0 else ""
    return [f"  {number} | {_cut(line, _LINE_CHARACTERS)}"] if line else []


def _speed(record: Judged) -> Iterator[str]:
    where = "on the GPU" if record.device == "cuda" else "on a CPU"
    if record.settings.check_only:
        yield "It was only checked, and not timed."
    clock = "by GPU time" if record.clock == "gpu" else "for each call of a loop"
    yield _speedups(f"Speedup over PyTorch {where}, {clock}", record.speedups)
    if record.clock == "wall":
        yield _speedups("By GPU time alone", record.gpu_speedups)
    elif record.format > 1:
        yield _speedups("For each call of a loop, with the host's work", record.wall_speedups)
    yield host_limit(record)
    if each := {name: found for name, part in record.workloads.items() if (found := overall(part.speedups))}:
        yield _speedups("By workload", each)
    yield _speedups("Speedup over torch.compile", record.speedups_vs_compile)
    if record.own_kernel == "unused":
        yield "No kernel of its own computes the output."
    if operators := record.torch_operators:
        more = f" and {len(operators) - _MOST_OPERATORS} more" if len(operators) > _MOST_OPERATORS else ""
        yield f"PyTorch operators that it still calls: {', '.join(operators[:_MOST_OPERATORS])}{more}."
    for profile in record.profiles[:1]:
        yield _kernels(profile)
    for kernel in islice((k for build in record.builds for k in build.kernels if k.spill_bytes), _MOST_KERNELS):
        yield f"{_kernel_name(kernel.name)} spills {kernel.spill_bytes} bytes at {kernel.registers} registers."


def _speedups(title: str, by_mode: dict[str, Speedup]) -> str:
    told = (f"{s.value:.2f}x in {mode} (95% interval {s.low:.2f} to {s.high:.2f})" for mode, s in by_mode.items())
    return f"{title}: {', '.join(told)}." if by_mode else ""


def _kernels(profile: Profile) -> str:
    total_us, eager_us = launches.busy_us(profile.launches), launches.busy_us(profile.eager_launches)
    if not total_us:
        return ""
    where = ", ".join(filter(None, (profile.workload, profile.mode)))
    title = (
        f"One call in {where} takes {total_us:.1f} us of GPU time in {len(profile.launches)} launches, "
        f"and PyTorch's {eager_us:.1f} us in {len(profile.eager_launches)}. The slowest kernels:"
    )
    rows = (
        f"  {kernel.total_us:.1f} us ({kernel.total_us / total_us:.0%}) {_kernel_name(kernel.name)}, "
        f"{'its own' if kernel.own else 'from a library'}{f', {kernel.launches} launches' * (kernel.launches > 1)}"
        for kernel in launches.kernels(profile.launches)[:_MOST_KERNELS]
    )
    return "\n".join([title, *rows])


def _kernel_name(name: str) -> str:
    return _cut(launches.short_name(name), 80)


def _log(record: Judged) -> Iterator[str]:
    """A compiler's first errors, or else the end of a traceback; and then the last that the solution printed."""
    log, _, printed = record.log.partition(compiler_errors.PRINTED)
    lines = log.strip().split("\n")
    if record.verdict == Verdict.COMPILE_ERROR and (errors := list(islice(_errors(lines, record), _MOST_ERRORS))):
        yield from errors
    elif record.verdict != Verdict.INCORRECT:
        yield _tail("", [line for line in lines if not line.startswith("$ ")], _TRACEBACK_LINES, record)
    yield _tail("The last that it printed:", printed.split("\n"), _PRINTED_LINES, record)


def _tail(title: str, lines: list[str], most: int, record: Judged) -> str:
    kept = [line for line in lines if line.strip(" ^~")][-most:]
    shown = [_cut(_public(line[: 10 * _LINE_CHARACTERS], record), _LINE_CHARACTERS) for line in kept]
    return "\n".join(filter(None, [title, *shown])) if shown else ""


def _errors(lines: list[str], record: Judged) -> Iterator[str]:
    """Each error with the compiler's excerpt and notes. The failure has told the first, with its line in the file."""
    seen: set[str] = set()
    for error in compiler_errors.read("\n".join(lines)):
        line, *context = (lines[at] for at in error.log_lines)
        if line in seen:
            continue
        context = [_GUTTER.sub("   ", after, count=1) if _GUTTER.match(after) else after for after in context]
        if not seen and error.message in record.reason:
            told = [after for after in context if after.strip() not in record.source]
        else:  # the compiler's line numbers are those of a generated file
            told = [f"error: {error.message}" if error.file else line, *context]
        seen.add(line)
        yield _tail("", told, len(told), record)


def _public(text: str, record: Judged) -> str:
    """Without folders, the seeds and control characters."""
    text = _UNPRINTABLE.sub("", text)
    for path in (record.solution_path, record.problem_path):
        if folder := path.rpartition("/")[0]:
            text = re.sub(rf"""(?:/[^\s"']*)?{re.escape(folder)}/""", "", text)
    text = _SEED.sub("", _PATH.sub("", _QUOTED_PATH.sub(r"\1\2\1", text)))
    # A drawn seed is long. A short one was chosen by the user, and its digits stand in sizes and values too.
    for seed in (record.timing_seed, record.seed):
        text = text.replace(str(seed), "?") if seed >= 10**5 else text
    return text


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: max(limit - 3, 0)]}..."[:limit]
