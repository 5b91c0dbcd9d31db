"""Lower a graph for the CPU: all of it runs in the loop, except the last stage of the weights' gradients."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from rnnbench.compiler.cpu.function import CpuFunction
from rnnbench.compiler.cpu.matrix_nests import MatrixNest, is_large_matrix
from rnnbench.compiler.cpu.packing import choose_panel_width, multiply_packed, pack_weight
from rnnbench.compiler.cpu.rematerialization import exclude_states, select_rematerialized_states
from rnnbench.compiler.frontend.graph import Graph, Node, Port, Role
from rnnbench.compiler.frontend.sizes import Shape, Size, count_elements, estimate_elements, make_variable
from rnnbench.compiler.frontend.weights import find_summed_nodes, is_outer_product
from rnnbench.compiler.lowering.lowerer import Lowerer, Program
from rnnbench.compiler.lowering.operations import list_reduced_axes
from rnnbench.compiler.lowering.values import Buffer, Value, make_view, read_buffer, write_value

FACTOR_COLUMNS = "columns"
"""The variable for the distance between two rows of a factor."""


@dataclass
class CpuProgram(Program):
    forward: CpuFunction
    backward: CpuFunction
    sums: dict[Node, Buffer] = field(default_factory=dict)
    """The nodes that the backward step accumulates in each lane, for the weights' gradients."""
    factors: dict[Node, tuple[Buffer, Buffer]] = field(default_factory=dict)
    """The outer products whose factors it stores instead, each with the summed axis last."""
    instruction_count: Size = 0
    """An estimate for one forward step."""
    rematerialized: list[int] = field(default_factory=list)
    """The indices of the state's tensors that training saves only at checkpoints."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rematerialization = CpuFunction(self.lanes)
        """One step of the `rematerialized` tensors alone, from the values that the forward step saved."""

    @property
    def lanes(self) -> int:
        return self.forward.lanes

    @cached_property
    def saved_buffers(self) -> list[Buffer]:
        """The forward step's temporaries that the backward pass reads."""
        external = {*self.ports.values(), *self.precomputed.values()}
        read_buffers = self.backward.accesses | self.rematerialization.accesses
        common = [key for key in self.forward.accesses if key in read_buffers]
        return [key for key in common if isinstance(key, Buffer) and key not in external]

    @cached_property
    def in_place_ports(self) -> set[Port]:
        """The results that can overwrite the arguments that they replace, so that a large state stays in the cache."""
        recurrences: list[tuple[CpuFunction, Role, Role]] = [
            (self.forward, "state", "next"),
            (self.backward, "grad_next", "grad_state"),
        ]
        return {
            (new, index)
            for code, old, new in recurrences
            for index, buffer in self.get_buffers(new).items()
            if buffer in code.accesses and code.may_overwrite(self.ports[old, index], buffer)
        }


