"""The figures in one row of the score table, each with its interval. What was not measured is None."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from harness.record import Verdict
from harness.results import intervals, scoring
from harness.results.entrants import Entrant
from harness.results.excerpt import Result, has_builds
from harness.results.intervals import Estimate

THRESHOLDS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)
_KS = (1, 2, 5, 10, 20, 50, 100)


@dataclass(frozen=True)
class Rules:
    ps: Sequence[float] = THRESHOLDS
    ks: Sequence[int] = (1,)
    best_sample: bool = False  # a run's problems count by their best samples, and not by sample 0
    fragile_as_miss: bool = False


@dataclass(frozen=True)
class Scorecard:
    problems: int = 0  # the denominator of `correct` and `fast_p`
    solutions: int = 0
    tried: int = 0  # problems that have a solution
    unjudged: int = 0  # solutions, which count as misses
    fragile: int = 0  # solutions
    compiled: Estimate | None = None
    correct: Estimate | None = None
    fast_p: dict[str, Estimate | None] = field(default_factory=dict)  # by p
    geometric_mean: Estimate | None = None
    pass_at_k: dict[str, Estimate | None] = field(default_factory=dict)  # by k
    own_kernel: Estimate | None = None  # of the accepted solutions


def blank(rules: Rules) -> Scorecard:
    return Scorecard(fast_p={str(float(p)): None for p in rules.ps}, pass_at_k={str(k): None for k in rules.ks})


def scorecard(entrant: Entrant, rules: Rules) -> Scorecard:
    card = replace(
        blank(rules),
        solutions=len(entrant.records),
        tried=len({record.problem for record in entrant.records}),
        unjudged=sum(not record.verdict.scored for record in entrant.records),
        fragile=sum(record.verdict == Verdict.FRAGILE for record in entrant.records),
    )
    if entrant.is_partial:
        return card
    records, headline = entrant.records, entrant.records if rules.best_sample else entrant.headline
    problems = entrant.problems if rules.best_sample else entrant.headline_problems
    if rules.fragile_as_miss:
        records, headline = _without_fragile(records), _without_fragile(headline)
    card = replace(card, compiled=_compiled(headline, problems), own_kernel=_own_kernel(records))
    if was_judged(records):
        most, total = most_samples(records), scoring.problems_scored(records, problems=entrant.problems)
        chances = {k: scoring.pass_at_k(records, k, problems=entrant.problems) for k in rules.ks if k <= most}
        card = replace(card, pass_at_k=card.pass_at_k | {str(k): intervals.rate(c, total) for k, c in chances.items()})
    if not was_judged(headline):
        return card
    total = scoring.problems_scored(headline, problems=problems)
    solved = {record.problem for record in headline if record.verdict.accepted}
    card = replace(card, problems=total, correct=intervals.rate(len(solved) / total, total))
    if not was_timed(headline):
        return card
    best = scoring.best_of_each(headline)
    mean = scoring.geometric_mean_speedup(best)
    return replace(
        card,
        fast_p={str(float(p)): intervals.rate(scoring.fast_p(best, p, problems=total), total) for p in rules.ps},
        geometric_mean=intervals.around_geometric_mean(mean, scoring.best_speedups(best)) if mean else None,
    )


def most_samples(records: Sequence[Result]) -> int:
    return max(Counter(record.problem for record in records).values(), default=0)


def usual_ks(most: int) -> list[int]:
    """The values of k to show, where a problem has up to `most` samples."""
    return [k for k in sorted({*_KS, most}) if 0 < k <= most]


def was_judged(records: Sequence[Result]) -> bool:
    """Whether the verdicts say how many are correct. Without a GPU, only the failed builds get one, and they do not."""
    verdicts = {record.verdict for record in records}
    scored = {verdict for verdict in verdicts if verdict.scored}
    return bool(scored) and not (scored == {Verdict.COMPILE_ERROR} and Verdict.NEEDS_GPU in verdicts)


def was_timed(records: Sequence[Result]) -> bool:
    """Whether `fast_p` is known: it is not where the accepted solutions have no speedup."""
    accepted = [record for record in records if record.verdict.accepted]
    return was_judged(records) and (not accepted or any(map(scoring.speedup_of, accepted)))


def _without_fragile(records: Sequence[Result]) -> list[Result]:
    return [replace(r, verdict=Verdict.INCORRECT) if r.verdict == Verdict.FRAGILE else r for r in records]


def _compiled(records: Sequence[Result], problems: int) -> Estimate | None:
    """A solution that was built and then found no GPU has compiled, so it counts here though it has no verdict."""
    known = [r for r in records if r.verdict.scored or (r.verdict == Verdict.NEEDS_GPU and has_builds(r))]
    if not known:
        return None
    return intervals.rate(len({r.problem for r in known if r.verdict != Verdict.COMPILE_ERROR}) / problems, problems)


def _own_kernel(records: Sequence[Result]) -> Estimate | None:
    """Samples of one problem are alike, so the interval counts problems."""
    known = [record for record in records if record.verdict.accepted and record.own_kernel]
    if not known:
        return None
    share = sum(record.own_kernel == "used" for record in known) / len(known)
    return intervals.rate(share, len({record.problem for record in known}))
