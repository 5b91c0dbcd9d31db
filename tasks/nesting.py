"""Sampling of ListOps expression shapes, conditioned on the token count.

Rejection sampling would be too slow, so the size distribution is computed for every depth.
"""

from bisect import bisect
from collections.abc import Callable
from functools import lru_cache

import numpy as np

NESTING, DEEPEST = 0.25, 20
"""The probability that an argument is a list, and the maximum depth, at which lists hold only digits."""
ARITIES = range(2, 6)
"""The equally likely argument counts of a list."""
MAX_CACHED_CDF_SIZE = 100


def _find_tilt(length: int) -> float:
    """Return the exponential tilt t for which the weight exp(t · tokens) makes `length` typical.

    Tilting preserves the distribution within one length, and keeps its probabilities above the rounding error.
    """
    low, high = 0.0, 1.0
    for _ in range(5):
        t = argument = np.linspace(low, high, 101)
        for _ in range(DEEPEST):  # the logarithms of the total weights, from the deepest list outwards
            list_weight = 2 * t + np.logaddexp.reduce([count * argument for count in ARITIES]) - np.log(len(ARITIES))
            argument = np.logaddexp(np.log(1 - NESTING) + t, np.log(NESTING) + list_weight)
        best = int(np.argmin(list_weight - length * t))
        low, high = t[max(best - 1, 0)], t[min(best + 1, 100)]
    return float(low)


def _convolve_distributions(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the distribution of the sum of two sizes distributed as `first` and `second`, truncated."""
    size = 1 << (2 * len(first)).bit_length()
    probabilities = np.fft.irfft(np.fft.rfft(first, size) * np.fft.rfft(second, size), size)[: len(first)]
    return np.where(probabilities > 1e-14, probabilities, 0)  # FFT rounding must not make impossible sizes possible


class Arguments:
    """Samples the sizes of a list's arguments, for lists of up to `length` tokens."""

    def __init__(self, length: int) -> None:
        self.sums: dict[int, dict[int, np.ndarray]] = {}
        """The distribution of the total size, by depth and argument count."""
        self.arity_pmf: dict[int, np.ndarray] = {}
        """The distribution of the argument count, by depth."""
        self.cdf_cache: dict[tuple[int, int, int], list[float]] = {}
        t = weight = _find_tilt(length)
        size_pmf = np.zeros(length + 1)
        size_pmf[1] = 1
        for depth in range(DEEPEST, 0, -1):
            sums = self.sums[depth] = {1: size_pmf}
            for count in ARITIES:
                sums[count] = _convolve_distributions(sums[count - 1], size_pmf)
            weights = weight * np.array(ARITIES)
            total = np.logaddexp.reduce(weights)
            self.arity_pmf[depth] = np.exp(weights - total)
            digit, nested = np.log(1 - NESTING) + t, np.log(NESTING / len(ARITIES)) + 2 * t + total
            weight = np.logaddexp(digit, nested)
            inside = self.arity_pmf[depth] @ np.array([sums[count][:-2] for count in ARITIES])
            size_pmf = np.concatenate([[0, np.exp(digit - weight)], np.exp(nested - weight) * inside])

    def _sample_index(self, depth: int, count: int, total: int, uniform: Callable[[], float]) -> int:
        """Sample the first size of `count` arguments that sum to `total`, or an ARITIES index if `count` is 0."""
        if (bounds := self.cdf_cache.get((depth, count, total))) is None:
            sums = self.sums[depth]
            if count:
                probabilities = sums[1][:total] * sums[count - 1][total:0:-1]
            else:
                probabilities = self.arity_pmf[depth] * [sums[arity][total] for arity in ARITIES]
            cdf = probabilities.cumsum()
            if total > MAX_CACHED_CDF_SIZE:
                return int(cdf.searchsorted(uniform() * cdf[-1], side="right"))
            bounds = self.cdf_cache[depth, count, total] = cdf.tolist()
        return bisect(bounds, uniform() * bounds[-1])

    def __call__(self, size: int, depth: int, uniform: Callable[[], float]) -> list[int]:
        sizes, remaining = [], size - 2  # the operator and the closing bracket
        for count in range(ARITIES[self._sample_index(depth, 0, remaining, uniform)], 1, -1):
            sizes.append(self._sample_index(depth, count, remaining, uniform))
            remaining -= sizes[-1]
        return [*sizes, remaining]


arguments = lru_cache(maxsize=8)(Arguments)
