"""Run a program's kernels over a batch of sequences, forward and backward."""

import ctypes
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, lru_cache
from itertools import product
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnbench.compiler.backend import require_type
from rnnbench.compiler.cpu import jit
from rnnbench.compiler.cpu.layout import BACKWARD, GROUP, TAPE, AddressTable, BufferSizes, MemoryPlan
from rnnbench.compiler.cpu.outer_products import compile_product_kernel
from rnnbench.compiler.cpu.program import CpuProgram
from rnnbench.compiler.cpu.rematerialization import CHECKPOINT_INTERVAL
from rnnbench.compiler.cpu.transposition import compile_transposer
from rnnbench.compiler.errors import OutOfRange
from rnnbench.compiler.frontend.dynamic_shapes import HISTORY
from rnnbench.compiler.frontend.graph import Node, Port, Tensors, interpret_nodes, sort_ancestors
from rnnbench.compiler.lowering.vectors import OUT_OF_RANGE_FLAG

MAX_CALL_INSTRUCTIONS = 2**26
"""The instruction count of one native call, after which Python can handle a signal."""
CPU = torch.device("cpu")
Bases = dict[Hashable, int]


class Schedule(NamedTuple):
    sizes: BufferSizes
    batch_size: int
    groups: list[range]
    """Ranges of blocks."""
    segments: list[range]
    """Ranges of steps. All but the last have an even length, so that each starts in a double buffer's first half."""
    training: bool
    saves_all_steps: bool


class CpuKernels:
    """The machine code of `program`, and the nodes that PyTorch computes before and after the loop."""

    def __init__(self, program: CpuProgram) -> None:
        self.program = program
        self.forward = jit.compile_module(program.forward.format_module())
        self.backward = jit.compile_module(program.backward.format_module()) if program.backward.columns else None
        self.rematerialization = (
            jit.compile_module(program.rematerialization.format_module()) if program.rematerialized else None
        )
        self.weights = {node: index for index, node in program.graph.get_nodes("weight").items()}
        self.gradients = program.graph.get_nodes("grad_weight")
        self.prologue = sort_ancestors(program.precomputed, self.weights)
        self.epilogue = sort_ancestors(self.gradients.values(), {*self.weights, *program.sums, *program.factors})
        self.get_plan = lru_cache(maxsize=512)(MemoryPlan)


class _SavedSegment(NamedTuple):
    steps: range
    memory: list[Tensor]
    """The tape of all its steps or, if they are recomputed, only the parts of its first state."""


