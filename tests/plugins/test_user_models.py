"""User-written models: those that would give invalid scores are rejected, and the others are measured correctly."""

import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import rnnbench
from rnnbench.api.arguments import read_overrides
from rnnbench.api.experiments import plan_run
from rnnbench.data.streams import stream
from rnnbench.errors import TooLarge
from rnnbench.evaluation.scoring import score_network
from rnnbench.network import Network
from rnnbench.parts import MODELS, TASKS
from rnnbench.runner.configs import resolve_configs
from rnnbench.spec.source import open_spec
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.training.memory_estimate import estimate_memory
from tests.helpers import TINY_SPEC, list_trials, read_rows, run_cli, write_spec

CELLS = """
from dataclasses import dataclass
import pydantic, torch, rnnbench
from torch import nn
from rnnbench.models.gru import GRU

class Decay(rnnbench.Cell):
    def __init__(self, inputs, options):
        super().__init__(6)
        self.into = nn.Linear(inputs, 6)
    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, 6)
    def forward(self, x, state):
        state = 0.9 * state + self.into(x)
        return state, state

class Scan(Decay):
    def fused(self, x, state):
        time = torch.arange(x.shape[1])
        states = (0.9 ** (time[:, None] - time).to(x)).tril() @ self.into(x)
        states = states + 0.9 ** (time[:, None] + 1).to(x) * state[:, None]
        return states, states[:, -1]

class NoDecay(Decay):
    def fused(self, x, state):
        states = state[:, None] + self.into(x).cumsum(1)
        return states, states[:, -1]

class ForgetsState(Scan):
    def fused(self, x, state):
        return super().fused(x, 0 * state)

class WrongLast(Scan):
    def fused(self, x, state):
        return super().fused(x, state)[0], state

class WrongChunks(Scan):
    def fused(self, x, state):
        states = torch.cat([Scan.fused(self, part, state)[0] for part in x.split(64, 1)], 1)
        return states, states[:, -1]

class WholeChunksOnly(NoDecay):
    def fused(self, x, state):
        assert x.shape[1] % 81 == 0
        return super().fused(x, state)

class LosesLogProb(Scan):
    def log_prob(self, state):
        return state.sum(1) if self.training else None

class InheritsKernel(GRU):
    def forward(self, x, state):
        output, state = super().forward(x, state)
        return output.relu(), state

class Peeks(rnnbench.Model):
    gain = 1.0
    def __init__(self, inputs, options):
        super().__init__(6)
        self.into, self.ahead = nn.Linear(inputs, 6), nn.Parameter(torch.full((6,), self.gain))
    def forward(self, steps):
        h = self.into(steps.x)
        return rnnbench.Output(h + self.ahead * h.roll(-1, 1), ())

class LearnsToPeek(Peeks):
    gain = 0.0

class Admits(Peeks):
    causal = False

@dataclass(frozen=True)
class Cache:
    hidden: torch.Tensor

class Box:
    def __init__(self, hidden):
        self.hidden = hidden

class InDataclass(Decay):
    kind = Cache
    def initial_state(self, batch, length, generator):
        return self.kind(torch.zeros(batch, 6))
    def forward(self, x, state):
        output, hidden = super().forward(x, state.hidden)
        return output, self.kind(hidden)

class InBox(InDataclass):
    kind = Box

class Rotates(Decay):
    def __init__(self, inputs, options):
        super().__init__(inputs, options)
        self.turn = nn.Parameter(0.2 * torch.randn(6, 6, dtype=torch.cfloat))
    def initial_state(self, batch, length, generator):
        return self.turn.new_zeros(batch, 6)
    def forward(self, x, state):
        state = state @ self.turn + self.into(x)
        return state.real, state

class Idle(Decay):
    # No gradient reaches these but zeros, so only weight decay can move them.
    def __init__(self, inputs, options):
        super().__init__(inputs, options)
        self.idle = nn.ModuleDict({"linear": nn.Linear(3, 3), "norm": nn.LayerNorm((2, 2)), "marked": nn.Linear(3, 3)})
        self.idle.marked.weight._no_weight_decay = True
    def forward(self, x, state):
        return super().forward(x + 0 * sum(each.sum() for each in self.idle.parameters()), state)

class Chunked(rnnbench.Model):
    def __init__(self, inputs, options):
        super().__init__(8)
        self.into = nn.Linear(inputs, 8)
    def forward(self, steps):
        chunks = self.into(steps.x).split(64, 1)
        return rnnbench.Output(torch.cat([(h @ h.mT).tril() @ h for h in chunks], 1))

class Quadratic(Chunked):
    def forward(self, steps):
        h = self.into(steps.x)
        return rnnbench.Output((h @ h.mT).tril() @ h)

class SharedMask(Chunked):
    def forward(self, steps):
        h = self.into(steps.x)
        mixed = torch.ones(h.shape[1], h.shape[1]).tril() @ h.transpose(0, 1).flatten(1)
        return rnnbench.Output(mixed.unflatten(1, (len(h), -1)).transpose(0, 1))

class Sevens(Decay):
    class Options(rnnbench.Options):
        hidden: int = pydantic.Field(14, multiple_of=7, ge=14, le=70)
    def __init__(self, inputs, options):
        super().__init__(inputs, options)
        self.extra = nn.Parameter(torch.zeros(options.hidden, 100))
"""
STREAM = {"name": "text", "path": "book.txt"}


