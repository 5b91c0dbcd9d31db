"""One direction of a step, as loop nests whose iterations are distributed over the threads of a block."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rnnbench.compiler.frontend.sizes import Size, count_elements, estimate_elements, get_terms, make_variable
from rnnbench.compiler.lowering.ir import Scope
from rnnbench.compiler.lowering.loops import get_reduced_shape, read_term, unroll_reduction
from rnnbench.compiler.lowering.values import Buffer, Combine, Function, Index, Value, make_view, read_buffer
from rnnbench.compiler.lowering.vectors import Vector, make_constant

MAX_FUSED_PARTIALS = 16
"""The count of partial results that the reader of a reduction combines itself, which saves a barrier."""
TERMS_PER_THREAD = 16
"""The count of cheap terms that take a thread about as long as a barrier and a second stage would."""


@dataclass(eq=False)
class Nest:
    """An LLVM function of a thread's index and of `arguments`. No thread reads what another thread writes in it."""

    index: int
    body: Scope
    iteration_count: Size = 1
    arguments: dict[Hashable, tuple[str, str]] = field(default_factory=dict)
    """The type and the register of each buffer's address and of each variable."""
    writes: set[Hashable] = field(default_factory=set)
    overwrites: set[Hashable] = field(default_factory=set)
    is_asynchronous: bool = False
    """Whether its stores may complete at any time until the thread waits for them."""

    @property
    def buffers(self) -> list[Buffer]:
        return [key for key in self.arguments if isinstance(key, Buffer)]

    @property
    def dependencies(self) -> list[Buffer]:
        """The buffers whose earlier stores must be complete before this nest starts."""
        return [buffer for buffer in self.buffers if buffer not in self.writes or buffer in self.overwrites]

    def format_function(self) -> str:
        parameters = ", ".join(["i64 %thread", *map(" ".join, self.arguments.values())])
        header = f"define internal void @nest{self.index}({parameters}) alwaysinline nounwind {{"
        return "\n".join([header, "entry:", *self.body.lines, "ret void", "}"])