class CpuPass:
    def __init__(self, kernels: CpuKernels, schedule: Schedule, thread_count: int) -> None:
        self.kernels, self.program, self.schedule, self.thread_count = kernels, kernels.program, schedule, thread_count
        self.step_count, self.padded_batch_size = (
            schedule.segments[-1].stop,
            schedule.groups[-1].stop * self.program.lanes,
        )
        self._recomputes_segments = schedule.training and not schedule.saves_all_steps
        self.recomputes = self._recomputes_segments or bool(schedule.sizes.rematerialized_states)
        self._tensors: dict[Port, Tensor] = {}
        self._saved: dict[range, tuple[Tensor, list[_SavedSegment]]] = {}
        self._cancelled = Event()

    def forward(self, inputs: Tensors, state: Tensors, weights: Tensors) -> list[Tensor]:
        program = self.program
        self._weights = {node: weights[index] for node, index in self.kernels.weights.items()}
        for node, weight in self._weights.items():
            require_type(weight, node.shape, node.dtype, CPU, "a weight")
        values = interpret_nodes(self.kernels.prologue, dict(self._weights))
        self._precomputed = {buffer: values[node].contiguous() for node, buffer in program.precomputed.items()}
        for index, tensor in enumerate(inputs):
            self._bind_argument(("input", index), tensor)
        for index, tensor in enumerate(state):
            self._bind_argument(("state", index), tensor)
        results = [self._allocate_result(("output", index)) for index in program.get_buffers("output")]
        for index, tensor in enumerate(state):
            results.append(tensor if index in program.unchanged else self._allocate_result(("next", index)))
        self._map_groups(self._run_forward)
        self._release_tensors()
        return results

    def backward(self, incoming: Mapping[Port, Tensor], ports: Sequence[Port]) -> dict[Port, Tensor]:
        for port, gradient in incoming.items():
            self._bind_argument(port, gradient, pad_with_zeros=True)
        for port in self.program.ports:
            if port[0] == "grad_output" and port not in incoming:
                self._allocate_result(port)
                self._tensors[port].zero_()
        gradients = {port: self._allocate_result(port) for port in ports}
        totals, *other_groups = map(self._read_totals, self._map_groups(self._run_backward))
        for other in other_groups:
            totals = {node: total.add_(other[node]) for node, total in totals.items()}
        values = interpret_nodes(self.kernels.epilogue, self._weights | totals)
        for index, node in self.kernels.gradients.items():
            gradients["grad_weight", index] = values[node].clone(memory_format=torch.contiguous_format)
        self._release_tensors()
        return gradients

    def _release_tensors(self) -> None:
        self._tensors = {
            port: tensor for port, tensor in self._tensors.items() if port[0] == "input" and self._recomputes_segments
        }

    def _get_example_shape(self, port: Port) -> list[int]:
        role, shape = port[0].removeprefix("grad_"), list(self.schedule.sizes.shapes[port])
        if role == "state" and (axis := self.program.ports[port].outer_axis):
            shape[axis - 1] -= self.step_count - 1
        return [self.step_count, *shape] if role in ("input", "output") else shape

    def _bind_argument(self, port: Port, tensor: Tensor, pad_with_zeros: bool = False) -> None:
        """Unused lanes get zeros, or by default copies of the last example, which cannot cause a new NaN."""
        buffer, batch_size = self.program.ports[port], self.schedule.batch_size
        require_type(tensor, (batch_size, *self._get_example_shape(port)), buffer.dtype, CPU, port)
        if padding := self.padded_batch_size - batch_size:
            filler = torch.zeros_like(tensor[:1]) if pad_with_zeros else tensor[-1:]
            tensor = torch.cat([tensor, filler.expand(padding, *tensor.shape[1:])])
        self._tensors[port] = (tensor.movedim(buffer.outer_axis, 1) if buffer.outer_axis else tensor).contiguous()

    def _allocate_result(self, port: Port) -> Tensor:
        buffer, shape, batch_size = self.program.ports[port], self._get_example_shape(port), self.schedule.batch_size
        if buffer.outer_axis:
            shape.insert(0, shape.pop(buffer.outer_axis - 1))
        tensor = self._tensors[port] = self._allocate_tensor((self.padded_batch_size, *shape), buffer.dtype)
        tensor = tensor.movedim(1, buffer.outer_axis) if buffer.outer_axis > 1 else tensor
        return tensor if self.padded_batch_size == batch_size else tensor[:batch_size]

    def _allocate_tensor(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    def _execute(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call `function`. Every operation on the pass's memory goes through here, so that a subclass can record it."""
        if self._cancelled.is_set():
            raise InterruptedError
        function(*arguments)

    def _allocate_scratch(self, nbytes: int) -> Tensor:
        return self._allocate_tensor([nbytes])

    def _map_groups(self, function: Callable[[range], Any]) -> list[Any]:
        groups = self.schedule.groups
        if self.thread_count == 1 or len(groups) == 1:
            return [function(group) for group in groups]
        try:
            futures = [_get_pool(self.thread_count, os.getpid()).submit(function, group) for group in groups]
            for future in futures:
                while not future.done():  # short timeouts keep this thread interruptible
                    wait([future], timeout=0.1)
            return [future.result() for future in futures]
        except BaseException:
            self._cancelled.set()
            raise

    def _compute_bases(self, group: range, steps: range, memory: Tensor, tape: Tensor) -> Bases:
        bases: Bases = {buffer: tensor.data_ptr() for buffer, tensor in self._precomputed.items()}
        for port, tensor in self._tensors.items():
            example_bytes = tensor.nbytes // tensor.shape[0]
            step_offset = steps.start * example_bytes // self.step_count if port[0].endswith(("input", "output")) else 0
            bases[port] = tensor.data_ptr() + group.start * self.program.lanes * example_bytes + step_offset
        history = self.schedule.sizes.first.get(HISTORY, 0) + steps.start
        return bases | {None: 0, GROUP: memory.data_ptr(), TAPE: tape.data_ptr(), HISTORY: history}

    def _copy_ports(self, plan: MemoryPlan, bases: Bases, roles: Sequence[str], to_lanes: bool) -> None:
        for itemsize, table in plan.get_copy_tables(tuple(port for port in self._tensors if port[0] in roles)).items():
            self._call_kernel(compile_transposer(self.program.lanes, itemsize, to_lanes), table, bases)

    def _call_kernel(self, kernel: Any, table: AddressTable, bases: Bases) -> None:
        rows, max_rows = (
            table.resolve_addresses(bases),
            MAX_CALL_INSTRUCTIONS // self.schedule.sizes.instruction_count + 1,
        )
        for start in range(0, len(rows), max_rows):
            self._execute(kernel, rows[start : start + max_rows])

    def _get_plan(self, group: range, steps: range, saves_all_steps: bool) -> MemoryPlan:
        return self.kernels.get_plan(self.schedule.sizes, len(group), self.step_count, len(steps), saves_all_steps)

    def _view_states(self, plan: MemoryPlan, tape: Tensor, step: int) -> list[Tensor]:
        return [
            tape.as_strided((plan.block_count, nbytes), (address.block_stride, 1), address.offset)
            for address, nbytes in plan.locate_states(step)
        ]

    def _restore_states(self, plan: MemoryPlan, tape: Tensor, states: list[Tensor]) -> None:
        for view, state in zip(self._view_states(plan, tape, 0), states, strict=True):
            self._execute(view.copy_, state)

    def _run_forward(self, group: range) -> None:
        segments, saves_all_steps = self.schedule.segments, self.schedule.saves_all_steps
        plan, saved = self._get_plan(group, segments[0], saves_all_steps), []
        memory, tape = self._allocate_tensor([plan.nbytes[GROUP]]), self._allocate_tensor([plan.nbytes[TAPE]])
        flags = memory.numpy()[: self.program.lanes] if OUT_OF_RANGE_FLAG in self.program.forward.columns else None
        if flags is not None:
            self._execute(flags.fill, 0)
        for steps in segments:
            if steps.start:
                previous, plan = plan, self._get_plan(group, steps, saves_all_steps)
                if saves_all_steps:
                    last_state = self._view_states(previous, tape, previous.step_count)
                    tape = self._allocate_tensor([plan.nbytes[TAPE]])
                    self._restore_states(plan, tape, last_state)
            bases = self._compute_bases(group, steps, memory, tape)
            self._copy_ports(plan, bases, ("input",) if steps.start else ("input", "state"), to_lanes=True)
            if self.schedule.training:
                tensors = [tape] if saves_all_steps else [view.clone() for view in self._view_states(plan, tape, 0)]
                saved.append(_SavedSegment(steps, tensors))
            self._call_kernel(self.kernels.forward, plan.forward_table, bases)
            self._copy_ports(plan, bases, ("output", "next") if steps is segments[-1] else ("output",), to_lanes=False)
        if flags is not None:
            self._execute(_require_in_range, flags)
        if self.schedule.training:
            self._saved[group] = memory, saved

    def _run_backward(self, group: range) -> range:
        (memory, saved), lanes = self._saved[group], self.program.lanes
        nbytes = self._get_plan(group, self.schedule.segments[0], saves_all_steps=True).nbytes
        recomputed_tape = self._allocate_tensor([nbytes[TAPE] if self._recomputes_segments else 0])
        scratch = self._allocate_scratch(nbytes[BACKWARD])
        for steps, saved_memory in reversed(saved):
            plan = self._get_plan(group, steps, saves_all_steps=True)
            tape = recomputed_tape if self._recomputes_segments else saved_memory[0]
            bases = self._compute_bases(group, steps, memory, tape) | {BACKWARD: scratch.data_ptr()}
            if self._recomputes_segments:
                self._restore_states(plan, tape, saved_memory)
                self._copy_ports(plan, bases, ("input",), to_lanes=True)
                self._call_kernel(self.kernels.forward, plan.forward_table, bases)
            if is_last := steps.stop == self.step_count:
                self._execute(memory.numpy()[plan.accumulators].fill, 0)
            self._copy_ports(plan, bases, ("grad_output", "grad_next") if is_last else ("grad_output",), to_lanes=True)
            self._run_backward_steps(plan, bases)
            self._copy_ports(
                plan, bases, ("grad_input",) if steps.start else ("grad_input", "grad_state"), to_lanes=False
            )
            if plan.factor_rows:
                row_bytes, used_bytes = 4 * lanes * plan.factor_columns, 4 * lanes * plan.block_count * plan.step_count
                padding = scratch.as_strided((plan.factor_rows, row_bytes - used_bytes), (row_bytes, 1), used_bytes)
                self._execute(padding.numpy().fill, 0)
                self._call_kernel(compile_product_kernel(), plan.product_table, bases)
        return group

    def _run_backward_steps(self, plan: MemoryPlan, bases: Bases) -> None:
        """Run a segment's backward steps. Between two checkpoints, first rematerialize the steps' states."""
        rematerialization, backward = self.kernels.rematerialization, self.kernels.backward
        if not (rematerialization and backward and plan.sizes.rematerialized_states):
            return self._call_kernel(backward, plan.backward_table, bases)
        forward_rows, backward_rows = (
            table.resolve_addresses(bases).reshape(plan.block_count, plan.step_count, -1)
            for table in (plan.rematerialization_table, plan.backward_table)
        )
        for block, start in product(range(plan.block_count), range(0, plan.step_count, CHECKPOINT_INTERVAL)[::-1]):
            stop = min(start + CHECKPOINT_INTERVAL, plan.step_count)
            _, (checkpoint, nbytes) = plan.locate_states(start)
            source = bases[TAPE] + checkpoint.offset + block * checkpoint.block_stride
            self._execute(ctypes.memmove, bases[BACKWARD] + plan.ring_buffer.offset, source, nbytes)
            self._execute(rematerialization, forward_rows[block, start:stop])
            self._execute(backward, backward_rows[block, plan.step_count - stop : plan.step_count - start])

    def _read_totals(self, group: range) -> dict[Node, Tensor]:
        """Return the sums over `group` from which the weights' gradients follow."""
        floats, plan = self._saved[group][0].view(torch.float32), self._get_plan(group, self.schedule.segments[0], True)
        totals = {node: floats.as_strided(*view) for node, view in plan.totals.items()}
        return totals | {node: totals[node].sum(1).view(node.shape) for node in self.program.sums}  # type: ignore[arg-type]


def _require_in_range(flags: np.ndarray) -> None:
    if any(flags.data):
        raise OutOfRange


@cache
def _get_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """`process_id` keys the cache: a forked child inherits the pool without its threads."""

    def initialize_thread() -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        torch.set_flush_denormal(True)  # as in the training thread

    return ThreadPoolExecutor(thread_count, initializer=initialize_thread)
