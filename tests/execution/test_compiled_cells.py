"""Cells in the compiled loop, compared with the eager loop, directly and through the command."""

import json
from pathlib import Path

import pytest
import torch

import rnnbench
from rnnbench import Cell
from rnnbench.api.experiments import plan_run
from rnnbench.compiler.cpu import backend, jit
from rnnbench.execution import compiled as executor
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.eager import Executor, Inputs, run_eager_loop
from rnnbench.network import Network
from rnnbench.parts import MODELS, TASKS
from rnnbench.plugins import registry
from rnnbench.spec.schema import Train
from rnnbench.training.executors import should_compile
from rnnbench.training.monitor import Monitor
from tests.helpers import (
    TINY_SPEC,
    assert_compiled_equals_eager,
    assert_same_runs,
    build_perturbed_network,
    list_trials,
    run_cli,
    run_command,
    run_network,
    write_spec,
)

CELLS = [name for name, address in registry.MODELS.items() if issubclass(registry.load_builtin(address), Cell)]
VARIANTS = [
    {"name": "ntm", "controller": "lstm", "write_heads": 2},
    {"name": "memory", "addressing": "hard"},
    {"name": "memory", "addressing": "hard", "estimator": "reinforce"},
    {"name": "attention", "score": "additive", "controller": "rnn"},
    {"name": "attention", "window": 3},
    {"name": "attention", "window": 22},
    {"name": "stack", "controller": "attention"},
    {"name": "encoder_decoder", "context": "attention"},
]


@pytest.mark.parametrize("model", [*({"name": name} for name in CELLS), *VARIANTS], ids=str)
@pytest.mark.integration
def test_outputs_state_and_gradients_match_eager_loop(model):
    assert_compiled_equals_eager(build_perturbed_network(model))


@pytest.mark.parametrize("model", ["lstm", "ntm", "attention"])
def test_feedback_matches_eager_loop(model):
    with torch.no_grad():
        assert_compiled_equals_eager(build_perturbed_network({"name": model}, "reverse", feedback=True).eval())


@pytest.mark.integration
def test_padding_small_batches_and_large_products_match_eager_loop():
    assert_compiled_equals_eager(build_perturbed_network({"name": "tape"}, "listops"), [(30, 23), (30, 1)])
    assert_compiled_equals_eager(build_perturbed_network({"name": "gru", "hidden": 217}), [(20, 64), (20, 3)])
    assert_compiled_equals_eager(build_perturbed_network({"name": "gru", "hidden": 431}), [(2, 37)])


@pytest.mark.parametrize("model", [{"name": "ntm"}, VARIANTS[2], VARIANTS[3], VARIANTS[-1]], ids=str)
def test_one_compilation_is_reused_across_batch_length_and_slot_count(model, monkeypatch):
    network, compiling_executor = build_perturbed_network(model), CompilingExecutor(note=pytest.fail)
    run_network(network, compiling_executor, 2)
    monkeypatch.setattr("rnnbench.compiler.scan.compile_step", pytest.fail)
    for length, batch in ((1, 16), (15, 7), (45, 33)):
        run_network(network, compiling_executor, length, batch)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("model", [VARIANTS[0], VARIANTS[2], {"name": "attention"}], ids=str)
