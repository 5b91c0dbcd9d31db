"""The primitive operations of every back end. All others are first decomposed into these.

An entry takes the function being built, the node, and the node's arguments with each tensor as a `Value`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rnnbench.compiler.frontend.graph import Node
from rnnbench.compiler.frontend.sizes import Polynomial, Size
from rnnbench.compiler.lowering import elementary, loops, trigonometry
from rnnbench.compiler.lowering.values import (
    DTYPES,
    Combine,
    Function,
    Index,
    Value,
    broadcast_value,
    make_view,
    materialize_value,
    reshape_value,
    slice_value,
)
from rnnbench.compiler.lowering.vectors import Vector, make_constant, require_condition, where

Operation = Callable[..., Value]


def _get_dtype(node: Node) -> torch.dtype:
    assert node.dtype is not None
    return node.dtype


def _promote_dtypes(operands: Sequence[Any]) -> torch.dtype:
    numbers = {float: torch.float32, bool: torch.bool}
    dtypes = [
        operand.dtype if isinstance(operand, Value) else numbers.get(type(operand), torch.int64) for operand in operands
    ]
    return min(dtypes, key=DTYPES.index)


def _apply_pointwise(
    code: Function, node: Node, cost: int, function: Callable[..., Any], operands: Any, dtypes: Any
) -> Value:
    operands = [
        broadcast_value(code, operand, node.shape) if isinstance(operand, Value) else operand for operand in operands
    ]

    def read(code: Function, index: Index) -> Vector:
        vectors = [
            operand.read(code, index).to(dtype) if isinstance(operand, Value) else make_constant(code, operand, dtype)
            for operand, dtype in zip(operands, dtypes, strict=True)
        ]
        result: Vector = function(*vectors)
        return result

    return Value(
        node.shape,
        _get_dtype(node),
        read,
        cost + sum(operand.cost for operand in operands if isinstance(operand, Value)),
    )


def define_pointwise(cost: int, function: Callable[..., Any]) -> Operation:
    """Return an operation of about `cost` instructions that applies `function` to operands of its result's dtype."""
    return lambda code, node, *operands: _apply_pointwise(
        code, node, cost, function, operands, [node.dtype] * len(operands)
    )


def define_comparison(function: Callable[..., Any]) -> Operation:
    return lambda code, node, *operands: _apply_pointwise(
        code, node, 1, function, operands, [_promote_dtypes(operands)] * 2
    )


def define_intrinsic(cost: int, name: str) -> Operation:
    """Return the LLVM intrinsic `name`, a rounding that leaves integers unchanged."""
    return define_pointwise(cost, lambda x: x.call_intrinsic(name) if x.dtype.is_floating_point else x)


def define_libm_function(name: str) -> Operation:
    """Return a call of libm's function `name` for each lane or, on a target without libm, its polynomial."""
    call = define_pointwise(300, lambda x, *others: x.call_intrinsic(name, *others))
    polynomial = define_pointwise(50, getattr(trigonometry, name))
    return lambda code, *arguments: (call if code.has_libm else polynomial)(code, *arguments)


def define_square_root(cost: int, transform: Callable[[Vector], Any]) -> Operation:
    """Return the operation `transform(√x)`.

    PyTorch's kernels for standard deviations and norms each handle overflow differently, so an infinite operand
    inside one of them sends the batch to the eager loop.
    """

    def lower(code: Function, node: Node, operand: Value) -> Value:
        def compute(x: Vector) -> Any:
            if node.origin not in (node.name, "pow"):
                require_condition(x.differs(math.inf))
            return transform(x.call_intrinsic("sqrt"))

        return define_pointwise(cost, compute)(code, node, operand)

    return lower


