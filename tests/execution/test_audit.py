"""A compiled trial must equal the eager trial when a cell reads values that tracing cannot observe."""

import multiprocessing
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rnnbench
from rnnbench.api.experiments import plan_run
from rnnbench.compiler.cpu import backend, jit
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.eager import Executor, Inputs
from rnnbench.store.checkpoint import Checkpoint
from rnnbench.training.monitor import Monitor
from tests.helpers import TINY_SPEC, assert_same_runs, list_trials, read_metrics_log, run_cli, write_spec

PLUGIN = """
import dataclasses, types, torch, rnnbench

GAIN = 1.0

@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0

    def scale(self, x):
        return self.gain * x

class ScaleGradient(torch.autograd.Function):
    gain = 1.0

    @staticmethod
    def forward(ctx, x, by_maximum):
        ctx.by_maximum = by_maximum and len(x) > 2
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        weights = gradient.abs() / gradient.abs().max().clamp(min=1e-30) if ctx.by_maximum else ScaleGradient.gain
        return gradient * weights, None

def make_closure():
    values = [1.0]
    return (lambda x: values[0] * x), values

class Step(rnnbench.Cell):
    gain = 1.0
    exact_gradients = False

    def __init__(self, inputs):
        super().__init__(4)
        self.linear, self.shift = torch.nn.Linear(inputs + 4, 4), torch.nn.Parameter(torch.ones(()))
        self.nested = types.SimpleNamespace(inner=types.SimpleNamespace(gain=1.0))
        self.slotted, self.method = Slotted(), Slotted().scale
        self.closure, values = make_closure()
        self.set_closure = lambda gain: values.__setitem__(0, gain)
        self.register_buffer("buffer", torch.ones(()))

    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, 4)

    def forward(self, x, state):
        a = self.linear(torch.cat([x, state], 1))
        state = ({read}).tanh()
        return state, state

class Scheduled(rnnbench.Model):
    exact_gradients = False

    def __init__(self, inputs, options):
        super().__init__(4)
        self.loop = rnnbench.as_model(Step(inputs))

    def forward(self, steps):
        global GAIN
        cell, gain = self.loop.cell, {schedule}
        {write}
        return self.loop(steps)
"""
CASES = {
    "nested object": ("a * self.nested.inner.gain", "cell.nested.inner.gain = gain"),
    "class attribute": ("a * self.gain", "Step.gain = gain"),
    "global": ("a * GAIN", "GAIN = gain"),
    "slots": ("a * self.slotted.gain", "cell.slotted.gain = gain"),
    "bound method": ("self.method(a)", "cell.method.__self__.gain = gain"),
    "autograd function": ("ScaleGradient.apply(a, False)", "ScaleGradient.gain = gain"),
    "tensor constructor": ("a * torch.Tensor([self.buffer])", "cell.buffer.fill_(gain)"),
    "batch size in a gradient": ("a + (self.shift - self.shift.detach()) / max(2, len(a))", "pass"),
    "batch maximum in a gradient": ("ScaleGradient.apply(a, True)", "pass"),
    "batch statistics in training": ("a - a.mean(0) if self.training and len(a) >= 8 else a", "pass"),
    "closure": ("self.closure(a)", "cell.set_closure(gain)"),
    "evaluation only": ("a if self.training else a * GAIN", "GAIN = gain if self.training else GAIN"),
}
SPEC = TINY_SPEC | {
    "model": "scheduled.py:Scheduled",
    "train": {"lengths": "2..3", "steps": 12, "batch": 8, "validate": {"every": 3, "samples": 8}},
}


def write_plugin(name, schedule="0.2 + steps.progress"):
    read, write = CASES[name]
    Path("scheduled.py").write_text(PLUGIN.format(read=read, write=write, schedule=schedule))
    return write_spec(SPEC)


def assert_equals_eager_run(*overrides):
    result = run_cli("run", "exp.yaml", "train.compile=true", *overrides, "--out", "compiled")
    assert result.exit_code == 0, result.output
    assert run_cli("run", "exp.yaml", "train.compile=false", *overrides, "--out", "eager").exit_code == 0
    assert_same_runs("compiled", "eager")
    return result.stderr


@pytest.mark.parametrize("name", CASES)
def test_failed_audit_restarts_trial_eagerly_with_note(name):
    write_plugin(name)
    assert "restarts eagerly" in assert_equals_eager_run()


def test_early_stopping_audits_the_last_update():
    write_plugin("global", "1.0 if steps.progress < 9.5 / 40 else 0.5")
    overrides = ["train.steps=40", "train.validate.every=12", "train.validate.goal=0", "train.validate.hold=1"]
    assert "restarts eagerly" in assert_equals_eager_run(*overrides)


def test_interruption_does_not_hide_stale_trace():
    write_plugin("global", "1.0 if steps.progress < 9.5 / 40 else 0.5")
    (trial,) = plan_run(SPEC, ["train.steps=40", "train.compile=true"], out="compiled").trials
    stop_flags = iter([False] * 12)
    assert trial.run(Monitor(stopping=lambda: next(stop_flags, True))).status == "interrupted"
    assert_equals_eager_run("train.steps=40")


def test_divergence_only_in_compiled_loop_restarts_eagerly():
    Path("scheduled.py").write_text(
        PLUGIN.format(
            read="a + (GAIN - self.buffer + 1).log()",
            write="GAIN = gain; cell.buffer.fill_(gain)",
            schedule="1.0 if steps.progress < 0.3 else 9.0",
        )
    )
    write_spec(SPEC)
    assert "restarts eagerly" in assert_equals_eager_run()


