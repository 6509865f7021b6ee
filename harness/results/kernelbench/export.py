"""Writes the two files that KernelBench's analysis script reads."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from pathlib import Path

from harness.errors import UsageError
from harness.record import Record
from harness.results.constant_answers import ProblemId
from harness.results.excerpt import R
from harness.results.kernelbench.recorded import EVAL_RESULTS, read_eval_results
from harness.results.kernelbench.result import EVALUATOR, result_of
from harness.results.kernelbench.runs import Run
from harness.sources.naming import sample_of
from harness.system.paths import holds, write_if_changed

BASELINE = "eval_baseline.json"
_ENTRY_FIELDS = ("compiled", "correctness", "metadata", "runtime", "runtime_stats")
_NOT_TIMED = json.dumps({"mean": 0.0, "num_trials": 0})

Part = Callable[[R], str]


def entry(record: Record) -> str:
    """A sample's entry of `eval_results.json`. One that was not judged has none, and so is a miss."""
    if not (record.verdict.scored and (sample := sample_of(record.solution))):
        return ""
    result = result_of(record).model_dump()
    return json.dumps({"sample_id": sample.sample_id} | {name: result[name] for name in _ENTRY_FIELDS})


def baseline(record: Record) -> str:
    """Eager's times beside a sample 0, for `eval_baseline.json`."""
    if not (sample := sample_of(record.solution)) or sample.sample_id:
        return ""
    return json.dumps(times) if (times := result_of(record).ref_runtime_stats) else _NOT_TIMED


def write_runs(
    folder: Path,
    all_runs: Sequence[Run[R]],
    entry_of: Part[R],
    baseline_of: Part[R],
    left_out: Set[ProblemId] = frozenset(),
) -> None:
    """One pair of files for each level of each run, in `kernelbench/<run>_level<L>/`, without the problems `left_out`.

    The format has no place for a level, so `folder` itself gets a copy only while its newest run has just one.
    A run that was measured in several ways is written as the one with the most samples, and of equals the newest.
    A file that anything else wrote is left alone.
    """
    ordered = sorted((run for run in all_runs if not run.is_partial), key=lambda run: (len(run.samples), run.created))
    runs = {run.label: run for run in ordered}.values()
    if not runs:
        return
    texts = {run.label: (_entries(run, entry_of, left_out), _baselines(run, baseline_of, left_out)) for run in runs}
    for label, pair in texts.items():
        _write(folder / "kernelbench" / re.sub(r"[^\w.-]", "_", label), *pair)
    latest = max(runs, key=lambda run: run.created)
    if sum(run.name == latest.name for run in runs) == 1:
        _write(folder, *texts[latest.label])
    elif os.path.exists(folder / EVAL_RESULTS) and _may_replace(folder / EVAL_RESULTS):
        for name in (EVAL_RESULTS, BASELINE):
            (folder / name).unlink(missing_ok=True)


def _write(folder: Path, entries: str, baselines: str) -> None:
    if holds(folder / EVAL_RESULTS, entries) or _may_replace(folder / EVAL_RESULTS):
        write_if_changed(folder / BASELINE, baselines)
        write_if_changed(folder / EVAL_RESULTS, entries)


def _entries(run: Run[R], entry_of: Part[R], left_out: Set[ProblemId]) -> str:
    """One line for each sample."""
    entries = defaultdict(list)
    for sample, record in run.samples.items():
        if run.id_of(sample.problem_id) not in left_out and (text := entry_of(record)):
            entries[sample.problem_id].append(f"    {text}")
    return _object([f'  "{number}": [\n' + ",\n".join(own) + "\n  ]" for number, own in entries.items()]) + "\n"


def _baselines(run: Run[R], baseline_of: Part[R], left_out: Set[ProblemId]) -> str:
    """The script divides by the number of problems listed here: also those whose sample is missing or unjudged."""
    firsts = {sample.problem_id: record for sample, record in run.samples.items() if sample.sample_id == 0}
    times = []
    for number, file in run.problems.items():
        first = firsts.get(number)
        if number not in run.firsts_measured_otherwise and run.id_of(number) not in left_out:
            times.append(f"  {json.dumps(file)}: {baseline_of(first) if first else _NOT_TIMED}")
    return f'{{"level{run.level}": {_object(times)}}}\n'


def _object(members: Sequence[str]) -> str:
    return "{\n" + ",\n".join(members) + "\n}"


def _may_replace(path: Path) -> bool:
    if not os.path.lexists(path):
        return True
    try:
        return all(entry.evaluator == EVALUATOR for entry in read_eval_results(path))
    except UsageError:
        return False
