"""`run` and `check` reject models whose features depend on other batches, examples or later steps, and no others."""

from pathlib import Path

import pytest

import rnnbench
from rnnbench.api.arguments import read_overrides
from rnnbench.checks.plugin_network import TRAINED_LIMIT, require_no_leaks
from rnnbench.runner.configs import resolve_configs
from rnnbench.spec.source import open_spec
from rnnbench.store.result import read_result
from tests.helpers import run_cli, write_spec

PLUGINS = """
import random
import numpy as np, torch, rnnbench
from torch import nn
from torch.nn import functional as F

class Recurrent(rnnbench.Cell):
    def __init__(self, inputs, options):
        super().__init__(4)
        self.input_map, self.state_map = nn.Linear(inputs, 4), nn.Linear(4, 4)
    def initial_state(self, batch, length, generator):
        return self.state_map.weight.new_zeros(batch, 4)
    def transform(self, h):
        return h
    def forward(self, x, state):
        state = self.transform(self.input_map(x) + self.state_map(state)).tanh()
        return state, state

def make_centering_forward(batch_size):
    return lambda self, h: h - h.mean(0) if len(h) == batch_size else h

class MixesFromEight(Recurrent):
    def transform(self, h):
        return h - h.mean(0) if len(h) >= 8 else h
class MixesAtFive(Recurrent):
    transform = make_centering_forward(5)
class MixesInTraining(Recurrent):
    def transform(self, h):
        return h - h.mean(0) if self.training else h

class Hooked(Recurrent):
    def __init__(self, inputs, options):
        super().__init__(inputs, options)
        self.state_map.register_forward_hook(lambda module, inputs, output: 2 * output)
class OptsOut(Recurrent):
    gains_by_compiling = False
class InnerGradient(Recurrent):
    def transform(self, h):
        return torch.autograd.grad(h.square().sum(), h, create_graph=True)[0]

class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

class SwappedAxes(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.rnn = nn.RNN(width, width)
    def forward(self, x):
        return self.rnn(x)

class KeepsLastStep(Layer):
    previous = torch.zeros(0)
    def forward(self, x):
        first = self.previous if len(self.previous) == len(x) else torch.zeros_like(x[:, :1])
        self.previous = x[:, -1:].detach()
        return x + self.linear(torch.cat([first, x[:, :-1]], 1))

class ShiftsLongInput(Layer):
    def forward(self, x):
        return self.linear(x.roll(-1, 1) if x.shape[1] >= 256 else x)

class ClosedGate(Layer):
    # The gate is shut at first, and a single large update opens it.
    def __init__(self, width):
        super().__init__(width)
        self.gate = nn.Parameter(torch.tensor(-14.0))
    def forward(self, x):
        return x + self.gate.sigmoid() * self.linear(x.roll(-1, 1))

def open_gate(network):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.0)
    optimizer.register_step_post_hook(lambda *_: network.model.layer.gate.data.zero_())
    return optimizer

class MasksOnlyInTraining(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
    def forward(self, x):
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1) if self.training else None
        return self.attention(x, x, x, attn_mask=mask)

class ExpertCapacity(Layer):
    def forward(self, x):
        tokens = x.flatten(0, 1)
        routed = tokens[:, 0] > tokens[:, 0].mean()
        admitted = routed & (routed.cumsum(0) <= len(tokens) // 4)
        return (tokens + self.linear(tokens) * admitted[:, None]).view_as(x)

class UpdatesMeanInEvaluation(Layer):
    mean = 0.0
    def forward(self, x):
        centered, self.mean = x - self.mean, 0.99 * self.mean + 0.01 * x.detach().mean((0, 1))
        return self.linear(centered)

class CachesByShape(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.sums = {}
    def forward(self, x):
        return x + self.linear(self.sums.setdefault(x.shape, x.detach().cumsum(1)))

class ShiftsTokenIds(rnnbench.Model):
    def __init__(self, inputs, options):
        super().__init__(4)
        self.embedding = nn.Embedding(inputs, 4)
    def forward(self, steps):
        ids = (steps.x @ torch.arange(float(steps.x.shape[-1]))).long()
        return rnnbench.Output(self.embedding(ids.roll(-1, 1)))

class Noisy(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.rng = np.random.default_rng(0)
    def forward(self, x):
        scale = random.random() + np.random.rand() + self.rng.random()
        return F.dropout(self.linear(x), 0.5) + scale * torch.randn_like(x)

class SamplesCounts(Layer):
    def forward(self, x):
        return x + torch.poisson(5 * self.linear(x).detach().abs())

class RunningStatistics(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT

class LazyCache(Layer):
    scale, masks = None, {}
    def forward(self, x):
        if self.scale is None:
            self.scale = x.detach().std()
        mask = self.masks.setdefault(x.shape[1], torch.ones(x.shape[1], x.shape[1]).tril())
        return mask @ self.linear(x) / self.scale

class ChaoticAfterFFT(Layer):
    def forward(self, x):
        size = 2 * x.shape[1]
        kernel = torch.fft.rfft(0.5 ** torch.arange(x.shape[1]), size)[:, None]
        filtered = torch.fft.irfft(torch.fft.rfft(x, size, 1) * kernel, size, 1)[:, : x.shape[1]]
        state = torch.zeros_like(x[:, 0])
        return torch.stack([state := (step + 10 * self.linear(state)).sin() for step in filtered.unbind(1)], 1)

class SpikesAfterBatchMaximum(Layer):
    def forward(self, x):
        return x + ((self.linear(x) - 100 * x.max()) + 100 * x.max() > 0)

class RecordsSizes(Layer):
    def forward(self, x):
        with open("sizes.txt", "a") as file:
            print(*x.shape[:2], file=file)
        return self.linear(x)
"""
SPEC = {
    "task": "next_word",
    "train": {"lengths": 6, "steps": 2, "batch": 4, "compile": False, "validate": {"samples": 4}},
    "eval": {"lengths": [6], "samples": 4},
}
WITHOUT_HIDDEN = ("Mixes", "ShiftsTokenIds", "Hooked", "OptsOut", "InnerGradient")


