"""Helpers that several test modules share."""

import csv
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import yaml
from typer.testing import CliRunner

import rnnbench
from rnnbench import Steps, as_model
from rnnbench.cli.commands import app
from rnnbench.data.streams import stream
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.eager import Executor
from rnnbench.network import Network
from rnnbench.network_options import NetworkOptions
from rnnbench.parts import MODELS, TASKS
from rnnbench.runner.configs import resolve_configs
from rnnbench.scorecards import spec
from rnnbench.spec.source import open_spec
from rnnbench.states import tensors_in
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.training.objective import compute_objective

# Set at import, so that module-scoped fixtures and subprocesses inherit it.
TRUST_DIRECTORY = TemporaryDirectory(prefix="rnnbench-trust-")
os.environ["RNNBENCH_TRUST_DIRECTORY"] = TRUST_DIRECTORY.name


ROOT = Path(__file__).parent.parent
COMMAND = [str(Path(sys.executable).with_name("rnnbench"))]
TINY_SPEC = {
    "model": {"name": "lstm", "hidden": 8},
    "task": "reverse",
    "train": {"lengths": "1..3", "steps": 6, "batch": 4, "validate": {"every": 3, "samples": 8}},
    "eval": {"lengths": [2, 5], "samples": 8},
}


def skip_reports(monkeypatch):
    monkeypatch.setattr("rnnbench.report.compare.write_report", lambda directory, *_: directory / "report.html")


def run_without_report(*arguments, **options):
    """Call `rnnbench.run` without writing a report. Module-scoped fixtures run before `no_figures` applies."""
    with pytest.MonkeyPatch.context() as patch:
        skip_reports(patch)
        return rnnbench.run(*arguments, **options)


def run_cli(*arguments):
    """Run the command with `arguments` in this process, and return the `CliRunner` result."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert_no_internal_traceback(result.output)
    return result


def assert_no_internal_traceback(output):
    """Assert that each traceback in `output` starts in a user's file."""
    for first_file in re.findall(r'Traceback \(most recent call last\):\s+File "(.*?)"', output):
        assert not Path(first_file).is_relative_to(ROOT), output


def run_command(*arguments, **options):
    """Run the installed command with `arguments` in a subprocess, and return the `CompletedProcess`."""
    process = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)
    assert_no_internal_traceback(process.stderr)
    return process


def start_command(*arguments):
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def write_spec(spec=TINY_SPEC, name="exp.yaml", **sections):
    Path(name).write_text(yaml.safe_dump(spec | sections, sort_keys=False))
    return name


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def read_rows(path, excluded=()):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return [{key: value for key, value in row.items() if key not in excluded} for row in csv.DictReader(file)]


def read_scores(directory):
    return read_rows(Path(directory, "results.csv"), excluded=["train_seconds"])


def list_trials(directory):
    return sorted(path.parent for path in Path(directory).glob("*/result.json"))


