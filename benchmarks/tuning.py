"""Compare the rate that `train.lr: tune` chooses with the best of a wide grid of rates on other seeds."""

from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Any

from rnnbench.api.experiments import plan_run, run_plan
from rnnbench.formatting import Table, format_score, format_value
from rnnbench.report.aggregates import Group
from rnnbench.report.pooling import pool_seeds
from rnnbench.report.selection import select_best_trials

GRID = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0]
HELD_OUT: dict[str, dict[str, Any]] = {
    "slstm on cycle_navigation": {"model": "slstm", "task": "cycle_navigation", "train.lengths": "1..8"},
    "gru on selective_copy": {"model": "gru", "task": "selective_copy", "train.lengths": 4},
    "lru on duplicate": {"model": "lru", "task": "duplicate", "train.lengths": "1..6"},
    "gla on induction": {"model": "gla", "task": "induction", "train.lengths": 12},
    "lstm on min": {"model": "lstm", "task": "min", "train.lengths": 8},
    "transformer on next_word": {"model": "transformer", "task": "next_word", "train.lengths": 12},
}
CALIBRATION: dict[str, dict[str, Any]] = {
    "gru on adding": {"model": "gru", "task": "adding", "train.lengths": 12},
    "mingru on flip_flop": {"model": "mingru", "task": "flip_flop", "train.lengths": 24},
    "transformer on bucket_sort": {"model": "transformer", "task": "bucket_sort", "train.lengths": 6},
    "rnn on letters": {"model": "rnn", "task": "letters", "train.lengths": 24},
    "deltanet on recall": {"model": "deltanet", "task": "recall", "train.lengths": 4},
    "lstm on parity": {"model": "lstm", "task": "parity", "train.lengths": "1..8"},
}
"""The pairs on which the `solved` rule of the learning-rate search was calibrated."""
SPEC = {
    "model.hidden": 32,
    "train": {"steps": 250, "batch": 16, "validate": {"every": 50}},
    "eval": {"lengths": 8, "samples": 8},
    "seeds": 3,
    "sweep": {"train.lr": ["tune", *GRID]},
}


def format_validation_score(group: Group) -> str:
    finished, rank = group.validation_rank
    return format_score(abs(rank)) + ("" if finished == 1 else f" ({finished:.0%} finished)")


def compare_with_grid(title: str, pairs: dict[str, dict[str, Any]]) -> Table:
    with TemporaryDirectory() as directory:
        results = run_plan(plan_run(SPEC | {"variants": pairs}, out=directory), report=False).results
    rows = []
    for pair in pairs:
        (tuned,) = pool_seeds([result for result in results if result.variant == pair and result.tuning])
        grid = [result for result in results if result.variant == pair and not result.tuning]
        (best,), (tuning,) = pool_seeds(select_best_trials(grid, ["train.lr"]).results), tuned.tunings
        rate = best.settings["train.lr"]
        distance = abs(GRID.index(tuning.lr) - GRID.index(rate)) if tuning.lr in GRID else len(GRID)
        verdict = ("exact", "adjacent", "miss")[min(distance, 2)]
        scores = [tuned.first.metric.name, format_validation_score(tuned), format_validation_score(best)]
        rows.append([pair, str(len(tuning.rungs)), format_value(tuning.lr), format_value(rate), verdict, *scores])
    header = ["pair", "candidates", "tuned rate", "grid's best", "match", "metric", "at the tuned rate", "at the best"]
    return Table(title, header, rows, ["Scores are the means of three seeds on validation."])


def run_benchmark() -> Iterator[Table]:
    yield compare_with_grid("Tuned rates against a grid, on held-out pairs", HELD_OUT)
    yield compare_with_grid("Tuned rates against a grid, on the calibration pairs", CALIBRATION)


if __name__ == "__main__":
    for table in run_benchmark():
        print(table.markdown(), flush=True)
