"""The figures that the score command shows for one set of records."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.record import Verdict
from harness.results.entrants import Entrant
from harness.results.scorecard import Rules, most_samples, scorecard, usual_ks


@dataclass(frozen=True)
class Figures:
    problems: int  # the denominator
    fast_p: dict[str, float | None]  # by p; None where it was not measured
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
    records, headline, rules = entrant.records, entrant.headline, Rules(ps)
    counts = Counter(record.verdict for record in records)
    has_fragile = any(record.verdict is Verdict.FRAGILE for record in headline)
    chances = scorecard(entrant, Rules((), usual_ks(most_samples(records)))).pass_at_k
    return Summary(
        verdicts={verdict.value: counts[verdict] for verdict in Verdict if counts[verdict]},
        headline=_figures(entrant, rules),
        without_fragile=_figures(entrant, replace(rules, fragile_as_miss=True)) if has_fragile else None,
        best_sample=_figures(entrant, replace(rules, best_sample=True)) if len(records) > len(headline) else None,
        pass_at_k={k: chance.value for k, chance in chances.items() if chance},
        without_a_kernel=sum(record.verdict.accepted and record.own_kernel == "unused" for record in records),
    )


def _figures(entrant: Entrant, rules: Rules) -> Figures:
    """The score table's, without their intervals."""
    card = scorecard(entrant, rules)
    return Figures(
        problems=card.problems,
        fast_p={p: share.value if share else None for p, share in card.fast_p.items()},
        geometric_mean=card.geometric_mean.value if card.geometric_mean else None,
    )
