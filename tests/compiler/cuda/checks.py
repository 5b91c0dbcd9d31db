"""Comparisons with the eager loop, for the emulator's tests and for those on a GPU."""

import math
import os

import pytest
import torch

from rnnbench.compiler.backend import RunOptions
from rnnbench.compiler.cuda.backend import CudaBackend
from rnnbench.compiler.scan import Scan
from tests.compiler.test_operations import add_gradients, make_random, make_random_step, run_eager
from tests.execution.test_compiled_cells import CELLS, VARIANTS

slow = pytest.mark.skipif(not os.environ.get("RNNBENCH_TEST_SLOW"), reason="RNNBENCH_TEST_SLOW is not set")
MODELS = [*({"name": name} for name in CELLS), *VARIANTS]
SMALL_BLOCK = CudaBackend(thread_count=37)


def mark_slow(values, quick):
    """Return `values` as parameters, of which only those in `quick` run without RNNBENCH_TEST_SLOW."""
    return [pytest.param(value, marks=() if value in quick else slow, id=str(value)) for value in values]


def run_kernels(scan, inputs, state, backend=SMALL_BLOCK, options=RunOptions()):  # noqa: B008
    result = scan.run_segment(scan.prepare_segment(inputs, state, backend), inputs, state, options)
    return [*result.outputs, *result.state]


def assert_kernels_match_eager(step, inputs, state, weights=(), scan=None, backend=SMALL_BLOCK, tolerance=1e-4):
    """Compare in outputs, last state and gradients, and return the lowered program."""
    scan, sources = scan or Scan(step), [*inputs, *state, *weights]
    actual = add_gradients(run_kernels(scan, inputs, state, backend), sources)
    expected = add_gradients(run_eager(step, inputs, state), sources)
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance, equal_nan=True)
    return scan.prepare_segment(inputs, state, backend).compiled.executable.program


def assert_random_graph_matches_eager(seed, backend):
    step, rows, width, weights = make_random_step(seed)
    scan = Scan(step, [((1, rows, columns), (1, width)) for columns in (10, 20)])
    for batch, time, columns in [(5, 3, 2), (2, 1, 9), (3, 4, 41)]:
        inputs, state = [make_random(batch, time, width)], [make_random(batch, rows, columns, seed=1)]
        assert_kernels_match_eager(step, inputs, state, weights, scan, backend, 1e-3)
    x, state = make_random(7, 2, width).detach(), make_random(7, rows, 5).detach()
    state[1, 0, 0], state[2, -1, 3], x[3, 1, 0] = math.nan, math.inf, math.nan
    assert_kernels_match_eager(step, [x.requires_grad_()], [state.requires_grad_()], [], scan, backend, 1e-3)
    inputs, state = [make_random(3, 4, width)], [make_random(3, rows, 32 + seed % 2, seed=1)]
    assert_kernels_match_eager(step, inputs, state, weights, None, backend, 1e-3)  # with static shapes