def read_metrics_log(trial):
    lines = Path(trial, "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if "second" not in key} for line in lines]


def assert_same_runs(first, second):
    assert read_scores(first) == read_scores(second)
    for first_trial, second_trial in zip(list_trials(first), list_trials(second), strict=True):
        torch.testing.assert_close(
            Checkpoint.load(first_trial).weights, Checkpoint.load(second_trial).weights, rtol=0, atol=0
        )
        assert read_metrics_log(first_trial) == read_metrics_log(second_trial)


def get_legend_handles(figure):
    (legend,) = figure.legends
    return dict(zip((text.get_text() for text in legend.texts), legend.legend_handles, strict=True))


def find_table(outcome, title_fragment):
    (table,) = [table for table in outcome.tables() if title_fragment in table.title]
    return table


def update_stored_result(trial, **fields):
    path = trial / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


DATA_DIRECTORY = TemporaryDirectory(prefix="rnnbench-data-")
TREE_FILE = Path(DATA_DIRECTORY.name, "trees.txt")
TREE_FILE.write_text("".join(f"({i % 2} (0 a{i % 3}) (1 (0 b) (0 c{i % 5})))\n" for i in range(40)))
REQUIRED_TASK_OPTIONS = {
    "trees": {"path": str(TREE_FILE)},
    "sequences": {"path": str(ROOT / "tests/tasks/sequences.csv")},
}
INPUT_SIZE, STEP_COUNT = 3, 7


def build_double_cell(**spec):
    torch.manual_seed(0)
    part = MODELS.read_part(spec).build(INPUT_SIZE).double()
    with torch.no_grad():
        for parameter in part.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return part


def draw_inputs(batch=2):
    return torch.randn(batch, STEP_COUNT, INPUT_SIZE, dtype=torch.float64, generator=stream("inputs"))


def run_cell(part, x, input_length=4):
    lengths = torch.full((len(x),), x.shape[1])
    return as_model(part)(Steps(x, lengths, torch.full_like(lengths, input_length), stream("model")))


def assert_matches_equations(part, reference, tolerance=1e-7):
    """Assert that `part` and the `reference` equations agree in features and in every weight's gradient."""
    x = draw_inputs()
    actual, expected = (
        run_cell(part, x).features,
        torch.stack([torch.stack(list(reference(row, x[row]))) for row in range(len(x))]),
    )
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    gradients = [
        torch.autograd.grad(tensor.sin().sum(), list(part.parameters()), materialize_grads=True)
        for tensor in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=100 * tolerance, rtol=100 * tolerance)


def run_controller(cell, *parts):
    """Return the output of `cell`'s feedforward controller for the concatenation of `parts`."""
    return torch.tanh(cell.controller.layers[0].from_input(torch.cat(parts)))


def build_long_network(model, task):
    return resolve_configs(open_spec({"model": model, "task": task}), [])[0].setup.build_network().eval()


def use_small_windows(monkeypatch, steps=5):
    monkeypatch.setattr("rnnbench.evaluation.windows.WINDOW_ELEMENTS", 1)
    monkeypatch.setattr("rnnbench.evaluation.windows.MIN_WINDOW_STEPS", steps)
    monkeypatch.setattr("rnnbench.evaluation.accumulator.MAX_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr("rnnbench.evaluation.scoring.FITTING_STEPS", steps)


def build_perturbed_network(model, task="copy", **options):
    torch.manual_seed(0)
    network = Network(
        MODELS.read_part({"hidden": 16} | model), TASKS.read_part(task).build(), NetworkOptions(**options)
    )
    for cell in network.list_cells():
        cell.gains_by_compiling, cell.fused_is_faster = True, lambda batch: False  # disable the fused kernels
    with torch.no_grad():
        for weight in network.parameters():  # zero-initialised weights would mask upstream errors
            weight += 0.05 * torch.randn_like(weight)
    return network


def run_network(network, executor, length, batch=5):
    network.executor = executor
    network.zero_grad()
    total, _, (outputs, extras) = compute_objective(network, network.task.draw(batch, length, stream(0)), stream(1))
    if total.requires_grad:
        total.backward()
    gradients = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in network.parameters()]
    state = tensors_in(extras.state)
    if network.part.name == "dnc":  # rounding breaks ties between equally unused slots
        state = [tensor.flatten(1).sort().values for tensor in state]
    return outputs, state, gradients


def assert_compiled_equals_eager(network, sizes=((1, 5), (12, 17))):
    compiling_executor = CompilingExecutor(note=pytest.fail)
    for length, batch in sizes:
        actual, expected = (
            run_network(network, executor, length, batch) for executor in (compiling_executor, Executor())
        )
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)
    assert compiling_executor.used_methods == {"compiled"}


def replace_scores(result, **fields):
    return result.model_copy(update={"scores": [score.model_copy(update=fields) for score in result.scores]})


def make_blocks_result(make_result, mixer, accuracies, settings=None, **options):
    result = make_result(accuracies, settings={"model": "blocks", "model.mixer": mixer} | (settings or {}), **options)
    return result.model_copy(update={"spec": result.spec | {"model": {"name": "blocks", "mixer": {"name": mixer}}}})


def read_manual_example(name):
    """Return the source of the example file `name` in docs/your-own.md."""
    page = (ROOT / "docs" / "your-own.md").read_text()
    return re.search(rf"```\w+\n(# {re.escape(name)}\n.*?)```", page, re.S)[1]


def patch_scorecard_spec(monkeypatch, modify):
    scorecard_spec = yaml.safe_load(spec.SPEC.read_text())
    modify(scorecard_spec)
    Path("scorecard.yaml").write_text(yaml.safe_dump(scorecard_spec, sort_keys=False))
    monkeypatch.setattr(spec, "SPEC", Path("scorecard.yaml").resolve())


CALL_COUNTER_PLUGIN = """
import torch

import rnnbench


class Counts(rnnbench.Model):
    def __init__(self, inputs, options):
        super().__init__(4)
        self.linear = torch.nn.Linear(inputs, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, steps):
        self.calls += 1
        return rnnbench.Output(self.linear(steps.x) + self.calls / 100)
"""
