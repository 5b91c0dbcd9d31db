"""Record the name and losses of a short trial of every model and task, so that a forgotten revision fails a test."""

import json
import math
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rnnbench.api.experiments import plan_run
from rnnbench.plugins import registry
from rnnbench.runner.execute import execute_jobs
from rnnbench.runner.watch import SILENT
from rnnbench.spec.revisions import list_inactive_options
from scripts.manifest import write_manifest

TESTS = Path(__file__).parent.parent / "tests"
LOSSES_FILE = TESTS / "losses.json"
DATA_DIRECTORY = TESTS / "stored" / "release-0.2.0"
TOLERANCE = 1e-4
"""Relative. Processors differ in their last digits."""
BASE_SPEC = {
    "model": {"name": "gru", "hidden": 8},
    "task": "reverse",
    # Adam would hide a gradient's size.
    "train": {"steps": 3, "batch": 4, "optimizer": "sgd", "lr": 0.3, "compile": False, "device": "cpu"},
    "train.validate.samples": 4,
    "eval.samples": 4,
}
TASK_OPTIONS = {
    "trees": {"path": str(DATA_DIRECTORY / "trees.mrg")},
    "text": {"path": str(DATA_DIRECTORY / "corpus.txt")},
    "sequences": {"path": str(TESTS / "tasks" / "sequences.csv")},
}
LEARNED_TREE = {"name": "recursive", "tree": "learned"}
OTHER_CASES: dict[str, dict[str, Any]] = {
    "adam": {"train.optimizer": "adam", "train.lr": 0.01, "train.schedule": "cosine", "train.warmup": 1},
    "rmsprop": {"train.optimizer": "rmsprop", "train.lr": 0.001, "train.curriculum": 3},
    "weight decay": {"train.optimizer": "adamw", "train.lr": 0.01, "train.weight_decay": 5},
    "feedback": {"model.feedback": True, "model.embedding": 4, "model.dropout": 0.2},
    "characters": {"task": {"name": "text", "unit": "char"} | TASK_OPTIONS["text"]},
    "built-in text": {"task": "text"},
    "learned tree": {"model": LEARNED_TREE, "task": "parity"},
    "learned encoder": {"model": {"name": "encoder_decoder", "encoder": LEARNED_TREE}, "task": "translation"},
    "beam tree": {"model": {"name": "recursive", "tree": "beam", "composite": "gated"}, "task": "parity"},
    "node labels": {
        "model": {"name": "recursive", "tree": "given", "composite": "tree_lstm"},
        "task": {"name": "trees", "train_on": "nodes"} | TASK_OPTIONS["trees"],
    },
    "phrases": {"task": {"name": "trees", "train_on": "phrases"} | TASK_OPTIONS["trees"]},
    "several tapes": {"model": {"name": "tape", "tapes": 2, "computation_steps": "n", "blur_penalty": 0.1}},
    "nested lstm": {"model": {"name": "ntm", "controller": "lstm"}},
    "nested tape": {"model": {"name": "stack", "controller": "tape"}},
    "nested attention": {"model": {"name": "stack", "controller": "attention"}},
    "carried attention": {
        "model": {"name": "stack", "controller": "attention"},
        "task": {"name": "text"} | TASK_OPTIONS["text"],
    },
}


def list_cases() -> dict[str, dict[str, Any]]:
    """Return the overrides of `BASE_SPEC` for each recorded trial, by name."""
    models = {f"model {name}": {"model": name, "task": "parity"} for name in registry.MODELS}
    tasks = {f"task {name}": {"task": {"name": name} | TASK_OPTIONS.get(name, {})} for name in registry.TASKS}
    return models | tasks | OTHER_CASES


def measure_trial(overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the name, the model and task options, and the test losses of the trial with `overrides`."""
    with TemporaryDirectory() as directory:
        (first,) = plan_run(BASE_SPEC, overrides, out=directory, local=False).trials
        length = {"eval.lengths": [first.planned.to_result("pending").get_max_length("trained")]}
        trials = plan_run(BASE_SPEC, overrides | length, out=directory, local=False).trials
        (result,), _ = execute_jobs(trials, 0, None, SILENT)
    if result.error:
        raise RuntimeError(result.error)
    keys = {key for key in result.settings if key.startswith(("model.", "task."))} - list_inactive_options(
        first.load_setup()
    )
    options = {key: result.settings[key] for key in sorted(keys)}
    return {"trial": result.trial, "options": options, "losses": [score.values["loss"] for score in result.scores]}


def list_differences(recorded: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return a message for each option or loss that differs between `recorded` and `current`, but for new options."""
    changes = [
        f"{key} was {value}, and is {current['options'][key]}"
        for key, value in recorded["options"].items()
        if current["options"].get(key, value) != value
    ]
    pairs = zip(recorded["losses"], current["losses"], strict=False)
    if len(recorded["losses"]) != len(current["losses"]) or not all(math.isclose(*p, rel_tol=TOLERANCE) for p in pairs):
        changes.append(f"the losses were {recorded['losses']}, and are {current['losses']}")
    return changes


def record_losses(force: bool = False) -> list[str]:
    """Write `LOSSES_FILE`. Unless `force`, return errors instead if a trial kept its name but changed its results."""
    recorded = json.loads(LOSSES_FILE.read_bytes()) if LOSSES_FILE.exists() else {}
    current, errors = {name: measure_trial(overrides) for name, overrides in list_cases().items()}, []
    for name in (name for name in current if name in recorded):
        if current[name]["trial"] != recorded[name]["trial"]:
            print(f"{name}: the trial has a new name, so stored results will not be reused")
        elif changed := list_differences(recorded[name], current[name]):
            errors += [] if force else [f"{name}: {'; '.join(changed)}. Raise its revision."]
        else:
            current[name]["losses"] = recorded[name]["losses"]  # so that small changes cannot accumulate undetected
    if not errors:
        lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in current.items())
        LOSSES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    return errors


if __name__ == "__main__":
    write_manifest()
    sys.exit("\n".join(record_losses(force="--force" in sys.argv)) or None)
