"""Time an update as a trial does, data and logging included. The last release runs this file too."""

import json
import sys
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import rnnbench


def time_trial_update(spec: dict[str, Any], step_count: int) -> float:
    """Return the milliseconds per update of a trial of `spec`. Its one validation, of one example, is included."""
    overrides = {
        "train.steps": step_count,
        "train.lr": 1e-4,
        "train.curriculum": 0,
        "train.compile": True,
        "train.validate": {"every": step_count, "samples": 1},
        "eval.samples": 1,
    }
    with TemporaryDirectory() as directory, patch("rnnbench.report.compare.write_report"):
        (result,) = rnnbench.run(spec, overrides, out=directory).results
    if result.error:
        raise RuntimeError(result.error)
    return 1000 * result.train_seconds / result.steps


if __name__ == "__main__":
    for line in sys.stdin:
        print(time_trial_update(*json.loads(line)), flush=True)
