"""The false-positive rate, power and coverage of `compare --against`, on simulated scores at four lengths."""

import warnings

import numpy as np
from scipy import stats

from rnnbench.formatting import Table
from rnnbench.report.permutation import ALPHA, compute_margins

REPEAT_COUNT, LENGTH_COUNT, CHANCE = 200, 4, 0.5


def make_normal(mean):
    """Return the mean and a sampler of scores with deviation 0.05, half of whose variance a seed's lengths share."""

    def draw_scores(generator, seed_count):
        noise = generator.normal(size=seed_count) + generator.normal(size=(LENGTH_COUNT, seed_count))
        return mean + 0.05 * noise / np.sqrt(2)

    return mean, draw_scores


def make_bimodal(success_rate):
    """Return the mean and a sampler of seeds that either solve every length or stay near chance."""

    def draw_scores(generator, seed_count):
        failures = generator.binomial(256, CHANCE, (LENGTH_COUNT, seed_count)) / 256
        return np.where(generator.random(seed_count) < success_rate, 1.0, failures)

    return CHANCE + success_rate * (1 - CHANCE), draw_scores


SCENARIOS = {
    "normal, equal": (make_normal(0.7), make_normal(0.7)),
    "50% solve, equal": (make_bimodal(0.5), make_bimodal(0.5)),
    "20% solve, equal": (make_bimodal(0.2), make_bimodal(0.2)),
    "normal, 2 std apart": (make_normal(0.8), make_normal(0.7)),
    "normal, 4 std apart": (make_normal(0.8), make_normal(0.6)),
    "90% and 10% solve": (make_bimodal(0.9), make_bimodal(0.1)),
}


def simulate_comparison(scenario, generator, seed_count):
    """Return the significant fraction, whether any is, the joint coverage, and the last two for Welch's t interval."""
    (first_mean, draw_first), (second_mean, draw_second) = scenario
    first, second = draw_first(generator, seed_count), draw_second(generator, seed_count)
    difference, expected = first.mean(1) - second.mean(1), first_mean - second_mean
    margins = np.array(compute_margins(first, second, ALPHA) or np.inf)
    low, high = stats.ttest_ind(first, second, axis=1, equal_var=False).confidence_interval(1 - ALPHA / LENGTH_COUNT)
    significant, is_covered = abs(difference) > margins, (abs(difference - expected) <= margins).all()
    welch_significant = (low > 0) | (high < 0)
    return (
        significant.mean(),
        significant.any(),
        is_covered,
        welch_significant.mean(),
        ((low <= expected) & (expected <= high)).all(),
    )


def run_benchmark():
    generator, rows = np.random.default_rng(0), []
    warnings.filterwarnings("ignore", "Precision loss", RuntimeWarning)  # Welch's test of constant scores
    for name, scenario in SCENARIOS.items():
        for seed_count in (3, 5, 10):
            rates = np.mean([simulate_comparison(scenario, generator, seed_count) for _ in range(REPEAT_COUNT)], 0)
            rows.append([name, str(seed_count), *(f"{rate:.1%}" for rate in rates)])
    header = ["scores", "seeds", "significant", "at any length", "coverage", "Welch significant", "Welch coverage"]
    yield Table(f"{REPEAT_COUNT} simulated comparisons of two configurations at {LENGTH_COUNT} lengths", header, rows)
