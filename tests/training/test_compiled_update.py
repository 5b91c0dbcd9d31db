"""The compiled update against autograd over the eager loop, and against PyTorch's optimizers."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.compiler.cpu import backend, capture
from rnnbench.compiler.cpu.scatter import RowScatter
from rnnbench.data.streams import stream
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.eager import Executor
from rnnbench.origins import Origin
from rnnbench.plugins import registry
from rnnbench.spec.resolve import read_setup
from rnnbench.states import tensors_in
from rnnbench.training.monitor import Monitor
from rnnbench.training.update import Updater
from scripts.losses import TASK_OPTIONS
from tests.helpers import TINY_SPEC, assert_same_runs

IS_EXHAUSTIVE = bool(os.environ.get("RNNBENCH_TEST_SLOW"))
BLOCKS = {"name": "blocks", "hidden": 8, "mixer": "gru"}
GRU = {"name": "gru", "hidden": 8}
TEXT = {"name": "text"} | TASK_OPTIONS["text"]
PLUGIN = """
import torch, rnnbench

class Delayed(rnnbench.Cell):
    def __init__(self, inputs, options):
        super().__init__(4)
        self.input, self.recurrent = torch.nn.Linear(inputs, 4), torch.nn.Linear(4, 4)
        self.initial = torch.nn.Parameter(torch.randn(4))
        self.input.bias.requires_grad_(False)
        self.alias = self.initial.detach()

    def initial_state(self, batch, length, generator):
        return self.initial.tanh().expand(batch, 4)

    def forward(self, x, state):
        output = (self.input(x) + state * self.alias).tanh()
        return output, self.recurrent(output)

class StoresLength(Delayed):
    def initial_state(self, batch, length, generator):
        self.length = length
        return super().initial_state(batch, length, generator)

    def forward(self, x, state):
        return super().forward(x / self.length, state)