class _CpuLowerer(Lowerer):
    program: CpuProgram

    def __init__(self, program: CpuProgram, code: CpuFunction, values: dict[Node, Value]) -> None:
        super().__init__(program, code, values)
        self._deferred_nests: dict[Shape, MatrixNest] = {}
        self._deferred_sums: set[Node] = set()

    def schedule_nodes(self, nodes: list[Node]) -> Iterator[Node]:
        """Postpone the users of each deferred sum, so that its nest collects every sum and store that is ready."""
        while nodes:
            postponed: dict[Node, None] = {}
            for node in nodes:
                if any(operand in postponed or operand in self._deferred_sums for operand in node.operands):
                    postponed[node] = None
                else:
                    yield node
            for nest in self._deferred_nests.values():
                nest.emit_loops(self.code)
            self._deferred_nests.clear()
            self._deferred_sums.clear()
            nodes = list(postponed)

    def _get_nest(self, shape: Shape) -> MatrixNest:
        return self._deferred_nests.setdefault(shape, MatrixNest(shape))

    def store_output(self, node: Node, buffer: Buffer) -> None:
        if is_large_matrix(node.shape, node.dtype) and buffer.shape == node.shape:
            self._get_nest(node.shape).add_store(self.values[node], buffer)
        else:
            super().store_output(node, buffer)

    def lower_node(self, node: Node) -> Value:
        if self.code is self.program.forward and node.name not in ("reshape", "permute"):
            term_count = node.args[0].shape[2] if node.name == "bmm" else 1
            self.program.instruction_count += count_elements(node.shape) * term_count
        if node.name == "bmm" and (packed := self._add_packed_weight(*node.args)):
            return multiply_packed(self.code, self.values[node.args[0]], packed, node.shape)
        if node.name == "sum" and is_large_matrix(node.args[0].shape, node.dtype):
            terms, axes = self.values[node.args[0]], list_reduced_axes(node)
            if terms.dtype == node.dtype and axes[-1] >= len(terms.shape) - 2:
                self._deferred_sums.add(node)
                return read_buffer(self._get_nest(terms.shape).add_sum(terms, axes), node.shape)
        return super().lower_node(node)

    def _add_packed_weight(self, left: Node, weight: Node) -> Buffer | None:
        is_weight = weight in self.program.shared_nodes and weight.dtype == torch.float32
        if not is_weight or not (width := choose_panel_width(self.code.lanes, left.shape, weight.shape)):
            return None
        heads, inner, columns = weight.shape
        buffer = Buffer(
            (heads, math.ceil(estimate_elements([columns]) / width), inner, width), torch.float32, shared=True
        )
        self.program.precomputed[Node(pack_weight, (weight, width))] = buffer
        return buffer

    def lower_backward(self) -> None:
        program, graph = self.program, self.program.graph
        summed = find_summed_nodes(graph.get_nodes("grad_weight").values(), program.shared_nodes)
        products = [node for node in summed if is_outer_product(node, program.shared_nodes)]
        accumulated = [node for node in summed if node not in products]
        ports = [port for port in graph.outputs if port[0] in ("grad_input", "grad_state")]
        self.lower_outputs(ports, accumulated + [operand for node in products for operand in node.operands])
        for node in accumulated:
            program.sums[node] = Buffer(node.shape, self.values[node].dtype)
            self.store_node(node, program.sums[node], accumulate=True)

        factor_buffers: dict[object, Buffer] = {}

        def store_factor(operand: Value, factor: Value) -> Buffer:
            # Two weights often share a factor, as those of the input and of the state share the gates' gradient.
            key = (operand.buffer, factor.shape) if operand.buffer and factor.shape[2] == 1 else object()
            if key not in factor_buffers:
                factor_buffers[key] = Buffer(factor.shape, factor.dtype, stride=make_variable(FACTOR_COLUMNS))
                write_value(self.code, factor, factor_buffers[key])
            return factor_buffers[key]

        for node in products:
            left, right = (self.values[operand] for operand in node.operands)
            heads, inner, columns = right.shape
            transposed = make_view(right, (heads, columns, inner), lambda index: (index[0], index[2], index[1]))
            program.factors[node] = store_factor(left, left), store_factor(right, transposed)


def lower_graph(graph: Graph, lanes: int) -> CpuProgram:
    program = CpuProgram(graph, CpuFunction(lanes), CpuFunction(lanes))
    forward = _CpuLowerer(program, program.forward, program.read_arguments())
    forward.lower_forward()
    saved_values = forward.select_saved_values()
    _CpuLowerer(program, program.backward, program.read_arguments() | saved_values).lower_backward()
    program.rematerialized = select_rematerialized_states(program, saved_values)
    values = program.read_arguments() | exclude_states(program, saved_values, program.rematerialized)
    _CpuLowerer(program, program.rematerialization, values).lower_outputs(
        [("next", index) for index in program.rematerialized], []
    )
    return program
