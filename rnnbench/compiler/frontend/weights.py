"""Find what can leave the loop: functions of the weights alone, and the linear part of the weights' gradients."""

from collections.abc import Iterable

from rnnbench.compiler.frontend.graph import VIEWS, Graph, Node, find_instances, sort_ancestors
from rnnbench.compiler.frontend.sizes import Polynomial, estimate_elements, is_static

ADDITIVE = VIEWS | {"neg", "sum", "add", "sub", "cat"}


def find_shared_nodes(graph: Graph) -> set[Node]:
    """Return the nodes of `graph` whose value is the same for every example, step and size."""
    shared = set(graph.get_nodes("weight").values())
    for node in sort_ancestors(graph.outputs.values()):
        is_dynamic = any(find_instances(Polynomial, (node.shape, node.args)))
        if node.op is not None and not is_dynamic and all(operand in shared for operand in node.operands):
            shared.add(node)
    return shared


def is_precomputed(node: Node) -> bool:
    """Return whether PyTorch computes the shared `node` before the loop. Views and constants are free inside it."""
    return node.name not in VIEWS and node.name not in ("full", "arange")


def is_outer_product(node: Node, shared: set[Node]) -> bool:
    """Return whether the sum of `node` over steps and examples is one matrix product of its stored operands."""
    return node.name == "bmm" and all(operand not in shared and is_static(operand.shape) for operand in node.operands)


def _is_linear(node: Node, shared: set[Node]) -> bool:
    """Return whether `node` can be applied once, to the sums of its operands over steps and examples."""
    varying = [operand for operand in node.operands if operand not in shared]
    if any(find_instances(Polynomial, (node.shape, node.args, [operand.shape for operand in varying]))):
        return False
    element_count = estimate_elements(node.shape)
    if any(estimate_elements(operand.shape) > element_count or operand.dtype != node.dtype for operand in varying):
        return False
    if node.name in ("mul", "bmm", "div"):
        return len(varying) == 1 and (node.name != "div" or varying[0] is node.args[0])
    has_no_offset = all(
        operand.name == "full" and operand.args[1] == 0 for operand in node.operands if operand in shared
    )
    return node.name in ADDITIVE and has_no_offset and (node.name not in ("add", "sub") or len(node.operands) == 2)


def find_summed_nodes(gradients: Iterable[Node], shared: set[Node]) -> list[Node]:
    """Return the nodes from whose sums over steps and examples `gradients` follow by linear operations alone."""
    summed: dict[Node, None] = {}
    worklist = list(gradients)
    while worklist:
        node = worklist.pop()
        if node not in shared and _is_linear(node, shared):
            worklist += [operand for operand in node.operands if operand not in shared]
        else:
            summed[node] = None
    return list(summed)
