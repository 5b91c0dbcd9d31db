"""Training, testing, `eval`, `load` and `predict` construct the same model and the same task."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.evaluation.scoring import iter_examples, score_network
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.training.monitor import Monitor
from tests.helpers import assert_same_runs, list_trials, read_rows, run_cli, write_spec

PLUGINS = Path(__file__).with_name("rebuilt_models.py")
SEED, LENGTH, SAMPLES = 1, 3, 16
SPEC = {
    "model": f"{PLUGINS}:Mixed",
    "task": "parity",
    "seeds": [SEED],
    "train": {"lengths": LENGTH, "steps": 5, "batch": 4, "validate": {"every": 2, "samples": SAMPLES}},
    "eval": {"lengths": [LENGTH], "samples": SAMPLES},
}
LEARN_ECHO = [f"model={PLUGINS}:ShortContext", "train.steps=30", "train.lr=0.3", "train.validate.every=30"]


def run_trial(*overrides, out="out"):
    outcome = run_cli("run", write_spec(SPEC), *overrides, "--out", out)
    (trial_directory,) = list_trials(out)
    return outcome, json.loads((trial_directory / "result.json").read_text())


def compute_loss(network, split):
    return score_network(
        network, iter_examples(network.task, SEED, split, LENGTH, SAMPLES), (SEED, split, LENGTH)
    ).values["loss"]


def list_corrections(*overrides):
    (trial,) = plan_run(SPEC, list(overrides), out="planned").trials
    return [key for key in trial.planned.settings if key.endswith("revision")]


@pytest.mark.parametrize(
    "model",
    [
        *("FromNumpy", "FromRandom", "FromTorch", "FromModuleLevel", "Sparse", "SparseParameter"),
        *("SampledAtFirstCall", "Aliased", "GrowingTable", "WithExtraState", "WithObjectState", "LazyModule"),
    ],
)
def test_the_tested_and_loaded_network_is_the_validated_one(model):
    outcome, result = run_trial(f"model={PLUGINS}:{model}")
    assert outcome.exit_code == 0, outcome.output
    Path("out").rename("moved")  # the plug-in is then imported again, under another module name
    network = rnnbench.load("moved")
    assert compute_loss(network, "validate") == pytest.approx(result["validation_loss"], rel=1e-6)
    assert compute_loss(network, "test") == pytest.approx(result["scores"][0]["values"]["loss"], rel=1e-6)
    assert torch.load(list_trials("moved")[0] / "checkpoint.pt", weights_only=True)["finished"]


def test_predict_and_eval_use_the_trials_seed():
    _, result = run_trial(f"model={PLUGINS}:FromTorch")
    inputs = torch.tensor([[1, 0, 1]])
    (trial,) = plan_run(SPEC, [f"model={PLUGINS}:FromTorch"], out="out").trials
    network = trial.load_setup().build_network(SEED)
    network.load_state_dict(Checkpoint.load(trial.directory).best_weights)
    logits = network(rnnbench.Batch(inputs, inputs[:, :1]), torch.Generator()).outputs
    assert max(rnnbench.predict("out", "1 0 1")["likeliest"].values()) == pytest.approx(logits.softmax(-1).max().item())
    assert run_cli("eval", "out", "--out", "again").exit_code == 0
    assert float(read_rows("again/results.csv")[0]["loss"]) == pytest.approx(
        result["scores"][0]["values"]["loss"], rel=1e-4
    )


def test_a_task_that_draws_in_its_constructor_is_tested_as_it_was_trained():
    _, result = run_trial(*LEARN_ECHO, f"task={PLUGINS}:Permuted")
    assert result["validation"] == result["scores"][0]["values"]["accuracy"] == 1


@pytest.mark.parametrize(
    "overrides",
    [
        [f"model={PLUGINS}:Noisy", f"task={PLUGINS}:NumpyEcho"],
        [f"model={PLUGINS}:SampledAtFirstCall"],
        [f"model={PLUGINS}:GrowingTable"],
        [f"model={PLUGINS}:WithExtraState"],
        [f"train.optimizer={PLUGINS}:build_with_modes"],
    ],
    ids=["global generators", "late buffer", "resized buffer", "extra state", "optimiser modes"],
)
def test_a_run_that_is_stopped_at_every_step_equals_an_uninterrupted_one(overrides):
    rnnbench.run(SPEC, overrides, out="uninterrupted")
    (trial,) = plan_run(SPEC, overrides, out="resumed").trials
    for step in range(1, 4):
        responses = iter([False, False])  # it is asked before taking the lock, and before each update
        result = trial.run(Monitor(stopping=lambda responses=responses: next(responses, True)))
        assert (result.status, result.steps) == ("interrupted", step), result.error
    rnnbench.run(SPEC, overrides, out="resumed")
    assert_same_runs("uninterrupted", "resumed")


def test_init_from_loads_serialized_entries():
    _, parent = run_trial(f"model={PLUGINS}:SampledAtFirstCall")
    overrides = [f"model={PLUGINS}:SampledAtFirstCall", "train.init_from=out", "train.steps=0"]
    _, child = run_trial(*overrides, out="child")
    assert child["scores"][0]["values"] == parent["scores"][0]["values"]


def test_the_callers_random_states_are_unchanged():
    def get_states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    expected_states = get_states()
    rnnbench.run(SPEC, [f"model={PLUGINS}:FromNumpy", f"task={PLUGINS}:NumpyEcho"], out="out")
    rnnbench.load("out")
    rnnbench.predict("out", "a b")
    assert get_states() == expected_states


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("Annealed", "is not restored by its checkpoint"),
        ("LateParameter", "creates the parameter model.cell.first_state"),
        ("WithUnsafeState", "collections.deque"),
    ],
)
def test_a_model_that_cannot_be_restored_gets_no_score(model, message):
    for _ in range(2):  # a second run resumes the checkpoint of the first
        outcome, result = run_trial(f"model={PLUGINS}:{model}")
        assert (outcome.exit_code, result["status"], result["scores"]) == (1, "failed", [])
        assert message in result["error"] and "Traceback" not in result["error"]


def test_optimizer_eval_mode_is_used_for_scoring_and_does_not_affect_training():
    _, result = run_trial(f"train.optimizer={PLUGINS}:build_with_modes", "train.steps=1")
    assert result["status"] == "done", result["error"]
    run_trial(f"train.optimizer={PLUGINS}:build_without_modes", "train.steps=1", out="plain")
    actual, plain = (Checkpoint.load(list_trials(directory)[0]) for directory in ("out", "plain"))
    torch.testing.assert_close(actual.best_weights, {name: 3 * weight for name, weight in plain.best_weights.items()})
    torch.testing.assert_close(actual.weights, plain.weights, rtol=0, atol=0)
    assert compute_loss(rnnbench.load("out"), "validate") == pytest.approx(result["validation_loss"], rel=1e-6)


def test_only_plugins_affected_by_a_correction_get_a_new_identity():
    assert list_corrections(f"model={PLUGINS}:FromTorch", f"train.optimizer={PLUGINS}:build_without_modes") == []
    assert list_corrections(f"model={PLUGINS}:FromNumpy") == ["model.seeding_revision"]
    assert list_corrections(f"task={PLUGINS}:Permuted") == ["task.seeding_revision"]
    assert list_corrections(f"train.optimizer={PLUGINS}:build_with_modes") == ["train.optimizer.modes_revision"]


@pytest.mark.parametrize("override", ["eval.lengths=3,6,8", "eval.up_to=32"])
def test_a_failure_at_one_length_keeps_the_other_scores(override):
    outcome, result = run_trial(*LEARN_ECHO, f"task={PLUGINS}:Echo", override)
    assert result["status"] == "done", result["error"]
    accuracies = {entry["length"]: entry["values"]["accuracy"] for entry in result["scores"] if not entry["error"]}
    failed_lengths = [entry["length"] for entry in result["scores"] if entry["error"]]
    assert accuracies == {3: 1, 6: 1} and min(failed_lengths) > 6
    assert f"could not be tested at length {failed_lengths[0]}: RuntimeError" in outcome.output
    assert all((search["longest_solved"], search["limit"]) == (6, "error") for search in result["searches"])


def test_a_failure_at_every_length_fails_the_trial():
    _, result = run_trial(*LEARN_ECHO, f"task={PLUGINS}:Echo", "eval.lengths=8")
    assert result["status"] == "failed" and "self.positions" in result["error"]