def test_recomputation_preserves_gradients(model, compiles, monkeypatch):
    monkeypatch.setattr(executor, "MIN_CHECKPOINTED_BYTES", 0)
    monkeypatch.setattr(backend, "MIN_RECOMPUTED_BYTES", 0)
    monkeypatch.setattr(backend, "MAX_SEGMENT_BYTES", 0)
    network = build_perturbed_network(model)
    actual, expected = (
        run_network(network, runner, 7) for runner in (CompilingExecutor(compiles, note=pytest.fail), Executor())
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.integration
def test_recomputation_reduces_training_memory(monkeypatch):
    monkeypatch.setattr("rnnbench.analysis.profiling.TIMING_SECONDS", 1e-9)
    monkeypatch.setattr(backend, "MIN_RECOMPUTED_BYTES", 2**24)
    monkeypatch.setattr(backend, "MAX_SEGMENT_BYTES", backend.MAX_SEGMENT_BYTES // 4)
    spec = {"model": {"name": "ntm", "slots": 128}, "task": "copy", "train": {"batch": 16, "steps": 1}}
    eager, segmented = rnnbench.profile(spec, ["train.compile=false,auto"], lengths=100)
    assert segmented.train_bytes < eager.train_bytes / 5 and segmented.compiled and not eager.compiled


@pytest.mark.parametrize("model", ["ntm", "{name: encoder_decoder, context: attention}"])
@pytest.mark.integration
def test_compiled_run_resumes_exactly_and_records_compiled(model):
    overrides = [f"model={model}", "task=copy", "train.lengths=[2, 25, 45]", "train.compile=true"]
    assert rnnbench.run(TINY_SPEC, overrides, out="uninterrupted").results[0].compiled
    stop_flags = iter([False] * 3)
    plan_run(TINY_SPEC, overrides, out="resumed").trials[0].run(Monitor(stopping=lambda: next(stop_flags, True)))
    assert rnnbench.run(TINY_SPEC, [*overrides, "train.compile=auto"], out="resumed").results[0].compiled
    assert_same_runs("uninterrupted", "resumed")


@pytest.mark.integration
def test_threads_and_jobs_preserve_results_without_cpp_compiler(tmp_path):
    overrides = [
        "model={name: ntm, hidden: 256}",
        "train.batch=70",
        "train.lengths=20",
        "train.compile=true",
        "seeds=2",
    ]
    rnnbench.run(TINY_SPEC, overrides, out="one")
    process = run_command(
        "run", write_spec(), *overrides, "train.threads=2", "-j", 2, "--out", "two", env={"PATH": str(tmp_path)}
    )
    assert process.returncode == 0 and "eager loop" not in process.stderr
    assert_same_runs("one", "two")


def test_auto_compiles_all_but_shortest_runs():
    assert should_compile(Train()) and should_compile(Train(steps=100)) and should_compile(Train(steps=2, lengths=500))
    assert not should_compile(Train(steps=20)) and not should_compile(Train(compile=False))
    network, auto_executor = build_perturbed_network({"name": "gru"}), CompilingExecutor(always=False)
    for length, methods in ((5, {"fused"}), (150, {"fused", "compiled"})):
        run_network(network, auto_executor, length)
        assert auto_executor.used_methods == methods


def test_timings_exclude_compilation(monkeypatch):
    clock_time, compiled = [0.0], jit.compile_module

    def compile_with_delay(text):
        clock_time[0] += 100
        return compiled(text)

    def read_clock():
        clock_time[0] += 1e-4
        return clock_time[0]

    for module in ("rnnbench.execution.eager", "rnnbench.execution.compiled"):
        monkeypatch.setattr(f"{module}.perf_counter", read_clock)
    monkeypatch.setattr(jit, "compile_module", compile_with_delay)
    (result,) = rnnbench.run(TINY_SPEC, ["model=gru", "train.compile=true"]).results
    assert clock_time[0] >= 300 and result.train_seconds < 1 and max(result.infer_ms.values()) < 1000


COMPLEX_CELL = """
import dataclasses, itertools, torch, rnnbench

@dataclasses.dataclass
class State:
    hidden: torch.Tensor

class Complex(rnnbench.Cell):
    def __init__(self, inputs, options):
        super().__init__(4)
        self.layer = torch.nn.Linear(inputs, 4)
        self.rotation = torch.nn.Parameter(torch.randn(4, dtype=torch.cfloat) / 2)
        self.clock = itertools.count(1)

    def initial_state(self, batch, length, generator):
        return State(torch.zeros(batch, 4, dtype=torch.cfloat))

    def forward(self, x, state):
        z = self.layer(x) + self.rotation * state.hidden
        h = z.real
        return {}, State(z)
"""


def write_complex_cell(output):
    Path("complex_cell.py").write_text(COMPLEX_CELL.format(output))
    return write_spec(model="complex_cell.py:Complex")


def test_a_cell_with_complex_weights_and_a_dataclass_state_compiles():
    write_complex_cell("h * z.imag")
    assert_compiled_equals_eager(Network(MODELS.read_part("complex_cell.py:Complex"), TASKS.read_part("copy").build()))


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("-h if self.training and h.sum() < 0 else h", "in an if"),
        ("torch.nn.functional.dropout(h, 0.5, self.training)", "random numbers"),
        ("h * next(self.clock) if self.training else h", "not deterministic"),
        ("h + torch.special.bessel_j0(h.detach())", "bessel_j0"),
    ],
)
def test_unsupported_cell_trains_eagerly_with_one_note(output, reason):
    result = run_cli("run", write_complex_cell(output), "train.compile=true", "--out", "auto")
    assert result.exit_code == 0 and result.stderr.count("eager loop") == 1 and reason in result.stderr
    assert not json.loads((list_trials("auto")[0] / "result.json").read_text())["compiled"]
    if "clock" not in output:
        run_cli("run", "exp.yaml", "train.compile=false", "--out", "eager")
        assert [path.read_text().count("loss") for path in Path("auto").glob("*/metrics.jsonl")] != [0]
        torch.testing.assert_close(*(rnnbench.load(path).state_dict() for path in ("eager", "auto")))


