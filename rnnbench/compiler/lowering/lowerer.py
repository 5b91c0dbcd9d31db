"""Lower the nodes of a graph into one function, deciding which values are stored and which are fused."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.frontend.dynamic_shapes import find_growing_axis
from rnnbench.compiler.frontend.graph import Graph, Node, Port, Role, map_instances, sort_ancestors
from rnnbench.compiler.frontend.sizes import Polynomial, estimate_elements, evaluate_size
from rnnbench.compiler.frontend.weights import find_shared_nodes, is_precomputed
from rnnbench.compiler.lowering.operations import IGNORED_KEYWORDS, OPERATIONS, list_bounds
from rnnbench.compiler.lowering.values import (
    DTYPES,
    Buffer,
    Function,
    Value,
    materialize_value,
    read_buffer,
    reshape_value,
    shift_axis,
    write_value,
)

MAX_CHEAP_ELEMENTS = 512
"""The element count up to which storing a tensor is cheap, since it stays in the fastest memory."""


@dataclass
class Program:
    """A lowered step: its two functions and their buffers. A back end adds how it sums the weights' gradients."""

    graph: Graph
    forward: Function
    backward: Function
    precomputed: dict[Node, Buffer] = field(default_factory=dict)
    unchanged: set[int] = field(default_factory=set)
    """The indices of the state's tensors that the step returns as they are."""
    histories: set[int] = field(default_factory=set)
    """The indices of those to which it appends. It writes only the new row."""
    bounds: set[Polynomial] = field(default_factory=set)
    """Polynomials that must not be negative for every access to be inside its buffer."""

    def __post_init__(self) -> None:
        self.shared_nodes = find_shared_nodes(self.graph)
        self.ports: dict[Port, Buffer] = {
            port: Buffer(node.shape, node.dtype, outer_axis=find_growing_axis(node.shape) or 0)  # type: ignore[arg-type]
            for port, node in (self.graph.inputs | self.graph.outputs).items()
            if port[0] not in ("weight", "grad_weight")
        }

    def get_buffers(self, role: Role) -> dict[int, Buffer]:
        return {index: buffer for (port_role, index), buffer in self.ports.items() if port_role == role}

    def read_arguments(self) -> dict[Node, Value]:
        """Return a value for each input of the graph that is not a weight."""
        return {node: read_buffer(self.ports[port]) for port, node in self.graph.inputs.items() if port[0] != "weight"}

    def require_bounds(self, sizes: Mapping[str, int]) -> None:
        for bound in self.bounds:
            if evaluate_size(bound, sizes) < 0:
                raise Unsupported(f"the traced graph is invalid at state sizes {sizes}: guard `{bound} >= 0` failed")

    def format_loops(self) -> str:
        """Return one line for each loop nest, with the buffers that it reads or writes."""
        labels: dict[Any, str] = {buffer: f"{role}{index}" for (role, index), buffer in self.ports.items()}
        lines = []
        for name, function in (("forward", self.forward), ("backward", self.backward)):
            nests: dict[int, list[str]] = {}
            buffer: Any
            for buffer, accesses in function.accesses.items():
                label = labels.setdefault(buffer, f"{'shared' if buffer.shared else 'temporary'}{len(labels)}")
                for nest in accesses:
                    nests.setdefault(nest, []).append(f"{label}{list(buffer.shape)}")
            lines += [f"{name} nest {nest}: {', '.join(buffers)}" for nest, buffers in sorted(nests.items())]
        return "\n".join(lines)


