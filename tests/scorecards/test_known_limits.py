"""Cells whose limits follow from their construction get those limits, under the suite's own training."""

import math

import pytest
import torch
from torch import nn

import rnnbench
from tests.helpers import patch_scorecard_spec
from tests.training_seeds import parametrize_seed

pytestmark = pytest.mark.integration
CONVOLUTION_STEPS = 3
"""The earlier inputs that the block's convolution sees."""


class Register(rnnbench.Cell):
    """Its state is its latest `span` inputs."""

    class Options(rnnbench.Options):
        hidden: int = 32
        span: int = 8

    def __init__(self, inputs, options):
        super().__init__(options.hidden)
        self.shape = options.span, inputs
        width = 4 * options.hidden
        self.read = nn.Sequential(nn.Linear(options.span * inputs, width), nn.GELU(), nn.Linear(width, options.hidden))

    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, *self.shape)

    def forward(self, x, state):
        state = torch.cat([state[:, 1:], x[:, None]], 1)
        return self.read(state.flatten(1)), state


class BitState(rnnbench.Cell):
    """Its state is `bits` signs, with straight-through gradients."""

    class Options(rnnbench.Options):
        hidden: int = 32
        bits: int = 8

    def __init__(self, inputs, options):
        super().__init__(options.hidden)
        self.update, self.read = nn.GRUCell(inputs, options.bits), nn.Linear(inputs + options.bits, options.hidden)

    def initial_state(self, batch, length, generator):
        return torch.ones(batch, self.update.hidden_size)

    def forward(self, x, state):
        soft = self.update(x, state)
        return self.read(torch.cat([x, state], 1)), torch.where(soft > 0, 1.0, -1.0) + (soft - soft.detach())


def measure_length(monkeypatch, task, cell, options, seed, budget=1):
    patch_scorecard_spec(monkeypatch, lambda suite: suite.update(variants={task: suite["variants"][task]}))
    monkeypatch.setattr("rnnbench.api.scorecards.QUICK_SEEDS", (seed,))
    monkeypatch.setattr("rnnbench.scorecards.page.write_files", lambda card, directory: directory)
    card = rnnbench.scorecard(cell, options, quick=True, budget=budget)
    assert not card.failed
    return card.user_entries[0].longest_solved


@parametrize_seed
@pytest.mark.parametrize(("span", "budget"), [(8, 1), (16, 4)])
def test_register_solves_delays_up_to_its_span(span, budget, monkeypatch, seed):
    # It is right if the answer is among the steps that it sees, and needs to be so in nine of ten examples.
    limit = 2 + (span + CONVOLUTION_STEPS - 1) / 0.9
    length = measure_length(monkeypatch, "delay", Register, {"span": span}, seed, budget)
    assert span <= length <= math.ceil(limit) + 1


@parametrize_seed
def test_state_of_few_bits_reverses_no_more_than_it_holds(monkeypatch, seed):
    length = measure_length(monkeypatch, "reverse", BitState, {"bits": 8}, seed)
    # By Fano's inequality, a symbol out of 16 that is right in 90.6% of the examples takes 3.2 bits.
    assert 2 <= length <= CONVOLUTION_STEPS + 8 / 3.2
