"""Lower a graph for CUDA: the part that stays in the loop, and the tensors through which it meets the rest."""

from dataclasses import dataclass, field, replace

import torch

from rnnbench.compiler.cuda.function import CudaFunction
from rnnbench.compiler.cuda.kernel import Kernel
from rnnbench.compiler.cuda.memory import TensorLocation
from rnnbench.compiler.cuda.partition import Partition
from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.frontend.graph import Graph, Node, Port, Role
from rnnbench.compiler.lowering.loops import multiply_matrices
from rnnbench.compiler.lowering.lowerer import Lowerer, Program
from rnnbench.compiler.lowering.values import Buffer, Value, read_buffer, write_value

MAX_NESTS = 1000
"""LLVM and the driver take about a second for each 120 nests."""


@dataclass
class CudaProgram(Program):
    forward: CudaFunction
    backward: CudaFunction
    imports: dict[Node, Buffer] = field(default_factory=dict)
    """The sequences that PyTorch computes for the kernels."""
    exports: dict[Node, Buffer] = field(default_factory=dict)
    """The sequences that the kernels compute for PyTorch."""
    sums: dict[Node, Buffer] = field(default_factory=dict)
    """The nodes that the backward kernel sums over the steps of each example."""
    results: dict[Port, Buffer] = field(default_factory=dict)
    """The keys of the tensors that receive the last state, and the gradient of the first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.partition = Partition(self.graph, self.shared_nodes)
        self.kernels: list[Kernel] = []
        """Forward and backward."""

    def list_ports(self, role: Role, external: bool) -> list[Port]:
        """Return the graph's outputs of `role` that PyTorch computes if `external`, and otherwise the others."""
        nodes = self.graph.get_nodes(role)
        return [(role, index) for index, node in nodes.items() if (node in self.partition.external) == external]

    def read_arguments(self) -> dict[Node, Value]:
        return super().read_arguments() | {node: read_buffer(buffer) for node, buffer in self.imports.items()}


class _CudaLowerer(Lowerer):
    program: CudaProgram
    code: CudaFunction

    def __init__(self, program: CudaProgram, code: CudaFunction, values: dict[Node, Value]) -> None:
        super().__init__(program, code, values)
        self.reductions: list[Node] = []

    def lower_node(self, node: Node) -> Value:
        reduction_count = self.code.reduction_count
        if node.name == "bmm" and (weight := node.args[1]) in self.program.shared_nodes:
            # A contiguous copy of a transposed weight lets adjacent threads read adjacent elements.
            buffer = self.program.precomputed.setdefault(weight, Buffer(weight.shape, weight.dtype, shared=True))
            value = multiply_matrices(self.code, self.values[node.args[0]], read_buffer(buffer))
        else:
            value = super().lower_node(node)
        if self.code.reduction_count > reduction_count:
            self.reductions.append(node)
        return value

    def select_saved_values(self) -> dict[Node, Value]:
        """A stored reshape also holds its operand, which would otherwise be recomputed from many saved values."""
        saved = super().select_saved_values()
        for node, value in list(saved.items()):
            if node.name == "reshape" and value.buffer and self.values.get(source := node.operands[0], value).cost:
                saved.setdefault(source, read_buffer(value.buffer, source.shape))
        return saved

    def export_nodes(self, nodes: list[Node]) -> list[Buffer]:
        """Add `nodes` to the program's exports, and return their buffers."""
        temporaries = {buffer for nest in self.code.nests for buffer in nest.writes} - set(self.program.ports.values())
        for node in nodes:
            value = self.values[node]
            if (buffer := value.buffer) is None or buffer not in temporaries:
                write_value(self.code, value, buffer := Buffer(node.shape, value.dtype))
            self.program.exports[node] = buffer
        return [self.program.exports[node] for node in nodes]


