"""The expected scores of strategies that read the input but skip the lookup that a task tests."""

import math
from functools import cache

import numpy as np


@cache
def compute_mode_accuracy(draw_count: int, symbol_count: int) -> float:
    """Return the expected fraction of `draw_count` uniform draws from `symbol_count` symbols that equal their mode.

    This is the accuracy of answering with the most frequent candidate, when the target is a uniformly chosen one.
    """
    # The symbols' counts are independent Poisson variables, conditioned on their sum being `draw_count`. So
    # P(all counts <= k) is one coefficient of a power of the truncated Poisson generating function, found by a DFT.
    mean = draw_count / symbol_count
    point_count = 64 + int(12 * math.sqrt(draw_count))  # sums this far from `draw_count` are too rare to alias
    angles = 2j * np.pi * np.arange(point_count) / point_count
    shift = np.exp(-angles * (draw_count % point_count)) / _compute_poisson_probability(draw_count, draw_count)
    margin = 20 + 8 * math.sqrt(mean)
    min_count, max_count = max(0, int(mean - margin)), min(draw_count, int(mean + margin))
    transform, expected_max = np.zeros(point_count, dtype=complex), float(min_count)
    for count in range(min_count, max_count):
        transform += _compute_poisson_probability(count, mean) * np.exp(angles * (count % point_count))
        expected_max += 1 - float((transform**symbol_count * shift).mean().real)
    return round(expected_max / draw_count, 6)


def _compute_poisson_probability(count: int, mean: float) -> float:
    return math.exp(count * math.log(mean) - mean - math.lgamma(count + 1))
