import json
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

import rnnbench
from rnnbench.analysis import memory_curve
from rnnbench.analysis.failure_search import find_failures, search_failures
from rnnbench.analysis.linear_probe import PENALTIES, LinearProbe
from rnnbench.data.streams import stream
from rnnbench.origins import Origin
from rnnbench.plugins.registry import MODELS, TASKS
from rnnbench.report.probe_figure import plot_memory_curves
from rnnbench.report.style import LineStyles
from rnnbench.spec.resolve import read_setup
from rnnbench.states import tensors_in
from tests.helpers import REQUIRED_TASK_OPTIONS, TINY_SPEC, list_trials, run_cli, update_stored_result

CELLS = """
import torch
from torch import nn
import rnnbench


class ShiftRegister(rnnbench.Cell):
    class Options(rnnbench.Options):
        span: int = 5
        copies: int = 1

    def __init__(self, inputs, options):
        super().__init__(outputs=inputs * options.span)
        self.shape = options.span, options.copies, inputs

    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, *self.shape)

    def forward(self, x, state):
        state = torch.cat([x[:, None, None].expand_as(state[:, :1]), state[:, :-1]], dim=1)
        return state[:, :, 0].flatten(1), state


class RegisterAndNoise(rnnbench.Model):
    def __init__(self, inputs, options):
        super().__init__(outputs=inputs)

    def forward(self, steps):
        noise = torch.randn(len(steps.x), 2000, generator=steps.generator)
        return rnnbench.Output(steps.x, (noise, steps.x[:, -3:]))


class Reservoir(rnnbench.Cell):
    def __init__(self, inputs, options):
        super().__init__(outputs=10)
        matrix = torch.randn(10, 10)
        self.register_buffer("recurrent", 0.9 * matrix / torch.linalg.eigvals(matrix).abs().max())
        self.register_buffer("from_input", torch.randn(10))

    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, 10)

    def forward(self, x, state):
        state = state @ self.recurrent.T + x[:, :1] * self.from_input
        return state, state


class Hash(rnnbench.Cell):
    def __init__(self, inputs, options):
        super().__init__(outputs=1)
        self.register_buffer("table", torch.randn(2**12, 300))

    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, 300)

    def forward(self, x, state):
        row = (state @ self.table.T).argmax(1) * state.any(1)
        return x[:, :1], self.table[(2 * row + 1 + x[:, 1].long()) % 2**12]


class WindowParity(rnnbench.Model):
    def __init__(self, inputs, options):
        super().__init__(outputs=1)

    def forward(self, steps):
        ones = steps.x[:, :, 1].cumsum(1)[:, :21]
        return rnnbench.Output((ones[:, -1:, None] % 2).expand(-1, steps.x.shape[1], 1))
"""
UNTRAINED = {
    "task": "parity",
    "train": {"lengths": 12, "steps": 0, "compile": False, "validate": {"samples": 8}},
    "eval": {"lengths": [2], "samples": 8},
    "seeds": 1,
}


@pytest.fixture(autouse=True)
def cells_file(in_empty_directory):
    Path("cells.py").write_text(CELLS)


@pytest.fixture
def few_sequences(monkeypatch):
    monkeypatch.setattr(memory_curve, "TRAIN_SEQUENCES", 40)
    monkeypatch.setattr(memory_curve, "TEST_SEQUENCES", 20)
    monkeypatch.setattr(memory_curve, "MAX_BATCH_SIZE", 32)
    monkeypatch.setattr(memory_curve, "MAX_FEATURES", 64)
    monkeypatch.setattr("rnnbench.analysis.probe.SUFFICIENT_SEQUENCES", 20)
    monkeypatch.setattr("rnnbench.analysis.failure_search.STEPS_PER_LENGTH", 1)


def probe_untrained(model, *arguments, **sections):
    rnnbench.run(UNTRAINED | {"model": model} | sections, out="out")
    return json.loads(run_cli("probe", "out", "--json", *arguments).stdout)


def build_network(model, task):
    return read_setup({"model": model, "task": task}, Origin("spec", Path.cwd())).build_network().eval()


