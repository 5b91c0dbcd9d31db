"""Build one graph for every slot count and every length of a history.

The step is traced at a few sizes. If the graphs differ only in integers that are linear in those sizes, the integers
become polynomials. Tracing with PyTorch's symbolic sizes would take seconds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.frontend.graph import Graph, Node, map_instances, sort_ancestors
from rnnbench.compiler.frontend.sizes import Polynomial, Shape, Size, evaluate_size, get_terms, make_variable

Shapes = tuple[tuple[int, ...], ...]
"""The shapes of one example's state, and then of its inputs."""
Pattern = tuple[Shape, ...]
"""`Shapes` in which some sizes are polynomials."""
Bindings = Mapping[str, int]
"""A value for each variable of a pattern."""
HISTORY = "history"
"""The variable for the length of the tensors that gain a row at each step."""
TRACED_HISTORIES = (5, 11, 19)
"""They are short, since a history may stop growing, as a sliding window does."""
TRACED_SIZES = (67, 73, 83)
"""Primes, so that no other axis is likely to have the same size."""


class NotLinear(Unsupported):
    def __init__(self) -> None:
        super().__init__("its graph changes with the length of its state")


def infer_pattern(examples: Sequence[Shapes], growing_axes: Mapping[int, int]) -> Pattern:
    """Return the last of `examples`, with variables for `growing_axes` and for the sizes that differ between them."""
    variables: dict[str, list[int]] = {}

    def infer_size(observed: list[int]) -> Size:
        if len(set(observed)) == 1:
            return observed[0]
        for name, values in variables.items():
            slope = (max(observed) - min(observed)) // (max(values) - min(values))
            if slope and len({size - slope * value for size, value in zip(observed, values, strict=True)}) == 1:
                return slope * make_variable(name) + (observed[0] - slope * values[0])
        variables[name := f"size{len(variables)}"] = observed
        return make_variable(name)

    min_history = min((examples[-1][index][axis] for index, axis in growing_axes.items()), default=0)
    return tuple(
        tuple(
            make_variable(HISTORY) + (size - min_history)
            if growing_axes.get(index) == axis
            else infer_size([example[index][axis] for example in examples])
            for axis, size in enumerate(shape)
        )
        for index, shape in enumerate(examples[-1])
    )


def find_growing_axis(shape: Shape) -> int | None:
    return next((axis for axis, size in enumerate(shape) if (HISTORY,) in get_terms(size)), None)


def list_variables(pattern: Pattern) -> list[str]:
    return sorted({name for shape in pattern for size in shape for names in get_terms(size) for name in names})


def evaluate_pattern(pattern: Pattern, bindings: Bindings) -> Shapes:
    return tuple(tuple(evaluate_size(size, bindings) for size in shape) for shape in pattern)


def match_pattern(pattern: Pattern, shapes: Shapes) -> dict[str, int]:
    """Return the bindings at which `pattern` equals `shapes`. Raise Unsupported if there are none."""
    values = {size: value for pair in zip(pattern, shapes, strict=True) for size, value in zip(*pair, strict=True)}
    bindings = {name: values[make_variable(name)] for name in list_variables(pattern)}
    if evaluate_pattern(pattern, bindings) != shapes:
        raise Unsupported(f"the shapes {shapes} of its state and inputs do not match the traced pattern {pattern}")
    return bindings


def _list_traced_points(pattern: Pattern) -> list[dict[str, int]]:
    """Return a base point, that point with each variable changed in turn, and one with all changed, as a check."""
    candidates = {
        name: TRACED_HISTORIES if name == HISTORY else [size + 30 * index for size in TRACED_SIZES]
        for index, name in enumerate(list_variables(pattern))
    }
    first, last = ({name: sizes[end] for name, sizes in candidates.items()} for end in (0, -1))
    return [first, *(first | {name: sizes[1]} for name, sizes in candidates.items()), last]


def generalize_graph(build_graph: Callable[[Shapes], Graph], pattern: Pattern) -> Graph:
    """Return one graph for all the shapes that match `pattern`. `build_graph` returns the graph at fixed shapes."""
    if not list_variables(pattern):
        return build_graph(evaluate_pattern(pattern, {}))
    points = _list_traced_points(pattern)
    return _merge_graphs([build_graph(evaluate_pattern(pattern, point)) for point in points], points)


class ShapeGuard:
    """Checks that the generalized graph is valid at other sizes than the traced ones.

    It may not be: `min(size, 100)` is linear at the traced sizes, and `length % 16 == 0` holds at none of them.
    """

    def __init__(self, trace_signature: Callable[[Shapes], Any], pattern: Pattern) -> None:
        self._pattern, points = pattern, _list_traced_points(pattern)
        self._signature = _merge_trees(
            [trace_signature(evaluate_pattern(pattern, point)) for point in points], points, {}
        )
        self._valid_shapes: set[Shapes] = set()

    def require_valid(self, trace_signature: Callable[[Shapes], Any], shapes: Shapes) -> None:
        if shapes not in self._valid_shapes:
            bindings = match_pattern(self._pattern, shapes)
            expected = map_instances(Polynomial, lambda size: evaluate_size(size, bindings), self._signature)
            if trace_signature(shapes) != expected:
                raise NotLinear
            self._valid_shapes.add(shapes)


def _fit_polynomial(observed: Sequence[Any], points: Sequence[Bindings]) -> Size:
    size: Size = int(observed[0])
    for name, value, point in zip(points[0], observed[1:], points[1:], strict=False):
        slope = int(value - observed[0]) // (point[name] - points[0][name])
        size = size + slope * (make_variable(name) - points[0][name])
    if any(evaluate_size(size, point) != value for value, point in zip(observed, points, strict=True)):
        raise NotLinear
    return size


def _merge_trees(trees: Sequence[Any], points: Sequence[Bindings], merged: Mapping[tuple[Node, ...], Node]) -> Any:
    """Return one tree with polynomials for the numbers that differ between `trees`, which were traced at `points`."""
    first = trees[0]
    if any(type(tree) is not type(first) for tree in trees):
        raise NotLinear
    if isinstance(first, Node) and tuple(trees) in merged:
        return merged[tuple(trees)]
    if isinstance(first, tuple) and all(len(tree) == len(first) for tree in trees):
        return tuple(_merge_trees(children, points, merged) for children in zip(*trees, strict=True))
    if isinstance(first, dict) and all(tree.keys() == first.keys() for tree in trees):
        return {key: _merge_trees([tree[key] for tree in trees], points, merged) for key in first}
    if not isinstance(first, Node) and all(tree == first or tree != tree for tree in trees):
        return first
    if type(first) in (int, float):
        return _fit_polynomial(trees, points)
    raise NotLinear


def _merge_graphs(graphs: Sequence[Graph], points: Sequence[Bindings]) -> Graph:
    merged: dict[tuple[Node, ...], Node] = {}
    orders = [sort_ancestors([*graph.inputs.values(), *graph.outputs.values()]) for graph in graphs]
    for nodes in zip(*orders, strict=False):
        fields = _merge_trees(
            [(node.op, node.args, node.kwargs, node.shape, node.dtype) for node in nodes], points, merged
        )
        merged[nodes] = Node(*fields, origin=nodes[0].origin)  # type: ignore[misc]
    inputs, outputs = _merge_trees([(graph.inputs, graph.outputs) for graph in graphs], points, merged)
    for first, *others in zip(*(graph.weights for graph in graphs), strict=True):
        if not all(other is first or torch.equal(other, first) for other in others):
            raise NotLinear
    return Graph(inputs, outputs, graphs[0].weights)
