"""How many single faults in correct kernels the checks catch, beside KernelBench's rule.

Usage, on a GPU: python -m benchmarks.mutants PROBLEMS SOLUTIONS --results DIR [--count 170] [--seed 0]
Without one:     python -m benchmarks.mutants PROBLEMS SOLUTIONS --results DIR --only write|compile

DIR gets the records, the mutants as a folder of solutions, and mutants.csv. A second run goes on from its records.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import pandas

from benchmarks.mutations import KINDS, Change, choose
from harness import Evaluator, HarnessError, Record, Settings, UsageError, Verdict
from harness.engine.launch import ForkServers
from harness.engine.protocol.evaluating import Order
from harness.job import Job, digest
from harness.results.constant_answers import has_constant_answer
from harness.results.resume import is_reusable
from harness.results.store import Store
from harness.schedule.local import BUILD_MEMORY_BYTES
from harness.schedule.prebuild import prebuild
from harness.schedule.task import Task
from harness.sources.discover import find_jobs
from harness.system.cards import find_cards
from harness.system.memory import free_bytes
from harness.system.paths import shown, write_atomically
from harness.system.processes import usable_cores

Records = dict[tuple[str, str], Record]
REJECTED, FRAGILE, SURVIVED = COUNTED = "rejected", "newly fragile", "survived"
NOT_COMPILED, NOT_JUDGED = "does not compile", "not judged"


@dataclass(frozen=True)
class Mutant:
    original: Job
    change: Change

    @property
    def job(self) -> Job:
        """It keeps its original's path, and so the files beside that."""
        source = self.original.solution
        text = self.change.applied_to(source.text)
        name = f"{source.name.replace('/', '-')}-{self.change.kind}-{digest(text)[:8]}"
        return replace(self.original, solution=replace(source, name=name, text=text))

    def file(self, results: Path) -> Path:
        return results / "mutants" / self.original.problem.name / f"{self.job.solution.name}.py"

    def describe(self) -> str:
        source = self.original.solution
        before, after = self.change.before_and_after(source.text)
        place = f"{shown(Path(source.path))}:{self.change.line_in(source.text)}"
        return f"{place}: {self.change.kind}, {self.change.description}\n  - {before}\n  + {after}"


def plant(originals: Sequence[Job], count: int, seed: int, results: Path) -> list[Mutant]:
    chosen = choose(dict(enumerate(job.solution.text for job in originals)), count, seed)
    if not chosen:
        raise UsageError(
            "There is nothing to mutate. Give correct solutions with a CUDA or Triton kernel in their own file."
        )
    mutants = [Mutant(originals[index], change) for index, change in sorted(chosen)]
    for mutant in mutants:
        write_atomically(mutant.file(results), mutant.job.solution.text)
    print(f"{len(mutants)} mutants of {len(dict(chosen))} solutions are in {results / 'mutants'}.", flush=True)
    return mutants


def write_table(mutants: Sequence[Mutant], results: Path, **columns: Sequence[object]) -> pandas.DataFrame:
    rows = []
    for mutant in mutants:
        source, change = mutant.original.solution, mutant.change
        place = shown(mutant.file(results)), shown(Path(source.path)), change.line_in(source.text)
        rows.append((*place, change.kind, change.description, *change.before_and_after(source.text)))
    names = ["mutant", "original", "line", "kind", "change", "before", "after"]
    table = pandas.DataFrame(rows, columns=names).assign(**columns)
    table.to_csv(results / "mutants.csv", index=False)
    return table


