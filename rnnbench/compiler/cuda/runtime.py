"""Run a program over a batch of sequences: PyTorch's nodes and one kernel launch for each segment and direction."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rnnbench.compiler.backend import Sizes, require_type
from rnnbench.compiler.cuda.codegen import LAST_HISTORY, SCRATCH, SCRATCH_BYTES, STEP_COUNT
from rnnbench.compiler.cuda.evaluation import Evaluator, sum_outer_products
from rnnbench.compiler.cuda.kernel import Kernel
from rnnbench.compiler.cuda.memory import Layout, TensorLocation
from rnnbench.compiler.cuda.program import CudaProgram
from rnnbench.compiler.errors import OutOfRange
from rnnbench.compiler.frontend.dynamic_shapes import HISTORY
from rnnbench.compiler.frontend.graph import Node, Port, Role, Tensors, sort_ancestors
from rnnbench.compiler.frontend.sizes import Shape, evaluate_size
from rnnbench.compiler.lowering.values import Buffer
from rnnbench.compiler.lowering.vectors import OUT_OF_RANGE_FLAG

deferred_range_flag: ContextVar[Tensor | None] = ContextVar("deferred_range_flag", default=None)
"""A byte on the device that a forward pass sets instead of raising OutOfRange, which would wait for the kernel."""


class LoadedKernel(Protocol):
    kernel: Kernel
    parameters: list[Hashable]

    def launch(self, arguments: Sequence[int], block_count: int, step_count: int, shared_bytes: int) -> None: ...


class LaunchPlan(NamedTuple):
    """What a launch needs that depends on sizes alone."""

    imports: dict[Node, Buffer]
    tensor_shapes: dict[Buffer, tuple[int, ...]]
    scalars: dict[Hashable, int]
    layout: Layout


class CudaKernels:
    """The loaded kernels of `program`, or None for one without nests, and the nodes that they need from PyTorch."""

    def __init__(
        self,
        program: CudaProgram,
        load_kernel: Callable[[Kernel], LoadedKernel],
        allocate: Callable[..., Tensor],
    ) -> None:
        """`allocate` has the signature of `torch.empty`."""
        self.program, self.allocate = program, allocate
        self.forward, self.backward = (load_kernel(kernel) if kernel.nests else None for kernel in program.kernels)
        accessed = program.forward.accesses.keys() | program.backward.accesses.keys()
        self.precomputed = {node: buffer for node, buffer in program.precomputed.items() if buffer in accessed}
        self.weights = {node: index for index, node in program.graph.get_nodes("weight").items()}
        self.gradients = program.graph.get_nodes("grad_weight")
        self._unbatched = {*program.shared_nodes, *sort_ancestors(self.gradients.values(), program.partition.sums)}
        self._constants: dict[int, tuple[Tensor, Tensor]] = {}
        self.get_buffers = lru_cache(maxsize=None)(program.get_buffers)
        self.get_evaluators = lru_cache(maxsize=None)(self._build_evaluators)
        self.get_plan = lru_cache(maxsize=512)(self._build_plan)

    def _build_evaluators(self, device: torch.device) -> tuple[Evaluator, Evaluator]:
        """Return the evaluator for sequences, and the one from sums over sequences to the weights' gradients."""
        return Evaluator(self.program.shared_nodes, device), Evaluator(self._unbatched, device)

    def _build_plan(self, kernel: Kernel, first_sizes: Sizes, batch_size: int, step_count: int) -> LaunchPlan:
        last_sizes, shapes = advance_sizes(first_sizes, step_count - 1), {}
        for location in kernel.locations.values():
            if isinstance(location, TensorLocation) and location.scope != "batch":
                row_counts = [step_count + location.extra_rows] if location.scope == "step" else []
                shapes[location.key] = (batch_size, *row_counts, *_get_stored_shape(location.key, last_sizes))
        layout = kernel.get_layout(last_sizes)
        scalars: dict[Any, int] = {
            **dict(first_sizes),
            **layout.offsets,
            STEP_COUNT: step_count,
            LAST_HISTORY: dict(last_sizes).get(HISTORY, 0),
            SCRATCH_BYTES: layout.scratch_bytes,
        }
        imports = {node: buffer for node, buffer in self.program.imports.items() if buffer in kernel.code.accesses}
        return LaunchPlan(imports, shapes, scalars, layout)

    def move_weight(self, index: int, weight: Tensor, device: torch.device) -> Tensor:
        """Return `weight` on `device`. A constant that the step creates is on the CPU, where the step was traced.

        Its copy is reused while it is equal, since a transfer waits for the device.
        """
        if weight.device == device:
            return weight
        if index not in self._constants or not torch.equal(self._constants[index][0], weight):
            self._constants[index] = weight.detach().clone(), weight.detach().to(device)
        return self._constants[index][1]


