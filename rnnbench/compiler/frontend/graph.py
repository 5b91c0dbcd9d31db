"""A traced step: a graph of ATen operations on one example."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from rnnbench.compiler.frontend.sizes import Shape

Tensors = Sequence[Tensor]
Step = Callable[[Tensors, Tensors], tuple[list[Tensor], list[Tensor]]]
"""(inputs, state) -> (outputs, next state). Every tensor has the batch as its first axis, and none is complex."""
Role = Literal[
    "weight", "input", "state", "output", "next", "grad_weight", "grad_input", "grad_state", "grad_output", "grad_next"
]
Port = tuple[Role, int]
"""Identifies an argument or a result of a step by its role and index. `next` is the state after the step."""
VIEWS = {"reshape", "expand", "permute", "slice", "flip"}


@dataclass(eq=False)
class Node:
    op: Any
    """None for an input of the graph."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: Shape = ()
    dtype: torch.dtype | None = None
    """None for an operation with several results."""
    origin: str = ""
    """The name of the operation that the step called, from whose decomposition this node comes."""

    def __post_init__(self) -> None:
        self.name = get_op_name(self.op)
        self.operands: list[Node] = list(find_instances(Node, (self.args, self.kwargs)))


@dataclass
class Graph:
    inputs: dict[Port, Node]
    outputs: dict[Port, Node]
    weights: list[Tensor]
    """Every tensor that the step reads beside its arguments: parameters, buffers and constants."""

    def get_nodes(self, role: Role) -> dict[int, Node]:
        """Return the input or output nodes that have `role`, by port index."""
        return {index: node for (port_role, index), node in (self.inputs | self.outputs).items() if port_role == role}

    def __str__(self) -> str:
        labels = {node: f"{role}{index}" for (role, index), node in self.inputs.items()}
        lines = [f"{label}: {list(node.shape)}" for node, label in labels.items()]
        for index, node in enumerate(sort_ancestors(self.outputs.values(), labels)):
            labels[node] = f"v{index}"
            arguments = ", ".join(
                str(argument).replace("'", "") for argument in map_instances(Node, labels.get, node.args)
            )
            lines.append(f"v{index}: {list(node.shape)} = {node.name}({arguments})")
        return "\n".join([*lines, *(f"{role}{index} = {labels[node]}" for (role, index), node in self.outputs.items())])


def assign_ports(role: Role, items: Iterable[Any]) -> dict[Port, Any]:
    """Return the `items` that are not None, keyed by `role` and their index."""
    return {(role, index): item for index, item in enumerate(items) if item is not None}


def get_op_name(op: Any) -> str:
    """Return the name of `op` without its overload, such as `add` for `aten.add.Tensor`."""
    return "input" if op is None else str(op.__name__).partition(".")[0]


def find_instances(cls: Any, tree: Any) -> Iterator[Any]:
    """Yield each instance of `cls` in `tree`, which may nest lists, tuples and dicts."""
    if isinstance(tree, cls):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from find_instances(cls, item)


def map_instances(cls: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """Return `tree` with `function` applied to each instance of `cls`. Lists become tuples."""
    if isinstance(tree, cls):
        return function(tree)
    if isinstance(tree, list | tuple):
        return tuple([map_instances(cls, function, item) for item in tree])
    if isinstance(tree, dict):
        return {key: map_instances(cls, function, item) for key, item in tree.items()}
    return tree


def sort_ancestors(targets: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Return `targets` and their ancestors in topological order. The search stops at the `known` nodes."""
    order: dict[Node, None] = {}
    worklist = [(node, False) for node in reversed(list(targets))]
    while worklist:
        node, is_expanded = worklist.pop()
        if is_expanded:
            order[node] = None
        elif node not in order and node not in known:
            worklist.append((node, True))
            worklist += [(operand, False) for operand in reversed(node.operands)]
    return list(order)


def interpret_nodes(nodes: Iterable[Node], values: dict[Node, Any]) -> dict[Node, Any]:
    """Run `nodes` in PyTorch, and return `values` with their results added."""
    for node in nodes:
        if len(node.operands) == 1 and node.args[0] is node.operands[0]:  # the common case, in a third of the time
            values[node] = node.op(values[node.args[0]], *node.args[1:], **node.kwargs)
        else:
            args, kwargs = map_instances(Node, values.get, (node.args, node.kwargs))
            values[node] = node.op(*args, **kwargs)
    return values
