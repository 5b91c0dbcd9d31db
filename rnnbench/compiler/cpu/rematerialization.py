"""Select the matrix states that training saves only at checkpoints, and recomputes between them from saved vectors.

An update such as S' = a S + k vᵀ is cheaper to repeat in the cache than S is to write to memory and read back.
"""

from collections.abc import Iterable

from rnnbench.compiler.cpu.matrix_nests import is_large_matrix
from rnnbench.compiler.frontend.graph import VIEWS, Node, sort_ancestors
from rnnbench.compiler.lowering.lowerer import Program
from rnnbench.compiler.lowering.values import Value

CHECKPOINT_INTERVAL = 8
"""The steps between two checkpoints. It is a power of two, so that a mask computes their addresses."""
CHEAP_OPERATIONS = VIEWS | {"input", "add", "sub", "mul", "neg"}


def exclude_states(program: Program, values: dict[Node, Value], indices: Iterable[int]) -> dict[Node, Value]:
    """Return `values` without those that are stored in the tensors `indices` of the state or of the next state."""
    buffers = {program.ports[role, index] for index in indices for role in ("state", "next")}
    return {node: value for node, value in values.items() if value.buffer not in buffers}


def select_rematerialized_states(program: Program, saved_values: dict[Node, Value]) -> list[int]:
    """Return the indices of the states to rematerialize. `saved_values` are the forward step's stored results."""
    graph, ports, forward = program.graph, program.ports, program.forward
    saved_vectors = {node for node in saved_values if not is_large_matrix(node.shape, node.dtype)}

    def has_cheap_update(index: int) -> bool:
        nodes = sort_ancestors([graph.outputs["next", index]], saved_vectors | program.shared_nodes)
        return all(node.name in CHEAP_OPERATIONS for node in nodes if is_large_matrix(node.shape, node.dtype))

    def is_compared(index: int) -> bool:
        """A recomputed state may round differently, and the gradient of `amax` then finds no element equal to it."""
        known = exclude_states(program, saved_values, [index])
        comparisons = [node for node in sort_ancestors(graph.outputs.values(), known) if node.name == "eq"]
        return any(node in saved_values for node in sort_ancestors(comparisons, known))

    return [
        index
        for index, gradient in graph.get_nodes("grad_next").items()
        if is_large_matrix(gradient.shape, gradient.dtype)
        and ports["next", index] in forward.accesses
        and forward.may_overwrite(ports["state", index], ports["next", index])
        and has_cheap_update(index)
        and not is_compared(index)
    ]