@lru_cache(maxsize=4096)
def _evaluate_shape(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluate_size(size, dict(sizes)) for size in shape)


def _get_stored_shape(buffer: Buffer, sizes: Sizes) -> list[int]:
    """Return the shape of `buffer` at `sizes`, with its outer axis first."""
    shape = list(_evaluate_shape(buffer.shape, sizes))
    if buffer.outer_axis:
        shape.insert(0, shape.pop(buffer.outer_axis))
    return shape


class Schedule(NamedTuple):
    sizes: Sizes
    batch_size: int
    segments: list[range]
    training: bool
    recomputes: bool


def advance_sizes(sizes: Sizes, step_count: int) -> Sizes:
    """Return the variables' values `step_count` steps after they are `sizes`."""
    return tuple((name, size + step_count * (name == HISTORY)) for name, size in sizes)


class _SegmentRun:
    """The tensors of consecutive `steps`. After `forward` they are the tape that `backward` needs."""

    def __init__(self, owner: "CudaPass", steps: range) -> None:
        self.kernels, self.program, self.device = owner.kernels, owner.kernels.program, owner.device
        self.batch_size, self.steps = owner.schedule.batch_size, steps
        self.first_sizes = advance_sizes(owner.schedule.sizes, steps.start)
        self.last_sizes = advance_sizes(self.first_sizes, len(steps) - 1)
        self.tensors: dict[Hashable, Tensor] = dict(owner.weight_tensors)
        self.evaluator, self.values, self.range_flag = owner.evaluator, dict(owner.constants), owner.range_flag

    def _evaluate_nodes(self, nodes: Sequence[Node]) -> list[Tensor]:
        return self.evaluator.evaluate_nodes(nodes, self.values)

    def _allocate_tensor(self, buffer: Buffer, *leading_shape: int) -> Tensor:
        shape = (*leading_shape, *_get_stored_shape(buffer, self.last_sizes))
        return self.kernels.allocate(shape, dtype=buffer.dtype, device=self.device)

    def _bind_sequences(self, role: Role, sequences: Mapping[int, Tensor]) -> None:
        for index, buffer in self.kernels.get_buffers(role).items():
            if index in sequences:
                tensor = sequences[index].narrow(1, self.steps.start, len(self.steps)).contiguous()
            else:
                tensor = self._allocate_tensor(buffer, self.batch_size, len(self.steps)).zero_().squeeze(2)
            self.tensors[buffer] = tensor
            self.values[self.program.graph.inputs[role, index]] = tensor.flatten(0, 1).unsqueeze(1)

    def _run_kernel(self, loaded: LoadedKernel | None, exports: Sequence[Node]) -> None:
        """Compute the kernel's imports, allocate its outputs, and launch it."""
        if loaded is None:
            return
        kernel, tensors, allocate = loaded.kernel, self.tensors, self.kernels.allocate
        imports, shapes, scalars, layout = self.kernels.get_plan(
            kernel, self.first_sizes, self.batch_size, len(self.steps)
        )
        for buffer, tensor in zip(imports.values(), self._evaluate_nodes(list(imports)), strict=True):
            tensors[buffer] = tensor.contiguous()
        for buffer, shape in shapes.items():
            if buffer not in tensors:
                tensors[buffer] = allocate(shape, dtype=buffer.dtype, device=self.device)
        if SCRATCH in loaded.parameters:
            tensors[SCRATCH] = allocate((self.batch_size, layout.scratch_bytes), dtype=torch.uint8, device=self.device)
        is_checked = False
        if OUT_OF_RANGE_FLAG in loaded.parameters:
            if (flag := self.range_flag) is None or kernel.is_reversed:
                flag, is_checked = torch.zeros((), dtype=torch.uint8, device=self.device), not kernel.is_reversed
            tensors[OUT_OF_RANGE_FLAG] = flag
        arguments = [scalars[key] if key in scalars else tensors[key].data_ptr() for key in loaded.parameters]
        loaded.launch(arguments, self.batch_size, len(self.steps), layout.shared_bytes)
        tensors.pop(SCRATCH, None)
        if is_checked and tensors[OUT_OF_RANGE_FLAG].item():
            raise OutOfRange
        for node in exports:
            tensor = tensors[self.program.exports[node]]
            self.values[node] = tensor.view(self.batch_size * len(self.steps), *node.shape)  # type: ignore[arg-type]

    def _read_sequences(self, ports: Sequence[Port]) -> list[Tensor]:
        """Return the results `ports`, each (batch, steps, ...)."""
        nodes = {port: self.program.graph.outputs[port] for port in ports}
        external = [port for port in ports if nodes[port] in self.program.partition.external]
        values = dict(zip(external, self._evaluate_nodes([nodes[port] for port in external]), strict=True))
        leading_shape = self.batch_size, len(self.steps)
        return [
            (
                values[port].unflatten(0, leading_shape) if port in values else self.tensors[self.program.ports[port]]
            ).squeeze(2)
            for port in ports
        ]

    def _view_state(self, key: Buffer) -> Tensor:
        """Return the tensor `key`, which has a row for each example, in the shape of a state."""
        tensor = self.tensors[key]
        return (tensor.movedim(1, key.outer_axis + 1) if key.outer_axis else tensor).squeeze(1)

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        """Run this pass's time steps of `inputs` from `state`. Return the outputs and the final state."""
        program = self.program
        self._bind_sequences("input", dict(enumerate(inputs)))
        for index, tensor in enumerate(state):
            if index in program.histories:
                history = program.results["next", index]
                self.tensors[history] = self._allocate_tensor(history, self.batch_size)
                self._view_state(history).narrow(history.outer_axis, 0, tensor.shape[history.outer_axis]).copy_(tensor)
            else:
                self.tensors[program.ports["state", index]] = tensor.contiguous()
        self._run_kernel(self.kernels.forward, program.partition.forward_exports)
        outputs = self._read_sequences([("output", index) for index in self.kernels.get_buffers("output")])
        return outputs, [
            tensor if index in program.unchanged else self._view_state(program.results["next", index])
            for index, tensor in enumerate(state)
        ]

    def backward(
        self, output_gradients: Mapping[int, Tensor], state_gradients: Mapping[int, Tensor], ports: Sequence[Port]
    ) -> tuple[list[Tensor], dict[int, Tensor], dict[Node, Tensor]]:
        """Return the inputs' gradients `ports`, those of the first state, and the sums for those of the weights."""
        program, partition = self.program, self.program.partition
        tape, values = dict(self.tensors), dict(self.values)
        self._bind_sequences("grad_output", output_gradients)
        for index, buffer in self.kernels.get_buffers("grad_next").items():
            if index in state_gradients:
                gradient = state_gradients[index]
                self.tensors[buffer] = (
                    gradient.movedim(buffer.outer_axis, 1) if buffer.outer_axis else gradient
                ).contiguous()
            else:
                self.tensors[buffer] = self._allocate_tensor(buffer, self.batch_size).zero_()
        self._run_kernel(self.kernels.backward, partition.backward_exports)
        first_gradients = {}
        for index in self.kernels.get_buffers("grad_next"):
            gradient = self._view_state(key := program.results["grad_state", index])
            if index in program.histories:
                gradient = gradient.narrow(key.outer_axis, 0, gradient.shape[key.outer_axis] - len(self.steps))
            first_gradients[index] = gradient
        results = self._read_sequences(ports), first_gradients, self._compute_sums()
        self.tensors, self.values = tape, values  # autograd may run the backward pass again
        return results

    def _compute_sums(self) -> dict[Node, Tensor]:
        program, partition = self.program, self.program.partition
        terms = [node for node in partition.sums if node not in program.sums]
        factors = [operand for node in partition.outer_products for operand in node.operands]
        values = dict(zip([*terms, *factors], self._evaluate_nodes([*terms, *factors]), strict=True))
        sums = {node: self.tensors[buffer].sum(0) for node, buffer in program.sums.items()}
        sums |= {node: values[node].sum(0) for node in terms}
        for node in partition.outer_products:
            sums[node] = sum_outer_products(*(values[operand] for operand in node.operands))
        return sums