def _convert_value(code: Function, value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    return Value(value.shape, dtype, lambda code, index: value.read(code, index).to(dtype), value.cost + 1)


def list_reduced_axes(node: Node) -> list[int]:
    """Return the axes of its operand that the reduction `node` reduces, in ascending order."""
    rank, dim = len(node.args[0].shape), node.args[1] if len(node.args) > 1 else None
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    return sorted(axis % rank for axis in dims) if rank else []


def define_reduction(combine: Combine, identity: Callable[[torch.dtype], Any], is_compared: bool = False) -> Operation:
    def lower(code: Function, node: Node, x: Value, *_: Any) -> Value:
        if is_compared and x.cost:  # an element computed twice may round differently, and miss the maximum
            materialize_value(code, x)
        axes = list_reduced_axes(node)
        total = loops.reduce_value(
            code, _convert_value(code, x, _get_dtype(node)), axes, combine, identity(_get_dtype(node))
        )
        return reshape_value(code, total, node.shape)

    return lower


def define_scan(combine: Combine, identity: int) -> Operation:
    return lambda code, node, x, dim: loops.scan_value(
        code, _convert_value(code, x, node.dtype), dim % len(x.shape), combine, identity
    )


def define_scatter(accumulate: bool) -> Operation:
    return lambda code, node, x, dim, index, source: loops.scatter_value(
        code, x, dim % len(x.shape), index, source, accumulate
    )


def _lower_full(code: Function, node: Node, shape: Any, value: Any) -> Value:
    return Value(node.shape, _get_dtype(node), lambda code, _: make_constant(code, value, _get_dtype(node)))


def _lower_arange(code: Function, node: Node, *bounds: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1

    def read(code: Function, index: Index) -> Vector:
        position, scale, shift = (make_constant(code, operand, _get_dtype(node)) for operand in (index[0], step, start))
        number: Vector = position if len(bounds) == 1 else position * scale + shift
        return number

    return Value(node.shape, _get_dtype(node), read)


def _lower_permute(code: Function, node: Node, x: Value, dims: Sequence[int]) -> Value:
    order = [dim % len(dims) for dim in dims]
    if (nonunit_axes := [axis for axis in order if x.shape[axis] != 1]) == sorted(nonunit_axes):
        return reshape_value(code, x, node.shape)
    return make_view(x, node.shape, lambda index: [index[order.index(axis)] for axis in range(len(order))])


def _lower_flip(code: Function, node: Node, x: Value, dims: Sequence[int]) -> Value:
    for axis in (dim % len(x.shape) for dim in dims):
        x = slice_value(x, x.shape, axis, x.shape[axis] - 1, -1)
    return x


def _lower_slice(
    code: Function, node: Node, x: Value, axis: int = 0, start: Size = 0, end: Any = None, step: int = 1
) -> Value:
    return slice_value(x, node.shape, axis, start, step)


def _lower_cat(code: Function, node: Node, parts: Sequence[Value], dim: int = 0) -> Value:
    parts = [_convert_value(code, part, _get_dtype(node)) for part in parts]
    return loops.concatenate_values(code, parts, dim % len(node.shape), node.shape, _get_dtype(node))


def list_bounds(node: Node) -> list[Polynomial]:
    """Return the polynomials that must not be negative for `node` to stay inside its operands' memory."""
    bounds = [size - 1 for size in node.shape]
    if node.name == "slice":
        defaults: list[Any] = [0, 0, None, 1]
        source, axis, start, _, step = [*node.args, *defaults[len(node.args) - 1 :]]
        bounds += [start, source.shape[axis] - 1 - start - (node.shape[axis] - 1) * step]
    if node.name in ("gather", "scatter", "scatter_add"):
        table, dim, index, *source = node.args
        sizes = [
            pair
            for axis, pair in enumerate(zip(table.shape, index.shape, strict=True))
            if axis != dim % len(table.shape)
        ]
        sizes += zip(source[0].shape, index.shape, strict=True) if source else []
        bounds += [size - used for size, used in sizes]
    return [bound for bound in bounds if isinstance(bound, Polynomial)]


OPERATIONS: dict[str, Any] = {
    # Constructors
    "full": _lower_full,
    "arange": _lower_arange,
    # Views
    "reshape": lambda code, node, x, shape: reshape_value(code, x, node.shape),
    "expand": lambda code, node, x, shape: broadcast_value(code, x, node.shape),
    "permute": _lower_permute,
    "slice": _lower_slice,
    "flip": _lower_flip,
    # Arithmetic
    "_to_copy": define_pointwise(1, lambda x: x),
    "add": define_pointwise(1, operator.add),
    "sub": define_pointwise(1, operator.sub),
    "mul": define_pointwise(1, operator.mul),
    "div": define_pointwise(5, operator.truediv),
    "floor_divide": define_pointwise(10, elementary.floor_divide),
    "remainder": define_pointwise(10, elementary.remainder),
    "neg": define_pointwise(1, operator.neg),
    "abs": define_pointwise(1, abs),
    "sign": define_pointwise(3, elementary.sign),
    "sgn": define_pointwise(3, elementary.sign),
    "maximum": define_pointwise(2, elementary.maximum),
    "minimum": define_pointwise(2, elementary.minimum),
    "floor": define_intrinsic(1, "floor"),
    "ceil": define_intrinsic(1, "ceil"),
    "trunc": define_intrinsic(1, "trunc"),
    "round": define_intrinsic(1, "roundeven"),
    # Functions
    "reciprocal": define_pointwise(5, lambda x: 1 / x),
    "sqrt": define_square_root(10, lambda root: root),
    "rsqrt": define_square_root(15, lambda root: 1 / root),
    "hypot": define_pointwise(25, elementary.hypot),
    "pow": define_pointwise(60, elementary.power),
    "exp": define_pointwise(20, elementary.exp),
    "expm1": define_pointwise(30, elementary.expm1),
    "log": define_pointwise(25, elementary.log),
    "log1p": define_pointwise(35, elementary.log1p),
    "sigmoid": define_pointwise(25, elementary.sigmoid),
    "tanh": define_pointwise(35, elementary.tanh),
    "erf": define_pointwise(45, elementary.erf),
    "sin": define_libm_function("sin"),
    "cos": define_libm_function("cos"),
    "tan": define_libm_function("tan"),
    "asin": define_libm_function("asin"),
    "acos": define_libm_function("acos"),
    "atan": define_libm_function("atan"),
    "atan2": define_libm_function("atan2"),
    "sinh": define_libm_function("sinh"),
    "cosh": define_libm_function("cosh"),
    # Logic
    "eq": define_comparison(Vector.equals),
    "ne": define_comparison(Vector.differs),
    "lt": define_comparison(operator.lt),
    "le": define_comparison(operator.le),
    "gt": define_comparison(operator.gt),
    "ge": define_comparison(operator.ge),
    "logical_and": define_pointwise(1, operator.and_),
    "logical_or": define_pointwise(1, operator.or_),
    "logical_xor": define_pointwise(1, operator.xor),
    "logical_not": define_pointwise(1, operator.invert),
    "bitwise_and": define_pointwise(1, operator.and_),
    "bitwise_or": define_pointwise(1, operator.or_),
    "bitwise_xor": define_pointwise(1, operator.xor),
    "bitwise_not": define_pointwise(1, operator.invert),
    "where": lambda code, node, *operands: _apply_pointwise(
        code, node, 1, where, operands, [torch.bool, node.dtype, node.dtype]
    ),
    # Not pointwise
    "sum": define_reduction(operator.add, lambda dtype: 0),
    "prod": define_reduction(operator.mul, lambda dtype: 1),
    "amax": define_reduction(elementary.maximum, lambda dtype: loops.get_extreme_value(dtype, -1), is_compared=True),
    "amin": define_reduction(elementary.minimum, lambda dtype: loops.get_extreme_value(dtype, +1), is_compared=True),
    "cumsum": define_scan(operator.add, 0),
    "cumprod": define_scan(operator.mul, 1),
    "bmm": lambda code, node, left, right: loops.multiply_matrices(code, left, right),
    "cat": _lower_cat,
    "gather": lambda code, node, x, dim, index: loops.gather_value(code, x, dim % len(x.shape), index),
    "scatter": define_scatter(accumulate=False),
    "scatter_add": define_scatter(accumulate=True),
}
IGNORED_KEYWORDS = {"dtype", "layout", "device", "pin_memory", "memory_format", "sparse_grad", "non_blocking"}
"""Keyword arguments whose only effect on the result is in the node's dtype."""
