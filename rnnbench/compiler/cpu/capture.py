"""Record the kernel calls of a training pass at fixed addresses, and replay them without autograd or allocation."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnbench.compiler.backend import RunOptions
from rnnbench.compiler.cpu.backend import CpuExecutable
from rnnbench.compiler.cpu.epilogue import Epilogue
from rnnbench.compiler.cpu.jit import Kernel
from rnnbench.compiler.cpu.runtime import CpuKernels, CpuPass, Schedule
from rnnbench.compiler.cpu.scatter import RowScatter
from rnnbench.compiler.frontend.complex_numbers import as_real
from rnnbench.compiler.frontend.graph import Port, Tensors, assign_ports, interpret_nodes, sort_ancestors
from rnnbench.compiler.scan import ScanSegment

MAX_TABLE_BYTES = 64 * 2**20
"""The total size of the address tables from which the recordings are dropped."""
Call = tuple[Callable[..., object], tuple[Any, ...]]


class Arena:
    """Memory that the recordings of all shapes share, so that it stays in the cache. One of them runs at a time."""

    def __init__(self) -> None:
        self._chunks: list[Tensor] = []
        self.next_index = 0
        """A recording starts at 0, and its k-th allocation uses the k-th chunk."""
        self.has_grown = False
        """Whether a chunk has been replaced. Earlier recordings still work, and keep the old one alive."""

    def allocate_tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        nbytes, index = math.prod(shape) * dtype.itemsize, self.next_index
        if index == len(self._chunks) or len(self._chunks[index]) < nbytes:
            self.has_grown |= index < len(self._chunks)
            self._chunks[index : index + 1] = [torch.empty(nbytes, dtype=torch.uint8)]
        self.next_index += 1
        return self._chunks[index][:nbytes].view(dtype).view(tuple(shape))


class StaticWeights:
    """The weights of `kernels`, and their functions, at fixed addresses. `gradients` is the argument of `Epilogue`."""

    def __init__(self, kernels: CpuKernels, gradients: Mapping[int, Tensor]) -> None:
        program = kernels.program
        self.epilogue = Epilogue(program, gradients)
        self._weights = {
            node: as_real(program.graph.weights[index].detach()) for node, index in kernels.weights.items()
        }
        buffers = [*program.precomputed.items(), *self.epilogue.precomputed.items()]
        values = interpret_nodes(sort_ancestors((node for node, _ in buffers), self._weights), dict(self._weights))
        tensors = {node: values[node].contiguous() for node, _ in buffers}
        self.precomputed = {buffer: tensors[node] for node, buffer in buffers}
        self._derived = {node: tensor for node, tensor in tensors.items() if tensor is not self._weights.get(node)}
        self._prologue = sort_ancestors(self._derived, self._weights)

    def update_precomputed(self) -> None:
        if self._derived:
            values = interpret_nodes(self._prologue, dict(self._weights))
            for node, tensor in self._derived.items():
                tensor.copy_(values[node])


class CapturedPass(CpuPass):
    """A recorded pass that saves all its steps. The caller writes and reads `tensors`, and calls the two replays.

    It computes the gradients `gradient_ports`, and the last state if `returns_state`.
    """

    reached_weights: frozenset[int]
    """The ids of the parameters that get a gradient other than None."""

    def __init__(
        self,
        kernels: CpuKernels,
        schedule: Schedule,
        thread_count: int,
        weights: StaticWeights,
        arena: Arena,
        gradient_ports: Sequence[Port],
        returns_state: bool,
    ) -> None:
        super().__init__(kernels, schedule, thread_count)
        self._static_weights, self._precomputed, self._arena = weights, weights.precomputed, arena
        self._scratch: Tensor | None = None
        self._scatter: RowScatter | None = None
        self._tables: list[np.ndarray] = []
        self.gradient_ports = gradient_ports
        ports, unchanged = self.program.ports, self.program.unchanged
        selected = [port for port in ports if port[0] in ("input", "state", "output", "grad_output")]
        selected += [port for port in ports if returns_state and port[0] == "next" and port[1] not in unchanged]
        self.tensors = {port: self._allocate_result(port) for port in (*selected, *gradient_ports)}
        self.rows = {
            port: tensor.flatten(0, 1).numpy()
            for port, tensor in self.tensors.items()
            if port[0].endswith(("input", "output"))
        }
        """The sequences among `tensors` as arrays of (batch * time, ...), on which small operations are cheaper."""
        self._forward_padding = self._record_calls(self._pad_lanes, ("input", "state"))
        self._backward_padding = self._record_calls(self._pad_lanes, ("grad_output",))
        self._forward_calls = {group: self._record_calls(self._run_forward, group) for group in schedule.groups}
        self._backward_calls = {group: self._record_calls(self._run_backward, group) for group in schedule.groups}
        self._epilogue_calls = self._record_calls(self._run_epilogue, weights.epilogue)
        self.table_bytes = sum(table.nbytes for table in self._tables)

    def _record_calls(self, function: Callable[[Any], object], argument: Any) -> list[Call]:
        self._calls: list[Call] = []
        function(argument)
        return self._calls

    def _execute(self, function: Callable[..., object], *arguments: Any) -> None:
        if isinstance(function, Kernel):
            self._tables.append(table := arguments[0])
            function, arguments = function.function, (table.ctypes.data, len(table))
        self._calls.append((function, arguments))

    def _allocate_tensor(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> Tensor:
        return self._arena.allocate_tensor(shape, dtype)

    def _allocate_scratch(self, nbytes: int) -> Tensor:
        if self._scratch is None or self.thread_count > 1:  # groups that run in turn share it; the first is the largest
            self._scratch = super()._allocate_scratch(nbytes)
        return self._scratch

    def _pad_lanes(self, roles: Sequence[str]) -> None:
        if (batch_size := self.schedule.batch_size) < self.padded_batch_size:
            for array, role in ((tensor.numpy(), role) for (role, _), tensor in self._tensors.items() if role in roles):
                self._execute(
                    np.copyto, array[batch_size:], 0 if role == "grad_output" else array[batch_size - 1 : batch_size]
                )

    def _run_epilogue(self, epilogue: Epilogue) -> None:
        for group, (memory, _) in self._saved.items():
            plan = self._get_plan(group, self.schedule.segments[0], saves_all_steps=True)
            self._execute(epilogue.kernel, epilogue.build_table(plan, memory, self._precomputed))

    def _replay_calls(self, calls: list[Call]) -> None:
        for function, arguments in calls:
            function(*arguments)

    def get_scatter(self, table: np.ndarray, port: Port) -> RowScatter:
        """Return the scatter of the rows of `port` into `table`."""
        if not self._scatter or self._scatter.table is not table or self._scatter.rows is not self.rows[port]:
            self._scatter = RowScatter(table, self.rows[port])
        return self._scatter

    def replay_forward(self) -> None:
        """Compute the outputs and the last state from the inputs and the state. May raise OutOfRange."""
        self._static_weights.update_precomputed()
        self._replay_calls(self._forward_padding)
        self._map_groups(lambda group: self._replay_calls(self._forward_calls[group]))

    def replay_backward(self) -> None:
        """Compute `gradient_ports` from the outputs' gradients, and add to the weights' gradients."""
        self._replay_calls(self._backward_padding)
        self._map_groups(lambda group: self._replay_calls(self._backward_calls[group]))
        self._replay_calls(self._epilogue_calls)


class PassRecorder:
    """Records a step's passes for each shape. They add to `gradients`, which are keyed by the weight's id."""

    def __init__(self, gradients: Mapping[int, Tensor]) -> None:
        self._gradients = gradients
        self.passes: dict[Hashable, CapturedPass | None] = {}
        self._weights: dict[CpuKernels, StaticWeights] = {}
        self._arena = Arena()

    def record_pass(
        self,
        key: Hashable,
        segment: ScanSegment,
        inputs: Tensors,
        state: Tensors,
        options: RunOptions,
        returns_state: bool,
    ) -> None:
        """Set `passes[key]` for arguments like `inputs` and `state`: None unless one pass can save all their steps."""
        compiled, (batch_size, step_count) = segment.compiled, inputs[0].shape[:2]
        self.passes[key] = None
        if compiled is None or segment.step_count is not None:
            return
        executable, graph = compiled.executable, compiled.executable.program.graph
        assert isinstance(executable, CpuExecutable)
        schedule = executable.get_schedule(segment.sizes, batch_size, step_count, True, options.may_recompute)
        if not schedule.saves_all_steps or ("grad_output", 0) not in graph.inputs:
            return
        if (kernels := executable.kernels) not in self._weights:
            self._weights[kernels] = StaticWeights(kernels, self._gradients)
        reached = compiled.find_reached(frozenset({("grad_output", 0)}), step_count)
        arguments = assign_ports("grad_input", inputs) | assign_ports("grad_state", state)
        ports = [port for port, tensor in arguments.items() if tensor.requires_grad and port in reached]
        self._arena.next_index, self._arena.has_grown = 0, False
        run = CapturedPass(
            kernels, schedule, options.thread_count, self._weights[kernels], self._arena, ports, returns_state
        )
        run.reached_weights = frozenset(id(graph.weights[index]) for role, index in reached if role == "grad_weight")
        if self._arena.has_grown or sum(other.table_bytes for other in self.passes.values() if other) > MAX_TABLE_BYTES:
            self.passes.clear()
        self.passes[key] = run
