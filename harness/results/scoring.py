"""KernelBench's measures of a set of solutions.

`fragile` counts as correct: it passes everything that its problem declares. A sample that could not be judged is a
miss: if it left the denominator, a model could raise its score by importing a missing package in its wrong samples.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from harness.results.excerpt import R, Result
from harness.results.ranking import score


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
    samples = Counter(record.problem for record in records)
    right = Counter(record.problem for record in records if record.verdict.accepted)
    chances = [1 - math.comb(n - right[problem], min(k, n)) / math.comb(n, min(k, n)) for problem, n in samples.items()]
    total = problems_scored(records, problems=problems)
    return math.fsum(chances) / total if total else 0.0


def problems_scored(records: Sequence[Result], *, problems: int | None = None) -> int:
    """The denominator of `fast_p` and `pass_at_k`."""
    return max(problems or 0, len({record.problem for record in records}))


def best_of_each(records: Iterable[R]) -> list[R]:
    """For each problem that has a timed, accepted solution, the fastest, whether `correct` or `fragile`."""
    best: dict[str, tuple[float, R]] = {}
    for record in records:
        if (speedup := speedup_of(record)) and speedup > best.get(record.problem, (0.0,))[0]:
            best[record.problem] = speedup, record
    return [record for _, record in best.values()]


def best_speedups(records: Iterable[Result]) -> list[float]:
    return list(filter(None, map(speedup_of, best_of_each(records))))


def geometric_mean(values: Sequence[float]) -> float | None:
    if not values or min(values) <= 0:
        return None
    # exp(log(x)) is not always x, and fast_p's threshold is strict.
    return values[0] if len(set(values)) == 1 else statistics.geometric_mean(values)
