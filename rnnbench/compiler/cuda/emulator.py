"""Run a kernel's nests on the host, in orders that a GPU is free to choose, so that races give wrong results.

Between two barriers, even examples run the nests and the threads in reverse order, and complete asynchronous copies as
late as possible. Odd examples run in order, and copy at once. Memory starts as NaN, which exposes an unwritten value.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rnnbench.compiler.cpu.jit import compile_module
from rnnbench.compiler.cuda.codegen import SYNCHRONOUS_COPY, BlockBuilder
from rnnbench.compiler.cuda.function import Nest
from rnnbench.compiler.cuda.kernel import Instruction, Kernel, Synchronization
from rnnbench.compiler.frontend.sizes import make_variable

POISON = 0xFF
"""A byte whose repetition is a NaN."""
GUARD_BYTES = 256


class _HostModule(BlockBuilder):
    """The function `run(table, rows)`. A row runs one nest on all threads of a block: see `EmulatedKernel.launch`."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        with self.open_loop(make_variable(self.emit_pure("bitcast i64 %rows to i64"))) as rows:
            columns = (self.emit_address("%table", "i64", 6 * rows.index + column) for column in range(6))
            nest_index, iteration, example, descends, self.shared_memory, self._parameters = (
                self.emit_pure(f"load {ir_type}, ptr {address}")
                for ir_type, address in zip(["i64"] * 4 + ["ptr"] * 2, columns, strict=True)
            )
            self.example = make_variable(example)

            def emit_threads(nest: Nest) -> None:
                thread_count = kernel.code.thread_count
                with self.open_loop(thread_count) as threads:
                    thread = threads.index + make_variable(descends) * (thread_count - 1 - 2 * threads.index)
                    self.emit_call(nest, self.emit_size(thread), make_variable(iteration), {})

            for nest in kernel.nests:
                is_selected = self.emit_pinned(f"icmp eq i64 {nest_index}, {nest.index}")
                self.emit_branch(is_selected, None, partial(emit_threads, nest), lambda: None)
        self.text = self.format_module([SYNCHRONOUS_COPY, "define void @run(ptr %table, i64 %rows) nounwind {"])

    def _find_depth(self, instruction: str, guarded: bool) -> int:
        return super()._find_depth(instruction, guarded=True)  # a row computes the addresses of its own nest only

    def load_argument(self, key: Hashable, ir_type: str) -> str:
        address = self.emit_address(self._parameters, "i64", self.add_parameter(key, ir_type))
        return self.emit_pure(f"load {ir_type}, ptr {address}")


class EmulatedKernel:
    def __init__(self, kernel: Kernel) -> None:
        module = _HostModule(kernel)
        self.kernel, self.parameters, self._run = kernel, list(module.parameters), compile_module(module.text)

    def launch(self, arguments: Sequence[int], block_count: int, step_count: int, shared_bytes: int) -> None:
        values = np.array(arguments, dtype=np.int64)
        orders = [np.array(list(self._iter_calls(step_count, descends))).reshape(-1, 2) for descends in (True, False)]
        for example in range(block_count):
            memory = np.full(shared_bytes + GUARD_BYTES, POISON, dtype=np.uint8)
            table = np.empty((len(calls := orders[example % 2]), 6), dtype=np.int64)
            table[:, :2], table[:, 2:] = calls, (example, 1 - example % 2, memory.ctypes.data, values.ctypes.data)
            self._run(table)
            assert (memory[shared_bytes:] == POISON).all(), f"a store is beyond {shared_bytes} bytes of shared memory"

    def _iter_calls(self, step_count: int, descends: bool) -> Iterator[tuple[int, int]]:
        """Yield the nest's index and the iteration of each call that a block makes."""
        kernel = self.kernel
        sections: list[tuple[list[Instruction], int]] = [
            (kernel.prologue, 0),
            *((kernel.loop, iteration) for iteration in range(step_count)),
            ([*kernel.epilogue, Synchronization.BARRIER], step_count),
        ]
        calls: list[tuple[int, int]] = []
        pending: list[tuple[int, int]] = []
        for instructions, iteration in sections:
            for instruction in instructions:
                if isinstance(instruction, Nest):
                    is_deferred = descends and instruction.is_asynchronous
                    (pending if is_deferred else calls).append((instruction.index, iteration))
                elif instruction is Synchronization.WAIT:
                    calls, pending = [*pending, *calls], []
                else:
                    yield from reversed(calls) if descends else calls
                    calls = []


def allocate_poisoned(shape: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(tuple(shape), torch.nan if dtype.is_floating_point else POISON, dtype=dtype, device=device)