@pytest.fixture(autouse=True)
def input_files():
    Path("cells.py").write_text(CELLS)
    Path("book.txt").write_text("the cat sat on the mat\n" * 200)


def run_spec(*overrides, **sections):
    return run_cli("run", write_spec(TINY_SPEC, **sections), *overrides, "--out", "out")


@pytest.mark.parametrize("name", ["Peeks", "LearnsToPeek"])
@pytest.mark.parametrize("task", ["next_word", "temporal_xor"])
def test_run_rejects_non_causal_model(name, task):
    result = run_spec("train.lengths=6", "eval.lengths=6", model=f"cells.py:{name}", task=task)
    assert result.exit_code == 2 and "not causal" in result.stderr and not Path("out").exists()


@pytest.mark.parametrize(("name", "task"), [("Peeks", "parity"), ("Admits", "lookahead"), ("Scan", "next_word")])
def test_run_accepts_model_without_target_leak(name, task):
    assert run_spec("train.lengths=6", "eval.lengths=6", model=f"cells.py:{name}", task=task).exit_code == 0


@pytest.mark.parametrize(
    "name", ["NoDecay", "ForgetsState", "WrongLast", "WrongChunks", "InheritsKernel", "LosesLogProb"]
)
def test_fused_mismatch_fails_check_and_run(name):
    checked = run_cli("check", f"cells.py:{name}")
    assert checked.exit_code == 1 and "FAIL  fused agrees with forward" in checked.stdout
    result = run_spec("eval.lengths=80", model=f"cells.py:{name}")
    assert result.exit_code == 2 and f"{name}.fused disagrees" in result.stderr and not Path("out").exists()


@pytest.mark.parametrize(
    "key_path", ["bidirectional.cell", "encoder_decoder.encoder", "encoder_decoder.decoder", "stack.controller"]
)
def test_nested_plugin_is_checked(key_path):
    name, key = key_path.split(".")
    result = run_spec(model={"name": name, key: "cells.py:NoDecay"})
    assert result.exit_code == 2 and "NoDecay.fused disagrees" in result.stderr


def test_length_restricted_fused_is_checked_at_supported_lengths():
    result = run_spec("train.lengths=80", "eval.lengths=80", model="cells.py:WholeChunksOnly", task="parity")
    assert result.exit_code == 2 and "over 81 steps" in result.stderr


def test_sweep_checks_plugins_in_subprocess():
    Path("cells.py").write_text(
        CELLS.replace(
            "        states = state[:, None] +",
            "        open('pid', 'w').write(str(__import__('os').getpid()))\n        states = state[:, None] +",
        )
    )
    result = run_spec("seeds=2", model="cells.py:NoDecay")
    assert result.exit_code == 2 and int(Path("pid").read_text()) != os.getpid()


@pytest.mark.parametrize("name", ["Scan", "InDataclass", "Rotates"])
def test_check_passes_correct_cell(name):
    assert [finding for finding in rnnbench.check(f"cells.py:{name}") if finding.fault] == []


@pytest.mark.parametrize(
    ("model", "expected"),
    [("cells.py:InDataclass", "24"), ("cells.py:InBox", ""), ("cells.py:Admits", ""), ("feedforward", "0")],
)
def test_state_bytes_is_exact_or_empty(model, expected):
    assert run_spec(model=model).exit_code == 0
    assert {row["state_bytes"] for row in read_rows("out/results.csv")} == {expected}


@pytest.mark.parametrize("model", ["ntm", "attention", "transformer", "bidirectional"])
def test_state_bytes_of_padded_batch_equals_longest_example(model):
    task = TASKS.read_part("reverse").build()
    network, batch = Network(MODELS.read_part({"name": model, "hidden": 8}), task), task.draw(3, 30, stream(0))
    lengths = torch.tensor([2, 25, 4])
    alone = rnnbench.Batch(batch.inputs[1:2, :25], batch.targets[1:2, :25])
    padded = batch._replace(lengths=lengths, target_lengths=lengths)
    assert score_network(network, [padded], (0,)).state_bytes == score_network(network, [alone], (0,)).state_bytes