@pytest.fixture(autouse=True)
def write_plugins():
    Path("plugins.py").write_text(PLUGINS)


def run_plugin(name, *overrides):
    model = {"name": f"plugins.py:{name}"} | ({} if name.startswith(WITHOUT_HIDDEN) else {"hidden": 8})
    return run_cli("run", write_spec(SPEC, model=model), *overrides, "--out", "out")


def assert_refused(result, *phrases):
    assert result.exit_code == 2, result.output
    assert all(phrase in " ".join(result.stderr.split()) for phrase in ("false scores", *phrases)), result.stderr
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "override", "batch_size"),
    [
        ("MixesFromEight", "train.batch=8", 8),
        ("MixesFromEight", "train.validate.samples=9", 9),
        ("MixesFromEight", "eval.samples=10", 10),
        ("MixesAtFive", "eval.samples=261", 5),
    ],
)
def test_mixing_is_refused_at_each_batch_size_of_the_trial(name, override, batch_size):
    assert_refused(run_plugin(name, "task=parity", override), "mixes examples", f"batch size {batch_size} ")


def test_swapped_time_and_batch_axes_are_refused_with_a_hint():
    assert_refused(run_plugin("SwappedAxes", "task=parity"), "Time and batch may be swapped")


def test_state_persisting_between_batches_is_refused():
    assert_refused(run_plugin("KeepsLastStep", "task=parity"), "state survives between batches")


@pytest.mark.parametrize("key", ["train.lengths", "train.validate.lengths", "eval.lengths"])
def test_reading_ahead_is_refused_at_each_length_of_the_trial(key):
    assert_refused(run_plugin("ShiftsLongInput", f"{key}=256"), "not causal", "length 256")


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("MasksOnlyInTraining", "reads ahead (in evaluation mode"),
        ("ShiftsTokenIds", "reads ahead"),
        ("UpdatesMeanInEvaluation", "state survives"),
        ("CachesByShape", "state survives"),
    ],
)
def test_indirect_leak_is_refused(name, phrase):
    assert_refused(run_plugin(name), phrase)


def test_expert_capacity_that_the_batch_shares_is_refused():
    assert_refused(run_plugin("ExpertCapacity", "task=reverse", "eval.samples=32"), "mixes examples")


def test_trial_fails_without_scores_if_its_trained_weights_read_ahead():
    assert run_plugin("ClosedGate").exit_code == 0
    assert run_plugin("ClosedGate", "train.optimizer=plugins.py:open_gate").exit_code == 1
    (failed,) = [result for result in map(read_result, Path("out").glob("*/result.json")) if result.status != "done"]
    assert "trained weights" in failed.error and "reads ahead" in failed.error
    assert failed.scores == []


@pytest.mark.parametrize(
    "name",
    [
        "Noisy",
        "SamplesCounts",
        "RunningStatistics",
        "LazyCache",
        "ChaoticAfterFFT",
        "SpikesAfterBatchMaximum",
        "MixesInTraining",
    ],
)
def test_model_without_a_leak_in_evaluation_is_scored(name):
    result = run_plugin(name, "eval.lengths=32", "eval.samples=32")
    assert result.exit_code == 0, result.output


def test_check_sizes_are_bounded_for_a_very_long_test():
    spec = SPEC | {"model": {"name": "plugins.py:RecordsSizes", "hidden": 2}, "task": "temporal_xor"}
    (case,) = resolve_configs(open_spec(spec), read_overrides({"eval.samples": 16}))
    require_no_leaks(case.setup.build_network(), case.setup, [10**6])
    sizes = {tuple(map(int, line.split())) for line in Path("sizes.txt").read_text().splitlines()}
    assert max(batch_size * length for batch_size, length in sizes) <= TRAINED_LIMIT.max_tokens
    assert max(batch_size for batch_size, _ in sizes) == 16
    assert max(length for _, length in sizes) > 8000


@pytest.mark.parametrize(
    ("name", "check", "phrase"),
    [
        ("MixesFromEight", "no leak between examples", "batch size 32"),
        ("SwappedAxes", "no leak between examples", "may be swapped"),
        ("KeepsLastStep", "repeatable", "survives between batches"),
        ("ShiftsLongInput", "causality", "length 256"),
        ("InnerGradient", "runs without gradients", "torch.enable_grad()"),
    ],
)
def test_check_names_the_cause(name, check, phrase):
    faults = {finding.check: finding.fault for finding in rnnbench.check(f"plugins.py:{name}") if finding.fault}
    assert phrase in faults.get(check, ""), faults
    assert faults.keys() <= {check, "gradients", "no effect of padding"}


@pytest.mark.parametrize(("name", "phrase"), [("Hooked", "forward hook"), ("OptsOut", "gains_by_compiling is False")])
def test_check_reports_why_a_step_is_not_compiled(name, phrase):
    result = run_cli("check", f"plugins.py:{name}")
    assert result.exit_code == 0 and phrase in result.stdout, result.stdout
