"""Descriptive statistics of one score over seeds."""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev
from typing import NamedTuple

from rnnbench.data.metrics import Metric
from rnnbench.formatting import format_score

HEADER = ["mean", "std", "95% interval", "median"]
NOTE = (
    "Std: the sample standard deviation over seeds. 95% interval: Student's t confidence interval for their mean, "
    "clipped to the metric's range. It is approximate if the scores are bimodal."
)
METRIC_RANGES = {
    "accuracy": (0.0, 1.0),
    "exact": (0.0, 1.0),
    "last_tenth_accuracy": (0.0, 1.0),
    "label_errors": (0.0, math.inf),
    "mae": (0.0, math.inf),
    "perplexity": (1.0, math.inf),
}


class Statistics(NamedTuple):
    mean: float
    median: float
    std: float | None = None
    """The sample standard deviation. It and the interval need several seeds, all finite."""
    ci95_low: float | None = None
    ci95_high: float | None = None

    def format_cells(self) -> list[str]:
        """Return the cells for the columns in `HEADER`."""
        interval = "" if self.std is None else f"{format_score(self.ci95_low)} to {format_score(self.ci95_high)}"
        return [format_score(self.mean), format_score(self.std), interval, format_score(self.median)]


def get_metric_range(metric: Metric, values: Sequence[float]) -> tuple[float, float]:
    """Return the minimum and maximum possible score, ignoring a bound that `values` exceed."""
    low, high = METRIC_RANGES.get(metric.name, (-math.inf, math.inf))
    if metric.perfect is not None:
        low, high = (low, metric.perfect) if metric.higher_is_better else (metric.perfect, high)
    return low if low <= min(values) else -math.inf, high if high >= max(values) else math.inf


def compute_statistics(values: Sequence[float], metric: Metric) -> Statistics:
    mean = fmean(values)
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return Statistics(mean, median(values))
    # Imported lazily, as one seed does not need it. It equals `scipy.stats.t.ppf`, and imports much faster.
    from scipy.special import stdtrit

    std = stdev(values)
    margin = float(stdtrit(len(values) - 1, 0.975)) * std / math.sqrt(len(values))
    low, high = get_metric_range(metric, values)
    return Statistics(mean, median(values), std, max(low, mean - margin), min(high, mean + margin))
