"""Plug-ins whose test scores are correct only if they are reconstructed exactly as trained."""

import random
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import rnnbench

WIDTH = 8
MODULE_LEVEL_MIXER = torch.tensor(np.random.randn(WIDTH, WIDTH), dtype=torch.float32)


class Mixed(rnnbench.Cell):
    """An Elman cell whose output passes through a fixed matrix."""

    def __init__(self, inputs, options):
        super().__init__(WIDTH)
        self.linear = nn.Linear(inputs + WIDTH, WIDTH)
        self.build_mixer()

    def build_mixer(self):
        self.mixer = torch.eye(WIDTH)

    def initial_state(self, batch, length, generator):
        return self.linear.weight.new_zeros(batch, WIDTH)

    def forward(self, x, state):
        state = self.linear(torch.cat([x, state], -1)).tanh()
        return (self.mixer @ state.T).T, state


class FromNumpy(Mixed):
    def build_mixer(self):
        self.mixer = torch.tensor(np.random.randn(WIDTH, WIDTH), dtype=torch.float32)


class FromRandom(Mixed):
    def build_mixer(self):
        self.mixer = torch.tensor([[random.gauss(0, 1) for _ in range(WIDTH)] for _ in range(WIDTH)])


class FromTorch(Mixed):
    def build_mixer(self):
        self.register_buffer("mixer", torch.randn(WIDTH, WIDTH), persistent=False)


class FromModuleLevel(Mixed):
    def build_mixer(self):
        self.mixer = MODULE_LEVEL_MIXER


class Sparse(Mixed):
    def build_mixer(self):
        self.register_buffer("mixer", torch.randn(WIDTH, WIDTH).relu().to_sparse())


class SparseParameter(Mixed):
    def build_mixer(self):
        self.mixer = nn.Parameter(torch.randn(WIDTH, WIDTH).relu().to_sparse(), requires_grad=False)


class SampledAtFirstCall(Mixed):
    def build_mixer(self):
        self.register_buffer("mixer", None)

    def initial_state(self, batch, length, generator):
        if self.mixer is None:
            self.mixer = torch.randn(WIDTH, WIDTH)
        return super().initial_state(batch, length, generator)


class Aliased(Mixed):
    def initial_state(self, batch, length, generator):
        self.active_weight = self.linear.weight
        return super().initial_state(batch, length, generator)


class GrowingTable(Mixed):
    """A cell that appends a row to a buffer at each update."""

    def build_mixer(self):
        self.register_buffer("rows", torch.zeros(0, WIDTH))

    def initial_state(self, batch, length, generator):
        if self.training:
            self.rows = torch.cat([self.rows, torch.rand(1, WIDTH)])
        self.mixer = torch.diag(1 + self.rows.sum(0))
        return super().initial_state(batch, length, generator)


class Annealed(Mixed):
    """A cell whose gain is a Python attribute that training mutates."""

    gain = 1.0

    def initial_state(self, batch, length, generator):
        self.gain += 20 * self.training
        self.mixer = self.gain * torch.eye(WIDTH)
        return super().initial_state(batch, length, generator)


class WithExtraState(Annealed):
    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]


@dataclass
class Schedule:
    gain: np.float64
    history: np.ndarray
    tags: set


class WithObjectState(Annealed):
    def get_extra_state(self):
        return Schedule(np.float64(self.gain), np.arange(3), {"a"})

    def set_extra_state(self, state):
        self.gain = float(state.gain)


class WithUnsafeState(WithExtraState):
    def get_extra_state(self):
        return {"gain": self.gain, "queue": deque([1])}


class LazyModule(Mixed):
    def build_mixer(self):
        super().build_mixer()
        self.linear = nn.LazyLinear(WIDTH)

    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, WIDTH)


class LateParameter(Mixed):
    def initial_state(self, batch, length, generator):
        if not hasattr(self, "first_state"):
            self.first_state = nn.Parameter(torch.zeros(WIDTH))
        return self.first_state.expand(batch, -1)


class Noisy(Mixed):
    def initial_state(self, batch, length, generator):
        return torch.full((batch, WIDTH), self.training * (np.random.rand() + random.random()))


class ShortContext(rnnbench.Model):
    """A model that returns each step's input, with a maximum length of 6."""

    def __init__(self, inputs, options):
        super().__init__(inputs)
        self.positions = nn.Parameter(torch.zeros(6, inputs), requires_grad=False)

    def forward(self, steps):
        return rnnbench.Output(steps.x + self.positions[: steps.x.shape[1]])


class Echo(rnnbench.Task):
    inputs = targets = rnnbench.Symbols("abcdef")
    answers = "steps"

    def draw(self, count, length, generator):
        inputs = torch.randint(6, (count, length), generator=generator)
        return rnnbench.Batch(inputs, inputs)


class Permuted(Echo):
    def __init__(self, options):
        super().__init__(options)
        self.permutation = torch.randperm(6)

    def draw(self, count, length, generator):
        inputs = super().draw(count, length, generator).inputs
        return rnnbench.Batch(inputs, self.permutation[inputs])


class NumpyEcho(Echo):
    def draw(self, count, length, generator):
        inputs = torch.from_numpy(np.random.randint(6, size=(count, length)))
        return rnnbench.Batch(inputs, inputs)


class ScaledInEvaluation(torch.optim.SGD):
    """An optimiser that, like a schedule-free one, swaps the weights for evaluation: it scales them by 3."""

    is_training = False

    def _switch_mode(self, is_training, factor):
        if self.is_training != is_training and self.state:
            for parameter in self.param_groups[0]["params"]:
                parameter.data.mul_(factor)
        self.is_training = is_training

    def train(self):
        self._switch_mode(True, 1 / 3)

    def eval(self):
        self._switch_mode(False, 3)

    def step(self):
        assert self.is_training, "step() needs train()"
        super().step()


def build_with_modes(network, lr):
    return ScaledInEvaluation(network.parameters(), lr=lr, momentum=0.5)


def build_without_modes(network, lr):
    return torch.optim.SGD(network.parameters(), lr=lr, momentum=0.5)