def lower_graph(graph: Graph, thread_count: int, shared_limit: int) -> CudaProgram:
    program = CudaProgram(graph, CudaFunction(thread_count), CudaFunction(thread_count))
    partition = program.partition
    program.imports = {node: Buffer(node.shape, node.dtype or torch.float32) for node in partition.imports}

    forward = _CudaLowerer(program, program.forward, program.read_arguments())
    forward.lower_forward(program.list_ports("output", external=True), partition.forward_exports)
    forward_outputs = [program.ports[port] for port in program.list_ports("output", external=False)]
    forward_outputs += forward.export_nodes(partition.forward_exports)

    # The reader of a reduction combines its partial results, so the result has no buffer until the tape needs one.
    reductions = {
        node: forward.values[node].buffer or Buffer(node.shape, forward.values[node].dtype)
        for node in forward.reductions
    }
    saved = {node: read_buffer(buffer, node.shape) for node, buffer in reductions.items()}
    saved |= forward.select_saved_values()
    backward = _CudaLowerer(program, program.backward, program.read_arguments() | saved)
    gradient_ports = program.list_ports("grad_input", external=False)
    backward.lower_outputs(
        [*gradient_ports, *(port for port in graph.outputs if port[0] == "grad_state")],
        [*partition.backward_exports, *partition.accumulated],
    )
    backward_outputs = [program.ports[port] for port in gradient_ports]
    backward_outputs += backward.export_nodes(partition.backward_exports)
    for node in partition.accumulated:
        program.sums[node] = Buffer(node.shape, backward.values[node].dtype)
        backward.store_node(node, program.sums[node], accumulate=True)
    for node, buffer in reductions.items():
        if buffer in program.backward.accesses and forward.values[node].buffer is None:
            write_value(program.forward, forward.values[node], buffer)

    if (nest_count := max(len(program.forward.nests), len(program.backward.nests))) > MAX_NESTS:
        raise Unsupported(f"its step has {nest_count} loop nests, and a CUDA kernel may have at most {MAX_NESTS}")
    program.kernels = [Kernel(program.forward, is_reversed=False), Kernel(program.backward, is_reversed=True)]
    _connect_sequences(program, forward_outputs, backward_outputs)
    _connect_state(program)
    for kernel in program.kernels:
        kernel.schedule(shared_limit)
    return program


def _connect_sequences(program: CudaProgram, forward_outputs: list[Buffer], backward_outputs: list[Buffer]) -> None:
    """Declare the kernels' inputs and outputs other than the state, including the tape from one to the other."""
    forward, backward = program.kernels
    states = set(program.get_buffers("next").values())
    written = [buffer for nest in program.forward.nests for buffer in nest.buffers if buffer in nest.writes]
    tape = [buffer for buffer in written if buffer in program.backward.accesses and buffer not in states]
    inputs = [*program.get_buffers("input").values(), *program.get_buffers("grad_output").values()]
    for kernel, outputs in ((forward, [*forward_outputs, *tape]), (backward, backward_outputs)):
        for buffer in (*inputs, *program.imports.values(), *(tape if kernel is backward else ())):
            kernel.add_input(buffer, TensorLocation(buffer, "step"))
        for buffer in program.precomputed.values():
            kernel.add_input(buffer, TensorLocation(buffer, "batch"))
        for buffer in dict.fromkeys(outputs):
            kernel.add_output(buffer)
    for buffer in program.sums.values():
        backward.add_accumulator(buffer)


def _connect_state(program: CudaProgram) -> None:
    forward, backward = program.kernels
    for index, old in program.get_buffers("state").items():
        new = program.results["next", index] = program.ports["next", index]
        if index in program.unchanged:
            for kernel in program.kernels:
                kernel.add_input(old, TensorLocation(old, "example"))
        elif index in program.histories:  # each step's history is a prefix of the last
            for kernel in program.kernels:
                kernel.locations[old] = kernel.locations[new] = TensorLocation(new, "example")
        else:
            tape = TensorLocation(replace(old), "step", extra_rows=1)
            backward.add_input(old, tape)
            backward.add_input(new, tape._replace(shift=1))
            is_saved = old in program.backward.accesses or new in program.backward.accesses
            forward.add_recurrence(old, new, new, tape if is_saved else None)
    for index, old in program.get_buffers("grad_next").items():
        result = program.results["grad_state", index] = replace(old)
        backward.add_recurrence(old, program.ports["grad_state", index], result)
