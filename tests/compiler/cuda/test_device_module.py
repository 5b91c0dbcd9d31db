"""The IR that becomes PTX, run on the host with one thread for each block, and the rolling of its repeated levels."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rnnbench.compiler.cpu.jit import compile_module
from rnnbench.compiler.cuda.backend import CudaBackend
from rnnbench.compiler.cuda.codegen import MIN_CAPABILITY, READ_THREAD_INDEX, DeviceModule
from rnnbench.compiler.cuda.rolling import find_longest_repeat, roll_loop
from tests.compiler.cuda.checks import assert_kernels_match_eager, slow
from tests.compiler.cuda.test_kernels import read_history
from tests.compiler.test_operations import V, W, make_random, make_recurrent_arguments
from tests.helpers import assert_compiled_equals_eager, build_perturbed_network

ONE_THREAD = CudaBackend(thread_count=1)


class SerialKernel:
    """A `DeviceModule` with the GPU's intrinsics replaced. A row of `run`'s table is a block and its arguments."""

    def __init__(self, kernel):
        module = DeviceModule(kernel, MIN_CAPABILITY)
        self.kernel, self.parameters, text = kernel, list(module.parameters), module.text
        for pattern, replacement in {
            r"(target triple|declare \w+ @llvm.nvvm|call void @llvm.nvvm.barrier0).*": "",
            re.escape(READ_THREAD_INDEX): "add i32 0, 0",
            r"call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x\(\)": "load i32, ptr %table",
            r"external (addrspace\(3\)) global \[0 x i8\]": rf"\1 global [{ONE_THREAD.shared_limit} x i8] undef",
            r"define ptx_kernel .*\nstep:": "define void @run(ptr %table, i64 %rows) nounwind {\nstep:"
            + "".join(
                f"\n%a{index} = getelementptr i64, ptr %table, i64 {index + 1}"
                f"\n%p{index} = load {ir_type}, ptr %a{index}"
                for index, ir_type in enumerate(module.parameters.values())
            ),
        }.items():
            text = re.sub(pattern, replacement, text)
        self._run = compile_module(text)

    def launch(self, arguments, block_count, step_count, shared_bytes):
        for block in range(block_count):
            self._run(np.array([[block, *arguments]], dtype=np.int64))


@pytest.fixture(autouse=True)
def use_serial_kernels(monkeypatch):
    monkeypatch.setattr("rnnbench.compiler.cuda.backend.EmulatedKernel", SerialKernel)
    monkeypatch.setattr("rnnbench.execution.compiled.select_backend", lambda *_: ONE_THREAD)


def list_run_counts(kernel):
    return [len(runs) for runs in roll_loop(kernel)]


def test_the_time_loop_matches_the_eager_loop():
    assert_kernels_match_eager(read_history, *make_recurrent_arguments(3, 5), [W, V], backend=ONE_THREAD)


def test_repeated_levels_are_rolled_and_match_the_eager_loop():
    def step(inputs, state):
        total, term = 0, (inputs[0] + state[0]).detach()
        for factor in [0.9] * 12 + [0.8] + [0.9] * 12:  # another constant ends a repeat
            term = (factor * term - term.mean(1, keepdim=True)).roll(1, 1) + state[0].detach()
            total = total + term
        return [total * inputs[0]], [torch.tanh(0.1 * total + state[0])]

    program = assert_kernels_match_eager(step, [make_random(3, 4, 6)], [make_random(3, 6)], backend=ONE_THREAD)
    assert sum(count > 8 for count in list_run_counts(program.kernels[0])) == 2


@slow
@pytest.mark.parametrize("name", ["mesanet", "dnc", "attention"])
def test_a_cell_matches_the_eager_loop(name):
    assert_compiled_equals_eager(build_perturbed_network({"name": name}), [(4, 3)])


@given(st.lists(st.integers(0, 2), max_size=14))
def test_the_longest_repeat_is_a_repeat_and_none_is_longer(items):
    start, period, repeat_count = find_longest_repeat(items)
    assert items[start : start + period * repeat_count] == items[start : start + period] * repeat_count
    saved_counts = [
        (count - 1) * (stop - first)
        for stop in range(len(items) + 1)
        for first in range(stop)
        for count in range(1, len(items) + 1)
        if items[first : first + count * (stop - first)] == items[first:stop] * count
    ]
    assert (repeat_count - 1) * period == max(saved_counts, default=0)
