"""Build a CPU executable, and schedule its passes.

A block is as many examples as a vector has lanes. The batch is split into groups of blocks, and time into segments.
Both depend on the sizes alone, so the results are the same on any number of threads.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from rnnbench.compiler.backend import RunOptions, Sizes
from rnnbench.compiler.cpu.layout import BufferSizes
from rnnbench.compiler.cpu.program import CpuProgram, lower_graph
from rnnbench.compiler.cpu.rematerialization import CHECKPOINT_INTERVAL
from rnnbench.compiler.cpu.runtime import CpuKernels, CpuPass, Schedule
from rnnbench.compiler.frontend.dynamic_shapes import HISTORY
from rnnbench.compiler.frontend.graph import Graph
from rnnbench.compiler.lowering.lowerer import Program

MAX_CACHED_WEIGHTS = 2**19
"""The weight count up to which the weights stay in the cache from one step to the next."""
MAX_GROUP_INSTRUCTIONS = 2**21
"""Blocks are grouped up to this instruction count, which amortizes the overhead of Python."""
MAX_SEGMENT_BYTES, MAX_SEGMENT_STEPS = 30 * 2**20, 1024
"""The limits of a segment. malloc maps a larger allocation anew each time, which causes page faults."""
MIN_RECOMPUTED_BYTES = 256 * 2**20
"""The total size of the activations from which training saves only the first state of each segment."""


@dataclass(frozen=True)
class CpuBackend:
    lanes: int = 16

    @classmethod
    def for_batch(cls, batch_size: int, weight_count: int) -> "CpuBackend":
        """Return the back end with 16 lanes, or with 4 for a small batch.

        Weights that exceed the cache are read from memory once for each block, so they get 32 lanes.
        """
        if batch_size <= 4:
            return cls(4)
        return cls(32 if weight_count > MAX_CACHED_WEIGHTS and batch_size > 16 else 16)

    def lower_graph(self, graph: Graph) -> CpuProgram:
        return lower_graph(graph, self.lanes)

    def build_executable(self, program: Program) -> "CpuExecutable":
        assert isinstance(program, CpuProgram)
        return CpuExecutable(program)


class CpuExecutable:
    def __init__(self, program: CpuProgram) -> None:
        self.program, self.kernels = program, CpuKernels(program)
        self.get_schedule = lru_cache(maxsize=512)(self._build_schedule)

    def format_ir(self) -> str:
        functions = self.program.forward, self.program.backward, self.program.rematerialization
        return "\n".join(function.format_module() for function in functions)

    def start_pass(
        self, sizes: Sizes, batch_size: int, step_count: int, training: bool, options: RunOptions
    ) -> CpuPass:
        schedule = self.get_schedule(sizes, batch_size, step_count, training, options.may_recompute)
        return CpuPass(self.kernels, schedule, options.thread_count)

    def _build_schedule(
        self, sizes: Sizes, batch_size: int, step_count: int, training: bool, may_recompute: bool
    ) -> Schedule:
        first, block_count = dict(sizes), math.ceil(batch_size / self.program.lanes)
        last = first | {HISTORY: first.get(HISTORY, 0) + step_count - 1}
        buffers = BufferSizes(self.program, first, last, may_recompute)
        group_size = max(1, min(block_count, MAX_GROUP_INSTRUCTIONS // (buffers.instruction_count * step_count)))
        total_bytes = block_count * step_count * buffers.step_bytes
        saves_all_steps = training and (not may_recompute or total_bytes < MIN_RECOMPUTED_BYTES)
        step_bytes = group_size * max(1, buffers.step_bytes if training else buffers.sequence_bytes)
        max_bytes = MAX_SEGMENT_BYTES if saves_all_steps else MAX_SEGMENT_BYTES // 8
        max_steps = max(1, min(max_bytes // step_bytes, MAX_SEGMENT_STEPS))
        if training and not saves_all_steps:  # the saved states and one segment then take about equal memory
            max_steps = max(max_steps, math.isqrt(step_count))
        if buffers.rematerialized_states:  # each segment begins with a checkpoint
            max_steps = max(max_steps, CHECKPOINT_INTERVAL)
        segment_length = 2 * math.ceil(step_count / math.ceil(step_count / max_steps) / 2)
        groups, segments = _split_range(block_count, group_size), _split_range(step_count, segment_length)
        return Schedule(buffers, batch_size, groups, segments, training, saves_all_steps)


def _split_range(count: int, chunk_size: int) -> list[range]:
    return [range(start, min(count, start + chunk_size)) for start in range(0, count, chunk_size)]
