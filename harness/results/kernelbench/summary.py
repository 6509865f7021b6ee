"""The figures that the score command shows for one set of records."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from harness.record import Verdict
from harness.results import scoring
from harness.results.entrants import Entrant
from harness.results.excerpt import Result
from harness.results.scorecard import most_samples, usual_ks


@dataclass(frozen=True)
class Figures:
    problems: int  # the denominator
    fast_p: dict[str, float]  # by p
    geometric_mean: float | None


@dataclass(frozen=True)
class Summary:
    verdicts: dict[str, int]
    headline: Figures  # of a run, its samples 0, as KernelBench scores it; otherwise each problem's best solution
    without_fragile: Figures | None  # the headline with `fragile` as a miss
    best_sample: Figures | None
    pass_at_k: dict[str, float]  # by k
    without_a_kernel: int = 0  # accepted solutions whose output no kernel of their own computes


def summarise(entrant: Entrant, ps: Sequence[float]) -> Summary:
    records, headline, problems = entrant.records, entrant.headline, entrant.problems
    not_fragile = [record for record in headline if record.verdict is not Verdict.FRAGILE]
    counts = Counter(record.verdict for record in records)
    return Summary(
        verdicts={verdict.value: counts[verdict] for verdict in Verdict if counts[verdict]},
        headline=_figures(headline, ps, entrant.headline_problems),
        without_fragile=_figures(not_fragile, ps, entrant.headline_problems)
        if len(not_fragile) < len(headline)
        else None,
        best_sample=_figures(records, ps, problems) if len(records) > len(headline) else None,
        pass_at_k={str(k): scoring.pass_at_k(records, k, problems=problems) for k in usual_ks(most_samples(records))},
        without_a_kernel=sum(record.verdict.accepted and record.own_kernel == "unused" for record in records),
    )


def _figures(records: Sequence[Result], ps: Sequence[float], problems: int) -> Figures:
    return Figures(
        problems=scoring.problems_scored(records, problems=problems),
        fast_p={str(float(p)): scoring.fast_p(records, p, problems=problems) for p in ps},
        geometric_mean=scoring.geometric_mean_speedup(records),
    )
