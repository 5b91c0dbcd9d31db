"""Rewrite a trace as a functional graph of primitive operations on real numbers, without common subexpressions."""

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor

from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.frontend.complex_numbers import ComplexSplitter, as_real, is_complex_call
from rnnbench.compiler.frontend.decompositions import DECOMPOSITIONS
from rnnbench.compiler.frontend.graph import (
    Graph,
    Node,
    Port,
    find_instances,
    get_op_name,
    interpret_nodes,
    map_instances,
)
from rnnbench.compiler.frontend.recorder import Recorder, make_out_of_place
from rnnbench.compiler.frontend.tracing import Trace
from rnnbench.compiler.torch_internals import decomposition_table, is_mutating

COPIES = {"clone", "alias", "detach", "lift_fresh", "lift_fresh_copy"}
RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze"}
POSSIBLE_IDENTITIES = RESHAPES | {"expand", "slice", "_to_copy"}
"""Operations that are the identity if they keep the shape and the dtype."""


class _Simplifier(Recorder):
    def __init__(self, inputs: dict[Port, Tensor], primitives: Container[str]) -> None:
        super().__init__(inputs)
        self._primitives, self._splitter = primitives, ComplexSplitter()
        self._op_stack: list[Any] = []  # the operations that are being decomposed, outermost first
        self._subexpressions: dict[Any, Node] = {}
        self._views: dict[int, Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._op_stack.append(op)
        try:
            result = self._decompose_op(op, get_op_name(op), args, kwargs or {})
        finally:
            self._op_stack.pop()
        if op.is_view:
            self._views |= {id(tensor): tensor for tensor in find_instances(Tensor, result)}
        return result

    def _decompose_op(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        if not name.endswith("_backward"):  # some have a kernel that differs from their composite form
            with self:
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if is_mutating(op) and name.endswith("_"):  # on a temporary of one of PyTorch's decompositions
            if id(args[0]) in self._views:  # a view is a copy here, so its base would not observe the mutation
                raise Unsupported(f"the compiler has no operation '{get_op_name(self._op_stack[0])}'")
            with self:
                result = make_out_of_place(name)(*args, **kwargs)
            self.bind_tensor(args[0].copy_(result), self.get_node(result))
            return args[0]
        if is_complex_call(name, args, kwargs):
            result = op(*args, **kwargs)
            with self:
                return self._splitter.apply_op(op, args, kwargs, result)
        for rule in self._iter_rules(op, name):
            with self:
                result = rule(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return self._record_primitive(op, name, args, kwargs)

    def _iter_rules(self, op: Any, name: str) -> Iterator[Any]:
        if name in DECOMPOSITIONS:
            yield DECOMPOSITIONS[name]
        if name in self._primitives or name in COPIES or name in RESHAPES or self._op_stack.count(op) > 1:
            return
        if op.namespace == "prims":  # PyTorch's decompositions end in prims, which are implemented with ATen
            yield op.prim_impl
        elif op in decomposition_table:
            yield decomposition_table[op]

    def _record_primitive(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        result, origin = op(*args, **kwargs), get_op_name(self._op_stack[0])
        args, kwargs = map_instances(Tensor, self.get_node, (args, kwargs))
        if not isinstance(result, Tensor):
            self.add_node(op, args, kwargs, result, origin)
            return result
        result = result.clone(memory_format=torch.contiguous_format)  # so that any later view of it is valid
        shape = tuple(result.shape)
        if name in RESHAPES:
            source = args[0].args[0] if args[0].name == "reshape" else args[0]
            op, args = torch.ops.aten.reshape.default, (source, shape)
        if name == "permute" and args[0].name == "permute":
            args = args[0].args[0], tuple(args[0].args[1][dim] for dim in args[1])
        keeps_order = name == "permute" and args[1] == tuple(range(len(shape)))
        keeps_type = name in POSSIBLE_IDENTITIES and (args[0].shape, args[0].dtype) == (shape, result.dtype)
        key = op, repr(map_instances(Node, lambda node: [id(node)], (args, kwargs)))
        if name in COPIES or keeps_order or keeps_type:
            self.bind_tensor(result, args[0])
        elif key in self._subexpressions:
            self.bind_tensor(result, self._subexpressions[key])
        else:
            self._subexpressions[key] = self.add_node(op, args, kwargs, result, origin)
        return result


@torch.no_grad()
def simplify_trace(trace: Trace, primitives: Container[str]) -> Graph:
    """Return `trace` as a graph, decomposed as far as possible into the operations that `primitives` names."""
    copies = {
        port: as_real(tensor.detach()).clone(memory_format=torch.contiguous_format)
        for port, tensor in trace.arguments.items()
    }

    def replay_trace(*tensors: Tensor) -> list[Tensor]:
        values = {
            trace.inputs[port]: torch.view_as_complex(tensor) if trace.arguments[port].is_complex() else tensor
            for port, tensor in zip(copies, tensors, strict=True)
        }
        interpret_nodes(trace.nodes, values)
        return [values[node] for node in trace.outputs.values()]

    with _Simplifier(copies, primitives) as simplifier:
        results = (torch.func.functionalize(replay_trace) if trace.mutates_aliases else replay_trace)(*copies.values())
        outputs = dict(zip(trace.outputs, map(simplifier.get_node, results), strict=True))
    weights = [tensor for (role, _), tensor in trace.arguments.items() if role == "weight"]
    return Graph(simplifier.inputs, outputs, weights + simplifier.weights[len(weights) :])