class CudaPass:
    def __init__(self, kernels: CudaKernels, schedule: Schedule) -> None:
        self.kernels, self.program, self.schedule = kernels, kernels.program, schedule
        self.recomputes = schedule.recomputes
        self._saved: list[_SegmentRun | list[Tensor]] = []
        """For each segment, its run or, if that is recomputed, its first state."""

    def _require_port_type(self, port: Port, tensor: Tensor) -> None:
        step_count, buffer = self.schedule.segments[-1].stop, self.program.ports[port]
        sizes = advance_sizes(self.schedule.sizes, step_count - 1 if port[0] == "grad_next" else 0)
        shape = _evaluate_shape(buffer.shape[1:], sizes)
        leading_shape = [self.schedule.batch_size, *([step_count] if port[0] in ("input", "grad_output") else [])]
        require_type(tensor, (*leading_shape, *shape), buffer.dtype, self.device, port)

    def forward(self, inputs: Tensors, state: Tensors, weights: Tensors) -> list[Tensor]:
        program, self.device = self.program, inputs[0].device
        for index, tensor in enumerate(inputs):
            self._require_port_type(("input", index), tensor)
        for index, tensor in enumerate(state):
            self._require_port_type(("state", index), tensor)
        self.evaluator, self._gradient_evaluator = self.kernels.get_evaluators(self.device)
        self.range_flag = deferred_range_flag.get()
        self._load_weights(weights)
        self._inputs, segment_outputs = inputs if self.recomputes else [], []
        for steps in self.schedule.segments:
            run = _SegmentRun(self, steps)
            if self.schedule.training:
                self._saved.append(list(state) if self.recomputes else run)
            outputs, state = run.forward(inputs, state)
            segment_outputs.append(outputs)
            for index in program.histories if self.recomputes else ():  # earlier histories are prefixes of this one
                axis = program.ports["next", index].outer_axis
                for saved in self._saved:
                    assert isinstance(saved, list)
                    saved[index] = state[index].narrow(axis, 0, saved[index].shape[axis])
        # The results are copies: the caller may change them in place, and the tape must not change.
        return [
            *(torch.cat(parts, 1) for parts in zip(*segment_outputs, strict=True)),
            *(tensor if index in program.unchanged else tensor.clone() for index, tensor in enumerate(state)),
        ]

    def _load_weights(self, weights: Tensors) -> None:
        self._weight_devices = [weight.device for weight in weights]
        self.constants = {
            node: self.kernels.move_weight(index, weights[index], self.device)
            for node, index in self.kernels.weights.items()
        }
        for node, weight in self.constants.items():
            require_type(weight, node.shape, node.dtype, self.device, "a weight")
        self.evaluator.evaluate_nodes(list(self.kernels.precomputed), self.constants)
        self.weight_tensors: dict[Hashable, Tensor] = {
            buffer: self.constants[node].contiguous() for node, buffer in self.kernels.precomputed.items()
        }

    def backward(self, incoming: Mapping[Port, Tensor], ports: Sequence[Port]) -> dict[Port, Tensor]:
        for port, gradient in incoming.items():
            self._require_port_type(port, gradient)
        output_gradients, state_gradients = (
            {index: gradient for (port_role, index), gradient in incoming.items() if port_role == role}
            for role in ("grad_output", "grad_next")
        )
        input_ports, segment_gradients = [port for port in ports if port[0] == "grad_input"], []
        totals: dict[Node, Tensor] = {}
        for steps, saved in zip(reversed(self.schedule.segments), reversed(self._saved), strict=True):
            if isinstance(saved, list):
                (run := _SegmentRun(self, steps)).forward(self._inputs, saved)
            else:
                run = saved
            input_gradients, state_gradients, sums = run.backward(output_gradients, state_gradients, input_ports)
            segment_gradients.append(input_gradients)
            totals = {node: totals[node] + total if totals else total for node, total in sums.items()}
        gradients = {port: state_gradients[port[1]] for port in ports if port[0] == "grad_state"}
        for port, parts in zip(input_ports, zip(*reversed(segment_gradients), strict=True), strict=True):
            gradients[port] = torch.cat(parts, 1)
        values = self.constants | totals
        self._gradient_evaluator.evaluate_nodes(list(self.kernels.gradients.values()), values)
        for index, node in self.kernels.gradients.items():
            device = self._weight_devices[index]
            gradients["grad_weight", index] = values[node].to(device, copy=True, memory_format=torch.contiguous_format)
        return gradients
