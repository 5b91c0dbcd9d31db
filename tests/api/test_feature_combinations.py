"""Interactions between pairs of features."""

from pathlib import Path

import pytest
import torch

import rnnbench
from rnnbench.analysis.recording import record_traces
from rnnbench.api.experiments import plan_run, plan_sweep
from rnnbench.data.streams import stream
from rnnbench.evaluation import windows
from rnnbench.origins import Origin
from rnnbench.report.pooling import pool_seeds
from rnnbench.report.position_figure import count_trained_positions
from rnnbench.runner.preflight import check_plugins
from rnnbench.spec import manifest
from rnnbench.spec.resolve import read_setup
from rnnbench.training.parameter_groups import find_hidden_matrices
from tests.helpers import TINY_SPEC

TUNED = {"train.lr": "tune", "train.steps": 2}
LAYER = """
import torch
class Layer(torch.nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
    def forward(self, x):
        return super().forward(x){}
"""


def test_longer_tuned_trial_notes_why_it_restarts():
    rnnbench.run(TINY_SPEC, TUNED, out="out")
    plan = plan_run(TINY_SPEC, TUNED | {"train.steps": 4}, out="out")
    assert plan.trials[0].shorter is None
    assert any("tuned again" in note and "init_from" in note for note in plan.notes)


def test_plugins_with_same_class_name_are_checked_separately():
    for directory, suffix in {"causal": "", "noncausal": ".flip(1)"}.items():
        Path(directory).mkdir()
        Path(directory, "layer.py").write_text(LAYER.format(suffix))
    plan = plan_sweep({"task": "next_word"}, {"model": ["causal/layer.py:Layer", "noncausal/layer.py:Layer"]})
    with pytest.raises(rnnbench.InputError, match="not causal"):
        check_plugins(plan.trials, 0, None)


@pytest.mark.parametrize(
    ("module", "renamed"),
    [
        ("runner.lr_selection", [False, True]),
        ("evaluation.length_search", [True, True]),
        ("training.testing", [True, True]),
    ],
)
def test_module_edit_changes_identity_of_dependent_trials_only(module, renamed, monkeypatch):
    def list_identities():
        return [plan_run(TINY_SPEC, overrides).trials[0].planned.identity for overrides in ({}, TUNED)]

    released = {name: [manifest._read_module(name).digest] for name in manifest.list_modules()}
    monkeypatch.setattr(manifest, "_read_manifest", lambda: released)
    before = list_identities()
    released[module] = ["edited"]
    assert [old != new for old, new in zip(before, list_identities(), strict=True)] == renamed


def test_eval_slots_notes_that_mixer_slots_are_unaffected():
    def get_notes(model):
        return plan_run(TINY_SPEC | {"model": model}, {"eval.slots": [4, 8]}).notes

    assert "model.mixer.slots" in get_notes({"name": "blocks", "mixer": "ntm", "hidden": 8})[0]
    assert not get_notes("ntm") and not get_notes("lstm")


def test_figures_use_trained_step_count_and_mean_state_bytes():
    results = rnnbench.run(TINY_SPEC | {"task": "mqar", "seeds": 3}).results
    for result, size in zip(results, (10, 30, 20), strict=True):
        result.scores[0].state_bytes = size
    (group,) = pool_seeds(results)
    assert count_trained_positions(group) == len(rnnbench.sample("mqar", length=3)[0]["input"])
    assert group.points[0].state_bytes == 20


class RunningMean(rnnbench.Cell):
    """A cell whose state holds its step count as a Python int."""

    def __init__(self, inputs, options):
        super().__init__(inputs)

    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, self.outputs), 0

    def forward(self, x, state):
        mean, count = state
        mean = mean + (x - mean) / (count + 1)
        return mean, (mean, count + 1)


def build_blocks_network(mixer, **options):
    model = {"name": "blocks", "hidden": 8, "mixer": mixer} | options
    return read_setup({"model": model, "task": "stack_manipulation"}, Origin("the test")).build_network()


@pytest.mark.parametrize(
    "mixer", [RunningMean, {"name": "ntm", "slots": 6}, "growing", {"name": "self_attention", "window": 3}]
)
def test_feedback_in_blocks_equals_teacher_forcing_on_own_outputs(mixer, monkeypatch):
    network = build_blocks_network(mixer, feedback=True).eval().requires_grad_(False)
    batch = network.task.draw(3, 8, stream(0))
    scored, free_running = network.task.scored(batch), network(batch, stream(1)).outputs
    monkeypatch.setattr(windows, "get_window_steps", lambda *_: 5)
    assert windows.runs_in_windows(network, network.count_example_steps(batch))
    windowed = torch.cat(list(windows.Inference(network, batch, stream(1)).iter_logits()), 1)
    network.training = True  # only the wrapper: the model stays in evaluation mode
    forced = network(batch._replace(targets=network.task.targets.decode(free_running)), stream(1)).outputs
    torch.testing.assert_close(free_running[scored], forced[scored])
    torch.testing.assert_close(windowed[scored], forced[scored])


def test_muon_excludes_convolution_of_blocks():
    network = build_blocks_network("gru")
    matrices, layer = find_hidden_matrices(network), network.model.layers[0]
    assert layer.conv.weight not in matrices and layer.mlp[1].weight in matrices


@pytest.mark.parametrize("mixer", ["self_attention", {"name": "growing", "controller": "gru"}])
def test_recording_traces_each_step_once_and_preserves_outputs(mixer):
    network = build_blocks_network(mixer, feedback=True, layers=1).eval().requires_grad_(False)
    batch = network.task.draw(1, 8, stream(0))
    recording = record_traces(network, batch)
    torch.testing.assert_close(recording.prediction.outputs, network(batch, stream("show")).outputs)
    assert {len(trace) for trace in recording.over_time.values()} == {network.count_tokens(batch)}
    for name, weights in recording.over_time.items():
        if "attention" in name:
            assert weights.shape[1] == len(weights) and weights.sum(1) == pytest.approx(1)
