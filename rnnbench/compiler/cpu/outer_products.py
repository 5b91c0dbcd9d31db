"""Compute a weight's gradient from the factors that the backward steps stored: the dot product of each pair of rows.

BLAS would first copy both factors into its own layout, which at these sizes takes about as long as the arithmetic.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product

import torch

from rnnbench.compiler.cpu import jit
from rnnbench.compiler.cpu.function import CpuFunction
from rnnbench.compiler.frontend.sizes import Size, make_variable
from rnnbench.compiler.lowering.vectors import Vector, make_constant

ROW_ALIGNMENT = 16
"""The length of a factor's row, in floats, is a multiple of this."""
PANEL_FLOATS, PANEL_ROWS = 768, 128
"""A panel's row length, at which a tile of the left factor fits L1, and its count of right rows, which fit L2."""


def _choose_tile() -> tuple[int, int, int]:
    """Return the floats in a vector, and the row counts of the two factors whose products fill the registers."""
    if jit.count_accumulators(16) >= 16:
        return 16, 6, 4
    return (8, 4, 3) if jit.count_accumulators(8) >= 12 else (4, 4, 3)


def pad_to_tiles(rows: int, columns: int) -> tuple[int, int]:
    _, height, width = _choose_tile()
    return rows + -rows % height, columns + -columns % width


def iter_panels(rows: int, columns: int, length: int) -> Iterator[tuple[int, int, int, list[int]]]:
    """Yield the kernel's arguments for each panel of factors of shapes (`rows`, `length`) and (`columns`, `length`).

    They are the offsets, in floats, into the left factor, the right factor and the result, and then the sizes.
    """
    lanes, _, width = _choose_tile()
    chunk_count = -(-length // PANEL_FLOATS)
    chunk_length, max_columns = -(-length // lanes // chunk_count) * lanes, PANEL_ROWS // width * width
    result_stride = pad_to_tiles(rows, columns)[1]
    for column, start in product(range(0, columns, max_columns), range(0, length, chunk_length)):
        sizes = [rows, min(max_columns, columns - column), min(chunk_length, length - start) // lanes]
        yield start, column * length + start, column, [*sizes, length, result_stride]


@cache
def compile_product_kernel() -> jit.Kernel:
    """Return the kernel that adds one panel's products to the result."""
    lanes, height, width = _choose_tile()
    code, ir_type = CpuFunction(lanes), f"<{lanes} x float>"
    left, right, result = (code.load_argument(name, "ptr") for name in ("left", "right", "result"))
    rows, columns, vector_count, length, stride = (make_variable(code.load_argument(key, "i64")) for key in range(5))

    def load_rows(factor: str, first_row: Size, tile_size: int, row_count: Size, vector_index: Size) -> list[Vector]:
        """Return a vector of each row of a tile. Rows past `row_count` repeat the last row."""
        vectors = []
        for offset in range(tile_size):
            operands = [("i64", code.emit_size(size)) for size in (first_row + offset, row_count - 1)]
            row = make_variable(code.emit_pure(code.format_call("i64", "smin.i64", *operands)))
            address = code.emit_address(factor, "float", row * length + vector_index * lanes)
            vectors.append(Vector(code, code.emit_pure(f"load {ir_type}, ptr {address}, align 4"), torch.float32))
        return vectors

    zeros = [make_constant(code, 0, torch.float32).name] * (height * width)
    with (
        code.open_loop(code.emit_quotient(rows + (height - 1), height)) as row_loop,
        code.open_loop(code.emit_quotient(columns + (width - 1), width)) as column_loop,
    ):
        first_row, first_column = row_loop.index * height, column_loop.index * width
        with code.open_loop(vector_count, ir_type, zeros) as loop:
            left_vectors = load_rows(left, first_row, height, rows, loop.index)
            pairs = product(left_vectors, load_rows(right, first_column, width, columns, loop.index))
            totals = (Vector(code, register, torch.float32) for register in loop.carried)
            loop.carried = [(total + a * b).name for total, (a, b) in zip(totals, pairs, strict=True)]
        for total, (row, column) in zip(loop.carried, product(range(height), range(width)), strict=True):
            address = code.emit_address(result, "float", (first_row + row) * stride + first_column + column)
            previous = ("float", code.emit_pinned(f"load float, ptr {address}"))
            call = code.format_call("float", f"vector.reduce.fadd.v{lanes}f32", previous, (ir_type, total))
            code.emit_statement(
                f"store float {code.emit_pinned(call.replace('call', 'call reassoc', 1))}, ptr {address}"
            )
    return jit.compile_module(code.format_module())
