"""The kernels on a GPU against the eager loop, and under NVIDIA's race detector."""

import copy
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from rnnbench.compiler.backend import RunOptions
from rnnbench.compiler.cuda.backend import get_device_backend
from rnnbench.compiler.errors import OutOfRange
from rnnbench.compiler.scan import Scan
from rnnbench.execution.compiled import CompilingExecutor
from rnnbench.execution.devices import use_torch_settings
from rnnbench.execution.eager import Executor
from tests.compiler.cuda.checks import MODELS, run_kernels
from tests.compiler.test_operations import FUNCTIONS, add_gradients, make_random, make_random_step, run_eager
from tests.helpers import ROOT, build_perturbed_network, run_network

DEVICE = "cuda"


def assert_network_matches_cpu(model, sizes):
    network, executor = build_perturbed_network(model), CompilingExecutor(note=pytest.fail, allows_cuda=True)
    device_network = copy.deepcopy(network).to(DEVICE)
    device_network.task.draw = lambda *arguments: network.task.draw(*arguments).to(DEVICE)
    with use_torch_settings():
        for length, batch in sizes:
            expected = run_network(network, Executor(), length, batch)
            first, second = (run_network(device_network, executor, length, batch) for _ in range(2))
            torch.testing.assert_close(first, expected, atol=2e-4, rtol=1e-3, check_device=False)
            torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert executor.used_methods == {"compiled"}


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_a_cell_matches_the_eager_loop_and_repeats(model):
    assert_network_matches_cpu(model, [(1, 5), (12, 17)])


@pytest.mark.parametrize("name", ["lstm", "ntm", "deltanet", "attention", "tape"])
@pytest.mark.parametrize(
    "limits",
    [{}, {"capability": 75, "thread_count": 96}, {"shared_limit": 1024, "max_tape_bytes": 1}],
    ids=["default", "synchronous", "spilled"],
)
def test_a_small_batch_matches_under_limits(name, limits, monkeypatch):
    backend = replace(get_device_backend(0), **limits)
    monkeypatch.setattr("rnnbench.execution.compiled.select_backend", lambda *_: backend)
    assert_network_matches_cpu({"name": name, "hidden": 64}, [(2, 2)])


def assert_step_matches_cpu(step, inputs, state):
    """The step's weights stay on the CPU, so it runs without the comparison of one step in `prepare_segment`."""
    scan, expected = Scan(step), add_gradients(run_eager(step, inputs, state), [*inputs, *state])
    with pytest.MonkeyPatch.context() as patch, use_torch_settings():
        patch.setattr("rnnbench.compiler.scan.require_equal_results", lambda *_: None)
        arguments = [[tensor.to(DEVICE) for tensor in group] for group in (inputs, state)]
        results = [result.cpu() for result in run_kernels(scan, *arguments, get_device_backend(0))]
        actual = add_gradients(results, [*inputs, *state])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-2, equal_nan=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operations_and_their_gradients(name):
    assert_step_matches_cpu(
        lambda inputs, state: (list(FUNCTIONS[name](inputs[0])), []), [make_random(19, 2, 3, 5)], []
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    step, rows, width, _ = make_random_step(seed)
    assert_step_matches_cpu(step, [make_random(33, 4, width)], [make_random(33, rows, 41, seed=1)])


def test_an_index_out_of_range_is_reported():
    scan = Scan(lambda inputs, state: ([inputs[0].gather(1, state[0])], list(state)))
    inputs, index = [torch.ones(6, 2, 5, device=DEVICE)], torch.zeros(6, 1, dtype=torch.int64, device=DEVICE)
    segment = scan.prepare_segment(inputs, [index], get_device_backend(0))
    index[4] = -9
    with pytest.raises(OutOfRange):
        scan.run_segment(segment, inputs, [index], RunOptions())


@pytest.mark.parametrize("name", ["lstm", "ntm", "deltanet"])
def test_the_race_detector_finds_no_hazard(name):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    sanitizer = ["compute-sanitizer", "--tool=racecheck", "--error-exitcode=1", "--kernel-name", "kne=run"]
    test = f"{__file__}::test_a_small_batch_matches_under_limits[default-{name}]"
    process = subprocess.run(
        [*sanitizer, sys.executable, "-m", "pytest", "-q", test], cwd=ROOT, capture_output=True, text=True, timeout=240
    )
    if "Device not supported" in process.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert process.returncode == 0 and "1 passed" in process.stdout, process.stdout[-3000:]