@pytest.mark.parametrize(("task", "chance"), [("parity", 0.5), ({"name": "reverse", "vocab": 8}, 0.125), ("min", 0)])
def test_shift_register_is_perfect_within_its_span_and_at_chance_beyond(task, chance):
    result = probe_untrained("cells.py:ShiftRegister", "--length", 16, task=task)
    assert result["memory_metric"] == ("r2" if task == "min" else "accuracy")
    assert result["memory_curve"][:5] == pytest.approx([1] * 5, abs=1e-4)
    assert result["memory_curve"][5:] == pytest.approx([chance] * 11, abs=0.05)  # 4.5 standard errors
    assert result["chance_curve"] == pytest.approx([chance] * 16, abs=0.05)
    assert result["capacity"] == pytest.approx(5, abs=0.35)


def test_projected_state_keeps_a_shift_register(monkeypatch):
    monkeypatch.setattr(memory_curve, "MAX_FEATURES", 64)
    result = probe_untrained({"name": "cells.py:ShiftRegister", "copies": 100})
    assert (result["state_size"], result["feature_count"]) == (1500, 64)
    assert result["memory_curve"][:5] == [1] * 5 and max(result["memory_curve"][5:]) < 0.56


def test_small_tensor_is_not_projected_with_a_large_one(few_sequences, monkeypatch):
    monkeypatch.setattr(memory_curve, "TRAIN_SEQUENCES", 400)
    network = build_network("cells.py:RegisterAndNoise", "min")
    curve = memory_curve.compute_memory_curve(network, memory_curve.sample_distinct_sequences(network, 3))
    assert curve.scores == pytest.approx([1] * 3, abs=1e-3)


def test_linear_reservoir_has_jaegers_curve_and_capacity():
    result = probe_untrained("cells.py:Reservoir", "--length", 60, task="min")
    cell = rnnbench.load("out").model.cell
    recurrent, from_input = cell.recurrent.double().numpy(), cell.from_input.double().numpy()
    responses = np.stack([np.linalg.matrix_power(recurrent, lag) @ from_input for lag in range(60)])
    # The steps of `min` are correlated. For independent ones, R² is the diagonal of the projection onto `responses`.
    expected = np.square(np.linalg.qr(responses).Q).sum(1)
    assert result["memory_curve"] == pytest.approx(expected.tolist(), abs=0.07)
    assert sum(result["memory_curve"]) == pytest.approx(result["capacity"])
    assert result["capacity"] == pytest.approx(10, abs=0.3)


def test_state_that_only_identifies_the_sequence_is_at_chance():
    network = build_network("cells.py:Hash", "parity")
    curve = memory_curve.compute_memory_curve(network, batch := memory_curve.sample_distinct_sequences(network, 8))
    assert sorted(map(tuple, batch.inputs.tolist())) == list(product((0, 1), repeat=8))
    assert np.mean(curve.scores) < 0.56


@pytest.mark.parametrize("seed", range(3))
def test_linear_probe_equals_cross_validated_ridge_regression(seed):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(140, 8)) @ generator.normal(size=(8, 8)) + 3
    values = features[:, 0] + generator.normal(size=140)
    labels = np.digitize(values, [2, 4])
    x = np.column_stack([np.ones(140), (features - features[:40].mean(0)) / features[:40].std(0)])
    one_hot, real_scores, class_scores = np.eye(3)[labels], [], []
    for penalty in PENALTIES[1:].numpy() * np.linalg.norm(x[:40, 1:], 2) ** 2:

        def solve_ridge(rows, penalty=penalty):
            return x @ np.linalg.solve(x[rows].T @ x[rows] + penalty * np.diag([0] + [1] * 8), x[rows].T)

        others = [np.delete(np.arange(40), row) for row in range(40)]
        left_out = [solve_ridge(rows)[row] @ values[rows] for row, rows in enumerate(others)]
        hat = solve_ridge(np.arange(40))
        r2 = 1 - np.square(values - hat @ values[:40])[40:].sum() / np.square(values[40:] - values[:40].mean()).sum()
        real_scores.append((np.square(values[:40] - left_out).sum(), r2))
        gcv = np.square(one_hot - hat @ one_hot[:40])[:40].sum() / (40 - np.trace(hat[:40])) ** 2
        class_scores.append((gcv, ((hat @ one_hot[:40]).argmax(1) == labels)[40:].mean()))
    probe, chance = LinearProbe(torch.tensor(features), 40), (labels[40:] == np.bincount(labels[:40]).argmax()).mean()
    assert probe.score_reals(torch.tensor(values)) == pytest.approx(min(real_scores)[1], abs=1e-3)
    assert probe.score_classes(torch.tensor(labels)) == pytest.approx((min(class_scores)[1], chance))


