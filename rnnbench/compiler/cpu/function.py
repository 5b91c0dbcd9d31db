"""A CPU function: it runs one step for each row of a table of addresses and sizes."""

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import product
from typing import Any

from rnnbench.compiler.cpu.jit import count_accumulators
from rnnbench.compiler.frontend.sizes import Size, estimate_elements, flatten_index, is_static, make_variable
from rnnbench.compiler.lowering.loops import MAX_UNROLLED_TERMS, get_reduced_shape, read_term
from rnnbench.compiler.lowering.values import Buffer, Combine, Function, Index, Value, read_buffer
from rnnbench.compiler.lowering.vectors import Vector, get_vector_type, make_constant

PREFETCH_BASE, PREFETCH_STRIDE = "prefetch_base", "prefetch_stride"
"""The columns for the address of the next step's record, and for the bytes of it that each iteration prefetches."""
MIN_ACCUMULATORS = 5
"""Independent accumulators in a reduction of per-example data: enough to hide the latency of an FMA."""
TileRun = tuple[Size, Size, int]
"""(start, tile count, elements per tile)"""


class CpuFunction(Function):
    min_fused_concatenation = 128

    def __init__(self, lanes: int) -> None:
        super().__init__(lanes)
        self.columns: dict[Hashable, int] = {}
        self.prefetch_count = 0
        """The total iteration count of the loops that prefetch."""

    def load_argument(self, key: Hashable, ir_type: str) -> str:
        column = self.columns.setdefault(key, len(self.columns))
        return self.emit_pure(f"load {ir_type}, ptr {self.emit_pure(f'getelementptr i64, ptr %row, i64 {column}')}")

    def _emit_prefetch(self, iteration: Size) -> None:
        """Prefetch part of the next step's record. A product with a weight leaves the memory bus idle."""
        for line_offset in (0, 64):
            offset = (self.prefetch_count + iteration) * make_variable(PREFETCH_STRIDE) + line_offset
            address = self.emit_address(self.load_argument(PREFETCH_BASE, "ptr"), "i8", offset)
            hints = ("i32", "0"), ("i32", "2"), ("i32", "1")
            self.emit_statement(self.format_call("void", "prefetch.p0", ("ptr", address), *hints))

    def _split_into_tiles(self, size: Size, max_width: int) -> list[TileRun]:
        if max_width == 1:
            return [(0, size, 1)]
        if not isinstance(size, int):
            tile_count = self.emit_quotient(size, 4)
            return [(0, tile_count, 4), (4 * tile_count, size - 4 * tile_count, 1)]
        divisors = [width for width in range(max_width, 2 * max_width // 3, -1) if size % width == 0]
        width = min(size, divisors[0] if divisors else max_width)
        runs: list[TileRun] = [(0, size // width, width)]
        return runs if size % width == 0 else [*runs, (size - size % width, 1, size % width)]

    def emit_reduction(
        self, value: Value, axes: Sequence[int], combine: Combine, identity: Any, reads_weight: bool = False
    ) -> Value:
        """Accumulate a tile of results in registers, so that they share their loads. That makes products fast."""
        accumulator_count = count_accumulators(self.lanes) if reads_weight else MIN_ACCUMULATORS
        term_shape, shape = [value.shape[axis] for axis in axes], get_reduced_shape(value, axes)
        buffer, ir_type = Buffer(shape, value.dtype), get_vector_type(self, value.dtype)
        capacity = accumulator_count if value.cost < 10 else 1  # an expensive term hides the latency itself
        sizes, widths = [estimate_elements([size]) for size in shape], [1] * len(shape)
        for axis in sorted(range(len(shape)), key=lambda axis: (sizes[axis] > MAX_UNROLLED_TERMS, -axis)):
            widths[axis] = min(sizes[axis], capacity) or 1
            capacity //= widths[axis]

        def emit_tile(runs: Sequence[TileRun], tile_index: Index, _: list[str]) -> None:
            spans = [
                [start + tile * width + offset for offset in range(width)]
                for tile, (start, _, width) in zip(tile_index, runs, strict=True)
            ]
            indices, trip_counts = list(product(*spans)), [*(count for _, count, _ in runs), *term_shape]
            prefetches = accumulator_count > MIN_ACCUMULATORS and is_static(trip_counts)

            def emit_iteration(term_index: Index, totals: list[str]) -> list[str]:
                if prefetches:
                    self._emit_prefetch(flatten_index([*tile_index, *term_index], trip_counts))
                return [
                    combine(Vector(self, total, value.dtype), read_term(self, value, axes, index, term_index)).name
                    for index, total in zip(indices, totals, strict=True)
                ]

            initial = [make_constant(self, identity, value.dtype).name] * len(indices)
            totals = self.emit_loops(term_shape, emit_iteration, ir_type, initial)
            self.prefetch_count += estimate_elements(trip_counts) if prefetches else 0
            for index, total in zip(indices, totals, strict=True):
                buffer.write_element(index, Vector(self, total, value.dtype))

        self.begin_nest()
        for runs in product(
            *(self._split_into_tiles(*pair) for pair in zip(shape, widths, strict=True) if pair[0] != 0)
        ):
            self.emit_loops([count for _, count, _ in runs], partial(emit_tile, runs))
        return read_buffer(buffer)

    def format_module(self) -> str:
        """Return a module whose function `run(table, rows)` runs one step for each row of the table."""
        (scope,) = self._scopes
        return "\n".join(
            [
                *self.declarations,
                "define void @run(ptr %table, i64 %rows) nounwind {",
                "entry:",
                "br label %step",
                "step:",
                f"%index = phi i64 [0, %entry], [%next, %{scope.block}]",
                f"%row = getelementptr [{len(self.columns)} x i64], ptr %table, i64 %index",
                *scope.lines,
                "%next = add i64 %index, 1",
                "%more = icmp slt i64 %next, %rows",
                "br i1 %more, label %step, label %end",
                "end:",
                "ret void",
                "}",
            ]
        )
