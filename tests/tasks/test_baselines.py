"""The input-independent baseline and each task's heuristic baseline."""

from collections import Counter
from itertools import product
from statistics import fmean

import pytest
import torch

import rnnbench
from rnnbench.data.streams import stream
from rnnbench.parts import TASKS
from tests.helpers import TINY_SPEC


def build_task(name, **options):
    return TASKS.read_part({"name": name} | options).build()


def predict_mode(candidates):
    return candidates.mode(1, keepdim=True).values


SHORTCUTS = {
    "mqar": lambda inputs, length: predict_mode(inputs[:, 1 : 2 * length : 2]),
    "recall": lambda inputs, length: predict_mode(inputs[:, :length, 1]),
    "induction": lambda inputs, length: predict_mode(inputs.sort(1).values[:, :-2]),
    "associative_recall": lambda inputs, length: predict_mode(
        inputs[:, 4 : 4 * length, :-2].unflatten(1, (-1, 4))[:, :, 1:]
    )[:, 0],
    "flip_flop": lambda inputs, length: inputs.roll(1, 1),
}


@pytest.mark.parametrize(
    ("name", "options", "length"),
    [
        *(("mqar", {}, length) for length in (1, 8, 32)),
        ("mqar", {"distinct_values": True, "power": 0.01}, 8),
        ("mqar", {"filler": "random", "values": 4}, 8),
        *(("recall", {"queries": 3}, length) for length in (2, 16)),
        *(("induction", {}, length) for length in (4, 64)),
        *(("associative_recall", {}, length) for length in (2, 3, 6)),
        *(("flip_flop", {}, length) for length in (3, 6, 7, 64)),
        ("flip_flop", {"ignore": 0.3}, 9),
    ],
    ids=str,
)
def test_heuristic_baseline_equals_the_simulated_shortcut(name, options, length):
    task = build_task(name, **options)
    batch = task.draw(10_000, length, stream(0))
    correct = SHORTCUTS[name](batch.inputs, length) == batch.targets
    simulated = correct[task.scored(batch)].float().mean().item()
    assert task.heuristic_baseline(length) == pytest.approx(simulated, abs=0.02)  # 4 standard errors or more


@pytest.mark.parametrize(("length", "values"), [(1, 2), (2, 9), (5, 3), (4, 7), (11, 2)])
def test_mode_accuracy_matches_enumeration(length, values):
    expected = fmean(max(Counter(draws).values()) / length for draws in product(range(values), repeat=length))
    assert build_task("recall", values=values).heuristic_baseline(length) == pytest.approx(expected, abs=1e-6)


def test_mode_accuracy_at_large_sizes():
    expected = 0.5 + (2 * torch.pi * 10_000) ** -0.5  # from the mean absolute deviation of a binomial
    assert build_task("induction", vocab=2).heuristic_baseline(10_002) == pytest.approx(expected, abs=1e-5)
    assert build_task("recall", values=100_000).heuristic_baseline(2) == pytest.approx(0.500005, abs=1e-6)


def test_mqar_result_includes_heuristic_baseline():
    (row,) = rnnbench.run(TINY_SPEC, {"task": "mqar", "train.steps": 0, "eval.lengths": 8}).rows
    assert row["heuristic_baseline"] == pytest.approx(0.26, abs=0.01) and row["baseline"] < 0.1


def test_tasks_declare_length_units():
    units = [build_task(name).length_unit for name in ("mqar", "recall", "associative_recall", "parity")]
    assert units == ["key-value pairs", "key-value pairs", "items", "sequence length"]


@pytest.mark.parametrize(
    ("task", "length", "chance"),
    [
        ({"name": "selective_copy", "symbols": 2, "vocab": 4}, 40, 1 / 4),
        ("parity", 8, 1 / 2),
        ("induction", 16, 1 / 16),
    ],
    ids=["selective_copy", "parity", "induction"],
)
def test_baseline_is_chance_for_every_seed(task, length, chance):
    overrides = {"task": task, "train.lengths": 4, "train.steps": 0, "seeds": 3}
    rows = rnnbench.run(TINY_SPEC, overrides | {"eval.lengths": length, "eval.samples": 256}).rows
    standard_error = (chance * (1 - chance) / 13_000) ** 0.5
    assert [row["baseline"] for row in rows] == pytest.approx([chance] * 3, abs=4 * standard_error)


@pytest.mark.parametrize(
    ("pair_count", "spacing", "step_count"), [(4, 14, 64), (8, 14, 128), (16, 14, 256), (64, 6, 512)]
)
def test_documented_mqar_options_give_zoologys_figure_2(pair_count, spacing, step_count):
    task = build_task("mqar", keys=4095, values=4096, distinct_values=True, power=0.01, spacing=spacing)
    (example,) = task.spell(task.draw(1, pair_count, stream(0)))
    assert len(example["input"]) == step_count and example["input"].count("_") == step_count - 3 * pair_count
    assert f"spacing: {spacing}" in type(task).__doc__ and "filler: random" not in type(task).__doc__