def test_one_extreme_state_does_not_determine_the_score():
    values = torch.randn(2000, generator=stream(0))
    features = values[:, None].clone()
    features[-1] = 1e6
    assert LinearProbe(features, 1000).score_reals(values) > 0.85


@pytest.mark.parametrize("seed", range(3))
def test_unrelated_features_with_heavy_tails_are_at_chance(seed):
    features = (8 * torch.randn(600, 200, generator=stream(seed))).exp()
    values = torch.randn(600, generator=stream(seed, "values"))
    assert LinearProbe(features, 400).score_reals(values) == pytest.approx(0, abs=0.15)


@pytest.mark.parametrize("model", [{"name": "ntm", "slots": "auto"}, {"name": "tape", "slots": "auto"}])
def test_probed_state_is_that_of_a_full_example_after_its_last_input(model, few_sequences):
    network, states = build_network(model, "reverse"), []
    batch = memory_curve.sample_distinct_sequences(network, 6)
    with torch.no_grad():
        actual = memory_curve.run_input_steps(network, batch, stream(0)).state
        network.model.cell.register_forward_hook(lambda cell, arguments, result: states.append(result[1]))
        network(batch, stream(0))
    torch.testing.assert_close(tensors_in(actual), tensors_in(states[5]))


def test_growing_memory_is_probed_with_its_slots(few_sequences):
    network = build_network({"name": "growing", "controller": "feedforward", "key": 4, "width": 2}, "min")
    with torch.no_grad():
        network.model.gates.weight.zero_()  # every step allocates, and none frees
    curve = memory_curve.compute_memory_curve(network, memory_curve.sample_distinct_sequences(network, 3))
    assert curve.source == "state" and min(curve.scores) > 0.8


@pytest.mark.integration
@pytest.mark.parametrize("model", sorted(MODELS.keys() - {"feedforward"}))
def test_every_model_has_a_state_to_probe(model, few_sequences):
    network = build_network(model, "min")
    curve = memory_curve.compute_memory_curve(network, memory_curve.sample_distinct_sequences(network, 2))
    assert curve.source == "state" and len(curve.scores) == 2 and np.isfinite(curve.scores).all()


@pytest.mark.integration
@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_a_curve_and_failures(task, few_sequences):
    network = build_network({"name": "gru", "hidden": 8}, {"name": task} | REQUIRED_TASK_OPTIONS.get(task, {}))
    length = next(length for length in range(8, 99) if not network.task.refusal(length))
    batch = memory_curve.sample_distinct_sequences(network, length)
    curve = memory_curve.compute_memory_curve(network, batch.repeated(16).select(slice(32)))
    assert len(curve.scores) == batch.inputs.shape[1] and np.isfinite(curve.scores).all()
    failures = find_failures(network, [network.task.draw(32, length, stream(0))])
    assert failures and all(failure["output"] != failure["target"] for failure in failures)


