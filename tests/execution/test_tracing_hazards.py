"""Cells that a trace of one step of one example could misrepresent. Each must train as in the eager loop."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from rnnbench import Cell, Steps
from rnnbench.cell import Unrolled
from rnnbench.execution import compiled as executor
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.eager import Executor, Inputs

BATCH_SIZE, STEP_COUNT = 5, 25


class BaseCell(Cell):
    def __init__(self):
        super().__init__(4)
        self.from_input, self.from_state, self.gain = nn.Linear(3, 4), nn.Linear(4, 4), nn.Parameter(torch.rand(4))
        self.build_attributes()

    def build_attributes(self):
        pass

    def start_sequence(self, length):
        pass

    def after_update(self):
        pass

    def transform_hidden(self, hidden):
        return hidden

    def initial_state(self, batch, length, generator):
        self.start_sequence(length)
        return torch.zeros(batch, 4)

    def forward(self, x, state):
        hidden = self.transform_hidden(self.from_input(x) + self.from_state(state.tanh()))
        return hidden, hidden


def make_cell_class(transform_hidden=BaseCell.transform_hidden, **methods):
    return type("HazardCell", (BaseCell,), {"transform_hidden": transform_hidden, **methods})


def make_setter(name, value):
    return lambda self, *_: setattr(self, name, value(self))


def make_custom_backward(backward):
    methods = {"forward": staticmethod(lambda ctx, x: x.clone()), "backward": staticmethod(lambda ctx, g: backward(g))}
    return type("Changed", (torch.autograd.Function,), methods).apply


def make_history_cell(read):
    def forward(self, x, past):
        hidden = (self.from_input(x) + 0.01 * self.from_state(read(past))).tanh()
        return hidden, torch.cat([past, hidden[:, None]], 1)

    return make_cell_class(forward=forward, initial_state=lambda self, batch, *_: torch.zeros(batch, 1, 4))


class Reordered(BaseCell):
    def initial_state(self, batch, length, generator):
        return {"hidden": torch.zeros(batch, 4), "cell": torch.zeros(batch, 4)}

    def forward(self, x, state):
        stored = 0.9 * state["cell"] + self.from_input(x)
        hidden = (stored + self.from_state(state["hidden"])).tanh()
        return hidden, {"cell": stored, "hidden": hidden}


class LearnedInitialState(BaseCell):
    def initial_state(self, batch, length, generator):
        return self.gain.expand(batch, 4), self.gain.expand(batch, 4).tanh()

    def forward(self, x, state):
        hidden = (self.from_input(x) + self.from_state(state[1])).tanh()
        return hidden + state[0], (state[1].detach(), hidden)


class Cached(BaseCell):
    def start_sequence(self, length):
        self.scale = None

    def transform_hidden(self, hidden):
        if self.scale is None:
            self.scale = self.gain.exp()
        return hidden * self.scale


class Counting(BaseCell):
    def start_sequence(self, length):
        self.time = 0

    def transform_hidden(self, hidden):
        self.time += 1
        return hidden * (0.5 if self.time > 20 else 1)


class Averaging(BaseCell):
    def build_attributes(self):
        self.register_buffer("mean", torch.zeros(4))

    def transform_hidden(self, hidden):
        self.mean = 0.999 * self.mean + 0.001 * hidden.detach().mean(0)
        return hidden - self.mean


def clamp_data(self, hidden):
    hidden.data = hidden.data.clamp(-2.5, 2.5)
    return hidden


COMPILED = {
    "a dict with reordered keys": Reordered,
    "a learned initial state, detached later": LearnedInitialState,
    "a length stored in a dict": make_cell_class(
        lambda self, h: 10 * h / self.stored["length"],
        build_attributes=make_setter("stored", lambda self: {}),
        start_sequence=lambda self, length: self.stored.update(length=length),
    ),
    "a NumPy number in an object": make_cell_class(
        lambda self, h: h * float(self.schedule.scale),
        build_attributes=make_setter("schedule", lambda self: SimpleNamespace(scale=np.float64(1))),
        after_update=lambda self: setattr(self.schedule, "scale", np.float64(0.5)),
    ),
    "a replaced layer": make_cell_class(
        lambda self, h: self.last(h),
        build_attributes=make_setter("last", lambda self: nn.Tanh()),
        after_update=make_setter("last", lambda self: nn.Sigmoid()),
    ),
    "a weight's detached alias": make_cell_class(
        lambda self, h: h * self.alias + self.gain,
        build_attributes=make_setter("alias", lambda self: self.gain.detach()),
    ),
    "a diagnostic with an infinite derivative": make_cell_class(
        diagnostics=lambda self, h: {"root": (h * (h > 0)).sqrt()}
    ),
}
UNSUPPORTED = {
    "a cache": (Cached, "changes its attributes"),
    "a counter": (Counting, "changes its attributes"),
    "a running mean": (Averaging, "changes its attributes"),
    "Python's generator": (make_cell_class(lambda self, h: h * (random.random() < 2)), "random numbers"),
    "the batch's norm, if large": (
        make_cell_class(lambda self, h: h / (h.norm() / 8).clamp(min=1)),
        "mixes the examples",
    ),
    "the batch's mean, with a small weight": (
        make_cell_class(lambda self, h: h + 1e-3 * h.mean(0)),
        "mixes the examples",
    ),
    "a weight's hook": (
        make_cell_class(
            lambda self, h: h * self.gain, build_attributes=lambda self: self.gain.register_hook(lambda g: 0.999 * g)
        ),
        "hook",
    ),
    "a clipped gradient": (
        make_cell_class(lambda self, h: h * make_custom_backward(lambda g: g.clamp(-3, 3))(self.gain)),
        "not linear",
    ),
    "a penalty in the backward pass": (
        make_cell_class(lambda self, h: make_custom_backward(lambda g: g + 1e-4)(h)),
        "not linear",
    ),
    "assigned data": (make_cell_class(clamp_data), "assigns to a tensor's data"),
    "a list of weights": (
        make_cell_class(lambda self, h: h * torch.tensor(list(self.gain.detach()))),
        "list of tensors",
    ),
    "every 16th step": (make_history_cell(lambda past: past.mean(1) * (past.shape[1] % 16 > 0)), "with the length"),
    "the last 22 steps": (make_history_cell(lambda past: past[:, -22:].mean(1)), "with the length"),
}


def train_cell(cls, runner):
    """Return the features and gradients of two updates of a `cls` under `runner`, and its final state_dict."""
    torch.manual_seed(0)
    instance, tensors = cls(), []
    for _ in range(2):
        instance.zero_grad()
        x = 3 * torch.randn(BATCH_SIZE, STEP_COUNT, 3)
        features = runner.run(instance, Inputs(x), instance.initial_state(BATCH_SIZE, STEP_COUNT, None)).features
        (features * torch.randn_like(features)).sum().backward()
        for weight in instance.parameters():
            tensors.append(torch.zeros_like(weight) if weight.grad is None else weight.grad)
            weight.data += 0.05 * torch.randn_like(weight)
        tensors.append(features)
        instance.after_update()
    return tensors, instance.state_dict()


@pytest.mark.parametrize("name", COMPILED)
def test_cell_compiles_and_matches_eager_loop(name):
    actual, expected = (
        train_cell(COMPILED[name], runner) for runner in (CompilingExecutor(note=pytest.fail), Executor())
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_cell_falls_back_to_eager_loop_with_reason(name):
    (cls, reason), notes = UNSUPPORTED[name], []
    actual, expected = (train_cell(cls, runner) for runner in (CompilingExecutor(note=notes.append), Executor()))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert len(notes) == 1 and reason in notes[0]


@pytest.mark.parametrize("cls", [Counting, Averaging])
def test_step_with_side_effects_is_never_recomputed(cls, monkeypatch):
    monkeypatch.setattr(executor, "MIN_CHECKPOINTED_BYTES", 0)
    torch.testing.assert_close(train_cell(cls, CompilingExecutor()), train_cell(cls, Executor()))


@pytest.mark.parametrize("runner", [Executor, CompilingExecutor])
def test_dict_state_is_carried_across_windows_by_key(runner):
    model, x = Unrolled(Reordered()), torch.randn(BATCH_SIZE, 8, 3)

    def run_window(window, carried=None):
        lengths = torch.full((BATCH_SIZE,), window.shape[1])
        return model(Steps(window, lengths, lengths, torch.Generator(), carried=carried, executor=runner()))

    with torch.no_grad():
        torch.testing.assert_close(
            run_window(x[:, 4:], run_window(x[:, :4]).carry()).features, run_window(x).features[:, 4:]
        )