def compile_all(mutants: Sequence[Mutant], results: Path) -> None:
    """Imports each file, which fills the build cache. No model is constructed, and no reference runs."""
    card, settings = find_cards("cpu")[0], Settings(device="cpu")
    jobs = {job.row: job for mutant in mutants for job in (mutant.original, mutant.job)}
    builders = max(1, min(usable_cores(), free_bytes(1.0) // BUILD_MEMORY_BYTES))
    with ThreadPoolExecutor(builders) as pool, closing(ForkServers()) as servers:
        builds = pool.map(lambda job: len(prebuild(servers, Task(job, settings, 0, Order()), card)), jobs.values())
        built = dict(zip(jobs, builds, strict=True))
    outcomes = []
    for mutant in mutants:
        wanted = built[mutant.original.row]
        found = "compiles" if built[mutant.job.row] >= wanted else NOT_COMPILED
        outcomes.append(found if wanted else "unknown, since its original builds nothing on import")
        if outcomes[-1] == NOT_COMPILED:
            print(mutant.describe())
    write_table(mutants, results, outcome=outcomes)
    print(_tally(outcomes))


def judge(evaluator: Evaluator, jobs: Sequence[Job], store: Store, records: Records) -> None:
    """Adds to `records` as they come, so that an interrupted run can report those that it has."""
    for job in jobs:
        for record in store.read(job.row).current:
            if is_reusable(record, job, evaluator.settings, evaluator.card.name, evaluator.versions):
                records[job.row] = record
    due = [job for job in jobs if job.row not in records]
    print(f"Judging {len(due)}; {len(jobs) - len(due)} are stored.", file=sys.stderr, flush=True)
    for job, record in evaluator.run(due):
        store.add(record)
        records[job.row] = record


def why_not_mutated(original: Record) -> str:
    """Empty unless its mutants would all be caught, or all survive, whatever the change."""
    if not original.verdict.accepted:
        return "not accepted"
    if not (original.kernelbench and original.kernelbench.correct):
        return "rejected by KernelBench's rule"
    if has_constant_answer(original):
        return "the problem's answer does not depend on its inputs"
    return "no kernel of its own does the work" if original.own_kernel == "unused" else ""


def outcome_of(mutant: Record | None, original: Record) -> str:
    if mutant is None or not mutant.verdict.scored:
        return NOT_JUDGED
    fell_back = mutant.verdict.accepted and len(mutant.builds) < len(original.builds)
    if mutant.verdict == Verdict.COMPILE_ERROR or fell_back:
        return NOT_COMPILED
    if not mutant.verdict.accepted:
        return REJECTED
    failed, failed_before = ({(f.workload, f.trial, f.mode) for f in one.failures} for one in (mutant, original))
    return FRAGILE if failed - failed_before else SURVIVED


def report_originals(originals: Sequence[Record]) -> None:
    judged = [record for record in originals if record.verdict.scored]
    flagged = sum(record.verdict != Verdict.CORRECT for record in judged)
    print(f"Originals: {_tally([record.verdict for record in originals])}.")
    print(f"Flagged: {_share(flagged, len(judged))}. ", end="")
    print(f"By KernelBench's rule: {_share(sum(map(_fails_kernelbench, judged)), len(judged))}.")
    for record in originals:
        if (why := why_not_mutated(record)) or record.verdict != Verdict.CORRECT:
            print(f"  {record.problem}/{record.solution}: {record.verdict}{f', not mutated ({why})' * bool(why)}")
            print(f"    {record.reason[:300]}\n" * bool(record.reason), end="")


def report_mutants(mutants: Sequence[Mutant], records: Records, results: Path) -> None:
    found = [records.get(mutant.job.row) for mutant in mutants]
    outcomes = [outcome_of(record, records[one.original.row]) for one, record in zip(mutants, found, strict=True)]
    table = write_table(
        mutants,
        results,
        outcome=outcomes,
        caught_by_kernelbench=[record is not None and _fails_kernelbench(record) for record in found],
        verdict=[record.verdict if record else "" for record in found],
        reason=[record.reason if record else "" for record in found],
    )
    counted, rows = table[table.outcome.isin(COUNTED)], []
    for kind in (*KINDS, "all"):
        if len(part := counted if kind == "all" else counted[counted.kind == kind]):
            rejected, fragile = ((part.outcome == outcome).sum() for outcome in (REJECTED, FRAGILE))
            shares = (_share(caught, len(part)) for caught in (rejected + fragile, part.caught_by_kernelbench.sum()))
            rows.append((kind, rejected, fragile, *shares))
    names = ["kind", REJECTED, FRAGILE, "caught", "by KernelBench's rule"]
    print(f"\n{pandas.DataFrame(rows, columns=names).to_markdown(index=False)}\n")
    print(f"Their verdicts: {_tally(list(counted.verdict))}.")
    print(f"Left out: {_tally([outcome for outcome in outcomes if outcome not in COUNTED])}.")
    print(f"\n{outcomes.count(SURVIVED)} survived:")
    for mutant, outcome, by_kernelbench in zip(mutants, outcomes, table.caught_by_kernelbench, strict=True):
        if outcome == SURVIVED:
            print(mutant.describe() + "\n  KernelBench's rule catches it." * by_kernelbench)


def measure(evaluator: Evaluator, originals: Sequence[Job], count: int, seed: int, results: Path) -> None:
    store, records = Store(results), Records()
    print(evaluator.card.name)
    judge(evaluator, originals, store, records)
    report_originals([records[job.row] for job in originals])
    mutants = plant([job for job in originals if not why_not_mutated(records[job.row])], count, seed, results)
    try:
        judge(evaluator, [mutant.job for mutant in mutants], store, records)
    finally:
        report_mutants(mutants, records, results)


def _fails_kernelbench(record: Record) -> bool:
    return record.kernelbench is not None and not record.kernelbench.correct


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole}" + (f" ({part / whole:.0%})" if whole else "")


def _tally(words: Sequence[str]) -> str:
    return ", ".join(f"{count} {word}" for word, count in Counter(words).most_common()) or "none"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", type=Path)
    parser.add_argument("solutions", type=Path, help="a folder of solutions that are believed to be correct")
    parser.add_argument("--results", type=Path, required=True, metavar="DIR")
    parser.add_argument("--count", type=int, default=170, help="of mutants")
    parser.add_argument("--seed", type=int, default=0, help="of the choice of mutants, and of the trials")
    parser.add_argument("--only", choices=("write", "compile"), help="mutate every solution, and judge nothing")
    parser.add_argument("--timeout", type=float, default=Settings.timeout_s, help="of one solution, in seconds")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    args = parser.parse_args(arguments)
    if args.count < 1:
        parser.error(f"--count is {args.count}. Give a positive integer.")
    if args.results.resolve().is_relative_to(args.solutions.resolve()):
        parser.error("--results is inside the solutions, where the next run would mutate the mutants. Move it out.")
    try:
        originals = find_jobs(args.problems, args.solutions)
        if args.only:
            write_table(mutants := plant(originals, args.count, args.seed, args.results), args.results)
            if args.only == "compile":
                compile_all(mutants, args.results)
            return
        checks = Settings(check_only=True, kernelbench_rule=True)
        with Evaluator(replace(checks, device=args.device, seed=args.seed, timeout_s=args.timeout)) as evaluator:
            measure(evaluator, originals, args.count, args.seed, args.results)
    except (UsageError, HarnessError) as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted. The same command goes on from here.\n")


if __name__ == "__main__":
    main()
