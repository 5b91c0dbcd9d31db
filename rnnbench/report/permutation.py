"""Simultaneous intervals for the differences between two samples of seeds, from a permutation test.

The statistic is the largest standardized difference over the lengths (Westfall and Young's single-step max-T). Its null
distribution assumes only that the two configurations' seeds are exchangeable, so it is exact for bimodal scores.
"""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

ALPHA = 0.05
MIN_RESAMPLES = 9_999
MIN_TAIL_RESAMPLES = 100
"""Random permutations are at least so many that this number is expected beyond the critical value."""
QUANTILE_ERROR_RATE = 0.01
TIE_TOLERANCE = 1e-9


def has_enough_seeds(first_count: int, second_count: int, alpha: float) -> bool:
    """Return whether the smallest possible p-value is at most `alpha`. With equal counts, a split ties its mirror."""
    extreme_count = 2 if first_count == second_count else 1
    return min(first_count, second_count) > 1 and extreme_count <= alpha * math.comb(
        first_count + second_count, first_count
    )


def count_required_seeds(alpha: float) -> int:
    return next(seed_count for seed_count in count(2) if has_enough_seeds(seed_count, seed_count, alpha))


def compute_margins(
    first: Sequence[Sequence[float]], second: Sequence[Sequence[float]], alpha: float
) -> list[float] | None:
    """Return the half-width of the interval at each length, or None if there are too few seeds for `alpha`.

    `first` and `second` have shape (lengths, seeds). A length with a score that is not finite has an infinite margin.
    """
    first_count, second_count = len(first[0]), len(second[0])
    if not has_enough_seeds(first_count, second_count, alpha):
        return None
    import numpy as np  # like scipy.stats, slow to import
    from scipy.stats import binom, permutation_test

    scores = np.hstack([first, second])
    is_finite = np.isfinite(scores).all(axis=1)
    scores = np.where(is_finite[:, None], scores, 0.0)
    centred = scores - np.median(scores, axis=1, keepdims=True)  # exactly zero if all scores are equal
    # The deviation of both samples together is the same for every permutation, and is not 0 if each is constant.
    deviations = centred.std(axis=1)
    standardized = (centred / np.where(deviations > 0, deviations, 1)[:, None]).T

    def compute_max_difference(first_seeds: Any, second_seeds: Any, axis: int) -> Any:
        first_mean, second_mean = (standardized[seeds.astype(int)].mean(-2) for seeds in (first_seeds, second_seeds))
        return np.abs(first_mean - second_mean).max(-1)

    resample_count = max(MIN_RESAMPLES, math.ceil(MIN_TAIL_RESAMPLES / alpha))
    seed_indexes = np.split(np.arange(first_count + second_count), [first_count])
    null_distribution = permutation_test(
        seed_indexes,
        compute_max_difference,
        vectorized=True,
        n_resamples=resample_count,
        batch=1000,
        alternative="greater",
        random_state=np.random.default_rng(0),
    ).null_distribution
    if math.comb(first_count + second_count, first_count) <= resample_count:
        tail_count = math.floor(alpha * len(null_distribution))
    else:  # of a random sample of the permutations, take an upper confidence bound on the quantile
        tail_count = int(binom.ppf(QUANTILE_ERROR_RATE, resample_count, alpha)) - 1
    critical_value = np.sort(null_distribution)[-1 - tail_count] + TIE_TOLERANCE
    return [float(margin) for margin in np.where(is_finite, critical_value * deviations, np.inf)]
