"""The means over seeds of the training and validation curves in `metrics.jsonl`."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from rnnbench.store.result import Result

MAX_POINTS = 300
Curves = dict[str, dict[int, float]]
"""By tag, the value at each step."""


def _read_curves(result: Result, log_path: Path | None, stride: int) -> Curves:
    """Return the validations of `result`, and its updates at the multiples of `stride`, which is a power of ten."""
    curves: Curves = {f"validate/{result.metric.name}": {step: score for step, _, score in result.curve}}
    # Parsing every line would take most of a report's time.
    pattern = rb'\n(\{"step": (?:\d+%b, |\d+, "validate/).*)' % str(stride)[1:].encode()
    for line in re.findall(pattern, b"\n" + log_path.read_bytes()) if log_path else ():
        with suppress(ValueError, TypeError):  # a truncated or edited line
            values = json.loads(line)
            step = values.pop("step")
            for tag, value in values.items():
                curves.setdefault(tag, {})[step] = float(value)
    return {tag: curve for tag, curve in curves.items() if curve}


def compute_mean_curves(seeds: Sequence[tuple[Result, Path | None]]) -> Curves:
    """Return the mean of each curve that all `seeds` have. A seed is its result and its log's path, if it has a log.

    A seed that stopped early keeps its last value. Dropping it would leave the mean of the worse seeds.
    """
    stride = 10 ** math.ceil(math.log10(max(1, *(result.steps / MAX_POINTS for result, _ in seeds))))
    seed_curves = [_read_curves(result, log_path, stride) for result, log_path in seeds]
    means: Curves = {}
    for tag in (tag for tag in seed_curves[0] if all(tag in curves for curves in seed_curves)):
        steps = sorted({step for curves in seed_curves for step in curves[tag]})
        steps = steps[:: -math.ceil(len(steps) / MAX_POINTS)][::-1]
        seed_points = (np.array(sorted(curves[tag].items())) for curves in seed_curves)
        values = [np.interp(steps, points[:, 0], points[:, 1]) for points in seed_points]
        means[tag] = dict(zip(steps, (sum(seed) / len(seeds) for seed in np.transpose(values).tolist()), strict=True))
    return means