class Lowerer:
    """Emits nodes of `program` into `code`. `values` holds those that are already available."""

    def __init__(self, program: Program, code: Function, values: dict[Node, Value]) -> None:
        self.program, self.code, self.values = program, code, values
        self.fusible: set[Node] = set()
        """The nodes that need no buffer, although they may have been stored for speed."""

    def lower_nodes(self, targets: list[Node], output_buffers: Mapping[Node, Buffer]) -> None:
        """Add `targets` to `values`. A node in `output_buffers` is computed directly into its buffer if possible."""
        for node in sort_ancestors(targets, self.values):
            if node in self.program.shared_nodes and is_precomputed(node) and node.dtype in DTYPES:
                buffer = self.program.precomputed.setdefault(node, Buffer(node.shape, node.dtype, shared=True))
                self.values[node] = read_buffer(buffer)
        nodes = sort_ancestors(targets, self.values)
        use_counts = Counter([*targets, *(operand for node in nodes for operand in node.operands)])
        for node in self.schedule_nodes(nodes):
            self._require_supported(node)
            self.program.bounds.update(list_bounds(node))
            value = self.values[node] = self.lower_node(node)
            if value.buffer is None:
                self.fusible.add(node)
            if node in output_buffers and value.buffer is None:
                self.store_output(node, output_buffers[node])
            elif use_counts[node] > 1 and value.cost > (8 if estimate_elements(node.shape) > MAX_CHEAP_ELEMENTS else 3):
                materialize_value(self.code, value)

    def schedule_nodes(self, nodes: list[Node]) -> Iterable[Node]:
        """Return `nodes`, which are in topological order, in the order in which to lower them."""
        return nodes

    def store_output(self, node: Node, buffer: Buffer) -> None:
        """Compute `node` directly into `buffer`, from which its users then read it."""
        self.values[node] = self.store_node(node, buffer)

    def _require_supported(self, node: Node) -> None:
        keywords = {key for key, value in node.kwargs.items() if value is not None} - IGNORED_KEYWORDS
        if node.name not in OPERATIONS or keywords - {"alpha"}:
            raise Unsupported(f"the compiler has no operation '{node.origin}'")
        if node.dtype not in DTYPES:
            raise Unsupported(
                f"{node.origin} computes in {node.dtype}, and the compiler supports float32, int64 and bool"
            )

    def lower_node(self, node: Node) -> Value:
        value: Value = OPERATIONS[node.name](self.code, node, *map_instances(Node, self.values.get, node.args))
        return value

    def store_node(self, node: Node, buffer: Buffer, accumulate: bool = False) -> Value:
        value = self.values[node]
        if value.buffer is not buffer:
            write_value(self.code, reshape_value(self.code, value, buffer.shape), buffer, accumulate=accumulate)
        return read_buffer(buffer)

    def lower_outputs(self, ports: Iterable[Port], extra_nodes: list[Node]) -> None:
        """Compute the graph's outputs `ports` into their buffers, and add `extra_nodes` to `values`."""
        buffers = self.program.ports
        results = {port: self.program.graph.outputs[port] for port in ports}
        output_buffers = {node: buffers[port] for port, node in results.items()}
        self.lower_nodes([*results.values(), *extra_nodes], output_buffers)
        for port, node in results.items():
            if node not in self.fusible or output_buffers[node] is not buffers[port]:
                self.store_node(node, buffers[port])

    def lower_forward(self, skipped_ports: Iterable[Port] = (), extra_nodes: Iterable[Node] = ()) -> None:
        """Compute the outputs and the next state, except `skipped_ports`, and add `extra_nodes` to `values`."""
        program, graph, new_rows = self.program, self.program.graph, {}
        for index, new in graph.get_nodes("next").items():
            old = graph.inputs["state", index]
            if new is old:
                program.unchanged.add(index)
            elif (axis := find_growing_axis(old.shape)) is not None:
                program.histories.add(index)
                new_rows[index] = _get_appended_row(new, old, axis), axis
            elif (new.shape, new.dtype) != (old.shape, old.dtype):
                raise Unsupported(
                    f"its state changes from {old.dtype} {old.shape} to {new.dtype} {new.shape} in a step"
                )
        skipped = [*skipped_ports, *(("next", index) for index in program.unchanged | program.histories)]
        ports = [port for port in graph.outputs if port[0] in ("next", "output") and port not in skipped]
        self.lower_outputs(ports, [*(row for row, _ in new_rows.values()), *extra_nodes])
        for index, (row, axis) in new_rows.items():
            history = program.ports["next", index]
            write_value(self.code, self.values[row], history, shift_axis(axis, history.shape[axis] - 1))
            self.values[graph.outputs["next", index]] = read_buffer(history)

    def select_saved_values(self) -> dict[Node, Value]:
        """Return the stored values for the backward step to read. It recomputes large ones that can be fused."""
        port_buffers = set(self.program.ports.values())
        return {
            node: value
            for node, value in self.values.items()
            if value.buffer
            and (
                value.buffer in port_buffers
                or node not in self.fusible
                or estimate_elements(node.shape) <= MAX_CHEAP_ELEMENTS
            )
        }


def _get_appended_row(new: Node, old: Node, axis: int) -> Node:
    parts: Any = new.args[0] if new.name == "cat" else ()
    if len(parts) != 2 or parts[0] is not old or parts[1].shape[axis] != 1 or parts[1].dtype != old.dtype:
        raise Unsupported("its state grows, and not by appending one row with torch.cat")
    row: Node = parts[1]
    return row
