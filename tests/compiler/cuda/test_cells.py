"""Built-in cells on the emulated kernels, through the executor and the command, and their PTX."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import rnnbench
from rnnbench.compiler.cuda import backend as cuda_backend
from rnnbench.compiler.cuda import codegen
from rnnbench.compiler.cuda.backend import CudaBackend
from rnnbench.compiler.cuda.kernel import Synchronization
from rnnbench.compiler.cuda.rolling import roll_loop
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.eager import Executor
from tests.compiler.cuda.checks import MODELS, SMALL_BLOCK, mark_slow, slow
from tests.compiler.cuda.races import has_race
from tests.helpers import (
    TINY_SPEC,
    assert_compiled_equals_eager,
    build_perturbed_network,
    run_cli,
    run_network,
    write_spec,
)

LSTM, NTM, DELTANET = ({"name": name} for name in ("lstm", "ntm", "deltanet"))
REINFORCE = {"name": "memory", "addressing": "hard", "estimator": "reinforce"}


@pytest.fixture
def use_backend(monkeypatch):
    """A function that makes the executor use a back end, and returns the list of the programs that it then builds."""

    def use(backend):
        programs = []

        def build_executable(self, program):
            programs.append(program)
            return cuda_backend.CudaExecutable(program, self)

        monkeypatch.setattr("rnnbench.execution.compiled.select_backend", lambda *_: backend)
        monkeypatch.setattr(CudaBackend, "build_executable", build_executable)
        return programs

    return use


@pytest.mark.parametrize("thread_count", mark_slow([37, 512], [37]))
@pytest.mark.parametrize(
    "model", mark_slow(MODELS, [NTM, REINFORCE, *({"name": name} for name in ("attention", "lru"))])
)
def test_outputs_state_and_gradients_match_the_eager_loop(model, thread_count, use_backend):
    programs = use_backend(CudaBackend(thread_count=thread_count))
    assert_compiled_equals_eager(build_perturbed_network(model | {"hidden": 20}), [(1, 2), (6, 3)])
    assert programs


@pytest.mark.parametrize("model", mark_slow([LSTM, NTM, {"name": "attention"}], [LSTM]))
@torch.no_grad()
def test_feedback_matches_the_eager_loop(model, use_backend):
    use_backend(SMALL_BLOCK)
    assert_compiled_equals_eager(build_perturbed_network(model, "reverse", feedback=True).eval(), [(5, 3)])


def iter_barrier_removals(kernel):
    """Yield once for each barrier of `kernel`, which is removed until the next iteration."""
    for section in (kernel.prologue, kernel.loop):
        for index in [index for index, instruction in enumerate(section) if instruction is Synchronization.BARRIER]:
            del section[index]
            yield index
            section.insert(index, Synchronization.BARRIER)


@pytest.mark.parametrize("model", [LSTM, DELTANET], ids=str)
def test_removing_any_barrier_gives_a_wrong_result(model, use_backend):
    programs, executor = use_backend(SMALL_BLOCK), CompilingExecutor(note=pytest.fail)
    network = build_perturbed_network(model, "reverse")
    expected = run_network(network, Executor(), 3, batch=2)

    def assert_matches():
        torch.testing.assert_close(run_network(network, executor, 3, batch=2), expected, atol=2e-4, rtol=1e-3)

    assert_matches()
    for kernel in programs[0].kernels:
        assert Synchronization.BARRIER in kernel.loop
        for _ in iter_barrier_removals(kernel):
            with pytest.raises(AssertionError, match="not close"):
                assert_matches()
    assert_matches()


@pytest.mark.parametrize("model", mark_slow(MODELS, [{"name": "attention"}]))
def test_a_kernel_has_no_race_and_removing_any_barrier_makes_one(model, use_backend, record_property):
    """Some races leave the results unchanged: a softmax, for example, may subtract any stale maximum."""
    programs = use_backend(SMALL_BLOCK)
    run_network(build_perturbed_network(model), CompilingExecutor(note=pytest.fail), 2, batch=2)
    for kernel in (kernel for program in programs for kernel in program.kernels):
        assert not any(has_race(kernel, size) for size in (3, 50, 3000))
        races = [has_race(kernel, 50) for _ in iter_barrier_removals(kernel)]
        record_property("barriers", len(races))
        assert races and all(races)


@pytest.mark.integration
def test_the_tape_holds_the_solution_of_a_solver_and_not_its_iterates(use_backend):
    programs = use_backend(SMALL_BLOCK)
    for iterations in (3, 6):
        assert_compiled_equals_eager(build_perturbed_network({"name": "mesanet", "iterations": iterations}), [(2, 2)])
    short, long = (len(program.forward.accesses.keys() & program.backward.accesses.keys()) for program in programs)
    assert short == long


def read_cpu_seconds():
    return sum(os.times()[:4])


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not installed")
@pytest.mark.parametrize("target", [(75, 48), (80, 163), (90, 227)], ids=str)
@pytest.mark.parametrize("model", mark_slow(MODELS, [LSTM]))
def test_the_ptx_assembles_within_the_shared_memory_limit(model, target, use_backend, record_property):
    capability, kibibytes = target
    programs = use_backend(CudaBackend(capability=capability, shared_limit=1024 * kibibytes))
    assert_compiled_equals_eager(build_perturbed_network(model | {"hidden": 128}), [(2, 2)])
    for kernel in (kernel for program in programs for kernel in program.kernels):
        for size in (1, 100, 10_000):
            layout = kernel.get_layout((("history", size), ("size0", size)))
            assert layout.shared_bytes <= 1024 * kibibytes
        start_seconds = read_cpu_seconds()
        Path("kernel.ptx").write_text(ptx := codegen.DeviceModule(kernel, capability).compile_ptx())
        subprocess.run(["ptxas", f"-arch=sm_{capability}", "kernel.ptx"], check=True)
        record_property("seconds", read_cpu_seconds() - start_seconds)
        assert ".maxntid 512" in ptx and ".extern .func" not in ptx
        assert ("cp.async.ca" in ptx) == (capability >= 80 and Synchronization.WAIT in kernel.loop)
        assert ptx.count("bar.sync") >= sum(runs[0].count(Synchronization.BARRIER) for runs in roll_loop(kernel))


@slow
def test_a_state_larger_than_shared_memory_spills(use_backend):
    programs = use_backend(CudaBackend())
    assert_compiled_equals_eager(build_perturbed_network(DELTANET | {"hidden": 128, "heads": 1}), [(3, 2)])
    assert all(kernel.static_layout.scratch_bytes for kernel in programs[0].kernels)


def test_run_and_profile_use_the_emulator_on_request(monkeypatch):
    overrides = ["model=gru", "train.compile=true"]
    rnnbench.run(TINY_SPEC, overrides, out="cpu")
    monkeypatch.setenv("RNNBENCH_CUDA_EMULATION", "1")
    monkeypatch.setattr("rnnbench.compiler.cpu.backend.CpuBackend.lower_graph", pytest.fail)
    monkeypatch.setattr("rnnbench.analysis.profiling.TIMING_SECONDS", 1e-9)
    assert rnnbench.run(TINY_SPEC, overrides, out="emulated").results[0].compiled
    torch.testing.assert_close(*(rnnbench.load(out).state_dict() for out in ("emulated", "cpu")), atol=1e-4, rtol=1e-3)
    assert rnnbench.profile(TINY_SPEC, overrides, lengths=3)[0].compiled


def test_the_layer_uses_the_emulator_on_request(monkeypatch):
    monkeypatch.setenv("RNNBENCH_CUDA_EMULATION", "1")
    monkeypatch.setattr("rnnbench.compiler.cpu.backend.CpuBackend.lower_graph", pytest.fail)
    torch.manual_seed(0)
    layer, reference, x = (
        rnnbench.RNN(torch.nn.GRUCell(3, 4)),
        torch.nn.GRU(3, 4, batch_first=True),
        torch.randn(2, 5, 3),
    )
    reference.load_state_dict({f"{name}_l0": weight for name, weight in layer.cell.state_dict().items()})
    torch.testing.assert_close(layer(x)[0], reference(x)[0])
    assert layer.compiled


def test_a_cell_that_does_not_fit_runs_eagerly_with_the_reason(monkeypatch):
    monkeypatch.setenv("RNNBENCH_CUDA_EMULATION", "1")
    monkeypatch.setattr(codegen, "MAX_PARAMETERS", 2)
    result = run_cli("run", write_spec(model="gru"), "train.compile=true")
    assert result.exit_code == 0 and "more than the limit of 2 parameters" in " ".join(result.stderr.split())
