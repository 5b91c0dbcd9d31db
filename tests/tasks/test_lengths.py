"""Evaluation examples have exactly the requested length."""

import json
import random
import statistics
from collections import Counter
from itertools import accumulate

import pytest
from rnnbench.tasks.listops import sample_exact_expression, sample_expression

from rnnbench.evaluation import scoring
from rnnbench.parts import TASKS
from rnnbench.plugins import registry
from tests.helpers import run_cli

UNITS = {
    "recall": lambda steps: sum("?" not in step for step in steps),
    "mqar": lambda steps: sum(step.isdigit() for step in steps),
    "overwrite": lambda steps: sum(step.isdigit() for step in steps),
    "copy_tokens": lambda steps: steps.index("*", 1) - 1,
    "repeat_copy": lambda steps: sum(not step[-2] for step in steps),
    "associative_recall": lambda steps: sum(step[-2] for step in steps),
}
"""Functions that measure an example's length, for tasks whose length is not the input's step count."""


@pytest.mark.parametrize(
    "name", [name for name in registry.TASKS if registry.load_builtin(registry.TASKS[name]).any_length]
)
@pytest.mark.parametrize("length", [9, 200])
def test_examples_have_requested_length(name, length):
    task = TASKS.read_part({"name": name} | ({"keys": 200} if name in ("recall", "mqar") else {})).build()
    expected = 199 if (name, length) == ("modular_arithmetic", 200) else length
    for split in ("validate", "test"):
        (batch,) = scoring.iter_examples(task, 0, split, length, 8)
        assert {UNITS.get(name, len)(example["input"]) for example in task.spell(batch)} == {expected}


def test_listops_at_length_1000_reaches_max_depth():
    lines = run_cli("sample", "listops", "--length", 1000, "--count", 50, "--json").stdout.splitlines()
    inputs = [json.loads(line)["input"] for line in lines]
    assert [len(tokens) for tokens in inputs] == [1000] * 50
    assert max(max(accumulate((t[0] == "[") - (t == "]") for t in tokens)) for tokens in inputs) == 20


def test_exact_length_sampler_matches_rejection_sampler():
    def compute_shape_frequencies(lists):
        shapes = Counter("".join(token[0] if token[0] in "[]" else "d" for token in tokens) for tokens in lists)
        return {shape: count / shapes.total() for shape, count in shapes.items()}

    uniform = random.Random(0).random
    expected = compute_shape_frequencies(
        tokens for _ in range(60_000) if len(tokens := sample_expression(11, uniform)) == 11
    )
    assert compute_shape_frequencies(sample_exact_expression(11, uniform) for _ in range(10_000)) == pytest.approx(
        expected, abs=0.012
    )


def test_listops_training_length_is_upper_bound_by_default():
    default, exact = (
        TASKS.read_part({"name": "listops", "exact_length": mode})
        .build()
        .training_batch(200, 100, 0, 1)
        .lengths.tolist()
        for mode in ("test", "always")
    )
    assert statistics.median(default) <= 12 and max(default) <= 100 and set(exact) == {100}
