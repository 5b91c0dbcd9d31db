"""A task's primary metric: its name, its direction, and its threshold for solved."""

from dataclasses import dataclass

FLOOR_TOLERANCE = 0.03


@dataclass(frozen=True)
class Metric:
    name: str
    higher_is_better: bool
    solved: float | None = None
    """The threshold for solved. None means within `FLOOR_TOLERANCE` of the task's floor, if it has one."""
    perfect: float | None = None
    """The best possible score, at which training stops early."""

    def rank(self, score: float) -> float:
        """Return a sort key for `score` that increases with quality."""
        return score if self.higher_is_better else -score

    def reaches_score(self, score: float, goal: float) -> bool:
        return self.rank(score) >= self.rank(goal)

    def get_threshold(self, override: float | None, floor: float | None) -> float | None:
        """Return the threshold for solved: `override`, else `self.solved`, else a score near `floor`, else None."""
        override = self.solved if override is None else override
        if override is not None or floor is None:
            return override
        return floor * (1 - FLOOR_TOLERANCE if self.higher_is_better else 1 + FLOOR_TOLERANCE)

    def is_solved(self, score: float, goal: float, baseline: float, floor: float | None = None) -> bool:
        """Return whether `score` reaches `goal` and is better than the input-independent `baseline`.

        If `baseline` also reaches `goal`, `score` must be halfway from it to the optimum, to exclude sampling noise.
        """
        if not self.reaches_score(score, goal) or self.reaches_score(baseline, score):
            return False
        best = self.perfect if floor is None else floor
        if best is None or not self.reaches_score(baseline, goal):
            return True
        return not self.reaches_score(baseline, best) and self.reaches_score(score, (baseline + best) / 2)


ACCURACY = Metric("accuracy", higher_is_better=True, solved=0.99, perfect=1.0)
MAE = Metric("mae", higher_is_better=False, solved=0.02)
PERPLEXITY = Metric("perplexity", higher_is_better=False)
