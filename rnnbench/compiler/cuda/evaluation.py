"""Compute in PyTorch the nodes that are outside the kernels.

A node that varies by example and step gets one leading axis for both. Each node's function is built once, and the
common operations avoid `torch.vmap`, whose overhead would exceed the kernels' time.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnbench.compiler.frontend.graph import Node, map_instances, sort_ancestors

NodeFunction = Callable[..., Tensor]
"""The values of a node's operands -> its value."""


class Evaluator:
    """Evaluates nodes on `device`. The values of the `shared` nodes have no leading axis."""

    def __init__(self, shared: Container[Node], device: torch.device) -> None:
        self._shared, self._device = shared, device
        self._functions: dict[Node, NodeFunction] = {}

    def evaluate_nodes(self, targets: Sequence[Node], values: dict[Node, Any]) -> list[Tensor]:
        """Return `targets`, and add them and their missing ancestors to `values`."""
        for node in sort_ancestors(targets, values):
            if (function := self._functions.get(node)) is None:
                function = self._functions[node] = self._build_function(node)
            values[node] = function(*[values[operand] for operand in node.operands])
        return [values[node] for node in targets]

    def _build_function(self, node: Node) -> NodeFunction:
        function = _bind_arguments(node, self._device)
        if node in self._shared:
            return function
        is_batched = [operand not in self._shared for operand in node.operands]
        if node.name in BATCHING_RULES and (batched := BATCHING_RULES[node.name](node, is_batched)):
            return batched
        if torch.Tag.pointwise in node.op.tags:
            return _batch_pointwise(node, is_batched, function)
        mapped: NodeFunction = torch.vmap(function, tuple(0 if flag else None for flag in is_batched))
        return mapped


def _bind_arguments(node: Node, device: torch.device) -> NodeFunction:
    """Return the operation of `node` as a function of its operands alone."""
    kwargs = node.kwargs | ({"device": device} if "device" in node.kwargs or not node.operands else {})
    operand_count = len(node.operands)
    if list(node.args[:operand_count]) == node.operands:
        return lambda *operands: node.op(*operands, *node.args[operand_count:], **kwargs)

    def call_op(*operands: Tensor) -> Any:
        values = dict(zip(node.operands, operands, strict=True))
        args, bound_kwargs = map_instances(Node, values.get, (node.args, kwargs))
        return node.op(*args, **bound_kwargs)

    return call_op


def _align_rank(tensor: Tensor, rank: int) -> Tensor:
    """Insert axes of size 1 after the leading axis of `tensor`, so that `rank` axes follow it."""
    return tensor if tensor.dim() == rank + 1 else tensor[(slice(None), *[None] * (rank + 1 - tensor.dim()))]


def _batch_pointwise(node: Node, is_batched: Sequence[bool], function: NodeFunction) -> NodeFunction:
    rank = len(node.shape)
    return lambda *operands: function(
        *[_align_rank(operand, rank) if flag else operand for operand, flag in zip(operands, is_batched, strict=True)]
    )


def _shift_axes(node: Node, axes: Iterable[int]) -> list[int]:
    return [axis % len(node.operands[0].shape) + 1 for axis in axes]


def _batch_reshape(node: Node, _: Sequence[bool]) -> NodeFunction:
    return lambda x: x.reshape(x.shape[0], *node.shape)


def _batch_expand(node: Node, _: Sequence[bool]) -> NodeFunction:
    shape: Any = node.shape  # it is static outside the kernels
    return lambda x: _align_rank(x, len(shape)).expand(-1, *shape)


def _batch_permute(node: Node, _: Sequence[bool]) -> NodeFunction:
    axes = [0, *_shift_axes(node, node.args[1])]
    return lambda x: x.permute(axes)


def _batch_slice(node: Node, _: Sequence[bool]) -> NodeFunction:
    (axis,) = _shift_axes(node, node.args[1:2] or [0])
    return lambda x: node.op(x, axis, *node.args[2:])


def _batch_sum(node: Node, _: Sequence[bool]) -> NodeFunction | None:
    if len(node.args) < 2 or not node.args[1] or not node.operands[0].shape:
        return None
    axes = _shift_axes(node, node.args[1])
    return lambda x: node.op(x, axes, *node.args[2:], **node.kwargs)


def _batch_cat(node: Node, is_batched: Sequence[bool]) -> NodeFunction | None:
    axis = (node.args[1] if len(node.args) > 1 else 0) % len(node.shape) + 1
    return (lambda *parts: torch.cat(parts, axis)) if all(is_batched) else None


def _batch_bmm(node: Node, is_batched: Sequence[bool]) -> NodeFunction:
    """A product with a single weight matrix is one `mm`. Broadcasting would repeat the weight for each example."""

    def multiply_rows(rows: Tensor, weight: Tensor) -> Tensor:
        return torch.mm(rows.flatten(0, 2), weight[0]).view(*rows.shape[:3], weight.shape[2])

    if all(is_batched):
        return torch.matmul
    if node.shape[0] != 1:
        equation = "nhik,hkj->nhij" if is_batched[0] else "hik,nhkj->nhij"
        return lambda left, right: torch.einsum(equation, left, right)
    return multiply_rows if is_batched[0] else lambda weight, columns: multiply_rows(columns.mT, weight.mT).mT


BATCHING_RULES: dict[str, Callable[[Node, Sequence[bool]], NodeFunction | None]] = {
    "reshape": _batch_reshape,
    "expand": _batch_expand,
    "permute": _batch_permute,
    "slice": _batch_slice,
    "sum": _batch_sum,
    "cat": _batch_cat,
    "bmm": _batch_bmm,
}
"""(node, whether each operand has the leading axis) -> the node's function, or None to use `torch.vmap`."""


def sum_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Return the sum of `left @ right` over the leading axis: (n, heads, i, k), (n, heads, k, j) -> (heads, i, j)."""
    return torch.bmm(left.permute(1, 2, 0, 3).flatten(2), right.transpose(0, 1).flatten(1, 2))
