"""The emulated kernels against eager PyTorch: operations, random graphs, memory limits and barriers."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rnnbench.compiler.backend import RunOptions
from rnnbench.compiler.cuda.backend import CudaBackend
from rnnbench.compiler.cuda.evaluation import BATCHING_RULES
from rnnbench.compiler.cuda.kernel import Synchronization
from rnnbench.compiler.cuda.memory import Allocation, Layout, TensorLocation
from rnnbench.compiler.errors import OutOfRange, Unsupported
from rnnbench.compiler.lowering.values import Buffer
from rnnbench.compiler.scan import Scan
from tests.compiler.cuda.checks import (
    SMALL_BLOCK,
    assert_kernels_match_eager,
    assert_random_graph_matches_eager,
    mark_slow,
    run_kernels,
)
from tests.compiler.test_operations import (
    EDGE_VALUES,
    FUNCTIONS,
    HEADS,
    V,
    W,
    Z,
    add_gradients,
    make_random,
    make_recurrent_arguments,
    run_eager,
    run_recurrent_step,
)

QUICK_FUNCTIONS = ["einsum", "scans", "gather", "scatter", "lookup", "integers", "complex", "weights alone"]


@pytest.mark.parametrize("name", mark_slow(FUNCTIONS, QUICK_FUNCTIONS))
def test_operations_and_their_gradients(name):
    def step(inputs, state):
        return list(FUNCTIONS[name](inputs[0])), []

    assert_kernels_match_eager(step, [make_random(3, 2, 3, 5)], [], [W, V, Z, HEADS])


@pytest.mark.parametrize("case", mark_slow(itertools.product(range(12), (1, 37, 512)), [(0, 37), (1, 512), (2, 1)]))
def test_random_graphs_at_odd_sizes_and_thread_counts(case):
    seed, thread_count = case
    assert_random_graph_matches_eager(seed, CudaBackend(thread_count=thread_count))


@torch.no_grad()
def test_functions_without_libm_match_pytorch():
    names = ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh"]

    def step(inputs, state):
        return [getattr(torch, name)(inputs[0]) for name in names], []

    spread = make_random(3000)
    edges = EDGE_VALUES[~(EDGE_VALUES.isfinite() & (EDGE_VALUES.abs() > 1e7))]
    x = torch.cat([edges, spread / 3, 10 * spread, 1e7 * spread, torch.arange(500) * math.pi / 2])[None, None]
    for name, actual in zip(names, run_kernels(Scan(step), [x], []), strict=True):
        expected = getattr(torch, name)(x.double()).float()
        torch.testing.assert_close(actual, expected, rtol=6e-7, atol=0, equal_nan=True, msg=f"{name}: {{}}".format)


@torch.no_grad()
def test_functions_of_two_operands_without_libm_match_pytorch():
    def step(inputs, state):
        return [torch.atan2(inputs[0], inputs[1]), inputs[2] % inputs[1]], []

    a, b = torch.cat([torch.cartesian_prod(EDGE_VALUES, EDGE_VALUES), make_random(2000, 2)]).T[:, None, None]
    inputs = [a, b, torch.where((a / b).abs() > 2**27, b, a)]
    torch.testing.assert_close(
        run_kernels(Scan(step), inputs, []), run_eager(step, inputs, []), rtol=6e-7, atol=3e-38, equal_nan=True
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x.gather(1, index),
        lambda x, index: x.scatter(1, index, 1.0),
        lambda x, index: x.gather(1, index.expand(-1, 5)) @ W.T,
        lambda x, index: (1e8 * index).sin(),
        lambda x, index: (1e9 * index) % 0.7,
    ],
)
def test_a_value_out_of_range_is_reported(function):
    scan, index = Scan(lambda inputs, state: ([function(inputs[0], state[0])], list(state))), torch.zeros(6, 1).long()
    run_kernels(scan, [make_random(6, 2, 5)], [index])
    index[4] = -9
    with pytest.raises(OutOfRange):
        run_kernels(scan, [make_random(6, 2, 5)], [index])


def read_history(inputs, state):
    outputs, next_state = run_recurrent_step(inputs, state)
    return [outputs[0] + next_state[1].mean(2)], next_state


@pytest.mark.parametrize("limits", [{}, {"max_tape_bytes": 1}, {"shared_limit": 0}, {"shared_limit": 400}], ids=str)
def test_segments_recomputation_and_spilling_change_no_result(limits):
    backend, scan, (inputs, state) = replace(SMALL_BLOCK, **limits), Scan(read_history), make_recurrent_arguments(3, 11)
    assert_kernels_match_eager(read_history, inputs, state, [W, V], scan, backend)
    segment = scan.prepare_segment(inputs, state, backend)
    assert scan.run_segment(segment, inputs, state, RunOptions()).recomputes == ("max_tape_bytes" in limits)
    saving = run_kernels(scan, inputs, state, backend, RunOptions(may_recompute=False))
    torch.testing.assert_close(
        *(add_gradients(run, [W, *state]) for run in (saving, run_eager(read_history, inputs, state)))
    )


@torch.no_grad()
def test_inference_stores_only_its_outputs():
    backend, arguments = replace(SMALL_BLOCK, max_tape_bytes=500), make_recurrent_arguments(3, 11)
    program = assert_kernels_match_eager(read_history, *arguments, backend=backend)
    forward, backward = program.kernels
    locations = [location for location in forward.locations.values() if isinstance(location, TensorLocation)]
    sequences = {location.key for location in locations if location.scope == "step"}
    assert sequences == {program.ports["input", 0], program.ports["output", 0]} and not backward.nests


def test_products_outside_the_recurrence_leave_the_kernel():
    first, recurrent, last = make_random(3, 8), make_random(8, 8, seed=1), make_random(8, 2, seed=2)

    def step(inputs, state):
        hidden = (inputs[0].tanh() @ first + state[0] @ recurrent).tanh()
        return [(hidden @ last).sigmoid()], [hidden]

    program = assert_kernels_match_eager(step, [make_random(3, 4, 3)], [make_random(3, 8)], [first, recurrent, last])
    for code in (program.forward, program.backward):
        assert [buffer.shape for buffer in program.precomputed.values() if buffer in code.accesses] == [(1, 8, 8)]


def test_a_step_with_too_many_nests_is_refused_before_it_is_compiled(monkeypatch):
    monkeypatch.setattr("rnnbench.compiler.cuda.program.MAX_NESTS", 2)
    monkeypatch.setattr(CudaBackend, "build_executable", pytest.fail)
    with pytest.raises(Unsupported, match=r"has \d+ loop nests, and a CUDA kernel may have at most 2"):
        run_kernels(Scan(read_history), *make_recurrent_arguments(2, 3))


def test_every_operation_outside_the_kernels_is_batched():
    weights = [make_random(6, 6), make_random(2, 3, 3, seed=1), make_random(4, 2, seed=2), make_random(6, seed=3)]

    def step(inputs, state):
        (square, heads, left, row), x = weights, inputs[0].view(-1, 2, 3)
        parts = [
            torch.einsum("bhi,hij->bhj", x, heads),
            (left @ x)[:, 1::2],
            x.cumsum(1).flip(2) * x.sum((1, 2))[:, None, None] + x.sum(1, keepdim=True).expand(-1, 2, -1),
            torch.where(x > 0, x @ x.mT @ x, 0.5) - x.amax(2, keepdim=True),
            torch.cat([x[:, 0], row[:3].expand(len(x), 3)], 1).view(-1, 2, 3),
        ]
        hidden = (torch.cat(parts, 1).view(-1, 5, 6).sum(1) @ square + state[0]).tanh()
        return [hidden], [hidden]

    program = assert_kernels_match_eager(step, [make_random(3, 4, 6)], [make_random(3, 6)], weights, tolerance=1e-3)
    assert {node.name for node in program.partition.external} >= {*BATCHING_RULES, "cumsum", "where"}


def test_results_repeat_and_do_not_share_memory_with_the_tape():
    scan, (inputs, state) = Scan(read_history), make_recurrent_arguments(3, 5)

    def compute_gradients(modifies_results):
        results = run_kernels(scan, inputs, state)[:3]
        loss = sum(result.sum() for result in results)
        for result in results if modifies_results else ():
            result.data.zero_()
        return [torch.autograd.grad(loss, [W, V, *inputs], retain_graph=True) for _ in range(2)]

    gradients = [*compute_gradients(False), *compute_gradients(True)]
    torch.testing.assert_close(gradients, gradients[:1] * 4, rtol=0, atol=0)


def test_a_copy_that_is_not_waited_for_gives_a_wrong_result():
    scan, arguments = Scan(read_history), make_recurrent_arguments(2, 3)
    assert_kernels_match_eager(read_history, *arguments, scan=scan).kernels[0].loop.remove(Synchronization.WAIT)
    with pytest.raises(AssertionError, match="not close"):
        assert_kernels_match_eager(read_history, *arguments, scan=scan)


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 5), st.integers(0, 3)), max_size=12), st.integers(0, 60))
def test_live_allocations_never_overlap_and_stay_within_their_memory(specs, limit):
    allocations = [
        Allocation(Buffer((size,), torch.float32), levels=frozenset(range(start, start + length)) or None)
        for size, start, length in specs
    ]
    layout = Layout(16 * limit, {}).extend(allocations[::2], {}).extend(allocations[1::2], {})
    extents = {key: range(offset, offset + key.count_bytes({})) for key, offset in layout.offsets.items()}
    assert layout.shared_bytes <= layout.shared_limit
    for extent in extents.values():
        is_spilled = extent.start >= layout.shared_limit
        assert extent.stop <= (layout.shared_limit + layout.scratch_bytes if is_spilled else layout.shared_bytes)
    for first, second in itertools.combinations(allocations, 2):
        if set(first.levels or range(9)) & set(second.levels or range(9)):
            assert not set(extents[first]) & set(extents[second])


def test_dead_temporaries_are_reused_and_the_largest_buffer_spills():
    first, second, large = (
        Allocation(Buffer((size,), torch.float32), levels=levels)
        for size, levels in ((8, frozenset({0, 1})), (8, frozenset({2})), (16, None))
    )
    layout = Layout(64, {}).extend([large, first, second], {})
    assert layout == Layout(64, {first: 0, second: 0, large: 64}, shared_bytes=32, scratch_bytes=64)