def test_task_with_fixed_examples_is_probed_on_prefixes_and_its_test_split(few_sequences):
    generator = np.random.default_rng(0)
    sentences = [generator.choice(list("abcd"), generator.integers(3, 8)) for _ in range(80)]
    lines = (f"({row % 2} {' '.join(f'(0 {word})' for word in words)})" for row, words in enumerate(sentences))
    Path("trees.txt").write_text("\n".join(lines))
    result = probe_untrained("cells.py:ShiftRegister", "--length", 4, task={"name": "trees", "path": "trees.txt"})
    assert len(result["memory_curve"]) == 4 and result["failure_search_limit"] is None
    task = rnnbench.load("out").task
    test_inputs = [example["input"] for batch in task.file("test", 1) for example in task.spell(batch)]
    assert result["failures"] and all(failure["input"] in test_inputs for failure in result["failures"])
    assert "The longest has 7" in run_cli("probe", "out", "--length", 8).stderr


def test_failure_search_finds_the_first_length_beyond_a_window():
    network = build_network("cells.py:WindowParity", "parity")
    with torch.no_grad():
        network.readout.weight.copy_(torch.tensor([[-1.0], [1.0]]))
        network.readout.bias.copy_(torch.tensor([0.5, -0.5]))
    assert search_failures(network, 21) == []
    failures = search_failures(network, 100)
    assert len(failures) == 5 and all(len(failure["input"]) == 22 for failure in failures)
    assert all(failure["input"][-1] == network.task.inputs.names[1] for failure in failures)


def test_failures_are_the_shortest_and_agree_with_predict(few_sequences):
    rnnbench.run(TINY_SPEC, {"seeds": 1}, out="out")
    (result,), network = rnnbench.probe("out"), rnnbench.load("out")
    expected_lengths = []
    for length in range(1, 5):
        batch = network.task.answer(torch.tensor(list(product((0, 1), repeat=length))))
        expected_lengths += [length] * int((network(batch, stream(0)).outputs.argmax(-1) != batch.targets).any(1).sum())
    assert [len(failure["input"]) for failure in result.failures] == expected_lengths[:5]
    failure = result.failures[-1]
    prediction = rnnbench.predict("out", " ".join(failure["input"]))
    assert (prediction["output"], prediction["target"]) == (failure["output"], failure["target"])
    assert result.length > 3 and result.memory_curve != result.untrained_curve  # 3 bits have too few distinct values


def test_errors_name_their_cause(few_sequences):
    rnnbench.run(UNTRAINED | {"sweep": {"model": ["feedforward", "rnn"]}}, out="out")
    assert "2 configurations" in run_cli("probe", "out", "--json").stderr
    result = run_cli("probe", "out", "--where", "model=feedforward")
    assert result.exit_code and "feedforward: it has no state" in result.stderr
    assert "8 distinct inputs" in run_cli("probe", "out", "--length", 3).stderr
    assert "--length must be from 1" in run_cli("probe", "out", "--length", 0).stderr
    result = run_cli("probe", "out")
    assert not result.exit_code and "feedforward: it has no state" in result.stderr and "rnn" in result.stdout
    (path,) = Path("out").glob("*/probe.json")
    path.write_text("my notes")
    assert "not written by rnnbench" in run_cli("probe", "out").stderr and path.read_text() == "my notes"


def test_model_that_reports_no_state_is_probed_by_its_output(few_sequences):
    rnnbench.run(UNTRAINED | {"model": "cells.py:WindowParity"}, out="out")
    assert "the last output was probed" in " ".join(run_cli("probe", "out").stdout.split())


@pytest.mark.integration
def test_models_share_one_figure_in_the_report(few_sequences):
    rnnbench.run(UNTRAINED | {"sweep": {"model": ["gru", "rnn"]}}, out="out")
    probes = rnnbench.probe("out")
    (axes,) = plot_memory_curves(probes, LineStyles()).figure.axes
    expected = [curve for probe in probes for curve in (probe.memory_curve, probe.untrained_curve)]
    assert [list(line.get_ydata()) for line in axes.lines] == [*expected, probes[0].chance_curve]
    page = Path("out/report.html").read_text()
    assert 'id="probe"' in page and re.findall("Shortest wrong inputs: (\\w+)", page) == ["gru", "rnn"]
    for trial in list_trials("out"):
        update_stored_result(trial, best_step=1)
    rnnbench.compare("out")
    assert "Memory curve" not in Path("out/report.html").read_text() and not Path("out/figures/probe.svg").exists()
