"""Build a CUDA executable, and split its passes into segments of time that fit in memory."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import torch

from rnnbench.compiler.backend import RunOptions, Sizes
from rnnbench.compiler.cuda import driver
from rnnbench.compiler.cuda.codegen import MIN_ASYNC_CAPABILITY, MIN_CAPABILITY, DeviceModule
from rnnbench.compiler.cuda.emulator import EmulatedKernel, allocate_poisoned
from rnnbench.compiler.cuda.memory import TensorLocation, count_bytes
from rnnbench.compiler.cuda.program import CudaProgram, lower_graph
from rnnbench.compiler.cuda.runtime import CudaKernels, CudaPass, Schedule, advance_sizes
from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.frontend.graph import Graph
from rnnbench.compiler.frontend.sizes import evaluate_size
from rnnbench.compiler.lowering.lowerer import Program

MAX_ELEMENTS = 2**31 - 1
"""A nest unflattens its index in 32 bits."""
TAPE_FRACTION = 1 / 16
"""The fraction of a GPU's memory that one layer's tape may take before training recomputes it."""


@dataclass(frozen=True)
class CudaBackend:
    """With the defaults, the host emulates a GPU with the least shared memory that CUDA guarantees."""

    device_index: int | None = None
    """None for the emulator."""
    capability: int = MIN_ASYNC_CAPABILITY
    """80 for compute capability 8.0."""
    shared_limit: int = 48 * 1024
    """The most bytes of shared memory for one block."""
    max_tape_bytes: int = 256 * 2**20
    thread_count: int = 512

    def lower_graph(self, graph: Graph) -> CudaProgram:
        return lower_graph(graph, self.thread_count, self.shared_limit)

    def build_executable(self, program: Program) -> "CudaExecutable":
        assert isinstance(program, CudaProgram)
        return CudaExecutable(program, self)


@cache
def get_device_backend(device_index: int) -> CudaBackend:
    """Return the back end for the GPU `device_index`. Raise Unsupported if it cannot run the kernels."""
    if torch.version.hip:
        raise Unsupported("the GPU kernels need CUDA, and this build of PyTorch uses ROCm")
    properties = torch.cuda.get_device_properties(device_index)
    if (capability := 10 * properties.major + properties.minor) < MIN_CAPABILITY:
        actual = f"{properties.name} has {capability / 10}"
        raise Unsupported(f"the CUDA kernels need compute capability {MIN_CAPABILITY / 10}, and {actual}")
    max_tape_bytes = int(properties.total_memory * TAPE_FRACTION)
    return CudaBackend(device_index, capability, driver.query_shared_limit(device_index), max_tape_bytes)


class CudaExecutable:
    def __init__(self, program: CudaProgram, backend: CudaBackend) -> None:
        self.program, self.backend = program, backend
        if backend.device_index is None:
            self.kernels = CudaKernels(program, EmulatedKernel, allocate_poisoned)
        else:
            load_kernel = partial(driver.DeviceKernel, device_index=backend.device_index, capability=backend.capability)
            self.kernels = CudaKernels(program, load_kernel, torch.empty)
        self.get_schedule = lru_cache(maxsize=512)(self._build_schedule)

    def format_ir(self) -> str:
        return "\n".join(DeviceModule(kernel, self.backend.capability).text for kernel in self.program.kernels)

    def start_pass(
        self, sizes: Sizes, batch_size: int, step_count: int, training: bool, options: RunOptions
    ) -> CudaPass:
        return CudaPass(self.kernels, self.get_schedule(sizes, batch_size, step_count, training, options.may_recompute))

    def _build_schedule(
        self, sizes: Sizes, batch_size: int, step_count: int, training: bool, may_recompute: bool
    ) -> Schedule:
        last_sizes = dict(advance_sizes(sizes, step_count - 1))
        for bindings in (dict(sizes), last_sizes):
            self.program.require_bounds(bindings)
        nests = [nest for kernel in self.program.kernels for nest in kernel.nests]
        count = max((evaluate_size(nest.iteration_count, last_sizes) for nest in nests), default=0)
        if count > MAX_ELEMENTS - self.backend.thread_count:
            raise Unsupported(f"a tensor of one example has {count} elements, too many for the CUDA kernels")
        segment_length = max(1, self.backend.max_tape_bytes // max(1, batch_size * self._count_step_bytes(last_sizes)))
        recomputes = training and may_recompute and segment_length < step_count
        if recomputes:  # the saved states and one segment then take about equal memory
            segment_length = max(segment_length // 4, math.isqrt(step_count))
        segments = [
            range(start, min(start + segment_length, step_count)) for start in range(0, step_count, segment_length)
        ]
        return Schedule(sizes, batch_size, segments, training, recomputes)

    def _count_step_bytes(self, sizes: dict[str, int]) -> int:
        """Return the bytes of all sequences, for one step of one example."""
        locations = [location for kernel in self.program.kernels for location in kernel.locations.values()]
        sequences = {
            location.key for location in locations if isinstance(location, TensorLocation) and location.scope == "step"
        }
        return sum(count_bytes(buffer, sizes) for buffer in sequences | set(self.program.imports.values()))
