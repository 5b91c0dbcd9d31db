"""Operations that are not pointwise: reductions, matrix products, scans, concatenation, gather and scatter."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate, product
from typing import Any

import torch

from rnnbench.compiler.frontend.sizes import (
    Shape,
    Size,
    count_elements,
    estimate_elements,
    flatten_index,
    make_variable,
)
from rnnbench.compiler.lowering.values import (
    Buffer,
    Combine,
    Function,
    Index,
    Value,
    broadcast_value,
    materialize_value,
    read_buffer,
    replace_axis,
    reshape_value,
    shift_axis,
    write_value,
)
from rnnbench.compiler.lowering.vectors import (
    Vector,
    emit_splat,
    get_vector_type,
    make_constant,
    require_condition,
    where,
)

MAX_UNROLLED_TERMS = 3
"""A reduction or concatenation of at most this many terms is unrolled, and fused like a pointwise operation."""


def get_reduced_shape(value: Value, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(value.shape))


def read_term(code: Function, value: Value, axes: Sequence[int], result_index: Index, term_index: Index) -> Vector:
    """Return the term `term_index` of the element `result_index` of the reduction of `value` over `axes`."""
    index = [term_index[axes.index(axis)] if axis in axes else position for axis, position in enumerate(result_index)]
    return value.read(code, index)


def unroll_reduction(value: Value, axes: Sequence[int], combine: Combine) -> Value:
    term_indices = list(product(*(range(value.shape[axis]) for axis in axes)))  # type: ignore[arg-type]

    def read(code: Function, index: Index) -> Vector:
        return reduce(combine, [read_term(code, value, axes, index, term_index) for term_index in term_indices])

    return Value(get_reduced_shape(value, axes), value.dtype, read, len(term_indices) * (value.cost + 1) - 1)


def reduce_value(
    code: Function, value: Value, axes: Sequence[int], combine: Combine, identity: Any, reads_weight: bool = False
) -> Value:
    """Return `value` reduced over `axes`, which keep a size of 1."""
    term_count = count_elements(value.shape[axis] for axis in axes)
    if isinstance(term_count, int) and 0 < term_count <= MAX_UNROLLED_TERMS:
        return unroll_reduction(value, axes, combine)
    return code.emit_reduction(value, axes, combine, identity, reads_weight)


def sum_products(code: Function, left: Value, right: Value, shape: Shape, axis: int) -> Value:
    """Return the sum over `axis` of the product of `left` and `right`, both broadcast to `shape`."""
    reads_weight = left.shared or right.shared
    left, right = broadcast_value(code, left, shape), broadcast_value(code, right, shape)
    terms = Value(
        shape, left.dtype, lambda code, index: left.read(code, index) * right.read(code, index), left.cost + right.cost
    )
    total = reduce_value(code, terms, [axis], Vector.__add__, 0, reads_weight)
    total.cost += total.buffer is None  # an unrolled sum also pays for the multiplication
    return total


def multiply_matrices(code: Function, left: Value, right: Value) -> Value:
    """(heads, m, k), (heads, k, n) -> (heads, m, n)"""
    (heads, rows, inner), columns = left.shape, right.shape[2]
    for operand, read_count in ((left, columns), (right, rows)):
        if operand.cost and estimate_elements([read_count]) > 1:
            materialize_value(code, operand)
    left, right = (
        reshape_value(code, left, (heads, rows, inner, 1)),
        reshape_value(code, right, (heads, 1, inner, columns)),
    )
    return reshape_value(
        code, sum_products(code, left, right, (heads, rows, inner, columns), 2), (heads, rows, columns)
    )


def scan_value(code: Function, value: Value, axis: int, combine: Combine, identity: Any) -> Value:
    buffer = Buffer(value.shape, value.dtype)

    def emit_row(outer_index: Index) -> None:
        initial = make_constant(code, identity, value.dtype)
        with code.open_loop(value.shape[axis], initial.ir_type, [initial.name]) as loop:
            index = replace_axis(outer_index, axis, loop.index)
            total = combine(Vector(code, loop.carried[0], value.dtype), value.read(code, index))
            buffer.write_element(index, total)
            loop.carried = [total.name]

    code.emit_nest(replace_axis(value.shape, axis, 1), emit_row)
    return read_buffer(buffer)


def concatenate_values(code: Function, parts: Sequence[Value], axis: int, shape: Shape, dtype: torch.dtype) -> Value:
    starts: list[Size] = list(accumulate((part.shape[axis] for part in parts), initial=0))
    is_small = estimate_elements(shape) < code.min_fused_concatenation or estimate_elements(shape[-1:]) < 4
    if len(parts) > MAX_UNROLLED_TERMS or is_small:
        buffer = Buffer(shape, dtype)
        for part, start in zip(parts, starts, strict=False):
            write_value(code, part, buffer, shift_axis(axis, start))
        return read_buffer(buffer)

    def read(code: Function, index: Index, part_index: int = 0) -> Vector:
        """All lanes have the same `index`, so the choice of a part is a scalar branch, which is well predicted."""
        position, end = index[axis], starts[part_index + 1]

        def read_part() -> Vector:
            return parts[part_index].read(code, replace_axis(index, axis, position - starts[part_index]))

        if part_index == len(parts) - 1:
            return read_part()
        if isinstance(distance := position - end, int):
            return read_part() if distance < 0 else read(code, index, part_index + 1)
        in_part = code.emit_pure(f"icmp slt i64 {code.emit_size(position)}, {code.emit_size(end)}")
        register = code.emit_branch(
            in_part,
            get_vector_type(code, dtype),
            lambda: read_part().name,
            lambda: read(code, index, part_index + 1).name,
        )
        return Vector(code, register, dtype)

    return Value(shape, dtype, read, 1 + max(part.cost for part in parts))


class _IndirectAccess:
    """The element of `buffer` at `index`, where each lane has its own `position` along `axis`."""

    def __init__(self, buffer: Buffer, shape: Shape, axis: int, index: Index, position: Vector) -> None:
        self.buffer, self.code = buffer, (code := position.code)
        in_range = (position >= 0) & (position < make_constant(code, shape[axis], torch.int64))
        require_condition(in_range)
        self.position, self.stride = where(in_range, position, 0), count_elements(shape[axis + 1 :])
        self.base = buffer.emit_address(code, flatten_index(replace_axis(index, axis, 0), shape))
        self.first_position = code.emit_pure(f"extractelement {position.ir_type} {self.position.name}, i64 0")
        self.ir_type = f"<{code.lanes} x {buffer.element_type}>"
        self.suffix = f"v{code.lanes}{buffer.element_type.replace('float', 'f32')}.v{code.lanes}p0"
        self.mask = (f"<{code.lanes} x i1>", "splat (i1 1)")

    def emit_dispatch(
        self, ir_type: str | None, if_uniform: Callable[[], str | None], if_divergent: Callable[[], str | None]
    ) -> str:
        """Branch on whether all lanes have the same position. One vector load or store, much cheaper, then suffices."""
        code = self.code
        if code.lanes == 1:
            return if_uniform() or ""
        equal = self.position.equals(emit_splat(code, self.first_position, torch.int64))
        is_uniform = code.emit_pure(
            code.format_call("i1", f"vector.reduce.and.v{code.lanes}i1", (equal.ir_type, equal.name))
        )
        return code.emit_branch(is_uniform, ir_type, if_uniform, if_divergent)

    def emit_uniform_address(self) -> str:
        offset = make_variable(self.first_position) * self.stride
        return self.code.emit_address(self.base, self.buffer.get_ir_type(self.code), offset)

    def _emit_lane_addresses(self) -> tuple[str, str]:
        code = self.code
        offsets = self.position * make_constant(
            code, self.stride * (1 if self.buffer.shared else code.lanes), torch.int64
        )
        if not self.buffer.shared:
            offsets += Vector(code, f"<{', '.join(f'i64 {lane}' for lane in range(code.lanes))}>", torch.int64)
        instruction = f"getelementptr {self.buffer.element_type}, ptr {self.base}, {offsets.ir_type} {offsets.name}"
        return f"<{code.lanes} x ptr>", code.emit_pure(instruction, guarded=True)

    def emit_gather(self) -> Vector:
        arguments = self._emit_lane_addresses(), ("i32", "1"), self.mask, (self.ir_type, "poison")
        register = self.code.emit_pinned(
            self.code.format_call(self.ir_type, f"masked.gather.{self.suffix}", *arguments)
        )
        return Buffer((), self.buffer.dtype).decode_register(self.code, register)

    def emit_scatter(self, vector: Vector, accumulate: bool) -> None:
        vector = self.emit_gather() + vector if accumulate else vector
        arguments = (
            (self.ir_type, self.buffer.encode_vector(vector)),
            self._emit_lane_addresses(),
            ("i32", "1"),
            self.mask,
        )
        self.code.emit_statement(self.code.format_call("void", f"masked.scatter.{self.suffix}", *arguments))


def gather_value(code: Function, source: Value, axis: int, indices: Value) -> Value:
    buffer = materialize_value(code, source)

    def read(code: Function, index: Index) -> Vector:
        access = _IndirectAccess(buffer, source.shape, axis, index, indices.read(code, index))
        register = access.emit_dispatch(
            get_vector_type(code, source.dtype),
            lambda: buffer.load(code, access.emit_uniform_address(), invariant=True).name,
            lambda: access.emit_gather().name,
        )
        return Vector(code, register, source.dtype)

    return Value(indices.shape, source.dtype, read, 10 + indices.cost)


def scatter_value(code: Function, target: Value, axis: int, indices: Value, source: Value, accumulate: bool) -> Value:
    write_value(code, target, buffer := Buffer(target.shape, target.dtype))

    def emit_row(outer_index: Index) -> None:
        code.record_store(buffer, overwrites=True)
        with code.open_loop(indices.shape[axis]) as loop:  # serial, since two positions may be equal
            index = replace_axis(outer_index, axis, loop.index)
            access = _IndirectAccess(buffer, target.shape, axis, index, indices.read(code, index))
            vector = source.read(code, index)
            access.emit_dispatch(
                None,
                lambda: buffer.store(access.emit_uniform_address(), vector, accumulate),
                lambda: access.emit_scatter(vector, accumulate),
            )

    code.emit_nest(replace_axis(indices.shape, axis, 1), emit_row)
    return read_buffer(buffer)


def get_extreme_value(dtype: torch.dtype, sign: int) -> Any:
    """Return the largest value of `dtype` if `sign` is 1, and the smallest if it is -1."""
    if dtype == torch.bool:
        return sign > 0
    if dtype.is_floating_point:
        return sign * math.inf
    return torch.iinfo(dtype).max if sign > 0 else torch.iinfo(dtype).min