class ReplacesData(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.data = parameter.data - 0.1 * parameter.grad
                parameter.grad = None

def make_optimizer(network):
    return ReplacesData(network.parameters(), lr=0.1)
"""


def build_updaters(spec):
    """Return a compiled and an eager updater, with equal weights."""
    spec = {"model": GRU, "task": "reverse", "train.batch": 5, "train.curriculum": 0, "train.warmup": 0} | spec
    (trial,), updaters = plan_run(spec, out="out", local=False).trials, []
    setup = read_setup(trial.planned.spec, Origin("test", Path.cwd()))
    for executor in (CompilingExecutor(), Executor()):
        network = setup.build_network(0)
        network.executor = executor
        updaters.append(Updater(network, setup.train, 0))
    return updaters


def assert_equal_gradients(spec, step_count=2):
    """Return whether the compiled update took any of the batches."""
    compiled, eager = build_updaters(spec)
    with torch.no_grad():  # weights that start at zero would hide the gradients behind them
        for first, second in zip(compiled.parameters, eager.parameters, strict=True):
            second.copy_(first.add_(torch.randn(first.shape, generator=stream(0)), alpha=0.05))
    for step in range(1, step_count + 1):
        results = []
        for updater in (compiled, eager):
            _, batch, layout = updater.fetch_batch(step)
            loss, get_logits, updater.carried, _ = updater.compute_gradients(step, batch, layout)
            logits = get_logits()
            is_scored = updater.network.task.scored(batch) if logits.shape[:2] == batch.targets.shape[:2] else ...
            results.append((loss, logits[is_scored], updater.carried, [tensor.grad for tensor in updater.parameters]))
        torch.testing.assert_close(*results, atol=2e-5, rtol=2e-3)
    assert not compiled.network.executor.mismatch
    return bool(compiled.compiled and compiled.compiled.flat.is_assigned)


@pytest.mark.parametrize(
    "spec",
    [
        {"model": BLOCKS, "task": "mqar"},
        {"model": BLOCKS | {"mixer": None, "mixers": ["lru", "deltanet"], "conv": 0, "mlp": 0}, "task": "listops"},
        {"model": BLOCKS | {"layers": 1, "tied": True, "dropout": 0.2}, "task": TEXT},
        {"model": {"name": "ntm", "hidden": 8}, "task": "copy", "train.batch": 19},
        {"model": {"name": "attention", "hidden": 8, "computation_steps": 2}, "task": "min"},
        {"model": GRU | {"feedback": True}, "train.batch": 1},
        {"task": "unsegmented"},
    ],
    ids=["sparse answers", "padding", "stream", "bits", "history", "teacher forcing", "ctc"],
)
def test_gradients_equal_eager(spec):
    assert assert_equal_gradients(spec, step_count=3)


@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="RNNBENCH_TEST_SLOW is not set")
@pytest.mark.parametrize(
    "spec",
    [
        *({"model": name, "task": "parity", "train.batch": 9} for name in registry.MODELS),
        *(
            {"model": BLOCKS | {"mixer": name, "hidden": 16}, "task": "parity", "train.batch": 9}
            for name in registry.MODELS
            if name != "blocks"
        ),
        *({"task": {"name": name} | TASK_OPTIONS.get(name, {})} for name in registry.TASKS),
    ],
    ids=lambda spec: str(spec)[:90],
)
def test_gradients_equal_eager_for_every_model_and_task(spec, record_property):
    record_property("compiled_update", assert_equal_gradients(spec))


def test_segments_groups_and_evicted_recordings_change_no_gradient(monkeypatch):
    for module, name in (
        (backend, "MAX_SEGMENT_STEPS"),
        (backend, "MAX_GROUP_INSTRUCTIONS"),
        (capture, "MAX_TABLE_BYTES"),
    ):
        monkeypatch.setattr(module, name, 2)
    assert assert_equal_gradients({"train.batch": 37}, step_count=6)


def test_a_batch_that_needs_recomputation_takes_the_general_path(monkeypatch):
    monkeypatch.setattr(backend, "MIN_RECOMPUTED_BYTES", 0)
    assert not assert_equal_gradients({})


@pytest.mark.parametrize(
    ("spec", "is_compiled"),
    [
        (
            {
                "train.optimizer": "adamw",
                "train.weight_decay": 0.1,
                "train.parameter_groups": [{"match": "readout.*", "lr": 0.1}],
            },
            True,
        ),
        ({"train.optimizer": "rmsprop", "train.clip": 0.01, "train.lr": 1e-3}, True),
        ({"model": "own.py:Delayed", "task": "next_word", "train.lengths": "1..2"}, True),
        ({"train.optimizer": "own.py:make_optimizer"}, True),
        ({"model": "own.py:StoresLength"}, False),
    ],
    ids=["groups", "clipping", "learned state and alias", "replaced data", "stored length"],
)
def test_weights_after_updates_equal_eager(spec, is_compiled):
    Path("own.py").write_text(PLUGIN)
    compiled, eager = updaters = build_updaters(spec)
    for step in range(1, 9):
        for updater in updaters:
            updater.train_on_batch(step, *updater.fetch_batch(step)[1:])
    assert bool(compiled.compiled and compiled.compiled.flat.is_assigned) == is_compiled
    torch.testing.assert_close(compiled.network.state_dict(), eager.network.state_dict(), atol=2e-4, rtol=1e-3)


def test_flat_adam_skips_a_parameter_without_a_gradient():
    Path("own.py").write_text(PLUGIN.replace("self.initial.detach()", "1.0"))
    compiled, eager = updaters = build_updaters({"model": "own.py:Delayed", "task": "next_word"})
    for step, length in enumerate([3, 3, 1, 3], 1):
        for updater in updaters:
            updater(step, length)
    steps = [{index: float(state["step"]) for index, state in updater.optimizer.state.items()} for updater in updaters]
    assert compiled.compiled.flat.is_owned and steps[0] == steps[1] and set(steps[0].values()) == {3, 4}
    torch.testing.assert_close(compiled.network.state_dict(), eager.network.state_dict(), atol=1e-5, rtol=1e-3)


def test_resuming_and_threads_change_no_bit(monkeypatch):
    monkeypatch.setattr(backend, "MAX_GROUP_INSTRUCTIONS", 1)
    spec = TINY_SPEC | {"model": BLOCKS, "train": TINY_SPEC["train"] | {"batch": 40, "compile": True}}
    rnnbench.run(spec, out="unbroken")
    answers = iter([False] * 3)
    plan_run(spec, ["train.threads=2"], out="resumed").trials[0].run(Monitor(stopping=lambda: next(answers, True)))
    assert rnnbench.run(spec, out="resumed").results[0].compiled
    assert_same_runs("unbroken", "resumed")


@torch.no_grad()
def test_inference_in_one_loop_equals_the_layers():
    results = []
    for updater in build_updaters({"model": BLOCKS}):
        network = updater.network.eval()
        logits, output = network(network.task.draw(5, 4, stream(0)), stream(1))
        results.append((logits, tensors_in(output.state), output.carry(), output.serial_steps))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=30), st.integers(1, 20))
def test_row_scatter_equals_numpy(indices, width):
    rows = np.arange(30 * width, dtype=np.float32).reshape(30, width)
    scatter, expected = RowScatter(np.ones((5, width), np.float32), rows), np.zeros((5, width))
    scatter.sum_rows(np.array(indices))
    np.add.at(expected, indices, rows[: len(indices)])
    assert (scatter.table == expected).all()
    for index in (-1, 5):
        with pytest.raises(IndexError):
            scatter.sum_rows(np.array([index]))
