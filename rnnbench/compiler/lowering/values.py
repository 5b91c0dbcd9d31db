"""A tensor as a function from an index to a vector, so that a chain of operations fuses into the loop that reads it."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rnnbench.compiler.errors import Unsupported
from rnnbench.compiler.frontend.sizes import Shape, Size, count_elements, estimate_elements, flatten_index
from rnnbench.compiler.lowering.ir import IRBuilder
from rnnbench.compiler.lowering.vectors import ELEMENT_TYPES, Vector, emit_splat

Index = Sequence[Size]
Combine = Callable[[Vector, Vector], Any]
DTYPES = (torch.float32, torch.int64, torch.bool)


@dataclass(eq=False)
class Buffer:
    """The memory of a tensor: a vector for each element or, if it is `shared` by all examples, a scalar."""

    shape: Shape
    dtype: torch.dtype
    shared: bool = False
    outer_axis: int = 0
    """The axis that is outermost in memory. For a history it is time, so that appending moves nothing."""
    stride: Size = 1

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise Unsupported(f"it computes in {self.dtype}, and the compiler supports float32, int64 and bool")
        self.element_type = "i8" if self.dtype == torch.bool else ELEMENT_TYPES[self.dtype]

    def get_ir_type(self, code: IRBuilder) -> str:
        return self.element_type if self.shared else f"<{code.lanes} x {self.element_type}>"

    def compute_offset(self, index: Index) -> Size:
        order = sorted(range(len(self.shape)), key=lambda axis: axis != self.outer_axis)
        return flatten_index([index[axis] for axis in order], [self.shape[axis] for axis in order]) * self.stride

    def emit_address(self, code: IRBuilder, offset: Size) -> str:
        return code.emit_element_address(self, self.get_ir_type(code), offset)

    def load(self, code: IRBuilder, address: str, invariant: bool = False) -> Vector:
        """Return the vector at `address`. The load is hoisted if `invariant`: this nest never stores to the buffer."""
        instruction = f"load {self.get_ir_type(code)}, ptr {address}, align {code.get_alignment(self.dtype.itemsize)}"
        register = code.emit_pure(instruction, guarded=True) if invariant else code.emit_pinned(instruction)
        return self.decode_register(code, register)

    def decode_register(self, code: IRBuilder, register: str) -> Vector:
        if self.dtype == torch.bool:
            register = code.emit_pure(f"icmp ne {self.get_ir_type(code)} {register}, zeroinitializer")
        return emit_splat(code, register, self.dtype) if self.shared else Vector(code, register, self.dtype)

    def encode_vector(self, vector: Vector) -> str:
        if self.dtype != torch.bool:
            return vector.name
        return vector.code.emit_pure(f"zext {vector.ir_type} {vector.name} to {self.get_ir_type(vector.code)}")

    def store(self, address: str, vector: Vector, accumulate: bool = False) -> None:
        code = vector.code
        vector = self.load(code, address) + vector if accumulate else vector
        register, alignment = self.encode_vector(vector), code.get_alignment(self.dtype.itemsize)
        code.emit_statement(f"store {self.get_ir_type(code)} {register}, ptr {address}, align {alignment}")
        code.record_store(self)

    def write_element(self, index: Index, vector: Vector, accumulate: bool = False) -> None:
        self.store(self.emit_address(vector.code, self.compute_offset(index)), vector, accumulate)


@dataclass(eq=False)
class Value:
    shape: Shape
    dtype: torch.dtype
    read: Callable[["Function", Index], Vector]
    cost: int = 0
    """The approximate instruction count of one read, without loads."""
    buffer: Buffer | None = None
    """The buffer that holds these elements in the same order, if there is one."""
    shared: bool = False
    """Whether it is a view of a weight."""


class Function(IRBuilder):
    """One direction of a step. A back end subclasses it to define how loop nests and reductions run."""

    min_fused_concatenation = 0
    """The element count from which a concatenation is fused into its reader instead of being copied."""

    def emit_nest(self, shape: Sequence[Size], body: Callable[[Index], None]) -> None:
        """Emit a loop nest that calls `body` for each index of `shape`. The iterations are independent."""
        self.begin_nest()
        self.emit_loops(shape, lambda index, _: body(index))

    @abstractmethod
    def emit_reduction(
        self, value: Value, axes: Sequence[int], combine: Combine, identity: Any, reads_weight: bool = False
    ) -> Value:
        """Return `value` reduced over `axes`, which keep a size of 1. `reads_weight` marks a product with a weight."""


def read_buffer(buffer: Buffer, shape: Shape | None = None) -> Value:
    """Return the elements of `buffer`, which an earlier nest has written, in its own shape or in `shape`."""

    def read(code: Function, index: Index) -> Vector:
        offset = buffer.compute_offset(index) if shape is None else flatten_index(index, shape)
        return buffer.load(code, buffer.emit_address(code, offset), invariant=True)

    is_row_major = all(size == 1 for size in buffer.shape[: buffer.outer_axis])
    value_shape = buffer.shape if shape is None else shape
    return Value(value_shape, buffer.dtype, read, buffer=buffer if is_row_major else None, shared=buffer.shared)


def make_view(value: Value, shape: Shape, map_index: Callable[[Index], Index]) -> Value:
    """Return a view of `shape`. `map_index` maps an index of the view to the index in `value`."""
    return Value(
        shape, value.dtype, lambda code, index: value.read(code, map_index(index)), value.cost, shared=value.shared
    )


def replace_axis(index: Index, axis: int, position: Size) -> list[Size]:
    return [*index[:axis], position, *index[axis + 1 :]]


def shift_axis(axis: int, offset: Size) -> Callable[[Index], Index]:
    return lambda index: replace_axis(index, axis, index[axis] + offset)


def slice_value(value: Value, shape: Shape, axis: int, start: Size, step: int) -> Value:
    return make_view(value, shape, lambda index: replace_axis(index, axis, start + index[axis] * step))


def write_value(
    code: Function, value: Value, buffer: Buffer, map_index: Callable[[Index], Index] = list, accumulate: bool = False
) -> None:
    if count_elements(value.shape) != 0:
        code.emit_nest(
            value.shape, lambda index: buffer.write_element(map_index(index), value.read(code, index), accumulate)
        )


def bind_buffer(value: Value, buffer: Buffer) -> None:
    """Make all later reads of `value` load from `buffer`, which holds its elements."""
    value.read, value.cost, value.buffer, value.shared = read_buffer(buffer).read, 0, buffer, False


def materialize_value(code: Function, value: Value) -> Buffer:
    """Store `value` unless it is stored, and return its buffer. All its later reads load from that buffer."""
    if (buffer := value.buffer) is None:
        write_value(code, value, buffer := Buffer(value.shape, value.dtype))
        bind_buffer(value, buffer)
    return buffer


def broadcast_value(code: Function, value: Value, shape: Shape) -> Value:
    """Return `value` broadcast to `shape`. It is stored first if each repetition would recompute it."""
    if value.shape == shape:
        return value
    if value.cost and estimate_elements(value.shape) < estimate_elements(shape):
        materialize_value(code, value)
    new_axes = len(shape) - len(value.shape)
    return make_view(
        value,
        shape,
        lambda index: [0 if size == 1 else index[new_axes + axis] for axis, size in enumerate(value.shape)],
    )


def reshape_value(code: Function, value: Value, shape: Shape) -> Value:
    """Return `value` in `shape`. Splitting an axis is a view. Merging axes needs a division, so the value is stored."""
    if value.shape == shape:
        return value
    new_axes = iter(axis for axis, size in enumerate(shape) if size != 1)
    splits: list[list[int]] = []  # for each axis of `value`, the axes of `shape` that it is split into
    for size in value.shape:
        splits.append([])
        while value.buffer is None and count_elements(shape[axis] for axis in splits[-1]) != size:
            if (axis := next(new_axes, None)) is None:
                materialize_value(code, value)
            else:
                splits[-1].append(axis)
    if value.buffer:
        return read_buffer(value.buffer, shape)

    def map_index(index: Index) -> Index:
        return [flatten_index([index[axis] for axis in axes], [shape[axis] for axis in axes]) for axes in splits]

    return make_view(value, shape, map_index)
