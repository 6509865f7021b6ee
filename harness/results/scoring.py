"""KernelBench's measures of a set of solutions.

`fragile` counts as correct: it passes everything that its problem declares. A verdict that says nothing about the
solution is never a miss, so a problem that has only such verdicts leaves the denominator.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from harness.record import Verdict
from harness.results.excerpt import Result
from harness.results.ranking import score

_SCORED = {verdict for verdict in Verdict if verdict.scored}
_ACCEPTED = {verdict for verdict in Verdict if verdict.accepted}


def speedup_of(record: Result) -> float | None:
    """The geometric mean over the modes that were timed, train and eval. None unless the solution was accepted."""
    found = score(record)
    return found.value if found else None


def fast_p(records: Sequence[Result], p: float, *, problems: int | None = None) -> float:
    """The share of problems with a correct solution whose speedup is strictly above `p`.

    A problem with several records counts by its best; for KernelBench's figure, pass each problem's sample 0.
    `problems` is the size of the benchmark, where some of its problems have no record. Those are misses.
    """
    hits = sum(speedup > p for speedup in best_speedups(records))
    total = problems_scored(records, problems=problems)
    return hits / total if total else 0.0


def geometric_mean_speedup(records: Sequence[Result]) -> float | None:
    """Over the problems that have a correct solution, each by its best."""
    return geometric_mean(best_speedups(records))


def pass_at_k(records: Sequence[Result], k: int, *, problems: int | None = None) -> float:
    """The chance that one of `k` samples is correct, averaged over the problems.

    This is the unbiased estimate, 1 - C(wrong, k) / C(samples, k). A problem with fewer than `k` samples uses them all.
    """
    if k < 1:
        raise ValueError(f"k is {k}; it must be at least 1")
    scored = Counter(record.problem for record in records if record.verdict in _SCORED)
    right = Counter(record.problem for record in records if record.verdict in _ACCEPTED)
    chances = [1 - math.comb(n - right[problem], min(k, n)) / math.comb(n, min(k, n)) for problem, n in scored.items()]
    total = problems_scored(records, problems=problems)
    return math.fsum(chances) / total if total else 0.0


def problems_scored(records: Sequence[Result], *, problems: int | None = None) -> int:
    """The denominator of `fast_p` and `pass_at_k`."""
    without_a_record = max(0, (problems or 0) - len({record.problem for record in records}))
    return len({record.problem for record in records if record.verdict in _SCORED}) + without_a_record


def _scored_by_problem(records: Iterable[Result]) -> list[list[Result]]:
    by_problem = defaultdict(list)
    for record in records:
        if record.verdict in _SCORED:
            by_problem[record.problem].append(record)
    return list(by_problem.values())


def best_speedups(records: Iterable[Result]) -> list[float]:
    """One for each problem that has a timed, correct solution."""
    each = (list(filter(None, map(speedup_of, samples))) for samples in _scored_by_problem(records))
    return [max(speedups) for speedups in each if speedups]


def geometric_mean(values: Sequence[float]) -> float | None:
    if not values or min(values) <= 0:
        return None
    # exp(log(x)) is not always x, and fast_p's threshold is strict.
    return values[0] if len(set(values)) == 1 else statistics.geometric_mean(values)