def test_passed_audit_preserves_results_bitwise(monkeypatch):
    overrides = ["model=ntm", "train.compile=true", "train.steps=10"]
    assert rnnbench.run(TINY_SPEC, overrides, out="audited").results[0].compiled
    monkeypatch.setattr(CompilingExecutor, "_audit_if_due", lambda *_: None)
    rnnbench.run(TINY_SPEC, overrides, out="unaudited")
    assert_same_runs("audited", "unaudited")
    assert (
        len(read_metrics_log(list_trials("audited")[0])) > 10
        and not Checkpoint.load(list_trials("audited")[0]).audit_failed
    )


class Delay(rnnbench.Cell):
    """Its second and third layers, and its learned initial state, reach the output only after some steps."""

    def __init__(self, activation=torch.tanh):
        super().__init__(4)
        self.layers, self.activation = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), activation
        self.initial = nn.Parameter(torch.randn(4))

    def initial_state(self, batch, length, generator):
        return torch.zeros(batch, 4), self.initial.expand(batch, 4)

    def forward(self, x, state):
        return self.activation(self.layers[0](x) + state[0]), (self.layers[1](state[1]), self.layers[2](x))


def run_cell(executor, cell, x):
    cell.zero_grad()
    features = executor.run(cell, Inputs(x), cell.initial_state(*x.shape[:2], None)).features
    features.square().sum().backward()
    return features, [parameter.grad for parameter in cell.parameters()]


@pytest.mark.parametrize(("step_count", "unreached_count"), [(1, 5), (2, 2), (3, 0), (9, 0)])
def test_parameter_unreachable_from_loss_has_no_gradient(step_count, unreached_count):
    cell, x = Delay(), torch.randn(5, step_count, 4)
    actual, expected = (run_cell(executor, cell, x) for executor in (CompilingExecutor(note=pytest.fail), Executor()))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert sum(gradient is None for gradient in actual[1]) == unreached_count


def make_complex(x):
    return torch.complex(x, x.flip(1))


@pytest.mark.parametrize("scale", [1e-25, 1e20])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: make_complex(x).abs(),
        lambda x: make_complex(x).log().real,
        lambda x: make_complex(x).sgn().imag,
        lambda x: (make_complex(x.roll(1, 1)) / make_complex(x)).real,
        lambda x: x.std(1, keepdim=True).expand(-1, 4),
        lambda x: F.layer_norm(x, [4]),
        lambda x: F.group_norm(x, 1),
    ],
    ids=["abs", "log", "sgn", "division", "std", "layer_norm", "group_norm"],
)
@torch.no_grad()
def test_extreme_values_in_an_unaudited_batch_equal_eager(function, scale):
    torch.manual_seed(0)
    cell, executor, x = Delay(), CompilingExecutor(note=pytest.fail), torch.randn(5, 1, 4)
    cell.forward = lambda x, state: (function(x), state)
    state = cell.initial_state(5, 1, None)
    executor.run(cell, Inputs(x), state)
    actual = executor.run(cell, Inputs(scale * x), state).features[:, 0]
    torch.testing.assert_close(actual, function(scale * x[:, 0]), rtol=1e-4, atol=1e-20, equal_nan=True)


def test_rounding_across_a_threshold_passes_audit():
    """The compiled tanh differs from PyTorch's in its last bit, which moves a few values across a threshold."""
    torch.manual_seed(0)
    cell, executor = Delay(lambda a: (a.tanh() * 2**12).floor() % 2 + a), CompilingExecutor(note=pytest.fail)
    actual, expected = (
        run_cell(runner, cell, torch.linspace(-1, 1, 2**17).view(1024, 32, 4)) for runner in (executor, Executor())
    )
    assert executor.used_methods == {"compiled"} and (actual[0] - expected[0]).abs().max() > 0.5


def apply_attention(x):
    return F.scaled_dot_product_attention(*[x.view(len(x), 1, 2, 2)] * 3).flatten(1)


def test_attention_without_dropout_compiles():
    cell, x = Delay(apply_attention), torch.randn(5, 3, 4)
    actual, expected = (run_cell(executor, cell, x) for executor in (CompilingExecutor(note=pytest.fail), Executor()))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_fallback_note_names_forward_hook_or_cell_error():
    hooked, notes = Delay(), []
    hooked.layers[0].register_forward_pre_hook(lambda *_: None)
    for cell in (hooked, Delay(lambda a: a * a.sum(1))):
        run_cell(CompilingExecutor(note=notes.append), cell, torch.randn(4, 3, 4))
    assert "forward hook" in notes[0] and "internal error" not in notes[1] and "must match" in notes[1]


def test_a_system_without_executable_memory_runs_eagerly(monkeypatch):
    def deny_execution():
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(jit.llvm, "check_jit_execution", deny_execution)
    jit._build_cached_kernel.cache_clear()
    executor = CompilingExecutor(note=(notes := []).append)
    run_cell(executor, Delay(), torch.randn(5, 3, 4))
    assert executor.used_methods == {"eager"} and "executable memory" in notes[0]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_work_in_a_forked_child(monkeypatch):
    monkeypatch.setattr(backend, "MAX_GROUP_INSTRUCTIONS", 1)
    arguments = CompilingExecutor(threads=2), Delay(), torch.randn(64, 3, 4)
    run_cell(*arguments)
    child = multiprocessing.get_context("fork").Process(target=run_cell, args=arguments)
    child.start()
    child.join(30)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


def test_batch_size_dependent_gradient_falls_back_with_reason():
    executor = CompilingExecutor(note=(notes := []).append)
    run_cell(executor, Delay(lambda a: a.detach() + (a - a.detach()) / len(a)), torch.randn(5, 3, 4))
    assert executor.used_methods == {"eager"} and "depend on the batch size" in notes[0]