class CudaFunction(Function):
    has_libm = False

    def __init__(self, thread_count: int) -> None:
        super().__init__(lanes=1)
        self.thread_count = thread_count
        self.nests: list[Nest] = []
        self.reduction_count = 0

    def begin_nest(self) -> None:
        super().begin_nest()
        self._scopes = [Scope("entry")]
        self.nests.append(Nest(self._nest_index, self._scopes[0]))

    def load_argument(self, key: Hashable, ir_type: str) -> str:
        arguments = self.nests[-1].arguments
        if key not in arguments:
            arguments[key] = ir_type, self._allocate_register(0)
        return arguments[key][1]

    def get_alignment(self, itemsize: int) -> int:
        return itemsize  # NVPTX splits an unaligned access into bytes

    def record_store(self, buffer: Hashable, overwrites: bool = False) -> None:
        (self.nests[-1].overwrites if overwrites else self.nests[-1].writes).add(buffer)

    def set_flag(self, flag: Hashable, condition: str) -> None:
        """Store 1 if `condition` holds. A read-modify-write would race with other threads."""
        store = f"store i8 1, ptr {self.load_argument(flag, 'ptr')}"
        is_set = self.emit_pure(f"extractelement <1 x i1> {condition}, i64 0")
        self.emit_branch(is_set, None, lambda: self.emit_statement(store), lambda: None)

    def emit_nest(self, shape: Sequence[Size], body: Callable[[Index], None]) -> None:
        self.begin_nest()
        count = self.nests[-1].iteration_count = count_elements(shape)
        thread = make_variable(self.emit_pure("bitcast i64 %thread to i64"))
        # A loop of a dynamic count mostly runs once, and unrolling it would only slow down compilation.
        with self.open_loop(self._divide_up(count, self.thread_count), may_unroll=isinstance(count, int)) as loop:
            offset = loop.index * self.thread_count + thread
            in_range = self.emit_pure(f"icmp ult i32 {self._emit_int32(offset)}, {self._emit_int32(count)}")
            self.emit_branch(in_range, None, lambda: body(self._unflatten_offset(offset, shape)), lambda: None)

    def _divide_up(self, size: Size, divisor: int) -> Size:
        rounded = size + (divisor - 1)
        return rounded // divisor if isinstance(rounded, int) else self.emit_quotient(rounded, divisor)

    def _emit_int32(self, size: Size) -> str:
        return str(size) if isinstance(size, int) else self.emit_pure(f"trunc i64 {self.emit_size(size)} to i32")

    def _unflatten_offset(self, offset: Size, shape: Sequence[Size]) -> list[Size]:
        """Return the index of the element `offset` of `shape`. A GPU divides 32-bit integers much faster."""
        index: list[Size] = [0] * len(shape)
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        for axis in reversed(axes[1:]):
            operands = f"i32 {self._emit_int32(offset)}, {self._emit_int32(shape[axis])}"
            offset, index[axis] = (
                make_variable(self.emit_pure(f"zext i32 {self.emit_pure(f'{name} {operands}')} to i64"))
                for name in ("udiv", "urem")
            )
        if axes:
            index[axes[0]] = offset
        return index

    def emit_copy(self, source: Buffer, target: Buffer, is_asynchronous: bool = False) -> None:
        """Emit a nest that copies `source` to `target`, of the same layout. An asynchronous copy must be of floats."""

        def copy_element(index: Index) -> None:
            source_address, address = (buffer.emit_address(self, index[0]) for buffer in (source, target))
            if is_asynchronous:
                self.emit_statement(f"call void @copy_async(ptr {address}, ptr {source_address})")
            else:
                element = self.emit_pinned(f"load {source.element_type}, ptr {source_address}")
                self.emit_statement(f"store {source.element_type} {element}, ptr {address}")
            self.record_store(target)

        self.emit_nest([count_elements(source.shape)], copy_element)
        self.nests[-1].is_asynchronous = is_asynchronous

    def emit_reduction(
        self, value: Value, axes: Sequence[int], combine: Combine, identity: Any, reads_weight: bool = False
    ) -> Value:
        """Store a few partial results of each element, for its reader to combine.

        Every element adds its terms in the same fixed order, so equal rows have equal results and runs repeat.
        """
        self.reduction_count += 1
        shape, term_shape = get_reduced_shape(value, axes), [value.shape[axis] for axis in axes]
        term_count, is_contiguous = count_elements(term_shape), self._has_contiguous_terms(value, axes)
        part_count = self._choose_part_count(estimate_elements(shape), term_count, value.cost, is_contiguous)
        partials = Buffer((part_count, *shape), value.dtype)

        def emit_partial(index: Index) -> None:
            # Adjacent threads read adjacent addresses, which coalesces loads and avoids bank conflicts.
            part, *result_index = [index[-1], *index[:-1]] if is_contiguous else index
            is_uniform = isinstance(term_count, int) and term_count % part_count == 0
            trip_count = self._divide_up(term_count if is_uniform else term_count - part, part_count)
            initial = make_constant(self, identity, value.dtype)
            with self.open_loop(trip_count, initial.ir_type, [initial.name]) as loop:
                term_index = self._unflatten_offset(loop.index * part_count + part, term_shape)
                term = read_term(self, value, axes, result_index, term_index)
                loop.carried = [combine(Vector(self, loop.carried[0], value.dtype), term).name]
            partials.write_element([part, *result_index], Vector(self, loop.carried[0], value.dtype))

        self.emit_nest((*shape, part_count) if is_contiguous else partials.shape, emit_partial)
        if part_count == 1:
            return read_buffer(partials, shape)
        if part_count <= MAX_FUSED_PARTIALS:
            total = unroll_reduction(read_buffer(partials), [0], combine)
        else:
            total = self.emit_reduction(read_buffer(partials), [0], combine, identity)
        return make_view(total, shape, lambda index: [0, *index])

    def _choose_part_count(self, result_count: int, term_count: Size, cost: int, is_contiguous: bool) -> int:
        """Return how many threads share the terms of one result."""
        part_count = max(1, self.thread_count // max(1, result_count))
        if not isinstance(term_count, int):
            return min(part_count, MAX_FUSED_PARTIALS)
        part_count = max(1, min(part_count, term_count, term_count * (1 + cost // 8) // TERMS_PER_THREAD))
        if part_count < 4 * MAX_FUSED_PARTIALS:
            part_count = min(part_count, MAX_FUSED_PARTIALS)
        if is_contiguous and result_count > 4:  # rows that are a multiple of 32 floats apart start in the same bank
            part_count = max(part_count, math.gcd(term_count, 32) // 4)
        divisors = (count for count in range(part_count, part_count // 2, -1) if term_count % count == 0)
        return next(divisors, part_count)

    def _has_contiguous_terms(self, value: Value, axes: Sequence[int]) -> bool:
        """Return whether consecutive terms are adjacent in the largest buffer that `value` reads."""
        dry_run = CudaFunction(self.thread_count)
        dry_run.begin_nest()
        index = [0 if size == 1 else make_variable(f"axis{axis}") for axis, size in enumerate(value.shape)]
        value.read(dry_run, index)
        if not (buffers := dry_run.nests[0].buffers):
            return False
        (offsets,) = dry_run.accesses[max(buffers, key=lambda buffer: estimate_elements(buffer.shape))].values()
        return any(get_terms(offset).get((f"axis{axis}",)) == 1 for offset in offsets for axis in axes)
