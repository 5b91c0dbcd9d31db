"""A curriculum or warm-up that comes from a recipe ends within `train.steps`."""

from pathlib import Path

import pytest

import rnnbench
from rnnbench.api.experiments import plan_run
from tests.helpers import list_trials, read_metrics_log

SPEC = {"model": {"name": "gru", "hidden": 4}, "task": "word_problem", "eval": {"lengths": 4, "samples": 4}}


def resolve_train(overrides):
    return plan_run(SPEC, overrides, local=False).trials[0].planned.spec["train"]


def test_short_run_trains_on_every_length():
    overrides = {"train.lengths": "2..4", "train.steps": 60, "train.batch": 2, "train.compile": False}
    (row,) = rnnbench.run(SPEC, overrides, out="out").rows
    assert {line["train/length"] for line in read_metrics_log(list_trials("out")[0]) if "train/length" in line} == {
        2,
        3,
        4,
    }
    assert row["exposure"] == "trained"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"train.steps": 300}, 150),
        ({"train.steps": 1001}, 500),
        ({"task": "induction", "train.steps": 100}, 50),
        ({"train.steps": 2000}, 1000),
        ({"train.steps": 300, "train.lengths": 8}, 1000),
        ({"train.steps": 300, "train.curriculum": 1000}, 1000),
    ],
    ids=str,
)
def test_only_overlong_default_curriculum_is_shortened(overrides, expected):
    assert resolve_train(overrides)["curriculum"] == expected


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ({"warmup": 500}, {"train.steps": 100}, (50, 50)),
        ({"warmup": 4000}, {}, (1500, 1000)),
        ({"steps": 400}, {}, (0, 200)),
        ({"steps": "1e3", "warmup": 900}, {}, (900, 500)),
        ({"steps": 1000, "warmup": 900}, {"train.steps": 100}, (90, 50)),
    ],
    ids=str,
)
def test_model_recipe_ramps_are_scaled_to_steps(recipe, overrides, expected):
    Path("mine.py").write_text(f"from rnnbench.models.gru import GRU\nclass Mine(GRU):\n    recipe = {recipe}\n")
    train = resolve_train({"model": "mine.py:Mine"} | overrides)
    assert (train["warmup"], train["curriculum"]) == expected