def test_stream_carries_dataclass_state_and_rejects_other_objects():
    spec, overrides = TINY_SPEC | {"task": STREAM}, ["train.lengths=5"]
    plain, wrapped = (
        rnnbench.run(spec | {"model": f"cells.py:{name}"}, overrides).results[0] for name in ("Decay", "InDataclass")
    )
    assert wrapped.scores[0].values == plain.scores[0].values
    with pytest.raises(rnnbench.InputError, match="Box, which cannot be carried"):
        rnnbench.run(spec | {"model": "cells.py:InBox"}, overrides)


def get_initial_and_trained_weights(model, overrides):
    spec = TINY_SPEC | {"model": model}
    assert rnnbench.run(spec, overrides, out="out").results[0].status == "done"
    before = plan_run(spec, overrides, out="out", local=False).trials[0].load_setup().build_network().state_dict()
    return before, Checkpoint.load(list_trials("out")[0]).weights


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "rmsprop", "sgd"])
def test_complex_parameters_train(optimizer):
    before, after = get_initial_and_trained_weights("cells.py:Rotates", {"train.optimizer": optimizer})
    change = after["model.cell.turn"] - before["model.cell.turn"]
    assert change.real.abs().max() > 1e-4 and change.imag.abs().max() > 1e-5


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_weight_decay_excludes_biases_norms_and_marked_parameters(optimizer):
    before, after = get_initial_and_trained_weights(
        "cells.py:Idle", {"train.optimizer": optimizer, "train.weight_decay": 0.5}
    )
    moved = [key for key in before if ".idle." in key and not torch.equal(before[key], after[key])]
    assert moved == ["model.cell.idle.linear.weight"]


@pytest.mark.parametrize(
    ("model", "length", "batch", "fits"),
    [
        ("cells.py:Chunked", 16384, 32, True),  # 32 × 32,768 steps × 64 scores × 4 bytes = 0.3 GB
        ("cells.py:SharedMask", 1000, 512, True),  # one mask of 16 MB, not one for each example
        ("cells.py:Quadratic", 1000, 512, False),  # 512 × 2,000² × 4 bytes = 8 GB
    ],
)
def test_memory_check_rejects_only_oversized_trials(model, length, batch, fits, monkeypatch):
    monkeypatch.setattr("rnnbench.training.memory_estimate.get_memory_limit", lambda: 2e9)
    overrides = {"train.lengths": length, "train.batch": batch, "eval.lengths": 4}
    (case,) = resolve_configs(open_spec({"model": model, "task": "copy"}), read_overrides(overrides))
    with nullcontext() if fits else pytest.raises(TooLarge):
        estimate_memory(case.setup.build_network(), case.setup)


def test_memory_check_accepts_bounded_state(monkeypatch):
    monkeypatch.setattr("rnnbench.training.memory_estimate.get_memory_limit", lambda: 1e9)
    model = {"name": "attention", "window": 100, "hidden": 32, "key": 1024}
    assert plan_run({"model": model, "task": "parity"}, ["eval.lengths=100000"]).trials


@pytest.mark.parametrize("budget", [1200, 2300, 2500, 4444, 6900, 9000])
def test_budget_selects_nearest_valid_size(budget):
    def plan_trial(**options):
        spec = {"model": {"name": "cells.py:Sevens"} | options, "task": "parity"}
        return plan_run(spec, local=False).trials[0].planned

    nearest = min(range(14, 71, 7), key=lambda hidden: abs(plan_trial(hidden=hidden).parameters - budget))
    assert plan_trial(parameters=budget).spec["model"]["hidden"] == nearest


def test_inherited_hidden_is_validated_by_inner_model():
    model = {"name": "encoder_decoder", "encoder": "transformer"}
    for budget in (3000, 10000, 30000):
        (trial,) = plan_run({"model": model | {"parameters": budget}, "task": "reverse"}).trials
        assert trial.planned.spec["model"]["hidden"] % 8 == 0
    result = run_spec(model=model | {"hidden": 10})
    assert result.exit_code == 2 and "multiple of 8" in result.stderr


def test_table_shows_budget_deviation():
    result = run_spec(model={"name": "transformer", "parameters": 5000})
    count = int(read_rows("out/results.csv")[0]["parameters"])
    assert count != 5000 and f"{count / 5000 - 1:+.1%}" in result.stdout


def test_ineffective_option_is_reported_once():
    Path("trees.txt").write_text("".join(f"({i % 2} (0 a{i}) (1 (0 b) (0 c{i % 5})))\n" for i in range(40)))
    spec = {"model": "bag", "task": {"name": "trees", "path": "trees.txt"}, "train": {"steps": 1}, "seeds": 2}
    assert not [note for note in plan_run(spec).notes if "no effect" in note]
    (note,) = [note for note in plan_run(spec, ["train.curriculum=5"]).notes if "no effect" in note]
    assert note.startswith("train.curriculum has no effect on trees")
    assert "train.curriculum has no effect" in run_spec("train.curriculum=5", "train.lengths=3").output