def test_compiler_bug_is_labelled_internal_error(monkeypatch):
    monkeypatch.setattr("rnnbench.compiler.lowering.elementary.LN2_HIGH", 0.2)
    monkeypatch.setattr("rnnbench.compiler.lowering.elementary.ROUNDER", 3.0)
    result = run_cli("run", write_spec(model="gru"), "train.compile=true")
    assert result.exit_code == 0 and "an internal error occurred in rnnbench's compiler" in result.stderr


def test_out_of_range_index_raises_pytorch_error():
    result = run_cli(
        "run", write_complex_cell("h.gather(1, (h.detach() < -0.9).long() * 7)"), "train.compile=true", "train.steps=50"
    )
    assert result.exit_code != 0 and "out of bounds" in result.stderr + result.stdout


def test_changed_attribute_triggers_retrace():
    write_complex_cell("h * getattr(self, 'scale', 1.0)")
    cell, compiling_executor, x = (
        MODELS.read_part("complex_cell.py:Complex").build(3),
        CompilingExecutor(),
        Inputs(torch.randn(5, 4, 3)),
    )
    for cell.scale in range(7):
        state = cell.initial_state(5, 4, None)
        torch.testing.assert_close(
            compiling_executor.run(cell, x, state).features, run_eager_loop(cell, x, state).features
        )


class StatefulCell(Cell):
    """A cell that stores per-sequence values on `self`, which the manual advises against."""

    def __init__(self, attribute):
        super().__init__(2)
        self.attribute, self.weight, self.norm = attribute, torch.nn.Parameter(torch.ones(2)), torch.nn.BatchNorm1d(1)

    def initial_state(self, batch, length, generator):
        self.stored = {"length": length, "tensor": [torch.rand(2)], "derived": self.weight.exp(), "norm": 1}[
            self.attribute
        ]
        return torch.zeros(batch, 2)

    def forward(self, x, state):
        x = self.norm(x[:, None])[:, 0] if self.attribute == "norm" else x
        state = state + x * self.weight * (self.stored[0] if self.attribute == "tensor" else self.stored)
        return state, state


@pytest.mark.parametrize("attribute", ["length", "tensor", "derived", "norm"])
def test_cell_attributes_are_neither_frozen_nor_mutated_by_tracing(attribute):
    results = []
    for runner in (CompilingExecutor(), Executor()):
        torch.manual_seed(0)
        cell = StatefulCell(attribute)
        for length in (4, 5, 6):
            features = runner.run(cell, Inputs(torch.randn(5, length, 2)), cell.initial_state(5, length, None)).features
            features.sum().backward()
        results.append((features, cell.weight.grad, cell.state_dict()))
    torch.testing.assert_close(*results)
