"""The selection rule of `train.lr: tune`: which learning rates to try, and which to choose."""

from collections.abc import Mapping, Sequence

from rnnbench.data.metrics import Metric
from rnnbench.spec.schema import INITIAL_RATE
from rnnbench.store.tuning import Candidate, Tuning

RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
MIDDLE_INDEX = RATES.index(INITIAL_RATE)
INITIAL_RATES = RATES[MIDDLE_INDEX - 1 : MIDDLE_INDEX + 2]
RATES_AT_CHANCE = RATES[MIDDLE_INDEX - 2 : MIDDLE_INDEX + 3]
"""Tried if all initial rates score at chance level, which gives the search no direction."""
MIN_NORMALIZED_SCORE = 0.2
"""The score, with the baseline at 0 and a perfect score at 1, that exceeds the noise of a small validation set."""
LOSS_TOLERANCE = 0.01
"""At chance level, losses within this fraction of the minimum are tied."""


def _has_learned(candidate: Candidate, metric: Metric) -> bool:
    score, baseline, ideal = candidate.score, candidate.baseline, metric.perfect
    if score is None or baseline is None:
        return score is not None
    if ideal is None:
        ideal = baseline if metric.higher_is_better else 0.0
    return metric.reaches_score(score, baseline + MIN_NORMALIZED_SCORE * (ideal - baseline))


def _find_best(candidates: Sequence[Candidate], metric: Metric, has_learned: bool) -> Candidate | None:
    """Return the best candidate by score if `has_learned`, then by loss, distance from the middle, and lower rate."""
    ordered = sorted(candidates, key=lambda candidate: (abs(RATES.index(candidate.lr) - MIDDLE_INDEX), candidate.lr))
    scored = [(c, c.score, c.loss) for c in ordered if c.score is not None and c.loss is not None]
    if not scored:
        return None
    if has_learned:
        return max(scored, key=lambda entry: (metric.rank(entry[1]), -entry[2]))[0]
    min_loss = min(loss for _, _, loss in scored)
    return next(candidate for candidate, _, loss in scored if loss <= min_loss + LOSS_TOLERANCE * abs(min_loss))


def choose_next_rates(finished: Mapping[float, Candidate], metric: Metric, seed: int) -> Tuning | list[float]:
    """Return the final choice for the search with `seed`, or the rates to try next (none if every rate diverged).

    The search is replayed from `INITIAL_RATES`, so the order in which candidates entered `finished` has no effect.
    """
    rates = set(INITIAL_RATES)
    while rates <= finished.keys():
        candidates = [finished[lr] for lr in sorted(rates)]
        has_learned = any(_has_learned(candidate, metric) for candidate in candidates)
        best = _find_best(candidates, metric, has_learned)
        downwards = best is None or best is candidates[0]
        outermost = candidates[:2] if downwards else candidates[-2:]
        next_index = RATES.index(min(rates)) - 1 if downwards else RATES.index(max(rates)) + 1
        if best:
            if not has_learned and not rates.issuperset(RATES_AT_CHANCE):
                rates.update(RATES_AT_CHANCE)
                continue
            if not downwards and best is not candidates[-1]:
                return Tuning(lr=best.lr, ending="inside" if has_learned else "chance", seed=seed, rungs=candidates)
            # No rate can score better, and following the loss alone leads to rates at which other seeds fail.
            if metric.perfect is not None and all(candidate.score == metric.perfect for candidate in outermost):
                return Tuning(lr=best.lr, ending="solved", seed=seed, rungs=candidates)
        if not 0 <= next_index < len(RATES):
            return Tuning(lr=best.lr, ending="limit", seed=seed, rungs=candidates) if best else []
        rates.add(RATES[next_index])
    return sorted(rates - finished.keys())
