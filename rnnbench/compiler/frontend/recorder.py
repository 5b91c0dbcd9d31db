"""The base of the dispatch modes that build a graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.frontend.graph import Node, Port
from rnnbench.compiler.torch_internals import DispatchMode


def _get_memory_key(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def make_out_of_place(name: str) -> Callable[..., Any]:
    """Return the functional form of the in-place operation `name`."""
    return lambda target, *args, **kwargs: getattr(torch.ops.aten, name[:-1])(target, *args, **kwargs).to(target.dtype)


class Recorder(DispatchMode):
    """Runs operations on real tensors, and maps each tensor to its node."""

    def __init__(self, inputs: dict[Port, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self.inputs: dict[Port, Node] = {}
        self.weights: list[Tensor] = []
        self._bindings: dict[Any, tuple[Node, Tensor]] = {}  # the reference prevents reuse of a tensor's id and address
        for port, tensor in inputs.items():
            self._add_input(port, tensor)

    def _add_input(self, port: Port, tensor: Tensor) -> None:
        self.inputs[port] = self.bind_tensor(tensor, Node(None, shape=tuple(tensor.shape), dtype=tensor.dtype))
        if port[0] == "weight":
            self.weights.append(tensor)

    def bind_tensor(self, tensor: Tensor, node: Node) -> Node:
        self._bindings[id(tensor)] = self._bindings[_get_memory_key(tensor)] = node, tensor
        return node

    def get_node(self, tensor: Tensor) -> Node:
        """Return the node of `tensor`. An unknown leaf tensor becomes a weight."""
        if tensor.layout != torch.strided:
            raise Unsupported(f"it uses a tensor of layout {tensor.layout}; use a dense one")
        if binding := self._bindings.get(id(tensor)):
            return binding[0]
        # Autograd returns a saved tensor as another object on the same memory, but a parameter as itself.
        if not isinstance(tensor, nn.Parameter) and (binding := self._bindings.get(_get_memory_key(tensor))):
            return binding[0]
        if not tensor.is_leaf:
            raise Unsupported("it uses a tensor that was computed outside its step; keep that tensor in the state")
        self._add_input(("weight", len(self.weights)), tensor)
        return self.get_node(tensor)

    def add_node(self, op: Any, args: Any, kwargs: Any, result: Any, origin: str = "") -> Node:
        """Return a new node for `result`. `args` and `kwargs` hold nodes in place of tensors."""
        if isinstance(result, Tensor):
            self.nodes.append(node := Node(op, args, kwargs, tuple(result.shape), result.dtype, origin))
            return self.bind_tensor(result, node)
        self.nodes.append(node := Node(op, args, kwargs, origin=origin))
        for index, item in enumerate(result if isinstance(result, list | tuple) else ()):
            if isinstance(item, Tensor):
                self.add_node(operator.getitem, (node, index), {}, item, origin)
        return node
