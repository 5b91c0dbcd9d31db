"""The overhead of a sweep beyond its trials, on all cores."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.timing import time_command
from rnnbench.formatting import Table
from rnnbench.store.directories import read_results

TINY_SWEEP = """
model: {name: gru, hidden: 4}
task: reverse
train: {lengths: 2, steps: 2, batch: 2, validate: {samples: 2}}
eval: {lengths: [2, 4], samples: 2}
sweep: {model.hidden: [2, 3, 4, 5], train.lr: [1e-3, 2e-3, 3e-3, 4e-3, 5e-3]}
seeds: 10
"""
EQUAL_TRIALS = "{model: lstm, task: copy, train: {steps: 8000, early_stop: false}, seeds: 4}"


def replicate_results(source: Path, target: Path, copy_count: int) -> None:
    """Write `copy_count` copies of the results in `source` to `target`, as if the sweep had one more axis."""
    for path in source.glob("*/result.json"):
        for copy in range(copy_count):
            result = json.loads(path.read_text())
            result["identity"] += str(copy)
            result["settings"]["train.warmup"] = copy
            (directory := target / f"{path.parent.name}{copy}").mkdir(parents=True)
            (directory / path.name).write_text(json.dumps(result))


def run_benchmark() -> Iterator[Table]:
    with TemporaryDirectory() as name:
        directory = Path(name)

        def time_run(spec: str, out: str, jobs: int) -> float:
            (directory / "spec.yaml").write_text(spec)
            return time_command("run", directory / "spec.yaml", "--out", directory / out, "--jobs", jobs)

        first_seconds, rerun_seconds = (time_run(TINY_SWEEP, "tiny", 1) for _ in range(2))
        train_seconds = sum(result.train_seconds for result in read_results([directory / "tiny"]))
        replicate_results(directory / "tiny", directory / "many", 10)
        serial_seconds, parallel_seconds = (time_run(EQUAL_TRIALS, str(jobs), jobs) for jobs in (1, 2))
        rows = [
            ["200 tiny trials, one job: overhead per trial", f"{(first_seconds - train_seconds) / 200:.3f}"],
            ["the same command again", f"{rerun_seconds:.1f}"],
            ["compare on 2,000 trials", f"{time_command('compare', directory / 'many'):.1f}"],
            ["4 equal trials, one job", f"{serial_seconds:.1f}"],
            ["4 equal trials, two jobs", f"{parallel_seconds:.1f} ({serial_seconds / parallel_seconds:.2f}×)"],
        ]
    yield Table("Seconds for sweeps", ["case", "seconds"], rows)
