"""Split a graph between the kernels and PyTorch.

A product with a weight that is not on a cycle of the recurrence is one large matrix product for all examples and steps.
It leaves the loop together with the nodes that precede it, or with those that follow it.
"""

from collections.abc import Iterable, Sequence

import torch

from rnnbench.compiler.frontend.graph import VIEWS, Graph, Node, Role, find_instances, sort_ancestors
from rnnbench.compiler.frontend.sizes import Polynomial
from rnnbench.compiler.frontend.weights import find_summed_nodes, is_outer_product

RANGE_CHECKED = {"gather", "scatter", "scatter_add", "floor_divide", "remainder"}


class Partition:
    def __init__(self, graph: Graph, shared: set[Node]) -> None:
        self._graph, self._shared = graph, shared
        summed = find_summed_nodes(graph.get_nodes("grad_weight").values(), shared)
        self.outer_products = [node for node in summed if is_outer_product(node, shared)]
        self.sums = [node for node in summed if node not in self.outer_products]
        """The other nodes whose sums over examples and steps determine the weights' gradients."""
        factors = [operand for node in self.outer_products for operand in node.operands]
        self.external = set(self._list_nodes("input", "grad_output"))
        """The nodes that PyTorch computes or receives, for all examples and steps."""
        forward = sort_ancestors(self._list_nodes("state", "output", "next"), shared)
        self._hoist_products(forward, "state", "next")
        known = {*shared, *forward}
        backward = sort_ancestors([*self._list_nodes("grad_input", "grad_state"), *self.sums, *factors], known)
        self._hoist_products(backward, "grad_next", "grad_state")

        hoisted = [node for node in (*forward, *backward) if node in self.external]
        self.imports = [node for node in hoisted if node.op is not None and node.name not in VIEWS]
        """The external nodes that a kernel may load. It applies views to them itself."""
        operands = [*(operand for node in hoisted for operand in node.operands), *factors]
        exports = dict.fromkeys(
            _strip_views(node) for node in operands if node not in self.external and node not in shared
        )
        self.forward_exports = [node for node in exports if node in known]
        self.backward_exports = [node for node in exports if node not in known]
        """The nodes that each kernel stores for PyTorch."""
        self.accumulated = [
            node for node in self.sums if node not in self.external and _strip_views(node) not in exports
        ]
        """The `sums` that the backward kernel accumulates, since PyTorch does not have their terms."""

    def _list_nodes(self, *roles: Role) -> list[Node]:
        return [node for role in roles for node in self._graph.get_nodes(role).values()]

    def _hoist_products(self, nodes: Sequence[Node], old_role: Role, new_role: Role) -> None:
        """Add to `external` among `nodes`, the sorted nodes of the direction that maps `old_role` to `new_role`."""
        other_nodes = {operand for node in nodes for operand in node.operands} - set(nodes)
        recurrent = _find_descendants(self._list_nodes(old_role), nodes)
        carried = set(sort_ancestors(self._list_nodes(new_role), other_nodes))
        for node in nodes:
            if node.name != "bmm" or node.shape[0] != 1 or self._shared.isdisjoint(node.operands):
                continue
            # A gradient that is not carried leaves after the loop, so that the kernel fuses the nodes before it.
            if node not in recurrent and (node in carried or old_role == "state"):
                group = set(sort_ancestors([node], other_nodes))
            else:
                group = set() if node in carried else _find_descendants([node], nodes)
            if all(map(_can_leave_loop, group)):
                self.external |= group
        for node in nodes:
            if node.name in VIEWS and node.operands[0] in self.external and _can_leave_loop(node):
                self.external.add(node)


def _find_descendants(roots: Iterable[Node], sorted_nodes: Iterable[Node]) -> set[Node]:
    descendants = set(roots)
    for node in sorted_nodes:
        if not descendants.isdisjoint(node.operands):
            descendants.add(node)
    return descendants


def _can_leave_loop(node: Node) -> bool:
    """Return whether `node` has static shapes, and its lowering never sets the out-of-range flag."""
    if any(find_instances(Polynomial, (node.shape, node.args, [operand.shape for operand in node.operands]))):
        return False
    is_inside_norm = node.name in ("sqrt", "rsqrt") and node.origin not in (node.name, "pow")
    is_truncation = node.name == "_to_copy" and node.dtype == torch.int64
    return not (node.name in RANGE_CHECKED or is_inside_norm or is_truncation)


def _strip_views(node: Node) -> Node:
    while node.name in ("reshape", "permute", "expand") and _can_leave_loop(node):
        node = node.operands[0]
    return node
